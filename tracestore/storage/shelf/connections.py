"""Keeps the most recently used shelves open, in a way that is safe under threads, fork and
spawn."""

from __future__ import annotations

import errno
import os
import sqlite3
import stat
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from tracestore.errors import CorruptDatasetError, FormatVersionError, MissingFileError
from tracestore.storage.checksummed_json import FORMAT_VERSION
from tracestore.storage.fs.folder import Folder
from tracestore.storage.manifest.records import ShelfEntry
from tracestore.storage.shelf.failures import is_damage, read_through, require_short_path

APPLICATION_ID = int.from_bytes(b"TrSt", "big")
#: As sqlitedict creates it.
TABLE = 'CREATE TABLE "unnamed" (key TEXT PRIMARY KEY, value BLOB)'
DEFAULT_OPEN = 64

# One lock for all, held across a fork, so that a child never inherits a query in flight.
_lock = threading.RLock()
_everyone: weakref.WeakSet[Connections] = weakref.WeakSet()

Open = OrderedDict["ShelfFile", tuple[sqlite3.Cursor, ExitStack]]


class ShelfFile:
    """A shelf's file. It mustn't refer to its Connections, or they would never be dropped."""

    def __init__(self, folder: Folder, entry: ShelfEntry) -> None:
        self.folder, self.entry = folder, entry
        self.location = folder.location(entry.name)
        self.vetted = False
        #: Whether SQLite has found wrong bytes in the file, while the disk could read all of it.
        self.malformed = False


class Connections:
    """Runs queries on shelves, and keeps up to `capacity` of their files open."""

    def __init__(self, capacity: int = DEFAULT_OPEN) -> None:
        self.capacity = capacity
        self._open: Open = OrderedDict()
        weakref.finalize(self, _close_all, self._open)
        _everyone.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Connections, (self.capacity,)

    def query(self, source: ShelfFile, statement: str, parameters: tuple[Any, ...]) -> Any:
        """Returns the first row of the result.

        Raises CorruptDatasetError if the file's bytes are wrong, and OSError if it can't be read.
        """
        try:
            return self._execute(source, statement, parameters)
        except (sqlite3.Error, UnicodeDecodeError):
            self._forget(source)
        # SQLite calls a file malformed when the disk fails too. So a plain read has to succeed,
        # and a new connection has to fail again.
        if not source.malformed:
            with _lease(source) as path:
                read_through(path)
        try:
            return self._execute(source, statement, parameters)
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if not is_damage(error):
                raise OSError(errno.EIO, f"can't read {source.location}: {error}") from None
            source.malformed = True
            raise CorruptDatasetError(f"{source.location} is damaged: {error}") from None

    def close(self) -> None:
        """Closes every file. A later query opens its shelf again."""
        _close_all(self._open)

    def renew(self, source: ShelfFile) -> bool:
        """Discards a damaged download of a shelf, and returns whether it is worth reading again."""
        if not source.folder.renew(source.entry):
            return False
        self._forget(source)
        return True

    def _execute(self, source: ShelfFile, statement: str, parameters: tuple[Any, ...]) -> Any:
        with _lock:
            if (found := self._open.get(source)) is not None:
                self._open.move_to_end(source)
                return found[0].execute(statement, parameters).fetchone()
        self._make_room(source)
        opened = _connect(source)  # It may download, so other threads go on meanwhile.
        with _lock:
            if self._open.setdefault(source, opened) is not opened:
                opened[1].close()
            while len(self._open) > self.capacity:
                self._open.popitem(last=False)[1][1].close()
            return self._open[source][0].execute(statement, parameters).fetchone()

    def _forget(self, source: ShelfFile) -> None:
        with _lock:
            if (opened := self._open.pop(source, None)) is not None:
                opened[1].close()
        source.vetted = False

    def _make_room(self, source: ShelfFile) -> None:
        """Closes remote shelves if the open ones would take too much of the download cache, which
        can't evict a file that is open."""
        if not (load := source.folder.cache_share(source.entry)):
            return
        with _lock:
            for other in reversed(list(self._open)):
                load += (own := other.folder.cache_share(other.entry))
                if own and load > 1:
                    self._open.pop(other)[1].close()


def no_fork() -> AbstractContextManager[Any]:
    """Returns a lock that holds off every query, and any fork by another thread, so hold it
    briefly.

    Every call of SQLite needs it: a child that inherits one of SQLite's mutexes locked waits for
    ever.
    """
    return _lock


@contextmanager
def _lease(source: ShelfFile) -> Iterator[Path]:
    """Yields the local path of a shelf, which stays in the download cache meanwhile."""
    try:
        with source.folder.lease(source.entry) as path:
            if not stat.S_ISREG(path.stat().st_mode):  # Opening a named pipe would wait for ever.
                raise FileNotFoundError(path)
            yield path
    except FileNotFoundError:
        raise MissingFileError(f"{source.location} is missing") from None


def _connect(source: ShelfFile) -> tuple[sqlite3.Cursor, ExitStack]:
    """Opens a shelf, and returns a cursor and the stack that closes it."""
    with ExitStack() as stack:
        path = stack.enter_context(_lease(source))
        with _lock:
            connection = _open_read_only(path)
            stack.callback(connection.close)
            cursor = connection.cursor()
            # Blocks are read once, so a larger page cache would only grow the process.
            cursor.execute("PRAGMA cache_size = 16")
            if not source.vetted:
                _vet(cursor, source.location)
                source.vetted = True
        return cursor, stack.pop_all()


def _open_read_only(path: Path) -> sqlite3.Connection:
    try:
        uri = f"{path.as_uri()}?mode=ro&immutable=1"
        return sqlite3.connect(uri, uri=True, check_same_thread=False)
    except sqlite3.OperationalError:
        require_short_path(path)
        raise


def _vet(cursor: sqlite3.Cursor, location: str) -> None:
    """Raises unless a file has the version and the one table of a shelf. A view or a generated
    column in place of the table could run for ever."""
    cursor.execute("PRAGMA trusted_schema = OFF")
    if cursor.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise CorruptDatasetError(f"{location} isn't a tracestore shelf")
    version = cursor.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise FormatVersionError.found(location, f"format version {version}")
    schema = cursor.execute("SELECT sql FROM sqlite_master WHERE sql NOT NULL LIMIT 2").fetchall()
    if version != FORMAT_VERSION or schema != [(TABLE,)]:
        raise CorruptDatasetError(f"{location} doesn't have the layout of a shelf")


def _close_all(connections: Open) -> None:
    with _lock:
        while connections:
            connections.popitem()[1][1].close()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    for connections in list(_everyone):
        connections.close()


os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_after_fork_in_child,
)
