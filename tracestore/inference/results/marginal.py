"""The weighted values of one variable, and their statistics."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracestore.inference.network.addresses import split_address

#: A variable with more elements or repeats than this is treated as a series.
FEW = 10


class Marginal(NamedTuple):
    """The values of one variable in n weighted runs.

    Each statistic has the variable's shape. An element's statistic is taken over the runs that
    contain the element, and is NaN if none of them has any weight.

    Attributes:
        values: The values, padded to one shape, [n, *shape].
        mask: Whether each run contains each element, [n, *shape].
        log_weights: The runs' log weights, which aren't normalized, [n].
        places: If the first dimension of `shape` stacks repeats, the number in each one's key.
    """

    key: str
    values: Tensor
    mask: Tensor
    log_weights: Tensor
    places: list[int] | None = None

    @property
    def shape(self) -> torch.Size:
        return self.values.shape[1:]

    @property
    def is_discrete(self) -> bool:
        return not self.values.is_complex() and not self.values[self.mask].double().frac().any()

    def weights(self) -> Tensor:
        """Returns the runs' weights, [n, *shape], normalized for each element separately."""
        return self._by_run(self.log_weights).where(self.mask, -math.inf).softmax(0)

    def probability(self) -> Tensor:
        """Returns the probability that a run has each element."""
        return (self._by_run(self.log_weights.softmax(0)) * self.mask).sum(0)

    def effective_size(self) -> Tensor:
        """Returns, for each element, the effective sample size of the runs that contain it."""
        return (1 / self.weights().square().sum(0)).nan_to_num(0.0)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the mean, the standard deviation and the mean's standard error, in float64."""
        weights = self.weights()
        values = self.values.to(torch.promote_types(self.values.dtype, torch.float64))
        values = values.where(weights > 0, 0)  # A run without weight may hold anything.
        # Subtracting the value of the heaviest run gives a constant a spread of exactly zero.
        origin = values.gather(0, weights.nan_to_num().argmax(0, keepdim=True))[0].nan_to_num(
            0.0, 0.0, 0.0
        )
        mean = origin + (weights * (values - origin)).sum(0)
        terms = weights * (values - mean).abs().square()
        return mean, terms.sum(0).sqrt(), (weights * terms).sum(0).sqrt()

    def quantiles(self, levels: Tensor) -> Tensor:
        """Returns the weighted quantiles of each element, [len(levels), *shape], in float64.

        A quantile is the least value that has at least the level's share of the weight at or below
        it. So the quantiles of a discrete variable are among its values.
        """
        weights = self.weights().nan_to_num()
        values, order = self.values.double().where(weights > 0, math.nan).sort(0)  # NaN comes last.
        below = weights.gather(0, order).cumsum(0)
        # Rounding must not move a level that equal weights reach exactly.
        places = torch.stack([(below < level - 1e-12).sum(0) for level in levels])
        found = values.gather(0, places.minimum((weights > 0).sum(0) - 1).clamp(min=0))
        return found.masked_fill((self.values.isnan() & (weights > 0)).any(0), math.nan)

    def with_nan(self) -> Tensor:
        """Returns the values in float64, with NaN where a run lacks an element."""
        return self.values.double().where(self.mask, math.nan)

    def is_reliable(self, least_size: float) -> Tensor:
        """Returns, for each element, whether all runs contain it or the runs that do have an
        effective sample size of at least `least_size`."""
        return self.mask.all(0) | (self.effective_size() >= max(least_size, 1e-3))

    def labels(self) -> list[str]:
        """Returns a name for each element, such as "z[0, 1]"."""
        return element_labels(self.key, self.shape)

    def element(self, number: int) -> Marginal:
        """Returns the marginal of one element, given its index in the flattened value."""
        values, mask = (each.reshape(len(each), -1)[:, number] for each in (self.values, self.mask))
        return Marginal(shown_labels(self.key, self.shape)[number], values, mask, self.log_weights)

    def _by_run(self, numbers: Tensor) -> Tensor:
        """Reshapes a tensor of [n] so that it broadcasts against the values."""
        return numbers.view(-1, *[1] * len(self.shape))


def element_labels(key: str, shape: torch.Size) -> list[str]:
    """Returns a label such as "z[0, 1]" for each element of a value. A scalar's is its key."""
    return [f"{key}{list(index)}" for index in np.ndindex(*shape)] if shape else [key]


def shown_labels(key: str, shape: torch.Size) -> list[str]:
    """Returns the labels that tables and plots show for the elements of a value.

    A value of the shape [1] is labelled by its key alone, since PPX simulators give every scalar
    that shape.
    """
    return [key] if shape == (1,) else element_labels(key, shape)


def by_stem(keys: Iterable[str]) -> list[list[str]]:
    """Groups the keys that differ only in their numbers, and sorts each group by those numbers."""
    groups = defaultdict(list)
    for key in keys:
        groups[split_address(key)[0]].append(key)
    return [sorted(group, key=split_address) for group in groups.values()]


def with_repeats(marginals: list[Marginal]) -> list[Marginal]:
    """Returns the variables with each long series of repeats joined into one variable.

    Repeats such as `x`, `x#2`, ... or `x_0`, `x_1`, ... are stacked along a new first dimension if
    they have one shape and there are more than `FEW` of them.
    """
    by_key, stacked = {each.key: each for each in marginals}, dict[str, Marginal]()
    for places in (series for stem in by_stem(by_key) for series in _series(stem)):
        group, first = [by_key[key] for key in places], next(iter(places))
        if len(group) > FEW and len({each.shape for each in group}) == 1:
            key = first if "#" in group[1].key else re.sub(r"[_\[]?\d+\]?$", "", first)
            key = first if not key or key in stacked or key in by_key else key
            values = torch.stack([each.values for each in group], 1)
            mask = torch.stack([each.mask for each in group], 1)
            group = [Marginal(key, values, mask, group[0].log_weights, list(places.values()))]
        stacked.update((each.key, each) for each in group)
    return list(stacked.values())


def _series(keys: list[str]) -> list[dict[str, int]]:
    """Divides keys that differ only in their numbers into series along the last number that varies.

    Each series maps its keys to that number. For example, `x_0_0` and `x_0_1` form one series, and
    `x_1_0` and `x_1_1` another.
    """
    numbers = {key: split_address(key)[1] for key in keys}
    last = max((n for n, own in enumerate(zip(*numbers.values())) if len(set(own)) > 1), default=0)
    series = defaultdict[tuple[int, ...], dict[str, int]](dict)
    for key, own in numbers.items():
        series[own[:last]][key] = own[last]
    return list(series.values())
