"""A suite of small models with exact answers, easy and hard, for judging the checks.

The models in `FIRST` were used while the checks and the network were developed. Those in `SECOND`
played no part in that. Each can run with its likelihood, and most can also hide it.
"""

import math

import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from benchmarks import exact_models, hard_models
from benchmarks.exact_models import midpoints, mixed_moments


class OnGrid:
    """A model of one or two scalar choices, whose posterior is summed over a grid.

    Args:
        data: Takes the choices, each [n, 1], to the distribution of the observation.
        priors: By name, a prior and the range that holds its mass. A discrete one has a `range`.
    """

    can_hide = True

    def __init__(self, data, **priors):
        self.data, self.priors = data, priors

    def __call__(self, n, likelihood=True):
        values = [ts.sample(name, prior.expand([n])) for name, (prior, _) in self.priors.items()]
        _observe(self.data(*(each[:, None] for each in values)), likelihood)

    def exact(self, observed):
        """Each pass shrinks the grid to where the mass is. The evidence isn't computed."""
        spans, count = (
            [span for _, span in self.priors.values()],
            (40_000, 400)[len(self.priors) - 1],
        )
        for _ in range(3):
            axes = [
                torch.tensor(s).double() if type(s) is range else midpoints(*s, count)
                for s in spans
            ]
            values = [each.flatten() for each in torch.meshgrid(*axes, indexing="ij")]
            logs = self.data(*(v[:, None] for v in values)).log_prob(observed["y"].double())
            logs = logs.reshape(len(logs), -1).sum(1).nan_to_num(-math.inf)
            logs += sum(prior.log_prob(v) for (prior, _), v in zip(self.priors.values(), values))
            kept = [each[logs > logs.max() - 20] for each in values]
            spans = [_shrunk(span, own, count) for span, own in zip(spans, kept)]
        return None, {
            name: mixed_moments(logs.softmax(0), v) for name, v in zip(self.priors, values)
        }


class Linear:
    """A vector of standard normal choices, observed through a matrix with noise."""

    can_hide = True

    def __init__(self, design, noise):
        self.design, self.noise = design, noise

    def __call__(self, n, likelihood=True):
        z = ts.sample("z", Normal(torch.zeros(n, self.design.shape[1]), 1.0))
        _observe(Normal(z @ self.design.T, self.noise), likelihood)

    def exact(self, observed):
        scales, y = torch.ones(self.design.shape[1]), observed["y"].double()
        _, mean, covariance = hard_models.linear_gaussian(
            self.design.double(), scales, self.noise, y
        )
        return None, {"z": (mean, covariance.diagonal().sqrt())}


class Bursts:
    """A sum of one to `most` random bursts, so that runs differ in structure."""

    can_hide = True

    def __init__(self, most, noise):
        self.most, self.noise = most, noise

    def __call__(self, n, likelihood=True):
        extra, total = ts.sample("extra", td.Categorical(torch.ones(n, self.most))), 0
        for number in range(self.most):
            burst = ts.sample("burst", Normal(torch.ones(n), 0.5), where=extra >= number)
            total = total + burst * (extra >= number)
        _observe(Normal(total, self.noise), likelihood)

    def exact(self, observed):
        counts = torch.arange(1, self.most + 1).double()
        variances, y = 0.25 * counts + self.noise**2, observed["y"].double()
        weights, gain = Normal(counts, variances.sqrt()).log_prob(y).softmax(0), 0.25 / variances
        first = mixed_moments(weights, 1 + gain * (y - counts), 0.25 * (1 - gain))
        return None, {"extra": mixed_moments(weights, counts - 1), "burst": first}


def _observe(distribution, likelihood):
    if likelihood:
        ts.observe("y", distribution)
    else:
        ts.observe("y", None, distribution.sample())


def _shrunk(span, kept, count):
    if type(span) is range:
        return span
    cell = (span[1] - span[0]) / count
    return max(span[0], float(kept.min()) - cell), min(span[1], float(kept.max()) + cell)


def _matrix(rows, columns, seed=0):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def _uniform(low, high):
    return td.Uniform(float(low), float(high)), (low, high)


UNIT, TIMES = (Normal(0.0, 1.0), (-7, 7)), torch.linspace(0, 3, 12)

