"""Finds equal traces by digests of their stored bytes, and says whether chance explains them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
from xxhash import xxh3_64_intdigest

from tracestore.storage.columnar import columns
from tracestore.storage.columnar.nonfinite import by_form, float_size
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.tally import as_floats
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace.site import CONTROLLED, OBSERVED

#: The columns of the choices and observations. PARAMETERS has the choices that aren't float32.
VALUES = (columns.STRUCTURE, columns.LATENTS, columns.PARAMETERS, columns.OBSERVED)
#: All columns but the id, and the sites, whose numbers differ from one dataset to another.
CONTENT = (*VALUES, columns.WEIGHT, columns.EXTRAS, columns.TEXT)

_EXAMPLES = 8


def row_digests(rows: Rows, chosen: Iterable[int] = VALUES) -> np.ndarray:
    """Returns a uint64 for each trace, from some columns and those of its large observations."""
    cells = [_cells(rows, column) for column in (*chosen, *range(columns.LARGE, rows.width))]
    return np.fromiter(map(xxh3_64_intdigest, map(b"".join, zip(*cells))), np.uint64, rows.count)


def are_continuous(rows: Rows) -> bool:
    """Returns whether the first few traces have values that wouldn't come again by chance.

    Observations may follow from discrete choices, so they count only in traces without choices, or
    if they differ where the choices are the same.
    """
    rows = rows.cut(0, min(rows.count, _EXAMPLES))
    variables, found = VariableIndex(rows), dict[str, bool]()
    for group, site in by_form(variables, np.arange(len(variables.sites))):
        random = float_size(site) and looks_random(as_floats(variables.values(group, site), site))
        found[site.kind] = found.get(site.kind, False) or bool(np.any(random))
    if found.get(CONTROLLED, False) or not found.get(OBSERVED, False):
        return found.get(CONTROLLED, False)
    choices = set(_cells(rows, columns.LATENTS))
    return CONTROLLED not in found or len(choices) < len(set(row_digests(rows).tolist()))


def first_words(rows: Rows) -> np.ndarray:
    """Returns a uint32 for each trace, from the first bytes of its choices and observations.

    Equal traces have equal words, and these are far quicker to get than digests.
    """
    words = np.zeros(rows.count, np.uint32)
    for column in (columns.LATENTS, columns.OBSERVED, columns.LARGE):
        if len(data := rows.data(column)) >= 4:
            sizes = rows.sizes(column)
            windows: np.ndarray = np.ndarray(len(data) - 3, np.uint32, data, 0, (1,))
            starts = np.minimum(columns.boundaries(sizes)[:-1], len(windows) - 1)
            words ^= windows[starts] * (sizes >= 4)
    return words


@np.errstate(all="ignore")
def looks_random(numbers: np.ndarray) -> np.ndarray:
    """Returns for each number whether it has more than four significant digits. A number that a
    person typed, or that lies on a grid, seldom has."""
    sizes = abs(numbers.astype(np.float64))
    digits = sizes / 10 ** (np.floor(np.log10(sizes)) - 3)
    precision = np.where(sizes == sizes.astype(np.float32), 2e-7, 1e-14)
    return abs(digits - digits.round()) > precision * digits


def _cells(rows: Rows, column: int) -> list[bytes]:
    data, edges = bytes(rows.data(column)), columns.boundaries(rows.sizes(column)).tolist()
    return [data[start:stop] for start, stop in pairwise(edges)]
