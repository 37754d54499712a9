"""Writes files so that a crash leaves each one either complete or absent."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

_ATTEMPTS = 10
_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EXDEV, errno.EACCES)


def temporary_path(target: Path) -> Path:
    """Returns a hidden, unique path in the same folder as `target`."""
    return target.with_name(f".{target.name}.{secrets.token_hex(6)}.tmp")


@contextmanager
def publishing(target: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yields a temporary path, which becomes `target` once it is written and on disk.

    Unless `replace` is set, the first of several writers wins and the others change nothing.
    """
    temporary = temporary_path(target)
    try:
        yield temporary
        sync(temporary)
        _rename(temporary, target, replace)
    except OSError as error:
        # Another process that finishes the job first deletes this writer's temporary file.
        if replace or not target.exists():
            # Only the system's own errors have a strerror. A server's already names its URL.
            if error.strerror and error.filename in (None, str(temporary)):
                error.filename = str(target)
                del error.filename2
            raise
    finally:
        temporary.unlink(missing_ok=True)
    sync(target.parent)


def publish(target: Path, data: bytes, *, replace: bool = False) -> None:
    """Writes bytes to `target` atomically, like `publishing`.

    It tries again if another process, while tidying the folder, deletes the temporary file.
    """
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            with publishing(target, replace=replace) as temporary:
                temporary.write_bytes(data)
            return
        except FileNotFoundError:
            if not attempts_left:
                raise


def sync(path: Path) -> None:
    """Flushes a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts can't sync a folder.
            error.filename = str(path)
            raise
    finally:
        os.close(descriptor)


@contextmanager
def advisory_lock(target: Path, wait: float = 0) -> Iterator[bool]:
    """Tries for `wait` seconds to lock a file's name, and yields False if another process has it.

    Such a lock only saves duplicate work, and correctness never depends on it. Where the file
    system can't lock, every caller gets True.
    """
    # Where it can't lock, filelock would fall back on a marker file, which outlives its holder.
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), fallback_to_soft=False)
    free = True
    try:
        lock.acquire(timeout=wait)
    except filelock.Timeout:
        free = False
    except (OSError, NotImplementedError):
        pass
    try:
        yield free
    finally:
        with suppress(OSError):
            lock.release()


def _rename(temporary: Path, target: Path, replace: bool) -> None:
    """Moves a file into place. Unless `replace` is set, an existing target is kept."""
    if not replace:
        try:
            os.link(temporary, target)  # Unlike a rename, this never overwrites.
            return
        except FileExistsError:
            return
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            if target.exists():
                return
    os.replace(temporary, target)
