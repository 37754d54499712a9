"""Runs an iterator in a thread, a little ahead of the loop that takes its items."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

#: A loop that is left waits for the thread's current read, but for no longer than this.
_PATIENCE_SECONDS = 5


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
    queue = _Queue(items, lock, room)
    stop = weakref.finalize(queue, queue.stop)  # It runs once: below, or else at exit.
    try:
        while (item := queue.take()) is not None:
            yield item
            del item
    finally:
        stop()


class _Queue(Generic[T]):
    """The items that are ready, and the thread that makes more."""

    def __init__(self, items: Iterator[tuple[T, int] | None], lock: threading.RLock, room: int):
        self._items, self._lock, self._room = items, lock, room
        self._ready = deque[tuple[T, int]]()
        #: The bytes that have been made, and those that the loop has taken.
        self._made = self._taken = 0
        self._has_ended = False
        self._errors: list[BaseException] = []
        self._start()

    def take(self) -> T | None:
        """Returns the next item, or None after the last."""
        if self._process != os.getpid():
            self._start()
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._has_ended)
            if self._ready:
                item, size = self._ready.popleft()
                self._taken += size
                self._changed.notify()
                return item
        if self._errors:
            raise self._errors.pop()
        return None

    def stop(self) -> None:
        if self._process == os.getpid():
            with self._changed:
                self._has_ended = True
                self._changed.notify()
            if self._thread is not threading.current_thread():  # It may be collecting garbage.
                self._thread.join(_PATIENCE_SECONDS)

    def _start(self) -> None:
        self._process, self._changed = os.getpid(), threading.Condition()
        self._thread = threading.Thread(target=self._run, name="tracestore reader", daemon=True)
        self._thread.start()

    def _has_room(self) -> bool:
        """The room grows with what the loop has taken, so that a look at one batch reads little."""
        return self._made - self._taken <= min(self._taken, self._room)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._has_ended or self._has_room())
                if self._has_ended:
                    return
            with self._lock:
                self._make_one()

    def _make_one(self) -> None:
        try:
            if (made := next(self._items)) is None:
                return
        except BaseException as error:
            self._errors, made = [] if isinstance(error, StopIteration) else [error], None
        with self._changed:
            if made is None:
                self._has_ended = True
            else:
                self._ready.append(made)
                self._made += made[1]
            self._changed.notify()
