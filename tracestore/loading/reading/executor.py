"""Reads the batches of any plan, ahead of the loop that takes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import pairwise
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.loading.batch.batch import Batch, make_ahead
from tracestore.loading.reading.ahead import ahead, is_reading_thread
from tracestore.loading.reading.buffer import Buffer
from tracestore.loading.reading.plan import Fill, ReadingPlan
from tracestore.storage.block_cache import BUFFER_SHARE, READY_SHARE
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store

T = TypeVar("T")
#: Batches that are made together. In the place of one with damaged rows is a function that rereads
#: it, so that the error, or the user's `on_damage`, comes in the loop's own thread and turn.
Chunk = list[Batch | Callable[[], Batch]]
#: Each buffer of a plan with its batches, which read whatever it still lacks.
Buffers = Iterator[tuple[Buffer, Iterator[Batch]]]

#: A chunk has about so many bytes, however small a batch is.
CHUNK_BYTES = 1 << 20
#: What the Python objects of a batch take, and those of each tensor that is made ahead for it.
_BATCH_BYTES, _TENSOR_BYTES = 2048, 512
#: The thread can be stopped after it has read so many blocks.
_BLOCKS_AT_ONCE = 32
#: The next buffer is read between the chunks of this part of the current one.
_OVERLAP_START, _OVERLAP_LENGTH = 0.15, 0.7


class Executor:
    """Makes batches from a store. It notes which columns and tensors the loop uses, and makes those
    of later batches in advance."""

    def __init__(self, store: Store) -> None:
        self._store = store
        #: A buffer lasts for as long as a plan, or whatever makes plans, holds its fill.
        self._buffers = WeakKeyDictionary[Fill, Buffer]()
        self._columns: set[int] = set()
        #: The keys that the loop has asked for within the current chunk, and within an earlier one.
        self._asked: set[str] = set()
        self._keys: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Executor, (self._store,)

    def batches(self, plan: ReadingPlan) -> Generator[Batch, None, None]:
        """Yields a plan's batches. While the loop is busy, a thread reads and decodes them
        ahead."""
        store = self._store
        room = int(READY_SHARE * store.cache.limit)
        with closing(ahead(self._overlapped(plan), store.lock, room)) as chunks:
            yield from self._unpacked(chunks)

    def batch(self, fill: Fill, number: int) -> Batch:
        """Returns one batch of a fill, without a thread."""
        return next(self._without_thread(fill, range(number, number + 1)))

    def buffers(self, plan: ReadingPlan) -> Buffers:
        """Yields each buffer before it is read, with its batches, so that workers can read it."""
        buffers = (
            (self._buffer(fill), self._without_thread(fill, wanted))
            for fill, wanted in plan
            if wanted
        )
        return self._locked(buffers)

    def _without_thread(self, fill: Fill, wanted: range) -> Iterator[Batch]:
        return self._unpacked(chunk for chunk, _ in self._locked(self._chunks(fill, wanted)))

    def _locked(self, items: Iterable[T | None]) -> Iterator[T]:
        """Yields the items that aren't None, and holds the store's lock while each is made."""
        remaining = filter(None, items)
        while True:
            with self._store.lock:
                item = next(remaining, None)
            if item is None:
                return
            yield item
            del item

    def _unpacked(self, chunks: Iterable[Chunk]) -> Iterator[Batch]:
        """Yields the batches of each chunk, and notes which keys the loop has asked them for."""
        for chunk in chunks:
            for each in chunk:
                yield each if isinstance(each, Batch) else each()
            if self._asked:
                self._keys = tuple(self._asked)
                self._asked.clear()

    def _overlapped(self, plan: ReadingPlan) -> Iterator[tuple[Chunk, int] | None]:
        """Yields the chunks of a plan, and between them reads the next buffer bit by bit."""
        upcoming = _Upcoming(plan, self._buffer)
        while (planned := upcoming.take()) is not None:
            fill, wanted = planned
            made = wanted.start
            for item in self._chunks(fill, wanted):
                yield item
                if item is not None:
                    made += len(item[0])
                    share = (made / len(fill) - _OVERLAP_START) / _OVERLAP_LENGTH
                    if share > 0:
                        yield from upcoming.read(min(share, 1))
            del planned, fill

    def _chunks(self, fill: Fill, wanted: range) -> Iterator[tuple[Chunk, int] | None]:
        """Yields some batches of a fill in chunks, each with its size. Before it reads more of the
        buffer, it yields None."""
        if not wanted:
            return
        buffer, limit = self._buffer(fill), self._store.cache.limit
        while buffer.unread:
            yield None
            buffer.read(_BLOCKS_AT_ONCE)
        large_bytes = cache(self._large_bytes)
        while wanted:
            if buffer.churns_memory:
                yield None
            keys, places = self._keys, fill.places_of(wanted.start)
            size = max(buffer.bytes_held_by(places), large_bytes(keys) * len(places))
            size += _BATCH_BYTES + _TENSOR_BYTES * len(keys)
            at_once = max(min(CHUNK_BYTES, int(READY_SHARE * limit)) // size, 1)
            if not buffer.holds_rows:  # Reading may fail, and the earlier batches must come first.
                at_once = 1
            numbers, wanted = wanted[:at_once], wanted[at_once:]
            chunk = self._chunk(fill, buffer, numbers, keys if size <= BUFFER_SHARE * limit else ())
            yield chunk, size * len(numbers)

    def _large_bytes(self, keys: tuple[str, ...]) -> int:
        """Returns the most bytes that one trace's large observations at some keys take as tensors,
        or the size of the largest observation if that is more. The stored size doesn't tell, since
        zeros aren't stored."""
        site_table = self._store.site_table
        sizes = site_table.large_sizes
        if not (widest := int(sizes.max(initial=0))):
            return 0
        sites = (site_table.by_address.get(key) or site_table.by_name.get(key, []) for key in keys)
        return max(sum(int(sizes[own].max(initial=0)) for own in sites), widest)

    def _chunk(self, fill: Fill, buffer: Buffer, numbers: range, keys: tuple[str, ...]) -> Chunk:
        """Returns the batches of a fill that have these numbers, with `keys` stacked in advance."""
        edges = fill.edges[numbers.start : numbers.stop + 1]
        try:
            parts = buffer.rows(edges, self._columns)
            batches = [
                batch_at(self._store, rows, fill.indices[start:stop].copy())
                for rows, (start, stop) in zip(parts, pairwise(edges))
            ]
        except CorruptDatasetError:
            if len(numbers) == 1:
                return [partial(fill.reread, fill.indices_of(numbers.start))]
            singly = (self._chunk(fill, buffer, range(each, each + 1), keys) for each in numbers)
            return [batch for [batch] in singly]
        make_ahead(batches, keys, self._asked)
        return [*batches]

    def _buffer(self, fill: Fill) -> Buffer:
        if (buffer := self._buffers.get(fill)) is None:
            buffer = self._buffers[fill] = Buffer(self._store, fill)
        return buffer


