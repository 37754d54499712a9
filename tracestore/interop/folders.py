"""Makes sure that importing a folder never leaves one of its files out silently."""

from __future__ import annotations

import logging
import posixpath
import re
from collections.abc import Collection
from pathlib import PurePosixPath

from tracestore.interop.arrays import formats, zarr_stores
from tracestore.interop.inputs import Input
from tracestore.interop.webdataset import listing, tar
from tracestore.messages import quoted
from tracestore.storage.fs.urls import is_http
from tracestore.storage.manifest import records

logger = logging.getLogger(__name__)

#: The suffixes of data files that no importer reads.
_UNREADABLE = (
    *(".mat", ".nc", ".nc4", ".fits", ".root", ".feather", ".arrow", ".safetensors", ".jsonl"),
    *(".xls", ".xlsx", ".pkl", ".pickle", ".rds", ".rdata", ".jld2"),
    *(".tzst", ".txz", ".tbz2"),
)
#: In a subfolder, files with these suffixes are taken for logs and checkpoints, unless the import
#: takes other files with the same suffix.
_LOGS = (".csv", ".tsv", ".txt", ".dat", ".jsonl", ".pt", ".pth", ".safetensors", ".pkl", ".pickle")
_COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|lz4|zip)$")
_PARTITION = re.compile(r"([^/=]+=[^/=]*/)+[^/]+\.(parquet|pq)")


def require_all_taken(folder: Input, taken: Collection[Input]) -> None:
    """Raises if a folder holds data besides the `taken` files, and warns of any other files."""
    suffixes = [PurePosixPath(file.name).suffix for file in taken]
    logs = {*_LOGS} - {suffix.lower() for suffix in suffixes}
    known = set(taken)
    others = [path for path in _paths(folder) if folder / path not in known]
    data = [
        path
        for path in others
        if not ("/" in path and PurePosixPath(path).suffix.lower() in logs)
        and _holds_data(folder, path)
    ]
    if data:
        raise ValueError(
            f"{folder} also holds {quoted(path.rstrip('/') for path in data)}; name the files to "
            f"import, as in '{folder / ('*' + suffixes[0])}', and any others that belong to them"
        )
    _warn(folder, others)


def require_all_listed(folder: Input, info: Input, taken: Collection[Input]) -> None:
    """Refuses a folder if its info file lists some shards of a numbered series, but not others.

    Unlisted shards with unlike names may belong to another split, and are named in a warning.
    """
    listed = {*taken, *listing.shards_of_all_splits(info)}
    shards = (path for path in _paths(folder) if path.lower().endswith(tar.SUFFIXES))
    others = [path for path in shards if folder / path not in listed]
    series = {_series(file) for file in taken}
    lost = [path for path in others if _series(folder / path) in series]
    if lost and info == folder / info.name:
        raise ValueError(
            f"{folder} also holds {quoted(lost)}, which {info.name} doesn't list; name {info} to "
            "import only the shards that it lists, or else name the shards with a pattern"
        )
    _warn(folder, others)


def partitions_below(folder: Input) -> list[Input]:
    """Returns the Parquet files of a table that is partitioned into folders such as `heat=1/`."""
    files = [folder / path for path in _paths(folder) if _PARTITION.fullmatch(path)]
    if files:
        require_all_taken(folder, files)
    return files


def patterns_below(folder: Input) -> list[str]:
    """Returns patterns that together match all the data in a folder's subfolders."""
    found = [
        path.rstrip("/") for path in _paths(folder) if "/" in path and _holds_data(folder, path)
    ]
    patterns = {"*/" * path.count("/") + "*" + PurePosixPath(path).suffix for path in found}
    return [str(folder / pattern) for pattern in sorted(patterns)]


def _paths(folder: Input) -> list[str]:
    """Returns the paths of the files below a folder, except hidden ones and tracestore datasets.

    A zarr store counts as one file, and its path ends with a slash.
    """
    every = [] if is_http(folder.location) else folder.walk()
    split = [posixpath.split(path) for path in every]
    stores = {f"{parent}/" for parent, name in split if name in zarr_stores.MARKERS}
    datasets = {parent for parent, name in split if parent and records.parse_name(name)}
    outer = tuple(s for s in stores if not any(f"{p}/" in stores for p in PurePosixPath(s).parents))
    files = [
        path
        for path, (parent, name) in zip(every, split)
        if not path.startswith(outer) and parent not in datasets and name != listing.METADATA
    ]
    return [path for path in sorted([*files, *outer]) if "/." not in f"/{path}"]


def _holds_data(folder: Input, path: str) -> bool:
    """Returns whether a file seems to hold data, going by its suffix.

    A .txt file is taken for notes, unless most of its first words are numbers.
    """
    if not path.lower().endswith(".txt"):
        suffixes = (*formats.SUFFIXES, *tar.SUFFIXES, *_UNREADABLE, "/")
        return _COMPRESSED.sub("", path.lower()).endswith(suffixes)
    with (folder / path).open() as stream:
        words = re.findall(rb"[^\s,;|]+", stream.read(1 << 16))
    numbers = sum(bool(re.fullmatch(rb"[-+.0-9]+([eE][-+0-9]+)?", word)) for word in words)
    return numbers > 1 and 2 * numbers > len(words)


def _series(shard: Input) -> tuple[Input, str]:
    """Returns a key that is equal for shards whose names differ only in their numbers."""
    return shard.parent, re.sub(r"[0-9]+", "", shard.name)


def _warn(folder: Input, paths: Collection[str]) -> None:
    if paths:
        logger.warning("%s also holds %s, which this import leaves out", folder, quoted(paths))
