"""The weighted values of one variable, and the figures that follow from them."""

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

#: More numbers than this, in one value or as repeats, make a series.
FEW = 10


class Marginal(NamedTuple):
    """One variable in n weighted runs. Each figure has the variable's shape, and is taken over the
    runs that have that element. It is NaN if none with any weight does.

    Attributes:
        values, mask: [n, ...]: the values, padded to one shape, and which elements are there.
        log_weights: [n], not normalized.
    """

    key: str
    values: Tensor
    mask: Tensor
    log_weights: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.values.shape[1:]

    @property
    def is_discrete(self) -> bool:
        return not self.values.is_complex() and not self.values[self.mask].double().frac().any()

    def weights(self) -> Tensor:
        """Returns [n, ...]: for each element, weights that sum to one."""
        return self._by_run(self.log_weights).where(self.mask, -math.inf).softmax(0)

    def probability(self) -> Tensor:
        """Returns the probability that a run has each element."""
        return (self._by_run(self.log_weights.softmax(0)) * self.mask).sum(0)

    def effective_size(self) -> Tensor:
        return (1 / self.weights().square().sum(0)).nan_to_num(0.0)

    def moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the mean, the standard deviation and the mean's standard error, in float64."""
        weights = self.weights()
        values = self.values.to(torch.promote_types(self.values.dtype, torch.float64))
        values = values.where(weights > 0, 0)  # A run without weight may hold anything.
        mean = (weights * values).sum(0)
        terms = weights * (values - mean).abs().square()
        return mean, terms.sum(0).sqrt(), (weights * terms).sum(0).sqrt()

    def quantiles(self, levels: Tensor) -> Tensor:
        """Returns [levels, ...]: the least values with at least those shares of the weight at or
        below them. So a discrete variable's quantiles are among its values."""
        weights = self.weights().nan_to_num()
        values, order = self.values.double().where(weights > 0, math.nan).sort(0)  # NaN comes last.
        below = weights.gather(0, order).cumsum(0)
        # Rounding must not move a level that equal weights reach exactly.
        places = torch.stack([(below < level - 1e-12).sum(0) for level in levels])
        return values.gather(0, places.minimum((weights > 0).sum(0) - 1).clamp(min=0))

    def labels(self) -> list[str]:
        """Returns a name for each element, such as "z[0, 1]"."""
        return element_labels(self.key, self.shape)

    def element(self, number: int) -> Marginal:
        """Returns one element, by its place in the flattened value."""
        values, mask = (each.reshape(len(each), -1)[:, number] for each in (self.values, self.mask))
        return Marginal(self.labels()[number], values, mask, self.log_weights)

    def _by_run(self, numbers: Tensor) -> Tensor:
        return numbers.view(-1, *[1] * len(self.shape))


def element_labels(key: str, shape: torch.Size) -> list[str]:
    return [f"{key}{list(index)}" for index in np.ndindex(*shape)] if shape else [key]


def by_stem(keys: Iterable[str]) -> list[list[str]]:
    """Returns groups of the keys that differ only in their numbers, each in the order of those."""
    groups = defaultdict(list)
    for key in keys:
        groups[split_address(key)[0]].append(key)
    return [sorted(group, key=split_address) for group in groups.values()]


def with_repeats(marginals: list[Marginal]) -> list[Marginal]:
    """Stacks the repeats of a variable, such as `x`, `x#2`, ... or `x_0`, `x_1`, ..., along a new
    first dimension, if they have one shape and are more than a few."""
    by_key, stacked = {each.key: each for each in marginals}, []
    for keys in by_stem(by_key):
        own = [by_key[key] for key in keys]
        if len(own) > FEW and len({each.shape for each in own}) == 1:
            values, mask = (torch.stack(each, 1) for each in zip(*(m[1:3] for m in own)))
            key = re.sub(r"[_#\[]?\d+\]?$", "", keys[0])
            key = key if key and key not in by_key.keys() - keys else keys[0]
            own = [Marginal(key, values, mask, own[0].log_weights)]
        stacked += own
    return stacked
