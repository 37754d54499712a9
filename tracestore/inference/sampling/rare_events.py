"""Looks for rare events of the prior that explain the data better than any run of a result.

A simulator may take a branch if a uniform number is below 0.0001. No run has such a number, so the
weights look perfect even if the data come from that branch. To find it, some runs are repeated with
one element of one choice moved to a rare value. Such a run *stands out* if its likelihood is so
high that this makes up for the rarity.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Cauchy, Distribution, MixtureSameFamily

import tracestore as ts
from tracestore.inference.network.priors import COUNT, Categories, Numbers, Prior, as_prior
from tracestore.inference.network.supports import without_wrappers
from tracestore.inference.refining.table import centre_and_log_spread, to_coordinates, to_elements
from tracestore.inference.results.checks import Check
from tracestore.inference.sampling.proposals import prior_draws, where_rows
from tracestore.inference.sampling.runner import Runner
from tracestore.loading.batch.batch import joined, reweighted_rows
from tracestore.loading.batch.by_address import AddressBatch
from tracestore.simulate.values.densities import like_draws, log_density, row_sums
from tracestore.simulate.values.handlers import Handler, Statement, Weighted

#: Longer runs aren't searched. Their likelihoods differ too much for one event to stand out.
_MOST_ELEMENTS = 32
#: Each element is moved this many times if that takes at most half as many runs as the result has.
#: With fewer than `_FEWEST_MOVES`, there is no search.
_MOVES, _FEWEST_MOVES = 60, 10
#: This many of the result's runs are repeated to learn their likelihoods.
_SOURCES = 64
#: The *rarity* of a value is its prior density over that of an ordinary draw. It must be in this
#: range. A simulator may not cope with values that even a large dataset wouldn't have.
_RARE, _RAREST = 0.02, 1e-6
#: This many values are tried to find a rare one, over about `_REACH` of the prior's spreads.
_TRIES, _REACH = 16, 4.0
#: A run stands out if its weight exceeds this.
_STANDS_OUT = 0.1
#: The log of the factor by which a run's weight may well differ from the mean weight by chance.
_LUCK = math.log(10)
#: A result may overlook this share of the posterior.
_MOST_OVERLOOKED = 0.03
#: A rare value may make a loop endless. So a run fails after `_SECONDS`, plus `_SLOWER` times as
#: long as repeating the result's runs has taken.
_SECONDS, _SLOWER = 1, 10


class RareEvents(NamedTuple):
    """The runs that stand out, the address of their rare values, and a rough estimate of their
    share of the posterior."""

    runs: ts.Batch
    address: str
    share: float

    def check(self) -> Check:
        cause = f"Rare values of {self.address!r} explain the data better than these runs do"
        advice = "Give it a proposal that favours them, or allow more refining. Avoid control=False"
        name = "share of overlooked rare events"
        return Check.at_most(name, self.share, _MOST_OVERLOOKED, cause, advice)


def find_rare_events(
    result: ts.Batch, runner: Runner, conditioned: Callable[[Handler], Handler], effort: int = 1
) -> RareEvents | None:
    """Returns the rare events that some weighted runs overlook, or None if it finds none.

    Args:
        conditioned: Takes a proposal, and returns a handler that also gives the observations.
        effort: Multiplies the number of runs.
    """
    elements = _most_elements(result)
    moves = min(_MOVES, len(result) // (2 * max(elements, 1)))
    if not 0 < elements <= _MOST_ELEMENTS or moves < _FEWEST_MOVES:
        return None
    start, moves = time.monotonic(), effort * moves
    repeating = conditioned(_Repeating(result))
    repeated = runner.explore(repeating, min(_SOURCES, len(result)))
    if repeated is None or not repeated.batch.log_importance_weights.max().isfinite():
        return None
    sources, seconds = repeated.batch, _SECONDS + _SLOWER * (time.monotonic() - start)

    def with_moved(targets: range) -> list[ts.Batch]:
        """Moves some of the elements. If a run fails, each half of them is tried by itself."""
        handler = conditioned(_MovingOneElement(result, sources, targets))
        if (made := runner.venture(handler, moves * len(targets), seconds, repeating)) is not None:
            return [made.batch]
        if not (half := len(targets) // 2):
            return []
        return with_moved(targets[:half]) + with_moved(targets[half:])

    if not (batches := with_moved(range(elements))):
        return None
    logs = (moved := joined(batches)).log_importance_weights
    if not len(rows := (logs > math.log(_STANDS_OUT)).nonzero()[:, 0]):
        return None
    # The heaviest run doesn't count, since it may have hit a narrow peak by luck.
    log_odds = logs[rows].sort().values[:-1].logsumexp(0) - math.log(moves)
    runs = reweighted_rows(moved, rows.numpy())
    return RareEvents(runs, _rarest_address(runs, sources), float(log_odds.sigmoid()))


def _parts(batch: ts.Batch) -> list[AddressBatch]:
    """Returns the numeric choices of some runs, controlled or not, in groups that stack."""
    groups = [*batch.by_address().values(), *batch.by_address("uncontrolled").values()]
    return [part for group in groups for part in group.parts if isinstance(part.values, Tensor)]


def _most_elements(batch: ts.Batch) -> int:
    """Returns the greatest number of elements that the choices of one of the first runs have."""
    elements = torch.zeros(min(len(batch), _SOURCES), dtype=torch.int64)
    for part in _parts(reweighted_rows(batch, np.arange(len(elements)))):
        elements[part.rows] += part.values[0].numel()
    return int(elements.max())


class _StoredChoice(NamedTuple):
    """The value at one address for each of some runs, and its log prior density. The density is
    NaN for a run that lacks the choice."""

    values: Tensor
    log_prior: Tensor


def _stored_choices(runs: ts.Batch) -> dict[tuple[str, torch.Size], _StoredChoice]:
    """Returns the choices of some runs by address and shape, as far as their priors are known."""
    choices: dict[tuple[str, torch.Size], _StoredChoice] = {}
    for part in _parts(runs):
        with suppress(ts.UnknownFamilyError, ts.NotStackableError, NotImplementedError):
            if not isinstance(prior := part.distribution, Distribution):
                continue
            values = part.values
            log_prior = row_sums(log_density(prior, like_draws(values, prior)))
            zeros = values.new_zeros(len(runs), *values.shape[1:])
            empty = _StoredChoice(zeros, torch.full([len(runs)], math.nan, dtype=torch.float64))
            stored = choices.setdefault((part.address, values.shape[1:]), empty)
            stored.values[part.rows] = values.to(stored.values.dtype)
            stored.log_prior[part.rows] = log_prior.double()
    return choices


def _rarest_address(rare: ts.Batch, ordinary: ts.Batch) -> str:
    """Returns the address whose prior density has fallen most from ordinary runs to rare ones."""
    before, after = _stored_choices(ordinary), _stored_choices(rare)
    falls = {
        key[0]: (before[key].log_prior.nanmedian() - after[key].log_prior.nanmedian()).item()
        for key in before
        if key in after
    }
    return max(falls, key=falls.__getitem__, default="")


class _Repeating(Handler):
    """A handler that repeats the choices of runs which it picks at random by weight.

    A choice is drawn from its prior if the picked run lacks it, or had another prior for it. The
    handler adds nothing to the log weight, which is therefore the log likelihood.
    """

    decides_uncontrolled = True

    def __init__(self, runs: ts.Batch) -> None:
        super().__init__()
        self._weights = runs.log_importance_weights.softmax(0)
        self._stored = _stored_choices(runs)

    def begin(self, count: int) -> None:
        self._sources = torch.multinomial(self._weights, count, replacement=True)
        self._repeats = torch.ones(count, dtype=torch.bool)

    def choose(self, at: Statement, distribution: Any) -> Weighted | None:
        if not isinstance(distribution, Distribution):
            return None
        rows = torch.arange(1) if at.rows is None else at.rows
        shape = (distribution.batch_shape + distribution.event_shape)[at.rank :]
        drawn = prior_draws(distribution, at.count, shape)
        values, log_weights = self._decide(at, distribution, rows, drawn)
        return (values, log_weights) if at.rank else (values[0], log_weights.item())

    def _decide(
        self, at: Statement, distribution: Any, rows: Tensor, drawn: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns the values of some rows and their log weights, given draws from the prior."""
        zeros = torch.zeros(len(rows), dtype=torch.float64)
        if (stored := self._stored.get((at.address, drawn.shape[1:]))) is None:
            return drawn, zeros
        old, log_prior = (each[self._sources[rows]] for each in stored)
        old = where_rows(log_prior.isfinite(), old.to(drawn.dtype), drawn)
        is_unchanged = (
            row_sums(log_density(distribution, like_draws(old, distribution))) - log_prior
        ).abs() < 1e-3
        return where_rows(is_unchanged & self._repeats[rows], old, drawn), zeros


