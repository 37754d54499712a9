"""Draws from the commonest families more quickly than their own `sample()` does.

Each draw has the same bits as torch's, and leaves the generator in the same state. The reshaping
that it skips takes about as long as recording the choice.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.distributions import Categorical, Normal, Uniform


def draw(distribution: Any) -> torch.Tensor:
    """Returns what `distribution.sample()` would."""
    family = type(distribution)  # A subclass may sample in its own way.
    if family is Normal and distribution.loc.shape == distribution._batch_shape:
        value = torch.normal(distribution.loc, distribution.scale)
    elif family is Uniform and (low := distribution.low).dtype is distribution.high.dtype:
        value = torch.rand(distribution._batch_shape, dtype=low.dtype, device=low.device)
        value.mul_(distribution.high - low).add_(low)
    elif family is Categorical and not distribution._batch_shape:
        value = torch.multinomial(distribution.probs, 1, True).squeeze_(0)
    else:
        return distribution.sample()
    return value.detach() if value.requires_grad else value
