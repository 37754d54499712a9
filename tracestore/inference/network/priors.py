"""Converts torch's distributions to the form in which the network uses priors.

The network proposes a value one *element* at a time. An element is a number, or one of a few
categories. For a number it works on the *standard score*: the free number (see `supports`), scaled
so that it is roughly a standard normal under the prior. Values have the shape [n, *shape], and
their elements [n, size].
"""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor

from tracestore.inference.network.scaling import Scaling
from tracestore.inference.network.supports import Noise, free_prior, moments, without_wrappers
from tracestore.simulate.values.densities import in_float64, log_density, row_sums
from tracestore.trace.distributions.equivalents import to_stored

REAL, COUNT, CATEGORY = "real", "count", "category"
#: A stand-in reaches this far beyond the values that it was made from, in their scaled units.
_MARGIN = 1e-3

#: Families that declare a continuous support, but have no density on it that a ratio can use.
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


class Prior:
    """Holds the priors of n choices of one family and shape.

    Attributes:
        inner: The shape of one value's elements, which is smaller than the value's for a simplex.
        dtype: The dtype of the values.
    """

    kind: str
    inner: torch.Size
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.inner)

    def to_elements(self, value: Tensor, noise: Noise = torch.rand_like) -> Tensor:
        """Returns the elements of some values, as free numbers or category indices in float64."""
        return value.double().reshape(len(value), -1)

    def to_value(self, elements: Tensor) -> Tensor:
        """Returns the values that have these elements, in the prior's own shape and dtype."""
        return self._shaped(elements).to(self.dtype)

    def log_prob(self, elements: Tensor) -> Tensor:
        """Returns the log prior density of each choice's elements, [n]."""
        raise NotImplementedError

    def log_jacobian(self, elements: Tensor) -> Tensor:
        """Returns log |d value / d elements|, [n]."""
        return elements.new_zeros(len(elements))

    def _shaped(self, elements: Tensor) -> Tensor:
        return elements.reshape(len(elements), *self.inner)

    def _flat(self, parameter: Tensor, count: int) -> Tensor:
        return parameter.expand(count, *self.inner).reshape(count, -1)


class Numbers(Prior):
    """Holds the priors of choices whose elements are real or whole numbers.

    Attributes:
        standard: Takes free numbers to standard scores. Its fields are [n, size].
        bounds: The least and greatest free numbers, [n, size], if there are any.
        coupling: For a correlated Gaussian, [n, blocks, d, d]: how much each standard score moves
            the centres of the later elements of its block.
    """

    standard: Scaling
    bounds: tuple[Tensor, Tensor] | None = None
    coupling: Tensor | None = None

    def conditional(self, elements: Tensor) -> Scaling:
        """Returns the scaling of each element to its standard score, given the earlier elements of
        the same value."""
        if self.coupling is None:
            return self.standard
        origin, unit, _ = self.standard
        blocks = (*self.coupling.shape[:-1], 1)
        root = self.coupling + unit.reshape(blocks[:-1]).diag_embed()
        offsets = (elements - origin).reshape(blocks)
        scores = torch.linalg.solve_triangular(root, offsets, upper=False)
        return Scaling(origin + (self.coupling @ scores).flatten(1), unit)


class Reals(Numbers):
    """Holds continuous priors."""

    kind = REAL

    def __init__(self, base: Any, count: int, shape: torch.Size) -> None:
        self.dtype = _dtype_of(base)
        self._free = free = free_prior(base := in_float64(base))
        self.inner = shape
        if isinstance(base, td.Dirichlet):
            self.inner = torch.Size([*shape[:-1], shape[-1] - 1])
        elif base.event_shape:
            self.inner = torch.Size(free.bijection.inverse_shape((1, *shape))[1:])
        curve = torch.tensor([1.0, 0.0, 1.5], dtype=torch.float64).expand(count, self.size, 3)
        centre, spread = self._flat(free.centre, count), self._flat(free.spread, count)
        self.standard = Scaling(centre, spread, curve if free.heavy else None)
        if free.bounds is not None:
            self.bounds = self._flat(free.bounds[0], count), self._flat(free.bounds[1], count)
        if hasattr(base, "scale_tril") and len(base.event_shape) == 1:
            rows = base.scale_tril.tril(-1).expand(count, *shape, shape[-1])
            self.coupling = rows.reshape(count, -1, shape[-1], shape[-1])

    def to_elements(self, value: Tensor, noise: Noise = torch.rand_like) -> Tensor:
        free = self._free.to_free(value.double(), torch.finfo(self.dtype), noise)
        return free.reshape(len(value), -1)

    def to_value(self, elements: Tensor) -> Tensor:
        value = self._free.to_value(self._shaped(elements), torch.finfo(self.dtype)).to(self.dtype)
        if isinstance(base := self._free.base, td.Uniform):  # It gives its upper end no density.
            value = value.minimum(base.high.to(value).nextafter(base.low.to(value)))
        return value

    def log_prob(self, elements: Tensor) -> Tensor:
        return self._free.log_prob(self._shaped(elements))

    def log_jacobian(self, elements: Tensor) -> Tensor:
        return self._free.log_jacobian(self._shaped(elements))


