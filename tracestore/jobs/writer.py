"""Stores traces that were made elsewhere."""

from __future__ import annotations

import logging
import multiprocessing.util
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tracestore.arguments import whole_number
from tracestore.errors import JobConflictError, MissingFileError
from tracestore.jobs import lifecycle
from tracestore.jobs.arrays import Arrays
from tracestore.jobs.metadata import as_json
from tracestore.jobs.reruns import (
    Rerun,
    first_digest,
    jobs_beginning_with,
    refuse_reordered,
    refuse_sorted_copies,
)
from tracestore.simulate.runner import warn_of_unknown_families
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows, unite
from tracestore.storage.fs.folder import Location, local_path
from tracestore.storage.manifest.records import Job, Plan, done_name, plan_name, shelf_name
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.manifest.updating import is_known
from tracestore.storage.shelf.writer import CHUNK_BYTES
from tracestore.trace.rounding import RoundingCheck
from tracestore.trace.trace import Trace
from tracestore.trace.variable import check_rounding

logger = logging.getLogger(__name__)


class TraceWriter:
    """Appends traces to a dataset, which is made if need be. Use it as a context manager.

    Readers see the traces once the writer is closed, which also happens when it is dropped or the
    program ends. If the block or the program raises, what was added is still published, but as an
    unfinished job.

    Traces that an earlier writer stored in the same order aren't stored again, so running a script
    again finishes its job. After an OSError the writer can go on: it still holds the `len(writer)`
    traces that it has taken.

    Args:
        path: The dataset's folder.
        num_traces_per_file: A file is written at this many traces, or sooner at 64 MB.
        metadata: A dict of JSON values, which readers find in `dataset.metadata`.

    Example:
        >>> import numpy as np
        >>> import tracestore as ts
        >>> theta = np.random.default_rng(0).normal(size=(100, 2))
        >>> with ts.TraceWriter("runs") as writer:
        ...     writer.add_arrays(latents={"theta": theta}, observed={"x": theta.sum(1)})
        >>> ts.OfflineDataset("runs").stack("theta")["theta"].shape
        torch.Size([100, 2])
    """

    def __init__(
        self,
        path: Location,
        *,
        num_traces_per_file: int = 100_000,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        size = whole_number("num_traces_per_file", num_traces_per_file)
        self._job = _WriteJob(local_path(path), size, as_json(metadata))
        self._rounding = RoundingCheck()
        # Unlike weakref's, this finalizer also runs when a multiprocessing child ends, and never in
        # a fork of the writer's process.
        self._finalizer = multiprocessing.util.Finalize(self, self._job.end, exitpriority=0)

    def __enter__(self) -> TraceWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._job.close(finished=kind is None)
        self._finalizer.cancel()

    def __len__(self) -> int:
        """Returns the number of traces that this writer has taken."""
        return self._job.added

    def add(self, trace: Trace) -> None:
        """Adds one trace. If it is refused, the writer remains usable.

        Args:
            trace: A `Trace`, as from `record` or from a dataset. The stored copy gets a new id.
        """
        self._job.require_open()
        if not isinstance(trace, Trace):
            raise TypeError(f"expected a Trace, not a {type(trace).__name__}")
        check_rounding(trace.variables, self._rounding)
        self._job.add(trace)

    def add_arrays(
        self,
        latents: Mapping[str, Any] | None = None,
        observed: Mapping[str, Any] | None = None,
        *,
        tags: Mapping[str, Any] | None = None,
        distributions: Mapping[str, Any] | None = None,
        log_importance_weights: Any = None,
    ) -> None:
        """Adds a trace for each row of some arrays of one length.

        The arrays may be tensors or numpy arrays. Arrays on disk, such as h5py's, are read in
        pieces.

        Args:
            latents: The controlled choices by name, each of the shape [rows, ...].
            observed: The observations by name, each of the shape [rows, ...].
            tags: The tags by name, each of the shape [rows, ...].
            distributions: The priors of some latents, by name. Each is the prior that all rows
                share, or a batch of priors whose first dimension counts the rows.
            log_importance_weights: The log weights, of the shape [rows]. By default all are zero.
        """
        self._job.require_open()
        parts = latents or {}, observed or {}, tags or {}, distributions or {}
        self._job.add_arrays(Arrays(*parts, log_importance_weights))

    def flush(self) -> None:
        """Writes what was added so far to a file, where it survives if the process is killed.

        The job stays unfinished until `close`, so readers need `allow_incomplete=True` until then.
        """
        self._job.require_open()
        self._job.publish()

    def close(self) -> None:
        """Writes the remaining traces and finishes the job, so that readers see its traces.

        If this raises because the disk is full, make room and call it again.
        """
        self._job.close(finished=True)
        self._finalizer.cancel()


class _WriteJob:
    """The state of a writer, which outlives it so that a dropped writer can still be closed."""

    def __init__(self, path: Path, file_size: int, metadata: dict[str, Any]) -> None:
        self._path, self._file_size, self._metadata = path, file_size, metadata
        if not is_known(path):  # A folder that can't be written to is refused at once.
            lifecycle.prepare(path)
        #: The folder as it was before the job began.
        self._before: FolderScan
        self._origin = secrets.randbits(64)
        self._plan: Plan | None = None
        #: This is set for as long as the traces may be those of an earlier writer.
        self._rerun: Rerun | None = None
        self._packer = Packer()
        self._chunks: list[Rows] = []
        self._bytes = self.added = self._published = self._parts = 0
        self._warned_families: set[str] = set()
        self._closed = False
        self._lock = ExitStack()
        self._earlier_error = getattr(sys, "last_value", None)

    def require_open(self) -> None:
        if self._closed:
            raise ValueError("this TraceWriter is closed")

    def add(self, trace: Trace) -> None:
        self._packer.add(trace, self._origin, self.added)
        self._count_added(1)

    def add_arrays(self, arrays: Arrays) -> None:
        self._end_chunk()
        for rows in arrays.chunks(self._origin, self.added):
            while rows.count:
                room = min(max(self._file_size - self.added + self._published, 1), rows.count)
                self._keep(rows.cut(0, room))
                rows = rows.cut(room, rows.count)
                self._count_added(room)

    def publish(self) -> None:
        """Writes the waiting traces as a shelf, less those that an earlier writer has stored."""
        self._end_chunk()
        if self._chunks and self._plan is None:
            self._start()
        if self._chunks and self._rerun is not None:
            self._leave_out_stored(self._rerun)
        if self._chunks:
            if (plan := self._plan) is None:
                plan = self._begin(lifecycle.prepare(self._path), first_digest(self._chunks[0]))
            with self._closed_by_conflict():
                refuse_reordered(self._before, self._chunks)
            try:
                lifecycle.publish_shelf(self._path, plan, self._parts, self._chunks)
            finally:
                # An error may come after the shelf is in place, and a name is written only once.
                if (self._path / shelf_name(plan.id, self._parts)).exists():
                    self._chunks, self._bytes = [], 0
                    self._parts, self._published = self._parts + 1, self.added

    def close(self, finished: bool) -> None:
        if self._closed:
            return
        self._closed = not finished
        self.publish()
        if finished and (rerun := self._rerun) is not None and rerun.skipped:
            logger.warning("%s already holds %s of these traces", self._path, f"{rerun.skipped:,}")
            if self._plan is None and rerun.metadata | self._metadata != rerun.metadata:
                self._begin(lifecycle.prepare(self._path), "")
        if finished and (plan := self._plan) is not None:
            shelves = (shelf_name(plan.id, part) for part in range(self._parts))
            names = [*self._before.loose_names, plan_name(plan.id), done_name(plan.id), *shelves]
            with self._closed_by_conflict():
                lifecycle.finish(self._path, plan, names=names, check=self._require_all)
        self._closed = True
        self._lock.close()

    def end(self) -> None:
        """Closes the job for a program that didn't. After a crash the job stays unfinished."""
        has_crashed = getattr(sys, "last_value", None) is not self._earlier_error
        self.close(finished=not has_crashed or hasattr(sys, "ps1"))

    def _count_added(self, traces: int) -> None:
        self.added += traces
        if self._plan is None and self._rerun is None:
            self._end_chunk()
            self._start()
        waiting = self.added - self._published
        if waiting >= self._file_size or self._bytes + self._packer.size >= CHUNK_BYTES:
            self.publish()

    def _start(self) -> None:
        """Begins the job at its first trace, so that after a crash it is seen to be unfinished."""
        if self._rerun is None:
            found = lifecycle.prepare(self._path)
            with self._closed_by_conflict():
                refuse_sorted_copies(found, self._chunks[0])
            if jobs_beginning_with(found, first := first_digest(self._chunks[0])):
                self._rerun = Rerun(self._path)
            else:
                self._begin(found, first)

    def _leave_out_stored(self, rerun: Rerun) -> None:
        if self._plan is None:
            rows = unite(self._chunks)
            with self._closed_by_conflict():
                stored = rerun.count_stored(rows)
            self._chunks = [rows.cut(stored, rows.count)] if stored < rows.count else []
            self._bytes, self._published = 0, self._published + stored

    @contextmanager
    def _closed_by_conflict(self) -> Iterator[None]:
        """Closes the job if the block refuses its traces, since `close` would be refused again."""
        try:
            yield
        except JobConflictError:
            self._closed = True
            if self._plan is not None and not self._parts:
                lifecycle.withdraw(self._path, self._plan)
            self._lock.close()
            raise

    def _keep(self, rows: Rows) -> None:
        self._chunks.append(rows)
        self._bytes += sum(len(rows.data(column)) for column in range(rows.width))
        warn_of_unknown_families(rows.site_table.opaque_sites(), self._warned_families)

    def _end_chunk(self) -> None:
        if len(self._packer):
            self._keep(self._packer.finish())

    def _require_all(self, job: Job, _: FolderScan) -> None:
        for part in sorted(set(range(self._parts)) - {entry.part for entry in job.shelves or ()}):
            lost = self._path / shelf_name(job.plan.id, part)
            raise MissingFileError(f"{lost} was removed while its writer was still at work")

    def _begin(self, found: FolderScan, first: str) -> Plan:
        options = {"first": first}
        plan = lifecycle.new_plan(found, "write", self._origin, None, options, self._metadata)
        self._lock.enter_context(lifecycle.running(self._path, plan.id))
        self._plan, self._before = lifecycle.begin(self._path, plan), found
        return self._plan
