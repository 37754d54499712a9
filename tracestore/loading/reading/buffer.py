"""The blocks of a fill in memory: read in the order on disk, and handed out in another."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.lazy import cached_property
from tracestore.loading.reading.plan import Extent
from tracestore.storage.block_cache import BUFFER_SHARE, KEPT_SHARE
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.gathering import BlockPool, ColumnPool, Pool
from tracestore.storage.columnar.growing import SMALL
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store

#: A block, as the number of its shelf and its number there.
BlockId = tuple[int, int]
Records = dict[BlockId, tuple[bytes, bytes | None]]


class Buffer:
    """Reads the blocks of some rows, and gives any of those rows.

    If the whole store fits in memory, the blocks go into the store's own pool, where they stay for
    later epochs. Otherwise the buffer has a pool of its own. If the blocks don't fit, or the rows
    are sparse, it has none, and each batch is read by itself.

    Attributes:
        records: Blocks that workers have read for this buffer.
        row_bytes: The mean decoded size of a row.
    """

    def __init__(self, store: Store, extent: Extent, is_sparse: bool) -> None:
        self._store, self._extent = store, extent
        self.records: Records = {}
        self.row_bytes = max(int(extent.sizes.sum() // extent.lengths.sum()), 1)
        self._pool = self._lasting_pool()
        fits = extent.sizes.sum() <= 2 * BUFFER_SHARE * store.cache.limit
        if self._pool is None and fits and not is_sparse:
            # Observations that aren't wanted shouldn't be decoded, however small they are.
            is_small = self.row_bytes <= SMALL and not store.site_table.hidden
            self._pool = (ColumnPool if is_small else BlockPool)(int(extent.lengths.sum()))
        self._unread = deque[int]() if self._pool is None else deque(self._absent(self._pool))

    @property
    def holds_rows(self) -> bool:
        return self._pool is not None

    @property
    def unread(self) -> int:
        """How many blocks must still be read before the buffer gives rows."""
        return len(self._unread)

    def unread_blocks(self) -> list[BlockId]:
        return [
            (shelf, number) for shelf, number in self._extent.blocks[list(self._unread)].tolist()
        ]

    def read(self, count: int) -> None:
        """Reads up to so many more blocks. A damaged one is left out of the pool."""
        extent, pool = self._extent, self._pool
        for _ in range(min(count, len(self._unread))):
            block = self._unread[0]
            assert pool is not None
            position = extent.starts.item(block)
            if position not in pool and not extent.lost[block]:
                with suppress(CorruptDatasetError):
                    pool.add(position, self._block(block), extent.sizes.item(block))
            self._unread.popleft()

    def rows(self, places: np.ndarray, edges: list[int], used: set[int]) -> list[Rows]:
        """Returns the rows at `places[edges[i] : edges[i + 1]]` for each i.

        Raises CorruptDatasetError if any of them is damaged.

        Args:
            used: The columns that are known to be needed, as for `Pool.select`.
        """
        store, rows = self._store, self._rows.take(places)
        if rows.min() < 0:
            raise CorruptDatasetError(f"{store.location}: a block is damaged")
        if self._pool is None:
            return [store.read(rows[a:b].tolist(), store.cache) for a, b in pairwise(edges)]
        pieces = self._pool.select(rows, edges, used)
        return [Rows([piece], piece[2] - piece[1], store.site_table) for piece in pieces]

    @cached_property
    def _rows(self) -> np.ndarray:
        """For each place, its row in the pool, or else its position in the store. It is negative
        if the block is known to be damaged."""
        extent = self._extent
        firsts = extent.starts if self._pool is None else self._pool.find(extent.starts)
        firsts = np.where(extent.lost | (firsts < 0), -self._store.count, firsts)
        return extent.positions + (firsts - extent.starts).repeat(extent.counts)

    def _block(self, block: int) -> Block:
        shelf, number = self._extent.blocks[block].tolist()
        if (records := self.records.pop((shelf, number), None)) is None:
            return self._store.shelves[shelf].block(number)
        return Block(*records, self._extent.lengths.item(block), self._store.shelves[shelf])

    def _absent(self, pool: Pool) -> list[int]:
        """Returns the blocks that a pool doesn't hold."""
        return np.flatnonzero(pool.find(self._extent.starts) < 0).tolist()

    def _lasting_pool(self) -> Pool | None:
        """Returns the store's own pool, unless the store has turned out not to fit in memory.

        Its exact size would take every shelf's index, and so a download of every remote shelf.
        So it is estimated from the first rows, and the pool is dropped if it grows too large.
        """
        store = self._store
        if not store.may_fit:
            return None
        # Observations that aren't wanted stay stored, beside the decoded form of the others.
        hides = bool(store.site_table.hidden)
        room = KEPT_SHARE * store.cache.limit / (2 if hides else 1)
        if store.pool is None and self.row_bytes * store.count <= room:
            store.pool = BlockPool(store.count) if hides else ColumnPool(store.count, lasting=True)
        if (pool := store.pool) is None or (
            pool.size + self._extent.sizes[self._absent(pool)].sum() > room
        ):
            store.pool, store.may_fit = None, False
        return store.pool


def read_records(store: Store, blocks: Iterable[BlockId]) -> Records:
    """Reads some blocks in a worker. Damage is left for the training process to find."""
    records = {}
    for shelf, number in blocks:
        with suppress(CorruptDatasetError):
            records[shelf, number] = store.shelves[shelf].records(number)
    return records
