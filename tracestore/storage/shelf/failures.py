"""Telling a file whose bytes are wrong from one that SQLite fails on for another reason."""

from __future__ import annotations

import errno
import os
import sqlite3
from pathlib import Path

#: SQLite allows 512 bytes, and keeps 8 of them for the suffix of a journal.
_PATH_BYTES = 504
#: How SQLite's errors about the machine begin.
_ABOUT_THE_MACHINE = (
    "access permission denied",
    "database is locked",
    "database or disk is full",
    "database table is locked",
    "disk I/O error",
    "interrupted",
    "locking protocol",
    "unable to open database file",
)


def is_damage(error: Exception) -> bool:
    """Returns whether an error from reading an SQLite file means that the file's bytes are
    wrong."""
    if isinstance(error, sqlite3.OperationalError):
        return not str(error).startswith(_ABOUT_THE_MACHINE)
    # A plain DatabaseError is SQLITE_CORRUPT or SQLITE_NOTADB. Its subclasses are limits or misuse.
    return type(error) in (sqlite3.DatabaseError, UnicodeDecodeError)


def read_through(path: Path) -> None:
    """Raises the system's own error if any part of a file can't be read."""
    try:
        with open(path, "rb") as file:
            while file.read(1 << 20):
                pass
    except OSError as error:
        error.filename = str(path)
        raise


def require_short_path(path: Path) -> None:
    """Raises OSError if a path, with its links resolved, is too long for SQLite to open."""
    if len(os.fsencode(path.resolve())) > _PATH_BYTES:
        why = f"SQLite can't open a path of over {_PATH_BYTES} bytes; move it to a shorter path"
        raise OSError(errno.ENAMETOOLONG, why, str(path)) from None
