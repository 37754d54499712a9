"""Draws from a network while the model runs, one choice at a time.

Where runs are weighted, a small share of the draws comes from the prior instead, or for a category
evenly from the possible ones. That bounds the weights, and reaches what the network overlooks. The
share is that of a whole run, so long traces lose no more to it than short ones.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from tracestore.inference.network.blueprint import Choice
from tracestore.inference.network.core import Core
from tracestore.inference.network.observations import ScaledObservations
from tracestore.inference.network.priors import (
    CATEGORY,
    COUNT,
    REAL,
    Numbers,
    Prior,
    as_prior,
)
from tracestore.inference.network.record import TrainingRecord
from tracestore.inference.sampling.builds import rebuilding_hint
from tracestore.inference.sampling.common_priors import COMMON_KINDS, common_base, draw_common
from tracestore.inference.sampling.given import Given
from tracestore.inference.sampling.history import History, Rows
from tracestore.inference.sampling.scalars import ScalarSteps
from tracestore.inference.sampling.steps import ChoiceStep, Fixed
from tracestore.simulate.values.densities import in_float64, like_draws, log_density, row_sums
from tracestore.simulate.values.handlers import Handler, Statement, Weighted
from tracestore.trace.distributions.equivalents import to_stored

#: About this share of the weighted runs has a draw that doesn't come from the network.
DEFENSIVE_SHARE = 0.01
#: The layers take about this many rows at a time, which bounds the memory and suits the cache.
_STEP_ROWS = 10_000
#: Without a likelihood, a length that varies may lie this factor outside the range of training.
_LENGTH_MARGIN = 1.25


class _Plan(NamedTuple):
    """Holds a statement's prior, and a mask of the rows that the network draws for each choice."""

    prior: Prior
    rows: dict[int, np.ndarray]


