"""Opens pyprob's trace files, which are SQLite since its release 1.4, and gdbm before that."""

from __future__ import annotations

import errno
import importlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from tracestore.damage import reporting_damage
from tracestore.errors import TraceStoreError
from tracestore.interop.pyprob.pickles import PickleLoader
from tracestore.storage.shelf.connections import no_fork
from tracestore.storage.shelf.failures import is_damage
from tracestore.trace import limits

#: Returns the pickle that is stored under a key, or None if there is none.
Fetch = Callable[[str], bytes | None]

_SQLITE_MAGIC = b"SQLite format 3\0"
_GDBM_MAGIC = b"\x13\x57\x9a"  # The magic number's low byte, which gives the variant, is left out.
_KIND = "SELECT type FROM sqlite_master WHERE name = 'unnamed'"
# The key comes from the row itself, so that a damaged index can't pass off another row.
_SELECT = "SELECT key, value FROM unnamed WHERE rowid = (SELECT rowid FROM unnamed WHERE key = ?)"


@contextmanager
def open_shelf(path: Path) -> Iterator[Fetch]:
    """Yields a function that fetches a file's pickles by key. The file isn't written or locked."""
    with ExitStack() as stack:
        with reporting_damage(path, Exception):
            fetch = stack.enter_context(_open_database(path))
        yield fetch


def _open_database(path: Path) -> AbstractContextManager[Fetch]:
    if not path.exists():
        raise ValueError("it is missing")
    with path.open("rb") as file:
        head = file.read(len(_SQLITE_MAGIC))
    if head == _SQLITE_MAGIC:
        return _sqlite(path)
    if _GDBM_MAGIC in (head[:3], head[3:0:-1]):
        return _gdbm(path)
    raise ValueError("it is neither an SQLite nor a gdbm file")


@contextmanager
def _calling_sqlite(path: Path) -> Iterator[None]:
    """Delays forks during a call to SQLite, and raises a failure of the disk as an OSError."""
    try:
        with no_fork():
            yield
    except sqlite3.Error as error:
        if is_damage(error):
            raise
        raise OSError(errno.EIO, f"can't read {path}: {error}") from None


@contextmanager
def _sqlite(path: Path) -> Iterator[Fetch]:
    """Yields the function that fetches and decompresses the records of an SQLite file."""
    loader = PickleLoader()

    def fetch(key: str) -> bytes | None:
        wanted = key.encode()
        with _calling_sqlite(path):
            row = connection.execute(_SELECT, (wanted,)).fetchone()
        if row is None:
            return None
        if row[0] != wanted:
            raise ValueError("the index points to another row")
        inflater = zlib.decompressobj()
        data = inflater.decompress(row[1], limits.RECORD_BYTES)
        if not inflater.eof:
            raise ValueError(f"a record is cut short, or past {limits.RECORD_BYTES:,} bytes")
        return loader.loads(data)  # pyprob pickles the bytes of a pickle.

    uri = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
    with _calling_sqlite(path):
        connection = sqlite3.connect(uri, uri=True)
    try:
        with _calling_sqlite(path):
            connection.execute("PRAGMA trusted_schema = OFF")
            kinds = connection.execute(_KIND).fetchall()
        if kinds != [("table",)]:
            raise ValueError("it lacks pyprob's table")
        yield fetch
    finally:
        with _calling_sqlite(path):
            connection.close()


@contextmanager
def _gdbm(path: Path) -> Iterator[Fetch]:
    try:
        gdbm = importlib.import_module("dbm.gnu")
    except ImportError:
        raise TraceStoreError(
            f"{path} is a gdbm file, from a pyprob before 1.4, and this Python has no dbm.gnu; "
            "install python3-gdbm (Debian, Ubuntu) or python-gdbm (Homebrew), or rebuild Python "
            "with libgdbm-dev installed"
        ) from None
    with gdbm.open(str(path), "ru") as database:
        yield database.get
