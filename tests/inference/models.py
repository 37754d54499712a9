"""Models whose posteriors are known exactly.

Each function gives a Case: a model, what was observed, and the exact answers.
"""

import math
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
import torch.distributions as td
from torch import tensor

import tracestore as ts
from tracestore.inference import InferenceNetwork, posterior, train

CASES = {}
#: Returns what a proposal gives by itself, however poor that is.
unrefined = partial(posterior, refine=0, check=False)


@dataclass
class Case:
    model: object
    observed: dict
    log_evidence: float
    #: By key, or by function of a trace: the mean and the standard deviation.
    moments: dict = field(default_factory=dict)


def case(function):
    CASES[function.__name__] = function
    return function


def trained(model, path, count=2000, num_traces=15_000, **options):
    dataset = ts.save_dataset(model, path, count, seed=0)
    network = InferenceNetwork(dataset, width=32, **options)
    train(network, dataset, num_traces=num_traces, batch_size=128, learning_rate=0.01)
    return network


def log_densities(model, trace):
    """Returns the log prior and the log likelihood, from a run of the model on a trace's values."""
    values, priors, likelihoods = iter(v.value for v in trace.variables if v.kind != "tag"), [], []

    def statement(terms, name, distribution, where=None):
        terms.append(distribution.log_prob(value := next(values)).sum())
        return value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ts, "sample", partial(statement, priors))
        patch.setattr(ts, "observe", partial(statement, likelihoods))
        model()
    return float(sum(priors)), float(sum(likelihoods))


def conjugate(prior, likelihood, y, exact):
    """The evidence is prior * likelihood / posterior, at any point."""

    def model():
        ts.observe("y", likelihood(ts.sample("x", prior)))

    at = exact.mean
    evidence = prior.log_prob(at).sum() + likelihood(at).log_prob(y).sum()
    evidence = evidence - exact.log_prob(at).sum()
    return Case(model, {"y": y}, float(evidence), {"x": (exact.mean, exact.stddev)})


def on_a_grid(prior, likelihood, y, grid):
    """For a scalar: by summing over the values of a discrete one, or over a fine grid."""

    def model():
        ts.observe("y", likelihood(ts.sample("x", prior)))

    joint = prior.log_prob(grid) + likelihood(grid).log_prob(y) + (grid[1] - grid[0]).log()
    weights = joint.softmax(0)
    mean = (weights * grid).sum()
    std = (weights * (grid - mean) ** 2).sum().sqrt()
    return Case(model, {"y": y}, float(joint.logsumexp(0)), {"x": (mean, std)})


@case
def real():
    exact = td.Normal(100 + 0.9 * 4, math.sqrt(0.9))
    return conjugate(td.Normal(100.0, 3.0), lambda x: td.Normal(x, 1.0), tensor(104.0), exact)


@case
def positive():
    counts = tensor([6.0, 3.0, 5.0])
    exact = td.Gamma(2 + counts.sum(), 0.5 + 3)
    return conjugate(td.Gamma(2.0, 0.5), lambda x: td.Poisson(x.expand(3)), counts, exact)


@case
def bounded_in_float64():
    one = tensor(1.0, dtype=torch.float64)
    prior, exact = td.Beta(2 * one, one), td.Beta(2 * one + 7, one + 33)
    return conjugate(prior, lambda x: td.Binomial(40, x), 7 * one, exact)


@case
def simplex():
    counts = tensor([20.0, 3.0, 7.0])
    prior, exact = td.Dirichlet(torch.ones(3)), td.Dirichlet(1 + counts)
    return conjugate(prior, lambda x: td.Multinomial(30, x), counts, exact)


@case
def correlated_vector():
    covariance = 0.6 * torch.ones(4, 4) + 0.4 * torch.eye(4)
    design, y = tensor([[1.0, 1, 0, 0], [0, 1, -1, 0], [1, 0, 0, -2]]), tensor([1.0, -0.5, 0.7])
    precision = covariance.inverse() + design.T @ design / 0.3**2
    exact = td.MultivariateNormal(precision.inverse() @ design.T @ y / 0.3**2, None, precision)
    prior = td.MultivariateNormal(torch.zeros(4), covariance)
    return conjugate(prior, lambda x: td.Normal(design @ x, 0.3), y, exact)


@case
def positive_matrix():
    counts = tensor([[0.0, 4.0], [7.0, 2.0]])
    prior, exact = td.Gamma(torch.full((2, 2), 2.0), 0.5), td.Gamma(2 + counts, 1.5)
    return conjugate(prior, td.Poisson, counts, exact)


