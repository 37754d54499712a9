"""Posteriors against exact answers."""

import math

import pytest
import torch

import tracestore as ts
from tests.inference.models import CASES, trained
from tracestore.inference import posterior

RUNS = 300
SLOW = ("branches", "heavy_tails", "hidden_markov_model")


@pytest.mark.parametrize("name", CASES)
def test_means_spreads_and_evidence_are_exact_and_one_density_serves_both_sides(name, tmp_path):
    case = CASES[name]()
    network = trained(case.model, tmp_path, 1500, 20_000 if name in SLOW else 8000)
    result = posterior(case.model, network, case.observed, RUNS, seed=0)

    # The prior alone reaches less than a third on most of these.
    assert result.ess > 0.35 * RUNS and result.fallback_rate == 0
    error = 4 / math.sqrt(result.ess)
    assert abs(result.log_evidence - case.log_evidence) < 0.01 + error * math.sqrt(
        1 - result.ess / RUNS
    )
    for key, (mean, std) in case.moments.items():
        assert ((result.mean(key) - mean).abs() < error * std + 0.01).all(), key
        assert ((result.std(key) - std).abs() < 1.2 * error * std + 0.05).all(), key

    # A weight is the joint density over the proposal's, so it tells what the sampler's density was.
    traces = result.traces[:40]
    joint = torch.tensor([log_joint(case, trace) for trace in traces], dtype=torch.float64)
    with torch.no_grad():
        scored = network.log_prob(ts.collate(traces)).double()
    torch.testing.assert_close(joint - scored, result.log_weights[:40], atol=2e-3, rtol=1e-4)


def log_joint(case, trace):
    """Runs the model on the trace's values, with stand-ins for the statements."""
    values, terms = iter(v.value for v in trace.variables if v.kind != "tag"), []

    def statement(name, distribution):
        terms.append(distribution.log_prob(value := next(values)).sum())
        return value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ts, "sample", statement)
        patch.setattr(ts, "observe", statement)
        case.model()
    return float(sum(terms))


def test_without_a_network_the_prior_proposes():
    case = CASES["branches"]()
    result = posterior(case.model, None, case.observed, 3000, seed=0)
    assert result.fallback_rate == 1 and 200 < result.ess < 500
    assert abs(result.log_evidence - case.log_evidence) < 0.2
    assert abs(result.mean("k") - case.moments["k"][0]) < 0.2


def test_both_modes_are_found_in_their_proportions(tmp_path):
    case = CASES["two_modes"]()
    result = posterior(case.model, trained(case.model, tmp_path), case.observed, 400, seed=0)
    assert abs(result.expectation(lambda trace: trace["x"] > 0) - 0.5) < 0.1
    assert abs(result.expectation(lambda trace: trace["x"].abs()) - math.sqrt(2)) < 0.03
