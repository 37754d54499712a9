"""Data that come from an event whose prior probability is 0.0001. No ordinary run has it."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributions as td

import tracestore as ts
from tracestore.inference import UnreliableError, posterior

RARE, SHIFT = 1e-4, 4.5
ODDS = RARE / (1 - RARE) * math.exp(SHIFT**2 / 2)
EXACT = ODDS / (1 + ODDS)
FAR_COMPONENT = td.MixtureSameFamily(
    td.Categorical(torch.tensor([1 - RARE, RARE])), td.Normal(torch.tensor([0.0, 30.0]), 1.0)
)
EVENTS = {
    "threshold": (td.Uniform(0.0, 1.0), lambda value: value < RARE),
    "count": (td.Poisson(RARE), lambda value: value > 0),
    "waiting time": (td.Exponential(RARE), lambda value: value < 1),
    "component": (FAR_COMPONENT, lambda value: value > 15),
    "category": (td.Bernoulli(RARE), lambda value: value > 0),
}


def model(*rows, event, control=True):
    prior, has_happened = EVENTS[event]
    happened = has_happened(ts.sample("cause", prior.expand(rows), control=control)).float()
    ts.tag("happened", happened)
    ts.observe("y", td.Normal(SHIFT * happened, 1.0))


def infer(y, model=model, *, seed=0, vectorize=1000, refine=None, **kwargs):
    options = {"seed": seed, "vectorize": vectorize, "refine": refine, "kwargs": kwargs}
    return posterior(model, None, {"y": y}, **options)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("event", EVENTS)
def test_a_rare_event_that_explains_the_data_is_found(event, seed):
    assert infer(SHIFT, event=event, seed=seed).mean("happened") == pytest.approx(EXACT, rel=0.1)


def test_it_is_found_in_single_runs():
    result = infer(SHIFT, event="count", vectorize=None)
    assert result.mean("happened") == pytest.approx(EXACT, rel=0.1)


def test_it_is_found_beside_choices_that_the_data_pin_down():
    def with_gains(n):
        gains = ts.sample("gains", td.Normal(torch.zeros(n, 4), 3.0))
        model(n, event="count")
        ts.observe("readings", td.Normal(gains, 0.05))

    observed = {"y": SHIFT, "readings": [1.0, 2.0, -1.0, 0.0]}
    result = posterior(with_gains, None, observed, seed=0, vectorize=1000)
    assert result.mean("happened") == pytest.approx(EXACT, rel=0.1)


@pytest.mark.parametrize("options", [{"refine": 0}, {"control": False}])
def test_a_rare_event_that_refining_may_not_reach_is_refused(options):
    with pytest.raises(UnreliableError, match="Rare values of 'cause' explain the data better"):
        infer(SHIFT, event="count", **options)


def test_an_uncontrolled_rare_category_is_tried_in_long_runs_too():
    def with_noise(n):
        ts.sample("noise", td.Normal(torch.zeros(n, 100), 1.0), control=False)
        model(n, event="category", control=False)

    result = posterior(with_noise, None, {"y": SHIFT}, 20_000, seed=0, vectorize=20_000)
    assert result.mean("happened") == pytest.approx(EXACT, rel=0.1)


@pytest.mark.parametrize("event", EVENTS)
def test_ordinary_data_are_not_refused(event):
    result = infer(0.5, event=event, control=False)
    assert result.mean("happened") < RARE and result.ess > 900


def raises():
    raise OverflowError


@pytest.mark.parametrize("fault", [raises, lambda: os._exit(1), lambda: time.sleep(1000)])
def test_a_model_that_fails_at_rare_values_of_one_choice_is_searched_at_the_others(fault):
    def fragile(n):
        if (ts.sample("gain", td.Poisson(torch.full([n], 1e-5))) > 0).any():
            fault()
        model(n, event="count")

    with pytest.raises(UnreliableError, match="Rare values of 'cause'"):
        infer(SHIFT, fragile, refine=0)


def test_a_model_that_hangs_in_a_fork_is_searched_in_this_process():
    with ThreadPoolExecutor(1) as pool:

        def threaded(n):
            pool.submit(int).result()
            model(n, event="count")

        assert infer(SHIFT, threaded).mean("happened") == pytest.approx(EXACT, rel=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_branch_with_a_choice_of_its_own_is_found(seed):
    def branching(n):
        happened = ts.sample("cause", td.Uniform(torch.zeros(n), 1.0)) < RARE
        size = ts.sample("size", td.Normal(torch.zeros(n), 10.0), where=happened)
        ts.tag("happened", happened.float())
        ts.observe("y", td.Normal(size * happened, 1.0))

    assert infer(8.0, branching, seed=seed).mean("happened") > 0.99


def test_an_event_that_the_first_runs_met_by_luck_is_not_refined_away():
    """Neither refining nor the search can reach an event that the model draws by itself."""

    def lucky(n):
        ts.sample("unused", td.Normal(torch.zeros(n), 1.0))
        happened = (torch.rand(n) < 3 * RARE).float()
        ts.tag("happened", happened)
        ts.observe("y", td.Normal(SHIFT * happened, 1.0))

    options = {"vectorize": 1000, "refine": 0, "check": False}
    first = (posterior(lucky, None, {"y": SHIFT}, seed=seed, **options) for seed in range(12))
    seeds = [seed for seed, result in enumerate(first) if result.mean("happened") > 0.5]
    assert len(seeds) > 1
    for seed in seeds:
        with pytest.raises(UnreliableError, match="effective sample size"):
            infer(SHIFT, lucky, seed=seed)


class BooleanCoin(td.Bernoulli):
    def sample(self, shape=()):
        return super().sample(shape).bool()


def test_boolean_choices_stay_boolean():
    def coins(n):
        own = ts.sample("own", td.Bernoulli(torch.full([n], 0.5)), value=torch.rand(n) < 0.5)
        rare = ts.sample("rare", BooleanCoin(torch.full([n], RARE)), control=False)
        ts.observe("y", td.Normal((own & ~rare).float(), 1.0))

    result = infer(1.5, coins)
    assert result.mean("own") == pytest.approx(1 / (1 + math.exp(-1)), rel=0.1)
