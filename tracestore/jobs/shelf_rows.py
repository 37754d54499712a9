"""Looks up a few traces in a shelf, for the checks that jobs make."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import groupby

import numpy as np

from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.fs.folder import Folder
from tracestore.storage.manifest.records import ShelfEntry
from tracestore.storage.shelf.connections import Connections
from tracestore.storage.shelf.reader import Shelf


def open_shelf(folder: Folder, entry: ShelfEntry) -> closing[Shelf]:
    """Returns a context manager for a shelf that has a connection of its own."""
    return closing(Shelf(folder, entry, Connections(1)))


def places_on_disk(shelf: Shelf, indices: np.ndarray) -> np.ndarray:
    """Returns the row on disk of some traces, given their indices in the order of writing."""
    return indices if shelf.order is None else shelf.order[indices].astype(np.int64)


def read_places(shelf: Shelf, places: np.ndarray) -> Iterator[Rows]:
    """Yields the traces in some rows on disk, one block at a time and in the order on disk."""
    places = np.sort(places)
    blocks = np.searchsorted(shelf.index.ends, places, side="right")
    for block in np.unique(blocks).tolist():
        yield picked(shelf.rows(block), (places[blocks == block] - shelf.span(block)[0]).tolist())


def picked(rows: Rows, places: list[int]) -> Rows:
    """Returns the rows at some ascending places, without copying them."""
    stretches = (list(own) for _, own in groupby(enumerate(places), lambda pair: pair[1] - pair[0]))
    return Rows.join([rows.cut(own[0][1], own[-1][1] + 1) for own in stretches])


def ids_of(rows: Rows) -> np.ndarray:
    """Returns the ids of some traces, as an array with the fields origin, row and check."""
    return rows.array(columns.IDENTITY, columns.IDENTITY_FIELDS, rows.count)


def with_used_sites(rows: Rows) -> Rows:
    """Returns a copy of some rows whose site table has only their own sites.

    Decoding the copy doesn't parse the whole address dictionary of their shelf.
    """
    texts, (used, ids) = rows.site_table.texts, np.unique(rows.site_ids(), return_inverse=True)
    if len(used) and used[-1] >= len(texts):
        raise rows.misfit(columns.SITES)
    own = SiteTable([texts[number] for number in used.tolist()], rows.site_table.location)
    return rows.with_sites(ids, own)
