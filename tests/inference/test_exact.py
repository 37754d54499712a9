"""Posteriors against exact answers."""

import math

import pytest
import torch

import tracestore as ts
from tests.inference.models import CASES, log_densities, trained, unrefined
from tracestore.inference.sampling import proposals

RUNS = 300
SLOW = ("angle", "branches", "heavy_tails", "hidden_markov_model")


@pytest.mark.parametrize("name", CASES)
def test_means_spreads_and_evidence_are_exact_and_one_density_serves_both_sides(
    name, tmp_path, monkeypatch
):
    case = CASES[name]()
    network = trained(case.model, tmp_path, 1500, 20_000 if name in SLOW else 8000)
    result = unrefined(case.model, network, case.observed, RUNS, seed=0)

    assert result.ess > 0.2 * RUNS and result.fallback_rate == 0
    error = 5 / math.sqrt(result.ess)
    assert abs(result.log_evidence - case.log_evidence) < 0.01 + error * math.sqrt(
        1 - result.ess / RUNS
    )
    for key, (mean, std) in case.moments.items():
        assert ((result.mean(key) - mean).abs() < error * std + 0.01).all(), key
        assert ((result.std(key) - std).abs() < error * std + 0.1).all(), key

    # A weight is the joint density over the proposal's, so it tells what the sampler's density was.
    monkeypatch.setattr(proposals, "DEFENSIVE_SHARE", 0.0)
    pure = unrefined(case.model, network, case.observed, 40, seed=0)
    traces = pure.traces
    joint = torch.tensor(
        [sum(log_densities(case.model, trace)) for trace in traces], dtype=torch.float64
    )
    with torch.no_grad():
        scored = network.log_prob(ts.collate(traces)).double()
    torch.testing.assert_close(joint - scored, pure.log_weights, atol=2e-3, rtol=1e-4)

    # The network's KL divergence from the posterior is a fraction of the prior's. Unlike the
    # effective sample size, it hardly moves with one heavy weight.
    shares = result.log_weights.softmax(0)
    of_network = shares.xlogy(RUNS * shares).sum()
    likelihoods = [log_densities(case.model, trace)[1] for trace in result.resample(60).traces]
    of_prior = sum(likelihoods) / 60 - case.log_evidence
    assert of_network / of_prior < 0.5


def test_without_a_network_the_prior_proposes():
    case = CASES["branches"]()
    result = unrefined(case.model, None, case.observed, 3000, seed=0)
    assert result.fallback_rate == 1 and 200 < result.ess < 500
    assert abs(result.log_evidence - case.log_evidence) < 0.2
    assert abs(result.mean("k") - case.moments["k"][0]) < 0.2


def test_both_modes_are_found_in_their_proportions(tmp_path):
    case = CASES["two_modes"]()
    result = unrefined(case.model, trained(case.model, tmp_path), case.observed, 400, seed=0)
    assert result.ess > 120
    assert abs(result.expectation(lambda trace: trace["x"] > 0) - 0.5) < 0.15
    assert abs(result.expectation(lambda trace: trace["x"].abs()) - math.sqrt(2)) < 0.03
