"""Makes uneven weights even enough to fit a proposal to them.

*Annealing* raises the likelihood to a power below one, which gives the exact weights for a
distribution between the prior and the posterior. *Tempering* raises the whole weight to such a
power, which gives a distribution between the proposal and the posterior.

Tempering alone loses modes. A mode that one fit slights by chance is slighted in the next one too,
until it is gone. Annealed weights bring it back, but in many dimensions they stay too uneven. So
a round's weights are annealed first, and then tempered a little.
"""

from __future__ import annotations

import math
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor

from tracestore.inference.results.checks import effective_size

#: The effective sample size (ESS) that a fit should have, as a share of the runs of a round.
FITTED_SHARE = 0.15
#: Annealing leaves so much to do that tempering needs about this power.
_TEMPERING_POWER = 0.5
#: If no power of the likelihood gives a large enough ESS, this share of the best ESS will do.
_NEARLY_BEST = 0.8
#: A group is annealed if its ESS is less than this share of the one that it should have.
_FAR = 1 / 3
#: A fit needs this ESS.
_LEAST_SIZE = 12
#: A group of runs is negligible if it has less than this share of the runs of a typical group.
_NEGLIGIBLE_SHARE = 0.15


class EvenWeights(NamedTuple):
    """The weights for a fit.

    Attributes:
        weights: They sum to one, [runs].
        is_tempered: Whether any but a negligible group of runs had to be evened out.
        power: The typical power of the likelihood in the groups that were annealed, or else None.
    """

    weights: Tensor
    is_tempered: bool
    power: float | None


def even_out(
    log_weights: Tensor, log_likelihoods: Tensor, groups: Tensor, share: float
) -> EvenWeights:
    """Evens out the weights of each group of runs until its ESS is `share` of its runs.

    A group that needs that keeps a fair part of the total weight, unless it has very few runs.
    Otherwise the first group to find its mode would take all the weight from the others, and that
    is the group with the widest mode.

    Args:
        log_likelihoods: Those of the latest round's runs, and NaN for any earlier runs. A group
            that is far from its mode is annealed, and then only the latest runs count.
    """
    weights, overall = torch.zeros_like(log_weights), log_weights.softmax(0)
    counts, is_tempered, powers = groups.bincount(), False, list[float]()
    fair = float((counts / len(groups)).square().sum())
    for group in counts.nonzero()[:, 0].tolist():
        own, count = groups == group, int(counts[group])
        if (size := effective_size(logs := log_weights[own])) >= share * count:
            weights[own] = overall[own]
            continue
        mass = float(overall[own].sum())
        if is_large := count >= _NEGLIGIBLE_SHARE * fair * len(groups):
            mass, is_tempered = max(mass, fair), True
        if size < _FAR * share * count and not log_likelihoods[own].isnan().all():
            logs, power = _annealed(logs, log_likelihoods[own])
            powers += [power] if is_large else []
        wanted = min(max(share * count, _LEAST_SIZE), int(logs.isfinite().sum()) / 2)
        weights[own] = _tempered(logs, wanted) * mass
    if effective_size(weights.log()) < min(len(weights) / 2, _LEAST_SIZE):
        # A tiny group has all the weight, as when a single run has taken a rare branch.
        weights, is_tempered = _tempered(weights.log(), _LEAST_SIZE), True
    return EvenWeights(
        weights / weights.sum(), is_tempered, geometric_mean(powers) if powers else None
    )


def _annealed(log_weights: Tensor, log_likelihoods: Tensor) -> tuple[Tensor, float]:
    """Returns the log weights for the highest power of the likelihood that a fit can use, and that
    power. Both arguments are [runs]."""
    powers = torch.logspace(-16, 0, 161, dtype=torch.float64)
    is_possible = log_likelihoods.isfinite()
    candidates = log_weights - log_likelihoods + powers[:, None] * log_likelihoods
    candidates = candidates.where(is_possible, -math.inf)
    sizes = (1 / (_TEMPERING_POWER * candidates).softmax(1).square().sum(1)).nan_to_num()
    enough = min(FITTED_SHARE * is_possible.sum(), _NEARLY_BEST * sizes.max())
    highest = (sizes >= enough).nonzero().max()
    return candidates[highest], powers[highest].item()


def _tempered(log_weights: Tensor, size: float) -> Tensor:
    """Returns normalized weights, raised to the highest power at which their ESS reaches `size`."""
    log_weights, low, high = log_weights - log_weights.max(), -100.0, 0.0
    for _ in range(20):
        middle = (low + high) / 2
        enough = effective_size(log_weights * math.exp(middle)) >= size
        low, high = (middle, high) if enough else (low, middle)
    return (log_weights * math.exp(low)).softmax(0)
