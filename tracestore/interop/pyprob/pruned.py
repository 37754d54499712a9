"""Works out whether the named variables of pyprob's pruned traces are observations or choices.

Of a variable that isn't controlled, pruning keeps only a name, a value and a log weight. That
weight is a likelihood for an observation, and log prior minus log proposal for an inflated choice.
pyprob inflates only Normal and Categorical choices, each in one way, so their weights can be
recognized.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from tracestore.interop.pyprob.pickles import Array, plain

#: This many weights are enough to classify a name for certain.
_ENOUGH = 32
#: With fewer weights than this, their distribution isn't tested.
_FEWEST = 6
#: The Kolmogorov-Smirnov statistic that chance exceeds once in a thousand times.
_KS_LIMIT = 1.95
_ROUNDING = 1e-6
#: This is the log-probability that torch gives a certain outcome, since it clamps probabilities.
_CERTAIN = math.log1p(-(2.0**-23))


class _WeightSample(NamedTuple):
    """Holds a variable's log weight, with the dtype, size and sums of its value."""

    weight: float
    dtype: str
    elements: int
    total: float
    total_of_squares: float


class WeightSurvey:
    """Finds out from some of a source's traces what their weights contain.

    Args:
        traces: pyprob's traces, as a `PickleLoader` returns them.
        until: If given, the survey ends once it is certain about these names.

    Attributes:
        inflated: The names of the inflated, uncontrolled choices.
        certain: The names that were seen often enough to be classified for certain.
    """

    def __init__(self, traces: Iterable[Any], until: Collection[str] = ()) -> None:
        found: dict[str, list[_WeightSample]] = defaultdict(list)
        self._has_factor = False
        for trace in traces:
            if hasattr(trace, "variables"):
                self._has_factor |= any(map(is_factor, trace.variables))
            else:
                self._has_factor |= any(map(is_factor, trace.named_variables.values()))
                for name, source in doubtful_variables(trace):
                    found[name].append(_weight_sample(source.log_importance_weight, source.value))
            if until and all(len(found.get(name, ())) >= _ENOUGH for name in until):
                break
        self.inflated = {name for name, each in found.items() if _is_inflation(each)}
        self.certain = {name for name, each in found.items() if len(each) >= _ENOUGH}

    def learn(self, other: WeightSurvey) -> None:
        """Adopts the results of another survey, for the names that it is certain about."""
        self.inflated |= (other.certain - self.certain) & other.inflated
        self.certain |= other.certain

    @property
    def has_other_weights(self) -> bool:
        """Returns whether a factor or an uncontrolled choice adds to any weight."""
        return self._has_factor or bool(self.inflated)


def is_factor(source: Any) -> bool:
    """Returns whether a variable, live or stored, pruned or not, comes from `pyprob.factor`."""
    if hasattr(source, "distribution"):
        return type(source.distribution).__name__ == "Factor"
    return source.value is None and getattr(source, "log_importance_weight", None) is not None


def weight_of(source: Any) -> float:
    """Returns what a variable adds to pyprob's log weight of its trace."""
    return getattr(source, "log_importance_weight", None) or 0.0


def _may_be_inflated(trace: Any) -> bool:
    """Returns False for a trace with a controlled choice that inflation would have weighted."""
    return not any(
        getattr(source, "log_importance_weight", None) is None
        and type(source.distribution).__name__ in ("Normal", "Categorical")
        for source in trace.variables_controlled
    )


def doubtful_variables(trace: Any) -> Iterator[tuple[str, Any]]:
    """Yields the named variables of a pruned trace that are observations or inflated choices."""
    if not hasattr(trace, "variables") and _may_be_inflated(trace):
        for name, source in trace.named_variables.items():
            weighed = getattr(source, "log_importance_weight", None) is not None
            if weighed and not hasattr(source, "address") and type(source.value) is Array:
                yield name, source


def unnamed_weight(trace: Any) -> float:
    """Returns the part of a trace's log weight that belongs to variables which pruning removed."""
    if hasattr(trace, "variables"):
        return 0.0
    named = [each for each in trace.named_variables.values() if not hasattr(each, "address")]
    if not all(hasattr(each, "log_importance_weight") for each in named):
        return 0.0  # Old releases gave variables no weights of their own.
    weights = list(map(weight_of, [*trace.variables_controlled, *named]))
    rest = float(plain(trace.log_importance_weight)) - sum(weights)
    return rest if abs(rest) > _ROUNDING * (1 + 1e-6 * sum(map(abs, weights))) else 0.0


def _weight_sample(weight: float, stored: Array) -> _WeightSample:
    value = plain(stored)
    numbers = value.real.double()
    sums = float(numbers.sum()), float(numbers.square().sum())
    return _WeightSample(weight, stored.form[1], value.numel(), *sums)


def _is_inflation(found: list[_WeightSample]) -> bool:
    """Returns whether the weights of one name come from prior inflation, and not a likelihood."""
    # An inflated Categorical also draws impossible categories, whose weights say nothing.
    if not (found := [each for each in found if math.isfinite(each.weight) and each.elements]):
        return False
    weights, dtypes, elements, *sums = (np.array(column) for column in zip(*found))
    if (dtypes == "int64").all():
        # A Categorical's likelihood is below one. Its prior may be above the uniform, or equal it.
        is_even = (abs(weights) < _ROUNDING * elements).all()
        is_certain = np.allclose(weights / elements, _CERTAIN, rtol=1e-3, atol=0)
        return bool((weights > _ROUNDING * elements).any() or (is_even and not is_certain))
    # pyprob inflates a Normal by tripling its scale. This quantity is then chi-squared, whatever
    # the Normal's parameters.
    squares = (elements * math.log(3) - weights) / 4
    if (squares < -1e-3 * elements).any():
        return False
    levels = torch.special.gammainc(*map(torch.from_numpy, (elements / 2, squares.clip(0) / 2)))
    count, ranked = len(found), np.sort(levels.numpy())
    distance = abs(ranked - (np.arange(count) + 0.5) / count).max() + 0.5 / count
    misfit = distance * math.sqrt(count) / _KS_LIMIT
    # A float32 likelihood is a float32, and the difference of two densities often isn't.
    if (dtypes == "float32").all() and (weights.astype(np.float32) != weights).any():
        return bool(misfit < 2)
    # A Normal's likelihood varies an eighth as much, and a wide one's stays away from the peak.
    is_spread = ((squares - elements) / np.sqrt(2 * elements)).std() > 1 / 3
    reaches_peak = (1 - ranked[0]) ** count > 0.1 / count
    if count >= _FEWEST and misfit < 1 and is_spread and reaches_peak:
        return True
    return count < _ENOUGH and _is_one_normal(squares, elements, *sums)


def _is_one_normal(
    squares: np.ndarray, elements: np.ndarray, totals: np.ndarray, of_squares: np.ndarray
) -> bool:
    """Returns whether the squares are those of the values' distances from one mean, at one scale.

    That identifies a choice with a fixed prior from very few traces.
    """
    terms = np.stack([of_squares, totals, elements], 1)
    if not np.isfinite(terms).all():
        return False
    (a, b, c), _, rank, _ = np.linalg.lstsq(terms, squares, rcond=None)
    is_exact = rank == 3 and np.allclose(terms @ [a, b, c], squares, rtol=1e-4, atol=1e-4)
    return bool(is_exact and a > 0 and abs(c - b * b / (4 * a)) < 1e-5)
