"""Finds a text table's separator and splits its first lines, before its layout is known."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from contextlib import closing
from operator import length_hint
from typing import NamedTuple

from tracestore.interop.arrays.text.files import Line, TextFile
from tracestore.interop.arrays.text.numbers import is_number, is_truth
from tracestore.interop.arrays.text.rows import (
    COMMENT_MARKS,
    SPREADSHEET_ERROR,
    bad_quotes,
    filled,
    has_comment_mark,
    split,
)
from tracestore.trace import limits

#: The header is looked for in this many lines and comments, or in fewer if the lines are long.
_LINES, _COMMENTS, _CHARACTERS, _MOST_CHARACTERS = 300, 5000, 1 << 16, 2 << 20
#: A comma comes last, since it may be a decimal mark.
_SEPARATORS = "\t;|,"
_CELLS = 20  # Only this many cells of each line are examined.
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\r?\n?', re.IGNORECASE)
_BEFORE_COMMENT = re.compile(r"[^#\"]*\s[-+]?\d\S*(?=\s+# )")


class TextRow(NamedTuple):
    """Holds one of a file's first lines, split into cells.

    Attributes:
        line, last: The numbers of its first and last line, since a quoted cell can span several.
        text: Its first line, without any comment mark.
        comment: Whether it is a comment.
        apart: Whether a blank line comes before it.
        numbers: The columns in which it has a number, True or False.
    """

    line: int
    last: int
    text: str
    cells: list[str]
    comment: bool
    apart: bool
    numbers: frozenset[int]

    def __str__(self) -> str:
        return f"line {self.line} ({', '.join(self.cells[: filled(self.cells)][:20])[:40]!r})"

    def fits(self, width: int) -> bool:
        """Returns whether the row has `width` cells, not counting empty ones at its end."""
        return filled(self.cells) <= width <= len(self.cells)


def first_rows(file: TextFile) -> tuple[str, list[TextRow]]:
    """Returns a file's separator, and its first non-empty lines split into cells."""
    lines, separator = _first_lines(file), file.options.separator
    if lines and (declared := _SEP_LINE.fullmatch(lines[0][1])):
        separator, lines = separator or declared[1], lines[1:]
    if not lines:
        raise ValueError("it is empty")
    separator = separator or _find_separator(file, [text.lstrip(" ") for _, text in lines])
    return separator, _split_rows(lines, separator)


def _first_lines(file: TextFile) -> list[Line]:
    """Returns the first non-empty lines of a file."""
    found: list[Line] = []
    comments = size = 0
    with closing(file.lines(file.options.skip_rows)) as lines:
        for number, text in lines:
            comment = has_comment_mark(text, "\t")
            full = size > _MOST_CHARACTERS
            if not text.strip(" \t\r\n,;") or (comment and (full or comments >= _COMMENTS)):
                continue
            found.append((number, text))
            comments, size = comments + comment, size + len(text)
            rows = len(found) - comments
            if rows >= _LINES or (rows > 50 and size > _CHARACTERS) or (rows > 3 and full):
                break
    return found


def _split_rows(lines: list[Line], separator: str) -> list[TextRow]:
    """Splits lines into cells, joining the lines that a quoted cell spans."""
    for number, text in lines:
        _require_few_cells(number, text, separator)
    rows: list[TextRow] = []
    left = iter(lines)
    for number, text in left:
        marked = has_comment_mark(text, separator)
        comment = marked and not SPREADSHEET_ERROR.fullmatch(text.split(separator)[0].strip())
        if comment:  # numpy and COMSOL write a header as a comment.
            text = text.lstrip().removeprefix("#")
            # Otherwise the % may be part of a name, as in "% done".
            if rows or (separator == " " and text.startswith("% ")):
                text = text.removeprefix("%")
        elif separator == " " and (uncommented := _BEFORE_COMMENT.match(text)):
            text = uncommented[0]
        try:
            cells = split(text, iter(()) if comment else left, separator, strict=False)
        except csv.Error as error:
            raise bad_quotes(number, error) from None
        if any(cells):
            last = lines[len(lines) - length_hint(left) - 1][0]
            apart = bool(rows) and rows[-1].last < number - 1
            numbers = frozenset(n for n, cell in enumerate(cells) if is_number(cell))
            if numbers or rows:  # In a first line of words, `true` is a name.
                numbers |= {n for n, cell in enumerate(cells) if is_truth(cell)}
            rows.append(TextRow(number, last, text, cells, comment, apart, numbers))
    if not rows:
        raise ValueError("it is empty")
    return rows


def _find_separator(file: TextFile, lines: Sequence[str]) -> str:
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
        separator: _score_split([t.split(separator, _CELLS) for t in texts])
        for separator in candidates
    }

    # Words are split at spaces only in a line that has no other separator.
    def at_spaces(text: str) -> list[str]:
        cells = text.split(None, _CELLS)
        free = spaced and not any(separator in text for separator in candidates)
        return cells if free or all(map(is_number, cells[:_CELLS])) else [text]

    scores[" "] = _score_split(list(map(at_spaces, texts)))
    best = max(scores, key=scores.__getitem__)
    alone = [t for t in map(str.strip, texts) if is_number(t) and not {*t} & {" ", *candidates}]
    if scores[best] > (False, sum(len(cell) + 1 for cell in alone)):
        return best
    in_header = (separator for separator in candidates if separator in texts[0])
    return "\t" if alone else next(in_header, " " if spaced else "\t")


def _score_split(rows: list[list[str]]) -> tuple[bool, int]:
    """Returns whether all rows have one length, and how many characters are in numeric cells."""
    cells = (cell.strip() for row in rows if len(row) > 1 for cell in row[:_CELLS])
    alike = len({*map(len, rows)}) == 1 and len(rows[0]) > 1
    return alike, sum(len(cell) + 1 for cell in cells if is_number(cell))


def _require_few_cells(number: int, line: str, separator: str) -> None:
    if len(line.split(None if separator == " " else separator, limits.COLUMNS)) > limits.COLUMNS:
        raise ValueError(
            f"line {number} has over {limits.COLUMNS:,} cells, the limit for a table; "
            "save such wide data as .npy or HDF5"
        )
