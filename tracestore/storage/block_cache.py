"""Blocks that were read and checked, kept for the next request."""

from __future__ import annotations

from collections import deque

from tracestore.storage.columnar.block import Block
from tracestore.storage.shelf.connections import no_fork

#: The bound on a reader's buffers and cache, in decoded bytes.
DEFAULT_MEMORY_LIMIT = "256MB"


class BlockCache(dict[int, Block]):
    """Blocks by the position of their first row, up to `limit` decoded bytes.

    The oldest go first. Under random reads that does as well as dropping the least recently used,
    and it leaves a hit as cheap as a lookup in a dict.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self._ages: deque[tuple[int, int]] = deque()

    def add(self, position: int, block: Block, size: int) -> None:
        with no_fork():
            if position in self:
                return
            self[position] = block
            self._ages.append((position, size))
            self.size += size
            while self.size > self.limit:
                oldest, freed = self._ages.popleft()
                del self[oldest]
                self.size -= freed

    def clear(self) -> None:
        with no_fork():
            super().clear()
            self._ages.clear()
            self.size = 0
