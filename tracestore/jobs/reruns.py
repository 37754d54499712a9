"""Recognizes the traces that a TraceWriter was given before, as when its script runs again.

A writer's plan has the digest of its first trace. If a later writer begins with the same trace, its
traces are compared with the stored ones in order, and only those that go beyond them are new.
If it has that trace further on, and many others of the same job, it is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import numpy as np

from tracestore.errors import CorruptDatasetError, JobConflictError
from tracestore.jobs import lifecycle
from tracestore.jobs.resemblance import COMMON_ROWS, EVIDENCE
from tracestore.jobs.shelf_rows import (
    open_shelf,
)
from tracestore.storage.columnar.digests import CONTENT, are_continuous, first_words, row_digests
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import LocalFolder
from tracestore.storage.manifest.records import Job, ShelfEntry
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.manifest.snapshot import Snapshot, published_part
from tracestore.storage.store import Store

_READ_BYTES, _COMPARED, _MOST_SUSPECTS = 4 << 20, 1024, 64


def first_digest(rows: Rows) -> str:
    """Returns the first word and the digest of the first trace, as 24 hex digits."""
    first = rows.cut(0, 1)
    return f"{int(first_words(first)[0]):08x}{int(row_digests(first)[0]):016x}"


def jobs_beginning_with(found: FolderScan, digest: str) -> list[Job]:
    """Returns the writers' jobs whose first trace has this digest."""
    firsts = _firsts(found)
    return (
        [job for job, own in zip(found.jobs, firsts) if own == digest] if digest in firsts else []
    )


def refuse_reordered(found: FolderScan, chunks: list[Rows]) -> None:
    """Raises if new traces include those of an earlier writer, though not at their start."""
    words = np.frombuffer(bytes.fromhex("".join(_firsts(found))), ">u4")[::3]
    if not len(words):
        return
    suspects = set()
    for rows in chunks:
        own = first_words(rows)
        for at in np.flatnonzero(np.isin(own, words))[:_MOST_SUSPECTS].tolist():
            suspects.add(first_digest(rows.cut(at, at + 1)))
    for job in (job for first in suspects for job in jobs_beginning_with(found, first)):
        with closing(store := _StoredTraces(found, job).store):
            stored = store.read(store.positions(list(range(min(store.count, _COMPARED)))))
        digests = row_digests(stored)
        shared = np.isin(digests, np.concatenate([row_digests(rows) for rows in chunks]))
        enough = len(np.unique(digests[shared])) >= min(COMMON_ROWS, stored.count) > 0
        if enough and are_continuous(stored.take(np.flatnonzero(shared))):
            raise JobConflictError(
                f"these traces include those that the job {job.plan.id} stored in "
                f"{store.location}, but in another order. Add only the new ones, give them in the "
                "earlier order, or write to an empty folder"
            )


def refuse_sorted_copies(found: FolderScan, first: Rows) -> None:
    """Raises if a sort in the folder holds a writer's job that began with the same trace. The sort
    has lost the order in which the rest would be compared."""
    sorts = [plan for plan in found.derived if plan.kind == "sort"]
    location = found.folder.location()
    firsts = {each.options.get("first") for plan in sorts for each in plan.sources(location)}
    if firsts and first_digest(first) in firsts and are_continuous(first.cut(0, 1)):
        raise JobConflictError(
            f"a sort in {location} already holds a job that began with the same trace; "
            "write to the unsorted dataset, and sort it again"
        )


def _firsts(found: FolderScan) -> list[str]:
    """Returns the digest of each job's first trace, or empty text if it is no writer's job."""
    firsts = [job.first for job in found.jobs]
    if None not in firsts:
        return cast(list[str], firsts)
    return [_read_first(found, job) if own is None else own for job, own in zip(found.jobs, firsts)]


def _read_first(found: FolderScan, job: Job) -> str:
    with suppress(CorruptDatasetError):
        for entry in (job.shelves or published_part(found, job)[0].shelves or ())[:1]:
            return _first_in(found.folder.location(), entry)
    return ""


@lru_cache(maxsize=1 << 14)
def _first_in(path: str, entry: ShelfEntry) -> str:
    with open_shelf(LocalFolder(path), entry) as shelf:
        return first_digest(shelf.first_written())


