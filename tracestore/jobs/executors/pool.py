"""Worker processes on this machine."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any

from tracestore.jobs.executors.child import POLL_SECONDS, Child, Tell, Work, stop_all


def run_in_pool(
    workers: int,
    work: Work,
    arguments: Sequence[Any],
    listen: Tell,
    on_result: Callable[[Any], None],
) -> None:
    """After an error, the workers are ended in the middle of their tasks."""
    waiting, children = deque(arguments), list[Child]()
    try:
        while waiting and len(children) < workers:
            children.append(Child(work, listen))
            children[-1].ask(waiting.popleft())
        busy = children.copy()
        while busy:
            wait([child.connection for child in busy], POLL_SECONDS)
            for child in busy.copy():
                if answer := child.poll(0):
                    if waiting:
                        child.ask(waiting.popleft())
                    else:
                        busy.remove(child)
                    on_result(answer.value)
    finally:
        stop_all(children)
