"""Finds the separator of a text table from its first lines."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tracestore.interop.arrays.text.files import TextFile
from tracestore.interop.arrays.text.numbers import is_number
from tracestore.interop.arrays.text.rows import COMMENT_MARKS
from tracestore.trace import limits

#: A comma comes last, since it may be a decimal mark.
_SEPARATORS = "\t;|,"
_CELLS = 20  # So many cells of a line are looked at.


def find_separator(file: TextFile, lines: Sequence[str]) -> str:
    """Returns the separator that splits all lines alike, or else the one that finds most numbers.

    A space stands for any run of spaces and tabs. A table of one column gets a tab.
    """
    options = file.options
    text = "\n".join(line.strip("\r\n") for line in lines if not line.startswith(COMMENT_MARKS))
    candidates = _SEPARATORS if options.decimal != "," or '"' in text else _SEPARATORS[:-1]
    text = re.sub(r'"([^"]*)"', lambda match: "0" if is_number(match[1]) else "x", text)
    texts = text.split("\n") if text else list(lines)
    spaced = (
        not options.header
        or lines[0].startswith("# ")
        or {"csv", "tsv"}.isdisjoint(file.name.split("."))
    )
    scores = {
        separator: _score([t.split(separator, _CELLS) for t in texts]) for separator in candidates
    }

    # Words are split at spaces only where no other separator is in sight.
    def at_spaces(text: str) -> list[str]:
        cells = text.split(None, _CELLS)
        free = spaced and not any(separator in text for separator in candidates)
        return cells if free or all(map(is_number, cells[:_CELLS])) else [text]

    scores[" "] = _score(list(map(at_spaces, texts)))
    best = max(scores, key=scores.__getitem__)
    alone = [t for t in map(str.strip, texts) if is_number(t) and not {*t} & {" ", *candidates}]
    if scores[best] > (False, sum(len(cell) + 1 for cell in alone)):
        return best
    in_header = (separator for separator in candidates if separator in texts[0])
    return "\t" if alone else next(in_header, " " if spaced else "\t")


def _score(rows: list[list[str]]) -> tuple[bool, int]:
    """Returns whether all rows have one length, and how many characters their numbers take."""
    cells = (cell.strip() for row in rows if len(row) > 1 for cell in row[:_CELLS])
    alike = len({*map(len, rows)}) == 1 and len(rows[0]) > 1
    return alike, sum(len(cell) + 1 for cell in cells if is_number(cell))


def require_few_cells(number: int, line: str, separator: str) -> None:
    if len(line.split(None if separator == " " else separator, limits.COLUMNS)) > limits.COLUMNS:
        raise ValueError(
            f"line {number} has over {limits.COLUMNS:,} cells, the limit for a table; "
            "save such wide data as .npy or HDF5"
        )
