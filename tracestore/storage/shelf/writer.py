"""Writing a shelf, one sorted chunk at a time."""

from __future__ import annotations

import errno
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from sqlitedict import SqliteDict
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tracestore.storage import checksummed_json
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.block import encode_block
from tracestore.storage.columnar.compression import compress, compress_text
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.manifest.records import Failure, Plan
from tracestore.storage.shelf.connections import APPLICATION_ID, TABLE
from tracestore.storage.shelf.reader import INDEX_ARRAYS
from tracestore.trace import limits

#: How many bytes of traces a writer gathers and sorts before they go to disk.
CHUNK_BYTES = 64 << 20

# A block is read whole, so it should be little more than a batch; and each one read has a fixed
# cost, so it shouldn't be tiny. It ends at _MOST_BYTES, or at _FEWEST_BYTES once it has _TRACES.
_TRACES = 64
_FEWEST_BYTES = 40 << 10
_MOST_BYTES = 96 << 10
_PAGE_BYTES = 8192
# Keys are stored side by side, so that a scan of them reads few pages. A fixed number at a time
# gives the same traces the same size of file, however they were handed over.
_KEYS_TOGETHER = 256

# sqlitedict logs a stack for each error that it also raises.
logging.getLogger("sqlitedict").addHandler(logging.NullHandler())


def write_shelf(
    path: Path, plan: Plan, part: int, chunks: Iterable[Rows], failures: Sequence[Failure] = ()
) -> None:
    """Writes traces to a new file. `failures` is read after the last chunk."""
    with closing(_Database(path)) as database:
        contents = _Contents()
        for rows in chunks:
            if rows.count:
                database.put(contents.add(rows))
            del rows  # Before the next chunk is made.
        database.put(contents.finish(plan, part, failures))


