"""Learns what each column of a text table holds: text, or numbers with which decimal mark."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tracestore.interop.arrays.contents import RowLabels, TableIndex
from tracestore.interop.arrays.text.numbers import CellKind, kinds_of
from tracestore.interop.arrays.text.parsing import parse_strings
from tracestore.interop.arrays.text.rows import Record, TableLayout, count_rows, single_rows
from tracestore.messages import quoted

#: After this many numbers, a column is known to be numeric, and any word in it is an error.
_ENOUGH = 100
_MARKS = {
    ".": (CellKind.POINT, CellKind.POINT_OR_THOUSANDS),
    ",": (CellKind.COMMA, CellKind.COMMA_OR_THOUSANDS),
}


class TextColumn(NamedTuple):
    """Says how one column is imported.

    Attributes:
        text: Whether it holds text, and not numbers.
        mark: Its decimal mark, or None if its numbers show none.
        doubt: Why its numbers may be misread, or None.
    """

    name: str
    text: bool = False
    mark: str | None = None
    doubt: str | None = None


class ColumnContents:
    """Counts the kinds of cells in each column, until more rows can't change how it is read."""

    def __init__(self, table: TableLayout, decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        names, header = table.names, any(table.names)
        self._counts = np.zeros((len(names), len(CellKind)), np.int64)
        # Describes a column's first ambiguous cell of each kind, for error messages.
        self._unclear: dict[tuple[int, int], str] = {}
        self._labels = RowLabels() if header and not names[0] else None
        self._unnamed = [n for n, name in enumerate(names) if header and n and not name]
        firsts = {name: n for n, name in reversed([*enumerate(names)])}
        self._copies = {
            n: firsts[name] for n, name in enumerate(names) if name and firsts[name] < n
        }

    def add(self, block: Sequence[Record]) -> None:
        """Counts the cells of a block of rows."""
        enough = min(_ENOUGH, count_rows(block))
        watched = [*self._unnamed, *self._copies, *self._copies.values()]
        if self._labels:
            watched.append(0)
        if not watched and not self._undecided(enough):
            return
        # The first rows decide most columns, so later rows are checked only in the remaining ones.
        block = single_rows(block)
        for rows in (block[:enough], block[enough:]):
            if rows and (undecided := self._undecided(enough)):
                self._count_kinds(rows, undecided)
        if watched:
            self._check_special_columns(block, sorted({*watched}))

    def _undecided(self, enough: int) -> list[int]:
        """Returns the columns that may still turn out to be text, or to have a decimal comma."""
        counts = self._counts
        numbers = counts[:, CellKind.WHOLE : CellKind.DECORATED].sum(axis=1)
        marked = counts[:, CellKind.POINT] + counts[:, CellKind.COMMA] > 0
        marked |= bool(self._decimal) or self._table.separator == ","
        undecided = (numbers < enough) | ~marked | (counts[:, CellKind.TEXT] > 0)
        return np.flatnonzero(undecided).tolist()

    def _count_kinds(self, block: Sequence[Record], columns: list[int]) -> None:
        cells, rows = parse_strings(self._table, block, columns), len(block)
        kinds = kinds_of(cells).reshape(-1, rows)
        for kind in CellKind:
            found = kinds == kind
            if kind in (CellKind.POINT_OR_THOUSANDS, CellKind.COMMA_OR_THOUSANDS):
                for n in np.flatnonzero(found.any(axis=1) & (self._counts[columns, kind] == 0)):
                    row = found[n].argmax()
                    cell = cells[n * rows + row].as_py().strip()
                    self._unclear[columns[n], kind] = f"line {block[row].line} has {cell!r}"
            self._counts[columns, kind] += found.sum(axis=1)

    def _check_special_columns(self, block: Sequence[Record], columns: list[int]) -> None:
        """Reads the index, and checks the columns that have no name or a repeated one."""
        every = np.array(parse_strings(self._table, block, columns).to_pylist(), object)
        cells = dict(zip(columns, np.frompyfunc(str.strip, 1, 1)(every).reshape(-1, len(block))))
        if self._labels:
            self._labels.add(cells[0])
        for column in self._unnamed:
            for row in np.flatnonzero(cells[column] != "")[:1]:
                raise ValueError(
                    f"line {block[row].line} has {cells[column][row][:40]!r} in column "
                    f"{column + 1}, which has no name in line {self._table.first_line}; give it one"
                )
        self._copies = {n: of for n, of in self._copies.items() if (cells[n] == cells[of]).all()}

    def index(self) -> TableIndex | None:
        return self._labels.summary() if self._labels else None

    def columns(self, is_text: Callable[[str], bool], remarks: list[str]) -> dict[int, TextColumn]:
        """Decides how each column is read, and adds remarks on what the user may not expect."""
        names, counts = self._names(remarks), self._counts.tolist()
        texts = {n for n, name in names.items() if name and (is_text(name) or _is_text(counts[n]))}
        if found := [names[n] for n in texts if not is_text(names[n])]:
            remarks.append(f"columns of text become tags: {quoted(found)}")
        numeric = names.keys() - texts
        shown = {m for m, (kind, _) in _MARKS.items() if any(counts[n][kind] for n in numeric)}
        return {
            n: TextColumn(name, True)
            if n in texts
            else TextColumn(name, False, *self._mark(n, shown))
            for n, name in names.items()
        }

    def _names(self, remarks: list[str]) -> dict[int, str]:
        """Returns the name of each imported column, by position.

        An exact copy of a column is left out. Other repeated names are numbered, as pandas does.
        """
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
        """Returns a column's decimal mark, and the reason to doubt it or None.

        `shown` holds the marks that any column of the table clearly uses.
        """
        counts, separator = self._counts[column], self._table.separator
        if self._decimal:
            return self._decimal, None
        if counts[CellKind.POINT] or counts[CellKind.COMMA]:
            return "." if counts[CellKind.POINT] >= counts[CellKind.COMMA] else ",", None
        for mark, (_, kind) in _MARKS.items():
            if unclear := self._unclear.get((column, kind)):
                if mark == "," and counts[CellKind.WHOLE] and shown == {"."}:
                    return ".", None  # An example is 12,000 among 950 and 7, in a table with 0.25.
                usual = separator in ", " or (separator != ";" and not counts[CellKind.WHOLE])
                clear = shown == {mark} or (mark == "." and usual and not shown)
                doubt = (
                    f"{unclear}, where {mark!r} may be the decimal mark or may mark thousands; "
                    "name the table's decimal mark, with --decimal . or --decimal ,"
                )
                return mark, None if clear else doubt
        return None, None


def _is_text(counts: Sequence[int]) -> bool:
    """Returns whether a column is text. Numbers with a few words or with units don't count."""
    words, fractions = counts[CellKind.TEXT], sum(counts[CellKind.POINT : CellKind.DECORATED])
    return words > max(100 * fractions, 4 * counts[CellKind.WHOLE], counts[CellKind.DECORATED])
