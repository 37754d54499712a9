"""Refuses Python floats where rounding them to torch's default dtype would lose what matters.

Rounding harms a variable whose values lie close together for their size, such as clock times. One
value can't show that, so the first values of each name are compared.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnstorableError

_COMPARED = 32
#: With at least so many distinct values, their range must span so many rounding errors.
_LEVELS = ((16, 1000), (3, 4))
#: Values that agree this closely, for their size, differ only by float64's own rounding.
_NOISE = 4e-15
_WAY_ON = "pass it as numpy.float64 or a float64 array, or subtract an offset or rescale it"


def check_range(value: Any, tensor: torch.Tensor) -> None:
    """Raises if Python numbers became infinite or zero when they were made into this tensor."""
    if isinstance(value, float) and (not value or 1e-4 < abs(value) < 1e4):
        return
    exact, sizes = torch.as_tensor(value, dtype=torch.complex128), tensor.abs()
    lost = tensor.isinf() & exact.isfinite()
    kept = sizes[sizes > 0]
    # The tail of a curve may fade to zero, since it is negligible well before that.
    if not len(kept) or kept.min() > kept.max() * torch.finfo(sizes.dtype).eps:
        lost |= (tensor == 0) & (exact != 0)
    if lost.any():
        number = exact[lost][0].item().real
        raise UnstorableError(f"the Python float {number:g} doesn't fit {tensor.dtype}; {_WAY_ON}")


def largest_float(value: Any) -> float | None:
    """Returns a Python float itself, the largest in a list of them, and None for anything else."""
    if type(value) is float:
        return value
    if not isinstance(value, list | tuple):
        return None
    floats = [each for each in map(largest_float, value) if each is not None]
    return max(floats, key=abs, default=None)


class RoundingCheck:
    """Watches the Python floats that one model or writer stores."""

    def __init__(self) -> None:
        self._seen: dict[str, set[float]] = {}

    def add(self, name: str, number: float) -> None:
        """Raises once the values of this name are seen to be too close together."""
        seen = self._seen.setdefault(name, set())
        if len(seen) == _COMPARED or number in seen or not math.isfinite(number):
            return
        numbers = [number, *seen]
        low, high, dtype = min(numbers), max(numbers), torch.get_default_dtype()
        size, kind = max(-low, high), torch.finfo(dtype)
        levels = next((levels for count, levels in _LEVELS if len(numbers) >= count), 0)
        # The first test is quick, and ordinary values fail it.
        if _NOISE * size < high - low < levels * kind.eps * max(size, kind.tiny):
            rounded = torch.tensor(numbers, dtype=dtype, device="cpu").double().numpy()
            if high - low < levels * (error := np.abs(rounded - numbers).max()):
                raise UnstorableError(
                    f"the Python floats of {name!r} lie between {low!r} and {high!r}, and "
                    f"{dtype} would round them by up to {error:.2g}; {_WAY_ON}"
                )
        seen.add(number)
