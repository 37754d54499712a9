"""Deals the traces of a stream's buffer into batches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tracestore.loading.reading.plan import Extent
from tracestore.loading.sampling.order import EpochPlan, Options, generator, window_sizes
from tracestore.loading.sampling.shuffle import deal
from tracestore.storage.columnar.columns import boundaries, expand_ranges
from tracestore.storage.store import Store

_WINDOWS, _ROWS = range(2)


class Dealer:
    """Sorts some traces by structure, and deals them into a number of batches.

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
        tolerant: bool,
        options: Options,
        key: tuple[int, ...],
        rank: int | None,
        steps: int,
        cycles: Sequence[tuple[int, int]] = (),
    ) -> None:
        self._cycles = cycles if len(cycles) > 1 else ()
        self._options, self._key, self._rank, self._steps = options, key, rank, steps
        positions = np.concatenate(
            [np.sort(rows).astype(np.int64) + store.starts[shelf] for shelf, rows in parts]
        )
        #: The place in the buffer of each row, in the order of the parts.
        self._arrivals = np.empty(0, np.int64)
        if rank is None or self._cycles:
            self._arrivals = np.empty(len(positions), np.int64)
            self._arrivals[positions.argsort(kind="stable")] = np.arange(len(positions))
        positions.sort(kind="stable")
        self.extent = Extent(store, positions, tolerant)

    def batches(self) -> tuple[np.ndarray, list[int]]:
        """Returns the places in the extent, batch after batch, and the edges of the batches."""
        positions, structures = self.extent.positions, self.extent.structures()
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
        return places, boundaries(sizes).tolist()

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
    """Returns how often each position came before.

    In an endless order before version 3, a small source fills a buffer several times over, and
    sorting would otherwise put a trace's copies into one batch.
    """
    if not (positions[1:] == positions[:-1]).any():
        return np.zeros(1, np.int64)
    return np.arange(len(positions)) - positions.searchsorted(positions)
