"""One rank's epoch over a stored dataset in the default order."""

from __future__ import annotations

from bisect import bisect_right
from functools import partial

import numpy as np

from tracestore.loading.reading.plan import Extent, Fill, ReadingPlan
from tracestore.loading.sampling.order import Options
from tracestore.loading.sampling.passes import Position
from tracestore.loading.sampling.shuffle import BlockLine, ShufflePlan
from tracestore.loading.stored import StoredTraces
from tracestore.storage.block_cache import BUFFER_SHARE


def block_line(source: StoredTraces) -> BlockLine:
    """Returns the blocks of some traces in structure order. It reads every shelf's index, but no
    block."""
    store, tolerant = source.store, source.policy.tolerant
    outlines = [store.outline(number, tolerant) for number in range(len(store.shelves))]
    edges = [each.edges[:-1] + base for each, base in zip(outlines, store.starts)]
    starts, sizes, structures, mixed = map(
        np.concatenate,
        (edges, *zip(*((each.sizes, each.structures, each.mixed) for each in outlines))),
    )
    counts, order = np.diff(starts, append=store.count), structures.argsort(kind="stable")
    alike = bool((structures == structures[0]).all() and not mixed.any())
    stored = store.stored_bytes // len(starts)
    line = BlockLine(None, starts[order], counts[order], sizes[order], alike, stored)
    positions = source.positions()
    return line if positions is None else line.keeping(positions)


def lost_shelves(source: StoredTraces) -> list[int]:
    """Returns the shelves whose index is damaged. The order depends on the indexes."""
    if not source.policy.tolerant:
        return []
    store = source.store
    return [number for number in range(len(store.shelves)) if store.outline(number, True).damage]


class ShuffledEpoch:
    """The rest of an epoch from a position on. After each change of the world size, the traces that
    are left are dealt afresh."""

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

    def plan(self) -> ReadingPlan:
        """Yields the remaining fills, each with the numbers of its batches that are still to
        come."""
        edges = self._plan.edges.tolist()
        for number in range(bisect_right(edges, self._first) - 1, len(edges) - 1):
            skipped = max(self._first - edges[number], 0)
            yield self._fill(number), range(skipped, edges[number + 1] - edges[number])

    def _fill(self, number: int) -> Fill:
        source = self._source
        extent = self._extent(*self._plan.members(number, [self._rank]))
        places, edges = self._plan.batches(number, self._rank, extent.structures())
        indices = source.own_indices(source.store.indices(extent.positions, source.policy.tolerant))
        reread = partial(source.batch, cache=source.store.cache)
        return Fill(extent, indices.take(places), places, edges.tolist(), reread)

    def _extent(self, members: np.ndarray) -> Extent:
        source = self._source
        return Extent(source.store, self._plan.positions(members), source.policy.tolerant)

    def _left_after(self, world_size: int, steps: int) -> np.ndarray:
        """Returns a mask of the traces that no rank has had after some steps."""
        plan, left = self._plan, np.ones(self._plan.count, bool)
        for fill in np.flatnonzero(plan.edges[:-1] < steps).tolist():
            for rank, members in enumerate(plan.members(fill, range(world_size))):
                if plan.edges[fill + 1] > steps or plan.edges[fill + 1] == plan.steps:
                    places, edges = plan.batches(fill, rank, self._extent(members).structures())
                    members = members[places[: edges[: steps - plan.edges[fill] + 1][-1]]]
                left[members] = False
        return left
