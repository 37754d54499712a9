"""Reduces a model's runs to plain numbers, and finds where two versions of a run differ."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.executors.forking import can_fork
from tracestore.jobs.shelf_rows import (
    ids_of,
)
from tracestore.jobs.simulation import Simulation
from tracestore.lazy import cached_property
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import CONTENT, row_digests
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace import forms
from tracestore.trace.site import CONTROLLED, OBSERVED, Site

#: Another machine may round differently, by up to ROUNDING of a number's range over the runs, plus
#: _ULPS units in the last place of the largest number in its array.
ROUNDING, _ULPS = 1e-4, 16
_EXAMPLES = 32
#: A model with threads of its own may hang in a fork, so a check's runs get this time limit.
_FORK_SECONDS = 10


class Quantity(NamedTuple):
    """A part of a trace that is compared: a "value", "prior" or "tag", or the "weight"."""

    role: str
    address: str = ""

    def __str__(self) -> str:
        names = {"prior": f"the prior of {self.address!r}", "weight": "the log weight"}
        return names.get(self.role, repr(self.address))


class RunOutcome:
    """The result of one run: a row of `rows` with the digest of its content, or no rows if the run
    failed."""

    def __init__(self, rows: Rows | None = None, row: int = 0, digest: int = 0) -> None:
        self._rows, self._row, self.digest = rows, row, digest
        self.has_failed = rows is None

    @cached_property
    def numbers(self) -> dict[Quantity, np.ndarray]:
        """The run's values, prior parameters and weight, as flat arrays. A failed run has none.

        Tags often hold times, so they are included only if the trace has nothing else.
        """
        if self._rows is None:
            return {}
        rows, numbers, tags = self._rows.cut(self._row, self._row + 1), {}, {}
        variables = VariableIndex(rows)
        for site, value, prior, _ in map(variables.contents, range(len(variables.sites))):
            if site.kind in (CONTROLLED, OBSERVED):
                numbers[Quantity("value", site.address)] = _array(site.value, value)
            elif site.value[0] in forms.ARRAYS:
                tags[Quantity("tag", site.address)] = _array(site.value, value)
            if site.kind == CONTROLLED and prior:
                numbers[Quantity("prior", site.address)] = _parameters(site, prior)
        return {**(numbers or tags), Quantity("weight"): rows.array(columns.WEIGHT, "f8", 1)}


def outcomes_of(rows: Rows) -> dict[int, RunOutcome]:
    """Returns the generated traces among some rows, by their numbers."""
    numbers = ids_of(rows)["row"].tolist()
    digests = row_digests(rows, CONTENT).tolist()
    return {n: RunOutcome(rows, row, digests[row]) for row, n in enumerate(numbers)}


def run_again(simulation: Simulation, numbers: Sequence[int]) -> dict[int, RunOutcome]:
    """Returns the outcomes of the runs with these numbers. A run that times out is left out."""
    made: dict[int, RunOutcome] = {}
    size = simulation.vectorize
    for call, own in groupby(numbers, lambda number: number // size if size else 0):
        wanted = list(own)
        runs = range(call * size, max(wanted) + 1) if size else wanted
        while len(runs):
            start = time.monotonic()
            if (rows := simulation.first_try(runs)) is not None:
                made |= outcomes_of(rows)
                runs = runs[rows.count :]
                continue
            if not size and len(runs) > 1:  # It isn't known which of them failed.
                for number in runs:
                    made |= run_again(simulation, [number])
            elif simulation.timeout is None or time.monotonic() - start < simulation.timeout:
                made |= dict.fromkeys(runs, RunOutcome())
            break
    return {number: made[number] for number in numbers if number in made}


def differences(
    old: Mapping[int, RunOutcome],
    new: Mapping[int, RunOutcome],
    tolerance: float = ROUNDING,
    usual: Mapping[int, RunOutcome] | None = None,
) -> Iterator[tuple[int, Quantity]]:
    """Yields the number and the quantity for each difference between the runs on both sides.

    Args:
        tolerance: By what share of its range over the runs a number may differ. Its own size would
            hide a change of a small signal on a large offset.
        usual: The runs that show the ranges, by default the old ones.
    """
    examples = list(islice((usual or old).values(), _EXAMPLES))
    for number in [n for n in old if n in new and old[n].digest != new[n].digest]:
        before, after = old[number].numbers, new[number].numbers
        for quantity in {**before, **after}:
            a, b = before.get(quantity), after.get(quantity)
            if a is None or b is None or a.shape != b.shape:
                same = quantity.role == "prior"  # A family may have been given a codec since.
            elif not (same := np.array_equal(a, b)) and a.dtype.kind in "fc":
                others = [each.numbers.get(quantity) for each in examples]
                margins = tolerance * _ranges(a, others, 10 * (quantity.role == "weight"))
                margins += _ULPS * np.finfo(a.dtype).eps * _magnitudes(a).max()
                same = bool(np.isclose(b, a, rtol=0, atol=margins, equal_nan=True).all())
            if not same:
                yield number, quantity


def _ranges(own: np.ndarray, others: list[np.ndarray | None], least: float) -> np.ndarray:
    """Returns each element's range over some runs, or a tenth of its size if it has none."""
    alike = [own, *(each for each in others if each is not None and each.shape == own.shape)]
    with np.errstate(invalid="ignore"):
        ranges = _magnitudes(np.array(alike) - own).max(0)
    return np.maximum(np.where(ranges > 0, ranges, _magnitudes(own) / 10), least).astype(np.float64)


def run_check(
    check: Callable[[Simulation, bool], bool], simulation: Simulation, engine: Engine
) -> None:
    """Calls `check(simulation, in_child)` in a place where the job's runs would be made.

    Its runs are made in a child process if that is possible, so that they leave the model's state
    as it is. The check's second argument says whether they are. If it returns false, because no
    run ended in time, it is called again without a child that the job itself wouldn't have.
    """
    in_child = engine.is_parallel or engine.isolate or simulation.timeout is not None
    outcomes: list[bool] = []
    if not in_child and can_fork() and simulation.simulator.can_move():
        forked = copy.copy(simulation)
        forked.timeout = _FORK_SECONDS
        engine.run(partial(_run_and_close, check, forked), [True], outcomes.append)
    if not any(outcomes):
        engine.run(
            partial(_run_and_close, check, copy.copy(simulation)), [in_child], outcomes.append
        )


def _run_and_close(
    check: Callable[[Simulation, bool], bool], simulation: Simulation, child: bool
) -> bool:
    with closing(simulation):
        return check(simulation, child)


def _array(form: forms.Form, data: bytes) -> np.ndarray:
    return np.frombuffer(data, forms.CARRIERS[form[1]])


def _parameters(site: Site, data: bytes) -> np.ndarray:
    """Returns all the parameters of a stored prior, as one flat array."""
    parts = []
    for _, form in forms.walk(site.distribution):
        if form[0] in forms.ARRAYS:
            parts.append(_array(form, data[: forms.size(form)]))
            data = data[forms.size(form) :]
    return np.concatenate(parts)


def _magnitudes(numbers: np.ndarray) -> np.ndarray:
    """Returns absolute values, with zero in place of those that aren't finite."""
    return np.where(np.isfinite(numbers), abs(numbers), 0)
