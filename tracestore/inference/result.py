"""A posterior, as weighted traces."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.lazy import cached_property
from tracestore.loading.batch.batch import unweighted_rows


class Posterior:
    """What `posterior` returns.

    Attributes:
        weighted: False for a model without a likelihood. The traces are then draws from the network
            with equal weights, and nothing shows how close they are to the posterior.
        log_weights: For each trace, not normalized.
        ess: The effective sample size: how many independent draws the traces are worth.
        log_evidence: The log density of the observations under the model; None if not weighted.
        fallback_rate: The share of the controlled choices that came from the prior.
    """

    def __init__(
        self,
        batch: ts.Batch,
        weighted: bool,
        fallback_rate: float,
        seed: int,
        misfits: list[str],
    ) -> None:
        self._batch = batch if weighted else unweighted_rows(batch, np.arange(len(batch)))
        self.weighted, self.fallback_rate = weighted, fallback_rate
        self.log_weights = self._batch.log_importance_weights
        self._random = np.random.default_rng(seed)
        if broken := int((self.log_weights.isnan() | self.log_weights.isposinf()).sum()):
            raise ValueError(f"the likelihood is NaN or infinite in {broken:,} of the runs")
        if self.log_weights.isneginf().all():
            reasons = "; ".join(misfits[:3])
            raise ValueError(
                f"none of the {len(batch):,} runs can have led to the observations: "
                + (reasons or "they are outside the support of their distributions, or not finite")
            )
        self._weights = self.log_weights.softmax(0)
        self.ess = float(1 / self._weights.square().sum())
        evidence = float(self.log_weights.logsumexp(0)) - math.log(len(batch))
        self.log_evidence = evidence if weighted else None

    def __len__(self) -> int:
        return len(self._batch)

    @cached_property
    def traces(self) -> list[ts.Trace]:
        """They also keep their uncontrolled choices, and the model's `result` if it is data."""
        return self._batch.traces

    def mean(self, key: str) -> Tensor:
        """That of a choice or tag. For one that some runs lack, it is among those that have it."""
        return self._moments(key)[0]

    def std(self, key: str) -> Tensor:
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
        return unweighted_rows(self._batch, self._random.permutation(rows))

    def _moments(self, key: str) -> tuple[Tensor, Tensor]:
        values, mask = self._batch.padded(key)
        mask = mask.reshape(len(mask), -1)
        if (mask.any(1) != mask.all(1)).any():
            raise ts.NotStackableError(f"{key!r} differs in shape between runs; use expectation()")
        weights = self.log_weights.where(mask.any(1), -math.inf).softmax(0)
        if weights.isnan().any():
            raise KeyError(f"no run that can have led to the observations has {key!r}")
        return _moments(values[weights > 0], weights[weights > 0])

    def __repr__(self) -> str:
        fallbacks = f"{self.fallback_rate:.0%} of choices from the prior"
        if not self.weighted:
            return f"<Posterior of {len(self):,} unweighted draws from the network, {fallbacks}>"
        return f"<Posterior of {len(self):,} runs, effective size {self.ess:,.0f}, {fallbacks}>"


def _moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation, in the values' dtype or else the default one."""
    dtype = torch.result_type(values, 1.0)
    precise = values.to(torch.promote_types(dtype, torch.float64))
    mean = torch.tensordot(weights.to(precise.dtype), precise, 1)
    variance = torch.tensordot(weights, (precise - mean).abs().square(), 1)
    return mean.to(dtype), variance.sqrt().to(dtype)
