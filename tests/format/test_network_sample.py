"""A network that was saved once must give the same densities for good."""

import json
import shutil
from pathlib import Path

import torch

import tracestore as ts
from tests.format import make_network_2
from tracestore.inference import InferenceNetwork

SAMPLE = Path(__file__).parent / "network"


def test_the_committed_network_gives_its_recorded_log_probabilities():
    network = InferenceNetwork.load(SAMPLE / "network.pt", encoders={"own": torch.nn.Linear(1, 2)})
    scores = network.log_prob(ts.collate(ts.OfflineDataset(SAMPLE / "traces")))
    recorded = torch.tensor(json.loads((SAMPLE / "log_probs.json").read_text()))
    torch.testing.assert_close(scores, recorded, atol=1e-3, rtol=0)


def test_the_network_and_the_checkpoint_of_version_2_give_theirs(tmp_path):
    sample = SAMPLE.with_name("network_2")
    dataset = ts.OfflineDataset(sample / "traces")
    networks = {
        "saved": InferenceNetwork.load(sample / "network.pt", encoders=make_network_2.encoders()),
        "resumed": make_network_2.run(
            dataset, shutil.copy(sample / "checkpoint.pt", tmp_path), 600
        ),
    }
    for name, recorded in json.loads((sample / "log_probs.json").read_text()).items():
        scores = make_network_2.scores(networks[name], dataset)
        torch.testing.assert_close(scores, torch.tensor(recorded), atol=0.05, rtol=0)
