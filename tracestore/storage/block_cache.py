"""The cache of blocks that were read, and how a reader's `memory_limit` is shared out."""

from __future__ import annotations

from collections import deque

import numpy as np

from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.rows import Piece
from tracestore.storage.shelf.connections import no_fork

#: The bound on a reader's buffers and cache, in decoded bytes.
DEFAULT_MEMORY_LIMIT = "256MB"
#: A buffer is planned to take this part of the memory limit. The rest is room for the stored form
#: of its blocks, for its index arrays, for the next buffer, and for the batches that are ready.
BUFFER_SHARE = 1 / 4
#: The batches that are made ahead of the loop take about this part.
READY_SHARE = 1 / 16
#: A store that takes at most this part stays decoded between epochs, in place of the buffers.
KEPT_SHARE = 3 / 4
#: After so many searches with no new block, a directory of the blocks is worth making.
_SETTLED = 4


class BlockCache(dict[int, Block]):
    """Blocks by the position of their first row, up to `limit` decoded bytes.

    The oldest go first. Under random reads that does as well as dropping the least recently used,
    and it leaves a hit as cheap as a lookup in a dict.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self._ages: deque[tuple[int, int]] = deque()
        #: The blocks in order, with their first and last positions, while none is being added.
        self._directory: tuple[np.ndarray, ...] | None = None
        self._searches = 0

    def add(self, position: int, block: Block, size: int) -> None:
        """Adds a block of `size` decoded bytes, and drops the oldest ones if the cache is over its
        limit."""
        with no_fork():
            if position in self:
                return
            self[position], self._directory, self._searches = block, None, 0
            self._ages.append((position, size))
            self.size += size
            while self.size > self.limit:
                oldest, freed = self._ages.popleft()
                del self[oldest]
                self.size -= freed

    def find(self, positions: list[int]) -> list[Piece] | None:
        """Returns a one-row piece for each position, found with array operations. Returns None if
        any block is missing, or if blocks are still being added."""
        with no_fork():
            self._searches += 1
            if self._directory is None and self._searches > _SETTLED and self:
                starts, blocks = np.array(sorted(self)), np.empty(len(self), object)
                for number, start in enumerate(starts.tolist()):
                    blocks[number] = self[start]
                self._directory = blocks, starts, starts + [block.count for block in blocks]
            if self._directory is None:
                return None
            blocks, starts, stops = self._directory
        wanted = np.array(positions)
        found = starts.searchsorted(wanted, side="right") - 1
        rows = wanted - starts[found]
        if rows.min() < 0 or (wanted >= stops[found]).any():
            return None
        return list(zip(blocks[found].tolist(), rows.tolist(), (rows + 1).tolist()))

    def clear(self) -> None:
        with no_fork():
            super().clear()
            self._ages.clear()
            self.size, self._directory = 0, None
