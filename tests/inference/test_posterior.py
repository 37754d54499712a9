import math

import numpy as np
import pytest
import scipy.stats
import torch
from torch.distributions import Bernoulli, Multinomial, Normal, Poisson, Uniform

import tracestore as ts
from tests.inference.models import trained, unrefined
from tests.support import branching


def test_a_seed_decides_the_result_whatever_the_workers(network):
    state = torch.get_rng_state()
    alone, shared = (
        unrefined(branching, network, {"y": 1.5}, 41, seed=3, workers=n) for n in (1, 2)
    )
    assert alone.traces == shared.traces and torch.equal(alone.log_weights, shared.log_weights)
    assert torch.equal(state, torch.get_rng_state())
    assert unrefined(branching, network, {"y": 1.5}, 41).traces != alone.traces


def test_resampling_gives_equally_weighted_traces_with_the_same_mean(network):
    result = unrefined(branching, network, {"y": 1.5}, 300, seed=0)
    batch = result.resample(2000)
    assert len(batch) == 2000 and not batch.log_importance_weights.any()
    assert (batch["y"] == 1.5).all()
    assert abs(batch["total"].mean() - result.mean("total")) < 0.005
    assert abs(result.mean("total") - 1.49) < 0.03 and abs(result.std("total") - 0.1) < 0.02
    with_third = result.expectation(lambda trace: trace["z#3"] if trace["k"] == 2 else 0.0)
    torch.testing.assert_close(
        result.mean("z#3"), with_third / result.expectation(lambda t: t["k"] == 2)
    )


def test_uncontrolled_choices_and_the_result_are_kept():
    def model():
        x = ts.sample("x", Normal(0.0, 1.0), control=False)
        ts.observe("y", Normal(x, 1.0))
        return 2 * x

    result = unrefined(model, None, {"y": 2}, 500, seed=0)
    assert abs(result.mean("x") - 1) < 0.15
    torch.testing.assert_close(result.expectation(lambda trace: trace.result), 2 * result.mean("x"))


@pytest.mark.parametrize(
    ("observed", "with_network", "without"),
    [
        ({}, "observed lacks 'y'", "observed lacks 'y'"),
        ({"Y": 1.0}, "no observation 'Y'; it was made for 'y'", "makes no observation 'Y'"),
        ({"y": 1.0, "x": 1.0}, "no observation 'x'", "makes no observation 'x'"),
        (
            {"y": [1.0, 2.0]},
            r"shape \[2\], but the network was made for \[\]",
            r"\[2\] in observed",
        ),
        ({"y": math.nan}, "'y' has a NaN", "not finite"),
    ],
)
def test_a_wrong_observation_is_named(network, observed, with_network, without):
    with pytest.raises(ValueError, match=with_network):
        unrefined(branching, network, observed, 5)
    with pytest.raises(ValueError, match=without):
        unrefined(branching, None, observed, 5)


@pytest.mark.parametrize("address", ["theta", "z_1"])
def test_a_network_from_another_model_is_refused(network, address):
    def other():
        ts.observe("y", Normal(ts.sample(address, Poisson(3.0)), 1.0))

    with pytest.raises(ValueError, match="seems to be from another model"):
        unrefined(other, network, {"y": 1.0}, 5)


def test_an_address_that_training_never_met_is_proposed_like_its_kin(network):
    def longer():
        branching()
        ts.sample("z#", Normal(0.0, 1.0))
        [ts.sample("z", Normal(0.0, 1.0)) for _ in range(5)]

    result = unrefined(longer, network, {"y": 1.0}, 20, seed=0)
    choices = sum(trace.length_controlled for trace in result.traces)
    assert result.fallback_rate == 20 / choices
    assert network.log_prob(ts.collate(result.traces)).isfinite().all()


