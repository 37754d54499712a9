"""Turns a simulator's doubles into tensors and distributions.

Choices and observations are float32, as in pyprob, and are refused if that would lose information.
"""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import distributions as td

from tracestore.errors import UnstorableError
from tracestore.interop.ppx.messages import Message, MessageKind
from tracestore.trace.rounding import RoundingCheck

_SMALLEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
#: Rounding can't harm a distribution whose width is at least this share of its centre.
_WIDE = 1e-3
_ADVICE = "Subtract an offset in the simulator, or change its units"


def as_tensor(numbers: np.ndarray | None, exact: bool = False) -> torch.Tensor | None:
    """Returns a copy of some numbers, in float64 if `exact` and otherwise in float32."""
    if numbers is None:
        return None
    if exact:
        return torch.tensor(numbers)
    if numbers.size > 1 or abs(numbers.item()) > _LARGEST:
        for number in numbers[(abs(numbers) > _LARGEST) & np.isfinite(numbers)]:
            raise UnstorableError(f"the simulator's {number:g} doesn't fit float32. {_ADVICE}")
    return torch.from_numpy(numbers.astype(np.float32))


def as_distribution(message: Message, exact: bool = False) -> Any:
    """Returns the distribution of a statement, or None if it has none."""
    if message.family is None:
        return None
    parameters = [as_tensor(each, exact) for each in message.parameters]
    # torch takes longer to check the parameters than to draw, so plain cases are checked here.
    is_valid = all(each.size == 1 for each in message.parameters) and _is_wide(message)
    return message.family(*parameters, validate_args=False if is_valid else None)


def watch_rounding(message: Message, check: RoundingCheck) -> None:
    """Raises once the values of a statement are seen to be too close together for float32."""
    if (number := _example(message)) is not None:
        try:
            check.add(message.address, number)
        except UnstorableError:
            raise UnstorableError(
                f"the values of {message.name or message.address!r} lie so close to {number:.9g} "
                f"that float32 can't tell them apart. {_ADVICE}"
            ) from None


def _example(message: Message) -> float | None:
    """Returns a typical float64 value of a statement's first element, or None if rounding is safe.

    An observation's noise is left out, since it may be tiny on purpose.
    """
    if message.value is not None:
        return message.value.item(0)
    if _is_wide(message) or (extent := _extent(message)) is None:
        return None
    centre, width = extent
    return centre + width * random.random() if message.kind is MessageKind.SAMPLE else centre


def _is_wide(message: Message) -> bool:
    """Returns whether a statement's first element is a normal or uniform that float32 resolves."""
    extent = _extent(message)
    return extent is not None and extent[1] > _WIDE * abs(extent[0]) + _SMALLEST


def _extent(message: Message) -> tuple[float, float] | None:
    """Returns the first element's mean and scale if normal, or lower bound and width if uniform."""
    if message.family is not td.Normal and message.family is not td.Uniform:
        return None
    first, second = message.parameters[0].item(0), message.parameters[1].item(0)
    return first, second if message.family is td.Normal else second - first
