"""Draws controlled choices from distributions that the user gives for their addresses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints

from tracestore.simulate.model.identity import describe_value
from tracestore.simulate.values.densities import (
    declared_support,
    in_support,
    like_draws,
    log_density,
)
from tracestore.simulate.values.handlers import Handler, InflatedPrior, Statement, Weighted
from tracestore.trace.distributions.equivalents import as_distribution, to_stored

#: How many candidates are drawn where the prior may rule some out, and how many numbers at most.
_CANDIDATES, _MOST_NUMBERS = 32, 1 << 22


class Proposals(Handler):
    """Draws the controlled choices at some addresses from given distributions.

    A proposal may reach outside the prior's support, and the model can't be given such a value. So
    several candidates are drawn, and the first that the prior allows is taken. The weight, prior /
    proposal, is multiplied by the share of the candidates that were allowed, which keeps its
    expectation exact. If none is, the model gets a draw of the prior, and the weight is zero.
    """

    def __init__(self, proposals: Mapping[str, Any]) -> None:
        super().__init__()
        self.proposed = {key: as_distribution(proposal) for key, proposal in proposals.items()}
        for key, proposal in self.proposed.items():
            if not isinstance(key, str) or not isinstance(proposal, Distribution):
                raise TypeError(
                    "proposal must map addresses to torch distributions or to posteriors of sbi's "
                    f"NPE, not {key!r} to a {type(proposal).__name__}. To store draws from "
                    "anything else, simulate them yourself and use TraceWriter.add_arrays"
                )

    def options(self) -> dict[str, Any]:
        return {**super().options(), "proposal": describe_value(self.proposed)}

    def doubts(self, counts: Counter[str]) -> list[str]:
        unused = [key for key in self.proposed if not counts[key]]
        return [
            f"the proposal for {key!r} was never used: no choice has that address" for key in unused
        ]

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        if (key := at.key_in(self.proposed)) is None:
            return None
        self.counts[key] += 1
        prior = to_stored(prior)
        shape = torch.Size([*prior.batch_shape, *prior.event_shape])
        proposal, allowed = _expanded(key, self.proposed[key], shape, at.rank), _elementwise(prior)
        support = declared_support(allowed)
        if support and support.is_discrete != proposal.support.is_discrete:
            kind = "discrete" if support.is_discrete else "continuous"
            raise ValueError(f"{key!r} is {kind}, and its proposal must be so too")
        is_unbounded = support in (constraints.real, constraints.real_vector)
        if is_unbounded and not hasattr(allowed, "base_dist"):
            count = 1
        else:
            count = max(min(_CANDIDATES, _MOST_NUMBERS // max(shape.numel(), 1)), 1)
        candidates = like_draws(proposal.sample(torch.Size([count])), prior)
        # Independent elements have candidates of their own, or a wide choice would never fit.
        events = max(len(allowed.event_shape), len(proposal.event_shape))
        inside = _all_of(in_support(allowed, candidates), candidates.ndim - events, candidates)
        first = inside.byte().argmax(0, keepdim=True)
        first = first.reshape(first.shape + (1,) * events).expand(1, *shape)
        value, share = candidates.gather(0, first)[0], inside.double().mean(0)
        log_weight = at.total(log_density(allowed, value).double()) + at.total(share.log())
        log_weight -= at.total(log_density(proposal, value).double())
        if not (found := share > 0).all():
            value = value.where(found.reshape(found.shape + (1,) * events), prior.sample())
        return value, log_weight

    def replace(self, at: Statement, prior: Any, value: Any) -> None:
        if (key := at.key_in(self.proposed)) is not None:
            raise ValueError(f"{key!r} can't have a proposal, since the model draws it itself")


def handler_for(prior_inflation: bool, proposal: Any = None) -> Handler:
    """Returns the handler for the `prior_inflation` and `proposal` of a public function."""
    if not isinstance(prior_inflation, bool):
        raise TypeError(f"prior_inflation must be True or False, not {prior_inflation!r}")
    if proposal is None:
        return InflatedPrior() if prior_inflation else Handler()
    if prior_inflation:
        raise ValueError("give prior_inflation or a proposal, not both")
    if isinstance(proposal, Handler):
        return proposal
    if not isinstance(proposal, Mapping):
        raise TypeError(
            "proposal must be a dict of distributions by address, or network.proposal(observed), "
            f"not a {type(proposal).__name__}"
        )
    return Proposals(proposal)


def _expanded(key: str, proposal: Any, shape: torch.Size, rank: int) -> Any:
    """Expands the proposal for one trace, so that it draws values of the whole `shape`."""
    proposal = _elementwise(proposal)
    own, cut = proposal.batch_shape + proposal.event_shape, len(shape) - len(proposal.event_shape)
    sides = zip(reversed(proposal.batch_shape), reversed(shape[:cut]))
    fits = len(own) <= len(shape) - rank and all(side in (1, other) for side, other in sides)
    if not fits or shape[cut:] != proposal.event_shape:
        raise ValueError(
            f"the proposal for {key!r} draws the shape {list(own)}, and its prior "
            f"{list(shape[rank:])}"
        )
    return proposal if own == shape else proposal.expand(shape[:cut])


def _elementwise(distribution: Any) -> Any:
    """Returns a distribution without any `Independent` around it."""
    while type(distribution) is Independent:
        distribution = distribution.base_dist
    return distribution


def _all_of(inside: Tensor, rank: int, values: Tensor) -> Tensor:
    """Joins the flags of single elements into those of the first `rank` dimensions."""
    if inside.ndim > rank:
        inside = inside.flatten(rank).all(-1)
    return inside.expand(values.shape[:rank])
