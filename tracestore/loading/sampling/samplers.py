"""Samplers that put traces of like structure into one batch."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
from torch.utils.data import Sampler

from tracestore.arguments import whole_number
from tracestore.lazy import cached_property
from tracestore.loading.batch.batch import Batch
from tracestore.loading.online import SimulatedTraces
from tracestore.loading.reading.executor import Buffers, Executor
from tracestore.loading.reading.plan import Extent, Fill, ReadingPlan
from tracestore.loading.sampling import callers, order
from tracestore.loading.sampling.cursor import RUNS, SHUFFLED, Cursor
from tracestore.loading.sampling.order import DEFAULT_MIX, EpochPlan, Options, RemovedRanges
from tracestore.loading.sampling.passes import Pass, Position
from tracestore.loading.sampling.shuffle import BlockLine
from tracestore.loading.sampling.shuffled_epoch import ShuffledEpoch, block_line, lost_shelves
from tracestore.loading.source import TraceDataset, TraceSource
from tracestore.loading.stored import StoredTraces


class EpochIndices(list[int]):
    """A batch of an OnlineDataset's indices, which takes its epoch along to a worker."""

    def __init__(self, indices: list[int], epoch: int) -> None:
        super().__init__(indices)
        self.epoch = epoch


class TraceSampler(Sampler[int]):
    """Yields every index of a `dataset`, sorted by the number of controlled choices and then by
    structure."""

    def __init__(self, dataset: TraceDataset[TraceSource]) -> None:
        self._source = _require_source(dataset)

    def __len__(self) -> int:
        return self._source.count

    def __iter__(self) -> Iterator[int]:
        indices = self._source.structure_order()
        return iter(range(len(self))) if indices is None else map(int, indices)


