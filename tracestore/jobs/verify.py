"""Checking every byte of a dataset that a reader could be given."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tracestore.errors import CorruptDatasetError
from tracestore.jobs.engine import Engine, advance
from tracestore.storage import columns
from tracestore.storage.connections import Connections
from tracestore.storage.folder import Folder, Location, open_folder
from tracestore.storage.packing import structure_key
from tracestore.storage.records import ShelfEntry
from tracestore.storage.rows import Rows
from tracestore.storage.shelf import Shelf
from tracestore.storage.snapshot import require_dataset
from tracestore.storage.survey import Survey, survey
from tracestore.storage.unpacking import Variables


@dataclass
class Findings:
    """
    Attributes:
        traces, shelves: What was found sound.
        damaged: By file name, what is wrong with it.
        unfinished: By job id, what the job lacks.
    """

    traces: int = 0
    shelves: int = 0
    damaged: dict[str, str] = field(default_factory=dict)
    unfinished: dict[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.damaged and not self.unfinished


@dataclass(frozen=True)
class _Checked:
    name: str
    error: str | None = None
    count: int = 0
    #: The first and the last key, if the shelf is in order throughout.
    bounds: tuple[bytes, bytes] | None = None


def verify(
    location: Location, engine: Engine, storage_options: Mapping[str, Any] | None = None
) -> Findings:
    found = survey(open_folder(location, storage_options, fresh=True), thorough=True)
    require_dataset(found)
    return examine(found, engine)


def examine(found: Survey, engine: Engine) -> Findings:
    """Reads every shelf of every job, finished or not."""
    problems = {**found.blemishes, **found.damage}
    findings = Findings(damaged={name: str(error) for name, error in problems.items()})
    entries: list[ShelfEntry] = []
    for job in found.jobs:
        job_id = job.plan.id
        if job.shelves is None:
            findings.unfinished[job_id] = found.describe_unfinished(job.plan)
            entries += (ShelfEntry(job_id, n, 0, 0, "") for n in sorted(found.parts[job_id]))
        entries += (entry for entry in job.shelves or () if entry.name not in problems)
    checked: dict[str, _Checked] = {}
    engine.expect(None if findings.unfinished else sum(entry.count for entry in entries))
    engine.run(partial(_check, found.folder), entries, lambda c: checked.update({c.name: c}))

    in_order = {job.plan.id: b"" for job in found.jobs if job.plan.kind == "sort"}
    for entry in entries:
        result = checked[entry.name]
        error = result.error
        if error is None and entry.job in in_order:
            if result.bounds is None or result.bounds[0] <= in_order[entry.job]:
                error = f"{found.folder.location(entry.name)} breaks the sort order"
            else:
                in_order[entry.job] = result.bounds[1]
        if error is None:
            findings.traces += result.count
            findings.shelves += 1
        else:
            findings.damaged[entry.name] = error
    return findings


def check_shelf(shelf: Shelf) -> tuple[bytes, bytes] | None:
    """Raises CorruptDatasetError for any damage. Returns the first and the last key of a shelf
    that is in order throughout."""
    shelf.provenance()
    fences, ordered = shelf.fences(), shelf.order is None
    for number, rows in enumerate(shelf.scan()):
        keys = rows.keys()
        if (keys[1:] < keys[:-1]).any() or (keys[[0, -1]] != fences[number]).any():
            raise CorruptDatasetError(f"{shelf.location}: block {number} is out of order")
        _check_rows(rows)
        advance(rows.count)
    if not ordered or not len(fences) or (fences[1:, 0] <= fences[:-1, 1]).any():
        return None
    return bytes(fences[0, 0]), bytes(fences[-1, 1])


def _check(folder: Folder, entry: ShelfEntry) -> _Checked:
    shelf = Shelf(folder, entry, Connections(1))
    try:
        bounds = check_shelf(shelf)
        return _Checked(entry.name, None, shelf.header.count, bounds)
    except CorruptDatasetError as error:
        return _Checked(entry.name, str(error))
    finally:
        shelf.close()


def _check_rows(rows: Rows) -> None:
    """The columns must fit the sites, and so must the keys by which traces are batched."""
    rows.array(columns.WEIGHT, np.float64, rows.count)
    variables = Variables(rows)
    variables.check()
    ids, edges, sites = variables.sites.tolist(), variables.edges.tolist(), rows.catalog.sites
    structures = rows.structures().view(f"V{columns.STRUCTURE_FIELDS.itemsize}").tolist()
    layouts = (tuple(ids[start:stop]) for start, stop in itertools.pairwise(edges))
    for structure, layout in set(zip(structures, layouts)):
        own = [sites[number] for number in layout]
        if structure != structure_key(own) or len({s.address for s in own}) < len(own):
            raise rows.misfit(columns.STRUCTURE)
