"""The job behind every import: each part of a source becomes one shelf."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from tracestore.errors import TraceStoreError
from tracestore.jobs import lifecycle
from tracestore.jobs.engine import Engine, advance
from tracestore.storage.folder import Location, local_path
from tracestore.storage.packing import Packer
from tracestore.storage.records import Job, Plan
from tracestore.storage.rows import Rows
from tracestore.storage.shelf_writer import RUN_BYTES
from tracestore.trace.trace import Trace


class Importer(Protocol):
    """A source in another format. It is pickled for workers, so it holds no open files."""

    @property
    def source(self) -> str:
        """A digest that tells this source from others, and stays the same when it is moved."""

    @property
    def options(self) -> dict[str, Any]:
        """JSON for all else that decides the traces. It is stored, so it holds no credentials."""

    @property
    def metadata(self) -> dict[str, Any]: ...

    @property
    def counts(self) -> list[int | None]:
        """How many traces each part holds, where that is known beforehand."""

    def read(self, part: int) -> Iterable[Rows]:
        """The part's traces. If it raises, even after the last of them, nothing is published."""


def run_import(importer: Importer, destination: Location, engine: Engine) -> None:
    """Converts a source, or the rest of it. Another source appends."""
    path = local_path(destination)
    found = lifecycle.prepare(path)
    counts, options = importer.counts, {"source": importer.source, **importer.options}
    plan = lifecycle.new_plan(
        found, "import", importer.source, len(counts), options, importer.metadata
    )
    plan = lifecycle.begin(path, plan)
    parts = found.missing_parts(plan)
    total = None if None in counts else sum(count or 0 for count in counts)
    engine.expect(total, 0 if total is None else total - sum(counts[part] or 0 for part in parts))
    lifecycle.write_parts(path, plan, parts, partial(_convert, path, plan, importer), engine)
    lifecycle.finish(path, plan, parts, vet=_require_traces)


def pack_runs(traces: Iterable[tuple[Trace, tuple[int, int, int | None]]]) -> Iterator[Rows]:
    """Packs traces in bounded memory. Each comes with its id, as `Packer.add` takes it."""
    packer = Packer()
    for trace, identity in traces:
        packer.add(trace, *identity)
        if packer.size >= RUN_BYTES:
            yield packer.finish()
    yield packer.finish()


def _convert(path: Path, plan: Plan, importer: Importer, part: int) -> None:
    def runs() -> Iterator[Rows]:
        for rows in importer.read(part):
            yield rows
            advance(rows.count)

    lifecycle.publish_shelf(path, plan, part, runs())


def _require_traces(job: Job) -> None:
    if not any(entry.count for entry in job.shelves or ()):
        raise TraceStoreError("the source holds no traces")
