"""Vectorized models with hundreds of choices, whose posteriors are known exactly.

Each model has a method `exact(observed)`, which takes the observations by address. It returns the
log evidence, and a dict with the posterior mean and standard deviation of every choice, by address.
"""

import math

import torch
from torch.distributions import Categorical, HalfNormal, MultivariateNormal, Normal, Uniform

import tracestore as ts


class Tracking:
    """A state-space model, with a hidden position and a measurement of it at each step."""

    def __init__(self, steps=100, memory=0.9, noise=0.7):
        self.steps, self.memory, self.noise = steps, memory, noise

    def __call__(self, n):
        _track(n, self.steps, self.memory, self.noise)

    def exact(self, observed):
        memory = torch.tensor([[self.memory]], dtype=torch.float64)
        y = _series(observed, self.steps)
        log_evidence, means, variances = _kalman(y, memory, torch.eye(1).double(), self.noise)
        return log_evidence, _by_step("x", means[:, 0], variances[:, 0].sqrt())


class UnknownDynamics:
    """`Tracking`, with a memory and a noise level that are choices too."""

    memories, noises = (0.0, 0.95), (0.3, 1.5)

    def __init__(self, steps=100):
        self.steps = steps

    def __call__(self, n):
        memory = ts.sample("memory", Uniform(*self.memories).expand([n]))
        noise = ts.sample("noise", Uniform(*self.noises).expand([n]))
        _track(n, self.steps, memory, noise)

    def exact(self, observed):
        """Smooths at each point of a grid of memories and noise levels, and mixes the results."""
        memory, noise = torch.cartesian_prod(
            midpoints(*self.memories, 150), midpoints(*self.noises, 150)
        ).T
        y = _series(observed, self.steps)
        logs, means, variances = _kalman(y, memory[:, None, None], torch.eye(1).double(), noise)
        weights = logs.softmax(0)
        moments = {"memory": mixed_moments(weights, memory), "noise": mixed_moments(weights, noise)}
        moments |= _by_step("x", *mixed_moments(weights, means[..., 0].T, variances[..., 0].T))
        return logs.logsumexp(0) - math.log(len(logs)), moments


class PositionAndVelocity:
    """A damped oscillator, whose state is one choice of two correlated numbers at each step.
    Only the first number, the position, is measured."""

    dynamics = torch.tensor([[0.9, 0.5], [-0.1, 0.8]])
    covariance = torch.tensor([[0.25, 0.25], [0.25, 0.5]])

    def __init__(self, steps=100, noise=0.7):
        self.steps, self.noise = steps, noise

    def __call__(self, n):
        state, root = torch.zeros(n, 2), torch.linalg.cholesky(self.covariance)
        for _ in range(self.steps):
            state = ts.sample("state", MultivariateNormal(state @ self.dynamics.T, scale_tril=root))
            ts.observe("y", Normal(state[:, 0], self.noise))

    def exact(self, observed):
        log_evidence, means, variances = _kalman(
            _series(observed, self.steps),
            self.dynamics.double(),
            self.covariance.double(),
            self.noise,
        )
        return log_evidence, _by_step("state", means, variances.sqrt())


class Regimes:
    """A hidden Markov model with three states, each with its own level of the measurements."""

    moves = torch.tensor([[0.8, 0.15, 0.05], [0.1, 0.8, 0.1], [0.2, 0.1, 0.7]])
    levels = torch.tensor([-1.5, 0.0, 2.0])

    def __init__(self, steps=100):
        self.steps = steps

    def __call__(self, n):
        state = torch.zeros(n, dtype=torch.int64)
        for _ in range(self.steps):
            state = ts.sample("state", Categorical(self.moves[state]))
            ts.observe("y", Normal(self.levels[state], 1.0))

    def exact(self, observed):
        """The forward-backward algorithm, in logs."""
        moves = self.moves.double().log()
        fits = Normal(self.levels.double(), 1.0).log_prob(_series(observed, self.steps)[:, None])
        forward, backward = [moves[0] + fits[0]], [torch.zeros(3, dtype=torch.float64)]
        for fit in fits[1:]:
            forward.append((forward[-1][:, None] + moves).logsumexp(0) + fit)
        for fit in fits[1:].flip(0):
            backward.append((moves + fit + backward[-1]).logsumexp(1))
        shares = (torch.stack(forward) + torch.stack(backward[::-1])).softmax(1)
        states = torch.arange(3, dtype=torch.float64)
        means, deviations = zip(*(mixed_moments(each, states) for each in shares))
        return forward[-1].logsumexp(0), _by_step("state", means, deviations)


