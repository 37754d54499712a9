"""The shelves of one or more datasets as a single sequence of rows.

A trace has an *index*, its place in the order of writing, and a *position*, its place on disk.
The two differ only within a shelf, and not at all in a sorted dataset.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np

from tracestore.arguments import byte_size
from tracestore.errors import CorruptDatasetError
from tracestore.storage import checksummed_json
from tracestore.storage.block_cache import DEFAULT_MEMORY_LIMIT, BlockCache
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.gathering import Pool
from tracestore.storage.columnar.rows import Piece, Rows
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.fork_lock import fork_lock
from tracestore.storage.manifest.snapshot import Snapshot
from tracestore.storage.outline import Outline, outline_of
from tracestore.storage.shelf.connections import DEFAULT_OPEN, Connections
from tracestore.storage.shelf.reader import Shelf

#: From so many positions on, array operations are quicker than a loop.
_MANY = 32


class Store:
    """Reads rows from the shelves of some snapshots.

    Pickling sends only the snapshots and the options, so no open file or index travels to a worker.

    Attributes:
        starts: The position at which each shelf starts, and at which the last one ends.
        source_starts: The position at which each snapshot starts, and at which the last one ends.
        stored_bytes: The size of all the shelves on disk.
        cache: The blocks that were read by index. Its `limit` is the user's `memory_limit`.
        pool: The blocks that loaders have read, if the whole store fits in memory.
        may_fit: False once the store is known not to fit.
        lock: Is held by a loader while it plans, reads or makes batches.
    """

    def __init__(
        self,
        snapshots: Sequence[Snapshot],
        max_open: int = DEFAULT_OPEN,
        hidden: frozenset[str] = frozenset(),
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
    ) -> None:
        self.snapshots = tuple(snapshots)
        self.location = ", ".join(snapshot.folder.location() for snapshot in snapshots)
        texts = sorted(frozenset().union(*(snapshot.sites for snapshot in snapshots)))
        self.site_table = SiteTable(texts, self.location, hidden)
        self.connections = Connections(max_open)
        self.cache = BlockCache(byte_size("memory_limit", memory_limit))
        self.pool: Pool | None = None
        self.may_fit, self.lock = True, fork_lock()
        self._outlines: dict[int, Outline] = {}
        #: The shelves that are known to lie in the order of writing.
        self._in_order: set[int] = set()
        self.shelves = [
            Shelf(snapshot.folder, entry, self.connections, self.site_table)
            for snapshot in snapshots
            for entry in snapshot.shelves
        ]
        self.starts = [0, *accumulate(shelf.entry.count for shelf in self.shelves)]
        counts = (sum(entry.count for entry in snapshot.shelves) for snapshot in snapshots)
        self.source_starts = [0, *accumulate(counts)]
        self.count = self.starts[-1]
        self.stored_bytes = sum(shelf.entry.size for shelf in self.shelves)
        self.is_sorted = len(snapshots) == 1 and snapshots[0].is_sorted

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.connections.capacity, self.site_table.hidden, self.cache.limit
        return Store, (self.snapshots, *options)

    def close(self) -> None:
        """Closes the files and empties the cache. Reading opens them again."""
        self.connections.close()
        self.cache.clear()
        self.pool = None

    def outline(self, number: int, tolerant: bool) -> Outline:
        """Returns the outline of a shelf. If `tolerant`, a shelf with a damaged index gets a
        made-up one."""
        outline = self._outlines.get(number)
        if outline is None or (outline.damage and not tolerant):
            outline = self._outlines[number] = outline_of(self.shelves[number], tolerant)
        return outline

    def release(self, number: int) -> None:
        """Frees the index, the order and the outline of a shelf. They are read again when
        needed."""
        self.shelves[number].release()
        self._outlines.pop(number, None)

    def by_shelf(self, ascending: np.ndarray) -> Iterator[tuple[int, slice]]:
        """Yields the number of each shelf that some positions or indices are in, with its slice of
        them."""
        edges = ascending.searchsorted(np.array(self.starts, ascending.dtype))
        for number in np.flatnonzero(np.diff(edges)).tolist():
            yield number, slice(edges[number], edges[number + 1])

    @property
    def fingerprint(self) -> str:
        """A digest of the content and its order, which doesn't depend on where the files are."""
        return checksummed_json.digest([shelf.entry.checksum for shelf in self.shelves])

    def positions(self, indices: list[int]) -> list[int]:
        """Returns the positions of the traces at some indices, in any order."""
        if self.is_sorted or len(self._in_order) == len(self.shelves):
            return indices
        starts, shelves, positions = self.starts, self.shelves, []
        for index in indices:
            number = bisect_right(starts, index) - 1
            order, base = shelves[number].order, starts[number]
            if order is None:
                self._in_order.add(number)
            positions.append(index if order is None else base + order.item(index - base))
        return positions

    def indices(self, positions: np.ndarray, tolerant: bool) -> np.ndarray:
        """Returns the indices of the traces at some ascending positions."""
        return self._permuted(positions, attrgetter("indices"), tolerant)

    def locate(self, indices: np.ndarray, tolerant: bool) -> np.ndarray:
        """Returns the positions of the traces at some ascending indices."""
        return self._permuted(indices, attrgetter("order"), tolerant)

    def _permuted(
        self, ascending: np.ndarray, permutation_of: Callable[[Shelf], Any], tolerant: bool
    ) -> np.ndarray:
        """Maps numbers through a permutation within each shelf. The result may be the argument."""
        if self.is_sorted:
            return ascending
        result = ascending.copy()
        for number, own in self.by_shelf(ascending):
            if not self.outline(number, tolerant).damage:
                permutation, base = permutation_of(self.shelves[number]), self.starts[number]
                if permutation is not None:
                    result[own] = permutation[ascending[own] - base].astype(np.int64) + base
        return result

    def read(self, positions: list[int], cache: BlockCache | None = None) -> Rows:
        """Returns the rows at some positions. Each block is read once, or found in the cache."""
        scattered = len(positions) >= _MANY and positions[1] - positions[0] != 1
        if cache is not None and scattered and (found := cache.find(positions)) is not None:
            return Rows(found, len(positions), self.site_table)
        blocks = BlockCache(sys.maxsize) if cache is None else cache
        starts = self.starts
        pieces: list[Piece] = []
        low = high = 0
        for start, stop in _spans(positions):
            while start < stop:
                if not low <= start < high:
                    number = bisect_right(starts, start) - 1
                    shelf, base = self.shelves[number], starts[number]
                    ends = shelf.index.ends
                    at = bisect_right(ends, start - base)
                    low, high = base + (ends[at - 1] if at else 0), base + ends[at]
                    if (block := blocks.get(low)) is None:
                        blocks.add(low, block := shelf.block(at), shelf.index.sizes[at])
                assert block is not None
                end = stop if stop < high else high
                pieces.append((block, start - low, end - low))
                start = end
        return Rows(pieces, len(positions), self.site_table)

    def key_column(self, column: int, tolerant: bool = False) -> Iterator[np.ndarray]:
        """Yields each shelf's STRUCTURE or IDENTITY column, in the order of writing.

        If tolerant, damaged keys come as zeros: reading those traces will report the damage.
        """
        fields = (columns.STRUCTURE_FIELDS, columns.IDENTITY_FIELDS)[column]
        for number, shelf in enumerate(self.shelves):
            self.prefetch(range(number + 1, min(number + 3, len(self.shelves))))
            keys = np.zeros(shelf.entry.count, f"V{fields.itemsize}")
            with ignoring_damage(tolerant):
                for at in range(len(shelf.index.ends)):
                    with ignoring_damage(tolerant):
                        start, stop = shelf.span(at)
                        rows = shelf.rows(at, keys_only=True)
                        keys[start:stop] = rows.array(column, keys.dtype, rows.count)
                if shelf.order is not None:
                    keys = keys[shelf.order]
            yield keys.view(fields)

    def prefetch(self, numbers: Sequence[int]) -> None:
        """Tells remote folders which shelves come next."""
        for snapshot in self.snapshots:
            shelves = (self.shelves[number] for number in numbers)
            if entries := [shelf.entry for shelf in shelves if shelf.folder is snapshot.folder]:
                snapshot.folder.prefetch(entries)


def ignoring_damage(tolerant: bool) -> suppress:
    """Returns a context that suppresses CorruptDatasetError if `tolerant`, and otherwise
    nothing."""
    return suppress(*[CorruptDatasetError] * tolerant)


def _spans(positions: list[int]) -> list[tuple[int, int]]:
    """Returns each run of consecutive positions as (start, stop)."""
    if not positions:
        return []
    start = stop = positions[0]
    end = start + len(positions)
    if positions[-1] == end - 1 and positions == list(range(start, end)):
        return [(start, end)]
    spans = []
    for position in positions:
        if position != stop:
            spans.append((start, stop))
            start = position
        stop = position + 1
    spans.append((start, stop))
    return spans
