"""Reading shelves in sequence, for object stores and endless training."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tracestore.arguments import whole_number
from tracestore.loading.addresses import Address, describe_addresses
from tracestore.loading.batch.batch import Batch
from tracestore.loading.buffer import Fill
from tracestore.loading.damage import DamagePolicy, OnDamage
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.sampling import ranks
from tracestore.loading.sampling.counters import SharedCounters
from tracestore.loading.sampling.cursor import MIX, START, Cursor, Position
from tracestore.loading.source import source_of
from tracestore.loading.stream import sources as stream_sources
from tracestore.loading.stream.reader import StreamReader, Transform
from tracestore.loading.stream.sources import Source
from tracestore.storage import checksummed_json
from tracestore.storage.block_cache import DEFAULT_MEMORY_LIMIT
from tracestore.trace.trace import Trace

# After the cursor's own counters comes one for each worker: a mark of the epoch that it finished.
_FINISHED, _MOST_WORKERS = 4, 1021


class TraceStream(Cursor, torch.utils.data.IterableDataset[Batch]):
    """Yields batches from a few shelves at a time, in an order decided by the seed and the epoch.

    Between them the ranks get each trace once an epoch, in the same number of steps. The batches
    don't depend on the number of workers. Use it with `make_loader`, or with a DataLoader whose
    `batch_size` is None.

    Args:
        sources: A dataset's path or URL, a glob, a brace pattern such as `run-{000..015}`, an
            OfflineDataset or a part of one, or a list of any of these.
        weights: For each item of the list, its share of the traces. It implies the endless mode.
        steps_per_epoch: Turns on the endless mode: the sources are read round and round, and an
            epoch is this many full batches.
        buffer_size: How many traces are shuffled and grouped by structure together. By default as
            many as take a quarter of `memory_limit` when decoded.
        interleave: How many shelves of a source are read side by side. By default as many as take
            1 GB, from 8 to 64.
        observations: The observations to load, by address or name; by default all.
        mix, drop_last, rank, world_size: As for DistributedTraceBatchSampler.
        on_damage, memory_limit: As for OfflineDataset; by default as for the first source that is
            one.
        allow_incomplete, storage_options: As for OfflineDataset.
    """

    def __init__(
        self,
        sources: Source | Sequence[Source],
        batch_size: int,
        *,
        weights: Sequence[float] | None = None,
        steps_per_epoch: int | None = None,
        seed: int = 0,
        buffer_size: int | None = None,
        interleave: int | None = None,
        mix: int | None = None,
        drop_last: bool = False,
        observations: str | Iterable[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_damage: OnDamage | None = None,
        memory_limit: int | str | None = None,
        allow_incomplete: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size)
        self.rank, self.world_size = ranks.resolve(rank, world_size)
        items = (
            [sources] if isinstance(sources, str | os.PathLike | OfflineDataset) else list(sources)
        )
        given = [source_of(item) for item in items if isinstance(item, OfflineDataset)]
        if on_damage is None:
            on_damage = given[0].policy.choice if given else "raise"
        if memory_limit is None:
            memory_limit = given[0].store.cache.limit if given else DEFAULT_MEMORY_LIMIT
        opening: dict[str, Any] = {"allow_incomplete": allow_incomplete, "on_damage": on_damage}
        groups = [stream_sources.open_source(item, opening, storage_options) for item in items]
        if not groups:
            raise ValueError("no source was given")
        self._datasets = [dataset for group in groups for dataset in group]
        stream_sources.warn_of_repeats(self._datasets)
        store = stream_sources.join(self._datasets, observations, memory_limit)
        self._mix = _optional("mix", mix) or 0
        self._chosen_steps = steps_per_epoch = _optional("steps_per_epoch", steps_per_epoch)
        if steps_per_epoch is None and weights is not None:
            count = sum(map(len, self._datasets))
            steps_per_epoch = -(-count // (self.batch_size * self.world_size))
        reader = StreamReader(
            store=store,
            members=stream_sources.members_of(self._datasets),
            weights=None if weights is None else stream_sources.weight_units(weights, groups),
            policy=DamagePolicy(on_damage),
            batch_size=self.batch_size,
            mix=self._mix,
            drop_last=bool(drop_last),
            seed=whole_number("seed", seed, minimum=0),
            rank=self.rank,
            world_size=self.world_size,
            buffer_size=_optional("buffer_size", buffer_size),
            chosen_interleave=_optional("interleave", interleave),
            endless_steps=steps_per_epoch,
        )
        self._begin(reader)

    @property
    def sources(self) -> list[str]:
        """The datasets, with patterns expanded. `batch.sources` and `trace.source` point here."""
        return [source_of(dataset).store.location for dataset in self._datasets]

    @property
    def addresses(self) -> Mapping[str, Address]:
        return describe_addresses(self._reader.store.site_table)

    def filter(self, **conditions: Any) -> TraceStream:
        """A stream of the traces that `OfflineDataset.filter` would choose. It reads the sources
        now, and in return has a true length."""
        datasets = [
            stream_sources.filtered(dataset, self._reader.store, conditions)
            for dataset in self._datasets
        ]
        weights = self._reader.weights or ()
        if empty := [d for d, weight in zip(datasets, weights) if weight and not len(d)]:
            raise ValueError(f"the filter leaves nothing of {empty[0]}, which has a weight")
        stream = self._with(members=stream_sources.members_of(datasets))
        stream._datasets = datasets
        return stream

    def map(self, function: Callable[[Trace], Trace]) -> TraceStream:
        """A stream in which each trace is replaced, as by `Trace.with_values`."""
        return self._with(transforms=(*self._reader.transforms, Transform(function, False)))

    def select(self, test: Callable[[Trace], object]) -> TraceStream:
        """A stream that drops the traces which fail a test. In the endless mode others take their
        place; otherwise batches shrink, and the length isn't known."""
        if self.world_size > 1 and not self._reader.endless_steps:
            raise ValueError(
                "select() would leave ranks with different numbers of steps; across ranks it needs "
                "the endless mode (steps_per_epoch=...), or use filter()"
            )
        return self._with(transforms=(*self._reader.transforms, Transform(test, True)))

    def __len__(self) -> int:
        """The batches that this rank gets in an epoch."""
        if self._reader.drops and not self._reader.endless_steps:
            raise TypeError("a stream with select() has no length, unless it is endless")
        return self._reader.steps

    def __iter__(self) -> Iterator[Batch]:
        if (worker := torch.utils.data.get_worker_info()) is not None:
            return _WorkerIterator(self, worker.id, worker.num_workers, worker.seed - worker.id)
        batches = self._follow(lambda position: map(self._readers.fetch, self._requests(position)))
        return (batch for batch in batches if batch is not None)

    def __repr__(self) -> str:
        reader = self._reader
        return (
            f"<TraceStream of {reader.count:,} traces from {len(self._datasets)} sources, "
            f"{reader.steps:,} steps an epoch{', endless' if reader.endless_steps else ''}>"
        )

    def _begin(self, reader: StreamReader) -> None:
        self._reader, self._shared = reader, SharedCounters(_FINISHED + _MOST_WORKERS)
        self._readers = _Readers(reader)
        _ = reader.steps  # Raises now, and on every rank, if the traces can't be dealt out.

    def _with(self, **changes: Any) -> TraceStream:
        stream = copy.copy(self)
        stream._begin(replace(self._reader, **changes))
        stream.set_epoch(self.epoch)
        return stream

    @property
    def _counters(self) -> Any:  # type: ignore[override]
        return self._shared.values

    def _identity(self, mix: int) -> dict[str, Any]:
        reader = self._readers.of(mix)
        return {
            "dataset": checksummed_json.digest(
                [source_of(dataset).fingerprint for dataset in self._datasets]
            ),
            "num_traces": reader.count,
            "seed": reader.seed,
            "batch_size": self.batch_size,
            "drop_last": reader.drop_last,
            "weights": checksummed_json.digest(reader.weights) if reader.weights else None,
            "steps_per_epoch": self._chosen_steps,
            "buffer_size": reader.buffer_steps * self.batch_size,
            "interleave": reader.interleave,
        }

    def _steps_from(self, position: Position) -> int:
        for world_size, step in position.resizes:
            self._require_epoch_end(world_size, step)
        return self._reader.steps

    def _require_epoch_end(self, world_size: int, step: int) -> None:
        reader = self._reader
        drop_last = reader.drop_last and not reader.endless_steps
        each_step = world_size * self.batch_size
        steps = reader.count // each_step if drop_last else -(-reader.count // each_step)
        if step < (self._chosen_steps or steps):
            raise ValueError(
                f"the state is from {world_size} ranks and this stream has {self.world_size}; "
                "a stream changes its world size only between epochs"
            )

    def _move_to(self, position: Position) -> None:
        # After a resize nothing is left of the epoch.
        ended = position._replace(step=self._reader.steps, resizes=())
        super()._move_to(ended if position.resizes else position)

    def _requests(self, position: Position) -> Iterator[tuple[int, int, int]]:
        steps = range(position.step, self._reader.steps)
        return ((position.epoch, step, position.mix) for step in steps)

    def _fills(self, position: Position) -> Iterator[Fill] | None:
        if self._reader.transforms:  # They are slow enough to be worth doing in the workers.
            return None
        return self._readers.of(position.mix).fills(position.epoch, position.step)