class Clinics:
    """A hierarchical model, with an effect for each clinic and several measurements of each."""

    mean_scale, spread_scale, noise = 3.0, 2.0, 2.0

    def __init__(self, clinics=100, visits=5):
        self.clinics, self.visits = clinics, visits

    def __call__(self, n):
        mean = ts.sample("mean", Normal(torch.zeros(n), self.mean_scale))
        spread = ts.sample("spread", HalfNormal(torch.full([n], self.spread_scale)))
        shape = [n, self.clinics]
        effect = ts.sample("effect", Normal(mean[:, None], spread[:, None]).expand(shape))
        ts.observe("y", Normal(effect[..., None], self.noise).expand([*shape, self.visits]))

    def exact(self, observed):
        """Given the spread, all else is Gaussian. So it mixes the answers on a grid of spreads."""
        y, spread = observed["y"].double(), midpoints(0, 6 * self.spread_scale, 2400)[:, None]
        averages, average_variance = y.mean(1), self.noise**2 / self.visits
        total = spread**2 + average_variance
        mean_variance = 1 / (self.clinics / total + self.mean_scale**-2)
        mean = mean_variance * averages.sum() / total
        shrinkage = average_variance / total
        effect = shrinkage * mean + (1 - shrinkage) * averages
        effect_variance = shrinkage * spread**2 + shrinkage**2 * mean_variance

        # The evidence is the joint density over the posterior density, at any point.
        logs = Normal(effect[..., None], self.noise).log_prob(y).sum((1, 2))
        logs += Normal(mean, spread).log_prob(effect).sum(1)
        logs -= Normal(effect, (shrinkage * spread**2).sqrt()).log_prob(effect).sum(1)
        logs += Normal(0.0, self.mean_scale).log_prob(mean)[:, 0]
        logs -= Normal(mean, mean_variance.sqrt()).log_prob(mean)[:, 0]
        logs += HalfNormal(self.spread_scale).log_prob(spread)[:, 0]
        weights = logs.softmax(0)
        return logs.logsumexp(0) + math.log(spread[1, 0] - spread[0, 0]), {
            "mean": mixed_moments(weights, mean[:, 0], mean_variance[:, 0]),
            "spread": mixed_moments(weights, spread[:, 0]),
            "effect": mixed_moments(weights, effect, effect_variance),
        }


def observed_in(trace):
    """A trace's observations by address, as `posterior` and `exact` take them."""
    return {each.address: each.value for each in trace.variables if each.kind == "observed"}


def repeats(name, count):
    """The addresses of a statement that a model makes `count` times."""
    return [f"{name}#{number}" if number > 1 else name for number in range(1, count + 1)]


def _track(n, steps, memory, noise):
    x = torch.zeros(n)
    for _ in range(steps):
        x = ts.sample("x", Normal(memory * x, 1.0))
        ts.observe("y", Normal(x, noise))


def _series(observed, steps):
    return torch.tensor([float(observed[key]) for key in repeats("y", steps)], dtype=torch.float64)


def _by_step(name, means, deviations):
    return dict(zip(repeats(name, len(means)), zip(means, deviations)))


def midpoints(low, high, count):
    """The centres of `count` equal cells."""
    edges = torch.linspace(low, high, count + 1, dtype=torch.float64)
    return (edges[:-1] + edges[1:]) / 2


def mixed_moments(weights, means, variances=0.0):
    """The mean and standard deviation of a mixture, whose components are along the first axis."""
    mean = weights @ means
    return mean, (weights @ (variances + (means - mean).square())).sqrt()


def _kalman(y, dynamics, covariance, noise):
    """A Kalman filter and smoother, for a state that starts at zero and whose first number is
    measured. `dynamics` is [..., d, d], and `noise` is a number or has the batch shape [...].

    Returns the log evidence [...], and the states' means and variances [steps, ..., d].
    """
    mean, spread = torch.zeros_like(dynamics[..., :1]), torch.zeros_like(dynamics)
    log_evidence, predicted, filtered = 0.0, [], []
    for value in y:
        mean, spread = dynamics @ mean, dynamics @ spread @ dynamics.mT + covariance
        predicted.append((mean, spread))
        variance = spread[..., 0, 0] + noise**2
        log_evidence += Normal(mean[..., 0, 0], variance.sqrt()).log_prob(value)
        gain = spread[..., :1] / variance[..., None, None]
        mean, spread = mean + gain * (value - mean[..., :1, :]), spread - gain * spread[..., :1, :]
        filtered.append((mean, spread))

    means, variances = [mean[..., 0]], [spread.diagonal(0, -2, -1)]
    for (own_mean, own_spread), (next_mean, next_spread) in zip(filtered[-2::-1], predicted[::-1]):
        gain = torch.linalg.solve(next_spread, dynamics @ own_spread).mT
        mean = own_mean + gain @ (mean - next_mean)
        spread = own_spread + gain @ (spread - next_spread) @ gain.mT
        means.append(mean[..., 0])
        variances.append(spread.diagonal(0, -2, -1))
    return log_evidence, torch.stack(means[::-1]), torch.stack(variances[::-1])
