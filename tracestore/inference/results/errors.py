"""The error for a result that has failed a check."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tracestore.errors import TraceStoreError
from tracestore.inference.results.checks import Check


class UnreliableError(TraceStoreError):
    """Raised when a posterior, one of its statistics, or a network's draws have failed a check.

    The message gives each failed check, with its measurement, its likely cause and what to try.

    Args:
        message: The text of the error.
        result, rows: The values of the attributes below.

    Attributes:
        result: What the call would have returned with `check=False`. If a method of a `Posterior`
            raised the error, it is a copy of the posterior with its checks turned off.
        rows: For `network.sample`, the indices of the observations whose draws failed. All of them
            are listed if the network's training failed a check. For other calls the list is empty.
    """

    def __init__(self, message: str, result: Any, rows: Sequence[int] = ()) -> None:
        super().__init__(message, result, list(rows))
        self.result, self.rows = result, list(rows)

    def __str__(self) -> str:
        return str(self.args[0])


def require(checks: Iterable[Check], result: Callable[[], Any], rows: Sequence[int] = ()) -> None:
    """Raises an `UnreliableError` if any check has failed.

    Args:
        result: Makes the error's `result`. It is called only if a check has failed.
        rows: The indices of the observations that failed.
    """
    if failed := [str(each) for each in checks if not each.passed]:
        lines = ["the posterior is unreliable.", *failed, "With check=False it is returned anyway."]
        raise UnreliableError("\n".join(lines), result(), rows)
