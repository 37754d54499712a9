"""One of pyprob's files: SQLite since its release 1.4, and gdbm before."""

from __future__ import annotations

import errno
import importlib
import sqlite3
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tracestore.errors import CorruptDatasetError, TraceStoreError
from tracestore.interop.pyprob.pickles import PickleLoader
from tracestore.storage.shelf.connections import no_fork
from tracestore.storage.shelf.failures import is_damage
from tracestore.trace import limits

#: Returns the pickle that is stored under a key, or None if there is none.
Fetch = Callable[[str], bytes | None]

_SQLITE_MAGIC = b"SQLite format 3\0"
_GDBM_MAGIC = b"\x13\x57\x9a"  # The high bytes of a number whose low byte gives the variant.
_KIND = "SELECT type FROM sqlite_master WHERE name = 'unnamed'"
# The key comes from the row itself, so that a damaged index can't pass off another row.
_SELECT = "SELECT key, value FROM unnamed WHERE rowid = (SELECT rowid FROM unnamed WHERE key = ?)"


@contextmanager
def open_shelf(path: Path) -> Iterator[Fetch]:
    """Opens a file without writing to it or locking it."""
    with path.open("rb") as file:
        head = file.read(len(_SQLITE_MAGIC))
    if head == _SQLITE_MAGIC:
        opened = _sqlite(path)
    elif _GDBM_MAGIC in (head[:3], head[3:0:-1]):
        opened = _gdbm(path)
    else:
        raise CorruptDatasetError(f"{path} is damaged: it is neither an SQLite nor a gdbm file")
    with opened as fetch:
        yield fetch


@contextmanager
def blaming(where: object) -> Iterator[None]:
    """Reports whatever goes wrong as damage, since a broken pickle can raise nearly anything.
    Errors of the machine stay what they are."""
    try:
        yield
    except TraceStoreError:
        raise
    except Exception as error:
        if isinstance(error, sqlite3.Error) and not is_damage(error):
            raise OSError(errno.EIO, f"can't read {where}: {error}") from None
        if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
            raise
        raise damaged(where, error) from error


def damaged(where: object, error: Exception) -> CorruptDatasetError:
    return CorruptDatasetError(f"{where} is damaged: {type(error).__name__}: {error}")


@contextmanager
def _sqlite(path: Path) -> Iterator[Fetch]:
    loader = PickleLoader()

    def fetch(key: str) -> bytes | None:
        wanted = key.encode()
        with no_fork():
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
    with no_fork():
        connection = sqlite3.connect(uri, uri=True)
    try:
        with no_fork():
            connection.execute("PRAGMA trusted_schema = OFF")
            kinds = connection.execute(_KIND).fetchall()
        if kinds != [("table",)]:
            raise ValueError("it lacks pyprob's table")
        yield fetch
    finally:
        with no_fork():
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
