"""Reads text tables. One pass surveys the table, and a second reads it a piece at a time."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from tempfile import SpooledTemporaryFile

import numpy as np
import pyarrow as pa

from tracestore.interop.arrays.contents import TEXT, UNNAMED, Contents
from tracestore.interop.arrays.text.files import COMPRESSIONS, TextFile, TextOptions
from tracestore.interop.arrays.text.numbers import is_number, to_floats
from tracestore.interop.arrays.text.parsing import blocks, parse_floats, parse_strings
from tracestore.interop.arrays.text.rows import Record, Role, count_rows, single_rows
from tracestore.interop.arrays.text.survey import TextSurvey, survey_table
from tracestore.interop.inputs import Input

TABLES = (".csv", ".tsv", ".txt", ".dat")
SUFFIXES = tuple(table + packed for table in TABLES for packed in ("", *COMPRESSIONS))

#: A piece has all columns, however few are selected. Beyond this size it goes to a temporary file.
_PIECE_BYTES = 32 << 20


@contextmanager
def open_table(
    file: Input,
    options: TextOptions,
    is_text: Callable[[str], bool],
    survey: TextSurvey | None = None,
    length: int | None = None,
) -> Iterator[Contents]:
    """Opens a table with an array of float64 or of text for each column.

    A table without a header is opened as a single array.

    Args:
        is_text: Says whether the user has declared the column of some name to be text.
        survey: The result of the first pass, if an earlier call returned it in `hints`.
        length: If given, rows of empty cells are kept as NaN, and the table has this many rows.
    """
    with file.local_copy() as path, ExitStack() as stack:
        text = TextFile(path, file.name.lower(), options)
        survey = found = survey or survey_table(text, is_text)
        reader = _PieceReader(text, survey, stack, keep_empty=length is not None)
        contents = Contents(remarks=[*survey.remarks], read_index=lambda: found.labels)
        if length is None:
            length, contents.gaps, contents.hints = survey.rows, survey.gaps, (survey,)
            if survey.empty:
                contents.lengths = (length + len(survey.gaps), length + survey.empty)
                contents.remarks.append(f"rows of empty cells are left out: {survey.empty:,}")
        else:
            contents.remarks.append(
                f"rows of empty cells are kept as NaN: {length - survey.rows:,}"
            )
        if not options.header:
            width = len(survey.columns)
            shape = (length, width) if width > 1 else (length,)
            contents.add(UNNAMED, shape, "float64", reader.matrix)
        for position, column in survey.columns.items():
            if options.header:
                dtype, read = (TEXT, reader.text) if column.text else ("float64", reader.numbers)
                contents.add(column.name, (length,), dtype, partial(read, position))
            if column.doubt:
                contents.amend(column.name, doubt=column.doubt)
        yield contents


class _PieceReader:
    """Parses the piece of the table that is asked for, and hands out its columns."""

    def __init__(
        self, file: TextFile, survey: TextSurvey, stack: ExitStack, keep_empty: bool
    ) -> None:
        self._file, self._survey, self._stack, self._keep_empty = file, survey, stack, keep_empty
        groups = defaultdict(list)
        for position, column in survey.columns.items():
            groups[TEXT if column.text else column.mark].append(position)
        self._text_columns, self._by_mark = groups.pop(TEXT, []), groups
        self._numeric = [position for group in groups.values() for position in group]
        self._places = {
            p: n for own in (self._numeric, self._text_columns) for n, p in enumerate(own)
        }
        self._records: Iterator[Record] | None = None
        self._waiting: deque[Record] = deque()
        self._piece = slice(0)
        # For each block of the piece: its number of rows, its numbers by column, and its text.
        self._lengths: list[int] = []
        self._floats = stack.enter_context(SpooledTemporaryFile(_PIECE_BYTES))  # noqa: SIM115
        self._texts: list[pa.Array] = []
        # This has each column's first unreadable cell.
        self._errors: dict[int, tuple[int, str]] = {}

    def text(self, column: int, rows: slice) -> np.ndarray:
        """Returns some rows of a text column, as an array of strings."""
        self._load(rows)
        place = self._places[column]
        parts = (cells.slice(place * n, n) for cells, n in zip(self._texts, self._lengths))
        return np.array([cell.strip() for part in parts for cell in part.to_pylist()], object)

    def numbers(self, column: int, rows: slice) -> np.ndarray:
        """Returns some rows of a numeric column, as a float64 vector."""
        self._load(rows)
        if column in self._errors:
            raise self._not_a_number(column)
        parts, start = [], 0
        for length in self._lengths:
            self._floats.seek(8 * (start + self._places[column] * length))
            parts.append(np.frombuffer(self._floats.read(8 * length)))
            start += len(self._numeric) * length
        return np.concatenate(parts)

    def matrix(self, rows: slice) -> np.ndarray:
        """Returns some rows of a table without a header, of shape [rows, columns] or [rows]."""
        self._load(rows)
        if self._errors:
            raise self._not_a_number(min(self._errors, key=self._errors.__getitem__))
        self._floats.seek(0)
        width = len(self._numeric)
        parts = [np.frombuffer(self._floats.read(8 * width * n)) for n in self._lengths]
        matrix = np.hstack([part.reshape(width, -1) for part in parts])[np.argsort(self._numeric)]
        return np.ascontiguousarray(matrix.T) if width > 1 else matrix[0]

    def _load(self, rows: slice) -> None:
        """Parses all columns of some rows, unless they are the current piece."""
        if rows == self._piece:
            return
        if rows.start != self._piece.stop or self._records is None:
            self._seek(rows.start)
        self._piece, self._lengths, self._texts, self._errors = rows, [], [], {}
        self._floats.seek(0)
        for block in blocks(self._take(rows.stop - rows.start)):
            self._convert(block)
        if sum(self._lengths) != rows.stop - rows.start:
            raise ValueError("it changed during the import")

    def _seek(self, start: int) -> None:
        """Moves to the row `start`, reading on from the nearest bookmark before it."""
        roles = (Role.ROW, Role.EMPTY) if self._keep_empty else (Role.ROW,)
        marks = ((m.rows + m.empty * self._keep_empty, m.line) for m in self._survey.bookmarks)
        before, line = max(mark for mark in marks if mark[0] <= start)
        chunks = self._stack.enter_context(closing(self._file.chunks(line - 1)))
        self._records = (each for each in self._survey.table.records(chunks) if each.role in roles)
        self._waiting.clear()
        deque(self._take(start - before), 0)

    def _take(self, count: int) -> Iterator[Record]:
        """Yields the next `count` rows. If a record has more, the rest wait for the next call."""
        waiting, records = self._waiting, self._records or iter(())
        while count and (record := waiting.popleft() if waiting else next(records, None)):
            if record.rows > count:
                waiting.extend(single_rows([record]))
            else:
                count -= record.rows
                yield record

    def _convert(self, block: list[Record]) -> None:
        table, marks, values = self._survey.table, self._by_mark.keys() - {None}, None
        if self._numeric and len(marks) < 2:
            values = parse_floats(table, block, self._numeric, "," if "," in marks else ".")
        if values is not None:
            self._floats.write(values.data)
        else:
            for mark, columns in self._by_mark.items():
                self._floats.write(self._cell_by_cell(single_rows(block), columns, mark).data)
        if self._text_columns:
            self._texts.append(parse_strings(table, block, self._text_columns))
        self._lengths.append(count_rows(block))

    def _cell_by_cell(
        self, block: list[Record], columns: list[int], mark: str | None
    ) -> np.ndarray:
        """Converts numbers however they are written, and notes the cells that aren't numbers."""
        cells = parse_strings(self._survey.table, block, columns)
        values, unread = to_floats(cells, mark)
        unread = unread.reshape(-1, len(block))
        for n in np.flatnonzero(unread.any(axis=1)):
            row = unread[n].argmax()
            cell = cells[n * len(block) + row].as_py().strip()
            self._errors.setdefault(columns[n], (block[row].line, cell))
        return values

    def _not_a_number(self, position: int) -> ValueError:
        """Returns the error for the first cell of a column that couldn't be read as a number."""
        (line, cell), column = self._errors[position], self._survey.columns[position]
        problem, fixes = "isn't a number", ["correct it, or write NA for a missing value"]
        if is_number(cell) and cell.lstrip("+-").isdigit():
            problem, fixes = "has more digits than a float holds", ["round it"]
        elif is_number(cell):
            problem = f"doesn't fit the decimal mark {column.mark or '.'!r}"
            fixes = ["write the column's numbers alike, and name their mark with --decimal"]
        if column.name:
            fixes.append(
                f"keep the column as text with --tag {column.name!r}, or leave it out with --select"
            )
        else:
            fixes.append("for a column of text, add a line of names and drop --no-header")
        where = f"the column {column.name!r}" if column.name else f"column {position + 1}"
        return ValueError(
            f"line {line} has {cell[:40]!r} in {where}, which {problem}; {'; '.join(fixes)}"
        )
