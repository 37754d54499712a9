"""Reading a shelf: an immutable SQLite file of blocks.

Checksums form a tree. The job's completion record holds the header's, the header those of the
index and the other records, and the index those of the blocks. So bytes are accepted only in the
one place where they were written.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tracestore.errors import CorruptDatasetError, FormatVersionError
from tracestore.lazy import cached_property
from tracestore.storage import checksummed_json
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.compression import decompress, text_limit
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.site_table import SiteTable, split_lines
from tracestore.storage.fs.folder import Folder
from tracestore.storage.manifest.records import Failure, Plan, ShelfEntry, is_plausible
from tracestore.storage.manifest.totals import Totals
from tracestore.storage.shelf.connections import Connections, ShelfFile
from tracestore.trace import limits

T = TypeVar("T")

_ONE = "SELECT (SELECT value FROM unnamed WHERE key = ?)"
# A join, since a subquery would copy the data once more. It gives no row if either is missing.
_TWO = "SELECT a.value, b.value FROM unnamed a, unnamed b WHERE a.key = ? AND b.key = ?"
#: The index is this many arrays of uint64, with an item for each block.
INDEX_ARRAYS = 4


@dataclass(frozen=True)
class ShelfHeader:
    """A shelf's number of traces, the checksum of its header, and the checksums of its records."""

    count: int
    checksum: str
    records: dict[str, Any]


class Index(NamedTuple):
    """A shelf's list of blocks: where each one's rows end, its two checksums and its decoded
    size."""

    ends: Any
    key_checksums: Any
    data_checksums: Any
    sizes: Any


def _has_checksum(record: object, checksum: int) -> bool:
    return type(record) is bytes and xxh3_64_intdigest(record) == checksum


def _renewing(read: Callable[..., T]) -> Callable[..., T]:
    """Decorates a read so that it is tried once more after damage in a downloaded copy, which can
    be fetched again."""

    @wraps(read)
    def attempt(shelf: Shelf, *arguments: Any) -> T:
        try:
            return read(shelf, *arguments)
        except (CorruptDatasetError, FormatVersionError):
            if not shelf._connections.renew(shelf._file):
                raise
        return read(shelf, *arguments)

    return attempt


