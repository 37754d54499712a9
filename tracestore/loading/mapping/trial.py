"""Tries a map's function on a few traces, and refuses one that would give wrong observations."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tracestore.errors import RepeatedDrawsError
from tracestore.jobs.executors.pool import run_in_pool
from tracestore.jobs.results import quoted
from tracestore.loading.batch.batch import Batch
from tracestore.loading.batch.decoder import Decoder
from tracestore.loading.mapping.function import SeededFunction
from tracestore.loading.stored import StoredTraces
from tracestore.storage.columnar.rows import Rows

#: For each site of an observation, the rows that have it and their values.
Observations = dict[tuple[str, bytes], tuple[np.ndarray, torch.Tensor]]

#: Another machine or size of batch may change a value by this share of the spread of the values.
ROUNDING = 1e-3
_EPSILONS = 16
_MOST_TRACES, _FEWEST_TRACES, _BYTES = 16, 4, 16 << 20
_STREAMS, _CALLS = 8, 4
_SEED_IT = (
    "Draw from torch, numpy.random or random, or seed the generator from one of those in each "
    "call, as with np.random.default_rng(np.random.randint(2**31))"
)


@dataclass(frozen=True)
class Trial:
    """What a function made of a few traces.

    Attributes:
        indices: Which traces those were.
        unsteady: The addresses whose noise comes from the operating system, and never repeats.
        trace_bytes: The size of a trace before and after, together.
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


def try_function(function: SeededFunction, source: StoredTraces) -> Trial:
    """Calls the function a few times on traces from all over the source."""
    count = min(max(_BYTES // source.trace_bytes, _FEWEST_TRACES), _MOST_TRACES, source.count)
    indices = np.linspace(0, source.count - 1, count).astype(np.int64).tolist()
    batch = source.batch(indices)
    function(batch, 0)  # It may set something up, and draw other numbers in that call.
    first = observations_of(rows := function(batch, 0))
    if unsteady := differences(first, observations_of(function(batch, 0)), ROUNDING):
        _refuse_hidden_state(function, batch, unsteady)
    if count >= _FEWEST_TRACES:
        _refuse_dependence(function, batch, source.batch(indices[count // 2 :]), unsteady)
    large = rows.site_table.large_sizes[rows.site_ids()].sum()  # Zeros aren't stored.
    size = int(rows.row_bytes().sum() + large) // count + source.trace_bytes
    return Trial(indices, first, frozenset(unsteady), size)


def observations_of(rows: Rows) -> Observations:
    decoder, found = Decoder(rows), {}
    variables = decoder.variables
    for number in np.unique(variables.sites[rows.site_table.observed[variables.sites]]).tolist():
        site, own = rows.site_table.site(number), variables.find([number], 0, rows.count)
        found[site.address, site.text] = variables.owners[own], decoder.values(own)
    return found


def differences(first: Observations, second: Observations, tolerance: float) -> set[str]:
    """Returns the addresses at which the observations of the same traces differ.

    Args:
        tolerance: The share of the values' spread that is allowed beyond their last bits.
    """
    changed = {address for address, _ in first.keys() ^ second.keys()}
    for key in first.keys() & second.keys():
        (rows, values), (other_rows, others) = first[key], second[key]
        if not (np.array_equal(rows, other_rows) and _are_close(values, others, tolerance)):
            changed.add(key[0])
    return changed


def _are_close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    finite, epsilon = first[first.isfinite()].abs().double(), torch.finfo(first.dtype).eps
    if not len(finite):
        return bool(torch.isclose(first, second, equal_nan=True).all())
    allowed = tolerance * finite.std(correction=0) + _EPSILONS * epsilon * finite.max()
    return bool(torch.isclose(first, second, rtol=0, atol=float(allowed), equal_nan=True).all())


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
            f"values. {_SEED_IT}. `batch.indices` tells which traces a batch has"
        )


def _calls(function: SeededFunction, batch: Batch, *_: object) -> list[Observations]:
    return [observations_of(function(batch, 0)) for _ in range(_CALLS)]


def _refuse_dependence(
    function: SeededFunction, batch: Batch, half: Batch, unsteady: set[str]
) -> None:
    """Raises if an observation that no seed affects changes when half of its batch is left out."""
    start, first, suspects = len(batch) - len(half), None, set[str]()
    for stream in range(_STREAMS):
        together = observations_of(function(batch, stream).cut(start, len(batch)))
        alone = observations_of(function(half, stream))
        if first is None:
            first, suspects = (together, alone), differences(together, alone, ROUNDING) - unsteady
        suspects -= differences(first[0], together, 0) | differences(first[1], alone, 0)
        if not suspects:
            return
    raise ValueError(
        f"a trace's {quoted(suspects)} depends on the batch that the trace is in. If the function "
        "uses a statistic or the padding of the batch, take a constant instead, such as one from "
        "`dataset.statistics()`, and call `eval()` on a network. If it draws from a generator with "
        f"a fixed seed, every batch would get the same noise. {_SEED_IT}"
    )
