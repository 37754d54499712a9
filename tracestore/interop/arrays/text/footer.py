"""Tells a footer, such as a total or a signature, from the last rows of a text table."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from tracestore.interop.arrays.text.numbers import is_number, is_word
from tracestore.interop.arrays.text.rows import NOT_A_ROW, NUMBER_STARTS, Record, Role, Table

_END = re.compile(r"end|eof|```|[-=*_]{3,}|\x1a", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)
#: Among labels, these may as well name a method or a setting.
_STATISTIC = re.compile(r"(sum|mean|average|avg|median|std|stdev|sd|min|max)[.:]?", re.IGNORECASE)
_LINES, _CHARACTERS = 100, 10_000


def mark_footer(table: Table, records: Iterable[Record]) -> Iterator[Record]:
    """Yields the records, of which those that end the file and look like no rows are a FOOTER."""
    held: list[Record] = []  # They are a footer unless a row follows.
    previous: Record | None = None
    row, delimiter = Role.ROW, table.delimiter
    for record in records:
        number, text, role, count = record
        ordinary = role is row and text[0] in NUMBER_STARTS and text[-1] != delimiter
        if count > 1 or (ordinary and not held):
            hold, previous = False, record
        elif role is row or role is Role.RAGGED:
            gap = previous is not None and previous.line + previous.text.count("\n") < number - 1
            hold, previous = _may_be_footer(table, text, role is row, gap or bool(held)), record
        else:
            hold = bool(held)
        if hold and len(held) < _LINES:
            held.append(record)
        elif not hold or role is not Role.EMPTY:  # A spreadsheet may end in a million empty rows.
            if held:
                yield from held
                held = []
            yield record
    for number, text, role, count in held:
        if (
            table.labelled
            and role is row
            and _STATISTIC.fullmatch(text.partition(delimiter)[0].strip('" '))
        ):
            raise ValueError(
                f"line {number} ({text[:40]!r}) may sum up the table; {NOT_A_ROW}, and if it is "
                f"one, {table.keep_labels}"
            )
        yield Record(number, text, Role.FOOTER if role in (row, Role.RAGGED) else role, count)


def _may_be_footer(table: Table, text: str, fits: bool, apart: bool) -> bool:
    """Says whether a line reads like a footer, and not like a row that is cut or has failed.

    Args:
        fits: The line has as many cells as a row.
        apart: It doesn't directly follow a row.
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
