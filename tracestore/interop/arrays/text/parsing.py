"""Parses the rows of a text table with pyarrow, a block at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tracestore.interop.arrays.text.numbers import EXACT, MISSING, to_numpy
from tracestore.interop.arrays.text.rows import Record, TableLayout, count_rows

_BLOCK_CHARACTERS, _BLOCK_ROWS = 2 << 20, 1 << 15
#: pyarrow takes kilobytes for each column, so a table this wide is parsed as one long column.
_WIDE = 1000


def blocks(rows: Iterable[Record]) -> Iterator[list[Record]]:
    """Groups rows into lists that are small enough to parse at once."""
    block, size = [], 0
    for row in rows:
        block.append(row)
        size += len(row.text)
        if size >= _BLOCK_CHARACTERS or len(block) >= _BLOCK_ROWS:
            yield block
            block, size = [], 0
    if block:
        yield block


def parse_strings(table: TableLayout, rows: Sequence[Record], columns: Sequence[int]) -> pa.Array:
    """Returns the cells of some columns, one whole column after the other."""
    return _parse(table, rows, columns, pa.string(), ".")


def parse_floats(
    table: TableLayout, rows: Sequence[Record], columns: Sequence[int], mark: str
) -> np.ndarray | None:
    """Returns the numbers of some columns, one whole column after the other.

    Returns None if pyarrow can't read a cell, or may have rounded a large integer.
    """
    try:
        values = to_numpy(_parse(table, rows, columns, pa.float64(), mark))
    except pa.ArrowInvalid:
        return None
    return None if (np.abs(values) >= EXACT).any() else values


def _parse(
    table: TableLayout, rows: Sequence[Record], columns: Sequence[int], kind: pa.DataType, mark: str
) -> pa.Array:
    """Returns the cells of some columns as the Arrow type `kind`, one column after the other."""

    def read(text: str, width: int, columns: Sequence[int]) -> pa.Array:
        data, names = f"{text}\n".encode(), list(map(str, range(width)))
        wanted = [names[column] for column in columns]
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data), column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=table.delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(wanted, kind),
                include_columns=wanted,
                null_values=MISSING,
                decimal_point=mark,
            ),
        )
        return pa.concat_arrays([chunk for column in parsed.columns for chunk in column.chunks])

    text, width = "\n".join(row.text for row in rows), len(table.names)
    if width >= _WIDE and '"' not in text:
        cells = read(text.replace(table.delimiter, "\n"), 1, [0])
        return cells.take(np.add.outer(columns, width * np.arange(count_rows(rows))).ravel())
    cells = read(text, width, columns)
    if len(cells) != count_rows(rows) * len(columns):
        raise ValueError(f"lines {rows[0].line} to {rows[-1].line} can't be read; check the quotes")
    return cells
