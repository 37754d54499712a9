"""Adds, replaces and drops observations in stored rows, without building a trace."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tracestore.storage.columnar import columns, sparse
from tracestore.storage.columnar.columns import Column, boundaries, make_column
from tracestore.storage.columnar.packing import check_limits
from tracestore.storage.columnar.rows import Rows, Table
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace.site import Site

_WORDS, _GAPS = columns.large_columns(0)
#: The columns that no observation has a part in.
_UNCHANGED = (columns.IDENTITY, columns.WEIGHT, columns.LATENTS, columns.PARAMETERS, columns.TEXT)
_NO_SITES = SiteTable([])


class NewObservation(NamedTuple):
    """An observation without a distribution, for some of the rows.

    Attributes:
        values: A matrix with the bytes of each of those rows.
        places: For each, the number of the variable whose place it takes, or -1 to come last.
    """

    site: Site
    rows: np.ndarray
    values: np.ndarray
    places: np.ndarray


def with_observations(
    old: VariableIndex, dropped: np.ndarray, added: Sequence[NewObservation]
) -> Rows:
    """Returns the rows of some variables with other observations.

    Args:
        dropped: The numbers of the observations that go, also of those that are replaced.
    """
    count, total = old.rows.count, len(old.sites)
    used, ids = np.unique(old.sites, return_inverse=True)
    sites = [*map(old.site_table.site, used.tolist()), *(each.site for each in added)]
    new_ids = (np.full(len(each.rows), n) for n, each in enumerate(added, len(used)))
    ids = np.concatenate([ids, *new_ids])
    owners = np.concatenate([old.owners, *(each.rows for each in added)])
    places = np.concatenate([np.arange(total), *(each.places for each in added)])
    order = np.lexsort((np.where(places < 0, total, places), owners))
    order = order[~np.isin(order, dropped)]

    # The variables move as if each were a row, and are then gathered into traces again.
    small = Rows.join([_small_cells(old), *map(_new_small_cells, added)]).take(order)
    table = Table({c: make_column(old.rows.data(c), old.rows.sizes(c)) for c in _UNCHANGED})
    for column in (columns.OBSERVED, columns.EXTRAS):
        table[column] = _by_owner(small, column, owners[order], count)
    is_large = np.array([site.large for site in sites], bool)[ids]
    large = order[is_large[order]]
    table.update(_large_columns(old, added, large, owners[large]))

    numbers: dict[bytes, int] = {}
    own = np.array([numbers.setdefault(site.text, len(numbers)) for site in sites], np.uint32)
    lengths = np.bincount(owners[order], minlength=count)
    table[columns.SITES] = make_column(own[ids[order]], 4 * lengths)
    table[columns.STRUCTURE] = _structures(sites, ids[order], lengths)
    return Rows.of(table, count, SiteTable(list(numbers)))


def _small_cells(old: VariableIndex) -> Rows:
    """Returns a row for each variable, with its bytes in OBSERVED and EXTRAS."""
    sizes = {
        columns.OBSERVED: old.site_table.observed_sizes,
        columns.EXTRAS: old.site_table.extras_sizes,
    }
    table = Table({c: make_column(old.rows.data(c), own[old.sites]) for c, own in sizes.items()})
    return Rows.of(table, len(old.sites), _NO_SITES)


def _new_small_cells(new: NewObservation) -> Rows:
    cells = {} if new.site.large else {columns.OBSERVED: new.values}
    table = Table({c: make_column(data, [new.site.value_size]) for c, data in cells.items()})
    return Rows.of(table, len(new.rows), _NO_SITES)


def _large_columns(
    old: VariableIndex, added: Sequence[NewObservation], chosen: np.ndarray, owners: np.ndarray
) -> Table:
    """Puts the chosen variables into slots. They are numbered as the old and then the added."""
    if not len(chosen):
        return Table()
    rows, parts = old.rows, []
    for slot in range((rows.width - columns.LARGE + 1) // 2):
        pair = (make_column(rows.data(c), rows.sizes(c)) for c in columns.large_columns(slot))
        parts.append(Rows.of(Table(zip((_WORDS, _GAPS), pair)), rows.count, _NO_SITES))
    # Where each variable's words and gaps lie among the parts, if it is large.
    places, start = [old.slots * rows.count + old.owners], len(parts) * rows.count
    for new in added:
        places.append(np.arange(start, start + len(new.rows)))
        if new.site.large:
            pair = (make_column(*each) for each in sparse.encode_rows(new.values))
            parts.append(Rows.of(Table(zip((_WORDS, _GAPS), pair)), len(new.rows), _NO_SITES))
            start += len(new.rows)
    pool, sources, table = Rows.join(parts), np.concatenate(places)[chosen], Table()
    slots = np.arange(len(chosen)) - owners.searchsorted(owners)
    for slot in range(slots.max() + 1):
        taken = pool.take(sources[slots == slot], (_WORDS, _GAPS))
        for source, target in zip((_WORDS, _GAPS), columns.large_columns(slot)):
            table[target] = _by_owner(taken, source, owners[slots == slot], rows.count)
    return table


def _by_owner(cells: Rows, column: int, owners: np.ndarray, count: int) -> Column:
    """Joins the cells of each of `count` traces. The owners of the cells ascend."""
    return make_column(cells.data(column), np.bincount(owners, cells.sizes(column), count))


def _structures(sites: list[Site], ids: np.ndarray, lengths: np.ndarray) -> Column:
    """Works out the key of each distinct sequence of sites once, and checks its limits."""
    data, edges = ids.tobytes(), (boundaries(lengths) * ids.itemsize).tolist()
    layouts, keys = [data[start:stop] for start, stop in pairwise(edges)], {}
    for layout in set(layouts):
        own = [sites[number] for number in np.frombuffer(layout, ids.dtype).tolist()]
        check_limits(sum(s.value_size + s.distribution_size + s.notes_size for s in own), len(own))
        keys[layout] = columns.structure_key(own)
    return make_column(b"".join(map(keys.__getitem__, layouts)), [columns.STRUCTURE_STRUCT.size])
