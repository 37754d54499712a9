"""Checks every byte of a dataset that a reader could be given."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.jobs.draws import DrawDigests, SamplePlan, draws_of
from tracestore.jobs.executors.engine import Engine, advance
from tracestore.jobs.repeats import constants_texts, fixed_in, repeats_text
from tracestore.jobs.shelf_rows import (
    picked,
)
from tracestore.storage.checksummed_json import digest
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.columns import structure_key
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.storage.fs.folder import Folder, Location
from tracestore.storage.fs.opening import open_folder
from tracestore.storage.manifest.records import MANIFEST, Plan, ShelfEntry, shelf_name
from tracestore.storage.manifest.scan import FolderScan, scan_folder
from tracestore.storage.manifest.snapshot import require_dataset
from tracestore.storage.shelf.connections import Connections
from tracestore.storage.shelf.reader import Shelf

logger = logging.getLogger(__name__)


@dataclass
class Findings:
    """What a check of a dataset found.

    Attributes:
        traces, shelves: The numbers of traces and shelves that are sound.
        damaged: What is wrong with each damaged file, by its name.
        unfinished: What each unfinished job lacks or overlaps, by its id.
        repeated: How generated traces repeat one another's draws, by address.
        warnings: What else is suspect in sound traces, though it may be meant.
    """

    traces: int = 0
    shelves: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    unfinished: dict[str, str] = field(default_factory=dict)
    repeated: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.damaged or self.unfinished or self.repeated)


@dataclass(frozen=True)
class _Checked:
    """The result of checking one shelf. `error` is None if the shelf is sound."""

    name: str
    error: str | None = None
    count: int = 0
    #: The first and the last key, if the shelf is in order throughout.
    bounds: tuple[bytes, bytes] | None = None
    sites: frozenset[bytes] = frozenset()
    draws: DrawDigests = field(default_factory=DrawDigests)


def verify(
    location: Location, engine: Engine, storage_options: Mapping[str, Any] | None = None
) -> Findings:
    """Checks a dataset's records and every one of its shelves, and returns what was found."""
    found = scan_folder(open_folder(location, storage_options, fresh=True), thorough=True)
    require_dataset(found)
    if found.finished and found.listing is not None and MANIFEST not in found.listing:
        where = found.folder.location(MANIFEST)
        logger.warning("%s is missing; HTTP needs it, and `tracestore repair` rebuilds it", where)
    return examine(found, engine)


def examine(found: FolderScan, engine: Engine) -> Findings:
    """Checks every shelf of every job in a scanned folder, whether the job is finished or not."""
    problems = {**found.recoverable_errors, **found.damage}
    findings = Findings(damaged={name: str(error) for name, error in problems.items()})
    findings.unfinished.update(found.overlaps)
    entries: list[ShelfEntry] = []
    for job in found.jobs:
        if job.shelves is None:
            findings.unfinished[job.plan.id] = found.describe_unfinished(job.plan)
        if returned := found.returned_parts(job):
            first = found.folder.location(shelf_name(job.plan.id, returned[0]))
            findings.unfinished[job.plan.id] = (
                f"{first} is left out, since its job was accepted without it; "
                "`tracestore repair` takes it back in"
            )
        entries += (entry for entry in job.shelves or () if entry.name not in problems)
        for part in sorted(found.parts.get(job.plan.id, ())):
            name = shelf_name(job.plan.id, part)
            if job.plan.parts is not None and part >= job.plan.parts:
                findings.damaged[name] = f"{found.folder.location(name)} isn't in its job's plan"
            elif (job.shelves is None or part in returned) and found.listing is not None:
                entries.append(ShelfEntry(job.plan.id, part, 0, found.listing[name], ""))

    plans = {job.plan.id: job.plan for job in found.jobs}
    listed = {entry.name for entry in entries if entry.checksum}
    sound: dict[str, _Checked] = {}
    seeds = sum(len(plan.merged) + (plan.kind == "generate") for plan in plans.values())
    draws, sampling = DrawDigests(), SamplePlan.across(sum(entry.count for entry in entries), seeds)

    def note(result: _Checked) -> None:
        if result.error is not None:
            findings.damaged[result.name] = result.error
        elif result.name in listed and not result.sites <= found.sites:
            where = found.folder.location(result.name)
            findings.damaged[result.name] = f"{where} has an address that its job's record lacks"
        else:
            sound[result.name] = replace(result, sites=frozenset())
            draws.update(result.draws)

    engine.expect(None if findings.unfinished else sum(entry.count for entry in entries))
    engine.run(partial(_check, found.folder, plans, sampling), entries, note)
    entries.sort(key=lambda entry: entry.part)  # Returned shelves were added last.
    for job_id in (plan.id for plan in plans.values() if plan.kind == "sort"):
        own = [sound[e.name] for e in entries if e.job == job_id and e.name in sound]
        for name in _out_of_order(own):
            findings.damaged[name] = f"{found.folder.location(name)} breaks the sort order"
            del sound[name]
    findings.damaged = dict(sorted(findings.damaged.items()))
    findings.traces, findings.shelves = sum(each.count for each in sound.values()), len(sound)
    repeats = draws.repeats()
    findings.repeated = dict.fromkeys(repeats, repeats_text(repeats))
    whole = [job for job in found.finished if all(e.name in sound for e in job.shelves or ())]
    simulated = [job for job in whole if job.plan.kind in ("generate", "sort")]
    observations = [fixed_in(found.folder, job) for job in simulated]
    findings.warnings += constants_texts(draws.constant_choices(), observations)
    return findings


