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
from tracestore.storage.columnar.unpacking import Variables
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
    """Says whether the first few traces have values that wouldn't come again by chance.

    Observations may follow from discrete choices, so they decide only in traces without choices.
    """
    variables, found = Variables(rows.cut(0, min(rows.count, _EXAMPLES))), dict[str, bool]()
    for group, site in by_form(variables, np.arange(len(variables.sites))):
        random = float_size(site) and looks_random(as_floats(variables.values(group, site), site))
        found[site.kind] = found.get(site.kind, False) or bool(np.any(random))
    return found.get(CONTROLLED, found.get(OBSERVED, False))


@np.errstate(all="ignore")
def looks_random(numbers: np.ndarray) -> np.ndarray:
    """Says of each number whether it has more than four digits, as one that a person typed or that
    lies on a grid seldom has."""
    sizes = abs(numbers.astype(np.float64))
    digits = sizes / 10 ** (np.floor(np.log10(sizes)) - 3)
    return abs(digits - digits.round()) > 2e-7 * digits


def _cells(rows: Rows, column: int) -> list[bytes]:
    data, edges = bytes(rows.data(column)), columns.boundaries(rows.sizes(column)).tolist()
    return [data[start:stop] for start, stop in pairwise(edges)]
