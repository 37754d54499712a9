"""The plan of an epoch: which rows make each batch, and in which blocks they lie.

Samplers and streams only make plans. A plan is a pure function of the seed, the epoch and the rank,
and making one reads the shelves' indexes and sort keys, but no data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tracestore.loading.batch.batch import Batch
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.columns import boundaries, expand_ranges
from tracestore.storage.outline import STRUCTURE_KEY
from tracestore.storage.store import Store, ignoring_damage


class Extent:
    """Some rows of a store, and the blocks that hold them.

    Args:
        positions: The rows, ascending. A *place* is an index into them.
        tolerant: Whether a shelf whose index is damaged is left for the reader to report.

    Attributes:
        blocks: For each block, in the order on disk, its shelf and its number there.
        counts: For each block, how many of the rows it holds.
        starts, lengths, sizes: For each block, its position, all its rows and its decoded bytes.
        lost: For each block, whether its shelf's index is damaged.
    """

    def __init__(self, store: Store, positions: np.ndarray, tolerant: bool) -> None:
        self._store, self.positions, self._tolerant = store, positions, tolerant
        parts = [self._in_shelf(shelf, positions[own]) for shelf, own in store.by_shelf(positions)]
        whole = [np.concatenate(each) for each in zip(*parts)]
        self.blocks, self.counts, self.starts, self.lengths, self.sizes, self.lost = whole[:6]
        self._structures, self._mixed = whole[6:]

    @property
    def shelves(self) -> set[int]:
        """The numbers of the shelves that hold the rows."""
        return set(self.blocks[:, 0].tolist())

    def _in_shelf(self, shelf: int, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the attributes of the blocks that hold some rows of one shelf."""
        outline = self._store.outline(shelf, self._tolerant)
        edges = outline.edges + self._store.starts[shelf]
        low, high = edges.searchsorted(positions[[0, -1]], side="right")
        counts = np.diff(positions.searchsorted(edges[low - 1 : high + 1]))
        used = np.flatnonzero(counts) + (low - 1)
        return (
            np.column_stack([np.full(len(used), shelf), used]),
            counts[counts > 0],
            edges[used],
            edges[used + 1] - edges[used],
            outline.sizes[used],
            np.full(len(used), outline.damage is not None),
            outline.structures[used],
            outline.mixed[used],
        )

    def structures(self) -> np.ndarray:
        """Returns a number for each place that ascends with the length and the structure."""
        # A block of one structure has one key, and any other block a key for each of its places.
        counts = np.where(self._mixed, self.counts, 1)
        keys = self._structures.repeat(counts)
        if len(mixed := np.flatnonzero(self._mixed)):
            keys[expand_ranges(boundaries(counts)[mixed], counts[mixed])] = self._keys_in(mixed)
        changes = np.append(True, keys[1:] != keys[:-1])
        # With `return_index`, numpy uses a stable sort, which is quick for keys that are in order.
        distinct, _, labels = np.unique(keys[changes], return_index=True, return_inverse=True)
        labels = labels.astype(np.min_scalar_type(len(distinct)))[changes.cumsum() - 1]
        return labels.repeat(np.where(self._mixed, 1, self.counts).repeat(counts))

    def _keys_in(self, blocks: np.ndarray) -> np.ndarray:
        """Returns the structure of each place in some blocks, from memory if the store has kept
        all of them, and otherwise from disk."""
        store, counts, starts = self._store, self.counts[blocks], self.starts[blocks]
        places = expand_ranges(boundaries(self.counts)[blocks], counts)
        within = self.positions[places] - starts.repeat(counts)
        with store.lock:
            if (pool := store.pool) is not None and (firsts := pool.find(starts)).min() >= 0:
                cells = pool.take(columns.STRUCTURE, firsts.repeat(counts) + within)
                if cells is not None:
                    return np.frombuffer(cells.data, STRUCTURE_KEY)
        keys = np.frombuffer(b"".join(map(self._read_keys, blocks.tolist())), STRUCTURE_KEY)
        return keys[boundaries(self.lengths[blocks])[:-1].repeat(counts) + within]

    def _read_keys(self, block: int) -> memoryview | bytes:
        """Returns a block's STRUCTURE column. If that is damaged, all rows get the first one's."""
        with ignoring_damage(self._tolerant):  # It is reported when the rows are read.
            shelf, number = self.blocks[block].tolist()
            return self._store.shelves[shelf].block(number, True).decode(columns.STRUCTURE).data
        return self._structures[block : block + 1].tobytes() * self.lengths.item(block)


@dataclass(frozen=True, eq=False)
class Fill:
    """One filling of the shuffle buffer: rows that are read into memory together, and the batches
    that are made of them.

    Attributes:
        indices: The index in the dataset, or in the store of a stream, of each of `places`.
        places, edges: Batch i has the rows at `places[edges[i] : edges[i + 1]]`.
        reread: Makes a batch from its indices in the slow way, which reports or skips damage.
        is_sparse: Whether the rows are only a few of each block's, so that it is quicker to read
            each batch by itself than to hold all the blocks.
    """

    extent: Extent
    indices: np.ndarray
    places: np.ndarray
    edges: list[int]
    reread: Callable[[list[int]], Batch]
    is_sparse: bool = False

    def __len__(self) -> int:
        return len(self.edges) - 1

    def places_of(self, batch: int) -> np.ndarray:
        """Returns the places in the extent of one batch's rows."""
        return self.places[self.edges[batch] : self.edges[batch + 1]]

    def indices_of(self, batch: int) -> list[int]:
        """Returns the indices of one batch's traces."""
        return self.indices[self.edges[batch] : self.edges[batch + 1]].tolist()


#: The fills in order, each with the numbers of its batches that are wanted. A last fill of which
#: none is wanted is worth reading ahead for the next epoch.
ReadingPlan = Iterator[tuple[Fill, range]]