class DistributedTraceBatchSampler(Cursor, Sampler[list[int]]):
    """Yields one rank's batches, each as a list of indices. All ranks take `len()` steps, and
    between them they get each trace once an epoch.

    Args:
        dataset: An `OfflineDataset`, a part of one, or an `OnlineDataset`.
        batch_size: The most traces that a rank gets in a step.
        rank, world_size: By default from the process group, else from torchrun's variables, as
            they are when a loop starts. Otherwise a single process gets all the traces.
        seed: Decides the order. It must be the same on every rank.
        shuffle_batches: If false, every epoch goes through the sorted order from its start.
        drop_last: Leave out a few traces, other ones each epoch, so that every batch is full.
        mix: By default the traces of a structure are shuffled in a buffer, and a batch takes four
            stretches of like structure. With a number there is no buffer: a batch is that many
            runs of neighbours in the sorted order.
        num_buckets: Cut the sorted order into this many buckets, which take turns. By default
            each run of neighbours is a bucket of its own.
        shuffle_buckets: Whether the turns are in random order; by default as `shuffle_batches`.
    """

    def __init__(
        self,
        dataset: TraceDataset[TraceSource],
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        shuffle_batches: bool = True,
        drop_last: bool = False,
        mix: int | None = None,
        num_buckets: int | None = None,
        shuffle_buckets: bool | None = None,
    ) -> None:
        self._source = _require_source(dataset)
        self._given = rank, world_size
        self._seed = whole_number("seed", seed, minimum=0)
        self._mix = DEFAULT_MIX if mix is None else whole_number("mix", mix)
        self._options = Options(
            whole_number("batch_size", batch_size),
            self._mix,
            bool(drop_last),
            bool(shuffle_batches),
            None if num_buckets is None else whole_number("num_buckets", num_buckets),
            bool(shuffle_batches if shuffle_buckets is None else shuffle_buckets),
        )
        # Simulated traces are independent in any order.
        if mix is None and shuffle_batches and isinstance(self._source, StoredTraces):
            self._mix = 0
        self._own, self._dataset_epoch = Pass.at(Position(0)), 0
        self._follow_dataset()
        self._epoch_steps(self._ranks().world_size)  # Raises if the traces can't be dealt out.

    def __len__(self) -> int:
        """Returns the number of batches that each rank gets in a whole epoch."""
        self._follow_lightning()
        return self._epoch_steps(self._ranks().world_size)

    def __iter__(self) -> Iterator[list[int]]:
        return self._follow_for(callers.starting_loader(), self._requests)

    def __repr__(self) -> str:
        rank, world_size, settled, _ = self._ranks()
        share = f", rank {rank} of {world_size}" if settled and world_size > 1 else ""
        steps = self._epoch_steps(world_size)
        return f"<{type(self).__name__} of {steps:,} steps{share}, epoch {self.epoch}>"

    @cached_property
    def _line(self) -> np.ndarray | None:
        """The indices in structure order, or None if the dataset is in that order."""
        return self._source.structure_order()

    @cached_property
    def _fingerprint(self) -> str:
        return self._source.fingerprint

    @cached_property
    def _block_line(self) -> BlockLine:
        self._source.expect_reads()
        return block_line(self._stored)

    @cached_property
    def _executor(self) -> Executor:
        return Executor(self._stored.store)

    @property
    def _stored(self) -> StoredTraces:
        return cast(StoredTraces, self._source)

    def _epoch_steps(self, world_size: int) -> int:
        size, drop_last = self._options.batch_size, self._options.drop_last
        return order.count_epoch_steps(self._source.count, world_size, size, drop_last)

    def _follow_dataset(self) -> None:
        """Takes over the epoch that an OnlineDataset's own `set_epoch` has chosen since."""
        source = self._source
        if isinstance(source, SimulatedTraces) and source.epoch.values[0] != self._dataset_epoch:
            self._dataset_epoch = source.epoch.values[0]
            self.set_epoch(self._dataset_epoch)

    def _next_pass(self) -> Pass:
        self._follow_dataset()
        return super()._next_pass()

    def _versions(self, mix: int) -> tuple[int, ...]:
        return (RUNS,) if mix else (SHUFFLED,)

    def _notes(self, position: Position) -> dict[str, Any]:
        lost = self._lost_shelves(position)
        return {"lost_shelves": lost} if lost else {}

    def _check_notes(self, position: Position, state: Mapping[str, Any]) -> None:
        then, now = list(state.get("lost_shelves", ())), self._lost_shelves(position)
        if position.is_within_epoch and then != now:
            raise ValueError(
                f"the state names shelves {then} as unreadable, and now {now} are, so the rest of "
                f"epoch {position.epoch} would repeat some traces and leave out others. Restore "
                f"the shelves, or call set_epoch({position.epoch + 1}) instead of loading the state"
            )

    def _lost_shelves(self, position: Position) -> list[int]:
        matters = self._is_shuffled(position) and position.is_within_epoch
        return lost_shelves(self._stored) if matters else []

    def _identity(self, mix: int) -> dict[str, Any]:
        dataset = {"dataset": self._fingerprint, "num_traces": self._source.count}
        buffer = {} if mix else {"memory_limit": self._stored.store.cache.limit}
        return {**dataset, "seed": self._seed, **vars(self._options), **buffer}

    def _steps_from(self, position: Position) -> int:
        if not position.resizes:
            return self._epoch_steps(position.world_size)
        try:
            if self._is_shuffled(position):
                return self._shuffled(position).steps
            return self._plan(position)[0].steps
        except ValueError:
            raise ValueError(
                f"too few traces are left in epoch {position.epoch} to give each of "
                f"{position.world_size} ranks the same number of batches; finish it on the earlier "
                f"world size, or leave them out with set_epoch({position.epoch + 1})"
            ) from None

    def _requests(self, position: Position) -> Iterator[list[int]]:
        if self._is_shuffled(position):
            plan = self._shuffled(position).plan()
            return (fill.indices_of(number) for fill, wanted in plan for number in wanted)
        batches = (each for chunk in self._runs(position) for each in order.split(*chunk))
        if not isinstance(self._source, SimulatedTraces):
            return batches
        # Every pass over an OnlineDataset starts here, in the training process.
        if position.world_size > 1:
            self._source.check_shared()
        return (EpochIndices(indices, position.epoch) for indices in batches)

    def _batches(self, position: Position) -> Iterator[Batch]:
        if isinstance(source := self._source, SimulatedTraces):  # The model stays in this thread.
            return (source.fetch((position.epoch, each)) for each in self._requests(position))
        if self._is_shuffled(position):
            return self._executor.batches(self._shuffled(position).plan())
        return self._executor.batches(_plan_of(self._stored, self._runs(position)))

    def _buffers(self, position: Position) -> Buffers | None:
        if not self._is_shuffled(position):
            return None
        return self._executor.buffers(self._shuffled(position).plan())

    def _is_shuffled(self, position: Position) -> bool:
        return not (position.mix or self._mix)

    def _shuffled(self, position: Position) -> ShuffledEpoch:
        return ShuffledEpoch(self._stored, self._block_line, self._options, self._seed, position)

    def _runs(self, position: Position) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the batches of an explicit `mix`, many at a time, as indices and edges."""
        plan, taken = self._plan(position)
        self._source.expect_reads()
        for places, edges in plan.chunks(position.rank, position.step):
            for gaps in reversed(taken):
                places = gaps.widen(places)
            yield places if self._line is None else self._line[places], edges

    def _plan(self, position: Position) -> tuple[EpochPlan, list[RemovedRanges]]:
        """Returns the plan of an explicit `mix`, and what was taken before each change of the world
        size. After such a change, what is left of the epoch is dealt afresh."""
        count, taken = self._source.count, list[RemovedRanges]()
        options = replace(self._options, mix=position.mix or self._mix)
        # Unshuffled epochs are all alike, unless they must drop other traces or vary the buckets.
        varies = self._options.shuffle_batches or self._options.shuffle_buckets
        epoch = position.epoch if varies or self._options.drop_last else 0
        for world_size, steps in position.resizes:
            plan = EpochPlan(count, world_size, options, (self._seed, epoch, len(taken)))
            taken.append(plan.taken(steps))
            count -= taken[-1].size
        key = self._seed, epoch, len(taken)
        return EpochPlan(count, position.world_size, options, key), taken


class TraceBatchSampler(DistributedTraceBatchSampler):
    """Yields batches of indices for a single process, even under a launcher such as torchrun.

    Each trace comes once an epoch, and the batches differ from one epoch to the next.

    Args:
        dataset: An `OfflineDataset`, a part of one, or an `OnlineDataset`.
        batch_size: The most traces in a batch.
        seed, shuffle_batches, drop_last, mix: As for `DistributedTraceBatchSampler`.
    """

    def __init__(
        self,
        dataset: TraceDataset[TraceSource],
        batch_size: int,
        *,
        seed: int = 0,
        shuffle_batches: bool = True,
        drop_last: bool = False,
        mix: int | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            rank=0,
            world_size=1,
            seed=seed,
            shuffle_batches=shuffle_batches,
            drop_last=drop_last,
            mix=mix,
        )


def mix_freely(sampler: DistributedTraceBatchSampler) -> None:
    """Makes a new sampler take each trace of a batch from anywhere in its shuffle buffer, where it
    would take a few stretches of like structure."""
    sampler._options = replace(sampler._options, mix=sampler._options.batch_size)


def _plan_of(source: StoredTraces, chunks: Iterator[tuple[np.ndarray, np.ndarray]]) -> ReadingPlan:
    """Yields a fill for each chunk of batches, which are given as their indices and edges."""
    store, reread = source.store, partial(source.batch, cache=source.store.cache)
    for indices, edges in chunks:
        # Planning tolerates damage, so that it is reported with the first batch that has some.
        ascending, places = np.unique(source.store_indices(indices), return_inverse=True)
        positions, moved = np.unique(store.locate(ascending, tolerant=True), return_inverse=True)
        extent = Extent(store, positions, tolerant=True)
        fill = Fill(extent, indices, moved[places], edges.tolist(), reread, is_sparse=True)
        yield fill, range(len(fill))


def _require_source(dataset: Any) -> TraceSource:
    if isinstance(dataset, str | os.PathLike):
        raise TypeError("expected an OfflineDataset, not its path; call OfflineDataset(path)")
    if not isinstance(dataset, TraceDataset):
        raise TypeError(
            f"expected an OfflineDataset, not a {type(dataset).__name__}; its split() and filter() "
            "give parts that samplers take, and sort_dataset merges several"
        )
    return dataset._source
