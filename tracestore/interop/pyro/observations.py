"""Refuses an `obs=` that the model computes from its choices.

A stored trace draws each observation from its site's distribution. That is right if `obs=` is data,
but it would drop the condition that a computed `obs=` puts on the choices. Data may vary from run
to run too, as a minibatch does, so a value that changes is only a reason for trial runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from tracestore.errors import UnstorableError
from tracestore.interop.pyro.trials import RunTrial, TrialHandler, differ, values_of
from tracestore.trace.site import CONTROLLED, OBSERVED

_MOST_SITES = 10_000
#: Data that keep changing are tested once in this many runs.
_INTERVAL = 64


class ObservationCheck:
    """Compares the `obs=` of each site with the first one of its shape."""

    def __init__(self) -> None:
        #: For each address and shape, the first `obs=` value and the variables of its run.
        self._first: dict[tuple[str, torch.Size], tuple[torch.Tensor, list[Any]]] = {}
        self._changes: Counter[str] = Counter()
        #: The addresses that are due for a test, each with the variables of the earlier run.
        self._due: dict[str, list[Any]] = {}

    def note(self, address: str, given: torch.Tensor, variables: list[Any]) -> None:
        """Compares a site's `obs=` with its first. `variables` collects the current run."""
        if (first := self._first.get((address, given.shape))) is None:
            if len(self._first) < _MOST_SITES:  # It is copied, as the model may reuse its buffer.
                self._first[address, given.shape] = given.detach().clone(), variables
        elif differ(first[0], given):
            if self._changes[address] % _INTERVAL == 0:
                self._due[address] = first[1]
            else:
                self._changes[address] += 1

    def end_run(self, variables: list[Any], run_trial: RunTrial) -> None:
        """Raises if an `obs=` has changed because the choices have."""
        if not self._due:
            return
        due, self._due = self._due, {}
        earlier = next(iter(due.values()))
        choices, others = (values_of(run, CONTROLLED) for run in (variables, earlier))
        if _differences(choices, others) or choices.keys() != others.keys():
            _compare(choices, others, values_of(variables, OBSERVED), run_trial)
            self._changes.update(address for address, run in due.items() if run is earlier)

    def check_first_run(self, attempt: int, run_trial: RunTrial) -> None:
        """Compares the only run so far with a trial, which draws other choices."""
        if self._first:
            trial = run_trial(TrialHandler({}, attempt=attempt))
            first = {address: given for (address, _), (given, _) in self._first.items()}
            if _differences(first, trial.given):
                variables = next(iter(self._first.values()))[1]
                choices, observed = (values_of(variables, kind) for kind in (CONTROLLED, OBSERVED))
                _compare(choices, trial.drawn, observed, run_trial)


def _compare(
    choices: Mapping[str, torch.Tensor],
    others: Mapping[str, torch.Tensor],
    observed: Mapping[str, torch.Tensor],
    run_trial: RunTrial,
) -> None:
    """Raises if two trials that differ in nothing but their choices differ in an `obs=`."""

    def given(values: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return run_trial(TrialHandler({**values, **observed}, labels=[""])).given

    first = given(choices)
    if changed := _differences(first, given(others)):
        # Data from an iterator change by themselves.
        unsteady = _differences(first, given(choices))
        if computed := [address for address in changed if address not in unsteady]:
            raise UnstorableError(
                f"the obs= of {computed[0]!r} is computed from the model's choices, but a trace "
                "draws that observation from its distribution, and would ignore them. Move the "
                "choices into the distribution and pass plain data as obs=, or write the site as "
                "pyro.factor(name, distribution.log_prob(value)), which goes into the weights"
            )


def _differences(
    first: Mapping[str, torch.Tensor], second: Mapping[str, torch.Tensor]
) -> list[str]:
    """Returns the addresses whose values differ but have the same shape.

    A change of shape is allowed, since the number of data may depend on a choice.
    """
    return [
        address
        for address, value in first.items()
        if address in second
        and value.shape == second[address].shape
        and differ(value, second[address])
    ]
