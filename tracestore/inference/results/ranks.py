"""Ranks of true values among posterior draws, and the tests of those ranks.

If the draws come from the exact posterior, each true value is one more such draw. Its rank is then
uniform, whatever the observations (Talts et al., arXiv 1804.06788). Ties and the gaps between
ranks are broken at random, so that this holds exactly for any number of draws and for discrete
values. All tensors here have a column for each number, and NaN where a trace or a draw lacks it.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

#: The findings that `p_values` tests for. A narrow posterior leaves too many ranks at both ends.
FINDINGS = "shifted", "too narrow", "too wide", "of another shape", "wrong for some observations"
#: Observations are grouped by so many principal components, in groups of about so many traces.
_COMPONENTS, _GROUP_SIZE = 4, 25


def rank(truth: Tensor, draws: Tensor, generator: torch.Generator) -> Tensor:
    """Returns the ranks of [traces, ...] true values among [traces, draws, ...], from 0 to 1."""
    below, equal = (draws < truth[:, None]).sum(1), (draws == truth[:, None]).sum(1)
    share = torch.rand(truth.shape, generator=generator, dtype=torch.float64)
    ranks = (below + share * (equal + 1)) / ((~draws.isnan()).sum(1) + 1)
    return ranks.where(~truth.isnan(), math.nan)


def similar_groups(features: Tensor) -> Tensor:
    """Returns a group's number for each row of [traces, p]. Rows that are alike share a group."""
    centred = (features - features.mean(0)).double()
    points = centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:_COMPONENTS].T
    return torch.cdist(points, points[::_GROUP_SIZE]).argmin(1)


def p_values(ranks: Tensor, groups: Tensor) -> Tensor:
    """Returns [FINDINGS, k]: how probable such ranks are for an exact posterior.

    Args:
        ranks: [traces, k].
        groups: From `similar_groups`. Ranks that are uniform overall may not be so in each group,
            as when the draws are only those of the prior.
    """
    present = ~ranks.isnan()
    count = present.sum(0)
    # Both scores are standard normals: where the true value lies, and how far out.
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
    """Compares how far true values are from their own draws and from those of another trace.

    Distances are between quantiles of the true values, so that no scale or tail dominates. Returns
    the share by which the own draws are closer, and the p-value of that if they say nothing about
    the trace. Both have a last entry for all columns together.
    """
    ordered = truth.T.nan_to_num(math.inf).sort(1).values.contiguous()
    # In a sorted dataset, the next trace would be no random other one.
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
