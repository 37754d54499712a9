"""The job of `sort_dataset`.

A pass over the sort keys finds where each output file starts. Tasks then merge ranges of files.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import numpy as np

from tracestore.arguments import byte_size, whole_number
from tracestore.errors import CorruptDatasetError, JobConflictError
from tracestore.jobs import lifecycle
from tracestore.jobs.duplicates import distinct, refuse_mapped_copies, require_true_copies
from tracestore.jobs.executors.engine import Engine, advance
from tracestore.jobs.merge import Merge
from tracestore.jobs.repeats import refuse_repeats_between
from tracestore.jobs.sources import DatasetSource, Sources, require_other_folder
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import Location, local_path
from tracestore.storage.fs.opening import open_folder
from tracestore.storage.manifest.records import Failure, Job, Plan, done_name, shelf_name
from tracestore.storage.manifest.scan import FolderScan, scan_folder
from tracestore.storage.manifest.snapshot import take_snapshot
from tracestore.storage.store import Store

DEFAULT_MEMORY = 1 << 30
_SMALLEST_MEMORY = 1 << 16
_FILE_TRACES, _FILE_BYTES = 100_000, 256 << 20
#: Each task rereads the blocks at the ends of its range, so their number doesn't follow the files'.
_EXECUTOR_TASKS = 16


@dataclass
class SortOptions:
    """The checked options of a sort. `sort_dataset` describes them."""

    num_traces_per_file: int | None = None
    num_files: int | None = None
    begin_file_index: int | None = None
    end_file_index: int | None = None
    memory_limit: int | str = DEFAULT_MEMORY
    overwrite: bool = False
    drop_duplicates: bool = False
    allow_incomplete: bool = False
    storage_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.memory = byte_size("memory_limit", self.memory_limit)
        if self.memory < _SMALLEST_MEMORY:
            raise ValueError(
                f"memory_limit is in bytes and must be at least 65536, not {self.memory}"
            )
        if self.num_traces_per_file is not None and self.num_files is not None:
            raise ValueError("give num_traces_per_file or num_files, not both")
        self.num_traces_per_file = _optional("num_traces_per_file", self.num_traces_per_file, 1)
        self.num_files = _optional("num_files", self.num_files, 1)
        begin = _optional("begin_file_index", self.begin_file_index, 0) or 0
        #: The files that this process writes.
        self.files = slice(begin, _optional("end_file_index", self.end_file_index, begin + 1))

    def request(self) -> dict[str, Any]:
        """Returns the options that decide the result, which a resumed sort must match."""
        return {
            "num_traces_per_file": self.num_traces_per_file,
            "num_files": self.num_files,
            "drop_duplicates": bool(self.drop_duplicates),
        }


def sort(
    sources: Sequence[Location | DatasetSource],
    destination: Location,
    *,
    engine: Engine,
    **settings: Any,
) -> bool:
    """Writes the chosen files of a sort, and says whether the destination is now complete.

    Args:
        settings: The fields of `SortOptions`.
    """
    path, options = local_path(destination), SortOptions(**settings)
    inputs = Sources([_open(each, path, options) for each in sources], path, "sort")
    request = {"source": inputs.fingerprint, **options.request()}
    found = lifecycle.prepare(path, replacing=options.overwrite)
    plan, replaces = _existing_plan(path, found, request, options.overwrite)
    written: list[int] = []
    if plan is None or _missing_files(found, plan, options.files):
        identity = [request, replaces]
        scratch = path, plan.id if plan else lifecycle.job_id("sort", identity)
        merge = Merge(options.memory, scratch, masks=inputs.masks())
        if plan is None and len(inputs.store.snapshots) > 1 and inputs.are_mapped:
            refuse_mapped_copies(inputs.store, merge)
        counts, first_keys = _survey_keys(inputs, merge, options, plan)
        if plan is None:
            _check_range(options.files, len(counts))
            stored = {**request, "counts": [[n, len(list(same))] for n, same in groupby(counts)]}
            stored |= inputs.inherited_options()
            plan = lifecycle.new_plan(
                found, "sort", identity, len(counts), stored, inputs.metadata, inputs.history
            )
            plan = lifecycle.begin(path, replace(plan, replaces=replaces))
            # This raises if another sort has begun in the folder meanwhile.
            _existing_plan(path, scan_folder(found.folder), stored, overwrite=False)
        written = _missing_files(found, plan, options.files)
        total = sum(counts[options.files])
        engine.expect(total, total - sum(counts[part] for part in written))
        if engine.executor is None:
            merge = replace(merge, memory=max(options.memory // engine.workers, _SMALLEST_MEMORY))
        tasks = max(engine.workers, _EXECUTOR_TASKS if engine.executor else 1)
        task = _SortTask(path, plan, inputs.store, merge, counts, first_keys, inputs.failures)
        engine.run(task.write, _ranges(written, tasks))
    check = partial(_check_sources, path, inputs.store)
    if finished := lifecycle.finish(path, plan, written, check=check):
        for name in lifecycle.files_of(path, plan.replaces):
            (path / name).unlink(missing_ok=True)
    return finished


def _check_sources(path: Path, sources: Store, job: Job, found: FolderScan) -> None:
    """Refuses a new sort if its sources repeat one another's draws."""
    if not any(each.plan.id == job.plan.id for each in found.finished):
        with lifecycle.refusing(path, job.plan):
            refuse_repeats_between(sources)


