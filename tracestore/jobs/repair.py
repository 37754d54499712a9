"""Mends a dataset's records, and sets aside what is damaged. No shelf or record is deleted."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracestore.errors import CorruptDatasetError, TraceStoreError
from tracestore.jobs import lifecycle
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.verify import examine
from tracestore.storage import checksummed_json
from tracestore.storage.fs import atomic
from tracestore.storage.fs.folder import LocalFolder, Location
from tracestore.storage.manifest import records
from tracestore.storage.manifest.records import MANIFEST, Job, Plan
from tracestore.storage.manifest.scan import FolderScan, scan_folder
from tracestore.storage.manifest.snapshot import require_dataset
from tracestore.storage.manifest.updating import refresh_manifest
from tracestore.storage.shelf.reader import Shelf

SET_ASIDE = "set-aside"


@dataclass
class Repairs:
    """The report of a repair, in sentences: what was done, and what is still missing or
    overlaps."""

    done: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    overlaps: list[str] = field(default_factory=list)


def repair(
    location: Location, engine: Engine, abandon: Collection[str] = (), accept: Collection[str] = ()
) -> Repairs:
    """Mends what can be mended, and returns a report. It can be interrupted and run again.

    Args:
        abandon: The ids of unfinished jobs to take out of the dataset.
        accept: The ids of jobs to finish with the shelves that they have.
    """
    return _Repair(LocalFolder(location), engine).run(set(abandon), set(accept))


class _Repair:
    def __init__(self, folder: LocalFolder, engine: Engine) -> None:
        self._folder, self._path, self._engine = folder, folder.path, engine
        self._log = Repairs()
        self._orphans: set[str] = set()

    def run(self, abandon: set[str], accept: set[str]) -> Repairs:
        found = self._scan()
        require_dataset(found)
        _check_choices(found, abandon, accept)
        manifest = self._manifest()
        for job_id in sorted(abandon):
            self._abandon(job_id)
        self._mend_plans(self._scan(), accept)
        found = self._scan()
        for name, why in examine(found, self._engine).damaged.items():
            if (parsed := records.parse_name(name)) and parsed[0] in self._orphans:
                why += f"; if it is this dataset's, move it back and --accept {parsed[0]}"
            self._set_aside(name, why)
        found = self._scan()
        for job in found.jobs:
            self._finish_or_report(found, job, job.plan.id in accept)
        if found.jobs:
            refresh_manifest(self._path)
            found = self._scan()
            for job in filter(found.is_whole, found.jobs):
                lifecycle.sweep(self._path, job.plan)
                for name in lifecycle.files_of(self._path, job.plan.replaces):
                    self._set_aside(name, f"the sort {job.plan.id} overwrote its job")
            self._log.overlaps += dict.fromkeys(found.overlaps.values())
        elif not abandon:
            self._log.missing.append(f"every job: nothing in {self._path} could be read")
        if self._manifest() not in (manifest, None):
            self._log.done.append(f"rebuilt {MANIFEST}")
        return self._log

    def _scan(self) -> FolderScan:
        return scan_folder(self._folder, thorough=True)

    def _manifest(self) -> bytes | None:
        path = self._path / MANIFEST
        return path.read_bytes() if path.is_file() else None

    def _abandon(self, job_id: str) -> None:
        found = self._scan()
        # The manifest mustn't go on listing the job, but may be all that knows of another one.
        others = [job for job in found.jobs if job.plan.id != job_id]
        if any(job.shelves is not None for job in others):
            self._write_manifest(others, found)
        else:
            self._set_aside(MANIFEST, f"the job {job_id} is abandoned")
        for name in lifecycle.files_of(self._path, [job_id]):
            self._set_aside(name, f"the job {job_id} is abandoned")
        if (job := found.job(job_id)) is not None:  # What it would have overwritten stays.
            lifecycle.sweep(self._path, replace(job.plan, replaces=()))

    def _write_manifest(self, jobs: list[Job], found: FolderScan) -> None:
        summary = checksummed_json.seal(records.summary_to_json(jobs, found.sites))
        atomic.publish(self._path / MANIFEST, summary, replace=True)

    def _mend_plans(self, found: FolderScan, accept: set[str]) -> None:
        """Sets damaged records aside, and restores lost plans from the copy in every shelf.

        A shelf that may have come from another dataset isn't adopted unless its job is accepted.
        """
        assert found.listing is not None
        plans = {job.plan.id: job.plan for job in found.jobs if job.plan.id in found.parts}
        for job_id in sorted(found.parts.keys() - plans.keys() - found.replaced):
            recorded = {records.plan_name(job_id), records.done_name(job_id)} & found.listing.keys()
            ours = recorded or not found.jobs or job_id in accept
            if ours and (plan := self._carried_plan(found, job_id)):
                plans[job_id] = plan
            else:
                self._orphans.add(job_id)
        for name, error in {**found.damage, **found.recoverable_errors}.items():
            if name.endswith(".json"):
                self._set_aside(name, str(error))
        if found.finished and MANIFEST in found.recoverable_errors:
            self._write_manifest(found.jobs, found)
        for plan in plans.values():
            if not (self._path / records.plan_name(plan.id)).exists():
                lifecycle.begin(self._path, plan)
                self._log.done.append(f"restored {records.plan_name(plan.id)}")

    def _carried_plan(self, found: FolderScan, job_id: str) -> Plan | None:
        """Returns the plan that most of a job's shelves carry, or None if none can be read."""
        carried: dict[str, list[Plan]] = {}
        for part in sorted(found.parts[job_id]):
            size = (found.listing or {})[records.shelf_name(job_id, part)]
            with (
                suppress(CorruptDatasetError),
                closing(Shelf.unlisted(self._folder, job_id, part, size)) as shelf,
            ):
                plan = shelf.provenance()[0]
                carried.setdefault(checksummed_json.digest(plan.options), []).append(plan)
        return max(carried.values(), key=len)[0] if carried else None

    def _finish_or_report(self, found: FolderScan, job: Job, accept: bool) -> None:
        """Finishes a job if that is possible, and otherwise reports what it lacks."""
        plan, done = job.plan, records.done_name(job.plan.id)
        lost = [entry for entry in job.shelves or () if entry.name in found.damage]
        refused = records.refusal_name(plan.id) in (found.listing or ())
        if plan.id not in found.parts:
            self._log.missing.append(
                f"every file of the job {plan.id}, with {sum(e.count for e in lost):,} traces; "
                f"only {MANIFEST} knows of it, so if that is another dataset's: --abandon {plan.id}"
            )
        elif accept and not found.parts[plan.id]:
            self._log.missing.append(f"every shelf of the job {plan.id}, so --abandon it instead")
        elif accept:
            cut_short = plan.parts is None and not found.is_whole(job)
            lifecycle.finish(self._path, plan, as_it_is=True, cut_short=cut_short)
            self._log.done.append(f"finished the job {plan.id} with the shelves that it has")
        elif lost:
            seed = f" with seed {plan.options['seed']}" if "seed" in plan.options else ""
            remedy = (
                "a backup" if plan.kind == "write" else f"running its {plan.kind} job{seed} again"
            )
            self._log.missing += (
                f"{entry.name} is missing, with {entry.count:,} traces; restore it by {remedy}, "
                f"or go on without it: --accept {plan.id}"
                for entry in lost
            )
        elif job.shelves is None and (refused or len(found.parts[plan.id]) != plan.parts):
            self._log.missing.append(found.describe_unfinished(plan))
        elif returned := found.returned_parts(job):
            lifecycle.finish(self._path, plan, as_it_is=True)
            self._log.done += (f"took {records.shelf_name(plan.id, n)} back in" for n in returned)
        elif done not in (found.listing or ()):
            lifecycle.finish(self._path, plan, as_it_is=True)
            self._log.done.append(f"restored {done}")

    def _set_aside(self, name: str, why: str) -> None:
        """Moves a file into the set-aside folder, under a name that is free there."""
        if not (self._path / name).exists():
            return
        aside = self._path / SET_ASIDE
        if aside.is_symlink() or aside.is_file():  # A link could lead anywhere.
            raise TraceStoreError(f"{aside} isn't a plain folder; remove it and repair again")
        aside.mkdir(exist_ok=True)
        names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        target: Path = next(aside / each for each in names if not (aside / each).exists())
        (self._path / name).rename(target)
        atomic.sync(aside)
        atomic.sync(self._path)
        self._log.done.append(f"moved {name} to {SET_ASIDE}/: {why}")


def _check_choices(found: FolderScan, abandon: set[str], accept: set[str]) -> None:
    if both := abandon & accept:
        raise ValueError(f"the job {both.pop()} can't be both abandoned and accepted")
    known = found.parts.keys() | {job.plan.id for job in found.jobs}
    if unknown := (abandon | accept) - known:
        raise ValueError(f"there is no job {unknown.pop()}; there are {', '.join(sorted(known))}")
    for job in filter(found.is_whole, found.jobs):
        if job.plan.id in abandon and job.plan.id not in found.overlaps:
            raise ValueError(f"the job {job.plan.id} is finished, so it can't be abandoned")
