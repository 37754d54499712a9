"""The default order of an epoch, which shuffles in two levels. It is a pure function of the
dataset's blocks, the options and a key.

1. The blocks lie on a line, in structure order. An epoch has as many *fills* as it takes for each
   rank's blocks to fit in its buffer. A fill has blocks from all over the line, and neighbours
   among them go to different ranks, so every buffer is a small likeness of the whole dataset.
2. A buffer's rows are sorted by structure, at random within a structure. A batch takes `mix`
   stretches of that order, from the same points on every rank, so ranks get traces of like length.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracestore.loading.sampling.order import (
    Options,
    arrange,
    count_steps,
    generator,
    window_sizes,
)
from tracestore.storage.columnar.columns import boundaries, expand_ranges

_FILLS, _RANKS, _WINDOWS, _ROWS = range(4)
# If a buffer would have fewer blocks than the first number, ranks share them, and it has the second
# number of shorter stretches. Unlike lengths take more to balance than values take to mix.
_FEWEST_IF_ALIKE, _FEWEST_IF_UNLIKE = (16, 16), (32, 128)
#: Neighbours on disk share SQLite's pages, so a stretch should have about so many stored bytes.
_STRETCH_BYTES = 48_000


@dataclass(frozen=True)
class BlockLine:
    """The blocks that hold some traces, in structure order.

    Attributes:
        positions: Those of the traces, ascending; None for a whole store.
        starts, counts: Each block's traces, as a range of `positions`.
        sizes: Each block's decoded bytes.
        alike: Whether all traces have one structure.
        stored: The mean bytes of a block on disk.
    """

    positions: np.ndarray | None
    starts: np.ndarray
    counts: np.ndarray
    sizes: np.ndarray
    alike: bool
    stored: int

    def keeping(self, kept: np.ndarray) -> BlockLine:
        """Returns the line of only some traces, given as ascending indices into `positions`."""
        edges = np.array([self.starts, self.starts + self.counts], kept.dtype)
        starts, stops = kept.searchsorted(edges)
        counts = stops - starts
        used, positions = counts > 0, kept if self.positions is None else self.positions[kept]
        blocks = {"starts": starts[used], "counts": counts[used], "sizes": self.sizes[used]}
        return replace(self, positions=positions, **blocks)  # type: ignore[arg-type]


class ShufflePlan:
    """Which traces are in each rank's buffer at each step.

    Attributes:
        edges: The step at which each fill starts, and at which the last one ends.
    """

    def __init__(
        self,
        line: BlockLine,
        world_size: int,
        options: Options,
        buffer_bytes: int,
        key: tuple[int, ...],
    ) -> None:
        self._line, self._world_size, self._options, self._key = line, world_size, options, key
        self.count = count = int(line.counts.sum())
        size = options.batch_size
        self.steps = steps = count_steps(count, world_size, size, options.drop_last)
        fills = min(max(-(-int(line.sizes.sum()) // (world_size * buffer_bytes)), 1), steps)
        self.edges = np.arange(fills + 1) * steps // max(fills, 1)
        kept = min(count, steps * world_size * size)
        self._totals = window_sizes(kept, steps, world_size, size, 1).reshape(-1)
        self._dropped = count - kept

        fewest, wanted = _FEWEST_IF_ALIKE if line.alike else _FEWEST_IF_UNLIKE
        buffers, blocks = max(fills, 1) * world_size, max(len(line.counts), 1)
        pieces = -(-wanted * buffers // blocks) if blocks < fewest * buffers else 1
        starts, counts = _joined(line, run_length(line.stored, blocks // (2 * wanted * buffers)))
        cuts = counts[:, None] * np.arange(pieces + 1) // pieces
        counts = np.diff(cuts)
        self._starts = (starts[:, None] + cuts[:, :-1])[counts > 0]
        self._counts = counts[counts > 0]
        self._order = spread(len(self._counts), generator(*key, _FILLS))
        self._order_edges = boundaries(self._counts[self._order])
        self._fill_edges = boundaries(self._totals)[self.edges]
        self._fill_edges[-1] = count  # The last fill also has the traces that are to be dropped.

    def members(self, fill: int, ranks: Iterable[int]) -> Iterator[np.ndarray]:
        """Yields the traces in each rank's buffer, as ascending indices into the line's
        positions."""
        world = self._world_size
        chosen, skips, counts = _cut(self._order_edges, *self._fill_edges[fill : fill + 2])
        stretches = self._order[chosen]
        # Dealing starts and ends in the middle of the line, where a stretch more or less matters
        # least to a rank's lengths and values.
        along = np.roll(stretches.argsort(), len(stretches) // world // 2 * world)
        starts, counts = (self._starts[stretches] + skips)[along], counts[along]
        by_rank = _assign_ranks(counts, world, generator(*self._key, _RANKS, fill)).argsort(
            kind="stable"
        )
        starts, edges = starts[by_rank], boundaries(counts[by_rank])
        # A rank needs an exact number of traces, so its share is cut to size from its neighbours'.
        each, extra = np.divmod(self._step_totals(fill), world)
        for rank in ranks:
            ends = (each.sum() * r + np.minimum(extra, r).sum() for r in (rank, rank + 1))
            chosen, skips, counts = _cut(edges, *ends)
            ascending = (firsts := starts[chosen] + skips).argsort()
            yield expand_ranges(firsts[ascending], counts[ascending])

    def positions(self, members: np.ndarray) -> np.ndarray:
        """Returns the positions in the store of a result of `members`."""
        known = self._line.positions
        return members if known is None else known[members].astype(np.int64)

    def batches(self, fill: int, rank: int, structures: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the places in a rank's buffer, batch after batch, and the edges of the
        batches."""
        each, extra = np.divmod(self._totals[slice(*self.edges[fill : fill + 2])], self._world_size)
        sizes = each.astype(np.int64) + (rank < extra)
        return deal(structures, sizes, self._options, (*self._key, fill), rank), boundaries(sizes)

    def _step_totals(self, fill: int) -> np.ndarray:
        """Returns how many traces all ranks take in each step of a fill, and last how many it
        drops."""
        totals = self._totals[slice(*self.edges[fill : fill + 2])].astype(np.int64)
        return np.append(totals, self._dropped if fill == len(self.edges) - 2 else 0)