class Shelf:
    """Reads and checks the records of one shelf. It caches the header and the index, so the file
    may be closed and opened again.

    Args:
        site_table: Where site ids should point; by default into the shelf's own dictionary.
    """

    def __init__(
        self,
        folder: Folder,
        entry: ShelfEntry,
        connections: Connections,
        site_table: SiteTable | None = None,
    ) -> None:
        self.folder, self.entry, self.location = folder, entry, folder.location(entry.name)
        self._file, self._connections = ShelfFile(folder, entry), connections
        if site_table is not None:
            self.site_table = site_table

    @classmethod
    def unlisted(cls, folder: Folder, job: str, part: int, size: int) -> Shelf:
        """Opens a shelf that no completion record lists yet, and trusts its own header."""
        shelf = cls(folder, ShelfEntry(job, part, 0, size, ""), Connections(1))
        entry = replace(shelf.entry, count=shelf.header.count, checksum=shelf.header.checksum)
        shelf.entry = shelf._file.entry = entry
        return shelf

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self.folder, self.entry, self._connections, self.site_table)

    def close(self) -> None:
        self._connections.close()

    def release(self) -> None:
        """Frees the index and the order, which would add up over a stream's epoch."""
        for name in ("order", "indices", "index"):
            vars(self).pop(name, None)

    @cached_property
    @_renewing
    def header(self) -> ShelfHeader:
        try:
            [data] = self._connections.query(self._file, _ONE, ("header",))
        except FormatVersionError as error:
            # A job is of one version, and a record of this version lists the shelf.
            raise (
                checksummed_json.SuspectVersionError.of(error) if self.entry.checksum else error
            ) from None
        if not isinstance(data, bytes):
            raise self._damaged("it has no header")
        entry, checksum = self.entry, xxh3_64_hexdigest(data)
        match checksummed_json.unseal(data, f"the header of {self.location}"):
            case {"job": job, "part": part, "count": int(count), "records": dict(records)} if (
                is_plausible(count, entry.size)
            ):
                if (job, part) != (entry.job, entry.part) or (
                    entry.checksum and (checksum, count) != (entry.checksum, entry.count)
                ):
                    raise CorruptDatasetError(
                        f"{self.location} isn't the shelf that was written under this name"
                    )
                return ShelfHeader(count, checksum, records)
        raise self._damaged("its header is malformed")

    @cached_property
    def index(self) -> Index:
        data = self._record("index", 8 * INDEX_ARRAYS * self.header.count)
        if len(data) % (8 * INDEX_ARRAYS):
            raise self._damaged("its index is malformed")
        arrays = np.frombuffer(data, np.uint64).reshape(INDEX_ARRAYS, -1)
        counts = arrays[0].copy()
        counts[1:] -= arrays[0, :-1]
        if (counts - 1 >= limits.BLOCK_TRACES).any() or counts.sum() != self.header.count:
            raise self._damaged("its index doesn't match its count of traces")
        if (arrays[3] > limits.BLOCK_BYTES).any():
            raise self._damaged(f"a block is past the limit of {limits.BLOCK_BYTES:,} bytes")
        # Batches decode sites only on demand, which is too late for a reader that skips damage.
        self._frame("sites")
        return Index(*(array.data for array in arrays))

    @cached_property
    def order(self) -> np.ndarray | None:
        """The row on disk of each trace in the order of writing, or None if the two orders are
        equal."""
        if "order" not in self.header.records:
            return None
        order = self._array("order", np.dtype(np.uint32), self.header.count)
        seen = np.zeros(len(order) + 1, bool)
        seen[np.minimum(order, len(order))] = True
        if not seen[:-1].all():
            raise self._damaged("its order isn't a permutation")
        return order

    @cached_property
    def indices(self) -> np.ndarray | None:
        """The inverse of `order`: each row's place in the order of writing."""
        if self.order is None:
            return None
        indices = np.empty_like(self.order)
        indices[self.order] = np.arange(len(indices), dtype=indices.dtype)
        return indices

    @cached_property
    def site_table(self) -> SiteTable:
        return SiteTable(self.site_texts(), self.location)

    @cached_property
    def site_ids(self) -> np.ndarray:
        """The site table's id for each site of the shelf's dictionary."""
        texts, numbers = self.site_texts(), self.site_table.numbers
        try:
            return np.fromiter(map(numbers.__getitem__, texts), np.uint32, len(texts))
        except KeyError:
            raise self._damaged("it has an address that its job's record lacks") from None

    def site_texts(self) -> list[bytes]:
        """Returns the shelf's address dictionary, with one line of text for each site."""
        data = self._record("sites")
        if not data.isascii():
            raise self._damaged("its address dictionary is malformed")
        return split_lines(data)

    def fences(self) -> np.ndarray:
        """Returns the first and the last sort key of each block, [blocks, 2]."""
        return self._array("fences", columns.KEY, 2 * len(self.index.ends)).reshape(-1, 2)

    def provenance(self) -> tuple[Plan, tuple[Failure, ...], Totals | None]:
        """Returns the job's plan, the failed runs that were skipped to make this shelf, and its
        totals."""
        match checksummed_json.unseal(self._record("job"), f"the job record of {self.location}"):
            case {"plan": raw, "failures": list(failures)} as record:
                plan = Plan.from_json(raw, self.location)
                if plan.id == self.entry.job:
                    skipped = tuple(Failure.from_json(f, self.location) for f in failures)
                    return plan, skipped, Totals.from_json(record.get("totals"), self.header.count)
        raise self._damaged("its job record is malformed")

    def block(self, number: int, keys_only: bool = False, /) -> Block:
        """Reads a block. With `keys_only`, only its STRUCTURE and IDENTITY columns are read."""
        keys, data = self.records(number, keys_only)
        ends = self.index.ends
        return Block(keys, data, ends[number] - (ends[number - 1] if number else 0), self)

    @_renewing
    def records(self, number: int, keys_only: bool = False, /) -> tuple[bytes, bytes | None]:
        """Returns a block's keys and data as they are stored, after checking their checksums."""
        _, key_checksums, data_checksums, _ = self.index
        query = self._connections.query
        if keys_only:
            [keys], data = query(self._file, _ONE, (f"keys/{number}",)), None
        else:
            found = query(self._file, _TWO, (f"keys/{number}", f"data/{number}"))
            keys, data = found or (None, None)
        is_sound = keys_only or _has_checksum(data, data_checksums[number])
        if not (is_sound and _has_checksum(keys, key_checksums[number])):
            raise self._damaged(f"block {number} fails its checksum")
        return keys, data

    def rows(self, number: int, keys_only: bool = False) -> Rows:
        """Reads a block, and returns all of its rows."""
        start, stop = self.span(number)
        return Rows.of(self.block(number, keys_only), stop - start, self.site_table)

    def first_written(self, keys_only: bool = False) -> Rows:
        """Returns the trace that the shelf was given first."""
        row = 0 if self.order is None else int(self.order[0])
        number = int(np.searchsorted(self.index.ends, row, side="right"))
        row -= self.span(number)[0]
        return self.rows(number, keys_only).cut(row, row + 1)

    def span(self, number: int) -> tuple[int, int]:
        """Returns the rows on disk at which a block starts and stops."""
        ends = self.index.ends
        return ends[number - 1] if number else 0, ends[number]

    def scan(self, keys_only: bool = False) -> Iterator[Rows]:
        """Yields the rows of every block, in the order on disk."""
        return (self.rows(number, keys_only) for number in range(len(self.index.ends)))

    @_renewing
    def _frame(self, key: str) -> bytes:
        """Returns a record that is still compressed, after checking it against the header."""
        expected = self.header.records.get(key)
        [data] = self._connections.query(self._file, _ONE, (key,))
        if not isinstance(data, bytes) or xxh3_64_hexdigest(data) != expected:
            raise self._damaged(f"its {key} record fails its checksum")
        return data

    def _record(self, key: str, most: int | None = None) -> bytes:
        """Returns a decompressed record of at most `most` bytes. By default the limit for text
        applies."""
        data = self._frame(key)
        try:
            limit = text_limit(data) if most is None else min(most, limits.RECORD_BYTES)
            return decompress(data, limit)
        except ValueError as error:
            raise self._damaged(f"bad {key} record: {error}") from None

    def _array(self, key: str, dtype: np.dtype, count: int) -> np.ndarray:
        data = self._record(key, count * dtype.itemsize)
        if len(data) != count * dtype.itemsize:
            raise self._damaged(f"its {key} record has the wrong size")
        return np.frombuffer(data, dtype)

    def _damaged(self, why: str) -> CorruptDatasetError:
        return CorruptDatasetError(f"{self.location} is damaged: {why}")
