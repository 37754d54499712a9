"""Keeps two models out of one dataset, by running stored traces again before more are added.

The traces decide, because comparing attributes would refuse a model that keeps a cache, and miss
native code. A digest of the code only says how many traces are worth running.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from contextlib import closing
from functools import partial

import numpy as np

from tracestore.errors import JobConflictError, RepeatedDrawsError
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.hidden_state import ADVICE, find_hidden_state
from tracestore.jobs.outcomes import (
    Outcome,
    Quantity,
    differences,
    run_again,
    run_check,
)
from tracestore.jobs.simulation import Simulation
from tracestore.jobs.stored_runs import StoredRuns
from tracestore.simulate.generators import SEEDING
from tracestore.simulate.proposals import handler_for

#: The traces that are run again: this share of those to come, and more for so many seconds. The
#: seconds are more if the code has changed or a trace differs.
_SHARE, _SECONDS, _DOUBTFUL_SECONDS = 0.02, 0.02, 1.0
_MOST_TRACES, _ENOUGH_CHANGES = 4096, 16
_SECOND_TRIES = 12  # A coin that no seed controls may well fall the same way a few times.
#: With the same code, one trace in so many may differ, as when other rounding flips a branch.
_RARE = 100
_FALSE_ALARMS = 1e-6


def require_same_model(
    earlier: list[StoredRuns], simulation: Simulation, engine: Engine, code: str, num_traces: int
) -> None:
    """Refuses to add traces of another model than the one that made some stored runs.

    Args:
        earlier: The runs that the new ones should be like, oldest first.
        code: The digest of the model's code.
        num_traces: How many this process is about to make.
    """
    known = [runs for runs in earlier if runs.options.get("code") == code]
    stored = (known or earlier)[-1]
    way_on = (
        "Write the changed model to another folder, or pass allow_changed_model=True "
        "(--allow-changed-model) to mix the two"
    )
    check = partial(_check, stored, earlier[0], bool(known), num_traces, way_on)
    run_check(check, _as_it_was(simulation, stored), engine)


def require_one_model(
    own: list[StoredRuns], simulation: Simulation, engine: Engine, num_traces: int
) -> None:
    """Refuses a job of so many traces if the processes that shared it had different models."""
    way_on = (
        "The processes that shared the job had different models, as when a module draws random "
        "numbers as it is imported. Draw those from a generator with a fixed seed"
    )
    for stored in own:
        count = min(num_traces, round(len(stored.sizes) / _SHARE))  # A run from each shelf.
        check = partial(_check, stored, None, True, count, way_on)
        run_check(check, _as_it_was(simulation, stored), engine)


def _as_it_was(simulation: Simulation, stored: StoredRuns, seeding: int = 0) -> Simulation:
    """Returns the simulation with the seed and options of the stored runs, and by default with
    their version of the seeding."""
    options, handler = stored.options, simulation.simulator.handler
    if not options.get("proposal"):
        handler = handler_for(options.get("prior_inflation") is True)
    simulator = simulation.simulator.variant(handler, seeding or stored.seeding)
    size = stored.vectorize or simulation.vectorize
    return Simulation(simulator, options["seed"], 0, simulation.timeout, size)


def _check(
    stored: StoredRuns,
    oldest: StoredRuns | None,
    same_code: bool,
    num_traces: int,
    way_on: str,
    simulation: Simulation,
    in_child: bool,
) -> bool:
    comparison = _Comparison(simulation, same_code)
    if not comparison.run(stored, num_traces):
        return False
    change = comparison.change()
    if oldest and comparison.may_have_state and in_child and not change:
        hidden = find_hidden_state(_as_it_was(simulation, stored, SEEDING), 0)
        _refuse_restart(_as_it_was(simulation, oldest), oldest, hidden)
        change = "" if same_code else comparison.shift(comparison.unsteady - set(hidden))
    if change:
        raise JobConflictError(
            f"{simulation.model} gives other traces than seed {simulation.seed} has in "
            f"{stored.folder.location()}: {change}. {way_on}"
        )
    return True


def _refuse_restart(simulation: Simulation, stored: StoredRuns, hidden: list[Quantity]) -> None:
    """Raises if hidden state is where it was when the stored runs began."""
    if not hidden or not (first := stored.first()):
        return
    with closing(simulation):
        again = run_again(simulation, list(first))
    moved = {quantity for _, quantity in differences(first, again)}
    for number in again:
        for quantity in (q for q in hidden if q in first[number].numbers and q not in moved):
            raise RepeatedDrawsError(
                f"{quantity} of {simulation.model} depends on state that no seed sets and that has "
                f"started again, so new traces would repeat the draws of those in "
                f"{stored.folder.location()}. {ADVICE}, and write to another folder"
            )


class _Comparison:
    """Stored traces beside the same runs, made again.

    Attributes:
        unsteady: What differs between two runs that are made now, and so shows no change.
        may_have_state: Whether any run has given other values when it was made once more.
    """

    def __init__(self, simulation: Simulation, same_code: bool) -> None:
        self._simulation, self._same_code = simulation, same_code
        self._old: dict[int, Outcome] = {}
        self._new: dict[int, Outcome] = {}
        self._changed: dict[int, list[Quantity]] = {}
        self.unsteady: set[Quantity] = set()
        self.may_have_state = False

    def run(self, stored: StoredRuns, num_traces: int) -> bool:
        """Compares as many traces as a job of this size affords. Says whether a run has ended."""
        self._simulation.first_try([])  # The time that its process takes to start doesn't count.
        start, made = time.monotonic(), 0
        for old in stored.groups(self._simulation.vectorize):
            if not self._add(old):
                return bool(self._new)
            made += self._simulation.vectorize or len(old)
            seconds = _SECONDS if self._same_code and not self._changed else _DOUBTFUL_SECONDS
            enough = made >= _SHARE * num_traces and time.monotonic() > start + seconds
            if enough or len(self._new) >= _MOST_TRACES or len(self._changed) >= _ENOUGH_CHANGES:
                break
        for _ in range(_SECOND_TRIES):
            self._try_again(list(self._changed)[:2])
        return True

    def _add(self, old: Mapping[int, Outcome]) -> bool:
        new = run_again(self._simulation, list(old))
        if not self._new and any(differences(old, new)):  # The first run may set the model up.
            first, new = new, run_again(self._simulation, list(old))
            self.may_have_state = any(differences(first, new))
        self._old |= old
        self._new |= new
        for number, quantity in differences(old, new):
            self._changed.setdefault(number, []).append(quantity)
        self._drop_unsteady()
        self._try_again([number for number in new if number in self._changed][:_ENOUGH_CHANGES])
        return bool(new)

    def _try_again(self, numbers: list[int]) -> None:
        again = run_again(self._simulation, numbers)
        self.unsteady.update(q for _, q in differences({n: self._new[n] for n in numbers}, again))
        self.may_have_state |= bool(self.unsteady)
        self._drop_unsteady()

    def _drop_unsteady(self) -> None:
        """Unsteady values may also decide which statements a run has."""
        for number in list(self._changed) if self.unsteady else ():
            both = self._old[number].numbers.keys() & self._new[number].numbers.keys()
            self._changed[number] = [
                each for each in self._changed[number] if each in both and each not in self.unsteady
            ]
            if not self._changed[number]:
                del self._changed[number]

    def change(self) -> str:
        """Says how the model has changed. If it only fails, the job will say more about that."""
        compared, changed = len(self._new), len(self._changed)
        allowed = round(compared / _RARE) if self._same_code or self.unsteady else 0
        if changed <= allowed or not any(each.numbers for each in self._new.values()):
            return ""
        number, [quantity, *_] = next(iter(self._changed.items()))
        old, new = (_show(side[number], quantity) for side in (self._old, self._new))
        return (
            f"{changed:,} of {compared:,} that were run again differ, such as {quantity} in trace "
            f"{number:,}, which was {old} and is now {new}"
        )

    def shift(self, quantities: set[Quantity]) -> str:
        """Says which of some noisy quantities has another distribution, by Kolmogorov's test."""
        for quantity in sorted(quantities):
            old, new = (_sample(side, quantity) for side in (self._old, self._new))
            if count := min(len(old), len(new)):
                both = np.r_[old, new]
                shares = [each.searchsorted(both, side="right") / len(each) for each in (old, new)]
                limit = math.sqrt(math.log(2 * len(quantities) / _FALSE_ALARMS) / count)
                # A sample of a sorted dataset's shelves is only roughly a sample of its traces.
                if abs(shares[0] - shares[1]).max() > max(limit, 0.2):
                    return (
                        f"the quartiles of {quantity} were {_quartiles(old)} and are now "
                        f"{_quartiles(new)}"
                    )
        return ""


def _sample(outcomes: Mapping[int, Outcome], quantity: Quantity) -> np.ndarray:
    """Returns the first element of a quantity in each run that has it, in ascending order."""
    firsts = [each.numbers[quantity][:1] for each in outcomes.values() if quantity in each.numbers]
    return np.sort(np.concatenate([np.empty(0), *firsts]).real)


def _quartiles(sample: np.ndarray) -> str:
    return np.array2string(np.quantile(sample, [0.25, 0.5, 0.75]), precision=4)


def _show(outcome: Outcome, quantity: Quantity) -> str:
    if quantity not in outcome.numbers:
        return "absent" if outcome.numbers else "lost, since the run fails"
    numbers = outcome.numbers[quantity].squeeze()
    return np.array2string(numbers, precision=4, threshold=4, edgeitems=2)
