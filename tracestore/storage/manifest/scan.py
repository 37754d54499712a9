"""Works out which jobs a folder holds, and what is wrong with it, from its records."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from tracestore.errors import CorruptDatasetError, DatasetNotFoundError, MissingFileError
from tracestore.lazy import cached_property
from tracestore.messages import listed
from tracestore.storage import checksummed_json
from tracestore.storage.fs.folder import Folder, LocalFolder
from tracestore.storage.manifest import records
from tracestore.storage.manifest.overlaps import overlaps
from tracestore.storage.manifest.records import MANIFEST, Job, Plan, ShelfEntry
from tracestore.storage.shelf.connections import Connections
from tracestore.storage.shelf.reader import Shelf

_ATTEMPTS = 3


@dataclass
class FolderScan:
    """The jobs, the files and the damage that were found in a folder at one moment.

    Attributes:
        listing: File sizes by name; None where the folder can't be listed.
        jobs: In the dataset's order, finished or not.
        sites: The address dictionary of the finished jobs.
        parts: For each job, replaced ones too, the numbers of the shelves that are present.
        replaced: Jobs that a sort has overwritten, whose files may still be there.
        damage: By file name, what makes traces unreadable or unaccounted for.
        recoverable_errors: By file name, what is wrong with records that others can stand in for.
        loose_names: The files in the listing that belong to no finished job.
    """

    folder: Folder
    listing: dict[str, int] | None
    jobs: list[Job] = field(default_factory=list)
    sites: frozenset[bytes] = frozenset()
    parts: dict[str, set[int]] = field(default_factory=dict)
    replaced: set[str] = field(default_factory=set)
    damage: dict[str, CorruptDatasetError] = field(default_factory=dict)
    recoverable_errors: dict[str, CorruptDatasetError] = field(default_factory=dict)
    loose_names: list[str] = field(default_factory=list)

    @property
    def finished(self) -> list[Job]:
        return [job for job in self.jobs if job.shelves is not None]

    @property
    def derived(self) -> list[Plan]:
        """The plan of the folder's sort or map, if any. In a sound folder it is the first job."""
        return [job.plan for job in self.jobs[:1] if job.plan.is_derived]

    @cached_property
    def overlaps(self) -> dict[str, str]:
        """A message for each finished job that overlaps another, by its id."""
        present = [job for job in self.finished if job.plan.id in self.parts]
        return overlaps(present, self.folder.location())

    def require_no_overlap(self) -> None:
        """Raises if two finished jobs may hold the same traces."""
        if self.overlaps:
            raise CorruptDatasetError(next(iter(self.overlaps.values())))

    def job(self, job_id: str) -> Job | None:
        """Returns the job with this id, or None if the folder has none."""
        if self.jobs and self.jobs[-1].plan.id == job_id:  # An append asks for its own job.
            return self.jobs[-1]
        return self._by_id.get(job_id)

    @cached_property
    def _by_id(self) -> dict[str, Job]:
        return {job.plan.id: job for job in self.jobs}

    def is_whole(self, job: Job) -> bool:
        """Returns whether a job is finished, and still has every shelf that it finished with."""
        if job.shelves is None or not self.damage:
            return job.shelves is not None
        return all(entry.name not in self.damage for entry in job.shelves)

    def missing_parts(self, plan: Plan) -> list[int]:
        """Returns the numbers of a plan's shelves that aren't in the folder."""
        present = self.parts.get(plan.id, set())
        return [part for part in range(plan.parts or 0) if part not in present]

    def returned_parts(self, job: Job) -> list[int]:
        """Returns the numbers of the shelves that are back after their job was finished without
        them."""
        if job.shelves is None:
            return []
        extra = self.parts.get(job.plan.id, set()) - {entry.part for entry in job.shelves}
        return sorted(part for part in extra if job.plan.parts is None or part < job.plan.parts)

    def describe_unfinished(self, plan: Plan) -> str:
        """Returns a message that names an unfinished job, what it lacks and how to finish it."""
        what = f"the {plan.kind} job {plan.id} in {self.folder.location()} is unfinished"
        if self.listing is None:
            return f"{what}, says {MANIFEST}; finish or abandon it, and copy the folder again"
        if records.refusal_name(plan.id) in self.listing:
            return (
                f"{what}, since its traces repeat one another's draws or come from different "
                f"models; {records.refusal_name(plan.id)} says more. Drop it with "
                f"`tracestore repair --abandon {plan.id}`, or if that is meant, keep it with "
                "--accept"
            )
        if plan.parts is None:
            return (
                f"{what}: its writer is running or was interrupted; "
                "give a writer the same traces again, or keep what it published with "
                f"`tracestore repair --accept {plan.id}`"
            )
        present = sorted(part for part in self.parts.get(plan.id, ()) if part < plan.parts)
        lack = "its completion record is missing"
        if missing := plan.parts - len(present):
            numbers = _gaps(present, plan.parts)
            lack = f"{missing} of {plan.parts} shelves are missing (numbers {numbers})"
        seed = f" (seed {plan.options['seed']})" if "seed" in plan.options else ""
        return f"{what}: {lack}; run the same command{seed} again to finish it"


