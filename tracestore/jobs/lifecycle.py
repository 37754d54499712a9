"""The steps of every job that writes: a plan, then shelves in any order, then a completion record.

Each step can be repeated, by any number of processes at once, and none depends on a lock.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tracestore.errors import JobConflictError, MissingFileError, RepeatedDrawsError
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.metadata import as_json, require_room
from tracestore.jobs.provenance import new_record
from tracestore.jobs.results import report_totals
from tracestore.redaction import without_folders
from tracestore.storage import checksummed_json
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs import atomic
from tracestore.storage.manifest import records
from tracestore.storage.manifest.history import Record
from tracestore.storage.manifest.records import DERIVED, Failure, Job, Plan
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.manifest.snapshot import published_part
from tracestore.storage.manifest.updating import refresh_manifest, rescan
from tracestore.storage.shelf.writer import write_shelf

_MOST_SHELVES = 10**6
#: These options don't decide a job's traces, and may differ between the tasks of a job array.
_HINTS = ("code", "arguments")


def prepare(path: Path, *, replacing: bool = False) -> FolderScan:
    """Makes a job's folder if need be, and returns a scan of it.

    It raises for damage that would keep the dataset from opening afterwards, unless the job is
    `replacing` the folder's contents.
    """
    if not path.is_dir():
        try:
            path.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            raise ValueError(f"{path} is a file; a dataset is a folder") from None
        atomic.sync(path.parent)
    found = rescan(path)
    if not replacing:
        for error in found.damage.values():
            if not isinstance(error, MissingFileError):  # A rerun restores missing files.
                raise type(error)(f"{error}; run `tracestore repair` before writing here")
        found.require_no_overlap()
    return found


def job_id(kind: str, identity: Any) -> str:
    """Returns the id of a job. Processes that give the same kind and identity share the job."""
    return checksummed_json.digest([kind, identity])


def new_plan(
    found: FolderScan,
    kind: str,
    identity: Any,
    parts: int | None,
    options: dict[str, Any],
    metadata: Mapping[str, Any] | None,
    history: Sequence[Record] = (),
) -> Plan:
    """Returns the plan of a job that comes after the folder's jobs, without publishing it.

    Args:
        identity: The JSON from which the job's id is made.
        parts: The number of shelves, or None if that isn't known beforehand.
        options: What the plan records about how the traces are made.
        history: The records of the job's sources, to which its own is added.
    """
    if (parts or 0) > _MOST_SHELVES:
        raise ValueError(
            f"that would be {parts:,} files, and a job can have {_MOST_SHELVES:,}; "
            "raise num_traces_per_file"
        )
    sequence = found.jobs[-1].plan.sequence + 1 if found.jobs else 0
    options = json.loads(checksummed_json.canonical(options))
    # A sort or a map passes on its sources' metadata, which an earlier release didn't limit.
    metadata = dict(metadata or {}) if kind in DERIVED else as_json(metadata)
    plan = Plan(job_id(kind, identity), kind, sequence, parts, options, metadata)
    merged = any(plan.mark in each.merged for each in found.derived if each.kind == "sort")
    require_not_sorted(found, kind, identity, merged)
    if not plan.is_derived and any(each.is_mapped for each in found.derived):
        raise JobConflictError(
            f"the traces in {found.folder.location()} went through a map, and new ones wouldn't "
            "have; write them to another folder, map that, and sort the two together"
        )
    if metadata and not plan.is_derived and found.job(plan.id) is None:
        require_room(found.folder.location(records.MANIFEST), metadata)
    return replace(plan, history=(*history, new_record(plan)))


def require_not_sorted(found: FolderScan, kind: str, identity: Any, merged: bool) -> None:
    """Refuses a job that a sort in the folder has overwritten, or that was `merged` into one."""
    if merged or job_id(kind, identity) in found.replaced:
        reseed = ", or use a new seed" if kind == "generate" else ""
        raise JobConflictError(
            f"a sort {'already holds' if merged else 'overwrote'} this {kind} job in "
            f"{found.folder.location()}, so it can't run there again; "
            f"write to another folder{reseed}"
        )


def running(path: Path, job: str) -> AbstractContextManager[bool]:
    """Returns the lock that tells a running job from an interrupted one.

    A job holds it from before its plan is published. Entering it says whether it was free.
    """
    return atomic.advisory_lock(path / job)


def begin(path: Path, plan: Plan) -> Plan:
    """Publishes a plan and returns it. If another process was first, returns that one's plan, or
    raises if it has other options."""
    target = path / records.plan_name(plan.id)
    atomic.publish(target, checksummed_json.seal(plan.to_json()))
    winner = Plan.from_json(checksummed_json.unseal(target.read_bytes(), str(target)), str(target))
    require_same(path, winner, {name: v for name, v in plan.options.items() if name not in _HINTS})
    return winner


def require_same(path: Path, plan: Plan, options: Mapping[str, Any]) -> None:
    """Refuses to continue a job under other options, and shows both sides."""
    held, shown = ({**each, "metadata": plan.metadata} for each in (plan.options, plan.shown))
    differences = [
        f"{name} is {shown.get(name)!r} there and {value!r} here"
        for name, value in options.items()
        if checksummed_json.canonical(held.get(name))
        != checksummed_json.canonical(value)  # A NaN equals itself here.
    ]
    if differences:
        finished = (path / records.done_name(plan.id)).exists()
        abandon = "" if finished else f", drop it with `tracestore repair --abandon {plan.id}`"
        raise JobConflictError(
            f"this isn't the {plan.kind} job {plan.id} in {path}: {'; '.join(differences)}. "
            f"Repeat that job's options{abandon}, or write to another folder"
        )


def publish_shelf(
    path: Path, plan: Plan, part: int, chunks: Iterable[Rows], failures: Sequence[Failure] = ()
) -> None:
    """Writes one shelf of a job under a temporary name, and then moves it into place."""
    with atomic.publishing(path / records.shelf_name(plan.id, part)) as temporary:
        # Shelves of the same traces are the same bytes, and later jobs' ids depend on that.
        write_shelf(temporary, replace(plan, history=()), part, chunks, failures)


def write_parts(
    path: Path,
    plan: Plan,
    parts: Sequence[int],
    write: Callable[[int], Any],
    engine: Engine,
    on_result: Callable[[Any], None] = lambda result: None,
) -> None:
    """Calls `write` for each part that has no shelf, and `on_result` with what it returns.

    The parts that another process is writing are left for last.
    """
    busy: list[int] = []

    def collect(outcome: tuple[int, bool, Any]) -> None:
        part, free, result = outcome
        if not free:
            busy.append(part)
        elif result is not None:
            on_result(result)

    engine.run(partial(_write_part, path, plan.id, write, True), parts, collect)
    if busy:
        engine.run(partial(_write_part, path, plan.id, write, False), sorted(busy), collect)


def finish(
    path: Path,
    plan: Plan,
    written: Collection[int] = (),
    *,
    as_it_is: bool = False,
    cut_short: bool = False,
    names: Collection[str] | None = None,
    check: Callable[[Job, FolderScan], None] = lambda job, found: None,
) -> bool:
    """Records a job as finished if all its shelves are there, and says whether they are.

    The process that records it also warns of what is suspect in the new traces.

    Args:
        written: The parts that this process made. One that restores a lost shelf may differ from
            the original, if the simulator or the compressor has changed, and is recorded anew.
        as_it_is: Whether to finish with the shelves that there are.
        cut_short: Whether to record that the job may have been meant to have more traces.
        names: The names of the files to look at, which spares listing the folder; see `rescan`.
            Only a job's sole writer knows them all.
        check: Is called with the job and the folder's scan, and may refuse the job by raising.
    """
    found = rescan(path, plan.id, names)
    recorded = _recorded(found, plan)
    complete = as_it_is or not found.missing_parts(plan)
    if not complete and not (recorded.shelves and written):
        return False
    done = records.done_name(plan.id)
    kept = {entry.part: entry for entry in recorded.shelves or () if entry.part not in written}
    report = None
    if (
        as_it_is
        or done in found.recoverable_errors
        or kept.keys() != found.parts[plan.id]
        or not kept
    ):
        job, sites = published_part(found, recorded)
        shelves = {entry.part: entry for entry in job.shelves or ()}
        shelves.update({} if as_it_is else kept)
        job = replace(job, shelves=tuple(shelves[part] for part in sorted(shelves)))
        if not complete:  # The shelves that are still lost keep their sites and failures.
            sites |= found.sites
            failures = tuple(dict.fromkeys(recorded.failures + job.failures))
            job = replace(job, failures=failures, totals=recorded.totals)
        job = replace(job, cut_short=True) if cut_short else job
        check(job, found)
        if job != recorded or done in found.recoverable_errors:
            atomic.publish(
                path / done,
                checksummed_json.seal(records.summary_to_json([job], sites)),
                replace=True,
            )
        if complete and recorded.shelves is None and not as_it_is and plan.kind != "sort":
            report = partial(report_totals, path, job)
    found = refresh_manifest(path, plan.id, [*found.loose_names, done])
    if names is not None:
        _recorded(found, plan)
    if complete:  # A sort may have left temporary folders, which a scan doesn't list.
        sweep(path, plan, None if plan.kind == "sort" else found.loose_names)
    if report is not None:
        report()
    return complete


@contextmanager
def refusing(path: Path, plan: Plan) -> Iterator[None]:
    """Surrounds the checks of a job that has all its shelves. If one refuses the job, this records
    why, and adds to the error what the user can do."""
    try:
        yield
    except (RepeatedDrawsError, JobConflictError) as error:
        note_refusal(path, plan, error)
        raise type(error)(
            f"{error}. The job stays unfinished: drop it with `tracestore repair {path} --abandon "
            f"{plan.id}`, or if that is meant, keep it with --accept"
        ) from None


def note_refusal(path: Path, plan: Plan, error: Exception) -> None:
    """Leaves a file that tells readers and `repair` why a job is unfinished."""
    reason = without_folders(str(error)).encode(errors="replace")
    atomic.publish(path / records.refusal_name(plan.id), reason, replace=True)


def withdraw(path: Path, plan: Plan) -> None:
    """Removes the plan of a job that has published nothing, so that it stands in no one's way."""
    if files_of(path, [plan.id]) != [records.plan_name(plan.id)]:
        return
    (path / records.plan_name(plan.id)).unlink(missing_ok=True)
    if (path / records.MANIFEST).exists():
        refresh_manifest(path)
    sweep(path, plan)


