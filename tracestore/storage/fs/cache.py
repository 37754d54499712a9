"""Keeps downloaded shelves in a folder of bounded size, which a machine's processes share.

All state is in the files, so a process may die at any point. A reader holds a shared lock on a
shelf, and eviction removes only files that it can lock exclusively. A download holds the lock of
its `.part` file, which has its final size from the start and so reserves the room. A file's
modification time is its last use. A prefetched file is dated a little into the future, so that it
is evicted last.
"""

from __future__ import annotations

import fcntl
import io
import os
import re
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tracestore.arguments import byte_size
from tracestore.storage.shelf.connections import no_fork

_DEFAULT_SIZE = "20GB"
_OURS = re.compile(r"[0-9a-f]{32}\.(sqlite|part)")
_POLL_SECONDS = 0.02
_AHEAD_SECONDS = 600

_handles: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


@dataclass(frozen=True)
class Item:
    """Describes a file that the cache can hold.

    Attributes:
        key: 32 hex digits that identify the content.
        size: The file's size in bytes.
        fill: Writes the content into the file at a path, and raises if it is damaged.
    """

    key: str
    size: int
    fill: Callable[[Path], None]


@dataclass(frozen=True)
class Cache:
    """Manages the cache in the folder `path`, whose files may take `limit` bytes in all."""

    path: Path
    limit: int

    @classmethod
    def from_environment(cls) -> Cache:
        """Returns the cache that TRACESTORE_CACHE_DIR and TRACESTORE_CACHE_SIZE describe."""
        env = os.environ
        default = Path(env.get("XDG_CACHE_HOME") or "~/.cache", "tracestore")
        size = byte_size("TRACESTORE_CACHE_SIZE", env.get("TRACESTORE_CACHE_SIZE") or _DEFAULT_SIZE)
        return cls(Path(env.get("TRACESTORE_CACHE_DIR") or default).expanduser().absolute(), size)

    @contextmanager
    def lease(self, item: Item, trusted: Callable[[Path], bool] | None = None) -> Iterator[Path]:
        """Yields the path of an item's file, which isn't evicted until the context ends.

        The file is downloaded if it is missing, or if `trusted` rejects the cached copy.
        """
        path, process = self._path(item), os.getpid()
        file = self._hold(item)
        if file is not None and trusted is not None and not trusted(path):
            with file:
                file = self._obtain(item, stale=file)
        with file or self._obtain(item) as file:
            _date(file)
            try:
                yield path
            finally:
                if os.getpid() == process:  # A forked child ends the leases that it inherits.
                    _date(file)
                    file.close()
                    self._settle()

    def has(self, item: Item) -> bool:
        return self._path(item).exists()

    def fetch_ahead(self, item: Item) -> None:
        """Downloads an item early, unless there is no room or another process is downloading it."""
        if file := self._download(item, ahead=True):
            file.close()
            self._settle()

    def _path(self, item: Item) -> Path:
        return self.path / f"{item.key}.sqlite"

    def _hold(self, item: Item, stale: io.FileIO | None = None) -> io.FileIO | None:
        """Locks an item's file for reading. Returns None if it is absent, cut short or `stale`."""
        path = self._path(item)
        if stale is not None and _is_at(stale, path):
            return None
        try:
            file = _locked(path, "r", fcntl.LOCK_SH)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if file is not None and os.fstat(file.fileno()).st_size != item.size:
            file.close()
            return None
        return file

    def _obtain(self, item: Item, stale: io.FileIO | None = None) -> io.FileIO:
        """Returns an item's locked file, downloading it or waiting for the process that does."""
        while (file := self._hold(item, stale) or self._download(item, stale)) is None:
            time.sleep(_POLL_SECONDS)
        return file

    def _download(
        self, item: Item, stale: io.FileIO | None = None, ahead: bool = False
    ) -> io.FileIO | None:
        """Downloads an item and returns its file, locked for reading.

        Returns None if another process is downloading it, or if it is fetched `ahead` and there is
        no room.
        """
        part = self._path(item).with_suffix(".part")
        with self._alone():
            if (file := self._hold(item, stale)) is not None:
                return file
            if (file := _locked(part, "a+", fcntl.LOCK_EX | fcntl.LOCK_NB)) is None:
                return None
            file.truncate(item.size)
            if not self._evict(ahead) and ahead:
                part.unlink(missing_ok=True)
                file.close()
                return None
        try:
            item.fill(part)
            # flock releases an exclusive lock for a moment while making it shared.
            with self._alone():
                _date(file, _AHEAD_SECONDS)
                fcntl.flock(file, fcntl.LOCK_SH)
                os.replace(part, self._path(item))
        except BaseException:
            part.unlink(missing_ok=True)
            file.close()
            raise
        return file

    def _evict(self, ahead: bool = False) -> bool:
        """Removes the least recently used files until the rest fit. Returns whether they do."""
        files = []
        for name in filter(_OURS.fullmatch, os.listdir(self.path)):
            with suppress(FileNotFoundError):
                status = (self.path / name).stat()
                files.append((name.endswith(".sqlite"), status.st_mtime, status.st_size, name))
        total, now = sum(size for _, _, size, _ in files), time.time()
        # Partial downloads sort first. One that can be locked belongs to a process that has exited.
        for whole, used, size, name in sorted(files):
            if whole and (total <= self.limit or (ahead and used > now + 1)):
                break
            with suppress(FileNotFoundError):
                if file := _locked(self.path / name, "r+", fcntl.LOCK_EX | fcntl.LOCK_NB):
                    with file:
                        (self.path / name).unlink(missing_ok=True)
                    total -= size
        if total <= self.limit:
            (self.path / ".overfull").unlink(missing_ok=True)
        elif not ahead:
            # Waiting for room might never end, so the limit is exceeded now and `_settle` evicts
            # later.
            (self.path / ".overfull").touch()
        return total <= self.limit

    def _settle(self) -> None:
        """Evicts files if the shelves in use had pushed the cache over its limit."""
        if (self.path / ".overfull").exists():
            with suppress(OSError), self._alone(wait=False):
                self._evict()

    @contextmanager
    def _alone(self, wait: bool = True) -> Iterator[None]:
        """Holds the lock of the whole cache, creating its folder if necessary."""
        mode = fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            file = _locked(self.path / ".lock", "a", mode)
        except OSError as error:
            raise OSError(
                f"can't keep a cache in {self.path} ({error.strerror}); "
                "set TRACESTORE_CACHE_DIR to a folder on a local disk"
            ) from None
        if file is None:
            raise BlockingIOError(f"the cache in {self.path} is busy or was removed")
        with file:
            yield


def _locked(path: Path, mode: str, lock: int) -> io.FileIO | None:
    """Opens and locks a file. Returns None if another process has the lock or has evicted it."""
    with no_fork():  # A child must know of every descriptor that it inherits.
        file = io.FileIO(path, mode)
        _handles.add(file)
    try:
        with suppress(BlockingIOError):
            fcntl.flock(file, lock)
            if _is_at(file, path):
                return file
    except BaseException:
        file.close()
        raise
    file.close()
    return None


def _is_at(file: io.FileIO, path: Path) -> bool:
    """Returns whether an open file is still the one at a path."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _date(file: io.FileIO, seconds_ahead: float = 0) -> None:
    """Sets a file's time of last use to now, or to some seconds from now."""
    with suppress(PermissionError):  # The file belongs to another user.
        os.utime(file.fileno(), (time.time() + seconds_ahead,) * 2)


def _after_fork_in_child() -> None:
    """Closes inherited files, since a lock lasts while any copy of its descriptor is open."""
    for file in list(_handles):
        file.close()


os.register_at_fork(after_in_child=_after_fork_in_child)
