"""Lays out the tables that results print."""

from __future__ import annotations

import math
from collections.abc import Sequence

#: A label is cut to this many characters, since the addresses of other frameworks can be long.
_WIDEST_LABEL = 40


def layout(rows: Sequence[Sequence[str] | str]) -> str:
    """Returns a table as text with aligned columns.

    Each row is a list of cells that begins with a label, or a string, which is printed unchanged.
    """
    cells = [row if isinstance(row, str) else [shortened(row[0]), *row[1:]] for row in rows]
    columns = zip(*(row for row in cells if not isinstance(row, str)))
    first, *widths = (max(map(len, column)) for column in columns)
    return "\n".join(
        row
        if isinstance(row, str)
        else "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip()
        for row in cells
    )


def shortened(label: str) -> str:
    """Returns a label with its middle replaced by "..." if it is too long for a table."""
    half = _WIDEST_LABEL // 2
    return label if len(label) <= _WIDEST_LABEL else f"{label[: half - 1]}...{label[2 - half :]}"


def number(value: float, spread: float) -> str:
    """Formats a value to the decimal place of the third significant digit of `spread`."""
    if not math.isfinite(value):
        return "-" if math.isnan(value) else str(value)
    if not 0 < spread < math.inf:
        return f"{value:.10g}"
    decimals = 2 - math.floor(math.log10(spread))
    if -4 < decimals < 7:
        return f"{value:.{max(decimals, 0)}f}"
    leading = math.floor(math.log10(max(abs(value), spread)))
    return f"{value:.{min(max(leading + decimals, 0), 16)}e}"
