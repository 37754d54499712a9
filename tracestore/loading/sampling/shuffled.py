"""One rank's epoch over a stored dataset in the default order, as indices or as batches."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.loading.batch.batch import Batch
from tracestore.loading.buffer import Buffer, Fill
from tracestore.loading.sampling.order import Options
from tracestore.loading.sampling.passes import Position
from tracestore.loading.sampling.shuffle import BlockLine, ShufflePlan
from tracestore.loading.stored import StoredTraces
from tracestore.storage.block_cache import BUFFER_SHARE


def block_line(source: StoredTraces) -> BlockLine:
    """Reads every shelf's index, but no block."""
    store, tolerant = source.store, source.policy.tolerant
    outlines = [store.outline(number, tolerant) for number in range(len(store.shelves))]
    edges = [each.edges[:-1] + base for each, base in zip(outlines, store.starts)]
    starts, sizes, structures, mixed = map(
        np.concatenate,
        (edges, *zip(*((each.sizes, each.structures, each.mixed) for each in outlines))),
    )
    counts, order = np.diff(starts, append=store.count), structures.argsort(kind="stable")
    alike = bool((structures == structures[0]).all() and not mixed.any())
    stored = sum(shelf.entry.size for shelf in store.shelves) // len(starts)
    line = BlockLine(None, starts[order], counts[order], sizes[order], alike, stored)
    positions = source.positions()
    return line if positions is None else line.keeping(positions)


def lost_shelves(source: StoredTraces) -> list[int]:
    """The shelves that no longer tell where their blocks lie, on which the order depends."""
    if not source.policy.tolerant:
        return []
    store = source.store
    return [number for number in range(len(store.shelves)) if store.outline(number, True).damage]


class ShuffledEpoch:
    """The rest of an epoch from a position on. After each resize, what is left is dealt afresh."""

    def __init__(
        self, source: StoredTraces, line: BlockLine, options: Options, seed: int, position: Position
    ) -> None:
        self._source, self._rank, self._first = source, position.rank, position.step
        room = max(int(source.store.cache.limit * BUFFER_SHARE), 1)
        for number, (size, steps) in enumerate((*position.resizes, (position.world_size, 0))):
            self._plan = ShufflePlan(line, size, options, room, (seed, position.epoch, number))
            if steps:
                line = line.keeping(np.flatnonzero(self._left_after(size, steps)))
        self.steps = self._plan.steps

    def index_lists(self) -> Iterator[list[int]]:
        for fill, buffer in self._buffers():
            yield from (indices.tolist() for _, indices in self._steps(fill, buffer))

    def fills(self) -> Iterator[Fill]:
        for fill, buffer in self._buffers():
            yield Fill(buffer, partial(self._batches, fill, buffer))

    def _buffers(self) -> Iterator[tuple[int, Buffer]]:
        edges = self._plan.edges
        for fill in range(int(edges.searchsorted(self._first, side="right")) - 1, len(edges) - 1):
            yield fill, self._buffer(*self._plan.members(fill, [self._rank]))

    def _buffer(self, members: np.ndarray) -> Buffer:
        source = self._source
        return Buffer(source.store, self._plan.positions(members), source.policy.tolerant)

    def _steps(self, fill: int, buffer: Buffer) -> Iterator[tuple[int, np.ndarray]]:
        """The number in the buffer of each batch that is to come, and its indices."""
        source = self._source
        places, edges = self._plan.batches(fill, self._rank, buffer.structures())
        buffer.arrange(places, edges)
        indices = source.store.indices(buffer.positions, source.policy.tolerant)
        indices, ends = source.own_indices(indices).take(places), edges.tolist()
        for number in range(max(self._first - int(self._plan.edges[fill]), 0), len(ends) - 1):
            yield number, indices[ends[number] : ends[number + 1]].copy()

    def _batches(self, fill: int, buffer: Buffer) -> Iterator[Batch]:
        for number, indices in self._steps(fill, buffer):
            try:
                batch = Batch(buffer.rows(number), indices)
            except CorruptDatasetError:
                if not self._source.policy.tolerant:
                    raise
                batch = self._source.batch(indices.tolist(), buffer.cache)
            yield batch

    def _left_after(self, world_size: int, steps: int) -> np.ndarray:
        """A mask of the traces that no rank has had after some steps."""
        plan, left = self._plan, np.ones(self._plan.count, bool)
        for fill in np.flatnonzero(plan.edges[:-1] < steps).tolist():
            for rank, members in enumerate(plan.members(fill, range(world_size))):
                if plan.edges[fill + 1] > steps or plan.edges[fill + 1] == plan.steps:
                    places, edges = plan.batches(fill, rank, self._buffer(members).structures())
                    members = members[places[: edges[: steps - plan.edges[fill] + 1][-1]]]
                left[members] = False
        return left
