"""Makes any batch of a stream from its epoch and step, so that workers need no other state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np

from tracestore.errors import TraceStoreError
from tracestore.lazy import cached_property
from tracestore.loading.batch.batch import Batch, batch_of
from tracestore.loading.buffer import Fill
from tracestore.loading.damage import DamagePolicy
from tracestore.loading.portable import Portable
from tracestore.loading.sampling.order import DEFAULT_MIX, Options, count_epoch_steps, generator
from tracestore.loading.stream.buffer import StreamBuffer
from tracestore.loading.stream.schedule import ShelfSchedule, ShelfSlice, apportion
from tracestore.loading.stream.sizing import default_buffer_size, default_interleave
from tracestore.storage.store import Store
from tracestore.trace.trace import Trace

_SCHEDULE, _PLAN, _REFILL = range(3)
_BARREN_TRACES = 100_000


@dataclass(frozen=True)
class Transform(Portable):
    function: Callable[[Trace], Any]
    drops: bool

    def __call__(self, trace: Trace) -> Trace | None:
        result = self.function(trace)
        if self.drops:
            return trace if result else None
        if not isinstance(result, Trace):
            raise TypeError(
                f"a function given to map() must return a Trace, not {result!r:.40}; "
                "use select() to drop traces"
            )
        return Trace(
            result.variables, result.log_importance_weight, id=trace.id, source=trace.source
        )


@dataclass(frozen=True)
class StreamReader:
    """
    Attributes:
        members: For each source, its shelves.
        weights: For each source, or None to take every trace once a pass.
        mix: Zero for the default order.
        buffer_size, chosen_interleave: None for what suits the data.
        endless_steps: The chosen length of an epoch, in the endless mode.
    """

    store: Store
    members: Sequence[Sequence[ShelfSlice]]
    weights: tuple[int, ...] | None
    policy: DamagePolicy
    batch_size: int
    mix: int
    drop_last: bool
    seed: int
    rank: int
    world_size: int
    buffer_size: int | None
    chosen_interleave: int | None
    endless_steps: int | None
    transforms: tuple[Transform, ...] = ()
    _current: dict[tuple[int, int], StreamBuffer] = field(
        default_factory=dict, init=False, compare=False
    )

    @cached_property
    def count(self) -> int:
        return sum(member.count for source in self.members for member in source)

    @cached_property
    def steps(self) -> int:
        if self.endless_steps and self.count:
            return self.endless_steps
        return count_epoch_steps(self.count, self.world_size, self.batch_size, self.drop_last)

    @cached_property
    def buffer_steps(self) -> int:
        size = self.buffer_size or default_buffer_size(self.store, not self.mix)
        return max(size // self.batch_size, 2)

    @cached_property
    def interleave(self) -> int:
        sources = sum(map(bool, self.weights or (1,)))
        return self.chosen_interleave or default_interleave(self.store, sources, not self.mix)

    @property
    def drops(self) -> bool:
        return any(transform.drops for transform in self.transforms)

    def fetch(self, request: tuple[int, int]) -> Batch | None:
        """The batch of an epoch and step; None if the transforms dropped all of it."""
        epoch, step = request
        batch = self._plain(epoch, step)
        if not self.transforms:
            return batch
        kept = list(self._transformed(batch))
        if self.endless_steps and self.drops:
            kept += islice(self._refill(epoch, step), len(batch) - len(kept))
        if not kept:
            return None
        traces, indices = zip(*kept)
        return batch_of(traces, indices, batch.skipped, like=self.store.site_table)

    def fills(self, epoch: int, step: int) -> Iterator[Fill]:
        """The buffers for the rest of an epoch. Transforms are left out."""
        while step < self.steps:
            number, at = self._locate(epoch, step)
            buffer = self._buffer(0 if self.endless_steps else epoch, number)
            batches = range(at, min(len(buffer), at + self.steps - step))
            step += len(batches)
            yield Fill(buffer.rows, partial(map, partial(self._batch, buffer), batches))  # type: ignore[arg-type]

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_schedules"}
        return {**state, "_current": {}}

    def _transformed(self, batch: Batch) -> Iterator[tuple[Trace, int]]:
        for trace, index in zip(batch.traces, batch.indices.tolist()):
            result: Trace | None = trace
            for transform in self.transforms:
                result = None if result is None else transform(result)
            if result is not None:
                yield result, index

    def _refill(self, epoch: int, step: int) -> Iterator[tuple[Trace, int]]:
        """Traces for the place of dropped ones: from this buffer's other batches, then beyond."""
        barren = 0
        for batch in self._others(epoch, step):
            barren += len(batch)
            for kept in self._transformed(batch):
                barren = 0
                yield kept
            if barren > min(_BARREN_TRACES, 10 * self.count):
                raise TraceStoreError(f"select() dropped {barren:,} traces in a row")

    def _others(self, epoch: int, step: int) -> Iterator[Batch]:
        number, at = self._locate(epoch, step)
        # At random, or one step after another would be filled with much the same traces.
        random = generator(self.seed, _REFILL, self.rank, number, at)
        for later in count(number):
            buffer = self._buffer(0, later)
            for other in random.permutation(len(buffer)).tolist():
                if (later, other) != (number, at):
                    yield self._batch(buffer, other)

    def _plain(self, epoch: int, step: int) -> Batch:
        number, at = self._locate(epoch, step)
        return self._batch(self._buffer(0 if self.endless_steps else epoch, number), at)

    def _batch(self, buffer: StreamBuffer, at: int) -> Batch:
        return buffer.batch(at, self._first_indices())

    def _first_indices(self) -> Iterator[int]:
        """One trace of each shelf that the stream reads."""
        for source, members in enumerate(self.members):
            for member in members if self.weights is None or self.weights[source] else ():
                first = 0 if member.indices is None else int(member.indices[0])
                yield self.store.starts[member.shelf] + first

    @cached_property
    def _edges(self) -> np.ndarray:
        """The steps at which an epoch's buffers begin. They are even, so that none is tiny."""
        buffers = -(-self.steps // self.buffer_steps)
        return np.arange(buffers + 1) * self.steps // buffers

    def _locate(self, epoch: int, step: int) -> tuple[int, int]:
        if self.endless_steps:
            return divmod(epoch * self.steps + step, self.buffer_steps)
        number = int(self._edges.searchsorted(step, side="right")) - 1
        return number, step - int(self._edges[number])

    def _buffer(self, epoch: int, number: int) -> StreamBuffer:
        if (buffer := self._current.get((epoch, number))) is not None:
            return buffer
        behind = {shelf for earlier in self._current.values() for shelf in earlier.rows.shelves}
        self._current.clear()
        size = self.batch_size
        if self.endless_steps:
            steps, weights = self.buffer_steps, self.weights or (1,)
            starts, stops = (apportion(n * steps * size, weights) for n in (number, number + 1))
        else:
            first, last = self._edges[number : number + 2].tolist()
            steps, share = last - first, len(self._schedules[0])
            starts, stops = ([epoch * share + min(n * size, share)] for n in (first, last))
        parts = [p for each, a, b in zip(self._schedules, starts, stops) for p in each.take(a, b)]
        key = (self.seed, _PLAN, self.rank if self.mix else 0, epoch, number)
        options = Options(size, self.mix or DEFAULT_MIX, self.drop_last)
        rank = None if self.mix else self.rank
        buffer = StreamBuffer(self.store, parts, self.policy, options, key, rank, steps)
        for done in behind - buffer.rows.shelves:
            self.store.release(done)
        return self._current.setdefault((epoch, number), buffer)

    @cached_property
    def _schedules(self) -> list[ShelfSchedule]:
        every = [member for source in self.members for member in source]
        schedules = []
        for number, members in enumerate(self.members if self.weights else [every]):
            total = sum(member.count for member in members)
            if self.drop_last and not self.endless_steps:
                total = self.steps * self.world_size * self.batch_size
            share = range(*(total * n // self.world_size for n in (self.rank, self.rank + 1)))
            if self.endless_steps and total < self.world_size:
                share = range(total)
            # Another world size would take other stretches of the same passes, and repeat them.
            key = (self.seed, _SCHEDULE, number, self.world_size if self.endless_steps else 0)
            weights, buffered = (
                self.weights or (1,),
                min(self.buffer_steps * self.batch_size, len(share)),
            )
            size = None if self.mix else buffered * weights[number] // sum(weights)
            options = self.interleave, self.policy.tolerant, size
            schedules.append(ShelfSchedule(self.store, list(members), share, key, *options))
        return schedules
