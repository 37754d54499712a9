"""Measures how unusual some observations are, against a sample of those that a network learned.

Three scores are taken from the scaled observations and their summary statistics: the most extreme
of them, the Mahalanobis distance, and the distance from the nearest example. The last two find
ordinary numbers in an impossible combination. Each score's limit comes from other traces than those
that define the score.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tracestore.inference.network.observations import ScaledObservations
from tracestore.inference.network.scaling import averaged_down, squash

#: All features are averaged down to `_FEATURES`, and a user's encoder's input to `_OWN_FEATURES`.
_FEATURES, _OWN_FEATURES = 256, 16
#: The number of examples, half of which are the most isolated ones, and of their components.
_EXAMPLES, _COMPONENTS = 1000, 16
#: For each score: the quantile of the other traces, the margin on it, and the lowest limit.
_LEVELS, _MARGINS, _LOWEST = (0.9997, 0.9997, 0.999), (1.1, 1.15, 1.5), (3.5, 3.5, 0.5)
_FEW = 4
#: The number of high scores that show how a tail falls, and the least value of each of the `tails`.
_TAIL, _LEAST_TAILS = 20, (0.3, 0.3, 0.1)
#: The Mahalanobis distance has a heavy tail if its highest values differ by this share on average.
_HEAVY = 0.15
#: Among m ordinary traces, the greatest unusualness stays below m to this power.
GROWTH = 0.15
#: With fewer traces than this, the limits would be guesses.
FEWEST = 40


class Reference(NamedTuple):
    """Describes the ordinary observations of one dataset.

    Attributes:
        mean: The mean of the features.
        whitening, components: The matrices that take centred features to uncorrelated ones, and to
            their first principal components.
        examples: The principal components of some of the dataset's observations.
        limits: The limit of each score. About one ordinary trace in a few thousand exceeds them.
        tails: By how much each score rises until it is e times as rare.
        is_heavy: Whether the logarithm of the Mahalanobis distance rises in that way instead. The
            other scores can't have a heavy tail, since the features are squashed.
    """

    mean: Tensor
    whitening: Tensor
    components: Tensor
    examples: Tensor
    limits: Tensor
    tails: tuple[float, ...] = _LEAST_TAILS
    is_heavy: bool = False

    @classmethod
    def fit(cls, observed: ScaledObservations) -> Reference:
        """Returns the reference for a sample. One half defines the scores, and the other their
        limits."""
        features = features_of(observed)[torch.from_numpy(observed.finite)]
        order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
        first, second = features[order[::2]], features[order[1::2]]
        mean = (pooled := averaged_down(first, _FEATURES)).mean(0)
        centred, (count, size) = (pooled - mean).double(), pooled.shape
        variances, axes = torch.linalg.eigh(centred.T @ centred / count)
        ridge = 1e-6 + (variances.mean() * size / count if count < 5 * size else 0)
        whitening = axes / (variances.clamp(min=0) + ridge).sqrt()
        components = axes[:, -_COMPONENTS:]
        points = (centred @ components).float()
        common = points[: _EXAMPLES // 2]
        isolated = torch.cdist(points, common).amin(1).argsort(descending=True)[: _EXAMPLES // 2]
        examples = torch.cat([common, points[isolated]])
        found = cls(mean, whitening.float(), components.float().clone(), examples, torch.ones(3))
        scores = found._scores(second)
        quantiles = torch.stack([each.quantile(level) for each, level in zip(scores, _LEVELS)])
        # A rare kind of observation counts as known if either half has a few of it.
        quantiles[:2] = quantiles[:2].maximum(found._scores(features)[:2].topk(_FEW).values[:, -1])
        limits = (quantiles * torch.tensor(_MARGINS)).maximum(torch.tensor(_LOWEST))
        ranked = scores.sort(descending=True).values
        is_heavy = _mean_excess(ranked.log(), _TAIL)[1] > _HEAVY
        ranked = (found := found._replace(is_heavy=bool(is_heavy)))._on_tail_scale(ranked)
        # The very highest scores of sparse counts are all equal, so a longer stretch counts too.
        tails = _mean_excess(ranked, _TAIL).maximum(_mean_excess(ranked, len(second) // 40))
        tails = (1.3 * tails).maximum(torch.tensor(_LEAST_TAILS)) * (1 + 300 / count)
        return found._replace(limits=limits * (1 + 20 / count), tails=tuple(tails.tolist()))

    def unusualness(self, observed: ScaledObservations) -> Tensor:
        """Returns how unusual each trace's observations are, [n]. The figure is 1 at the limits,
        and m ** GROWTH for observations that are m times as rare as that."""
        scores, limits = self._scores(features_of(observed)), self.limits[:, None]
        excess = self._on_tail_scale(scores) - self._on_tail_scale(limits)
        rarity = excess / torch.tensor(self.tails)[:, None]
        return (GROWTH * rarity.amax(0)).clamp(max=80).exp()

    def _on_tail_scale(self, scores: Tensor) -> Tensor:
        return torch.stack([scores[0], scores[1].log(), scores[2]]) if self.is_heavy else scores

    def _scores(self, features: Tensor) -> Tensor:
        centred = averaged_down(features, _FEATURES) - self.mean
        nearest = torch.cdist(centred @ self.components, self.examples).amin(1)
        return torch.stack(
            [features.abs().amax(1), (centred @ self.whitening).norm(dim=1), nearest]
        )


def _mean_excess(ranked: Tensor, count: int) -> Tensor:
    """Returns by how much the first few of each descending row exceed the next one on average."""
    highest = ranked[:, : count + 1]
    return (highest[:, :-1].mean(1) - highest[:, -1]).nan_to_num(0.0, 0.0)


def features_of(observed: ScaledObservations) -> Tensor:
    """Returns fixed statistics of some observations, [n, features]. The summary lacks what goes to
    a user's encoder, so a few averages of that are added."""
    count, parts = len(observed.summary), [observed.summary]
    for rows, (values, *mask) in observed.separate:
        cells = torch.zeros(count, _OWN_FEATURES, dtype=torch.float32)
        if values.numel():
            values = squash(values.flatten(1).float())
            if mask:
                values = values.sum(1, keepdim=True) / mask[0].flatten(1).sum(1, True).clamp(min=1)
            cells[rows] = F.adaptive_avg_pool1d(values, _OWN_FEATURES)
        parts.append(cells)
    return torch.cat(parts, 1)
