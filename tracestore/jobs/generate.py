"""Generating a dataset. All the traces of one seed are made by a chain of jobs: the first from
trace 0, and one more each time that the seed is extended."""

from __future__ import annotations

import inspect
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from tracestore.arguments import timeout_seconds, whole_number
from tracestore.errors import (
    CorruptDatasetError,
    JobConflictError,
    RepeatedDrawsError,
    SimulatorError,
)
from tracestore.jobs import lifecycle
from tracestore.jobs.draws import FEWEST_TRACES
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.executors.forking import can_fork
from tracestore.jobs.hidden_state import SMALL_JOB, guard_restarts, refuse_hidden_state
from tracestore.jobs.repeats import refuse_repeats
from tracestore.jobs.replay import require_one_model, require_same_model
from tracestore.jobs.simulation import Simulation
from tracestore.jobs.stored_runs import comparable_runs, runs_of
from tracestore.simulate.model.code import code_digest, keep_digest, may_draw_with_fixed_seed
from tracestore.simulate.model.files import flush_files
from tracestore.simulate.model.identity import Call, arguments_digest, describe_value
from tracestore.simulate.randomness.generators import SEEDING
from tracestore.simulate.randomness.seeding import fresh_seed
from tracestore.simulate.runner import ModelRunner, stop_program, warn_of_unknown_families
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs import atomic
from tracestore.storage.fs.folder import Location, local_path
from tracestore.storage.manifest.records import Failure, Job, Plan, origin_of, refusal_name
from tracestore.storage.manifest.scan import FolderScan, scan_folder
from tracestore.storage.shelf.writer import CHUNK_BYTES
from tracestore.trace.site import Site
from tracestore.trace.values import capture_value

#: A vectorized job is quickest while the traces that it sorts and writes stay in the caches.
_VECTORIZED_CHUNK_BYTES = 1 << 20


