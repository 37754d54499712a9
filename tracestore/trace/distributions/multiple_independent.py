"""Defines the stored equivalent of sbi's `MultipleIndependent` prior."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch.distributions import Distribution, constraints


class MultipleIndependent(Distribution):
    """The distribution of a vector that joins the flattened draws of independent components.

    The components must have the same batch shape.
    """

    arg_constraints: ClassVar[Any] = {}  # type: ignore[misc]

    def __init__(self, components: Sequence[Any]) -> None:
        if len({each.batch_shape for each in components}) != 1:
            raise ValueError("a MultipleIndependent takes distributions of one batch shape")
        self.components = list(components)
        self._lengths = [each.event_shape.numel() for each in components]
        event_shape = torch.Size([sum(self._lengths)])
        super().__init__(components[0].batch_shape, event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        pieces = [_of_elements(each) for each in self.components]
        if None in pieces:  # torch can only join constraints that hold element by element.
            return constraints.dependent(event_dim=1)
        return constraints.independent(constraints.cat(pieces, -1, self._lengths), 1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> MultipleIndependent:
        return MultipleIndependent([each.expand(batch_shape) for each in self.components])

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        scores = [
            each.log_prob(piece.reshape(value.shape[:-1] + each.event_shape))
            for each, piece in zip(self.components, value.split(self._lengths, -1))
        ]
        return torch.stack(scores).sum(0)

    def sample(self, sample_shape: Any = ()) -> torch.Tensor:
        return self._join(each.sample(sample_shape) for each in self.components)

    @property
    def mean(self) -> torch.Tensor:
        return self._join(each.mean for each in self.components)

    @property
    def variance(self) -> torch.Tensor:
        return self._join(each.variance for each in self.components)

    def _join(self, values: Iterable[torch.Tensor]) -> torch.Tensor:
        pieces = [
            value.reshape(*value.shape[: value.ndim - len(each.event_shape)], length)
            for value, each, length in zip(values, self.components, self._lengths)
        ]
        return torch.cat(pieces, -1)


def _of_elements(component: Any) -> Any | None:
    """Returns the constraint on each element of a component's draw, or None if it has none."""
    support = component.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    is_flat = len(component.event_shape) == 1 or support is constraints.real
    return support if is_flat and not support.event_dim else None
