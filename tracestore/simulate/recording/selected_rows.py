"""Restricts a vectorized model's distributions to the rows that execute a statement."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from tracestore.simulate.values.densities import in_support, log_density


class SelectedRows:
    """A view of some rows of a batched distribution. Its values have only those rows."""

    def __init__(self, distribution: Any, rows: Tensor) -> None:
        self.base_dist, self.rows = distribution, rows
        self.batch_shape = torch.Size([len(rows), *getattr(distribution, "batch_shape", ())[1:]])
        self.event_shape = getattr(distribution, "event_shape", ())

    def sample(self, *shape: tuple[int, ...]) -> Tensor:
        """Draws values. A sample shape is passed on only if one is given, since a simulator's own
        family may not take any."""
        return self.base_dist.sample(*shape).cpu().index_select(sum(map(len, shape)), self.rows)

    def log_prob(self, value: Tensor) -> Tensor:
        whole = self.base_dist
        density = partial(by_row, partial(log_density, whole), whole)
        if getattr(whole, "batch_shape", ())[:1] == (len(self.rows),) and is_on_cpu(whole):
            return density(value)
        return density(among_draws(whole, self.rows, value)).cpu()[self.rows]


class SelectedPriors(SelectedRows):
    """A view of some rows of a prior, which also has a support for proposals to stay within."""

    @property
    def support(self) -> Any:
        own = self.base_dist.support
        return own if own is None or constraints.is_dependent(own) else _Support(self, own)


class _Support(constraints.Constraint):
    def __init__(self, priors: SelectedPriors, support: Any) -> None:
        self._priors, self.is_discrete = priors, support.is_discrete

    def check(self, value: Tensor) -> Tensor:
        """Says which values lie in the support. They have the shape [*candidates, rows, ...]."""
        priors = self._priors
        draws = priors.base_dist.sample()
        axis, rows = value.ndim - draws.ndim, priors.rows.to(draws.device)
        whole = draws.to(value.dtype).expand(*value.shape[:axis], *draws.shape)
        inside = in_support(priors.base_dist, whole.index_copy(axis, rows, value.to(whole)))
        return inside.index_select(axis, rows).cpu()


def by_row(function: Callable[[Tensor], Tensor], distribution: Any, value: Tensor) -> Tensor:
    """Applies something like `log_prob` so that each row's value meets that row's distribution.

    A row's value may have more dimensions than its distribution, or fewer, and torch would then
    line the rows up with another dimension.
    """
    if not hasattr(distribution, "batch_shape"):
        return function(value)
    extra = value.ndim - len(distribution.batch_shape) - len(distribution.event_shape)
    if extra <= 0:
        return function(value.reshape(len(value), *[1] * -extra, *value.shape[1:]))
    result = function(value.movedim(0, extra))
    return result.movedim(extra, 0) if result.ndim else result


def among_draws(distribution: Any, rows: Tensor, value: Tensor) -> Tensor:
    """Returns values for all rows: `value` in the given rows, and draws in the others, so that the
    whole can be scored without an error."""
    draws = distribution.sample()
    whole = draws.new_empty(len(draws), *value.shape[1:], dtype=value.dtype)
    if value.ndim < draws.ndim:
        draws = draws[(slice(None), *[0] * (draws.ndim - value.ndim))]
    whole[:] = draws.reshape(len(draws), *[1] * (value.ndim - draws.ndim), *draws.shape[1:])
    whole[rows] = value.to(whole.device)
    return whole


def is_on_cpu(distribution: Any) -> bool:
    """Says whether all of a distribution's parameters are on the CPU, where handlers work."""
    fields = getattr(distribution, "__dict__", {}).values()
    nested = (each for each in fields if isinstance(each, Distribution))
    tensors = (each for each in fields if isinstance(each, Tensor))
    return all(each.is_cpu for each in tensors) and all(map(is_on_cpu, nested))