def generate(
    simulator: ModelRunner,
    destination: Location,
    num_traces: int,
    num_traces_per_file: int | None,
    *,
    seed: int | None,
    engine: Engine,
    metadata: Mapping[str, Any] | None = None,
    max_failures: int = 0,
    timeout: float | None = None,
    vectorize: int | None = None,
    allow_changed_model: bool = False,
    task: int | None = None,
    num_tasks: int | None = None,
) -> bool:
    """Does this process's share, and says whether the traces are now all there."""
    path = local_path(destination)
    max_failures = whole_number("max_failures", max_failures, minimum=0)
    share = _share(task, num_tasks, seed)
    vectorize = None if vectorize is None else whole_number("vectorize", vectorize)
    _check_call(simulator, vectorize)
    timeout = timeout_seconds(timeout)
    if engine.is_parallel or timeout is not None:
        simulator.check_parallel()
    recipe = {
        "proposal": None,
        **simulator.handler.options(),
        "prune": simulator.prune,
        "vectorize": vectorize,
        "tags": {name: _plain(value) for name, value in simulator.tags.items()} or None,
    }
    call, code = simulator.call, code_digest(simulator.roots)
    request: dict[str, Any] = {"num_traces": whole_number("num_traces", num_traces)}
    if num_traces_per_file is not None:
        request["num_traces_per_file"] = whole_number("num_traces_per_file", num_traces_per_file)
    if metadata is not None:
        request["metadata"] = lifecycle.plain(metadata)
    if seed is not None:
        seed = whole_number("seed", seed, minimum=0)

    found = lifecycle.prepare(path)
    with ExitStack() as held:
        if engine.is_parallel:
            flush_files(*simulator.roots)
        if seed is None:
            seed = _claim_seed(path, found, call, {**recipe, **request}, held)
        simulation = Simulation(simulator, seed, max_failures, timeout, vectorize)
        held.enter_context(closing(simulation))
        held.callback(stop_program, simulator.model)
        recipe["seed"], tasks = seed, share.step or 1
        held.callback(keep_digest, simulator.roots, code)
        arguments = arguments_digest(*simulator.roots, vectorized=bool(vectorize))
        earlier = [] if allow_changed_model else comparable_runs(found, call, arguments, recipe)
        begun = _begun(path, found, call, recipe, request, replayed=bool(earlier))
        missing = request["num_traces"] - _count_stored(found, begun)
        if earlier:
            require_same_model(earlier, simulation, engine, code, missing // tasks)
        if _starts_several_processes(simulation, engine, request, missing, tasks):
            # Of a job array, the first task looks as closely as the whole job affords.
            refuse_hidden_state(simulation, engine, missing // tasks if share.start else missing)
        elif simulator.program and missing > 0:
            engine.run(partial(_start_program, simulation), [None], lambda _: None)
            if engine.is_parallel:
                simulation.close()
            guard_restarts(simulation)
        options = {name: value for name, value in recipe.items() if value is not None}
        options |= {"model": call.public, "origin": f"{origin_of(seed, call.private):016x}"}
        options |= {"seeding": SEEDING, "code": code, "arguments": arguments}
        plans = _chain(path, found, begun, options, request, held, tasks)
        run = _Run(path, simulation, engine, tasks, allow_changed_model)
        return run.complete(found, plans, share)


class _Run:
    """Writes the missing shelves of a chain, counts its failures and checks its results."""

    def __init__(
        self, path: Path, simulation: Simulation, engine: Engine, tasks: int, may_differ: bool
    ) -> None:
        self._is_shared = tasks > 1 or engine.is_parallel
        # Unlike a fork, these processes import the model anew, and it may draw numbers then.
        imports = tasks > 1 or engine.executor is not None or (self._is_shared and not can_fork())
        self._compares_processes = imports and not may_differ
        self._path, self._simulation, self._engine = path, simulation, engine
        self._told: set[str] = set()
        self._earlier = self._current = 0
        self._counts: Counter[str] = Counter()

    def complete(self, found: FolderScan, plans: list[Plan], share: slice) -> bool:
        mine = {plan.id: range(plan.parts or 0)[share] for plan in plans}
        todo = {p.id: [n for n in found.missing_parts(p) if n in mine[p.id]] for p in plans}
        total, left = (
            sum(len(_numbers(plan, part)) for plan in plans for part in parts[plan.id])
            for parts in (mine, todo)
        )
        self._engine.expect(total, total - left)
        finished = True
        for plan in plans:
            self._current = 0
            if plan is plans[-1] or not _is_settled(found, plan):
                self._write(plan, todo[plan.id])
                vet = partial(self._vet, todo[plan.id])
                finished &= lifecycle.finish(self._path, plan, todo[plan.id], vet=vet)
            before = found.job(plan.id)
            self._earlier += self._current or len(before.failures if before else ())
        if left:
            for doubt in self._simulation.simulator.handler.doubts(self._counts):
                warnings.warn(doubt, stacklevel=4)
        return finished

    def _write(self, plan: Plan, parts: list[int]) -> None:
        if parts:  # The model may have been mended since it was refused.
            atomic.remove(self._path / refusal_name(plan.id))
        write = partial(_write_shelf, self._path, plan, self._simulation)
        try:
            lifecycle.write_parts(self._path, plan, parts, write, self._engine, self._note)
        except RepeatedDrawsError as error:
            lifecycle.note_refusal(self._path, plan, error)
            raise

    def _note(self, result: tuple[int, list[Site], Counter[str]]) -> None:
        failures, sites, counts = result
        self._counts += counts
        warn_of_unknown_families(sites, self._told)
        self._count(self._current + failures)

    def _vet(self, written: list[int], job: Job, found: FolderScan) -> None:
        """Checks a job that has all its shelves."""
        self._count(len(job.failures))
        if any(each.plan.id == job.plan.id for each in found.finished):
            return
        with lifecycle.refusing(self._path, job.plan):
            is_drawn = partial(may_draw_with_fixed_seed, self._simulation.simulator.roots)
            has_equal_values = refuse_repeats(found, job, written, is_drawn)
            if len(job.shelves or ()) < 2:
                return
            if has_equal_values and self._is_shared and job.count < SMALL_JOB:
                # So few traces prove nothing, but they are reason enough for a thorough probe.
                refuse_hidden_state(self._simulation, self._engine, SMALL_JOB)
            if self._compares_processes:
                require_one_model(runs_of(found, job), self._simulation, self._engine, job.count)

    def _count(self, failures: int) -> None:
        self._current, limit = failures, self._simulation.max_failures
        if failures and self._earlier + failures > limit:
            raise SimulatorError(
                f"{self._earlier + failures} runs of {self._simulation.model} have failed, and "
                f"max_failures is {limit}; finished shelves stay, and a higher limit continues"
            )


def _write_shelf(
    path: Path, plan: Plan, simulation: Simulation, part: int
) -> tuple[int, list[Site], Counter[str]]:
    """Returns the number of failures, the sites of families without a codec, and the counts."""
    failures, opaque, before = list[Failure](), {}, simulation.counts.copy()
    chunk_bytes = _VECTORIZED_CHUNK_BYTES if simulation.vectorize else CHUNK_BYTES

    def chunks() -> Iterator[Rows]:
        for rows in simulation.chunks(_numbers(plan, part), chunk_bytes, failures):
            opaque.update({site.distribution: site for site in rows.site_table.opaque_sites()})
            yield rows

    lifecycle.publish_shelf(path, plan, part, chunks(), failures)
    return len(failures), list(opaque.values()), simulation.counts - before


def _numbers(plan: Plan, part: int) -> range:
    """The numbers of the traces in a shelf."""
    size = plan.options["num_traces_per_file"]
    return range(plan.options["start"], plan.options["num_traces"])[part * size : (part + 1) * size]


def _check_call(simulator: ModelRunner, vectorize: int | None) -> None:
    """A mistyped argument is refused before it is written into a plan that can never finish."""
    if inspect.isfunction(simulator.model) or inspect.ismethod(simulator.model):
        try:
            signature = inspect.signature(simulator.model, follow_wrapped=False)
            signature.bind(*[vectorize] * bool(vectorize), *simulator.args, **simulator.kwargs)
        except TypeError as error:
            hint = "; with vectorize=, its first argument is the number of traces to make"
            hint *= bool(vectorize) or "missing" in str(error)
            raise TypeError(f"can't call {simulator.call.public}: {error}{hint}") from None


def _start_program(simulation: Simulation, _: None) -> None:
    """A mistyped command, too, is refused before it is written into a plan."""
    simulation.first_try([])


def _plain(tag: Any) -> Any:
    """A tag of the job as its plan has it. One that can't be stored is refused here."""
    capture_value(tag)
    tag = tag.tolist() if hasattr(tag, "tolist") else tag
    try:
        return json.loads(json.dumps(tag, allow_nan=False))
    except (TypeError, ValueError):
        return describe_value(tag)


def _share(task: int | None, num_tasks: int | None, seed: int | None) -> slice:
    if task is None and num_tasks is None:
        return slice(None)
    if task is None or num_tasks is None or seed is None:
        raise ValueError("a job array needs task, num_tasks and a seed that all its tasks share")
    task, num_tasks = whole_number("task", task, minimum=0), whole_number("num_tasks", num_tasks)
    if task >= num_tasks:
        raise ValueError(f"task counts from 0, so it must be below {num_tasks}, not {task}")
    return slice(task, None, num_tasks)


def _starts_several_processes(
    simulation: Simulation, engine: Engine, request: dict[str, Any], missing: int, tasks: int
) -> bool:
    """Says whether several processes make the missing traces, or may do so after a crash. A
    handful of traces isn't worth the runs of a probe, and doesn't count."""
    if missing < FEWEST_TRACES:
        return False
    restarts = engine.isolate or simulation.timeout or simulation.simulator.program
    if simulation.max_failures and restarts:
        return True
    has_shelves = missing > _file_size(request, missing, tasks, simulation.vectorize)
    return has_shelves and (engine.is_parallel or tasks > 1)


def _count_stored(found: FolderScan, begun: dict[int, Plan]) -> int:
    return sum(len(_numbers(p, n)) for p in begun.values() for n in found.parts.get(p.id, ()))


def _require_same(path: Path, plan: Plan, call: Call, options: Mapping[str, Any]) -> None:
    held = plan.options.get("model")
    model = held if held in call.spellings() else call.public
    lifecycle.require_same(path, plan, {"model": model, **options})


def _is_open(found: FolderScan, job_id: str) -> bool:
    job = found.job(job_id)
    return job is not None and not found.is_whole(job)


def _is_settled(found: FolderScan, plan: Plan) -> bool:
    """Says whether a job is finished and sound, so that extending its seed can leave it alone."""
    job = found.job(plan.id)
    return job is not None and found.is_whole(job) and not found.recoverable_errors


def _claim_seed(
    path: Path, found: FolderScan, call: Call, wanted: dict[str, Any], held: ExitStack
) -> int:
    """The seed of an interrupted job that matches, or else a fresh one."""
    conflict = None
    for job in _generating(path, found):
        if _is_open(found, job.plan.id):
            with ExitStack() as claim:
                free = claim.enter_context(lifecycle.running(path, job.plan.id))
                # The lock is also free if the job has ended since the folder was scanned.
                if free and _is_open(scan_folder(found.folder), job.plan.id):
                    try:
                        _require_same(path, job.plan, call, wanted)
                    except JobConflictError as error:
                        conflict = f"{error}, or give a seed to append beside that unfinished job"
                    else:
                        held.push(claim.pop_all())
                        return job.plan.options["seed"]
    if conflict:
        raise JobConflictError(conflict)
    return fresh_seed()


def _begun(
    path: Path,
    found: FolderScan,
    call: Call,
    recipe: dict[str, Any],
    request: dict[str, Any],
    replayed: bool,
) -> dict[int, Plan]:
    """Returns the seed's plans by their first trace, provided that they agree with this call.

    Args:
        replayed: Stored traces will be run again. They then decide whether a network is the same,
            since its digest differs between processors.
    """
    seed = recipe["seed"]
    sorts = (job.plan for job in found.jobs if job.plan.kind == "sort")
    sources = (source.options for plan in sorts for source in plan.sources(str(path)))
    merged = any(each.get("seed") == seed and each["model"] in call.spellings() for each in sources)
    lifecycle.require_not_sorted(found, "generate", [seed, 0], merged)
    plans = [job.plan for job in _generating(path, found) if job.plan.options["seed"] == seed]
    stop = request["num_traces"]
    for plan in plans:
        proposals = plan.options.get("proposal"), recipe["proposal"]
        by_replay = replayed and found.parts.get(plan.id)
        if by_replay and all(str(each).startswith("network ") for each in proposals):
            _require_same(path, plan, call, {**recipe, "proposal": proposals[0]})
        else:
            _require_same(path, plan, call, recipe)
        if plan.options["num_traces"] == stop:
            lifecycle.require_same(path, plan, request)
    if (most := max((plan.options["num_traces"] for plan in plans), default=0)) > stop:
        raise JobConflictError(
            f"seed {seed} already has a job for {most:,} traces in {path}, more than the "
            f"{stop:,} asked for; ask for at least as many, or append with another seed"
        )
    return {plan.options["start"]: plan for plan in plans}


def _chain(
    path: Path,
    found: FolderScan,
    begun: dict[int, Plan],
    recipe: dict[str, Any],
    request: dict[str, Any],
    held: ExitStack,
    tasks: int,
) -> list[Plan]:
    """The plans that cover the seed's traces, beginning those that are new."""
    seed, stop, chain, start = recipe["seed"], request["num_traces"], [], 0
    while start < stop:
        if start not in begun or not _is_settled(found, begun[start]):
            held.enter_context(lifecycle.running(path, lifecycle.job_id("generate", [seed, start])))
        if start not in begun:
            end = min(later for later in (*begun, stop) if later > start)
            size = _file_size(request, end - start, tasks, recipe.get("vectorize"))
            span = {"start": start, "num_traces": end, "num_traces_per_file": size}
            options, parts = {**recipe, **span}, -(-(end - start) // size)
            plan = lifecycle.new_plan(
                found, "generate", [seed, start], parts, options, request.get("metadata")
            )
            begun[start] = lifecycle.begin(path, plan)
        chain.append(begun[start])
        start = chain[-1].options["num_traces"]
    return chain


def _generating(path: Path, found: FolderScan) -> list[Job]:
    jobs = [job for job in found.jobs if job.plan.kind == "generate"]
    for job in jobs:
        match job.plan.options:
            case {
                "seed": int(),
                "start": int(start),
                "num_traces": int(stop),
                "num_traces_per_file": int(size),
            } if 0 <= start < stop and size > 0:
                continue
        raise CorruptDatasetError(f"the plan of the job {job.plan.id} in {path} is malformed")
    return jobs


def _file_size(request: dict[str, Any], count: int, tasks: int, vectorize: int | None) -> int:
    """Returns the number of traces in a shelf.

    By default there are enough shelves to keep workers busy and lose little in a crash. That
    depends on the count and the size of the job array alone, so that independent tasks agree.
    """
    if "num_traces_per_file" in request:
        return request["num_traces_per_file"]
    size = min(max(-(-count // 16), 100), 200_000 if vectorize else 20_000, max(count // tasks, 1))
    return size if vectorize is None else -(-size // vectorize) * vectorize
