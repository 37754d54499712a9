"""Reads numpy's file formats, without pickle and without trusting the sizes that they declare."""

from __future__ import annotations

import io
import math
import tokenize
import zipfile
from functools import lru_cache
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from tracestore.errors import UnstorableError
from tracestore.interop.inputs import read_up_to
from tracestore.trace import limits

#: This is enough for a record array with a few thousand fields.
HEADER_BYTES = 1 << 16


class NpyHeader(NamedTuple):
    """Holds the shape, the memory order and the dtype that an .npy file declares."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(file: IO[bytes], size: int) -> NpyHeader:
    """Reads and checks the header of an .npy file of `size` bytes, stopping at the data."""
    magic = file.read(8)
    if magic[:6] != npy_format.MAGIC_PREFIX or magic[6:7] not in (b"\1", b"\2", b"\3"):
        raise ValueError("it isn't an .npy array")
    length = file.read(2 if magic[6] == 1 else 4)
    limits.check("the size of the array's header", int.from_bytes(length, "little"), HEADER_BYTES)
    text = file.read(int.from_bytes(length, "little"))
    header = _parse_header(text, magic[6])
    if header.nbytes != (held := size - len(magic + length + text)):
        raise ValueError(
            f"it holds {held:,} bytes, where {header.dtype}{list(header.shape)} "
            f"takes {header.nbytes:,}"
        )
    return header


def load(data: bytes) -> np.ndarray:
    """Returns the array in the bytes of an .npy file, as a read-only view."""
    header = read_header(io.BytesIO(data), len(data))
    # An empty array takes no bytes, so the file's size doesn't bound its other dimensions.
    elements = math.prod(max(n, 1) for n in header.shape)
    limits.check("the number of elements", elements, limits.TRACE_BYTES)
    flat = np.frombuffer(data, header.dtype, offset=len(data) - header.nbytes)
    return flat.reshape(header.shape, order="F" if header.fortran_order else "C")


@lru_cache(maxsize=4096)
def header_bytes(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    """Returns the header of an .npy file for an array in C order."""
    buffer = io.BytesIO()
    fields: Any = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def entries(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Returns the zip entries of an .npz file by array name, in the order of writing."""
    limits.check_columns(len(archive.infolist()))
    found = {}
    for entry in archive.infolist():
        if entry.filename.endswith("/"):
            continue
        name = entry.filename.removesuffix(".npy")
        if name in found:
            raise ValueError(f"it has two arrays named {name!r}")
        # zipfile puts no bound on what the other methods expand to, and numpy never uses them.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name!r} is compressed with a method other than deflate")
        if entry.flag_bits & 1:
            raise ValueError(f"{name!r} is encrypted")
        if entry.header_offset < 0:
            raise ValueError(f"{name!r} starts before the file does")
        found[name] = entry
    return found


def read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    """Returns the bytes of a zip entry, reading on to its end so that its CRC is checked."""
    with archive.open(entry) as file:
        return read_up_to(file, entry.file_size + 1)


@lru_cache(maxsize=4096)  # For a small array, parsing the header is the slowest step.
def _parse_header(text: bytes, version: int) -> NpyHeader:
    try:
        if version == 3:  # It is version 2 in UTF-8, for which numpy has no public reader.
            text = text.decode().encode("ascii", "backslashreplace")
        file = io.BytesIO(len(text).to_bytes(4, "little") + text)
        header = NpyHeader(*npy_format.read_array_header_2_0(file, len(text)))
    except (ValueError, TypeError, IndexError, SyntaxError, MemoryError, tokenize.TokenError):
        raise ValueError("the header of the array is malformed") from None
    if header.dtype.hasobject:
        raise UnstorableError("it holds pickled objects, which tracestore never loads")
    if any(type(n) is not int or n < 0 for n in header.shape):
        raise ValueError("the shape of the array is malformed")
    return header