class _Upcoming:
    """The next fill of a plan. An error in planning or reading it waits until its turn has come."""

    def __init__(self, plan: ReadingPlan, buffer_of: Callable[[Fill], Buffer]) -> None:
        self._plan, self._buffer_of = plan, buffer_of
        self._planned: tuple[Fill, range] | None = None
        self._errors: list[Exception] = []

    def read(self, share: float) -> Iterator[None]:
        """Reads until a share of the fill's blocks are in memory, and yields after every few.

        Only the reading thread does so. In the loop's own thread an error may come from the user's
        signal handler, and must not wait.
        """
        if self._errors or not is_reading_thread():
            return
        try:
            self._planned = self._planned or next(self._plan, None)
            if self._planned is not None:
                fill, _ = self._planned
                buffer, left = self._buffer_of(fill), (1 - share) * len(fill.extent.blocks)
                while buffer.unread > left:
                    buffer.read(min(math.ceil(buffer.unread - left), _BLOCKS_AT_ONCE))
                    yield None
        except Exception as error:
            self._errors.append(error)

    def take(self) -> tuple[Fill, range] | None:
        """Returns the fill with its wanted batches, or None at the end of the plan."""
        planned, self._planned = self._planned, None
        if self._errors and (planned is None or planned[1]):
            raise self._errors.pop()
        return planned or next(self._plan, None)


def batch_at(store: Store, rows: Rows, indices: np.ndarray, skipped: int = 0) -> Batch:
    """Returns a batch of some rows. In a store of several datasets, it says which each is from."""
    if len(store.snapshots) == 1:
        return Batch(rows, indices, None, skipped)
    starts = np.array(store.source_starts)
    sources = starts.searchsorted(indices, side="right") - 1
    return Batch(rows, indices - starts[sources], sources, skipped)
