"""Converts Pyro's distributions to the classes that are stored, and back.

Most of them wrap a family of torch, and are stored as that family so that reading needs no Pyro.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import pyro.distributions as pd
import torch
import torch.distributions as td
from pyro.distributions import torch as wrappers
from pyro.distributions.torch_distribution import ExpandedDistribution

from tracestore.trace.distributions.codecs import added_codecs, register_codec
from tracestore.trace.distributions.equivalents import map_parts, recast
from tracestore.trace.distributions.families import Unsqueezed

_WRAPPER_OF: dict[type, type] = {
    family: getattr(wrappers, name) for name, family in vars(td).items() if name in wrappers.__all__
}
_FAMILY_OF: dict[type, type] = {
    **{wrapper: family for family, wrapper in _WRAPPER_OF.items()},
    pd.OrderedLogistic: td.Categorical,  # It only computes its logits differently.
}

_PLAIN = {
    "AsymmetricLaplace": "loc scale asymmetry",
    "BetaBinomial": "concentration1 concentration0 total_count",
    "DirichletMultinomial": "concentration total_count is_sparse",
    "FoldedDistribution": "base_dist",
    "GammaPoisson": "concentration rate",
    "Logistic": "loc scale",
    "MultivariateStudentT": "df loc scale_tril",
    "ProjectedNormal": "concentration",
    "SkewLogistic": "loc scale asymmetry",
    "SoftLaplace": "loc scale",
    "Stable": "stability skew scale loc coords",
}


def equivalent(distribution: Any) -> Any:
    """Returns a Pyro wrapper as the torch family that it wraps, and anything else unchanged."""
    if type(distribution) is pd.InverseGamma:
        return td.InverseGamma(distribution.concentration, distribution.rate, validate_args=False)
    family = _FAMILY_OF.get(type(distribution))
    return recast(distribution, family) if family else distribution


def to_pyro(distribution: Any) -> Any:
    """Converts a stored distribution to Pyro's class, which has `mask` and `to_event`."""
    if not isinstance(distribution, td.Distribution):
        return distribution
    family = _WRAPPER_OF.get(type(distribution), type(distribution))
    wrapped = recast(map_parts(distribution, to_pyro), family)
    if type(wrapped) is pd.Uniform:  # Pyro's constructors would have set these attributes.
        wrapped._unbroadcasted_low, wrapped._unbroadcasted_high = wrapped.low, wrapped.high
    elif type(wrapped) is pd.Poisson:
        wrapped.is_sparse = False
    return wrapped


def _encode_expanded(expanded: Any) -> dict[str, Any]:
    added = len(expanded.batch_shape) - len(expanded.base_dist.batch_shape)
    return {
        "base": Unsqueezed(expanded.base_dist, added),
        "shape": {"of": list(expanded.batch_shape)},
    }


def _decode_expanded(base: Any, shape: dict[str, list[int]]) -> Any:
    leading = base.batch_shape[: len(base.batch_shape) - len(shape["of"])]
    return ExpandedDistribution(base, torch.Size([*leading, *shape["of"]]))


def _encode_inflated(inflated: Any) -> dict[str, Any]:
    # Store whichever of the two was given, which is set first. The other is derived with rounding.
    given = next(name for name in vars(inflated) if name in ("gate", "gate_logits"))
    return {"base_dist": inflated.base_dist, given: getattr(inflated, given)}


def _register(family: type, encode: Any, decode: Callable[..., Any] | None = None) -> None:
    decode = decode or partial(family, validate_args=False)
    register_codec(family, encode, decode, name=f"pyro.{family.__name__}")


_before = added_codecs()
for _name, _fields in _PLAIN.items():
    _register(getattr(pd, _name), _fields.split())
for _family in (
    pd.ZeroInflatedDistribution,
    pd.ZeroInflatedNegativeBinomial,
    pd.ZeroInflatedPoisson,
):
    _register(_family, _encode_inflated, partial(pd.ZeroInflatedDistribution, validate_args=False))
_register(pd.Delta, ["v", "log_density", "event_dim"])
_register(
    pd.MaskedDistribution,
    lambda masked: {"base_dist": masked.base_dist, "mask": masked._mask},
    pd.MaskedDistribution,
)
_register(ExpandedDistribution, _encode_expanded, _decode_expanded)
#: A worker gets these by importing this module, if its model uses Pyro.
CODECS = [codec for codec in added_codecs() if codec not in _before]