class NetworkProposal(Handler):
    """A handler that draws each choice from a network, given some observations.

    Args:
        core: A copy of the network from `Core.frozen`.
        batched: Whether each observation has a first dimension that counts several sets. Each set
            then gets an equal share of the runs.

    Attributes:
        followed: The entries of `Given.steps` whose observations tell choices their places.
        weighted: If false, nothing will use the weights. All draws are then the network's, and
            values that the model drew itself are replaced too.
        counts: How many statements had a "known" address.
    """

    mixes_addresses = weighted = True

    def __init__(self, core: Core, observed: Mapping[str, Any], batched: bool = False) -> None:
        super().__init__()
        self.core, self._given = core, Given(core, observed, batched)
        self._scalars = ScalarSteps(self.core, self._given)
        axes = {each.axis for each in core.blueprint.choices if each.stride is None}
        self.followed = {a: step for a, step in self._given.steps.items() if step[0] in axes}
        self._common: dict[tuple[int, str, int], bool] = {}

    @property
    def scaled_observations(self) -> ScaledObservations:
        """The given observations, as the network reads them."""
        return self._given.observed

    def options(self) -> dict[str, Any]:
        digest = xxhash.xxh3_64(self.core.layout_digest().encode())
        tensors = [*self.core.state_dict().items(), *self._given.values.items()]
        for name, tensor in sorted(tensors, key=lambda each: each[0]):
            digest.update(name.encode(errors="replace"))
            widest = torch.promote_types(tensor.dtype, torch.float64)
            digest.update(tensor.to(widest).numpy().tobytes())
        return {**super().options(), "proposal": f"network {digest.hexdigest()}"}

    def doubts(self, counts: Counter[str]) -> list[str]:
        foreign = "the network knows none of the model's choices; is it from another model?"
        return [] if counts["known"] else [foreign + rebuilding_hint(self.core)]

    def require_trained_lengths(self) -> None:
        """Raises unless plain draws can be trusted for observations of these lengths.

        A choice on an axis sees only its surroundings. Any other has learned how much a certain
        number of observations says about it, and is too sure or unsure for another number.
        """
        choices = self.core.blueprint.choices
        if any(choice.axis is None and choice.kinds for choice in choices):
            for difference in self._untrained_lengths():
                raise ValueError(
                    f"{difference}. Without a likelihood nothing corrects for that; make and train "
                    "the network on simulations that include this length"
                )

    def require_trained_gaps(self) -> None:
        """Raises if an observation is missing that never was in training."""
        for key in self._given.untrained_gaps:
            raise ValueError(
                f"the observation {key!r} is missing, and the network wasn't trained with such "
                "gaps. Without a likelihood nothing corrects for that; train on simulations that "
                "leave it out at random"
            )

    def unusualness(self, record: TrainingRecord) -> Tensor:
        """Returns how unusual each set of observations is, compared with those of training. It is
        zero for observations of other lengths, which can't be compared."""
        return record.unusualness(self._given.observed) * (not self._untrained_lengths())

    def _untrained_lengths(self) -> list[str]:
        """Describes each axis whose length is outside the range of training."""
        blueprint, differences = self.core.blueprint, []
        for axis, places in zip(blueprint.axes, self._given.observed.axes):
            margin = _LENGTH_MARGIN if axis.shortest < axis.longest else 1
            length = places.lengths[0]
            lead = blueprint.observations[axis.observations[0]]
            fits = axis.shortest // margin <= length <= math.ceil(axis.longest * margin)
            if not fits and (length or lead.required):
                seen = " to ".join(map(str, sorted({axis.shortest, axis.longest})))
                differences.append(
                    f"{lead.label!r} has a length of {length}, and the network was made for {seen}"
                )
        return differences

    def begin(self, count: int) -> None:
        sizes = self.core.layers.message_size, len(self.core.blueprint.axes), self._given.count
        self._history = History(count, *sizes)
        self._scalars.begin(self._history)
        self._elements = 0

    def pass_observation(self, at: Statement) -> None:
        if (step := self.followed.get(at.address)) is not None:
            self._history.observe(self._runs_of(at, slice(None)), *step)

    def observe(self, at: Statement, likelihood: Any, value: Any) -> None:
        self.pass_observation(at)

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        shape = torch.Size(getattr(prior, "batch_shape", ()) + getattr(prior, "event_shape", ()))
        shape = shape[at.rank :]
        share = self._share(shape.numel())
        from_prior = torch.rand(at.count) < share if at.rank else _uniform() < share
        if not at.rank and not from_prior and (base := common_base(prior)) is not None:
            number, kind = self.core.addresses[at.address].choice, COMMON_KINDS[type(base)]
            if self._is_common(number, kind, shape.numel()):
                value, log_ratio = draw_common(self._scalars, number, base, share / shape.numel())
                self.counts["known"] += 1
                return value, -log_ratio if kind == CATEGORY else _log_weight(log_ratio, share)
        return self._propose(at, prior, shape, share, torch.as_tensor(from_prior).view(-1))

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        """Answers a choice whose value the model supplied.

        With weights, the model's own value stays, because the model may have used it already.
        """
        own = at.as_rows(value)
        if not self.weighted:
            none = torch.zeros(at.count, dtype=torch.bool)
            answer = self._propose(at, prior, own.shape[1:], 0.0, none)
            return answer and (like_draws(answer[0], own), answer[1])
        shape = own.shape[1:]
        if (plan := self._plan(at, as_prior(prior, at.count, shape), shape)) is not None:
            every = torch.ones(at.count, dtype=torch.bool)
            self._draw(at, plan, Fixed(plan.prior.to_elements(own), every), 0.0)
        return None

    def _share(self, size: int) -> float:
        """Returns the probability with which a value of this size is drawn from the prior."""
        if not self.weighted:
            return 0.0
        self._elements += size
        return DEFENSIVE_SHARE * size / max(self.core.blueprint.length, self._elements)

    def _is_common(self, number: int, kind: str, size: int) -> bool:
        """Returns whether `draw_common` can draw a choice with such a prior."""
        if (common := self._common.get((number, kind, size))) is None:
            choice = self.core.blueprint.choices[number]
            common = bool(self.core.read_choices.serves(number, kind, size))
            common = common and not choice.stand_in and not choice.parallel
            self._common[number, kind, size] = common
        return common

    def _plan(self, at: Statement, own: Prior | None, shape: torch.Size) -> _Plan | None:
        """Decides which rows the network draws, and relative to which prior."""
        core, reader = self.core, self.core.read_choices
        numbers = np.array([core.addresses[address].choice for address in at.addresses])
        which = np.zeros(at.count, np.int64) if at.which is None else at.which.numpy()
        stand_ins = reader.stand_ins[numbers]
        kind, prior = max(stand_ins.tolist()), own
        if kind and shape.numel():
            slots = reader.slots_of(np.where(stand_ins == kind, numbers, 0), shape.numel())
            prior = core.slots.stand_in(kind, shape, torch.from_numpy(slots[which]))
        if prior is None:
            return None
        served = numbers[reader.serves(numbers, prior.kind, prior.size) & (stand_ins == kind)]
        rows = {
            number: numbers[which] == number
            for number in sorted(set(served.tolist()))
            if not _splits_blocks(core.blueprint.choices[number], prior)
        }
        self.counts["known"] += bool(rows)
        return _Plan(prior, rows) if rows else None

    def _propose(
        self, at: Statement, distribution: Any, shape: torch.Size, share: float, from_prior: Tensor
    ) -> Weighted | None:
        """Draws a choice. `from_prior` says which rows make up the prior's `share`."""
        own = as_prior(distribution, at.count, shape)
        plan = self._plan(at, own, shape)
        if plan is None or (self.weighted and not _comparable(plan.prior, own)):
            return None
        prior, fixed = plan.prior, None
        served = torch.from_numpy(reduce(np.logical_or, plan.rows.values()))
        if distribution is None and not served.all():
            raise ValueError(f"only some rows of {at.name!r} can be proposed; leave out vectorize")
        if prior.kind == CATEGORY:
            even_share, share, from_prior = share / prior.size, 0.0, ~served
        else:
            even_share, from_prior = 0.0, from_prior | ~served
        if from_prior.any():
            drawn = prior_draws(distribution, at.count, shape)
            fixed = Fixed(prior.to_elements(drawn), from_prior)

        elements, log_prob = self._draw(at, plan, fixed, even_share)
        if prior is own:
            value, log_prior = prior.to_value(elements), prior.log_prob(elements)
        else:
            value, log_prior = _from_stand_in(prior, elements, distribution, own, self.weighted)
        ratio = np.logaddexp((log_prob - log_prior).numpy() + math.log1p(-share), _log(share))
        log_weight = torch.from_numpy(-ratio).where(served, 0)
        possible = (log_weight.isfinite() & row_sums(value * 0).isfinite()) | from_prior
        if fixed is not None:
            value = where_rows(from_prior, drawn, value)
        if not possible.all() and distribution is not None:
            # An impossible value has no weight, and the model gets one that it can run with.
            value = where_rows(possible, value, prior_draws(distribution, at.count, shape))
            log_weight = log_weight.where(possible, -math.inf)
        log_weight = log_weight.nan_to_num(-math.inf, -math.inf, -math.inf)
        return (value, log_weight) if at.rank else (value[0], log_weight.item())

    def _draw(
        self, at: Statement, plan: _Plan, fixed: Fixed | None, even_share: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the elements of the rows that the network serves, and their log densities."""
        core, prior = self.core, plan.prior
        if not at.rank and fixed is None and prior.kind != COUNT:
            [number] = plan.rows
            if not core.blueprint.choices[number].parallel:
                return self._scalars.draw(number, prior, even_share)
        elements = torch.zeros(at.count, prior.size, dtype=torch.float64)
        log_prob = elements.new_zeros(at.count)
        for number, own in plan.rows.items():
            choice = core.blueprint.choices[number]
            step = max(_STEP_ROWS // (prior.size // choice.slots if choice.parallel else 1), 1)
            for among in _in_parts(own, step):
                rows = self._runs_of(at, among)
                drawing = ChoiceStep(
                    core, self._given, self._history, rows, among, number, even_share
                )
                elements[among], log_prob[among] = drawing.draw(prior, fixed, self.weighted)
        return elements, log_prob

    def _runs_of(self, at: Statement, among: Rows) -> Rows:
        """Returns where some of a statement's rows are in the history."""
        if at.rows is None or at.count == len(self._history.last):
            return among
        return at.rows.numpy()[among]

    def __repr__(self) -> str:
        return f"<proposal of a {self.options()['proposal']}>"


def _in_parts(mask: np.ndarray, size: int) -> list[Rows]:
    """Returns the rows of a mask, at most `size` at a time."""
    if mask.all():
        return [slice(start, start + size) for start in range(0, len(mask), size)]
    rows = np.flatnonzero(mask)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _splits_blocks(choice: Choice, prior: Prior) -> bool:
    """Returns whether drawing a choice's rows in parallel would separate correlated elements."""
    if not choice.parallel or not isinstance(prior, Numbers) or prior.coupling is None:
        return False
    return choice.slots % prior.coupling.shape[-1] > 0


def _comparable(prior: Prior, own: Prior | None) -> bool:
    """Returns whether two priors have densities on the same space, so that their ratio is a weight.
    A simplex and a box that contains it don't."""
    if prior is own or own is None:
        return prior is own
    return own.inner == prior.inner and (own.kind == REAL) == (prior.kind == REAL)


def _from_stand_in(
    prior: Any, elements: Tensor, distribution: Any, own: Prior | None, weighted: bool
) -> tuple[Tensor, Tensor]:
    """Returns the values of elements that were drawn relative to a `FittedPrior`, and their log
    density under the model's own prior, if it has one."""
    value = prior.to_value(elements if weighted else elements.clamp(*prior.range))
    if own is None or not _comparable(prior, own):
        return value, torch.zeros(len(value), dtype=torch.float64)
    log_prior = row_sums(log_density(in_float64(to_stored(distribution)), value))
    return value.to(own.dtype), log_prior


def prior_draws(distribution: Any, count: int, shape: torch.Size) -> Tensor:
    """Returns [count, *shape] draws of a statement's distribution."""
    whole = torch.Size([count, *shape])
    if (distribution.batch_shape + distribution.event_shape).numel() < whole.numel():
        distribution = distribution.expand(whole[: len(whole) - len(distribution.event_shape)])
    return distribution.sample().reshape(whole)


def where_rows(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Takes the rows of `chosen` where a mask over the rows is true, and else those of `other`."""
    return chosen.where(rows.view(-1, *[1] * (chosen.ndim - 1)), other)


def _log_weight(log_ratio: float, share: float) -> float:
    """Returns the log of the prior's density over that of the network's mixture with it."""
    return -float(np.logaddexp(log_ratio + math.log1p(-share), _log(share)))


def _log(share: float) -> float:
    return math.log(share) if share else -math.inf


def _uniform() -> float:
    return torch.rand((), dtype=torch.float64).item()
