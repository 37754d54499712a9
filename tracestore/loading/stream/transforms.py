"""The functions that a stream applies to each trace, as given to `map` and `select`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from tracestore.jobs.executors.child import Child
from tracestore.jobs.executors.forking import can_fork
from tracestore.loading.batch.batch import Batch
from tracestore.loading.noise import SeededCalls
from tracestore.loading.portable import Portable
from tracestore.loading.sampling.passes import Position
from tracestore.simulate.model.pickling import dumps
from tracestore.trace.trace import Trace

# The check for draws that can't be seeded tries some traces, and then one of them many times.
_TRIED_TRACES, _WARM_UP_CALLS, _COMPARED_CALLS, _CHECK_SECONDS = 32, 128, 64, 30
_FEWEST_TURNS, _LONGEST_PERIOD, _ROUNDING = 8, 20, 1e-5


@dataclass(frozen=True)
class Transform:
    """One function of a stream: a test from `select` if it `drops`, and otherwise from `map`."""

    function: Callable[[Trace], Any]
    drops: bool

    def __call__(self, trace: Trace) -> Trace | None:
        result = self.function(trace)
        if self.drops:
            return trace if result else None
        if not isinstance(result, Trace):
            raise TypeError(
                f"a function given to map() must return a Trace, not {result!r:.40}; "
                "use select() to drop traces"
            )
        if (result.id, result.source) == (trace.id, trace.source):
            return result
        return Trace(
            result.variables, result.log_importance_weight, id=trace.id, source=trace.source
        )


class Transforms(Portable):
    """A stream's functions, in order. What they draw depends on the key and the position alone."""

    def __init__(self, chain: tuple[Transform, ...], key: tuple[int, ...]) -> None:
        self.chain, self._key = chain, key
        self.drops = any(each.drops for each in chain)
        self.seeded = SeededCalls(tuple(each.function for each in chain), key)
        self._checked = False

    def __getstate__(self) -> bytes:
        # A copy searches for the generators itself, and finds them under the same names.
        return dumps(vars(Transforms(self.chain, self._key)))

    def apply(self, batch: Batch) -> Iterator[tuple[Trace, int]]:
        """Yields the changed traces that aren't dropped, each with its index."""
        for trace, index in zip(batch.traces, batch.indices.tolist()):
            if (result := self._changed(trace)) is not None:
                yield result, index

    def check_once(self, batch: Batch, at: Position) -> None:
        """Raises if the functions draw from state that other workers or ranks have a copy of.

        Such draws change although the seeds stay the same, and do so alike in two copies of this
        process. The system's entropy differs between the copies, and a counter has a pattern.
        """
        if self._checked:
            return
        worker = torch.utils.data.get_worker_info()
        # A single worker that starts in a later epoch has the state that the first one had.
        copied = worker is not None and (worker.num_workers > 1 or at.epoch > 0)
        if not copied and at.world_size == 1:
            return
        if worker is None or worker.id == 0:
            traces = list(batch.traces[:_TRIED_TRACES])
            # Starting a copy without a fork takes seconds, so that needs a reason.
            if can_fork() or self._changing_trace(traces, at) is not None:
                find = partial(_in_a_copy, partial(self._unseeded_draws, traces, at))
                if (draws := find()) is not None and draws == find():
                    raise ValueError(
                        "a function given to map() or select() draws from a generator that can't "
                        "be seeded, such as a Sobol engine or one in native code, so workers and "
                        "ranks would all repeat the same draws. Draw from torch, numpy or random, "
                        "or seed that generator from one of those in each call"
                    )
        self._checked = True

    def _changed(self, trace: Trace) -> Trace | None:
        result: Trace | None = trace
        for transform in self.chain:
            result = None if result is None else transform(result)
        return result

    def _changing_trace(self, traces: list[Trace], at: Position) -> Trace | None:
        """Returns a trace for which two calls with the same seeds give different results, if
        any."""

        def results() -> list[Trace | None]:
            return list(map(self._changed, traces))

        first, second = self.seeded(at, results), self.seeded(at, results)
        return next((trace for trace, a, b in zip(traces, first, second) if a != b), None)

    def _unseeded_draws(self, traces: list[Trace], at: Position, *_: Any) -> bytes | None:
        """Returns the results of many calls with the same trace and seeds if they look random, and
        otherwise None."""
        if (trace := self._changing_trace(traces, at)) is None:
            return None
        calls = range(_WARM_UP_CALLS + _COMPARED_CALLS)
        results = [self.seeded(at, partial(self._changed, trace)) for _ in calls]
        rows = list(map(_numbers, results[_WARM_UP_CALLS:]))
        table = np.zeros((len(rows), max(map(len, rows))))
        for place, row in zip(table, rows):
            place[: len(row)] = np.nan_to_num(row, posinf=0, neginf=0)
        return table.tobytes() if _looks_random(table) else None


def _in_a_copy(work: Callable[..., bytes | None]) -> bytes | None:
    """Returns the result of some work in a child process, or None if it fails or takes too long."""
    with suppress(Exception), closing(Child(work, lambda _: None, group=True)) as child:
        deadline = time.monotonic() + _CHECK_SECONDS
        return child.call(None, lambda: time.monotonic() > deadline)
    return None


def _numbers(trace: Trace | None) -> np.ndarray:
    """Returns 1 followed by all the numbers in a trace, or a single 0 for a dropped trace."""
    if trace is None:
        return np.zeros(1)
    parts = [np.array([1, trace.log_importance_weight], float)]
    for variable in trace.variables:
        with suppress(TypeError, ValueError, RuntimeError):  # A tag may be text.
            parts.append(torch.as_tensor(variable.value, dtype=torch.float64).numpy().ravel())
    return np.concatenate(parts)


def _looks_random(table: np.ndarray) -> bool:
    """Returns whether any column keeps rising and falling without repeating in a short cycle."""
    for column in table[:, (table != table[0]).any(0)].T:
        changes = np.diff(column)
        rises = changes[abs(changes) > _ROUNDING * abs(column).max()] > 0
        periods = (np.array_equal(column[n:], column[:-n]) for n in range(1, _LONGEST_PERIOD + 1))
        if (rises[1:] != rises[:-1]).sum() >= _FEWEST_TURNS and not any(periods):
            return True
    return False
