"""Refining in rounds: fit a mixture to the weighted runs so far, draw more from it, and repeat.

While the weights are too uneven for a fit, `tempering` evens them out, and each round moves only
part of the way to the posterior. After that, the latest rounds are pooled for each fit, until
another round no longer helps. The *ESS share* of some runs is their effective sample size (ESS)
divided by their number.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

import tracestore as ts
from tracestore.inference.refining.mixture import RunMixture, common_structures, fit_mixture
from tracestore.inference.refining.table import ChoiceTable, read_table
from tracestore.inference.refining.tempering import FITTED_SHARE, EvenWeights, even_out
from tracestore.inference.results.checks import effective_size
from tracestore.loading.batch.batch import joined, reweighted_rows

#: A round aims at this many runs for each element of a run, and for each component of the mixture.
_RUNS_PER_ELEMENT, _RUNS_PER_COMPONENT = 50, 400
#: The limits of the number of runs in a round.
_SMALLEST_ROUND, _LARGEST_ROUND = 1000, 6000
#: Rounds are made smaller if the budget would otherwise allow fewer than this many.
_FEWEST_ROUNDS = 10
#: A fit uses at most about this many runs.
_MOST_FITTED = 10_000
#: Runs are grouped by at most this many combinations of categories.
_MOST_COMBINATIONS = 8
#: Annealing has stalled unless it raises the likelihood's power by this factor.
_LEAST_RISE = 1.5
#: An earlier round is pooled with the latest one if it has this ESS share.
_POOLED_SHARE = 0.05
#: At most this many earlier rounds are pooled.
_POOLED_ROUNDS = 4
#: Refining is over once a round has this ESS share.
_GOOD_SHARE = 0.8
#: Refining is also over after this many rounds without progress.
_PATIENCE, _PATIENCE_WHILE_TEMPERED = 3, 8
_MOST_ROUNDS = 50


class Unrefined(NamedTuple):
    """The proposal that is being refined.

    Attributes:
        batch: The weighted runs that the proposal gave.
        log_ratio: Takes any runs, and returns for each an approximation of the log of the
            proposal's density over the prior's density.
    """

    batch: ts.Batch
    log_ratio: Callable[[ts.Batch], Tensor]


class Refiner:
    """Fits mixtures to the posterior of one observation.

    Args:
        draw: Takes a mixture and a number, and returns that many runs from the mixture, weighted as
            if they came from the prior. It returns None if the model fails too often.
        addresses: The addresses of the choices that a proposal can draw. `draw` may add to them.
    """

    def __init__(
        self, draw: Callable[[RunMixture, int], ts.Batch | None], addresses: Collection[str]
    ) -> None:
        self._draw, self._addresses = draw, addresses

    def log_ratio(self, mixture: RunMixture, batch: ts.Batch) -> Tensor:
        """Returns the log of a mixture's density over the prior's, for each run."""
        ratios = mixture.log_ratio(read_table(batch, self._addresses, mixture.columns))
        return ratios.nan_to_num(-math.inf, -math.inf, -math.inf)

    def refine(self, start: ts.Batch, unrefined: Unrefined, budget: int) -> RunMixture | None:
        """Returns a mixture near the posterior.

        The result is None if there is no choice to fit, or if the model fails too often.

        Args:
            start: The weighted runs for the first fit.
            unrefined: The first proposal, whose runs restore any mode that a fit loses.
            budget: The most runs that all rounds together may make.
        """
        if (mixture := self._fit(start, None, len(start))) is None:
            return None
        pool, old_ratios, progress, left = [start], None, _Progress(), budget
        with tqdm(desc="refining", total=budget, unit="run", disable=None, delay=1) as bar:
            while (size := _round_size(mixture, budget, progress.stalls)) <= left:
                left -= size
                if (batch := self._draw(mixture, size)) is None:
                    return None
                log_likelihoods = batch.log_importance_weights
                logs = log_likelihoods - self.log_ratio(mixture, batch)
                runs = batch = _with_weights(
                    batch, logs.nan_to_num(-math.inf, -math.inf, -math.inf)
                )
                pool = [batch, *filter(_can_be_pooled, pool[:_POOLED_ROUNDS])]
                if _can_be_pooled(batch):
                    if old_ratios is None:
                        old_ratios = unrefined.log_ratio(unrefined.batch)
                    runs = self._with_lost_modes(
                        _pooled(pool), mixture, unrefined.batch, old_ratios
                    )
                mixture = self._fit(runs, mixture, size, log_likelihoods) or mixture
                bar.update(size)
                bar.set_postfix(effective=f"{_ess_share(batch):.0%}", refresh=False)
                if progress.is_over(batch, self._evened):
                    break
        return mixture

    def _with_lost_modes(
        self, runs: ts.Batch, mixture: RunMixture, unrefined: ts.Batch, old_ratios: Tensor
    ) -> ts.Batch:
        """Returns `runs` joined with the unrefined runs, to restore modes that the mixture lacks.

        An unrefined run keeps its weight only if that weight matters and the mixture would hardly
        ever make the run. `old_ratios` is `Unrefined.log_ratio` of the unrefined runs.
        """
        logs = unrefined.log_importance_weights - math.log(len(unrefined))
        is_lost = self.log_ratio(mixture, unrefined) < old_ratios - math.log(30)
        matters = logs > runs.log_importance_weights.logsumexp(0) - math.log(_MOST_FITTED)
        return joined([runs, _with_weights(unrefined, logs.where(is_lost & matters, -math.inf))])

    def _fit(
        self,
        runs: ts.Batch,
        earlier: RunMixture | None,
        size: int,
        latest: Tensor | None = None,
    ) -> RunMixture | None:
        """Fits a mixture to runs from rounds of `size` runs, or returns None if it can't.

        The components of the `earlier` mixture are a starting point for the fit. The runs
        begin with the latest round, whose log likelihoods are `latest`.
        """
        logs = runs.log_importance_weights
        if not len(rows := logs.isfinite().nonzero()[:, 0]):
            return None
        log_likelihoods = torch.full_like(logs, math.nan)
        if latest is not None:
            log_likelihoods[: len(latest)] = latest
        runs, logs = reweighted_rows(runs, rows.numpy()), logs[rows]
        table = read_table(runs, self._addresses, None if earlier is None else earlier.columns)
        if not table.columns:
            return None
        memberships = torch.ones(1, len(rows), dtype=torch.float64)
        if earlier is not None and len(earlier.shares) > 1:
            memberships = earlier.by_component(table).nan_to_num(-1e30, -1e30, -1e30).softmax(0)
        groups = _groups(table, memberships)
        share = FITTED_SHARE * min(size / len(rows), 1)
        self._evened = even_out(logs, log_likelihoods[rows], groups, share)
        weights = _thinned(self._evened.weights)
        rows = weights.nonzero()[:, 0]
        table = read_table(reweighted_rows(runs, rows.numpy()), self._addresses)
        if not table.columns:
            return None
        return fit_mixture(table, weights[rows], memberships[:, rows])


class _Progress:
    """Decides when refining is over.

    A round makes progress if it has the highest ESS share so far, the highest median log weight, or
    a clearly higher power of annealing. The last two show progress while the weights are still too
    uneven for the ESS to rise.

    Attributes:
        stalls: The number of rounds with very uneven weights in which annealing hardly advanced.
    """

    def __init__(self) -> None:
        self._best_share, self._best_fit, self._best_power = 0.0, -math.inf, 0.0
        self._rounds = self._waited = self.stalls = 0

    def is_over(self, batch: ts.Batch, evened: EvenWeights) -> bool:
        logs, self._rounds = batch.log_importance_weights, self._rounds + 1
        share, fit = _ess_share(batch), float(logs[logs.isfinite()].median())
        power = evened.power or 0.0
        has_risen = power > _LEAST_RISE * self._best_power
        self.stalls += not (has_risen or _can_be_pooled(batch))
        improved = share > max(1.05 * self._best_share, _POOLED_SHARE) or fit > self._best_fit + 0.1
        self._best_share, self._best_fit = max(self._best_share, share), max(self._best_fit, fit)
        self._best_power = max(self._best_power, power)
        self._waited = 0 if improved or has_risen else self._waited + 1
        patience = _PATIENCE_WHILE_TEMPERED if evened.is_tempered and share < 0.5 else _PATIENCE
        is_good = share > _GOOD_SHARE and not evened.is_tempered
        return is_good or self._waited >= patience or self._rounds >= _MOST_ROUNDS


def _groups(table: ChoiceTable, memberships: Tensor) -> Tensor:
    """Numbers the runs so that those of one mode are likely to get the same number. They have the
    same component, the same structure and the same first few categories."""
    groups = common_structures(table, torch.ones_like(memberships[0])).argmax(0)
    groups, combinations = groups * len(memberships) + memberships.argmax(0), 1
    for column, log_probs in table.log_probs.items():
        if combinations * (count := log_probs.shape[1]) <= _MOST_COMBINATIONS:
            groups, combinations = (
                groups * count + table.values[column].long(),
                combinations * count,
            )
    return groups


def _round_size(mixture: RunMixture, budget: int, stalls: int) -> int:
    """Returns the number of runs for the next round. A stall means that the mixture has too few
    components, so each one doubles the least number."""
    wanted = max(_RUNS_PER_ELEMENT * len(mixture.fitted), _RUNS_PER_COMPONENT * len(mixture.shares))
    size = min(max(wanted, _SMALLEST_ROUND * 2**stalls), _LARGEST_ROUND, budget // _FEWEST_ROUNDS)
    return max(size, min(budget, 100), 1)


def _pooled(rounds: list[ts.Batch]) -> ts.Batch:
    """Joins rounds, each weighted by its ESS. The sum of the weights estimates the evidence."""
    logs = [each.log_importance_weights for each in rounds]
    sizes = [effective_size(each) + 1e-9 for each in logs]
    logs = [each + math.log(size / sum(sizes) / len(each)) for each, size in zip(logs, sizes)]
    return _with_weights(joined(rounds), torch.cat(logs))


def _thinned(weights: Tensor) -> Tensor:
    """Resamples the small weights, so that most become zero and a fit can skip their runs."""
    unit = max(float(weights.square().sum()) / 10, 1 / _MOST_FITTED)
    is_small = weights < unit
    kept = ((weights * is_small).cumsum(0) / unit).floor().diff(prepend=weights.new_zeros(1))
    weights = (unit * kept).where(is_small, weights)
    return weights / weights.sum()


def _ess_share(batch: ts.Batch) -> float:
    return effective_size(batch.log_importance_weights) / len(batch)


def _can_be_pooled(batch: ts.Batch) -> bool:
    logs = batch.log_importance_weights
    return effective_size(logs) >= _POOLED_SHARE * max(int(logs.isfinite().sum()), 1)


def _with_weights(batch: ts.Batch, log_weights: Tensor) -> ts.Batch:
    return reweighted_rows(batch, np.arange(len(batch)), log_weights.numpy())