FIRST = {
    "gaussian": OnGrid(lambda z: Normal(z, 0.5), z=UNIT),
    "sharp": OnGrid(lambda z: Normal(z, 0.01), z=_uniform(-10, 10)),
    "two modes": OnGrid(lambda z: Normal(z**2, 0.1), z=UNIT),
    "coin": OnGrid(lambda p: td.Binomial(40, p), p=(td.Beta(1.5, 3.0), (0, 1))),
    "rate": OnGrid(lambda r: td.Poisson(r.expand(-1, 5)), r=(td.Gamma(2.0, 0.3), (0, 100))),
    "mean and scale": OnGrid(
        lambda m, s: Normal(m, s.expand(-1, 20)), m=UNIT, s=(td.LogNormal(0.0, 0.5), (0, 15))
    ),
    "banana": OnGrid(lambda a, b: Normal(b - a**2, 0.2), a=UNIT, b=UNIT),
    "ring": OnGrid(lambda a, b: Normal(a.hypot(b), 0.1), a=UNIT, b=UNIT),
    "decay": OnGrid(
        lambda a, k: Normal(a * (-k * TIMES).exp(), 0.2), a=_uniform(0.5, 4), k=_uniform(0.1, 3)
    ),
    "outliers": OnGrid(lambda z: td.StudentT(2.0, z.expand(-1, 6), 0.5), z=UNIT),
    "unknown count": OnGrid(lambda k: Normal(k.float(), 2.0), k=(td.Poisson(12.0), range(60))),
    "linear 10": Linear(_matrix(15, 10), 0.5),
    "bursts": Bursts(4, 0.2),
    "tracking": exact_models.Tracking(20),
    "clinics": exact_models.Clinics(12),
    "change point": hard_models.ChangePoint(30),
    "logistic": OnGrid(lambda a, b: td.Bernoulli(logits=a + b * (TIMES - 1.5)), a=UNIT, b=UNIT),
    "upper end": OnGrid(
        lambda top: td.Uniform(0 * top, top.expand(-1, 4), validate_args=False), top=_uniform(1, 5)
    ),
    "waiting times": OnGrid(
        lambda r: td.Exponential(r.expand(-1, 8)), r=(td.LogNormal(0.0, 1.0), (0, 80))
    ),
    "direction": OnGrid(lambda a: td.VonMises(a.expand(-1, 3), 4.0), a=_uniform(-3, 3)),
    "frequency": OnGrid(lambda f: Normal((f * TIMES).sin(), 0.4), f=_uniform(0.5, 9)),
    "peak": OnGrid(
        lambda h, c: td.Poisson(2 + h * (-4 * (TIMES - c) ** 2).exp()),
        h=_uniform(5, 40),
        c=_uniform(0, 3),
    ),
    "product": OnGrid(lambda a, b: Normal(a * b, 0.15), a=UNIT, b=UNIT),
    "saturation": OnGrid(
        lambda v, k: Normal(v * TIMES / (k + TIMES), 0.1), v=_uniform(1, 3), k=_uniform(0.1, 2)
    ),
    "heavy prior": OnGrid(lambda z: Normal(z, 1.0), z=(td.StudentT(3.0), (-100, 100))),
    "cauchy noise": OnGrid(lambda z: td.Cauchy(z.expand(-1, 3), 0.3), z=_uniform(-4, 4)),
    "class and offset": OnGrid(
        lambda k, z: Normal(k + z.expand(-1, 2), 0.7), k=(td.Binomial(4, 0.4), range(5)), z=UNIT
    ),
    "overdispersed": OnGrid(lambda m: td.NegativeBinomial(3.0, logits=m.expand(-1, 6)), m=UNIT),
    "underdetermined": Linear(_matrix(4, 8, 1), 0.1),
    "many bursts": Bursts(8, 0.5),
    "oscillator": exact_models.PositionAndVelocity(10),
    "regimes": exact_models.Regimes(15),
}


def _columns(*parts):
    return torch.cat(torch.broadcast_tensors(*parts), 1)


ANGLES, DOSES = torch.linspace(0, 5.5, 8), torch.logspace(-1, 1, 6)

