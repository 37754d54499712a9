"""Runs of a model in a child process, where they can crash or hang without harm.

The child notes each run in shared memory before it begins. That costs no system call, and tells
the parent which run crashed or is taking too long. The child also has the global generators to
itself, which a thread of a Dask worker doesn't: the worker's event loop draws from `random`.
"""

from __future__ import annotations

import mmap
import tempfile
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from tracestore.jobs.executors.child import POLL_SECONDS, Child, ChildDiedError, Tell
from tracestore.jobs.executors.engine import relay, task_context

#: Answers a request. Before each run it notes two integers that name the run, and afterwards IDLE.
Runs = Callable[[Any, memoryview], Any]

IDLE = -1
#: The shared memory has the note, and then the text that explains a timeout.
_NOTE_BYTES, _TEXT_BYTES = 16, 4096

_shared_text: memoryview | None = None


class CrashError(Exception):
    """The child is gone. `run` is what it noted last, or None if it was in no run."""

    def __init__(self, how: str, run: tuple[int, ...], timed_out: bool = False) -> None:
        self.how, self.timed_out = how, timed_out
        self.run = None if run[0] == IDLE else run


def explain_timeout(text: str) -> None:
    """Leaves a text that the parent adds to its report, should this child run out of time."""
    if _shared_text is not None:
        _shared_text[:] = text.encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0")


class Isolated:
    """The child stays from one request to the next, so that the model keeps its caches."""

    def __init__(self, runs: Runs, timeout: float | None) -> None:
        self._timeout = timeout
        with tempfile.TemporaryFile() as file:
            file.write(bytes(_NOTE_BYTES + _TEXT_BYTES))
            file.flush()
            self._note, self._text = _map(file.fileno())
            work = partial(_serve, runs, file.fileno())
            self._child = Child(work, relay, group=True, files=[file.fileno()])
        self.stop = weakref.finalize(self, self._child.close)

    def call(self, request: Any) -> Any:
        """After any exception, the child is gone."""
        try:
            self._note[0] = IDLE
            self._child.ask(request)
            return self._wait()
        except BaseException:
            self.stop()
            raise

    def _wait(self) -> Any:
        interval = min(POLL_SECONDS, (self._timeout or 1) / 10)
        watched, spent = tuple(self._note), 0.0
        while True:
            start = time.monotonic()
            try:
                if answer := self._child.poll(interval):
                    return answer.value
            except ChildDiedError as death:
                raise CrashError(str(death), tuple(self._note)) from None
            if (run := tuple(self._note)) != watched or run[0] == IDLE:
                watched, spent = run, 0.0
            else:  # A job that was suspended meanwhile hasn't used up its time.
                spent += min(time.monotonic() - start, interval + POLL_SECONDS)
            if self._timeout is not None and spent > self._timeout:
                text = bytes(self._text).rstrip(b"\0").decode(errors="replace")
                raise CrashError(f"ran past the timeout of {self._timeout:g} s{text}", run, True)


def _serve(runs: Runs, descriptor: int, request: Any, tell: Tell) -> Any:
    global _shared_text
    note, _shared_text = _map(descriptor)
    with task_context():  # The model may use tracestore itself.
        return runs(request, note)


def _map(descriptor: int) -> tuple[memoryview, memoryview]:
    shared = memoryview(mmap.mmap(descriptor, _NOTE_BYTES + _TEXT_BYTES))
    return shared[:_NOTE_BYTES].cast("q"), shared[_NOTE_BYTES:]
