"""Learns about a model by running traces again: whether it is still the one that began a job, and
whether it has random state that no seed controls.

Comparing attributes would refuse a model that keeps a counter or a cache, and miss native code.
"""

from __future__ import annotations

import copy
import itertools
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracestore.errors import CorruptDatasetError, JobConflictError
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.executors.forking import can_fork
from tracestore.jobs.simulation import Simulation
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.unpacking import Variables
from tracestore.storage.manifest.records import Plan, shelf_name
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.shelf.reader import Shelf
from tracestore.trace import forms
from tracestore.trace.site import CONTROLLED, OBSERVED

#: A plan with this option promises that all of the model's generators were seeded. Without it, an
#: unchanged model may fail to repeat the job's traces.
ALL_SEEDED = {"seeding": 2}

_MOST_TRACES, _FEWEST_TRACES, _SECONDS = 32, 3, 10
_SECOND_TRIES = 12  # A coin that no seed controls may well fall the same way a few times.
_RARE = 1 / 8  # Fixing a rare bug changes no more than this share of the traces.
_TOLERANCE = 1e-4  # Another machine rounds differently.
_PROBED_TRACES, _PROBE_SECONDS = 32, 0.01
_NO_CHANCE = 20  # So many whole numbers don't all agree by chance.

#: A trace's numbers by address. Tags often hold times, so they count only where there is no other.
_Values = dict[str, np.ndarray]


class _Change(NamedTuple):
    compared: int
    changed: int
    example: str


