"""What batches will be like: the sampler's own plan, played out on the census."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tracestore.cli.report.census import Census
from tracestore.loading.sampling.order import DEFAULT_MIX, EpochPlan, Options, count_epoch_steps
from tracestore.loading.sampling.shuffle import BlockLine, ShufflePlan
from tracestore.storage.block_cache import BUFFER_SHARE
from tracestore.storage.store import Store

_MIXES, _WORLD_SIZES = (1, 2, 4, 8, 16), (1, 8, 64, 512)
#: A dataset of more traces than this is dealt at a smaller scale.
_LONGEST_LINE = 1 << 19
_ENOUGH_STEPS, _MOST_EPOCHS, _MOST_DEALS, _RANKS_COUNTED = 200, 12, 1024, 4


@dataclass(frozen=True)
class Setting:
    batch_size: int
    #: None for the default order.
    mix: int | None
    world_size: int


@dataclass(frozen=True)
class BatchQuality:
    """
    Attributes:
        sub_batches: The mean number in a batch.
        imbalance: How far the busiest rank's choices in a step exceed the mean, as a share of it.
    """

    setting: Setting
    steps: int
    sub_batches: float
    imbalance: float


@dataclass(frozen=True)
class Forecast:
    chosen: BatchQuality
    by_mix: list[BatchQuality]
    by_world_size: list[BatchQuality]


def forecast(store: Store, census: Census, setting: Setting) -> Forecast:
    """Raises ValueError, as the sampler would, if the traces can't be dealt to so many ranks."""
    size, chosen = setting.batch_size, _play(store, census, setting)

    def beside(others: list[Setting]) -> list[BatchQuality]:
        outcomes = []
        for other in others:
            with suppress(ValueError):  # Too many ranks, and nobody asked for them.
                outcomes.append(chosen if other == setting else _play(store, census, other))
        return outcomes

    mixes = sorted({min(mix, size) for mix in (*_MIXES, setting.mix or size, size)})
    worlds = {world for world in _WORLD_SIZES if world * size <= census.total}
    return Forecast(
        chosen,
        beside([replace(setting, mix=mix) for mix in (None, *mixes)]),
        beside([replace(setting, world_size=n) for n in sorted({*worlds, setting.world_size})]),
    )


def _play(store: Store, census: Census, setting: Setting) -> BatchQuality:
    size, world = setting.batch_size, setting.world_size
    mix = setting.mix or min(DEFAULT_MIX, size)
    steps = count_epoch_steps(census.total, world, size, drop_last=False)
    step = size * world
    count = min(census.total, max(_LONGEST_LINE // step, 4) * step)
    # For each place on the line, the number of its key.
    ends = np.rint(np.cumsum(census.counts) * (count / census.seen)).astype(np.int64)
    line = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
    # A sample hides rare structures, and a smaller scale crowds them together.
    unseen_changes = census.changes - np.count_nonzero(np.diff(line)) / count

    # One epoch of few steps would give a noisy answer.
    epochs = max(min(_ENOUGH_STEPS * step // count, _MOST_EPOCHS, _MOST_DEALS // world), 1)
    sub_batches, mean, busiest = [], 0.0, 0.0
    for epoch in range(epochs):
        deal, loads = _runs if setting.mix else _shuffled, []
        dealt = deal(store, line, world, Options(size, mix), (0, epoch, 0))
        for rank, (places, edges) in enumerate(dealt):
            keys, sizes = line[places], np.diff(edges)
            loads.append(np.add.reduceat(census.lengths[keys], edges[:-1]))
            if rank < _RANKS_COUNTED:
                batches = np.repeat(np.arange(len(sizes)), sizes)
                distinct = np.bincount(np.unique(batches * len(ends) + keys) // len(ends))
                neighbours = np.maximum(sizes - mix, 0)
                sub_batches.append(np.mean(distinct + unseen_changes * neighbours))
        mean += np.mean(loads, axis=0).sum()
        busiest += np.max(loads, axis=0).sum()
    imbalance = float(busiest / mean - 1) if mean else 0.0
    return BatchQuality(setting, steps, float(np.clip(np.mean(sub_batches), 1, size)), imbalance)


def _runs(
    store: Store, line: np.ndarray, world: int, options: Options, key: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each rank's first batches under `mix`: their places on the line, and their edges."""
    plan = EpochPlan(len(line), world, options, key)
    return (next(plan.chunks(rank, 0)) for rank in range(world))


def _shuffled(
    store: Store, line: np.ndarray, world: int, options: Options, key: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each rank's first batches in the default order, as places and edges.

    It assumes that all blocks are like those of one shelf.
    """
    shelf = store.shelves[len(store.shelves) // 2]
    index, alike = shelf.index, bool(line[0] == line[-1])
    starts = np.arange(0, len(line), index.ends[-1] // len(index.ends))
    counts = np.diff(starts, append=len(line))
    sizes = counts * sum(index.sizes) // index.ends[-1]
    blocks = BlockLine(None, starts, counts, sizes, alike, shelf.entry.size // len(index.ends))
    plan = ShufflePlan(blocks, world, options, int(store.cache.limit * BUFFER_SHARE), key)
    for rank, members in enumerate(plan.members(0, range(world))):
        places, edges = plan.batches(0, rank, line[members])
        yield members[places], edges
