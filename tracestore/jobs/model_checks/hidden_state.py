"""Finds state in a model that no seed sets, such as a generator in native code.

Every process starts from the same hidden state, so workers would repeat one another's draws. Such
state makes a run depend on what its process ran before, and in the same way in every process.
Noise from the operating system differs in every process, and does no harm.
"""

from __future__ import annotations

import copy
import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from tracestore.errors import RepeatedDrawsError
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.model_checks.outcomes import (
    ROUNDING,
    Quantity,
    RunOutcome,
    differences,
    run_again,
    run_check,
)
from tracestore.jobs.simulation import Simulation

ADVICE = (
    "It may be a generator in native code, a Sobol engine, a counter, or something that the first "
    "run draws and keeps. Seed it at the start of every run, as with np.random.randint(2**31), or "
    "set it up before the job"
)

# The probe makes each of its runs three times. It takes one run for every _JOB_SHARE traces of the
# job, and more if they are quick.
_JOB_SHARE, _FEWEST_RUNS, _MOST_RUNS = 200, 2, 1024
_QUICK_RUNS, _QUICK_SECONDS = 32, 0.02
#: A first run includes setting up, so the probe takes a second unless the first took this long.
_FIRST_RUN_SECONDS = 0.1
#: Four slow runs would add more than 5% to a smaller job, so there they get this many seconds.
SMALL_JOB, _SMALL_JOB_SECONDS = 80, 0.25
#: This many differences between whole numbers don't all recur by chance.
_NO_CHANCE = 10
_CONFIRMATIONS = 3
#: A solver that starts from its last solution depends on the run before by less than this share.
_WARM_START = 0.01


def refuse_hidden_state(simulation: Simulation, engine: Engine, num_traces: int) -> None:
    """Raises if the processes that share a job of `num_traces` would repeat one another's draws."""
    run_check(partial(_refuse, num_traces), simulation, engine)


def guard_restarts(simulation: Simulation) -> None:
    """Lets a program that leaks be started again only if that repeats none of its draws."""
    if simulation.simulator.program:
        simulation.may_replace = _can_restart


def _can_restart(simulation: Simulation) -> bool:
    """Says whether a new process of a program would repeat no draws. The answer is remembered."""
    program = simulation.simulator.program
    assert program is not None
    if program.can_restart is None:
        probe = copy.copy(simulation)
        probe.timeout = simulation.timeout or math.inf  # With a timeout, runs are made in a child.
        program.can_restart = not find_hidden_state(probe, 0)
    return program.can_restart


def _refuse(num_traces: int, simulation: Simulation, in_child: bool) -> bool:
    if num_traces < SMALL_JOB:
        simulation.timeout = _SMALL_JOB_SECONDS
    if in_child and (found := find_hidden_state(simulation, num_traces)):
        raise RepeatedDrawsError(
            f"{found[0]} of {simulation.model_name} depends on state that no seed sets and that "
            "starts again in each process, so the processes' traces wouldn't be independent draws "
            f"of one model. {ADVICE}, or make all traces in one process"
        )
    return True


def find_hidden_state(simulation: Simulation, num_traces: int) -> list[Quantity]:
    """Returns the quantities that depend on hidden state. The model must run in a child process.

    A process that leaks memory is replaced, and so is one that crashes. That would reset the state
    that is looked for, so the probe then begins again with runs that do neither.
    """
    numbers = None
    while True:
        try:
            return _Probe(simulation, num_traces, numbers).run()
        except _BeginAgain as request:
            [numbers] = request.args


class _BeginAgain(Exception):
    """Ends a probe. Its argument has the numbers of the runs for the next one."""


