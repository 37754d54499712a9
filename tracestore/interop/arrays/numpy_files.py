"""Reads .npy and .npz files."""

from __future__ import annotations

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import IO, Any, Literal

import numpy as np

from tracestore.errors import UnstorableError
from tracestore.interop import npy
from tracestore.interop.arrays.contents import UNNAMED, Contents
from tracestore.interop.inputs import Input, read_up_to
from tracestore.storage import checksummed_json


@contextmanager
def open_npy(file: Input) -> Iterator[Contents]:
    """Opens an .npy file, whose only array has no name."""
    contents = Contents()
    with file.local_copy() as path:
        with path.open("rb") as stream:
            header = _header(contents, UNNAMED, stream, path.stat().st_size)
            offset = stream.tell()
        if header:
            read = partial(_mapped, lambda: str(path), header, offset)
            contents.add(UNNAMED, header.shape, header.dtype, read)
        yield contents


@contextmanager
def open_npz(file: Input) -> Iterator[Contents]:
    """Opens an .npz file, whose arrays are decompressed only as their rows are read."""
    with file.local_copy() as path, ExitStack() as stack:
        try:
            archive = stack.enter_context(zipfile.ZipFile(path))
        except zipfile.BadZipFile as error:
            raise ValueError(f"it is truncated, or isn't an .npz file ({error})") from None
        entries = npy.entries(archive)
        checksums = {name: [entry.file_size, entry.CRC] for name, entry in entries.items()}
        contents = Contents(digest=checksummed_json.digest(checksums))
        for name, entry in entries.items():
            stream = stack.enter_context(archive.open(entry))
            if not (header := _header(contents, name, stream, entry.file_size)):
                continue
            if header.fortran_order or header.dtype.names:
                copy = cache(partial(_extracted, archive, entry, stack))
                read = partial(_mapped, copy, header, stream.tell())
            else:
                read = partial(_next_rows, stream, header)
            contents.add(name, header.shape, header.dtype, read)
        yield contents


def _header(contents: Contents, name: str, stream: IO[bytes], size: int) -> npy.NpyHeader | None:
    try:
        return npy.read_header(stream, size)
    except (UnstorableError, ValueError) as error:
        contents.refuse(name, str(error))
        return None


def _mapped(path: Callable[[], str], header: npy.NpyHeader, offset: int, rows: Any) -> np.ndarray:
    """Reads rows through a new memory map each time, so that earlier pages don't stay resident."""
    order: Literal["C", "F"] = "F" if header.fortran_order else "C"
    return np.array(np.memmap(path(), header.dtype, "r", offset, header.shape, order)[rows])


def _next_rows(stream: IO[bytes], header: npy.NpyHeader, rows: Any) -> np.ndarray:
    """Reads the next rows of an array in an .npz file, which numpy could only load whole.

    zipfile checks the CRC when the last byte is read.
    """
    shape = (rows.stop - rows.start, *header.shape[1:]) if header.shape else ()
    data = read_up_to(stream, math.prod(shape) * header.dtype.itemsize)
    return np.frombuffer(data, header.dtype).reshape(shape)


def _extracted(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, stack: ExitStack) -> str:
    """Returns the path of a temporary copy, for an array that can't be read row after row."""
    copy = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
    with archive.open(entry) as stream:
        shutil.copyfileobj(stream, copy)
    copy.flush()
    return copy.name
