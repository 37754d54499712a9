"""Reading zarr stores, of either version of the format.

Consolidated metadata may be out of date, so every array is read from its own.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple

from tracestore.interop.arrays import zarr_chunks
from tracestore.interop.arrays.contents import UNNAMED, Contents
from tracestore.interop.inputs import Input, digest_of
from tracestore.interop.optional import require
from tracestore.storage.fs.urls import is_http

#: A folder with one of these files is a store, whatever its name.
MARKERS = ("zarr.json", ".zgroup", ".zarray")
_METADATA = (*MARKERS, ".zattrs", ".zmetadata")
_CHUNK = re.compile(r"(.+?)/(c[./])?[0-9]+([./][0-9]+)*")


class _Survey(NamedTuple):
    """What a look at every file of a store has found.

    Attributes:
        doubts: For each array that may have lost chunks, the reason to think so.
        orphans: The folders that hold chunks, but are no array.
    """

    doubts: dict[str, str]
    orphans: list[str]


@contextmanager
def open_zarr(folder: Input, survey: _Survey | None = None) -> Iterator[Contents]:
    """An array within groups is named by its path, as in `train/x`."""
    zarr, contents = require("zarr", "zarr", "zarr stores"), Contents()
    if not hasattr(zarr.Group, "members"):
        raise ImportError("zarr stores need zarr 3; install it with `pip install 'zarr>=3'`")
    nodes, arrays = _nodes(zarr, folder), {}
    for name, node in nodes.items():
        contents.add_attributes(name, node.attrs)
        if isinstance(node, zarr.Group):
            continue
        if _uses_pickle(node.metadata.to_dict()):
            contents.refuse(name, "it holds pickled objects, which tracestore never loads")
        else:
            contents.add(name, node.shape, node.dtype, node.__getitem__, (node.chunks or [1])[0])
            arrays[name] = node
    if survey is None:
        files = _files(folder, nodes, arrays)
        contents.digest = digest_of((path, folder / path) for path in sorted(files))
        groups = {name for name, node in nodes.items() if isinstance(node, zarr.Group)}
        survey = _Survey({}, _orphans(files, nodes.keys() - groups))
        for name, array in arrays.items():
            if gaps := zarr_chunks.find_gaps(array, folder, files):
                if gaps.are_meant:
                    contents.remarks.append(f"{name or folder.name!r}: {gaps.text}")
                else:
                    survey.doubts[name] = f"{gaps.text}. {zarr_chunks.ADVICE}"
    for name, doubt in survey.doubts.items():
        contents.amend(name, doubt=doubt)
    for name in survey.orphans:
        contents.refuse(name, "it has chunks, but no zarr.json or .zarray in a group; restore that")
    contents.hints = (survey,)
    yield contents


def _nodes(zarr: Any, folder: Input) -> dict[str, Any]:
    """Returns the store's groups and arrays, in the order of their paths."""
    from tracestore.storage.fs.clients import client_options  # fsspec is slow to import.

    options = client_options(folder.location, folder.storage_options) if folder.is_remote else {}
    options.pop("encoded", None)  # zarr doesn't escape the names of arrays.
    root = zarr.open(folder.location, mode="r", storage_options=options or None)
    if not isinstance(root, zarr.Group):
        return {UNNAMED: root}
    version, nodes = root.metadata.zarr_format, {}

    def group(path: str) -> Any:
        return zarr.open_group(
            root.store, path=path, mode="r", zarr_format=version, use_consolidated=False
        )

    def visit(path: str) -> None:
        nodes[path] = group(path)
        for _, node in nodes[path].members():
            if not isinstance(node, zarr.Group):
                nodes[node.path] = node
            elif node.path not in nodes:  # A web server's index links to the folder above.
                visit(node.path)

    if is_http(folder.location) and root.metadata.consolidated_metadata is not None:
        # The server may list no folders, and then only the consolidated metadata has the names.
        try:
            visit(UNNAMED)
        except require("aiohttp", "aiohttp", "HTTP URLs").ClientResponseError as error:
            if error.status != HTTPStatus.FORBIDDEN or not nodes:
                raise
        for name, node in root.members(max_depth=None):
            if name not in nodes:
                nodes[name] = nodes[UNNAMED].get(name, node)
    else:
        visit(UNNAMED)
    return dict(sorted(nodes.items()))


def _files(folder: Input, nodes: dict[str, Any], arrays: dict[str, Any]) -> set[str]:
    """Returns the paths of the store's files. A web server is asked for each that it may have."""
    if is_http(folder.location):
        paths = [posixpath.join(name, own) for name in nodes for own in _METADATA]
        paths += [path for array in arrays.values() for path in zarr_chunks.paths(array).values()]
        return {path for path in paths if (folder / path).is_file()}
    files = set(folder.walk())
    for name in arrays.keys() - {posixpath.dirname(path) for path in files}:  # It is a link.
        files.update(posixpath.join(name, path) for path in (folder / name).walk())
    return files


def _orphans(files: set[str], arrays: set[str]) -> list[str]:
    """Returns the folders whose chunks belong to none of these arrays."""
    owners = {match[1] for path in files if (match := _CHUNK.fullmatch(path))}
    known = tuple(posixpath.join(name, "") for name in arrays)
    return sorted(o for o in owners if not f"{o}/".startswith(known) and "/." not in f"/{o}")


def _uses_pickle(metadata: dict[str, Any]) -> bool:
    """An array names its own codecs, and one of them would unpickle its chunks."""
    return (
        "pickle" in repr([metadata.get(key) for key in ("codecs", "filters", "compressor")]).lower()
    )
