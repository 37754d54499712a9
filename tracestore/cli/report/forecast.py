"""Predicts what batches will be like, by running the sampler's own plan on the census.

The *line* is the dataset in sort order, as an array with the number of each trace's sort key.
"""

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
#: A dataset with more traces than this is scaled down for the simulation.
_LONGEST_LINE = 1 << 19
_ENOUGH_STEPS, _MOST_EPOCHS, _MOST_RANK_EPOCHS, _RANKS_COUNTED = 200, 12, 1024, 4


@dataclass(frozen=True)
class Setting:
    """Holds the loader's options for which batches are predicted."""

    batch_size: int
    #: The loader's `mix`, or None for the default shuffle.
    mix: int | None
    world_size: int


@dataclass(frozen=True)
class BatchQuality:
    """Describes the batches of one setting.

    Attributes:
        steps: The number of steps in an epoch.
        sub_batches: The mean number of sub-batches in a batch.
        imbalance: How many more choices the busiest rank gets in a step than the mean rank, as a
            share of the mean.
    """

    setting: Setting
    steps: int
    sub_batches: float
    imbalance: float


@dataclass(frozen=True)
class Forecast:
    """Holds the predictions for the user's setting, and for other values of two options."""

    chosen: BatchQuality
    by_mix: list[BatchQuality]
    by_world_size: list[BatchQuality]


def forecast(store: Store, census: Census, setting: Setting) -> Forecast:
    """Predicts the batches of a setting and of some alternatives.

    Raises ValueError, as the sampler would, if there are too few traces for the ranks.
    """
    size, chosen = setting.batch_size, _simulate(store, census, setting)

    def compare(others: list[Setting]) -> list[BatchQuality]:
        outcomes = []
        for other in others:
            with suppress(ValueError):  # An alternative with too many ranks is left out.
                outcomes.append(chosen if other == setting else _simulate(store, census, other))
        return outcomes

    mixes = sorted({min(mix, size) for mix in (*_MIXES, setting.mix or size, size)})
    worlds = {world for world in _WORLD_SIZES if world * size <= census.total}
    return Forecast(
        chosen,
        compare([replace(setting, mix=mix) for mix in (None, *mixes)]),
        compare([replace(setting, world_size=n) for n in sorted({*worlds, setting.world_size})]),
    )


def _simulate(store: Store, census: Census, setting: Setting) -> BatchQuality:
    """Plans a few epochs with a setting, and measures their batches."""
    size, world = setting.batch_size, setting.world_size
    mix = setting.mix or min(DEFAULT_MIX, size)
    steps = count_epoch_steps(census.total, world, size, drop_last=False)
    step = size * world
    count = min(census.total, max(_LONGEST_LINE // step, 4) * step)
    # Each key gets a stretch of the line in proportion to its count.
    ends = np.rint(np.cumsum(census.counts) * (count / census.seen)).astype(np.int64)
    line = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
    # Sampling and scaling down both hide changes of structure, so they are added back below.
    unseen_changes = census.changes - np.count_nonzero(np.diff(line)) / count

    # One epoch of few steps would give a noisy answer.
    epochs = max(min(_ENOUGH_STEPS * step // count, _MOST_EPOCHS, _MOST_RANK_EPOCHS // world), 1)
    sub_batches, mean, busiest = [], 0.0, 0.0
    for epoch in range(epochs):
        make_batches, loads = _runs if setting.mix else _shuffled, []
        by_rank = make_batches(store, line, world, Options(size, mix), (0, epoch, 0))
        for rank, (places, edges) in enumerate(by_rank):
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
    """Yields each rank's first batches under `mix`, as positions and the batches' boundaries."""
    plan = EpochPlan(len(line), world, options, key)
    return (next(plan.chunks(rank, 0)) for rank in range(world))


def _shuffled(
    store: Store, line: np.ndarray, world: int, options: Options, key: tuple[int, ...]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields each rank's first batches in the default order, as positions and boundaries.

    It assumes that all blocks have the mean size of those in the middle shelf.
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
