"""One column of many blocks, end to end in memory."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.columns import Buffer, Column, boundaries, column_name

#: Up to so many bytes, array operations copy a cell or a row sooner than a Python step for each.
SMALL = 512
#: For up to so many rows, a Python step for each is quicker than the array operations' fixed cost.
_FEW_ROWS = 128


class _CellLayout(NamedTuple):
    """How the cells lie in a column's data.

    Attributes:
        cell: The one cell that all rows have, or None if they differ.
        stride: The size of every cell, unless there are offsets.
        offsets: Where each row's cell starts, and where the last one ends.
        unit: The largest power of two up to 8 that divides all the offsets.
        mark: If there is one cell, the `repeat_mark` of a block that has it.
    """

    cell: bytes | None
    stride: int = 0
    offsets: np.ndarray | None = None
    unit: int = 8
    mark: object = None


class GrowingColumn:
    """A column to which blocks are appended. It stores a single cell while all are equal, and no
    offsets while all have one size.

    One thread may take rows while another appends. That is safe because stored bytes never change,
    and a new layout is published only after its data.

    Args:
        number: Which column of the blocks this is.
        capacity: The most rows that it will hold.
        expected: About how many bytes all the columns will take together.

    Attributes:
        count: The row at which the latest block ends.
    """

    def __init__(self, number: int, capacity: int, expected: int) -> None:
        self._number, self._capacity, self._expected = number, capacity, expected
        self._layout, self._data, self.count = _CellLayout(b""), memoryview(b""), 0

    def decode(self, block: Block) -> Column | None:
        """Returns a block's cells for `append`, or None if they only repeat the one cell here."""
        mark = self._layout.mark
        if mark is not None and mark == block.repeat_mark(self._number):
            return None
        cells = block.decode(self._number)
        if cells.offsets is not None:
            offsets = np.asarray(cells.offsets)
            if (offsets[1:] < offsets[:-1]).any():
                name = column_name(self._number)
                raise CorruptDatasetError(f"{block.location}: the {name} column is out of order")
        return cells

    def append(self, block: Block, cells: Column | None, start: int) -> None:
        """Stores a block's cells from row `start` on. They replace any that an interrupted caller
        has left there. If this is the first block, the rows before it are empty."""
        if cells is not None:
            self._layout = self._appended(block, cells, start)
        self.count = start + block.count

    def take(self, rows: np.ndarray) -> Column:
        """Returns a writable copy of some rows, in the given order."""
        cell, stride, offsets, unit, _ = self._layout
        if cell is not None:
            return Column(memoryview(bytearray(cell) * len(rows)), stride, None)
        data = self._data
        if offsets is None:
            cells = np.frombuffer(data, f"V{stride}", len(data) // stride)
            return Column(cells.take(rows).view(np.uint8).data, stride, None)
        starts, stops = offsets.take(rows), offsets.take(rows + 1)
        edges = boundaries(stops - starts)
        if len(rows) <= _FEW_ROWS or edges[-1] > SMALL * len(rows):
            spans = map(slice, starts.tolist(), stops.tolist())
            return Column(memoryview(bytearray().join(map(data.__getitem__, spans))), 0, edges.data)
        sources = ((starts - edges[:-1]) // unit).repeat((stops - starts) // unit)
        sources += np.arange(len(sources))
        words = np.frombuffer(data, f"u{unit}", len(data) // unit)
        return Column(words.take(sources).view(np.uint8).data, 0, edges.data)

    def _appended(self, block: Block, cells: Column, start: int) -> _CellLayout:
        """Stores some rows after the others, and returns the layout that describes them all."""
        cell, stride, offsets, unit, _ = self._layout
        count, stop = block.count, start + block.count
        if not start:
            cell, stride, offsets = cells.data[: cells.stride].tobytes(), cells.stride, None
        has_stride = cells.offsets is None and cells.stride == stride
        if cell is not None:
            if has_stride and (cell * count).startswith(cells.data):
                return _CellLayout(cell, stride, mark=block.repeat_mark(self._number))
            self._write(cell * start, 0, start)
        self._write(cells.data, start * stride if offsets is None else offsets.item(start), stop)
        if offsets is None:
            if has_stride:
                return _CellLayout(None, stride)
            offsets, unit = np.empty(self._capacity + 1, np.int64), math.gcd(stride, unit)
            offsets[: start + 1] = np.arange(start + 1) * stride
        own = np.arange(count + 1) * cells.stride if cells.offsets is None else cells.offsets
        np.add(own, offsets[start], out=offsets[start : stop + 1], dtype=np.int64)
        return _CellLayout(None, 0, offsets, math.gcd(np.bitwise_or.reduce(own).item(), unit))

    def _write(self, data: Buffer, at: int, rows: int) -> None:
        """Stores bytes from the offset `at` on. `rows` is how many rows the column then holds, from
        which its final size is estimated."""
        if not len(data):
            return
        end = at + len(data)
        if end > len(self._data):
            # Room that is never written to takes no memory, but the system refuses far too much.
            # If the first estimate was too low, the cells are probably getting longer still.
            estimate = end * (self._capacity // rows + 1) * (4 if len(self._data) else 1)
            size = min(estimate, 2 * max(self._expected, end))
            grown = np.empty(size, np.uint8).data
            grown[:at] = self._data[:at]
            self._data = grown
        self._data[at:end] = data