def sweep(path: Path, plan: Plan, names: Iterable[str] | None = None) -> None:
    """Deletes the temporary files and locks of a finished job, and of those that it replaced.

    Args:
        names: The names of the files to consider. By default the folder is listed.
    """
    names = os.listdir(path) if names is None else names
    prefixes = tuple(f".{name}" for name in (plan.id, *plan.replaces, records.MANIFEST))
    for entry in sorted(path / name for name in names if name.startswith(prefixes)):
        if entry.suffix in (".tmp", ".lock", ".refused"):
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink(missing_ok=True)


def files_of(path: Path, jobs: Collection[str]) -> list[str]:
    """Returns the names of some jobs' files. Each plan comes after its job's other files, so that
    it is deleted last."""
    names = sorted(entry.name for entry in path.iterdir())
    return [name for name in names if (parsed := records.parse_name(name)) and parsed[0] in jobs]


def _recorded(found: FolderScan, plan: Plan) -> Job:
    if (job := found.job(plan.id)) is None:
        where = found.folder.location()
        raise JobConflictError(f"the job {plan.id} in {where} was replaced or abandoned meanwhile")
    return job


def _write_part(
    path: Path, job: str, write: Callable[[int], Any], skip_if_busy: bool, part: int
) -> tuple[int, bool, Any]:
    """Writes a part unless its shelf exists. Returns the part, False if it was skipped as busy, and
    the result of `write`."""
    target = path / records.shelf_name(job, part)
    with atomic.advisory_lock(target) as free:
        if skip_if_busy and not free:
            return part, False, None
        return part, True, None if target.exists() else write(part)
