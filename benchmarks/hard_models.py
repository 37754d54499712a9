"""Models whose posteriors a trained network proposes badly, with their exact answers.

They follow `exact_models`. Those with a method `data(seed)` have observations that few of their
own simulations resemble.
"""

import math

import torch
from torch.distributions import (
    Beta,
    Binomial,
    Categorical,
    Gamma,
    HalfNormal,
    MultivariateNormal,
    Normal,
    Poisson,
)

import tracestore as ts
from benchmarks.exact_models import midpoints, mixed_moments


class Regression:
    """A linear regression on 200 random rows of four covariates."""

    rows, columns = 200, 4

    def __call__(self, n):
        design = ts.observe("design", Normal(0.0, 1.0).expand([n, self.rows, self.columns]))
        slopes = ts.sample("slopes", Normal(torch.zeros(n, self.columns), 1.0))
        ts.observe("y", Normal((design @ slopes[..., None])[..., 0], 1.0))

    def exact(self, observed):
        design, y = observed["design"].double(), observed["y"].double()
        log_evidence, mean, covariance = linear_gaussian(design, torch.ones(self.columns), 1.0, y)
        log_evidence += Normal(0.0, 1.0).log_prob(design).sum()
        return log_evidence, {"slopes": (mean, covariance.diagonal().sqrt())}


class Radon:
    """A regression with a level for each of 85 counties, which have 919 homes in unequal shares."""

    counties, homes = 85, 919

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.floor = (torch.rand(self.homes, generator=generator) < 0.17).float()
        sizes = torch.randn(self.counties, generator=generator).exp()
        self.county = sizes.multinomial(self.homes, True, generator=generator)

    def __call__(self, n):
        mean = ts.sample("mean", Normal(torch.zeros(n), 10.0))
        slope = ts.sample("slope", Normal(torch.zeros(n), 10.0))
        spread = ts.sample("spread", HalfNormal(torch.ones(n)))
        noise = ts.sample("noise", HalfNormal(torch.ones(n)))
        prior = Normal(mean[:, None], spread[:, None]).expand([n, self.counties])
        level = ts.sample("level", prior)
        ts.observe("y", Normal(level[:, self.county] + slope[:, None] * self.floor, noise[:, None]))

    def data(self, seed):
        generator = torch.Generator().manual_seed(seed)
        level = 1.5 + 0.33 * torch.randn(self.counties, generator=generator)
        noise = 0.75 * torch.randn(self.homes, generator=generator)
        return {"y": level[self.county] - 0.7 * self.floor + noise}

    def exact(self, observed):
        """Given the spread and the noise, all else is a linear regression."""
        dummies = torch.eye(self.counties)[self.county]
        design = torch.cat([torch.ones(self.homes, 1), self.floor[:, None], dummies], 1).double()
        spread, noise = torch.cartesian_prod(midpoints(0, 0.8, 40), midpoints(0.6, 0.9, 30)).T
        scales = torch.cat([10 + torch.zeros(1200, 2), spread[:, None].expand(-1, 85)], 1)
        logs, means, covariances = linear_gaussian(design, scales, noise, observed["y"].double())
        logs += HalfNormal(1.0).log_prob(spread) + HalfNormal(1.0).log_prob(noise)
        weights, variances = logs.softmax(0), covariances.diagonal(0, 1, 2)
        return logs.logsumexp(0) + math.log(0.02 * 0.01), {
            "mean": mixed_moments(weights, means[:, 0], variances[:, 0]),
            "slope": mixed_moments(weights, means[:, 1], variances[:, 1]),
            "spread": mixed_moments(weights, spread),
            "noise": mixed_moments(weights, noise),
        }