def deal(
    structures: np.ndarray, sizes: np.ndarray, options: Options, key: tuple[int, ...], rank: int
) -> np.ndarray:
    """Returns a buffer's rows in the order of batches of these sizes. Rows that are left over are
    dropped."""
    count = int(sizes.sum())
    line = generator(*key, _ROWS, rank).permutation(len(structures))[:count]
    if structures.min() == structures.max():
        return line
    line = line[structures[line].argsort(kind="stable")]
    random, mix = generator(*key, _WINDOWS), min(options.mix, options.batch_size)
    windows = sizes[:, None] // mix + (np.arange(mix) < sizes[:, None] % mix)
    by_place = arrange(windows.size, options, random)
    starts = np.empty(windows.size, np.int64)
    starts[by_place] = boundaries(windows.reshape(-1)[by_place])[:-1]
    # The cuts move each time. In order, so that stretches of one structure lie side by side.
    starts = (starts.reshape(windows.shape) + int(random.random() * count)) % count
    order = starts.argsort(axis=1, kind="stable")
    starts, windows = (np.take_along_axis(a, order, 1).reshape(-1) for a in (starts, windows))
    return line.take(expand_ranges(starts, windows), mode="wrap")


def spread(count: int, random: np.random.Generator) -> np.ndarray:
    """Returns a random order of `range(count)` in which every run of items is spread evenly over
    the range.

    The two halves of the range take turns, as do the halves of each half, and so on down. A coin
    decides which goes first. For a power of two, that is van der Corput's sequence with Owen's
    scrambling.
    """
    places, sizes = np.arange(count), np.full(count, count)
    firsts, turns = np.zeros(count, np.int64), np.zeros(count, np.int64)
    for level in range(max(count - 1, 0).bit_length()):
        lower_leads = random.integers(2, size=count)[firsts]
        lower = (sizes + lower_leads) // 2  # The half that goes first gets the odd item.
        in_upper = places - firsts >= lower
        turns |= (in_upper == lower_leads).astype(np.int64) << level
        firsts, sizes = firsts + in_upper * lower, np.where(in_upper, sizes - lower, lower)
    return turns.argsort()


def run_length(stored: int, most: int) -> int:
    """Returns how many neighbouring blocks to read together, up to `most`, if each takes `stored`
    bytes on disk."""
    return max(min(_STRETCH_BYTES // max(stored, 1), most), 1)


def _joined(line: BlockLine, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and counts of runs of up to `length` blocks that are neighbours on
    disk."""
    if length == 1:
        return line.starts, line.counts
    begins = np.append(True, line.starts[1:] != (line.starts + line.counts)[:-1])
    begins[::length] = True
    return line.starts[begins], np.add.reduceat(line.counts, np.flatnonzero(begins))


def _assign_ranks(counts: np.ndarray, world_size: int, random: np.random.Generator) -> np.ndarray:
    """Returns a rank for each stretch.

    Each run of `world_size` neighbours is spread over all the ranks. That happens at random, but
    larger stretches tend to go to ranks that have had fewer traces, so that the ranks keep level.
    """
    ranks, loads = np.zeros(len(counts), np.int64), np.zeros(world_size)
    if world_size == 1:
        return ranks
    for start in range(0, len(counts), world_size):
        run = counts[start : start + world_size]
        neediest = (loads + random.random(world_size) * run.max()).argsort()[: len(run)]
        largest = (-run).argsort(kind="stable")
        ranks[start + largest] = neediest
        loads[neediest] += run[largest]
    return ranks


def _cut(edges: np.ndarray, start: int, stop: int) -> tuple[np.ndarray, ...]:
    """Selects the stretches between two points, from some that lie end to end.

    Returns their numbers, and how many rows of each are skipped and taken.
    """
    chosen = np.arange(edges.searchsorted(start, side="right") - 1, edges.searchsorted(stop))
    lows = np.maximum(edges[chosen], start)
    return chosen, lows - edges[chosen], np.minimum(edges[chosen + 1], stop) - lows
