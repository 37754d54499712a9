"""Runs a model for one batch of traces, which are kept in memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.simulation import Simulation
from tracestore.loading.batch.batch import Batch, decoder_of
from tracestore.loading.batch.packed import number_by_digest
from tracestore.simulate.simulator import Simulator
from tracestore.storage.columnar.packing import unite

Report = Callable[[Any], Any]


def simulate_batch(
    simulator: Simulator, count: int, seed: int, workers: int, report: Report
) -> tuple[Batch, list[Any]]:
    """The first `count` traces of a seed, and what `report` made of each worker's handler."""
    engine, results = Engine(workers), list[Any]()
    if engine.is_parallel:
        simulator.check_parallel()
    step = -(-count // engine.workers)
    shares = [range(start, min(start + step, count)) for start in range(0, count, step)]
    simulation = Simulation(simulator, simulator.describe(), seed)
    engine.run(partial(_run, simulation, report), shares, results.append)
    results.sort(key=lambda result: result[0])
    rows = unite([decoder_of(batch).rows for _, batch, _ in results])
    number_by_digest(rows.site_table)
    return Batch(rows, np.arange(count)), [notes for _, _, notes in results]


def _run(simulation: Simulation, report: Report, numbers: range) -> tuple[int, Batch, Any]:
    [rows] = simulation.chunks(numbers, chunk_bytes=None)
    return numbers.start, Batch(rows, numbers), report(simulation.simulator.handler)
