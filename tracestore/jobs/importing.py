"""The job behind every import: each part of a source becomes one shelf."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from tracestore.errors import CorruptDatasetError, JobConflictError, TraceStoreError
from tracestore.jobs import lifecycle, reimports
from tracestore.jobs.executors.engine import Engine, advance
from tracestore.jobs.reimports import FileMarks
from tracestore.jobs.shelf_rows import (
    open_shelf,
)
from tracestore.storage import checksummed_json
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import row_digests
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import Location, local_path
from tracestore.storage.manifest.records import Job, Plan, ShelfEntry
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.manifest.snapshot import published_part
from tracestore.storage.shelf.writer import CHUNK_BYTES
from tracestore.trace.site import TAG
from tracestore.trace.trace import Trace

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    """The id of a part's first trace, which shows whether a destination holds the part already.

    Attributes:
        file: The location of the part's file, for messages.
        origin, row: The first two fields of the id.
        check: The third field, given only if the trace brings an id of its own. Such an id says
            nothing about the traces after it.
    """

    file: str
    origin: int
    row: int = 0
    check: int | None = None


class Importer(Protocol):
    """A source in another format, divided into parts. It is pickled for workers, so it must hold no
    open files."""

    @property
    def source(self) -> str:
        """A digest that tells this source from others, and stays the same when it is moved."""

    @property
    def options(self) -> dict[str, Any]:
        """The options that decide the traces, as JSON. They are stored, so they must hold no
        credentials."""

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that the dataset gets from the source."""

    @property
    def counts(self) -> list[int | None]:
        """The number of traces in each part, or None where that isn't known beforehand."""

    def start(self, part: int) -> Start | None:
        """Returns the id of a part's first trace, or None for an empty part."""

    def read(self, part: int) -> Iterable[Rows]:
        """Yields a part's traces. If it raises, even after the last one, nothing is published."""


@runtime_checkable
class FileImporter(Importer, Protocol):
    """An importer of files that may have grown or changed since they were last imported."""

    def name(self, part: int) -> str:
        """Returns the name of a part's file, without its folder."""

    def checksum(self, part: int) -> str:
        """Returns a digest of a part's whole file, or empty text if only the ids of its traces
        identify it."""

    def head(self, part: int, count: int) -> Rows:
        """Returns up to `count` of a part's first traces."""


class _RemainingSource:
    """A source without the traces that came from earlier versions of its files.

    Args:
        skipped: For each part that remains, how many of its first traces are left out.
    """

    def __init__(self, whole: Importer, skipped: dict[int, int]) -> None:
        self._whole, self._parts = whole, list(skipped.items())
        self.source = checksummed_json.digest([whole.source, self._parts])
        self.options, self.metadata = whole.options, whole.metadata
        counts = [(whole.counts[part], count) for part, count in self._parts]
        self.counts = [None if own is None else own - count for own, count in counts]

    def start(self, part: int) -> Start | None:
        part, count = self._parts[part]
        start = self._whole.start(part)
        return start and start._replace(row=start.row + count)

    def read(self, part: int) -> Iterator[Rows]:
        part, count = self._parts[part]
        for rows in self._whole.read(part):
            if count < rows.count:
                yield rows.cut(count, rows.count)
            count = max(count - rows.count, 0)


class Total(NamedTuple):
    """The number of traces that a source claims to have, and the file that says so. The job
    finishes only if the number is right."""

    traces: int
    stated_in: str


def run_import(
    importer: Importer, destination: Location, engine: Engine, total: Total | None = None
) -> None:
    """Imports the traces of a source that the destination doesn't hold yet."""
    path = local_path(destination)
    found = lifecycle.prepare(path)
    starts = [importer.start(part) for part in range(len(importer.counts))]
    files: list[str] = []
    if isinstance(importer, FileImporter):
        files = [str(_file_marks(importer, part, start)) for part, start in enumerate(starts)]
        _require_unchanged(found, importer, starts)
    skipped, earlier = _count_held(found, importer, starts)
    if earlier:
        importer, files = _RemainingSource(importer, skipped), [files[part] for part in skipped]
        starts = [importer.start(part) for part in range(len(skipped))]
    if _finish_earlier_jobs(path, found, importer, starts, engine):
        found = lifecycle.prepare(path)
    held = _held_parts(found, importer, starts)
    new = [part for part in range(len(starts)) if part not in held]
    identity = [importer.source, new] if held else importer.source
    marks = [_digest(starts[part]) for part in new]
    options = {"source": importer.source, **importer.options, "starts": marks}
    begun = found.job(lifecycle.job_id("import", identity))
    if files := begun.plan.listed("files") if begun else files and [files[part] for part in new]:
        options["files"] = files
    plan = lifecycle.new_plan(found, "import", identity, len(new), options, importer.metadata)
    earlier += sum(held.values())
    _warn_of_others(path, found, plan, earlier)
    if not new:
        return
    plan, counts = lifecycle.begin(path, plan), [importer.counts[part] for part in new]
    parts = found.missing_parts(plan)
    known = None if None in counts else sum(count or 0 for count in counts)
    done = 0 if known is None else known - sum(counts[part] or 0 for part in parts)
    engine.expect(total.traces if total and not earlier and len(parts) == len(new) else known, done)
    try:
        write = partial(_write_shelf, path, plan, importer, dict(enumerate(new)))
        lifecycle.write_parts(path, plan, parts, write, engine)
    except TraceStoreError:
        if engine.executor is None:  # On an executor, other tasks may still publish.
            lifecycle.withdraw(path, plan)
        raise
    lifecycle.finish(path, plan, parts, check=partial(_check_total, total, earlier))


