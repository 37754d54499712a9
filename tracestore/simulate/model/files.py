"""The files that a model keeps open, such as its log. A fork doesn't close them when it ends."""

from __future__ import annotations

import atexit
import io
import sys
from contextlib import suppress
from typing import Any

from tracestore.simulate.model.reach import reachable

_KINDS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.BufferedIOBase)


def flush_files(*roots: Any) -> None:
    """Before a fork, which would otherwise write what is buffered a second time."""
    for file in _writable(roots):
        file.flush()


def close_files_at_exit(*roots: Any) -> None:
    """Called in a fork. The files that it inherited are the parent's to close."""
    inherited = _writable(roots)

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
            files += [file] * (not file.closed and file.writable())
    return files
