"""Lets a model change the working directory without moving its caller."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class WorkingDirectory:
    """Gives a model a working directory of its own.

    A model that changes directory finds itself there in its next run, as in a plain loop, while its
    caller's directory stays the same.
    """

    def __init__(self) -> None:
        self._moved_to: str | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves to the model's directory for the block, and then back to the caller's."""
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
    except FileNotFoundError:  # The directory has been deleted, as a temporary one is.
        return None


def _enter(directory: str | None) -> None:
    if directory is not None:
        with suppress(FileNotFoundError):
            os.chdir(directory)