class Rerun:
    """Follows a writer's traces through the jobs that hold them already.

    Attributes:
        skipped: How many traces were found in the dataset.
        metadata: The metadata of the jobs that hold those traces.
    """

    def __init__(self, path: Path) -> None:
        self._path, self.skipped = path, 0
        self.metadata: dict[str, Any] = {}
        self._stored: _StoredTraces | None = None

    def count_stored(self, rows: Rows) -> int:
        """Takes the writer's next traces, and returns how many of the first are stored already."""
        count = 0
        while count < rows.count:
            rest = rows.cut(count, rows.count)
            if (stored := self._stored or self._find(rest)) is None:
                break
            same = stored.count_same(rest)
            if same < min(rest.count, stored.store.count - stored.done):
                if stored.done + same < COMMON_ROWS:  # So short a common start is no rerun.
                    self._stored = None
                    break
                raise stored.conflict(f"but differ from trace {stored.done + same:,} on")
            if not stored.has_same_content(rest.cut(0, same)):
                raise stored.conflict("but have other tags or weights")
            stored.done, self.skipped, count = stored.done + same, self.skipped + same, count + same
            self._stored = stored if stored.done < stored.store.count else None
            self.metadata |= stored.job.plan.metadata
            if self._stored is None and stored.job.shelves is None:
                self._take_over(stored.job)
        return count

    def _find(self, rows: Rows) -> _StoredTraces | None:
        """Returns the stored job that begins with these traces, unless that may be a
        coincidence."""
        if not (self.skipped or _is_distinctive(rows)):
            return None
        found = lifecycle.prepare(self._path)
        jobs = [_StoredTraces(found, job) for job in jobs_beginning_with(found, first_digest(rows))]
        for empty in (each.job for each in jobs if not each.store.count):
            with lifecycle.running(self._path, empty.plan.id) as is_over:
                if is_over:  # Its writer was killed before it published anything.
                    lifecycle.withdraw(self._path, empty.plan)
        matches = [(each.count_same(rows), each) for each in jobs if each.store.count]
        same, stored = max(matches, key=lambda match: match[0], default=(0, None))
        if stored is None or same < min(COMMON_ROWS, rows.count, stored.store.count):
            return None
        return stored if self.skipped or _is_distinctive(rows.cut(0, same)) else None

    def _take_over(self, job: Job) -> None:
        """Finishes an interrupted job, since this writer brings the traces that it lacks."""
        with lifecycle.running(self._path, job.plan.id) as is_over:
            if not is_over:
                raise JobConflictError(
                    f"another TraceWriter is storing the same traces in {self._path}, as the job "
                    f"{job.plan.id}; let one process write them"
                )
            lifecycle.finish(self._path, job.plan, as_it_is=True)


class _StoredTraces:
    """The traces of one writer's job. The first `done` of them have been compared."""

    def __init__(self, found: FolderScan, job: Job) -> None:
        whole, sites = (job, found.sites) if job.shelves is not None else published_part(found, job)
        self.job, self.done = job, 0
        self.store = Store([Snapshot(found.folder, (whole,), frozenset(sites))], 1)

    def count_same(self, rows: Rows) -> int:
        """Returns for how many traces in a row the choices and observations are the stored ones."""
        for start, given, stored in self._pairs(rows):
            if not (same := row_digests(given) == row_digests(stored)).all():
                return start + int(same.argmin())
        return min(rows.count, self.store.count - self.done)

    def has_same_content(self, rows: Rows) -> bool:
        """Says whether traces also have the tags and weights of the stored ones."""
        pairs = (
            (row_digests(a, CONTENT), row_digests(b, CONTENT)) for _, a, b in self._pairs(rows)
        )
        return all((given == stored).all() for given, stored in pairs)

    def conflict(self, how: str) -> JobConflictError:
        return JobConflictError(
            f"these traces begin with those that the job {self.job.plan.id} stored in "
            f"{self.store.location}, {how}. To keep two versions apart, write to another folder"
        )

    def _pairs(self, rows: Rows) -> Iterator[tuple[int, Rows, Rows]]:
        """Yields growing slices of some traces, each after its offset and before the stored traces
        in the same places."""
        count, start = min(rows.count, self.store.count - self.done), 0
        longest = max(_READ_BYTES * rows.count // max(int(rows.row_bytes().sum()), 1), 1)
        with closing(self.store):
            while start < count:
                stop = min(start + min(max(start * 8, COMMON_ROWS), longest), count)
                indices = list(range(self.done + start, self.done + stop))
                yield start, rows.cut(start, stop), self.store.read(self.store.positions(indices))
                start = stop


def _is_distinctive(rows: Rows) -> bool:
    """Says whether a simulator would hardly make these very traces twice by chance."""
    if are_continuous(rows):
        return True
    counts = np.unique(row_digests(rows), return_counts=True)[1]
    return bool(counts @ np.log(rows.count / counts) > EVIDENCE)