class _Contents:
    """Turns chunks into records, and keeps what the closing records need."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._index: list[tuple[int, int, int, int]] = []
        self._fences: list[bytes] = []
        self._key_records: list[tuple[str, bytes]] = []
        self._orders: list[np.ndarray] = []
        self._count = self._stored = 0
        self._reordered = False
        self._tail: Rows | None = None

    def add(self, rows: Rows) -> Iterator[tuple[str, bytes]]:
        keys = rows.keys()
        order = np.arange(rows.count)
        if (keys[1:] < keys[:-1]).any():
            moves = np.argsort(keys, kind="stable")
            rows, order[moves] = rows.take(moves), order.copy()
            self._reordered = True
        limits.check("the traces in a shelf", self._count + rows.count, limits.SHELF_TRACES)
        self._orders.append((order + self._count).astype(np.uint32))
        self._count += rows.count
        rows = rows.with_sites(self._local_ids(rows), rows.site_table)
        # A chunk that continues the one before fills its last block, so that the same traces give
        # the same blocks however they were handed over.
        if self._tail is not None and self._tail.keys()[-1] <= rows.cut(0, 1).keys()[0]:
            rows, self._tail = Rows.join([self._tail, rows]), None
        yield from self._flush()
        edges = columns.boundaries(rows.row_bytes())
        *spans, (start, stop) = _block_spans(edges)
        self._tail = rows.take(np.arange(start, stop))
        yield from self._blocks([(rows.cut(a, b), int(edges[b] - edges[a])) for a, b in spans])

    def _flush(self) -> Iterator[tuple[str, bytes]]:
        if self._tail is not None:
            yield from self._blocks([(self._tail, int(self._tail.row_bytes().sum()))])
            self._tail = None

    def _blocks(self, blocks: list[tuple[Rows, int]]) -> Iterator[tuple[str, bytes]]:
        for rows, size in blocks:
            key_record, data_record = encode_block(rows)
            number = len(self._index)
            self._stored += rows.count
            checksums = xxh3_64_intdigest(key_record), xxh3_64_intdigest(data_record)
            self._index.append((self._stored, *checksums, size))
            self._fences.append(rows.keys()[[0, -1]].tobytes())
            self._key_records.append((f"keys/{number}", key_record))
            yield f"data/{number}", data_record
            if len(self._key_records) == _KEYS_TOGETHER:
                yield from self._key_records
                self._key_records = []

    def finish(
        self, plan: Plan, part: int, failures: Sequence[Failure]
    ) -> Iterator[tuple[str, bytes]]:
        yield from self._flush()
        yield from self._key_records
        records = {
            "index": np.array(self._index, np.uint64).reshape(-1, INDEX_ARRAYS).T.tobytes(),
            "sites": b"\n".join(self._numbers),
            "fences": b"".join(self._fences),
            "job": checksummed_json.seal(
                {"plan": plan.to_json(), "failures": [vars(f) for f in failures]}
            ),
        }
        if self._reordered:
            records["order"] = np.concatenate(self._orders).tobytes()
        checksums = {}
        for key, data in records.items():
            limits.check(f"the size of a shelf's {key} record", len(data), limits.RECORD_BYTES)
            frame = compress_text(data) if key in ("sites", "job") else compress(data)
            checksums[key] = xxh3_64_hexdigest(frame)
            yield key, frame
        header = {"job": plan.id, "part": part, "count": self._count, "records": checksums}
        yield "header", checksummed_json.seal(header)

    def _local_ids(self, rows: Rows) -> np.ndarray:
        """Numbers the sites in order of first use, so that the dictionary has no unused one."""
        ids, texts = rows.site_ids(), rows.site_table.texts
        first_use = np.full(len(texts), len(ids))
        np.minimum.at(first_use, ids, np.arange(len(ids)))
        used = np.flatnonzero(first_use < len(ids))
        local = np.zeros(len(texts), np.uint32)
        for site in used[np.argsort(first_use[used])].tolist():
            local[site] = self._numbers.setdefault(texts[site], len(self._numbers))
        return local[ids]


def _block_spans(edges: np.ndarray) -> Iterator[tuple[int, int]]:
    start, count = 0, len(edges) - 1
    while start < count:
        fewest, most = edges.searchsorted(
            (edges[start] + _FEWEST_BYTES, edges[start] + _MOST_BYTES), side="right"
        ).tolist()
        stop = min(max(fewest - 1, start + _TRACES), max(most - 1, start + 1), count)
        yield start, stop
        start = stop


class _Database:
    """A sqlitedict of bytes, whose errors are OSErrors."""

    def __init__(self, path: Path) -> None:
        path.touch(exist_ok=False)  # So that a bad folder gives the system's own error.
        self._path = path
        try:
            with closing(sqlite3.connect(path)) as connection:
                connection.executescript(
                    f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = OFF; "
                    f"PRAGMA synchronous = OFF; PRAGMA application_id = {APPLICATION_ID}; "
                    f"PRAGMA user_version = {checksummed_json.FORMAT_VERSION}; {TABLE}"
                )
            self._dict = SqliteDict(
                str(path), journal_mode="OFF", encode=bytes, decode=bytes, outer_stack=False
            )
            self._dict.conn.execute("PRAGMA cache_size = 32")  # Blocks are written once.
        except (sqlite3.Error, RuntimeError) as error:
            raise self._failed(error) from None

    def put(self, records: Iterable[tuple[str, bytes]]) -> None:
        try:
            self._dict.conn.execute("BEGIN")
            for key, data in records:
                self._dict[key] = data
            # Not commit(): if that fails, as on a full disk, sqlitedict's thread dies unheard.
            self._dict.conn.select_one("COMMIT")
        except sqlite3.Error as error:
            raise self._failed(error) from None

    def close(self) -> None:
        connection, self._dict.conn = self._dict.conn, None
        connection.close(force=True)  # A gentle close would raise a failed write again.
        connection.join()

    def _failed(self, error: Exception) -> OSError:
        code = errno.ENOSPC if "full" in str(error) else errno.EIO
        return OSError(code, f"can't write a shelf: {error}", str(self._path))
