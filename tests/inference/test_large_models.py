"""Models with many steps or groups, against their exact posteriors."""

import math

import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from benchmarks import exact_models
from tests.inference.models import unrefined
from tracestore.inference import InferenceNetwork, train

RUNS = 1000


def trained(model, path, num_traces=12_000):
    dataset = ts.save_dataset(model, path, 4000, seed=0, vectorize=4000)
    network = InferenceNetwork(dataset, width=32)
    train(network, dataset, num_traces=num_traces, batch_size=64)
    return network


def assert_exact(model, network, path, least_ess):
    """The prior has an effective size of about 1 on these models."""
    sizes = []
    for trace in ts.save_dataset(model, path, 3, seed=1, vectorize=3):
        observed = exact_models.observed_in(trace)
        result = unrefined(model, network, observed, RUNS, seed=0, vectorize=RUNS)
        log_evidence, moments = model.exact(observed)
        error = 5 / math.sqrt(result.ess)
        assert abs(result.log_evidence - log_evidence) < error
        for key, (mean, std) in moments.items():
            assert ((result.mean(key) - mean).abs() < error * std + 0.01).all(), key
        sizes.append(result.ess)
    assert sorted(sizes)[1] > least_ess


@pytest.mark.parametrize(
    ("name", "least_ess"),
    [("Regimes", 300), ("Clinics", 300), ("UnknownDynamics", 150), ("PositionAndVelocity", 300)],
)
def test_a_model_with_thirty_repeats(name, least_ess, tmp_path):
    model = getattr(exact_models, name)(30)
    assert_exact(model, trained(model, tmp_path / "data"), tmp_path / "fresh", least_ess)


def test_a_network_serves_lengths_and_addresses_that_it_was_not_trained_on(tmp_path):
    network = trained(exact_models.Tracking(30), tmp_path / "data")
    for length in (5, 120):
        assert_exact(exact_models.Tracking(length), network, tmp_path / str(length), 300)


def test_without_a_likelihood_another_length_is_refused(tmp_path):
    def model(n, length=50):
        z = ts.sample("z", Normal(torch.zeros(n), 1.0))
        ts.observe("y", None, z[:, None] + torch.randn(n, length), where=torch.rand(n) < 0.8)

    network = trained(model, tmp_path, 500)
    for length in (3, 200):
        with pytest.raises(
            ValueError, match=f"length of {length}, and the network was made for 50"
        ):
            unrefined(model, network, {"y": torch.randn(length)}, 10, args=(length,), vectorize=10)
