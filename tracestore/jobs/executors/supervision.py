"""Runs a function within a time limit, and reports how far it came."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tracestore.jobs.executors.child import Child, ChildDiedError, ChildTimeoutError, Tell, Warned
from tracestore.jobs.executors.forking import die_with

#: A function that tells the parent what the child is about to do.
Doing = Callable[[str], None]


@dataclass
class ChildResult:
    """How a child process ended. If it has no result, error or exit code, it ran out of time.

    Attributes:
        doing: What the child last said that it was about to do.
        error: The names of the exception's classes, the most specific first, and its message.
        exit_code: The status of a child that ended without an answer. It is negative for a signal.
        warnings: The warnings that tracestore logged in the child.
    """

    doing: str = "starting"
    result: Any = None
    error: tuple[list[str], str] | None = None
    exit_code: int | None = None
    warnings: list[str] = field(default_factory=list)


def supervise(work: Callable[[Doing], Any], seconds: float) -> ChildResult:
    """Calls `work` in a child process, which is killed after `seconds`, and returns how it
    ended."""
    outcome, deadline = ChildResult(), time.monotonic() + seconds

    def listen(message: Any) -> None:
        if isinstance(message, Warned):
            message.issue()
        elif message[0] == "warning":
            outcome.warnings.append(message[1])
        else:
            outcome.doing = message[1]

    child = Child(partial(_serve, work), listen, group=True)
    with closing(child), suppress(ChildTimeoutError):
        try:
            outcome.result, outcome.error = child.call(None, lambda: time.monotonic() > deadline)
        except ChildDiedError as death:
            outcome.exit_code = death.exit_code
    return outcome


class _Forward(logging.Handler):
    """Sends logged warnings to the parent process."""

    def __init__(self, tell: Tell) -> None:
        super().__init__(logging.WARNING)
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        # Workers write here too, and only a short message goes through a pipe in one piece.
        self._tell(("warning", record.getMessage()[:500]))


def _serve(work: Callable[[Doing], Any], request: None, tell: Tell) -> tuple[Any, Any]:
    os.register_at_fork(after_in_child=partial(die_with, os.getpid()))  # A DataLoader's workers.
    logger = logging.getLogger("tracestore")
    logger.handlers, logger.propagate = [_Forward(tell)], False
    try:
        return work(lambda text: tell(("doing", text))), None
    except Exception as error:
        return None, ([kind.__name__ for kind in type(error).__mro__], str(error))
