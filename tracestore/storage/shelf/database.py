"""The SQLite file of a shelf, while it is being written."""

from __future__ import annotations

import errno
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tracestore.storage.checksummed_json import FORMAT_VERSION
from tracestore.storage.shelf.connections import APPLICATION_ID, TABLE, no_fork
from tracestore.storage.shelf.failures import require_short_path

_PAGE_BYTES = 8192
_PROBE_BYTES = 1 << 20  # More than SQLite holds back, so it reaches past the write that failed.
_SETUP = f"""
    PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    PRAGMA cache_size = 32; BEGIN;
    PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}; {TABLE}
"""


class Database:
    """A new file that no other process knows of, so it needs no lock. Its errors are OSErrors."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._connection, self._path = connection, path

    def put(self, records: Sequence[tuple[str, bytes]]) -> None:
        """Inserts records, each a key and its bytes."""
        with _in_sqlite(self._path):
            self._connection.executemany("INSERT INTO unnamed VALUES (?, ?)", records)

    def commit(self) -> None:
        with _in_sqlite(self._path):
            self._connection.execute("COMMIT")


@contextmanager
def new_database(path: Path) -> Iterator[Database]:
    """Creates the file of a shelf, and commits it if the context ends without an error."""
    path.touch(exist_ok=False)  # So that a bad folder gives the system's own error.
    with _in_sqlite(path):
        uri = f"{path.absolute().as_uri()}?nolock=1"
        connection = sqlite3.connect(uri, uri=True, isolation_level=None)
    try:
        with _in_sqlite(path):
            connection.executescript(_SETUP)
        database = Database(connection, path)
        yield database
        database.commit()
    finally:
        with no_fork():
            connection.close()


@contextmanager
def _in_sqlite(path: Path) -> Iterator[None]:
    """Holds off forks during a call of SQLite, and turns its errors into OSErrors with the true
    cause."""
    try:
        with no_fork():
            yield
    except sqlite3.Error as error:
        require_short_path(path)
        # SQLite has one message for a quota, a limit on file size and a failing disk. A write
        # without SQLite tells them apart.
        try:
            with path.open("ab") as file:
                file.write(bytes(_PROBE_BYTES))
        except OSError as cause:
            raise OSError(cause.errno, cause.strerror, str(path)) from None
        code = errno.ENOSPC if "full" in str(error) else errno.EIO
        raise OSError(code, f"can't write a shelf: {error}", str(path)) from None
