"""Merges sorted blocks within a bound on memory.

Blocks are read in the order of their first keys. Once a round of them is in memory, every row
before the next block's first key is final; the others, at most a block of each chunk, wait.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tracestore.storage.columnar import columns
from tracestore.storage.columnar.columns import boundaries
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import LocalFolder
from tracestore.storage.manifest import records
from tracestore.storage.manifest.records import Plan
from tracestore.storage.shelf.connections import Connections
from tracestore.storage.shelf.reader import Shelf
from tracestore.storage.shelf.writer import write_shelf

# A row is copied several times on its way through, so only a share of the limit holds rows.
_ROUND_SHARE, _WAITING_SHARE = 1 / 32, 1 / 5
_LARGEST_ROUND = 8 << 20
_ROW_OVERHEAD, _BLOCK_OVERHEAD = 100, 1024
_SMALLEST_FAN_IN, _MOST_PASSES = 4, 12

_BLOCKS = np.dtype(
    [
        ("shelf", "i4"),
        ("block", "i4"),
        ("first", columns.KEY),
        ("last", columns.KEY),
        ("cost", "i8"),
    ]
)


@dataclass(frozen=True)
class Merge:
    """Merges the sorted chunks of some shelves into one sorted sequence of rows.

    Attributes:
        memory: The limit in bytes.
        scratch: The folder and job id for temporary shelves. They are needed only when a block of
            every chunk doesn't fit in memory at once.
        keys_only: Whether to read only the sort keys.
        low, high: Only keys from `low` up to, but not including, `high` take part.
        masks: For each shelf, which of its rows on disk take part, or None if all of them do.
    """

    memory: int
    scratch: tuple[Path, str]
    keys_only: bool = False
    low: bytes | None = None
    high: bytes | None = None
    masks: Sequence[np.ndarray | None] = ()

    def rows(self, shelves: Sequence[Shelf], passes: int = 1) -> Iterator[Rows]:
        """Yields the rows in order. `passes` counts how often they have been merged so far."""
        blocks = self._blocks(shelves)
        if not len(blocks):
            return
        room = max(self.memory * _WAITING_SHARE, _SMALLEST_FAN_IN * blocks["cost"].max())
        if _peak(blocks) <= room or passes == _MOST_PASSES:
            yield from self._merge(shelves, blocks)
            return
        path, job = self.scratch
        with tempfile.TemporaryDirectory(".tmp", f".{job}.", path) as name:
            folder, connections = LocalFolder(name), Connections()
            merged = []
            for part, group in enumerate(_groups(blocks, room)):
                target = folder.path / records.shelf_name(job, part)
                write_shelf(
                    target, Plan(job, "sort", 0, None, {}), part, self._merge(shelves, group)
                )
                probe = Shelf.unlisted(folder, job, part, os.path.getsize(target))
                probe.close()
                merged.append(Shelf(folder, probe.entry, connections, shelves[0].site_table))
            try:
                yield from replace(self, masks=()).rows(merged, passes + 1)
            finally:
                connections.close()

    def _blocks(self, shelves: Sequence[Shelf]) -> np.ndarray:
        """Returns the blocks that take part, with their first and last keys and their memory
        cost."""
        parts = [np.empty(0, _BLOCKS)]
        for number, shelf in enumerate(shelves):
            if (mask := self._mask(number)) is not None and not mask.any():
                continue
            fences = shelf.fences()
            blocks = np.empty(len(fences), _BLOCKS)
            counts = np.diff(np.asarray(shelf.index.ends, np.int64), prepend=0)
            sizes = counts * columns.KEY.itemsize if self.keys_only else shelf.index.sizes
            blocks["shelf"], blocks["block"] = number, np.arange(len(fences))
            blocks["first"], blocks["last"] = fences.T
            blocks["cost"] = np.asarray(sizes, np.int64) + counts * _ROW_OVERHEAD + _BLOCK_OVERHEAD
            wanted = self._within(blocks["last"], blocks["first"])
            if mask is not None:
                wanted &= np.logical_or.reduceat(mask, boundaries(counts)[:-1])
            parts.append(blocks[wanted])
        return np.concatenate(parts)

    def _mask(self, number: int) -> np.ndarray | None:
        return self.masks[number] if self.masks else None

    def _read(self, shelves: Sequence[Shelf], number: int, block: int) -> Rows:
        rows, mask = shelves[number].rows(block, self.keys_only), self._mask(number)
        if mask is None:
            return rows
        return rows.take(np.flatnonzero(mask[slice(*shelves[number].span(block))]))

    def _within(self, last: np.ndarray, first: np.ndarray) -> np.ndarray:
        """Says of each range of keys whether it overlaps the range from `low` to `high`."""
        chosen = np.ones(len(first), bool)
        if self.low is not None:
            chosen &= last >= self.low
        if self.high is not None:
            chosen &= first < self.high
        return chosen

    def _merge(self, shelves: Sequence[Shelf], blocks: np.ndarray) -> Iterator[Rows]:
        blocks = blocks[np.argsort(blocks["first"], kind="stable")]
        edges = boundaries(blocks["cost"])
        round_bytes = min(self.memory * _ROUND_SHARE, _LARGEST_ROUND)
        waiting: list[Rows] = []
        start = 0
        while start < len(blocks):
            # A round grows with the waiting rows, or copying those would be most of the work.
            budget = max(round_bytes, sum(rows.row_bytes().sum() for rows in waiting) / 2)
            stop = min(int(edges.searchsorted(edges[start] + budget)), len(blocks))
            fresh = [
                self._read(shelves, shelf, block)
                for shelf, block in blocks[["shelf", "block"]][start:stop].tolist()
            ]
            rows = Rows.join(waiting + fresh).compacted()
            del fresh
            keys = rows.keys()
            order = np.argsort(keys, kind="stable")
            order = order[self._within(keys, keys)[order]]
            ready = len(order)
            if stop < len(blocks):
                ready = int(keys[order].searchsorted(blocks["first"][stop]))
            waiting, final = [rows.take(order[ready:])], rows.take(order[:ready])
            del rows, keys, order
            if final.count:
                yield final
            start = stop


def _peak(blocks: np.ndarray) -> int:
    """Returns the most memory that blocks with overlapping keys take together."""
    by_first, by_last = np.argsort(blocks["first"]), np.argsort(blocks["last"])
    closed = blocks["last"][by_last].searchsorted(blocks["first"][by_first])
    opened = boundaries(blocks["cost"][by_first])[1:]
    return int((opened - boundaries(blocks["cost"][by_last])[closed]).max())


def _groups(blocks: np.ndarray, room: float) -> list[np.ndarray]:
    """Splits the chunks into groups that can each be merged in one pass."""
    starts = np.r_[0, np.flatnonzero(blocks["first"][1:] <= blocks["last"][:-1]) + 1]
    cuts, used = [], 0
    for start, cost in zip(starts.tolist(), np.maximum.reduceat(blocks["cost"], starts).tolist()):
        if used + cost > room:
            cuts.append(start)
            used = 0
        used += cost
    return np.split(blocks, cuts)
