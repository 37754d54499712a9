"""A stream's shuffle buffer: some traces, sorted by structure and dealt into batches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.loading.batch.batch import Batch
from tracestore.loading.damage import DamagePolicy, scattered
from tracestore.loading.sampling.order import EpochPlan, Options
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.shelf.reader import Shelf
from tracestore.storage.store import Blocks, Store, ignoring_damage

_KEY = np.dtype(f"S{columns.STRUCTURE_FIELDS.itemsize}")


class ShuffleBuffer:
    """Reads the traces' keys at once, and each block of data when a batch first needs it.

    So a worker, which makes only every n-th batch, doesn't read large traces that it won't use.
    """

    def __init__(
        self,
        store: Store,
        parts: Sequence[tuple[int, np.ndarray]],
        policy: DamagePolicy,
        options: Options,
        key: tuple[int, ...],
        steps: int,
    ) -> None:
        self._store, self._policy = store, policy
        self._blocks: Blocks = {}
        self.shelves = {number for number, _ in parts}
        #: The shelves of which it isn't known what index, and so what part, each row belongs to.
        self._unordered: list[int] = []
        found = [self._describe(number, rows) for number, rows in parts]
        positions, indices, keys = map(np.concatenate, zip(*found))
        line = np.argsort(keys, kind="stable")
        if (copies := _copy_numbers(positions)).any():
            line = line[np.argsort(copies[line], kind="stable")]
        self._positions, self._indices = positions[line], indices[line]
        self._source_starts = np.array(store.source_starts)
        chunks = EpochPlan(len(line), 1, options, key, steps).chunks(0, 0)
        self._batches = [
            places[start:stop]
            for places, edges in chunks
            for start, stop in zip(edges.tolist(), edges[1:].tolist())
        ]

    def __len__(self) -> int:
        return len(self._batches)

    def batch(self, number: int, elsewhere: Iterable[int]) -> Batch:
        """`elsewhere` has the indices of traces that may stand in, if the whole buffer is lost."""
        places, skipped = self._batches[number], 0
        indices = self._indices[places]
        try:
            rows = self._read(places)
        except CorruptDatasetError:
            if not self._policy.tolerant:
                raise
            nearby = map(self._indices.item, scattered(int(places[0]), len(self._indices)))
            rows, kept, skipped = self._policy.salvage(
                self._read_indices, indices.tolist(), chain(nearby, elsewhere)
            )
            indices = np.array(kept)
        sources = self._source_starts.searchsorted(indices, side="right") - 1
        return Batch(rows, indices - self._source_starts[sources], sources, skipped)

    def _read_indices(self, indices: list[int]) -> Rows:
        return self._store.read(self._store.positions(indices), self._blocks)

    def _read(self, places: np.ndarray) -> Rows:
        store, positions = self._store, self._positions[places].tolist()
        for number in self._unordered:
            if any(store.starts[number] <= at < store.starts[number + 1] for at in positions):
                _ = store.shelves[number].order  # Raises the damage, for the policy to see.
        return store.read(positions, self._blocks)

    def _describe(self, number: int, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """The positions, indices and structures of some rows of a shelf."""
        shelf, base = self._store.shelves[number], self._store.starts[number]
        rows = np.sort(rows).astype(np.int64)
        indices, keys = rows, np.zeros(len(rows), _KEY)
        try:
            self._fill_keys(shelf, rows, keys)
            if shelf.order is not None:
                indices = np.empty(len(shelf.order), np.int64)
                indices[shelf.order] = np.arange(len(indices))
                indices = indices[rows]
        except CorruptDatasetError:
            if not self._policy.tolerant:
                raise
            self._unordered.append(number)
        return rows + base, indices + base, keys

    def _fill_keys(self, shelf: Shelf, rows: np.ndarray, keys: np.ndarray) -> None:
        edges = np.r_[0, rows.searchsorted(np.asarray(shelf.index.ends, np.int64))]
        for block in np.flatnonzero(np.diff(edges)).tolist():
            with ignoring_damage(self._policy.tolerant):
                own, found = (
                    slice(edges[block], edges[block + 1]),
                    shelf.rows(block, keys_only=True),
                )
                structures = found.array(columns.STRUCTURE, _KEY, found.count)
                keys[own] = structures[rows[own] - shelf.span(block)[0]]


def _copy_numbers(positions: np.ndarray) -> np.ndarray:
    """How often each position came before. In the endless mode a small source fills a buffer
    several times over, and sorting would put the copies of a trace into one batch."""
    order = np.argsort(positions, kind="stable")
    ascending, numbers = positions[order], np.zeros(len(positions), np.int64)
    if (ascending[1:] == ascending[:-1]).any():
        numbers[order] = np.arange(len(order)) - ascending.searchsorted(ascending)
    return numbers
