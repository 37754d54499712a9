"""Copying scattered rows out of many blocks.

Blocks are put into a *pool*, where each row has a number. A `ColumnPool` decodes them and puts them
end to end, so that one array operation copies thousands of rows. That pays for small rows, and for
rows that are read in many epochs. A `BlockPool` leaves the rows in their blocks, so that large ones
are copied only once, when a tensor is made of them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from itertools import accumulate, pairwise, repeat

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.columns import EMPTY, LARGE, Column
from tracestore.storage.columnar.growing import SMALL, GrowingColumn
from tracestore.storage.columnar.rows import Piece, Table

#: The size of a column's cells is estimated from about so many blocks.
_PROBES = 8


def most_columns(row_bytes: int) -> int:
    """Returns how many columns are worth putting end to end, for rows of this mean size.

    Each large observation of a trace has two columns. They may take 8 bytes for every row, however
    few rows have the observation, so together they are kept to a quarter of the rows' size.
    """
    return LARGE + max(row_bytes // 32, 2)


class Pool(ABC):
    """Blocks from which any rows can be copied. Only one thread at a time may call its methods, but
    the tables that it has returned can be read by any.

    Args:
        capacity: The most rows that it will hold.
        row_bytes: About how large a row is when it is decoded.

    Attributes:
        size: The decoded bytes of the blocks.
    """

    def __init__(self, capacity: int, row_bytes: int) -> None:
        self._capacity, self._row_bytes, self._count = capacity, row_bytes, 0
        #: For each block's position in the store, the number of its first row here.
        self._first_rows: dict[int, int] = {}
        self.size = 0

    def __contains__(self, position: int) -> bool:
        return position in self._first_rows

    @property
    def is_full(self) -> bool:
        """Whether the pool holds all the rows that it was made for."""
        return self._count == self._capacity

    def find(self, positions: np.ndarray) -> np.ndarray:
        """Returns the first row of the block at each position, or -1 if that block isn't here."""
        found = map(self._first_rows.get, positions.tolist(), repeat(-1))
        return np.fromiter(found, np.int64, len(positions))

    def add(self, position: int, block: Block, size: int) -> None:
        """Adds a block. If that raises or is interrupted, the pool has the rows that it had."""
        self._add(block)
        self._first_rows[position] = self._count
        self._count += block.count
        self.size += size

    @abstractmethod
    def select(self, rows: np.ndarray, edges: list[int], used: set[int]) -> list[Piece]:
        """Returns `rows[edges[i] : edges[i + 1]]` as a piece, for each i.

        Args:
            used: The columns to copy now. A column that is read later is added to this set.
        """

    @abstractmethod
    def take(self, number: int, rows: np.ndarray) -> Column | None:
        """Returns a copy of some rows of one column, or None if the column isn't end to end."""

    @abstractmethod
    def _add(self, block: Block) -> None: ...

    def _new_column(self, number: int) -> GrowingColumn:
        return GrowingColumn(number, self._capacity, self._capacity * self._row_bytes)


class ColumnPool(Pool):
    """Holds every column end to end, and lets go of the blocks.

    Args:
        lasting: Whether the pool outlives its tables, which can then copy a column when it is
            first read. Otherwise they get all columns at once, so that none keeps the pool alive.
    """

    def __init__(self, capacity: int, row_bytes: int, lasting: bool = False) -> None:
        super().__init__(capacity, row_bytes)
        self._lasting = lasting
        self._columns: list[GrowingColumn] = []

    def select(self, rows: np.ndarray, edges: list[int], used: set[int]) -> list[Piece]:
        if self._lasting:
            table: Table = _Selection(self._columns, rows, used)
            for number in tuple(used):
                table[number]
        else:
            table = Table(enumerate([column.take(rows) for column in self._columns]))
        return [(table, start, stop) for start, stop in pairwise(edges)]

    def take(self, number: int, rows: np.ndarray) -> Column:
        """Returns a copy of some rows of one column."""
        return self._columns[number].take(rows)

    def _add(self, block: Block) -> None:
        for number in range(len(self._columns), block.width):
            self._columns.append(self._new_column(number))
        decoded = [column.decode(block) for column in self._columns]
        for column, cells in zip(self._columns, decoded):
            column.append(block, cells, self._count)


