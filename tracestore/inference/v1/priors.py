"""Wraps priors for the proposal heads of version 1.

A head learns a correction to the prior, so it works on standardized values `z`. They are
unconstrained, and roughly standard normal under the prior. Each class here handles one kind of
support, and maps its values to `z` and back. Values have the shape [n, *shape], and `z` has the
shape [n, size].
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import constraints

from tracestore.inference.v1.supports import at_edge, moments, standardization
from tracestore.simulate.values.densities import log_density
from tracestore.trace.distributions.equivalents import to_stored

#: A vector of up to this many elements is proposed as a whole, and a wider one element by element.
WIDEST_FLOW = 32
_FAR = 1e6
#: These families declare a continuous support, but have no density that an importance weight can
#: use.
_NO_DENSITY = (
    "Delta",
    "ExpRelaxedCategorical",
    "ImproperUniform",
    "MaskedDistribution",
    "SineBivariateVonMises",
    "SineSkewed",
    "Stable",
    "ZeroInflatedDistribution",
)

#: Identifies a head by its kind, the size of `z`, and the number of categories, or zero for
#: numbers.
HeadKey = tuple[str, int, int]


class Encoded(NamedTuple):
    """The values of n choices, in the form that a head scores.

    Attributes:
        z: The standardized values, or the indices of categories.
        features: The inputs from which later choices learn these values, [n, features].
        log_prior: The prior's log density. It is [n, size] if a head proposes the elements
            independently, and otherwise [n, 1].
        extra: Whatever else the kind of head needs. Each prior's `encode` describes it.
    """

    z: Tensor
    features: Tensor
    log_prior: Tensor
    extra: Tensor


class V1Prior:
    """The priors of n choices, as one distribution that broadcasts against their values."""

    key: HeadKey

    def __init__(self, distribution: Any, base: Any, shape: torch.Size) -> None:
        self.distribution, self.base, self.shape = distribution, base, shape

    def encode(self, value: Tensor) -> Encoded:
        """Returns values, [n, *shape], in the form that a head scores."""
        raise NotImplementedError

    def decode(self, z: Tensor) -> Tensor:
        """Returns the values, [n, *shape], that some standardized values stand for."""
        raise NotImplementedError

    def sample(self, count: int) -> Tensor:
        distribution, shape = self.distribution, torch.Size([count, *self.shape])
        if (distribution.batch_shape + distribution.event_shape).numel() < shape.numel():
            distribution = distribution.expand(shape[: len(shape) - len(distribution.event_shape)])
        return distribution.sample().reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        """Returns the log density of each value, in the layout of `Encoded.log_prior`."""
        scores = log_density(self.base, value).reshape(len(value), -1)
        return scores.float().nan_to_num(-math.inf, 80.0, -math.inf)


class Continuous(V1Prior):
    """A continuous prior, whose values are `bijection(centre + spread * z)`.

    The spread of a correlated prior is a matrix.
    """

    def __init__(self, distribution: Any, base: Any, shape: torch.Size) -> None:
        super().__init__(distribution, base, shape)
        self._bijection, self._centre, self._spread = standardization(base)
        self._matrix = base.scale_tril if hasattr(base, "scale_tril") else None
        self._inner = (
            self._bijection.inverse_shape((1, *shape))[1:]
            if self._bijection and base.event_shape
            else shape
        )
        size = math.prod(self._inner)
        apart = not base.event_shape and (size == 1 or size > WIDEST_FLOW)
        self.key = ("mixture" if apart else "flow", size, 0)

    def encode(self, value: Tensor) -> Encoded:
        """Encodes values. `extra` is log |dz / d value|, in the layout of `log_prior`.

        At an edge of the support, `extra` is minus infinity. Such a value then gets its density
        only from the prior's share of the proposal.
        """
        count = len(value)
        value = value if value.is_floating_point() else value.float()
        free = self._bijection.inv(value) if self._bijection else value
        if self._matrix is None:
            z, stretch = (free - self._centre) / self._spread, self._spread.log()
        else:
            offset = (free - self._centre)[..., None].to(self._matrix.dtype)
            z = torch.linalg.solve_triangular(self._matrix, offset, upper=False)[..., 0]
            stretch = self._matrix.diagonal(dim1=-2, dim2=-1).log()
        terms = [stretch.expand(z.shape).reshape(count, -1)]
        if self._bijection:
            terms.append(self._bijection.log_abs_det_jacobian(free, value).reshape(count, -1))
        log_prior = self.log_prob(value)
        if self.key[0] == "flow":
            log_prior, *terms = (each.sum(1, keepdim=True) for each in (log_prior, *terms))
        log_det = -sum(terms[1:], terms[0]).float().nan_to_num(0.0, 0.0, 0.0)
        if (edge := at_edge(self.base, value)) is not None and edge.any():
            edge = edge.reshape(*log_prior.shape, -1).any(-1) & log_prior.isfinite()
            log_det = log_det.masked_fill(edge, -math.inf)
        return _encoded(z, free, log_prior, log_det)

    def decode(self, z: Tensor) -> Tensor:
        """Returns the values for `z`, with NaN at the edges, which only the prior may draw."""
        z = z.reshape(len(z), *self._inner).to(self._centre.dtype)
        spread = z * self._spread if self._matrix is None else (self._matrix @ z[..., None])[..., 0]
        value = self._bijection(self._centre + spread) if self._bijection else self._centre + spread
        edge = at_edge(self.base, value)
        return value if edge is None else value.masked_fill(edge, math.nan)


class V1Counts(V1Prior):
    """A prior over whole numbers. Each number stands for the interval of `z` that rounds to it."""

    def __init__(self, distribution: Any, base: Any, shape: torch.Size) -> None:
        super().__init__(distribution, base, shape)
        mean, std = moments(base)
        self._centre, self._spread = mean.nan_to_num(0.0, 0.0), std.nan_to_num(1.0, 1.0).clamp(1)
        bounds = base.support.lower_bound, getattr(base.support, "upper_bound", math.inf)
        self._low, self._high = (torch.as_tensor(bound).to(mean) for bound in bounds)
        self.key = ("counts", math.prod(shape), 0)

    def encode(self, value: Tensor) -> Encoded:
        """Encodes values. `extra` has the ends of each value's interval of `z`, [n, size, 2].

        The intervals of the least and the greatest possible number are open-ended.
        """
        log_prior, value = self.log_prob(value), value.to(self._centre.dtype)
        z, half = (value - self._centre) / self._spread, 0.5 / self._spread
        below = torch.where(value > self._low, z - half, -_FAR)
        above = torch.where(value < self._high, z + half, _FAR)
        interval = torch.stack([below, above], -1).reshape(len(z), -1, 2)
        return _encoded(z, value, log_prior, interval.float().nan_to_num())

    def decode(self, z: Tensor) -> Tensor:
        value = self._centre + self._spread * z.reshape(len(z), *self.shape)
        return value.round().clamp(self._low, self._high)


class V1Categories(V1Prior):
    """A categorical prior. `z` is the index of the category."""

    def __init__(self, distribution: Any, base: Any, shape: torch.Size) -> None:
        super().__init__(distribution, base, shape)
        probs, binary = base.probs, isinstance(base, td.Bernoulli)
        self._one_hot = isinstance(base, td.OneHotCategorical)
        self._inner = shape[:-1] if self._one_hot else shape
        self._dtype = torch.int64 if isinstance(base, td.Categorical) else base.probs.dtype
        self._probs = (torch.stack([1 - probs, probs], -1) if binary else probs).float()
        self.key = ("categories", math.prod(self._inner), self._probs.shape[-1])

    def probs(self, count: int) -> Tensor:
        """Returns the prior's probabilities, [count, size, categories].

        torch's logits can't be used, since they give an impossible category a small probability.
        """
        return self._probs.expand(count, *self._inner, -1).reshape(count, *self.key[1:])

    def encode(self, value: Tensor) -> Encoded:
        """Encodes values. `extra` has the prior's probabilities, [n, size, categories]."""
        count, categories = len(value), self.key[2]
        index = value.argmax(-1) if self._one_hot else value.long().clamp(0, categories - 1)
        index, probs = index.reshape(count, -1, 1), self.probs(count)
        features = probs.new_zeros(probs.shape).scatter_(2, index, 1.0).flatten(1)
        return Encoded(index, features, probs.gather(2, index)[..., 0].log(), probs)

    def decode(self, z: Tensor) -> Tensor:
        index = z.reshape(len(z), *self._inner)
        value = torch.nn.functional.one_hot(index, self.key[2]) if self._one_hot else index
        return value.to(self._dtype)