@dataclass(frozen=True)
class _Readers:
    """A stream's own reader, and one for the rest of an epoch that was saved with another mix."""

    own: StreamReader
    _others: dict[int, StreamReader] = field(default_factory=dict)

    def of(self, mix: int) -> StreamReader:
        if mix in (0, self.own.mix):
            self._others.clear()
            return self.own
        if mix not in self._others:
            self._others[mix] = replace(self.own, mix=mix)
        return self._others[mix]

    def fetch(self, request: tuple[int, int, int]) -> Batch | None:
        epoch, step, mix = request
        return self.of(mix).fetch((epoch, step))


def fetcher_of(stream: TraceStream) -> Callable[[tuple[int, int, int]], Batch | None]:
    return stream._readers.fetch


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value)


def reader_of(stream: TraceStream) -> StreamReader:
    return stream._reader


class _WorkerIterator(Iterator[Batch]):
    """Every n-th step. The last worker to finish advances the epoch for all."""

    def __init__(self, stream: TraceStream, worker: int, workers: int, run: int) -> None:
        self._stream, self._worker, self._workers, self._run = stream, worker, workers, run
        self._epoch, self._step = stream.epoch, stream._counters[START] + worker
        self._mix = stream._counters[MIX]
        self._finished = np.asarray(stream._counters)[_FINISHED : _FINISHED + workers]
        self._finished[worker] = 0

    def __next__(self) -> Batch:
        reader = self._stream._readers.of(self._mix)
        while self._step < reader.steps:
            batch = reader.fetch((self._epoch, self._step))
            self._step += self._workers
            if batch is not None:
                return batch
        self._finish()
        raise StopIteration

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._epoch, "step": self._step, "world_size": self._stream.world_size}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._epoch, self._step = state["epoch"], state["step"]
        self._mix = self._stream._counters[MIX]
        if state["world_size"] != self._stream.world_size:
            self._stream._require_epoch_end(state["world_size"], self._step)
            self._step = self._stream._reader.steps
        if self._step >= self._stream._reader.steps:
            self._finish()  # A StatefulDataLoader doesn't ask a finished worker again.

    def _finish(self) -> None:
        # The mark of an abandoned run mustn't count for a worker that has yet to start.
        self._finished[self._worker] = mark = hash((self._run, self._epoch)) | 1
        if (self._finished == mark).all():
            self._finished[:] = 0
            if self._stream.epoch == self._epoch:
                self._stream.set_epoch(self._epoch + 1)
