"""A stream's shuffle buffer: some traces, sorted by structure and dealt into batches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.lazy import cached_property
from tracestore.loading.batch.batch import Batch
from tracestore.loading.buffer import Buffer
from tracestore.loading.damage import DamagePolicy, scattered
from tracestore.loading.sampling.order import EpochPlan, Options, window_sizes
from tracestore.loading.sampling.shuffle import deal
from tracestore.storage.columnar.columns import boundaries
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store


class StreamBuffer:
    """
    Args:
        parts: Shelves, each with some of its rows on disk.
        rank: Only for the default order, in which ranks share the key. None keeps neighbours
            together, as an explicit `mix` does.
    """

    def __init__(
        self,
        store: Store,
        parts: Sequence[tuple[int, np.ndarray]],
        policy: DamagePolicy,
        options: Options,
        key: tuple[int, ...],
        rank: int | None,
        steps: int,
    ) -> None:
        self._store, self._policy, self._steps = store, policy, steps
        self._options, self._key, self._rank = options, key, rank
        positions = np.concatenate(
            [np.sort(rows).astype(np.int64) + store.starts[shelf] for shelf, rows in parts]
        )
        #: The place in the buffer of each row, in the order of the parts.
        self._arrivals = np.empty(len(positions), np.int64) if rank is None else None
        if self._arrivals is not None:
            self._arrivals[positions.argsort(kind="stable")] = np.arange(len(positions))
        positions.sort(kind="stable")
        self.rows = Buffer(store, positions, policy.tolerant)

    def __len__(self) -> int:
        return self._steps

    def batch(self, number: int, elsewhere: Iterable[int]) -> Batch:
        """`elsewhere` has the indices of traces that may stand in, if the whole buffer is lost."""
        every, edges = self._batches
        indices, skipped = every[edges[number] : edges[number + 1]], 0
        try:
            rows = self.rows.rows(number)
        except CorruptDatasetError:
            if not self._policy.tolerant:
                raise
            nearby = map(every.item, scattered(edges[number], len(every)))
            rows, kept, skipped = self._policy.salvage(
                self._read_indices, indices.tolist(), chain(nearby, elsewhere)
            )
            indices = np.array(kept)
        if len(self._source_starts) == 2:
            return Batch(rows, indices.copy(), None, skipped)
        sources = self._source_starts.searchsorted(indices, side="right") - 1
        return Batch(rows, indices - self._source_starts[sources], sources, skipped)

    def _read_indices(self, indices: list[int]) -> Rows:
        return self._store.read(self._store.positions(indices), self.rows.cache)

    @cached_property
    def _source_starts(self) -> np.ndarray:
        return np.array(self._store.source_starts)

    @cached_property
    def _batches(self) -> tuple[np.ndarray, list[int]]:
        """The indices in the store, batch after batch, and the edges of the batches."""
        positions, structures = self.rows.positions, self.rows.structures()
        if (copies := _copy_numbers(positions)).any():
            structures = copies * len(positions) + structures
        size = self._options.batch_size
        sizes = window_sizes(len(positions), self._steps, 1, size, 1).reshape(-1).astype(np.int64)
        if self._arrivals is None:
            places = deal(structures, sizes, self._options, self._key, self._rank or 0)
        else:
            line = self._arrivals[structures[self._arrivals].argsort(kind="stable")]
            plan = EpochPlan(len(line), 1, self._options, self._key, self._steps)
            places = line[np.concatenate([chunk for chunk, _ in plan.chunks(0, 0)])]
        self.rows.arrange(places, edges := boundaries(sizes))
        return self._store.indices(positions, self._policy.tolerant).take(places), edges.tolist()


def _copy_numbers(positions: np.ndarray) -> np.ndarray:
    """How often each position came before. In the endless mode a small source fills a buffer
    several times over, and sorting would put the copies of a trace into one batch."""
    if not (positions[1:] == positions[:-1]).any():
        return np.zeros(1, np.int64)
    return np.arange(len(positions)) - positions.searchsorted(positions)
