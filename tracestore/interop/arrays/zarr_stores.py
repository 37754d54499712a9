"""Reads zarr stores, in version 2 or 3 of the format.

Consolidated metadata may be out of date, so every array is read from its own.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

from tracestore.errors import DatasetNotFoundError, TraceStoreError
from tracestore.interop.arrays import zarr_chunks
from tracestore.interop.arrays.contents import UNNAMED, Contents
from tracestore.interop.inputs import Input, digests_of
from tracestore.interop.optional import require
from tracestore.storage.fs.urls import is_http
from tracestore.trace import limits

#: A folder with one of these files is a store, whatever its name.
MARKERS = ("zarr.json", ".zgroup", ".zarray")
_METADATA = (*MARKERS, ".zattrs", ".zmetadata")
_CHUNK = re.compile(r"(.+?)/(c[./])?[0-9]+([./][0-9]+)*")
_ORPHAN = "it has chunks, but no zarr.json or .zarray in a group; restore that"
_LOST = "only the consolidated metadata has it; restore its files, or consolidate again"


class _Survey(NamedTuple):
    """Holds what was found by checking every file of a store.

    Attributes:
        names: The paths of its groups and arrays.
        doubts: For each array that may have lost chunks, the reason to think so.
        problems: For each array that can't be opened, the reason.
        digests: The digest of each file if the store is at a URL, by which to notice a change.
    """

    names: list[str]
    doubts: dict[str, str]
    problems: dict[str, str]
    digests: dict[str, int] | None


@contextmanager
def open_zarr(folder: Input, survey: _Survey | None = None) -> Iterator[Contents]:
    """Opens a store. An array within groups is named by its path, as in `train/x`."""
    zarr, contents = require("zarr", "zarr", "zarr stores"), Contents()
    if not hasattr(zarr.Group, "members"):
        raise ImportError("zarr stores need zarr 3; install it with `pip install 'zarr>=3'`")
    from tracestore.interop.arrays.zarr_remote import RemoteStore

    if folder.is_remote:
        store = RemoteStore(folder, survey.digests if survey else None)
    else:
        store = zarr.storage.LocalStore(folder.location, read_only=True)
    with store:
        try:
            root = zarr.open(store, mode="r")
        except zarr.errors.NodeNotFoundError:
            raise DatasetNotFoundError(f"there is no zarr store at {folder}") from None
        survey = survey or _survey(zarr, root, folder, contents)
        for name in survey.names:
            node = _node(zarr, root, name)
            contents.add_attributes(name, node.attrs)
            if isinstance(node, zarr.Array) and name not in survey.problems:
                chunk = (node.chunks or [1])[0]
                contents.add(name, node.shape, node.dtype, node.__getitem__, chunk)
        for name, doubt in survey.doubts.items():
            contents.amend(name, doubt=doubt)
        for name, problem in survey.problems.items():
            contents.refuse(name, problem)
        contents.hints = (survey,)
        yield contents


def _survey(zarr: Any, root: Any, folder: Input, contents: Contents) -> _Survey:
    """Checks every file of a store, and adds its digest and any remarks to `contents`."""
    files = set() if is_http(folder.location) else set(folder.walk())
    limits.check_columns(sum(posixpath.basename(path) in MARKERS for path in files) - 1)
    nodes, lost = _nodes(zarr, root, folder)
    arrays = {name: node for name, node in nodes.items() if isinstance(node, zarr.Array)}
    if is_http(folder.location):  # A web server is asked for each file that it may have.
        if not arrays and not lost:
            raise TraceStoreError(
                f"the server lists no arrays in {folder}; store their names with "
                "zarr.consolidate_metadata, or download the store"
            )
        paths = [posixpath.join(name, own) for name in nodes for own in _METADATA]
        paths += [path for array in arrays.values() for path in zarr_chunks.paths(array).values()]
        files = set(filter(root.store.has, paths))
    contents.digest, digests = digests_of((path, folder.child(path)) for path in sorted(files))
    problems = dict.fromkeys(lost, _LOST) | dict.fromkeys(_orphans(files, {*arrays}), _ORPHAN)
    doubts = {}
    for name, array in arrays.items():
        if _uses_pickle(array.metadata.to_dict()):
            problems[name] = "it holds pickled objects, which tracestore never loads"
        elif gaps := zarr_chunks.find_gaps(array, folder, files):
            if gaps.are_intended:
                contents.remarks.append(f"{name or folder.name!r}: {gaps.text}")
            else:
                doubts[name] = f"{gaps.text}. {zarr_chunks.ADVICE}"
    return _Survey(sorted(nodes), doubts, problems, digests if folder.is_remote else None)


def _nodes(zarr: Any, root: Any, folder: Input) -> tuple[dict[str, Any], list[str]]:
    """Returns the store's groups and arrays by their paths, and the names of those that are lost.

    A web server may list no folders, and then only the consolidated metadata has the names.
    """
    named: list[str] = []
    if is_http(folder.location) and getattr(root.metadata, "consolidated_metadata", None):
        named = [name for name, _ in root.members(max_depth=None)]
        limits.check_columns(len(named))
    nodes, lost, waiting = {}, [], [UNNAMED]
    while waiting:
        path = waiting.pop()
        try:
            nodes[path] = node = _node(zarr, root, path)
        except zarr.errors.NodeNotFoundError:
            lost.append(path)
            continue
        if isinstance(node, zarr.Group):
            listed = []
            with suppress(PermissionError) if named else nullcontext():
                listed = [member.path for _, member in node.members()]
            waiting += listed or [name for name in named if posixpath.dirname(name) == path]
    return nodes, lost


def _node(zarr: Any, root: Any, path: str) -> Any:
    """Opens a group or an array from its own metadata."""
    place = {"path": path, "mode": "r", "zarr_format": root.metadata.zarr_format}
    return zarr.open(root.store, **place, use_consolidated=False)


def _orphans(files: set[str], arrays: set[str]) -> list[str]:
    """Returns the folders whose chunks belong to none of these arrays."""
    owners = {match[1] for path in files if (match := _CHUNK.fullmatch(path))}
    known = tuple(posixpath.join(name, "") for name in arrays)
    return sorted(o for o in owners if not f"{o}/".startswith(known) and "/." not in f"/{o}")


def _uses_pickle(metadata: dict[str, Any]) -> bool:
    """Returns whether an array names a codec that would unpickle its chunks."""
    return (
        "pickle" in repr([metadata.get(key) for key in ("codecs", "filters", "compressor")]).lower()
    )
