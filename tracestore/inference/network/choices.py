"""Reads the choices of a batch into the tensors that the layers take. It runs on the CPU.

The elements of all choices are packed into flat tensors, one family after another. What an element
may know of the earlier ones comes from running sums, so there is no loop over a trace's length.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import tracestore as ts
from tracestore.inference.network.addresses import AddressBook
from tracestore.inference.network.blueprint import Blueprint
from tracestore.inference.network.observations import ScaledObservations
from tracestore.inference.network.priors import (
    CATEGORY,
    COUNT,
    REAL,
    Categories,
    Numbers,
    Prior,
    as_prior,
)
from tracestore.inference.network.scaling import Scaling, squash
from tracestore.inference.network.script import saved_prior
from tracestore.inference.network.series import WINDOW
from tracestore.inference.network.slots import (
    FAR,
    LAGS,
    Situation,
    Slots,
    describe_categories,
    describe_numbers,
)
from tracestore.simulate.values.densities import log_density, row_sums

#: Row `k` is a mask that keeps the latest `k` lags.
_LATEST = torch.ones(LAGS + 1, LAGS, dtype=torch.float32).tril(-1).flip(1)
#: The penalty beyond a stand-in's range leaves as much mass there as in this many scaled units.
_FRINGE = 1e-3


class Target(NamedTuple):
    """Holds the values of some elements of one kind, in the form that a head scores.

    Attributes:
        values: For real numbers, their standard scores, [n]. For counts, the results of
            `interval_of`. For categories, their indices, [n, 1].
        log_prior: For categories, [n, categories].
    """

    kind: str
    values: Tensor
    bounds: tuple[Tensor, Tensor] | None = None
    log_prior: Tensor | None = None


class EarlierElements(NamedTuple):
    """Says which elements come before each element in its trace.

    The *position* of an element is its index when the elements are listed in the order in which
    they were drawn, one trace after another.

    Attributes:
        order: The elements by position.
        first, seen: An element sees the positions from `first` up to `seen`.
        last: One more than the position of the element before it, or 0 if it sees none.
    """

    order: Tensor
    first: Tensor
    seen: Tensor
    last: Tensor


class Elements(NamedTuple):
    """Holds the inputs and targets of the layers, for all the elements that a batch has.

    Attributes:
        rows, slots: The trace and the slot of each element.
        places: The index of each element's place, among the places of all axes. Each axis is
            followed by one empty place, for the elements that have none.
        features, start: The inputs of the layers and the head's initial Gaussian, from
            `Guess.features`.
        revealed, categories: What later elements get to know of each element. That is [n, 3]
            numbers, and for a category its index plus one.
        targets: The values of the elements, with one `Target` for each consecutive group.
        estimates: The linear estimates of each trace's choices, [traces, columns].
        log_density: The part of each trace's log density that the heads don't supply. It comes from
            changes of variables, and from the choices that are drawn from the prior.
    """

    rows: Tensor
    slots: Tensor
    places: Tensor
    features: Tensor
    start: Tensor
    revealed: Tensor
    categories: Tensor
    earlier: EarlierElements
    targets: list[Target]
    estimates: Tensor
    log_density: Tensor


class _ChoiceGroup(NamedTuple):
    """Holds choices that have one kind of prior and one shape.

    Attributes:
        prior: The prior, or None if the choices were stored without one and need a stand-in.
        elements: The elements of all the choices of one family, [n, size].
        chosen: Which of the n choices belong to the group. The later arrays cover only those.
    """

    kind: str
    prior: Prior | None
    elements: Tensor
    chosen: np.ndarray
    rows: np.ndarray
    order: np.ndarray
    slots: np.ndarray


class ChoiceReader:
    """Converts the choices of a batch to `Elements`.

    Attributes:
        axes: The indices of the axes on which choices lie.
        stand_ins: The `stand_in` of each choice in the blueprint, or "" if it has none.
    """

    def __init__(self, blueprint: Blueprint, book: AddressBook, slots: Slots) -> None:
        self._blueprint, self._book, self._slots = blueprint, book, slots
        choices = blueprint.choices
        self.axes = sorted({choice.axis for choice in choices if choice.axis is not None})
        # Each array by choice has one more entry, for the unknown ones.
        self._counts = np.array([*(choice.slots for choice in choices), 1])
        self._sizes = np.array([*(choice.size or 0 for choice in choices), 0])
        self.stand_ins = np.array([*(choice.stand_in or "" for choice in choices), ""])
        self._kinds = {
            kind: np.array([*(kind in choice.kinds for choice in choices), False])
            for kind in (REAL, COUNT, CATEGORY)
        }
        by_slot = [(c.axis, c.stride, c.parallel, c.shared, c.slots) for c in choices]
        self._by_slot = np.array(by_slot, float)[slots.choices].T

    def serves(self, choices: Any, kind: str, size: int) -> Any:
        """Returns whether the network proposes the choices with these indices, if their prior is of
        this kind and their values have this many elements."""
        sizes = self._sizes[choices]
        fits = np.where(sizes > 0, sizes == size, size % self._counts[choices] == 0)
        return self._kinds[kind][choices] & fits & (size > 0)

    def slots_of(self, choices: np.ndarray, size: int) -> np.ndarray:
        """Returns the slots of the elements of some choices, [n, size]."""
        return self._slots.first[choices, None] + np.arange(size) % self._counts[choices, None]

    def __call__(
        self,
        batch: ts.Batch,
        observed: ScaledObservations,
        widen: bool,
        live: Mapping[str, Tensor] | None,
    ) -> Elements | Tensor:
        """Returns the `Elements` of a batch, or only their `log_density` if the network proposes
        none of its choices.

        It also sets `observed.finite` to False for the traces whose choices have a NaN or an
        infinity.

        Args:
            widen: Whether the ranges of choices without a prior grow to include these values.
            live: By address, the tensors that the batch was made from. They are read in place of
                its own values, so that gradients reach them.
        """
        log_density, groups = torch.zeros(len(batch), dtype=torch.float64), []
        for family in batch.by_family(self._book):  # type: ignore[arg-type]
            rows, values = family.rows, self._values(family, live)
            if values.is_floating_point() and not values.sum().isfinite():
                observed.finite[rows[~row_sums(values * 0).isfinite()]] = False
            groups += (own := list(self._groups(family, values)))
            if not (served := sum((each.chosen for each in own), np.zeros(len(rows), bool))).all():
                scores = _log_prior(family, values) * torch.from_numpy(~served)
                log_density = log_density.index_add(0, rows, scores)
        return self._elements(groups, observed, log_density, widen) if groups else log_density

    def beyond_ranges(self, batch: ts.Batch, live: Mapping[str, Tensor] | None = None) -> Tensor:
        """Returns a penalty on each trace's log density, for values that were stored without a
        prior and lie outside the range that the network has seen.

        The heads score such a value as if it were at the end of the range. The penalty grows
        steeply but is finite, since values just beyond those of a dataset are ordinary.
        """
        losses = torch.zeros(len(batch), dtype=torch.float64)
        if not any(self.stand_ins):
            return losses
        for family in batch.by_family(self._book):  # type: ignore[arg-type]
            for group in self._groups(family, self._values(family, live)):
                if group.prior is None:
                    slots = torch.from_numpy(group.slots)
                    stand_in = self._slots.stand_in(group.kind, torch.Size(), slots)
                    values, scaled = group.elements[group.chosen], stand_in.standard
                    beyond = (scaled(values) - scaled(values.clamp(*stand_in.bounds))).abs()
                    losses.index_add_(
                        0, torch.from_numpy(group.rows), 2 * (beyond / _FRINGE).log1p().sum(1)
                    )
        return losses

    def _values(self, family: Any, live: Mapping[str, Tensor] | None) -> Tensor:
        values: Tensor = family.values
        if live is None:
            return values
        addresses = map(self._book.address_of, family.address_ids[family.rows == 0].tolist())
        return torch.stack([live[each] for each in addresses], 1).flatten(0, 1)

    def _groups(self, family: Any, values: Tensor) -> Iterator[_ChoiceGroup]:
        ids, shape = family.address_ids.numpy(), values.shape[1:]
        choices = self._book.look_up(ids)[0]
        stand_ins = self.stand_ins[choices]
        priors: list[tuple[str, Prior | None, np.ndarray]] = []
        if not values.is_complex():
            priors += [(kind, None, stand_ins == kind) for kind in (REAL, COUNT)]
        if family.family is None:
            proposed = np.any([each[choices] for each in self._kinds.values()], 0)
            for entry in np.unique(ids[proposed & (stand_ins == "")]).tolist():
                prior = self._saved_prior(self._book.address_of(entry), len(ids), shape)
                priors += [(prior.kind, prior, ids == entry)] if prior else []
        elif prior := stored_prior(family, shape):
            priors.append((prior.kind, prior, stand_ins == ""))

        for kind, prior, chosen in priors:
            if not chosen.any():
                continue
            size = shape.numel() if prior is None else prior.size
            if (chosen := chosen & self.serves(choices, kind, size)).any():
                if prior is None:
                    elements = values.double().reshape(len(values), size)
                else:
                    elements = prior.to_elements(values, fixed_noise)
                rows, order = family.rows.numpy()[chosen], family.order.numpy()[chosen]
                slots = self.slots_of(choices[chosen], size)
                yield _ChoiceGroup(kind, prior, elements, chosen, rows, order, slots)

    def _saved_prior(self, address: str, count: int, shape: torch.Size) -> Prior | None:
        """Returns the prior that the network saved for a choice, for traces that lack it."""
        if address not in self._blueprint.priors:
            raise ValueError(
                f"the choice {address!r} is stored without a prior, but the network learned it "
                "relative to a prior that differs from trace to trace. Use traces of the model "
                "itself, or make the network from these"
            )
        return as_prior(saved_prior(self._blueprint, address), count, shape)

    def _elements(
        self,
        groups: list[_ChoiceGroup],
        observed: ScaledObservations,
        log_density: Tensor,
        widen: bool,
    ) -> Elements:
        table, sizes = self._slots, [group.slots.size for group in groups]
        slots = torch.from_numpy(np.concatenate([group.slots.ravel() for group in groups]))
        rows = np.concatenate([group.rows.repeat(group.slots.shape[1]) for group in groups])
        free = torch.cat([_chosen(group, group.elements) for group in groups])
        if (finite := free.isfinite()).all():
            table.fit_scalings(slots, free)
        else:
            table.fit_scalings(slots[finite], free[finite])
        scaled, parts = [], []
        for group, own_slots, own in zip(groups, slots.split(sizes), free.split(sizes)):
            scaling = table.scaling(own_slots)
            if widen and group.prior is None:
                table.widen(own_slots[own.isfinite()], own[own.isfinite()])
            scaled.append(scaling(own).nan_to_num(0.0, 0.0, 0.0).clamp(-FAR, FAR).float())
            *part, changes = self._targets(group, own, own_slots, scaling)
            log_density = log_density.index_add(0, torch.from_numpy(group.rows), changes)
            parts.append(part)
        targets, priors, scores, categories = zip(*parts)
        values, row_index = torch.cat(scaled), torch.from_numpy(rows)
        squashed = squash(values)

        table.fit_estimates(slots, row_index, squashed, observed.summary)
        estimates = table.estimates(observed.summary)
        estimate = estimates[row_index, table.columns[slots]]
        residuals = table.residuals(slots, squashed, estimate)
        layout = _ElementLayout(groups, rows, slots.numpy(), self._by_slot)
        ordinal, total = layout.repeats(squashed)
        places, gap, window = self._places(layout, ordinal, observed)
        numbers = torch.from_numpy(ordinal).float(), total, torch.from_numpy(gap).float()
        at = Situation(torch.cat(priors), estimate, *numbers, layout.lags(residuals), window)
        table.fit_guesses(slots, at, squashed, (category := torch.cat(categories)) == 0)
        revealed = torch.stack([squashed, squash(torch.cat(scores)), residuals], 1)
        columns, start = table.guess(slots).features(at)
        features = torch.cat([each.T for each in columns]).T
        described = places, features, start, revealed, category, layout.earlier()
        return Elements(row_index, slots, *described, list(targets), estimates, log_density)

    def _targets(
        self, group: _ChoiceGroup, free: Tensor, slots: Tensor, scaling: Scaling
    ) -> tuple[Target, Tensor, Tensor, Tensor, Tensor]:
        """Returns a group's target, and for each element its prior's description, its standard
        score and its category. The last result is each choice's change of variables."""
        prior, count = group.prior, len(group.rows)
        changes, zeros = free.new_zeros(count), torch.zeros(len(free), dtype=torch.int64)
        if isinstance(prior, Categories):
            probs, index = _chosen(group, prior.probs).nan_to_num(1.0), free.long()
            log_prior = probs.log().clamp(min=-1e4).float()
            target = Target(CATEGORY, index[:, None], log_prior=log_prior)
            return target, describe_categories(probs), zeros.float(), index + 1, changes
        if prior is None:
            stand_in = self._slots.stand_in(group.kind, torch.Size(), slots)
            standard = stand_in.standard
            ends: tuple[Tensor, Tensor] | None = stand_in.bounds
        else:
            assert isinstance(prior, Numbers)
            chosen = partial(_chosen, group)
            standard = prior.conditional(group.elements).select(chosen)
            ends = prior.bounds and (chosen(prior.bounds[0]), chosen(prior.bounds[1]))
            if group.kind == REAL:
                changes = -prior.log_jacobian(group.elements)[group.chosen]
        described, bounds = describe_numbers(standard, ends, scaling)
        free = free if ends is None else free.clamp(*ends)
        scores = standard(free).nan_to_num(0.0, 8.0, -8.0).clamp(-FAR, FAR).float()
        if group.kind == COUNT and ends is not None:
            free = free.clamp(ends[0] + 0.5, ends[1] - 0.5)
            target = Target(COUNT, interval_of(free, standard), bounds)
        else:
            changes = changes + standard.log_slope(free).reshape(count, -1).sum(1)
            target = Target(REAL, scores, bounds)
        return target, described, scores, zeros, changes.nan_to_num(0.0, 0.0, 0.0)

    def _places(
        self, layout: _ElementLayout, ordinal: np.ndarray, observed: ScaledObservations
    ) -> tuple[Tensor, np.ndarray, Tensor]:
        """Returns each element's place, the elements since the last observation, and its window."""
        places, gap = np.full(len(ordinal), -1), np.zeros(len(ordinal))
        window, offset = torch.zeros(len(gap), WINDOW * bool(self.axes), dtype=torch.float32), 0
        for number in self.axes:
            axis, own = observed.axes[number], np.flatnonzero(layout.axis == number)
            rows, stride = layout.rows[own], layout.stride[own]
            index = np.floor(self._slots.offsets[layout.slots[own]] + ordinal[own] * stride + 1e-6)
            if (follows := np.isnan(stride)).any():
                made = axis.made_at.searchsorted(layout.statement[own])
                index = np.where(follows, axis.made_before(made, rows), index)
                since = layout.positions_after(np.concatenate([[-1], axis.made_at]))[made]
                gap[own] = layout.seen[own] - np.maximum(since, layout.first[own])
            packed = axis.packed_index(rows, index.astype(np.int64))
            near = axis.windows(packed, self._blueprint.axes[number].ordered)
            if len(own) == len(gap):
                window = near
            else:
                window.index_copy_(0, torch.from_numpy(own), near)
            places[own] = offset + packed
            offset += len(axis.values) + 1
        return torch.from_numpy(places % max(offset, 1)), gap, window


