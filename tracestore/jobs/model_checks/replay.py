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
        num_traces: How many traces this process is about to make.
    """
    known = [runs for runs in earlier if runs.options.get("code") == code]
    stored = (known or earlier)[-1]
    remedy = (
        "Write the changed model to another folder, or pass allow_changed_model=True "
        "(--allow-changed-model) to mix the two"
    )
    replay = _ReplayCheck(stored, bool(known), num_traces, remedy, oldest=earlier[0])
    run_check(replay.check, _with_stored_options(simulation, stored), engine)


def require_one_model(
    own: list[StoredRuns], simulation: Simulation, engine: Engine, num_traces: int
) -> None:
    """Refuses a job of `num_traces` if the processes that shared it had different models."""
    remedy = (
        "The processes that shared the job had different models, as when a module draws random "
        "numbers as it is imported. Draw those from a generator with a fixed seed"
    )
    for stored in own:
        runs = min(len(stored.sizes), max(num_traces // 8, 2))  # One from each shelf.
        replay = _ReplayCheck(stored, True, round(runs / SHARE), remedy)
        run_check(replay.check, _with_stored_options(simulation, stored), engine)


@dataclass(frozen=True)
class _ReplayCheck:
    """Runs some stored traces again, and raises if the model now gives others.

    Attributes:
        same_code: Whether the model's code has the digest that it had for the stored traces.
        num_traces: The size of the job, which decides how many runs the check can afford.
        remedy: What a refusal tells the user to do.
        oldest: The dataset's earliest comparable runs, if traces are about to be added. Any hidden
            state was fresh when those began.
    """

    stored: StoredRuns
    same_code: bool
    num_traces: int
    remedy: str
    oldest: StoredRuns | None = None

    def check(self, simulation: Simulation, in_child: bool) -> bool:
        """Makes the check, as `run_check` calls it. Returns False if no run ended in time."""
        paired = bool(self.stored.vectorize) == bool(simulation.vectorize)
        comparison = Comparison(simulation, self.same_code, paired)
        if not comparison.run(self.stored, self.num_traces):
            return False
        change = comparison.change()
        if self.oldest and comparison.may_have_state and in_child and not change:
            hidden = find_hidden_state(_with_stored_options(simulation, self.stored, SEEDING), 0)
            _refuse_restart(_with_stored_options(simulation, self.oldest), self.oldest, hidden)
            # Without a change of the code, a shift is more likely a clock or a timing.
            change = "" if self.same_code else comparison.shift(comparison.unsteady - set(hidden))
        if change:
            raise JobConflictError(
                f"{simulation.model_name} gives other traces than seed {simulation.seed} has in "
                f"{self.stored.folder.location()}: {change}. {self.remedy}"
            )
        return True


def _with_stored_options(
    simulation: Simulation, stored: StoredRuns, seeding: int = 0
) -> Simulation:
    """Returns a simulation with the seed and options of some stored runs.

    It has their version of the seeding, unless `seeding` gives another.
    """
    handler = simulation.simulator.handler
    if not stored.options.get("proposal"):
        handler = handler_for(stored.is_inflated())
    simulator = simulation.simulator.variant(handler, seeding or stored.seeding)
    size = simulation.vectorize and (stored.vectorize or simulation.vectorize)
    return Simulation(simulator, stored.options["seed"], 0, simulation.timeout, size)


def _refuse_restart(simulation: Simulation, stored: StoredRuns, hidden: list[Quantity]) -> None:
    """Raises if the `hidden` quantities would repeat the draws of the stored runs.

    They would if the first stored run comes out as it did before. A sort has lost track of that
    run, so for sorted runs any hidden state is refused.
    """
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
