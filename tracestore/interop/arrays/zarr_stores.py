"""Reading zarr stores, of either version of the format."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tracestore.interop.arrays.contents import UNNAMED, Contents
from tracestore.interop.inputs import Input
from tracestore.interop.optional import require

#: A folder with one of these files is a store, whatever its name.
MARKERS = ("zarr.json", ".zgroup", ".zarray")
_UNWRITTEN = (
    "zarr stores no chunk that holds only that value, nor one that was never written. If the "
    "array is whole, store them with `a.with_config({'write_empty_chunks': True})[:] = a[:]`"
)


@contextmanager
def open_zarr(folder: Input) -> Iterator[Contents]:
    """An array within groups is named by its path, as in `train/x`."""
    zarr, contents = require("zarr", "zarr", "zarr stores"), Contents()
    if not hasattr(zarr.Group, "members"):
        raise ImportError("zarr stores need zarr 3; install it with `pip install 'zarr>=3'`")
    options = folder.storage_options if folder.is_remote else None
    root = zarr.open(folder.location, mode="r", storage_options=options or None)
    if isinstance(root, zarr.Group) and not folder.is_remote:  # The summary may be out of date.
        root = zarr.open_group(folder.location, mode="r", use_consolidated=False)
    members = root.members(max_depth=None) if isinstance(root, zarr.Group) else ()
    for name, node in [(UNNAMED, root), *sorted(members, key=lambda member: member[0])]:
        contents.add_attributes(name, node.attrs)
        if isinstance(node, zarr.Group):
            continue
        if _uses_pickle(node.metadata.to_dict()):
            contents.refuse(name, "it holds pickled objects, which tracestore never loads")
        else:
            contents.add(name, node.shape, node.dtype, node.__getitem__, (node.chunks or [1])[0])
            if node.size > 1 and (missing := ~_stored_chunks(node, folder / name)).any():
                lack = (
                    f"{missing.sum():,} of its chunks aren't stored, and read as {node.fill_value}"
                )
                # A fill value other than 0 is the user's own, and shows where values are missing.
                if node.fill_value or node.dtype == bool or _is_sparse(missing):
                    contents.remarks.append(f"{name or folder.name!r}: {lack}")
                else:
                    contents.amend(name, doubt=f"{lack}. {_UNWRITTEN}")
    yield contents


def _is_sparse(missing: np.ndarray) -> bool:
    """Says whether every row has a stored chunk, and not only the rows of one write lack some."""
    by_row = missing.reshape(len(missing), -1)
    return not by_row.all(axis=1).any() and by_row.any(axis=1).sum() > 1


def _stored_chunks(node: Any, folder: Input) -> np.ndarray:
    """Says of each chunk whether it is stored. At a URL, a shard counts as one chunk."""
    grid = [math.ceil(size / each) for size, each in zip(node.shape, node.shards or node.chunks)]
    files = set(folder.walk())
    keys = {place: node.metadata.encode_chunk_key(place) for place in np.ndindex(*grid)}
    if not node.shards or folder.is_remote:
        return np.array([key in files for key in keys.values()]).reshape(grid)
    # A shard's index has an offset and a size for each chunk, with all bits set if it has none.
    within = [shard // chunk for shard, chunk in zip(node.shards, node.chunks)]
    codec, stored = node.metadata.codecs[-1], np.zeros(np.multiply(grid, within), bool)
    size, checksum = 16 * math.prod(within), 4 * (len(codec.index_codecs) - 1)
    for place, key in keys.items():
        if key in files:
            with (folder / key).open() as file:
                if codec.to_dict()["configuration"]["index_location"] == "end":
                    file.seek(max(((folder / key).size() or 0) - size - checksum, 0))
                offsets = np.frombuffer(file.read(size), "<i8")[::2].reshape(within)
            own = tuple(slice(at * each, (at + 1) * each) for at, each in zip(place, within))
            stored[own] = offsets != -1
    return stored[tuple(slice(math.ceil(n / each)) for n, each in zip(node.shape, node.chunks))]


def _uses_pickle(metadata: dict[str, Any]) -> bool:
    """An array names its own codecs, and one of them would unpickle its chunks."""
    return (
        "pickle" in repr([metadata.get(key) for key in ("codecs", "filters", "compressor")]).lower()
    )