class _MovingOneElement(_Repeating):
    """A handler that moves one random element of a run to a rare value, beyond those of a result.

    Half of the runs repeat the other choices of one of the `sources`, and are measured against the
    best likelihood of those. The rest draw their other choices from the prior, since these may have
    to change too, and are measured against the evidence. A run's weight is its rarity times its
    likelihood, over that measure.

    Args:
        sources: Some of the result's runs, with their likelihoods as their weights.
        targets: The positions, among all the elements of a run, from which one is picked to move.
    """

    def __init__(self, result: ts.Batch, sources: ts.Batch, targets: range) -> None:
        super().__init__(reweighted_rows(sources, np.arange(len(sources))))
        logs, self._targets = result.log_importance_weights, targets
        log_evidence = logs.logsumexp(0).item() - math.log(len(logs))
        self._repeated_measure = sources.log_importance_weights.max().item()
        self._redrawn_measure = log_evidence + _LUCK
        weighty = reweighted_rows(result, np.flatnonzero(logs > log_evidence - _LUCK))
        self._ranges = {
            key: each.values[~each.log_prior.isnan()].aminmax(dim=0)
            for key, each in _stored_choices(weighty).items()
        }

    def begin(self, count: int) -> None:
        super().begin(count)
        self._repeats = torch.rand(count) < 0.5
        #: How many elements each run has yet to make before it reaches its target.
        self._until_target = torch.randint(self._targets.start, self._targets.stop, [count])
        self._has_moved = torch.zeros(count, dtype=torch.bool)

    def end(self) -> np.ndarray:
        measures = np.where(self._repeats, self._repeated_measure, self._redrawn_measure)
        return np.where(self._has_moved, -measures, -math.inf)

    def _decide(
        self, at: Statement, distribution: Any, rows: Tensor, drawn: Tensor
    ) -> tuple[Tensor, Tensor]:
        values, log_weights = super()._decide(at, distribution, rows, drawn)
        index, shape = self._until_target[rows], drawn.shape[1:]
        self._until_target[rows] -= shape.numel()
        is_wanted = (index >= 0) & (index < shape.numel())
        if not is_wanted.any() or (prior := as_prior(distribution, len(rows), shape)) is None:
            return values, log_weights
        empty_range = math.inf, -math.inf
        low, high = self._ranges.get((at.address, shape), empty_range)
        is_target, elements = torch.arange(prior.size) == index[:, None], prior.to_elements(values)
        ordinary = _log_density(prior, prior.to_elements(drawn).where(is_target, elements))
        for _ in range(_TRIES):
            moved = _scattered(distribution, prior, drawn).where(is_target, elements)
            new, log_rarity = prior.to_value(moved), _log_density(prior, moved) - ordinary
            is_beyond = row_sums((new != values) & ((new < low) | (new > high))) > 0
            is_rare = (log_rarity < math.log(_RARE)) & (log_rarity > math.log(_RAREST))
            is_taken = is_wanted & is_beyond & is_rare
            values = where_rows(is_taken, new.to(values.dtype), values)
            log_weights = log_rarity.where(is_taken, log_weights)
            self._has_moved[rows] |= is_taken
            if not (is_wanted := is_wanted & ~is_taken).any():
                break
        return values, log_weights


def _scattered(distribution: Any, prior: Prior, like: Tensor) -> Tensor:
    """Returns the elements of values that are spread far more widely than a distribution's draws.
    `prior` is that distribution, and `like` has the shape of the values."""
    if isinstance(prior, Categories):
        return torch.randint(prior.probs.shape[2], prior.probs.shape[:2]).double()
    assert isinstance(prior, Numbers)
    if isinstance(base := without_wrappers(distribution), MixtureSameFamily):
        evenly = Categorical(torch.ones_like(base.mixture_distribution.probs))
        wider = MixtureSameFamily(evenly, base.component_distribution, False)
        return prior.to_elements(prior_draws(wider, len(like), like.shape[1:]))
    centre, log_spread = centre_and_log_spread(prior)
    elements = to_elements(prior, Cauchy(centre, _REACH * log_spread.exp(), False).sample())
    return elements.round() if prior.kind == COUNT else elements


def _log_density(prior: Prior, elements: Tensor) -> Tensor:
    """Returns the log prior density of each choice, in coordinates that have no bounds."""
    if not isinstance(prior, Numbers):
        return prior.log_prob(elements)
    return prior.log_prob(elements) - to_coordinates(prior, elements)[1].sum(1)