@dataclass
class _Probe:
    """Makes the same few runs several times, in several processes, and compares the outcomes.

    Attributes:
        num_traces: The size of the job.
        numbers: The runs to make, or None for as many as the job affords.
        first: The outcome of each run when it was made for the first time.
    """

    simulation: Simulation
    num_traces: int
    numbers: list[int] | None
    first: dict[int, RunOutcome] = field(default_factory=dict)

    def run(self) -> list[Quantity]:
        """Returns the quantities that depend on earlier runs, in the same way in each process."""
        with self._new_process() as one:
            self._make_first_runs(one)
            if not (numbers := list(self.first)):
                return []
            second, suspects = run_again(one, numbers), list[Quantity]()
            if _clearly_different(self.first, second):  # Setting up in a first run may explain it.
                suspects += _clearly_different(second, run_again(one, numbers))
        with self._new_process() as other:
            run_again(other, [_MOST_RUNS * _QUICK_RUNS])
            if _clearly_different(second, run_again(other, numbers), _WARM_START):
                suspects += _clearly_different(second, run_again(other, numbers), _WARM_START)
        for _ in range(_CONFIRMATIONS):
            if suspects:
                noisy = self._differing_in_new_process([self.first, second])
                suspects = [quantity for quantity in suspects if quantity not in noisy]
        return suspects

    def _make_first_runs(self, process: Simulation) -> None:
        """Makes a share of the job's runs, and more if they are quick, unless they are given."""
        if self.numbers is not None:
            self.first = run_again(process, self.numbers)
            return
        process.first_try([])  # The time that its process takes to start doesn't count.
        start, fewest = time.monotonic(), min(self.num_traces // _JOB_SHARE, _MOST_RUNS)
        self.first |= run_again(process, range(process.vectorize or 1))
        if time.monotonic() < start + _FIRST_RUN_SECONDS:
            fewest = max(fewest, _FEWEST_RUNS)
        count, deadline = len(self.first), start + _QUICK_SECONDS
        while 0 < count < fewest or (0 < count < _QUICK_RUNS and time.monotonic() < deadline):
            self.first |= run_again(process, range(count, 2 * count))
            count *= 2
        succeeded = [number for number, outcome in self.first.items() if not outcome.has_failed]
        if 0 < len(succeeded) < count:
            raise _BeginAgain(succeeded)

    def _differing_in_new_process(self, passes: list[dict[int, RunOutcome]]) -> set[Quantity]:
        """Repeats some passes over the runs in a new process, and returns what differs there."""
        with self._new_process() as twin:
            return {
                quantity
                for outcomes in passes
                for _, quantity in differences(outcomes, run_again(twin, list(self.first)))
            }

    def _new_process(self) -> closing[Simulation]:
        job = self.simulation
        vectorize = job.vectorize and min(job.vectorize, _QUICK_RUNS)
        process = Simulation(job.simulator, job.seed, 0, job.timeout, vectorize)
        process.may_replace = self._on_leak
        return closing(process)

    def _on_leak(self, process: Simulation) -> bool:
        """Ends the probe if it could do with fewer runs, and otherwise keeps its process."""
        if self.numbers is None or len(self.numbers) > _FEWEST_RUNS:
            numbers = self.numbers or list(self.first) or [0]
            raise _BeginAgain(numbers[: max(len(numbers) // 4, _FEWEST_RUNS)])
        return False


def _clearly_different(
    old: Mapping[int, RunOutcome], new: Mapping[int, RunOutcome], tolerance: float = ROUNDING
) -> list[Quantity]:
    """Returns the quantities that differ so much that noise wouldn't recreate the difference."""
    evidence: Counter[Quantity] = Counter()
    for number, quantity in differences(old, new, tolerance):
        before, after = old[number].numbers, new[number].numbers
        if quantity.role == "tag" or not (before and after):
            continue
        a, b = before.get(quantity), after.get(quantity)
        if a is None or b is None or a.shape != b.shape:
            evidence[quantity] += 1
        else:
            moved = a[a != b]
            continuous = moved.dtype.kind == "f" and (moved != moved.round()).any()
            evidence[quantity] += _NO_CHANCE if continuous else len(moved)
    return [quantity for quantity, count in evidence.items() if count >= _NO_CHANCE]
