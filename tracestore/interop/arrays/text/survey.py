"""Makes the first pass over a text table, to count its rows and learn what its columns hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from tracestore.interop.arrays.contents import TableIndex
from tracestore.interop.arrays.text.columns import ColumnContents, TextColumn
from tracestore.interop.arrays.text.files import TextFile
from tracestore.interop.arrays.text.footer import mark_footer
from tracestore.interop.arrays.text.header import find_table
from tracestore.interop.arrays.text.parsing import blocks
from tracestore.interop.arrays.text.rows import Record, Role, TableLayout, count_rows

_LEFT_OUT = {
    Role.COMMENT: "comments",
    Role.HEADER: "repeated headers",
    Role.FOOTER: "lines of a footer",
}


class Bookmark(NamedTuple):
    """Marks a line where reading can start, with the numbers of rows and empty rows before it."""

    line: int
    rows: int
    empty: int


@dataclass(frozen=True)
class TextSurvey:
    """Holds what the first pass over a table found.

    Attributes:
        columns: The columns that are imported, by their position.
        rows: The number of rows that have any value.
        empty: The number of rows of empty cells.
        labels: The summary of the table's index, if it has one.
        gaps: For each row of empty cells that a row follows, the number of rows before it.
    """

    table: TableLayout
    columns: dict[int, TextColumn]
    rows: int
    empty: int
    bookmarks: list[Bookmark]
    labels: TableIndex | None
    gaps: tuple[int, ...]
    remarks: list[str]


def survey_table(file: TextFile, is_text: Callable[[str], bool]) -> TextSurvey:
    """Reads a whole table once. `is_text` says whether the user has declared a column text."""
    remarks: list[str] = []
    table = find_table(file, is_text, remarks)
    rows, contents = _RowCount(table), ColumnContents(table, file.options.decimal)
    with closing(file.chunks(table.start)) as chunks:
        for block in blocks(rows.count(mark_footer(table, table.records(chunks)))):
            rows.bookmark(block)
            contents.add(block)
    columns = contents.columns(is_text, remarks)
    return TextSurvey(
        table,
        columns,
        rows=rows.counts[Role.ROW],
        empty=rows.counts[Role.EMPTY],
        bookmarks=rows.bookmarks,
        labels=contents.index(),
        gaps=tuple(rows.gaps),
        remarks=remarks + rows.remarks(),
    )


class _RowCount:
    """Counts the records of each role, and notes where reading can start."""

    def __init__(self, table: TableLayout) -> None:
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
            if (role := record.role) is Role.ROW:
                if empty:
                    self.gaps += [rows] * empty
                rows, empty = rows + record.rows, 0
                yield record
            elif role is Role.RAGGED:
                raise self._table.ragged(record.line, record.text)
            else:
                empty += role is Role.EMPTY
                self.counts[role] += 1
                self._firsts.setdefault(role, record)
        self.counts[Role.ROW] = rows

    def bookmark(self, block: Sequence[Record]) -> None:
        """Notes the last record of a block that `count` has just completed."""
        self._marked += count_rows(block)
        last = block[-1]
        self.bookmarks.append(Bookmark(last.line, self._marked - last.rows, len(self.gaps)))

    def remarks(self) -> list[str]:
        return [
            f"{_LEFT_OUT[role]} are left out: {self.counts[role]:,}, "
            f"from line {first.line} ({first.text[:40]!r})"
            for role, first in self._firsts.items()
            if role in _LEFT_OUT
        ]