@case
def wide_vector():
    y = 5 * torch.randn(40, generator=torch.Generator().manual_seed(0))
    y[0], y[-1], noise = -2.0, 2.0, tensor([0.5, *[5.0] * 38, 0.5])
    gain = 1 / (1 + noise**2)
    prior, exact = td.Normal(torch.zeros(40), 1.0), td.Normal(gain * y, (1 - gain).sqrt())
    return conjugate(prior, lambda x: td.Normal(x, noise), y, exact)


@case
def binary():
    return on_a_grid(
        td.Bernoulli(0.05), lambda x: td.Normal(x, 0.3), tensor(0.8), torch.arange(2.0)
    )


@case
def counts():
    prior = td.Poisson(30.0)
    return on_a_grid(prior, lambda x: td.Normal(x, 1.0), tensor(22.4), torch.arange(100.0))


@case
def counts_at_a_bound():
    prior = td.Binomial(6, 0.7)
    return on_a_grid(prior, lambda x: td.Normal(x, 0.6), tensor(6.2), torch.arange(7.0))


@case
def heavy_tails():
    prior, grid = td.Cauchy(0.0, 1.0), torch.linspace(-50, 50, 20001)
    return on_a_grid(prior, lambda x: td.Normal(x, 0.5), tensor(6.0), grid)


@case
def two_modes():
    prior, grid = td.Uniform(-2.0, 3.0), torch.linspace(-2, 2.9999, 20001)
    return on_a_grid(prior, lambda x: td.Normal(x * x, 0.2), tensor(2.0), grid)


@case
def angle():
    prior, grid = td.VonMises(3.0, 1.0), torch.linspace(-math.pi, math.pi, 20001)
    return on_a_grid(prior, lambda x: td.Normal(x.sin(), 0.1), tensor(0.7), grid)


@case
def shifted_exponential():
    """Its declared support is the real line."""
    prior = td.TransformedDistribution(td.Exponential(1.0), [td.AffineTransform(2.0, -1.0)])
    grid = torch.linspace(-10, 1.9999, 20001)
    return on_a_grid(prior, lambda x: td.Normal(x, 0.3), tensor(2.0), grid)


@case
def branches():
    def model():
        k = ts.sample("k", td.Categorical(tensor([0.5, 0.0, 0.3, 0.2])))
        assert k != 1
        total = sum(ts.sample("z", td.Normal(1.0, 0.5)) for _ in range(int(k) + 1))
        ts.observe("y", td.Normal(total, 0.2))

    n = torch.arange(1.0, 5.0)
    variance = n * 0.25 + 0.04
    joint = tensor([0.5, 0.0, 0.3, 0.2]).log() + td.Normal(n, variance.sqrt()).log_prob(tensor(2.2))
    weights, gain = joint.softmax(0), 0.25 / variance
    first = td.MixtureSameFamily(
        td.Categorical(weights), td.Normal(1 + gain * (2.2 - n), 0.5 * (1 - gain).sqrt())
    )
    k = weights @ (n - 1)
    moments = {"k": (k, (weights @ (n - 1 - k) ** 2).sqrt()), "z": (first.mean, first.stddev)}
    return Case(model, {"y": 2.2}, float(joint.logsumexp(0)), moments)


@case
def rejection_loop():
    def model():
        while (x := ts.sample("draw", td.Normal(0.0, 1.0))) < 0:
            pass
        ts.observe("y", td.Normal(ts.tag("x", x), 0.2))

    grid = torch.linspace(0, 6, 20001)
    exact = on_a_grid(td.HalfNormal(1.0), lambda x: td.Normal(x, 0.2), tensor(1.5), grid)
    exact.model = model
    return exact


@case
def hidden_markov_model():
    moves = tensor([[0.8, 0.1, 0.1], [0.2, 0.6, 0.2], [0.1, 0.3, 0.6]])
    levels, ys = tensor([-1.0, 0.0, 1.5]), tensor([1.2, 0.9, -0.4, -1.1, 0.2])

    def model():
        state = 0
        for _ in ys:
            state = ts.sample("state", td.Categorical(moves[state]))
            ts.observe("y", td.Normal(levels[state], 0.5))

    paths = torch.cartesian_prod(*[torch.arange(3)] * len(ys))
    before = torch.nn.functional.pad(paths[:, :-1], (1, 0))
    joint = (moves[before, paths].log() + td.Normal(levels[paths], 0.5).log_prob(ys)).sum(1)
    mean = joint.softmax(0) @ paths.float()
    std = (joint.softmax(0) @ (paths - mean) ** 2).sqrt()
    suffixes = ["", "#2", "#3", "#4", "#5"]
    moments = {f"state{s}": pair for s, pair in zip(suffixes, zip(mean, std))}
    return Case(
        model, {f"y{s}": y for s, y in zip(suffixes, ys)}, float(joint.logsumexp(0)), moments
    )
