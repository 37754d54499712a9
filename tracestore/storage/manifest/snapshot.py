"""Decides what a reader may see of a folder: the whole dataset, or an error."""

from __future__ import annotations

import logging
import warnings
from dataclasses import dataclass, replace
from typing import Any

from tracestore.errors import (
    CorruptDatasetError,
    DatasetNotFoundError,
    IncompleteDatasetError,
    MissingFileError,
)
from tracestore.messages import listed
from tracestore.storage.fs.folder import Folder, LocalFolder
from tracestore.storage.manifest.history import Record, history_of
from tracestore.storage.manifest.records import Failure, Job, ShelfEntry, shelf_name
from tracestore.storage.manifest.scan import FolderScan, scan_folder
from tracestore.storage.manifest.splits import Splits
from tracestore.storage.manifest.totals import Totals
from tracestore.storage.manifest.updating import rescan
from tracestore.storage.shelf.reader import Shelf

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """The shelves that made up a dataset when it was opened. Later appends don't change it.

    Attributes:
        jobs: Each with the shelves that are to be read.
        gaps: What was left out, in words.
    """

    folder: Folder
    jobs: tuple[Job, ...]
    sites: frozenset[bytes]
    gaps: tuple[str, ...] = ()

    @property
    def shelves(self) -> list[ShelfEntry]:
        return [entry for job in self.jobs for entry in job.shelves or () if entry.count]

    @property
    def is_sorted(self) -> bool:
        return [job.plan.kind for job in self.jobs] == ["sort"]

    @property
    def metadata(self) -> dict[str, Any]:
        return {key: value for job in self.jobs for key, value in job.plan.metadata.items()}

    @property
    def history(self) -> list[Record]:
        where = self.folder.location()
        return [record for job in self.jobs for record in history_of(job.plan, where)]

    @property
    def splits(self) -> Splits:
        """The splits that a saved part came from. An append doesn't change them."""
        return Splits.from_json(self.jobs[0].plan.options.get("splits") if self.jobs else None)

    @property
    def totals(self) -> Totals | None:
        return Totals.added(job.totals for job in self.jobs)

    @property
    def losses(self) -> list[str]:
        """Messages about the traces that jobs were finished without."""
        return [loss for job in self.jobs for loss in job.losses()]

    @property
    def missing(self) -> list[str]:
        """Messages about what is left out now, or else about what was given up earlier."""
        return list(self.gaps) or self.losses

    @property
    def failures(self) -> tuple[Failure, ...]:
        return tuple(failure for job in self.jobs for failure in job.failures)


def take_snapshot(
    folder: Folder,
    *,
    allow_incomplete: bool = False,
    allow_damage: bool = False,
    own_job_finished: bool = False,
) -> Snapshot:
    """Opens a folder without writing to it.

    Args:
        allow_incomplete: Take what unfinished jobs have published, and leave out missing shelves.
        allow_damage: Keep damaged and missing shelves in their places, to fail when they are read.
        own_job_finished: The caller has just written here, so an earlier job that is still
            running counts as an append.
    """
    if own_job_finished and isinstance(folder, LocalFolder):
        found = rescan(folder.path)
    else:
        found = scan_folder(folder)
    require_dataset(found)
    found.require_no_overlap()
    for error in found.recoverable_errors.values():
        logger.warning("%s; other records stand in for it, and `tracestore repair` mends it", error)
    gaps, left_out = [], set()
    suspects = found.finished if found.damage else ()
    listed = {entry.name for job in suspects for entry in job.shelves or ()}
    for name, error in found.damage.items():
        if allow_incomplete and isinstance(error, MissingFileError):
            gaps.append(str(error))
            left_out.add(name)
        elif not (allow_damage and name in listed):
            raise type(error)(f"{error}; `tracestore verify` lists all damage, `repair` mends it")

    jobs, sites = [], found.sites
    for place, job in enumerate(found.jobs):
        if job.shelves is not None:
            jobs.append(_without(job, left_out) if left_out else job)
            continue
        gaps.append(found.describe_unfinished(job.plan))
        if allow_incomplete:
            published, published_sites = published_part(found, job)
            jobs.append(replace(published, cut_short=True))
            sites |= published_sites
        elif job.plan.kind == "sort" or (place == 0 and not own_job_finished):
            raise IncompleteDatasetError(gaps[-1])
        else:
            warnings.warn(f"{gaps[-1]}. Its traces are left out", stacklevel=3)
    return Snapshot(folder, tuple(jobs), sites, tuple(gaps))


def _without(job: Job, names: set[str]) -> Job:
    kept = tuple(entry for entry in job.shelves or () if entry.name not in names)
    return job if kept == job.shelves else replace(job, shelves=kept, cut_short=True, totals=None)


def published_part(found: FolderScan, job: Job) -> tuple[Job, set[bytes]]:
    """Returns an unfinished job with the shelves that it has published so far, and their sites."""
    entries, failures, sites, counted = [], list[Failure](), set(), []
    for part in sorted(found.parts.get(job.plan.id, ())):
        if job.plan.parts is not None and part >= job.plan.parts:
            continue
        size = (found.listing or {})[shelf_name(job.plan.id, part)]
        shelf = Shelf.unlisted(found.folder, job.plan.id, part, size)
        plan, skipped, totals = shelf.provenance()
        if plan.options != job.plan.options:
            raise CorruptDatasetError(f"{shelf.location} was written under another plan")
        entries.append(shelf.entry)
        failures += skipped
        counted.append(totals)
        sites.update(shelf.site_texts())
        shelf.close()
    job = replace(job, totals=Totals.added(counted))
    return replace(job, shelves=tuple(entries), failures=tuple(failures)), sites


def require_dataset(found: FolderScan) -> None:
    """Raises if no job was ever begun in a folder, with a message that says what it holds
    instead."""
    if found.jobs or found.damage:
        return
    where = found.folder.location()
    names = sorted(name for name in found.listing or () if not name.startswith("."))
    convert = f"convert it with `tracestore import {where} DESTINATION`"
    if any(name.startswith("pyprob_traces_") for name in names):
        raise DatasetNotFoundError(f"{where} is a pyprob dataset; {convert}")
    if any(name.endswith((".tar", ".tar.gz", ".tgz", ".npz")) for name in names):
        raise DatasetNotFoundError(f"{where} holds archives and no tracestore dataset; {convert}")
    if not names:
        raise DatasetNotFoundError(f"{where} is empty of files: no dataset has been written there")
    raise DatasetNotFoundError(f"{where} isn't a tracestore dataset; it holds {listed(names, 3)}")
