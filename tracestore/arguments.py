"""Checks of the arguments that many functions share."""

from __future__ import annotations

import operator
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int, or raises an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def byte_size(name: str, value: int | float | str) -> int:
    """Reads a number of bytes, or a text such as "512MB" or "2GiB"."""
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
