"""Keeps the manifest up to date, at a cost that hardly grows with the jobs that are there already.

A process remembers the finished jobs of the last few folders that it wrote to. While a folder's
manifest is the one that it last read or wrote, it lists the folder and reads only the other jobs.
"""

from __future__ import annotations

import os
import random
from bisect import insort
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import TypeVar

from tracestore.storage.fs import atomic
from tracestore.storage.fs.folder import LocalFolder
from tracestore.storage.manifest import records
from tracestore.storage.manifest.records import MANIFEST, Job
from tracestore.storage.manifest.scan import FolderScan, place_of, scan_folder
from tracestore.storage.manifest.text import CHECKSUM_END, START, SitesText, manifest_text

T = TypeVar("T")

_ATTEMPTS, _FOLDERS = 3, 4
#: Before a job begins, the sizes of so many of the remembered shelves are checked.
_CHECKED_SHELVES = 32


@dataclass(frozen=True)
class _Known:
    """What this process knows of a sound folder.

    Attributes:
        manifest: The start of the manifest, up to the end of its checksum.
        settled: Has only the finished jobs and their files.
    """

    manifest: bytes
    settled: FolderScan
    sites: SitesText


class _PartialFolder(LocalFolder):
    """Some of a folder's files."""

    def __init__(self, path: Path, names: set[str]) -> None:
        super().__init__(path)
        self._names = names

    def listing(self) -> dict[str, int]:
        sizes = {}
        for name in self._names:
            with suppress(FileNotFoundError):  # Temporary files come and go.
                sizes[name] = os.stat(self.location(name)).st_size
        return sizes


_known: dict[Path, _Known] = {}


def is_known(path: Path) -> bool:
    """Returns whether this process has found the folder sound, and no job has finished there
    since."""
    return (known := _known.get(path)) is not None and known.manifest == _manifest_start(path)


def rescan(path: Path, job: str | None = None, names: Collection[str] | None = None) -> FolderScan:
    """Returns what `scan_folder` would, but reads only what is new to this process.

    Args:
        job: One that this process is finishing. It is read from its own records, and if anything
            is amiss so are all others.
        names: The files of that job and the loose names of an earlier scan. They spare listing the
            folder, so a job that has begun since that scan may be missed.
    """
    if not is_known(path):
        manifest, names = _manifest_start(path), None
        found = scan_folder(LocalFolder(path), thorough=bool(job and not manifest))
        _remember(path, manifest, found)
        if job is None or not manifest:
            return found
    with suppress(OSError):  # The full scan says what is wrong.
        if (known := _known.get(path)) and (extended := _extended(path, known, job, names)):
            return extended
    _known.pop(path, None)
    return scan_folder(LocalFolder(path), thorough=job is not None)


def refresh_manifest(
    path: Path, job: str | None = None, names: Collection[str] | None = None
) -> FolderScan:
    """Brings the manifest up to date, and returns the folder as it then is. If two writers race,
    the later one sees it and retries.

    Args:
        job: The only one that this process has changed, if there is such a one.
        names: As for `rescan`. The folder is listed afterwards in any case.
    """
    with atomic.advisory_lock(path / MANIFEST, wait=2):
        found = rescan(path, job, names) if job else scan_folder(LocalFolder(path), True)
        for _ in range(_ATTEMPTS):
            known, written = _known.get(path), found.jobs
            sites = (known.sites if known else SitesText()).updated(found.sites)
            manifest = manifest_text(written, sites)
            atomic.publish(path / MANIFEST, manifest, replace=True)
            found.recoverable_errors.pop(MANIFEST, None)
            _remember(path, manifest[:CHECKSUM_END], found, sites)
            found = rescan(path, job) if job else scan_folder(LocalFolder(path), True)
            if found.jobs == written:
                break
    return found


def _manifest_start(path: Path) -> bytes:
    """Returns the manifest up to the end of its checksum, or nothing if it doesn't begin so."""
    with suppress(OSError), open(path / MANIFEST, "rb", buffering=0) as file:
        if (start := file.read(CHECKSUM_END)).startswith(START):
            return start
    return b""


def _remember(
    path: Path, manifest: bytes, found: FolderScan, sites: SitesText | None = None
) -> None:
    """Keeps a scan's finished jobs for the next append, unless the folder has any fault."""
    earlier = _known.pop(path, None)
    if not manifest or _has_faults(found) or found.overlaps:
        return
    listing, parts = dict(found.listing or {}), dict(found.parts)
    for name in found.loose_names:
        del listing[name]
        if parsed := records.parse_name(name):
            parts.pop(parsed[0], None)
    settled = FolderScan(found.folder, listing, found.finished, found.sites, parts, found.replaced)
    for oldest in list(_known)[: 1 - _FOLDERS]:
        _known.pop(oldest, None)
    _known[path] = _Known(manifest, settled, sites or (earlier.sites if earlier else SitesText()))


def _extended(
    path: Path, known: _Known, job: str | None, names: Collection[str] | None
) -> FolderScan | None:
    """Returns the remembered scan with the folder's new jobs added. Returns None if a remembered
    file has changed, or if anything is wrong with the new ones."""
    old = known.settled
    assert old.listing is not None
    listed = os.listdir(path) if names is None else names
    rest = set(filterfalse(old.listing.__contains__, listed))
    if names is None and len(listed) - len(rest) != len(old.listing):
        return None
    if job is None and not _sizes_agree(path, old):
        return None
    if settled := old.job(job) if job in old.parts else None:
        own = scan_folder(_PartialFolder(path, _files_of(settled)), thorough=True)
        if _has_faults(own) or own.jobs != [settled]:
            return None
    new = scan_folder(_PartialFolder(path, rest - {MANIFEST}), thorough=True)
    if (
        _has_faults(new)
        or new.replaced
        or any(j in old.parts or j in old.replaced for j in new.parts)
    ):
        return None
    jobs = old.jobs.copy()
    for each in new.jobs:
        insort(jobs, each, key=place_of)
    sites = old.sites if new.sites <= old.sites else old.sites | new.sites
    listing, parts = old.listing | (new.listing or {}), old.parts | new.parts
    found = FolderScan(old.folder, listing, jobs, sites, parts, old.replaced)
    found.loose_names = new.loose_names
    if all(each.plan.id == job for each in new.finished):
        found.overlaps = {}  # Only copying makes jobs overlap.
    return found


def _has_faults(found: FolderScan) -> bool:
    return bool(found.damage or found.recoverable_errors or found.replaced & found.parts.keys())


def _files_of(job: Job) -> set[str]:
    shelves = (entry.name for entry in job.shelves or ())
    return {records.plan_name(job.plan.id), records.done_name(job.plan.id), *shelves}


def _sizes_agree(path: Path, settled: FolderScan) -> bool:
    """Returns whether a few random shelves still have their sizes. Opening the dataset checks
    all."""
    jobs = _few(settled.jobs)
    entries = _few([entry for job in jobs for entry in job.shelves or ()])
    return all(os.stat(f"{path}/{entry.name}").st_size == entry.size for entry in entries)


def _few(items: list[T]) -> list[T]:
    # A generator of its own takes no draw from the user's.
    return random.Random().sample(items, min(len(items), _CHECKED_SHELVES))
