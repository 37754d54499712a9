"""Which traces fill a stream's buffer, as a pure function of the seed, the epoch and the rank.

In each *pass* over some shelves they are put in random order, end to end, and every rank takes one
share of that line. It reads a few of its shelves side by side, each by blocks in random order,
because a shelf's own order is by structure.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tracestore.loading.sampling.order import generator
from tracestore.storage.columnar.columns import boundaries, expand_ranges
from tracestore.storage.store import Store, ignoring_damage

_SHELF_ORDER, _BLOCK_ORDER = range(2)


def apportion(count: int, weights: Sequence[int]) -> list[int]:
    """Splits a count in proportion. No part shrinks as the count grows."""
    parts, total = [], sum(weights)
    for weight in weights:
        parts.append(count * weight // total if total else 0)
        count, total = count - parts[-1], total - weight
    return parts


@dataclass(frozen=True)
class ShelfSlice:
    """A shelf of the store, with the indices in it that are streamed; None for all."""

    shelf: int
    count: int
    indices: np.ndarray | None


class ShelfSchedule:
    """One rank's endless sequence of passes over some shelves.

    Args:
        share: Where the rank's share lies in each pass.
    """

    def __init__(
        self,
        store: Store,
        members: list[ShelfSlice],
        share: range,
        key: tuple[int, ...],
        interleave: int,
        tolerant: bool,
    ) -> None:
        self._store, self._members, self._share = store, members, share
        self._key, self._interleave, self._tolerant = key, interleave, tolerant
        self._groups = lru_cache(2)(self._find_groups)
        self._sequence = lru_cache(2 * interleave)(self._find_sequence)

    def __len__(self) -> int:
        return len(self._share)

    def take(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """A part of the sequence, as shelves and rows on disk."""
        while start < stop:
            number, at = divmod(start, len(self._share))
            groups, edges = self._groups(number)
            which = int(edges.searchsorted(at, side="right")) - 1
            low = at - int(edges[which])
            high = min(low + stop - start, int(edges[which + 1] - edges[which]))
            ahead = [piece for group in groups[which : which + 2] for piece in group]
            self._store.prefetch([self._members[member].shelf for member, _ in ahead])
            sizes = [len(span) for _, span in groups[which]]
            bounds = zip(apportion(low, sizes), apportion(high, sizes))
            for (member, span), (a, b) in zip(groups[which], bounds):
                if a < b:
                    rows = self._sequence(number, member)[span.start + a : span.start + b]
                    yield self._members[member].shelf, rows
            start += high - low

    def _find_groups(self, number: int) -> tuple[list[list[tuple[int, range]]], np.ndarray]:
        order = generator(*self._key, _SHELF_ORDER, number).permutation(len(self._members)).tolist()
        edges = boundaries(np.array([self._members[member].count for member in order])).tolist()
        spans = (
            range(max(self._share.start - low, 0), min(self._share.stop, high) - low)
            for low, high in itertools.pairwise(edges)
        )
        pieces = [(member, span) for member, span in zip(order, spans) if span]
        count = -(-len(pieces) // self._interleave)
        cuts = [len(pieces) * group // count for group in range(count + 1)]
        groups = [pieces[a:b] for a, b in itertools.pairwise(cuts)]
        return groups, boundaries(np.array([sum(len(span) for _, span in g) for g in groups]))

    def _find_sequence(self, number: int, which: int) -> np.ndarray:
        """A shelf's rows in one pass. Every rank that shares the shelf finds the same."""
        member = self._members[which]
        shelf = self._store.shelves[member.shelf]
        random = generator(*self._key, _BLOCK_ORDER, number, which)
        rows = np.arange(member.count) if member.indices is None else member.indices
        with ignoring_damage(self._tolerant):
            if member.indices is not None and shelf.order is not None:
                rows = np.sort(shelf.order[rows])
            edges = np.r_[0, rows.searchsorted(np.asarray(shelf.index.ends, np.int64))]
            blocks = random.permutation(len(edges) - 1)
            rows = rows[expand_ranges(edges[blocks], np.diff(edges)[blocks])]
        # Turned, so that where a share ends and what drop_last drops change even within a block.
        return np.roll(rows, random.integers(len(rows))).astype(np.uint32)