class BlockPool(Pool):
    """Holds the blocks. A column of small cells is put end to end once it is known to be used."""

    def __init__(self, capacity: int, row_bytes: int) -> None:
        super().__init__(capacity, row_bytes)
        self._blocks: list[Block] = []
        #: For each row, its block and its number there.
        self._homes, self._rows = np.empty(capacity, object), np.empty(capacity, np.int32)
        self._columns: dict[int, GrowingColumn | None] = {}

    def select(self, rows: np.ndarray, edges: list[int], used: set[int]) -> list[Piece]:
        blocks, own_rows = self._homes.take(rows).tolist(), self._rows.take(rows).tolist()
        tables = [_Scattered(blocks[a:b], own_rows[a:b], used) for a, b in pairwise(edges)]
        for number in tuple(used):
            if (cells := self.take(number, rows)) is not None:
                data, stride, offsets = cells
                for table, (start, stop) in zip(tables, pairwise(edges)):
                    if offsets is None:
                        table[number] = Column(data[start * stride : stop * stride], stride, None)
                    else:
                        table[number] = Column(data, 0, offsets[start : stop + 1])
        return [(table, 0, stop - start) for table, (start, stop) in zip(tables, pairwise(edges))]

    def take(self, number: int, rows: np.ndarray) -> Column | None:
        column = self._column(number)
        return None if column is None else column.take(rows)

    def _add(self, block: Block) -> None:
        own = slice(self._count, self._count + block.count)
        self._homes[own].fill(block)
        self._rows[own] = np.arange(block.count)
        self._blocks.append(block)

    def _column(self, number: int) -> GrowingColumn | None:
        """Returns a column of all the blocks, or None if it is better left in them."""
        if number >= most_columns(self._row_bytes):
            return None
        try:
            if number not in self._columns:
                probes = self._blocks[:: len(self._blocks) // _PROBES + 1]
                is_large = sum(len(each[number].data) - SMALL * each.count for each in probes) > 0
                self._columns[number] = None if is_large else self._new_column(number)
            if (column := self._columns[number]) is not None:
                while column.count < self._count:
                    block = self._homes[column.count]
                    column.append(block, column.decode(block), column.count)
        except CorruptDatasetError:
            self._columns[number] = None  # Only the batches that need the bad block should fail.
        return self._columns[number]


class _Selection(Table):
    """Some rows of a `ColumnPool`. A column is copied when it is first read."""

    __slots__ = ("_columns", "_rows", "_used")

    def __init__(self, columns: list[GrowingColumn], rows: np.ndarray, used: set[int]) -> None:
        self._columns, self._rows, self._used = columns, rows, used

    @property
    def width(self) -> int:
        return len(self._columns)

    def cell(self, column: int, row: int) -> memoryview:
        return self.copy_of(column, row, row + 1) or EMPTY.data

    def copy_of(self, column: int, start: int, stop: int) -> memoryview | None:
        if column >= len(self._columns):
            return None
        return self._columns[column].take(self._rows[start:stop]).data

    def __missing__(self, column: int) -> Column:
        if column >= len(self._columns):
            return EMPTY
        self._used.add(column)
        self[column] = found = self._columns[column].take(self._rows)
        return found


class _Scattered(Table):
    """Rows that are still in their blocks. A column is copied together when it is first read.

    Args:
        blocks, rows: For each row, its block and its number there.
    """

    __slots__ = ("_blocks", "_rows", "_used")

    def __init__(self, blocks: list[Block], rows: list[int], used: set[int]) -> None:
        self._blocks, self._rows, self._used = blocks, rows, used

    @property
    def width(self) -> int:
        return max(block.width for block in {id(each): each for each in self._blocks}.values())

    @property
    def location(self) -> str:
        return ", ".join(sorted({block.location for block in self._blocks}))

    def cell(self, column: int, row: int) -> memoryview:
        return self._blocks[row].cell(column, self._rows[row])

    def parts(self, column: int, start: int, stop: int, size: int) -> list[memoryview] | None:
        cells = self._cells(column, slice(start, stop))
        return cells if list(map(len, cells)).count(size) == len(cells) else None

    def __missing__(self, column: int) -> Column:
        self._used.add(column)
        cells = self._cells(column, slice(None))
        sizes, data = list(map(len, cells)), memoryview(b"".join(cells))
        if sizes.count(sizes[0]) == len(sizes):
            self[column] = Column(data, sizes[0], None)
        else:
            self[column] = Column(data, 0, memoryview(array("q", accumulate(sizes, initial=0))))
        return self[column]

    def _cells(self, column: int, chosen: slice) -> list[memoryview]:
        """Returns a view of each chosen row's cell in its block."""
        cells = []
        for block, row in zip(self._blocks[chosen], self._rows[chosen]):
            data, stride, offsets = block[column]
            if offsets is None:
                cells.append(data[row * stride : row * stride + stride])
            else:
                cells.append(data[offsets[row] : offsets[row + 1]])
        return cells
