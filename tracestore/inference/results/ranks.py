"""Ranks of true values among posterior draws, and tests of whether the ranks are uniform.

If the draws come from the exact posterior, each true value is one more such draw. Its rank is then
uniform, whatever the observations (Talts et al., arXiv 1804.06788). Ties and the gaps between ranks
are broken at random, so that this holds exactly for any number of draws and for discrete values.
The tensors here have a column for each element, with NaN where a trace or a draw lacks it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

#: The findings that `p_values` tests for. A narrow posterior leaves too many ranks at both ends.
FINDINGS = "shifted", "too narrow", "too wide", "of another shape", "wrong for some observations"
#: Observations are compared by this many principal components.
_COMPONENTS = 4
#: A group of similar observations has about this many traces.
_GROUP_SIZE = 25


def rank(truth: Tensor, draws: Tensor, generator: torch.Generator) -> Tensor:
    """Returns the rank of each true value among its draws, from 0 to 1, [traces, ...].

    Args:
        truth: The true values, [traces, ...].
        draws: The draws for each trace, [traces, draws, ...].
        generator: The source of the random numbers that break ties.
    """
    below, equal = (draws < truth[:, None]).sum(1), (draws == truth[:, None]).sum(1)
    share = torch.rand(truth.shape, generator=generator, dtype=torch.float64)
    ranks = (below + share * (equal + 1)) / ((~draws.isnan()).sum(1) + 1)
    return ranks.where(~truth.isnan(), math.nan)


def similar_groups(features: Tensor) -> Tensor:
    """Groups the similar rows of [traces, features], and returns each row's group, [traces]."""
    centred = (features - features.mean(0)).double()
    points = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:_COMPONENTS].T
    return torch.cdist(points, points[::_GROUP_SIZE]).argmin(1)


def p_values(ranks: Tensor, groups: Tensor) -> Tensor:
    """Tests whether ranks are uniform, once for each of the `FINDINGS`.

    Args:
        ranks: The ranks of k elements, [traces, k].
        groups: Each trace's group from `similar_groups`, [traces]. Ranks that are uniform overall
            may not be uniform in each group, as when the draws come from the prior.

    Returns:
        The p-value of each test for each element, [len(FINDINGS), k].
    """
    present = ~ranks.isnan()
    count = present.sum(0)
    # For uniform ranks both scores are standard normal. `side` grows with the rank, and `distance`
    # with the rank's distance from the middle.
    side, distance = (
        torch.special.ndtri(each.clamp(1e-12, 1 - 1e-12)).nan_to_num(0.0)
        for each in (ranks, (2 * ranks - 1).abs())
    )
    shift, spread = (each.sum(0) / count.sqrt() for each in (side, distance))
    tails = [2 * _upper_tail(shift.abs()), _upper_tail(spread), _upper_tail(-spread)]

    # The bound of Dvoretzky, Kiefer and Wolfowitz holds for the Kolmogorov distance at any count.
    gaps = (ranks.sort(0).values - (torch.arange(len(ranks))[:, None] + 0.5) / count).abs()
    shape = 2 * (-2 * count * (gaps.nan_to_num(0.0).amax(0) + 0.5 / count).square()).exp()

    members = F.one_hot(groups).double().T
    sizes = members @ present.double()
    squares = sum(((members @ each).square() / sizes).nansum(0) for each in (side, distance))
    local = torch.special.gammaincc((sizes > 0).sum(0).double(), squares / 2)
    return torch.stack([*tails, shape, local]).nan_to_num(1.0).clamp(max=1)


def closeness(truth: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Measures how much closer true values are to their own draws than to another trace's draws.

    Distances are taken between quantiles of the true values, so that no scale or tail dominates.

    Args:
        truth: The true values of k elements, [traces, k].
        draws: The draws for each trace, [traces, draws, k].

    Returns:
        The share by which a trace's own draws are closer, [k + 1], and its p-value if the draws say
        nothing about the trace, [k + 1]. The last entries are for all elements together.
    """
    ordered = truth.T.nan_to_num(math.inf).sort(1).values.contiguous()
    # Each trace is compared with its neighbour, which in a sorted dataset would be a similar one.
    shuffled = torch.randperm(len(truth), generator=torch.Generator().manual_seed(0))
    both = torch.cat([truth[:, None], draws], 1)[shuffled]
    places = torch.searchsorted(ordered, both.flatten(0, 1).T.contiguous()).T.reshape(both.shape)
    quantiles = (places / (~truth.isnan()).sum(0).clamp(min=1)).where(~both.isnan(), math.nan)
    own, other = (
        torch.cat([gaps.abs(), gaps.nan_to_num(0.0).norm(dim=2, keepdim=True)], 2).nanmean(1)
        for gaps in (quantiles[:, :1] - quantiles[:, 1:].roll(shift, 0) for shift in (0, 1))
    )
    gains = other - own
    mean, count = gains.nanmean(0), (~gains.isnan()).sum(0)
    # Neighbouring gains share their draws, which can at most double the variance of their mean.
    error = (2 * (gains - mean).square().nanmean(0) / count).sqrt()
    share = mean / other.where(~gains.isnan(), math.nan).nanmean(0)
    return share.nan_to_num(0.0), _upper_tail(mean / error).where(count >= 10, 1).nan_to_num(1.0)


def _upper_tail(scores: Tensor) -> Tensor:
    return torch.special.log_ndtr(-scores).exp()