SECOND = {
    "dose response": OnGrid(
        lambda m, s: td.Binomial(15, logits=s * (DOSES.log() - m)), m=UNIT, s=_uniform(0.5, 3)
    ),
    "test accuracy": OnGrid(
        lambda p, f: td.Binomial(60, _columns(0.9 * p + f * (1 - p), f)),
        p=_uniform(0, 1),
        f=(td.Beta(2.0, 12.0), (0, 1)),
    ),
    "alleles": OnGrid(
        lambda p: td.Poisson(40 * _columns(p**2, 2 * p * (1 - p), (1 - p) ** 2)),
        p=_uniform(0.02, 0.98),
    ),
    "rainfall": OnGrid(
        lambda k, r: td.Gamma(k.expand(-1, 9), r), k=_uniform(1, 6), r=_uniform(0.5, 2)
    ),
    "floods": OnGrid(lambda m, s: td.Gumbel(m.expand(-1, 8), s), m=UNIT, s=_uniform(0.7, 2)),
    "incomes": OnGrid(lambda a: td.Pareto(torch.ones(10), a), a=_uniform(1.5, 6)),
    "shares": OnGrid(
        lambda m, c: td.Beta((m * c).expand(-1, 5), (1 - m) * c),
        m=_uniform(0.2, 0.8),
        c=_uniform(6, 30),
    ),
    "volatility": OnGrid(lambda v: Normal(0.0, (v / 2).exp().expand(-1, 15)), v=UNIT),
    "cooling": OnGrid(
        lambda end, k: Normal(end + (5 - end) * (-k * TIMES).exp(), 0.4),
        end=UNIT,
        k=(td.LogNormal(0.0, 0.4), (0, 10)),
    ),
    "absorption": OnGrid(
        lambda a, k: Normal(a * TIMES * (-k * TIMES).exp(), 0.15),
        a=_uniform(1, 4),
        k=_uniform(0.5, 2),
    ),
    "projectile": OnGrid(
        lambda v, a: Normal(_columns(v**2 * (2 * a).sin(), 2 * v * a.sin()), 0.3),
        v=_uniform(1, 3),
        a=_uniform(0.2, 1.4),
    ),
    "polarization": OnGrid(
        lambda d, a: td.Poisson(20 * (1 + d * (2 * (ANGLES - a)).cos())),
        d=_uniform(0.1, 0.9),
        a=_uniform(0.3, 2.8),
    ),
    "threshold": OnGrid(lambda t: Normal((TIMES - t).clamp(min=0), 0.25), t=_uniform(0, 3)),
    "attenuation": OnGrid(
        lambda m: td.Poisson(500 * (-m * TIMES[1:5]).exp()), m=(td.Gamma(3.0, 2.0), (0, 12))
    ),
    "cubic": OnGrid(lambda z: Normal(z**3 - 2 * z, 0.4), z=UNIT),
    "ratio": OnGrid(lambda a, b: Normal(_columns(a / b, b), 0.2), a=UNIT, b=_uniform(0.5, 3)),
    "larger of two": OnGrid(lambda a, b: Normal(a.maximum(b), 0.2), a=UNIT, b=UNIT),
    "tiny scale": OnGrid(
        lambda z: Normal(z.expand(-1, 3), 2e-6), z=(Normal(5e-5, 1e-5), (-2e-5, 12e-5))
    ),
    "large counts": OnGrid(lambda r: td.Poisson(r), r=_uniform(20_000, 30_000)),
    "vague location": OnGrid(
        lambda z: td.Laplace(z.expand(-1, 4), 3.0), z=(Normal(0.0, 100.0), (-700, 700))
    ),
    "rare defects": OnGrid(lambda p: td.Binomial(200, p), p=(td.Beta(1.0, 60.0), (0, 0.5))),
    "molecules": OnGrid(
        lambda k, g: Normal((1 + k) * g.expand(-1, 3), 0.5),
        k=(td.Poisson(3.0), range(25)),
        g=(Normal(1.0, 0.1), (0.3, 1.7)),
    ),
    "signal or none": OnGrid(
        lambda on, a: Normal(on * a * TIMES[6:], 2.0),
        on=(td.Bernoulli(0.4), range(2)),
        a=(Normal(1.0, 0.3), (-1, 3)),
    ),
    "linear 5": Linear(_matrix(30, 5, 3), 2.0),
    "blurred": Linear((-(TIMES[:, None] - TIMES).square() / 0.2).exp(), 0.3),
    "differences": Linear(torch.eye(7).diff(dim=0), 0.2),
    "noisy bursts": Bursts(6, 1.0),
    "alternating drift": exact_models.Tracking(30, memory=-0.8, noise=0.3),
    "short unknown dynamics": exact_models.UnknownDynamics(12),
    "three clinics": exact_models.Clinics(3, visits=8),
    "noisy oscillator": exact_models.PositionAndVelocity(15, noise=1.5),
    "long change point": hard_models.ChangePoint(50),
}
