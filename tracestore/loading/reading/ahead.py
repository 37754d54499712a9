"""Runs an iterator in a thread, a little ahead of the loop that takes its items."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

#: A loop that is left waits for the thread's current read, but for no longer than this.
_PATIENCE_SECONDS = 5
_THREAD_NAME = "tracestore reader"


def ahead(
    items: Iterator[tuple[T, int] | None], lock: threading.RLock, room: int
) -> Generator[T, None, None]:
    """Yields the items of an iterator, and raises its error where the next item would have come.

    The thread ends when this generator is closed or dropped, or when the interpreter exits.

    Args:
        items: Yields each item with its size in bytes. During long work it should yield None now
            and then, which lets the thread stop and release the lock.
        lock: Is held while an item is made. If it is also held during a fork, a child process can
            go on with the loop.
        room: The thread waits while the items that are ready take more than so many bytes.
    """
    queue = _ReadyQueue(items, lock, room)
    stop = weakref.finalize(queue, queue.stop)  # It runs once: below, or else at exit.
    try:
        while (item := queue.take()) is not None:
            yield item
            del item
    finally:
        stop()


class _ReadyQueue(Generic[T]):
    """The items that are ready, and the thread that makes more."""

    def __init__(self, items: Iterator[tuple[T, int] | None], lock: threading.RLock, room: int):
        self._items, self._lock, self._room = items, lock, room
        self._ready = deque[tuple[T, int]]()
        #: The bytes that the thread has made, and those that the loop has taken.
        self._made = self._taken = 0
        self._has_ended = False
        self._errors: list[BaseException] = []
        #: The process that has the thread. The first `take` in each process starts one.
        self._process: int | None = None

    def take(self) -> T | None:
        """Returns the next item, or None after the last."""
        if self._process != os.getpid():
            self._start()
        self._for_loop.wait_for(lambda: self._ready or self._has_ended)
        if self._ready:
            item, size = self._ready.popleft()
            self._taken += size
            self._for_thread.notify()
            return item
        if self._errors:
            raise self._errors.pop()
        return None

    def stop(self) -> None:
        if self._process == os.getpid():
            self._has_ended = True
            self._for_thread.notify()
            # A reader that collects garbage may hold the lock that the thread is waiting for.
            if self._thread.is_alive() and threading.current_thread().name != _THREAD_NAME:
                self._thread.join(_PATIENCE_SECONDS)

    def _start(self) -> None:
        self._for_loop, self._for_thread = _Wakeup(), _Wakeup()
        self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
        self._process = os.getpid()
        self._thread.start()

    def _has_room(self) -> bool:
        """The room grows with what the loop has taken, so that a look at one batch reads little."""
        return self._made - self._taken <= min(self._taken, self._room)

    def _run(self) -> None:
        while not self._has_ended:
            self._for_thread.wait_for(lambda: self._has_ended or self._has_room())
            with self._lock:
                if not self._has_ended:
                    self._make_one()

    def _make_one(self) -> None:
        try:
            if (made := next(self._items)) is None:
                return
            self._ready.append(made)
            self._made += made[1]
        except BaseException as error:
            self._errors = [] if isinstance(error, StopIteration) else [error]
            self._has_ended = True
        self._for_loop.notify()


class _Wakeup:
    """Lets one thread wait for a change that another makes.

    A `threading.Condition` won't do, because Ctrl-C can leave its lock in the wrong state.
    """

    def __init__(self) -> None:
        self._calls = SimpleQueue[None]()

    def wait_for(self, test: Callable[[], object]) -> None:
        while not test():
            self._calls.get()

    def notify(self) -> None:
        if self._calls.empty():
            self._calls.put(None)
