"""Compares stored traces with runs that are made now, and says how the model has changed."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Mapping

import numpy as np

from tracestore.jobs.model_checks.outcomes import Quantity, RunOutcome, differences, run_again
from tracestore.jobs.model_checks.stored_runs import StoredRuns
from tracestore.jobs.simulation import Simulation

#: The stored traces that are run again number this share of the new job's, or as many as take this
#: many seconds if that is more.
SHARE, _SECONDS = 0.01, 0.02
#: These minimums apply if the code has changed or a trace differs, unless the job is smaller.
_DOUBTFUL_TRACES, _DOUBTFUL_SECONDS = 64, 1.0
_MOST_TRACES, _ENOUGH_CHANGES, _ROWS_OF_A_CALL = 4096, 16, 512
_SECOND_TRIES = 12  # A coin that no seed controls may well fall the same way a few times.
#: With the same code, one trace in this many may differ, as when other rounding flips a branch.
_RARE = 100
_FALSE_ALARMS = 1e-6
#: A sample of a sorted dataset's shelves is only roughly a sample of its traces.
_SMALLEST_SHIFT = 0.2


class Comparison:
    """Runs stored traces again, and keeps both versions of each.

    Args:
        same_code: Whether the model's code has the digest that it had for the stored traces.
        paired: Whether the simulation makes the very runs that were stored. It doesn't if only one
            of the two is vectorized, and then only their distributions can be compared.

    Attributes:
        unsteady: The quantities that differ even between two repeats of a run, such as a timing.
            They say nothing about a change of the model.
        may_have_state: Whether any run has given other values when it was made once more.
    """

    def __init__(self, simulation: Simulation, same_code: bool, paired: bool) -> None:
        self._simulation, self._same_code, self._paired = simulation, same_code, paired
        self._old: dict[int, RunOutcome] = {}
        self._new: dict[int, RunOutcome] = {}
        self._changed: dict[int, list[Quantity]] = {}
        self.unsteady: set[Quantity] = set()
        self.may_have_state = False

    def run(self, stored: StoredRuns, num_traces: int) -> bool:
        """Compares as many traces as a job of this size affords. Returns False if no run has ended
        within its timeout."""
        self._simulation.first_try([])  # The time that its process takes to start doesn't count.
        start, made = time.monotonic(), 0
        for old in stored.groups():
            if not (self._add_pairs(old) if self._paired else self._add_unpaired(old, made)):
                return bool(self._new)
            made += self._simulation.vectorize or len(old)
            fewest, seconds = SHARE * num_traces, _SECONDS
            if self._changed or not self._same_code:
                fewest, seconds = max(fewest, min(_DOUBTFUL_TRACES, num_traces)), _DOUBTFUL_SECONDS
            enough = made >= fewest and time.monotonic() > start + seconds
            if enough or len(self._old) >= _MOST_TRACES or len(self._changed) >= _ENOUGH_CHANGES:
                break
        for _ in range(_SECOND_TRIES):
            self._try_again(list(self._changed)[:2])
        return True

    def change(self) -> str:
        """Returns a description of how the model has changed, or empty text if it hasn't.

        A model whose runs all fail counts as unchanged, since the job will report its failures
        better.
        """
        if not any(each.numbers for each in self._new.values()):
            return ""
        if not self._paired:
            both = (*self._old.values(), *self._new.values())
            return self.shift({q for each in both for q in each.numbers if q.role != "prior"})
        compared, changed = len(self._new), len(self._changed)
        if changed <= (round(compared / _RARE) if self._same_code or self.unsteady else 0):
            return ""
        number, [quantity, *_] = next(iter(self._changed.items()))
        old, new = (_show(side[number], quantity) for side in (self._old, self._new))
        return (
            f"{changed:,} of {compared:,} that were run again differ, such as {quantity} in trace "
            f"{number:,}, which was {old} and is now {new}"
        )

    def shift(self, quantities: Collection[Quantity]) -> str:
        """Returns a description of a quantity whose distribution has changed, or empty text.

        The test is the two-sample Kolmogorov-Smirnov test.
        """
        for quantity in sorted(quantities):
            old, new = (_sample(side, quantity) for side in (self._old, self._new))
            if count := min(len(old), len(new)):
                both = np.r_[old, new]
                shares = [each.searchsorted(both, side="right") / len(each) for each in (old, new)]
                limit = math.sqrt(math.log(2 * len(quantities) / _FALSE_ALARMS) / count)
                quartiles = [
                    f"{each[[len(each) * n // 4 for n in (1, 2, 3)]]}" for each in (old, new)
                ]
                if abs(shares[0] - shares[1]).max() > max(limit, _SMALLEST_SHIFT):
                    return "the quartiles of {} were {} and are now {}".format(quantity, *quartiles)
        return ""

    def _add_pairs(self, old: Mapping[int, RunOutcome]) -> bool:
        """Runs some stored traces again and notes their changes. Says whether any run ended."""
        new = run_again(self._simulation, list(old))
        self._old |= old
        if not self._new and self._differences(old, new):  # The first run may set the model up.
            first, new = new, run_again(self._simulation, list(old))
            self.may_have_state = bool(self._differences(first, new))
        self._new |= new
        for number, quantity in self._differences(old, new):
            self._changed.setdefault(number, []).append(quantity)
        self._drop_unsteady()
        self._try_again([number for number in new if number in self._changed][:_ENOUGH_CHANGES])
        return bool(new)

    def _add_unpaired(self, old: Mapping[int, RunOutcome], first: int) -> bool:
        """Makes fresh runs from the number `first` on, for a comparison of distributions. Says
        whether any run ended."""
        count = min(self._simulation.vectorize or len(old), _ROWS_OF_A_CALL)
        new = run_again(self._simulation, range(first, first + count))
        self._old |= old
        self._new |= new
        return bool(new)

    def _differences(
        self, old: Mapping[int, RunOutcome], new: Mapping[int, RunOutcome]
    ) -> list[tuple[int, Quantity]]:
        return list(differences(old, new, usual=self._old))

    def _try_again(self, numbers: list[int]) -> None:
        """Repeats some runs once more, and marks what differs between the repeats as unsteady."""
        before, again = {n: self._new[n] for n in numbers}, run_again(self._simulation, numbers)
        self.unsteady.update(quantity for _, quantity in self._differences(before, again))
        self.may_have_state |= bool(self.unsteady)
        self._drop_unsteady()

    def _drop_unsteady(self) -> None:
        """Forgets the changes in unsteady quantities, and in quantities that only one version of a
        run has, since an unsteady value may decide which statements run."""
        if self.unsteady:
            for number in list(self._changed):
                both = self._old[number].numbers.keys() & self._new[number].numbers.keys()
                self._changed[number] = [
                    each
                    for each in self._changed[number]
                    if each in both and each not in self.unsteady
                ]
                if not self._changed[number]:
                    del self._changed[number]


def _sample(outcomes: Mapping[int, RunOutcome], quantity: Quantity) -> np.ndarray:
    """Returns the first element of a quantity in each run, ascending, with NaN where it is absent.

    They are rounded to five digits, so that a constant stays one and the same.
    """
    runs = (each.numbers for each in outcomes.values() if each.numbers)
    firsts = [np.append(numbers.get(quantity, ()), np.nan)[0].real for numbers in runs]
    return np.sort([float(f"{number:.5g}") for number in firsts])


def _show(outcome: RunOutcome, quantity: Quantity) -> str:
    if quantity not in outcome.numbers:
        return "absent" if outcome.numbers else "lost, since the run fails"
    return np.array2string(outcome.numbers[quantity].squeeze(), threshold=4, edgeitems=2)
