"""Tries a map's function on a few traces, and refuses one that would give wrong observations."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from tracestore.errors import RepeatedDrawsError
from tracestore.jobs.executors.engine import run_in_pool
from tracestore.loading.batch.batch import Batch
from tracestore.loading.mapping.comparing import (
    ROUNDING,
    Observations,
    differences,
    observations_of,
)
from tracestore.loading.mapping.dependence import refuse_dependence
from tracestore.loading.mapping.function import SEEDING_ADVICE, SeededFunction
from tracestore.loading.stored import StoredTraces
from tracestore.messages import quoted

_MOST_TRACES, _FEWEST_TRACES, _BYTES = 16, 4, 16 << 20
_CALLS = 4


@dataclass(frozen=True)
class MapTrial:
    """What a function made of a few traces.

    Attributes:
        indices: The indices of the traces that it was tried on.
        observations: The observations that it gave them.
        unsteady: The addresses whose noise comes from the operating system, and never repeats.
        trace_bytes: The size of a trace before the map plus its size after it.
    """

    indices: list[int]
    observations: Observations
    unsteady: frozenset[str]
    trace_bytes: int

    def repeat(self, function: SeededFunction, source: StoredTraces) -> None:
        """Raises if this process's copy of the function isn't the one that was tried.

        Whatever a function sets up in its first call is then also the same in every process.
        """
        function(batch := source.batch(self.indices), 0)
        again = observations_of(function(batch, 0))
        if changed := differences(self.observations, again, ROUNDING) - self.unsteady:
            raise ValueError(
                f"the function gives another {quoted(changed)} in a worker than when it was first "
                "tried, as when its module draws random numbers as it is imported. Draw those "
                "from a generator with a fixed seed"
            )


def try_function(function: SeededFunction, source: StoredTraces) -> MapTrial:
    """Calls the function a few times on traces from all over the source, and raises if its
    observations would be wrong."""
    count = min(max(_BYTES // source.trace_bytes, _FEWEST_TRACES), _MOST_TRACES, source.count)
    indices = np.linspace(0, source.count - 1, count).astype(np.int64).tolist()
    batch = source.batch(indices)
    function(batch, 0)  # It may set something up, and draw other numbers in that call.
    first = observations_of(rows := function(batch, 0))
    if unsteady := differences(first, observations_of(function(batch, 0)), ROUNDING):
        _refuse_hidden_state(function, batch, unsteady)
    if count >= _FEWEST_TRACES:
        refuse_dependence(function, source, indices, unsteady)
    large = rows.site_table.large_sizes[rows.site_ids()].sum()  # Zeros aren't stored.
    size = int(rows.row_bytes().sum() + large) // count + source.trace_bytes
    return MapTrial(indices, first, frozenset(unsteady), size)


def _refuse_hidden_state(function: SeededFunction, batch: Batch, unsteady: Collection[str]) -> None:
    """Raises if calls with the same seeds differ, and do so alike in two copies of this process."""
    copies: list[list[Observations]] = []
    run_in_pool(2, partial(_calls, function, batch), [0, 1], lambda _: None, copies.append)
    varying = set().union(*(differences(copies[0][0], each, ROUNDING) for each in copies[0]))
    noisy = set().union(*(differences(a, b, 0) for a, b in zip(*copies)))
    if hidden := varying.intersection(unsteady) - noisy:
        raise RepeatedDrawsError(
            f"{quoted(hidden)} depends on state that no seed sets, such as a counter, a Sobol "
            "engine or a generator in native code, so workers and a resumed job would repeat its "
            f"values. {SEEDING_ADVICE}. `batch.indices` tells which traces a batch has"
        )


def _calls(function: SeededFunction, batch: Batch, *_: object) -> list[Observations]:
    return [observations_of(function(batch, 0)) for _ in range(_CALLS)]
