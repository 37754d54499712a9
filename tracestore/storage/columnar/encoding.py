"""Rows to the records of blocks. What holds for a whole column is worked out only once."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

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

#: An encoding, a stride and the bytes.
Section = tuple[int, int, Buffer]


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

    def section(self, start: int, stop: int) -> Section:
        count, stride = stop - start, self.stride
        data: Buffer
        if stride is None:
            data, sizes = self.data[self._edges[start] : self._edges[stop]], self._sizes[start:stop]
            stride = int(sizes[0]) if (sizes == sizes[0]).all() else RAGGED
            if stride == RAGGED:
                data = columns.boundaries(sizes).astype(np.uint32).tobytes() + data
        elif self.shared and count > 1:
            return REPEAT, stride, self.shared
        else:
            data = self.data[start * stride : stop * stride]
        if not stride:
            return RAW, 0, b""
        if stride != RAGGED and count > 1 and (cell := _repeated(data, stride)):
            return REPEAT, stride, cell
        most = len(data) * _WORTHWHILE
        if self.column in _ALWAYS_READ:
            most = min(most, len(data) - _SAVING_PER_TRACE * count)
        if most >= _SMALLEST_FRAME and len(frame := compress(data)) < most:
            return ZSTD, stride, frame
        return RAW, stride, data


def encode_blocks(table: Sequence[Cells], cuts: Sequence[int]) -> Iterator[tuple[bytes, bytes]]:
    """The record of keys and the record of data, for the rows between each two cuts."""
    table = list(table)
    while table[-1].stride == 0:
        table.pop()
    for start, stop in pairwise(cuts):
        sections = [cells.section(start, stop) for cells in table]
        while not sections[-1][2]:  # Columns past the directory's end are empty.
            sections.pop()
        yield _record(sections[:KEY_COLUMNS]), _record(sections[KEY_COLUMNS:])


def _repeated(data: Buffer, stride: int) -> bytes | None:
    """The cell of which the data consists, if there is one."""
    first = bytes(data[:stride])
    if not stride or first != bytes(data[-stride:]):
        return None if stride else first
    words = np.frombuffer(data, np.uint8 if stride % 8 else np.uint64)
    step = stride // words.itemsize
    return first if (words[step:] == words[:-step]).all() else None


def _record(sections: list[Section]) -> bytes:
    directory, end = [len(sections)], 4 + 16 * len(sections)
    parts: list[Buffer] = [b""]
    for encoding, stride, data in sections:
        if padding := -end % 4:  # numpy reads aligned words faster.
            parts.append(bytes(padding))
        start = end + padding
        end = start + len(data)
        directory += encoding, stride, start, end
        parts.append(data)
    parts[0] = struct.pack(f"<{len(directory)}I", *directory)
    return b"".join(parts)
