"""Draws one choice of a single run without torch.

For a single run, nearly all the time of `ChoiceStep` would go to the overhead of two hundred torch
calls. So this repeats its arithmetic for real numbers and categories in NumPy and plain floats. The
tests hold both to the density that training scores.
"""

from __future__ import annotations

import math
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tracestore.inference.network.core import Core
from tracestore.inference.network.heads import (
    COMPONENTS,
    LOG_ROOT_TWO_PI,
    MOST_GAIN,
    NARROWEST,
    OVERHANG,
    WIDEST,
)
from tracestore.inference.network.priors import Categories, Numbers, Prior
from tracestore.inference.network.scaling import LINEAR_RANGE
from tracestore.inference.network.slots import FAR, FEATURES, LAGS, PRIOR_COLUMNS, SHOWN_LAGS
from tracestore.inference.sampling.given import ONLY_SET, Given
from tracestore.inference.sampling.history import History

_normal_quantile = NormalDist().inv_cdf
_ROOT_HALF = math.sqrt(0.5)


class Standard(NamedTuple):
    """Does what `Scaling` does, for one element in Python's floats."""

    origin: float
    unit: float
    curved: float = 0.0
    shift: float = 0.0
    spread: float = 1.0

    def scaled(self, value: float) -> float:
        value = (value - self.origin) / self.unit
        return (math.asinh(value) - self.shift) / self.spread if self.curved else value

    def inverse(self, scaled: float) -> float:
        if self.curved:
            scaled = math.sinh(_clamp(scaled * self.spread + self.shift, -700, 700))
        return self.origin + self.unit * scaled

    def log_slope(self, value: float) -> float:
        if self.curved:
            return -math.log(math.hypot(value - self.origin, self.unit) * self.spread)
        return -math.log(self.unit)


class _Slot:
    """Holds the weights and statistics of one slot, for one set of observations."""

    def __init__(self, core: Core, given: Given, number: int) -> None:
        slots, layers = core.slots, core.layers
        self.number, self.choice = number, core.blueprint.choices[slots.choices[number]]
        self.scaling = Standard(*slots["slot scaling"][number].tolist())
        self.guess = slots["guess"][number].tolist()
        self.estimate = given.estimate(number, ONLY_SET).item()
        self.error = slots["estimate errors"][number].item()
        self.rate, self.offset = slots.traits[number, 1].item(), slots.offsets.item(number)
        weights = slots["guess weights"][number]
        constant, self.centre_weight, estimate_weight, self.total_weight = weights[:4].tolist()
        self.lag_weights, axis = weights[4 : 4 + LAGS].numpy(), self.choice.axis
        near = torch.zeros(1) if axis is None else given.windows[axis] @ weights[4 + LAGS :]
        #: For each place, the part of the guess that doesn't depend on the run.
        self.deviations = (near + constant + estimate_weight * self.estimate).tolist()
        self.state = (given.states(number)[0] + layers.inputs.bias).numpy()
        self.local = None if axis is None else given.local[axis].numpy()
        tables = given.tables(number)
        self.revealed, self.messages = tables.of_revealed.numpy(), tables.messages.numpy()


