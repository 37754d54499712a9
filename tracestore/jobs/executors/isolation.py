"""Runs a model in a child process, where it can crash or hang without harm.

Before each run, the child writes the run's number to shared memory. That costs no system call, and
tells the parent which run crashed or is taking too long. The child also has the global generators
to itself, which a thread of a Dask worker doesn't: the worker's event loop draws from `random`.
"""

from __future__ import annotations

import mmap
import tempfile
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from tracestore.jobs.executors.child import (
    POLL_SECONDS,
    Child,
    ChildDiedError,
    ChildTimeoutError,
    Tell,
)
from tracestore.jobs.executors.engine import relay, task_context

#: A function that answers a request by running the model. Its second argument is the shared memory
#: for the current run, which holds the run's number and attempt, or IDLE in place of the number.
ModelWork = Callable[[Any, memoryview], Any]

IDLE = -1
#: The shared memory holds the current run, and then the text that explains a timeout.
_RUN_BYTES, _TEXT_BYTES = 16, 4096

_shared_text: memoryview | None = None


class CrashError(Exception):
    """The child process has died, or was killed for taking too long.

    Attributes:
        how: What happened to it, as in "was killed by SIGSEGV".
        run: The number and attempt of the run that was under way, or None between runs.
    """

    def __init__(self, how: str, run: tuple[int, ...], timed_out: bool = False) -> None:
        self.how, self.timed_out = how, timed_out
        self.run = None if run[0] == IDLE else run


def explain_timeout(text: str) -> None:
    """Leaves a text that the parent adds to its report, should this child run out of time."""
    if _shared_text is not None:
        _shared_text[:] = text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")


class ModelProcess:
    """A child process for a model. It lasts between requests, so that the model keeps its caches.

    Args:
        timeout: The seconds that each run may take, or None for no limit.

    Attributes:
        stop: Ends the process, as dropping this object also does.
    """

    def __init__(self, work: ModelWork, timeout: float | None) -> None:
        self._timeout = timeout
        self._interval = min(POLL_SECONDS, (timeout or 1) / 10)
        with tempfile.TemporaryFile() as file:
            file.write(bytes(_RUN_BYTES + _TEXT_BYTES))
            file.flush()
            self._current_run, self._text = _map(file.fileno())
            serve = partial(_serve, work, file.fileno())
            self._child = Child(serve, relay, group=True, files=[file.fileno()])
        self.stop = weakref.finalize(self, self._child.close)

    def call(self, request: Any) -> Any:
        """Returns the answer to a request, or raises CrashError. Any exception ends the process."""
        try:
            return self._call(request)
        except BaseException:
            self.stop()
            raise

    def _call(self, request: Any) -> Any:
        self._current_run[0] = IDLE
        timer = _RunTimer(self._current_run, self._timeout, self._interval)
        try:
            return self._child.call(request, timer.is_overdue, self._interval)
        except ChildDiedError as death:
            raise CrashError(str(death), tuple(self._current_run)) from None
        except ChildTimeoutError:
            text = bytes(self._text).rstrip(b"\0").decode(errors="replace")
            how = f"ran past the timeout of {self._timeout:g} s{text}"
            raise CrashError(how, timer.run, timed_out=True) from None


class _RunTimer:
    """Times a child's current run, by looking at the shared memory every `interval` seconds."""

    def __init__(self, current_run: memoryview, timeout: float | None, interval: float) -> None:
        self._current_run, self._timeout, self._interval = current_run, timeout, interval
        self._last_look, self._spent = time.monotonic(), 0.0
        self.run = tuple(current_run)

    def is_overdue(self) -> bool:
        run, now = tuple(self._current_run), time.monotonic()
        if run != self.run or run[0] == IDLE:
            self.run, self._spent = run, 0.0
        else:  # A job that was suspended since the last look hasn't used up its time.
            self._spent += min(now - self._last_look, self._interval + POLL_SECONDS)
        self._last_look = now
        return self._timeout is not None and self._spent > self._timeout


def _serve(work: ModelWork, descriptor: int, request: Any, tell: Tell) -> Any:
    global _shared_text
    current_run, _shared_text = _map(descriptor)
    with task_context():  # The model may use tracestore itself.
        return work(request, current_run)


def _map(descriptor: int) -> tuple[memoryview, memoryview]:
    shared = memoryview(mmap.mmap(descriptor, _RUN_BYTES + _TEXT_BYTES))
    return shared[:_RUN_BYTES].cast("q"), shared[_RUN_BYTES:]
