"""The result of `posterior`: weighted runs of a model, and the statistics that follow from them."""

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

#: `save` builds this many `Trace` objects at a time, which bounds its memory.
_SAVED_AT_ONCE = 1000


class PosteriorData(NamedTuple):
    """The runs and checks from which a `Posterior` is made.

    Attributes:
        runs: The weighted runs, with the handlers' counts and the runs that failed.
        weighted: Whether the weights include a likelihood.
        checks: The checks that need more than the weights. `Posterior` adds the other checks.
        unproposed: The addresses whose values are only draws of the prior.
    """

    runs: Simulated
    weighted: bool
    checks: list[Check]
    unproposed: Collection[str] = ()


class Posterior:
    """The posterior of a model given some observations, as n weighted runs. `posterior` returns it.

    `len(result)` is n. A *key* is the address or the name of a choice or tag. The statistics of a
    key are taken over the runs that contain it. Asking for them raises an `UnreliableError` if too
    few runs contain the key, or if its values are only draws of the prior, unless `posterior` was
    called with `check=False`. The *repeats* of "x" are "x#2", "x#3" and so on, or "x_0", "x_1" and
    so on. `mean("x")` describes "x" alone, and `summary("x")` its repeats too.

    Attributes:
        weighted: Whether the weights include a likelihood. If they don't, the runs are the
            network's draws, with equal weights unless they are corrected for another prior.
        log_weights: The log importance weight of each run, [n]. The weights aren't normalized.
        ess: The effective sample size: how many independent draws the runs are worth.
        pareto_k: The shape of a Pareto distribution that is fitted to the largest weights. Above
            0.7 their tail is heavy. It is NaN if there are too few weights, or if all are equal.
        log_evidence, log_evidence_error: The log density of the observations under the model, and
            its standard error. Both are None if there is no likelihood.
        checks: A record of each check, with its `name`, `figure`, `limit`, `passed`, `cause` and
            `advice`.
        reliable: Whether every check has passed.
        failures: The runs that failed, as in `OfflineDataset.failures`. They aren't among the n
            runs, and count with a weight of zero in the evidence.
        fallback_rate: The share of the controlled choices that were drawn from the prior.

    Example:
        >>> import torch
        >>> from torch.distributions import Normal
        >>> import tracestore as ts
        >>> from tracestore.inference import posterior
        >>> def model(n):
        ...     z = ts.sample("z", Normal(torch.zeros(n), 1.0))
        ...     ts.observe("y", Normal(z, 1.0))
        >>> result = posterior(model, None, {"y": 1.0}, 10_000, vectorize=10_000, seed=0)
        >>> round(result.mean("z").item(), 1), round(result.std("z").item(), 1)
        (0.5, 0.7)
        >>> result.quantile("z", [0.05, 0.95]).shape
        torch.Size([2])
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
        """The n runs as `Trace` objects, in the order of `log_weights`.

        Each includes its uncontrolled choices, and the model's `result` if that can be stored.
        """
        return self._batch.traces

    def values(self, key: str) -> tuple[Tensor, Tensor]:
        """Returns the values of a choice or tag in the k runs that contain it, and their weights.

        Args:
            key: The address or name of a choice or tag that has one shape in all runs.

        Returns:
            The values, [k, *shape], and the weights, [k], which sum to one.
        """
        marginal = self._marginal(key)
        has_key = marginal.mask.reshape(len(self), -1).all(1)
        return marginal.values[has_key], self.log_weights[has_key].softmax(0)

    def mean(self, key: str) -> Tensor:
        """Returns the weighted mean of a choice or tag, over the runs that contain it.

        Args:
            key: The address or name of a choice or tag that has one shape in all runs.

        Returns:
            The mean of each element, as a floating-point tensor with the shape of one value.
        """
        marginal = self._marginal(key)
        return marginal.moments()[0].to(torch.result_type(marginal.values, 1.0))

    def std(self, key: str) -> Tensor:
        """Returns the weighted standard deviation of a choice or tag, over the runs that have it.

        Args:
            key: The address or name of a choice or tag that has one shape in all runs.

        Returns:
            The standard deviation of each element, as a floating-point tensor with the shape of one
            value.
        """
        marginal = self._marginal(key)
        return marginal.moments()[1].to(torch.result_type(marginal.values, 1.0))

    def quantile(self, key: str, q: float | Sequence[float] | Tensor) -> Tensor:
        """Returns weighted quantiles of a choice or tag, over the runs that contain it.

        Nothing is interpolated, so the quantiles of a discrete choice are among its values.

        Args:
            key: The address or name of a choice or tag that has one shape in all runs.
            q: A level from 0 to 1, or a list of levels.

        Returns:
            The quantile of each element, in the dtype of the values. The tensor has the shape of
            one value, or [len(q), *shape] for a list of levels.
        """
        levels, marginal = torch.as_tensor(q, dtype=torch.float64), self._marginal(key)
        if levels.ndim > 1 or not levels.numel() or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must be a level from 0 to 1, or a list of such, not {q!r}")
        quantiles = marginal.quantiles(levels.view(-1)).to(marginal.values.dtype)
        return quantiles if levels.ndim else quantiles[0]

    def expectation(self, function: Callable[[ts.Trace], Any]) -> Tensor:
        """Returns the weighted mean of a function of a trace.

        Args:
            function: Takes a `Trace` and returns a number, a bool or a tensor of a fixed shape. For
                example, `lambda trace: trace["k"] == 2` gives the probability that k is 2. It is
                called once for each run whose weight is above zero.

        Returns:
            A floating-point tensor with the shape of the function's result.
        """
        rows = self._weights.nonzero()[:, 0]
        values = torch.stack([torch.as_tensor(function(self.traces[r])) for r in rows.tolist()])
        marginal = Marginal(
            "", values, torch.ones_like(values, dtype=torch.bool), self.log_weights[rows]
        )
        return marginal.moments()[0].to(torch.result_type(values, 1.0))

    def summary(self, keys: str | Iterable[str] | None = None) -> Summary:
        """Returns a table of statistics, with a row for each element of some choices and tags.

        Args:
            keys: One key or several, each of which is shown with its repeats. By default all
                controlled choices and tags with real values are shown.

        Returns:
            A mapping that prints as a table. A row has the mean, the standard deviation, the 90%
            interval, the Monte Carlo error, the effective sample size, and the probability that a
            run contains the element. Unreliable statistics are NaN. The printed table shortens long
            variables, and `summary["w[3]"]` gives any row.
        """
        least = checks.least_size_of_choice(len(self)) if self._check else 0
        return Summary(
            self._marginals.select(keys), least, self._unproposed if self._check else set()
        )

    def plot(self, keys: str | Iterable[str] | None = None) -> Any:
        """Plots the posterior of some choices and tags.

        Up to ten numbers get a corner plot, with contours around 50% and 90% of each pair and with
        bars for whole numbers. A longer variable gets a band along its index.

        Args:
            keys: One key or several, each of which is shown with its repeats. By default all
                controlled choices and tags are shown whose statistics are reliable.

        Returns:
            A matplotlib `Figure`.
        """
        marginals = self._marginals.select(keys)
        shown = self._reliable(marginals)
        if not shown:
            require_reliable(self, (each for m in marginals for each in self._checks_of(m)))
            raise ValueError("no run that can have led to the observations has a number to plot")
        return plot_posterior(shown, len(marginals) - len(shown))

    def to_arviz(self) -> Any:
        """Returns the choices and tags as one chain of equally weighted draws, for ArviZ.

        The number of draws is the effective sample size, so that ArviZ doesn't overstate their
        precision. More than ten repeats are stacked along a new dimension, and an element that a
        draw lacks is NaN. Variables whose statistics aren't reliable are left out.

        Returns:
            The result of `arviz.from_dict`. Each variable of its posterior group has the shape
            [1, draws, *shape].
        """
        arviz = require("arviz", "arviz", "results for ArviZ")
        rows, draws = self._resampled_rows(max(round(self.ess), 1)), {}
        axes: dict[str, Any] = {"dims": {}, "coords": {}}
        for each in with_repeats(self._reliable(self._marginals.select(None))):
            key = each.key + "_" * (each.key in ("chain", "draw"))  # ArviZ reserves these names.
            draws[key] = (each.values if each.mask[rows].all() else each.with_nan())[
                None, rows
            ].numpy()
            if each.places is not None:
                axes["dims"][key], axes["coords"][f"{key}_index"] = [f"{key}_index"], each.places
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(posterior=draws, **axes)
        return arviz.from_dict({"posterior": draws}, **axes)

    def resample(self, num_traces: int) -> ts.Batch:
        """Draws runs with replacement, in proportion to their weights.

        Args:
            num_traces: How many runs to draw. Each call draws anew.

        Returns:
            A batch of equally weighted traces, in which `batch[key]` is [num_traces, *shape].
        """
        rows = self._resampled_rows(whole_number("num_traces", num_traces))
        return reweighted_rows(self._batch, rows)

    def predictive(self, num_traces: int) -> ts.Batch:
        """Draws from the posterior predictive distribution, by running the model again.

        Each new run takes its choices from a run of the posterior, which is picked by its weight,
        and draws its observations afresh. Covariates keep their given values.

        Args:
            num_traces: How many runs to make.

        Returns:
            A batch of equally weighted traces, in which `batch[key]` is [num_traces, *shape].

        Raises:
            ValueError: If the posterior has no model that simulates its observations. A pickled
                copy has no model.
        """
        choices = self._unproposed.intersection(self._batch.by_address())
        require_reliable(self, map(self._check_source, sorted(choices)))
        seed = int(self._random.integers(2**63))
        return self._predictor.run(self._batch, whole_number("num_traces", num_traces), seed)

    def save(self, path: str | os.PathLike[str]) -> ts.OfflineDataset:
        """Stores the runs as a dataset, without the variables that are only draws of the prior.

        Args:
            path: A folder that doesn't exist yet, or is empty.

        Returns:
            The dataset, whose log importance weights are `log_weights`. Its `metadata["posterior"]`
            has the log evidence, the effective sample size and the names of the failed checks.
        """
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
        """Returns the indices of `count` runs in random order, by systematic resampling."""
        # Evenly spaced points add the least noise, and repeat no trace if the weights are equal.
        weights, points = self._weights.numpy(), (self._random.random() + np.arange(count)) / count
        rows = weights.cumsum().searchsorted(points * weights.sum(), side="right")
        return self._random.permutation(np.minimum(rows, np.flatnonzero(weights)[-1]))

    def _marginal(self, key: str) -> Marginal:
        """Returns the variable with a key. Raises if its shape varies or if it fails a check."""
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
        """Masks out the elements that fail a check, and drops variables that have none left."""
        least = checks.least_size_of_choice(len(self)) * self._check
        own = (m for m in marginals if not (self._check and m.key in self._unproposed))
        masked = (each._replace(mask=each.mask & each.is_reliable(least)) for each in own)
        return [each for each in masked if each.mask.any()]

    def _check_source(self, key: str) -> Check:
        """Returns a check that fails if the values of a key are only draws of the prior."""
        cause = (
            "The network doesn't propose it or all that it depends on, and without a likelihood "
            "nothing corrects that"
        )
        advice = "Make those controlled choices of a network"
        return Check.at_most(f"{key!r} keeps its prior", key in self._unproposed, 0, cause, advice)

    def __repr__(self) -> str:
        fallbacks = f"{self.fallback_rate:.0%} of choices from the prior"
        if not self.weighted and not self.log_weights.any():
            return f"<Posterior of {len(self):,} unweighted draws from the network, {fallbacks}>"
        return f"<Posterior of {len(self):,} runs, effective size {self.ess:,.0f}, {fallbacks}>"


def require_reliable(result: Posterior, records: Iterable[Check]) -> None:
    """Raises an `UnreliableError` if a record has failed, unless `result` has its checks off."""

    def unchecked() -> Posterior:
        same = copy.copy(result)
        same._check = False
        return same

    if result._check:
        errors.require(records, unchecked)


def _require_weight(log_weights: Tensor, counts: Counter[str]) -> None:
    """Raises if any weight is NaN or infinite, or if all the weights are zero."""
    if broken := int((log_weights.isnan() | log_weights.isposinf()).sum()):
        raise ValueError(f"the likelihood is NaN or infinite in {broken:,} of the runs")
    if log_weights.isneginf().all():
        reasons = "; ".join(noted(counts, MISFIT)[:3])
        raise ValueError(
            f"none of the {len(log_weights):,} runs can have led to the observations: "
            + (reasons or "they are outside the support of their distributions, or not finite")
            + ("" if reasons else ". If they are possible, ask for more runs")
        )
