"""Finds the sub-batches of a batch, and makes the tensors that every training step asks for."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, compress, pairwise
from operator import mul, ne, sub
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import from_numpy

from tracestore.loading.batch.decoder import KEY_BYTES, BatchDecoder
from tracestore.storage.columnar import columns

_FLOAT32 = np.dtype(np.float32)
# The quickest way to many tensors. "Unsafe" means that each has a version counter of its own, which
# is right here: they don't overlap, and nothing else refers to the whole.
_split = torch.Tensor.unsafe_split_with_sizes


class Grouping:
    """A batch's rows, arranged so that traces of one structure are side by side.

    A loop that asks one sub-batch for its latents or an observation asks them all, and making those
    tensors together is far quicker. So they are made at the first request and each is handed over
    once; a repeated request gets a new one.

    Attributes:
        order: The position in the batch of each row; None if no row had to move.
        edges: The row at which each sub-batch starts, and at which the last one ends.
        counts, widths, offsets: The shape of each sub-batch's latents, and their first item in
            `floats`.
        waiting: By address, and under None for latents, the tensors not handed over yet.
    """

    __slots__ = ("counts", "decoder", "edges", "floats", "offsets", "order", "waiting", "widths")

    def __init__(self, decoder: BatchDecoder) -> None:
        structures, count = decoder.structures, decoder.rows.count
        self.order: np.ndarray | None = None
        self.waiting: dict[str | None, list[Any]] = {}
        if decoder.has_one_structure():
            [width] = _readers(1)[1](structures)
            self.edges, self.counts, self.widths = [0, count], [count], [width]
            self.offsets = [0, count * width]
        else:
            decoder = self._divide(decoder)
        self.decoder, self.floats = decoder, decoder.rows.data(columns.LATENTS)
        if len(self.floats) != 4 * self.offsets[-1]:
            raise decoder.rows.misfit(columns.LATENTS)

    def _divide(self, decoder: BatchDecoder) -> BatchDecoder:
        """Finds the sub-batches, in the order in which their structures first occur. Returns a
        decoder in which each of them is a range of rows."""
        count = decoder.rows.count
        read_keys, read_widths = _readers(count)
        keys = read_keys(decoder.structures)
        starts = _changes(keys)
        if len(set(keys)) < len(starts):
            firsts: dict[bytes, int] = {}
            labels = np.array([firsts.setdefault(key, len(firsts)) for key in keys])
            self.order = np.argsort(labels, kind="stable")
            decoder = BatchDecoder(decoder.rows.reordered(self.order), decoder.device)
            starts = columns.boundaries(np.bincount(labels))[:-1].tolist()
        self.edges = [*starts, count]
        self.widths = list(map(read_widths(decoder.structures).__getitem__, starts))
        self.counts = list(map(sub, self.edges[1:], starts))
        self.offsets = [0, *accumulate(map(mul, self.counts, self.widths))]
        return decoder

    def latents(self, number: int) -> torch.Tensor:
        """Returns the latents of one sub-batch, [traces, width], and prepares those of the
        others."""
        counts, widths, offsets, edges = self.counts, self.widths, self.offsets, self.edges
        shape = counts[number], widths[number]
        if staged := self.decoder.staged:
            return staged[None][offsets[number] : offsets[number + 1]].view(shape).clone()
        if len(counts) == 1 or None in self.waiting:
            return from_numpy(ndarray(shape, _FLOAT32, self.floats, 4 * offsets[number]).copy())
        own, tensors = np.frombuffer(self.floats, np.uint8).copy(), list[torch.Tensor]()
        # Neighbours in the sorted order mostly have one width, and are then rows of one matrix.
        for start, stop in pairwise([*_changes(widths), len(widths)]):
            shape = edges[stop] - edges[start], widths[start]
            matrix = from_numpy(ndarray(shape, _FLOAT32, own, 4 * offsets[start]))
            tensors += _split(matrix, counts[start:stop]) if stop - start > 1 else (matrix,)
        return self._offer(None, tensors, number)

    def values(self, key: str, number: int) -> Any:
        """Returns one sub-batch's values at a key, and prepares those of the others if that is
        cheap."""
        decoder, edges = self.decoder, self.edges
        array = decoder.plain(key)
        is_alone = len(edges) == 2 or key in self.waiting
        if array is None:
            if is_alone or key not in decoder.shared_places():
                return decoder.stack(key, edges[number], edges[number + 1], True)
            whole = decoder.stack(key, 0, edges[-1])
            return self._offer(key, list(_split(whole, self.counts)), number)
        if is_alone:
            return from_numpy(array[edges[number] : edges[number + 1]].copy())
        return self._offer(key, list(_split(from_numpy(array.copy()), self.counts)), number)

    def _offer(self, key: str | None, tensors: list[Any], number: int) -> torch.Tensor:
        """Returns one sub-batch's tensor, and keeps the other tensors until they are asked for."""
        self.waiting[key] = tensors
        tensor, tensors[number] = tensors[number], None
        return tensor


def _changes(items: Sequence[Any]) -> list[int]:
    """Returns where each run of equal items starts."""
    return list(compress(range(len(items)), map(ne, items, (None, *items))))


@lru_cache(maxsize=16)
def _readers(count: int) -> tuple[Any, Any]:
    """Returns two functions, which unpack the keys and the widths from `count` rows of
    STRUCTURE."""
    keys, widths = struct.Struct(f"{KEY_BYTES}s" * count), struct.Struct(">" + "20xI8x" * count)
    return keys.unpack, widths.unpack_from
