"""The statements of a model."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from tracestore.simulate.recorder import active_recorder

T = TypeVar("T")


def sample(name: str, distribution: Any, *, control: bool = True) -> torch.Tensor:
    """Draws a random choice. One with `control=False` isn't inferred, and pruning drops it."""
    if not hasattr(distribution, "sample"):
        raise _not_a_distribution("sample", name, distribution)
    if (recorder := active_recorder()) is None:
        return distribution.sample()
    return recorder.sample(name, distribution, control)


def observe(name: str, distribution: Any, value: Any = None) -> Any:
    """Records an observation and returns it. It is drawn, unless a value is given."""
    if not hasattr(distribution, "sample") and (value is None or distribution is not None):
        raise _not_a_distribution("observe", name, distribution)
    if (recorder := active_recorder()) is None:
        return distribution.sample() if value is None else value
    return recorder.observe(name, distribution, value)


def tag(name: str, value: T) -> T:
    """Keeps a tensor, array, number, text, or lists and dicts of these, and returns it."""
    if (recorder := active_recorder()) is not None:
        recorder.tag(name, value)
    return value


def _not_a_distribution(statement: str, name: object, found: object) -> TypeError:
    return TypeError(
        f"{statement}({name!r}, ...) takes a name and then a distribution, "
        f"not a {type(found).__name__}"
    )
