"""Writing a shelf, one sorted chunk at a time."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tracestore.storage import checksummed_json
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.compression import compress, compress_text
from tracestore.storage.columnar.encoding import Cells, encode_blocks, stride_of
from tracestore.storage.columnar.nonfinite import count_nonfinite
from tracestore.storage.columnar.rows import Rows, Table
from tracestore.storage.manifest.records import Failure, Plan
from tracestore.storage.manifest.totals import Totals
from tracestore.storage.shelf.database import new_database
from tracestore.storage.shelf.reader import INDEX_ARRAYS
from tracestore.trace import limits

#: How many bytes of traces a writer gathers and sorts before they go to disk.
CHUNK_BYTES = 64 << 20

# A block is read whole, so it should be little more than a batch; and each one read has a fixed
# cost, so it shouldn't be tiny. It ends at _MOST_BYTES, or at _FEWEST_BYTES once it has _TRACES.
_TRACES = 64
_FEWEST_BYTES = 40 << 10
_MOST_BYTES = 96 << 10
# Keys are stored side by side, so that a scan of them reads few pages. A fixed number at a time
# gives the same traces the same size of file, however they were handed over.
_KEYS_TOGETHER = 256
_ENCODED_BYTES = 4 << 20  # Of blocks that are encoded at one time.

Records = list[tuple[str, bytes]]


def write_shelf(
    path: Path, plan: Plan, part: int, chunks: Iterable[Rows], failures: Sequence[Failure] = ()
) -> None:
    """Writes traces to a new file. `failures` is read after the last chunk."""
    with new_database(path) as database:
        contents = _Contents()
        for rows in chunks:
            if rows.count:
                for records in contents.add(rows):
                    database.put(records)
            del rows  # Before the next chunk is made.
        for records in contents.flush():
            database.put(records)
        database.put(list(contents.finish(plan, part, failures)))


class _Contents:
    """Turns chunks into records, and keeps what the closing records need."""

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._index: list[tuple[int, int, int, int]] = []
        self._fences: list[bytes] = []
        self._key_records: list[tuple[str, bytes]] = []
        self._moves: list[tuple[int, np.ndarray]] = []
        self._totals = _Totals()
        self._count = self._stored = 0
        self._tail: Rows | None = None

    def add(self, rows: Rows) -> Iterator[Records]:
        """Sorts a chunk, and yields the records of its blocks. The last block is held back, since
        the next chunk may fill it up."""
        limits.check("the traces in a shelf", self._count + rows.count, limits.SHELF_TRACES)
        if len(rows.pieces) > 1:
            rows = rows.compacted()
        if rows.width > columns.KEY_COLUMNS:  # A sort also writes temporary shelves of keys alone.
            self._totals.add(rows)
        if (moves := _sort_order(rows)) is not None:
            rows = rows.take(moves)
            self._moves.append((self._count, moves.astype(np.uint32)))
        self._count += rows.count
        rows = self._with_local_ids(rows)
        # A chunk that continues the one before fills its last block, so that the same traces give
        # the same blocks however they were handed over.
        if self._tail is not None and self._tail.keys()[-1] <= rows.cut(0, 1).keys()[0]:
            enough = min(_MOST_BYTES // columns.KEY.itemsize, rows.count)
            joined = Rows.join([self._tail, rows.cut(0, enough)])
            stop = _cut_into_blocks(joined)[0][1]
            rows = rows.cut(stop - self._tail.count, rows.count)
            self._tail = _copied(joined.cut(0, stop))
            if not rows.count:
                return
        yield from self.flush()
        yield from self._blocks(rows, keep_last=True)

    def flush(self) -> Iterator[Records]:
        """Yields the records of the block that was held back, if any."""
        tail, self._tail = self._tail, None
        if tail is not None:
            yield from self._blocks(tail, keep_last=False)

    def _blocks(self, rows: Rows, keep_last: bool) -> Iterator[Records]:
        """Cuts sorted rows into blocks and yields their records. `keep_last` holds the last one
        back."""
        cuts, sizes = _cut_into_blocks(rows)
        if keep_last:
            cuts.pop()
            self._tail = _copied(rows.cut(cuts[-1], rows.count))
        table = [Cells(rows, column) for column in range(rows.width)]
        ends = np.repeat(cuts, 2)[1:-1]
        ends[1::2] -= 1
        keys = [np.frombuffer(c.data, np.uint8).reshape(rows.count, -1)[ends] for c in table[:2]]
        self._fences.append(np.hstack(keys).tobytes())
        start, most = 0, max(_ENCODED_BYTES // max(sizes), 1)
        while start < len(cuts) - 1:
            stop = min(start + most, start + _KEYS_TOGETHER - len(self._key_records), len(cuts) - 1)
            key_records, data_records = encode_blocks(table, cuts[start : stop + 1])
            numbers = range(len(self._index), len(self._index) + stop - start)
            self._index += zip(
                [self._stored + cut for cut in cuts[start + 1 : stop + 1]],
                map(xxh3_64_intdigest, key_records),
                map(xxh3_64_intdigest, data_records),
                sizes[start:stop],
            )
            self._key_records += zip([f"keys/{number}" for number in numbers], key_records)
            yield [(f"data/{number}", record) for number, record in zip(numbers, data_records)]
            if len(self._key_records) == _KEYS_TOGETHER:
                yield self._key_records
                self._key_records = []
            start = stop
        self._stored += cuts[-1]

    def finish(
        self, plan: Plan, part: int, failures: Sequence[Failure]
    ) -> Iterator[tuple[str, bytes]]:
        """Yields the closing records, of which the header is the last."""
        yield from self._key_records
        job = {
            "plan": plan.to_json(),
            "failures": [vars(failure) for failure in failures],
            "totals": self._totals.result().to_json(),
        }
        records = {
            "index": np.array(self._index, np.uint64).reshape(-1, INDEX_ARRAYS).T.tobytes(),
            "sites": b"\n".join(self._numbers),
            "fences": b"".join(self._fences),
            "job": checksummed_json.seal(job),
        }
        if self._moves:
            order = np.arange(self._count, dtype=np.uint32)
            for first, moves in self._moves:
                order[first:][moves] = np.arange(first, first + len(moves))
            records["order"] = order.tobytes()
        checksums = {}
        for key, data in records.items():
            limits.check(f"the size of a shelf's {key} record", len(data), limits.RECORD_BYTES)
            frame = compress_text(data) if key in ("sites", "job") else compress(data)
            checksums[key] = xxh3_64_hexdigest(frame)
            yield key, frame
        header = {"job": plan.id, "part": part, "count": self._count, "records": checksums}
        yield "header", checksummed_json.seal(header)

    def _with_local_ids(self, rows: Rows) -> Rows:
        """Numbers the sites in order of first use, so that the dictionary has no unused one."""
        shared, texts = Cells(rows, columns.SITES).shared, rows.site_table.texts
        ids = rows.site_ids() if shared is None else np.frombuffer(shared, np.uint32)
        first_use = np.full(len(texts), len(ids))
        np.minimum.at(first_use, ids, np.arange(len(ids)))
        used = np.flatnonzero(first_use < len(ids))
        local = np.zeros(len(texts), np.uint32)
        for site in used[np.argsort(first_use[used])].tolist():
            local[site] = self._numbers.setdefault(texts[site], len(self._numbers))
        if (local[used] == used).all():
            return rows
        return rows.with_sites(local[rows.site_ids()], rows.site_table)


class _Totals:
    """Sums the weights in fixed groups, so that the rounding doesn't depend on the chunks."""

    _GROUP = 1 << 16

    def __init__(self) -> None:
        self._nonfinite = Counter[str]()
        self._groups: list[Totals] = []
        self._weights = np.empty(0)

    def add(self, rows: Rows) -> None:
        self._nonfinite += count_nonfinite(rows)
        weights = rows.array(columns.WEIGHT, np.float64, rows.count)
        weights = np.concatenate([self._weights, weights])
        *groups, self._weights = np.split(weights, range(self._GROUP, len(weights), self._GROUP))
        self._groups += (Totals.of({}, group) for group in groups)

    def result(self) -> Totals:
        totals = Totals.added([*self._groups, Totals.of(self._nonfinite, self._weights)])
        assert totals is not None
        return totals