def pack_runs(traces: Iterable[tuple[Trace, tuple[int, int, int | None]]]) -> Iterator[Rows]:
    """Packs traces in bounded memory. Each comes with its id, as `Packer.add` takes it."""
    packer = Packer()
    for trace, identity in traces:
        packer.add(trace, *identity)
        if packer.size >= CHUNK_BYTES:
            yield packer.finish()
    yield packer.finish()


def _warn_of_others(path: Path, found: FolderScan, plan: Plan, held: int) -> None:
    """Logs how many traces the destination holds already, and any other unfinished import."""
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


def _digest(start: Start | None) -> str:
    """Returns the digest under which a plan lists a part's first id, or empty text."""
    return checksummed_json.digest(start[1:]) if start else ""


def _file_marks(importer: FileImporter, part: int, start: Start | None) -> FileMarks:
    name, location = map(checksummed_json.digest, (importer.name(part), start and start.file))
    return FileMarks(name[:8], location[:12], importer.checksum(part))


def _stored_marks(plan: Plan, part: int) -> FileMarks:
    files = plan.options.get("files")
    return FileMarks.parse(
        str(files[part]) if isinstance(files, list) and part < len(files) else ""
    )


def _require_unchanged(
    found: FolderScan, importer: FileImporter, starts: list[Start | None]
) -> None:
    """Refuses a file that has the ids of a stored shelf and other traces."""
    ours = {_digest(start): n for n, start in enumerate(starts) if start and importer.checksum(n)}
    for job in found.jobs:
        if ours.keys().isdisjoint(marks := job.plan.starts):
            continue
        if job.shelves is None and "files" not in job.plan.options:
            continue  # An earlier release may have decoded the same bytes in another way.
        for entry in job.shelves or published_part(found, job)[0].shelves or ():
            part = ours.get(marks[entry.part])
            if part is None or entry.name in found.damage or not (start := starts[part]):
                continue
            if _stored_marks(job.plan, entry.part).checksum != importer.checksum(part):
                old = reimports.Imported(found, entry, FileMarks()).digests
                if not np.array_equal(old, reimports.Digests.of(importer.read(part))):
                    raise reimports.changed(found.folder.location(), start.file)


def _count_held(
    found: FolderScan, importer: Importer, every: list[Start | None]
) -> tuple[dict[int, int], int]:
    """Finds the traces that the destination has from earlier versions of the source's files.

    Returns:
        For each part that has new traces, how many of its first traces are held already. Then the
        number of held traces in all.
    """
    skipped = dict.fromkeys(range(len(every)), 0)
    if found.job(lifecycle.job_id("import", importer.source)):
        return skipped, 0
    known = {mark for job in found.jobs for mark in job.plan.starts}
    starts = {part: start for part, start in enumerate(every) if start}
    parts = defaultdict[int, list[int]](list)
    for part, start in starts.items():
        if start.check is None:
            parts[start.origin].append(part)

    new = [own for own in parts.values() if _digest(starts[own[0]]) not in known]
    files = partial(_open_files, importer, starts, new)
    reimports.refuse_snapshots(_open_files(importer, starts, _beginning_alike(importer, new)))
    if not found.finished:
        return skipped, 0
    if ids := {start[1:]: start.file for start in starts.values() if _digest(start) not in known}:
        reimports.refuse_sorted(found, ids, files())
    total, earlier = 0, None
    for file in files():
        earlier = earlier or reimports.EarlierImports(
            found.folder.location(), _imported_shelves(found)
        )
        held, whole = earlier.count_held(file)
        first = starts[parts[file.origin][0]]._replace(row=held)
        if not whole and file.origin in earlier.first_rows and _digest(first) not in known:
            # Its last rows are stored, and some of those before them have been lost.
            raise reimports.changed(found.folder.location(), file.where)
        total += held
        for part in parts[file.origin]:
            skipped[part], count = max(held - starts[part].row, 0), importer.counts[part]
            if whole or (count is not None and skipped[part] >= count):
                del skipped[part]
    return skipped, total


