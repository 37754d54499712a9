"""Finds the header of a text table, below any title or settings and above any units."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tracestore.interop.arrays.text.files import TextFile
from tracestore.interop.arrays.text.first_rows import TextRow, first_rows
from tracestore.interop.arrays.text.numbers import is_truth, is_word, without_digits
from tracestore.interop.arrays.text.rows import TableLayout, filled

_UNIT_SYMBOL = r"[pnuµμmcdhkMGT]?(m|s|g|l|L|A|K|N|V|W|J|T|Hz|Pa|eV|mol|rad|bar|pc|yr|Jy|Ω|B|Wh)"
_UNIT_NAME = (
    r"(?i:(sec|second|min|minute|hr|hour|day|week|month|year|deg|degree|radian|met(er|re)|count"
    r"|unit|percent|mile|lb|volt)s?|h|d|ft|in|au|a\.u\.|arb\.?|mag|msun|db|ppm|rpm|psi|kelvin"
    r"|deg ?[cf]|usd|eur|none|unitless|dimensionless|1)"
)
_UNIT_FACTOR = rf"({_UNIT_SYMBOL}|{_UNIT_NAME}|°[CF]?|[%‰$€Å])(\^?-?\d|[²³])?"
_UNIT = re.compile(rf"[-=\u2013\u2014]*|\[.*\]|\(.*\)|{_UNIT_FACTOR}([/*·. ]{_UNIT_FACTOR}){{0,5}}")
#: These may mean "no unit", but may equally be values or missing values.
_NO_UNIT = re.compile(r"[-\u2013\u2014]|none|1", re.IGNORECASE)
#: Matches what a program may write in place of a number, and is unlikely to name a column.
_FAILURE = re.compile(r"fail|^error$|time.?out|crash|missing|^\W+$|^#|\s-?\d*\.\d", re.IGNORECASE)


def find_table(file: TextFile, is_text: Callable[[str], bool], remarks: list[str]) -> TableLayout:
    """Returns the layout of a file's table, and adds a remark about any lines that it skips.

    `is_text` says whether the user has declared a column of some name to be text.
    """
    separator, rows = first_rows(file)
    head = _Head(rows, separator, is_text)
    if file.options.header:
        first, units = head.header(remarks)
        names, start = first.cells[: filled(first.cells)], (units or first).last
        if units:
            remarks.append(f"{units} is taken for units, and left out")
    else:
        first = head.first_row()
        names, start = [""] * head.width, first.line - 1
        if first.comment:
            start = file.options.skip_rows
    above = [row for row in head.rows if row.line < first.line]
    for row in above:
        if len(row.numbers) == filled(row.cells) >= min(len(names), 2):
            raise ValueError(
                f"{row} looks like a row of another table than the one that starts in {first}; "
                "give each table a file of its own, and put # before any lines of settings"
            )
    if above:
        more = f" to line {above[-1].last}" if len(above) > 1 else ""
        remarks.append(f"the text above the table, in {above[0]}{more}, is left out")
    tagged = frozenset(column for column, name in enumerate(names) if name and is_text(name))
    if file.options.header and head.has_only_marked_rows(first):
        tagged |= {0}
    labelled = file.options.header and (0 in tagged or 0 not in head.numeric)
    return TableLayout(separator, tuple(names), first.line, start, labelled, tagged)


class _Head:
    """Finds the header among a file's first lines, using the rows of numbers to locate the table.

    Attributes:
        rows: The lines that aren't comments.
        width: The number of columns that have values.
        numeric: The columns that hold mostly numbers.
        data: The rows that have numbers in most of those columns, and no words there.
    """

    def __init__(self, rows: list[TextRow], separator: str, is_text: Callable[[str], bool]) -> None:
        self._separator, self._is_text = separator, is_text
        self._all, self.rows = rows, [row for row in rows if not row.comment]
        weights: Counter[int] = Counter()
        for row in reversed(self.rows):  # A row of the table has more numbers than a setting.
            weights[len(row.cells)] += len(row.numbers) ** 2
        length = max(weights, key=weights.__getitem__, default=0)
        body = [row for row in self.rows if row.numbers and len(row.cells) == length]
        if len(body) > 1 and body[0] is self.rows[0] and any(map(is_word, body[0].cells)):
            del body[0]  # It may be a header with numbers among its names.
        self.width = max((filled(row.cells) for row in body), default=0)
        most = max((len(row.numbers) for row in body), default=0)
        fullest = [row for row in body if len(row.numbers) == most]
        self.numeric = frozenset().union(*(row.numbers for row in fullest))
        self.data = [
            row
            for row in self.rows
            if row.fits(self.width)
            and 2 * len(row.numbers) > most
            and not any(is_word(row.cells[n]) for n in self.numeric - row.numbers)
        ]

    def has_only_marked_rows(self, header: TextRow) -> bool:
        """Returns whether all rows below a header start like comments, as with the colour #f00."""
        below = [row for row in self._all if row.line > header.line]
        marked = [row for row in below if row.comment and not row.text.startswith(" ")]
        return bool(below) and marked == below and all(row.fits(len(header.cells)) for row in below)

    def first_row(self) -> TextRow:
        """Returns the first row of a table without a header."""
        if not self.data:
            first = (self.rows or self._all)[0]
            self.width = filled(first.cells)
            return first
        return next(row for row in self.rows if row.fits(self.width) or 0 in row.numbers)

    def header(self, remarks: list[str]) -> tuple[TextRow, TextRow | None]:
        """Returns the row of names, and the row of units if there is one."""
        if not self.data:
            return self._header_of_text(), None
        first = self.data[0]
        if (top := self.rows[0]).cells[: self.width] == ["", *map(str, range(self.width - 1))]:
            return top, None  # As pandas writes an array.
        above = [self._as_names(row) for row in self._all if row.line < first.line]
        above = [row for row in above if not (row.comment and row.cells[0].endswith(":"))]
        named = [row for row in above if self._has_names(row) or self._is_tagged(row)]
        worded = [row for row in named if not row.numbers]
        plain = [row for row in worded if not row.comment]
        if candidates := plain if any(not _looks_failed(row) for row in plain) else worded:
            return self._choose(candidates, above)
        if 0 not in self.numeric:  # Settings can look like the rows of a table with labels.
            for row in self.rows[: self.rows.index(self.data[-1])]:
                if row.apart and self._has_names(row) and not (row.numbers or _looks_failed(row)):
                    return row, None
        numbered = [row for row in named if _has_numbers_as_names(row)]
        outer = [row for row in numbered if row in (above[0], above[-1])]
        numbered = [row for row in numbered if not row.comment] or outer
        if numbered or self._numbers_the_columns(first):
            header = numbered[0] if numbered else first
            for row in above:
                if _names_the_numbers(row, header):  # Then that is a row, with notes beside it.
                    return row, None
            remarks.append(f"{header} is taken for the names of the columns")
            return header, None
        for row in above:  # An index has no name. Any other missing name is reported later.
            whole = len(row.cells) >= self.width and not row.comment
            if whole and not row.numbers and any(map(is_word, row.cells[1:])):
                return row, None
        raise self._no_names()

    def _header_of_text(self) -> TextRow:
        """Returns the header of a table without numbers: the first line of the usual length."""
        rows = [row for row in self.rows if any(map(is_word, row.cells))] or self._all
        for row in (self._all[0], rows[0]):
            if self._is_tagged(row):
                return row
        usual = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
        if usual > 1 and self._all[0].comment and filled(self._all[0].cells) == usual:
            # If this is only a comment, the real header becomes a row, so no data is lost.
            return self._all[0]
        rows = [row for row in rows if len(row.cells) == usual]
        return rows[0] if usual < 3 else next((r for r in rows if filled(r.cells) > 1), rows[0])

    def _as_names(self, row: TextRow) -> TextRow:
        """Splits a possible header again, for programs that write names differently from values."""
        first = self.data[0]
        quoted = row.text.startswith('"') and first.text.startswith('"')
        if quoted and row.last == first.line - 1 and len(row.cells) == self.width - 1:
            return row._replace(cells=["", *row.cells])  # R doesn't name its column of row names.
        if self._separator == " " and row.comment and not row.numbers and '"' not in row.text:
            # The header of numpy.savetxt often has commas, and COMSOL's names have spaces.
            for gap in (r"\s*,\s*", r"\s{2,}"):
                if len(cells := re.split(gap, row.text.strip())) == self.width:
                    return row._replace(cells=cells)
        return row

    def _has_names(self, row: TextRow) -> bool:
        """Returns whether a line could name the columns, of which the first may be unnamed."""
        if not self.width <= filled(row.cells) <= len(self.data[0].cells):
            return False
        names = [row.cells[n] for n in self.numeric - row.numbers]
        complete = all(row.cells[n] for n in self.numeric if n)
        return complete and any(is_word(name) or is_truth(name) for name in names)

    def _has_units(self, row: TextRow, header: TextRow) -> bool:
        """Returns whether a line has units in the numeric columns. A leading 1 may number a run."""
        if len(row.cells) < self.width or not all(c in ("", "1") or is_word(c) for c in row.cells):
            return False
        if 0 not in self.numeric and not row.cells[0] and {*row.cells} == {"", "-"}:
            return True  # A failed run would have its label.
        columns = (n for n in self.numeric if not self._is_text(header.cells[n]))
        return row.cells[0] != "1" and _are_units([row.cells[n] for n in columns if row.cells[n]])

    def _is_tagged(self, row: TextRow) -> bool:
        """Returns whether a full line of words contains a name that the user gave as a tag."""
        whole = len(row.cells) >= self.width and not row.numbers
        return whole and any(map(self._is_text, filter(None, row.cells)))

    def _choose(
        self, candidates: list[TextRow], above: list[TextRow]
    ) -> tuple[TextRow, TextRow | None]:
        """Picks the header among several lines of words, or raises if two of them could be it."""
        units = None
        alike = [row for row in above if row.comment == candidates[-1].comment]
        for upper, lower in itertools.pairwise(alike):
            nothing_below = lower.line >= candidates[-1].line
            if nothing_below and upper in candidates and self._has_units(lower, upper):
                candidates, units = candidates[: candidates.index(upper) + 1], lower
                break
        last = candidates[-1]
        preferences: list[Callable[[TextRow], bool]] = [
            self._is_tagged,
            lambda row: all(map(is_word, filter(None, row.cells))),
            lambda row: not any(re.search(r"=|:$|: ", cell) for cell in row.cells),
            lambda row: row is last or _looks_failed(last) or not _has_groups(row),
            lambda row: row is last and last.apart and not _looks_failed(last),
            lambda row: row is last and last.comment and len(candidates) > 2,  # Below settings.
        ]
        for preferred in preferences:
            candidates = list(filter(preferred, candidates)) or candidates
        if len(candidates) > 1:
            upper, lower = candidates[-2:]
            raise ValueError(
                f"both {upper} and {lower} could name the columns; remove the one that is a "
                "title, a setting or units, and if one is a run without results, write NA in it"
            )
        return candidates[0], units if candidates[0] is last else None

    def _numbers_the_columns(self, row: TextRow) -> bool:
        """Returns whether a first row such as `id,400,410` is really a header.

        It is if the user named one of its words as a tag, or if its numbers are ordered in a way
        that those of no later row are.
        """
        labels = {n: without_digits(c) for n, c in enumerate(row.cells) if is_word(c)}
        later = self.data[1:]
        if any(without_digits(r.cells[n]) == labels[n] for r in later for n in labels):
            return False
        unique = _orders(row).difference(["sorted"], *map(_orders, later))
        tagged = any(self._is_text(row.cells[n]) for n in labels)
        return bool(labels and later and (unique or tagged))

    def _no_names(self) -> ValueError:
        """Returns the error for a table without a header. None of its advice would drop a row."""
        first = next(row for row in self.rows if row.numbers and row.fits(self.width))
        above, cells = self.rows[: self.rows.index(first)], first.cells[: self.width]
        fixes = ["add a line of names that aren't numbers"]
        if not any(map(is_word, cells)):
            fixes.append("or pass --no-header to read the table as one array")
        if len(cells) > 1 and cells == list(map(str, range(len(cells)))):
            fixes.append("if that line only numbers the columns, also put # before it")
        if above and filled(above[-1].cells) == self.width - 1:
            fixes.append("if R wrote the names of its rows, save it with row.names=FALSE")
            if self.width == 2:
                fixes.append("if it is one column with decimal commas, pass --decimal ,")
        return ValueError(
            f"line {first.line} has the numbers {', '.join(cells[:3])}, and no line above it names "
            f"its {self.width} columns; {'; '.join(fixes)}"
        )


