"""Runs a model for one batch of traces, which are kept in memory."""

from __future__ import annotations

import math
from collections import Counter
from contextlib import closing
from functools import partial
from typing import NamedTuple

from tracestore.arguments import whole_number
from tracestore.errors import SimulatorError
from tracestore.jobs.draws import FEWEST_TRACES
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.model_checks.hidden_state import guard_restarts, refuse_hidden_state
from tracestore.jobs.simulation import RunLog, Simulation
from tracestore.loading.batch.batch import Batch, joined
from tracestore.simulate.runner import ModelRunner
from tracestore.storage.manifest.records import Failure


class Simulated(NamedTuple):
    """The traces of some runs, what the handler counted, and the failures that were drawn again."""

    batch: Batch
    counts: Counter[str]
    failures: list[Failure]


def simulate_batch(
    simulator: ModelRunner,
    count: int,
    seed: int,
    workers: int = 1,
    vectorize: int | None = None,
    max_failures: int = 0,
    timeout: float | None = None,
) -> Simulated:
    """Returns the first `count` traces of a seed. The options are those of `save_dataset`."""
    engine, results = Engine(workers), list[tuple[int, Batch, RunLog]]()
    if engine.is_parallel or timeout is not None:
        simulator.check_parallel()
    if vectorize is not None:
        vectorize = min(whole_number("vectorize", vectorize), count)
    call_size = vectorize or 1
    step = math.ceil(count / (engine.workers * call_size)) * call_size
    shares = [range(start, min(start + step, count)) for start in range(0, count, step)]
    with closing(Simulation(simulator, seed, max_failures, timeout, vectorize)) as simulation:
        if len(shares) > 1 and count >= FEWEST_TRACES:
            refuse_hidden_state(simulation, engine, count)
        else:
            guard_restarts(simulation)
        engine.run(partial(_run, simulation), shares, results.append)
    _, batches, logs = zip(*sorted(results, key=lambda result: result[0]))
    failures = [failure for log in logs for failure in log.failures]
    if len(failures) > max_failures:  # Each worker has only counted its own.
        raise SimulatorError(
            f"{len(failures):,} runs of {simulation.model_name} failed, and max_failures is "
            f"{max_failures:,}; the first with {failures[0].error}"
        )
    return Simulated(joined(batches), sum((log.counts for log in logs), Counter()), failures)


def _run(simulation: Simulation, numbers: range) -> tuple[int, Batch, RunLog]:
    log = RunLog()
    [rows] = simulation.chunks(numbers, None, log)
    return numbers.start, Batch(rows, numbers), log
