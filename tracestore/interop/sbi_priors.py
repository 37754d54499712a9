"""Converts sbi's priors to families that can be read back without sbi.

This module is separate from the `sbi` adapter, and recognizes priors by the names of their classes,
so that storing them works with any release of sbi.
"""

from __future__ import annotations

from typing import Any

from torch.distributions import Independent

from tracestore.interop.sbi_posteriors import EstimatedPosterior
from tracestore.trace.distributions.equivalents import recast
from tracestore.trace.distributions.multiple_independent import MultipleIndependent


def equivalent(prior: Any) -> Any:
    """Returns the stored equivalent of an sbi prior or posterior, or else the object itself."""
    match type(prior).__name__:
        case "BoxUniform":
            return recast(prior, Independent)
        case "MultipleIndependent":
            return MultipleIndependent([_as_one_event(each) for each in prior.dists])
        case "OneDimPriorWrapper":
            return _as_one_event(prior.prior)
        case "PytorchReturnTypeWrapper":
            return prior.prior
        case "DirectPosterior":
            return EstimatedPosterior(prior)
    return prior


def _as_one_event(prior: Any) -> Any:
    """Turns batch dimensions into event ones. sbi gives a scalar prior the batch shape [1]."""
    if not prior.batch_shape:
        return prior
    return Independent(prior, len(prior.batch_shape), validate_args=False)
