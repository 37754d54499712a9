"""Draws one choice for many runs at once, element by element."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tracestore.inference.network.choices import interval_of
from tracestore.inference.network.core import Core
from tracestore.inference.network.heads import category_log_probs, draw_index, mixture_of
from tracestore.inference.network.layers import memory_scales
from tracestore.inference.network.priors import COUNT, Categories, Numbers, Prior
from tracestore.inference.network.scaling import squash
from tracestore.inference.network.series import WINDOW
from tracestore.inference.network.slots import (
    FAR,
    LAGS,
    Situation,
    describe_categories,
    describe_numbers,
)
from tracestore.inference.sampling.folded import FoldedLayers
from tracestore.inference.sampling.given import Given
from tracestore.inference.sampling.history import History, Rows

_NO_CATEGORY = torch.zeros(1, dtype=torch.int64)


class Fixed(NamedTuple):
    """Holds elements, [n, size], that are used in place of draws in the `rows` of a mask."""

    elements: Tensor
    rows: Tensor


class _DrawnElements(NamedTuple):
    """Holds one element for each of n rows, with its log density, standard score and category. The
    category of numbers is a single zero."""

    element: Tensor
    log_prob: Tensor
    score: Tensor
    category: Tensor


class ChoiceStep:
    """Draws one choice in some runs.

    If the choice is `parallel`, all the rows of a value are drawn at once, as *copies* of its run.
    What is known about them is held as [runs, copies, ...]. Either size is 1 where it is the same
    throughout, such as the place in a series, so that the layers work on it only once.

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
        self._sets = _of_runs(history.sets[rows])
        if choice.parallel:  # Its rows see the earlier choices only through the sums.
            self._last = torch.zeros(1, 1, history.last.shape[1], dtype=torch.float32)
            self._lags = torch.zeros(1, 1, LAGS, dtype=torch.float32)
        elements, messages, residuals = [], [], []
        total = torch.zeros(count, dtype=torch.float64)
        for column in range(width):
            self._column, self._slot = column, self._first + column % choice.slots
            self._tables = self._given.tables(self._slot)
            own = None
            if fixed is not None:
                mask = fixed.rows[self._among].repeat_interleave(self._copies)
                own = Fixed(self._of_column(fixed.elements), mask)
            if isinstance(prior, Numbers):
                drawn = self._number(prior, own, scored)
            else:
                drawn = self._category(cast(Categories, prior), own)
            message, residual = self._tell(drawn)
            latest = message[:, -1].numpy()
            if choice.parallel:
                messages.append(message.sum(1).numpy())
                residuals.append(residual)
                if column + 1 < width:
                    lags = self._lags[..., 1:].expand(*residual.shape, -1)
                    self._last, self._lags = message, torch.cat([lags, residual[..., None]], 2)
            else:
                history.add(rows, choice.shared, latest, latest, residual.numpy())
            elements.append(drawn.element)
            total += drawn.log_prob
        if choice.parallel:
            in_order = torch.stack(residuals, 2).flatten(1).numpy()
            history.add(rows, True, np.sum(messages, 0), latest, in_order)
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
        described, bounds = describe_numbers(standard, ends, self._tables.scaling)
        layers = self._given.layers(self._core.layers.number_head, self._choice.shared)
        mixture = mixture_of(*self._outputs(layers, described), bounds)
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
        return _DrawnElements(free, log_prob.double(), score, _NO_CATEGORY)

    def _category(self, prior: Categories, fixed: Fixed | None) -> _DrawnElements:
        probs = self._of_column(prior.probs)
        layers = self._given.layers(self._core.layers.category_head, self._choice.shared)
        factors, _ = self._outputs(layers.first_outputs(probs.shape[1]), describe_categories(probs))
        learned = category_log_probs(factors, probs.log())
        possible = (probs > 0).double()
        even = possible / possible.sum(1, keepdim=True)
        proposed = torch.lerp(learned.double().exp(), even, self._even_share)
        index = draw_index(proposed)[:, 0]
        if fixed is not None:
            index = fixed.elements.long().where(fixed.rows, index)
        log_prob = proposed.gather(1, index[:, None])[:, 0].log()
        return _DrawnElements(index.double(), log_prob, torch.zeros_like(log_prob), index + 1)

    def _outputs(self, layers: FoldedLayers, described: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the head's outputs for the current element, and its `start`."""
        history, rows = self._history, self._rows
        is_first = not (
            self._choice.parallel or history.counts[rows].any() or history.made[rows].any()
        )
        if not is_first or not torch.equal(described, described[:1].expand_as(described)):
            described = described.unflatten(0, [self._runs, -1])
            return self._outputs_of(layers, described, rows, self._sets)
        # Before their first element, all runs with one set of observations have the same state.
        sets, first, which = np.unique(history.sets[rows], return_index=True, return_inverse=True)
        some, index = np.arange(len(history.sets))[rows][first], torch.from_numpy(which)
        outputs, start = self._outputs_of(layers, described[first, None], some, sets[:, None])
        return outputs.T.index_select(1, index).T, start.T.index_select(1, index).T

    def _outputs_of(
        self, layers: FoldedLayers, described: Tensor, rows: Rows, sets: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Returns the head's outputs and its `start` for some runs with their sets."""
        choice, given, history = self._choice, self._given, self._history
        ordinal = total = gap = np.zeros((1, 1))
        if choice.shared:
            ordinal, total = map(_of_runs, history.repeats(self._slot)[rows].T)
        if choice.parallel:
            ordinal, total = ordinal + np.arange(self._copies), gap
            last, lags = self._last, self._lags
        else:
            last = torch.from_numpy(history.last[rows, None])
            lags = torch.from_numpy(history.lags[rows, None])
        states = [(given.states(self._slot), torch.from_numpy(sets))]
        window = torch.zeros(1, WINDOW * bool(given.windows), dtype=torch.float32)
        if choice.axis is not None:
            if choice.stride is None:
                place = _of_runs(history.made[rows, choice.axis])
                gap = _of_runs(history.counts[rows].sum(1) - history.marks[rows, choice.axis])
            else:
                offset = self._core.slots.offsets[self._slot]
                place = (ordinal * choice.stride + offset + 1e-6).astype(np.int64)
            index = given.place_index(choice.axis, sets, place)
            window = F.embedding(index, given.windows[choice.axis])
            states.append((given.local[choice.axis], index))
        estimate = given.estimate(self._slot, sets)
        at = Situation(
            described, estimate, _float(ordinal), _float(total), _float(gap), lags, window
        )
        features, start = self._tables.guess.features(at)
        return layers(states, [*features, *self._sums(rows), last]), start.flatten(0, 1)

    def _sums(self, rows: Rows) -> Iterator[Tensor]:
        """Yields the two sums of messages in the memory of some runs, each [runs, 1, message]."""
        own, shared = map(_of_runs, self._history.counts[rows].T)
        for kind, (count, scale) in enumerate(zip((own, shared), memory_scales(own, shared))):
            sums = self._history.sums[rows, kind]
            # A sum of no messages is the same for all runs.
            yield torch.from_numpy((sums if count.any() else sums[:1]) * scale)[:, None]

    def _tell(self, drawn: _DrawnElements) -> tuple[Tensor, Tensor]:
        """Counts the current element as a repeat. Returns its message, [runs, copies, message], and
        its residual, [runs, copies]."""
        tables, slot, shape = self._tables, self._slot, (self._runs, self._copies)
        scaled = squash(tables.scaling(drawn.element).clamp(-FAR, FAR)).view(shape)
        residual = self._core.slots.residuals(slot, scaled, self._given.estimate(slot, self._sets))
        revealed = torch.stack([scaled, squash(drawn.score).view(shape), residual]).flatten(1)
        known = drawn.category.where(drawn.category < len(tables.messages), 0)
        message = torch.addmm(F.embedding(known, tables.messages).T, tables.of_revealed, revealed)
        if self._choice.shared:
            repeats = self._history.repeats(slot)
            repeats[self._rows, 0] += self._copies
            repeats[self._rows, 1] += scaled.numpy().sum(1)
        return message.T.unflatten(0, shape), residual

    def _of_column(self, array: Tensor) -> Tensor:
        """Returns the entries of [runs, size, ...] that belong to each row's current element."""
        return array[self._among].reshape(len(self._scores), -1, *array.shape[2:])[:, self._column]


def _of_runs(values: np.ndarray) -> np.ndarray:
    """Returns a number of each run as [runs, 1], or as [1, 1] if it is the same for all."""
    return values[:1, None] if (values == values[0]).all() else values[:, None]


def _float(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32))
