"""Sequences of stored traces, which can be cut, joined and reordered without building a `Trace`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.columns import EMPTY, Buffer, Column, boundaries, make_column
from tracestore.storage.columnar.site_table import SiteTable


class Table(dict[int, Column]):
    """Columns by number, held in memory. A column that isn't there is empty in every row."""

    __slots__ = ()

    def __missing__(self, column: int) -> Column:
        return EMPTY

    def parts(self, column: int, start: int, stop: int, size: int) -> list[memoryview] | None:
        """Returns views of some rows' cells, which joined give their bytes in order. Returns None
        unless the rows have `size` bytes each."""
        data, stride, offsets = self[column]
        ends = (
            (start * stride, stop * stride) if offsets is None else (offsets[start], offsets[stop])
        )
        part = data[slice(*ends)]
        return [part] if len(part) == (stop - start) * size else None

    def cell(self, column: int, row: int) -> memoryview:
        """Returns one row's bytes. A table that copies its columns on first use doesn't copy the
        column for this."""
        data, stride, offsets = self[column]
        if offsets is None:
            return data[row * stride : (row + 1) * stride]
        return data[offsets[row] : offsets[row + 1]]

    def copy_of(self, column: int, start: int, stop: int) -> memoryview | None:
        """Returns a writable copy of some rows' cells, if the table can make one directly.
        Otherwise it returns None, and the caller joins the `parts`."""
        return None

    @property
    def width(self) -> int:
        """The number of columns."""
        return max(self, default=-1) + 1

    @property
    def location(self) -> str:
        """Where the rows come from, for error messages."""
        return "a batch"


Piece = tuple[Table, int, int]

#: Below this many bytes, numpy moves ragged cells word by word sooner than Python slices them.
_SMALL_CELL = 128


class Rows:
    """An immutable sequence of traces: ranges of rows in tables that share a site table."""

    __slots__ = ("count", "pieces", "site_table")

    def __init__(self, pieces: list[Piece], count: int, site_table: SiteTable) -> None:
        self.pieces, self.count, self.site_table = pieces, count, site_table

    @classmethod
    def of(cls, table: Table, count: int, site_table: SiteTable) -> Rows:
        """Returns all `count` rows of a table."""
        return cls([(table, 0, count)] if count else [], count, site_table)

    @classmethod
    def join(cls, parts: Sequence[Rows]) -> Rows:
        """Returns some rows one after another, without copying. They must share a site table."""
        pieces: list[Piece] = []
        for table, start, stop in (piece for part in parts for piece in part.pieces):
            if pieces and pieces[-1][0] is table and pieces[-1][2] == start:
                start = pieces.pop()[1]
            pieces.append((table, start, stop))
        return cls(pieces, sum(part.count for part in parts), parts[0].site_table)

    @property
    def width(self) -> int:
        """The number of columns."""
        return max((table.width for table, _, _ in self.pieces), default=0)

    def data(self, column: int) -> Buffer:
        """Returns a column's bytes, row after row."""
        parts = []
        for table, start, stop in self.pieces:
            data, stride, offsets = table[column]
            if offsets is None:
                parts.append(data[start * stride : stop * stride])
            else:
                parts.append(data[offsets[start] : offsets[stop]])
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def sizes(self, column: int) -> np.ndarray:
        """Returns how many bytes each row has in a column."""
        if 4 * len(self.pieces) > self.count:  # Too short to be worth an array operation each.
            each: list[int] = []
            for table, start, stop in self.pieces:
                _, stride, offsets = table[column]
                if stop - start == 1:
                    each.append(stride if offsets is None else offsets[stop] - offsets[start])
                elif offsets is None:
                    each += [stride] * (stop - start)
                else:
                    each += [offsets[row + 1] - offsets[row] for row in range(start, stop)]
            return np.array(each, np.int64)
        sizes, at = np.empty(self.count, np.int64), 0
        for table, start, stop in self.pieces:
            _, stride, offsets = table[column]
            into = sizes[at : at + stop - start]
            if offsets is None:
                into[:] = stride
            else:
                edges = np.asarray(offsets[start : stop + 1])
                np.subtract(edges[1:], edges[:-1], out=into)
            at += stop - start
        return sizes

    def array(self, column: int, dtype: Any, count: int) -> np.ndarray:
        """Returns a read-only view of a column, and raises unless it holds exactly `count`
        items."""
        data = self.data(column)
        try:
            array = np.frombuffer(data, dtype)
        except ValueError:
            raise self.misfit(column) from None
        if len(array) != count:
            raise self.misfit(column)
        return array

    def row_bytes(self) -> np.ndarray:
        """Returns how many bytes each row has in all columns together."""
        total = np.zeros(self.count, np.int64)
        for column in range(self.width):
            total += self.sizes(column)
        return total

    def structures(self) -> np.ndarray:
        """Returns the STRUCTURE column as an array of `STRUCTURE_FIELDS`."""
        return self.array(columns.STRUCTURE, columns.STRUCTURE_FIELDS, self.count)

    def keys(self) -> np.ndarray:
        """Returns the sort key of each row, as a byte string."""
        keys = np.empty((self.count, columns.KEY.itemsize), np.uint8)
        at = 0
        for column in range(columns.KEY_COLUMNS):
            stride = columns.STRIDES[column]
            part = self.array(column, np.uint8, self.count * stride)
            keys[:, at : at + stride] = part.reshape(self.count, stride)
            at += stride
        return keys.reshape(-1).view(columns.KEY)

    def cut(self, start: int, stop: int) -> Rows:
        """Returns the rows from `start` to `stop`, without copying."""
        if stop - start == self.count:
            return self
        pieces, count = [], stop - start
        for table, low, high in self.pieces:
            length = high - low
            if start < length and count:
                pieces.append((table, low + max(start, 0), low + min(stop, length)))
            start, stop = start - length, stop - length
            if stop <= 0:
                break
        return Rows(pieces, count, self.site_table)

    def take(self, order: np.ndarray, only: Iterable[int] | None = None) -> Rows:
        """Returns a copy of some rows in the given order, which keeps no block in memory.

        Args:
            only: The columns to copy. By default all are copied.
        """
        table = Table()
        if len(order):
            breaks = np.flatnonzero(np.diff(order) != 1) + 1
            firsts, lasts = order[np.append(0, breaks)], order[np.append(breaks - 1, -1)]
            for column in range(self.width) if only is None else only:
                sizes = self.sizes(column)
                data = memoryview(self.data(column))
                edges = boundaries(sizes)
                if edges[-1] != len(data):
                    raise self.misfit(column)
                if not len(data):
                    continue
                if len(firsts) > 16 and (sizes == sizes[0]).all():
                    moved = columns.as_bytes(np.frombuffer(data, f"V{sizes[0]}").take(order))
                elif len(firsts) > 16 and len(data) < _SMALL_CELL * self.count:
                    moved = _take_words(data, edges, order)
                else:
                    spans = zip(edges[firsts].tolist(), edges[lasts + 1].tolist())
                    moved = memoryview(b"".join([data[a:b] for a, b in spans]))
                table[column] = make_column(moved, sizes[order])
        return Rows.of(table, len(order), self.site_table)

    def reordered(self, order: np.ndarray) -> Rows:
        """Returns the rows in another order. Each column is copied when it is first read."""
        return Rows.of(_Reordered(self, order), len(order), self.site_table)

    def compacted(self) -> Rows:
        """Returns the same rows as a single piece."""
        return Rows.of(self._table(), self.count, self.site_table)

    def with_sites(self, ids: np.ndarray, site_table: SiteTable) -> Rows:
        """Returns the same traces under another site table, in which their sites have these ids."""
        table = self._table()
        table[columns.SITES] = make_column(ids.astype(np.uint32), self.sizes(columns.SITES))
        return Rows.of(table, self.count, site_table)

    def _table(self) -> Table:
        return Table({c: make_column(self.data(c), self.sizes(c)) for c in range(self.width)})

    def site_ids(self) -> np.ndarray:
        """Returns the site of every variable, trace after trace."""
        data = self.data(columns.SITES)
        if len(data) % 4:
            raise self.misfit(columns.SITES)
        return np.frombuffer(data, np.uint32)

    def site_ids_of(self, row: int) -> list[int]:
        """Returns the site of every variable of one trace."""
        [(table, start, _)] = self.cut(row, row + 1).pieces
        data = table.cell(columns.SITES, start)
        if len(data) % 4:
            raise self.misfit(columns.SITES)
        return np.frombuffer(data, np.uint32).tolist()

    def misfit(self, column: int) -> CorruptDatasetError:
        """Returns the error for a column whose size doesn't agree with the traces' sites."""
        name = columns.column_name(column)
        return self.damaged(f"the {name} column doesn't fit the traces' sites")

    def damaged(self, why: str) -> CorruptDatasetError:
        """Returns an error that names the shelves of these rows."""
        # Rows that were reordered in memory know only their dataset.
        shelves = {table.location for table, _, _ in self.pieces} - {Table().location}
        return CorruptDatasetError(
            f"{', '.join(sorted(shelves)) or self.site_table.location}: {why}"
        )


