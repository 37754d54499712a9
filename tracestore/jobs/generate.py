"""The job of `save_dataset`: checks the model, and writes the shelves that a seed still lacks."""

from __future__ import annotations

import inspect
import json
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from tracestore.errors import RepeatedDrawsError, SimulatorError
from tracestore.jobs import lifecycle
from tracestore.jobs.draws import FEWEST_TRACES
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.executors.forking import can_fork
from tracestore.jobs.generate_plans import (
    GenerateOptions,
    claim_seed,
    complete_chain,
    existing_plans,
    is_finished_and_sound,
    trace_numbers,
)
from tracestore.jobs.model_checks.hidden_state import SMALL_JOB, guard_restarts, refuse_hidden_state
from tracestore.jobs.model_checks.replay import require_one_model, require_same_model
from tracestore.jobs.model_checks.stored_runs import comparable_runs, runs_of
from tracestore.jobs.repeats import refuse_repeats
from tracestore.jobs.simulation import RunLog, Simulation
from tracestore.simulate.model.code import code_digest, keep_digest, may_draw_with_fixed_seed
from tracestore.simulate.model.files import flush_files
from tracestore.simulate.model.identity import arguments_digest, describe_value
from tracestore.simulate.randomness.generators import SEEDING
from tracestore.simulate.runner import ModelRunner, stop_program, warn_of_unknown_families
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import Location, local_path
from tracestore.storage.manifest.records import Job, Plan, origin_of, refusal_name
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.shelf.writer import CHUNK_BYTES
from tracestore.trace.site import Site
from tracestore.trace.values import capture_value

#: A vectorized job is quickest if each chunk of traces that it writes fits in the CPU's caches.
_VECTORIZED_CHUNK_BYTES = 1 << 20


