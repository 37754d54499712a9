"""The first pass over a text table, which counts its rows and learns what its columns hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracestore.interop.arrays.contents import RowLabels, TableIndex
from tracestore.interop.arrays.text_files import TextFile
from tracestore.interop.arrays.text_footer import mark_footer
from tracestore.interop.arrays.text_header import find_table
from tracestore.interop.arrays.text_numbers import Kind, kinds_of
from tracestore.interop.arrays.text_rows import Record, Role, Table, blocks, count_rows, single_rows
from tracestore.jobs.results import quoted

#: After so many numbers, a column is known to hold numbers, and any word in it is an error.
_ENOUGH = 100
_MARKS = {".": (Kind.POINT, Kind.POINT_OR_THOUSANDS), ",": (Kind.COMMA, Kind.COMMA_OR_THOUSANDS)}
_LEFT_OUT = {
    Role.COMMENT: "comments",
    Role.HEADER: "repeated headers",
    Role.FOOTER: "lines of a footer",
}


class Column(NamedTuple):
    """A column that is imported.

    Attributes:
        mark: Its decimal mark, or None if it shows none.
        doubt: Why its numbers may be misread.
    """

    name: str
    text: bool = False
    mark: str | None = None
    doubt: str | None = None


class Bookmark(NamedTuple):
    """The line of a row, and how many rows and rows of empty cells come before it."""

    line: int
    rows: int
    empty: int


@dataclass(frozen=True)
class Survey:
    """What the first pass found.

    Attributes:
        columns: The columns that are imported, by their position.
        rows: The number of rows that have any value.
        empty: The number of rows of empty cells.
        labels, gaps: The `index` and the `gaps` of `Contents`.
    """

    table: Table
    columns: dict[int, Column]
    rows: int
    empty: int
    bookmarks: list[Bookmark]
    labels: TableIndex | None
    gaps: tuple[int, ...]
    remarks: list[str]


def survey_table(file: TextFile, is_text: Callable[[str], bool]) -> Survey:
    remarks: list[str] = []
    table = find_table(file, is_text, remarks)
    rows, contents = _RowCount(table), _ColumnContents(table, file.options.decimal)
    with closing(file.chunks(table.start)) as chunks:
        for block in blocks(rows.count(mark_footer(table, table.records(chunks)))):
            rows.bookmark(block)
            contents.add(block)
    file.require_whole()
    columns = contents.columns(is_text, remarks)
    return Survey(
        *(table, columns, rows.counts[Role.ROW], rows.counts[Role.EMPTY], rows.bookmarks),
        *(contents.index(), tuple(rows.gaps), remarks + rows.remarks()),
    )


class _RowCount:
    """Counts the records of each role, and notes where reading can start."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._firsts: dict[Role, Record] = {}
        self._marked = 0
        self.counts: Counter[Role] = Counter()
        self.gaps: list[int] = []
        self.bookmarks = [Bookmark(table.start + 1, 0, 0)]

    def count(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yields the rows among the records."""
        rows = empty = 0
        for record in records:
            if (role := record[2]) is Role.ROW:
                if empty:
                    self.gaps += [rows] * empty
                rows, empty = rows + record[3], 0
                yield record
            elif role is Role.RAGGED:
                raise self._table.ragged(*record[:2])
            else:
                empty += role is Role.EMPTY
                self.counts[role] += 1
                self._firsts.setdefault(role, record)
        self.counts[Role.ROW] = rows

    def bookmark(self, block: Sequence[Record]) -> None:
        """Notes the last record of a block that `count` has just completed."""
        self._marked += count_rows(block)
        line, _, _, count = block[-1]
        self.bookmarks.append(Bookmark(line, self._marked - count, len(self.gaps)))

    def remarks(self) -> list[str]:
        return [
            f"{what} are left out: {self.counts[role]:,}, from line {number} ({text[:40]!r})"
            for role, what in _LEFT_OUT.items()
            if role in self._firsts
            for number, text, *_ in [self._firsts[role]]
        ]


class _ColumnContents:
    """Counts the kinds of cells in each column, for as long as more could change how it is read."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        names, header = table.names, any(table.names)
        self._counts = np.zeros((len(names), len(Kind)), np.int64)
        self._unclear: dict[tuple[int, int], str] = {}  # The first cell of an ambiguous kind.
        self._labels = RowLabels() if header and not names[0] else None
        self._unnamed = [n for n, name in enumerate(names) if header and n and not name]
        firsts = {name: n for n, name in reversed([*enumerate(names)])}
        self._copies = {
            n: firsts[name] for n, name in enumerate(names) if name and firsts[name] < n
        }

    def add(self, block: Sequence[Record]) -> None:
        enough = min(_ENOUGH, count_rows(block))
        watched = [*self._unnamed, *self._copies, *self._copies.values(), *[0] * bool(self._labels)]
        if not watched and not self._undecided(enough):
            return
        # The first rows decide most columns, so the others are spared a look at every cell.
        block = single_rows(block)
        for rows in (block[:enough], block[enough:]):
            if rows and (undecided := self._undecided(enough)):
                self._count_kinds(rows, undecided)
        if watched:
            self._watch(block, sorted({*watched}))

    def _undecided(self, enough: int) -> list[int]:
        """Returns the columns that may still turn out to be text, or to have a decimal comma."""
        counts = self._counts
        numbers = counts[:, Kind.WHOLE : Kind.DECORATED].sum(axis=1)
        marked = counts[:, Kind.POINT] + counts[:, Kind.COMMA] > 0
        marked |= bool(self._decimal) or self._table.separator == ","
        undecided = (numbers < enough) | ~marked | (counts[:, Kind.TEXT] > 0)
        return np.flatnonzero(undecided).tolist()

    def _count_kinds(self, block: Sequence[Record], columns: list[int]) -> None:
        cells, rows = self._table.strings(block, columns), len(block)
        kinds = kinds_of(cells).reshape(-1, rows)
        for kind in Kind:
            found = kinds == kind
            if kind in (Kind.POINT_OR_THOUSANDS, Kind.COMMA_OR_THOUSANDS):
                for n in np.flatnonzero(found.any(axis=1) & (self._counts[columns, kind] == 0)):
                    row = found[n].argmax()
                    cell = cells[n * rows + row].as_py().strip()
                    self._unclear[columns[n], kind] = f"line {block[row][0]} has {cell!r}"
            self._counts[columns, kind] += found.sum(axis=1)

    def _watch(self, block: Sequence[Record], columns: list[int]) -> None:
        """Reads the index, and checks the columns that have no name or a repeated one."""
        every = np.array(self._table.strings(block, columns).to_pylist(), object)
        cells = dict(zip(columns, np.frompyfunc(str.strip, 1, 1)(every).reshape(-1, len(block))))
        if self._labels:
            self._labels.add(cells[0])
        for column in self._unnamed:
            for row in np.flatnonzero(cells[column] != "")[:1]:
                raise ValueError(
                    f"line {block[row][0]} has {cells[column][row][:40]!r} in column {column + 1}, "
                    f"which has no name in line {self._table.first_line}; give it one"
                )
        self._copies = {n: of for n, of in self._copies.items() if (cells[n] == cells[of]).all()}

    def index(self) -> TableIndex | None:
        return self._labels.summary() if self._labels else None

    def columns(self, is_text: Callable[[str], bool], remarks: list[str]) -> dict[int, Column]:
        """Decides how each column is read, and adds remarks on what the user may not expect."""
        names, counts = self._names(remarks), self._counts.tolist()
        texts = {n for n, name in names.items() if name and (is_text(name) or _is_text(counts[n]))}
        if found := [names[n] for n in texts if not is_text(names[n])]:
            remarks.append(f"columns of text become tags: {quoted(found)}")
        numeric = names.keys() - texts
        shown = {m for m, (kind, _) in _MARKS.items() if any(counts[n][kind] for n in numeric)}
        return {
            n: Column(name, True) if n in texts else Column(name, False, *self._mark(n, shown))
            for n, name in names.items()
        }

    def _names(self, remarks: list[str]) -> dict[int, str]:
        """A copy of a column is left out. Other repeated names are numbered, as pandas does."""
        given = self._table.names
        if not any(given):
            return dict(enumerate(given))
        if self._labels:
            remarks.append("the first column has no name, like an index, and is left out")
        if self._copies:
            remarks.append(f"copies of {quoted({given[n] for n in self._copies})} are left out")
        names: dict[int, str] = {}
        taken, uses = {*given}, Counter[str]()
        for n, name in enumerate(given):
            if name and n not in self._copies:
                while uses[name] and f"{name}.{uses[name]}" in taken:
                    uses[name] += 1
                names[n] = f"{name}.{uses[name]}" if uses[name] else name
                uses[name] += 1
        if renamed := [name for n, name in names.items() if name != given[n]]:
            remarks.append(f"columns with a repeated name are numbered: {quoted(renamed)}")
        return names

    def _mark(self, column: int, shown: set[str]) -> tuple[str | None, str | None]:
        """Returns a column's decimal mark, and why it is in doubt. `shown` are the table's."""
        counts, separator = self._counts[column], self._table.separator
        if self._decimal:
            return self._decimal, None
        if counts[Kind.POINT] or counts[Kind.COMMA]:
            return "." if counts[Kind.POINT] >= counts[Kind.COMMA] else ",", None
        for mark, (_, kind) in _MARKS.items():
            if unclear := self._unclear.get((column, kind)):
                if counts[Kind.WHOLE] and len(shown) == 1 and mark not in shown:
                    return min(shown), None  # As with 12,000 among 950 and 7, next to 0.25.
                usual = separator == "," or (separator != ";" and not counts[Kind.WHOLE])
                clear = shown == {mark} or (mark == "." and usual and not shown)
                doubt = (
                    f"{unclear}, where {mark!r} may be the decimal mark or may mark thousands; "
                    "name the table's decimal mark, with --decimal . or --decimal ,"
                )
                return mark, None if clear else doubt
        return None, None


def _is_text(counts: Sequence[int]) -> bool:
    """Numbers with some words among them are no text, and neither are numbers with units."""
    words, fractions = counts[Kind.TEXT], sum(counts[Kind.POINT : Kind.DECORATED])
    return words > max(100 * fractions, 4 * counts[Kind.WHOLE], counts[Kind.DECORATED])
