"""Corrects plain draws for a prior that has changed since the network was trained."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from tracestore.inference.network.priors import as_prior
from tracestore.inference.sampling.proposals import prior_draws, where_rows
from tracestore.simulate.values.densities import log_density, row_sums
from tracestore.simulate.values.handlers import Handler, Statement, Weighted
from tracestore.trace.distributions.equivalents import to_stored

#: Counted with the address of a choice whose prior reaches beyond that of training.
UNCOVERED = "uncovered: "


class TrainingPriors(Handler):
    """A handler that lets the network draw under the prior that it was trained with, and weights
    the run by the model's prior over that one.

    A draw that the model's prior rules out gets no weight.

    Args:
        priors: The priors that were the same in every trace of training, by address.
    """

    def __init__(self, proposal: Handler, priors: Mapping[str, Any]) -> None:
        self._proposal, self.counts, self._priors = proposal, proposal.counts, priors
        self.mixes_addresses = proposal.mixes_addresses and not priors

    def begin(self, count: int) -> None:
        self._proposal.begin(count)

    def pass_observation(self, at: Statement) -> None:
        self._proposal.pass_observation(at)

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        if (trained := self._trained(at, prior)) is None:
            return _unweighted(self._proposal.choose(at, prior))
        return self._corrected(at, to_stored(prior), trained, self._proposal.choose(at, trained))

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        shape = at.as_rows(value).shape[1:]
        if (trained := self._trained(at, prior, shape)) is None:
            return _unweighted(self._proposal.replace(at, prior, value))
        answer = self._proposal.replace(at, trained, value)
        if prior is None or _shape(at, prior) != shape:
            return _unweighted(answer)
        return self._corrected(at, to_stored(prior), trained, answer)

    def _trained(self, at: Statement, prior: Any, shape: torch.Size | None = None) -> Any:
        """Returns the saved prior with the statement's rows, if it draws the same kind of value."""
        if len(at.addresses) > 1 or (saved := self._priors.get(at.address)) is None:
            return None
        shape = _shape(at, prior) if shape is None else shape
        if saved.batch_shape + saved.event_shape != shape:
            return None
        if prior is not None and (own := as_prior(prior, at.count, shape)) is not None:
            theirs = as_prior(saved, 1, shape)
            if theirs is None or (theirs.kind, theirs.inner) != (own.kind, own.inner):
                return None
        return saved.expand(torch.Size([at.count, *saved.batch_shape])) if at.rank else saved

    def _corrected(
        self, at: Statement, prior: Any, trained: Any, answer: Weighted | None
    ) -> Weighted | None:
        if answer is None:
            return None
        value = at.as_rows(answer[0])
        own = prior_draws(prior, at.count, value.shape[1:])
        if log_density(trained, own).isneginf().any():
            self.counts[UNCOVERED + at.address] += 1
        ratio = row_sums(log_density(prior, value)) - row_sums(log_density(trained, value))
        ratio = ratio.double().nan_to_num(-math.inf, -math.inf, -math.inf)
        ratio = ratio.where(ratio.abs() > 1e-4, 0)
        value = where_rows(ratio.isfinite(), value, own.to(value))
        return (value, ratio) if at.rank else (value[0], ratio.item())


def _shape(at: Statement, prior: Any) -> torch.Size:
    shape = getattr(prior, "batch_shape", ()) + getattr(prior, "event_shape", ())
    return torch.Size(shape[at.rank :])


def _unweighted(answer: Weighted | None) -> Weighted | None:
    """Returns a proposal's answer without its weight, unless that weight is zero."""
    if answer is None:
        return None
    value, log_weight = answer
    if isinstance(log_weight, torch.Tensor):
        return value, log_weight.where(log_weight.isneginf(), 0)
    return value, log_weight if log_weight == -math.inf else 0.0
