"""Writing traces that were made elsewhere."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from tracestore.arguments import whole_number
from tracestore.errors import MissingFileError
from tracestore.jobs import lifecycle
from tracestore.jobs.arrays import Arrays
from tracestore.simulate.simulator import warn_of_unknown_families
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import Location, local_path
from tracestore.storage.manifest.records import Job, Plan, shelf_name
from tracestore.storage.shelf.writer import CHUNK_BYTES
from tracestore.trace.trace import Trace


class TraceWriter:
    """Appends traces to a dataset, which is made if need be. Use it as a context manager.

    Readers see the traces once the writer is closed. If the block raises, what was added is still
    published, but as an unfinished job, which `tracestore repair --accept` keeps. After an OSError
    the writer can go on: it still holds the `len(writer)` traces that it has taken.

    Args:
        num_traces_per_file: A shelf is published at this many traces, or sooner at 64 MB.
        metadata: JSON that readers find in `dataset.metadata`.
    """

    def __init__(
        self,
        path: Location,
        *,
        num_traces_per_file: int = 100_000,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self._path = local_path(path)
        self._file_size = whole_number("num_traces_per_file", num_traces_per_file)
        self._metadata = lifecycle.plain(metadata)
        lifecycle.prepare(self._path)
        self._origin = secrets.randbits(64)
        self._plan: Plan | None = None
        self._packer = Packer()
        self._chunks: list[Rows] = []
        self._bytes = self._added = self._published = self._parts = 0
        self._told: set[str] = set()
        self._closed = False

    def __enter__(self) -> TraceWriter:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        elif not self._closed:
            self._closed = True
            self._publish()

    def __len__(self) -> int:
        return self._added

    def add(self, trace: Trace) -> None:
        """Adds one trace, which gets a new id. One that is refused leaves the writer usable."""
        self._require_open()
        if not isinstance(trace, Trace):
            raise TypeError(f"expected a Trace, not a {type(trace).__name__}")
        self._packer.add(trace, self._origin, self._added)
        self._grown(1)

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

        They may be tensors or numpy arrays. Arrays on disk, such as h5py's, are read in pieces.

        Args:
            distributions: For some of the latents, the prior that all their rows share, or a batch
                of priors whose first dimension counts the rows.
        """
        self._require_open()
        arrays = Arrays(
            latents or {}, observed or {}, tags or {}, distributions or {}, log_importance_weights
        )
        self._end_chunk()
        for rows in arrays.chunks(self._origin, self._added):
            while rows.count:
                room = min(max(self._file_size - self._added + self._published, 1), rows.count)
                self._keep(rows.cut(0, room))
                rows = rows.cut(room, rows.count)
                self._grown(room)

    def flush(self) -> None:
        """Writes what was added so far to a shelf, where it survives if the process is killed.

        The job stays unfinished until `close`, so `allow_incomplete=True` reads those traces.
        """
        self._require_open()
        self._publish()

    def close(self) -> None:
        """Publishes the rest and finishes the job. If the disk is full, it can be called again."""
        if not self._closed:
            self._publish()
            if self._plan is not None:
                lifecycle.finish(self._path, self._plan, vet=self._require_all)
            self._closed = True

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("this TraceWriter is closed")

    def _grown(self, traces: int) -> None:
        self._added += traces
        self._begin()  # Now, so that after a crash the dataset is seen to be unfinished.
        waiting = self._added - self._published
        if waiting >= self._file_size or self._bytes + self._packer.size >= CHUNK_BYTES:
            self._publish()

    def _keep(self, rows: Rows) -> None:
        self._chunks.append(rows)
        self._bytes += sum(len(rows.data(column)) for column in range(rows.width))
        warn_of_unknown_families(rows.site_table.opaque_sites(), self._told)

    def _end_chunk(self) -> None:
        if len(self._packer):
            self._keep(self._packer.finish())

    def _publish(self) -> None:
        self._end_chunk()
        if self._chunks:
            plan = self._begin()
            try:
                lifecycle.publish_shelf(self._path, plan, self._parts, self._chunks)
            finally:
                # An error may come after the shelf is in place, and a name is written only once.
                if (self._path / shelf_name(plan.id, self._parts)).exists():
                    self._chunks, self._bytes = [], 0
                    self._parts, self._published = self._parts + 1, self._added

    def _require_all(self, job: Job) -> None:
        for part in sorted(set(range(self._parts)) - {entry.part for entry in job.shelves or ()}):
            lost = self._path / shelf_name(job.plan.id, part)
            raise MissingFileError(f"{lost} was removed while its writer was still at work")

    def _begin(self) -> Plan:
        if self._plan is None:
            found = lifecycle.prepare(self._path)
            plan = lifecycle.new_plan(found, "write", self._origin, None, {}, self._metadata)
            self._plan = lifecycle.begin(self._path, plan)
        return self._plan