def _out_of_order(shelves: list[_Checked]) -> set[str]:
    """Returns the names of the shelves that are out of order.

    If two neighbours overlap, either may be the wrong one, so both are named.
    """
    names = {shelf.name for shelf in shelves if shelf.bounds is None}
    ordered = [(shelf.name, shelf.bounds) for shelf in shelves if shelf.bounds is not None]
    for (before, (_, last)), (after, (first, _)) in itertools.pairwise(ordered):
        if first <= last:
            names |= {before, after}
    return names


def _checked_blocks(shelf: Shelf) -> Iterator[Rows]:
    """Yields a shelf's blocks, and raises CorruptDatasetError for any damage."""
    fences = shelf.fences()
    for number, rows in enumerate(shelf.scan()):
        keys = rows.keys()
        if (keys[1:] < keys[:-1]).any() or (keys[[0, -1]] != fences[number]).any():
            raise CorruptDatasetError(f"{shelf.location}: block {number} is out of order")
        _check_rows(rows)
        advance(rows.count)
        yield rows


def _bounds(shelf: Shelf) -> tuple[bytes, bytes] | None:
    """Returns a shelf's first and last sort key, or None if it isn't sorted throughout."""
    fences = shelf.fences()
    if shelf.order is not None or not len(fences) or (fences[1:, 0] <= fences[:-1, 1]).any():
        return None
    return bytes(fences[0, 0]), bytes(fences[-1, 1])


def _check(
    folder: Folder, plans: dict[str, Plan], sampling: SamplePlan, entry: ShelfEntry
) -> _Checked:
    shelf = Shelf(folder, entry, Connections(1))
    try:
        # A digest, because a NaN among the options isn't equal to itself in a worker.
        if digest(shelf.provenance()[0].options) != digest(plans[entry.job].options):
            raise CorruptDatasetError(f"{shelf.location} was written under another plan")
        blocks = ((rows, sampling.places(rows)) for rows in _checked_blocks(shelf))
        sample = (picked(rows, places) for rows, places in blocks if places)
        draws = draws_of(sample, sampling.variables)
        sites = frozenset(shelf.site_table.texts)
        return _Checked(entry.name, None, shelf.header.count, _bounds(shelf), sites, draws)
    except CorruptDatasetError as error:
        return _Checked(entry.name, str(error))
    finally:
        shelf.close()


def _check_rows(rows: Rows) -> None:
    """Raises unless the columns and the structure keys of some rows agree with their sites."""
    rows.array(columns.WEIGHT, np.float64, rows.count)
    variables = VariableIndex(rows)
    variables.check()
    ids, edges, sites = variables.sites.tolist(), variables.edges.tolist(), rows.site_table.sites
    structures = rows.structures().view(f"V{columns.STRUCTURE_FIELDS.itemsize}").tolist()
    layouts = (tuple(ids[start:stop]) for start, stop in itertools.pairwise(edges))
    for structure, layout in set(zip(structures, layouts)):
        own = [sites[number] for number in layout]
        if structure != structure_key(own) or len({s.address for s in own}) < len(own):
            raise rows.misfit(columns.STRUCTURE)
