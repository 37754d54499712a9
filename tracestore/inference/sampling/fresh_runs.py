"""Checks a network against fresh simulations of the model, whose true choices are known.

If the network is right, each true value is a draw from it, whatever the observation. So its normal
score under the network is a standard normal, and its density there is hardly ever tiny.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.inference.network.core import Core, RankedElements
from tracestore.inference.network.observations import ScaledObservations
from tracestore.inference.network.record import TrainingRecord
from tracestore.inference.network.regression import ridge
from tracestore.inference.network.scaling import averaged_down
from tracestore.inference.results.checks import Check
from tracestore.inference.sampling.runner import Runner
from tracestore.simulate.values.handlers import Handler, Statement, Weighted
from tracestore.trace.values import numeric_tensor

#: Fewer runs or elements than this show nothing.
_FEWEST = 30
#: A trace may have thousands of repeats, so each needs more runs, or some would fail by chance.
_FEWEST_OF_REPEAT = 200
#: A true value is overlooked if its log density, in the prior's units, is below `_OVERLOOKED`. The
#: check fails if more than the share `_MOST_OVERLOOKED` are.
_OVERLOOKED, _MOST_OVERLOOKED = -7.0, 0.03
#: A mean may be off by `_MOST_SHIFT` standard deviations, and a log spread by `_MOST_WIDENING`. In
#: a small sample, both may be off by `_ERRORS` standard errors.
_MOST_SHIFT, _MOST_WIDENING, _ERRORS = 0.22, 0.27, 4.5
#: A regression may explain this share of the errors' variance. That is a typical shift of
#: `_MOST_SHIFT`. Among n traces, chance alone stays below the second number over n.
_MOST_EXPLAINED, _EXPLAINED_BY_CHANCE = 0.05, 30
#: The errors of this many slots are regressed, on at most this many features of the observations.
_REGRESSED_SLOTS, _REGRESSORS = 128, 96
#: This share of the fresh simulations counts as near the given observation.
_NEAREST_SHARE = 0.2


class DrawingObservations(Handler):
    """Draws each observation from its distribution, since the model's own value may be data."""

    def may_compute(self, address: str) -> bool:
        return True

    def computed(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        return self.observe(at, likelihood, value)

    def observe(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        if likelihood is None or value is None:
            return None
        return _draw_like(likelihood, numeric_tensor(value).shape), 0.0


def _draw_like(distribution: Any, shape: torch.Size) -> Tensor:
    """Draws a value of a shape. Its elements are independent where they are broadcast."""
    first: Tensor = distribution.sample()
    if first.numel() >= shape.numel() or first.ndim > len(shape):
        return first
    own = (1,) * (len(shape) - first.ndim) + first.shape
    copies = torch.Size(side if one == 1 else 1 for side, one in zip(shape, own))
    draws = distribution.sample((copies.numel(),)).view(-1, *own).expand(-1, *shape)
    return draws.gather(0, torch.arange(copies.numel()).view(1, *copies).expand(1, *shape))[0]


def simulate_afresh(runner: Runner, runs: int) -> ts.Batch | None:
    """Returns runs from the prior, or None if they would say nothing about a network."""
    made = runner.explore(DrawingObservations(), runs) if runs >= _FEWEST else None
    return None if made is None or made.batch.log_importance_weights.any() else made.batch


def check_coverage(core: Core, fresh: ts.Batch) -> list[Check]:
    """Checks that there is no part of the prior which the network never proposes. Importance
    weights can't show such a part."""
    if (ranked := core.rank(fresh)) is None:
        return []
    counts = torch.bincount(ranked.slots).double()
    missed = torch.bincount(ranked.slots, (ranked.log_density < _OVERLOOKED).double())
    shares = (missed / counts).where(missed >= 4, 0)
    cause = (
        f"In fresh simulations, the network gives the true value of {_name(core, shares)!r} almost "
        "no probability that often, as if it were trained on a cut of the data or another model"
    )
    advice = "Allow refining, or train on the whole of a dataset of this model"
    return [
        Check.at_most("share of overlooked values", shares.max(), _MOST_OVERLOOKED, cause, advice)
    ]


def check_calibration(
    core: Core, record: TrainingRecord, fresh: ts.Batch, given: ScaledObservations
) -> list[Check]:
    """Compares the network's centres and spreads with the true values, for those observations
    that are like its training data. `given` is the observation whose posterior is wanted."""
    if (ranked := core.rank(fresh)) is None:
        return []
    observed = core.read_observations(fresh)
    usual = record.unusualness(observed)[ranked.rows] <= 1
    ranked = RankedElements(*(each[usual] for each in ranked))
    errors = _errors_of_slots_and_repeats(ranked)
    cause = (
        f"In fresh simulations of this model, the network's draws of {_name(core, errors)!r} are "
        "shifted, too narrow or too wide. It may be for another simulator or prior, or for a cut "
        "of the data"
    )
    advice = "Train it on enough simulations of this very model"
    on_average = Check.at_most("miscalibration", errors.max(), 1, cause, advice)
    return [on_average, _check_predictable_errors(core, ranked, observed, given)]


def _check_predictable_errors(
    core: Core, ranked: RankedElements, observed: ScaledObservations, given: ScaledObservations
) -> Check:
    """Checks that the network's errors can't be predicted from the observations.

    A network that has learned from too few simulations is often calibrated on average, and yet
    off at most observations, in one direction or the other. A regression of the normal scores, or
    of their sizes, then explains some of their variance. For an exact posterior it explains none.
    Errors count for less if they lie mostly at observations that are far from the given one.
    """
    features = _features(observed)
    distances = (features - _features(given)).norm(dim=1)
    errors = torch.zeros(len(core.slots))
    counts = torch.bincount(ranked.slots, minlength=len(core.slots))
    for slot in counts.argsort(descending=True, stable=True)[:_REGRESSED_SLOTS].tolist():
        if len(own := _one_of_each_trace(ranked, slot)) < _FEWEST:
            continue
        inputs = torch.cat([ranked.states[own], features[ranked.rows[own]]], 1).double()
        scores = ranked.normal_score[own].double().clamp(-4, 4)
        explained = _explained_nearby(inputs, scores, distances[ranked.rows[own]])
        errors[slot] = explained / max(_MOST_EXPLAINED, _EXPLAINED_BY_CHANCE / len(own))
    cause = (
        f"In fresh simulations of this model, the observations predict how the network's draws of "
        f"{_name(core, errors)!r} miss the true value, so it hasn't learned all that they say"
    )
    advice = "Train on more simulations of this model"
    return Check.at_most("predictability of the errors", errors.max(), 1, cause, advice)


def _features(observed: ScaledObservations) -> Tensor:
    return averaged_down(torch.cat([observed.vectors, observed.summary], 1), _REGRESSORS)


def _explained_nearby(inputs: Tensor, scores: Tensor, distances: Tensor) -> Tensor:
    """Returns the share of the variance of some scores, or of their sizes, that the inputs explain.

    It is scaled down if the predicted errors are smaller than average in the nearest rows.
    """
    inputs = (inputs - inputs.mean(0)) / inputs.std(0).clamp(min=1e-3)
    fit = ridge(inputs, torch.stack([scores, scores.abs()], 1))
    squares = (inputs @ fit.weights[:-1].double()).square()
    nearest = distances.argsort()[: int(_NEAREST_SHARE * len(distances))]
    nearby = squares[nearest].mean(0) / squares.mean(0).clamp(min=1e-30)
    return (fit.explained * nearby.clamp(max=1)).max()


def _one_of_each_trace(ranked: RankedElements, slot: int) -> np.ndarray:
    """Returns the index of a random element of a slot from each trace that has one. The errors
    within a trace may be correlated, which a regression would mistake for a pattern."""
    own = np.random.default_rng(0).permutation(np.flatnonzero(ranked.slots == slot))
    return own[np.unique(ranked.rows.numpy()[own], return_index=True)[1]]


def check_stand_ins(core: Core, fresh: ts.Batch) -> list[Check]:
    """Compares the model's priors with the values that the network learned without a prior."""
    elements, choices = core.read(fresh)[1], core.blueprint.choices
    book: Any = core.addresses
    families = [each for each in fresh.by_family(book) if each.family is not None]
    numbers = {n for f in families for n in core.addresses.look_up(f.address_ids.numpy())[0]}
    tested = torch.tensor([n in numbers and c.stand_in == "real" for n, c in enumerate(choices)])
    if isinstance(elements, Tensor) or not tested.any():
        return []
    own = tested[core.slots.choices][elements.slots]
    moments = core.slots["moments"][elements.slots[own]]
    scores = (elements.revealed[own, 0].double() - moments[:, 0]) / moments[:, 1].clamp(min=1e-3)
    errors = _errors(elements.slots[own], scores)
    cause = f"The model's prior of {_name(core, errors)!r} isn't that of the network's dataset"
    advice = "Use the prior that made the dataset, or None as the distribution"
    return [Check.at_most("change of the prior", errors.max(), 1, cause, advice)]


def _errors_of_slots_and_repeats(ranked: RankedElements) -> Tensor:
    """Returns the error of each slot: the greatest of all its elements together, and of each of its
    repeats alone. A fault in one element of a long vector would vanish in the average."""
    slots, scores = ranked.slots, ranked.normal_score.double().clamp(-4, 4)
    errors = _errors(slots, scores)
    # Number the elements of each slot within each trace.
    keys, order = (ranked.rows * len(errors) + slots).sort(stable=True)
    repeats = torch.arange(len(keys)) - torch.searchsorted(keys, keys)
    pairs, groups = (repeats * len(errors) + slots[order]).unique(return_inverse=True)
    by_repeat = _errors(groups, scores[order], _FEWEST_OF_REPEAT)[: len(pairs)]
    return errors.scatter_reduce(0, pairs % len(errors), by_repeat, "amax")


def _errors(groups: Tensor, scores: Tensor, fewest: int = _FEWEST) -> Tensor:
    """Returns how far each group's scores are from a standard normal, as multiples of the limits.
    It is zero for a group with less than `fewest` scores."""
    counts, sums, squares = (torch.bincount(groups, scores**power, 1) for power in range(3))
    mean, error = sums / counts, _ERRORS / counts.sqrt()
    widening = 0.5 * (squares / counts - mean.square()).clamp(min=1e-12).log().abs()
    shift = mean.abs() / error.clamp(min=_MOST_SHIFT)
    widening = widening / (error * math.sqrt(0.5)).clamp(min=_MOST_WIDENING)
    return shift.maximum(widening).where(counts >= fewest, 0)


def _name(core: Core, by_slot: Tensor) -> str:
    return core.blueprint.choices[core.slots.choices[int(by_slot.argmax())]].address