class _Integers(td.Distribution):
    """The uniform distribution on the whole numbers from `low` to `high`."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        self.low, self.high, self._count = low, high, high - low + 1
        super().__init__(low.shape, validate_args=False)

    support = property(lambda self: constraints.integer_interval(self.low, self.high))
    mean = property(lambda self: (self.low + self.high) / 2)
    variance = property(lambda self: self._count**2 / 12)

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._count.log().expand(value.shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.low + (torch.rand_like(self.low) * self._count).floor()


def as_prior(distribution: Any, shape: torch.Size) -> V1Prior | None:
    """Wraps the distribution of a choice, or returns None if no head can propose for it."""
    distribution = base = to_stored(distribution)
    while type(base) is td.Independent or type(base).__name__ == "ExpandedDistribution":
        base = base.base_dist
    if not isinstance(base, td.Distribution) or not math.prod(shape):
        return None
    if isinstance(base, td.Categorical | td.OneHotCategorical | td.Bernoulli):
        return V1Categories(distribution, base, shape)
    try:
        support = base.support
        if support is None or type(base).log_prob is td.Distribution.log_prob:
            return None
        if not support.is_discrete:
            return Continuous(distribution, base, shape) if _has_density(base) else None
        counts = hasattr(support, "lower_bound") and not base.event_shape
        return V1Counts(distribution, base, shape) if counts else None
    except NotImplementedError:  # It declares no support, or one without a bijection.
        return None


def stand_in(low: Tensor, high: Tensor, integer: bool) -> V1Prior | None:
    """Returns a uniform prior from `low` to `high`, [n, ...], for choices stored without one."""
    if integer:
        return as_prior(_Integers(low, high), low.shape[1:])
    margin = (1e-3 * (high - low)).clamp(min=1e-6 * high.abs() + 1e-30)
    below = torch.where(low >= 0, (low - margin).clamp(min=0), low - margin)
    return as_prior(td.Uniform(below, high + margin, validate_args=False), low.shape[1:])


def squash(z: Tensor) -> Tensor:
    """Compresses values, nearly as the identity close to zero and as a logarithm far from it."""
    return 3 * torch.asinh(z / 3)


def _encoded(z: Tensor, raw: Tensor, log_prior: Tensor, extra: Tensor) -> Encoded:
    """Returns the encoding of real or integer values.

    The features include the raw value as well as `z`, since `z` depends on a prior that may differ
    between traces.
    """
    both = torch.stack([z.reshape(len(z), -1), raw.reshape(len(z), -1)], 1)
    both = both.float().nan_to_num().clamp(-_FAR, _FAR)
    return Encoded(both[:, 0], squash(both).flatten(1), log_prior, extra)


def _has_density(distribution: Any) -> bool:
    if any(family.__name__ in _NO_DENSITY for family in type(distribution).__mro__):
        return False
    parts: list[Any] = [
        *getattr(distribution, "components", ()),
        getattr(distribution, "base_dist", None),
    ]
    parts = [part for part in parts if isinstance(part, td.Distribution)]
    return all(not part.support.is_discrete and _has_density(part) for part in parts)
