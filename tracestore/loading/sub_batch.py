"""The traces of a batch that share one structure."""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import from_numpy

from tracestore.loading.contents import Contents
from tracestore.storage import columns
from tracestore.trace.site import CONTROLLED

_KEY_BYTES = columns.STRUCTURE_FIELDS.itemsize
_read_width = struct.Struct(">20xI").unpack_from
_FLOAT32 = torch.float32


class Grouping:
    """A batch's rows with like structures side by side.

    Attributes:
        order: The position in the batch of each row; None if no row had to move.
        floats: The total width of the rows' latents.
    """

    __slots__ = ("contents", "floats", "order")

    def __init__(self, contents: Contents, order: np.ndarray | None) -> None:
        self.contents, self.order, self.floats = contents, order, 0


class SubBatch:
    """Traces with the same controlled choices and observations of the same shapes."""

    __slots__ = ("_first_float", "_grouping", "_start", "_stop", "_width")

    def __init__(
        self, grouping: Grouping, start: int, stop: int, first_float: int, width: int
    ) -> None:
        self._grouping = grouping
        self._start = start
        self._stop = stop
        self._first_float = first_float
        self._width = width

    def __len__(self) -> int:
        return self._stop - self._start

    def __getitem__(self, key: str) -> Any:
        """The values at an address or a unique name, stacked; a list for tags that don't stack."""
        contents = self._grouping.contents
        if (array := contents.arrays.get(key)) is not None:
            return from_numpy(array[self._start : self._stop].copy())
        return contents.stack(key, self._start, self._stop, True)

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
        grouping, count, width = self._grouping, self._stop - self._start, self._width
        contents, first = grouping.contents, self._first_float
        if contents.staged:
            return contents.staged[None][first : first + count * width].view(count, width).clone()
        floats = contents._floats
        if floats is None:
            floats = contents.floats(grouping.floats)
        return from_numpy(np.ndarray((count, width), floats.dtype, floats.data, 4 * first).copy())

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
    if structures[:_KEY_BYTES] * count == structures:
        keys, stops = (structures,), [count] if count else []
    else:
        keys = _splitter(count)(structures)
        stops = [at for at in range(1, count) if keys[at] != keys[at - 1]]
        stops.append(count)
        if len(set(keys)) < len(stops):
            firsts: dict[bytes, int] = {}
            labels = np.array([firsts.setdefault(key, len(firsts)) for key in keys])
            order = np.argsort(labels, kind="stable")
            contents = Contents(contents.rows.take(order), contents.device)
            stops = np.bincount(labels).cumsum().tolist()
            structures = contents.structures
    grouping = Grouping(contents, order)
    subs, start, floats = [], 0, 0
    for stop in stops:
        [width] = _read_width(structures, start * _KEY_BYTES)
        subs.append(SubBatch(grouping, start, stop, floats, width))
        floats += (stop - start) * width
        start = stop
    grouping.floats = floats
    return grouping, subs


@lru_cache(maxsize=16)
def _splitter(count: int) -> Any:
    return struct.Struct(f"{_KEY_BYTES}s" * count).unpack