class VagueBinomial:
    """A logistic regression on eight doses under Normal(0, 100) priors. Nearly every simulation
    has only zeros and full counts."""

    doses, trials = torch.linspace(-1.0, 2.5, 8), 60

    def __call__(self, n):
        intercept = ts.sample("intercept", Normal(torch.zeros(n), 100.0))
        slope = ts.sample("slope", Normal(torch.zeros(n), 100.0))
        ts.observe("y", self._counts(intercept, slope))

    def data(self, seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return {"y": self._counts(torch.tensor([-0.8]), torch.tensor([1.3])).sample()[0]}

    def exact(self, observed):
        intercept, slope = torch.cartesian_prod(midpoints(-3, 1, 200), midpoints(0, 4, 200)).T
        logs = self._counts(intercept, slope).log_prob(observed["y"].double()).sum(1)
        logs += Normal(0.0, 100.0).log_prob(torch.stack([intercept, slope])).sum(0)
        weights = logs.softmax(0)
        found = {
            "intercept": mixed_moments(weights, intercept),
            "slope": mixed_moments(weights, slope),
        }
        return logs.logsumexp(0) + 2 * math.log(0.02), found

    def _counts(self, intercept, slope):
        return Binomial(self.trials, logits=intercept[:, None] + slope[:, None] * self.doses)


class Batting:
    """Partial pooling of 18 players' hits in 45 tries, written for Pyro and not vectorized.
    It is the Beta-Binomial form of that model, with a Pareto prior on the concentration."""

    players, tries, vectorized = 18, 45, False

    def __call__(self):
        import pyro
        import pyro.distributions as pd

        mean = pyro.sample("mean", pd.Uniform(0.0, 1.0))
        concentration = pyro.sample("concentration", pd.Pareto(1.0, 1.5))
        with pyro.plate("players", self.players):
            skill = pyro.sample("skill", pd.Beta(mean * concentration, (1 - mean) * concentration))
            pyro.sample("y", pd.Binomial(self.tries, skill), obs=torch.zeros(self.players))

    def data(self, seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return {"y": Binomial(self.tries, Beta(27.0, 73.0).sample([self.players])).sample()}

    def exact(self, observed):
        """The concentration's posterior has no variance, so it is left out."""
        mean, log_size = torch.cartesian_prod(midpoints(0, 1, 400), midpoints(0, 14, 280)).T
        y, size = observed["y"].double(), log_size.exp()[:, None]
        first, second = mean[:, None] * size, (1 - mean[:, None]) * size
        skills, half = Beta(first + y, second + self.tries - y), torch.tensor(0.5).double()
        terms = Beta(first, second).log_prob(half) - skills.log_prob(half)
        logs = (terms + Binomial(self.tries, half).log_prob(y)).sum(1) - 1.5 * log_size
        weights = logs.softmax(0)
        return logs.logsumexp(0) + math.log(1.5 * 0.05 / 400), {
            "mean": mixed_moments(weights, mean),
            "skill": mixed_moments(weights, skills.mean, skills.variance),
        }


class ChangePoint:
    """A series of counts whose rate changes once."""

    shape, rate = 2.0, 0.5

    def __init__(self, steps=100):
        self.steps = steps

    def __call__(self, n):
        change = ts.sample("change", Categorical(torch.ones(n, self.steps)))
        before = ts.sample("before", Gamma(torch.full([n], self.shape), self.rate))
        after = ts.sample("after", Gamma(torch.full([n], self.shape), self.rate))
        early = torch.arange(self.steps) < change[:, None]
        ts.observe("y", Poisson(torch.where(early, before[:, None], after[:, None])))

    def by_change(self, observed):
        """Returns the log joint density of each change point, and the two rates' posteriors."""
        y, lengths = observed["y"].double(), torch.arange(self.steps).double()
        sums = y.cumsum(0) - y
        lengths, sums = (
            torch.stack([lengths, self.steps - lengths]),
            torch.stack([sums, y.sum() - sums]),
        )
        rates, one = Gamma(self.shape + sums, self.rate + lengths), torch.tensor(1.0).double()
        logs = (Gamma(self.shape, self.rate).log_prob(one) - rates.log_prob(one)).sum(0)
        return logs + Poisson(one).log_prob(y).sum() - math.log(self.steps), rates

    def exact(self, observed):
        logs, rates = self.by_change(observed)
        weights = logs.softmax(0)
        return logs.logsumexp(0), {
            "change": mixed_moments(weights, torch.arange(self.steps).double()),
            "before": mixed_moments(weights, rates.mean[0], rates.variance[0]),
            "after": mixed_moments(weights, rates.mean[1], rates.variance[1]),
        }


def linear_gaussian(design, scales, noise, y):
    """Solves y = design @ z + noise, where z has independent normal priors with these scales.

    `scales` may be [..., columns], with `noise` a number or [...]. Returns the log evidence, and
    the posterior's mean and covariance.
    """
    noise, scales = torch.as_tensor(noise).double()[..., None], scales.double()
    covariance = (design.T @ design / noise[..., None] ** 2 + scales.pow(-2).diag_embed()).inverse()
    mean = (covariance @ (design.T @ y / noise**2)[..., None])[..., 0]
    logs = Normal(mean @ design.T, noise).log_prob(y).sum(-1) + Normal(0, scales).log_prob(
        mean
    ).sum(-1)
    density = MultivariateNormal(mean, covariance, validate_args=False).log_prob(mean)
    return logs - density, mean, covariance
