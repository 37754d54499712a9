"""Linear regressions in closed form. They give a network a good first guess before training."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

#: A regression spends at most one degree of freedom on this many rows, so that its residuals on the
#: training rows are nearly as large as on new ones.
_ROWS_FOR_EACH_WEIGHT = 20
#: A feature is selected if it is this many standard errors from zero.
_SIGNIFICANT = 3.5


class RidgeFit(NamedTuple):
    """Holds the ridge regressions of k targets on p features.

    Attributes:
        weights: The coefficients, [p + 1, k], with the intercept last.
        explained: The cross-validated share of each target's variance that they explain, [k].
    """

    weights: Tensor
    explained: Tensor


def ridge(features: Tensor, targets: Tensor) -> RidgeFit:
    """Regresses each column of `targets`, [n, k], on `features`, [n, p], with the penalty that
    generalized cross-validation prefers."""
    count, centre, mean = len(features), features.mean(0).double(), targets.mean(0).double()
    features, targets = features - centre, targets - mean
    strengths, directions = torch.linalg.eigh(features.T @ features)
    strengths, projected = strengths.clamp(min=0), directions.T @ (features.T @ targets)
    penalties = count * torch.logspace(-8, 4, 37, dtype=torch.float64)[:, None]
    inverse = 1 / (strengths + penalties)
    freedom = (strengths * inverse).sum(1, keepdim=True)
    explained = (inverse * (2 - strengths * inverse)) @ projected.square()
    errors = (targets.square().sum(0) - explained) / (1 - freedom / count).square()
    least, best = errors.masked_fill(freedom * _ROWS_FOR_EACH_WEIGHT > count, math.inf).min(0)
    weights = directions @ (inverse[best].T * projected)
    weights = torch.cat([weights, (mean - centre @ weights)[None]]).float()
    return RidgeFit(weights, 1 - least / targets.square().sum(0))


def forward_selection(features: Tensor, target: Tensor) -> Tensor:
    """Regresses `target`, [n], on those columns of `features`, [n, p], that clearly help.

    The others get a weight of exactly zero, so they do no harm when a longer trace takes them far
    outside the range that they had here. Returns the weights, [p].
    """
    both = torch.cat([features, target[:, None]], 1).double()
    gram = both.T @ both
    left, chosen = gram.clone(), list[int]()  # What the chosen features leave unexplained.
    while len(chosen) < len(target) // _ROWS_FOR_EACH_WEIGHT:
        sizes = left.diagonal()[:-1]
        gains = (left[-1, :-1].square() / sizes).where(sizes > 1e-9 * gram.diagonal()[:-1], 0)
        best = int(gains.argmax())
        if not gains[best] * len(target) > _SIGNIFICANT**2 * left[-1, -1] > 0:
            break
        chosen.append(best)
        left = left - torch.outer(left[best], left[best]) / left[best, best]
    weights = gram.new_zeros(features.shape[1])
    weights[chosen] = torch.linalg.solve(gram[chosen][:, chosen], gram[chosen, -1])
    return weights.float()
