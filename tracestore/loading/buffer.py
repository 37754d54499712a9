"""The shuffle buffer: rows that are read in the order on disk, and handed out in another."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch

from tracestore.errors import CorruptDatasetError
from tracestore.lazy import cached_property
from tracestore.loading.batch.batch import Batch
from tracestore.storage.block_cache import BUFFER_SHARE, BlockCache
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.columns import boundaries
from tracestore.storage.columnar.gathering import CHUNK_BYTES, SMALL, Gatherer, Joined, Lineup
from tracestore.storage.columnar.rows import Rows, Table
from tracestore.storage.outline import STRUCTURE_KEY
from tracestore.storage.store import Store, ignoring_damage

#: A block, as the number of its shelf and its number there.
BlockId = tuple[int, int]
Records = dict[BlockId, tuple[bytes, bytes | None]]


class Buffer:
    """Some rows of a store. Their data is read when the first batch is asked for.

    Args:
        positions: Ascending. A *place* is an index into them.
    """

    def __init__(self, store: Store, positions: np.ndarray, tolerant: bool) -> None:
        self.store, self.positions, self._tolerant = store, positions, tolerant
        #: What workers have read for this buffer.
        self.records: Records = {}
        self._blocks: list[BlockId] = []
        parts = []
        for number, own in store.by_shelf(positions):
            outline, base = store.outline(number, tolerant), store.starts[number]
            low, high = outline.edges.searchsorted(positions[own][[0, -1]] - base, side="right")
            counts = np.diff(positions[own].searchsorted(outline.edges[low - 1 : high + 1] + base))
            used = np.flatnonzero(counts) + (low - 1)
            self._blocks += [(number, block) for block in used.tolist()]
            starts, stops = outline.edges[used], outline.edges[used + 1]
            described = outline.sizes[used], outline.structures[used], outline.mixed[used]
            parts.append((counts[counts > 0], starts + base, stops - starts, *described))
        # For each block: the rows that are wanted, its position, and all its rows.
        self._counts, self._starts, self._lengths, self._sizes, self._structures, self._mixed = map(
            np.concatenate, zip(*parts)
        )
        self._row_bytes = float(self._sizes.sum() / self._lengths.sum())
        self._fits = self._sizes.sum() <= 2 * BUFFER_SHARE * store.cache.limit
        self.cache = BlockCache(store.cache.limit)
        self._chunk = range(0), Table()

    @property
    def shelves(self) -> set[int]:
        return {shelf for shelf, _ in self._blocks}

    @property
    def blocks(self) -> list[BlockId]:
        """Those to read ahead: all, unless there is no room for them."""
        return self._blocks if self._fits else []

    def structures(self) -> np.ndarray:
        """For each place, a number that ascends with the length and the structure."""
        keys, counts, done = [], [], 0
        edges = boundaries(self._counts)
        for block in np.flatnonzero(self._mixed).tolist():
            with ignoring_damage(self._tolerant):  # It is reported when the rows are read.
                shelf, number = self._blocks[block]
                rows = self.store.shelves[shelf].rows(number, keys_only=True)
                wanted = self.positions[edges[block] : edges[block + 1]] - self._starts[block]
                own = rows.array(columns.STRUCTURE, STRUCTURE_KEY, rows.count)[wanted]
                keys += [self._structures[done:block], own]
                counts += [self._counts[done:block], np.ones(len(own), np.int64)]
                done = block + 1
        every = np.concatenate([*keys, self._structures[done:]])
        changes = np.append(True, every[1:] != every[:-1])
        distinct, labels = np.unique(every[changes], return_inverse=True)
        labels = labels.astype(np.min_scalar_type(len(distinct)))[changes.cumsum() - 1]
        return labels.repeat(np.concatenate([*counts, self._counts[done:]]))

    def arrange(self, places: np.ndarray, edges: np.ndarray) -> None:
        """Batch i will be the rows at `places[edges[i] : edges[i + 1]]`."""
        self._places, self._edges = places, edges.tolist()

    def rows(self, batch: int) -> Rows:
        """Raises at damage, whatever the policy."""
        start, stop = self._edges[batch : batch + 2]
        if self._gathered is None:
            if self._lineup is not None:
                joined = self._lineup.table(start, stop)
            else:
                homes, own = (each[start:stop].tolist() for each in self._homes)
                joined = Joined(list(map(self._keep, homes)), own)
            return Rows.of(joined, stop - start, self.store.site_table)
        span, table = self._chunk
        if start not in span:
            gatherer, rows, at_once = self._gathered
            # A worker makes only every n-th batch.
            ahead = 0 if torch.utils.data.get_worker_info() else at_once
            span = range(start, self._edges[bisect_right(self._edges, stop + ahead) - 1])
            table = gatherer.take(rows.take(self._places[start : span.stop]))
            self._chunk = span, table
        piece = table, start - span.start, stop - span.start
        return Rows([piece], stop - start, self.store.site_table)

    @cached_property
    def _gathered(self) -> tuple[Gatherer, np.ndarray, int] | None:
        """The blocks end to end, the row in them of each place, and the rows in a chunk."""
        row_bytes, site_table = self._row_bytes, self.store.site_table
        if not self._fits or row_bytes > SMALL or site_table.hidden:
            return None
        lengths = enumerate(self._lengths.tolist())
        blocks = (Rows.of(self._read(block), count, site_table) for block, count in lengths)
        try:
            gatherer = Gatherer(blocks, int(self._lengths.sum()))
        except CorruptDatasetError:
            return None  # Batch by batch, so that only those with a damaged row fail.
        shifts = (boundaries(self._lengths)[:-1] - self._starts).repeat(self._counts)
        return gatherer, self.positions + shifts, int(CHUNK_BYTES / max(row_bytes, 1))

    @cached_property
    def _lineup(self) -> Lineup | None:
        """For larger rows, which stay in their blocks until a tensor is made of them."""
        if not self._fits or torch.utils.data.get_worker_info():
            return None
        try:
            return Lineup(list(map(self._keep, range(len(self._blocks)))), *self._homes)
        except CorruptDatasetError:
            return None

    @cached_property
    def _homes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row of each batch: its block, and its row in the block."""
        blocks = np.arange(len(self._blocks)).repeat(self._counts)[self._places]
        return blocks, self.positions[self._places] - self._starts[blocks]

    def _keep(self, block: int) -> Block:
        position = self._starts.item(block)
        if (found := self.cache.get(position)) is None:
            self.cache.add(position, found := self._read(block), self._sizes.item(block))
        return found

    def _read(self, block: int) -> Block:
        shelf, number = name = self._blocks[block]
        if (damage := self.store.outline(shelf, self._tolerant).damage) is not None:
            raise type(damage)(*damage.args)
        if (records := self.records.pop(name, None)) is None:
            return self.store.shelves[shelf].block(number)
        return Block(*records, self._lengths.item(block), self.store.shelves[shelf])


class Fill(NamedTuple):
    """One filling of the buffer, and a function that makes its batches."""

    buffer: Buffer
    batches: Callable[[], Iterator[Batch]]


def read_records(store: Store, blocks: Iterable[BlockId]) -> Records:
    """A worker's part in filling a buffer. Damage is left for the training process to find."""
    records = {}
    for shelf, number in blocks:
        with suppress(CorruptDatasetError):
            records[shelf, number] = store.shelves[shelf].records(number)
    return records
