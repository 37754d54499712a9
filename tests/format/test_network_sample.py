"""A network that was saved once must give the same densities for good."""

import json
from pathlib import Path

import torch

import tracestore as ts
from tracestore.inference import InferenceNetwork

SAMPLE = Path(__file__).parent / "network"


def test_the_committed_network_gives_its_recorded_log_probabilities():
    network = InferenceNetwork.load(SAMPLE / "network.pt", encoders={"own": torch.nn.Linear(1, 2)})
    scores = network.log_prob(ts.collate(ts.OfflineDataset(SAMPLE / "traces")))
    recorded = torch.tensor(json.loads((SAMPLE / "log_probs.json").read_text()))
    torch.testing.assert_close(scores, recorded, atol=1e-3, rtol=0)
