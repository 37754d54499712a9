"""Runs a job's tasks: in this process, in a pool of workers, or on any executor."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tracestore.arguments import whole_number
from tracestore.errors import TraceStoreError

#: Called with the number of traces done and the total, if that is known.
Progress = Callable[[int, int | None], None]

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2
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
            self._gather(self.executor, _pickled(task), arguments, on_result, None)
        elif self.workers > 1 and len(arguments) > 1:
            payload = _pickled(task)
            with _pool(min(self.workers, len(arguments))) as (pool, counter):
                self._gather(pool, payload, arguments, on_result, counter)
        else:
            with _reporting(self._report):
                for argument in arguments:
                    on_result(task(argument))

    def _gather(
        self,
        executor: futures.Executor,
        payload: bytes,
        arguments: Sequence[Any],
        on_result: Callable[[Any], None],
        counter: Any,
    ) -> None:
        pending: set[futures.Future[tuple[Any, int]]] = set()
        shown = 0
        try:
            for argument in arguments:
                # Dask merges calls that look the same, and would return an earlier run's result.
                pending.add(executor.submit(_run_task, payload, argument, secrets.token_hex(8)))
            while pending:
                finished, pending = futures.wait(pending, _POLL_SECONDS, futures.FIRST_COMPLETED)
                for future in finished:
                    result, traces = future.result()
                    self._report(traces if counter is None else 0)
                    on_result(result)
                if counter is not None:
                    shown, before = counter.value, shown
                    self._report(shown - before)
        except futures.BrokenExecutor as error:
            raise TraceStoreError(
                "a worker died, perhaps for lack of memory; "
                "finished shelves stay, and the same command continues from them"
            ) from error
        finally:
            for future in pending if counter is None else ():  # Our own pool is stopped whole.
                future.cancel()

    def _report(self, traces: int) -> None:
        self._done += traces
        if self.progress is not None:
            self.progress(self._done, self._total)


def _pickled(task: Callable[[Any], Any]) -> bytes:
    try:
        return cloudpickle.dumps(task)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise TypeError(f"the model and its arguments can't be sent to workers: {error}") from error


@contextmanager
def _reporting(report: Callable[[int], None]) -> Iterator[None]:
    token = _reporter.set(report)
    try:
        yield
    finally:
        _reporter.reset(token)


class _Stopped(BaseException):
    """Unwinds a pool worker's task, so that it removes its temporary file."""


_pool_counter: Any = None


def _run_task(payload: bytes, argument: Any, _unique: str) -> tuple[Any, int]:
    traces = 0

    def report(more: int) -> None:
        nonlocal traces
        traces += more
        if _pool_counter is not None:
            with _pool_counter.get_lock():
                _pool_counter.get_obj().value += more

    try:
        with _reporting(report):
            return pickle.loads(payload)(argument), traces
    except _Stopped:
        os._exit(1)


@contextmanager
def _pool(workers: int) -> Iterator[tuple[futures.Executor, Any]]:
    # A forked worker starts at once, where a spawned one spends seconds importing torch.
    torch = sys.modules.get("torch")
    can_fork = sys.platform == "linux" and not (torch and torch.cuda.is_initialized())
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    counter, stop = context.Value("q", 0), context.RawValue("b", 0)
    pool = futures.ProcessPoolExecutor(
        workers, context, _start_worker, (os.getpid(), stop, counter)
    )
    try:
        yield pool, counter.get_obj()
    except BaseException:
        stop.value = 1
        raise
    finally:
        pool.shutdown()


def _start_worker(parent: int, stop: Any, counter: Any) -> None:
    global _pool_counter
    _pool_counter = counter
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, _stop_worker)
    threading.Thread(target=_watch, args=(parent, stop), daemon=True).start()


def _stop_worker(number: int, frame: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while frame is not None:
        if frame.f_code is _run_task.__code__:
            raise _Stopped
        frame = frame.f_back
    os._exit(1)


def _watch(parent: int, stop: Any) -> None:
    while os.getppid() == parent and not stop.value:
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)
