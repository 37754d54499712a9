"""Flushes and closes the files that a model keeps open, such as its log, around a fork."""

from __future__ import annotations

import atexit
import io
import sys
from contextlib import suppress
from typing import Any

from tracestore.simulate.model.reach import reachable

_KINDS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.BufferedIOBase)


def flush_files(*roots: Any) -> list[Any]:
    """Flushes and returns a model's open files. A fork would write their buffers a second time."""
    files = _writable(roots)
    for file in files:
        file.flush()
    return files


def close_files_at_exit(roots: tuple[Any, ...], inherited: list[Any] | None) -> None:
    """Makes a child process close the files that its model opens, which it otherwise wouldn't.

    Args:
        inherited: The files that are only flushed, since the parent closes them. None stands for
            all that are open now.
    """
    inherited = _writable(roots) if inherited is None else inherited

    def close() -> None:
        for file in _writable(roots):
            if file in (*inherited, sys.stdout, sys.stderr):
                file.flush()
            else:
                file.close()

    atexit.register(close)


def _writable(roots: tuple[Any, ...]) -> list[Any]:
    files = []
    for file in reachable(roots, _KINDS)[0]:
        with suppress(ValueError):  # It is detached.
            if not file.closed and file.writable():
                files.append(file)
    return files
