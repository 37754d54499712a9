"""Reading zarr stores, of either version of the format."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tracestore.interop.arrays.contents import UNNAMED, Contents
from tracestore.interop.inputs import Input
from tracestore.interop.optional import require

#: A folder with one of these files is a store, whatever its name.
MARKERS = ("zarr.json", ".zgroup", ".zarray")


@contextmanager
def open_zarr(folder: Input) -> Iterator[Contents]:
    """An array within groups is named by its path, as in `train/x`."""
    zarr, contents = require("zarr", "zarr", "zarr stores"), Contents()
    if not hasattr(zarr.Group, "members"):
        raise ImportError("zarr stores need zarr 3; install it with `pip install 'zarr>=3'`")
    options = folder.storage_options if folder.is_remote else None
    root = zarr.open(folder.location, mode="r", storage_options=options or None)
    members = root.members(max_depth=None) if isinstance(root, zarr.Group) else ()
    for name, node in [(UNNAMED, root), *sorted(members, key=lambda member: member[0])]:
        contents.add_attributes(name, node.attrs)
        if isinstance(node, zarr.Group):
            continue
        if _uses_pickle(node.metadata.to_dict()):
            contents.refuse(name, "it holds pickled objects, which tracestore never loads")
        else:
            contents.add(name, node.shape, node.dtype, node.__getitem__, (node.chunks or [1])[0])
            if node.size and (missing := node.nchunks - node.nchunks_initialized) > 0:
                contents.remarks.append(
                    f"{missing:,} of the {node.nchunks:,} chunks of {name or folder.name!r} aren't "
                    f"stored, and read as {node.fill_value}; check that it was written to the end"
                )
    yield contents


def _uses_pickle(metadata: dict[str, Any]) -> bool:
    """An array names its own codecs, and one of them would unpickle its chunks."""
    return (
        "pickle" in repr([metadata.get(key) for key in ("codecs", "filters", "compressor")]).lower()
    )
