"""Decides which jobs make the traces that a call of `save_dataset` asks for.

The traces of one seed are made by a chain of jobs: the first starts at trace 0, and each extension
of the seed adds another. A *recipe* is the options that decide the traces, such as `vectorize`,
which all jobs of a chain must share.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracestore.arguments import timeout_seconds, whole_number
from tracestore.errors import CorruptDatasetError, JobConflictError
from tracestore.jobs import lifecycle
from tracestore.jobs.metadata import as_json
from tracestore.simulate.model.identity import Call
from tracestore.simulate.randomness.seeding import fresh_seed
from tracestore.storage.manifest.records import Job, Plan
from tracestore.storage.manifest.scan import FolderScan, scan_folder


@dataclass
class GenerateOptions:
    """The checked options of a `generate` job. `save_dataset` describes them."""

    num_traces: int
    num_traces_per_file: int | None = None
    seed: int | None = None
    metadata: Mapping[str, Any] | None = None
    max_failures: int = 0
    timeout: float | None = None
    vectorize: int | None = None
    allow_changed_model: bool = False
    task: int | None = None
    num_tasks: int | None = None

    def __post_init__(self) -> None:
        self.num_traces = whole_number("num_traces", self.num_traces)
        self.max_failures = whole_number("max_failures", self.max_failures, minimum=0)
        self.timeout = timeout_seconds(self.timeout)
        if self.num_traces_per_file is not None:
            self.num_traces_per_file = whole_number("num_traces_per_file", self.num_traces_per_file)
        if self.seed is not None:
            self.seed = whole_number("seed", self.seed, minimum=0)
        if self.vectorize is not None:
            self.vectorize = whole_number("vectorize", self.vectorize)
        if self.metadata is not None:
            self.metadata = as_json(self.metadata)
        if self.task is not None or self.num_tasks is not None:
            self._check_job_array()

    def _check_job_array(self) -> None:
        if self.task is None or self.num_tasks is None or self.seed is None:
            raise ValueError(
                "a job array needs task, num_tasks and a seed that all its tasks share"
            )
        self.task = whole_number("task", self.task, minimum=0)
        self.num_tasks = whole_number("num_tasks", self.num_tasks)
        if self.task >= self.num_tasks:
            raise ValueError(
                f"task counts from 0, so it must be below {self.num_tasks}, not {self.task}"
            )

    @property
    def array_size(self) -> int:
        """The number of tasks in the job array, or 1 if there is none."""
        return self.num_tasks or 1

    def request(self) -> dict[str, Any]:
        """Returns the options that a resumed job must match, and that an extension may change."""
        names = "num_traces", "num_traces_per_file", "metadata"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def file_size(self, count: int) -> int:
        """Returns the number of traces in each shelf, for a job of `count` traces.

        By default there are enough shelves to keep workers busy and lose little in a crash. That
        depends on the count and the size of the job array alone, so that independent tasks agree.
        """
        if self.num_traces_per_file is not None:
            return self.num_traces_per_file
        largest = min(200_000 if self.vectorize else 20_000, max(count // self.array_size, 1))
        size = min(max(-(-count // 16), 100), largest)
        return size if self.vectorize is None else -(-size // self.vectorize) * self.vectorize


def claim_seed(
    path: Path, found: FolderScan, call: Call, wanted: dict[str, Any], locks: ExitStack
) -> int:
    """Returns the seed of an interrupted job with the `wanted` options, or else a fresh seed.

    The lock of an interrupted job is added to `locks`, so that no other process claims it too.
    """
    conflict = None
    for job in _generate_jobs(path, found):
        if _is_unfinished(found, job.plan.id):
            with ExitStack() as claim:
                free = claim.enter_context(lifecycle.running(path, job.plan.id))
                # The lock is also free if the job has ended since the folder was scanned.
                if free and _is_unfinished(scan_folder(found.folder), job.plan.id):
                    try:
                        _require_same(path, job.plan, call, wanted)
                    except JobConflictError as error:
                        conflict = f"{error}, or give a seed to append beside that unfinished job"
                    else:
                        locks.push(claim.pop_all())
                        return job.plan.options["seed"]
    if conflict:
        raise JobConflictError(conflict)
    return fresh_seed()


def existing_plans(
    path: Path,
    found: FolderScan,
    call: Call,
    recipe: dict[str, Any],
    options: GenerateOptions,
    will_replay: bool,
) -> dict[int, Plan]:
    """Returns the seed's plans by their first trace. Raises if they disagree with this call.

    Args:
        will_replay: Whether stored traces will be run again. They then decide whether a network
            proposal is the same, since its digest differs between processors.
    """
    seed, stop = recipe["seed"], options.num_traces
    sorts = (job.plan for job in found.jobs if job.plan.kind == "sort")
    sources = (source.options for plan in sorts for source in plan.sources(str(path)))
    merged = any(each.get("seed") == seed and each["model"] in call.spellings() for each in sources)
    lifecycle.require_not_sorted(found, "generate", [seed, 0], merged)
    plans = [job.plan for job in _generate_jobs(path, found) if job.plan.options["seed"] == seed]
    for plan in plans:
        proposals = plan.options.get("proposal"), recipe["proposal"]
        is_replayed = will_replay and found.parts.get(plan.id)
        if is_replayed and all(str(each).startswith("network ") for each in proposals):
            _require_same(path, plan, call, {**recipe, "proposal": proposals[0]})
        else:
            _require_same(path, plan, call, recipe)
        if plan.options["num_traces"] == stop:
            lifecycle.require_same(path, plan, options.request())
    if (most := max((plan.options["num_traces"] for plan in plans), default=0)) > stop:
        raise JobConflictError(
            f"seed {seed} already has a job for {most:,} traces in {path}, more than the "
            f"{stop:,} asked for; ask for at least as many, or append with another seed"
        )
    return {plan.options["start"]: plan for plan in plans}


def complete_chain(
    path: Path,
    found: FolderScan,
    existing: dict[int, Plan],
    recipe: dict[str, Any],
    options: GenerateOptions,
    locks: ExitStack,
) -> list[Plan]:
    """Returns the plans that cover the seed's traces, after publishing those that are new.

    The locks of the unfinished jobs are added to `locks`.
    """
    seed, stop, chain, start = recipe["seed"], options.num_traces, [], 0
    while start < stop:
        plan, identity = existing.get(start), [seed, start]
        if plan is None or not is_finished_and_sound(found, plan):
            locks.enter_context(lifecycle.running(path, lifecycle.job_id("generate", identity)))
        if plan is None:
            end = min(later for later in (*existing, stop) if later > start)
            size = options.file_size(end - start)
            own = {**recipe, "start": start, "num_traces": end, "num_traces_per_file": size}
            parts = -(-(end - start) // size)
            plan = lifecycle.new_plan(found, "generate", identity, parts, own, options.metadata)
            plan = lifecycle.begin(path, plan)
        chain.append(plan)
        start = plan.options["num_traces"]
    return chain


def trace_numbers(plan: Plan, part: int) -> range:
    """Returns the numbers of the traces in one shelf of a job."""
    size = plan.options["num_traces_per_file"]
    return range(plan.options["start"], plan.options["num_traces"])[part * size : (part + 1) * size]


def is_finished_and_sound(found: FolderScan, plan: Plan) -> bool:
    """Says whether a job needs no more work, so that extending its seed can leave it alone."""
    job = found.job(plan.id)
    return job is not None and found.is_whole(job) and not found.recoverable_errors


def _is_unfinished(found: FolderScan, job_id: str) -> bool:
    job = found.job(job_id)
    return job is not None and not found.is_whole(job)


def _require_same(path: Path, plan: Plan, call: Call, options: Mapping[str, Any]) -> None:
    """Raises unless a plan has these options, and this call as any release describes it."""
    stored = plan.options.get("model")
    model = stored if stored in call.spellings() else call.public
    lifecycle.require_same(path, plan, {"model": model, **options})


def _generate_jobs(path: Path, found: FolderScan) -> list[Job]:
    """Returns the folder's `generate` jobs. Raises if the plan of one is malformed."""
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
