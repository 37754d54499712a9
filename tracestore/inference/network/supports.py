"""Expresses continuous priors as distributions of unconstrained numbers, called *free* numbers.

A bijection takes the free numbers to the prior's support. The free number of a positive value is
its logarithm, for example. Every tensor here is in float64, and has a first dimension that counts
choices or broadcasts against it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import constraints
from torch.nn import functional as F

from tracestore.simulate.values.densities import log_density, row_sums

#: Returns uniform random numbers in the shape of a tensor.
Noise = Callable[[Tensor], Tensor]


class FreePrior:
    """Holds a continuous prior, with the bijection from its free numbers to its values.

    Attributes:
        centre, spread: The approximate mean and standard deviation of the free numbers.
        bounds: The least and greatest free numbers, if there are any.
        heavy: Whether the tails of the free numbers are far heavier than a Gaussian's.
    """

    bounds: tuple[Tensor, Tensor] | None = None
    heavy = False

    def __init__(
        self, base: Any, centre: Tensor, spread: Tensor, bijection: td.Transform | None = None
    ) -> None:
        self.base, self.centre, self.spread = base, centre, spread
        self.bijection = bijection or td.identity_transform

    def to_free(self, value: Tensor, stored: torch.finfo, noise: Noise) -> Tensor:
        """Returns the free numbers of some values. `stored` describes the dtype that the values
        were rounded to."""
        return self.bijection.inv(value)

    def to_value(self, free: Tensor, stored: torch.finfo) -> Tensor:
        """Returns the values of some free numbers, within what the `stored` dtype can hold."""
        return self.bijection(free)

    def log_jacobian(self, free: Tensor) -> Tensor:
        """Returns log |d value / d free| for each choice."""
        return row_sums(self.bijection.log_abs_det_jacobian(free, self.bijection(free)))

    def log_prob(self, free: Tensor) -> Tensor:
        """Returns the prior's density of the free numbers, for each choice."""
        return row_sums(log_density(self.base, self.bijection(free))) + self.log_jacobian(free)


class _Flat(FreePrior):
    """A uniform prior, which keeps its bounds.

    A bijection would bend a posterior that is simple without one.
    """

    def __init__(self, base: td.Uniform) -> None:
        super().__init__(base, base.mean, base.stddev)
        self.bounds = base.low, base.high


class _Angle(FreePrior):
    """A von Mises prior. The circle is cut open opposite the mode, where it has the least mass."""

    def __init__(self, base: td.VonMises) -> None:
        super().__init__(base, base.loc, (base.concentration + 3 / math.pi**2).rsqrt())
        self.bounds = base.loc - math.pi, base.loc + math.pi

    def to_free(self, value: Tensor, stored: torch.finfo, noise: Noise) -> Tensor:
        return _wrapped(value - self.centre) + self.centre

    def to_value(self, free: Tensor, stored: torch.finfo) -> Tensor:
        return _wrapped(free)

    def log_prob(self, free: Tensor) -> Tensor:
        return row_sums(self.base.log_prob(free))


class _Gamma(FreePrior):
    """A gamma prior, whose free number is the logarithm."""

    def __init__(self, base: td.Gamma) -> None:
        centre = base.concentration.digamma() - base.rate.log()
        super().__init__(base, centre, base.concentration.polygamma(1).sqrt(), td.ExpTransform())

    def to_free(self, value: Tensor, stored: torch.finfo, noise: Noise) -> Tensor:
        return _unrounded_log(value, stored.tiny / stored.eps, self.base.concentration, noise)

    def to_value(self, free: Tensor, stored: torch.finfo) -> Tensor:
        return free.exp().clamp(min=stored.tiny)

    def log_prob(self, free: Tensor) -> Tensor:
        shape, scaled = self.base.concentration, free + self.base.rate.log()
        return row_sums(shape * scaled - scaled.exp() - shape.lgamma())


class _Beta(FreePrior):
    """A beta prior, whose free number is the log odds."""

    def __init__(self, base: Any, first: Tensor, second: Tensor) -> None:
        spread = (first.polygamma(1) + second.polygamma(1)).sqrt()
        super().__init__(base, first.digamma() - second.digamma(), spread)
        self._first, self._second = first, second

    def to_free(self, value: Tensor, stored: torch.finfo, noise: Noise) -> Tensor:
        share = _unrounded_log(value, stored.tiny / stored.eps, self._first, noise)
        return share - _unrounded_log(1 - value, 16 * stored.eps, self._second, noise)

    def to_value(self, free: Tensor, stored: torch.finfo) -> Tensor:
        return free.sigmoid().clamp(stored.tiny, 1 - stored.eps / 2)

    def log_jacobian(self, free: Tensor) -> Tensor:
        return row_sums(F.logsigmoid(free) + F.logsigmoid(-free))

    def log_prob(self, free: Tensor) -> Tensor:
        first, second = self._first, self._second
        constant = (first + second).lgamma() - first.lgamma() - second.lgamma()
        return row_sums(first * F.logsigmoid(free) + second * F.logsigmoid(-free) + constant)


