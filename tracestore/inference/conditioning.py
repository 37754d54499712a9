"""Runs the model with its observations given, and weighs each run by their likelihood."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from tracestore.errors import UnstorableError
from tracestore.inference.proposals import NetworkProposal
from tracestore.simulate.densities import like_draws, log_density
from tracestore.simulate.handlers import Handler, Statement, Weighted
from tracestore.trace.values import numeric_tensor

#: Counted for an observation that has no distribution to score it.
NO_LIKELIHOOD = "no likelihood"
MISFIT = "misfit: "


class Conditioning(Handler):
    """A run that makes other observations than the given ones, or makes them in other shapes, can't
    have led to them. It gets a weight of zero.

    Attributes:
        weighted: If false, the network's draws are taken as they are, and nothing is scored.
        counts: The proposal's, NO_LIKELIHOOD, and by MISFIT and a reason, the runs of no weight.
    """

    keeps_outputs = mixes_addresses = True

    def __init__(
        self, observed: Mapping[str, Any], proposal: NetworkProposal | None, weighted: bool
    ) -> None:
        self._exact = {key: _exactly(key, value) for key, value in observed.items()}
        self.observed = {key: numeric_tensor(value) for key, value in observed.items()}
        self._proposal, self.weighted = proposal, weighted
        self.counts = Counter() if proposal is None else proposal.counts

    def begin(self, count: int) -> None:
        self._made = {key: np.zeros(count, bool) for key in self.observed}
        if self._proposal is not None:
            self._proposal.weighted = self.weighted
            self._proposal.begin(count)

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        return None if self._proposal is None else self._proposal.choose(at, prior)

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        return None if self._proposal is None else self._proposal.replace(at, prior, value)

    def observe(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        key, scored = at.key_in(self._exact), self.weighted and hasattr(likelihood, "log_prob")
        own = None if value is None else numeric_tensor(value)
        if self.weighted and not scored:
            self.counts[NO_LIKELIHOOD] += 1
        if key is None:
            if at.name is None and own is not None and scored:  # pyprob's way to fix a datum.
                return own, at.total(log_density(likelihood, own))
            label = at.address if at.is_repeat or at.name is None else at.name
            return self._misfit(at, likelihood, own, f"observed lacks {label!r}")
        self._made[key][slice(None) if at.rows is None else at.rows.numpy()] = True
        given = like_draws(self._exact[key], likelihood if own is None else own)
        if scored:
            shape = likelihood.batch_shape + likelihood.event_shape if own is None else own.shape
            if given.shape != shape[at.rank :]:
                why = f"{key!r} has the shape {list(given.shape)} in observed"
                why += f" and {list(shape[at.rank :])} in the model"
                return self._misfit(at, likelihood, own, why)
        given = given.expand(at.count, *given.shape).clone() if at.rank else given.clone()
        try:
            return given, at.total(log_density(likelihood, given)) if scored else 0.0
        except NotImplementedError:  # A simulator's own family may only sample.
            self.counts[NO_LIKELIHOOD] += 1
            return given, 0.0

    def end(self) -> Any:
        weights: Any = 0.0
        for key, made in self._made.items() if self.weighted else ():
            if not made.all():
                self.counts[f"{MISFIT}the model makes no observation {key!r}"] += int((~made).sum())
                weights = weights + np.where(made, 0, -math.inf)
        return weights

    def _misfit(self, at: Statement, likelihood: Any, own: Any, why: str) -> Weighted | None:
        if not self.weighted:
            return None
        self.counts[MISFIT + why] += at.count
        return likelihood.sample() if own is None else own, -math.inf


def _exactly(key: str, value: Any) -> Tensor:
    """Python's floats keep their precision until the model's dtype is known."""
    try:
        return numeric_tensor(np.asarray(value) if isinstance(value, float | list) else value)
    except (UnstorableError, ValueError) as error:
        raise TypeError(f"the observation {key!r} must be numbers: {error}") from None
