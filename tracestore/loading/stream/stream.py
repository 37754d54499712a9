"""Reading shelves in sequence, for object stores and endless training."""

from __future__ import annotations

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tracestore.arguments import whole_number
from tracestore.loading.addresses import Address, describe_addresses
from tracestore.loading.batch.batch import Batch
from tracestore.loading.damage import DamagePolicy, OnDamage
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.reading.executor import Buffers
from tracestore.loading.sampling import callers
from tracestore.loading.sampling.cursor import CYCLES, RUNS, SHUFFLED, Cursor
from tracestore.loading.sampling.passes import Pass, Position
from tracestore.loading.sampling.ranks import Ranks
from tracestore.loading.stream import sources as stream_sources
from tracestore.loading.stream.reader import StreamReader
from tracestore.loading.stream.sources import Source
from tracestore.loading.stream.transforms import Transform, Transforms
from tracestore.loading.stream.workers import Reports
from tracestore.storage import checksummed_json
from tracestore.storage.block_cache import DEFAULT_MEMORY_LIMIT
from tracestore.trace.trace import Trace

#: The shuffle buffer of `read_alone`, in traces.
_SAMPLE_BUFFER = 8192


class TraceStream(Cursor, torch.utils.data.IterableDataset[Batch]):
    """Yields batches from a few shelves at a time, in an order decided by the seed and the epoch.

    Between them the ranks get each trace once an epoch, in the same number of steps. The batches
    don't depend on the number of workers. Use it with `make_loader`, or with a DataLoader whose
    `batch_size` is None.

    Args:
        sources: A dataset's path or URL, a glob, a brace pattern such as `run-{000..015}`, an
            OfflineDataset or a part of one, or a list of any of these.
        batch_size: The most traces that a rank gets in a step.
        weights: The share of the traces for each item of `sources`. It turns on the endless mode.
        steps_per_epoch: Turns on the endless mode: the sources are read round and round, each
            to its end before any of its traces comes again, and an epoch is this many full batches.
        seed: Decides the order, and the random numbers of `map` and `select`. It must be the same
            on every rank.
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
        self._given = rank, world_size
        items = (
            [sources] if isinstance(sources, str | os.PathLike | OfflineDataset) else list(sources)
        )
        given = [item._source for item in items if isinstance(item, OfflineDataset)]
        if on_damage is None:
            on_damage = given[0].policy.choice if given else "raise"
        if memory_limit is None:
            memory_limit = given[0].store.cache.limit if given else DEFAULT_MEMORY_LIMIT
        opening: dict[str, Any] = {"allow_incomplete": allow_incomplete, "on_damage": on_damage}
        groups = [stream_sources.open_source(item, opening, storage_options) for item in items]
        if not groups:
            raise ValueError("no source was given")
        self._datasets = [dataset for group in groups for dataset in group]
        stream_sources.refuse_overlaps(self._datasets)
        store = stream_sources.join(self._datasets, observations, memory_limit)
        self._mix = _optional("mix", mix) or 0
        self._is_endless = steps_per_epoch is not None or weights is not None
        reader = StreamReader(
            store=store,
            members=stream_sources.members_of(self._datasets),
            weights=None if weights is None else stream_sources.weight_units(weights, groups),
            policy=DamagePolicy(on_damage),
            batch_size=self.batch_size,
            mix=self._mix,
            drop_last=bool(drop_last),
            seed=whole_number("seed", seed, minimum=0),
            buffer_size=_optional("buffer_size", buffer_size),
            chosen_interleave=_optional("interleave", interleave),
            chosen_steps=_optional("steps_per_epoch", steps_per_epoch),
            epoch_traces=None if weights is None else sum(map(len, self._datasets)),
        )
        self._begin(reader, 0)

    @property
    def sources(self) -> list[str]:
        """The location of each dataset, with patterns expanded. `batch.sources` and `trace.source`
        are indices into this list."""
        return [dataset._source.store.location for dataset in self._datasets]

    @property
    def addresses(self) -> Mapping[str, Address]:
        """A mapping from every address of the sources to an `Address`, which gives its family,
        dtype and shape."""
        return describe_addresses(self._reader.store.site_table)

    def filter(self, **conditions: Any) -> TraceStream:
        """Returns a stream of the traces that meet the `conditions` of `OfflineDataset.filter`.

        Unlike `select`, it reads the sources now, so the new stream knows its length.
        """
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
        """Returns a stream in which each trace is replaced by the result of a function.

        Args:
            function: Takes a `Trace` and returns one, such as that of `Trace.with_values`. Its
                random generators are seeded for each step, from the stream's seed.
        """
        return self._with_transform(Transform(function, False))

    def select(self, test: Callable[[Trace], object]) -> TraceStream:
        """Returns a stream without the traces that fail a test.

        In the endless mode other traces take their place. Otherwise batches shrink, and the stream
        has no length.

        Args:
            test: Takes a `Trace`, and returns whether to keep it.
        """
        return self._with_transform(Transform(test, True))

    def __len__(self) -> int:
        """Returns the number of batches that this rank gets in an epoch."""
        has_length = self._is_endless or not self._reader.drops
        self._follow_lightning(has_length)
        if not has_length:
            raise TypeError("a stream with select() has no length, unless it is endless")
        return self._epoch_steps()

    def __iter__(self) -> Iterator[Batch]:
        if (worker := torch.utils.data.get_worker_info()) is not None:
            return _WorkerIterator(self, worker.id, worker.num_workers)
        batches = self._follow_for(callers.starting_loader(), self._batches)
        return (batch for batch in batches if batch is not None)

    def __repr__(self) -> str:
        return (
            f"<TraceStream of {self._reader.count:,} traces from {len(self._datasets)} sources, "
            f"{self._epoch_steps():,} steps an epoch{', endless' if self._is_endless else ''}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state of a copy. The copy keeps a position of its own, unless it is on its
        way to a DataLoader's worker."""
        for_worker = self._prepare_for(callers.starting_loader())
        own = replace(self._latest, is_open=False)
        return {**vars(self), "_own": own, "_reports": self._reports if for_worker else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _STREAMS.add(self)

    def _begin(self, reader: StreamReader, epoch: int) -> None:
        """Sets the stream up to read with `reader`, from the start of an epoch."""
        self._reader, self._readers = reader, _Readers(reader)
        self._reports: Reports | None = None
        #: Whether a worker has chosen the position of its own copy, as by loading a state.
        self._was_chosen = False
        self._own, self._highest = Pass.at(Position(epoch)), 0
        _STREAMS.add(self)
        # Raises now, and on every rank, if the traces can't be dealt out.
        ranks = self._ranks()
        self._steps_from(Position(0, world_size=ranks.world_size if ranks.settled else 1))

    def _with(self, **changes: Any) -> TraceStream:
        """Returns a copy of the stream whose reader has other options."""
        stream = copy.copy(self)
        stream._begin(replace(self._reader, **changes), self.epoch)
        return stream

    def _with_transform(self, transform: Transform) -> TraceStream:
        earlier = self._reader.transforms.chain if self._reader.transforms else ()
        # Two streams with one seed get different noise, unless they have the same traces.
        key = self._reader.seed, int(self._fingerprint(), 16)
        return self._with(transforms=Transforms((*earlier, transform), key))

    def _epoch_steps(self) -> int:
        return self._readers.of(Position(0, world_size=self._ranks().world_size)).steps

    def _fingerprint(self) -> str:
        return checksummed_json.digest([each._source.fingerprint for each in self._datasets])

    @property
    def _latest(self) -> Pass:
        reports = self._own_reports()
        reported = reports and reports.newer(self._steps_from)
        return self._ended(*reported) if reported else self._own

    def _keep(self, latest: Pass) -> None:
        self._own, self._was_chosen = latest, torch.utils.data.get_worker_info() is not None
        if reports := self._own_reports():
            reports.tell(latest)

    def _ended(self, last: Pass, finished: bool) -> Pass:
        """Returns a pass that workers have reported, or the start of the next epoch if they
        finished it."""
        return Pass.at(self._after(replace(last, is_exact=False))) if finished else last

    def _own_reports(self) -> Reports | None:
        """Returns the reports of this process's workers, or None if it has started none."""
        reports = self._reports
        if reports is None or reports.owner != os.getpid():
            return None
        return reports if torch.utils.data.get_worker_info() is None else None

    def _prepare_for(self, consumer: callers.Consumer | None) -> bool:
        """Notes where a DataLoader's new workers begin, and says whether they may read a stream."""
        if consumer is None or not isinstance(
            consumer.loader.dataset, torch.utils.data.IterableDataset
        ):
            return False
        latest, ranks, loader = self._latest, self._ranks(), consumer.loader
        self._reports = self._own_reports() or Reports(latest, ranks)
        every_step = self._is_endless or not self._reader.drops
        direct = loader.dataset is self and loader.batch_size is None and every_step
        self._reports.prepare(consumer, latest, ranks, direct)
        return True

    def _begin_in_worker(self) -> tuple[Pass, Any]:
        """Returns a worker's next pass, and the row of shared memory in which it reports its
        progress."""
        if self._reports is None:  # The stream was made in this worker.
            self._reports = Reports(self._own, self._ranks())
        previous, self._highest = self._reports.previous(self._steps_from), 0
        if not self._was_chosen:
            self._own = self._ended(*previous)
        self._own, self._was_chosen = self._next_pass(), False
        return self._own, self._reports.begin(self._own)

    def _ranks(self) -> Ranks:
        if self._reports is not None and torch.utils.data.get_worker_info() is not None:
            return self._reports.ranks()
        ranks = super()._ranks()
        if reports := self._own_reports():
            reports.tell_ranks(ranks)
        return ranks

    def _versions(self, mix: int) -> tuple[int, ...]:
        return CYCLES, RUNS if mix else SHUFFLED

    def _identity(self, mix: int) -> dict[str, Any]:
        reader = self._readers.of(Position(0, mix=mix))
        return {
            "dataset": self._fingerprint(),
            "num_traces": reader.count,
            "seed": reader.seed,
            "batch_size": self.batch_size,
            "drop_last": reader.drop_last,
            "weights": checksummed_json.digest(reader.weights) if reader.weights else None,
            "steps_per_epoch": reader.chosen_steps,
            "buffer_size": reader.buffer_steps * self.batch_size,
            "interleave": reader.interleave,
        }

    def _steps_from(self, position: Position) -> int:
        if position.world_size > 1 and self._reader.drops and not self._is_endless:
            raise ValueError(
                "select() would leave ranks with different numbers of steps; across ranks it needs "
                "the endless mode (steps_per_epoch=...), or use filter()"
            )
        for world_size, step in position.resizes:
            if step < self._readers.of(Position(0, world_size=world_size)).steps:
                raise ValueError(
                    f"the state is from {world_size} ranks and this stream has "
                    f"{position.world_size}; a stream changes its world size only between epochs"
                )
        return self._readers.of(position).steps

    def _on_ranks(self, position: Position, ranks: Ranks) -> Position:
        moved = super()._on_ranks(position, ranks)
        # After a resize nothing is left of the epoch.
        return moved._replace(step=self._steps_from(moved), resizes=()) if moved.resizes else moved

    def _requests(self, position: Position) -> Iterator[Position]:
        steps = range(position.step, self._steps_from(position))
        return (position._replace(step=step) for step in steps)

    def _batches(self, position: Position) -> Iterator[Batch | None]:
        return self._readers.reading(position).batches(position)

    def _buffers(self, position: Position) -> Buffers | None:
        if self._reader.transforms:  # They are slow enough to be worth doing in the workers.
            return None
        reader = self._readers.reading(position)
        return reader.executor.buffers(reader.plan(position))


class _Readers:
    """A stream's readers, one for each order and rank that it has been asked about."""

    def __init__(self, own: StreamReader) -> None:
        self._own = self._reading = own
        self._all: dict[tuple[int, int, int, int], StreamReader] = {}

    def of(self, position: Position) -> StreamReader:
        """Returns the reader for a position's order and rank."""
        key = position.version, position.mix or self._own.mix, position.rank, position.world_size
        if key not in self._all:
            version, mix, rank, world_size = key
            self._all[key] = replace(
                self._own, whole_cycles=not version, mix=mix, rank=rank, world_size=world_size
            )
        return self._all[key]

    def reading(self, position: Position) -> StreamReader:
        """Returns the reader for a position, after freeing the buffer of any other reader."""
        if (reader := self.of(position)) is not self._reading:
            self._reading.drop_buffer()
            self._reading = reader
        return reader

    def fetch(self, position: Position) -> Batch | None:
        return self.reading(position).fetch(position, position.step)


def _optional(name: str, value: int | None) -> int | None:
    return None if value is None else whole_number(name, value)


def stream_of_parts(stream: TraceStream, parts: list[OfflineDataset]) -> TraceStream:
    """Returns a copy of a stream that reads a part of each source, from the start of the epoch.

    Unless the stream has a `mix`, each trace of a batch comes from anywhere in the buffer.
    """
    fills_a_step = sum(map(len, parts)) >= stream.batch_size * stream._ranks().world_size
    other = stream._with(
        members=stream_sources.members_of(parts),
        drop_last=stream._reader.drop_last and fills_a_step,
        stretches=stream.batch_size,
    )
    other._datasets = parts
    return other


def read_alone(
    stream: TraceStream, parts: list[OfflineDataset], batch_size: int
) -> Iterator[Batch]:
    """Yields an epoch of well-mixed batches from a part of each of a stream's sources.

    They have the stream's weights and functions, and are the same on every rank.
    """
    own, count = stream._reader, sum(map(len, parts))
    weights = own.weights and tuple(w if len(part) else 0 for w, part in zip(own.weights, parts))
    if not count or (weights and not any(weights)):
        return
    reader = replace(
        own,
        members=stream_sources.members_of(parts),
        weights=weights,
        batch_size=batch_size,
        mix=0,
        stretches=batch_size,
        drop_last=False,
        refills=False,
        buffer_size=min(own.buffer_steps * own.batch_size, _SAMPLE_BUFFER, count),
        chosen_steps=None,
        epoch_traces=count if weights else None,
    )
    yield from (batch for batch in reader.batches(Position(0)) if batch is not None)


class _WorkerIterator(Iterator[Batch]):
    """Yields every n-th step of a pass, in one of a DataLoader's n workers."""

    def __init__(self, stream: TraceStream, worker: int, workers: int) -> None:
        self._stream, self._worker, self._workers = stream, worker, workers
        self._pass, self._report = stream._begin_in_worker()
        self._step = self._pass.position.step + worker
        self._steps = stream._steps_from(self._pass.position)

    def __next__(self) -> Batch:
        self._report["asked"] += 1
        while self._step < self._steps:
            batch = self._stream._readers.fetch(self._pass.step(self._step, self._steps))
            self._step += self._workers
            if batch is not None:
                return batch
        self._report["finished"] = True
        raise StopIteration

    def state_dict(self) -> dict[str, int]:
        position = self._pass.position
        return {"epoch": position.epoch, "step": self._step, "world_size": position.world_size}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        position, self._step = self._pass.position._replace(epoch=state["epoch"]), state["step"]
        if state["world_size"] != position.world_size:
            resizes = ((state["world_size"], self._step),)
            self._step = self._stream._steps_from(position._replace(resizes=resizes))
            self._step += self._worker
        self._stream._own = self._pass = Pass.at(position)
        self._report["epoch"] = position.epoch
        self._report["restored"] = len(
            range(position.step + self._worker, self._step, self._workers)
        )
        # A StatefulDataLoader doesn't ask a finished worker again.
        self._report["finished"] = self._step >= self._steps


_STREAMS = weakref.WeakSet[TraceStream]()


def _prepare_streams() -> None:
    """Tells every stream, just before a fork, where any workers are to begin."""
    consumer = callers.starting_loader() if _STREAMS else None
    for stream in list(_STREAMS):
        stream._own = stream._latest  # Only this process can read its workers' reports.
        stream._prepare_for(consumer)


os.register_at_fork(before=_prepare_streams)
