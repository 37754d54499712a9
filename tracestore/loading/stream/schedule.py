"""Which traces fill a stream's buffer, as a pure function of the seed, the epoch and the rank.

In each *cycle* through some shelves they are put in random order, end to end, and every rank takes
one share of that line. It reads a few of its shelves side by side, each by blocks in random order,
because a shelf's own order is by structure. In the default order both are *spread*: any run of
shelves comes from all over the dataset, and any run of blocks from all over its shelf.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracestore.loading.sampling.order import generator
from tracestore.loading.sampling.shuffle import run_length, spread
from tracestore.storage.columnar.columns import boundaries, expand_ranges
from tracestore.storage.store import Store, ignoring_damage

_SHELF_ORDER, _BLOCK_ORDER = range(2)
#: In the default order a rank has at least so many shelves, even if it must share them with other
#: ranks, and a buffer so many stretches, even if they must be shorter than a block.
_FEWEST_SHELVES, _FEWEST_STRETCHES = 32, 32

Group = list[tuple[int, range]]


def apportion(count: int, weights: Sequence[int]) -> list[int]:
    """Splits a count in proportion to some weights. No part shrinks as the count grows."""
    parts, total = [], sum(weights)
    for weight in weights:
        parts.append(count * weight // total if total else 0)
        count, total = count - parts[-1], total - weight
    return parts


@dataclass(frozen=True)
class ShelfSlice:
    """The traces that a stream takes from one shelf.

    Attributes:
        shelf: The shelf's number in the store.
        count: How many traces are taken.
        indices: Their indices in the shelf, or None if all are taken.
    """

    shelf: int
    count: int
    indices: np.ndarray | None


@dataclass(frozen=True)
class FixedShare:
    """A rank's share that has the same place in every cycle."""

    span: range

    def locate(self, place: int) -> tuple[int, int, range]:
        """Returns the cycle of a place in the rank's sequence, its place in the share, and the
        share."""
        return *divmod(place, len(self.span)), self.span


@dataclass(frozen=True)
class LevelShare:
    """A rank's share of cycles of `total` traces, if the ranks take turns at the odd traces.

    All ranks then end each cycle within one trace of each other, however many cycles have passed.
    """

    total: int
    rank: int
    world_size: int

    def locate(self, place: int) -> tuple[int, int, range]:
        """Returns the cycle of a place in the rank's sequence, its place in the share, and the
        share."""
        cycle = (place * self.world_size + self.rank) // self.total
        (low, high), (next_low, next_high) = map(self._dealt, (cycle, cycle + 1))
        return cycle, place - (high - low), range(next_low - low, next_high - high)

    def _dealt(self, cycles: int) -> tuple[int, int]:
        """The traces that lower ranks have had in so many cycles, without and with this rank's."""
        each, extra = divmod(cycles * self.total, self.world_size)
        below = each * self.rank + min(extra, self.rank)
        return below, below + each + (self.rank < extra)


