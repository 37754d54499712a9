"""Checks the kinds of argument that many functions take: counts, timeouts and sizes."""

from __future__ import annotations

import math
import operator
from numbers import Real
from typing import Any

from tracestore.trace import limits

#: An argument of one of these names has the same limit in every function that takes it.
_LIMITS = {"num_traces_per_file": limits.SHELF_TRACES}


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Returns an argument as an int. Raises, naming it, if it is no integer or is out of range."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    if name in _LIMITS:
        limits.check(name, number, _LIMITS[name])
    return number


def timeout_seconds(timeout: Any) -> float | None:
    """Returns a `timeout` argument as a float, or None if there is no limit."""
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    if not 0 < (seconds := float(timeout)) < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return seconds


def byte_size(name: str, value: int | float | str) -> int:
    """Returns an argument in bytes. It may be a number, or text such as "512MB" or "2GiB"."""
    if isinstance(value, str):
        text = value.strip().upper().removesuffix("B")
        base = 1024 if text.endswith("I") else 1000
        text = text.removesuffix("I")
        power = "KMGT".find(text[-1:] or "?") + 1
        try:
            value = int(float(text[:-1] if power else text) * base**power)
        except (ValueError, OverflowError):
            raise ValueError(f"{name} must be a size such as 512MB, not {value!r}") from None
    return whole_number(name, int(value) if isinstance(value, float) else value)