def _sort_order(rows: Rows) -> np.ndarray | None:
    """Returns the order that sorts some rows by their keys, or None if they are sorted already.

    Most often the rows are numbered upwards and have few structures, which spares comparing their
    whole keys.
    """
    ids = rows.array(columns.IDENTITY, columns.IDENTITY_FIELDS, rows.count)
    origins, numbers = ids["origin"].view(np.uint64), ids["row"].astype(np.uint64)
    if (origins == origins[0]).all() and (numbers[1:] > numbers[:-1]).all():
        if Cells(rows, columns.STRUCTURE).shared:
            return None
        structures = rows.structures().view(f"S{columns.STRUCTURE_FIELDS.itemsize}")
        words = structures.view(np.uint64).reshape(rows.count, -1)
        examples, labels = columns.label(words[:, 1] ^ words[:, 3])  # Parts of the two digests.
        ranks = np.argsort(np.argsort(structures[examples]))
        keys = ranks.astype(np.min_scalar_type(len(ranks))).take(labels)
    else:
        keys = rows.keys()
    return np.argsort(keys, kind="stable") if (keys[1:] < keys[:-1]).any() else None


def _cut_into_blocks(rows: Rows) -> tuple[list[int], list[int]]:
    """Returns the edges of the blocks that some rows make, and the size in bytes of each block."""
    strides, count = [stride_of(rows, column) for column in range(rows.width)], rows.count
    if None in strides:
        edges, cuts = columns.boundaries(rows.row_bytes()), [0]
        while cuts[-1] < count:
            cuts.append(_block_end(edges.data, cuts[-1]))
        return cuts, np.diff(edges[cuts]).tolist()
    size = sum(filter(None, strides))
    step = _block_end(range(0, (count + 1) * size, size), 0)
    cuts = [*range(0, count, step), count]
    return cuts, [step * size] * (len(cuts) - 2) + [(count - cuts[-2]) * size]


def _block_end(edges: Sequence[int], start: int) -> int:
    """Returns the row at which a block from `start` ends. `edges` are the rows' offsets in
    bytes."""
    fewest = bisect_right(edges, edges[start] + _FEWEST_BYTES, start) - 1
    if fewest >= start + _TRACES:
        return fewest
    most = bisect_right(edges, edges[start] + _MOST_BYTES, start) - 1
    return min(start + _TRACES, max(most, start + 1))


def _copied(rows: Rows) -> Rows:
    """Returns a copy of some rows as a single piece, which keeps no chunk in memory."""
    table = Table()
    for column in range(rows.width):
        data = memoryview(bytes(rows.data(column)))
        if (stride := stride_of(rows, column)) is None:
            table[column] = columns.make_column(data, rows.sizes(column))
        else:
            table[column] = columns.Column(data, stride, None)
    return Rows.of(table, rows.count, rows.site_table)
