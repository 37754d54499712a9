"""Holds the statistics of each *slot*, which is one element of a choice together with all the
repeats that share its weights. Training and proposing both describe an element to the layers
through this module.

Each slot has a scaling for its values, and a *first guess* of them from two linear regressions. The
first regression gives an *estimate* from the summary of the observations. The second corrects the
estimate by the prior's centre, the observations near the element's place and the earlier elements.
The layers only have to learn what the guess misses, in units of its typical error.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tracestore.inference.network.addresses import split_address
from tracestore.inference.network.blueprint import Blueprint
from tracestore.inference.network.priors import FittedPrior
from tracestore.inference.network.regression import forward_selection, ridge
from tracestore.inference.network.scaling import Scaling, fit_scaling, squash
from tracestore.inference.network.statistics import FittedStatistics

#: The first guess sees the latest `LAGS` elements, and the layers the latest `SHOWN_LAGS`.
LAGS, SHOWN_LAGS = 32, 8
#: The number of features that describe a prior, and the number that the layers get in all.
PRIOR_COLUMNS = 8
FEATURES = PRIOR_COLUMNS + 6 + SHOWN_LAGS
#: At most `_ESTIMATED` slots get an estimate, and the encoders see `_SHOWN_ESTIMATES` of them.
_ESTIMATED, _SHOWN_ESTIMATES = 256, 32
#: A first guess needs `_FEWEST` elements in the sample, and uses at most `_MOST`.
_FEWEST, _MOST = 40, 100_000
_LEAST_GAIN, _LEAST_ERROR = 0.2, 1e-5
#: Standard scores and their bounds are kept within this distance from zero.
FAR = 1e6


class Situation(NamedTuple):
    """Holds what is known about each of n elements just before it is drawn.

    The elements may lie along several dimensions in place of n. The fields broadcast against one
    another, so whatever many elements share is given once, and computed with once.

    Attributes:
        prior: [n, PRIOR_COLUMNS], from `describe_numbers` or `describe_categories`.
        estimate: Its slot's estimate for its trace.
        ordinal, total: The number and the sum of its slot's earlier scaled values in its trace.
        gap: How many elements were drawn since the last observation on its axis.
        lags: [n, LAGS]: the residuals of the latest elements, oldest first.
        window: [n, WINDOW]: the observations near its place. It is empty if no choice has an axis.
    """

    prior: Tensor
    estimate: Tensor
    ordinal: Tensor
    total: Tensor
    gap: Tensor
    lags: Tensor
    window: Tensor


class Guess(NamedTuple):
    """Holds the first guess of each of n elements, or one for all of them.

    Attributes:
        constant, of_centre, of_estimate, of_total, of_lags, of_window: The weights of the
            regression for the deviation of a value from its prior's centre.
        typical, error, fitted: The usual log spread of the prior, the regression's typical error,
            and 1 if there were enough elements to fit it.
        gain, unit, log_spread: The head's `start` under the usual prior.
        shared, rate, follows: The slot's `traits`.
    """

    constant: Tensor
    of_centre: Tensor
    of_estimate: Tensor
    of_total: Tensor
    of_lags: Tensor
    of_window: Tensor
    typical: Tensor
    error: Tensor
    fitted: Tensor
    gain: Tensor
    unit: Tensor
    log_spread: Tensor
    shared: Tensor
    rate: Tensor
    follows: Tensor

    def features(self, at: Situation) -> tuple[list[Tensor], Tensor]:
        """Returns the layers' inputs, in parts that have FEATURES columns together, and the `start`
        of the head, [n, 4]."""
        centre, log_spread = at.prior[..., 0], at.prior[..., 1]
        wider = (self.fitted * (log_spread - self.typical)).clamp(-30, 30)
        deviation = self.constant.addcmul(self.of_estimate, at.estimate)
        deviation = deviation + _dot(at.window, self.of_window) + _dot(at.lags, self.of_lags)
        deviation = deviation.addcmul(self.of_total, at.total).addcmul(self.of_centre, centre)
        gain, unit = self.gain + 2 * wider, self.unit / wider.exp()
        start = _columns(gain, deviation / self.error, unit, self.log_spread)
        numbers = _columns(centre, wider, centre + deviation, at.total * self.rate.sqrt())
        ordinal, gap = self.shared * at.ordinal, self.follows * at.gap
        progress = (-ordinal).exp(), (ordinal * self.rate).clamp(max=1)
        counters = _columns(*progress, (-gap).exp(), (-gap / 6).exp())
        return [squash(numbers), counters, at.prior[..., 2:], at.lags[..., -SHOWN_LAGS:]], start


class Slots:
    """Holds the slots of a network, with the tables that were fitted to each.

    Attributes:
        first: For each choice, the number of its first slot.
        choices, stems: For each slot, the number of its choice and of that one's stem.
        offsets: For each slot, the place of its first element on its choice's axis.
        columns: For each slot, its column of `estimates`. Column 0 holds zeros.
        traits: For each slot, whether its repeats share it, one over the typical number of repeats
            that lie on no axis, and whether it follows the observations on an axis.
    """

    def __init__(self, blueprint: Blueprint, statistics: FittedStatistics) -> None:
        self._statistics, choices = statistics, blueprint.choices
        counts = [choice.slots for choice in choices]
        self.first, self.choices = np.cumsum([0, *counts]), np.arange(len(counts)).repeat(counts)
        spans = [c.offset + np.arange(c.slots) * (c.stride or 0) / c.slots for c in choices]
        self.offsets = np.floor(np.concatenate(spans) + 1e-6)
        stems = [split_address(choice.address)[0] for choice in choices]
        self.stems = torch.from_numpy(np.unique(stems, return_inverse=True)[1][self.choices])
        traits = [
            (c.shared, (c.axis is None) / c.repeats, c.axis is not None and c.stride is None)
            for c in choices
        ]
        self.traits = torch.tensor(traits, dtype=torch.float32)[self.choices]
        own = self.traits[:, 0] == 0
        self.columns = own.cumsum(0) * own * (own.cumsum(0) <= _ESTIMATED)
        self.shown_estimates = min(int(self.columns.max()), _SHOWN_ESTIMATES) + 1

    def __len__(self) -> int:
        return len(self.choices)

    def __getitem__(self, name: str) -> Tensor:
        """Returns one of the fitted tables, which have a row for each slot."""
        return self._statistics.tensors[name]

    def scaling(self, slots: Tensor) -> Scaling:
        return Scaling.from_table(F.embedding(slots, self["slot scaling"]))

    def stand_in(self, kind: str, shape: torch.Size, slots: Tensor) -> FittedPrior:
        """Returns a fitted prior for choices that were stored without one. `slots` is [n, size]."""
        lowest, highest = self["lowest"][slots], self["highest"][slots]
        known = lowest <= highest
        ends = lowest.where(known, -math.inf), highest.where(known, math.inf)
        return FittedPrior(kind, shape, self.scaling(slots), *ends)

    def widen(self, slots: Tensor, values: Tensor) -> None:
        """Makes the ranges of some slots include these values."""
        self["lowest"].scatter_reduce_(0, slots, values.detach(), "amin")
        self["highest"].scatter_reduce_(0, slots, values.detach(), "amax")

    def estimates(self, summary: Tensor) -> Tensor:
        """Returns the estimates of n traces, [n, columns]."""
        weights = self["estimate weights"]
        return torch.addmm(weights[-1], summary, weights[:-1])

    def residuals(self, slots: Tensor | int, scaled: Tensor, estimate: Tensor) -> Tensor:
        """Returns how far scaled values are from their estimates, in units of the typical error."""
        return squash((scaled - estimate) / self["estimate errors"][slots])

    def guess(self, slots: Tensor) -> Guess:
        """Returns the fitted tables of n elements' slots, or of one slot for any elements."""
        weights = F.embedding(slots, self["guess weights"])
        numbers, lags, window = weights.tensor_split([4, 4 + LAGS], 1)
        fitted, traits = (each.T.index_select(1, slots) for each in (self["guess"], self.traits))
        return Guess._make([*numbers.T, lags, window, *fitted, *traits])

    # Each of the following fits its tables if they aren't there yet, and otherwise does nothing.

    def fit_scalings(self, slots: Tensor, values: Tensor) -> None:
        """Fits the scaling and the range of each slot's values."""

        def fit() -> Tensor:
            members, tables = _members(slots, len(self), 20_000), []
            for start in range(0, len(self), 64):
                columns = [values[each] for each in members[start : start + 64]]
                padded = torch.nn.utils.rnn.pad_sequence(columns, padding_value=math.nan)
                tables.append(fit_scaling(padded))
            table = torch.cat(tables)
            few = torch.tensor([len(each) < 3 for each in members])  # Too few to show a spread.
            table[few, 1] = torch.maximum(table[few, 1], table[few, 0].abs())
            return table

        def extremes(reduce: str, none: float) -> Tensor:
            return values.new_full([len(self)], none).scatter_reduce(0, slots, values, reduce)

        self._statistics.get("slot scaling", fit)
        self._statistics.get("lowest", lambda: extremes("amin", math.inf))
        self._statistics.get("highest", lambda: extremes("amax", -math.inf))

    def fit_estimates(self, slots: Tensor, rows: Tensor, scaled: Tensor, summary: Tensor) -> None:
        """Fits the regression of each slot's values on the summary of the observations."""

        def fit() -> Tensor:
            weights = summary.new_zeros(summary.shape[1] + 1, int(self.columns.max()) + 1)
            members, alike = _members(slots, len(self), _MOST), defaultdict(list)
            for slot in self.columns.nonzero()[:, 0].tolist():
                if len(members[slot]) >= _FEWEST and summary.shape[1]:
                    alike[rows[members[slot]].numpy().tobytes()].append(slot)
            for own in list(alike.values())[:64]:  # Slots of the same traces share a regression.
                targets = torch.stack([scaled[members[slot]] for slot in own], 1)
                features = summary[rows[members[own[0]]]]
                weights[:, self.columns[own]] = ridge(features, targets).weights
            return weights

        def errors() -> Tensor:
            missed = scaled - self.estimates(summary)[rows, self.columns[slots]]
            counts = torch.bincount(slots, minlength=len(self))
            squares = scaled.new_zeros(len(self)).index_add(0, slots, missed.square()) / counts
            return squares.sqrt().clamp(min=_LEAST_ERROR).where(counts >= _FEWEST, 1)

        def moments() -> Tensor:
            counts, sums, squares = (slots.bincount(scaled**k, len(self)) for k in range(3))
            mean = sums / counts
            return torch.stack([mean, (squares / counts - mean.square()).sqrt()], 1).nan_to_num()

        self._statistics.get("moments", moments)
        self._statistics.get("estimate weights", fit)
        self._statistics.get("estimate errors", errors)

    def fit_guesses(self, slots: Tensor, at: Situation, scaled: Tensor, numeric: Tensor) -> None:
        """Fits the regression that corrects each slot's estimate. `numeric` says which of the
        elements are numbers and not categories."""
        if "guess" in self._statistics.tensors:
            return
        numbers = torch.stack([torch.ones_like(at.total), at.prior[:, 0], at.estimate, at.total], 1)
        regressors, target = torch.cat([numbers, at.lags, at.window], 1), scaled - at.prior[:, 0]
        weights = torch.zeros(len(self), regressors.shape[1], dtype=torch.float32)
        typical, fitted = torch.zeros(2, len(self))
        errors = torch.ones(len(self))
        for slot, own in enumerate(_members(slots, len(self), _MOST)):
            if len(own := own[numeric[own]]) >= _FEWEST:
                weights[slot] = forward_selection(regressors[own], target[own])
                missed = target[own] - regressors[own] @ weights[slot]
                typical[slot] = (2 * at.prior[own, 1]).exp().mean().log() / 2
                errors[slot], fitted[slot] = missed.square().mean().sqrt(), 1
        # With the typical prior, the head's Gaussian starts as the guess and its error.
        share = (errors / typical.exp()).nan_to_num(1.0).clamp(_LEAST_ERROR, 3)
        rest = share.square().clamp(max=1 - _LEAST_GAIN)
        start = [-rest.logit(), share / (1 - rest), share.log() - rest.log() / 2]
        table = torch.stack([typical, share * typical.exp(), fitted, *start], 1)
        self._statistics.tensors.update({"guess weights": weights, "guess": table.float()})


