"""A posterior, as weighted traces."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.inference.results import checks
from tracestore.inference.results.checks import Check
from tracestore.inference.sampling.conditioning import CHOICES, FALLBACKS, MISFIT, noted
from tracestore.lazy import cached_property
from tracestore.loading.batch.batch import reweighted_rows
from tracestore.loading.simulating import Simulated


class Outcome(NamedTuple):
    """What a result is made from.

    Attributes:
        weighted: Whether the weights include a likelihood.
        checks: Those that need more than the weights.
        unproposed: The addresses whose values are only draws of the prior.
    """

    runs: Simulated
    weighted: bool
    checks: list[Check]
    unproposed: Collection[str] = ()


class UnreliableError(ts.TraceStoreError):
    """A posterior, or one of its figures, has failed a check.

    Attributes:
        result: The posterior, whose methods no longer raise this error.
    """

    def __init__(self, message: str, result: Posterior) -> None:
        super().__init__(message, result)
        self.result = result

    def __str__(self) -> str:
        return str(self.args[0])


class Posterior:
    """Weighted runs of a model, as `posterior` returns them.

    Attributes:
        weighted: False for a model without a likelihood. The traces are then the network's draws,
            with equal weights unless they are corrected for another prior.
        log_weights: For each trace, not normalized.
        ess: The effective sample size: how many independent draws the traces are worth.
        pareto_k: The shape of the weights' tail; NaN if there are too few, or all are alike.
        log_evidence, log_evidence_error: The log density of the observations under the model, and
            its standard error. Both are None if there is no likelihood.
        checks: A record of each check, with its `name`, `figure`, `limit` and `advice`.
        reliable: Whether every check has passed.
        failures: The runs that failed, as in `OfflineDataset.failures`. They count with no weight.
        fallback_rate: The share of the controlled choices that came from the prior.
    """

    def __init__(self, outcome: Outcome, seed: int, check: bool) -> None:
        (self._batch, counts, self.failures), self.weighted = outcome.runs, outcome.weighted
        self.log_weights = logs = self._batch.log_importance_weights
        self._random, self._check = np.random.default_rng(seed), check
        self._unproposed = set(outcome.unproposed)
        self.fallback_rate = counts[FALLBACKS] / counts[CHOICES] if counts[CHOICES] else 1.0
        if broken := int((logs.isnan() | logs.isposinf()).sum()):
            raise ValueError(f"the likelihood is NaN or infinite in {broken:,} of the runs")
        if logs.isneginf().all():
            reasons = "; ".join(noted(counts, MISFIT)[:3])
            raise ValueError(
                f"none of the {len(logs):,} runs can have led to the observations: "
                + (reasons or "they are outside the support of their distributions, or not finite")
                + ("" if reasons else ". If they are possible, ask for more runs")
            )
        self._weights, self.ess = logs.softmax(0), checks.effective_size(logs)
        self.pareto_k = checks.pareto_k(logs)
        self.log_evidence: float | None = None
        self.log_evidence_error: float | None = None
        if self.weighted:
            self.log_evidence = float(logs.logsumexp(0)) - math.log(len(logs) + len(self.failures))
            self.log_evidence_error = checks.log_evidence_error(logs)
        self.checks = (*outcome.checks, *checks.check_weights(logs, self.weighted))
        self.reliable = all(each.passed for each in self.checks)

    def __len__(self) -> int:
        return len(self._batch)

    @cached_property
    def traces(self) -> list[ts.Trace]:
        """They also keep their uncontrolled choices, and the model's `result` if it is data."""
        return self._batch.traces

    def mean(self, key: str) -> Tensor:
        """Returns the weighted mean of a choice or tag, over the runs that contain it.

        Raises an `UnreliableError` if too few runs do.
        """
        return self._moments(key)[0]

    def std(self, key: str) -> Tensor:
        """Returns the weighted standard deviation of a choice or tag, as `mean` does its mean."""
        return self._moments(key)[1]

    def expectation(self, function: Callable[[ts.Trace], Any]) -> Tensor:
        """The mean of a function of a trace, such as `lambda trace: trace["k"] == 2`."""
        rows = self._weights.nonzero()[:, 0]
        values = [torch.as_tensor(function(self.traces[row])) for row in rows.tolist()]
        return _moments(torch.stack(values), self._weights[rows])[0]

    def resample(self, num_traces: int) -> ts.Batch:
        """Equally weighted traces, drawn from these with replacement."""
        count, weights = whole_number("num_traces", num_traces), self._weights.numpy()
        # Evenly spaced points add the least noise, and repeat no trace if the weights are equal.
        points = (self._random.random() + np.arange(count)) / count
        rows = weights.cumsum().searchsorted(points * weights.sum(), side="right")
        rows = np.minimum(rows, np.flatnonzero(weights)[-1])
        return reweighted_rows(self._batch, self._random.permutation(rows))

    def _moments(self, key: str) -> tuple[Tensor, Tensor]:
        values, mask = self._batch.padded(key)
        mask = mask.reshape(len(mask), -1)
        if (mask.any(1) != mask.all(1)).any():
            raise ts.NotStackableError(f"{key!r} differs in shape between runs; use expectation()")
        weights = self.log_weights.where(mask.any(1), -math.inf).softmax(0)
        if weights.isnan().any():
            raise KeyError(f"no run that can have led to the observations has {key!r}")
        if self._check:
            require(self, self._checks_of(key, mask.any(1)))
        return _moments(values[weights > 0], weights[weights > 0])

    def _checks_of(self, key: str, has_key: Tensor) -> Iterator[Check]:
        if not has_key.all():
            yield checks.check_choice(key, self.log_weights, has_key)
        cause = "The network doesn't propose it, and without a likelihood nothing corrects that"
        advice = "Make it a controlled choice of a network"
        yield Check.at_most(f"{key!r} keeps its prior", key in self._unproposed, 0, cause, advice)

    def __repr__(self) -> str:
        fallbacks = f"{self.fallback_rate:.0%} of choices from the prior"
        if not self.weighted:
            return f"<Posterior of {len(self):,} unweighted draws from the network, {fallbacks}>"
        return f"<Posterior of {len(self):,} runs, effective size {self.ess:,.0f}, {fallbacks}>"


def require(result: Posterior, records: Iterable[Check]) -> None:
    """Raises an `UnreliableError` if any of a result's checks has failed."""
    if failed := [str(each) for each in records if not each.passed]:
        unchecked = copy.copy(result)
        unchecked._check = False
        lines = ["the posterior is unreliable.", *failed, "With check=False it is returned anyway."]
        raise UnreliableError("\n".join(lines), unchecked)


def _moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation, in the values' dtype or else the default one."""
    dtype = torch.result_type(values, 1.0)
    precise = values.to(torch.promote_types(dtype, torch.float64))
    mean = torch.tensordot(weights.to(precise.dtype), precise, 1)
    variance = torch.tensordot(weights, (precise - mean).abs().square(), 1)
    return mean.to(dtype), variance.sqrt().to(dtype)
