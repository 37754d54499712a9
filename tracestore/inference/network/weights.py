"""Turns a dataset's importance weights into the weights of the training loss.

With its weights, a dataset drawn from a proposal teaches the network the model's own posterior.
Without them it teaches the posterior under the proposal. But weights vary enormously when many
choices were proposed, and then a few traces would carry the loss. So the largest are capped.

The cap and the mean are taken over the whole dataset. A batch has only a few structures, so
dividing by its own mean would cancel the weights that tell how likely each structure is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tracestore as ts

#: No trace counts for more than this many times the mean.
CAP = 8
#: `_GLANCE` traces show whether a dataset has weights at all, and `_SAMPLE` fit the weighting.
_GLANCE, _SAMPLE = 32, 4096


@dataclass(frozen=True)
class Weighting:
    """Normalizes and caps the importance weights of one dataset.

    Attributes:
        log_mean: The log of the mean weight, after capping.
        capped: The share of the weight that the cap moves to other traces.
    """

    log_mean: float = 0.0
    capped: float = 0.0

    def __call__(self, log_weights: Tensor) -> Tensor:
        """Returns each trace's weight in the loss. The mean over the dataset is 1."""
        weights = (log_weights - self.log_mean).exp().nan_to_num(0.0, 0.0).clamp(max=CAP)
        return weights.float()

    @classmethod
    def fit(cls, log_weights: Tensor) -> Weighting:
        """Returns the weighting for a dataset that has this sample of log weights."""
        logs = log_weights[log_weights.isfinite()].double().sort(descending=True).values
        if not logs.any():
            return cls()
        # If the j largest are capped at c, then c = CAP * (j * c + the sum of the others) / count.
        others = logs.flip(0).logcumsumexp(0).flip(0)
        room = (len(logs) / CAP - torch.arange(len(logs))).clamp(min=0)
        caps = others - room.log()
        cap = float(caps[logs <= caps][0])
        moved = (logs.softmax(0) - logs.clamp(max=cap).softmax(0)).clamp(min=0).sum()
        return cls(cap - math.log(CAP), float(moved))


def weighting_of(dataset: Any) -> Weighting:
    """Returns the weighting for a stored or online dataset. It is the same on all ranks."""
    glance = _log_weights(dataset, _GLANCE)
    return Weighting.fit(_log_weights(dataset, _SAMPLE)) if glance.any() else Weighting()


def _log_weights(dataset: Any, count: int) -> Tensor:
    """Returns the log weights of about `count` traces from all over a dataset.

    An online dataset gives fewer, since its traces must be simulated.
    """
    count = count if isinstance(dataset, ts.OfflineDataset) else count // 8
    chosen = range(0, len(dataset), max(len(dataset) // count, 1))
    batches = (dataset.__getitems__(chosen[n : n + 64]) for n in range(0, len(chosen), 64))
    return torch.cat([torch.empty(0), *(batch.log_importance_weights for batch in batches)])
