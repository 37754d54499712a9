"""Making one table of rows that lie in many."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from tracestore.lazy import cached_property
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.columns import EMPTY, Buffer, Column, boundaries, expand_ranges
from tracestore.storage.columnar.rows import Rows, Table

_MOST_GROWTH = 1 << 11


class Joined(Table):
    """Scattered rows, of which a column is copied together when it is first read."""

    __slots__ = ("_rows",)

    def __init__(self, pieces: list[tuple[Table, int]]) -> None:
        self._rows = pieces

    @property
    def width(self) -> int:
        return max(table.width for table in {id(each): each for each, _ in self._rows}.values())

    @property
    def location(self) -> str:
        return ", ".join(sorted({table.location for table, _ in self._rows}))

    def __missing__(self, column: int) -> Column:
        cells = []
        for table, row in self._rows:
            data, stride, offsets = table[column]
            if offsets is None:
                cells.append(data[row * stride : row * stride + stride])
            else:
                cells.append(data[offsets[row] : offsets[row + 1]])
        sizes, data = list(map(len, cells)), memoryview(b"".join(cells))
        if sizes.count(sizes[0]) == len(sizes):
            self[column] = Column(data, sizes[0], None)
        else:
            self[column] = Column(data, 0, memoryview(array("q", accumulate(sizes, initial=0))))
        return self[column]


class Gatherer:
    """Small rows end to end, from which any can be copied with a few array operations.

    Args:
        parts: Whole blocks, with `count` rows in all. Each can be freed when the next is asked for.
    """

    def __init__(self, parts: Iterable[Rows], count: int) -> None:
        self._columns: list[_Cells] = []
        start = 0
        for rows in parts:
            [(table, _, length)] = rows.pieces
            assert isinstance(table, Block)
            for _ in range(len(self._columns), table.width):
                self._columns.append(_Cells(count))
                self._columns[-1].add(EMPTY, 0, start)
            for number, cells in enumerate(self._columns):
                if cells.is_constant:
                    last, cells.mark = cells.mark, table.repeat_mark(number)
                    if last is not None and last == cells.mark:
                        continue
                if not cells.add(table[number], start, length):
                    raise rows.misfit(number)
            start += length

    def take(self, order: np.ndarray) -> Table:
        """A copy of the chosen rows, in the given order."""
        return Table(enumerate([cells.take(order) for cells in self._columns]))


class _Cells:
    """One column. It keeps a single cell while all are equal, and no sizes while those are."""

    def __init__(self, count: int) -> None:
        self._count, self._stride, self._used = count, 0, 0
        self._cell: bytes | None = b""
        self._sizes: np.ndarray | None = None
        self._data = memoryview(b"")
        #: While all cells are equal, the last block's `repeat_mark`.
        self.mark: object = None

    @property
    def is_constant(self) -> bool:
        return self._cell is not None

    def add(self, column: Column, start: int, length: int) -> bool:
        """False if the column's offsets are out of order."""
        data, stride, offsets = column
        if not start:
            self._stride, self._cell = stride, data[:stride].tobytes()
        uniform = offsets is None and stride == self._stride
        if self._cell is not None:
            if uniform and (self._cell * length).startswith(data):
                return True
            self._append(self._cell * start, start)
            self._cell = None
        self._append(data, start + length)
        if self._sizes is None:
            if uniform:
                return True
            self._sizes = np.full(self._count, self._stride, np.int64)
        if offsets is None:
            self._sizes[start : start + length] = stride
            return True
        edges = np.array(offsets, np.int64)
        return bool(np.subtract(edges[1:], edges[:-1], self._sizes[start:][:length]).min() >= 0)

    def take(self, order: np.ndarray) -> Column:
        if self._cell is not None:
            return Column(memoryview(self._cell * len(order)), self._stride, None)
        if self._sizes is None:
            cells = np.frombuffer(self._data, f"V{self._stride}", self._count)
            return Column(cells.take(order).view(np.uint8).data, self._stride, None)
        words, edges = self._words
        starts = edges.take(order)
        sizes = edges.take(order + 1) - starts
        data = words.take(expand_ranges(starts, sizes)).view(np.uint8).data
        return Column(data, 0, boundaries(sizes * words.itemsize).data)

    @cached_property
    def _words(self) -> tuple[np.ndarray, np.ndarray]:
        """Ragged cells in the largest unit that divides them all, and where each one starts."""
        assert self._sizes is not None
        unit = math.gcd(np.bitwise_or.reduce(self._sizes).item(), 8)
        words = np.frombuffer(self._data, f"u{unit}", self._used // unit)
        return words, boundaries(self._sizes // unit)

    def _append(self, data: Buffer, rows: int) -> None:
        end = self._used + len(data)
        if end > len(self._data):
            # Room that is never written to takes no memory.
            grown = np.empty(end * min(self._count // rows + 1, _MOST_GROWTH), np.uint8).data
            grown[: self._used] = self._data[: self._used]
            self._data = grown
        if len(data):
            self._data[self._used : end] = data
        self._used = end
