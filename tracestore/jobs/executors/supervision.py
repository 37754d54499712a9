"""Runs a function in a child process that can be stopped with all that it started."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

#: Tells the parent what the child is about to do.
Doing = Callable[[str], None]

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 2


@dataclass
class ChildResult:
    """With no result, error or exit code, the child ran out of time.

    Attributes:
        error: The names of the exception's classes, the most specific first, and its message.
        exit_code: That of a child which ended without a word; minus the number of a signal.
    """

    doing: str = "starting"
    result: Any = None
    error: tuple[list[str], str] | None = None
    exit_code: int | None = None
    warnings: list[str] = field(default_factory=list)


def supervise(work: Callable[[Doing], Any], seconds: float) -> ChildResult:
    can_fork = sys.platform == "linux"
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(work, sender, os.getpid()))
    outcome, deadline = ChildResult(), time.monotonic() + seconds
    child.start()
    try:
        sender.close()
        while outcome.result is outcome.error is None and time.monotonic() < deadline:
            ended = child.exitcode  # First: all that it sent before it ended is then there to read.
            if not _receive(receiver, outcome) and ended is not None:
                outcome.exit_code = ended
                break
        if outcome.result is not None or outcome.error is not None:
            child.join(_EXIT_SECONDS)
    finally:
        child.kill()  # It may not have made its group yet.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join(_EXIT_SECONDS)
        _await_end(receiver)
    return outcome


def _receive(receiver: Connection, outcome: ChildResult) -> bool:
    try:
        if not receiver.poll(_POLL_SECONDS):
            return False
        name, value = receiver.recv()
    except (EOFError, OSError):
        return False
    if name == "warning":
        outcome.warnings.append(value)
    else:
        setattr(outcome, name, value)
    return True


def _await_end(receiver: Connection) -> None:
    """Forked workers share the pipe, so it closes when the last of them is gone."""
    with receiver:
        while receiver.poll(_EXIT_SECONDS) and os.read(receiver.fileno(), 1 << 16):
            pass


class _Forward(logging.Handler):
    def __init__(self, sender: Connection) -> None:
        super().__init__(logging.WARNING)
        self._sender = sender

    def send(self, name: str, value: Any) -> None:
        assert self.lock is not None
        with self.lock:
            self._sender.send((name, value))

    def emit(self, record: logging.LogRecord) -> None:
        # Workers write here too, and only a short message goes through a pipe in one piece.
        self.send("warning", record.getMessage()[:500])


def _serve(work: Callable[[Doing], Any], sender: Connection, parent: int) -> None:
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    forward, logger = _Forward(sender), logging.getLogger("tracestore")
    logger.handlers, logger.propagate = [forward], False
    try:
        forward.send("result", work(lambda text: forward.send("doing", text)))
    except Exception as error:
        forward.send("error", ([kind.__name__ for kind in type(error).__mro__], str(error)))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_SECONDS)
    os.killpg(0, signal.SIGKILL)
