"""The job behind every import: each part of a source becomes one shelf."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tracestore.errors import CorruptDatasetError, TraceStoreError
from tracestore.jobs import lifecycle
from tracestore.jobs.engine import Engine, advance
from tracestore.storage import files
from tracestore.storage.folder import Location, local_path
from tracestore.storage.packing import Packer
from tracestore.storage.records import Job, Plan, plan_name
from tracestore.storage.rows import Rows
from tracestore.storage.shelf_writer import RUN_BYTES
from tracestore.trace.trace import Trace

logger = logging.getLogger(__name__)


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


class Total(NamedTuple):
    """How many traces a source claims to have in all. The job finishes only if that is so."""

    traces: int
    stated_in: str


def run_import(
    importer: Importer, destination: Location, engine: Engine, total: Total | None = None
) -> None:
    """Converts a source, or the rest of it. Another source appends."""
    path = local_path(destination)
    found = lifecycle.prepare(path)
    counts, options = importer.counts, {"source": importer.source, **importer.options}
    plan = lifecycle.new_plan(
        found, "import", importer.source, len(counts), options, importer.metadata
    )
    plan = lifecycle.begin(path, plan)
    for job in found.jobs:
        if job.shelves is None and job.plan.kind == "import" and job.plan.id != plan.id:
            logger.warning(
                "%s also holds an unfinished import of other files. If these replace them, drop "
                "it with `tracestore repair %s --abandon %s`",
                *(path, path, job.plan.id),
            )
    parts = found.missing_parts(plan)
    known = None if None in counts else sum(count or 0 for count in counts)
    done = 0 if known is None else known - sum(counts[part] or 0 for part in parts)
    engine.expect(total.traces if total and len(parts) == len(counts) else known, done)
    try:
        lifecycle.write_parts(path, plan, parts, partial(_convert, path, plan, importer), engine)
    except TraceStoreError:
        if engine.executor is None:  # On an executor, other tasks may still publish.
            _withdraw(path, plan)
        raise
    lifecycle.finish(path, plan, parts, vet=partial(_vet, total))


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


def _withdraw(path: Path, plan: Plan) -> None:
    """A job that published nothing leaves no plan to stand in the way of a corrected command."""
    if [entry.name for entry in path.glob(f"{plan.id}*")] == [plan_name(plan.id)]:
        files.remove(path / plan_name(plan.id))


def _vet(total: Total | None, job: Job) -> None:
    count = sum(entry.count for entry in job.shelves or ())
    if total is not None and count != total.traces:
        raise CorruptDatasetError(
            f"{total.stated_in} says that there are {total.traces:,} samples, "
            f"but the files hold {count:,}"
        )
    if not count:
        raise TraceStoreError("the source holds no traces")
