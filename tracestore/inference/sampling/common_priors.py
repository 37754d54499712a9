"""Draws from the network under the commonest priors, for a single run. It uses Python's floats,
which is far quicker than `as_prior`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Normal, Uniform

from tracestore.inference.network.heads import LOG_ROOT_TWO_PI
from tracestore.inference.network.priors import CATEGORY, REAL
from tracestore.inference.network.supports import without_wrappers
from tracestore.inference.sampling.scalars import ScalarSteps, Standard

#: The kinds of the families that `draw_common` takes.
COMMON_KINDS = {Normal: REAL, Uniform: REAL, Categorical: CATEGORY}


def common_base(distribution: Any) -> Any | None:
    """Returns the distribution inside any wrappers, if `draw_common` takes it."""
    if type(distribution) in COMMON_KINDS:
        return distribution
    base = without_wrappers(distribution)
    is_whole = type(base) in COMMON_KINDS and (
        base.batch_shape == distribution.batch_shape + distribution.event_shape
    )
    return base if is_whole else None


def draw_common(
    steps: ScalarSteps, choice: int, base: Any, even_share: float
) -> tuple[Tensor, float]:
    """Returns a value, and the log of its density under the network over that under the prior."""
    if type(base) is Categorical:
        priors = base.probs.reshape(-1, base.probs.shape[-1]).tolist()
        indices, log_prob = steps.categories(choice, priors, even_share)
        log_prior = sum(math.log(prior[index]) for prior, index in zip(priors, indices))
        return _shaped(indices, torch.int64, base.batch_shape), log_prob - log_prior
    if type(base) is Uniform:
        bounds, dtype = list(zip(_floats(base.low), _floats(base.high))), base.low.dtype
        standards = [Standard((low + high) / 2, (high - low) / 12**0.5) for low, high in bounds]
        values, log_prob = steps.numbers(choice, standards, bounds)
        log_prior = -sum(math.log(high - low) for low, high in bounds)
    else:
        standards = list(map(Standard, _floats(base.loc), _floats(base.scale)))
        dtype = base.loc.dtype
        values, log_prob = steps.numbers(choice, standards, None)
        terms = (0.5 * s.scaled(v) ** 2 + math.log(s.unit) for s, v in zip(standards, values))
        log_prior = -sum(terms) - len(values) * LOG_ROOT_TWO_PI
    return _shaped(values, dtype, base.batch_shape), log_prob - log_prior


def _floats(parameter: Tensor) -> list[float]:
    return parameter.flatten().tolist() if parameter.ndim else [parameter.item()]


def _shaped(numbers: list[Any], dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if not shape:
        return torch.scalar_tensor(numbers[0], dtype=dtype)
    return torch.tensor(numbers, dtype=dtype).view(shape)