class _ElementLayout:
    """Says where the elements of a batch stand in their traces. Each array has one entry for each
    element.

    Attributes:
        statement: The `order` of the element's choice among all variables of the batch.
        position: The element's index among all elements, one trace after another.
        first, seen: The element may depend on the positions from `first` up to `seen`.
        reach: How many of the elements just before it are available to it as lags.
    """

    def __init__(
        self, groups: list[_ChoiceGroup], rows: np.ndarray, slots: np.ndarray, by_slot: np.ndarray
    ) -> None:
        self.rows, self.slots = rows, slots
        self.axis, self.stride, parallel, shared, columns = by_slot[:, slots]
        self._parallel, self._shared = parallel > 0, shared > 0
        self.statement = np.concatenate([g.order.repeat(g.slots.shape[1]) for g in groups])
        within = np.concatenate([np.tile(np.arange(g.slots.shape[1]), len(g.rows)) for g in groups])
        self._order = np.argsort(self.statement, kind="stable")
        self.position = np.empty_like(self._order)
        self.position[self._order] = np.arange(len(rows))
        counts = np.bincount(rows)
        self.first = (counts.cumsum() - counts)[rows]
        self.seen = self.position - within * self._parallel
        in_row = within % columns.astype(int)
        self.reach = np.where(self._parallel, in_row, self.position - self.first)

    def positions_after(self, statements: np.ndarray) -> np.ndarray:
        """Returns the position of the first element after each of some statements."""
        return self.statement[self._order].searchsorted(statements)

    def earlier(self) -> EarlierElements:
        last = self.position * (self.reach > 0)
        return EarlierElements(*map(torch.from_numpy, (self._order, self.first, self.seen, last)))

    def lags(self, residuals: Tensor) -> Tensor:
        """Returns the residuals of the elements just before each element, [n, LAGS]."""
        windows = F.pad(residuals[self._order], (LAGS, 0)).unfold(0, LAGS, 1)
        kept = F.embedding(torch.from_numpy(self.reach.clip(max=LAGS)), _LATEST)
        return windows.index_select(0, torch.from_numpy(self.position)) * kept

    def repeats(self, values: Tensor) -> tuple[np.ndarray, Tensor]:
        """Returns the number and the sum of the earlier elements in the same trace and slot."""
        if not self._shared.any():
            return np.zeros(len(values), np.int64), torch.zeros_like(values)
        keys = self.rows * (self.slots.max() + 1) + self.slots
        order = self._order[np.argsort(keys[self._order], kind="stable")]
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        first = starts.repeat(np.diff(starts, append=len(order)))[rank]
        sums = F.pad(values[order].double().cumsum(0), (1, 0))
        in_turn = torch.from_numpy(self._shared & ~self._parallel)
        return (rank - first) * self._shared, (sums[rank] - sums[first]).float() * in_turn


