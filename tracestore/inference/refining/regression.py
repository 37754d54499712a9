"""Fits many small weighted regressions at once, for the mean and the variance of a Gaussian.

There is one regression for each component of a mixture and each column of a `ChoiceTable`. Inputs
are [columns, runs, p], and the first of the p inputs is always one. Targets are [columns, runs].
Weights are [components, columns, runs], and sum to one over the runs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

#: A coefficient is dropped unless its square is about this many times its variance.
_PRUNING = 2.5
#: The variance of the log of a squared standard normal.
_VARIANCE_OF_LOG_SQUARE = 4.93


class Gaussians(NamedTuple):
    """Gaussians whose mean and log variance are linear in some inputs.

    Attributes:
        mean, log_variance: The coefficients, [components, columns, p].
        limits: The least and greatest log variance, [components, columns, 2].
    """

    mean: Tensor
    log_variance: Tensor
    limits: Tensor

    def predict(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the means and the log variances, [components, columns, runs]."""
        log_variance = _linear(inputs, self.log_variance).clamp(*self.limits.split(1, 2))
        return _linear(inputs, self.mean), log_variance


def fit_gaussians(inputs: Tensor, targets: Tensor, weights: Tensor, floor: Tensor) -> Gaussians:
    """Fits Gaussians by weighted maximum likelihood, and keeps only the inputs that clearly help.

    Args:
        floor: The least variance of each column, [columns, 1].
    """
    sizes = 1 / weights.square().sum(2, keepdim=True)
    counts, gram = weights * sizes, _gram(inputs, weights * sizes)
    deviations = targets - _mean(targets, weights)
    log_variance = (_mean(deviations.square(), weights) + floor).log()
    precise = gram / log_variance.exp()[..., None]
    for step in range(2):
        precisions = counts * (-log_variance).exp()
        mean = _sparse_ridge(precise, inputs, targets * precisions)
        squares = (targets - _linear(inputs, mean)).square() + floor
        if step:  # A step of Fisher scoring is more exact, once there is a good start.
            working = log_variance + (squares * (-log_variance).exp()).clamp(max=12) - 1
            slopes = _sparse_ridge(gram / 2, inputs, working * counts / 2)
        else:
            noise = _VARIANCE_OF_LOG_SQUARE
            slopes = _sparse_ridge(gram / noise, inputs, squares.log() * counts / noise)
        log_variance = _linear(inputs, slopes)
        centre = _mean(log_variance, weights)
        reach = 4 * _mean((log_variance - centre).square(), weights).sqrt()
        log_variance = log_variance.clamp(centre - reach, centre + reach)
        shift = _mean(squares * (-log_variance).exp(), weights).log()
        log_variance = log_variance + shift
        if not step:
            precise = _gram(inputs, counts * (-log_variance).exp())
    # Widen the variance, since new runs have larger residuals than the runs that were fitted.
    shift = shift + (2 * ((mean != 0).sum(2, keepdim=True) + 2) / sizes).log1p()
    slopes[..., :1] += shift
    return Gaussians(mean, slopes, torch.cat([centre - reach, centre + reach], 2) + shift)


def _sparse_ridge(gram: Tensor, inputs: Tensor, weighted_targets: Tensor) -> Tensor:
    """Solves ridge regressions, and returns their coefficients, [components, columns, p].

    Each coefficient has a penalty of its own. The penalties follow MacKay's rule for automatic
    relevance determination, which sets the coefficients that explain only noise to zero.
    """
    products = (weighted_targets.transpose(0, 1) @ inputs).transpose(0, 1)
    units = gram.diagonal(dim1=2, dim2=3).clamp(min=1e-200).sqrt()
    gram, products = gram / (units[..., None] * units[..., None, :]), products / units
    penalties = torch.full_like(products, 1e-10)
    for _ in range(6):
        inverse = torch.linalg.inv_ex(gram + penalties.diag_embed()).inverse
        found = (inverse @ products[..., None])[..., 0]
        determined = 1 - penalties * inverse.diagonal(dim1=2, dim2=3)
        penalties = (_PRUNING * determined / found.square()).nan_to_num(1e9).clamp(1e-10, 1e9)
        penalties[..., 0] = 1e-10
    useless = determined < 0.01
    useless[..., 0] = False
    return (found / units).masked_fill(useless, 0).nan_to_num(0.0, 0.0, 0.0)


def _gram(inputs: Tensor, weights: Tensor) -> Tensor:
    return (inputs * weights[..., None]).mT @ inputs


def _linear(inputs: Tensor, coefficients: Tensor) -> Tensor:
    return (inputs @ coefficients.permute(1, 2, 0)).permute(2, 0, 1)


def _mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum(-1, keepdim=True)