def generate(
    simulator: ModelRunner, destination: Location, *, engine: Engine, **settings: Any
) -> bool:
    """Writes this process's share of a seed's traces, and says whether all are there now.

    Args:
        simulator: The model with its arguments.
        destination: The dataset's folder.
        engine: Runs the writing of the shelves, here or in other processes.
        settings: The fields of `GenerateOptions`.
    """
    path, options = local_path(destination), GenerateOptions(**settings)
    _check_arguments(simulator, options.vectorize)
    if engine.is_parallel or options.timeout is not None:
        simulator.check_parallel()
    recipe, call = _recipe(simulator, options.vectorize), simulator.call
    code = code_digest(simulator.roots)
    found = lifecycle.prepare(path)
    with ExitStack() as stack:
        if engine.is_parallel:
            flush_files(*simulator.roots)
        if (seed := options.seed) is None:
            seed = claim_seed(path, found, call, recipe | options.request(), stack)
        recipe["seed"] = seed
        simulation = Simulation(
            simulator, seed, options.max_failures, options.timeout, options.vectorize
        )
        stack.enter_context(closing(simulation))
        stack.callback(stop_program, simulator.model)
        stack.callback(keep_digest, simulator.roots, code)

        arguments = arguments_digest(*simulator.roots, vectorized=bool(options.vectorize))
        earlier = []
        if not options.allow_changed_model:
            earlier = comparable_runs(found, call, arguments, recipe)
        existing = existing_plans(path, found, call, recipe, options, will_replay=bool(earlier))
        missing = options.num_traces - _count_stored(found, existing)
        if earlier:
            require_same_model(earlier, simulation, engine, code, missing // options.array_size)
        _check_processes(simulation, engine, options, missing)

        stored = {name: value for name, value in recipe.items() if value is not None}
        stored |= {"model": call.public, "origin": f"{origin_of(seed, call.private):016x}"}
        stored |= {"seeding": SEEDING, "code": code, "arguments": arguments}
        plans = complete_chain(path, found, existing, stored, options, stack)
        return _ChainWriter(path, simulation, engine, options).write(found, plans)


class _ChainWriter:
    """Writes the missing shelves of a seed's jobs, counts their failures and checks the result."""

    def __init__(
        self, path: Path, simulation: Simulation, engine: Engine, options: GenerateOptions
    ) -> None:
        self._path, self._simulation, self._engine = path, simulation, engine
        self._own_parts = slice(options.task, None, options.num_tasks)
        is_array = options.array_size > 1
        self._is_shared = is_array or engine.is_parallel
        # Unlike a fork, these processes import the model anew, and it may draw numbers then.
        imports = is_array or engine.executor is not None or (self._is_shared and not can_fork())
        self._compares_processes = imports and not options.allow_changed_model
        self._warned_families: set[str] = set()
        self._earlier_failures = self._job_failures = 0
        self._counts: Counter[str] = Counter()

    def write(self, found: FolderScan, plans: list[Plan]) -> bool:
        """Writes this task's share of each job, and says whether all the jobs are finished."""
        own = {plan.id: range(plan.parts or 0)[self._own_parts] for plan in plans}
        todo = {p.id: [n for n in found.missing_parts(p) if n in own[p.id]] for p in plans}
        total, left = (
            sum(len(trace_numbers(plan, part)) for plan in plans for part in parts[plan.id])
            for parts in (own, todo)
        )
        self._engine.expect(total, total - left)
        finished = True
        for plan in plans:
            self._job_failures = 0
            if plan is plans[-1] or not is_finished_and_sound(found, plan):
                self._write_parts(plan, todo[plan.id])
                check = partial(self._check_job, todo[plan.id])
                finished &= lifecycle.finish(self._path, plan, todo[plan.id], check=check)
            before = found.job(plan.id)
            self._earlier_failures += self._job_failures or len(before.failures if before else ())
        if left:
            for doubt in self._simulation.simulator.handler.doubts(self._counts):
                warnings.warn(doubt, stacklevel=4)
        return finished

    def _write_parts(self, plan: Plan, parts: list[int]) -> None:
        if parts:  # The model may have been fixed since the job was refused.
            (self._path / refusal_name(plan.id)).unlink(missing_ok=True)
        write = partial(_write_shelf, self._path, plan, self._simulation)
        try:
            lifecycle.write_parts(self._path, plan, parts, write, self._engine, self._on_shelf)
        except RepeatedDrawsError as error:
            lifecycle.note_refusal(self._path, plan, error)
            raise

    def _on_shelf(self, result: tuple[RunLog, list[Site]]) -> None:
        log, opaque_sites = result
        self._counts += log.counts
        warn_of_unknown_families(opaque_sites, self._warned_families)
        self._set_failures(self._job_failures + len(log.failures))

    def _check_job(self, written: list[int], job: Job, found: FolderScan) -> None:
        """Raises if a job that has all its shelves has too many failures or repeated draws."""
        self._set_failures(len(job.failures))
        if any(each.plan.id == job.plan.id for each in found.finished):
            return
        with lifecycle.refusing(self._path, job.plan):
            is_drawn = partial(may_draw_with_fixed_seed, self._simulation.simulator.roots)
            has_equal_values = refuse_repeats(found, job, written, is_drawn)
            if len(job.shelves or ()) < 2:
                return
            if has_equal_values and self._is_shared and job.count < SMALL_JOB:
                # Equal values in so few traces may be chance. So probe the model for hidden state
                # as thoroughly as for a larger job.
                refuse_hidden_state(self._simulation, self._engine, SMALL_JOB)
            if self._compares_processes:
                require_one_model(runs_of(found, job), self._simulation, self._engine, job.count)

    def _set_failures(self, count: int) -> None:
        """Notes the current job's number of failures, and raises if the seed has too many."""
        self._job_failures = count
        total, limit = self._earlier_failures + count, self._simulation.max_failures
        if count and total > limit:
            raise SimulatorError(
                f"{total} runs of {self._simulation.model_name} have failed, and "
                f"max_failures is {limit}; finished shelves stay, and a higher limit continues"
            )


def _write_shelf(
    path: Path, plan: Plan, simulation: Simulation, part: int
) -> tuple[RunLog, list[Site]]:
    """Simulates and publishes a shelf. Returns its log, and a site for each family that has no
    codec."""
    log, opaque = RunLog(), {}
    chunk_bytes = _VECTORIZED_CHUNK_BYTES if simulation.vectorize else CHUNK_BYTES

    def chunks() -> Iterator[Rows]:
        for rows in simulation.chunks(trace_numbers(plan, part), chunk_bytes, log):
            opaque.update({site.distribution: site for site in rows.site_table.opaque_sites()})
            yield rows

    lifecycle.publish_shelf(path, plan, part, chunks(), log.failures)
    return log, list(opaque.values())


def _recipe(simulator: ModelRunner, vectorize: int | None) -> dict[str, Any]:
    """Returns the options that, with the model and the seed, decide the traces."""
    return {
        "proposal": None,
        **simulator.handler.options(),
        "prune": simulator.prune,
        "vectorize": vectorize,
        "tags": {name: _describe_tag(value) for name, value in simulator.tags.items()} or None,
    }


def _describe_tag(tag: Any) -> Any:
    """Returns a job's tag as JSON, or else a description of it. Raises if no trace can hold it."""
    capture_value(tag)
    tag = tag.tolist() if hasattr(tag, "tolist") else tag
    try:
        return json.loads(json.dumps(tag, allow_nan=False))
    except (TypeError, ValueError):
        return describe_value(tag)


def _count_stored(found: FolderScan, plans: dict[int, Plan]) -> int:
    shelves = ((plan, part) for plan in plans.values() for part in found.parts.get(plan.id, ()))
    return sum(len(trace_numbers(plan, part)) for plan, part in shelves)


def _check_arguments(simulator: ModelRunner, vectorize: int | None) -> None:
    """Raises if the model can't take its arguments, since a plan with those could never finish."""
    if inspect.isfunction(simulator.model) or inspect.ismethod(simulator.model):
        args = (vectorize, *simulator.args) if vectorize else simulator.args
        try:
            inspect.signature(simulator.model, follow_wrapped=False).bind(*args, **simulator.kwargs)
        except TypeError as error:
            message = f"can't call {simulator.call.public}: {error}"
            if vectorize or "missing" in str(error):
                message += "; with vectorize=, its first argument is the number of traces to make"
            raise TypeError(message) from None


def _check_processes(
    simulation: Simulation, engine: Engine, options: GenerateOptions, missing: int
) -> None:
    """Raises if the job's processes would repeat one another's draws, or if a program can't start.

    This comes before the plan is published, so that a mistake leaves no unfinished job.
    """
    if _needs_several_processes(simulation, engine, options, missing):
        # The first task of a job array probes as thoroughly as the whole job affords.
        affordable = missing // options.array_size if options.task else missing
        refuse_hidden_state(simulation, engine, affordable)
    elif simulation.simulator.program and missing > 0:
        engine.run(partial(_start_program, simulation), [None])
        if engine.is_parallel:
            simulation.close()
        guard_restarts(simulation)


def _start_program(simulation: Simulation, _: None) -> None:
    simulation.first_try([])  # Asking for no runs only starts the model's process.


def _needs_several_processes(
    simulation: Simulation, engine: Engine, options: GenerateOptions, missing: int
) -> bool:
    """Says whether several processes make the missing traces, or may do so after a crash.

    A handful of traces doesn't count, since it isn't worth the runs of a probe.
    """
    if missing < FEWEST_TRACES:
        return False
    can_restart = engine.isolate or simulation.timeout or simulation.simulator.program
    if simulation.max_failures and can_restart:
        return True
    has_several_shelves = missing > options.file_size(missing)
    return has_several_shelves and (engine.is_parallel or options.array_size > 1)