def interval_of(counts: Tensor, standard: Scaling) -> Tensor:
    """Returns the start and the width of the standard scores that round to some counts, [n, 2]."""
    below = standard(counts - 0.5)
    interval = torch.stack([below, standard(counts + 0.5) - below], 1)
    return interval.nan_to_num(1.0, 1.0, 1.0).clamp(-FAR, FAR).float()


def stored_prior(family: Any, shape: torch.Size) -> Prior | None:
    """Returns the prior of a group from `by_family`, or None if the network can't use it."""
    try:
        return as_prior(family.distribution, len(family), shape)
    except (ts.UnknownFamilyError, ts.NotStackableError):
        return None


def log_priors(batch: ts.Batch) -> Tensor:
    """Returns the log prior density of each trace's choices, [n]. A choice that was stored without
    a prior adds nothing."""
    total = torch.zeros(len(batch), dtype=torch.float64)
    for family in batch.by_family():
        total.index_add_(0, family.rows, _log_prior(family, family.values))
    return total


def _chosen(group: _ChoiceGroup, array: Tensor) -> Tensor:
    """Selects a group's choices from [n, size, ...], and returns one row for each element."""
    return (array if group.chosen.all() else array[group.chosen]).flatten(0, 1)


def fixed_noise(like: Tensor) -> Tensor:
    """Returns the same random numbers each time, so that a batch always scores the same."""
    return torch.rand(like.shape, generator=torch.Generator().manual_seed(0), dtype=like.dtype)


def _log_prior(family: Any, values: Tensor) -> Tensor:
    """Returns the density of choices that come from the prior, or zero where it isn't known."""
    with suppress(ts.UnknownFamilyError, ts.NotStackableError, NotImplementedError):
        if family.family is not None:
            scores = row_sums(log_density(family.distribution, values))
            return scores.double().nan_to_num(0.0, 0.0, 0.0)
    return torch.zeros(len(family), dtype=torch.float64)
