"""Integers that a DataLoader's workers see change, even persistent ones."""

from __future__ import annotations

from typing import Any

import torch


class SharedCounters:
    """Integers in shared memory, which forked and spawned workers see. Any other copy has its own.

    Args:
        values: The number of counters, which start at zero, or a tensor that holds them.
    """

    def __init__(self, values: torch.Tensor | int) -> None:
        if isinstance(values, int):
            values = torch.zeros(values, dtype=torch.int64, device="cpu")
        self._tensor = values.share_memory_()
        self.values: Any = self._tensor.numpy().data

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCounters, (self._tensor,)
