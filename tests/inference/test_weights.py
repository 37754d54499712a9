"""The weights of runs are right for every kind of observation, density and failure."""

import math
import time

import pytest
import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, posterior, train


def inferred(model, observed, network=None, runs=4000, **options):
    return posterior(model, network, observed, runs, vectorize=runs, seed=0, **options)


def assert_near(result, mean=1.2, std=0.447, key="z"):
    assert abs(result.mean(key) - mean) < 0.15 * std and abs(result.std(key) / std - 1) < 0.12


def unit(n):
    return ts.sample("z", Normal(torch.zeros(n), 1.0))


LARGE = {
    "Poisson": lambda z: td.Poisson(1e7 + 6325 * z),
    "Binomial": lambda z: td.Binomial(2 * 10**7, 0.5 + z / 4472),
    "NegativeBinomial": lambda z: td.NegativeBinomial(1e7 + 8944 * z, 0.5),
    "Gamma": lambda z: td.Independent(td.Gamma(1e7 + 6325 * z, 1.0), 0),
}


@pytest.mark.parametrize("family", LARGE)
def test_a_likelihood_of_large_counts_keeps_its_precision(family):
    std = LARGE[family](torch.tensor(0.0)).stddev.item()
    result = inferred(
        lambda n: ts.observe("y", LARGE[family](unit(n))), {"y": round(1e7 + 3 * std)}
    )
    assert_near(result)
    assert abs(result.log_evidence + 1.93 + math.log(2 * std)) < 0.06


@pytest.mark.parametrize("proposer", ["network", "mapping", "refined"])
def test_a_prior_of_large_counts_keeps_its_precision(proposer, tmp_path):
    def model(n):
        count = ts.sample("count", td.Binomial(10**7, torch.full([n], 0.5)))
        ts.observe("y", Normal((count - 5e6) / 1581.14, 0.3))

    network = {"count": td.Binomial(10**7, 0.50015)} if proposer == "mapping" else None
    if proposer == "network":
        network = InferenceNetwork(ts.save_dataset(model, tmp_path, 2000, seed=0, vectorize=2000))
    result = inferred(model, {"y": 1.0}, network, refine=None if network is None else 0)
    assert abs(result.log_evidence + 1.421) < 0.06


@pytest.mark.parametrize("as_prior", [False, True])
def test_a_mixture_is_scored_on_the_union_of_its_supports(as_prior):
    def mixture(n, scale=1.0):
        parts = td.Uniform(torch.zeros(n, 2), scale * torch.tensor([1.0, 10.0]))
        return td.MixtureSameFamily(td.Categorical(torch.ones(n, 2)), parts)

    if as_prior:
        result = inferred(
            lambda n: ts.observe("y", Normal(ts.sample("z", mixture(n)), 1.0)), {"y": 2.0}
        )
        assert abs(result.mean("z") - 1.219) < 0.06
    else:
        result = inferred(
            lambda n: ts.observe("y", mixture(n, 1 + 0 * unit(n)[:, None])), {"y": 2.0}
        )
        assert result.log_evidence == pytest.approx(math.log(0.05))


def as_residual(n):
    ts.observe("y", Normal(torch.zeros(n), 0.5), 1.5 - unit(n))


def as_own_draw(n):
    z = unit(n)
    ts.observe("y", Normal(z, 0.5), z + 0.5 * torch.randn(n))


def as_noise_free_value(n):
    z = unit(n)
    ts.observe("y", Normal(z, 0.5), z)


def as_placeholder(n):
    ts.observe("y", Normal(unit(n), 0.5), torch.zeros(n))


@pytest.mark.parametrize("model", [as_residual, as_own_draw, as_noise_free_value, as_placeholder])
def test_a_models_own_value_stays_only_if_it_is_computed(model):
    assert_near(inferred(model, {"y": 1.5}))
    if model is as_residual:
        assert_near(inferred(model, {}))
    elif model is not as_noise_free_value:
        with pytest.raises(ValueError, match="observed lacks 'y'"):
            inferred(model, {})


def test_a_computed_value_on_a_rare_branch_of_single_runs_is_found():
    def model():
        z = ts.sample("z", Normal(0.0, 1.0))
        if ts.sample("k", td.Bernoulli(0.15)):
            ts.observe("y", Normal(0.0, 0.5), 1.5 - z)
        else:
            ts.observe("other", Normal(0.0, 1.0))

    result = posterior(model, None, {"y": 0.0}, 400, seed=0)
    assert result.mean("k") == 1 and abs(result.mean("z") - 1.2) < 0.12


def test_a_value_and_a_location_that_are_both_computed_are_not_guessed_at():
    def model(n):
        z = unit(n)
        ts.observe("y", Normal(0.5 * z, 0.5), 1.5 - 0.5 * z)

    with pytest.raises(ValueError, match="computes both the value of 'y' and the location"):
        inferred(model, {"y": 1.5})
    assert_near(inferred(model, {}))


def dosed(n, record=ts.covariate):
    dose = record("dose", 2 * torch.rand(n))
    ts.observe("y", Normal(dose * unit(n), 0.5))


