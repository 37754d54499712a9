"""Defines the record of a check, and the checks that need only a result's weights."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

#: A result needs this effective sample size, or this share of its runs if that is less.
_LEAST_SIZE, _LEAST_SHARE = 100, 0.4
#: A choice that only some runs make needs this effective sample size, or this share of all the
#: runs if that is less.
_LEAST_SIZE_OF_CHOICE, _LEAST_SHARE_OF_CHOICE = 50, 0.05
#: Above this Pareto k, averages converge too slowly to trust (Vehtari et al., arXiv 1507.02646).
_MOST_PARETO_K = 0.7
#: The shape of the tail doesn't matter while its heaviest run has less than this share of the
#: weight, or less than this many times the mean.
_HEAVY_SHARE, _HEAVY_FACTOR = 0.03, 10
_MOST_EVIDENCE_ERROR = 0.15
_MORE = (
    "Ask for more runs, allow more with refine=, or train a network on more simulations. A choice "
    "with control=False is never proposed"
)


@dataclass(frozen=True)
class Check:
    """Records one check of a result.

    Attributes:
        name: What was measured.
        figure, limit: The measurement, and the value at which the check begins to fail.
        cause: What it means if the check fails.
        advice: What to try then.
    """

    name: str
    figure: float
    limit: float
    passed: bool
    cause: str
    advice: str

    @classmethod
    def at_most(cls, name: str, figure: Any, limit: float, cause: str, advice: str) -> Check:
        """Returns a check that passes if the figure doesn't exceed the limit."""
        return cls(name, float(figure), float(limit), bool(figure <= limit), cause, advice)

    @classmethod
    def at_least(cls, name: str, figure: Any, limit: float, cause: str, advice: str) -> Check:
        """Returns a check that passes if the figure reaches the limit."""
        return cls(name, float(figure), float(limit), bool(figure >= limit), cause, advice)

    def __str__(self) -> str:
        measured = f"{self.name}: {self.figure:.3g}, with a limit of {self.limit:.3g}."
        return measured if self.passed else f"{measured} {self.cause}. {self.advice}."


def effective_size(log_weights: Tensor) -> float:
    """Returns how many independent draws some weighted runs are worth."""
    size = float(1 / log_weights.softmax(0).square().sum())
    return size if math.isfinite(size) else 0.0


def pareto_k(log_weights: Tensor) -> float:
    """Returns the shape of a generalized Pareto distribution that is fitted to the largest weights,
    by the estimator of Zhang and Stephens (2009). It is NaN if they are too few or all alike."""
    count = int(min(len(log_weights) / 5, 3 * math.sqrt(len(log_weights))))
    largest = (log_weights - log_weights.max()).topk(min(count + 1, len(log_weights))).values.exp()
    excess = (largest[:-1] - largest[-1]).flip(0)
    if count < 5 or not excess[-1] > 1e-6:
        return math.nan
    points = 30 + int(math.sqrt(count))
    steps = 1 - (points / (torch.arange(points, dtype=torch.float64) + 0.5)).sqrt()
    quartile = excess[int(count / 4 + 0.5) - 1].clamp(min=1e-100)
    rates = 1 / excess[-1] + steps / (3 * quartile)
    shapes = (-rates[:, None] * excess).log1p().mean(1)
    fits = count * ((-rates / shapes).log() - shapes - 1)
    rate = fits.nan_to_num(-math.inf).softmax(0) @ rates
    shape = float((-rate * excess).log1p().mean())
    return (count * shape + 5) / (count + 10)  # A weak prior pulls it towards a half.


def log_evidence_error(log_weights: Tensor) -> float:
    """Returns the standard error of the log of the mean weight."""
    return math.sqrt(max(1 / effective_size(log_weights) - 1 / len(log_weights), 0))


def check_weights(log_weights: Tensor, has_evidence: bool) -> list[Check]:
    """Returns the checks of some runs' weights, at least one of which is above zero."""
    runs, size = len(log_weights), effective_size(log_weights)
    least = min(_LEAST_SIZE, _LEAST_SHARE * runs)
    cause = f"The {runs:,} runs are worth too few independent draws"
    checks = [Check.at_least("effective sample size", size, least, cause, _MORE)]

    shape, heaviest = pareto_k(log_weights), float(log_weights.softmax(0).max())
    matters = heaviest > max(_HEAVY_SHARE, _HEAVY_FACTOR / runs)
    limit = _MOST_PARETO_K if matters else math.inf
    cause = "The weights have a heavy tail, so the proposal is narrower than the posterior"
    checks.append(Check("Pareto k", shape, limit, not shape > limit, cause, _MORE))
    if has_evidence:
        error = log_evidence_error(log_weights)
        limit = max(_MOST_EVIDENCE_ERROR, 1.5 / math.sqrt(runs))
        cause = "The mean weight is too uncertain"
        checks.append(Check.at_most("error of the log evidence", error, limit, cause, _MORE))
    return checks


def least_size_of_choice(runs: int) -> float:
    """Returns the effective size that a choice needs if only some of the runs make it."""
    return min(_LEAST_SIZE_OF_CHOICE, _LEAST_SHARE_OF_CHOICE * runs)


def check_choice(key: str, log_weights: Tensor, has_key: Tensor) -> Check:
    """Returns the check of a choice or tag that only some of the runs have."""
    size = effective_size(log_weights.where(has_key, -math.inf))
    least = least_size_of_choice(len(log_weights))
    cause = f"Only {int(has_key.sum()):,} of the {len(has_key):,} runs have {key!r}"
    advice = "Ask for more runs, or pass a proposal that takes its branch more often"
    return Check.at_least(f"effective sample size of {key!r}", size, least, cause, advice)
