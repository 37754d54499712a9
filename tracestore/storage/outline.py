"""Where a shelf's blocks lie and what they hold, as far as that is known without reading them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.storage.columnar import columns
from tracestore.storage.shelf.reader import Shelf

STRUCTURE_KEY = np.dtype(f"S{columns.STRUCTURE_FIELDS.itemsize}")
_ASSUMED_ROWS = 64


@dataclass(frozen=True)
class Outline:
    """A description of each block of one shelf.

    Attributes:
        edges: The row at which each block starts, and at which the last one ends.
        sizes: Each block's decoded bytes.
        structures: The STRUCTURE of each block's first row.
        mixed: Whether the block has other structures too.
        damage: Why the shelf can't be read, if it can't. The blocks are then made up.
    """

    edges: np.ndarray
    sizes: np.ndarray
    structures: np.ndarray
    mixed: np.ndarray
    damage: CorruptDatasetError | None = None


def outline_of(shelf: Shelf, tolerant: bool) -> Outline:
    """Reads a shelf's outline. If the shelf is damaged and `tolerant` is true, it makes one up."""
    try:
        index, _ = shelf.index, shelf.order
        keys = shelf.fences().astype(STRUCTURE_KEY)
    except CorruptDatasetError as error:
        if not tolerant:
            raise
        count = shelf.entry.count
        edges = np.append(np.arange(0, count, _ASSUMED_ROWS), count)
        blocks, sizes = len(edges) - 1, np.diff(edges) * (shelf.entry.size // count)
        blank = np.zeros(blocks, STRUCTURE_KEY), np.zeros(blocks, bool)
        return Outline(edges, sizes, *blank, error.with_traceback(None))
    edges = np.append(0, np.asarray(index.ends, np.int64))
    sizes = np.asarray(index.sizes).view(np.int64)
    return Outline(edges, sizes, keys[:, 0].copy(), keys[:, 0] != keys[:, 1])
