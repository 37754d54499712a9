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
            if node.size and (missing := _missing_chunks(node, folder / name)) > 0:
                lack = f"{missing:,} of its chunks aren't stored, and read as {node.fill_value}"
                if node.fill_value:  # It is the user's own, and shows where values are missing.
                    contents.remarks.append(f"{name or folder.name!r}: {lack}")
                else:
                    contents.amend(name, doubt=f"{lack}. {_UNWRITTEN}")
    yield contents


def _missing_chunks(node: Any, folder: Input) -> int:
    """A shard's index has an offset and a size for each chunk, with all bits set if it has none."""
    if not node.shards or folder.is_remote:
        return node.nchunks - node.nchunks_initialized
    chunks = [math.ceil(size / chunk) for size, chunk in zip(node.shape, node.chunks)]
    within = [shard // chunk for shard, chunk in zip(node.shards, node.chunks)]
    codec, missing = node.metadata.codecs[-1], 0
    size, checksum = 16 * math.prod(within), 4 * (len(codec.index_codecs) - 1)
    for place in np.ndindex(*(math.ceil(count / each) for count, each in zip(chunks, within))):
        stored = np.zeros(within, bool)
        if (shard := folder / node.metadata.encode_chunk_key(place)).is_file():
            with shard.open() as file:
                if codec.to_dict()["configuration"]["index_location"] == "end":
                    file.seek(max((shard.size() or 0) - size - checksum, 0))
                stored = np.frombuffer(file.read(size), "<i8")[::2].reshape(within) != -1
        used = tuple(slice(count - at * each) for count, at, each in zip(chunks, place, within))
        missing += int((~stored[used]).sum())
    return missing


def _uses_pickle(metadata: dict[str, Any]) -> bool:
    """An array names its own codecs, and one of them would unpickle its chunks."""
    return (
        "pickle" in repr([metadata.get(key) for key in ("codecs", "filters", "compressor")]).lower()
    )
