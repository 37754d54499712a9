"""Draws one choice for many runs at once, element by element, with the network's own layers."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tracestore.inference.network.choices import interval_of
from tracestore.inference.network.core import Core
from tracestore.inference.network.heads import draw_index
from tracestore.inference.network.layers import memory_scales
from tracestore.inference.network.priors import COUNT, Categories, Numbers, Prior
from tracestore.inference.network.scaling import Scaling, squash
from tracestore.inference.network.series import WINDOW
from tracestore.inference.network.slots import (
    FAR,
    Situation,
    describe_categories,
    describe_numbers,
)
from tracestore.inference.sampling.given import ONLY_SET, Given
from tracestore.inference.sampling.history import History, Rows


class Fixed(NamedTuple):
    """Holds elements, [n, size], that are used in place of draws in the `rows` of a mask."""

    elements: Tensor
    rows: Tensor


class _DrawnElements(NamedTuple):
    """Holds one element for each of n rows, with its log density, standard score and category."""

    element: Tensor
    log_prob: Tensor
    score: Tensor
    category: Tensor


class ChoiceStep:
    """Draws one choice in some runs.

    If the choice is `parallel`, each row of each value is treated as a run of its own.

    Args:
        rows, among: The indices of the runs in the history, and among the rows of the prior.
        number: The index of the choice in the blueprint.
        even_share: The probability with which a category is drawn evenly from the possible ones.
    """

    def __init__(
        self,
        core: Core,
        given: Given,
        history: History,
        rows: Rows,
        among: Rows,
        number: int,
        even_share: float,
    ) -> None:
        self._core, self._given, self._history, self._rows = core, given, history, rows
        self._choice, self._first = core.blueprint.choices[number], int(core.slots.first[number])
        self._among, self._even_share, self._runs = among, even_share, len(history.counts[rows])

    @torch.inference_mode()
    def draw(self, prior: Prior, fixed: Fixed | None, scored: bool) -> tuple[Tensor, Tensor]:
        """Returns the elements, [runs, size], and their log density, [runs]. Unless it is to be
        `scored`, the density of numbers is left out, which saves a fifth of the time."""
        choice, history, rows = self._choice, self._history, self._rows
        width = choice.slots if choice.parallel else prior.size
        self._copies, count = prior.size // width, self._runs * (prior.size // width)
        self._scores = torch.zeros(count, width, dtype=torch.float64)
        self._sets = self._of_runs(rows, history.sets) if self._given.count > 1 else ONLY_SET
        if choice.parallel:  # Its rows see the earlier choices only through the sums.
            self._last = np.zeros((count, history.last.shape[1]), np.float32)
            self._lags = np.zeros((count, history.lags.shape[1]), np.float32)
        elements, messages, residuals = [], [], []
        total = torch.zeros(count, dtype=torch.float64)
        for column in range(width):
            self._column, self._slot = column, self._first + column % choice.slots
            own = None
            if fixed is not None:
                mask = fixed.rows[self._among].repeat_interleave(self._copies)
                own = Fixed(self._of_column(fixed.elements), mask)
            if isinstance(prior, Numbers):
                drawn = self._number(prior, own, scored)
            else:
                drawn = self._category(cast(Categories, prior), own)
            message, residual = self._tell(drawn)
            if choice.parallel:
                messages.append(message)
                residuals.append(residual)
                self._last, self._lags = message, np.column_stack([self._lags[:, 1:], residual])
            else:
                history.add(rows, choice.shared, message[:, None], residual[:, None])
            elements.append(drawn.element)
            total += drawn.log_prob
        if choice.parallel:
            message = np.stack(messages, 1).reshape(self._runs, prior.size, -1)
            history.add(rows, True, message, np.stack(residuals, 1).reshape(self._runs, -1))
        return torch.stack(elements, 1).view(self._runs, -1), total.view(self._runs, -1).sum(1)

    def _number(self, prior: Numbers, fixed: Fixed | None, scored: bool) -> _DrawnElements:
        standard = prior.standard.select(self._of_column)
        if prior.coupling is not None:
            side = prior.coupling.shape[-1]
            start = self._column // side * side
            weights = self._of_column(prior.coupling.flatten(1, 2))
            moved = (weights * self._scores[:, start : start + side]).sum(1)
            standard = standard._replace(origin=standard.origin + moved)
        ends = prior.bounds and (self._of_column(prior.bounds[0]), self._of_column(prior.bounds[1]))
        described, bounds = describe_numbers(standard, ends, self._scaling())
        mixture = self._core.layers.number_head.mixture(*self._state(described), bounds)
        free = standard.inverse(mixture.sample())
        if prior.kind == COUNT and ends is not None:
            free = free.round().clamp(ends[0] + 0.5, ends[1] - 0.5)
        if fixed is not None:
            free = fixed.elements.where(fixed.rows, free)
        inside = free if ends is None else free.clamp(*ends)
        self._scores[:, self._column] = score = standard(inside).clamp(-FAR, FAR)
        if not scored:
            log_prob = torch.zeros_like(score)
        elif prior.kind == COUNT:
            below, width = interval_of(free, standard).to(mixture.loc).unbind(1)
            log_prob = mixture.log_mass(below, width)
        else:
            log_prob = mixture.log_prob(score.to(mixture.loc)) + standard.log_slope(free)
        if fixed is not None and ends is not None:
            log_prob = log_prob.masked_fill(fixed.rows & (inside != free), -math.inf)
        return _DrawnElements(
            free, log_prob.double(), score, torch.zeros(len(free), dtype=torch.int64)
        )

    def _category(self, prior: Categories, fixed: Fixed | None) -> _DrawnElements:
        probs = self._of_column(prior.probs)
        state, _ = self._state(describe_categories(probs))
        learned = self._core.layers.category_head.log_probs(state, probs.log().to(state))
        possible = (probs > 0).double()
        even = possible / possible.sum(1, keepdim=True)
        proposed = torch.lerp(learned.double().exp(), even, self._even_share)
        index = draw_index(proposed)[:, 0]
        if fixed is not None:
            index = fixed.elements.long().where(fixed.rows, index)
        log_prob = proposed.gather(1, index[:, None])[:, 0].log()
        return _DrawnElements(index.double(), log_prob, torch.zeros_like(log_prob), index + 1)

    def _state(self, described: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the state for the current element, and the `start` of its head."""
        history, rows = self._history, self._rows
        is_first = not (
            self._choice.parallel or history.counts[rows].any() or history.made[rows].any()
        )
        if not is_first or not torch.equal(described, described[:1].expand_as(described)):
            return self._state_of(described, rows, self._sets)
        # Before their first element, all runs with one set of observations have the same state.
        sets, first, which = np.unique(history.sets[rows], return_index=True, return_inverse=True)
        some = np.arange(len(history.sets))[rows][first]
        state, start = self._state_of(described[first], some, torch.from_numpy(sets))
        return F.embedding(index := torch.from_numpy(which), state), start[index]

    def _state_of(self, described: Tensor, rows: Rows, sets: Tensor) -> tuple[Tensor, Tensor]:
        choice, given, history, layers = self._choice, self._given, self._history, self._core.layers
        count, of_runs = len(described), partial(self._of_runs, rows)
        slots = torch.tensor([self._slot])
        ordinal = total = gap = torch.zeros(count, dtype=torch.float32)
        if choice.shared:
            ordinal, total = of_runs(history.repeats(self._slot)).float().unbind(1)
        if choice.parallel:
            ordinal = ordinal + torch.arange(self._copies).repeat(self._runs)
            total, last, lags = gap, torch.from_numpy(self._last), torch.from_numpy(self._lags)
        else:
            last, lags = of_runs(history.last), of_runs(history.lags)
        counts, state = of_runs(history.counts), given.state(self._slot, sets)
        window = torch.zeros(1, WINDOW * bool(given.windows), dtype=torch.float32)
        if choice.axis is not None:
            if choice.stride is None:
                place = of_runs(history.made)[:, choice.axis]
                gap = counts.sum(1) - of_runs(history.marks)[:, choice.axis]
            else:
                offset = self._core.slots.offsets[self._slot]
                place = (ordinal.double() * choice.stride + offset + 1e-6).long()
            place = given.place_index(choice.axis, sets, place)
            place = place[:1] if (place == place[0]).all() else place
            window = given.windows[choice.axis].index_select(0, place)
            state = state + given.local[choice.axis].index_select(0, place)
        estimate = given.estimate(self._slot, sets).expand(count)
        at = Situation(slots, described, estimate, ordinal, total, gap, lags, window)
        features, start = self._core.slots.features(at)
        scales = torch.stack(memory_scales(*counts.unbind(1)), 1)
        memory = [(of_runs(history.sums) * scales[..., None]).flatten(1), last]
        shared = self._core.slots.traits[slots, 0].expand(count)
        return layers.state(state, features, memory, shared), start

    def _tell(self, drawn: _DrawnElements) -> tuple[np.ndarray, np.ndarray]:
        """Counts the current element as a repeat, and returns its message and its residual."""
        layers, slot = self._core.layers, self._slot
        scaled = squash(self._scaling()(drawn.element).clamp(-FAR, FAR))
        estimate = self._given.estimate(slot, self._sets)
        residual = self._core.slots.residuals(torch.tensor([slot]), scaled, estimate)
        revealed = torch.stack([scaled, squash(drawn.score), residual], 1)
        message = layers.message(self._given.keys[slot], revealed, drawn.category)
        if self._choice.shared:
            repeats = self._history.repeats(slot)
            repeats[self._rows, 0] += self._copies
            repeats[self._rows, 1] += scaled.view(self._runs, -1).sum(1).numpy()
        return message.numpy(), residual.numpy()

    def _scaling(self) -> Scaling:
        return self._core.slots.scaling(torch.tensor([self._slot]))

    def _of_column(self, array: Tensor) -> Tensor:
        """Returns the entries of [runs, size, ...] that belong to each row's current element."""
        return array[self._among].reshape(len(self._scores), -1, *array.shape[2:])[:, self._column]

    def _of_runs(self, rows: Rows, array: np.ndarray) -> Tensor:
        """Returns the entries of a history array for some runs, repeated for each parallel row."""
        own = array[rows]
        return torch.from_numpy(own.repeat(self._copies, 0) if self._copies > 1 else own)
