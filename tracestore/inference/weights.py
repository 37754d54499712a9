"""Importance weights in the loss.

With its weights, a dataset drawn from a proposal teaches the network the model's own posterior.
Without them it teaches the posterior under the proposal. But weights vary enormously when many
choices were proposed, and then a few traces would carry the loss. So the largest are capped.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

#: No trace counts for more than this many times the mean of its batch.
CAP = 8


def capped_weights(log_weights: Tensor, usable: Tensor) -> tuple[Tensor, float]:
    """Weights that add up to 1, or are all zero; and the share of the weight that the cap moved."""
    if not log_weights.any():
        return usable / usable.sum().clamp(min=1), 0.0
    logs = log_weights.cpu().double().nan_to_num(-math.inf, -math.inf, -math.inf)
    logs = logs.masked_fill(~usable.cpu(), -math.inf)
    if not (count := int(logs.isfinite().sum())):
        return torch.zeros_like(usable, dtype=torch.float32), 0.0
    # If the j largest are capped at c, then c = CAP * (j * c + the sum of the others) / count.
    descending = logs.sort(descending=True).values[:count]
    others = descending.flip(0).logcumsumexp(0).flip(0)
    room = (count / CAP - torch.arange(count)).clamp(min=0)
    caps = others - room.log()
    weights = logs.clamp(max=caps[descending <= caps][0]).softmax(0)
    moved = float((logs.softmax(0) - weights).clamp(min=0).sum())
    return weights.float().to(usable.device), moved
