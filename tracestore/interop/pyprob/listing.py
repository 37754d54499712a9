"""Lists the files of a pyprob dataset, and checks that none is missing."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tracestore.damage import reporting_damage
from tracestore.errors import (
    CorruptDatasetError,
    DatasetNotFoundError,
    IncompleteDatasetError,
    TraceStoreError,
)
from tracestore.interop.pyprob.pickles import PickleLoader, plain
from tracestore.interop.pyprob.shelves import open_shelf
from tracestore.storage import checksummed_json

logger = logging.getLogger(__name__)

PREFIX = "pyprob_traces_"
_SORTED = re.compile(PREFIX + r"sorted_(\d+)_(\d+)")
_UNSORTED = re.compile(PREFIX + r"(\d+)_.*")
_UNSORTED_ADVICE = "import the unsorted folder, or finish the sort with pyprob"


@dataclass(frozen=True)
class SourceFile:
    """Describes one of pyprob's trace files.

    Attributes:
        count: Its number of traces.
        digest: A hash of its first and last traces, since the names of sorted files aren't unique.
        origin: The first part of its traces' ids. An unsorted file keeps it when it grows.
    """

    name: str
    count: int
    digest: str
    origin: int


def list_files(folder: Path) -> list[SourceFile]:
    """Returns the files that pyprob would read, in its order. Raises if traces are missing."""
    names = sorted(path.name for path in folder.glob(PREFIX + "*"))
    if not names:
        raise DatasetNotFoundError(f"{folder} holds no {PREFIX}* files")
    files = [_inspect(folder / name) for name in names]
    in_order = [file for file in files if file.name.startswith(PREFIX + "sorted_")]
    unsorted = [file for file in files if not file.name.startswith(PREFIX + "sorted_")]
    if not in_order:
        _check_unsorted(folder, unsorted)
        return unsorted
    if unsorted and _total(unsorted) != _total(in_order):
        raise IncompleteDatasetError(
            f"{folder} is partly sorted: its sorted files hold {_total(in_order):,} traces and "
            f"the others {_total(unsorted):,}; move one kind to another folder"
        )
    _check_sorted(folder, in_order, confirmed=bool(unsorted))
    return in_order


def _inspect(path: Path) -> SourceFile:
    """Reads a file's length and identity. Raises if it is unfinished or damaged."""
    with open_shelf(path) as fetch, reporting_damage(path, Exception):
        stored = fetch("__length")
        if stored is None and _SORTED.fullmatch(path.name):
            # Without this file, the others would look like a whole sort, but lack the longest
            # traces.
            raise IncompleteDatasetError(
                f"{path.parent} is partly sorted: {path.name} records no length; {_UNSORTED_ADVICE}"
            )
        if stored is None:
            raise IncompleteDatasetError(
                f"{path} records no length: it is cut short, or pyprob was stopped while writing "
                "it. Write it again, or move it away to import the rest"
            )
        count = PickleLoader().loads(stored)
        if type(count) is not int or count < 1:
            raise ValueError("its length isn't a positive number")
        first, last = fetch("0"), fetch(str(count - 1))
        if first is None or last is None:
            raise ValueError(f"it lacks some of its {count:,} traces")
        digest = xxhash.xxh3_64_hexdigest(first + last)
        # An unsorted file's name is unique, but two sorts may share a name and a first trace.
        identity = [path.name, count, digest] if _SORTED.fullmatch(path.name) else path.name
        origin = xxhash.xxh3_64_intdigest(checksummed_json.canonical(identity) + first)
        return SourceFile(path.name, count, digest, origin)


def _check_sorted(folder: Path, files: list[SourceFile], confirmed: bool) -> None:
    """Raises unless the files are those of one complete sort.

    `confirmed` says that their total matches that of unsorted files in the same folder.
    """
    matches = [match for file in files if (match := _SORTED.fullmatch(file.name))]
    if len(matches) < len(files) or len({(match[1], len(match[2])) for match in matches}) > 1:
        raise CorruptDatasetError(
            f"{folder} holds the files of more than one sort, {files[0].name} to "
            f"{files[-1].name}, and so traces twice; keep those of one"
        )
    size, digits = int(matches[0][1]), len(matches[0][2])
    absent = next((n for n, match in enumerate(matches) if int(match[2]) != n), None)
    # pyprob pads the index to as many digits as the number of files has.
    if absent is None and len(str(len(files))) < digits:
        absent = len(files)
    if absent is not None:
        raise IncompleteDatasetError(
            f"{folder} is partly sorted: {PREFIX}sorted_{size}_{absent:0{digits}} is missing; "
            + _UNSORTED_ADVICE
        )
    for file in files:
        if file.count > size or (file.count < size and file is not files[-1]):
            raise IncompleteDatasetError(
                f"{folder / file.name} holds {file.count:,} traces, not {size:,}; "
                + _UNSORTED_ADVICE
            )
    if files[-1].count == size and not confirmed:
        logger.warning(
            "%s may be partly sorted, and so lack its longest traces: pyprob doesn't record where "
            "a sort ends, and the last file is full. Check that %s traces are all of them",
            folder,
            f"{_total(files):,}",
        )


def _check_unsorted(folder: Path, files: list[SourceFile]) -> None:
    """Warns of files that were cut short, and raises if pyprob once saw more traces here."""
    for file in files:
        if (match := _UNSORTED.fullmatch(file.name)) and file.count < int(match[1]):
            logger.warning(
                "%s holds %d of %s traces: pyprob was stopped while writing it",
                folder / file.name,
                file.count,
                match[1],
            )
    hashes = folder / "pyprob_hashes"
    if (expected := _hashed_count(hashes)) > _total(files):
        raise IncompleteDatasetError(
            f"{folder} holds {_total(files):,} traces, but held {expected:,} when pyprob last "
            f"opened it; restore the missing files, or delete {hashes} to import the rest"
        )


def _hashed_count(path: Path) -> int:
    """Returns the number of traces in pyprob's cache of hashes, or 0 if it can't be read."""
    try:
        with open_shelf(path) as fetch, reporting_damage(path, Exception):
            stored = fetch("hashes")
            return 0 if stored is None else len(plain(PickleLoader().loads(stored)))
    except TraceStoreError:
        return 0


def _total(files: list[SourceFile]) -> int:
    return sum(file.count for file in files)
