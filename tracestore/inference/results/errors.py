"""The error for a result that has failed a check."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tracestore.errors import TraceStoreError
from tracestore.inference.results.checks import Check


class UnreliableError(TraceStoreError):
    """A posterior, one of its figures, or a network's draws have failed a check.

    Attributes:
        result: What the call would have returned with `check=False`.
        rows: For `network.sample` with many observations, the numbers of those that failed.
    """

    def __init__(self, message: str, result: Any, rows: Sequence[int] = ()) -> None:
        super().__init__(message, result, list(rows))
        self.result, self.rows = result, list(rows)

    def __str__(self) -> str:
        return str(self.args[0])


def require(checks: Iterable[Check], result: Callable[[], Any], rows: Sequence[int] = ()) -> None:
    """Raises an `UnreliableError`, with what `result` returns, if any check has failed."""
    if failed := [str(each) for each in checks if not each.passed]:
        lines = ["the posterior is unreliable.", *failed, "With check=False it is returned anyway."]
        raise UnreliableError("\n".join(lines), result(), rows)
