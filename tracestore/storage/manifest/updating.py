"""Keeping the manifest up to date, without reading every job's records again at each append."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tracestore.storage import checksummed_json
from tracestore.storage.fs import atomic
from tracestore.storage.fs.folder import LocalFolder
from tracestore.storage.manifest import records
from tracestore.storage.manifest.records import MANIFEST
from tracestore.storage.manifest.scan import FolderScan, scan_folder

_ATTEMPTS = 3


@dataclass(frozen=True)
class _Settled:
    """The finished jobs of a sound folder, as this process last wrote them into its manifest.

    Attributes:
        found: Has those jobs and their files alone.
        shelves: The size of each of their shelves, by name.
    """

    manifest: bytes
    found: FolderScan
    shelves: dict[str, int]


class _Rest(LocalFolder):
    """Some of a folder's files."""

    def __init__(self, path: Path, names: set[str]) -> None:
        super().__init__(path)
        self._names = names

    def listing(self) -> dict[str, int]:
        names = filter(records.parse_name, self._names)
        return {name: os.stat(self.location(name)).st_size for name in names}


_last: _Settled | None = None


def rescan(path: Path, *, thorough: bool, job: str | None = None) -> FolderScan:
    """Like `scan_folder`, but it reads only what is new since this process wrote the manifest.

    Args:
        thorough: The records matter, as when a job ends. Otherwise the sizes of the shelves do.
        job: One that must be read from its own records in any case.
    """
    settled = _last
    if settled is not None and job not in settled.found.parts:
        with suppress(OSError):  # The full scan says what is wrong.
            if found := _extended(path, settled, check_sizes=not thorough):
                return found
    return scan_folder(LocalFolder(path), thorough)


def refresh_manifest(path: Path, job: str | None = None) -> None:
    """Brings the manifest up to date. If two writers race, the later one sees it and retries.

    Args:
        job: The only one that this process has changed, if there is such a one.
    """
    global _last
    with atomic.advisory_lock(path / MANIFEST, wait=2):
        found = (
            rescan(path, thorough=True, job=job) if job else scan_folder(LocalFolder(path), True)
        )
        for _ in range(_ATTEMPTS):
            written = found.jobs
            manifest = checksummed_json.seal(records.summary_to_json(written, found.sites))
            atomic.publish(path / MANIFEST, manifest, replace=True)
            _last = _settle(found, manifest)
            found = rescan(path, thorough=True)
            if found.jobs == written:
                return


def _settle(found: FolderScan, manifest: bytes) -> _Settled | None:
    if found.damage or found.recoverable_errors.keys() - {MANIFEST} or found.replaced:
        return None
    parts = {job.plan.id: found.parts.get(job.plan.id, set()) for job in found.finished}
    files = {name: size for name, size in (found.listing or {}).items() if name[:16] in parts}
    files[MANIFEST] = len(manifest)
    shelves = {name: size for name, size in files.items() if name.endswith(".sqlite")}
    settled = FolderScan(found.folder, files, found.finished, found.sites, parts)
    return _Settled(manifest, settled, shelves)


def _extended(path: Path, settled: _Settled, check_sizes: bool) -> FolderScan | None:
    """None unless all that was settled is as it was, and nothing is wrong with what is new."""
    old, folder = settled.found, LocalFolder(path)
    assert old.listing is not None
    if old.folder.location() != folder.location() or folder.read(MANIFEST) != settled.manifest:
        return None
    names = set(os.listdir(path))
    if not old.listing.keys() <= names:
        return None
    if check_sizes and any(os.stat(f"{path}/{n}").st_size != s for n, s in settled.shelves.items()):
        return None
    new = scan_folder(_Rest(path, names.difference(old.listing)), thorough=True)
    if new.damage or new.recoverable_errors or new.replaced or new.parts.keys() & old.parts.keys():
        return None
    jobs = sorted(old.jobs + new.jobs, key=lambda job: (job.plan.sequence, job.plan.id))
    listing = old.listing | (new.listing or {})
    return FolderScan(folder, listing, jobs, old.sites | new.sites, old.parts | new.parts)
