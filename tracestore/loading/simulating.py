"""Runs a model for one batch of traces, which are kept in memory."""

from __future__ import annotations

from collections import Counter
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from tracestore.arguments import whole_number
from tracestore.jobs.draws import FEWEST_TRACES
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.hidden_state import refuse_hidden_state
from tracestore.jobs.simulation import Simulation
from tracestore.loading.batch.batch import Batch, decoder_of
from tracestore.simulate.simulator import Simulator
from tracestore.storage.columnar.packing import unite


def simulate_batch(
    simulator: Simulator, count: int, seed: int, workers: int, vectorize: int | None
) -> tuple[Batch, Counter[str]]:
    """The first `count` traces of a seed, and what the simulator's handler counted."""
    engine, results = Engine(workers), list[Any]()
    if engine.is_parallel:
        simulator.check_parallel()
    call = None if vectorize is None else min(whole_number("vectorize", vectorize), count)
    step = -(-count // (engine.workers * (call or 1))) * (call or 1)
    shares = [range(start, min(start + step, count)) for start in range(0, count, step)]
    with closing(Simulation(simulator, seed, vectorize=call)) as simulation:
        if len(shares) > 1 and count >= FEWEST_TRACES:
            refuse_hidden_state(simulation, engine, count)
        engine.run(partial(_run, simulation), shares, results.append)
    results.sort(key=lambda result: result[0])
    rows = unite([decoder_of(batch).rows for _, batch, _ in results])
    return Batch(rows, np.arange(count)), sum((counts for _, _, counts in results), Counter())


def _run(simulation: Simulation, numbers: range) -> tuple[int, Batch, Counter[str]]:
    simulation.counts.clear()
    [rows] = simulation.chunks(numbers, chunk_bytes=None)
    return numbers.start, Batch(rows, numbers), simulation.counts.copy()
