"""Imports named arrays as traces. Row i of every array makes trace i."""

from __future__ import annotations

import itertools
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tracestore.errors import NotStackableError, TraceStoreError, UnstorableError
from tracestore.interop.arrays import exported, formats
from tracestore.interop.arrays.contents import DESCRIPTION, TEXT, ArrayHeader, Read
from tracestore.interop.arrays.exported import WEIGHT
from tracestore.interop.arrays.formats import Format
from tracestore.interop.arrays.layout import (
    LEAVE_OUT,
    ImportedVariable,
    Layout,
    lay_out,
    numbered_alike,
    row_bytes,
)
from tracestore.interop.arrays.sources import ArraySource, File, join, labels
from tracestore.interop.inputs import Input
from tracestore.interop.options import ImportOptions
from tracestore.jobs.arrays import Arrays
from tracestore.jobs.importing import Start, pack_runs
from tracestore.json_values import as_json
from tracestore.messages import quoted
from tracestore.simulate.recording.recorder import address_of
from tracestore.storage import checksummed_json
from tracestore.storage.columnar.rows import Rows
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG
from tracestore.trace.trace import Trace
from tracestore.trace.variable import Variable

logger = logging.getLogger(__name__)

#: The most bytes and rows that are read at a time. A piece may grow to _CHUNK_BYTES, so that a
#: file's chunks aren't decompressed many times over.
_PIECE_BYTES, _PIECE_ROWS, _CHUNK_BYTES = 4 << 20, 1 << 16, 64 << 20
#: A larger source is cut into parts, so that workers can share it and less is lost to a kill.
#: A job's plan depends on these, so an import that was begun with others couldn't continue.
_PART_BYTES, _PART_ROWS = 256 << 20, 1_000_000
#: A text table has at most this many parts, since each must skip the lines before it.
_TEXT_PARTS = 16
#: Vectors up to this length are taken for the values of one trace, and not for a batch.
_FEW_ROWS = 16


class ArrayImporter:
    """Imports array and table files. It implements `jobs.importing.FileImporter`.

    The constructor opens every file and checks the options against it, so mistakes are found before
    anything is written.

    Args:
        inputs: The files with their formats.
        held: The metadata of the destination, which this import mustn't contradict.
        earlier: The digests of the sources that an earlier release imported there. Those imports
            continue as they began, and later ones take the same kinds of arrays.
    """

    def __init__(
        self,
        inputs: Sequence[tuple[Input, Format]],
        options: ImportOptions,
        held: Mapping[str, Any],
        earlier: Collection[str],
    ) -> None:
        arguments = {
            formats.TABLE: (options.text, options.is_tag),
            formats.TORCH: (options.mentions,),
        }
        files = [
            File.inspect(file, format, label, arguments.get(format, ()), not earlier)
            for (file, format), label in zip(inputs, labels([file for file, _ in inputs]))
        ]
        self.options: dict[str, Any] = {
            "format": "+".join(sorted({format.name for _, format in inputs})),
            **options.fields.to_json(),
            **options.for_arrays(),
            **options.text.to_json(),
        }
        sources = join(files, repeats=not earlier)
        self.source = checksummed_json.digest([source.digest for source in sources])
        is_new = self.source not in earlier
        tables = [_table(source, options, self.options, is_new) for source in sources]
        _require_distinct([table for table in tables if table.length], sources[0])
        if is_new:
            _require_alike(tables)
            _require_named(sources)
            for table in tables:
                if isinstance(table, _PlainSource):
                    table.require_clear(options)
        self.metadata = _split_shared(tables, held)
        self._parts = [(table, rows) for table in tables for rows in _parts_of(table)]
        self.counts: list[int | None] = [len(rows) for _, rows in self._parts]
        _warn_of_remarks(tables)

    @property
    def text_columns(self) -> set[str]:
        """Returns the names of the variables that come from text columns of text tables."""
        return {
            column.name
            for table in {table for table, _ in self._parts if isinstance(table, _PlainSource)}
            for column in table.columns
            if any(f.format is formats.TABLE for f in table.source.files)
            and table.source.headers[column.sources[0]].dtype == TEXT
        }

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


