"""The coverage of a choice that only some traces make is taken over those traces."""

import pytest
import torch
from torch.distributions import Bernoulli, Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, calibration


def model(n):
    taken = ts.sample("taken", Bernoulli(torch.full([n], 0.5))) > 0
    z = ts.sample("z", Normal(torch.zeros(n), 1.0), where=taken)
    ts.observe("y", Normal(z.where(taken, 0), 1.0))


def test_coverage_counts_only_the_traces_that_have_the_choice(tmp_path):
    dataset = ts.save_dataset(model, tmp_path, 240, seed=0, vectorize=240)
    network = InferenceNetwork(dataset[:200], width=8)
    report = calibration(network, dataset[200:], model=model, num_draws=20, seed=0, vectorize=20)
    ranks = report.ranks["z"][~report.ranks["z"].isnan()]
    assert 10 <= len(ranks) <= 30 and report.coverage("z", 1.0) == 1
    inside = (ranks >= 0.05) & (ranks <= 0.95)
    assert report.coverage("z", 0.9).item() == pytest.approx(inside.float().mean().item())
