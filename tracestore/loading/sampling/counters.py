"""Integers that a DataLoader's workers see change, even persistent ones."""

from __future__ import annotations

from typing import Any

import torch


class SharedCounters:
    """Shared with forked and spawned workers. Any other copy counts on by itself."""

    def __init__(self, values: torch.Tensor | int) -> None:
        if isinstance(values, int):
            values = torch.zeros(values, dtype=torch.int64, device="cpu")
        self._tensor = values.share_memory_()
        self.values: Any = self._tensor.numpy().data

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedCounters, (self._tensor,)