@dataclass(frozen=True)
class _SortTask:
    """Writes ranges of a sort's files, in this process or in a worker.

    Attributes:
        counts: The number of traces in each file.
        first_keys: The sort key with which each file starts.
        failures: The failed runs of the sources, which the first file records.
    """

    path: Path
    plan: Plan
    store: Store
    merge: Merge
    counts: list[int]
    first_keys: list[bytes]
    failures: list[Failure]

    def write(self, parts: range) -> None:
        # An executor may run a task again, after its worker died with a part of it done.
        while parts and self._is_published(parts[0]):
            advance(self.counts[parts[0]])
            parts = parts[1:]
        try:
            if parts:
                self._merge(parts)
        except (OSError, CorruptDatasetError):
            # Another process that finishes the job first deletes this task's temporary shelves.
            finished = (self.path / done_name(self.plan.id)).exists()
            if not (finished and all(map(self._is_published, parts))):
                raise

    def _is_published(self, part: int) -> bool:
        return (self.path / shelf_name(self.plan.id, part)).exists()

    def _merge(self, parts: range) -> None:
        high = self.first_keys[parts.stop] if parts.stop < len(self.first_keys) else None
        merge = replace(self.merge, low=self.first_keys[parts.start], high=high)
        stream = (rows for rows, _ in distinct(self.store, merge, drop=True))
        left: Rows | None = None

        def take(count: int) -> Iterator[Rows]:
            nonlocal left
            while count:
                rows = left if left and left.count else next(stream, None)
                if rows is None:
                    raise CorruptDatasetError(f"the keys in {self.store.location} are out of order")
                size = min(count, rows.count)
                left, count = rows.cut(size, rows.count), count - size
                yield rows.cut(0, size)
                advance(size)

        try:
            for part in parts:
                failures = () if part else self.failures
                chunks = take(self.counts[part])
                lifecycle.publish_shelf(self.path, self.plan, part, chunks, failures)
        finally:
            stream.close()


def _open(
    source: Location | DatasetSource, destination: Path, options: SortOptions
) -> DatasetSource:
    if isinstance(source, DatasetSource):
        return source
    folder = open_folder(source, options.storage_options)
    require_other_folder(folder, destination, "sort")
    return DatasetSource(take_snapshot(folder, allow_incomplete=options.allow_incomplete))


def _existing_plan(
    path: Path, found: FolderScan, request: dict[str, Any], overwrite: bool
) -> tuple[Plan | None, tuple[str, ...]]:
    """Returns the plan of this same sort if it was begun, or else None, and the jobs that the sort
    replaces. Raises if the folder holds anything else and may not be overwritten."""
    sound = all(name not in (found.listing or ()) for name in found.damage)
    sorts = [job for job in found.jobs if job.plan.kind == "sort"]
    what = "a sort of other traces or with other options" if sorts else "a dataset"
    if len(sorts) == 1 and request.items() <= sorts[0].plan.options.items():
        [job], alone = sorts, len(found.jobs) == 1
        lacking = job.shelves is None or found.missing_parts(job.plan)
        if (sound and alone) if overwrite else (alone or lacking):
            return job.plan, job.plan.replaces
        what = "this sort, with traces appended since"
    if found.jobs and not overwrite:
        raise JobConflictError(
            f"{path} already holds {what}; sort into another folder, or overwrite it with "
            "overwrite=True (--overwrite)"
        )
    return None, tuple(sorted(found.parts.keys() | {job.plan.id for job in found.jobs}))


def _survey_keys(
    inputs: Sources, merge: Merge, options: SortOptions, plan: Plan | None
) -> tuple[list[int], list[bytes]]:
    """Returns each file's number of traces and first key. Duplicates are refused here, before
    anything is written."""
    store, merge, drop = inputs.store, replace(merge, keys_only=True), options.drop_duplicates
    if plan is not None:
        counts = [count for count, times in plan.options["counts"] for _ in range(times)]
    else:
        total = inputs.count
        if drop:
            total = sum(rows.count for rows, _ in distinct(store, merge, drop))
        if total < inputs.count:
            require_true_copies(store, replace(merge, keys_only=False))
        counts = _file_counts(store, total, options.num_traces_per_file, options.num_files)
    starts = np.array([0, *accumulate(counts)][:-1])
    first_keys, seen = [], 0
    for rows, keys in distinct(store, merge, drop):
        low, high = starts.searchsorted([seen, seen + rows.count])
        first_keys += keys[starts[low:high] - seen].tolist()
        seen += rows.count
    if seen != sum(counts):
        raise CorruptDatasetError(f"the keys in {store.location} don't add up to its traces")
    return counts, first_keys


def _file_counts(store: Store, total: int, size: int | None, parts: int | None) -> list[int]:
    """Returns the number of traces in each file, given the `size` of a file or the number of
    files."""
    if parts is not None:
        if parts > total:
            raise ValueError(f"num_files is {parts}, but there are only {total} traces")
        return [total // parts + (number < total % parts) for number in range(parts)]
    if size is None:
        stored = sum(shelf.entry.size for shelf in store.shelves)
        size = min(_FILE_TRACES, max(_FILE_BYTES * store.count // stored, 1))
    return [min(size, total - start) for start in range(0, total, size)]


def _missing_files(found: FolderScan, plan: Plan, files: slice) -> list[int]:
    _check_range(files, plan.parts or 0)
    wanted = range(plan.parts or 0)[files]
    return [part for part in found.missing_parts(plan) if part in wanted]


def _check_range(files: slice, parts: int) -> None:
    if files.start >= parts:
        raise ValueError(f"begin_file_index is {files.start}, but the files are 0 to {parts - 1}")


def _ranges(parts: list[int], tasks: int) -> list[range]:
    """Splits the parts evenly among the tasks, and again wherever a finished part lies between."""
    ranges = []
    for share in np.array_split(np.array(parts, np.int64), tasks):
        if len(share):
            for run in np.split(share, np.flatnonzero(np.diff(share) != 1) + 1):
                ranges.append(range(run[0], run[-1] + 1))
    return ranges


def _optional(name: str, value: int | None, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)
