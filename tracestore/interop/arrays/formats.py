"""Lists the supported formats of arrays and tables, and recognizes them by their suffixes."""

from __future__ import annotations

import lzma
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import zstandard

from tracestore.interop.arrays import hdf5, numpy_files, parquet, zarr_stores
from tracestore.interop.arrays.contents import Contents
from tracestore.interop.arrays.partitions import add_partitions
from tracestore.interop.arrays.text import tables as text_tables
from tracestore.interop.arrays.torch_files import open_torch
from tracestore.interop.inputs import Input

#: The exceptions by which the libraries of these formats report a damaged file.
LIBRARY_ERRORS = (OSError, RuntimeError, lzma.LZMAError, zstandard.ZstdError)


class Format(NamedTuple):
    """Describes a file format.

    Attributes:
        name: The name that is stored with a job. The ids of imported traces depend on it.
        open: Opens an `Input` as a context that yields its `Contents`.
        seekable: Whether reading can start at any row, so that a file can be imported in parts.
    """

    name: str
    suffixes: tuple[str, ...]
    open: Callable[..., AbstractContextManager[Contents]]
    seekable: bool = True


@contextmanager
def _open_table(file: Input, *arguments: Any) -> Iterator[Contents]:
    """Opens a text table. The columns that its folders name become tags.

    Such a folder is often named after a setting, such as `seed=1`, which is no observation.
    """
    with text_tables.open_table(file, *arguments) as contents:
        add_partitions(contents, file, as_tags=True)
        yield contents


NPZ = Format("npz", (".npz",), numpy_files.open_npz, seekable=False)
ZARR = Format("zarr", (".zarr",), zarr_stores.open_zarr)
TABLE = Format("text", text_tables.SUFFIXES, _open_table)
HDF5 = Format("hdf5", (".h5", ".hdf5", ".hdf", ".he5"), hdf5.open_hdf5)
TORCH = Format("pt", (".pt", ".pth"), open_torch)
PARQUET = Format("parquet", (".parquet", ".pq"), parquet.open_parquet)
_FORMATS = (
    NPZ,
    Format("npy", (".npy",), numpy_files.open_npy),
    HDF5,
    ZARR,
    TORCH,
    PARQUET,
    TABLE,
)
SUFFIXES = tuple(suffix for each in _FORMATS for suffix in each.suffixes)


def format_of(file: Input) -> Format | None:
    """Returns the format of a file or a zarr store, or None if it has no supported one."""
    if not file.is_remote and os.path.isdir(file.location):
        return ZARR if any((file / marker).is_file() for marker in zarr_stores.MARKERS) else None
    return next((each for each in _FORMATS if file.name.lower().endswith(each.suffixes)), None)


def stem(file: Input) -> str:
    """Returns a file's name without the suffix of its format."""
    suffix = next(filter(file.name.lower().endswith, SUFFIXES), "")
    return file.name[: len(file.name) - len(suffix)]