def test_what_cannot_or_should_not_be_proposed_comes_from_the_prior(tmp_path, caplog):
    def model():
        counts = ts.sample("counts", Multinomial(3, torch.ones(2)))
        x, noise = ts.sample("x", Normal(0.0, 1.0)), ts.sample("noise", Normal(0.0, 0.1))
        ts.observe("y", Normal(x + noise + 0.01 * counts[0], 0.5))

    network = trained(model, tmp_path, 1000, 4000, infer=["x", "counts"])
    [message] = caplog.messages
    assert "can't propose 'counts (Multinomial)'" in message
    result = unrefined(model, network, {"y": 1.015}, 300, seed=0)
    assert result.fallback_rate == 2 / 3 and abs(result.mean("x") - 1 / 1.26) < 0.1
    trace = result.traces[0]
    joint = sum(v.distribution.log_prob(v.value) for v in trace.variables_controlled)
    joint += Normal(trace["x"] + trace["noise"] + 0.01 * trace["counts"][0], 0.5).log_prob(
        trace["y"]
    )
    [scored] = network.log_prob(ts.collate([trace])).tolist()
    assert abs(joint - scored - result.log_weights[0]) < 0.02  # The prior has a 1% share.


def scipy_simulator():
    rate = ts.sample("rate", None, value=scipy.stats.uniform(0, 4).rvs(2))
    count = ts.sample("count", None, value=int(np.random.randint(1, 4)))
    if not (isinstance(rate, np.ndarray) and (rate >= 0).all() and count in (1, 2, 3)):
        raise ValueError(f"the model was given {rate!r} and {count!r}")
    ts.observe("x", None, np.append(rate, count) + 0.2 * np.random.randn(3))


def test_a_simulator_without_a_likelihood_gets_unweighted_draws(tmp_path):
    network = trained(scipy_simulator, tmp_path)
    result = unrefined(scipy_simulator, network, {"x": [1.0, 3.0, 2.9]}, 150, seed=0)
    assert not result.weighted and "unweighted" in repr(result)
    assert result.log_evidence is None and not result.log_weights.any()
    assert (result.mean("rate") - torch.tensor([1, 3])).abs().max() < 0.2
    assert (result.std("rate") - 0.2).abs().max() < 0.2 and abs(result.mean("count") - 3) < 0.15
    with pytest.raises(ValueError, match="without a distribution"):
        unrefined(scipy_simulator, None, {"x": [1.0, 3.0, 2.1]})


def test_with_a_likelihood_a_value_that_the_model_drew_is_never_replaced(tmp_path):
    def model():
        x = np.random.randn()
        ts.sample("x", Normal(0.0, 1.0), value=x)  # It ignores what is returned.
        ts.observe("y", Normal(x, 1.0))

    result = unrefined(model, trained(model, tmp_path, 300, 1000), {"y": 2.0}, 600, seed=0)
    assert result.fallback_rate == 1 and abs(result.mean("x") - 1) < 0.15


def test_which_observations_a_run_makes_and_their_lengths_are_evidence():
    def model():
        length, extra = ts.sample("length", Poisson(2.0)), ts.sample("extra", Bernoulli(0.3))
        ts.observe("ys", Normal(torch.zeros(int(length)), 1.0))
        if extra:
            ts.observe("more", Uniform(0.0, 2.0))

    for more, mean, share in (({}, 0, 0.7), ({"more": 0.5}, 1, 0.3 / 2)):
        result = unrefined(model, None, {"ys": [0.0], **more}, 1500, seed=0)
        assert (result.mean("length"), result.mean("extra")) == (1, mean)
        exact = math.log(2 * math.exp(-2) * share / math.sqrt(2 * math.pi))
        assert abs(result.log_evidence - exact) < 0.3


def test_a_likelihood_that_rules_the_observation_out_gives_no_weight():
    def model():
        ts.observe("y", Uniform(0.0, ts.sample("top", Uniform(0.0, 1.0)) + 1e-3))

    result = unrefined(model, None, {"y": 0.8}, 300, seed=0)
    assert result.resample(100)["top"].min() >= 0.799
