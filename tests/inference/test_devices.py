"""A network works on another device than the CPU, and leaves no tensor behind."""

import copy

import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from benchmarks.exact_models import observed_in
from tests.inference.models import unrefined
from tests.inference.other_device import MetaWithData
from tests.inference.test_drawing import MODELS
from tracestore.inference import InferenceNetwork, calibration, posterior, train


def with_other_encoders(rows):
    z = ts.sample("z", Normal(torch.zeros(rows), 1.0))
    ts.observe("image", None, z[:, None, None, None] + torch.randn(*rows, 3, 20, 20))
    ts.observe("own", None, z, where=z > 0)


def gaussian(n, likelihood=True):
    noisy = Normal(ts.sample("z", Normal(torch.zeros(n), 1.0)), 0.5)
    ts.observe("y", noisy if likelihood else None, noisy.sample())


def test_the_stand_in_for_a_device_refuses_tensors_that_were_left_on_the_cpu():
    with MetaWithData():
        moved = torch.arange(3.0).to("meta")
        assert (moved + torch.tensor(1.0)).cpu().tolist() == [1, 2, 3]
        with pytest.raises(RuntimeError, match="two devices"):
            moved + torch.ones(3)


@pytest.mark.parametrize("body", [*MODELS, with_other_encoders])
def test_a_network_on_another_device_gives_the_gradients_and_runs_of_the_cpu(body, tmp_path):
    def model(n):
        body([n])

    dataset = ts.save_dataset(model, tmp_path, 100, seed=0, vectorize=100)
    encoders = {"own": torch.nn.Linear(1, 2)} if body is with_other_encoders else {}
    network = InferenceNetwork(dataset, width=8, encoders=encoders)
    for each in network.parameters():  # Random weights make every input matter.
        each.data += 0.05 * torch.randn(each.shape, generator=torch.Generator().manual_seed(0))
    batch, observed = dataset.__getitems__(range(20)), observed_in(dataset[0])

    def results_of(network):
        network(batch).backward()
        gradients = [each.grad.cpu() for each in network.parameters() if each.grad is not None]
        runs = unrefined(model, network, observed, 4, seed=0, vectorize=4)
        return gradients, network.log_prob(batch).cpu(), runs.log_weights

    with MetaWithData():
        moved = copy.deepcopy(network).to("meta")
        assert moved.log_prob(batch).is_meta
        found = results_of(moved)
    torch.testing.assert_close(found, results_of(network))


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
def test_training_resuming_and_every_kind_of_posterior_work_on_another_device(tmp_path):
    dataset = ts.save_dataset(gaussian, tmp_path / "a", 4000, seed=0, vectorize=4000)
    fresh = ts.save_dataset(gaussian, tmp_path / "b", 100, seed=1, vectorize=100)
    options = {"batch_size": 64, "device": "meta", "checkpoint": tmp_path / "checkpoint"}
    given = {"observed": {"y": 1.0}, "vectorize": 1000, "seed": 0}
    with MetaWithData():
        train(InferenceNetwork(dataset, width=8), dataset, num_traces=1000, **options)
        train(network := InferenceNetwork(dataset, width=8), dataset, num_traces=3500, **options)
        network.save(tmp_path / "network")
        results = [
            posterior(gaussian, network, refine=2000, **given),
            posterior(gaussian, network, kwargs={"likelihood": False}, **given),
            posterior(None, network, **given),
        ]
        assert calibration(network, fresh, seed=0).passed
    assert all(each.is_meta for each in network.parameters())
    results.append(posterior(None, InferenceNetwork.load(tmp_path / "network"), **given))
    for result in results:
        assert result.mean("z") == pytest.approx(0.8, rel=0.15)
        assert result.std("z") == pytest.approx(0.2**0.5, rel=0.15)
