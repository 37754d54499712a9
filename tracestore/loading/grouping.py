"""Finds the sub-batches of a batch, and makes the tensors that every training step asks for."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, compress, repeat
from operator import mul, ne, sub
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import from_numpy

from tracestore.loading.contents import KEY_BYTES, Contents
from tracestore.storage import columns

_FLOAT32 = np.dtype(np.float32)


class Grouping:
    """A batch's rows with like structures side by side.

    A loop that asks one sub-batch for its latents or an observation asks them all, and making those
    tensors together is far quicker. So they are made at the first request and each is handed over
    once; a repeated request gets a new one.

    Attributes:
        order: The position in the batch of each row; None if no row had to move.
        edges: The row at which each sub-batch starts, and at which the last one ends.
        shapes, offsets: The shape of each sub-batch's latents, and their first byte in `floats`.
        waiting: By address, and under None for latents, the tensors not handed over yet.
    """

    __slots__ = ("contents", "edges", "floats", "offsets", "order", "shapes", "waiting")

    def __init__(self, contents: Contents) -> None:
        structures, count = contents.structures, contents.rows.count
        self.order: np.ndarray | None = None
        self.waiting: dict[str | None, list[Any]] = {}
        if count and structures[:KEY_BYTES] * count == structures:
            [width] = _readers(1)[1](structures)
            self.edges, self.shapes = [0, count], [(count, width)]
            self.offsets = [0, 4 * count * width]
        else:
            contents = self._divide(contents)
        self.contents, self.floats = contents, contents.rows.data(columns.LATENTS)
        if len(self.floats) != self.offsets[-1]:
            raise contents.rows.misfit(columns.LATENTS)

    def _divide(self, contents: Contents) -> Contents:
        """Finds the sub-batches, in the order in which their structures first occur."""
        count = contents.rows.count
        read_keys, read_widths = _readers(count)
        keys = read_keys(contents.structures)
        starts = list(compress(range(count), map(ne, keys, (None, *keys))))
        if len(set(keys)) < len(starts):
            firsts: dict[bytes, int] = {}
            labels = np.array([firsts.setdefault(key, len(firsts)) for key in keys])
            self.order = np.argsort(labels, kind="stable")
            contents = Contents(contents.rows.take(self.order), contents.device)
            starts = columns.boundaries(np.bincount(labels))[:-1].tolist()
        self.edges = [*starts, count]
        widths = list(map(read_widths(contents.structures).__getitem__, starts))
        counts = list(map(sub, self.edges[1:], starts))
        self.shapes = list(zip(counts, widths))
        self.offsets = [0, *accumulate(map(mul, map(mul, counts, widths), repeat(4)))]
        return contents

    def latents(self, number: int) -> torch.Tensor:
        shape, offset = self.shapes[number], self.offsets[number]
        if staged := self.contents.staged:
            return staged[None][offset // 4 : self.offsets[number + 1] // 4].view(shape).clone()
        if len(self.shapes) == 1 or None in self.waiting:
            return from_numpy(ndarray(shape, _FLOAT32, self.floats, offset).copy())
        own = np.frombuffer(self.floats, np.uint8).copy()
        view: Any = ndarray
        arrays = map(view, self.shapes, repeat(_FLOAT32), repeat(own), self.offsets)
        return self._offer(None, arrays, number)

    def values(self, key: str, number: int) -> Any:
        contents, edges = self.contents, self.edges
        array = contents.plain(key)
        if array is None:
            return contents.stack(key, edges[number], edges[number + 1], True)
        if len(edges) == 2 or key in self.waiting:
            return from_numpy(array[edges[number] : edges[number + 1]].copy())
        return self._offer(key, map(array.copy().__getitem__, map(slice, edges, edges[1:])), number)

    def _offer(self, key: str | None, arrays: Iterable[Any], number: int) -> torch.Tensor:
        self.waiting[key] = tensors = list[Any](map(from_numpy, arrays))
        tensor, tensors[number] = tensors[number], None
        return tensor


@lru_cache(maxsize=16)
def _readers(count: int) -> tuple[Any, Any]:
    """Functions that take the keys, and the widths, out of so many rows of STRUCTURE."""
    keys, widths = struct.Struct(f"{KEY_BYTES}s" * count), struct.Struct(">" + "20xI8x" * count)
    return keys.unpack, widths.unpack_from
