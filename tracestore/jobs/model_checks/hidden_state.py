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
_JOB_SHARE, _MOST_RUNS, _QUICK_RUNS, _QUICK_SECONDS = 200, 1024, 32, 0.02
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
    """Returns the quantities that depend on hidden state. The model must run in a child process."""
    simulator, seed = simulation.simulator, simulation.seed
    size = simulation.vectorize and min(simulation.vectorize, _QUICK_RUNS)

    def process() -> closing[Simulation]:
        return closing(Simulation(simulator, seed, 0, simulation.timeout, size))

    with process() as one:
        first = _first_runs(one, min(num_traces // _JOB_SHARE, _MOST_RUNS))
        if not (numbers := list(first)):
            return []
        second, suspects = run_again(one, numbers), list[Quantity]()
        if _clearly_different(first, second):  # Setting up in the first run would explain that.
            suspects += _clearly_different(second, run_again(one, numbers))
    with process() as other:
        run_again(other, [_MOST_RUNS * _QUICK_RUNS])
        if _clearly_different(second, run_again(other, numbers), _WARM_START):
            suspects += _clearly_different(second, run_again(other, numbers), _WARM_START)
    for _ in range(_CONFIRMATIONS):
        if suspects:
            with process() as twin:
                for old in (first, second):
                    noisy = {quantity for _, quantity in differences(old, run_again(twin, numbers))}
                    suspects = [quantity for quantity in suspects if quantity not in noisy]
    return suspects


def _first_runs(simulation: Simulation, fewest: int) -> dict[int, RunOutcome]:
    """Makes the probe's runs for the first time: at least `fewest`, and more if they are quick."""
    simulation.first_try([])  # The time that its process takes to start doesn't count.
    start = time.monotonic()
    made = run_again(simulation, range(simulation.vectorize or 1))
    if time.monotonic() < start + _FIRST_RUN_SECONDS:
        fewest = max(fewest, 2)
    deadline = start + _QUICK_SECONDS
    count = len(made)
    while 0 < count < fewest or (0 < count < _QUICK_RUNS and time.monotonic() < deadline):
        made |= run_again(simulation, range(count, 2 * count))
        count *= 2
    return made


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
