"""Importing .npz files whose arrays have a row for each trace."""

from __future__ import annotations

import itertools
import math
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np

from tracestore.errors import NotStackableError, TraceStoreError, UnstorableError
from tracestore.interop import npy
from tracestore.interop.field_selection import FieldSelection
from tracestore.interop.inputs import Input, read_up_to
from tracestore.jobs.arrays import Arrays
from tracestore.jobs.importing import Start
from tracestore.storage import checksummed_json
from tracestore.storage.columnar.rows import Rows
from tracestore.trace import forms, limits

#: How many bytes of rows are read at a time, and the most rows.
_STEP_BYTES, _STEP_ROWS = 16 << 20, 1 << 16
#: An array in column order is passed through once for each of these many bytes.
_WINDOW_BYTES = 128 << 20
_SHELF_TRACES = 2**32 - 1
_LEAVE_OUT = "leave it out with select (--select)"


class _File(NamedTuple):
    input: Input
    digest: str
    length: int
    headers: dict[str, npy.NpyHeader]


class NpzImporter:
    """Each file becomes one shelf. Every header is checked before anything is written."""

    def __init__(self, files: Sequence[Input], choice: FieldSelection) -> None:
        self._choice = choice
        self._files = [self._inspect(file) for file in files]
        firsts: dict[str, _File] = {}
        for file in self._files:
            if file.length and (first := firsts.setdefault(file.digest, file)) is not file:
                raise ValueError(f"{first.input} and {file.input} hold the same arrays")
        if not any(file.length for file in self._files):
            raise TraceStoreError(f"{files[0]} has no rows to import")
        self.source = checksummed_json.digest([file.digest for file in self._files])
        self.options: dict[str, Any] = {"format": "npz", **choice.to_json()}
        self.metadata: dict[str, Any] = {}
        self.counts: list[int | None] = [file.length for file in self._files]

    def start(self, part: int) -> Start | None:
        file = self._files[part]
        return Start(str(file.input), self._origin(file)) if file.length else None

    def read(self, part: int) -> Iterator[Rows]:
        file, choice = self._files[part], self._choice
        step = min(max(_STEP_BYTES // max(_row_bytes(file.headers), 1), 1), _STEP_ROWS)
        with _opened(file.input) as archive:
            entries = npy.entries(archive)
            if _digest(entries) != file.digest:
                raise ValueError("it changed during the import")
            readers = {
                name: _steps(archive, entries[name], header, step)
                for name, header in file.headers.items()
            }
            for start in range(0, file.length, step):
                latents: dict[str, np.ndarray] = {}
                observed: dict[str, np.ndarray] = {}
                for name, reader in readers.items():
                    group = latents if choice.is_latent(name) else observed
                    group[choice.name(name)] = next(reader)
                yield from Arrays(latents, observed, {}, {}).chunks(self._origin(file), start)

    def _origin(self, file: _File) -> int:
        return int(checksummed_json.digest([file.digest, self.options]), 16)

    def _inspect(self, file: Input) -> _File:
        choice = self._choice
        with _opened(file) as archive:
            entries = npy.entries(archive)
            # By name, so that the structure doesn't depend on the order in which they were saved.
            kept = sorted(filter(choice.keeps, entries), key=choice.name)
            headers = {name: _header(archive, name, entries[name]) for name in kept}
            limits.check("the size of a row in bytes", _row_bytes(headers), limits.TRACE_BYTES)
        choice.require_matches(kept, entries, f"{file} has")
        for first, second in itertools.pairwise(kept):
            if choice.name(first) == choice.name(second):
                raise ValueError(f"rename gives {first!r} and {second!r} the same name")
        lengths = {name: header.shape[0] for name, header in headers.items()}
        if len(set(lengths.values())) > 1:
            shown = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
            raise NotStackableError(
                f"{file}: the arrays must have one row for each trace, but {shown}; "
                "choose those that belong together with select (--select)"
            )
        length = max(lengths.values(), default=0)
        limits.check(f"the number of rows in {file}", length, _SHELF_TRACES)
        if length and not _row_bytes(headers):
            raise UnstorableError(f"{file}: the rows of its arrays are all empty")
        return _File(file, _digest(entries), length, headers)


@contextmanager
def _opened(file: Input) -> Iterator[zipfile.ZipFile]:
    with file.open(seekable=True) as stream, npy.blaming(file):
        try:
            archive = zipfile.ZipFile(stream)
        except zipfile.BadZipFile as error:
            raise ValueError(f"it is truncated, or isn't an .npz file ({error})") from None
        with archive:
            yield archive


def _digest(entries: dict[str, zipfile.ZipInfo]) -> str:
    return checksummed_json.digest(
        {name: [entry.file_size, entry.CRC] for name, entry in entries.items()}
    )


def _row_bytes(headers: dict[str, npy.NpyHeader]) -> int:
    return sum(math.prod(h.shape[1:]) * h.dtype.itemsize for h in headers.values())


def _header(archive: zipfile.ZipFile, name: str, entry: zipfile.ZipInfo) -> npy.NpyHeader:
    with npy.blaming(f"the array {name!r}"), archive.open(entry) as file:
        try:
            header = npy.read_header(file, entry.file_size)
        except UnstorableError as error:
            raise UnstorableError(f"{error}; {_LEAVE_OUT}") from None
        if header.dtype.name not in forms.CARRIERS:
            raise UnstorableError(f"values of {header.dtype} can't be stored; {_LEAVE_OUT}")
        if not header.shape:
            raise UnstorableError(f"it is one value, not a row for each trace; {_LEAVE_OUT}")
        forms.parse(["tensor", header.dtype.name, list(header.shape[1:])])
        return header


def _steps(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, header: npy.NpyHeader, step: int
) -> Iterator[np.ndarray]:
    """An array, `step` rows at a time. Reading its last byte makes zipfile check its CRC."""
    (length, *shape), dtype = header.shape, header.dtype
    width, begin = math.prod(shape), entry.file_size - header.nbytes
    if not header.fortran_order:
        with archive.open(entry) as file:
            _skip(file, begin)
            for start in range(0, length, step):
                count = min(step, length - start)
                yield _read(file, dtype, count * width).reshape(count, *shape)
        return
    window = step * max(_WINDOW_BYTES // max(step * width * dtype.itemsize, 1), 1)
    for start in range(0, length, window):
        count = min(window, length - start)
        columns = np.empty((width, count), dtype)
        with archive.open(entry) as file:
            _skip(file, begin + start * dtype.itemsize)
            for number in range(width):
                _skip(file, (length - count) * dtype.itemsize if number else 0)
                columns[number] = _read(file, dtype, count)
        rows = columns.reshape(*shape[::-1], count).T
        yield from (rows[at : at + step] for at in range(0, count, step))


def _skip(file: IO[bytes], size: int) -> None:
    """Not by seeking, which turns off the CRC in some releases of Python."""
    for done in range(0, size, _STEP_BYTES):
        file.read(min(size - done, _STEP_BYTES))


def _read(file: IO[bytes], dtype: np.dtype, count: int) -> np.ndarray:
    data = read_up_to(file, count * dtype.itemsize)
    if len(data) < count * dtype.itemsize:
        raise ValueError(f"{file.name} ends early")
    return np.frombuffer(data, dtype)
