"""Sorting: a pass over the keys finds where each file starts, then tasks merge ranges of files."""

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
from tracestore.storage.fs import atomic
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


def sort(
    sources: Sequence[Location | DatasetSource],
    destination: Location,
    *,
    engine: Engine,
    num_traces_per_file: int | None = None,
    num_files: int | None = None,
    begin_file_index: int | None = None,
    end_file_index: int | None = None,
    memory_limit: int | str = DEFAULT_MEMORY,
    overwrite: bool = False,
    drop_duplicates: bool = False,
    allow_incomplete: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> bool:
    """Writes the chosen files, and says whether the destination is now complete."""
    path = local_path(destination)
    memory = byte_size("memory_limit", memory_limit)
    if memory < _SMALLEST_MEMORY:
        raise ValueError(f"memory_limit is in bytes and must be at least 65536, not {memory}")
    if num_traces_per_file is not None and num_files is not None:
        raise ValueError("give num_traces_per_file or num_files, not both")
    request = {
        "num_traces_per_file": _optional("num_traces_per_file", num_traces_per_file, 1),
        "num_files": _optional("num_files", num_files, 1),
        "drop_duplicates": bool(drop_duplicates),
    }
    begin = _optional("begin_file_index", begin_file_index, 0) or 0
    end = _optional("end_file_index", end_file_index, begin + 1)
    opened = [_open(each, path, allow_incomplete, storage_options) for each in sources]
    inputs = Sources(opened, path, "sort")
    store = inputs.store
    options: dict[str, Any] = {"source": inputs.fingerprint, **request}

    found = lifecycle.prepare(path, replacing=overwrite)
    plan, replaces = _place(path, found, options, overwrite)
    written: list[int] = []
    if plan is None or _chosen(found, plan, begin, end):
        identity = [options, replaces]
        scratch = path, plan.id if plan else lifecycle.job_id("sort", identity)
        merge = Merge(memory, scratch, masks=inputs.masks())
        if plan is None and len(opened) > 1 and inputs.are_mapped:
            refuse_mapped_copies(store, merge)
        counts, cuts = _survey_keys(store, inputs.count, merge, options, plan)
        if plan is None:
            _check_range(begin, len(counts))
            options = {**options, "counts": [[n, len(list(same))] for n, same in groupby(counts)]}
            options |= inputs.inherited_options()
            plan = lifecycle.new_plan(
                found, "sort", identity, len(counts), options, inputs.metadata, inputs.history
            )
            plan = lifecycle.begin(path, replace(plan, replaces=replaces))
            _place(
                path, scan_folder(found.folder), options, False
            )  # Another may have begun meanwhile.
        written = _chosen(found, plan, begin, end)
        total = sum(counts[begin:end])
        engine.expect(total, total - sum(counts[part] for part in written))
        if engine.executor is None:
            merge = replace(merge, memory=max(memory // engine.workers, _SMALLEST_MEMORY))
        tasks = max(engine.workers, _EXECUTOR_TASKS if engine.executor else 1)
        task = _SortTask(path, plan, store, merge, counts, cuts, inputs.failures)
        engine.run(task.write, _ranges(written, tasks), lambda result: None)
    if finished := lifecycle.finish(
        path, plan, written, check=partial(_check_sources, path, store)
    ):
        for name in lifecycle.files_of(path, plan.replaces):
            atomic.remove(path / name)
    return finished


def _check_sources(path: Path, sources: Store, job: Job, found: FolderScan) -> None:
    if not any(each.plan.id == job.plan.id for each in found.finished):
        with lifecycle.refusing(path, job.plan):
            refuse_repeats_between(sources)


@dataclass(frozen=True)
class _SortTask:
    path: Path
    plan: Plan
    store: Store
    merge: Merge
    counts: list[int]
    cuts: list[bytes]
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
            # A rival that finishes the job first sweeps away this task's temporary shelves.
            finished = (self.path / done_name(self.plan.id)).exists()
            if not (finished and all(map(self._is_published, parts))):
                raise

    def _is_published(self, part: int) -> bool:
        return (self.path / shelf_name(self.plan.id, part)).exists()

    def _merge(self, parts: range) -> None:
        high = self.cuts[parts.stop] if parts.stop < len(self.cuts) else None
        merge = replace(self.merge, low=self.cuts[parts.start], high=high)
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
    source: Location | DatasetSource,
    destination: Path,
    allow_incomplete: bool,
    storage_options: Mapping[str, Any] | None,
) -> DatasetSource:
    if isinstance(source, DatasetSource):
        return source
    folder = open_folder(source, storage_options)
    require_other_folder(folder, destination, "sort")
    return DatasetSource(take_snapshot(folder, allow_incomplete=allow_incomplete))


def _place(
    path: Path, found: FolderScan, options: dict[str, Any], overwrite: bool
) -> tuple[Plan | None, tuple[str, ...]]:
    """The plan of this very sort if it was begun, or else the jobs that it has to replace."""
    sound = all(name not in (found.listing or ()) for name in found.damage)
    sorts = [job for job in found.jobs if job.plan.kind == "sort"]
    what = "a sort of other traces or with other options" if sorts else "a dataset"
    if len(sorts) == 1 and options.items() <= sorts[0].plan.options.items():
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
    store: Store, count: int, merge: Merge, options: dict[str, Any], plan: Plan | None
) -> tuple[list[int], list[bytes]]:
    """How many traces each file gets, and its first key. Duplicates are found before any write."""
    merge, drop = replace(merge, keys_only=True), options["drop_duplicates"]
    if plan is not None:
        counts = [count for count, times in plan.options["counts"] for _ in range(times)]
    else:
        total = sum(rows.count for rows, _ in distinct(store, merge, drop)) if drop else count
        if total < count:
            require_true_copies(store, replace(merge, keys_only=False))
        counts = _file_counts(store, total, options["num_traces_per_file"], options["num_files"])
    starts = np.array([0, *accumulate(counts)][:-1])
    cuts, seen = [], 0
    for rows, keys in distinct(store, merge, drop):
        low, high = starts.searchsorted([seen, seen + rows.count])
        cuts += keys[starts[low:high] - seen].tolist()
        seen += rows.count
    if seen != sum(counts):
        raise CorruptDatasetError(f"the keys in {store.location} don't add up to its traces")
    return counts, cuts


def _file_counts(store: Store, total: int, size: int | None, parts: int | None) -> list[int]:
    if parts is not None:
        if parts > total:
            raise ValueError(f"num_files is {parts}, but there are only {total} traces")
        return [total // parts + (number < total % parts) for number in range(parts)]
    if size is None:
        stored = sum(shelf.entry.size for shelf in store.shelves)
        size = min(_FILE_TRACES, max(_FILE_BYTES * store.count // stored, 1))
    return [min(size, total - start) for start in range(0, total, size)]


def _chosen(found: FolderScan, plan: Plan, begin: int, end: int | None) -> list[int]:
    _check_range(begin, plan.parts or 0)
    wanted = range(plan.parts or 0)[begin:end]
    return [part for part in found.missing_parts(plan) if part in wanted]


def _check_range(begin: int, parts: int) -> None:
    if begin >= parts:
        raise ValueError(f"begin_file_index is {begin}, but the files are 0 to {parts - 1}")


def _ranges(parts: list[int], tasks: int) -> list[range]:
    """Splits the parts evenly, and again wherever a finished one lies between."""
    ranges = []
    for share in np.array_split(np.array(parts, np.int64), tasks):
        if len(share):
            for run in np.split(share, np.flatnonzero(np.diff(share) != 1) + 1):
                ranges.append(range(run[0], run[-1] + 1))
    return ranges


def _optional(name: str, value: int | None, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)