class _Reordered(Table):
    """The table behind `Rows.reordered`."""

    __slots__ = ("_order", "_rows")

    def __init__(self, rows: Rows, order: np.ndarray) -> None:
        self._rows, self._order = rows, order

    @property
    def width(self) -> int:
        return self._rows.width

    def cell(self, column: int, row: int) -> memoryview:
        source = self._order.item(row)
        [(table, start, _)] = self._rows.cut(source, source + 1).pieces
        return table.cell(column, start)

    def __missing__(self, column: int) -> Column:
        [(table, _, _)] = self._rows.take(self._order, [column]).pieces
        self[column] = table[column]
        return self[column]


def unite(parts: Sequence[Rows]) -> Rows:
    """Joins rows that have site tables of their own, under a single new one."""
    if len(parts) < 2:
        return parts[0] if parts else Rows([], 0, SiteTable([]))
    site_table = SiteTable(list(dict.fromkeys(t for part in parts for t in part.site_table.texts)))
    moved = []
    for part in parts:
        ids = np.array([site_table.numbers[text] for text in part.site_table.texts], np.uint32)
        if (ids == np.arange(len(ids))).all():
            moved.append(Rows(part.pieces, part.count, site_table))
        else:
            moved.append(part.with_sites(ids[part.site_ids()], site_table))
    return Rows.join(moved)


def _take_words(data: memoryview, edges: np.ndarray, order: np.ndarray) -> memoryview:
    """Copies cells of differing sizes in the given order, with one array operation."""
    shift = 0 if np.bitwise_or.reduce(edges) % 4 else 2
    starts = edges.take(order)
    places = columns.expand_ranges(starts >> shift, (edges.take(order + 1) - starts) >> shift)
    return columns.as_bytes(np.frombuffer(data, f"u{1 << shift}").take(places))
