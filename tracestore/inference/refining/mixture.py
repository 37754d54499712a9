"""The distribution that refining fits: a mixture of a few linear Gaussian models of a whole run.

Within a component, each real or integer element of a choice is Gaussian. Its mean and log variance
are linear in its prior's centre and log spread, and in its *parents*: the first few elements of the
run, and the latest few before it. A categorical element has its prior's probabilities, multiplied
by fitted factors. A choice that too few runs made keeps its prior. A small share of the runs is
drawn *wide*, with larger variances and more even categories, so that the tails are covered.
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
#: An element's parents include this many of the first elements of a run.
_FIRST_PARENTS = 24
#: In a long run, which has more than `_LONG_RUN` elements, they include only this many.
_FIRST_PARENTS_IF_LONG, _LONG_RUN = 8, 48
#: An element's parents also include this many of the elements just before it.
_LATEST_PARENTS = 4
#: A column or a component is fitted only if its runs have this effective sample size.
_LEAST_SIZE = 6
#: The most components of a mixture, and the most columns of all its components together.
_MOST_COMPONENTS, _MOST_COLUMNS = 32, 160
#: At most this many structures of runs get components of their own.
_MOST_STRUCTURES = 16
#: The number of expectation-maximization steps in a fit.
_ITERATIONS = 4
#: The regressions work on about this many numbers at a time, which bounds their memory.
_CHUNK = 1 << 21


@dataclass(frozen=True)
class RunMixture:
    """A mixture distribution over the columns of a `ChoiceTable`.

    Attributes:
        columns: The columns of each choice, as in the table.
        fitted: For each column, whether the mixture draws it. The others come from their priors.
        parents: The columns on which each column may depend, [columns, k]. An entry that equals the
            number of columns is padding.
        shift, scale: The means and spreads that standardize the table's values, centres and log
            spreads, [3, columns, 1].
        shares: The probability of each component, [components].
        gaussians: The regressions that predict the standardized values.
        factors: For each categorical column, the logs of the factors by which the prior's
            probabilities are multiplied, [components, categories].
    """

    columns: dict[ChoiceKey, range]
    fitted: Tensor
    parents: Tensor
    shift: Tensor
    scale: Tensor
    shares: Tensor = field(default_factory=lambda: torch.ones(1))
    gaussians: Gaussians = None  # type: ignore[assignment]
    factors: dict[int, Tensor] = field(default_factory=dict)

    @property
    def widening(self) -> tuple[float, float]:
        """The amount that a wide run adds to each log variance, and the probability with which it
        draws a category uniformly.

        Both shrink as runs get longer. Otherwise no wide run would get any weight.
        """
        length = max(int(self.fitted.sum()), 1)
        return 2.5 / math.sqrt(length), min(2 / length, 0.5)

    def log_ratio(self, table: ChoiceTable) -> Tensor:
        """Returns the log of the mixture's density over the prior's density, for each run."""
        return self.by_component(table).logsumexp(0)

    def by_component(self, table: ChoiceTable) -> Tensor:
        """Returns each component's term of `log_ratio`, with its share, [components, runs]."""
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
        """Returns a table's standardized values, centres and log spreads, [3, columns, runs].

        They are zero where a run lacks an element, and in the columns that aren't fitted.
        """
        fields = torch.stack([table.values, table.centre, table.log_spread])
        fields = ((fields - self.shift) / self.scale).nan_to_num(0.0, 0.0, 0.0)
        return fields.where(table.position.isfinite() & self.fitted[:, None], 0)

    def chunks(self, table: ChoiceTable, components: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields slices of the columns, each with the inputs and the targets of its regressions.

        The inputs are [columns, runs, inputs], and the targets [columns, runs].
        """
        values, centre, log_spread = self.standardized(table)
        padded = torch.cat([values, torch.zeros_like(values[:1])])
        positions = torch.cat([table.position, table.position[:1]])
        step = max(_CHUNK // (components * values.shape[1] * (self.parents.shape[1] + 3)), 1)
        for start in range(0, len(values), step):
            own = slice(start, start + step)
            is_earlier = positions[self.parents[own]] < table.position[own, None]
            priors = torch.stack([torch.ones_like(centre[own]), centre[own], log_spread[own]], 1)
            inputs = torch.cat([priors, padded[self.parents[own]] * is_earlier], 1).mT
            yield own, inputs, values[own]


def category_probs(log_prior: Tensor, factors: Tensor, even_share: float) -> Tensor:
    """Returns the probabilities of the categories, [2, ..., categories].

    The first entry is for ordinary runs. The second is for wide runs, which draw uniformly from the
    possible categories with the probability `even_share`.
    """
    probs, possible = (log_prior + factors).softmax(-1), log_prior.isfinite().double()
    return torch.stack([probs, probs.lerp(possible / possible.sum(-1, keepdim=True), even_share)])


def fit_mixture(table: ChoiceTable, weights: Tensor, guess: Tensor) -> RunMixture:
    """Fits a mixture to weighted runs.

    Each common structure gets components of its own. Several numbers of components are tried, and
    the Bayesian information criterion picks the best.

    Args:
        weights: The runs' weights, which sum to one, [runs].
        guess: The probability that each run comes from each component of an earlier mixture,
            [components, runs].
    """
    layout, size = _layout(table, weights), float(1 / weights.square().sum())
    structures = common_structures(table, weights)
    starts = [structures]
    if len(guess) > len(structures):
        starts.append(guess)
    affordable = min(_MOST_COMPONENTS, _MOST_COLUMNS // len(table.values), max(2 * len(guess), 6))
    count = min(int(size / (7 * (len(table.values) + 2))), affordable)
    if (count := count // len(structures)) > 1:
        points = _telling_coordinates(layout.standardized(table)[0].T, weights)
        starts.append(
            torch.cat([_clusters(points, weights * own, count) * own for own in structures])
        )
    candidates = []
    for memberships in starts:
        for _ in range(1 if memberships is structures else _ITERATIONS):
            masses = memberships @ weights
            memberships = memberships[(masses * size >= _LEAST_SIZE) | (masses == masses.max())]
            mixture = _fit_components(layout, table, weights, memberships)
            terms = mixture.by_component(table).nan_to_num(-1e30, -1e30, -1e30)
            memberships = terms.softmax(0)
        used = sum(int(each.count_nonzero()) for each in mixture.gaussians[:2])
        used += sum(int((each > each.max() - 5).sum()) for each in mixture.factors.values())
        fit = size * float(terms.logsumexp(0) @ weights)
        candidates.append((fit - (used + len(terms)) * math.log(size) / 2, mixture))
    return max(candidates, key=lambda each: each[0])[1]


def common_structures(table: ChoiceTable, weights: Tensor) -> Tensor:
    """Groups the runs by the columns that they have, and returns one-hot labels, [groups, runs].

    The rarest structures share the last group.
    """
    present = table.position.isfinite()
    count = min(_MOST_STRUCTURES, 2 * _MOST_COLUMNS // len(table.values))
    if present.all() or count < 2:
        return torch.ones_like(weights)[None]
    structures = present.unique(dim=1, return_inverse=True)[1]
    ranks = structures.bincount(weights).argsort(descending=True).argsort()
    return F.one_hot(ranks[structures].clamp(max=count - 1)).T.double()


def _layout(table: ChoiceTable, weights: Tensor) -> RunMixture:
    """Returns a mixture with only the fields that its components share, and no regressions yet."""
    count, own = len(table.values), table.position.isfinite() * weights
    own = own / own.sum(1, keepdim=True).clamp(min=1e-300)
    fitted = (own.square().sum(1) * _LEAST_SIZE < 1) & own.any(1)
    fields = torch.stack([table.values, table.centre, table.log_spread]).nan_to_num(0.0, 0.0, 0.0)
    shift = (fields * own).sum(2, keepdim=True)
    scale = ((fields - shift).square() * own).sum(2, keepdim=True).sqrt()
    # A prior that never changes must give inputs of exactly zero, or its rounding would be fitted.
    rounding = torch.stack([1e-12 * shift[0].abs(), 1e-12 * shift[1].abs(), 1e-6 + 0 * shift[2]])
    constant = shift.new_tensor([1, math.inf, math.inf])[:, None, None]
    scale = scale.where(scale > rounding + 1e-100, constant)
    first = min(_FIRST_PARENTS if count <= _LONG_RUN else _FIRST_PARENTS_IF_LONG, count)
    columns = torch.arange(count)
    latest = columns[:, None] - torch.arange(1, min(_LATEST_PARENTS, count - first) + 1)
    latest = latest.where(latest >= first, count)
    parents = torch.cat([columns[:first].expand(count, -1), latest], 1)
    return RunMixture(table.columns, fitted, parents, shift, scale)


def _fit_components(
    layout: RunMixture, table: ChoiceTable, weights: Tensor, memberships: Tensor
) -> RunMixture:
    """Returns `layout` with components that are fitted to the runs' weights and memberships.

    `memberships` has the probability that each run belongs to each component, [components, runs].
    """
    present = table.position.isfinite()
    floors = torch.where(table.of_kind(COUNT)[:, None], 0.05 / layout.scale[0] ** 2, 1e-14)
    floors[table.of_kind(CATEGORY)] = 1

    def weights_at(columns: slice) -> Tensor:
        """Returns the runs' normalized weights, [components, columns, runs].

        A component with too few runs in a column uses the runs of all components.
        """
        overall = present[columns] * weights + 1e-30
        own = overall * memberships[:, None] + 1e-30
        squares = own.square().sum(2, keepdim=True)
        enough = own.sum(2, keepdim=True).square() >= _LEAST_SIZE * squares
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
    shares = 0.9 * shares / shares.sum() + 0.1 / len(shares)  # A small mode may grow later.
    gaussians = Gaussians(*(torch.cat(each, 1) for each in zip(*parts)))
    return replace(layout, shares=shares, gaussians=gaussians, factors=factors)


def _fit_factors(log_prior: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Returns the log factors under which each category is drawn as often as the weights say."""
    wanted = weights.new_zeros(len(weights), log_prior.shape[1]).index_add(
        1, indices.long(), weights
    )
    # A category that no run has must stay possible. As in the Good-Turing estimate, the mass to
    # spread is the weight of the categories that only one run has, plus the weight of one run.
    is_single = indices.long().bincount(minlength=log_prior.shape[1]) == 1
    unseen = weights.square().sum(1) + wanted[:, is_single].sum(1)
    wanted += unseen[:, None] / log_prior.shape[1]
    factors = torch.zeros_like(wanted)
    for _ in range(1 if (log_prior == log_prior[0]).all() else 5):
        drawn = (weights[:, None] @ (log_prior + factors[:, None]).softmax(2))[:, 0]
        factors += (wanted / drawn).log().nan_to_num(0.0, 0.0, 0.0)
    return factors


def _telling_coordinates(points: Tensor, weights: Tensor) -> Tensor:
    """Stretches the standardized coordinates that seem to have several modes, [runs, columns].

    These have a kurtosis below a Gaussian's 3. Clustering would miss them among many others.
    """
    kurtosis = (weights @ points**4) / (weights @ points**2).square().clamp(min=1e-30)
    return points * (3 - kurtosis).clamp(min=0.5)


def _clusters(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Clusters weighted points by k-means, and returns one-hot labels, [count, points]."""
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
    """Returns the log of a standard normal's mass from `scores - half` to `scores + half`.

    Where `end` is -1 or 1, the count is the least or the greatest possible one, and its interval
    takes in the whole tail on that side.
    """
    low = (scores - half).where(end >= 0, -math.inf)
    high = (scores + half).where(end <= 0, math.inf)
    mirrored = low + high > 0
    low, high = (-high).where(mirrored, low), (-low).where(mirrored, high)
    low, high = torch.special.log_ndtr(low), torch.special.log_ndtr(high)
    return high + (-(low - high).expm1()).log()
