"""Reads and writes HDF5 files, with h5py."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tracestore.interop.arrays.contents import Contents
from tracestore.interop.inputs import Input
from tracestore.interop.optional import require
from tracestore.trace import limits

_CHUNK_BYTES = 256 << 10


@contextmanager
def open_hdf5(file: Input) -> Iterator[Contents]:
    """Opens an HDF5 file. An array is named by its path, as in `train/x`, and by its links."""
    h5py, contents = _h5py(), Contents()
    names: dict[Any, str] = {}  # h5py visits each object once, under one of its names.
    links: list[tuple[str, Any]] = []

    def visit(name: str, node: Any) -> None:
        names[node.id] = name
        contents.add_attributes(name, node.attrs)
        add(name, node)

    def add(name: str, node: Any) -> None:
        if isinstance(node, h5py.Group):
            for own in node:
                path = f"{name}/{own}".lstrip("/")
                if isinstance(link := node.get(own, getlink=True), h5py.ExternalLink):
                    contents.refuse(path, f"it is a link to {link.filename}; import that file")
                else:
                    links.append((path, partial(node.get, own)))
        elif not isinstance(node, h5py.Dataset) or node.shape is None:
            pass
        elif node.is_virtual or node.external:  # HDF5 reads zeros where such a file is missing.
            contents.refuse(name, "its values lie in other files; import those")
        elif node.size and not node.id.get_storage_size():
            contents.refuse(name, "it was created, but never written")
        elif missing := _missing_chunks(h5py, node):
            problem = f"{missing:,} of its chunks were never written, and would read as zeros"
            contents.refuse(name, f"{problem}; cut it to the rows that were")
        elif h5py.check_vlen_dtype(node.dtype) not in (None, str, bytes):
            contents.refuse(name, "its rows differ in length")
        else:
            contents.add(name, node.shape, node.dtype, node.__getitem__, (node.chunks or [1])[0])

    def add_alias(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset):
            add(name, node)
            for each in (name, names[node.id]):
                contents.amend(each, target=names[node.id])

    with file.local_copy() as path, h5py.File(path, "r", locking=False) as root:
        objects = itertools.count(1)
        root.visit(lambda name: limits.check_columns(next(objects)))
        visit("", root["/"])
        root.visititems(visit)
        plain, visited = set(contents.headers), set(names.values())
        for name, follow in (link for link in links if link[0] not in visited):
            node = None
            with suppress(RuntimeError):  # The link leads back to itself.
                node = follow()
            if node is None or node.id not in names:
                contents.remarks.append(f"the link {name!r} leads to nothing in the file")
            elif not isinstance(node, h5py.Group):
                add_alias(name, node)
            elif names[node.id] and not name.startswith(f"{names[node.id]}/"):
                node.visititems(lambda own, member, at=name: add_alias(f"{at}/{own}", member))
        contents.implied = contents.headers.keys() - plain
        yield contents


def _missing_chunks(h5py: Any, node: Any) -> int:
    """Counts the chunks of an array that were never written, as after a killed job.

    If the array has a fill value of the user's own, such chunks are intended and don't count.
    """
    fill = node.id.get_create_plist().fill_value_defined()
    if not node.chunks or fill == h5py.h5d.FILL_VALUE_USER_DEFINED:
        return 0
    count = math.prod(math.ceil(size / chunk) for size, chunk in zip(node.shape, node.chunks))
    return count - node.id.get_num_chunks()


def write_hdf5(
    path: Path,
    pieces: Iterable[dict[str, np.ndarray]],
    count: int,
    attributes: dict[str, str],
    compress: bool,
) -> None:
    """Writes arrays of `count` rows, given in pieces of consecutive rows.

    Text is given as arrays of objects. `attributes` are set on the root group.
    """
    h5py, start = _h5py(), 0
    # Without a cache for chunks, memory doesn't grow with the number of arrays.
    with h5py.File(path, "w", locking=False, track_order=True, rdcc_nbytes=0) as root:
        root.attrs.update(attributes)
        for piece in pieces:
            for name, rows in piece.items():
                if not start:
                    options = _storage(h5py, rows, count, compress)
                    root.create_dataset(name, (count, *rows.shape[1:]), **options)
                root[name][start : start + len(rows)] = rows
            start += len(rows)


def _storage(h5py: Any, rows: np.ndarray, count: int, compress: bool) -> dict[str, Any]:
    """Returns the options of `create_dataset` for an array whose first piece is `rows`."""
    if rows.dtype == object:
        return {"dtype": h5py.string_dtype()}
    if not rows.size:
        return {"dtype": rows.dtype}
    length = min(max(_CHUNK_BYTES // rows[:1].nbytes, 1), len(rows), count)
    return {
        "dtype": rows.dtype,
        "chunks": (length, *rows.shape[1:]),
        "fletcher32": True,
        **({"compression": "gzip", "shuffle": True} if compress else {}),
    }


def _h5py() -> Any:
    return require("h5py", "h5py", "HDF5 files")
