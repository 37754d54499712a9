"""Worker processes on this machine, which never outlive their parent."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

#: Takes a task's argument, and a function to tell of each further number of traces done.
Work = Callable[[Any, Callable[[int], None]], Any]

_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2
_PR_SET_PDEATHSIG = 1

# Set in a worker only.
_work: Work
_counter: Any


@dataclass(frozen=True)
class Pool:
    executor: futures.Executor
    counter: Any

    def submit(self, argument: Any) -> futures.Future[Any]:
        with _signals_blocked():  # This may start a worker, which has no handlers of its own yet.
            return self.executor.submit(_run, argument)

    def traces_done(self) -> int:
        return self.counter.get_obj().value  # Without the lock, which a dead worker may hold.


@contextmanager
def worker_pool(workers: int, work: Work) -> Iterator[Pool]:
    """If the block raises, the workers are ended in the middle of their tasks."""
    # A forked worker starts at once, where a spawned one spends seconds importing torch.
    torch = sys.modules.get("torch")
    can_fork = sys.platform == "linux" and not (torch and torch.cuda.is_initialized())
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    counter = context.Value("q", 0)
    executor = futures.ProcessPoolExecutor(workers, context, _start, (os.getpid(), work, counter))
    try:
        yield Pool(executor, counter)
        executor.shutdown()
    except BaseException:
        _end(list((executor._processes or {}).values()))  # No public way before Python 3.14.
        executor.shutdown()
        raise


def _end(processes: list[Any]) -> None:
    """Asks first, so that tasks remove their temporary files. Native code doesn't listen."""
    try:
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in processes:
            process.kill()


@contextmanager
def _signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _Stopped(BaseException):
    """Unwinds a worker's task."""


def _start(parent: int, work: Work, counter: Any) -> None:
    global _work, _counter
    _work, _counter = work, counter
    _die_with(parent)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    signal.signal(signal.SIGTERM, _stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)


def _die_with(parent: int) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    # The kernel also ends a worker whose native simulator never lets another thread run.
    armed = sys.platform == "linux" and not ctypes.CDLL(None).prctl(
        _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)
    )
    if not armed or os.getppid() != parent:
        threading.Thread(target=watch, daemon=True).start()


def _run(argument: Any) -> Any:
    try:
        return _work(argument, _count)
    except _Stopped:
        os._exit(1)


def _count(traces: int) -> None:
    with _counter.get_lock():
        _counter.get_obj().value += traces


def _stop(number: int, frame: Any) -> None:
    signal.signal(signal.SIGTERM, lambda *details: None)
    while frame is not None:
        if frame.f_code is _run.__code__:
            raise _Stopped
        frame = frame.f_back
    os._exit(1)
