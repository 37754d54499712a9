"""The traces of a batch that share one structure."""

from __future__ import annotations

import struct
from functools import lru_cache
from itertools import compress
from operator import ne
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import from_numpy

from tracestore.loading.contents import Contents
from tracestore.storage import columns
from tracestore.trace.site import CONTROLLED

_KEY_BYTES = columns.STRUCTURE_FIELDS.itemsize
_FLOAT32, _NUMPY_FLOAT32 = torch.float32, np.dtype(np.float32)


class Grouping:
    """A batch's rows with like structures side by side.

    Attributes:
        order: The position in the batch of each row; None if no row had to move.
        floats: The LATENTS column.
    """

    __slots__ = ("arrays", "contents", "floats", "order", "staged")

    def __init__(self, contents: Contents, order: np.ndarray | None, floats: int) -> None:
        self.contents, self.order = contents, order
        self.arrays, self.staged = contents.arrays, contents.staged
        self.floats = contents.rows.data(columns.LATENTS)
        if len(self.floats) != 4 * floats:
            raise contents.rows.misfit(columns.LATENTS)


class SubBatch:
    """Traces with the same controlled choices and observations of the same shapes."""

    __slots__ = ("_grouping", "_offset", "_start", "_stop", "_width")

    def __init__(self, grouping: Grouping, start: int, stop: int, offset: int, width: int) -> None:
        self._grouping = grouping
        self._start = start
        self._stop = stop
        self._offset = offset
        self._width = width

    def __len__(self) -> int:
        return self._stop - self._start

    def __getitem__(self, key: str) -> Any:
        """The values at an address or a unique name, stacked; a list for tags that don't stack."""
        if (array := self._grouping.arrays.get(key)) is not None:
            return from_numpy(array[self._start : self._stop].copy())
        return self._grouping.contents.stack(key, self._start, self._stop, True)

    def __contains__(self, key: str) -> bool:
        return len(self._grouping.contents.matches(key, self._start, self._stop)) == len(self)

    @property
    def addresses(self) -> tuple[str, ...]:
        """The controlled choices, in execution order."""
        rows = self._grouping.contents.rows
        ids = rows.cut(self._start, self._start + 1).site_ids().tolist()
        sites = map(rows.catalog.sites.__getitem__, ids)
        return tuple([site.address for site in sites if site.kind == CONTROLLED])

    @property
    def structure_hash(self) -> str:
        structures, at = self._grouping.contents.structures, self._start * _KEY_BYTES
        return columns.STRUCTURE_STRUCT.unpack_from(structures, at)[1].hex()

    @property
    def rows(self) -> torch.Tensor:
        """Where these traces are in the batch."""
        order, start, stop = self._grouping.order, self._start, self._stop
        rows = np.arange(start, stop) if order is None else order[start:stop].copy()
        return self._grouping.contents.tensor(rows)

    @property
    def log_importance_weights(self) -> torch.Tensor:
        return self._grouping.contents.weights(self._start, self._stop)

    def distribution(self, address: str) -> Any:
        """The traces' distributions at an address, as one with a leading batch dimension."""
        contents = self._grouping.contents
        return contents.distribution(contents.find(address, self._start, self._stop))

    def latents(self, dtype: torch.dtype = _FLOAT32) -> torch.Tensor:
        """All controlled values as one [traces, width] matrix, in execution order.

        A complex number takes two columns.
        """
        if dtype is not _FLOAT32:
            return self._exact_latents(dtype)
        grouping, shape = self._grouping, (self._stop - self._start, self._width)
        if grouping.staged:
            first = self._offset // 4
            return grouping.staged[None][first : first + shape[0] * shape[1]].view(shape).clone()
        return from_numpy(ndarray(shape, _NUMPY_FLOAT32, grouping.floats, self._offset).copy())

    def _exact_latents(self, dtype: torch.dtype) -> torch.Tensor:
        parts = [self.latents()[:, :0].to(dtype)]
        for address in self.addresses:
            values = self[address]
            values = torch.view_as_real(values) if values.is_complex() else values
            parts.append(values.reshape(len(self), values[0].numel()).to(dtype))
        return torch.cat(parts, dim=1)

    def __repr__(self) -> str:
        return (
            f"<SubBatch of {len(self)} traces, {len(self.addresses)} controlled, "
            f"structure {self.structure_hash[:8]}>"
        )


def group(contents: Contents) -> tuple[Grouping, list[SubBatch]]:
    """Sub-batches in the order in which their structures first occur."""
    structures, count, order = contents.structures, contents.rows.count, None
    if count and structures[:_KEY_BYTES] * count == structures:
        [width] = _readers(1)[1](structures)
        grouping = Grouping(contents, None, count * width)
        return grouping, [SubBatch(grouping, 0, count, 0, width)]
    read_keys, read_widths = _readers(count)
    keys = read_keys(structures)
    starts = list(compress(range(count), map(ne, keys, (None, *keys))))
    if len(set(keys)) < len(starts):
        firsts: dict[bytes, int] = {}
        labels = np.array([firsts.setdefault(key, len(firsts)) for key in keys])
        order = np.argsort(labels, kind="stable")
        contents = Contents(contents.rows.take(order), contents.device)
        starts = columns.boundaries(np.bincount(labels))[:-1].tolist()
    widths = read_widths(contents.structures)
    grouping, subs, offset = Grouping(contents, order, sum(widths)), [], 0
    for start, stop in zip(starts, [*starts[1:], count]):
        width = widths[start]
        subs.append(SubBatch(grouping, start, stop, offset, width))
        offset += 4 * (stop - start) * width
    return grouping, subs


@lru_cache(maxsize=16)
def _readers(count: int) -> tuple[Any, Any]:
    """Functions that take the keys, and the widths, out of so many rows of STRUCTURE."""
    keys, widths = struct.Struct(f"{_KEY_BYTES}s" * count), struct.Struct(">" + "20xI8x" * count)
    return keys.unpack, widths.unpack_from
