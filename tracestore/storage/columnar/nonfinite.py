"""Counts the values that hold a NaN or an infinity, at little cost where there are none.

A column is first looked at as plain float32 words, whatever it holds. Only the traces that this
leaves in doubt are taken apart.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.columnar.tally import as_floats
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace import forms
from tracestore.trace.site import CONTROLLED, OBSERVED, Site

#: The bytes of each float in the dtypes that have any.
FLOAT_SIZES = {
    **dict.fromkeys(("float16", "bfloat16"), 2),
    **dict.fromkeys(("float32", "complex64"), 4),
    **dict.fromkeys(("float64", "complex128"), 8),
}
_DOUBLE_EXPONENT = 0x7FF00000
_PIECE_BYTES = 4 << 20


def float_size(site: Site) -> int:
    """Returns the size in bytes of each float in a site's value, or 0 if it has no floats."""
    return FLOAT_SIZES.get(site.value[1], 0) if site.value != forms.JSON and site.value_size else 0


def count_nonfinite(rows: Rows) -> Counter[str]:
    """Returns, by address, how many values have a NaN or an infinity."""
    counts, doubted = Counter[str](), np.zeros(rows.count, bool)
    floating, sizes = _float_sizes(rows.site_table)
    for column in range(columns.LATENTS, rows.width):
        if column < columns.LARGE or not (column - columns.LARGE) % 2:
            doubted[_doubted(rows, column, sizes.get(min(column, columns.LARGE), set()))] = True
    if doubted.any():
        variables = VariableIndex(rows)
        chosen = np.flatnonzero(doubted[variables.owners] & floating[variables.sites])
        found = [np.empty(0, np.intp)]
        for group, site in by_form(variables, chosen):
            finite = np.isfinite(as_floats(variables.values(group, site), site))
            found.append(variables.sites[group[~finite.reshape(len(group), -1).all(1)]])
        for number, count in zip(*np.unique(np.concatenate(found), return_counts=True)):
            counts[rows.site_table.sites[number].address] += int(count)
    return counts


def by_form(variables: VariableIndex, chosen: np.ndarray) -> Iterator[tuple[np.ndarray, Site]]:
    """Yields groups of variables whose values stack, each with a site that has their form. A
    group's size in bytes is bounded."""
    form_ids = variables.site_table.form_ids[variables.sites[chosen]]
    for form_id in np.flatnonzero(np.bincount(form_ids)).tolist():
        group = chosen[form_ids == form_id]
        site = variables.site(group[0])
        step = max(_PIECE_BYTES // max(site.value_size, 1), 1)
        for start in range(0, len(group), step):
            yield group[start : start + step], site


def _doubted(rows: Rows, column: int, float_sizes: set[int]) -> np.ndarray | slice:
    """Returns the rows that may have a NaN or an infinity in a column with floats of these
    sizes."""
    if not float_sizes - {0} or not len(data := rows.data(column)):
        return slice(0)
    if float_sizes & {0, 2}:
        return slice(None)
    finite = np.isfinite(np.frombuffer(data, np.float32))
    if finite.all():
        return slice(0)
    places = np.flatnonzero(~finite)
    if float_sizes == {8}:  # The high word of such a float64 has three more bits set.
        places = places[~np.frombuffer(data, np.uint32)[places] & _DOUBLE_EXPONENT == 0]
    return columns.boundaries(rows.sizes(column)).searchsorted(4 * places, "right") - 1


def _float_sizes(site_table: SiteTable) -> tuple[np.ndarray, dict[int, set[int]]]:
    """Returns a mask of the sites that have floats, and the sizes of the floats in each column.

    Among those sizes, 0 marks a column with cells that aren't whole 4-byte words, so that its
    floats may not be aligned.
    """
    if (known := site_table.memo.get(_float_sizes)) is None:  # A loader's thread may clear it.
        own, sizes = [float_size(site) for site in site_table.sites], dict[int, set[int]]()
        for site, size in zip(site_table.sites, own):
            if site.kind == CONTROLLED:  # A NaN or an infinity is one in the float32 copy too.
                column, size = columns.LATENTS, size and 4
            elif site.kind == OBSERVED:
                column = columns.LARGE if site.large else columns.OBSERVED
            else:
                column = columns.EXTRAS
            if size:
                sizes.setdefault(column, set()).add(size)
        for column, cells in (
            (columns.OBSERVED, site_table.observed_sizes),
            (columns.EXTRAS, site_table.extras_sizes),
            (columns.LARGE, site_table.large_sizes),
        ):
            if (cells % 4).any():
                sizes.setdefault(column, set()).add(0)
        known = site_table.memo[_float_sizes] = np.array(own, bool), sizes
    return known
