"""The shuffle buffer: blocks that are read in their order on disk, and handed out in another."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.lazy import cached_property
from tracestore.loading.reading.plan import Fill
from tracestore.storage.block_cache import BUFFER_SHARE, KEPT_SHARE
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.columns import boundaries, large_columns
from tracestore.storage.columnar.gathering import BlockPool, ColumnPool, Pool, most_columns
from tracestore.storage.columnar.growing import SMALL
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store

#: A block, as the number of its shelf and its number there.
BlockId = tuple[int, int]
Records = dict[BlockId, tuple[bytes, bytes | None]]

#: A store counts as compressed if its files take less than this share of its decoded size.
_COMPRESSED = 0.9
#: Uncompressed rows of up to so many bytes may consist mostly of small cells. A `BlockPool` would
#: copy those and keep the blocks too, which takes twice the memory of a `ColumnPool`.
_SMALL_UNCOMPRESSED = 4 * SMALL
#: The estimate of a store's decoded size may be too low by this factor.
_MARGIN = 1.25


class Buffer:
    """Reads the blocks of some rows, and gives any of those rows.

    If the whole store fits in memory, the blocks go into the store's own pool, where they stay for
    later epochs. Otherwise the buffer has a pool of its own. If the blocks don't fit, or the rows
    are sparse, it has none, and each batch is read by itself.

    Attributes:
        records: Blocks that workers have read for this buffer.
        row_bytes: The mean decoded size of a row.
    """

    def __init__(self, store: Store, fill: Fill) -> None:
        # A buffer is freed with its fill, so it mustn't hold on to the fill itself.
        self._store, self._extent, self._places = store, fill.extent, fill.places
        extent = fill.extent
        self.records: Records = {}
        self.row_bytes = max(int(extent.sizes.sum() // extent.lengths.sum()), 1)
        self._pool = self._lasting_pool()
        fits = extent.sizes.sum() <= 2 * BUFFER_SHARE * store.cache.limit
        if self._pool is None and fits and not fill.is_sparse:
            kind = ColumnPool if self._has_small_rows and self._suits_columns else BlockPool
            self._pool = kind(int(extent.lengths.sum()), self.row_bytes)
        self._unread = deque[int]() if self._pool is None else deque(self._absent(self._pool))

    @property
    def holds_rows(self) -> bool:
        """Whether the rows are held in memory. Otherwise each batch is read from disk by itself."""
        return self._pool is not None

    @property
    def churns_memory(self) -> bool:
        """Whether making batches decodes blocks that stay in memory for a while, and are then
        replaced by others."""
        if self._pool is None:
            return len(self._store.cache) > 0
        return isinstance(self._pool, BlockPool) and self._pool is not self._store.pool

    @property
    def unread(self) -> int:
        """How many blocks must still be read before the buffer gives rows."""
        return len(self._unread)

    def unread_blocks(self) -> list[BlockId]:
        """Returns the blocks that must still be read."""
        return [
            (shelf, number) for shelf, number in self._extent.blocks[list(self._unread)].tolist()
        ]

    def read(self, count: int) -> None:
        """Reads up to `count` more blocks. A damaged one is left out of the pool."""
        extent, pool = self._extent, self._pool
        for _ in range(min(count, len(self._unread))):
            block = self._unread[0]
            assert pool is not None
            position = extent.starts.item(block)
            if position not in pool and not extent.lost[block]:
                with suppress(CorruptDatasetError):
                    pool.add(position, self._block(block), extent.sizes.item(block))
            self._unread.popleft()

    def rows(self, edges: list[int], used: set[int]) -> list[Rows]:
        """Returns the rows of consecutive batches, given their part of the fill's `edges`.

        Raises CorruptDatasetError if any of them is damaged.

        Args:
            used: The columns that are known to be needed, as for `Pool.select`.
        """
        store, first = self._store, edges[0]
        rows, edges = self._rows[first : edges[-1]].copy(), [edge - first for edge in edges]
        if rows.min() < 0:
            raise CorruptDatasetError(f"{store.location}: a block is damaged")
        if self._pool is None:
            return [store.read(rows[a:b].tolist(), store.cache) for a, b in pairwise(edges)]
        pieces = self._pool.select(rows, edges, used)
        return [Rows([piece], piece[2] - piece[1], store.site_table) for piece in pieces]

    def bytes_held_by(self, places: np.ndarray) -> int:
        """Returns about how much memory the rows at some places take, beyond the pool. Rows that
        are read without a pool hold on to their whole blocks."""
        if self._pool is not None:
            return self.row_bytes * len(places)
        blocks = self._block_edges.searchsorted(places, side="right") - 1
        return int(self._extent.sizes[list(set(blocks.tolist()))].sum())

    @cached_property
    def _block_edges(self) -> np.ndarray:
        return boundaries(self._extent.counts)

    @property
    def _is_compressed(self) -> bool:
        return self._store.stored_bytes < _COMPRESSED * self.row_bytes * self._store.count

    @property
    def _has_small_rows(self) -> bool:
        """Whether the rows are worth putting end to end, even if they are read only once."""
        return self.row_bytes <= (SMALL if self._is_compressed else _SMALL_UNCOMPRESSED)

    @property
    def _suits_columns(self) -> bool:
        """Whether every column is wanted, and there aren't too many to put them end to end."""
        site_table = self._store.site_table
        large = set(site_table.site_addresses[site_table.large > 0])
        width, _ = large_columns(len(large))
        return not site_table.hidden and width <= most_columns(self.row_bytes)

    @cached_property
    def _rows(self) -> np.ndarray:
        """The row in the pool of each of the fill's `places`, or its position if there is no pool.

        It is negative if the block is known to be damaged.
        """
        extent = self._extent
        firsts = extent.starts if self._pool is None else self._pool.find(extent.starts)
        firsts = np.where(extent.lost | (firsts < 0), -self._store.count, firsts)
        rows = extent.positions + (firsts - extent.starts).repeat(extent.counts)
        return rows.take(self._places)

    def _block(self, block: int) -> Block:
        shelf, number = self._extent.blocks[block].tolist()
        if (records := self.records.pop((shelf, number), None)) is None:
            return self._store.shelves[shelf].block(number)
        return Block(*records, self._extent.lengths.item(block), self._store.shelves[shelf])

    def _absent(self, pool: Pool) -> list[int]:
        """Returns the blocks that a pool doesn't hold."""
        return [] if pool.is_full else np.flatnonzero(pool.find(self._extent.starts) < 0).tolist()

    def _keeps_columns(self) -> bool:
        """Returns whether the store is better kept in a `ColumnPool` than in a `BlockPool`.

        A `ColumnPool` decodes every column, used or not. That is a waste for large rows that are
        compressed, so those stay in their blocks if there is room for both of their forms.
        """
        size = self.row_bytes * self._store.count
        has_room = _MARGIN * 2 * size <= KEPT_SHARE * self._store.cache.limit
        is_wasteful = self.row_bytes > SMALL and self._is_compressed
        return self._suits_columns and not (is_wasteful and has_room)

    def _lasting_pool(self) -> Pool | None:
        """Returns the store's own pool, unless the store has turned out not to fit in memory.

        Its exact size would take every shelf's index, and so a download of every remote shelf.
        So it is estimated from the first rows, and the pool is dropped if it grows too large.
        """
        store = self._store
        if not store.may_fit:
            return None
        pool, shape = store.pool, (store.count, self.row_bytes)
        if pool is None:
            pool = ColumnPool(*shape, lasting=True) if self._keeps_columns() else BlockPool(*shape)
        if isinstance(pool, BlockPool) and not self._fits(pool) and self._suits_columns:
            pool = ColumnPool(*shape, lasting=True)  # It needs only half the room.
        store.may_fit = self._fits(pool)
        store.pool = pool if store.may_fit else None
        return store.pool

    def _fits(self, pool: Pool) -> bool:
        """Returns whether a pool that lasts stays within its limit, once it has this buffer's
        blocks. For an empty pool, the size of the whole store is estimated too."""
        size = pool.size + int(self._extent.sizes[self._absent(pool)].sum())
        if pool is not self._store.pool:
            size = max(size, self.row_bytes * self._store.count)
        # Blocks keep their stored form beside the decoded one.
        copies = 1 if isinstance(pool, ColumnPool) else 2
        return copies * size <= KEPT_SHARE * self._store.cache.limit


def read_records(store: Store, blocks: Iterable[BlockId]) -> Records:
    """Reads some blocks in a worker. Damage is left for the training process to find."""
    records = {}
    for shelf, number in blocks:
        with suppress(CorruptDatasetError):
            records[shelf, number] = store.shelves[shelf].records(number)
    return records
