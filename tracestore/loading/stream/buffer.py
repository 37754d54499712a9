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
from tracestore.loading.sampling.order import EpochPlan, Options, generator, window_sizes
from tracestore.loading.sampling.shuffle import deal
from tracestore.storage.columnar.columns import boundaries, expand_ranges
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store

_WINDOWS, _ROWS = range(2)


class StreamBuffer:
    """
    Args:
        parts: Shelves, each with some of its rows on disk.
        rank: Only for the default order, in which ranks share the key. None keeps neighbours
            together, as an explicit `mix` does.
        cycles: The source and the number of rows of each cycle in the parts, in their order, if
            each source's cycles must come one after another.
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
        cycles: Sequence[tuple[int, int]] = (),
    ) -> None:
        self._cycles = cycles if len(cycles) > 1 else ()
        self._store, self._policy, self._steps = store, policy, steps
        self._options, self._key, self._rank = options, key, rank
        positions = np.concatenate(
            [np.sort(rows).astype(np.int64) + store.starts[shelf] for shelf, rows in parts]
        )
        #: The place in the buffer of each row, in the order of the parts.
        self._arrivals = np.empty(0, np.int64)
        if rank is None or self._cycles:
            self._arrivals = np.empty(len(positions), np.int64)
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
        if not self._cycles and (copies := _copy_numbers(positions)).any():
            structures = copies * len(positions) + structures
        size = self._options.batch_size
        sizes = window_sizes(len(positions), self._steps, 1, size, 1).reshape(-1).astype(np.int64)
        if self._cycles:
            places = self._deal_cycles(structures)
        elif self._rank is not None:
            places = deal(structures, sizes, self._options, self._key, self._rank)
        else:
            line = self._arrivals[structures[self._arrivals].argsort(kind="stable")]
            plan = EpochPlan(len(line), 1, self._options, self._key, self._steps)
            places = line[np.concatenate([chunk for chunk, _ in plan.chunks(0, 0)])]
        self.rows.arrange(places, edges := boundaries(sizes))
        return self._store.indices(positions, self._policy.tolerant).take(places), edges.tolist()

    def _deal_cycles(self, structures: np.ndarray) -> np.ndarray:
        """Puts the rows into full batches, so that each source's cycles come one after another.

        The *slots* of the batches are put on a line, window by window in random order. Along that
        line the sources take turns, in the same way on every rank. A source's earliest slots belong
        to its first cycle, and so on. Each cycle's rows fill its slots in order of structure.
        """
        sources, counts = np.array(self._cycles).T
        cycles = np.arange(len(counts), dtype=np.min_scalar_type(len(counts))).repeat(counts)
        slots = self._slots_along_line()
        slot_cycles = cycles
        if sources[0] != sources[-1]:
            totals = np.bincount(sources, counts).astype(np.int64)
            turns = np.concatenate([(np.arange(total) + 0.5) / total for total in totals if total])
            labels = sources.astype(np.min_scalar_type(sources[-1])).repeat(counts)
            slot_sources, slot_cycles = np.empty_like(labels), np.empty_like(cycles)
            slot_sources[slots] = labels[turns.argsort(kind="stable")]
            slot_cycles[slot_sources.argsort(kind="stable")] = cycles
        line = np.arange(len(cycles))
        if self._rank is not None:
            line = generator(*self._key, _ROWS, self._rank).permutation(len(cycles))
        line = line[structures[self._arrivals][line].argsort(kind="stable")]
        line = line[cycles[line].argsort(kind="stable")]
        places = np.empty_like(line)
        places[slots[slot_cycles[slots].argsort(kind="stable")]] = self._arrivals[line]
        return places

    def _slots_along_line(self) -> np.ndarray:
        size, random = self._options.batch_size, generator(*self._key, _WINDOWS)
        mix = min(self._options.mix, size)
        windows = np.tile(size // mix + (np.arange(mix) < size % mix), self._steps)
        # In order within a step, so that stretches of one structure lie side by side.
        by_place = np.sort(random.permutation(len(windows)).reshape(-1, mix)).reshape(-1).argsort()
        slots = expand_ranges(boundaries(windows)[by_place], windows[by_place])
        return np.roll(slots, random.integers(size))  # The cuts move each time.


def _copy_numbers(positions: np.ndarray) -> np.ndarray:
    """How often each position came before. In an endless order before version 3, a small source
    fills a buffer several times over, and sorting would put a trace's copies into one batch."""
    if not (positions[1:] == positions[:-1]).any():
        return np.zeros(1, np.int64)
    return np.arange(len(positions)) - positions.searchsorted(positions)
