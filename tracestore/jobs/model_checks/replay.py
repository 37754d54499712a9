"""Keeps two models out of one dataset, by running stored traces again before more are added.

The traces decide, because comparing attributes would refuse a model that keeps a cache, and miss
native code. A digest of the code only says how many traces are worth running.
"""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass

from tracestore.errors import JobConflictError, RepeatedDrawsError
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.model_checks.comparison import SHARE, Comparison
from tracestore.jobs.model_checks.hidden_state import ADVICE, find_hidden_state
from tracestore.jobs.model_checks.outcomes import Quantity, differences, run_again, run_check
from tracestore.jobs.model_checks.stored_runs import StoredRuns
from tracestore.jobs.simulation import Simulation
from tracestore.simulate.randomness.generators import SEEDING
from tracestore.simulate.values.proposals import handler_for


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
    replay = _ReplayCheck(stored, bool(known), num_traces, way_on, oldest=earlier[0])
    run_check(replay.check, _as_it_was(simulation, stored), engine)


def require_one_model(
    own: list[StoredRuns], simulation: Simulation, engine: Engine, num_traces: int
) -> None:
    """Refuses a job of so many traces if the processes that shared it had different models."""
    way_on = (
        "The processes that shared the job had different models, as when a module draws random "
        "numbers as it is imported. Draw those from a generator with a fixed seed"
    )
    for stored in own:
        runs = min(len(stored.sizes), max(num_traces // 8, 2))  # One from each shelf.
        replay = _ReplayCheck(stored, True, round(runs / SHARE), way_on)
        run_check(replay.check, _as_it_was(simulation, stored), engine)


@dataclass(frozen=True)
class _ReplayCheck:
    """The check of some stored runs.

    Attributes:
        num_traces: The size of the job, which decides how many runs the check can afford.
        way_on: What a refusal tells the user to do.
        oldest: The runs at whose start any hidden state was fresh, if more are to be added.
    """

    stored: StoredRuns
    same_code: bool
    num_traces: int
    way_on: str
    oldest: StoredRuns | None = None

    def check(self, simulation: Simulation, in_child: bool) -> bool:
        paired = bool(self.stored.vectorize) == bool(simulation.vectorize)
        comparison = Comparison(simulation, self.same_code, paired)
        if not comparison.run(self.stored, self.num_traces):
            return False
        change = comparison.change()
        if self.oldest and comparison.may_have_state and in_child and not change:
            hidden = find_hidden_state(_as_it_was(simulation, self.stored, SEEDING), 0)
            _refuse_restart(_as_it_was(simulation, self.oldest), self.oldest, hidden)
            # Without a change of the code, a shift is more likely a clock or a timing.
            change = "" if self.same_code else comparison.shift(comparison.unsteady - set(hidden))
        if change:
            raise JobConflictError(
                f"{simulation.model_name} gives other traces than seed {simulation.seed} has in "
                f"{self.stored.folder.location()}: {change}. {self.way_on}"
            )
        return True


def _as_it_was(simulation: Simulation, stored: StoredRuns, seeding: int = 0) -> Simulation:
    """Returns the simulation with the seed and options of the stored runs, and by default with
    their version of the seeding."""
    handler = simulation.simulator.handler
    if not stored.options.get("proposal"):
        handler = handler_for(stored.is_inflated())
    simulator = simulation.simulator.variant(handler, seeding or stored.seeding)
    size = simulation.vectorize and (stored.vectorize or simulation.vectorize)
    return Simulation(simulator, stored.options["seed"], 0, simulation.timeout, size)


def _refuse_restart(simulation: Simulation, stored: StoredRuns, hidden: list[Quantity]) -> None:
    """Raises if hidden state is where it was when the stored runs began, or if a sort has lost the
    first of those runs, which would show that."""
    if hidden and not stored.is_sorted:
        with closing(simulation):
            again = run_again(simulation, list(first := stored.first()))
        moved = {quantity for _, quantity in differences(first, again, tolerance=0)}
        kept = {quantity for number in again for quantity in first[number].numbers} - moved
        hidden = [quantity for quantity in hidden if quantity in kept]
    for quantity in hidden:
        raise RepeatedDrawsError(
            f"{quantity} of {simulation.model_name} depends on state that no seed sets and that "
            "starts again in a new process, so new traces would repeat the draws of those in "
            f"{stored.folder.location()}. {ADVICE}, and write to another folder"
        )
