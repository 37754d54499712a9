"""Rows to the records of blocks. What holds for a whole column is worked out only once."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice, pairwise, repeat

import numpy as np
import zstandard

from tracestore.storage.columnar import columns
from tracestore.storage.columnar.block import RAGGED, RAW, REPEAT, ZSTD
from tracestore.storage.columnar.columns import KEY_COLUMNS, Buffer
from tracestore.storage.columnar.compression import compress
from tracestore.storage.columnar.rows import Rows

# Decoding costs more than reading, so a section is compressed only if that saves a quarter. The
# numbers that every batch reads must also save enough for each trace to be worth the time.
_WORTHWHILE = 0.75
_ALWAYS_READ = (columns.STRUCTURE, columns.LATENTS, columns.OBSERVED)
_SAVING_PER_TRACE = 256
_SMALLEST_FRAME = 64
_COMPARED_BYTES = 1 << 15
_EXTREMES = np.minimum, np.maximum

#: A section's encoding, stride and size.
Entry = tuple[int, int, int]
Section = tuple[Entry, Buffer]


class Cells:
    """One column of some rows.

    Attributes:
        stride: The size of every cell, or None if they differ.
        shared: The cell that every row has, or None if they differ.
    """

    def __init__(self, rows: Rows, column: int) -> None:
        self.column, self.data = column, memoryview(rows.data(column))
        self.stride: int | None = None
        self.shared: bytes | None = None
        layouts = {t[column].stride if t[column].offsets is None else -1 for t, _, _ in rows.pieces}
        if len(layouts) == 1 and (stride := layouts.pop()) >= 0:
            self.stride, self.shared = stride, _repeated(self.data, stride)
        else:
            self._sizes = rows.sizes(column)
            self._edges = columns.boundaries(self._sizes)

    @property
    def sizes(self) -> np.ndarray | int:
        return self._sizes if self.stride is None else self.stride

    def sections(self, cuts: Sequence[int]) -> Iterator[Section]:
        """One for the rows between each two cuts."""
        stride, data, column = self.stride, self.data, self.column
        if stride == 0 or (self.shared and np.diff(cuts).min() > 1):
            assert stride is not None and self.shared is not None
            return repeat(_section(REPEAT if stride else RAW, stride, self.shared))
        if stride and stride <= _SAVING_PER_TRACE and column in _ALWAYS_READ:
            cells, ends = np.frombuffer(data, f"V{stride}"), np.array(cuts)
            if (cells[ends[:-1]] != cells[ends[1:] - 1]).all():
                parts = (data[a * stride : b * stride] for a, b in pairwise(cuts))
                return (((RAW, stride, len(part)), part) for part in parts)
        pack: Callable[[Buffer], bytes] = compress
        if column == columns.IDENTITY:  # Ids are as small without entropy coding, in half the time.
            pack = zstandard.ZstdCompressor(level=-1).compress
        edges = np.array(cuts)
        if stride is None:
            least, most = (f.reduceat(self._sizes[: cuts[-1]], edges[:-1]) for f in _EXTREMES)
            strides, edges = np.where(least == most, least, RAGGED).tolist(), self._edges[edges]
        else:
            strides, edges = [stride] * len(cuts), edges * stride
        parts = (data[start:stop] for start, stop in pairwise(edges.tolist()))
        return map(self._encode, parts, strides, cuts, cuts[1:], repeat(pack))

    def _encode(
        self, data: Buffer, stride: int, start: int, stop: int, pack: Callable[[Buffer], bytes]
    ) -> Section:
        count = stop - start
        if stride == RAGGED:
            data = columns.boundaries(self._sizes[start:stop]).astype(np.uint32).tobytes() + data
        if stride != RAGGED and count > 1 and (cell := _repeated(data, stride)):
            return _section(REPEAT, stride, cell)
        most = len(data) * _WORTHWHILE
        if self.column in _ALWAYS_READ:
            most = min(most, len(data) - _SAVING_PER_TRACE * count)
        if most >= _SMALLEST_FRAME and len(frame := pack(data)) < most:
            return _section(ZSTD, stride, frame)
        return _section(RAW, stride, data)


def encode_blocks(table: Sequence[Cells], cuts: Sequence[int]) -> Iterator[tuple[bytes, bytes]]:
    """The record of keys and the record of data, for the rows between each two cuts."""
    if len(cuts) > 1:
        for sections in islice(zip(*(cells.sections(cuts) for cells in table)), len(cuts) - 1):
            entries, parts = zip(*sections)
            yield (
                _record(entries[:KEY_COLUMNS], parts[:KEY_COLUMNS]),
                _record(entries[KEY_COLUMNS:], parts[KEY_COLUMNS:]),
            )


def _section(encoding: int, stride: int, data: Buffer) -> Section:
    return (encoding, stride, len(data)), data


def _repeated(data: Buffer, stride: int) -> bytes | None:
    """The cell of which the data consists, if there is one."""
    if not stride:
        return b""
    cell = bytes(data[:stride])
    if cell != bytes(data[-stride:]):
        return None
    step = _COMPARED_BYTES // stride + 1  # So that what is compared stays in the cache.
    pattern, starts = cell * min(step, len(data) // stride), range(0, len(data), step * stride)
    return cell if all(pattern.startswith(data[a : a + len(pattern)]) for a in starts) else None


def _record(entries: tuple[Entry, ...], parts: tuple[Buffer, ...]) -> bytes:
    directory, paddings = _layout(entries)
    if paddings:
        return b"".join(chain([directory], *zip(paddings, parts)))
    return b"".join((directory, *parts))


@lru_cache(maxsize=64)
def _layout(entries: tuple[Entry, ...]) -> tuple[bytes, list[bytes]]:
    """A record's directory, and what goes before each section if any needs padding."""
    while entries and not entries[-1][2]:  # Columns past the directory's end are empty.
        entries = entries[:-1]
    directory, paddings, end = [len(entries)], [], 4 + 16 * len(entries)
    for encoding, stride, size in entries:
        paddings.append(bytes(-end % 4))  # numpy reads aligned words faster.
        start = end + len(paddings[-1])
        end = start + size
        directory += encoding, stride, start, end
    return struct.pack(f"<{len(directory)}I", *directory), paddings if any(paddings) else []