class Counts(Numbers):
    """Holds priors over whole numbers. Each stands for the interval of reals that rounds to it."""

    kind = COUNT

    def __init__(self, base: Any, count: int, shape: torch.Size) -> None:
        self.inner, self.dtype = shape, _dtype_of(base)
        self._base = base = in_float64(base)
        mean, std = moments(base)
        centre, spread = mean.nan_to_num(0.0, 0.0), std.nan_to_num(1.0, 1.0).clamp(min=0.5)
        self.standard = Scaling(self._flat(centre, count), self._flat(spread, count))
        low, high = base.support.lower_bound, getattr(base.support, "upper_bound", math.inf)
        low, high = (self._flat(torch.as_tensor(each).double(), count) for each in (low, high))
        self.bounds = low - 0.5, high + 0.5

    def log_prob(self, elements: Tensor) -> Tensor:
        return row_sums(log_density(self._base, self._shaped(elements)))


class FittedPrior(Numbers):
    """Stands in for the prior of choices that were stored without one. It is fitted to their values
    in the dataset.

    Args:
        lowest, highest: The range of the dataset's values, [n, size].
    """

    bounds: tuple[Tensor, Tensor]

    def __init__(
        self, kind: str, shape: torch.Size, scaling: Scaling, lowest: Tensor, highest: Tensor
    ) -> None:
        self.kind, self.inner, self.dtype = kind, shape, torch.float64
        self.standard, self.range = scaling, (lowest, highest)
        if kind == COUNT:
            self.bounds = lowest - 0.5, highest + 0.5
        else:
            low, high = scaling(lowest) - _MARGIN, scaling(highest) + _MARGIN
            self.bounds = scaling.inverse(low), scaling.inverse(high)


class Categories(Prior):
    """Holds the priors of choices whose elements are each one of a few categories.

    Attributes:
        probs: The probabilities, [n, size, categories]. torch's logits can't be used, since they
            give an impossible category a small probability.
    """

    kind = CATEGORY

    def __init__(self, base: Any, count: int, shape: torch.Size) -> None:
        self._one_hot = isinstance(base, td.OneHotCategorical)
        self.inner = shape[:-1] if self._one_hot else shape
        self.dtype = torch.int64 if isinstance(base, td.Categorical) else base.probs.dtype
        if isinstance(base, td.Bernoulli):
            probs = in_float64(base).probs
            probs = torch.stack([1 - probs, probs], -1)
        else:
            probs = base.probs.double()
        self.probs = probs.expand(count, *self.inner, -1).reshape(count, self.size, -1)

    def to_elements(self, value: Tensor, noise: Noise = torch.rand_like) -> Tensor:
        index = super().to_elements(value.argmax(-1) if self._one_hot else value)
        return index.nan_to_num().clamp(0, self.probs.shape[-1] - 1)

    def to_value(self, elements: Tensor) -> Tensor:
        index = self._shaped(elements).long()
        if self._one_hot:
            index = torch.nn.functional.one_hot(index, self.probs.shape[-1])
        return index.to(self.dtype)

    def log_prob(self, elements: Tensor) -> Tensor:
        return self.probs.gather(2, elements.long()[..., None]).log().sum((1, 2))


def as_prior(distribution: Any, count: int, shape: torch.Size) -> Prior | None:
    """Returns the prior of `count` values of a shape, or None if the network can't propose them."""
    base = without_wrappers(to_stored(distribution))
    if not isinstance(base, td.Distribution) or not math.prod(shape):
        return None
    if isinstance(base, td.Categorical | td.OneHotCategorical | td.Bernoulli):
        return Categories(base, count, shape)
    try:
        support = base.support
        if support is None or type(base).log_prob is td.Distribution.log_prob:
            return None
        if not support.is_discrete:
            prior = Reals(base, count, shape) if _has_density(base) else None
            return prior if prior is not None and prior.size else None
        counts = hasattr(support, "lower_bound") and not base.event_shape
        return Counts(base, count, shape) if counts else None
    except NotImplementedError:  # It declares no support, or one without a bijection.
        return None


def _dtype_of(part: Any) -> torch.dtype:
    """Returns the dtype of a distribution's draws: the widest of its tensors, at any depth."""
    if isinstance(part, Tensor):
        return part.dtype if part.is_floating_point() else torch.bool
    if isinstance(part, td.VonMises):  # It keeps copies in float64 for drawing.
        return part.loc.dtype
    fields = part if isinstance(part, list) else []
    if isinstance(part, td.Distribution | td.Transform):
        fields = [field for name, field in vars(part).items() if name != "_inv"]
    return reduce(torch.promote_types, map(_dtype_of, fields), torch.bool)


def _has_density(distribution: Any) -> bool:
    if any(family.__name__ in _NO_DENSITY for family in type(distribution).__mro__):
        return False
    parts: list[Any] = [
        *getattr(distribution, "components", ()),
        getattr(distribution, "base_dist", None),
    ]
    parts = [part for part in parts if isinstance(part, td.Distribution)]
    return all(not part.support.is_discrete and _has_density(part) for part in parts)