def place_of(job: Job) -> tuple[int, str]:
    """Returns the key by which a dataset's jobs are sorted."""
    return job.plan.sequence, job.plan.id


def scan_folder(folder: Folder, thorough: bool = False) -> FolderScan:
    """Lists the folder once and reads the manifest, and those records that it doesn't cover.

    A thorough scan reads every record, and prefers it to the manifest.
    """
    result = _scan(folder, thorough)
    if MANIFEST in result.recoverable_errors and not thorough:
        result = _scan(folder, True)
    for _ in range(_ATTEMPTS):
        # A listing isn't atomic, and a writer may be at work: damage must be seen twice. The fault
        # may also be the manifest's, so the second look is thorough.
        if not result.damage:
            break
        result, earlier = _scan(folder, True), result
        if result.damage.keys() == earlier.damage.keys():
            break
    if thorough:
        return result
    for error in (*result.recoverable_errors.values(), *result.damage.values()):
        if isinstance(error, checksummed_json.SuspectVersionError):
            raise error
    return result


def _scan(folder: Folder, thorough: bool) -> FolderScan:
    result = FolderScan(folder, folder.listing())
    named: dict[str, set[str]] = {}
    files = defaultdict[str, list[str]](list)
    for name in sorted(result.listing or ()):
        if parsed := records.parse_name(name):
            job_id, role = parsed
            roles, parts = named.setdefault(job_id, set()), result.parts.setdefault(job_id, set())
            if isinstance(role, int):
                parts.add(role)
            else:
                roles.add(role)
            files[job_id].append(name)
        else:
            result.loose_names.append(name)

    cached, cached_sites = _read_manifest(result)
    jobs, sites = dict(cached), {}
    # Jobs of one seed have one id, so a manifest from another dataset could fit the listing.
    # Where reading is cheap, one job is always compared with its own records.
    probe = next(reversed(cached), None) if isinstance(folder, LocalFolder) else None
    for job_id, roles in named.items():
        if thorough or job_id not in cached or job_id == probe:
            job, job_sites = _read_job(result, job_id, roles, jobs.pop(job_id, None))
            if job is not None:
                jobs[job_id] = job
            if job_sites is not None:
                sites[job_id] = job_sites
    result.replaced = {old for job in jobs.values() for old in job.plan.replaces}
    for old in result.replaced:  # They may be deleted at any moment.
        result.recoverable_errors.pop(records.plan_name(old), None)
        result.recoverable_errors.pop(records.done_name(old), None)
    live = [job for job in jobs.values() if job.plan.id not in result.replaced]
    result.jobs = sorted(live, key=place_of)
    finished = {job.plan.id for job in result.finished}
    result.sites = frozenset().union(*(sites[job_id] for job_id in finished & sites.keys()))
    if not finished <= sites.keys():
        result.sites = result.sites.union(cached_sites)
    elif result.finished == list(cached.values()) and cached and result.sites != set(cached_sites):
        _contradicted(result, MANIFEST)
    result.loose_names += (name for job_id in named.keys() - finished for name in files[job_id])
    if result.listing is not None:
        _account_for_files(result, result.listing, named)
    return result


def _read_manifest(result: FolderScan) -> tuple[dict[str, Job], list[bytes]]:
    """Returns the manifest's jobs by id and its sites. Any damage is noted in the result."""
    if result.listing is not None and MANIFEST not in result.listing:
        return {}, []
    location = result.folder.location(MANIFEST)
    try:
        jobs, sites = records.summary_from_json(_read(result.folder, MANIFEST), location)
    except CorruptDatasetError as error:
        if result.listing is None and isinstance(error, MissingFileError):
            raise DatasetNotFoundError(
                f"{location} doesn't exist, so there is no finished dataset at that URL"
            ) from None
        (result.damage if result.listing is None else result.recoverable_errors)[MANIFEST] = error
        return {}, []
    # Where there is a listing, it tells better than the manifest which jobs are unfinished.
    jobs = [job for job in jobs if job.shelves is not None or result.listing is None]
    return {job.plan.id: job for job in jobs}, sites


