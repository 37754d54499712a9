"""Making one table of rows that lie in many."""

from __future__ import annotations

import math
import weakref
from array import array
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.lazy import cached_property
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.columns import EMPTY, Buffer, Column, boundaries, expand_ranges
from tracestore.storage.columnar.rows import Rows, Table

#: Up to so many bytes, array operations copy a cell or a row sooner than a Python step for each.
SMALL = 512
#: They copy about so many bytes at once, however small a batch is.
CHUNK_BYTES = 512 << 10
_MOST_GROWTH, _PROBES = 1 << 11, 8


class Joined(Table):
    """Scattered rows, of which a column is copied together when it is first read.

    Args:
        blocks, rows: For each row, its block and its number there.
        source: What gives small columns sooner, with these rows' place in its order. A batch that
            is kept mustn't keep a whole buffer, so it is used only while its owner has it.
    """

    __slots__ = ("_blocks", "_rows", "_source", "_start")

    def __init__(
        self, blocks: list[Block], rows: list[int], source: Lineup | None = None, start: int = 0
    ) -> None:
        self._blocks, self._rows, self._start = blocks, rows, start
        self._source = None if source is None else weakref.ref(source)

    @property
    def width(self) -> int:
        return max(block.width for block in {id(each): each for each in self._blocks}.values())

    @property
    def location(self) -> str:
        return ", ".join(sorted({block.location for block in self._blocks}))

    def parts(self, column: int, start: int, stop: int, size: int) -> list[memoryview] | None:
        cells = self._cells(column, slice(start, stop))
        return cells if list(map(len, cells)).count(size) == len(cells) else None

    def __missing__(self, column: int) -> Column:
        source = None if self._source is None else self._source()
        found = source and source.column(column, self._start, self._start + len(self._rows))
        self[column] = found = found or self._join(column)
        return found

    def _join(self, column: int) -> Column:
        cells = self._cells(column, slice(None))
        sizes, data = list(map(len, cells)), memoryview(b"".join(cells))
        if sizes.count(sizes[0]) == len(sizes):
            return Column(data, sizes[0], None)
        return Column(data, 0, memoryview(array("q", accumulate(sizes, initial=0))))

    def _cells(self, column: int, chosen: slice) -> list[memoryview]:
        cells = []
        for block, row in zip(self._blocks[chosen], self._rows[chosen]):
            data, stride, offsets = block[column]
            if offsets is None:
                cells.append(data[row * stride : row * stride + stride])
            else:
                cells.append(data[offsets[row] : offsets[row + 1]])
        return cells


class Lineup:
    """Rows of some blocks in the order in which they will be read. A small column is put end to
    end when it is first asked for, and copied out in that order a chunk at a time.

    Args:
        homes, rows: For each row, the number of its block and its number there.
    """

    def __init__(self, blocks: list[Block], homes: np.ndarray, rows: np.ndarray) -> None:
        self._blocks, self._homes, self._rows = blocks, homes, rows
        self._edges = boundaries(np.array([block.count for block in blocks]))
        self._order = self._edges[homes] + rows
        self._columns: dict[int, _Cells | None] = {}
        self._chunks: dict[int, tuple[int, int, Column]] = {}

    def table(self, start: int, stop: int) -> Joined:
        blocks = list(map(self._blocks.__getitem__, self._homes[start:stop].tolist()))
        return Joined(blocks, self._rows[start:stop].tolist(), self, start)

    def column(self, number: int, start: int, stop: int) -> Column | None:
        """None if the cells are large, or any block has malformed ones."""
        low, high, chunk = self._chunks.get(number, (0, 0, EMPTY))
        if not low <= start < stop <= high:
            if number not in self._columns:
                self._columns[number] = self._gather(number)
            if (cells := self._columns[number]) is None:
                return None
            low, high = start, stop + CHUNK_BYTES // max(cells.mean_size, 8)
            chunk = cells.take(self._order[low:high])
            self._chunks[number] = low, high, chunk
        data, stride, offsets = chunk
        if offsets is None:
            return Column(data[(start - low) * stride : (stop - low) * stride], stride, None)
        return Column(data, 0, offsets[start - low : stop - low + 1])

    def _gather(self, number: int) -> _Cells | None:
        cells, probes = (
            _Cells(self._edges.item(-1)),
            self._blocks[:: len(self._blocks) // _PROBES + 1],
        )
        try:
            if sum(len(b[number].data) - SMALL * b.count for b in probes) > 0:
                return None
            starts = zip(self._blocks, self._edges.tolist())
            return cells if all(cells.add_block(b, number, start) for b, start in starts) else None
        except CorruptDatasetError:
            return None  # For the batches that need the block to raise.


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
                if not cells.add_block(table, number, start):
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
        self._mark: object = None

    @property
    def mean_size(self) -> int:
        return self._used // self._count if self._cell is None else self._stride

    def add_block(self, block: Block, number: int, start: int) -> bool:
        if self._cell is not None:
            last, self._mark = self._mark, block.repeat_mark(number)
            if last is not None and last == self._mark:
                return True
        return self.add(block.decode(number), start, block.count)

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
