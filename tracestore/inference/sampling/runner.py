"""Runs the model of one call of `posterior`, as often as that call needs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

import tracestore as ts
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.executors.forking import can_fork
from tracestore.jobs.model_checks.hidden_state import refuse_hidden_state
from tracestore.jobs.simulation import Simulation
from tracestore.loading.simulating import Simulated, simulate_batch
from tracestore.simulate.model.programs import UnreachableError
from tracestore.simulate.runner import ModelRunner, stop_program
from tracestore.simulate.values.handlers import Handler


@dataclass
class Runner:
    """The fields are the arguments of `posterior`. Each call of a method has a seed of its own,
    which follows from `seed` and from the number of calls before it."""

    model: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    seed: int
    workers: int
    vectorize: int | None
    max_failures: int
    timeout: float | None
    max_length: int | None

    def __post_init__(self) -> None:
        self._calls, self._can_restart = count(1), False
        # Making one searches the model for generators, which can take seconds.
        self._simulator = ModelRunner(
            self.model, self.args, self.kwargs, max_length=self.max_length
        )
        # A fork would start a second copy of a program, which may not be able to run twice at once.
        self._may_fork = self._simulator.program is None

    def close(self) -> None:
        """Ends the model's process, if it is a program of its own. A later run starts another."""
        stop_program(self.model)

    def next_seed(self) -> int:
        words = np.random.SeedSequence([self.seed, next(self._calls)]).generate_state(1, np.uint64)
        return int(words[0] >> 1)

    def run(self, handler: Handler, runs: int, seed: int | None = None) -> Simulated:
        """Makes runs for a result. Raises if more than `max_failures` of them fail."""
        made = self._run(handler, runs, seed, self.max_failures, self.timeout)
        if made.failures and self._simulator.program and not self._can_restart:
            # Each failure has started the program again, and with it any generator of its own.
            refuse_hidden_state(
                Simulation(self._simulator, self.seed, 0, self.timeout), Engine(), runs
            )
            self._can_restart = True
        return made

    def explore(self, handler: Handler, runs: int, seed: int | None = None) -> Simulated | None:
        """Makes runs that only serve to look at the model or to fit a proposal. They go where the
        result's runs may not, so half of the calls may fail. Returns None if more do."""
        failures = self.max_failures + runs // (self.vectorize or 1)
        return self._unless_failed(handler, runs, seed, failures, self.timeout)

    def venture(
        self, handler: Handler, runs: int, seconds: float, ordinary: Handler
    ) -> Simulated | None:
        """Makes runs with values that the model may not cope with, and returns None if one fails.

        If the process can fork, they are made in a child, which may crash or hang. A run then fails
        after `seconds`. The model's warnings aren't shown.

        Args:
            ordinary: A handler whose runs are known to work.
        """
        timeout = min(seconds, self.timeout or math.inf)
        with warnings.catch_warnings(action="ignore"):
            if self._may_fork and can_fork() and self._simulator.can_move():
                if (made := self._unless_failed(handler, runs, None, 0, timeout)) is not None:
                    return made
                # A model with threads of its own may hang in a fork, whatever its values.
                self._may_fork = self._unless_failed(ordinary, 2, None, 0, timeout) is not None
                if self._may_fork:
                    return None
            return self._unless_failed(handler, runs, None, 0, self.timeout)

    def _unless_failed(
        self, handler: Handler, runs: int, seed: int | None, failures: int, timeout: float | None
    ) -> Simulated | None:
        try:
            return self._run(handler, runs, seed, failures, timeout)
        except UnreachableError:
            raise
        except (ts.SimulatorError, ts.UnstorableError):
            return None

    def _run(
        self, handler: Handler, runs: int, seed: int | None, failures: int, timeout: float | None
    ) -> Simulated:
        handler.counts.clear()
        simulator = self._simulator
        simulator.handler = handler
        seed, workers = self.next_seed() if seed is None else seed, self.workers if runs > 2 else 1
        return simulate_batch(simulator, runs, seed, workers, self.vectorize, failures, timeout)