def _has_numbers_as_names(row: TextRow) -> bool:
    """Returns True for a header such as `y,0.5,0.9`, and False for a row like `failed,0.9,0.5`."""
    few = 2 * len(row.numbers) < filled(row.cells)
    return (few or bool(_orders(row))) and not any(map(_FAILURE.search, row.cells))


def _names_the_numbers(upper: TextRow, lower: TextRow) -> bool:
    """Returns whether a line has another word directly above each of the next line's numbers."""
    if upper.numbers or upper.comment or upper.last != lower.line - 1:
        return False
    names = {name for n, name in enumerate(upper.cells) if name and n in lower.numbers}
    return len(upper.cells) == len(lower.cells) and len(names) == len(lower.numbers) > 0


def _looks_failed(row: TextRow) -> bool:
    """Returns whether a line looks like a run without results, such as `failed,failed`."""
    cells = row.cells[: filled(row.cells)]
    same = len(cells) > 1 and len({*cells[len(cells) > 2 :]}) == 1
    return same or all(map(_FAILURE.search, cells))


def _has_groups(row: TextRow) -> bool:
    """Returns whether neighbouring cells are equal, as in `parameters,parameters,output`."""
    return any(left and left == right for left, right in zip(row.cells, row.cells[1:]))


def _orders(row: TextRow) -> set[str]:
    """Returns the ways in which a row's numbers are ordered like the points of an axis."""
    cells = [row.cells[n].replace(",", ".") for n in sorted(row.numbers)]
    try:
        steps = np.diff(list(map(float, cells)))
    except ValueError:
        return set()
    monotonic = (steps > 0).all() or (steps < 0).all()
    orders = {
        "sorted": monotonic,
        "whole": len(steps) > 0 and all(map(str.isdigit, cells)) and len({*cells}) == len(cells),
        "even": monotonic and len(steps) > 1 and np.allclose(steps, steps[0]),
        "long": monotonic and len(steps) > 6,
    }
    return {order for order, holds in orders.items() if holds}


def _are_units(cells: Sequence[str]) -> bool:
    """Returns whether at least half of some cells are units, and one of them can't be a value."""
    units = [cell for cell in cells if _UNIT.fullmatch(cell)]
    return not all(map(_NO_UNIT.fullmatch, units)) and 2 * len(units) >= len(cells)
