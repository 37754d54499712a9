"""A block: a stretch of traces as two records, one of sort keys and one of everything else.

A record is a count, a directory and sections, one for each column. A section is decoded only when
its column is read.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from tracestore.errors import CorruptDatasetError, FormatVersionError
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.columns import EMPTY, KEY_COLUMNS, STRIDES, Column
from tracestore.storage.columnar.compression import decompress
from tracestore.storage.columnar.rows import Table
from tracestore.trace import limits

RAW, ZSTD, REPEAT = range(3)
RAGGED = 0xFFFFFFFF
_COUNT = struct.Struct("<I")
_ENTRY = struct.Struct("<IIII")  # Encoding, stride, and where the section starts and ends.
_read_count, _read_entry = _COUNT.unpack_from, _ENTRY.unpack_from

_MULTIPLES_OF_4 = bytes(range(0, 256, 4))
_MOST_SITE_BYTES = 4 * limits.VARIABLES


class BlockOwner(Protocol):
    """What a block needs from its shelf."""

    location: str

    @property
    def site_ids(self) -> np.ndarray: ...


class Block(Table):
    """A table whose columns are decoded on first use. Its records were checksummed when read."""

    __slots__ = ("_budget", "_data", "_keys", "_owner", "count")

    def __init__(self, keys: bytes, data: bytes | None, count: int, owner: BlockOwner) -> None:
        self._keys, self._data, self.count, self._owner = keys, data, count, owner
        self._budget = limits.BLOCK_BYTES

    @property
    def location(self) -> str:
        return self._owner.location

    @property
    def width(self) -> int:
        return KEY_COLUMNS + (0 if self._data is None else self._sections(self._data))

    def stored_sizes(self) -> Iterator[tuple[int, int]]:
        """Yields the number of each column, with the bytes that it takes on disk."""
        for first, record in ((0, self._keys), (KEY_COLUMNS, self._data or _COUNT.pack(0))):
            for section in range(self._sections(record)):
                _, _, start, stop = _read_entry(record, _COUNT.size + _ENTRY.size * section)
                yield first + section, stop - start

    def repeat_mark(self, column: int) -> tuple[object, ...] | None:
        """Returns None unless a column is stored as one cell for all rows. Otherwise it returns a
        value that is equal for blocks with the same cell, without decoding anything."""
        record, section = self._locate(column)
        if record is None or section >= self._sections(record):
            return None
        encoding, stride, start, stop = _read_entry(record, 4 + 16 * section)
        return (self._owner, stride, record[start:stop]) if encoding == REPEAT else None

    def __missing__(self, column: int) -> Column:
        decoded = self.decode(column)
        if self.setdefault(column, decoded) is decoded:  # Another thread may have been quicker.
            self._budget -= len(decoded.data) + 4 * (self.count + 1) * (decoded.offsets is not None)
        return decoded

    def decode(self, column: int) -> Column:
        """Returns a column without caching it in the block. Raises if its section is malformed."""
        if column in self:
            return self[column]
        record, section = self._locate(column)
        assert record is not None, "only the keys of this block were read"
        count = self.count
        try:
            if section >= _read_count(record)[0] and column not in STRIDES:
                return EMPTY
            encoding, stride, start, stop = _read_entry(record, 4 + 16 * section)
            data = memoryview(record)[start:stop]
            if encoding == ZSTD:
                data = memoryview(decompress(data, self._budget))
            elif encoding == REPEAT:
                if len(data) * count > self._budget:
                    raise ValueError("it is past the limit for a block")
                data = memoryview(data.tobytes() * count)
            elif encoding != RAW:
                raise FormatVersionError.found(self.location, f"the encoding {encoding}")
            offsets = None
            if stride == RAGGED and column not in STRIDES:
                offsets, data = data[: 4 * count + 4].cast("I"), data[4 * count + 4 :]
                if offsets[0] or offsets[count] != len(data):
                    raise ValueError("its offsets don't span it")
            elif stride * count != len(data) or stride != STRIDES.get(column, stride):
                raise ValueError("it has the wrong size")
            if column == columns.SITES:
                if len(data) > _MOST_SITE_BYTES:
                    raise ValueError(f"it is past the limit of {limits.VARIABLES:,} variables")
                if stride % 4 if offsets is None else offsets.tobytes()[::4].strip(_MULTIPLES_OF_4):
                    raise ValueError("a row ends within an id")
                data = self._owner.site_ids.take(np.frombuffer(data, np.uint32)).data.cast("B")
        except (ValueError, TypeError, IndexError, struct.error) as error:
            name = columns.column_name(column)
            raise CorruptDatasetError(f"{self.location}: bad {name} section: {error}") from None
        return Column(data, stride, offsets)

    def _locate(self, column: int) -> tuple[bytes | None, int]:
        """Returns the record that holds a column, and the number of its section there."""
        return (self._keys, column) if column < KEY_COLUMNS else (self._data, column - KEY_COLUMNS)

    def _sections(self, record: bytes) -> int:
        """Returns the number of sections in a record."""
        count = int.from_bytes(record[: _COUNT.size], "little")
        if _COUNT.size + _ENTRY.size * count > len(record):
            raise CorruptDatasetError(f"{self.location}: a block's directory is cut short")
        return count
