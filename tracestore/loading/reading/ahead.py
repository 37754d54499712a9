"""Makes batches in a thread, a little ahead of the loop that takes them.

A thread helps only while the loop is busy with a step. If the loop does next to nothing with its
batches, the two threads just take turns at the GIL, and are slower than one. So once a loop
turns out to be of that kind, it makes its batches itself.

The thread still reads and decodes the blocks for such a loop. The allocator keeps a heap for each
thread, and can't reuse in one what was freed in another, so blocks in both would take twice the
memory.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sized
from queue import SimpleQueue
from time import monotonic, perf_counter, sleep
from typing import Generic, TypeVar

Chunk = TypeVar("Chunk", bound=Sized)

#: The thread works while the loop spends at least so long on a batch, on average.
SHORTEST_STEP_SECONDS = 0.0005
#: The average starts with so many batches that took no time, since every loop is slow at first.
_WARM_UP_BATCHES = 8
#: A loop that is left waits for the thread's current read, but for no longer than this.
_PATIENCE_SECONDS = 5
#: It then waits for the system to end the thread, but for no longer than this.
_EXIT_SECONDS = 0.1
_THREAD_NAME = "tracestore reader"


def ahead(
    chunks: Iterator[tuple[Chunk, int] | None], lock: threading.RLock, room: int
) -> Generator[Chunk, None, None]:
    """Yields the chunks of an iterator, and raises its error where the next would have come.

    The thread ends when this generator is closed or dropped, or when the interpreter exits.

    Args:
        chunks: Yields lists of batches, each with its size in bytes. It should yield None before
            long work, which leaves that work to the thread. It should also do so now and then
            during the work, which lets the thread stop and release the lock.
        lock: Is held while a chunk is made. If it is also held during a fork, a child process can
            go on with the loop.
        room: The thread waits while the chunks that are ready take more than so many bytes.
    """
    queue = _ReadyQueue(chunks, lock, room)
    stop = weakref.finalize(queue, queue.stop)  # It runs once: below, or else at exit.
    batches, seconds, use_thread = _WARM_UP_BATCHES, 0.0, True
    try:
        while (chunk := queue.take(use_thread)) is not None:
            start = perf_counter()
            yield chunk
            batches, seconds = batches + len(chunk), seconds + perf_counter() - start
            use_thread = seconds > SHORTEST_STEP_SECONDS * batches
            del chunk
    finally:
        stop()


def is_reading_thread() -> bool:
    """Returns whether the caller runs in a thread that reads ahead, and not in the loop's own."""
    return threading.current_thread().name == _THREAD_NAME


class _ReadyQueue(Generic[Chunk]):
    """The chunks that are ready, and the thread that makes more."""

    def __init__(
        self, chunks: Iterator[tuple[Chunk, int] | None], lock: threading.RLock, room: int
    ) -> None:
        self._chunks, self._lock, self._room = chunks, lock, room
        self._ready = deque[tuple[Chunk, int]]()
        #: The bytes that have been made, and the bytes that the loop has taken.
        self._made = self._taken = 0
        self._has_ended = self._uses_thread = False
        #: Whether the iterator last yielded None. The thread then goes on until it has a chunk.
        self._is_in_long_work = False
        #: The loop's current chunk and the one before. The thread frees the earlier one, because
        #: that takes a while if it holds the last references to many blocks.
        self._current: Chunk | None = None
        self._finished: Chunk | None = None
        self._errors: list[BaseException] = []
        self._for_loop, self._for_thread = _Wakeup(), _Wakeup()
        #: The process that has started the thread. A forked child starts its own.
        self._process: int | None = None

    def take(self, use_thread: bool) -> Chunk | None:
        """Returns the next chunk, or None after the last.

        Args:
            use_thread: If false, the thread pauses, and the caller makes any chunk that it lacks,
                unless that takes long work.
        """
        self._uses_thread = use_thread
        while not (self._ready or self._has_ended):
            if use_thread or self._is_in_long_work:
                self._wake_thread()
                self._for_loop.wait_for(lambda: self._ready or self._has_ended)
            else:
                with self._lock:
                    # The thread may have just finished its last chunk, or begun long work.
                    if not (self._ready or self._is_in_long_work):
                        self._make_one()
        if self._ready:
            chunk, size = self._ready.popleft()
            self._taken += size
            if use_thread:
                self._finished, self._current = self._current, chunk
                self._wake_thread()
            else:
                self._finished = self._current = None
            return chunk
        if self._errors:
            raise self._errors.pop()
        return None

    def stop(self) -> None:
        """Ends the thread, and waits for it."""
        if self._process == os.getpid():
            self._has_ended = True
            self._for_thread.notify()
            # A reader that collects garbage may hold the lock that the thread is waiting for.
            if self._thread.is_alive() and not is_reading_thread():
                self._thread.join(_PATIENCE_SECONDS)
            if not self._thread.is_alive():
                _wait_for_exit(self._thread)

    def _wake_thread(self) -> None:
        """Lets the thread look for work, and starts it if this process has none."""
        if self._process != os.getpid():
            self._for_loop, self._for_thread = _Wakeup(), _Wakeup()  # A fork may leave them locked.
            self._thread = threading.Thread(target=self._run, name=_THREAD_NAME, daemon=True)
            self._process = os.getpid()
            self._thread.start()
        self._for_thread.notify()

    def _has_room(self) -> bool:
        """Returns whether the thread may make another chunk. The room grows with what the loop has
        taken, so that a loop which is left early has read little."""
        return self._uses_thread and self._made - self._taken <= min(self._taken, self._room)

    def _run(self) -> None:
        while True:
            self._for_thread.wait_for(
                lambda: self._has_ended or self._is_in_long_work or self._has_room()
            )
            if self._has_ended:
                return
            self._finished = None
            self._make_one()

    def _make_one(self) -> None:
        """Advances the iterator once, and keeps its chunk or its error for the loop."""
        with self._lock:
            try:
                if self._has_ended:
                    return
                made = next(self._chunks)
                self._is_in_long_work = made is None
                if made is None:
                    return
                self._ready.append(made)
                self._made += made[1]
            except BaseException as error:
                self._errors = [] if isinstance(error, StopIteration) else [error]
                self._has_ended = True
                self._for_thread.notify()  # It may be paused, if the loop made this call.
            self._for_loop.notify()


def _wait_for_exit(thread: threading.Thread) -> None:
    """Waits briefly until Linux has ended a thread, which happens a moment after `join` returns.

    Only then can the next epoch's thread take over its heap, instead of filling a new one.
    """
    deadline = monotonic() + _EXIT_SECONDS
    while os.path.exists(f"/proc/self/task/{thread.native_id}") and monotonic() < deadline:
        sleep(_EXIT_SECONDS / 1000)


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
