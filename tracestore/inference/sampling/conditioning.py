"""Runs the model with its observations given, and weighs each run by their likelihood."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracestore.inference.sampling.given import exactly
from tracestore.inference.sampling.rare_categories import RareCategories
from tracestore.simulate.values.densities import like_draws, log_density
from tracestore.simulate.values.handlers import Handler, Statement, Weighted
from tracestore.trace.values import numeric_tensor

#: The keys under which a handler counts all controlled choices, and those drawn from the prior.
CHOICES, FALLBACKS = "all choices", "all fallbacks"

# The other keys are prefixes, each followed by an address or a reason. `noted` reads them.
#: Choices that a proposal was asked for, that it left to the prior, and that the model drew itself.
ASKED, FROM_PRIOR, SELF_DRAWN = "asked: ", "from the prior: ", "self-drawn: "
#: Observations with a likelihood, without one, and with a value in `observed`.
SCORED, UNSCORED, GIVEN = "scored: ", "unscored: ", "given: "
#: Observations for which the model's own value or the location of its distribution differs between
#: runs, and those whose own value isn't just that location.
VARIES, MOVES, OFF_CENTRE = "varies: ", "moves: ", "off centre: "
#: Covariates that aren't given, and the reasons why runs can't have led to the observations.
LACKING, MISFIT = "lacking: ", "misfit: "


def noted(counts: Counter[str], fact: str) -> list[str]:
    """Returns the addresses or reasons that were counted under a prefix, the commonest first."""
    return [key.removeprefix(fact) for key, _ in counts.most_common() if key.startswith(fact)]


class ObservationRoles(NamedTuple):
    """Says how to treat observations whose `observe` statement is ambiguous. Each field is a set of
    addresses.

    Attributes:
        computed: The model computes the value from its choices, so that value stays and is scored.
        replaced: The model's own value varies, but is only a draw, and the given value replaces it.
        inputs: The value has no likelihood, and needs none, since it doesn't depend on the choices.
    """

    computed: frozenset[str] = frozenset()
    replaced: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()


class Conditioning(Handler):
    """A handler that gives the observations their values, and gets the choices from a proposal.

    A run that makes other observations than the given ones, or makes them in other shapes, can't
    have led to them. It gets a weight of zero.

    Args:
        observed: With None as its value, an observation is missing, and the model draws it.
        weighted: If false, the proposal's draws are taken as they are, and nothing is scored.
    """

    keeps_outputs = decides_uncontrolled = True

    def __init__(
        self,
        observed: Mapping[str, Any],
        proposal: Handler,
        roles: ObservationRoles,
        weighted: bool = True,
    ) -> None:
        given = {key: value for key, value in observed.items() if value is not None}
        self._exact = {key: exactly(key, value) for key, value in given.items()}
        self._missing = observed.keys() - given.keys()
        self.observed = {key: numeric_tensor(value) for key, value in given.items()}
        self._proposal, self._roles, self._weighted = proposal, roles, weighted
        self.counts, self.mixes_addresses = proposal.counts, proposal.mixes_addresses
        self._first: dict[str, Tensor] = {}
        self._unproposed = RareCategories() if weighted else Handler()

    def begin(self, count: int) -> None:
        self._made = {key: np.zeros(count, bool) for key in self.observed}
        self._proposal.begin(count)
        self._unproposed.begin(count)

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        proposed = None
        if at.control or self._proposal.decides_uncontrolled:
            proposed = self._counted(at, ASKED, self._proposal.choose(at, prior))
        return proposed or self._unproposed.choose(at, prior)

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        if not at.control:
            return None
        return self._counted(at, SELF_DRAWN, self._proposal.replace(at, prior, value))

    def pass_observation(self, at: Statement) -> None:
        self._proposal.pass_observation(at)

    def may_compute(self, address: str) -> bool:
        return address not in self._roles.replaced

    def covariate(self, at: Statement, value: Any) -> Weighted | None:
        self.pass_observation(at)
        if (key := self._key(at)) is not None:
            return self._given(at, key, numeric_tensor(value)), 0.0
        if at.key_in(self._missing) is None:
            self._note_change(LACKING, at, numeric_tensor(value))
        return None

    def computed(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        own = numeric_tensor(value)
        if at.address in self._roles.computed:
            self._key(at)
            return own, _score(at, likelihood, own)
        is_open = self._weighted and at.address not in self._roles.replaced
        if is_open and self._note_change(VARIES, at, own):
            if (location := _location(likelihood)) is not None:
                self._note_change(MOVES, at, location)
            is_location = location is not None and torch.equal(location.flatten(), own.flatten())
            if not is_location and own.is_floating_point() and own.frac().any():
                self.counts[OFF_CENTRE + at.address] += 1
        return None

    def observe(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        self.pass_observation(at)
        own = None if value is None else numeric_tensor(value)
        has_likelihood = hasattr(likelihood, "log_prob")
        if at.key_in(self._missing) is not None:
            return (likelihood.sample(), 0.0) if has_likelihood else None
        if has_likelihood and own is not None and (answer := self.computed(at, likelihood, own)):
            return answer
        if at.address in self._roles.computed:  # A trial asks for the model's own value.
            return None
        key, scored = self._key(at), self._weighted and has_likelihood
        if at.address not in self._roles.inputs:
            self.counts[(SCORED if has_likelihood else UNSCORED) + at.address] += 1
        elif own is not None:
            self._note_change(VARIES, at, own)
        if key is None:
            if not scored:
                return None
            if at.name is None and own is not None:  # pyprob's way to fix a datum.
                return own, _score(at, likelihood, own)
            label = at.address if at.is_repeat or at.name is None else at.name
            return self._misfit(at, likelihood, own, f"observed lacks {label!r}")
        given = self._given(at, key, likelihood if own is None else own)
        if not scored:
            return given, 0.0
        shape = _shape_of(likelihood if own is None else own)
        if given.shape[at.rank :] != shape[at.rank :]:
            why = f"{key!r} has the shape {list(given.shape[at.rank :])} in observed"
            return self._misfit(
                at, likelihood, own, f"{why} and {list(shape[at.rank :])} in the model"
            )
        try:
            score = _score(at, likelihood, given)
        except NotImplementedError:  # A simulator's own family may only sample.
            del self.counts[SCORED + at.address]
            self.counts[UNSCORED + at.address] += 1
            return given, 0.0
        return given, score

    def end(self) -> Any:
        weights = self._proposal.end()
        if self._weighted:
            for key, made in self._made.items():
                if not made.all():
                    self.counts[f"{MISFIT}the model makes no observation {key!r}"] += int(
                        (~made).sum()
                    )
                    weights = weights + np.where(made, 0, -math.inf)
        return weights

    def _counted(self, at: Statement, fact: str, answer: Weighted | None) -> Weighted | None:
        self.counts[CHOICES] += at.count
        self.counts[FALLBACKS] += at.count * (answer is None)
        for address in at.addresses:
            self.counts[fact + address] += 1
            if answer is None:
                self.counts[FROM_PRIOR + address] += 1
        return answer

    def _key(self, at: Statement) -> str | None:
        """Returns the key of a statement's given value, and notes that the run has made it."""
        if (key := at.key_in(self._exact)) is not None:
            self._made[key][slice(None) if at.rows is None else at.rows.numpy()] = True
            self.counts[GIVEN + at.address] += 1
        return key

    def _given(self, at: Statement, key: str, like: Any) -> Tensor:
        given = like_draws(self._exact[key], like)
        if not given.ndim and _shape_of(like)[at.rank :] == (1,):  # PPX has no other scalars.
            given = given[None]
        return given.expand(at.count, *given.shape).clone() if at.rank else given.clone()

    def _note_change(self, fact: str, at: Statement, values: Tensor) -> bool:
        """Counts a `fact` if a statement's values differ from its first value. Returns True if they
        differ, or if this is its first value."""
        rows, key = values.detach() if at.rank else values.detach()[None], fact + at.address
        if is_first := key not in self._first:
            self._first[key] = rows[0].clone()
        first = self._first[key]
        if first.shape == rows.shape[1:] and not _same(rows, first).all():
            self.counts[key] += 1
            return True
        return is_first

    def _misfit(self, at: Statement, likelihood: Any, own: Any, why: str) -> Weighted:
        """Counts why a run can't have led to the observations, and gives it no weight."""
        self.counts[MISFIT + why] += at.count
        return likelihood.sample() if own is None else own, -math.inf


def _shape_of(source: Any) -> tuple[int, ...]:
    """Returns the shape of a tensor or of a distribution's draws."""
    if isinstance(source, Tensor):
        return source.shape
    return (*getattr(source, "batch_shape", ()), *getattr(source, "event_shape", ()))


def _same(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _score(at: Statement, likelihood: Any, value: Tensor) -> Any:
    if value.dtype is torch.bool:
        value = like_draws(value, likelihood)
    return at.total(log_density(likelihood, value).double())


def _location(distribution: Any) -> Tensor | None:
    """Returns the location or the mean of a distribution inside any wrappers, if it has one."""
    while not hasattr(distribution, "transforms") and hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    try:
        location = getattr(distribution, "loc", None)
        return torch.as_tensor(distribution.mean if location is None else location)
    except (AttributeError, NotImplementedError):
        return None
