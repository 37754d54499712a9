"""Lets a model change the working directory without moving its caller."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class WorkingDirectory:
    """A model stays where it went, as it would in a plain loop, while its caller stays too."""

    def __init__(self) -> None:
        self._moved_to: str | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        callers = _current()
        _enter(self._moved_to)
        try:
            yield
        finally:
            models = _current()
            self._moved_to = None if models == callers else models
            if models != callers:
                _enter(callers)


def _current() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It was a temporary one.
        return None


def _enter(directory: str | None) -> None:
    if directory is not None:
        with suppress(FileNotFoundError):
            os.chdir(directory)