def describe_numbers(
    standard: Scaling, bounds: tuple[Tensor, Tensor] | None, scaling: Scaling
) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """Returns the features of the priors of n numbers, and their bounds as standard scores, each
    [n, 1].

    The features hold each prior's centre and the log of its spread, in the units of `scaling`, and
    how near its bounds are.
    """
    centre = standard.inverse(torch.zeros_like(standard.origin))
    log_spread = (scaling.log_slope(centre) - standard.log_slope(centre)).clamp(-30, 30)
    columns, scores = [scaling(centre).clamp(-FAR, FAR), log_spread], None
    if bounds is not None:
        low, high = (standard(end).clamp(-FAR, FAR) for end in bounds)
        columns += [(low / 2).exp().clamp(max=2), (-high / 2).exp().clamp(max=2)]
        scores = low.float()[:, None], high.float()[:, None]
    described = torch.stack(columns).float().nan_to_num()
    return F.pad(described, (0, 0, 0, PRIOR_COLUMNS - len(columns))).T, scores


def describe_categories(probs: Tensor) -> Tensor:
    """Describes the priors of n categories by their first few probabilities."""
    shown = probs[:, : PRIOR_COLUMNS - 4].float()
    return F.pad(shown, (4, PRIOR_COLUMNS - 4 - shown.shape[1]))


def _dot(values: Tensor, weights: Tensor) -> Tensor:
    """Returns the dot products along the last dimension. `weights` has one row or one for each."""
    if len(weights) == 1:
        return (values.flatten(0, -2) @ weights[0]).view(values.shape[:-1])
    return torch.linalg.vecdot(values, weights)


def _columns(*tensors: Tensor) -> Tensor:
    """Broadcasts some tensors, and stacks them along a new last dimension. Each stays contiguous,
    so that arithmetic on it is vectorized."""
    return torch.stack(torch.broadcast_tensors(*tensors)).movedim(0, -1)


def _members(slots: Tensor, count: int, most: int) -> list[Tensor]:
    """Returns the indices of each slot's elements, or a random sample if there are over `most`."""
    members = slots.argsort(stable=True).split(torch.bincount(slots, minlength=count).tolist())
    generator = torch.Generator().manual_seed(0)
    return [
        each if len(each) <= most else each[torch.randperm(len(each), generator=generator)[:most]]
        for each in members
    ]
