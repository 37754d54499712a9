"""Scores values that a distribution didn't draw itself, and which it may not allow."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.distributions import (
    Binomial,
    Categorical,
    Cauchy,
    Distribution,
    Gamma,
    Independent,
    Laplace,
    MixtureSameFamily,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
    TransformedDistribution,
    VonMises,
    constraints,
)

from tracestore.trace.distributions.equivalents import map_parts, recast

#: The parameters that torch passes to `lgamma`, and the size from which float32 loses the result.
_COUNTED, _LARGE = ("total_count", "rate", "concentration", "concentration1", "df"), 1000
#: The `log_prob` of these families broadcasts their parameters against the value.
_ELEMENTWISE = (Binomial, Cauchy, Gamma, Laplace, NegativeBinomial, Normal, Poisson, StudentT)
#: For fewer elements, looking for repeated parameters takes more time than it saves.
_MANY_ELEMENTS = 10_000


def log_density(distribution: Any, value: torch.Tensor) -> torch.Tensor:
    """Returns `log_prob`, but minus infinity outside the support, where torch raises or
    extrapolates. Large counts are scored in float64."""
    if type(distribution) is Independent:
        scores = log_density(distribution.base_dist, value)
        dimensions = distribution.reinterpreted_batch_ndims
        return scores.flatten(-dimensions).sum(-1) if dimensions else scores
    if isinstance(distribution, MixtureSameFamily):
        each = value.unsqueeze(-1 - len(distribution.event_shape))
        scores = log_density(distribution.component_distribution, each)
        return (scores + distribution.mixture_distribution.logits).logsumexp(-1)
    if _has_large_counts(distribution, value):
        scores = _masked_log_prob(in_float64(distribution), value.double())
        return scores.to(torch.result_type(value, 1.0))
    return _masked_log_prob(distribution, value)


def _masked_log_prob(distribution: Any, value: torch.Tensor) -> torch.Tensor:
    inside = in_support(distribution, value)
    if inside.all():
        return _without_repeats(distribution, value).log_prob(value)
    elements = inside.reshape(inside.shape + (1,) * len(distribution.event_shape))
    scores = distribution.log_prob(torch.where(elements, value, distribution.sample()))
    return torch.where(inside, scores, -math.inf)


def _without_repeats(distribution: Any, value: torch.Tensor) -> Any:
    """Returns a distribution that gives a value the same scores, with one entry in place of those
    that broadcasting has repeated in a parameter. Its logarithm, say, is then taken only once."""
    if type(distribution) not in _ELEMENTWISE or value.numel() < _MANY_ELEMENTS:
        return distribution
    if value.shape != distribution.batch_shape:
        return distribution
    fields = {
        name: field[tuple(slice(None) if stride else slice(1) for stride in field.stride())]
        for name, field in vars(distribution).items()
        if isinstance(field, torch.Tensor)
    }
    return recast(distribution, type(distribution), **fields)


def _has_large_counts(distribution: Any, value: torch.Tensor) -> bool:
    """Says whether the density is a small difference of huge terms, which float32 would lose."""
    if not isinstance(distribution, Distribution):
        return False
    parameters = [getattr(distribution, name, None) for name in _COUNTED]
    sizes = [each for each in parameters if isinstance(each, torch.Tensor | int | float)]
    return bool(sizes) and any((torch.as_tensor(each) > _LARGE).any() for each in (*sizes, value))


def in_support(distribution: Any, value: torch.Tensor) -> torch.Tensor:
    """Returns, for each event, whether the distribution declares that it can draw it."""
    if isinstance(distribution, MixtureSameFamily):  # It declares what all its components share.
        each = value.unsqueeze(-1 - len(distribution.event_shape))
        inside = in_support(distribution.component_distribution, each)
        return inside.any(-1) if inside.ndim else inside
    if isinstance(distribution, Independent):
        inside = in_support(distribution.base_dist, value)
        dimensions = distribution.reinterpreted_batch_ndims
        return inside.flatten(-dimensions).all(-1) if inside.ndim and dimensions else inside
    if (support := declared_support(distribution)) is None:
        return torch.tensor(True)
    inside = support.check(value)
    if isinstance(distribution, VonMises):  # It declares the real line, and repeats along it.
        return inside & (value.abs() <= math.pi)
    if type(distribution) is TransformedDistribution:  # It declares its last transform's range.
        for transform in reversed(distribution.transforms):
            value = transform.inv(value)
        base = in_support(distribution.base_dist, value)
        return inside & (base.flatten(inside.ndim).all(-1) if base.ndim > inside.ndim else base)
    return inside


def declared_support(distribution: Any) -> Any:
    """Returns a distribution's support, or None if it declares none that can be checked."""
    try:
        support = distribution.support
    except (AttributeError, NotImplementedError):
        return None
    return None if constraints.is_dependent(support) else support


def in_float64(distribution: Any) -> Any:
    """Returns a copy of a distribution whose parameters are in float64."""
    if type(distribution).__name__ == "GeneralizedPareto":  # Its log_prob would raise.
        return distribution
    fields = {
        name: field.double()
        for name, field in vars(distribution).items()
        if isinstance(field, torch.Tensor) and field.is_floating_point()
    }
    return map_parts(recast(distribution, type(distribution), **fields), in_float64)


def row_sums(scores: torch.Tensor) -> torch.Tensor:
    """Sums over every dimension but the first."""
    return scores.flatten(1).sum(1) if scores.ndim > 1 else scores


def like_draws(value: torch.Tensor, source: Any) -> torch.Tensor:
    """Casts a value to the dtype of a tensor or of a distribution's draws.

    It is left as it is if the cast would round it to a whole number, or drop an imaginary part.
    """
    while hasattr(source, "base_dist"):
        source = source.base_dist
    if isinstance(source, torch.Tensor):
        dtype = source.dtype
    elif isinstance(source, Categorical):
        dtype = torch.int64
    else:
        fields = getattr(source, "__dict__", {}).values()
        floats = (each for each in fields if isinstance(each, torch.Tensor))
        dtype = next(
            (each.dtype for each in floats if each.is_floating_point()), torch.get_default_dtype()
        )
    if value.is_complex() and not dtype.is_complex:
        return value
    cast = value.to(dtype)
    return cast if dtype.is_floating_point or dtype.is_complex or (cast == value).all() else value
