"""Distinguishes a footer, such as a total or a signature, from the last rows of a text table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tracestore.interop.arrays.text.numbers import (
    SPOILED_NUMBER,
    is_number,
    is_word,
    without_digits,
)
from tracestore.interop.arrays.text.rows import NOT_A_ROW, NUMBER_STARTS, Record, Role, TableLayout

_END = re.compile(r"end|eof|```|[-=*_]{3,}|\x1a", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
#: These words may label a summary, but in a column of labels they may also name a method.
_STATISTIC = re.compile(
    r"(sum|mean|average|avg|median|std|stdev|sd|min|max|subtotal|(?!grand ).+ total"
    r"|summe|gesamt(ergebnis)?|mittelwert|somme|moyenne|suma|promedio|totale|totaal)[.:]?",
    re.IGNORECASE,
)
_LINES, _CHARACTERS = 100, 10_000


def mark_footer(table: TableLayout, records: Iterable[Record]) -> Iterator[Record]:
    """Yields the records, giving the role FOOTER to the last ones if they don't look like rows."""
    held: list[Record] = []  # These records are a footer unless a row follows.
    previous: Record | None = None
    last_gap = False  # Some files have a blank line after every row.
    labels: set[str] = set()  # The spellings of `total` that have labelled a row further up.
    row, delimiter = Role.ROW, table.delimiter
    for record in records:
        number, text, role, count = record
        ordinary = role is row and text[0] in NUMBER_STARTS and text[-1] != delimiter
        if count > 1 or (ordinary and not held):
            hold, previous, last_gap = False, record, False
        elif role is row or role is Role.RAGGED:
            gap = previous is not None and previous.line + previous.text.count("\n") < number - 1
            hold = _may_be_footer(table, text, role is row, (gap and not last_gap) or bool(held))
            hold = hold and not (previous and not held and _continues(table, previous, record))
            previous, last_gap = record, gap
        else:
            hold = bool(held)
        if hold and len(held) < _LINES:
            held.append(record)
        elif not hold or role is not Role.EMPTY:  # A spreadsheet may end in a million empty rows.
            if held:
                labels.update(filter(_TOTAL.fullmatch, (_label(table, each) for each in held)))
                yield from held
                held = []
            yield record
    for record in held:
        (number, text, role, count), label = record, _label(table, record)
        if table.labelled and role is row and (label in labels or _STATISTIC.fullmatch(label)):
            raise ValueError(
                f"line {number} ({text[:40]!r}) may sum up the table; {NOT_A_ROW}, and if it is "
                f"one, {table.keep_labels}"
            )
        yield Record(number, text, Role.FOOTER if role in (row, Role.RAGGED) else role, count)


def _label(table: TableLayout, record: Record) -> str:
    """Returns the first cell of a record's last row."""
    line = record.text.rpartition("\n")[2] if record.rows > 1 else record.text
    return line.partition(table.delimiter)[0].strip('" ')


def _continues(table: TableLayout, previous: Record, record: Record) -> bool:
    """Returns whether a line starts like a row, as `run 3` does below `run 2`.

    Below numbers, so does a malformed number such as `1.5-2.5`.
    """
    label = _label(table, record)
    if table.labelled:
        return without_digits(label) == without_digits(_label(table, previous))
    return bool(SPOILED_NUMBER.fullmatch(label))


def _may_be_footer(table: TableLayout, text: str, fits: bool, apart: bool) -> bool:
    """Returns whether a line looks like a footer, and not like a truncated row or a failed run.

    Args:
        fits: Whether the line has as many cells as a row.
        apart: Whether a blank line or a possible footer separates it from the last row.
    """
    first = text.partition(table.delimiter)[0].strip('" ')
    if fits and (0 in table.tagged or not is_word(first) or table.holds_only_text):
        return False
    summary = bool(_TOTAL.fullmatch(first) or _STATISTIC.fullmatch(first))
    if fits and table.labelled and not summary and not apart:
        return False
    words = [cell for cell in table.cells(text[:_CHARACTERS]) if cell]
    if not words or not is_word(words[0]):
        return False
    alone, numbers = len(words) == 1, sum(map(is_number, words))
    if summary or (alone and _END.fullmatch(words[0])):
        return True
    sentence = " " in words[0] or (table.separator == " " and len({*words}) > 2)
    if table.labelled:  # Any word could be the label of a row.
        if fits:
            return sentence and alone
        return apart or words[0].endswith(":") or (sentence and not numbers)
    if fits and len(words) == len(table.names):  # It could be a row with words for its numbers.
        if apart:
            return 2 * numbers < len(words) and (sentence or len({*words}) > 1)
        return sentence and not numbers and len({*words}) > 2
    return apart or (sentence and not numbers) or not (fits or alone)
