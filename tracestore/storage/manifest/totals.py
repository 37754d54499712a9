"""What is counted while traces are written. The totals of shelves add up to those of their job."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Totals:
    """The counts of non-finite values, and the sums of the importance weights, of some traces.

    Attributes:
        nonfinite: By address, how many values have a NaN or an infinity.
        weighted: Whether any log importance weight isn't zero.
        log_sums: The logarithms of the sum of the weights and of the sum of their squares.
    """

    nonfinite: dict[str, int] = field(default_factory=dict)
    weighted: bool = False
    log_sums: tuple[float, float] = (-math.inf, -math.inf)

    @classmethod
    def of(cls, nonfinite: dict[str, int], log_weights: np.ndarray) -> Totals:
        """Returns the totals of traces with these counts of non-finite values and these log
        weights."""
        if not log_weights.any():
            return cls._unweighted(nonfinite, len(log_weights))
        return cls(nonfinite, True, (_log_sum(log_weights), _log_sum(log_weights, 2)))

    @classmethod
    def added(cls, parts: Iterable[Totals | None]) -> Totals | None:
        """Returns the sum of some totals, or None if any of them is None."""
        known, nonfinite = [], Counter[str]()
        for part in parts:
            if part is None:
                return None
            known.append(part)
            nonfinite.update(part.nonfinite)
        first, second = (_log_sum(np.array([p.log_sums[n] for p in known])) for n in (0, 1))
        return cls(dict(sorted(nonfinite.items())), any(p.weighted for p in known), (first, second))

    @property
    def effective_sample_size(self) -> float | None:
        """The effective sample size of the weights. It is None if the traces have no weights, and 0
        if all are zero or one is NaN or infinite."""
        if not self.weighted:
            return None
        logarithm = 2 * self.log_sums[0] - self.log_sums[1]
        return math.exp(min(logarithm, 64)) if math.isfinite(logarithm) else 0.0

    def to_json(self) -> dict[str, Any]:
        weights = {"log_weight_sums": list(self.log_sums)} if self.weighted else {}
        return {"nonfinite": self.nonfinite, **weights}

    @classmethod
    def from_json(cls, raw: Any, count: int) -> Totals | None:
        """Reads the totals of `count` traces.

        No trace depends on them, so it returns None if they are malformed.
        """
        match raw:
            case {"nonfinite": dict(nonfinite)} if all(type(n) is int for n in nonfinite.values()):
                match raw.get("log_weight_sums"):
                    case None:
                        return cls._unweighted(nonfinite, count)
                    case [float(first), float(second)]:
                        return cls(nonfinite, True, (first, second))
        return None

    @classmethod
    def _unweighted(cls, nonfinite: dict[str, int], count: int) -> Totals:
        logarithm = math.log(count) if count else -math.inf
        return cls(nonfinite, False, (logarithm, logarithm))


@np.errstate(all="ignore")
def _log_sum(logarithms: np.ndarray, power: int = 1) -> float:
    """Returns log(sum(x ** power)), given the logarithms of the numbers x."""
    top = float(logarithms.max(initial=-math.inf))
    if not math.isfinite(top):
        return top
    return power * top + math.log(np.exp(power * (logarithms - top)).sum())
