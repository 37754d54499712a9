"""Importing named arrays: row i of each makes trace i."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tracestore.errors import TraceStoreError, UnstorableError
from tracestore.interop.arrays import exported, formats
from tracestore.interop.arrays.contents import DESCRIPTION, TEXT, Header, Read, as_json
from tracestore.interop.arrays.formats import Format
from tracestore.interop.arrays.layout import LEAVE_OUT, Column, Roles, lay_out, row_bytes
from tracestore.interop.arrays.sources import File, Source, join, labels
from tracestore.interop.arrays.text_tables import TextOptions
from tracestore.interop.field_selection import listed
from tracestore.interop.inputs import Input
from tracestore.jobs.arrays import Arrays
from tracestore.jobs.importing import Start, pack_runs
from tracestore.simulate.recorder import address_of
from tracestore.storage import checksummed_json
from tracestore.storage.columnar.rows import Rows
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG
from tracestore.trace.trace import Trace
from tracestore.trace.variable import Variable

logger = logging.getLogger(__name__)

#: How many bytes of rows are read at a time, and the most rows. To keep from decompressing a
#: file's chunks many times over, a piece may grow to _CHUNK_BYTES.
_PIECE_BYTES, _PIECE_ROWS, _CHUNK_BYTES = 4 << 20, 1 << 16, 64 << 20
#: A larger source is cut into parts, so that workers can share it and less is lost to a kill.
#: A job's plan depends on these, so an import that was begun with others couldn't continue.
_PART_BYTES, _PART_ROWS = 256 << 20, 1_000_000
#: The most parts of a text table, since each has to pass over the lines of those before it.
_TEXT_PARTS = 16


class ArrayImporter:
    """Every file is opened, and the options are checked against it, before anything is written.

    Args:
        held: The metadata of the destination, which this import mustn't contradict.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Input, Format]],
        roles: Roles,
        text: TextOptions,
        held: Mapping[str, Any],
    ) -> None:
        files = [
            File.inspect(file, format, label, (text, roles.is_tag) * (format is formats.TABLE))
            for (file, format), label in zip(inputs, labels([file for file, _ in inputs]))
        ]
        self.options: dict[str, Any] = {
            "format": "+".join(sorted({format.name for _, format in inputs})),
            **roles.fields.to_json(),
            **roles.to_json(),
            **text.to_json(),
        }
        sources = join(files)
        self.source = checksummed_json.digest([source.digest for source in sources])
        tables = [_table(source, roles, self.options) for source in sources]
        _require_distinct([table for table in tables if table.length], sources[0])
        self.metadata = _share(tables, held)
        self._parts = [(table, rows) for table in tables for rows in _cut(table)]
        self.counts: list[int | None] = [len(rows) for _, rows in self._parts]
        _report(tables)

    def start(self, part: int) -> Start | None:
        table, rows = self._parts[part]
        return table.start(rows.start) if rows else None

    def name(self, part: int) -> str:
        return " ".join(sorted(file.input.name for file in self._parts[part][0].source.files))

    def checksum(self, part: int) -> str:
        return ""

    def head(self, part: int, count: int) -> Rows:
        table, rows = self._parts[part]
        return next(self._read(table, rows[:count]))

    def read(self, part: int) -> Iterator[Rows]:
        return self._read(*self._parts[part])

    def _read(self, table: _Table, rows: range) -> Iterator[Rows]:
        size = max(row_bytes(table.headers), 1)
        chunk = max(header.chunk for header in table.headers)
        step = max(min(_PIECE_BYTES // size, _PIECE_ROWS), min(chunk, _CHUNK_BYTES // size), 1)
        with table.source.open() as readers:
            for start in rows[::step]:
                yield from table.pack(readers, slice(start, min(start + step, rows.stop)))


class _Foreign:
    """A source that another program wrote.

    Attributes:
        headers: Of the arrays that have a row for each trace.
        shared: The values that all its traces share.
        tags: Those of them that its traces carry, because other traces have other values.
    """

    def __init__(self, source: Source, roles: Roles, options: Mapping[str, Any]) -> None:
        headers = source.headers
        layout = lay_out(headers, roles, str(source))
        self.source, self.length, self._columns = source, layout.length, layout.columns
        self.headers = [headers[name] for column in layout.columns for name in column.sources]
        self.names, self.remarks = [column.name for column in layout.columns], layout.remarks
        self._origin = int(checksummed_json.digest([source.digest, options]), 16)
        self.shared = {
            name: value
            for name, value in source.attributes.items()
            if name not in (DESCRIPTION, *self.names)
        }
        self.tags: dict[str, Any] = {}
        if layout.shared:
            with source.open() as readers:
                for name, column in layout.shared.items():
                    self.shared[name] = self._whole(readers, column, headers[column.sources[0]])

    def start(self, row: int) -> Start:
        return Start(str(self.source), self._origin, row)

    def pack(self, readers: Mapping[str, Read], rows: slice) -> Iterator[Rows]:
        arrays: dict[str, dict[str, Any]] = {CONTROLLED: {}, OBSERVED: {}, TAG: {}}
        for column in self._columns:
            arrays[column.kind][column.name] = _values(readers, column, rows)
        if self.tags or any(header.dtype == TEXT for header in self.headers):
            traces = self._traces(arrays, rows.stop - rows.start)
            ids = ((self._origin, row, 0) for row in range(rows.start, rows.stop))
            return pack_runs(zip(traces, ids))
        latents, observed, tags = arrays.values()
        return Arrays(latents, observed, tags, {}).chunks(self._origin, rows.start)

    def _traces(self, arrays: Mapping[str, Mapping[str, Any]], count: int) -> Iterator[Trace]:
        """One by one, which is slower, since only arrays of numbers can be packed whole."""
        constant = [
            Variable(address_of(n), value, kind=TAG, name=n) for n, value in self.tags.items()
        ]
        variables = [
            (address_of(name), self._rows_of(name, values), kind, name)
            for kind, named in arrays.items()
            for name, values in named.items()
        ]
        for row in range(count):
            own = [Variable(a, values[row], kind=k, name=n) for a, values, k, n in variables]
            yield Trace(own + constant)

    def _rows_of(self, name: str, values: Any) -> Any:
        if isinstance(values, np.ndarray) and values.dtype.kind in "OSUT":
            return self._json(name, values)
        if isinstance(values, np.ndarray):
            return torch.from_numpy(values.astype(values.dtype.name, order="C"))
        return values

    def _whole(self, readers: Mapping[str, Read], column: Column, header: Header) -> Any:
        rows = slice(0, header.shape[0]) if header.shape else ()
        return self._json(column.name, _values(readers, column, rows))

    def _json(self, name: str, values: Any) -> Any:
        try:
            return as_json(values)
        except (TypeError, ValueError) as error:
            raise UnstorableError(f"{self.source}: {name!r}: {error}; {LEAVE_OUT}") from None


_Table = _Foreign | exported.Exported


def _table(source: Source, roles: Roles, options: Mapping[str, Any]) -> _Table:
    if DESCRIPTION in source.attributes and not roles.fields.select:
        return exported.Exported(source, roles)
    return _Foreign(source, roles, options)


def _values(readers: Mapping[str, Read], column: Column, rows: Any) -> Any:
    values = [readers[source](rows) for source in column.sources]
    return np.stack(values, axis=1) if column.grouped else values[0]


def _cut(table: _Table) -> list[range]:
    rows = range(table.length)
    if not rows or not table.source.seekable:
        return [rows]
    size = min(max(_PART_BYTES // row_bytes(table.headers), 1), _PART_ROWS)
    if any(file.format == formats.TABLE for file in table.source.files):
        size = max(size, math.ceil(len(rows) / _TEXT_PARTS))
    return [rows[start : start + size] for start in rows[::size]]


def _require_distinct(tables: Sequence[_Table], first: Source) -> None:
    if not tables:
        raise TraceStoreError(f"{first} has no rows to import")
    firsts: dict[str, Source] = {}
    for source in (table.source for table in tables):
        if (earlier := firsts.setdefault(source.digest, source)) is not source:
            raise ValueError(f"{earlier} and {source} hold the same arrays")


def _share(tables: Sequence[_Table], held: Mapping[str, Any]) -> dict[str, Any]:
    """The values that all traces agree on. Any other becomes a tag of the traces that have it."""
    metadata, differing = {}, set()
    for name in dict.fromkeys(name for table in tables for name in table.shared):
        values = [table.shared[name] for table in tables if name in table.shared]
        known = [*values, held[name]] if name in held else values
        if len(values) == len(tables) and len(set(map(checksummed_json.canonical, known))) == 1:
            metadata[name] = values[0]
            continue
        for table in tables:
            if name in table.shared and isinstance(table, _Foreign):
                table.tags[name] = table.shared[name]
                differing.add(name)
            elif name in table.shared:  # Exported traces stay as they were; a later job's keys win.
                metadata[name] = table.shared[name]
    if metadata and any(isinstance(table, _Foreign) for table in tables):
        logger.warning("shared by all traces, and kept in dataset.metadata: %s", listed(metadata))
    if differing:
        logger.warning(
            "shared within a file but not by the whole dataset, and kept as tags: %s",
            listed(differing),
        )
    return metadata


def _report(tables: Sequence[_Table]) -> None:
    remarks: dict[str, Source] = {}
    for table in tables:
        for remark in (*table.source.remarks, *table.remarks):
            remarks.setdefault(remark, table.source)
    for remark, source in remarks.items():
        logger.warning("%s: %s", source, remark)
    first = tables[0]
    for other in tables:
        if odd := {*first.names} ^ {*other.names}:
            logger.warning("only one of %s and %s has %s", first.source, other.source, listed(odd))
            break
