"""The distribution that refining fits: a mixture of a few linear Gaussian models of a whole run.

Within a component, each number is Gaussian. Its mean and log variance are linear in its prior's
centre and log spread, the first few elements of the run and the latest few. Each category has its
prior's probabilities, multiplied by fitted factors. A choice that too few runs made keeps its
prior. A small share of the draws is *wide*, so that the tails are covered.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tracestore.inference.network.heads import LOG_ROOT_TWO_PI
from tracestore.inference.network.priors import CATEGORY, COUNT
from tracestore.inference.refining.regression import Gaussians, fit_gaussians
from tracestore.inference.refining.table import ChoiceKey, ChoiceTable

WIDE_SHARE = 0.08
#: An element sees so many of a run's first elements, or the second number in a run with more than
#: the third. It also sees so many of the latest.
_FIRST, _FIRST_OF_MANY, _MANY, _LATEST = 24, 8, 48, 4
#: A column is fitted if its runs are worth so many, in all or for one component.
_FEWEST = 6
#: A mixture has at most so many components, with at most so many columns in all.
_MOST_COMPONENTS, _MOST_COLUMNS = 32, 160
_MOST_STRUCTURES, _ITERATIONS = 16, 4
#: The regressions work on about so many numbers at a time.
_CHUNK = 1 << 21


@dataclass(frozen=True)
class RunMixture:
    """A distribution over the columns of a `ChoiceTable`.

    Attributes:
        fitted: For each column, whether it is drawn from here and not from its prior.
        seen: [columns, k]: the earlier columns that each one sees. The number of columns is none.
        shift, scale: [3, columns, 1]: standardize the values, centres and log spreads.
        shares: The probability of each component.
        gaussians: They describe the standardized values.
        factors: For the columns of categories, the logs of the factors, [components, categories].
    """

    columns: dict[ChoiceKey, range]
    fitted: Tensor
    seen: Tensor
    shift: Tensor
    scale: Tensor
    shares: Tensor = field(default_factory=lambda: torch.ones(1))
    gaussians: Gaussians = None  # type: ignore[assignment]
    factors: dict[int, Tensor] = field(default_factory=dict)

    @property
    def widening(self) -> tuple[float, float]:
        """Returns what a wide draw adds to the log variances, and the probability with which it
        takes a category evenly. Both shrink with the length, or no wide draw would count."""
        length = max(int(self.fitted.sum()), 1)
        return 2.5 / math.sqrt(length), min(2 / length, 0.5)

    def log_ratio(self, table: ChoiceTable) -> Tensor:
        """Returns the log of each run's density here over its density under the prior."""
        return self.by_component(table).logsumexp(0)

    def by_component(self, table: ChoiceTable) -> Tensor:
        """Returns `log_ratio` as one term for each component, [components, runs]."""
        used, is_count = table.position.isfinite() & self.fitted[:, None], table.of_kind(COUNT)
        wider, even_share = self.widening
        totals = table.values.new_zeros(2, len(self.shares), used.shape[1])
        numbers = used & ~table.of_kind(CATEGORY)[:, None]
        for own, inputs, targets in self.chunks(table, len(self.shares)):
            mean, log_variance = Gaussians(*(each[:, own] for each in self.gaussians)).predict(
                inputs
            )
            log_spread = 0.5 * torch.stack([log_variance, log_variance + wider])
            scores, scale = (targets - mean) * (-log_spread).exp(), self.scale[0, own]
            terms = -0.5 * scores.square() - log_spread - (LOG_ROOT_TWO_PI + scale.log())
            if is_count[own].any():
                masses = _log_mass(scores, 0.5 / scale * (-log_spread).exp(), table.end[own])
                terms = masses.where(is_count[own, None], terms)
            totals += terms.where(numbers[own], 0).sum(2)
        for column, factors in self.factors.items():
            probs = category_probs(table.log_probs[column], factors[:, None], even_share)
            index = table.values[column].long().expand(*probs.shape[:-1])[..., None]
            totals += probs.gather(3, index)[..., 0].log().where(used[column], 0)
        mixed = torch.logaddexp(
            totals[0] + math.log1p(-WIDE_SHARE), totals[1] + math.log(WIDE_SHARE)
        )
        return mixed + self.shares.log()[:, None] - table.log_prior.where(used, 0).sum(0)

    def standardized(self, table: ChoiceTable) -> Tensor:
        """Returns [3, columns, runs], with zeros where a run lacks an element."""
        fields = torch.stack([table.values, table.centre, table.log_spread])
        fields = ((fields - self.shift) / self.scale).nan_to_num(0.0, 0.0, 0.0)
        return fields.where(table.position.isfinite() & self.fitted[:, None], 0)

    def chunks(self, table: ChoiceTable, components: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields some columns at a time, with their regressions' inputs and targets."""
        values, centre, log_spread = self.standardized(table)
        padded = torch.cat([values, torch.zeros_like(values[:1])])
        positions = torch.cat([table.position, table.position[:1]])
        step = max(_CHUNK // (components * values.shape[1] * (self.seen.shape[1] + 3)), 1)
        for start in range(0, len(values), step):
            own = slice(start, start + step)
            is_earlier = positions[self.seen[own]] < table.position[own, None]
            priors = torch.stack([torch.ones_like(centre[own]), centre[own], log_spread[own]], 1)
            yield own, torch.cat([priors, padded[self.seen[own]] * is_earlier], 1).mT, values[own]


def category_probs(log_prior: Tensor, factors: Tensor, even_share: float) -> Tensor:
    """Returns the probabilities of ordinary draws and of wide ones, along a new first dimension."""
    probs, possible = (log_prior + factors).softmax(-1), log_prior.isfinite().double()
    return torch.stack([probs, probs.lerp(possible / possible.sum(-1, keepdim=True), even_share)])


def fit_mixture(table: ChoiceTable, weights: Tensor, guess: Tensor) -> RunMixture:
    """Fits a mixture to weighted runs. Each common structure gets components of its own. It tries
    several numbers of those, and takes the best by the Bayesian information criterion.

    Args:
        guess: How likely each run is to come from each component of an earlier mixture.
    """
    layout, size = _layout(table, weights), float(1 / weights.square().sum())
    structures = common_structures(table, weights)
    starts = [structures]
    if len(guess) > len(structures):
        starts.append(guess)
    affordable = min(_MOST_COMPONENTS, _MOST_COLUMNS // len(table.values), max(2 * len(guess), 6))
    count = min(int(size / (7 * (len(table.values) + 2))), affordable)
    if (count := count // len(structures)) > 1:
        points = layout.standardized(table)[0, :_FIRST].T
        starts.append(
            torch.cat([_clusters(points, weights * own, count) * own for own in structures])
        )
    candidates = []
    for memberships in starts:
        for _ in range(1 if memberships is structures else _ITERATIONS):
            masses = memberships @ weights
            memberships = memberships[(masses * size >= _FEWEST) | (masses == masses.max())]
            mixture = _fit_components(layout, table, weights, memberships)
            terms = mixture.by_component(table).nan_to_num(-1e30, -1e30, -1e30)
            memberships = terms.softmax(0)
        used = sum(int(each.count_nonzero()) for each in mixture.gaussians[:2])
        used += sum(int((each > each.max() - 5).sum()) for each in mixture.factors.values())
        fit = size * float(terms.logsumexp(0) @ weights)
        candidates.append((fit - (used + len(terms)) * math.log(size) / 2, mixture))
    return max(candidates, key=lambda each: each[0])[1]


def common_structures(table: ChoiceTable, weights: Tensor) -> Tensor:
    """Divides runs by the columns that they have. The rarest structures share the last group.
    Returns the runs' memberships, [groups, runs]."""
    present = table.position.isfinite()
    count = min(_MOST_STRUCTURES, 2 * _MOST_COLUMNS // len(table.values))
    if present.all() or count < 2:
        return torch.ones_like(weights)[None]
    structures = present.unique(dim=1, return_inverse=True)[1]
    ranks = structures.bincount(weights).argsort(descending=True).argsort()
    return F.one_hot(ranks[structures].clamp(max=count - 1)).T.double()


def _layout(table: ChoiceTable, weights: Tensor) -> RunMixture:
    """Returns a mixture with all that its components have in common."""
    count, own = len(table.values), table.position.isfinite() * weights
    own = own / own.sum(1, keepdim=True).clamp(min=1e-300)
    fitted = (own.square().sum(1) * _FEWEST < 1) & own.any(1)
    fields = torch.stack([table.values, table.centre, table.log_spread]).nan_to_num(0.0, 0.0, 0.0)
    shift = (fields * own).sum(2, keepdim=True)
    scale = ((fields - shift).square() * own).sum(2, keepdim=True).sqrt()
    # A prior that never changes must give inputs of exactly zero, or its rounding would be fitted.
    rounding = torch.stack([1e-12 * shift[0].abs(), 1e-12 * shift[1].abs(), 1e-6 + 0 * shift[2]])
    constant = shift.new_tensor([1, math.inf, math.inf])[:, None, None]
    scale = scale.where(scale > rounding + 1e-100, constant)
    first, columns = min(_FIRST if count <= _MANY else _FIRST_OF_MANY, count), torch.arange(count)
    latest = columns[:, None] - torch.arange(1, min(_LATEST, count - first) + 1)
    seen = torch.cat([columns[:first].expand(count, -1), latest.where(latest >= first, count)], 1)
    return RunMixture(table.columns, fitted, seen, shift, scale)


def _fit_components(
    layout: RunMixture, table: ChoiceTable, weights: Tensor, memberships: Tensor
) -> RunMixture:
    present = table.position.isfinite()
    floors = torch.where(table.of_kind(COUNT)[:, None], 0.05 / layout.scale[0] ** 2, 1e-14)
    floors[table.of_kind(CATEGORY)] = 1

    def weights_at(columns: slice) -> Tensor:
        """A component with too few runs at a column takes those of all components."""
        overall = present[columns] * weights + 1e-30
        own = overall * memberships[:, None] + 1e-30
        enough = own.sum(2, keepdim=True).square() >= _FEWEST * own.square().sum(2, keepdim=True)
        own = own.where(enough & (own.amax(2, keepdim=True) > 1e-20), overall)
        return own / own.sum(2, keepdim=True)

    parts = [
        fit_gaussians(inputs, targets, weights_at(own), floors[own])
        for own, inputs, targets in layout.chunks(table, len(memberships))
    ]
    factors = {
        column: _fit_factors(
            logs, table.values[column], weights_at(slice(column, column + 1))[:, 0]
        )
        for column, logs in table.log_probs.items()
        if layout.fitted[column]
    }
    shares = memberships @ weights
    shares = 0.9 * shares / shares.sum() + 0.1 / len(shares)  # A small mode may yet grow.
    gaussians = Gaussians(*(torch.cat(each, 1) for each in zip(*parts)))
    return replace(layout, shares=shares, gaussians=gaussians, factors=factors)


def _fit_factors(log_prior: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Returns the log factors under which each category is drawn as often as the weights say."""
    wanted = weights.new_zeros(len(weights), log_prior.shape[1]).index_add(
        1, indices.long(), weights
    )
    # The categories that no run has get one run's worth, and as much as those that only one has.
    is_single = indices.long().bincount(minlength=log_prior.shape[1]) == 1
    unseen = weights.square().sum(1) + wanted[:, is_single].sum(1)
    wanted += unseen[:, None] / log_prior.shape[1]
    factors = torch.zeros_like(wanted)
    for _ in range(1 if (log_prior == log_prior[0]).all() else 5):
        drawn = (weights[:, None] @ (log_prior + factors[:, None]).softmax(2))[:, 0]
        factors += (wanted / drawn).log().nan_to_num(0.0, 0.0, 0.0)
    return factors


def _clusters(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Divides weighted points by k-means. Returns their memberships, [count, points]."""
    generator, distances = torch.Generator().manual_seed(0), torch.ones_like(weights)
    centres = points[:0]
    for _ in range(count):
        chosen = (weights * distances + 1e-300).multinomial(1, generator=generator)
        centres = torch.cat([centres, points[chosen]])
        distances = torch.cdist(points, centres).amin(1).square()
    for _ in range(8):
        members = (torch.cdist(centres, points).argmin(0) == torch.arange(count)[:, None]).double()
        centres = (members * weights) @ points / (members @ weights + 1e-300)[:, None]
    return members


def _log_mass(scores: Tensor, half: Tensor, end: Tensor) -> Tensor:
    """Returns a standard normal's mass around some scores. The least and the greatest count get
    all that lies beyond them."""
    low = (scores - half).where(end >= 0, -math.inf)
    high = (scores + half).where(end <= 0, math.inf)
    mirrored = low + high > 0
    low, high = (-high).where(mirrored, low), (-low).where(mirrored, high)
    low, high = torch.special.log_ndtr(low), torch.special.log_ndtr(high)
    return high + (-(low - high).expm1()).log()
