"""Runs a job's tasks: in this process, in a pool of workers, or on any executor."""

from __future__ import annotations

import pickle
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import cloudpickle

from tracestore.arguments import whole_number
from tracestore.errors import TraceStoreError
from tracestore.jobs.executors.dask_worker import isolate_dask
from tracestore.jobs.executors.pool import worker_pool

#: Called with the number of traces done and the total, if that is known.
Progress = Callable[[int, int | None], None]

_POLL_SECONDS = 0.1
_reporter: ContextVar[Callable[[int], None]] = ContextVar("tracestore_reporter")


def advance(traces: int) -> None:
    """Called by a task as it gets on."""
    if (report := _reporter.get(None)) is not None:
        report(traces)


@dataclass
class Engine:
    workers: int = 1
    executor: Any = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        self.workers = max(whole_number("workers", self.workers, minimum=0), 1)
        if hasattr(self.executor, "get_executor"):  # A Dask client.
            self.executor = self.executor.get_executor()
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise TypeError(f"executor must be a concurrent.futures.Executor: {self.executor!r}")
        self._done = 0
        self._total: int | None = None

    @property
    def is_parallel(self) -> bool:
        return self.executor is not None or self.workers > 1

    def expect(self, total: int | None, done: int = 0) -> None:
        self._total, self._done = total, 0
        self._report(done)

    def run(
        self,
        task: Callable[[Any], Any],
        arguments: Sequence[Any],
        on_result: Callable[[Any], None],
    ) -> None:
        """Calls `task` with each argument. The first error ends the run."""
        if self.executor is not None:
            self._on_executor(_pickled(task), arguments, on_result)
        elif self.workers > 1 and len(arguments) > 1:
            self._on_pool(_pickled(task), arguments, on_result)
        else:
            with _reporting(self._report):
                for argument in arguments:
                    on_result(task(argument))

    def _on_executor(
        self, payload: bytes, arguments: Sequence[Any], on_result: Callable[[Any], None]
    ) -> None:
        submitted = []
        try:
            for argument in arguments:
                # Dask merges calls that look the same, and would return an earlier run's result.
                unique = secrets.token_hex(8)
                submitted.append(self.executor.submit(_run_counting, payload, argument, unique))
            for results in _results(submitted):
                for result, traces in results:
                    self._report(traces)
                    on_result(result)
        finally:
            for future in submitted:
                future.cancel()

    def _on_pool(
        self, payload: bytes, arguments: Sequence[Any], on_result: Callable[[Any], None]
    ) -> None:
        before = self._done
        with worker_pool(min(self.workers, len(arguments)), partial(_run, payload)) as pool:
            for results in _results(map(pool.submit, arguments)):
                self._report(before + pool.traces_done() - self._done)
                for result in results:
                    on_result(result)

    def _report(self, traces: int) -> None:
        self._done += traces
        if self.progress is not None:
            self.progress(self._done, self._total)


def _pickled(task: Callable[[Any], Any]) -> bytes:
    try:
        return cloudpickle.dumps(task)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the model and its arguments can't be sent to workers: {error}") from error


@contextmanager
def _reporting(report: Callable[[int], None]) -> Iterator[None]:
    token = _reporter.set(report)
    try:
        yield
    finally:
        _reporter.reset(token)


def _results(submitted: Iterable[futures.Future[Any]]) -> Iterator[list[Any]]:
    """The results that have come in, several times a second."""
    try:
        pending = set(submitted)
        while pending:
            finished, pending = futures.wait(pending, _POLL_SECONDS, futures.FIRST_COMPLETED)
            yield [future.result() for future in finished]
    except Exception as error:
        if isinstance(error, futures.CancelledError):
            cause = "the executor cancelled a task, perhaps because it was shut down"
        elif isinstance(error, futures.BrokenExecutor) or type(error).__name__ == "KilledWorker":
            cause = "a worker died, perhaps for lack of memory"  # KilledWorker is Dask's.
        else:
            raise
        raise TraceStoreError(
            f"{cause}; finished shelves stay, and the same command continues from them"
        ) from error


def _run(payload: bytes, argument: Any, report: Callable[[int], None]) -> Any:
    with _reporting(report):
        return pickle.loads(payload)(argument)


def _run_counting(payload: bytes, argument: Any, _unique: str) -> tuple[Any, int]:
    """For an executor, which can tell of progress only with the result."""
    isolate_dask()
    counts: list[int] = []
    return _run(payload, argument, counts.append), sum(counts)