@pytest.mark.parametrize(
    "record", [ts.covariate, lambda name, value: ts.observe(name, None, value)]
)
def test_an_input_is_stored_and_given_and_leaves_the_weights_on(record, tmp_path):
    dataset = ts.save_dataset(dosed, tmp_path, 500, args=(record,), seed=0, vectorize=500)
    assert dataset[0].variable("dose").kind == "observed"
    for network in (None, InferenceNetwork(dataset)):
        result = inferred(dosed, {"dose": 1.0, "y": 1.5}, network, args=(record,))
        assert result.weighted and abs(result.log_evidence + 1.93) < 0.06
        assert_near(result)


def test_a_covariate_must_be_given_unless_it_is_constant_or_unknown():
    with pytest.raises(ValueError, match="observed lacks the covariate 'dose'"):
        inferred(dosed, {"y": 1.5})
    assert inferred(dosed, {"y": 1.5, "dose": None}).std("dose") > 0.3

    def constant():
        ts.observe("y", Normal(ts.covariate("dose", 1.0) * ts.sample("z", Normal(0.0, 1.0)), 0.5))

    assert abs(posterior(constant, None, {"y": 1.5}, 250, seed=0).mean("z") - 1.2) < 0.2
    assert ts.covariate("dose", 3) == 3


@pytest.mark.parametrize("value", [lambda z: z + torch.randn(len(z)), torch.zeros_like])
def test_a_simulators_output_or_its_placeholder_is_never_taken_for_an_input(value):
    def model(n):
        ts.observe("x", None, value(z := unit(n)))
        ts.observe("y", Normal(z, 0.5))

    with pytest.raises(ValueError, match="'x' is observed without a distribution"):
        inferred(model, {"x": 1.0, "y": 1.5})
    assert_near(inferred(model, {"x": None, "y": 1.5}))


def test_a_missing_observation_is_drawn_and_adds_no_weight(tmp_path):
    def model(n):
        z = unit(n)
        for _ in range(3):
            ts.observe("y", Normal(z, 0.5))

    dataset = ts.save_dataset(model, tmp_path, 1000, seed=0, vectorize=1000)
    train(network := InferenceNetwork(dataset), dataset, num_traces=2000)
    for each in (None, network):
        result = inferred(model, {"y": None, "y#2": 1.5, "y#3": None}, each)
        assert_near(result)
        assert_near(result, 1.2, 0.45**0.5, "y#3")
        assert abs(result.log_evidence + 1.93) < 0.06


def failing(how):
    z = ts.sample("z", Normal(0.0, 1.0))
    if z < -0.524:  # This is 30% of the prior.
        if how == "raise":
            raise RuntimeError("the solver diverged")
        while how == "max_length":
            ts.sample("more", Normal(0.0, 1.0))
    ts.observe("y", Normal(z, 10.0))


@pytest.mark.parametrize("how", ["raise", "max_length"])
def test_a_failed_run_has_no_weight_and_is_counted(how):
    options = {"args": (how,), "seed": 0, "max_length": 5}
    result = posterior(failing, None, {"y": 0.0}, 700, max_failures=500, **options)
    assert 220 < len(result.failures) < 380
    assert abs(result.log_evidence - math.log(0.7) + 3.226) < 0.08
    for workers in (1, 2):
        with pytest.raises(ts.SimulatorError, match="max_failures"):
            posterior(failing, None, {"y": 0.0}, 700, max_failures=200, workers=workers, **options)


def test_a_run_that_hangs_has_failed():
    def model():
        time.sleep(60 * (ts.sample("z", Normal(0.0, 1.0)).item() > 1.8))
        ts.observe("y", Normal(0.0, 1.0))

    result = posterior(model, None, {"y": 0.0}, 60, seed=0, timeout=0.5, max_failures=10)
    assert result.failures and max(trace["z"] for trace in result.traces) <= 1.8


def test_failures_count_rightly_after_refining():
    def model():
        z = ts.sample("z", td.Uniform(0.0, 1.0))
        if z > 0.15:
            raise RuntimeError("the solver diverged")
        ts.observe("y", Normal(z, 0.01))

    result = posterior(model, None, {"y": 0.1}, 300, seed=0, refine=1000, max_failures=10_000)
    assert abs(result.log_evidence) < 0.12


def test_a_value_that_is_computed_from_an_uncontrolled_choice_stays():
    def model(n):
        error = ts.sample("error", Normal(torch.zeros(n), 1.0), control=False)
        ts.observe("y", Normal(torch.zeros(n), 0.5), 2 - unit(n) - error)

    assert_near(inferred(model, {"y": 0.0}), 0.889, 0.745)


@pytest.mark.parametrize("seed", range(3))
def test_an_output_that_rarely_changes_is_not_taken_for_an_input(seed):
    def model():
        z = ts.sample("z", Normal(0.0, 1.0))
        ts.observe("y", Normal(z, 1.0))
        ts.observe("alarm", None, z > 2)

    with pytest.raises(ValueError, match="'alarm' is observed without a distribution"):
        posterior(model, None, {"y": 4.0, "alarm": False}, 500, seed=seed)


def test_a_models_own_draw_may_be_boolean():
    def model(n):
        chance = ts.sample("z", td.Uniform(torch.zeros(n), 1.0))[:, None].expand(n, 3)
        ts.observe("y", td.Bernoulli(chance), torch.rand(n, 3) < chance)

    assert_near(inferred(model, {"y": [True, True, False]}), 0.6, 0.2)