def _read_job(
    result: FolderScan, job_id: str, roles: set[str], cached: Job | None
) -> tuple[Job | None, list[bytes] | None]:
    """Returns a job, with its sites if its completion record is sound. Where its records disagree,
    the shelves decide."""
    plan_name, done_name = records.plan_name(job_id), records.done_name(job_id)
    begun, _ = _read_record(result, job_id, plan_name) if "plan" in roles else (None, None)
    done, sites = _read_record(result, job_id, done_name) if "done" in roles else (None, None)
    claims = {name: job for name, job in ((done_name, done), (MANIFEST, cached)) if job}
    best = done or cached
    if best and (best != (cached or best) or best.plan != (begun or best).plan):
        support, best = max(
            ((_support(result, job), job) for job in claims.values()), key=lambda pair: pair[0]
        )
        if begun and begun.plan != best.plan:
            if support:
                _contradicted(result, plan_name)
            else:
                best = None
        for name, job in claims.items():
            if job != best:
                _contradicted(result, name)
    return best or begun, sites if best is done else None


def _read_record(
    result: FolderScan, job_id: str, name: str
) -> tuple[Job | None, list[bytes] | None]:
    """Returns the job and the sites in a plan or a completion record. If the file is damaged, that
    is noted in the result, and both are None."""
    location = result.folder.location(name)
    try:
        body = _read(result.folder, name)
        if name == records.plan_name(job_id):
            jobs, sites = [Job(Plan.from_json(body, location))], list[bytes]()
        else:
            jobs, sites = records.summary_from_json(body, location)
            jobs = [job for job in jobs if job.shelves is not None]
        if [job.plan.id for job in jobs] != [job_id]:
            raise CorruptDatasetError(f"{location} is the record of another job")
    except CorruptDatasetError as error:
        result.recoverable_errors[name] = error
        return None, None
    return jobs[0], sites


def _support(result: FolderScan, job: Job) -> int:
    """Returns how many shelves in the folder agree with this record of a job."""
    count = 0
    for entry in job.shelves or ():
        if entry.name in (result.listing or ()) and _has_its_size(result, entry):
            shelf = Shelf(result.folder, entry, Connections(1))
            with suppress(CorruptDatasetError), closing(shelf):
                count += shelf.provenance()[0] == job.plan
    return count


def _has_its_size(result: FolderScan, entry: ShelfEntry) -> bool:
    """Returns whether a shelf's listed size is right. If an object store keeps it compressed, its
    size is checked only when it is downloaded."""
    listed = (result.listing or {})[entry.name]
    return listed == entry.size or result.folder.is_encoded(entry.name)


def _contradicted(result: FolderScan, name: str) -> None:
    result.recoverable_errors[name] = CorruptDatasetError(
        f"{result.folder.location(name)} contradicts the other files; it is out of date, or comes "
        "from another dataset"
    )


def _account_for_files(
    result: FolderScan, listing: dict[str, int], named: dict[str, set[str]]
) -> None:
    """Notes each file that is missing, has the wrong size or belongs to no job."""
    location = result.folder.location
    accounted = set(result.replaced)
    for job in result.jobs:
        job_id = job.plan.id
        if job.shelves is None and records.done_name(job_id) in result.recoverable_errors:
            continue  # It did finish, and must not be taken for an append that is under way.
        accounted.add(job_id)
        alone = "" if job_id in named else f" (only {location(MANIFEST)} knows of its job)"
        for entry in job.shelves or ():
            if entry.name not in listing:
                result.damage[entry.name] = MissingFileError(
                    f"{location(entry.name)} is missing, with its {entry.count:,} traces{alone}"
                )
            elif not _has_its_size(result, entry):
                result.damage[entry.name] = CorruptDatasetError(
                    f"{location(entry.name)} has {listing[entry.name]:,} bytes, "
                    f"but was written with {entry.size:,}"
                )
        for name in (records.plan_name(job_id), records.done_name(job_id)):
            if job.shelves is not None and name not in listing and not alone:
                result.recoverable_errors[name] = MissingFileError(f"{location(name)} is missing")
    for job_id in sorted(named.keys() - accounted):
        names = (records.done_name(job_id), records.plan_name(job_id))
        broken = [name for name in names if name in result.recoverable_errors]
        for name in broken:
            result.damage[name] = result.recoverable_errors.pop(name)
        if broken:
            continue
        for part in sorted(result.parts[job_id]):
            name = records.shelf_name(job_id, part)
            result.damage[name] = CorruptDatasetError(
                f"{location(name)} belongs to no job here ({records.plan_name(job_id)} is missing)"
            )


def _read(folder: Folder, name: str) -> Any:
    try:
        return checksummed_json.unseal(folder.read(name), folder.location(name))
    except FileNotFoundError:
        raise MissingFileError(f"{folder.location(name)} is missing") from None


def _gaps(present: list[int], count: int) -> str:
    """Returns the numbers below `count` that aren't present, as text such as "0-3, 7"."""
    holes = [(a + 1, b - 1) for a, b in zip([-1, *present], [*present, count]) if b - a > 1]
    spans = [str(a) if a == b else f"{a}-{b}" for a, b in holes]
    return listed(spans, 20)
