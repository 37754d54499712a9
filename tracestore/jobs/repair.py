"""Mending a dataset's records, and setting aside what is damaged. No shelf is ever deleted."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from tracestore.errors import CorruptDatasetError
from tracestore.jobs import lifecycle
from tracestore.jobs.engine import Engine
from tracestore.jobs.verify import examine
from tracestore.storage import files, records
from tracestore.storage.folder import LocalFolder, Location
from tracestore.storage.records import MANIFEST, Job
from tracestore.storage.shelf import Shelf
from tracestore.storage.snapshot import require_dataset
from tracestore.storage.survey import Survey, refresh_manifest, survey

SET_ASIDE = "set-aside"


@dataclass
class Repairs:
    """What was done, and what is still missing, in words."""

    done: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


def repair(
    location: Location, engine: Engine, abandon: Collection[str] = (), accept: Collection[str] = ()
) -> Repairs:
    """
    Args:
        abandon: Unfinished jobs to take out of the dataset.
        accept: Jobs to finish with the shelves that they have.
    """
    return _Repair(LocalFolder(location), engine).run(set(abandon), set(accept))


class _Repair:
    def __init__(self, folder: LocalFolder, engine: Engine) -> None:
        self._folder, self._path, self._engine = folder, folder.path, engine
        self._log = Repairs()

    def run(self, abandon: set[str], accept: set[str]) -> Repairs:
        found = self._survey()
        require_dataset(found)
        _check_choices(found, abandon, accept)
        manifest = self._manifest()
        for job_id in sorted(abandon):
            self._abandon(job_id)
        self._mend_plans(self._survey(), accept)
        found = self._survey()
        for name, why in examine(found, self._engine).damaged.items():
            self._set_aside(name, why)
        found = self._survey()
        for job in found.jobs:
            self._close(found, job, job.plan.id in accept)
        if found.jobs:
            refresh_manifest(self._path)
        if self._manifest() != manifest:
            self._log.done.append(f"rebuilt {MANIFEST}")
        return self._log

    def _survey(self) -> Survey:
        return survey(self._folder, thorough=True)

    def _manifest(self) -> bytes | None:
        path = self._path / MANIFEST
        return path.read_bytes() if path.is_file() else None

    def _abandon(self, job_id: str) -> None:
        files.remove(self._path / MANIFEST)  # It would go on listing the job.
        for name in sorted(self._folder.listing()):  # The plan sorts last, and so goes last.
            if (parsed := records.parse_name(name)) and parsed[0] == job_id:
                self._set_aside(name, f"the job {job_id} is abandoned")

    def _mend_plans(self, found: Survey, accept: set[str]) -> None:
        """Every shelf carries its job's plan. But one from another dataset must not be adopted."""
        assert found.listing is not None
        plans = {job.plan.id: job.plan for job in found.jobs}
        for job_id in found.parts.keys() - plans.keys() - found.replaced:
            recorded = {records.plan_name(job_id), records.done_name(job_id)} & found.listing.keys()
            ours = recorded or not found.jobs or job_id in accept
            for part in sorted(found.parts[job_id]) if ours else ():
                with suppress(CorruptDatasetError):
                    with closing(Shelf.unlisted(self._folder, job_id, part, 0)) as shelf:
                        plans[job_id] = shelf.provenance()[0]
                    break
        for name, error in {**found.damage, **found.blemishes}.items():
            if name.endswith(".json"):
                self._set_aside(name, str(error))
        for plan in plans.values():
            if not (self._path / records.plan_name(plan.id)).exists():
                lifecycle.begin(self._path, plan)
                self._log.done.append(f"restored {records.plan_name(plan.id)}")

    def _close(self, found: Survey, job: Job, accept: bool) -> None:
        plan, done = job.plan, records.done_name(job.plan.id)
        lost = [entry for entry in job.shelves or () if entry.name in found.damage]
        if accept:
            lifecycle.finish(self._path, plan, as_it_is=True)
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
        elif job.shelves is None and (plan.parts is None or found.missing_parts(plan)):
            self._log.missing.append(found.describe_unfinished(plan))
        elif done not in (found.listing or ()):
            lifecycle.finish(self._path, plan, as_it_is=True)
            self._log.done.append(f"restored {done}")
        else:
            lifecycle.sweep(self._path, plan)

    def _set_aside(self, name: str, why: str) -> None:
        if not (self._path / name).exists():
            return
        shelter = self._path / SET_ASIDE
        shelter.mkdir(exist_ok=True)
        names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        target: Path = next(shelter / each for each in names if not (shelter / each).exists())
        (self._path / name).rename(target)
        files.sync(shelter)
        files.sync(self._path)
        self._log.done.append(f"moved {name} to {SET_ASIDE}/: {why}")


def _check_choices(found: Survey, abandon: set[str], accept: set[str]) -> None:
    if both := abandon & accept:
        raise ValueError(f"the job {both.pop()} can't be both abandoned and accepted")
    known = found.parts.keys() | {job.plan.id for job in found.jobs}
    if unknown := (abandon | accept) - known:
        raise ValueError(f"there is no job {unknown.pop()}; there are {', '.join(sorted(known))}")
    for job in found.finished:
        whole = all(entry.name not in found.damage for entry in job.shelves or ())
        if whole and job.plan.id in abandon:
            raise ValueError(f"the job {job.plan.id} is finished, so it can't be abandoned")