class _PlainSource:
    """Reads arrays that another program wrote, and that have no description of variables.

    Args:
        plan: The options as the job's plan stores them, which the traces' ids depend on.
        use_weights: Whether an array named `log_importance_weight` gives the traces' weights.

    Attributes:
        headers: The headers of the arrays that have a row for each trace.
        shared: The values that all its traces share, by name.
        tags: The shared values that become tags, because other sources have other values.
    """

    def __init__(
        self,
        source: ArraySource,
        options: ImportOptions,
        plan: Mapping[str, Any],
        use_weights: bool,
    ) -> None:
        headers = source.headers
        layout = lay_out(headers, options, str(source))
        self.source, self.length, self.columns = source, layout.length, layout.columns
        self.headers = [headers[name] for column in layout.columns for name in column.sources]
        self.names, self._layout = [column.name for column in layout.columns], layout
        self.remarks: list[str] = []
        weights = headers.get(WEIGHT, ArrayHeader())
        self._weighted = (
            use_weights and weights.shape == (self.length,) and "float" in weights.dtype
        )
        self._origin = int(checksummed_json.digest([source.digest, plan]), 16)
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

    def require_clear(self, options: ImportOptions) -> None:
        """Raises if the arrays can be read in several ways, and the options don't say which."""
        source, headers, layout = self.source, self.source.headers, self._layout
        for problem in source.misalignments({n for c in layout.columns for n in c.sources}):
            raise NotStackableError(problem)
        for name in (n for c in (*layout.columns, *layout.shared.values()) for n in c.sources):
            if headers[name].doubt:
                raise UnstorableError(f"{source}: {name!r}: {headers[name].doubt}")
        _refuse_numbered(source, layout, options)
        _refuse_listed_batches(source, layout, options)
        for name, column in layout.shared.items():
            count = (*headers[column.sources[0]].shape, 0)[0]
            short = 0.9 * self.length <= count < self.length
            declared = options.is_shared(column.sources[0])
            if short and not declared and not _is_axis(self.shared[name]):
                raise NotStackableError(
                    f"{source}: {name!r} has {count:,} rows for {self.length:,} traces; pass "
                    f"--shared {name!r} if all traces share it, or {LEAVE_OUT}"
                )
        if possible_axes := layout.possible_axes:
            with source.open() as readers:
                values = [
                    _values(readers, column, slice(0, self.length)) for column in possible_axes
                ]
            for column, own in zip(possible_axes, values):
                share = f"if all traces share it, pass --shared {column.name!r}"
                if _is_axis(own.tolist()) and not options.fields.select:
                    raise NotStackableError(
                        f"{source}: {column.name!r} looks like an axis, and is as long as the "
                        f"dataset; {share}, and otherwise name it with --select, --tag or --latent"
                    )
                self.remarks.append(f"{column.name!r} is read as one value for each trace; {share}")

    def start(self, row: int) -> Start:
        return Start(str(self.source), self._origin, row)

    def pack(self, readers: Mapping[str, Read], rows: slice) -> Iterator[Rows]:
        """Reads some rows, and yields their traces in stored form."""
        arrays: dict[str, dict[str, Any]] = {CONTROLLED: {}, OBSERVED: {}, TAG: {}}
        weights = readers[WEIGHT](rows) if self._weighted else np.zeros(rows.stop - rows.start)
        if self._weighted:  # The weights may also be a column, and can't be read twice.
            readers = {**readers, WEIGHT: lambda rows: weights}
        for column in self.columns:
            arrays[column.kind][column.name] = _values(readers, column, rows)
        if self.tags or any(header.dtype == TEXT for header in self.headers):
            traces = self._traces(arrays, weights)
            ids = ((self._origin, row, 0) for row in range(rows.start, rows.stop))
            return pack_runs(zip(traces, ids))
        latents, observed, tags = arrays.values()
        return Arrays(latents, observed, tags, {}, weights).chunks(self._origin, rows.start)

    def _traces(self, arrays: Mapping[str, Mapping[str, Any]], weights: Any) -> Iterator[Trace]:
        """Builds the traces one by one, which is slow, but is needed for text and tags."""
        constant = [
            Variable(address_of(n), value, kind=TAG, name=n) for n, value in self.tags.items()
        ]
        variables = [
            (address_of(name), self._rows_of(name, values), kind, name)
            for kind, named in arrays.items()
            for name, values in named.items()
        ]
        for row, weight in enumerate(weights.tolist()):
            own = [Variable(a, values[row], kind=k, name=n) for a, values, k, n in variables]
            yield Trace(own + constant, weight)

    def _rows_of(self, name: str, values: Any) -> Any:
        """Converts a piece of an array to something that gives one trace's value when indexed."""
        if isinstance(values, np.ndarray) and values.dtype.kind in "OSUT":
            return self._json(name, values)
        if isinstance(values, np.ndarray):
            return torch.from_numpy(values.astype(values.dtype.name, order="C"))
        return values

    def _whole(
        self, readers: Mapping[str, Read], column: ImportedVariable, header: ArrayHeader
    ) -> Any:
        """Reads all of a shared array, as a JSON value."""
        rows = slice(0, header.shape[0]) if header.shape else ()
        return self._json(column.name, _values(readers, column, rows))

    def _json(self, name: str, values: Any) -> Any:
        try:
            return as_json(values)
        except (TypeError, ValueError) as error:
            raise UnstorableError(f"{self.source}: {name!r}: {error}; {LEAVE_OUT}") from None


