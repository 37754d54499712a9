"""Reads and writes Parquet files, with pyarrow. A column of lists is read as an array."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tracestore.errors import UnstorableError
from tracestore.interop.arrays.contents import DESCRIPTION, TEXT, Contents, RowLabels, TableIndex
from tracestore.interop.arrays.partitions import add_partitions
from tracestore.interop.inputs import Input
from tracestore.trace import limits

_BUFFER_BYTES = 256 << 10
#: pandas stores an unnamed index in columns with this prefix.
_INDEX = "__index_level_"
_INDEX_ROWS = 1 << 16


def arrow() -> Any:
    """Returns pyarrow, which is imported only when it is needed, since that takes time."""
    import pyarrow.parquet

    return pyarrow


@contextmanager
def open_parquet(file: Input) -> Iterator[Contents]:
    """Opens a Parquet file. Each field of a struct is an array, named as in `config.mass`."""
    contents = Contents()
    with file.local_copy() as path, _open(path) as table:
        limits.check_columns(table.metadata.num_columns)
        if description := (table.schema_arrow.metadata or {}).get(DESCRIPTION.encode()):
            contents.attributes[DESCRIPTION] = description.decode()
        for name, kind in _leaves("", table.schema_arrow):
            if not name.startswith(_INDEX):
                _Column(table, name).add_to(contents, kind)
        stored, count = set(contents.headers), table.metadata.num_rows
        levels = _index_levels(table)
        for name, numbers in levels:
            if name.startswith(_INDEX):
                if numbers != range(count):
                    contents.remarks.append("the index has no name, and is left out")
            elif numbers is None or name not in stored:
                contents.keys.add(name)
                if numbers is not None:
                    contents.add(name, (count,), "int64", partial(_numbers, numbers))
        contents.read_index = partial(_index, table, levels)
        contents.implied = contents.headers.keys() - stored
        if not description:
            add_partitions(contents, file, as_tags=False)
        yield contents


def _open(path: Path) -> Any:
    try:
        return arrow().parquet.ParquetFile(
            path, page_checksum_verification=True, buffer_size=_BUFFER_BYTES, pre_buffer=False
        )
    except OSError as error:
        if "Exceeded size limit" not in str(error):  # pyarrow limits every list to a million items.
            raise
        raise ValueError(
            f"it lists more than pyarrow reads, so it is past the limit of {limits.COLUMNS:,} "
            "columns, or damaged; save such wide data as one column of lists, or as .npy or HDF5"
        ) from None


def _index_levels(table: Any) -> list[tuple[str, range | None]]:
    """Returns the name of each level of pandas' index, with its range if it has no column."""
    levels: list[tuple[str, range | None]] = []
    for level in (table.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
        match level:
            case str() if level in table.schema_arrow.names:
                levels.append((level, None))
            case {"name": name, "start": int(start), "stop": int(stop), "step": int(step)}:
                # Other programs copy the metadata along with only some of the rows.
                if len(numbers := range(start, stop, step)) == table.metadata.num_rows:
                    levels.append((_INDEX if name is None else str(name), numbers))
    return levels


def _index(table: Any, levels: list[tuple[str, range | None]]) -> TableIndex | None:
    labels = RowLabels()
    for name, numbers in levels:
        if numbers is None:
            for batch in table.iter_batches(_INDEX_ROWS, columns=[name], use_threads=False):
                labels.add(batch.column(0).to_numpy(zero_copy_only=False))
        else:
            for start in range(0, len(numbers), _INDEX_ROWS):
                labels.add(_numbers(numbers, slice(start, start + _INDEX_ROWS)))
    return labels.summary() if levels else None


def _numbers(numbers: range, rows: slice) -> np.ndarray:
    return np.arange(numbers[rows].start, numbers[rows].stop, numbers.step, dtype=np.int64)


def write_parquet(path: Path, pieces: Iterable[dict[str, Any]], attributes: dict[str, str]) -> None:
    """Writes a table with a row group for each piece, which is a dict of numpy or Arrow arrays."""
    pa, writer = arrow(), None
    with ExitStack() as stack:
        for piece in pieces:
            columns = {n: _nested(c) if isinstance(c, np.ndarray) else c for n, c in piece.items()}
            table = pa.table(columns, metadata=attributes)
            if writer is None:
                writer = pa.parquet.ParquetWriter(
                    path,
                    table.schema,
                    compression="zstd",
                    use_dictionary=False,  # It gains little on random numbers, and is slow.
                    write_page_checksum=True,
                )
                stack.enter_context(writer)
            writer.write_table(table)


class _Column:
    """Reads one column as an array, in order. Every row must have the shape of the first."""

    def __init__(self, table: Any, name: str) -> None:
        self._table, self._name = table, name
        self._shape: tuple[int, ...] = ()
        self._batches: Iterator[Any] | None = None
        self._held: list[Any] = []

    def add_to(self, contents: Contents, kind: Any) -> None:
        """Adds the column, of the Arrow type `kind`, to a file's contents, or refuses it."""
        pa, count = arrow(), self._table.metadata.num_rows
        lengths, tensor = [], isinstance(kind, pa.FixedShapeTensorType)
        inner = getattr(kind, "storage_type", kind)
        first = next(self._from(0, 1)) if count and _is_list(inner) else None
        while _is_list(inner):
            inner = inner.value_type
            if first is not None:
                first = first[:1].flatten()
            lengths.append(0 if first is None else len(first))
        self._shape, self._type = tuple(lengths), _stored_type(inner)
        if self._type is None or (
            tensor and (kind.permutation or []) != sorted(kind.permutation or [])
        ):
            contents.refuse(self._name, f"values of {kind} can't be stored")
            return
        self._row_shape = tuple(kind.shape) if tensor else self._shape
        text = self._type == pa.large_string()
        dtype = TEXT if text else pa.array([], self._type).to_numpy(zero_copy_only=False).dtype
        contents.add(self._name, (count, *self._row_shape), dtype, self._read)

    def _read(self, rows: slice) -> np.ndarray:
        pa, count = arrow(), rows.stop - rows.start
        self._batches = self._batches or self._from(rows.start, count)
        while sum(map(len, self._held)) < count:
            self._held.append(next(self._batches))
        held = pa.concat_arrays(self._held)
        values, self._held = held[:count], [held[count:]]
        for length in self._shape:
            present = values.is_valid().to_numpy(zero_copy_only=False)
            self._require(present, rows, "is null, and not a list; fill it with NaN")
            lengths = values.value_lengths().to_numpy()
            self._require(
                lengths == length,
                rows,
                f"lacks the first row's shape {[*self._shape]}; pad the lists",
            )
            values = values.flatten()
        values = values.cast(self._type, safe=False)
        if values.null_count and (pa.types.is_integer(self._type) or self._type == pa.bool_()):
            problem = f"has no value, and {self._type} has no NaN; make the column a float"
            self._require(values.is_valid().to_numpy(zero_copy_only=False), rows, problem)
        return values.to_numpy(zero_copy_only=False).reshape(count, *self._row_shape)

    def _require(self, sound: np.ndarray, rows: slice, problem: str) -> None:
        """Raises, naming the row, if the mask `sound` is False for any element of some rows."""
        if not sound.all():
            row = rows.start + int(sound.argmin()) * (rows.stop - rows.start) // len(sound)
            raise UnstorableError(
                f"row {row:,} of {self._name!r} {problem}, or leave it out with select (--select)"
            )

    def _from(self, start: int, size: int) -> Iterator[Any]:
        """Yields the column in batches of `size`, starting at the row `start`."""
        metadata = self._table.metadata
        for group in range(metadata.num_row_groups):
            if start >= (count := metadata.row_group(group).num_rows):
                start -= count
                continue
            for batch in self._table.iter_batches(size, [group], [self._name], use_threads=False):
                values = batch.column(0)
                while arrow().types.is_struct(values.type):
                    [values] = values.flatten()
                if start < len(values):
                    yield getattr(values, "storage", values)[start:]
                start = max(start - len(values), 0)


def _leaves(prefix: str, fields: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the type of each field, descending into structs."""
    for field in fields:
        if arrow().types.is_struct(field.type):
            yield from _leaves(f"{prefix}{field.name}.", field.type)
        else:
            yield prefix + field.name, field.type


def _is_list(kind: Any) -> bool:
    types = arrow().types
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _stored_type(kind: Any) -> Any:
    """Returns the Arrow type to import values as, or None if they can't be stored.

    Dates become text, and decimals become floats.
    """
    pa = arrow()
    types = pa.types
    kind = kind.value_type if types.is_dictionary(kind) else kind
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        return kind
    if types.is_decimal(kind):
        return pa.float64()
    text = types.is_string(kind) or types.is_large_string(kind) or str(kind) == "string_view"
    dated = types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind)
    return pa.large_string() if text or dated else None


def _nested(rows: np.ndarray) -> Any:
    """Converts an array to nested Arrow lists. A complex number becomes a list of two floats."""
    pa = arrow()
    if rows.dtype.kind == "c":
        rows = np.stack([rows.real, rows.imag], axis=-1)
    values = pa.array(rows.reshape(-1), pa.string() if rows.dtype == object else None)
    for depth in reversed(range(1, rows.ndim)):
        offsets = np.arange(math.prod(rows.shape[:depth]) + 1) * rows.shape[depth]
        values = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
    return values
