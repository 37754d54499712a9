"""Makes uneven weights even enough to fit a proposal to them.

*Annealing* raises the likelihood to a power below one, which gives the exact weights for a
distribution between the prior and the posterior. *Tempering* raises the whole weight to such a
power, which gives a distribution between the proposal and the posterior.

Tempering alone loses modes. A mode that one fit slights by chance is slighted in the next one too,
until it is gone. Annealed weights bring it back, but in many dimensions they stay too uneven. So
the weights are annealed first, and then tempered a little.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tracestore.inference.results.checks import effective_size

#: The effective sample size (ESS) that a fit should have, as a share of the runs of a round.
FITTED_SHARE = 0.15
#: Annealing leaves so much to do that tempering needs about this power.
_TEMPERING_POWER = 0.5
#: If no power of the likelihood gives a large enough ESS, this share of the best ESS will do.
_NEARLY_BEST = 0.8
#: A group of runs is negligible if it has less than this share of the runs of a typical group.
_NEGLIGIBLE_SHARE = 0.15


def annealed(log_weights: Tensor, log_likelihoods: Tensor) -> tuple[Tensor, float]:
    """Returns the log weights for the highest power of the likelihood that a fit can use, and that
    power. Both arguments are [runs]."""
    powers = torch.logspace(-16, 0, 161, dtype=torch.float64)
    is_possible = log_weights.isfinite()
    candidates = log_weights - log_likelihoods + powers[:, None] * log_likelihoods
    candidates = candidates.where(is_possible, -math.inf)
    sizes = (1 / (_TEMPERING_POWER * candidates).softmax(1).square().sum(1)).nan_to_num()
    enough = min(FITTED_SHARE * is_possible.sum(), _NEARLY_BEST * sizes.max())
    highest = (sizes >= enough).nonzero().max()
    return candidates[highest], powers[highest].item()


def tempered_by_group(log_weights: Tensor, groups: Tensor, share: float) -> tuple[Tensor, bool]:
    """Tempers the weights of each group of runs until the group has the ESS share `share`.

    A group that needs tempering keeps a fair part of the total weight, unless it has very few runs.
    Otherwise the first group to find its mode would take all the weight from the others.

    Returns:
        The normalized weights, [runs], and whether any but a negligible group was tempered.
    """
    weights, overall, any_tempered = torch.zeros_like(log_weights), log_weights.softmax(0), False
    counts = groups.bincount()
    fair = float((counts / len(groups)).square().sum())
    for group in counts.nonzero()[:, 0].tolist():
        own, count = groups == group, int(counts[group])
        if effective_size(log_weights[own]) >= share * count:
            weights[own] = overall[own]
            continue
        mass = float(overall[own].sum())
        if count >= _NEGLIGIBLE_SHARE * fair * len(groups):
            mass, any_tempered = max(mass, fair), True
        weights[own] = _tempered(log_weights[own], max(share * count, min(count / 2, 12))) * mass
    return weights / weights.sum(), any_tempered


def _tempered(log_weights: Tensor, size: float) -> Tensor:
    """Returns normalized weights, raised to the highest power at which their ESS reaches `size`."""
    log_weights, low, high = log_weights - log_weights.max(), -100.0, 0.0
    for _ in range(20):
        middle = (low + high) / 2
        enough = effective_size(log_weights * math.exp(middle)) >= size
        low, high = (middle, high) if enough else (low, middle)
    return (log_weights * math.exp(low)).softmax(0)