class _Dirichlet(_Beta):
    """A Dirichlet prior, by stick-breaking. Each share is broken off what the earlier ones left,
    and each break is a beta variable."""

    def __init__(self, base: td.Dirichlet) -> None:
        later = base.concentration[..., 1:].flip(-1).cumsum(-1).flip(-1)
        super().__init__(base, base.concentration[..., :-1], later)

    def to_free(self, value: Tensor, stored: torch.finfo, noise: Noise) -> Tensor:
        logs = _unrounded_log(value, stored.tiny / stored.eps, self.base.concentration, noise)
        return logs[..., :-1] - logs[..., 1:].flip(-1).logcumsumexp(-1).flip(-1)

    def to_value(self, free: Tensor, stored: torch.finfo) -> Tensor:
        return self._log_shares(free).exp().clamp(stored.tiny, 1 - stored.eps / 2)

    def log_jacobian(self, free: Tensor) -> Tensor:
        return row_sums(self._log_shares(free))

    def _log_shares(self, free: Tensor) -> Tensor:
        return F.pad(F.logsigmoid(free), (0, 1)) + F.pad(F.logsigmoid(-free).cumsum(-1), (1, 0))


class _Transformed(FreePrior):
    """A transformed prior, whose free numbers are those of its base distribution."""

    def __init__(self, base: td.TransformedDistribution) -> None:
        if not all(transform.bijective for transform in base.transforms):
            raise NotImplementedError
        self._inner = inner = free_prior(without_wrappers(base.base_dist))
        super().__init__(base, inner.centre, inner.spread, td.ComposeTransform(base.transforms))
        self.bounds, self.heavy = inner.bounds, inner.heavy

    def to_free(self, value: Tensor, stored: torch.finfo, noise: Noise) -> Tensor:
        return self._inner.to_free(self.bijection.inv(value), stored, noise)

    def to_value(self, free: Tensor, stored: torch.finfo) -> Tensor:
        return self.bijection(self._inner.to_value(free, stored))

    def log_jacobian(self, free: Tensor) -> Tensor:
        inner = self._inner.to_value(free, torch.finfo(free.dtype))
        return self._inner.log_jacobian(free) + super().log_jacobian(inner)

    def log_prob(self, free: Tensor) -> Tensor:
        return self._inner.log_prob(free)


_FAMILIES: dict[type, Callable[[Any], FreePrior]] = {
    td.Uniform: _Flat,
    td.VonMises: _Angle,
    td.Gamma: _Gamma,
    td.Chi2: _Gamma,
    td.Beta: lambda base: _Beta(base, base.concentration1, base.concentration0),
    td.Dirichlet: _Dirichlet,
    td.LogNormal: _Transformed,
    td.TransformedDistribution: _Transformed,
}


def free_prior(base: Any) -> FreePrior:
    """Returns a continuous distribution as a `FreePrior`. Raises NotImplementedError if there is no
    bijection to its support."""
    if type(base) in _FAMILIES:
        return _FAMILIES[type(base)](base)
    support = _support(base)
    if support in (constraints.real, constraints.real_vector):
        if hasattr(base, "scale_tril"):
            return FreePrior(base, base.loc, base.scale_tril.diagonal(dim1=-2, dim2=-1))
        if hasattr(base, "loc") and hasattr(base, "scale"):  # Heavy tails have no moments.
            found = FreePrior(base, base.loc, base.scale)
            found.heavy = isinstance(base, td.Cauchy | td.StudentT)
            return found
    bijection, (mean, std) = td.biject_to(support), moments(base)
    if bijection.codomain.event_dim:
        centre = bijection.inv(mean) if mean.ndim else mean
        return FreePrior(base, centre.nan_to_num(0.0, 0.0, 0.0), mean.new_ones(()), bijection)
    centre = bijection.inv(mean.where(mean.isfinite(), getattr(base, "scale", math.nan)))
    spread = std / bijection.log_abs_det_jacobian(centre, mean).exp()
    widest = math.inf if support is constraints.real else 3
    spread = spread.nan_to_num(1, 1).clamp(1e-30, widest)
    return FreePrior(base, centre.nan_to_num(0.0, 0.0, 0.0), spread, bijection)


def without_wrappers(distribution: Any) -> Any:
    """Returns the distribution inside those that only change its batch or event shape."""
    while type(distribution).__name__ in ("Independent", "ExpandedDistribution"):
        distribution = distribution.base_dist
    return distribution


def moments(base: Any) -> tuple[Tensor, Tensor]:
    """Returns the mean and standard deviation, with NaN where the family doesn't know them."""
    try:
        return base.mean, base.stddev
    except NotImplementedError:
        unknown = torch.tensor(math.nan, dtype=torch.float64)
        return unknown, unknown


def _support(base: Any) -> Any:
    support = base.support
    if isinstance(base, td.MixtureSameFamily):
        support = base.component_distribution.support
        if any(isinstance(bound, Tensor) for bound in vars(support).values()):
            return constraints.real  # The components have bounds of their own.
    if isinstance(high := getattr(support, "upper_bound", None), Tensor):
        low = torch.as_tensor(support.lower_bound)
        if low.isfinite().all() and high.isposinf().all():
            return constraints.greater_than(low)
        if low.isneginf().all() and high.isfinite().all():
            return constraints.less_than(high)
        if not (high - low).isfinite().all():
            return constraints.real  # A draw beyond a bound gets no weight.
    return support


def _unrounded_log(value: Tensor, least: float, concentration: Tensor, noise: Noise) -> Tensor:
    """Returns the logarithm of values whose density near zero is `value ** (concentration - 1)`.

    Rounding piles the draws of a sparse prior up: a tenth of those of Beta(0.1, 0.1) are the last
    float32 below 1. A learned density could grow without limit on such a point. So the values below
    `least` are drawn again, from the power law that they had before they were rounded.
    """
    logs = value.clamp(min=least).log()
    if (piled := value < least).any():
        logs = logs + piled * (1 - noise(logs)).log() / concentration
    return logs


def _wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi).remainder(2 * math.pi) - math.pi
