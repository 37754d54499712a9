"""Makes any batch of a stream from its epoch and step, so that workers need no other state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count, groupby, islice
from typing import Any

import numpy as np

from tracestore.errors import TraceStoreError
from tracestore.lazy import cached_property
from tracestore.loading.batch.batch import Batch, batch_of
from tracestore.loading.damage import DamagePolicy, scattered
from tracestore.loading.reading.executor import Executor, batch_at
from tracestore.loading.reading.plan import Fill, ReadingPlan
from tracestore.loading.sampling.order import DEFAULT_MIX, Options, count_epoch_steps, generator
from tracestore.loading.sampling.passes import Position
from tracestore.loading.stream.dealing import Dealer
from tracestore.loading.stream.schedule import (
    FixedShare,
    LevelShare,
    ShelfSchedule,
    ShelfSlice,
    apportion,
)
from tracestore.loading.stream.sizing import default_buffer_size, default_interleave
from tracestore.loading.stream.transforms import Transforms
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store
from tracestore.trace.trace import Trace

_SCHEDULE, _PLAN, _REFILL = range(3)
_BARREN_TRACES = 100_000
#: An endless stream's buffer holds a small dataset at most so many times, to start quickly.
_MOST_CYCLES = 32


@dataclass(frozen=True)
class StreamReader:
    """Plans and reads one rank's batches of a stream.

    Attributes:
        members: For each source, its shelves.
        weights: For each source, or None to take every trace once a cycle.
        mix: Zero for the default order.
        buffer_size, chosen_interleave: None for what suits the data.
        chosen_steps: The length of an epoch, if it was given.
        epoch_traces: How many traces an epoch has, if only weights were given.
        whole_cycles: False for the orders before version 3, in which ranks may disagree on a
            cycle, and an endless stream's buffer mixes one cycle with the next.
        stretches: How many stretches of like structure a batch takes in the default order.
        refills: Whether other traces take the place of dropped ones in the endless mode.
    """

    store: Store
    members: Sequence[Sequence[ShelfSlice]]
    weights: tuple[int, ...] | None
    policy: DamagePolicy
    batch_size: int
    mix: int
    drop_last: bool
    seed: int
    buffer_size: int | None
    chosen_interleave: int | None
    chosen_steps: int | None
    epoch_traces: int | None
    transforms: Transforms | None = None
    rank: int = 0
    world_size: int = 1
    whole_cycles: bool = True
    stretches: int = DEFAULT_MIX
    refills: bool = True
    #: The latest fills by epoch and number. Their buffers last for as long as they are here.
    _fills: dict[tuple[int, int], Fill] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def executor(self) -> Executor:
        return Executor(self.store)

    @cached_property
    def count(self) -> int:
        return sum(member.count for source in self.members for member in source)

    @cached_property
    def endless_steps(self) -> int:
        """The length of an epoch in the endless mode, and otherwise zero."""
        each_step = self.batch_size * self.world_size
        return self.chosen_steps or -(-(self.epoch_traces or 0) // each_step)

    @cached_property
    def steps(self) -> int:
        """The number of steps in an epoch."""
        if self.endless_steps and self.count:
            return self.endless_steps
        return count_epoch_steps(self.count, self.world_size, self.batch_size, self.drop_last)

    @cached_property
    def buffer_steps(self) -> int:
        """The number of batches that a buffer holds."""
        size = self.buffer_size or default_buffer_size(self.store, not self.mix)
        return max(size // self.batch_size, 2)

    @cached_property
    def interleave(self) -> int:
        sources = sum(map(bool, self.weights or (1,)))
        return self.chosen_interleave or default_interleave(self.store, sources, not self.mix)

    @property
    def drops(self) -> bool:
        """Whether the stream has a `select`, which may drop traces."""
        return self.transforms is not None and self.transforms.drops

    def batches(self, position: Position) -> Iterator[Batch | None]:
        """Yields the rest of an epoch, with None for a step that the transforms dropped."""
        steps = range(position.step, self.steps)
        if self._must_refill:  # That may take any batch, so it isn't known what to read ahead.
            return map(partial(self.fetch, position), steps)
        batches = self.executor.batches(self.plan(position))
        if self.transforms is None:
            return batches

        def transformed() -> Iterator[Batch | None]:
            with closing(batches):  # The traceback of a function's error would keep the thread.
                yield from map(partial(self._transformed, position), steps, batches)

        return transformed()

    def fetch(self, position: Position, step: int) -> Batch | None:
        """Returns a step of a position's epoch, or None if the transforms dropped all of it."""
        number, at = self._locate(position, step)
        batch = self.executor.batch(self._fill(position.epoch, number), at)
        return self._transformed(position, step, batch)

    def plan(self, position: Position) -> ReadingPlan:
        """Yields the fills for the rest of an epoch. Transforms are left out."""
        step = position.step
        while step < self.steps:
            number, at = self._locate(position, step)
            fill = self._fill(position.epoch, number)
            wanted = range(at, min(len(fill), at + self.steps - step))
            step += len(wanted)
            yield fill, wanted
            if self.endless_steps and step == self.steps and 4 * wanted.stop > len(fill):
                try:
                    fill = self._fill(position.epoch, number + 1)
                except (OSError, TraceStoreError):
                    return  # The epoch that needs this fill plans it again, and reports the error.
                yield fill, range(0)

    def drop_buffer(self) -> None:
        """Frees the shuffle buffer."""
        with self.store.lock:
            self._fills.clear()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_schedules"}
        return {**state, "_fills": {}}

    @property
    def _must_refill(self) -> bool:
        return bool(self.endless_steps) and self.drops and self.refills

    def _transformed(self, position: Position, step: int, batch: Batch) -> Batch | None:
        """Returns a batch after `map` and `select`, or None if no trace is left."""
        if (transforms := self.transforms) is None:
            return batch

        def apply() -> list[tuple[Trace, int]]:
            kept = list(transforms.apply(batch))
            if self._must_refill:
                others = self._refill(transforms, *self._locate(position, step))
                kept += islice(others, len(batch) - len(kept))
            return kept

        position = position._replace(step=step)
        transforms.check_once(batch, position)
        if not (kept := transforms.seeded(position, apply)):
            return None
        traces, indices = zip(*kept)
        return batch_of(traces, indices, batch.skipped)

    def _refill(self, transforms: Transforms, number: int, at: int) -> Iterator[tuple[Trace, int]]:
        """Yields traces to replace dropped ones, first from this buffer's other batches and then
        from later buffers."""
        barren = 0
        for batch in self._others(number, at):
            barren += len(batch)
            for kept in transforms.apply(batch):
                barren = 0
                yield kept
            if barren > min(_BARREN_TRACES, 10 * self.count):
                raise TraceStoreError(f"select() dropped {barren:,} traces in a row")

    def _others(self, number: int, at: int) -> Iterator[Batch]:
        # At random, or one step after another would be filled with much the same traces.
        random = generator(self.seed, _REFILL, self.rank, number, at)
        for later in count(number):
            fill = self._fill(0, later)
            for other in random.permutation(len(fill)).tolist():
                if (later, other) != (number, at):
                    yield self.executor.batch(fill, other)

    @cached_property
    def _first_indices(self) -> list[int]:
        """One trace of each shelf that the stream reads."""
        return [
            self.store.starts[each.shelf] + (0 if each.indices is None else int(each.indices[0]))
            for source, members in enumerate(self.members)
            if self.weights is None or self.weights[source]
            for each in members
        ]

    @cached_property
    def _edges(self) -> np.ndarray:
        """The steps at which an epoch's buffers begin. They are even, so that none is tiny."""
        buffers = -(-self.steps // self.buffer_steps)
        return np.arange(buffers + 1) * self.steps // buffers

    @cached_property
    def _endless_buffer_steps(self) -> int:
        enough = -(-_MOST_CYCLES * self.count // (self.batch_size * self.world_size))
        return min(self.buffer_steps, enough) if self.whole_cycles else self.buffer_steps

    def _locate(self, position: Position, step: int) -> tuple[int, int]:
        """Returns the number of a step's buffer, and the number of its batch there."""
        if self.endless_steps:
            done = position.epoch * self.steps + step - position.unread
            return divmod(done, self._endless_buffer_steps)
        number = int(self._edges.searchsorted(step, side="right")) - 1
        return number, step - int(self._edges[number])

    def _fill(self, epoch: int, number: int) -> Fill:
        """Returns a fill, and forgets the earlier ones and the shelves that only they needed."""
        epoch, fills = 0 if self.endless_steps else epoch, self._fills
        with self.store.lock:
            if (epoch, number) not in fills:
                behind = {shelf for earlier in fills.values() for shelf in earlier.extent.shelves}
                # An endless epoch may begin in the fill before the one that was read ahead.
                kept = {(epoch, number - 1)} if self.endless_steps and not self.drops else set()
                for key in fills.keys() - kept:
                    del fills[key]
                fills[epoch, number] = self._new_fill(epoch, number)
                for done in behind - fills[epoch, number].extent.shelves:
                    self.store.release(done)
            return fills[epoch, number]

    def _new_fill(self, epoch: int, number: int) -> Fill:
        size = self.batch_size
        if self.endless_steps:
            steps, weights = self._endless_buffer_steps, self.weights or (1,)
            starts, stops = (apportion(n * steps * size, weights) for n in (number, number + 1))
        else:
            first, last = self._edges[number : number + 2].tolist()
            steps, share = last - first, len(self._span(self.count))
            starts, stops = ([epoch * share + min(n * size, share)] for n in (first, last))
        parts, cycles = [], []
        for source, (schedule, start, stop) in enumerate(zip(self._schedules, starts, stops)):
            for _, pieces in groupby(schedule.take(start, stop), lambda piece: piece[0]):
                own = [(shelf, rows) for _, shelf, rows in pieces]
                parts += own
                cycles.append((source, sum(len(rows) for _, rows in own)))
        in_turn = bool(self.endless_steps) and self.whole_cycles
        key = (self.seed, _PLAN, self.rank if self.mix and not in_turn else 0, epoch, number)
        options = Options(size, self.mix or self.stretches, self.drop_last)
        dealing = options, key, None if self.mix else self.rank, steps, cycles if in_turn else ()
        dealer = Dealer(self.store, parts, self.policy.tolerant, *dealing)
        places, edges = dealer.batches()
        indices = self.store.indices(dealer.extent.positions, self.policy.tolerant).take(places)
        reread = partial(_reread, self.store, self.policy, indices, self._first_indices)
        return Fill(dealer.extent, indices, places, edges, reread)

    def _dealt(self, total: int) -> int:
        """Returns how many traces of a cycle the ranks get between them."""
        if self.drop_last and not self.endless_steps:
            return self.steps * self.world_size * self.batch_size
        return total

    def _span(self, total: int) -> range:
        """Returns this rank's share of a cycle of `total` traces, for orders in which every cycle
        has the same share."""
        total = self._dealt(total)
        if self.endless_steps and total < self.world_size:
            return range(total)
        return range(*(total * n // self.world_size for n in (self.rank, self.rank + 1)))

    @cached_property
    def _schedules(self) -> list[ShelfSchedule]:
        """A schedule for each weighted source, or a single one if the stream has no weights."""
        every = [member for source in self.members for member in source]
        schedules, weights = [], self.weights or (1,)
        for number, members in enumerate(self.members if self.weights else [every]):
            total = sum(member.count for member in members)
            share: FixedShare | LevelShare = FixedShare(self._span(total))
            share_size = len(self._span(total))
            if self.whole_cycles:
                share_size = max(self._dealt(total) // self.world_size, 1)
                if self.endless_steps:
                    share = LevelShare(total, self.rank, self.world_size)
            # Another world size would take other stretches of the same cycles, and repeat them.
            key = (self.seed, _SCHEDULE, number, self.world_size if self.endless_steps else 0)
            buffered = min(self.buffer_steps * self.batch_size, share_size)
            size = None if self.mix else buffered * weights[number] // sum(weights)
            options = share, share_size, key, self.interleave, self.policy.tolerant, size
            schedules.append(ShelfSchedule(self.store, list(members), *options))
        return schedules


def _reread(
    store: Store, policy: DamagePolicy, nearby: np.ndarray, elsewhere: list[int], indices: list[int]
) -> Batch:
    """Reads a batch that may have damaged traces.

    Args:
        nearby, elsewhere: Traces that can stand in for a batch that is lost: those of its buffer,
            and others for when the whole buffer is lost.
    """

    def read(wanted: list[int]) -> Rows:
        return store.read(store.positions(wanted), store.cache)

    if not policy.tolerant:
        return batch_at(store, read(indices), np.array(indices))
    stand_ins = chain(map(nearby.item, scattered(indices[0], len(nearby))), elsewhere)
    rows, kept, skipped = policy.salvage(read, indices, stand_ins)
    return batch_at(store, rows, np.array(kept), skipped)
