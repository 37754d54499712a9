"""Posteriors against exact answers."""

import math
from functools import partial

import pytest
import torch

import tracestore as ts
from tests.inference.models import CASES, trained
from tracestore.inference import posterior

RUNS = 300
SLOW = ("angle", "branches", "heavy_tails", "hidden_markov_model")


@pytest.mark.parametrize("name", CASES)
def test_means_spreads_and_evidence_are_exact_and_one_density_serves_both_sides(name, tmp_path):
    case = CASES[name]()
    network = trained(case.model, tmp_path, 1500, 20_000 if name in SLOW else 8000)
    result = posterior(case.model, network, case.observed, RUNS, seed=0)

    assert result.ess > 0.2 * RUNS and result.fallback_rate == 0
    error = 5 / math.sqrt(result.ess)
    assert abs(result.log_evidence - case.log_evidence) < 0.01 + error * math.sqrt(
        1 - result.ess / RUNS
    )
    for key, (mean, std) in case.moments.items():
        assert ((result.mean(key) - mean).abs() < error * std + 0.01).all(), key
        assert ((result.std(key) - std).abs() < error * std + 0.1).all(), key

    # A weight is the joint density over the proposal's, so it tells what the sampler's density was.
    traces = result.traces[:40]
    joint = torch.tensor([sum(log_densities(case, trace)) for trace in traces], dtype=torch.float64)
    with torch.no_grad():
        scored = network.log_prob(ts.collate(traces)).double()
    torch.testing.assert_close(joint - scored, result.log_weights[:40], atol=2e-3, rtol=1e-4)

    # The network's KL divergence from the posterior is a fraction of the prior's. Unlike the
    # effective sample size, it hardly moves with one heavy weight.
    shares = result.log_weights.softmax(0)
    of_network = shares.xlogy(RUNS * shares).sum()
    likelihoods = [log_densities(case, trace)[1] for trace in result.resample(60).traces]
    of_prior = sum(likelihoods) / 60 - case.log_evidence
    assert of_network / of_prior < 0.5


def log_densities(case, trace):
    """Returns the log prior and the log likelihood, from a run of the model on a trace's values."""
    values, priors, likelihoods = iter(v.value for v in trace.variables if v.kind != "tag"), [], []

    def statement(terms, name, distribution):
        terms.append(distribution.log_prob(value := next(values)).sum())
        return value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ts, "sample", partial(statement, priors))
        patch.setattr(ts, "observe", partial(statement, likelihoods))
        case.model()
    return float(sum(priors)), float(sum(likelihoods))


def test_without_a_network_the_prior_proposes():
    case = CASES["branches"]()
    result = posterior(case.model, None, case.observed, 3000, seed=0)
    assert result.fallback_rate == 1 and 200 < result.ess < 500
    assert abs(result.log_evidence - case.log_evidence) < 0.2
    assert abs(result.mean("k") - case.moments["k"][0]) < 0.2


def test_both_modes_are_found_in_their_proportions(tmp_path):
    case = CASES["two_modes"]()
    result = posterior(case.model, trained(case.model, tmp_path), case.observed, 400, seed=0)
    assert result.ess > 120
    assert abs(result.expectation(lambda trace: trace["x"] > 0) - 0.5) < 0.15
    assert abs(result.expectation(lambda trace: trace["x"].abs()) - math.sqrt(2)) < 0.03
