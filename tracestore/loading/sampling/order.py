"""The order of an epoch with an explicit `mix`, as a pure function of its options and a key.

The traces lie on a line, in structure order. The line is cut into *windows*, starting from a point
that moves each epoch. A step takes `mix` windows, and each window has one stretch for every rank,
so at each step all ranks get traces of like length.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracestore.storage.columnar.columns import boundaries, expand_ranges

#: The stretches of like structure in a batch of the default order.
DEFAULT_MIX = 4
_INDICES_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Options:
    """The options of `DistributedTraceBatchSampler` that decide the order."""

    batch_size: int
    mix: int
    drop_last: bool = False
    shuffle_batches: bool = True
    num_buckets: int | None = None
    shuffle_buckets: bool = True


def generator(*key: int) -> np.random.Generator:
    """Returns a random generator that depends on the key alone."""
    # The length is part of the entropy, since SeedSequence takes [1] and [1, 0] for the same.
    return np.random.default_rng(np.random.SeedSequence(key[0], spawn_key=(len(key), *key[1:])))


def count_steps(count: int, world_size: int, batch_size: int, drop_last: bool) -> int:
    """Returns how many steps every rank takes. Raises if some rank would get an empty batch."""
    per_step = world_size * batch_size
    if drop_last:
        return count // per_step
    steps = -(-count // per_step)
    if count < steps * world_size:
        raise ValueError(
            f"{count} traces can't give {world_size} ranks the same number of batches of at most "
            f"{batch_size} unless one is empty or a trace comes twice; "
            "use drop_last=True, fewer ranks or larger batches"
        )
    return steps


def count_epoch_steps(count: int, world_size: int, batch_size: int, drop_last: bool) -> int:
    """Returns the number of steps in a whole epoch, and raises if there is none."""
    if not count:
        raise ValueError("the dataset has no traces")
    if not (steps := count_steps(count, world_size, batch_size, drop_last)):
        raise ValueError(
            f"drop_last would drop all {count} traces: a step takes {world_size * batch_size}"
        )
    return steps


class RemovedRanges:
    """Some ranges that were removed from a line of traces.

    Attributes:
        size: How many traces were removed.
    """

    def __init__(self, starts: np.ndarray, sizes: np.ndarray) -> None:
        order = np.argsort(starts, kind="stable")
        self._removed = boundaries(sizes[order])
        self._starts = starts[order] - self._removed[:-1]
        self.size = int(self._removed[-1])

    def widen(self, places: np.ndarray) -> np.ndarray:
        """Maps places among the remaining traces to places on the whole line."""
        if not self.size:
            return places
        return places + self._removed[self._starts.searchsorted(places, side="right")]


class EpochPlan:
    """The windows of all the steps over a line of `count` traces.

    Args:
        steps: By default as few as there can be; at most one more than that.
    """

    def __init__(
        self,
        count: int,
        world_size: int,
        options: Options,
        key: tuple[int, ...],
        steps: int | None = None,
    ) -> None:
        random, size = generator(*key), options.batch_size
        self.steps = steps or count_steps(count, world_size, size, options.drop_last)
        self._world_size = world_size
        self._kept = min(count, self.steps * world_size * size)
        dropped = random.choice(count, count - self._kept, replace=False)
        self._dropped = RemovedRanges(dropped, np.ones_like(dropped))
        self._sizes = window_sizes(self._kept, self.steps, world_size, size, min(options.mix, size))
        by_place = arrange(self._sizes.size, options, random)
        starts = np.empty(self._sizes.size, np.int64)
        starts[by_place] = boundaries(self._sizes.reshape(-1)[by_place])[:-1]
        self._starts = starts.reshape(self._sizes.shape)
        shuffled = options.shuffle_batches and self._kept
        self._turn = int(random.integers(self._kept)) if shuffled else 0
        self._rank_shifts = random.integers(world_size, size=self._sizes.shape, dtype=np.int32)

    def chunks(self, rank: int, first: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields a rank's batches from step `first` on, many at a time, as their places on the line
        and the edges between the batches."""
        world, mix = self._world_size, self._sizes.shape[1]
        at_once = max(_INDICES_AT_ONCE * world * self.steps // max(self._kept, 1), 1)
        for step in range(first, self.steps, at_once):
            chunk = slice(step, step + at_once)
            each, extra = np.divmod(self._sizes[chunk].astype(np.int64), world)
            # The shift differs between windows, so that no rank always has the shortest share.
            share = (self._rank_shifts[chunk] + rank) % world
            sizes = each + (share < extra)
            starts = self._starts[chunk] + share * each + np.minimum(share, extra)
            starts = (starts + self._turn) % self._kept
            if mix > 1:  # In order, so that stretches of one structure lie side by side.
                order = starts.argsort(axis=1)
                starts, sizes = (np.take_along_axis(a, order, 1) for a in (starts, sizes))
            places = expand_ranges(starts.reshape(-1), sizes.reshape(-1))
            places[places >= self._kept] -= self._kept
            yield self._dropped.widen(places), boundaries(sizes.sum(axis=1))

    def taken(self, steps: int) -> RemovedRanges:
        """Returns the ranges that all the ranks together have had after some steps."""
        starts, sizes = self._starts[:steps].reshape(-1), self._sizes[:steps].reshape(-1)
        places = (expand_ranges(starts, sizes) + self._turn) % max(self._kept, 1)
        mask = np.zeros(self._kept + self._dropped.size + 2, np.int8)
        mask[self._dropped.widen(places) + 1] = 1
        edges = np.flatnonzero(np.diff(mask))
        return RemovedRanges(edges[::2], edges[1::2] - edges[::2])


def split(places: np.ndarray, edges: np.ndarray) -> Iterator[list[int]]:
    """Yields the places between each two edges as a list."""
    flat, ends = places.tolist(), edges.tolist()
    return (flat[start:stop] for start, stop in itertools.pairwise(ends))


def window_sizes(count: int, steps: int, world_size: int, batch_size: int, mix: int) -> np.ndarray:
    """Returns the number of traces in each window, [steps, mix].

    Only the last step is short. If it would leave a rank without a trace, the last two are.
    """

    def windows(total: int) -> np.ndarray:
        each, extra = divmod(total, world_size)
        sizes = world_size * (each // mix + (np.arange(mix) < each % mix))
        sizes[0] += extra
        return sizes

    full = world_size * batch_size
    sizes = np.tile(windows(full).astype(np.min_scalar_type(-full - 1)), (steps, 1))
    last = count - (steps - 1) * full
    if steps and last < world_size:
        sizes[-2], sizes[-1] = windows((full + last + 1) // 2), windows((full + last) // 2)
    elif steps:
        sizes[-1] = windows(last)
    return sizes


def arrange(count: int, options: Options, random: np.random.Generator) -> np.ndarray:
    """Returns the place in the schedule of each window along the line.

    Buckets take turns, a window each, so that training never stays among like lengths.
    """
    buckets = min(options.num_buckets or count, count)
    if buckets == count:
        return random.permutation(count) if options.shuffle_buckets else np.arange(count)
    bucket = np.arange(count) * buckets // count
    sort_keys = random.random(count) if options.shuffle_batches else np.arange(count)
    turn = np.empty(count, np.int64)
    turn[np.lexsort((sort_keys, bucket))] = np.arange(count) - bucket.searchsorted(bucket)
    order = np.lexsort((random.random(count) if options.shuffle_buckets else bucket, turn))
    return np.argsort(order)
