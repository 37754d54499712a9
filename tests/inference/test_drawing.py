"""Training scores a batch at once, and two samplers draw step by step. All three must agree."""

import pytest
import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from benchmarks.exact_models import observed_in
from tests.inference.models import log_densities, unrefined
from tracestore.inference import InferenceNetwork
from tracestore.inference.sampling import proposals

ROOT = torch.tensor([[1.0, 0.0], [0.8, 0.6]])


def loop(rows):
    x, memory = torch.zeros(rows), ts.sample("memory", td.Uniform(torch.zeros(rows), 1.0))
    for _ in range(12):
        x = ts.sample("x", Normal(memory * x, 1.0))
        ts.observe("y", Normal(x, 1.0))


def loop_and_then_a_series(rows):
    x = [ts.sample(f"x_{step}", td.Gamma(torch.full(rows, 2.0), 1.0)) for step in range(20)]
    ts.observe("y", Normal(torch.stack(x, -1).repeat_interleave(2, -1).cumsum(-1), 0.3))


def correlated_loop(rows):
    state = torch.zeros(*rows, 2)
    for _ in range(10):
        state = ts.sample("state", td.MultivariateNormal(0.7 * state, scale_tril=ROOT))
        ts.observe("y", Normal(state[..., 0], 1.0))


def wide_along_a_series(rows):
    steps = ts.sample("steps", Normal(torch.zeros(*rows, 40), 1.0))
    ts.observe("y", Normal(steps + 0.8 * steps.roll(1, -1), 0.5))


def wide_along_a_set(rows):
    mean = ts.sample("mean", Normal(torch.zeros(rows), 1.0))
    effects = ts.sample("effects", Normal(mean[..., None, None], 1.0).expand([*rows, 40, 2]))
    ts.sample("after", td.Bernoulli(torch.full(rows, 0.3)))
    ts.observe("y", Normal(effects, 1.0))


def places_that_differ(rows):
    x = ts.sample("x", Normal(torch.zeros(*rows, 40), 1.0))
    ts.observe("y", Normal(x * (torch.arange(40) % 5 - 0.5), 0.5))


def discrete_loop(rows):
    for _ in range(10):
        state = ts.sample("state", td.Categorical(torch.tensor([0.2, 0.0, 0.8]).expand(*rows, 3)))
        count = ts.sample("count", td.Poisson(1.0 + state))
        ts.observe("y", Normal(count, 1.0))


def bounded(rows):
    ts.sample("angle", td.VonMises(torch.full(rows, 3.0), 1.0))
    ts.sample("heavy", td.Cauchy(torch.zeros(rows), 1.0))
    ts.observe("y", Normal(ts.sample("shares", td.Dirichlet(torch.ones(*rows, 3))), 1.0))


def branches(rows):
    total = torch.zeros(rows)
    for _ in range(10):
        taken = ts.sample("taken", td.Bernoulli(torch.full(rows, 0.5))) > 0
        if rows or taken:
            z = ts.sample("z", Normal(total, 1.0), where=taken if rows else None)
            total = z.where(taken, total)
        ts.observe("y", Normal(total, 1.0))


MODELS = [
    loop,
    loop_and_then_a_series,
    correlated_loop,
    wide_along_a_series,
    wide_along_a_set,
    places_that_differ,
    discrete_loop,
    bounded,
    branches,
]


@pytest.mark.parametrize("body", MODELS)
def test_both_samplers_draw_with_the_density_that_training_scores(body, tmp_path, monkeypatch):
    dataset = ts.save_dataset(lambda n: body([n]), tmp_path, 600, seed=0, vectorize=600)
    network, generator = InferenceNetwork(dataset, width=16), torch.Generator().manual_seed(0)
    for each in network.parameters():  # Random weights make every input matter.
        each.data += 0.05 * torch.randn(each.shape, generator=generator)
    observed = observed_in(dataset[0])
    monkeypatch.setattr(proposals, "DEFENSIVE_SHARE", 0.0)

    for model, vectorize in ((lambda: body([]), None), (lambda n: body([n]), 8)):
        result = unrefined(model, network, observed, 8, seed=0, vectorize=vectorize)
        joint = [sum(log_densities(lambda: body([]), trace)) for trace in result.traces]
        scored = network.log_prob(ts.collate(result.traces)).detach().double()
        weights = torch.tensor(joint, dtype=torch.float64) - scored
        torch.testing.assert_close(weights, result.log_weights, atol=5e-3, rtol=1e-4)
        assert result.fallback_rate == 0
