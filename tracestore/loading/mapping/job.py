"""The job of `map_dataset`. Each shelf is made from one range of the source's traces, in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tracestore.errors import JobConflictError
from tracestore.jobs import lifecycle
from tracestore.jobs.executors.engine import Engine, advance
from tracestore.jobs.sources import Sources
from tracestore.loading.mapping.comparing import ROUNDING, differences, observations_of
from tracestore.loading.mapping.function import Function, SeededFunction
from tracestore.loading.mapping.trial import MapTrial, try_function
from tracestore.loading.stored import StoredTraces
from tracestore.messages import quoted
from tracestore.simulate.model.code import code_digest, keep_digest
from tracestore.simulate.model.identity import describe_call
from tracestore.simulate.randomness.seeding import fresh_seed
from tracestore.storage.block_cache import BlockCache
from tracestore.storage.columnar.rows import Rows, unite
from tracestore.storage.manifest.records import Failure, Plan
from tracestore.storage.manifest.scan import FolderScan
from tracestore.storage.manifest.snapshot import take_snapshot
from tracestore.storage.shelf.writer import CHUNK_BYTES
from tracestore.storage.store import Store

_SHELVES, _FILE_TRACES, _FILE_BYTES = 16, 100_000, 256 << 20
_FEWEST_TRACES, _BATCH_TRACES, _BATCH_BYTES = 64, 1024, 16 << 20
#: A shelf's traces are sorted in chunks, so reading them in order needs a chunk's blocks at once.
_CACHE_BYTES = 2 * CHUNK_BYTES
_COMPARED_SHELVES = 8


def map_traces(
    function: Function, source: StoredTraces, path: Path, seed: int | None, engine: Engine
) -> None:
    """Writes the shelves that the destination lacks, and finishes the job."""
    sources = Sources([source.as_source()], path, "map")
    source = source.strict()
    found = lifecycle.prepare(path)
    code, name = code_digest((function,)), describe_call(function, (), {}).public
    plan = _existing_plan(path, found, source.fingerprint, seed, code)
    if seed is None:
        seed = plan.options["seed"] if plan else fresh_seed()
    seeded, trials = SeededFunction(function, seed), list[MapTrial]()
    try:
        engine.run(partial(try_function, seeded), [source], trials.append)
        if plan is None:
            options = {"source": source.fingerprint, "function": name, "seed": seed, "code": code}
            plan = _begin(path, found, sources, options, trials[0].trace_bytes)
        task = _MapTask(path, plan, seeded, source, trials[0], sources.failures)
        if found.parts.get(plan.id):
            _require_same_function(task, found, plan.options["code"] == code, engine)
        parts = found.missing_parts(plan)
        engine.expect(source.count, source.count - sum(len(task.span(part)) for part in parts))
        lifecycle.write_parts(path, plan, parts, task.write, engine)
    finally:
        keep_digest((function,), code)
    lifecycle.finish(path, plan, parts)


@dataclass(frozen=True)
class _MapTask:
    """Writes or checks the shelves of a map, in this process or in a worker."""

    path: Path
    plan: Plan
    function: SeededFunction
    source: StoredTraces
    trial: MapTrial
    failures: list[Failure]

    def span(self, part: int) -> range:
        """Returns the indices of a shelf's traces."""
        count, parts = self.source.count, self.plan.parts or 1
        return range(count * part // parts, count * (part + 1) // parts)

    def write(self, part: int) -> None:
        failures = () if part else self.failures
        lifecycle.publish_shelf(self.path, self.plan, part, self._chunks(part), failures)

    def compare(self, stored: Store, is_thorough: bool, number: int) -> None:
        """Raises unless the function recreates the first batch of a stored shelf, or all its
        batches if `is_thorough` is set."""
        start, cache = stored.starts[number], BlockCache(_CACHE_BYTES)
        for rows in self._batches(stored.shelves[number].entry.part):
            indices = list(range(start, start := start + rows.count))
            old, new = map(observations_of, (stored.read(stored.positions(indices), cache), rows))
            if is_thorough:  # Noise that never repeats can't show that edited code is the same.
                changed = differences(old, new, 0)
            else:
                changed = differences(old, new, ROUNDING) - self.trial.unsteady
            if changed:
                raise JobConflictError(
                    f"the function gives another {quoted(changed)} than the map {self.plan.id} has "
                    f"stored in {self.path}; write to another folder, or delete this one"
                )
            if not is_thorough:
                return

    def _batches(self, part: int) -> Iterator[Rows]:
        """Yields a shelf's traces in batches of even sizes, so that none has a lone trace."""
        self.trial.repeat(self.function, self.source)
        span, cache = self.span(part), BlockCache(_CACHE_BYTES)
        batches = -(-len(span) // self.plan.options["batch_size"])
        for start, stop in pairwise(len(span) * n // batches for n in range(batches + 1)):
            yield self.function(self.source.batch(list(span[start:stop]), cache))

    def _chunks(self, part: int) -> Iterator[Rows]:
        """Yields a shelf's traces in large chunks, since only the traces of one chunk are grouped
        by structure on disk."""
        waiting, size = [], 0
        for rows in self._batches(part):
            waiting.append(rows)
            advance(rows.count)
            if (size := size + rows.row_bytes().sum()) >= _BATCH_BYTES:
                yield unite(waiting)
                waiting, size = [], 0
        yield unite(waiting)


def _existing_plan(
    path: Path, found: FolderScan, source: str, seed: int | None, code: str
) -> Plan | None:
    """Returns the plan of this map if it was begun, and refuses a folder with anything else."""
    for job in found.jobs:
        plan = job.plan
        if plan.kind != "map" or plan.options.get("source") != source:
            what = "a map of other traces" if plan.kind == "map" else "a dataset"
            raise JobConflictError(f"{path} already holds {what}; map into another folder")
        if seed is not None:
            lifecycle.require_same(path, plan, {"seed": seed})
        if job.shelves or found.parts.get(plan.id) or plan.options["code"] == code:
            return plan
        lifecycle.withdraw(path, plan)  # Its record would name code that made none of the traces.
    return None


def _begin(
    path: Path, found: FolderScan, sources: Sources, options: dict[str, Any], trace_bytes: int
) -> Plan:
    """Publishes the plan. Its sizes decide the noise, so they never depend on the workers."""
    size = min(max(-(-sources.count // _SHELVES), _FEWEST_TRACES), _FILE_TRACES)
    size = min(size, max(_FILE_BYTES // trace_bytes, _FEWEST_TRACES))
    batch_size = min(max(_BATCH_BYTES // trace_bytes, 1), _BATCH_TRACES)
    options = {**options, "batch_size": batch_size, **sources.inherited_options()}
    parts, identity = -(-sources.count // size), options["source"]
    plan = lifecycle.new_plan(
        found, "map", identity, parts, options, sources.metadata, sources.history
    )
    return lifecycle.begin(path, plan)


def _require_same_function(
    task: _MapTask, found: FolderScan, same_code: bool, engine: Engine
) -> None:
    """Raises unless the function recreates the stored traces: a few batches of them, or all if its
    code has changed."""
    stored = Store([take_snapshot(found.folder, allow_incomplete=True)])
    count = len(stored.shelves)
    chosen = np.linspace(0, count - 1, min(count, _COMPARED_SHELVES) if same_code else count)
    compare = partial(task.compare, stored, not same_code)
    engine.run(compare, chosen.round().astype(np.int64).tolist())
    stored.close()
