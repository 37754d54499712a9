"""Bijections from the real numbers to the supports of continuous priors, and their edges."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import constraints
from torch.nn import functional as F

#: About the standard deviation of the logit of a uniform number.
LOGISTIC_SPREAD = 1.75
_BOUNDS = ("lower_bound", "upper_bound")


def standardization(base: Any) -> tuple[td.Transform | None, Tensor, Tensor]:
    """Returns a bijection from the real numbers to a prior's support, and a centre and a spread.

    The centre and the spread describe the prior's values before the bijection. The bijection is
    None if the prior needs none.
    """
    if type(base) in (td.TransformedDistribution, td.LogNormal):
        if not all(transform.bijective for transform in base.transforms):
            raise NotImplementedError
        inner = base.base_dist
        while type(inner) is td.Independent:
            inner = inner.base_dist
        first, centre, spread = standardization(inner)
        return td.ComposeTransform([*([first] if first else []), *base.transforms]), centre, spread
    if type(base) is td.Uniform:
        zero = base.low.new_zeros(())
        return _Interval(base.low, base.high), zero, zero + LOGISTIC_SPREAD
    if isinstance(base, td.Dirichlet):  # Each break of the stick has a beta distribution.
        own, rest = base.concentration[..., :-1], _remainders(base.concentration)
        spread = (own.polygamma(1) + rest.polygamma(1)).sqrt()
        return _Simplex(), own.digamma() - rest.digamma(), spread
    support = _support(base)
    if support in (constraints.real, constraints.real_vector):
        if hasattr(base, "scale_tril"):
            return None, base.loc, base.loc.new_ones(())
        if hasattr(base, "loc") and hasattr(base, "scale"):  # Heavy tails have no moments.
            return None, base.loc, base.scale
    bijection = _Simplex() if support is constraints.simplex else td.biject_to(support)
    mean, std = moments(base)
    if bijection.codomain.event_dim:
        centre = bijection.inv(mean) if mean.ndim else mean
        return bijection, centre.nan_to_num(0.0, 0.0, 0.0), mean.new_ones(())
    centre = bijection.inv(mean.where(mean.isfinite(), getattr(base, "scale", math.nan)))
    spread = std / bijection.log_abs_det_jacobian(centre, mean).exp()
    widest = math.inf if support is constraints.real else 3
    return bijection, centre.nan_to_num(0.0, 0.0, 0.0), spread.nan_to_num(1, 1).clamp(1e-30, widest)


def _support(base: Any) -> Any:
    if isinstance(base, td.VonMises):
        return constraints.interval(-math.pi, math.pi)
    support = base.support
    if isinstance(base, td.MixtureSameFamily):
        support = base.component_distribution.support
        if any(isinstance(bound, Tensor) for bound in vars(support).values()):
            return constraints.real  # The components have bounds of their own.
    if isinstance(getattr(support, "upper_bound", None), Tensor):
        # An infinite bound is moved in. The prior's share of the proposal covers the rest.
        mean, std = moments(base)
        low, high = torch.as_tensor(support.lower_bound), support.upper_bound
        low = low.where(low.isfinite(), mean - 100 * std)
        return constraints.interval(low, high.where(high.isfinite(), mean + 100 * std))
    return support


def moments(base: Any) -> tuple[Tensor, Tensor]:
    """Returns a distribution's mean and standard deviation, or NaN if it doesn't define them."""
    try:
        return base.mean, base.stddev
    except NotImplementedError:
        known = [field for field in vars(base).values() if isinstance(field, Tensor)]
        unknown = known[0].new_zeros(()) * math.nan if known else torch.tensor(math.nan)
        return unknown, unknown


def at_edge(base: Any, value: Tensor) -> Tensor | None:
    """Returns a mask of the elements that are so near a bound that rounding piles draws up there.

    The result is None for a prior without such bounds. For example, a tenth of the draws of
    Beta(0.1, 0.1) are the last float32 below 1. A learned density could grow without limit on such
    a point, and would then say nothing about how often the point is drawn.
    """
    support = base.support
    bounds = [getattr(support, name) for name in _BOUNDS if hasattr(support, name)]
    bounds = [0.0] if support is constraints.simplex else bounds
    if not bounds or type(base) is td.Uniform:
        return None
    info = torch.finfo(value.dtype)
    least = min(info.tiny / info.eps, 1e-30)
    edge = value.abs() > 1 / least
    for bound in bounds:
        edge |= (value - bound).abs() < 16 * info.eps * abs(bound) + least
    return edge


class _Interval(td.Transform):
    """The bijection that `biject_to` gives for an interval, in a third of the operations."""

    domain, bijective = constraints.real, True

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self._low, self._width, self.codomain = low, high - low, constraints.interval(low, high)

    def _call(self, x: Tensor) -> Tensor:
        return torch.addcmul(self._low, self._width, x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return ((y - self._low) / self._width).logit(torch.finfo(y.dtype).eps)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._width * x.sigmoid() * (-x).sigmoid()).log()


class _Simplex(td.StickBreakingTransform):
    """A stick-breaking transform that keeps the precision of tiny shares, unlike torch's own.

    Sparse priors draw many such shares.
    """

    def _call(self, x: Tensor) -> Tensor:
        left = F.pad(F.logsigmoid(-x).cumsum(-1), (1, 0))
        return (F.pad(F.logsigmoid(x), (0, 1)) + left).softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y[..., :-1].log() - _remainders(y).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return y.log().sum(-1)


def _remainders(shares: Tensor) -> Tensor:
    """Returns, for each share but the last, the sum of the shares after it."""
    return shares[..., 1:].flip(-1).cumsum(-1).flip(-1)
