"""Lays out a trace's variables as a table for people to read."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from tracestore.messages import printable
from tracestore.trace import forms
from tracestore.trace.forms import Form
from tracestore.trace.tensors import restore_array
from tracestore.trace.variable import Variable, to_bytes

#: A trace with more variables than this shows only the first and the last few of each kind.
_MOST_ROWS, _FIRST_ROWS, _LAST_ROWS = 40, 8, 4
_WIDTHS = {"#": 9, "address": 48, "name": 20, "kind": 12, "value": 32, "distribution": 44}
_MOST_NUMBERS = 3
_GAP = "..."
#: Matches one word of an address, such as a function's name or an offset, with its punctuation.
_WORD = re.compile(r"\+?[^+;\]]+[;\] ]*|.", re.DOTALL)


def variable_table(variables: Sequence[Variable], full: bool = False) -> list[str]:
    """Returns the lines of a table with a row for each variable, in execution order.

    Args:
        full: Leave out no variable, and shorten no text.
    """
    numbers = range(len(variables)) if full else _shown(variables)
    shown = [variables[number] for number in numbers]
    addresses = [each.address for each in shown]
    columns = {
        "#": list(map(str, numbers)),
        "address": addresses if full else _without_shared_words(addresses),
        # The name is shown only if the address doesn't start with it.
        "name": ["" if v.address.startswith(v.name or "") else str(v.name) for v in shown],
        "kind": [each.kind for each in shown],
        "value": [_value_text(each.value) for each in shown],
        "distribution": list(map(_distribution_text, shown)),
    }
    cells = [
        _padded([_cell(text, None if full else _WIDTHS[title]) for text in (title, *column)])
        for title, column in columns.items()
        if any(column)
    ]
    rows = ["  ".join(row).rstrip() for row in zip(*cells)]
    lines, expected = rows[:1], 0
    for number, row in zip(numbers, rows[1:]):
        if number > expected:
            lines.append(f"{_GAP} {number - expected:,} more")
        lines.append(row)
        expected = number + 1
    return lines


def _shown(variables: Sequence[Variable]) -> Sequence[int]:
    """Returns the positions of the variables to show. In a long trace, some are left out."""
    if len(variables) <= _MOST_ROWS:
        return range(len(variables))
    kinds = defaultdict[str, list[int]](list)
    for number, variable in enumerate(variables):
        kinds[variable.kind].append(number)
    return sorted({n for own in kinds.values() for n in (*own[:_FIRST_ROWS], *own[-_LAST_ROWS:])})


def _without_shared_words(addresses: list[str]) -> list[str]:
    """Shortens long addresses by dropping the words that they all share.

    Those are typically the outer frames of a C++ call stack. The remaining words tell the addresses
    apart.
    """
    long = {each: _WORD.findall(each) for each in addresses if len(each) > _WIDTHS["address"]}
    shared = set.intersection(*map(set, long.values())) if len(long) > 1 else set()

    def shortened(words: list[str]) -> str:
        runs = groupby(words[:-1], shared.__contains__)
        return "".join(_GAP if is_shared else "".join(run) for is_shared, run in runs) + words[-1]

    return [shortened(long[each]) if each in long else each for each in addresses]


def _cell(text: str, width: int | None) -> str:
    """Escapes control characters, and cuts the middle out of a text that is wider than `width`."""
    text = printable(text)
    if width is None or len(text) <= width:
        return text
    kept = width - len(_GAP)
    return text[: kept // 2] + _GAP + text[kept // 2 - kept :]


def _padded(cells: list[str]) -> list[str]:
    width = max(map(len, cells))
    return [cell.ljust(width) for cell in cells]


def _value_text(value: Any) -> str:
    """Formats a value. An array of more than a few numbers is shown as its dtype and shape."""
    if isinstance(value, torch.Tensor | np.ndarray):
        if forms.extent(value.shape) > _MOST_NUMBERS:
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return _numbers_text(value.tolist())
    return _numbers_text(value) if isinstance(value, float | complex) else repr(value)


def _numbers_text(numbers: Any) -> str:
    if isinstance(numbers, list):
        return f"[{', '.join(map(_numbers_text, numbers))}]"
    return f"{numbers:.4g}" if isinstance(numbers, float | complex) else str(numbers)


def _distribution_text(variable: Variable) -> str:
    site, _, data, _ = to_bytes(variable)
    return "" if site.distribution is None else _form_text(site.distribution, data)


def _form_text(form: Form, data: bytes) -> str:
    """Describes a distribution from its stored parameters, so that it needs no codec."""
    if form[0] in forms.ARRAYS:
        return _value_text(restore_array(form, data))
    if form[0] not in ("family", "list"):
        return str(json.loads(form[1])) if form[0] == "constant" else form[-1]
    parts, start = [], 0
    for name, child in form[2] if form[0] == "family" else (("", each) for each in form[1:]):
        text = _form_text(child, data[start : (start := start + forms.size(child))])
        parts.append(f"{name}={text}" if name else text)
    return f"{form[1]}({', '.join(parts)})" if form[0] == "family" else f"[{', '.join(parts)}]"