_Table = _PlainSource | exported.Exported


def _table(
    source: ArraySource, options: ImportOptions, plan: Mapping[str, Any], use_weights: bool
) -> _Table:
    if DESCRIPTION in source.attributes and not options.fields.select:
        return exported.Exported(source, options)
    return _PlainSource(source, options, plan, use_weights)


def _values(readers: Mapping[str, Read], column: ImportedVariable, rows: Any) -> Any:
    """Reads some rows of a variable, stacking the arrays of a group along dimension 1."""
    values = [readers[source](rows) for source in column.sources]
    return np.stack(values, axis=1) if column.grouped else values[0]


def _is_axis(values: Any) -> bool:
    """Returns whether values only rise or only fall, as those of a time axis do."""
    array = np.array(values).squeeze()
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        return array.dtype.kind == "U"
    return len(array) > 3 and bool((array[1:] > array[:-1]).all() or (array[1:] < array[:-1]).all())


def _refuse_numbered(source: ArraySource, layout: Layout, options: ImportOptions) -> None:
    """Raises if arrays with names such as x_0 and x_1 may be batches of different traces.

    They are accepted as variables of the same traces if an option names one of them. They are also
    accepted if a latent has no number in its name, unless there is one array for each trace.
    """
    arrays = [column.sources[0] for column in layout.columns if not column.grouped]
    latents = [column.sources[0] for column in layout.columns if column.kind == CONTROLLED]
    whole = any(not re.search(r"[0-9]", name) for name in latents)
    files = [name for name in arrays if any(name == file.label.name for file in source.files)]
    twins = numbered_alike(files)
    stems = {re.sub(r"[0-9]+", "", name) for name in files if re.search(r"[0-9]", name)}
    if twins and len(stems) > 1 and not whole and not any(map(options.mentions, twins)):
        raise NotStackableError(
            f"{source}: {quoted(twins)} may be batches that follow one another. If so, give the "
            "same names with every number, and no other file; if they are different arrays of the "
            "same traces, name them with --select or --latent"
        )
    if all(file.format not in (formats.TABLE, formats.PARQUET) for file in source.files):
        items = numbered_alike(name for name in arrays if name.rpartition("/")[2].isdigit())
        alike = len({source.headers[name][:2] for name in items}) == 1
        doubtful = not whole or len(items) == layout.length
        if len(items) > 2 and alike and doubtful and not any(map(options.mentions, items)):
            raise NotStackableError(
                f"{source}: {quoted(items)} may be rows or batches. If so, join them into one "
                "array; if they are different arrays of the same traces, name them with --select"
            )


def _refuse_listed_batches(source: ArraySource, layout: Layout, options: ImportOptions) -> None:
    """Raises if the items of saved lists may be batches, and not single traces.

    That is possible if the items of the latents and of the data have the same length.
    """
    headers = {column.name: source.headers[column.sources[0]] for column in layout.columns}
    if options.fields.select or not all(header.stacked for header in headers.values()):
        return
    items = {name: header.shape[1:] for name, header in headers.items()}
    if latents := [column.name for column in layout.columns if column.kind == CONTROLLED]:
        largest = max(items.keys() - latents or items, key=lambda name: math.prod(items[name]))
        items = {name: items[name] for name in (*latents, largest)}
    elif sum(map(bool, items.values())) > 1:  # A batch may come with single values, such as a seed.
        items = {name: shape for name, shape in items.items() if shape}
    size, *others = {(*shape, 1)[0] for shape in items.values()}
    nested = any(len(shape) > 1 for shape in items.values())
    if not others and size > 1 and (nested or (len(items) > 1 and size > _FEW_ROWS)):
        raise NotStackableError(
            f"{source}: each item of {quoted(items)} may be a batch of {size:,} traces. If so, "
            "join the items with torch.cat; if each is one trace, name the arrays with --select"
        )


