"""Reordering many small rows, with a few array operations for each column."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tracestore.storage.columnar.columns import Column, boundaries, expand_ranges
from tracestore.storage.columnar.rows import Rows, Table


class Gatherer:
    """The rows of some tables end to end, from which any can be copied out quickly.

    Args:
        parts: Whole tables. Each can be freed as soon as the next is asked for.
    """

    def __init__(self, parts: Iterable[Rows]) -> None:
        data: dict[int, bytearray] = defaultdict(bytearray)
        sizes: dict[int, list[tuple[int, int, int | np.ndarray]]] = defaultdict(list)
        count = 0
        for rows in parts:
            [(table, _, length)] = rows.pieces
            for column in range(table.width):
                cells, stride, offsets = table[column]
                if not cells:
                    continue
                own: int | np.ndarray = stride
                if offsets is not None:
                    edges = np.array(offsets, np.int64)
                    if (own := edges[1:] - edges[:-1]).min() < 0:
                        raise rows.misfit(column)
                data[column] += cells
                sizes[column].append((count, count + length, own))
            count += length
        self._columns = {
            number: _column(data.pop(number), own, count) for number, own in sizes.items()
        }

    def take(self, order: np.ndarray) -> Table:
        """A copy of the chosen rows, in the given order."""
        return Table({number: column.take(order) for number, column in self._columns.items()})


class _Constant:
    def __init__(self, cell: bytes) -> None:
        self._cell = cell

    def take(self, order: np.ndarray) -> Column:
        return Column(memoryview(self._cell * len(order)), len(self._cell), None)


class _Strided:
    def __init__(self, cells: np.ndarray) -> None:
        self._cells = cells

    def take(self, order: np.ndarray) -> Column:
        return Column(self._cells.take(order).view(np.uint8).data, self._cells.itemsize, None)


class _Ragged:
    def __init__(self, data: bytearray, sizes: np.ndarray) -> None:
        self._words = np.frombuffer(data, np.uint8 if (sizes % 4).any() else np.uint32)
        self._edges = boundaries(sizes // self._words.itemsize)

    def take(self, order: np.ndarray) -> Column:
        starts = self._edges.take(order)
        sizes = self._edges.take(order + 1) - starts
        words = self._words.take(expand_ranges(starts, sizes))
        return Column(words.view(np.uint8).data, 0, boundaries(sizes * words.itemsize).data)


def _column(
    data: bytearray, parts: list[tuple[int, int, int | np.ndarray]], count: int
) -> _Constant | _Strided | _Ragged:
    stride, rest = divmod(len(data), count)
    if not rest and all(isinstance(own, int) and own == stride for _, _, own in parts):
        if data.startswith(memoryview(data)[stride:]):  # Every row equals the next.
            return _Constant(bytes(data[:stride]))
        return _Strided(np.frombuffer(data, f"V{stride}"))
    sizes = np.zeros(count, np.int64)
    for start, stop, own in parts:
        sizes[start:stop] = own
    return _Ragged(data, sizes)
