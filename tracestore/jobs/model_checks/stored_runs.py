"""Finds the stored runs that a new job's model should agree with, and reads samples of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.jobs.model_checks.outcomes import Quantity, RunOutcome, outcomes_of
from tracestore.jobs.shelf_rows import (
    ids_of,
    places_on_disk,
    read_places,
    with_used_sites,
)
from tracestore.simulate.model.identity import Call
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import Folder
from tracestore.storage.manifest.records import Job, shelf_name
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.shelf.reader import Shelf

_SHELVES, _LARGEST_GROUP, _LARGEST_CALL = 8, 64, 512


@dataclass(frozen=True)
class StoredRuns:
    """The traces that one `generate` job made, in its own shelves or in those of a sort.

    Attributes:
        options: The options of the job that made the traces.
        job: The id of the job that holds them.
        sizes: The size in bytes of a few of that job's shelves, by part. Only those are read.
        failed: The numbers of the traces that were drawn again, as far as the job's record says.
    """

    options: Mapping[str, Any]
    folder: Folder
    job: str
    sizes: Mapping[int, int]
    failed: frozenset[int]
    is_sorted: bool

    @property
    def seeding(self) -> int:
        """The version of the seeding. A sort whose plan doesn't record it counts as version 2."""
        return self.options.get("seeding", 2 if self.is_sorted else 1)

    @property
    def vectorize(self) -> int | None:
        return self.options.get("vectorize")

    def is_inflated(self) -> bool:
        """Says whether the prior was inflated. An older sort doesn't say, but its weights do."""
        if "prior_inflation" in self.options:
            return self.options["prior_inflation"] is True
        runs = islice((each for group in self.groups() for each in group.values()), _LARGEST_GROUP)
        return any(each.numbers[Quantity("weight")].any() for each in runs)

    def first(self) -> dict[int, RunOutcome]:
        """Returns an unsorted job's first trace by its number, or nothing if that is lost."""
        if 0 in self.sizes:
            with suppress(CorruptDatasetError), closing(self._open(0)) as shelf:
                return outcomes_of(with_used_sites(shelf.first_written()))
        return {}

    def groups(self) -> Iterator[dict[int, RunOutcome]]:
        """Yields samples of growing size, taking the shelves in turn. Each has runs by number."""
        samples = (self._groups(part) for part in reversed(list(self.sizes)))
        return (group for groups in zip_longest(*samples) for group in groups if group)

    def _groups(self, part: int) -> Iterator[dict[int, RunOutcome]]:
        origin, call = int(self.options["origin"], 16), self.vectorize or 1
        # Reporting damage is left to readers and to `verify`.
        with suppress(CorruptDatasetError), closing(self._open(part)) as shelf:
            failed = self.failed | {
                each.trace for each in shelf.provenance()[1] if each.seed == self.options["seed"]
            }
            for places in self._places(shelf, call):
                rows = Rows.join(list(read_places(shelf, places)))
                ids = ids_of(rows)
                calls = ids["row"] - ids["row"] % np.uint64(call)
                own = (ids["origin"] == origin) & ~np.isin(calls, list(failed))
                if self.is_sorted:
                    own &= ~self._were_first_in_shelf(calls)
                yield outcomes_of(with_used_sites(rows.take(np.flatnonzero(own))))

    def _places(self, shelf: Shelf, call: int) -> Iterator[np.ndarray]:
        """Yields the rows on disk of each sample. One from a vectorized job is within one call.

        A model that sets itself up in its first run draws other numbers in that run. So a shelf's
        first run is left out, unless the shelf has no other.
        """
        count, size = shelf.header.count, 1
        if self.is_sorted:
            places = np.random.default_rng(shelf.entry.part).permutation(count)
        else:
            places = places_on_disk(shelf, np.arange(count))
            places = places[call:] if count > call else places
        while len(places):
            size = call if call > 1 and not self.is_sorted else size
            yield places[: min(size, _LARGEST_CALL)]
            places, size = places[size:], 1 if call > 1 else min(4 * size, _LARGEST_GROUP)

    def _were_first_in_shelf(self, calls: np.ndarray) -> np.ndarray:
        """Says of each run whether it was the first of several in a shelf, before the sort."""
        per_file = self.options.get("num_traces_per_file") or 2**62
        places = (calls.astype(np.int64) - self.options.get("start", 0)) % per_file
        return (places == 0) & (per_file > (self.vectorize or 1))

    def _open(self, part: int) -> Shelf:
        return Shelf.unlisted(self.folder, self.job, part, self.sizes[part])


def comparable_runs(
    found: FolderScan, call: Call, arguments: str, recipe: Mapping[str, Any]
) -> list[StoredRuns]:
    """Returns the stored runs that a call is compared with, oldest first.

    Those are the runs of its seed. For a new seed they are the runs that had the same arguments,
    since other arguments or a proposal ask for other traces.

    Args:
        arguments: The digest of the call's arguments, with their defaults.
    """
    every, seed = [each for job in found.jobs for each in _generated(found, job)], recipe["seed"]
    if own := [each for each in every if each.options["seed"] == seed and not each.is_sorted]:
        return _representative(found, own)
    spellings = call.spellings()
    given = {text.partition("(")[2] for text in spellings}
    alike = [
        each
        for each in every
        if not (recipe["proposal"] or each.options.get("proposal"))
        and (
            each.options.get("arguments") == arguments
            or each.options["model"].partition("(")[2] in given
        )
    ]
    is_vectorized = bool(recipe["vectorize"])
    alike = [
        each for each in alike if bool(each.options.get("vectorize")) == is_vectorized
    ] or alike
    return _representative(
        found, [each for each in alike if each.options["model"] in spellings] or alike
    )


def runs_of(found: FolderScan, job: Job) -> list[StoredRuns]:
    """Returns the generated runs in a job's shelves: its own, or those of a sort's sources."""
    return [_runs(found, each) for each in _generated(found, job)]


class _Generated(NamedTuple):
    """The options of a `generate` job, and the job that holds its traces."""

    options: Mapping[str, Any]
    holder: Job
    is_sorted: bool


def _generated(found: FolderScan, job: Job) -> Iterator[_Generated]:
    """Yields the jobs whose runs a job holds. A map has changed them, so it holds none."""
    if job.plan.is_mapped or not found.parts.get(job.plan.id):
        return
    plans = job.plan.sources(found.folder.location()) if job.plan.is_derived else [job.plan]
    for plan in plans:
        if plan.kind == "generate" and "origin" in (options := plan.shown):
            yield _Generated(options, job, plan is not job.plan)


def _representative(found: FolderScan, jobs: list[_Generated]) -> list[StoredRuns]:
    """Returns the runs of the oldest job, and of the latest for each version of the code."""
    latest = {each.options.get("code"): place for place, each in enumerate(jobs)}
    return [_runs(found, jobs[place]) for place in sorted({0, *latest.values()})] if jobs else []


def _runs(found: FolderScan, generated: _Generated) -> StoredRuns:
    options, job, is_sorted = generated
    parts = sorted(found.parts[job.plan.id])
    chosen = (parts[n * (len(parts) - 1) // (_SHELVES - 1)] for n in range(_SHELVES))
    sizes = {part: (found.listing or {})[shelf_name(job.plan.id, part)] for part in chosen}
    failed = frozenset(f.trace for f in job.failures if f.seed == options["seed"])
    return StoredRuns(options, found.folder, job.plan.id, sizes, failed, is_sorted)
