"""Refuses Python floats if rounding them to torch's default dtype would lose information.

Rounding harms a variable whose values are large and close together, such as Unix times in float32.
A single value can't show this. So the values within a list are compared, and so are the first
values that each name takes in different runs.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnstorableError

_COMPARED_VALUES = 32
#: Pairs (n, k): if there are at least n distinct values, they must span k rounding errors.
_REQUIRED_SPANS = ((16, 1000), (3, 4))
#: A relative difference below this comes from float64's own rounding, and is ignored.
_NOISE = 4e-15
#: If the largest value is at least `_LARGE`, values that are `_LARGE` times smaller are ignored.
#: They are usually placeholders, such as 0 for a missing time.
_LARGE = 1000
_ADVICE = "pass it as numpy.float64 or a float64 array, or subtract an offset or rescale it"


def check_floats(value: Any, tensor: torch.Tensor) -> None:
    """Raises if converting `value` to `tensor` made its floats infinite, zero or too alike."""
    if isinstance(value, float) and (not value or 1e-4 < abs(value) < 1e4):
        return
    exact = torch.as_tensor(value, dtype=torch.complex128, device="cpu").detach().numpy().ravel()
    sizes, kind = abs(exact), torch.finfo(tensor.dtype)
    if not len(sizes := sizes[(sizes > 0) & (sizes < math.inf)]):
        return
    lost, kept = sizes[sizes > kind.max], sizes[sizes > kind.tiny * kind.eps / 2]
    # The tail of a curve may fade to zero, since it is negligible well before that.
    if len(kept) < len(sizes) and not (len(kept) and kept.min() < kept.max() * kind.eps):
        lost = np.append(lost, sizes.min())
    if len(lost):
        raise UnstorableError(
            f"a Python float of {lost[0]:g} doesn't fit {tensor.dtype}; {_ADVICE}"
        )
    if sizes.max() >= _LARGE:
        _check_range(np.unique(sizes).tolist(), tensor.dtype, "its Python floats")


def largest_float(value: Any) -> float | None:
    """Returns the Python float of largest magnitude in a number or nested list, or else None."""
    if type(value) is float:
        return value
    if not isinstance(value, list | tuple):
        return None
    floats = value if set(map(type, value)) == {float} else filter(None, map(largest_float, value))
    return max(floats, key=abs, default=None)


class RoundingCheck:
    """Compares the Python floats that one model or writer stores under each name."""

    def __init__(self) -> None:
        self._seen: dict[str, set[float]] = {}

    def add(self, name: str, number: float) -> None:
        """Notes a value of `name`. Raises if its values so far are too close together to round."""
        seen = self._seen.setdefault(name, set())
        if len(seen) < _COMPARED_VALUES and number not in seen and math.isfinite(number):
            dtype = torch.get_default_dtype()
            _check_range([number, *seen], dtype, f"the Python floats of {name!r}")
            seen.add(number)


def _check_range(numbers: Collection[float], dtype: torch.dtype, subject: str) -> None:
    """Raises if some distinct numbers span too few rounding errors of a dtype."""
    size, kind = max(map(abs, numbers)), torch.finfo(dtype)
    if size >= _LARGE:
        numbers = [number for number in numbers if abs(number) > size / _LARGE]
    low, high = min(numbers), max(numbers)
    levels = next((levels for count, levels in _REQUIRED_SPANS if len(numbers) >= count), 0)
    # The first test is quick, and ordinary values fail it.
    if _NOISE * size < high - low < levels * kind.eps * max(size, kind.tiny):
        rounded = torch.tensor(list(numbers), dtype=dtype, device="cpu").real.double().numpy()
        if high - low < levels * (error := np.abs(rounded - list(numbers)).max()):
            raise UnstorableError(
                f"{subject} lie between {low!r} and {high!r}, and {dtype} would round them by up "
                f"to {error:.2g}; {_ADVICE}"
            )
