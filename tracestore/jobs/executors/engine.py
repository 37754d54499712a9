"""Runs a job's tasks: in this process, in a pool of workers, or on any executor."""

from __future__ import annotations

import pickle
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from tracestore.arguments import whole_number
from tracestore.errors import TraceStoreError
from tracestore.jobs.executors.child import (
    Child,
    ChildDiedError,
    Tell,
    Warned,
    Work,
    answers,
    stop_all,
)
from tracestore.simulate.model.pickling import dumps

#: A function that is called with the number of traces done and the total, if that is known.
Progress = Callable[[int, int | None], None]

_POLL_SECONDS = 0.1
_RERUN = "finished shelves stay, and the same command continues from them"


class _Context(NamedTuple):
    """How a task reaches its engine, and whether it should run a model in a child process."""

    tell: Tell | None = None
    isolate: bool = False


_OUTSIDE = _Context()
_context = ContextVar("tracestore_task", default=_OUTSIDE)


def advance(traces: int) -> None:
    """Reports that the current task has finished `traces` more traces."""
    if tell := _context.get().tell:
        tell(traces)


def relay(warning: Warned) -> None:
    """Passes a warning of the current task's child process on to the process that began the job."""
    (_context.get().tell or Warned.issue)(warning)


def should_isolate() -> bool:
    """Says whether the current task should run its model in a child process."""
    return _context.get().isolate


@contextmanager
def task_context(tell: Tell | None = None, isolate: bool = False) -> Iterator[None]:
    """Sets where `advance` and `relay` send their messages, and what `should_isolate` returns."""
    token = _context.set(_Context(tell, isolate))
    try:
        yield
    finally:
        _context.reset(token)


@dataclass
class Engine:
    """Runs the tasks of a job, and collects their progress and warnings.

    Attributes:
        workers: The number of worker processes. With one, tasks run in this process.
        executor: A `concurrent.futures.Executor` or a Dask client, which replaces the workers.
        progress: Is called with the number of traces done and their total.
        isolate: Whether tasks run a model in a child process, as they always do with workers.
    """

    workers: int = 1
    executor: Any = None
    progress: Progress | None = None
    isolate: bool = False

    def __post_init__(self) -> None:
        self.workers = max(whole_number("workers", self.workers, minimum=0), 1)
        if hasattr(self.executor, "get_executor"):  # A Dask client.
            self.executor = self.executor.get_executor()
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise TypeError(f"executor must be a concurrent.futures.Executor: {self.executor!r}")
        self._done = 0
        self._total: int | None = None
        self._warned: set[tuple[str, str]] = set()

    @property
    def is_parallel(self) -> bool:
        return self.executor is not None or self.workers > 1

    def expect(self, total: int | None, done: int = 0) -> None:
        """Starts to count progress towards `total` traces, of which `done` are there already."""
        self._total, self._done = total, 0
        self._receive(done)

    def run(
        self,
        task: Callable[[Any], Any],
        arguments: Sequence[Any],
        on_result: Callable[[Any], None] = lambda result: None,
    ) -> None:
        """Calls `task` with each argument, and `on_result` with each result as it arrives. The
        first error ends the run."""
        if self.executor is not None:
            self._on_executor(_PickledTask(task), arguments, on_result)
        elif self.workers > 1 and len(arguments) > 1:
            try:
                run_in_pool(self.workers, _PickledTask(task), arguments, self._receive, on_result)
            except ChildDiedError as death:
                raise TraceStoreError(f"a worker died: it {death}; {_RERUN}") from None
        else:
            with task_context(self._receive, self.isolate or self.is_parallel):
                for argument in arguments:
                    on_result(task(argument))

    def _on_executor(
        self, task: _PickledTask, arguments: Sequence[Any], on_result: Callable[[Any], None]
    ) -> None:
        submitted = []
        try:
            for argument in arguments:
                # Dask merges calls that look the same, and would return an earlier run's result.
                unique = secrets.token_hex(8)
                submitted.append(
                    self.executor.submit(_run_on_executor, task.payload, argument, unique)
                )
            for result, messages in _results(submitted):
                for message in pickle.loads(messages):
                    self._receive(message)
                on_result(result)
        finally:
            for future in submitted:
                future.cancel()

    def _receive(self, message: int | Warned) -> None:
        """Handles a task's message, which is a number of traces done or a warning."""
        if not isinstance(message, Warned):
            self._done += message
            if self.progress is not None:
                self.progress(self._done, self._total)
        elif (key := (message.text, message.category.__name__)) not in self._warned:
            self._warned.add(key)
            message.issue()


def run_in_pool(
    workers: int,
    work: Work,
    arguments: Sequence[Any],
    listen: Tell,
    on_result: Callable[[Any], None],
) -> None:
    """Calls `work` with each argument in worker processes, and `on_result` with each result.

    After an error, the workers are ended in the middle of their tasks.
    """
    waiting, children = deque(arguments), list[Child]()
    try:
        while waiting and len(children) < workers:
            children.append(Child(work, listen))
            children[-1].ask(waiting.popleft())
        for child, result in answers(children):
            if waiting:
                child.ask(waiting.popleft())
            on_result(result)
    finally:
        stop_all(children)


class _PickledTask:
    """A task for workers. Each unpickles it once, and so keeps its child process and caches."""

    def __init__(self, task: Callable[[Any], Any]) -> None:
        self.payload = dumps(task)
        self._task: Callable[[Any], Any] | None = None

    def __call__(self, argument: Any, tell: Tell) -> Any:
        self._task = self._task or pickle.loads(self.payload)
        with task_context(tell, isolate=True):
            return self._task(argument)


def _run_on_executor(payload: bytes, argument: Any, _unique: str) -> tuple[Any, bytes]:
    """Runs a task for an executor, and returns its progress and warnings with its result."""
    messages: list[Any] = []
    with task_context(messages.append, isolate=True):
        return pickle.loads(payload)(argument), dumps(messages)


def _results(submitted: Iterable[futures.Future[Any]]) -> Iterator[Any]:
    """Yields the results of futures as they finish, and explains the loss of a worker."""
    try:
        pending = set(submitted)
        while pending:
            finished, pending = futures.wait(pending, _POLL_SECONDS, futures.FIRST_COMPLETED)
            yield from [future.result() for future in finished]
    except Exception as error:
        if isinstance(error, futures.CancelledError):
            cause = "the executor cancelled a task, perhaps because it was shut down"
        elif isinstance(error, futures.BrokenExecutor) or type(error).__name__ == "KilledWorker":
            cause = "a worker died, perhaps for lack of memory"  # KilledWorker is Dask's.
        else:
            raise
        raise TraceStoreError(f"{cause}; {_RERUN}") from error
