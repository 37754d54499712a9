"""A short vector of repeated measurements is also given to the network in ascending order."""

import pytest
import torch
from torch.distributions import Categorical, Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, train


def dataset_of(model, folder):
    return ts.save_dataset(model, folder, 4000, seed=0, vectorize=4000)


@pytest.mark.parametrize("trend", [0.0, 0.3])
def test_only_repeated_measurements_are_sorted(trend, tmp_path):
    def model(n):
        z = ts.sample("z", Normal(torch.zeros(n, 1), 1.0))
        ts.observe("y", Normal(z * (1 + trend * torch.arange(6)), 1.0))

    assert ("also sorted" in repr(InferenceNetwork(dataset_of(model, tmp_path)))) == (not trend)


def test_an_order_that_no_test_sees_is_still_learned(tmp_path):
    def model(n):
        offset = ts.covariate("offset", torch.randint(4, [n]))
        lit = (ts.sample("z", Categorical(torch.ones(n, 4))) + offset) % 4
        ts.observe("y", Normal((lit[:, None] == torch.arange(4)).float(), 0.1))

    network = InferenceNetwork(dataset := dataset_of(model, tmp_path))
    train(network, dataset, num_traces=50_000)
    draws = network.sample({"offset": 1, "y": [0.0, 0.0, 0.0, 1.0]}, 500, check=False)["z"]
    assert "also sorted" in repr(network) and (draws == 2).float().mean() > 0.9
