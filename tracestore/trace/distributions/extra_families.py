"""Defines the distributions that simulators use and torch lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.distributions import Beta, Categorical, Distribution, constraints
from torch.distributions.utils import broadcast_all

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class _Bounded(Distribution):
    """The base class of families on [low, high], whose parameters `arg_constraints` lists."""

    low: torch.Tensor
    high: torch.Tensor

    def __init__(self, *parameters: Any, validate_args: bool | None = None) -> None:
        vars(self).update(zip(self.arg_constraints, broadcast_all(*parameters)))
        super().__init__(self.low.shape, validate_args=validate_args)

    @property
    def support(self) -> Any:
        return constraints.interval(self.low, self.high)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        parameters = (getattr(self, name).expand(batch_shape) for name in self.arg_constraints)
        return type(self)(*parameters, validate_args=False)

    def _mask_outside(self, value: torch.Tensor, log_prob: torch.Tensor) -> torch.Tensor:
        return log_prob.masked_fill((value < self.low) | (value > self.high), -math.inf)


class TruncatedNormal(_Bounded):
    """The distribution Normal(loc, scale), restricted to [low, high]. All four broadcast."""

    arg_constraints: ClassVar[Any] = {  # type: ignore[misc]
        "loc": constraints.real,
        "scale": constraints.positive,
        "low": constraints.real,
        "high": constraints.real,
    }
    loc: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self, loc: Any, scale: Any, low: Any, high: Any, validate_args: bool | None = None
    ) -> None:
        super().__init__(loc, scale, low, high, validate_args=validate_args)

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        log_mass = self._standard_bounds()[3].to(self.loc.dtype)
        exponent = -0.5 * ((value - self.loc) / self.scale) ** 2
        return self._mask_outside(value, exponent - self.scale.log() - _LOG_ROOT_TWO_PI - log_mass)

    def sample(self, sample_shape: Any = ()) -> torch.Tensor:
        with torch.no_grad():
            sign, start, _, log_mass = self._standard_bounds()
            shape = self._extended_shape(sample_shape)
            uniform = torch.rand(shape, dtype=torch.float64, device=start.device)
            level = torch.special.log_ndtr(start).exp() + uniform * log_mass.exp()
            value = self.loc + self.scale * sign * torch.special.ndtri(level)
            return value.to(self.loc.dtype).clamp(self.low, self.high)

    @property
    def mean(self) -> torch.Tensor:
        return self.loc + self.scale * self._moments()[0].to(self.loc.dtype)

    @property
    def variance(self) -> torch.Tensor:
        first, second = self._moments()
        return self.scale**2 * (second - first**2).to(self.loc.dtype)

    def _standard_bounds(self) -> tuple[torch.Tensor, ...]:
        """Returns a sign, the two standardized bounds, and the log of the mass between them.

        Bounds in the right tail are mirrored into the left one, where the CDF keeps its precision.
        The sign is then -1.
        """
        low, high = ((bound.double() - self.loc) / self.scale for bound in (self.low, self.high))
        sign = 1 - 2 * (low > 0).double()
        start, stop = torch.minimum(sign * low, sign * high), torch.maximum(sign * low, sign * high)
        below, up_to = torch.special.log_ndtr(start), torch.special.log_ndtr(stop)
        return sign, start, stop, up_to + (-(below - up_to).expm1()).log()

    def _moments(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the first two raw moments, in standardized units."""
        sign, start, stop, log_mass = self._standard_bounds()
        left, right = ((-0.5 * at**2 - _LOG_ROOT_TWO_PI - log_mass).exp() for at in (start, stop))
        return sign * (left - right), 1 + start.nan_to_num() * left - stop.nan_to_num() * right


class ScaledBeta(_Bounded):
    """A Beta distribution stretched from [0, 1] to [low, high]."""

    arg_constraints: ClassVar[Any] = {  # type: ignore[misc]
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
        "low": constraints.real,
        "high": constraints.real,
    }
    concentration1: torch.Tensor
    concentration0: torch.Tensor

    def __init__(
        self,
        concentration1: Any,
        concentration0: Any,
        low: Any,
        high: Any,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(concentration1, concentration0, low, high, validate_args=validate_args)
        self._width = self.high - self.low
        self._unit = Beta(self.concentration1, self.concentration0, validate_args=False)

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        unit = self._unit.log_prob((value - self.low) / self._width)
        return self._mask_outside(value, unit - self._width.log())

    def sample(self, sample_shape: Any = ()) -> torch.Tensor:
        with torch.no_grad():
            return self.low + self._width * self._unit.sample(sample_shape)

    @property
    def mean(self) -> torch.Tensor:
        return self.low + self._width * self._unit.mean

    @property
    def variance(self) -> torch.Tensor:
        return self._width**2 * self._unit.variance


class Mixture(Distribution):
    """A mixture of scalar distributions, which may be of different families.

    Args:
        probs: The probability of each component, of shape [*batch, components].
        components: The distributions, whose batch shapes broadcast against `batch`.
    """

    arg_constraints: ClassVar[Any] = {"probs": constraints.simplex}  # type: ignore[misc]
    support = constraints.real

    def __init__(
        self, probs: torch.Tensor, components: Sequence[Any], validate_args: bool | None = None
    ) -> None:
        if probs.shape[-1:] != (len(components),) or any(each.event_shape for each in components):
            raise ValueError("a Mixture takes scalar distributions, and a probability for each")
        shape = torch.broadcast_shapes(probs.shape[:-1], *(c.batch_shape for c in components))
        self.probs = probs.expand(*shape, -1)
        self.components = [c if c.batch_shape == shape else c.expand(shape) for c in components]
        super().__init__(shape, validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Mixture:
        return Mixture(self.probs.expand(*batch_shape, -1), self.components, validate_args=False)

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        scores = _stack([_score(each, value) for each in self.components])
        return (self.probs.log() + scores).logsumexp(-1)

    def sample(self, sample_shape: Any = ()) -> torch.Tensor:
        chosen = Categorical(self.probs, validate_args=False).sample(sample_shape)
        draws = _stack([each.sample(sample_shape) for each in self.components])
        return draws.gather(-1, chosen[..., None])[..., 0]

    @property
    def mean(self) -> torch.Tensor:
        return (self.probs * _stack([each.mean for each in self.components])).sum(-1)

    @property
    def variance(self) -> torch.Tensor:
        mean = self.mean
        spreads = [each.variance + (each.mean - mean) ** 2 for each in self.components]
        return (self.probs * _stack(spreads)).sum(-1)


def _score(component: Any, value: torch.Tensor) -> torch.Tensor:
    """Returns a component's log-probability of a value, which is -inf outside its support."""
    possible = component.support.check(value)
    if isinstance(component, Categorical):  # It uses the value as an index.
        value = value * possible
    return component.log_prob(value).masked_fill(~possible, -math.inf)


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(tensors, -1)


#: The attributes that are stored for each family. They are also its constructor's arguments.
FIELDS: dict[type, str] = {
    TruncatedNormal: "loc scale low high",
    ScaledBeta: "concentration1 concentration0 low high",
    Mixture: "probs components",
}
