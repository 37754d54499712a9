"""Classifies the cells of a text table, and converts them to numbers."""

from __future__ import annotations

import re
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: The spellings of a missing value in pandas, R, spreadsheets, databases and C on Windows.
MISSING = ("", "NA", "<NA>", "N/A", "#N/A", "#NV", "#N/D", "NULL", "\\N", "-nan(ind)", "nan(ind)")
_WORDS = {"true": 1.0, "false": 0.0, **{word.lower(): np.nan for word in MISSING}}
#: From this size on, a float64 can't hold every integer.
EXACT = 2**53
_SPACES = "'\N{RIGHT SINGLE QUOTATION MARK} \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\u2009"
_SIGN = "[-+\N{MINUS SIGN}]?"


def _plain(mark: str) -> str:
    whole = r"\d+\.?" if mark == "." else r"\d+"  # Nobody ends a number with a comma.
    return rf"(?:{whole}|\d*[{mark}]\d+)(?:e[-+]?\d+)?"


def _grouped(mark: str, groups: str) -> str:
    return rf"[1-9]\d{{0,2}}(?:[{groups}]\d{{3}})+(?:[{mark}]\d+)?"


#: Fortran writes 1.5D+03, and leaves out the letter before an exponent of three digits.
_FORTRAN = r"\d*\.\d+d[-+]?\d+|\d?\.\d{4,}[-+]\d{3}"
_WITH_POINT = rf"{_SIGN}(?:{_plain('.')}|{_grouped('.', ',' + _SPACES)}|{_FORTRAN})"
_WITH_COMMA = rf"{_SIGN}(?:{_plain(',')}|{_grouped(',', '.' + _SPACES)})"
_SPECIAL = rf"{_SIGN}(?:nan|inf|infinity)"
_NUMBER = re.compile(rf"(?=.{{1,400}}$)(?:{_WITH_POINT}|{_WITH_COMMA}|{_SPECIAL})", re.IGNORECASE)
#: Matches a cell that starts like a decimal number, such as two fixed-width numbers that touch.
SPOILED_NUMBER = re.compile(r"[-+]?\d*\.\d\S*")
_BY_MARK = {
    ".": re.compile(_WITH_POINT, re.IGNORECASE),
    ",": re.compile(_WITH_COMMA, re.IGNORECASE),
}


class CellKind(IntEnum):
    """Classifies a cell by its contents, and a number by its decimal mark."""

    MISSING = 0
    WHOLE = 1  # A number that needs no decimal mark, or True or False.
    POINT = 2
    COMMA = 3
    POINT_OR_THOUSANDS = 4  # 1.234
    COMMA_OR_THOUSANDS = 5  # 1,234
    DECORATED = 6  # A number with something around it: 12%, 3 kg, tensor(0.5), [1, 2].
    TEXT = 7


#: A cell has the kind of the first pattern that it matches.
_PATTERNS = {
    CellKind.MISSING: "|".join([*map(re.escape, MISSING), "nan"]),
    CellKind.WHOLE: rf"{_SIGN}\d+(?:e[-+]?\d+|(?:[{_SPACES}]\d{{3}})*)|{_SPECIAL}|true|false",
    CellKind.POINT_OR_THOUSANDS: rf"{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}",
    CellKind.COMMA_OR_THOUSANDS: rf"{_SIGN}[1-9]\d{{0,2}},\d{{3}}",
    CellKind.POINT: _WITH_POINT,
    CellKind.COMMA: _WITH_COMMA,
    CellKind.DECORATED: (
        rf"(?:[\w.]*[(\[]+|[<>~≈$€£¥])\s*{_SIGN}\.?\d.*"
        rf"|{_SIGN}\d[\d.,]*(?:\s*[%‰°±$€£¥].*|-|\s+\pL\S{{0,7}})|{_SIGN}\d+[.,]\d+\pL+"
    ),
}


def is_number(cell: str) -> bool:
    """Returns whether a cell is a number with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell))


def is_truth(cell: str) -> bool:
    return cell.lower() in ("true", "false")


def is_word(cell: str) -> bool:
    """Returns whether a cell is neither a number, a truth value nor a missing value."""
    return cell.lower() not in _WORDS and not is_number(cell)


def without_digits(label: str) -> str:
    return re.sub(r"[0-9]+", "", label)


def kinds_of(cells: pa.Array) -> np.ndarray:
    """Returns the `CellKind` of each cell."""
    kinds, left = np.full(len(cells), CellKind.TEXT, np.int8), np.arange(len(cells))
    cells = pc.utf8_trim_whitespace(cells)
    for kind, pattern in _PATTERNS.items():
        matches = _matches(cells, pattern)
        mask = to_numpy(matches)
        kinds[left[mask]] = kind
        cells, left = cells.filter(pc.invert(matches)), left[~mask]
    return kinds


def to_floats(cells: pa.Array, mark: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cells as float64, and a mask of those that can't be read.

    Args:
        mark: The decimal mark. With None it is a point, and a comma doesn't mark thousands.
    """
    trimmed = pc.utf8_trim_whitespace(cells)
    plain = _matches(trimmed, f"-?{_plain(mark or '.')}")
    values = np.full(len(cells), np.inf)
    with_points = pc.replace_substring(trimmed.filter(plain), ",", ".")
    values[to_numpy(plain)] = to_numpy(with_points.cast(pa.float64()))
    # Python reads what is left: the cells that aren't plain numbers, and those that may be rounded.
    others, unread = np.abs(values) >= EXACT, np.zeros(len(cells), bool)
    if others.any():
        distinct = cells.take(np.flatnonzero(others)).dictionary_encode()
        found = [_to_float(cell, mark) for cell in distinct.dictionary.to_pylist()]
        codes = to_numpy(distinct.indices)
        values[others] = np.array(found, np.float64)[codes]
        unread[others] = np.array([value is None for value in found])[codes]
    return values, unread


def _to_float(cell: str, mark: str | None) -> float | None:
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _WORDS:
        return _WORDS[text]
    if not is_number(text) or (mark is None and "," in text):
        return None
    if re.fullmatch(_SPECIAL, text):
        return float(text)
    if not _BY_MARK[mark or "."].fullmatch(text):
        return None
    text = re.sub(f"[{'.' if mark == ',' else ','}{_SPACES}]", "", text)
    value = float(re.sub(r"d|(?<=\d)(?=[-+])", "e", text.replace(",", ".")))
    return None if text.lstrip("+-").isdigit() and int(text) != value else value


def _matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"(?s)^(?:{pattern})$", ignore_case=True)


def to_numpy(array: pa.Array) -> np.ndarray:
    """Converts an Arrow array to numpy, with NaN for a null.

    pyarrow's own method imports pandas, which is slow, so it is used only if there are nulls.
    """
    if array.null_count:
        return array.to_numpy(zero_copy_only=False)
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)
