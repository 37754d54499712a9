"""Prior inflation: draw from a wider proposal, so that training also sees the prior's tails."""

from __future__ import annotations

from typing import Any

from torch.distributions import Categorical, Independent, Normal

_WIDENING = 3.0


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