def require_same_model(
    found: FolderScan, plans: Sequence[Plan], simulation: Simulation, engine: Engine
) -> None:
    """Refuses a model that gives other traces than the seed's first and last shelves hold."""
    shelves = [(plan, part) for plan in plans for part in sorted(found.parts.get(plan.id, ()))]
    ends = shelves[:1] + shelves[1:][-1:]
    samples = [_stored(found, plan, part, _MOST_TRACES // len(ends)) for plan, part in ends]
    stored = dict(filter(None, itertools.chain(*itertools.zip_longest(*samples))))
    changes: list[_Change] = []
    if stored:
        engine.run(partial(_compare, simulation), [stored], changes.append)
    for compared, changed, example in filter(lambda change: change.changed, changes):
        text = (
            f"{simulation.model} gives other traces than seed {simulation.seed} has in "
            f"{found.folder.location()}: {changed} of {compared} that were run again differ, "
            f"such as {example}"
        )
        if not all(ALL_SEEDED.items() <= plan.options.items() for plan, _ in ends):
            warnings.warn(
                f"{text}. Either the model has changed, and the dataset now mixes two, or it has a "
                "generator that an earlier release didn't seed; run `tracestore verify`",
                stacklevel=4,
            )
        elif changed > compared * _RARE:
            raise JobConflictError(
                f"{text}. Write the changed model to another folder, or pass "
                "allow_changed_model=True (--allow-changed-model) to go on all the same"
            )
        else:
            warnings.warn(f"{text}; the stored traces stay as they are", stacklevel=4)


def warn_of_hidden_state(simulation: Simulation, engine: Engine) -> None:
    """State that every process starts from, and no seed sets, makes a run differ the second time
    in one process, but not the first time in another. Noise from the system differs in both."""
    addresses: list[str] = []
    if not (engine.is_parallel or engine.isolate or simulation.timeout):
        if not (can_fork() and simulation.simulator.can_move()):
            return
        # The timeout gets it a fork, in which a model with threads of its own may hang.
        simulation = copy.copy(simulation)
        simulation.timeout = _SECONDS
    engine.run(partial(_probe, simulation), [None], addresses.extend)
    if addresses:
        warnings.warn(
            f"{addresses[0]!r} of {simulation.model} depends on state that no seed sets, and that "
            "starts again in each process, so processes repeat one another's noise. It may be a "
            "generator in native code, a Sobol engine, a SeedSequence or a counter. Seed it in "
            "every run from a global generator, as with np.random.randint(2**31)",
            stacklevel=4,
        )


def _probe(simulation: Simulation, _: None) -> list[str]:
    def run(number: int) -> _Values:
        rows = simulation.first_try(number)
        return _values(rows, or_tags=False) if rows else {}

    simulation.close()
    with closing(simulation):
        first, deadline = [run(0)], time.monotonic() + _PROBE_SECONDS
        while first[-1] and len(first) < _PROBED_TRACES and time.monotonic() < deadline:
            first.append(run(len(first)))
        evidence: Counter[str] = Counter()
        for number, old in enumerate(first):
            new = run(number) if old else {}
            for address in _differences(old, new):
                if address in old and address in new and old[address].shape == new[address].shape:
                    moved = old[address][old[address] != new[address]]
                    continuous = moved.dtype.kind == "f" and (moved != moved.round()).any()
                    evidence[address] += _NO_CHANCE if continuous else len(moved)
    suspects = [address for address, count in evidence.items() if count >= _NO_CHANCE]
    with closing(simulation):
        for number, old in enumerate(first if suspects else ()):
            unsteady = set(_differences(old, run(number)))
            suspects = [address for address in suspects if address not in unsteady]
    return suspects


def _stored(found: FolderScan, plan: Plan, part: int, count: int) -> list[tuple[int, _Values]]:
    """The first traces of a shelf, less those that were drawn again. They are a fair sample,
    which the first on disk aren't."""
    size = (found.listing or {})[shelf_name(plan.id, part)]
    try:
        with closing(Shelf.unlisted(found.folder, plan.id, part, size)) as shelf:
            failed = {failure.trace for failure in shelf.provenance()[1]}
            first = plan.options["start"] + part * plan.options["num_traces_per_file"]
            wanted = (n for n in range(shelf.header.count) if first + n not in failed)
            traces = []
            for n in itertools.islice(wanted, count):
                row = n if shelf.order is None else int(shelf.order[n])
                block = int(np.searchsorted(shelf.index.ends, row, side="right"))
                row -= shelf.span(block)[0]
                rows = shelf.rows(block).cut(row, row + 1)
                number = rows.array(columns.IDENTITY, columns.IDENTITY_FIELDS, 1)["row"][0]
                traces.append((int(number), _values(rows)))
            return traces
    except CorruptDatasetError:  # Reporting damage is left to readers and to `verify`.
        return []


def _values(rows: Rows, or_tags: bool = True) -> _Values:
    variables, values, tags = Variables(rows), dict[str, Any](), dict[str, Any]()
    for site, data, _, _ in map(variables.contents, range(len(variables.sites))):
        if site.value[0] in forms.ARRAYS:
            into = values if site.kind in (CONTROLLED, OBSERVED) else tags
            into[site.address] = np.frombuffer(data, forms.CARRIERS[site.value[1]])
    return values or (tags if or_tags else {})


def _compare(simulation: Simulation, stored: dict[int, _Values]) -> _Change:
    """An address that differs between two runs made now says nothing about a change."""
    now: dict[int, _Values] = {}
    deadline = time.monotonic() + _SECONDS
    for tried, number in enumerate(stored):
        if tried >= _FEWEST_TRACES and time.monotonic() > deadline:
            break
        if rows := simulation.first_try(number):
            now[number] = _values(rows)
    changed = {n: list(_differences(stored[n], values)) for n, values in now.items()}
    for tried in itertools.count():
        changed = {number: addresses for number, addresses in changed.items() if addresses}
        if not changed or tried == _SECOND_TRIES:
            break
        number = list(changed)[tried % len(changed)]
        if rows := simulation.first_try(number):
            unsteady = set(_differences(now[number], _values(rows)))
            changed = {n: [a for a in each if a not in unsteady] for n, each in changed.items()}
    examples = (
        f"{address!r} in trace {n}, which was {_show(stored[n].get(address))} and is now "
        f"{_show(now[n].get(address))}"
        for n, [address, *_] in changed.items()
    )
    return _Change(len(now), len(changed), next(examples, ""))


def _differences(old: _Values, new: _Values) -> Iterator[str]:
    for address in {**old, **new}:
        if address not in old or address not in new or not _is_close(old[address], new[address]):
            yield address


def _is_close(old: np.ndarray, new: np.ndarray) -> bool:
    if old.shape != new.shape or old.dtype.kind not in "fc":
        return np.array_equal(old, new)
    scale = np.abs(old[np.isfinite(old)]).max(initial=0)
    return np.allclose(new, old, rtol=0, atol=_TOLERANCE * float(scale), equal_nan=True)


def _show(value: Any) -> str:
    if value is None:
        return "absent"
    return np.array2string(value.squeeze(), precision=4, threshold=4, edgeitems=2)
