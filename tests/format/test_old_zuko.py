"""A network and a checkpoint that were saved under zuko 1.3 work under any later zuko."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.format import make_old_zuko
from tracestore.inference import InferenceNetwork, UnreliableError, posterior, train
from tracestore.inference.network import files
from tracestore.inference.network.network import identity_of

ROOT = Path(__file__).with_name("old_zuko")
EXPECTED = json.loads((ROOT / "expected.json").read_text())


@pytest.fixture
def dataset():
    return ts.OfflineDataset(ROOT / "traces")


def assert_recorded_scores(network, dataset):
    scores = network.log_prob(ts.collate(dataset[:10]))
    torch.testing.assert_close(scores, torch.tensor(EXPECTED["log_probs"]), atol=1e-3, rtol=0)


def test_the_network_gives_its_recorded_log_probabilities(dataset):
    assert_recorded_scores(InferenceNetwork.load(ROOT / "network.pt"), dataset)


def test_the_checkpoint_resumes_to_the_recorded_network_and_stays_version_1(dataset, tmp_path):
    checkpoint = shutil.copy(ROOT / "checkpoint.pt", tmp_path)
    for _ in range(2):  # The second time the run is already over.
        network, history = make_old_zuko.run(dataset, checkpoint)
        losses = [[entry.num_traces, entry.training, entry.validation] for entry in history]
        assert losses == [pytest.approx(each, rel=1e-3) for each in EXPECTED["losses"]]
        assert_recorded_scores(network, dataset)
        assert files.read(checkpoint, "checkpoint")[0] == 1


def test_a_refused_old_checkpoint_leaves_the_network_as_it_was(dataset, tmp_path):
    checkpoint, network = shutil.copy(ROOT / "checkpoint.pt", tmp_path), InferenceNetwork(dataset)
    identity = identity_of(network)
    with pytest.raises(ValueError, match="checkpoint.pt is the checkpoint of another run"):
        train(network, dataset, checkpoint=checkpoint)
    assert identity_of(network) == identity


def test_an_old_network_that_is_trained_further_is_saved_as_version_1(dataset, tmp_path):
    network, batch = InferenceNetwork.load(ROOT / "network.pt"), ts.collate(dataset)
    before = network(batch)
    train(network, dataset, num_traces=600, batch_size=20)
    network.save(tmp_path / "network.pt")
    assert files.read(tmp_path / "network.pt", "network")[0] == 1
    assert InferenceNetwork.load(tmp_path / "network.pt")(batch) == network(batch) < before


def test_an_old_networks_posterior_is_refined_and_checked():
    network = InferenceNetwork.load(ROOT / "network.pt")
    result = posterior(make_old_zuko.model, network, {"y": 2.09}, 400, seed=0)
    assert result.ess > 150 and (result.mean("z") - 1).abs().max() < 0.2

    def without_likelihood():
        ts.observe("y", None, ts.sample("z", Normal(torch.zeros(2), 1.0)).sum())

    with pytest.raises(UnreliableError, match="(?s)untrained.*unlike those"):
        posterior(without_likelihood, network, {"y": 30.0}, 5, seed=0)
