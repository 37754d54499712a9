"""Converts pyprob's distributions to the stored form of torch's.

A distribution may be a real object, or a `Placeholder` from a pickle. Only attributes are read,
since a placeholder has no methods or properties.
"""

from __future__ import annotations

from typing import Any

import torch

from tracestore.errors import UnknownFamilyError
from tracestore.interop.pyprob.pickles import Array
from tracestore.trace.distributions.codecs import capture_distribution, restore_single
from tracestore.trace.distributions.extra_families import Mixture, ScaledBeta, TruncatedNormal
from tracestore.trace.distributions.families import PLAIN
from tracestore.trace.forms import Form
from tracestore.trace.tensors import restore_array
from tracestore.trace.values import capture_numeric

Captured = tuple[Form, bytes]

#: The stored fields of the families whose fields are all tensors.
_FIELDS = {name: fields.split() for name, fields in PLAIN.items() if name != "LKJCholesky"}
#: The other fields of the families that take `probs` or `logits`.
_PROBS_OR_LOGITS = {"Bernoulli": [], "Categorical": [], "Binomial": ["total_count"]}


def capture(distribution: Any) -> Captured:
    """Returns a distribution's form and bytes. A family that torch lacks keeps only its name."""
    try:
        if distribution.name in _COMPOSED:
            return _COMPOSED[distribution.name](distribution)
        return _capture_torch(distribution._torch_dist)
    except (KeyError, AttributeError, UnknownFamilyError):
        return ("opaque", type(distribution).__name__), b""


def to_torch(distribution: Any) -> Any:
    """Returns a pyprob distribution as a torch one, or unchanged if it has no equivalent."""
    if distribution.name not in _COMPOSED:
        return getattr(distribution, "_torch_dist", None) or distribution
    form, data = capture(distribution)
    if form[0] == "opaque":
        return distribution
    return restore_single(form, data)


def capture_numbers(value: Any) -> Captured:
    """Returns the form and the bytes of a tensor, which may be an `Array` from a pickle."""
    return value if type(value) is Array else capture_numeric(value)


def _capture_torch(inner: Any) -> Captured:
    """Returns the form and the bytes of the torch distribution inside a pyprob one."""
    # Building the torch distribution for its codec would take longer than the rest of an import.
    name, known = type(inner).__name__, getattr(inner, "__dict__", {})
    if name in _PROBS_OR_LOGITS:
        given = "probs" if known["_param"] is known.get("probs") else "logits"
        fields = [given, *_PROBS_OR_LOGITS[name]]
    else:
        fields = _FIELDS[name]
        if name == "LogNormal":
            known = vars(known["base_dist"])
    forms, data = [], b""
    for field in fields:
        form, chunk = capture_numbers(known[field])
        forms.append((field, form))
        data += chunk
    return ("family", name, tuple(forms)), data


def _beta(beta: Any) -> Captured:
    first, second = _tensor(beta._torch_dist._dirichlet.concentration).unbind(-1)
    low, high = _tensor(beta._low), _tensor(beta._high)
    if not low.ndim and not high.ndim and (low.item(), high.item()) == (0, 1):
        return capture_distribution(torch.distributions.Beta(first, second, validate_args=False))
    return capture_distribution(ScaledBeta(first, second, low, high, validate_args=False))


def _truncated_normal(normal: Any) -> Captured:
    loc, scale = _tensor(normal._mean_non_truncated), _tensor(normal._stddev_non_truncated)
    low, high = _tensor(normal._low), _tensor(normal._high)
    return capture_distribution(TruncatedNormal(loc, scale, low, high, validate_args=False))


def _mixture(mixture: Any) -> Captured:
    components = [restore_single(*capture(each)) for each in mixture._distributions]
    return capture_distribution(Mixture(_tensor(mixture._probs), components, validate_args=False))


def _tensor(value: Any) -> torch.Tensor:
    return restore_array(*capture_numbers(value))


#: The converters for the families that aren't just a wrapper around a torch distribution.
_COMPOSED = {"Beta": _beta, "TruncatedNormal": _truncated_normal, "Mixture": _mixture}
