"""The job behind every import: each part of a source becomes one shelf."""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tracestore.errors import CorruptDatasetError, JobConflictError, TraceStoreError
from tracestore.jobs import lifecycle
from tracestore.jobs.executors.engine import Engine, advance
from tracestore.storage import checksummed_json
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs import atomic
from tracestore.storage.fs.folder import Location, local_path
from tracestore.storage.manifest.records import Job, Plan, ShelfEntry, plan_name
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.shelf.connections import Connections
from tracestore.storage.shelf.reader import Shelf
from tracestore.storage.shelf.writer import CHUNK_BYTES
from tracestore.trace.trace import Trace

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """The id of a part's first trace, by which a destination is seen to hold the part already.

    Attributes:
        check: Given only for a trace that brings its own id, which says nothing of those after it.
    """

    file: str
    origin: int
    row: int = 0
    check: int | None = None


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

    def start(self, part: int) -> Start | None:
        """None for an empty part."""

    def read(self, part: int) -> Iterable[Rows]:
        """The part's traces. If it raises, even after the last of them, nothing is published."""


class Total(NamedTuple):
    """How many traces a source claims to have in all. The job finishes only if that is so."""

    traces: int
    stated_in: str


def run_import(
    importer: Importer, destination: Location, engine: Engine, total: Total | None = None
) -> None:
    """Converts a source, or the rest of it. Another source appends the parts that are new."""
    path = local_path(destination)
    found = lifecycle.prepare(path)
    starts = [importer.start(part) for part in range(len(importer.counts))]
    if _catch_up(path, found, importer, starts, engine):
        found = lifecycle.prepare(path)
    held = _held_parts(found, importer, starts)
    new = [part for part in range(len(starts)) if part not in held]
    identity = [importer.source, new] if held else importer.source
    marks = [_mark(starts[part]) for part in new]
    options = {"source": importer.source, **importer.options, "starts": marks}
    plan = lifecycle.new_plan(found, "import", identity, len(new), options, importer.metadata)
    _warn_of_others(path, found, plan, sum(held.values()))
    if not new:
        return
    plan, counts = lifecycle.begin(path, plan), [importer.counts[part] for part in new]
    parts = found.missing_parts(plan)
    known = None if None in counts else sum(count or 0 for count in counts)
    done = 0 if known is None else known - sum(counts[part] or 0 for part in parts)
    engine.expect(total.traces if total and len(parts) == len(importer.counts) else known, done)
    try:
        write = partial(_convert, path, plan, importer, dict(enumerate(new)))
        lifecycle.write_parts(path, plan, parts, write, engine)
    except TraceStoreError:
        if engine.executor is None:  # On an executor, other tasks may still publish.
            _withdraw(path, plan)
        raise
    lifecycle.finish(path, plan, parts, vet=partial(_vet, total, sum(held.values())))


def pack_runs(traces: Iterable[tuple[Trace, tuple[int, int, int | None]]]) -> Iterator[Rows]:
    """Packs traces in bounded memory. Each comes with its id, as `Packer.add` takes it."""
    packer = Packer()
    for trace, identity in traces:
        packer.add(trace, *identity)
        if packer.size >= CHUNK_BYTES:
            yield packer.finish()
    yield packer.finish()


def _warn_of_others(path: Path, found: FolderScan, plan: Plan, held: int) -> None:
    if held:
        rest = "the others" if plan.parts else "nothing"
        logger.warning("%s already holds %s of these traces; importing %s", path, f"{held:,}", rest)
    for job in found.jobs:
        if job.shelves is None and job.plan.kind == "import" and job.plan.id != plan.id:
            logger.warning(
                "%s also holds an unfinished import of other files. If these replace them, drop "
                "it with `tracestore repair %s --abandon %s`",
                *(path, path, job.plan.id),
            )


def _mark(start: Start | None) -> str:
    return checksummed_json.digest(start[1:]) if start else ""


def _catch_up(
    path: Path, found: FolderScan, importer: Importer, starts: list[Start | None], engine: Engine
) -> bool:
    """Writes what the imports of this source's earlier states lack, each part under its own job.

    A job stays as it is if the source lacks a part to restore, or any part of an unfinished one.
    """
    ours = {_mark(start): n for n, start in enumerate(starts) if start and start.check is None}
    caught = False
    for job in found.jobs:
        plan, marks = job.plan, job.plan.starts
        if plan.options.get("source") == importer.source or found.is_whole(job) or not marks:
            continue
        parts = found.missing_parts(plan)
        needed = marks if job.shelves is None else [marks[part] for part in parts]
        if needed and all(mark in ours for mark in needed):
            sources = {part: ours[marks[part]] for part in parts}
            engine.expect(None)
            write = partial(_convert, path, plan, importer, sources)
            lifecycle.write_parts(path, plan, parts, write, engine)
            lifecycle.finish(path, plan, parts)
            caught = True
    return caught


def _held_parts(found: FolderScan, importer: Importer, every: list[Start | None]) -> dict[int, int]:
    """The parts to pass over, as when a source has gained files, and how many traces each has.

    Where no other job has any of them, there are none: the source's own job resumes or restores.
    """
    own = lifecycle.job_id("import", importer.source)
    if all(job.plan.id == own for job in found.finished):
        return {}
    entries = (entry for job in found.finished for entry in job.shelves or ())
    shelves: dict[tuple[int, int, int | None], ShelfEntry] = {}
    for entry in entries:
        if entry.count and entry.name not in found.damage:
            origin, row, check = _first_id(found, entry)
            shelves[origin, row, check] = shelves[origin, row, None] = entry
    starts = {part: start for part, start in enumerate(every) if start}
    held = {part: shelves[start[1:]] for part, start in starts.items() if start[1:] in shelves}
    if all(entry.job == own for entry in held.values()):
        return {}
    for part, entry in held.items():
        if starts[part].check is not None or importer.counts[part] not in (None, entry.count):
            raise JobConflictError(
                f"{found.folder.location()} already holds some or all of the traces in "
                f"{starts[part].file}; leave that file out, or import into another folder"
            )
    return {part: entry.count for part, entry in held.items()}


def _first_id(found: FolderScan, entry: ShelfEntry) -> tuple[int, int, int]:
    """Of the trace that was written first."""
    with closing(Shelf(found.folder, entry, Connections(1))) as shelf:
        row = 0 if shelf.order is None else int(shelf.order[0])
        block = bisect_right(shelf.index.ends, row)
        row -= shelf.span(block)[0]
        data = shelf.rows(block, keys_only=True).cut(row, row + 1).data(columns.IDENTITY)
    return columns.IDENTITY_STRUCT.unpack(data)


def _convert(
    path: Path, plan: Plan, importer: Importer, sources: dict[int, int], part: int
) -> None:
    def chunks() -> Iterator[Rows]:
        for rows in importer.read(sources[part]):
            yield rows
            advance(rows.count)

    lifecycle.publish_shelf(path, plan, part, chunks())


def _withdraw(path: Path, plan: Plan) -> None:
    """A job that published nothing leaves no plan to stand in the way of a corrected command."""
    if [entry.name for entry in path.glob(f"{plan.id}*")] == [plan_name(plan.id)]:
        atomic.remove(path / plan_name(plan.id))


def _vet(total: Total | None, held: int, job: Job, _: FolderScan) -> None:
    count = held + sum(entry.count for entry in job.shelves or ())
    if total is not None and count != total.traces:
        raise CorruptDatasetError(
            f"{total.stated_in} says that there are {total.traces:,} samples, "
            f"but the files hold {count:,}"
        )
    if not count:
        raise TraceStoreError("the source holds no traces")