def _require_alike(tables: Sequence[_Table]) -> None:
    """Raises if two files each have arrays that the other lacks.

    A later file may lack some arrays of an earlier one. But if both lack some, they more likely
    hold different variables of the same traces.
    """
    kinds = {frozenset(table.names): table for table in tables if isinstance(table, _PlainSource)}
    for (first, one), (second, other) in itertools.combinations(kinds.items(), 2):
        if first - second and second - first:
            common = one.source.headers.keys() & other.source.headers.keys()
            why = f"both have {quoted(common)}" if common else "others have the same arrays"
            raise NotStackableError(
                f"{one.source} and {other.source} differ in {quoted(first ^ second)}, but can't "
                f"be paired, since {why}. If they describe the same traces, join them into one "
                "file; if not, import them one by one, and they append"
            )


def _require_named(sources: Sequence[ArraySource]) -> None:
    """Refuses files of different names that hold only `arr_0` and may describe the same traces.

    `np.savez` gives that name to any unnamed array, whether it is theta or x.
    """
    unnamed = {
        re.sub(r"[0-9]+", "", source.files[0].label.name): source
        for source in sources
        if source.headers.keys() == {"arr_0"}
    }
    shapes = {source.headers["arr_0"].shape for source in unnamed.values()}
    if len({shape[:1] for shape in shapes}) == 1 and (len(unnamed) == 2 or len(shapes) > 1):
        first, second, *_ = unnamed.values()
        raise NotStackableError(
            f"{first} and {second} both hold only 'arr_0'. If they hold different values of the "
            "same traces, name the arrays, as with np.savez(path, theta=theta); if they hold "
            "different traces, import them one by one, and they append"
        )


def _parts_of(table: _Table) -> list[range]:
    """Divides a source's rows into the ranges that are imported as separate tasks."""
    rows = range(table.length)
    if not rows or not table.source.seekable:
        return [rows]
    size = min(max(_PART_BYTES // row_bytes(table.headers), 1), _PART_ROWS)
    if any(file.format == formats.TABLE for file in table.source.files):
        size = max(size, math.ceil(len(rows) / _TEXT_PARTS))
    return [rows[start : start + size] for start in rows[::size]]


def _require_distinct(tables: Sequence[_Table], first: ArraySource) -> None:
    """Raises if there are no tables, or if two of them have the same contents."""
    if not tables:
        raise TraceStoreError(f"{first} has no rows to import")
    firsts: dict[str, ArraySource] = {}
    for source in (table.source for table in tables):
        if (earlier := firsts.setdefault(source.digest, source)) is not source:
            raise ValueError(f"{earlier} and {source} hold the same arrays")


def _split_shared(tables: Sequence[_Table], held: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the shared values that all sources agree on, which become metadata.

    Each other shared value is added to the `tags` of the sources that have it.
    """
    metadata, differing = {}, set()
    for name in dict.fromkeys(name for table in tables for name in table.shared):
        values = [table.shared[name] for table in tables if name in table.shared]
        known = [*values, held[name]] if name in held else values
        if len(values) == len(tables) and len(set(map(checksummed_json.canonical, known))) == 1:
            metadata[name] = values[0]
            continue
        for table in tables:
            if name in table.shared and isinstance(table, _PlainSource):
                table.tags[name] = table.shared[name]
                differing.add(name)
            elif name in table.shared:  # Exported traces stay as they were; a later job's keys win.
                metadata[name] = table.shared[name]
    if metadata and any(isinstance(table, _PlainSource) for table in tables):
        logger.warning("shared by all traces, and kept in dataset.metadata: %s", quoted(metadata))
    if differing:
        logger.warning(
            "shared within a file but not by the whole dataset, and kept as tags: %s",
            quoted(differing),
        )
    return metadata


def _warn_of_remarks(tables: Sequence[_Table]) -> None:
    """Logs each distinct remark once, and warns if the sources have different arrays."""
    remarks: dict[str, ArraySource] = {}
    for table in tables:
        for remark in (*table.source.remarks, *table.remarks):
            remarks.setdefault(remark, table.source)
    for remark, source in remarks.items():
        logger.warning("%s: %s", source, remark)
    first = tables[0]
    for other in tables:
        if odd := {*first.names} ^ {*other.names}:
            logger.warning("only one of %s and %s has %s", first.source, other.source, quoted(odd))
            break
