"""Encodes rows as the records of blocks. What holds for a whole column is worked out only once."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import chain, pairwise, repeat

import numpy as np
import zstandard

from tracestore.storage.columnar import columns
from tracestore.storage.columnar.block import RAGGED, RAW, REPEAT, ZSTD
from tracestore.storage.columnar.columns import KEY_COLUMNS, Buffer, Column
from tracestore.storage.columnar.compression import compress
from tracestore.storage.columnar.rows import Rows

# Decoding costs more than reading, so a section is compressed only if that saves a quarter. The
# numbers that every batch reads must also save enough for each trace to be worth the time.
_WORTHWHILE = 0.75
_ALWAYS_READ = (columns.STRUCTURE, columns.LATENTS, columns.OBSERVED)
_SAVING_PER_TRACE = 256
_SMALLEST_FRAME = 64
_COMPARED_BYTES = 1 << 15
_CACHED_BYTES = 4 << 20
_EXTREMES = np.minimum, np.maximum

#: A section's encoding, stride and size.
Entry = tuple[int, int, int]
Section = tuple[Entry, Buffer]
#: The entries and the data of one column's sections, block after block.
Sections = tuple[Iterable[Entry], Iterable[Buffer]]


class _Repeated(np.ndarray):
    """Bytes that are known to be one cell over and over, so nothing needs to read them all."""


def repeated_column(cell: bytes, count: int) -> Column:
    """Returns a column with the same cell in `count` rows. Small ones are cached, since every call
    of a model needs the same."""
    make = _tile if len(cell) * count <= _CACHED_BYTES else _tile.__wrapped__
    return Column(make(cell, count).data, len(cell), None)


@lru_cache(maxsize=8)
def _tile(cell: bytes, count: int) -> _Repeated:
    return np.frombuffer(cell * count, np.uint8).view(_Repeated)


def stride_of(rows: Rows, column: int) -> int | None:
    """Returns the size of every cell in a column, or None if the pieces don't all have one
    stride."""
    strides = {t[column].stride if t[column].offsets is None else None for t, _, _ in rows.pieces}
    return strides.pop() if len(strides) == 1 else None


class Cells:
    """One column of some rows.

    Attributes:
        stride: The size of every cell, or None if they differ.
        shared: The cell that every row has, or None if they differ.
    """

    def __init__(self, rows: Rows, column: int) -> None:
        self.column, self.data = column, memoryview(rows.data(column))
        self.stride = stride = stride_of(rows, column)
        self.shared: bytes | None = None
        if stride is not None:
            known = type(self.data.obj) is _Repeated
            self.shared = bytes(self.data[:stride]) if known else _repeated(self.data, stride)
        else:
            self._sizes = rows.sizes(column)
            self._edges = columns.boundaries(self._sizes)

    def sections(self, cuts: Sequence[int], counts: Sequence[int]) -> Sections:
        """Returns a section for the rows between each two cuts. `counts` are the numbers of
        rows."""
        stride, data, column = self.stride, self.data, self.column
        if stride == 0 or (self.shared and min(counts) > 1):
            assert stride is not None and self.shared is not None
            entry = REPEAT if stride else RAW, stride, stride
            return [entry] * len(counts), [self.shared] * len(counts)
        if stride is None:
            own, starts = self._sizes[cuts[0] : cuts[-1]], np.subtract(cuts[:-1], cuts[0])
            least, most = (extreme.reduceat(own, starts) for extreme in _EXTREMES)
            strides = np.where(least == most, least, RAGGED).tolist()
            edges = self._edges[cuts].tolist()
        else:
            strides, edges = [stride] * len(counts), [cut * stride for cut in cuts]
        parts = [data[start:stop] for start, stop in pairwise(edges)]
        pack: Callable[[Buffer], bytes] = compress
        if column == columns.IDENTITY:  # Ids are as small without entropy coding, in half the time.
            pack = zstandard.ZstdCompressor(level=-1).compress
        if stride and stride <= _SAVING_PER_TRACE and self._vary_within(cuts):
            if column in _ALWAYS_READ:
                return zip(repeat(RAW), strides, map(len, parts)), parts
            if column == columns.IDENTITY and min(counts) >= _SMALLEST_FRAME:
                frames = list(map(pack, parts))
                if max(map(len, frames)) < min(counts) * stride * _WORTHWHILE:
                    return zip(repeat(ZSTD), strides, map(len, frames)), frames
        entries, sections = zip(*map(self._encode, parts, strides, cuts, cuts[1:], repeat(pack)))
        return entries, sections

    def _vary_within(self, cuts: Sequence[int]) -> bool:
        """Returns whether the first cell of every block differs from its last."""
        cells, ends = np.frombuffer(self.data, f"S{self.stride}"), np.array(cuts)
        return bool((cells.take(ends[:-1]) != cells.take(ends[1:] - 1)).all())

    def _encode(
        self, data: Buffer, stride: int, start: int, stop: int, pack: Callable[[Buffer], bytes]
    ) -> Section:
        """Returns one block's section, as a repeated cell, compressed or raw, whichever is worth
        it."""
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


def encode_blocks(table: Sequence[Cells], cuts: Sequence[int]) -> tuple[list[bytes], list[bytes]]:
    """Returns the records of keys and the records of data, for the rows between each two cuts."""
    counts = [stop - start for start, stop in pairwise(cuts)]
    sections = [cells.sections(cuts, counts) for cells in table]
    keys, data = sections[:KEY_COLUMNS], sections[KEY_COLUMNS:]
    return _records(keys), _records(data) if data else [_layout(())[0]] * len(counts)


def _section(encoding: int, stride: int, data: Buffer) -> Section:
    return (encoding, stride, len(data)), data


def _repeated(data: Buffer, stride: int) -> bytes | None:
    """Returns the cell that the data repeats from start to end, or None if the cells differ."""
    if not stride:
        return b""
    cell = bytes(data[:stride])
    if cell != bytes(data[-stride:]):
        return None
    step = _COMPARED_BYTES // stride + 1  # So that what is compared stays in the cache.
    pattern, starts = cell * min(step, len(data) // stride), range(0, len(data), step * stride)
    return cell if all(pattern.startswith(data[a : a + len(pattern)]) for a in starts) else None


def _records(sections: Sequence[Sections]) -> list[bytes]:
    """Joins the sections of several columns into one record for each block."""
    entries, parts = zip(*sections)
    directories, paddings = zip(*map(_layout, zip(*entries)))
    if not any(paddings):
        return list(map(b"".join, zip(directories, *parts)))
    return [
        b"".join(chain([directory], *zip(before or repeat(b""), own)))
        for directory, before, own in zip(directories, paddings, zip(*parts))
    ]


@lru_cache(maxsize=64)
def _layout(entries: tuple[Entry, ...]) -> tuple[bytes, list[bytes]]:
    """Returns a record's directory, and the padding before each section if any needs some."""
    while entries and not entries[-1][2]:  # Columns past the directory's end are empty.
        entries = entries[:-1]
    directory, paddings, end = [len(entries)], [], 4 + 16 * len(entries)
    for encoding, stride, size in entries:
        paddings.append(bytes(-end % 4))  # numpy reads aligned words faster.
        start = end + len(paddings[-1])
        end = start + size
        directory += encoding, stride, start, end
    return struct.pack(f"<{len(directory)}I", *directory), paddings if any(paddings) else []
