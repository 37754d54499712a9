"""Locks that a fork waits for, so that a child process inherits no work that is half done."""

from __future__ import annotations

# Hooks run before a fork in the reverse order of their registration. These modules' hooks take
# locks that the holder of one of ours may need, so they must be registered first.
import concurrent.futures.thread  # noqa: F401
import os
import threading
import weakref

import tracestore.storage.shelf.connections  # noqa: F401

_locks = weakref.WeakSet["threading.RLock"]()
#: Is held from before a fork until after it, and while a lock is added.
_forking = threading.RLock()
_held: list[threading.RLock] = []


def fork_lock() -> threading.RLock:
    """Returns a reentrant lock. Its holder mustn't fork or make another such lock."""
    lock = threading.RLock()
    with _forking:
        _locks.add(lock)
    return lock


def _acquire_all() -> None:
    _forking.acquire()
    for lock in list(_locks):
        lock.acquire()
        _held.append(lock)


def _release_all() -> None:
    while _held:
        _held.pop().release()
    _forking.release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
