"""A posterior, as weighted traces."""

from __future__ import annotations

import copy
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.inference.results import checks, errors
from tracestore.inference.results.checks import Check
from tracestore.inference.results.lookup import Marginals
from tracestore.inference.results.marginal import Marginal, with_repeats
from tracestore.inference.results.plots import plot_posterior
from tracestore.inference.results.summary import Summary
from tracestore.inference.sampling.conditioning import CHOICES, FALLBACKS, MISFIT, noted
from tracestore.inference.sampling.predictive import Predictor
from tracestore.interop.optional import require
from tracestore.lazy import cached_property
from tracestore.loading.batch.batch import reweighted_rows
from tracestore.loading.simulating import Simulated

#: `save` makes objects of so many traces at a time.
_SAVED_AT_ONCE = 1000


class PosteriorData(NamedTuple):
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


class Posterior:
    """Weighted runs of a model, as `posterior` returns them.

    A *key* is the address or the name of a choice or tag. Its figures are taken over the runs that
    have it, and asking for them raises an `UnreliableError` if too few do. The *repeats* of "x" are
    "x#2", "x#3" and so on, or "x_0", "x_1" and so on.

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

    def __init__(
        self, outcome: PosteriorData, predictor: Predictor, seed: int, check: bool
    ) -> None:
        (self._batch, counts, self.failures), self.weighted = outcome.runs, outcome.weighted
        self.log_weights = logs = self._batch.log_importance_weights
        self._random, self._check = np.random.default_rng(seed), check
        self._marginals, self._predictor = Marginals(self._batch), predictor
        self._unproposed = {*outcome.unproposed, *map(self._marginals.key_of, outcome.unproposed)}
        self.fallback_rate = counts[FALLBACKS] / counts[CHOICES] if counts[CHOICES] else 1.0
        _require_weight(logs, counts)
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
        """The runs, with their uncontrolled choices, and the model's `result` if it is data."""
        return self._batch.traces

    def values(self, key: str) -> tuple[Tensor, Tensor]:
        """Returns a key's values in the k runs that have it, [k, ...], and their weights, [k],
        which sum to one."""
        marginal = self._marginal(key)
        has_key = marginal.mask.reshape(len(self), -1).all(1)
        return marginal.values[has_key], self.log_weights[has_key].softmax(0)

    def mean(self, key: str) -> Tensor:
        """Returns the weighted mean of each element of a choice or tag."""
        marginal = self._marginal(key)
        return marginal.moments()[0].to(torch.result_type(marginal.values, 1.0))

    def std(self, key: str) -> Tensor:
        """Returns the weighted standard deviation of each element of a choice or tag."""
        marginal = self._marginal(key)
        return marginal.moments()[1].to(torch.result_type(marginal.values, 1.0))

    def quantile(self, key: str, q: float | Sequence[float] | Tensor) -> Tensor:
        """Returns weighted quantiles of each element of a choice or tag.

        `q` is a level from 0 to 1, or a list of levels, which adds a first dimension. Nothing is
        interpolated, so the quantiles of a discrete choice are among its values.
        """
        levels, marginal = torch.as_tensor(q, dtype=torch.float64), self._marginal(key)
        if levels.ndim > 1 or not levels.numel() or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be a level from 0 to 1, or a list of such, not {q!r}")
        quantiles = marginal.quantiles(levels.view(-1)).to(marginal.values.dtype)
        return quantiles if levels.ndim else quantiles[0]

    def expectation(self, function: Callable[[ts.Trace], Any]) -> Tensor:
        """Returns the mean of a function of a trace, such as `lambda trace: trace["k"] == 2`."""
        rows = self._weights.nonzero()[:, 0]
        values = torch.stack([torch.as_tensor(function(self.traces[r])) for r in rows.tolist()])
        marginal = Marginal(
            "", values, torch.ones_like(values, dtype=torch.bool), self.log_weights[rows]
        )
        return marginal.moments()[0].to(torch.result_type(values, 1.0))

    def summary(self, keys: str | Iterable[str] | None = None) -> Summary:
        """Returns a table with the mean, standard deviation, 90% interval, Monte Carlo error and
        effective size of each number, and the probability that a run has it at all.

        Args:
            keys: The choices and tags to show, each with its repeats. By default all are shown.
                The printed table shortens long variables, and `summary["w[3]"]` gives any row.
        """
        least = checks.least_size_of_choice(len(self)) if self._check else 0
        return Summary(
            self._marginals.select(keys), least, self._unproposed if self._check else set()
        )

    def plot(self, keys: str | Iterable[str] | None = None) -> Any:
        """Returns a matplotlib figure of some choices and tags, each with its repeats.

        Up to ten numbers get a corner plot, with contours around 50% and 90% of each pair and with
        bars for whole numbers. A longer variable gets a band along its index. By default all are
        shown whose figures are reliable.
        """
        marginals = self._marginals.select(keys)
        shown = self._reliable(marginals)
        if not shown:
            require_reliable(self, (each for m in marginals for each in self._checks_of(m)))
            raise ValueError("no run that can have led to the observations has a number to plot")
        return plot_posterior(shown, len(marginals) - len(shown))

    def to_arviz(self) -> Any:
        """Returns the choices and tags as one chain of equally weighted draws, for ArviZ.

        There are as many draws as the runs are worth, so that ArviZ doesn't overstate their
        precision. More than ten repeats are stacked along a new dimension, and what a draw lacks
        is NaN. Those whose figures aren't reliable are left out.
        """
        arviz = require("arviz", "arviz", "results for ArviZ")
        rows, draws = self._resampled_rows(max(round(self.ess), 1)), {}
        axes: dict[str, Any] = {"dims": {}, "coords": {}}
        for each in with_repeats(self._reliable(self._marginals.select(None))):
            key = each.key + "_" * (each.key in ("chain", "draw"))  # Those name ArviZ's dimensions.
            draws[key] = (each.values if each.mask[rows].all() else each.with_nan())[
                None, rows
            ].numpy()
            if each.places is not None:
                axes["dims"][key], axes["coords"][f"{key}_index"] = [f"{key}_index"], each.places
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(posterior=draws, **axes)
        return arviz.from_dict({"posterior": draws}, **axes)

    def resample(self, num_traces: int) -> ts.Batch:
        """Returns equally weighted traces, drawn from these with replacement."""
        rows = self._resampled_rows(whole_number("num_traces", num_traces))
        return reweighted_rows(self._batch, rows)

    def predictive(self, num_traces: int) -> ts.Batch:
        """Returns new runs of the model, whose choices come from the posterior and whose
        observations are drawn afresh. Covariates keep their given values."""
        choices = self._unproposed.intersection(self._batch.by_address())
        require_reliable(self, map(self._check_source, sorted(choices)))
        seed = int(self._random.integers(2**63))
        return self._predictor.run(self._batch, whole_number("num_traces", num_traces), seed)

    def save(self, path: str | os.PathLike[str]) -> ts.OfflineDataset:
        """Stores the runs in a new folder, and returns that dataset. Its log importance weights
        are `log_weights`, and its metadata has the log evidence and the failed checks. Variables
        whose values are only draws of the prior are left out."""
        if Path(path).exists() and (not Path(path).is_dir() or any(Path(path).iterdir())):
            raise FileExistsError(
                f"{path} exists; the weights of a posterior compare with no others"
            )
        failed = [each.name for each in self.checks if not each.passed]
        about = {"log_evidence": self.log_evidence, "ess": self.ess, "failed_checks": failed}
        with ts.TraceWriter(os.fspath(path), metadata={"posterior": about}) as writer:
            for rows in np.array_split(np.arange(len(self)), -(-len(self) // _SAVED_AT_ONCE)):
                for trace in reweighted_rows(self._batch, rows, self.log_weights[rows]).traces:
                    kept = [
                        each for each in trace.variables if each.address not in self._unproposed
                    ]
                    writer.add(ts.Trace(kept, trace.log_importance_weight))
        return ts.OfflineDataset(os.fspath(path))

    def _resampled_rows(self, count: int) -> np.ndarray:
        # Evenly spaced points add the least noise, and repeat no trace if the weights are equal.
        weights, points = self._weights.numpy(), (self._random.random() + np.arange(count)) / count
        rows = weights.cumsum().searchsorted(points * weights.sum(), side="right")
        return self._random.permutation(np.minimum(rows, np.flatnonzero(weights)[-1]))

    def _marginal(self, key: str) -> Marginal:
        """Returns a variable of one shape, or raises if its figures can't be trusted."""
        marginal = self._marginals[key]
        mask = marginal.mask.reshape(len(self), -1)
        if (mask.any(1) != mask.all(1)).any():
            raise ts.NotStackableError(
                f"{key!r} differs in shape between runs; use summary() or expectation()"
            )
        if not self.log_weights[mask.all(1)].isfinite().any():
            raise KeyError(f"no run that can have led to the observations has {key!r}")
        require_reliable(self, self._checks_of(marginal))
        return marginal

    def _checks_of(self, marginal: Marginal) -> Iterator[Check]:
        key, has_key = marginal.key, marginal.mask.reshape(len(self), -1).any(1)
        if marginal.shape.numel() and not has_key.all():
            yield checks.check_choice(key, self.log_weights, has_key)
        yield self._check_source(key)

    def _reliable(self, marginals: list[Marginal]) -> list[Marginal]:
        """Returns variables without the elements whose figures would be refused."""
        least = checks.least_size_of_choice(len(self)) * self._check
        own = (m for m in marginals if not (self._check and m.key in self._unproposed))
        masked = (each._replace(mask=each.mask & each.is_reliable(least)) for each in own)
        return [each for each in masked if each.mask.any()]

    def _check_source(self, key: str) -> Check:
        cause = (
            "The network doesn't propose it or all that it depends on, and without a likelihood "
            "nothing corrects that"
        )
        advice = "Make those controlled choices of a network"
        return Check.at_most(f"{key!r} keeps its prior", key in self._unproposed, 0, cause, advice)

    def __repr__(self) -> str:
        fallbacks = f"{self.fallback_rate:.0%} of choices from the prior"
        if not self.weighted:
            return f"<Posterior of {len(self):,} unweighted draws from the network, {fallbacks}>"
        return f"<Posterior of {len(self):,} runs, effective size {self.ess:,.0f}, {fallbacks}>"


def require_reliable(result: Posterior, records: Iterable[Check]) -> None:
    """Raises an `UnreliableError` if any of some checks has failed, unless checks are off."""

    def unchecked() -> Posterior:
        same = copy.copy(result)
        same._check = False
        return same

    if result._check:
        errors.require(records, unchecked)


def _require_weight(log_weights: Tensor, counts: Counter[str]) -> None:
    if broken := int((log_weights.isnan() | log_weights.isposinf()).sum()):
        raise ValueError(f"the likelihood is NaN or infinite in {broken:,} of the runs")
    if log_weights.isneginf().all():
        reasons = "; ".join(noted(counts, MISFIT)[:3])
        raise ValueError(
            f"none of the {len(log_weights):,} runs can have led to the observations: "
            + (reasons or "they are outside the support of their distributions, or not finite")
            + ("" if reasons else ". If they are possible, ask for more runs")
        )