class ShelfSchedule:
    """One rank's endless sequence of cycles through some shelves.

    Args:
        share: Where the rank's share lies in each cycle.
        share_size: About how many traces a share has. Ranks must agree on it to agree on the line.
        buffer_size: For the default order, how many of these traces a buffer takes.
    """

    def __init__(
        self,
        store: Store,
        members: list[ShelfSlice],
        share: FixedShare | LevelShare,
        share_size: int,
        key: tuple[int, ...],
        interleave: int,
        tolerant: bool,
        buffer_size: int | None,
    ) -> None:
        self._store, self._members, self._share = store, members, share
        self._key, self._interleave, self._tolerant = key, interleave, tolerant
        self._share_size, self._buffer_size = share_size, buffer_size
        # Only what the latest cycle and group need is kept.
        self._groups: dict[int, tuple[list[Group], np.ndarray]] = {}
        self._sequences: dict[tuple[int, int], np.ndarray] = {}

    def take(self, start: int, stop: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """Yields the traces from `start` to `stop` in the rank's sequence, in pieces. A piece is
        the number of a cycle, the number of a shelf, and rows in that shelf."""
        while start < stop:
            number, at, share = self._share.locate(start)
            self._groups = {number: self._groups.get(number) or self._find_groups(number, share)}
            groups, edges = self._groups[number]
            which = int(edges.searchsorted(at, side="right")) - 1
            low = at - int(edges[which])
            high = min(low + stop - start, int(edges[which + 1] - edges[which]))
            ahead = [piece for group in groups[which : which + 2] for piece in group]
            self._store.prefetch([self._members[member].shelf for member, _ in ahead])
            sizes = [len(span) for _, span in groups[which]]
            bounds = zip(apportion(low, sizes), apportion(high, sizes))
            wanted = ((number, member) for member, _ in groups[which])
            self._sequences = {key: self._sequences[key] for key in self._sequences.keys() & wanted}
            for (member, span), (a, b) in zip(groups[which], bounds):
                if a < b:
                    if (number, member) not in self._sequences:
                        self._sequences[number, member] = self._find_sequence(number, member)
                    rows = self._sequences[number, member][span.start + a : span.start + b]
                    yield number, self._members[member].shelf, rows
            start += high - low

    def _find_groups(self, number: int, share: range) -> tuple[list[Group], np.ndarray]:
        """Returns the groups of shelves that are read side by side in a share of a cycle, and where
        each group starts in the share."""
        counts = np.array([member.count for member in self._members])
        random, rounds = generator(*self._key, _SHELF_ORDER, number), 1
        if self._buffer_size is None:
            order = random.permutation(len(counts))
        else:
            # The line goes round the shelves so often that each share is on enough of them.
            order, fewest = spread(len(counts), random), min(_FEWEST_SHELVES, self._interleave)
            ranks = max(int(counts.sum()) // self._share_size, 1)
            rounds = min(-(-fewest * ranks // len(counts)), ranks)
        cuts = counts[order] * np.arange(rounds + 1)[:, None] // rounds
        edges = boundaries(np.diff(cuts, axis=0).reshape(-1))
        firsts = cuts[:-1].reshape(-1) - edges[:-1]
        lows, highs = (each.clip(share.start, share.stop) for each in (edges[:-1], edges[1:]))
        pieces = [
            (order.item(at % len(order)), range(firsts[at] + lows[at], firsts[at] + highs[at]))
            for at in np.flatnonzero(highs > lows).tolist()
        ]
        count = -(-len(pieces) // self._interleave)
        ends = [len(pieces) * group // count for group in range(count + 1)]
        groups = [pieces[a:b] for a, b in itertools.pairwise(ends)]
        return groups, boundaries(np.array([sum(len(span) for _, span in g) for g in groups]))

    def _find_sequence(self, number: int, which: int) -> np.ndarray:
        """Returns a shelf's rows in the order of one cycle. All ranks that share it get the
        same."""
        member = self._members[which]
        shelf = self._store.shelves[member.shelf]
        random = generator(*self._key, _BLOCK_ORDER, number, which)
        rows = np.arange(member.count) if member.indices is None else member.indices
        with ignoring_damage(self._tolerant):
            if member.indices is not None and shelf.order is not None:
                rows = np.sort(shelf.order[rows])
            edges = np.r_[0, rows.searchsorted(np.asarray(shelf.index.ends, np.int64))]
            if self._buffer_size is None:
                blocks = random.permutation(len(edges) - 1)
            else:
                edges, longest = np.unique(edges), self._buffer_size // _FEWEST_STRETCHES
                stored = shelf.entry.size // len(shelf.index.ends)
                together = run_length(stored, longest // int(np.diff(edges).max()))
                edges = _shortened(np.append(edges[:-1:together], edges[-1]), longest)
                blocks = spread(len(edges) - 1, random)
            rows = rows[expand_ranges(edges[blocks], np.diff(edges)[blocks])]
        # Turned, so that where a share ends and what drop_last drops change even within a block.
        return np.roll(rows, random.integers(len(rows))).astype(np.uint32)


def _shortened(edges: np.ndarray, longest: int) -> np.ndarray:
    """Returns the edges of some stretches after cutting each into equal pieces of at most
    `longest`."""
    counts = np.diff(edges)
    pieces = -(-counts // max(longest, 1))
    numbers = expand_ranges(np.zeros_like(pieces), pieces)
    starts = edges[:-1].repeat(pieces) + counts.repeat(pieces) * numbers // pieces.repeat(pieces)
    return np.append(starts, edges[-1])
