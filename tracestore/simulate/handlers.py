"""Handlers decide where the values of a run come from.

The recorder asks its handler at each statement, for native, Pyro and pyprob models alike. A handler
answers with a value and what that adds to the run's log weight, or with None, which leaves the
statement to the model.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import torch
from torch.distributions import Categorical, Independent, Normal

from tracestore.simulate.drawing import draw

#: A value, and what it adds to the log weight of the run.
Weighted = tuple[torch.Tensor, float]

_WIDENING = 3.0


class Handler:
    """The prior: every value comes from the model's own distributions.

    Attributes:
        observed: The observations that the handler will give, for frameworks that want them before
            the run.
        keeps_outputs: Whether pruning spares the uncontrolled choices and the model's result.
    """

    observed: Mapping[str, torch.Tensor] = MappingProxyType({})
    keeps_outputs = False

    def options(self) -> dict[str, Any]:
        """What a job records of the handler, by the names of `save_dataset`'s arguments."""
        return {"prior_inflation": False}

    def begin(self) -> None:
        """A run starts."""

    def choose(self, address: str, name: str | None, prior: Any) -> Weighted | None:
        """The value of a controlled choice."""
        return None

    def replace(self, address: str, name: str, prior: Any, value: Any) -> Weighted | None:
        """Another value for a controlled choice that the model's own code drew."""
        return None

    def observe(
        self, address: str, name: str | None, likelihood: Any, value: Any
    ) -> Weighted | None:
        """The value of an observation. The model may have passed None for either argument."""
        return None

    def factor(self, log_factor: torch.Tensor) -> float:
        """What a term that the model adds to its own density adds to the log weight."""
        return 0.0


class InflatedPrior(Handler):
    """Draws from wider distributions, so that training also sees the prior's tails."""

    def options(self) -> dict[str, Any]:
        return {"prior_inflation": True}

    def choose(self, address: str, name: str | None, prior: Any) -> Weighted | None:
        if (proposal := inflate(prior)) is None:
            return None
        value = draw(proposal)
        return value, float((prior.log_prob(value) - proposal.log_prob(value)).sum().detach())


def handler_for(prior_inflation: bool) -> Handler:
    """The handler that the arguments of a public function ask for."""
    if not isinstance(prior_inflation, bool):
        raise TypeError(f"prior_inflation must be True or False, not {prior_inflation!r}")
    return InflatedPrior() if prior_inflation else Handler()


def inflate(prior: Any) -> Any | None:
    """The proposal for a prior, or None where the prior is left as it is."""
    if _draws_as(prior, Normal):
        return Normal(prior.loc, prior.scale * _WIDENING, validate_args=False)
    if _draws_as(prior, Categorical):
        # An impossible category stays impossible: the model may have no branch for it.
        return Categorical((prior.probs > 0).to(prior.probs.dtype), validate_args=False)
    if _draws_as(prior, Independent) and (base := inflate(prior.base_dist)) is not None:
        return Independent(base, prior.reinterpreted_batch_ndims, validate_args=False)
    return None


def _draws_as(prior: Any, family: Any) -> bool:
    """A subclass that draws in its own way may have another support."""
    return isinstance(prior, family) and type(prior).sample is family.sample