class ScalarSteps:
    """Draws the choices of one run after another. The network must be on the CPU."""

    def __init__(self, core: Core, given: Given) -> None:
        self._core, self._given, layers = core, given, core.layers
        self._slots: dict[int, _Slot] = {}
        self._inputs = layers.inputs.weight.numpy()
        self._blocks = [_block_arrays(each) for each in (layers.block, layers.extra_block)]
        self._number_head = _arrays(layers.number_head)
        self._category_head = _arrays(layers.category_head)
        self._vector = np.zeros(self._inputs.shape[1], np.float32)

    def begin(self, history: History) -> None:
        """Starts a run. Its history is shared with `ChoiceStep`, which draws the other choices."""
        self._history, self._sums, self._counts = history, history.sums[0], history.counts[0]
        self._last, self._lags = history.last[0], history.lags[0]

    def draw(self, choice: int, prior: Prior, even_share: float) -> tuple[Tensor, Tensor]:
        """Returns the elements of a real or categorical choice, and their log density."""
        elements: Sequence[float]
        if isinstance(prior, Categories):
            elements, log_prob = self.categories(choice, prior.probs[0].tolist(), even_share)
        else:
            assert isinstance(prior, Numbers)
            origin, unit, curve = prior.standard
            columns = [origin[0], unit[0], *([] if curve is None else curve[0].T)]
            standards = list(map(Standard, *(each.tolist() for each in columns)))
            bounds = prior.bounds and list(zip(*(end[0].tolist() for end in prior.bounds)))
            coupling = None
            if prior.coupling is not None:
                coupling = prior.coupling.flatten(0, 2).numpy(force=True)
            elements, log_prob = self.numbers(choice, standards, bounds, coupling)
        both = torch.tensor([[*elements, log_prob]], dtype=torch.float64)
        return both[:, :-1], both[:, -1]

    def numbers(
        self,
        choice: int,
        standards: Sequence[Standard],
        bounds: Sequence[tuple[float, float]] | None,
        coupling: np.ndarray | None = None,
    ) -> tuple[list[float], float]:
        """Returns the free numbers of a choice and their log density. The arguments are those of
        `Numbers` for one value, with `coupling` as [size, d]."""
        uniforms = torch.rand(len(standards), 2, dtype=torch.float64).tolist()
        free, total = [], 0.0
        scores = None if coupling is None else np.zeros(len(standards))
        for index, standard in enumerate(standards):
            if coupling is not None and scores is not None:
                start = index - index % coupling.shape[1]
                moved = coupling[index].dot(scores[start : start + coupling.shape[1]])
                standard = Standard(standard.origin + moved, standard.unit)
            slot, ends = self._slot(choice, index), None if bounds is None else bounds[index]
            score, log_prob = self._number(slot, standard, ends, *uniforms[index])
            free.append(value := standard.inverse(score))
            total += log_prob + standard.log_slope(value)
            self._remember(slot, value, score, 0)
            if scores is not None:
                scores[index] = score
        return free, total

    def categories(
        self, choice: int, priors: Sequence[list[float]], even_share: float
    ) -> tuple[list[int], float]:
        """Returns the indices of a choice's categories and their log probability."""
        uniforms, indices, total = torch.rand(len(priors), dtype=torch.float64).tolist(), [], 0.0
        weight, bias = self._category_head
        for position, prior in enumerate(priors):
            slot, shown = self._slot(choice, position), [*prior[: PRIOR_COLUMNS - 4], 0, 0, 0]
            state, _ = self._state(slot, 0.0, 0.0, [0, 0, *shown[: PRIOR_COLUMNS - 4]])
            factors = [*(weight.dot(state) + bias).tolist(), *[0.0] * (len(prior) - len(bias))]
            logits = [f + math.log(p) if p else -math.inf for f, p in zip(factors, prior)]
            learned = _softmax(logits)
            even = even_share / (len(prior) - prior.count(0))
            probs = [(1 - even_share) * q + even if p else 0.0 for q, p in zip(learned, prior)]
            indices.append(index := _pick(probs, uniforms[position]))
            total += math.log(probs[index])
            self._remember(slot, index, 0.0, index + 1)
        return indices, total

    def _slot(self, choice: int, element: int) -> _Slot:
        core = self._core
        number = core.slots.first.item(choice) + element % core.blueprint.choices[choice].slots
        if (slot := self._slots.get(number)) is None:
            slot = self._slots[number] = _Slot(core, self._given, number)
        return slot

    def _number(
        self,
        slot: _Slot,
        standard: Standard,
        ends: tuple[float, float] | None,
        which: float,
        share: float,
    ) -> tuple[float, float]:
        """Returns a standard score and its log density, as `NumberHead` and `TruncatedMixture` do.
        The last two arguments are uniform random numbers."""
        centre, described = standard.inverse(0.0), [0.0] * (PRIOR_COLUMNS - 2)
        log_spread = _clamp(slot.scaling.log_slope(centre) - standard.log_slope(centre), -30, 30)
        if ends is not None:
            low, high = (_clamp(standard.scaled(end), -FAR, FAR) for end in ends)
            described[:2] = (min(math.exp(min(each / 2, 1)), 2) for each in (low, -high))
        centre = _clamp(slot.scaling.scaled(centre), -FAR, FAR)
        state, (gain, pull, unit, log_spread) = self._state(slot, centre, log_spread, described)
        weight, bias = self._number_head
        more_gain, more_pull, *rest = (weight.dot(state) + bias).tolist()
        gain = _clamp(gain + more_gain, -MOST_GAIN, MOST_GAIN)
        lost = max(gain, 0) + math.log1p(math.exp(-abs(gain)))
        mean = math.exp(gain - lost) * unit * (pull + more_pull)
        spread = math.exp(log_spread - lost / 2)
        weights = _softmax(rest[:COMPONENTS])
        locs = [mean + spread * each for each in rest[COMPONENTS:-COMPONENTS]]
        scales = [spread * math.exp(_clamp(each, NARROWEST, WIDEST)) for each in rest[-COMPONENTS:]]
        chosen = _pick(weights, which)
        if ends is None:
            score = locs[chosen] + scales[chosen] * _normal_quantile(share or 0.5)
        else:
            locs = [
                _clamp(m, low - OVERHANG * s, high + OVERHANG * s) for m, s in zip(locs, scales)
            ]
            below = [0.5 * math.erfc((m - low) / s * _ROOT_HALF) for m, s in zip(locs, scales)]
            above = [0.5 * math.erfc((m - high) / s * _ROOT_HALF) for m, s in zip(locs, scales)]
            share = below[chosen] + share * (above[chosen] - below[chosen])
            share = _clamp(share, 1e-19, 1 - 1e-16)
            score = _clamp(locs[chosen] + scales[chosen] * _normal_quantile(share), low, high)
            weights = [w / max(b - a, 1e-30) for w, a, b in zip(weights, below, above)]
        terms = [
            w / s * math.exp(-0.5 * ((score - m) / s) ** 2)
            for w, m, s in zip(weights, locs, scales)
        ]
        return score, math.log(sum(terms) + 1e-300) - LOG_ROOT_TWO_PI

    def _state(
        self, slot: _Slot, centre: float, log_spread: float, described: list[float]
    ) -> tuple[np.ndarray, tuple[float, float, float, float]]:
        """Returns the state and the head's `start`, as `Guess.features` and `Layers.state` do."""
        choice, history, vector = slot.choice, self._history, self._vector
        own, shared = self._counts.tolist()
        ordinal, total = history.repeats(slot.number)[0].tolist() if choice.shared else (0.0, 0.0)
        place, gap = 0, 0.0
        if choice.stride is not None:
            place = int(slot.offset + ordinal * choice.stride + 1e-6)
        elif choice.axis is not None:
            place = history.made.item(choice.axis)
            gap = own + shared - history.marks.item(choice.axis)
        place = min(place, len(slot.deviations) - 1)
        deviation = slot.deviations[place] + slot.centre_weight * centre + slot.total_weight * total
        deviation += slot.lag_weights.dot(self._lags).item()
        typical, error, fitted, gain, unit, start_spread = slot.guess
        wider = _clamp(fitted * (log_spread - typical), -30, 30)

        numbers = map(_squash, (centre, wider, centre + deviation, total * slot.rate**0.5))
        progress = math.exp(-ordinal), min(ordinal * slot.rate, 1)
        nearness = math.exp(-gap), math.exp(-gap / 6)
        vector[: FEATURES - SHOWN_LAGS] = (*numbers, *progress, *nearness, *described)
        vector[FEATURES - SHOWN_LAGS : FEATURES] = self._lags[-SHOWN_LAGS:]
        size = len(self._last)
        np.multiply(self._sums[0], (own + 1) ** -0.5, out=vector[FEATURES : FEATURES + size])
        np.multiply(self._sums[1], 1 / (shared + 1), out=vector[FEATURES + size : -size])
        vector[-size:] = self._last
        state = self._inputs.dot(vector) + slot.state
        if slot.local is not None:
            state += slot.local[place]
        for first, first_bias, second, second_bias in self._blocks[: 1 if choice.shared else 2]:
            hidden = first.dot(state) + first_bias
            gates, width = np.tanh(hidden) + 1, len(state)
            state += second.dot(hidden[:width] * gates[:width] * gates[width:]) + second_bias
        return state, (gain + 2 * wider, deviation / error, unit * math.exp(-wider), start_spread)

    def _remember(self, slot: _Slot, free: float, score: float, category: int) -> None:
        """Adds a drawn element to the run's history."""
        scaled = _squash(_clamp(slot.scaling.scaled(free), -FAR, FAR))
        shared = int(slot.choice.shared)
        residual = _squash((scaled - slot.estimate) / slot.error)
        revealed = np.array([scaled, _squash(score), residual], np.float32)
        known = category if category < len(slot.messages) else 0
        np.add(slot.revealed.dot(revealed), slot.messages[known], out=self._last)
        self._sums[shared] += self._last
        self._counts[shared] += 1
        self._lags[:-1] = self._lags[1:]
        self._lags[-1] = residual
        if shared:
            self._history.repeats(slot.number)[0] += 1, scaled


def _squash(number: float) -> float:
    if -LINEAR_RANGE <= number <= LINEAR_RANGE:
        return number
    return math.copysign(LINEAR_RANGE + math.log1p(abs(number) - LINEAR_RANGE), number)


def _softmax(logits: list[float]) -> list[float]:
    top = max(logits)
    total = sum(grown := [math.exp(each - top) for each in logits])
    return [each / total for each in grown]


def _pick(probs: list[float], uniform: float) -> int:
    sums = list(accumulate(probs))
    return min(bisect(sums, uniform * sums[-1]), len(probs) - 1)


def _clamp(number: float, low: float, high: float) -> float:
    return low if number < low else high if number > high else number


def _arrays(layer: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
    return layer.weight.numpy(), layer.bias.numpy()


def _block_arrays(block: Any) -> tuple[np.ndarray, ...]:
    """Returns the weights of a `GatedLayer`, halved so that its sigmoids can be computed as
    sigmoid(x) = (1 + tanh(x / 2)) / 2, which can't overflow."""
    (first, first_bias), (second, second_bias) = _arrays(block.first), _arrays(block.second)
    return first / 2, first_bias / 2, second / 2, second_bias
