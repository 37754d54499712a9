"""Runs a model for one batch of traces, which are kept in memory."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from tracestore.arguments import whole_number
from tracestore.errors import SimulatorError
from tracestore.jobs.draws import FEWEST_TRACES
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.hidden_state import guard_restarts, refuse_hidden_state
from tracestore.jobs.simulation import Simulation
from tracestore.loading.batch.batch import Batch, joined
from tracestore.simulate.runner import ModelRunner
from tracestore.storage.manifest.records import Failure


class Simulated(NamedTuple):
    """Some runs of a model, what its handler counted, and the failed runs that were drawn again."""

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
    engine, results = Engine(workers), list[tuple[int, Simulated]]()
    if engine.is_parallel or timeout is not None:
        simulator.check_parallel()
    call = None if vectorize is None else min(whole_number("vectorize", vectorize), count)
    step = -(-count // (engine.workers * (call or 1))) * (call or 1)
    shares = [range(start, min(start + step, count)) for start in range(0, count, step)]
    with closing(Simulation(simulator, seed, max_failures, timeout, call)) as simulation:
        if len(shares) > 1 and count >= FEWEST_TRACES:
            refuse_hidden_state(simulation, engine, count)
        else:
            guard_restarts(simulation)
        engine.run(partial(_run, simulation), shares, results.append)
    batches, counts, failed = zip(*(each for _, each in sorted(results, key=itemgetter(0))))
    failures = [failure for each in failed for failure in each]
    if len(failures) > max_failures:  # Each worker has stayed within the limit.
        raise SimulatorError(
            f"{len(failures):,} runs of {simulation.model} failed, and max_failures is "
            f"{max_failures:,}; the first with {failures[0].error}"
        )
    return Simulated(joined(batches), sum(counts, Counter()), failures)


def _run(simulation: Simulation, numbers: range) -> tuple[int, Simulated]:
    simulation.counts.clear()
    failures: list[Failure] = []
    [rows] = simulation.chunks(numbers, None, failures)
    return numbers.start, Simulated(Batch(rows, numbers), simulation.counts.copy(), failures)
