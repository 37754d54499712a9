"""Scores values that a distribution didn't draw itself, and which it may not allow."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.distributions import (
    Categorical,
    Independent,
    TransformedDistribution,
    VonMises,
    constraints,
)


def log_density(distribution: Any, value: torch.Tensor) -> torch.Tensor:
    """`log_prob`, but minus infinity outside the support, where torch raises or extrapolates."""
    inside = in_support(distribution, value)
    if inside.all():
        return distribution.log_prob(value)
    elements = inside.reshape(inside.shape + (1,) * len(distribution.event_shape))
    scores = distribution.log_prob(torch.where(elements, value, distribution.sample()))
    return torch.where(inside, scores, -math.inf)


def in_support(distribution: Any, value: torch.Tensor) -> torch.Tensor:
    """For each event, whether the distribution can draw it, as far as the distribution says."""
    if isinstance(distribution, Independent):
        inside = in_support(distribution.base_dist, value)
        dimensions = distribution.reinterpreted_batch_ndims
        return inside.flatten(-dimensions).all(-1) if inside.ndim and dimensions else inside
    try:
        support = distribution.support
    except (AttributeError, NotImplementedError):
        support = None
    if support is None or constraints.is_dependent(support):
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


def row_sums(scores: torch.Tensor) -> torch.Tensor:
    """Sums over every dimension but the first."""
    return scores.flatten(1).sum(1) if scores.ndim > 1 else scores


def like_draws(value: torch.Tensor, source: Any) -> torch.Tensor:
    """A value in the dtype of a tensor or of a distribution's draws, unless that would round it."""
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