def _open_files(
    importer: Importer, starts: dict[int, Start], files: list[list[int]]
) -> Iterator[reimports.Incoming]:
    """Yields files for comparison, each of which is given as the numbers of its parts."""
    if isinstance(importer, FileImporter):
        for parts in files:
            start, head = starts[parts[0]], importer.head(parts[0], reimports.HEAD)
            marks = _file_marks(importer, parts[0], start)
            read = partial(_read_parts, importer, parts)
            yield reimports.Incoming(start.file, marks, start.origin, head, read)


def _beginning_alike(importer: Importer, files: list[list[int]]) -> list[list[int]]:
    """Returns the files whose first trace has the same values as another file's first trace."""
    if len(files) < 2 or not isinstance(importer, FileImporter):
        return []
    by_first = defaultdict[int, list[list[int]]](list)
    for parts in files:
        first = importer.head(parts[0], 1)
        if any(first.site_table.sites[number].kind != TAG for number in first.site_ids()):
            by_first[row_digests(first).item()].append(parts)
    return [parts for alike in by_first.values() if len(alike) > 1 for parts in alike]


def _read_parts(importer: Importer, parts: list[int]) -> Iterator[Rows]:
    return (rows for part in parts for rows in importer.read(part))


def _imported_shelves(found: FolderScan) -> Iterator[reimports.Imported]:
    for job in (job for job in found.finished if job.plan.kind == "import"):
        for entry in job.shelves or ():
            if entry.count and entry.name not in found.damage:
                yield reimports.Imported(found, entry, _stored_marks(job.plan, entry.part))


def _finish_earlier_jobs(
    path: Path, found: FolderScan, importer: Importer, starts: list[Start | None], engine: Engine
) -> bool:
    """Writes the shelves that imports of earlier versions of this source lack, each under its own
    job. Says whether there were any.

    A job stays as it is if the source lacks a part to restore, or any part of an unfinished one.
    """
    ours = {_digest(start): n for n, start in enumerate(starts) if start and start.check is None}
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
            write = partial(_write_shelf, path, plan, importer, sources)
            lifecycle.write_parts(path, plan, parts, write, engine)
            lifecycle.finish(path, plan, parts)
            caught = True
    return caught


def _held_parts(found: FolderScan, importer: Importer, every: list[Start | None]) -> dict[int, int]:
    """Returns the parts that other jobs have imported already, with the number of traces in each.

    That happens when a source has gained files. If only the source's own job has any parts, the
    result is empty, since that job resumes or restores them.
    """
    own = lifecycle.job_id("import", importer.source)
    if all(job.plan.id == own for job in found.finished):
        return {}
    shelves: dict[str, ShelfEntry] = {}
    compared = isinstance(importer, FileImporter) and all(s.check is None for s in every if s)
    for job in found.finished:
        # These files were compared by their traces, so the plan can be trusted and no shelf opened.
        marks = job.plan.starts if compared else []
        for entry in job.shelves or ():
            if not entry.count or entry.name in found.damage:
                continue
            if marks:
                shelves[marks[entry.part]] = entry
            else:
                first = Start("", *_first_id(found, entry))
                shelves[_digest(first)] = shelves[_digest(first._replace(check=None))] = entry
    starts = {part: start for part, start in enumerate(every) if start}
    held = {
        part: shelves[_digest(each)] for part, each in starts.items() if _digest(each) in shelves
    }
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
    """Returns the id of the trace that was written first to a shelf."""
    with open_shelf(found.folder, entry) as shelf:
        data = shelf.first_written(keys_only=True).data(columns.IDENTITY)
    return columns.IDENTITY_STRUCT.unpack(data)


def _write_shelf(
    path: Path, plan: Plan, importer: Importer, sources: dict[int, int], part: int
) -> None:
    def chunks() -> Iterator[Rows]:
        for rows in importer.read(sources[part]):
            yield rows
            advance(rows.count)

    lifecycle.publish_shelf(path, plan, part, chunks())


def _check_total(total: Total | None, held: int, job: Job, _: FolderScan) -> None:
    """Raises if an import has no traces, or not as many as its source claims."""
    count = held + sum(entry.count for entry in job.shelves or ())
    if total is not None and count != total.traces:
        raise CorruptDatasetError(
            f"{total.stated_in} says that there are {total.traces:,} samples, "
            f"but the files hold {count:,}"
        )
    if not count:
        raise TraceStoreError("the source holds no traces")
