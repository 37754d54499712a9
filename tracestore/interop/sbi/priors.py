"""Compares the distributions that theta was stored with to the one that sbi is given.

They are compared by their densities at the stored values and by their supports, so neither their
classes nor the division of theta into addresses matters.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from sbi.utils.sbiutils import within_support

from tracestore.errors import NotStackableError, UnknownFamilyError
from tracestore.interop.sbi.simulations import Simulations
from tracestore.loading.batch.batch import Batch
from tracestore.simulate.values.densities import in_support, log_density, row_sums

#: For each address of theta, the distributions and the values of some traces.
_Parts = list[tuple[Any, torch.Tensor]]

#: The absolute and relative tolerances for the rounding of log densities.
_ABSOLUTE, _RELATIVE = 1e-3, 1e-4
#: The number of draws for comparing supports, and the share of them that rounding may put outside.
_PROBES, _OUTSIDE_SHARE = 4000, 1e-3
#: If this share of the traces has the given prior and others don't, the dataset mixes priors.
_MIXED = 0.25
#: The significance level for the tests of two samples, and their number of random directions.
_SIGNIFICANCE, _DIRECTIONS = 1e-8, 32


def stored_log_prior(simulations: Simulations, batch: Batch) -> torch.Tensor:
    """Returns each trace's stored log prior of theta, or NaN, as a [batch] tensor."""
    total = torch.full([len(batch)], math.nan, dtype=torch.float64)
    for rows, parts in _stored(simulations, batch):
        with suppress(NotImplementedError):  # A simulator's own family may only sample.
            total[rows] = _joint(parts)
    return total


@torch.no_grad()
def fits_stored_prior(simulations: Simulations, distribution: Any, weighted: bool) -> bool:
    """Returns False if theta's stored priors show that it doesn't have this distribution.

    Args:
        weighted: Whether the traces have weights, and so aren't plain draws of the stored prior.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _fits(simulations, distribution, weighted)


def _fits(simulations: Simulations, distribution: Any, weighted: bool) -> bool:
    given, first = None, None
    gaps, tolerance = torch.empty(0, dtype=torch.float64), _ABSOLUTE
    count, equal, is_conditional = 0, 0, False
    for batch in simulations.dataset._source.scan():
        stored = stored_log_prior(simulations, batch)
        if not (known := stored.isfinite()).any():
            continue
        given, theta = given or _Given(distribution), simulations.pairs(batch)[0][known].flatten(1)
        if theta.shape[1] != given.draws.shape[1]:
            return False
        for _, parts in _stored(simulations, batch):
            first = first or parts
            is_conditional = is_conditional or _differ_by_row(parts)
        gap = given.log_density(theta) - stored[known]
        tolerance = max(tolerance, _ABSOLUTE + _RELATIVE * float(stored[known].abs().max()))
        gaps = torch.stack(torch.cat([gaps, gap]).aminmax())
        count, equal = count + len(gap), equal + int((gap.abs() <= tolerance).sum())
    if given is None or first is None:
        return True
    if is_conditional and equal == count:
        return True
    if gaps.isnan().any() or (is_conditional and equal < _MIXED * count):
        # A prior that depends on other choices is stored given those, and not as a marginal.
        return weighted or _are_alike(simulations.pilot()[0].flatten(1), given.draws)
    # A constant gap is that of a density that isn't normalized, if the supports are the same.
    return float(gaps.diff()) <= 2 * tolerance and _have_one_support(first, given)


class _Given:
    """Wraps a prior or proposal for sbi, so that it draws and scores flat vectors on the CPU."""

    def __init__(self, distribution: Any) -> None:
        draws = distribution.sample((_PROBES,))
        self._distribution, self._like = distribution, draws[0]
        self.draws = draws.reshape(_PROBES, -1).cpu()

    def log_density(self, theta: torch.Tensor) -> torch.Tensor:
        """Returns each row's log density: -inf outside the support, and NaN if undefined."""
        try:
            scores = self._scores(theta)
        except (NotImplementedError, AttributeError):
            return torch.full([len(theta)], math.nan, dtype=torch.float64)
        if (outside := scores.isneginf()).any():  # Rounding may have moved a value onto a bound.
            centre = self.draws.median(0).values.to(theta)
            scores[outside] = self._scores(theta[outside].nextafter(centre))
        return scores

    def _scores(self, theta: torch.Tensor) -> torch.Tensor:
        values = theta.reshape(-1, *self._like.shape).to(self._like)
        inside = within_support(self._distribution, values).reshape(len(theta), -1).all(1)
        scores = torch.full([len(theta)], -math.inf, dtype=torch.float64)
        if count := int(inside.sum()):
            found = self._distribution.log_prob(values[inside]).reshape(count, -1)
            scores[inside.cpu()] = found.sum(1).cpu().double()
        return scores


def _stored(simulations: Simulations, batch: Batch) -> Iterator[tuple[torch.Tensor, _Parts]]:
    """Yields the rows of each sub-batch with stored priors, and theta's priors and values there.

    The values are rounded to float32, as sbi gets them.
    """
    for sub in batch.sub_batches:
        parts = []
        with suppress(UnknownFamilyError, NotStackableError):
            parts = [(sub.distribution(key), sub[key]) for key in simulations.theta]
        if parts and all(hasattr(prior, "log_prob") for prior, _ in parts):
            yield sub.rows, [(prior, values.float().to(values)) for prior, values in parts]


def _joint(parts: _Parts) -> torch.Tensor:
    """Returns each row's log density, summed over the addresses of theta."""
    return torch.stack([row_sums(log_density(*part)).double() for part in parts]).sum(0)


def _differ_by_row(parts: _Parts) -> bool:
    """Returns whether a value has another density under the prior of the next trace."""
    moved = _joint([(prior, values.roll(1, 0)) for prior, values in parts]).roll(-1)
    return not torch.allclose(moved, _joint(parts), equal_nan=True)


def _have_one_support(parts: _Parts, given: _Given) -> bool:
    """Returns whether the stored and the given distribution allow each other's draws."""
    rows, sizes = len(parts[0][1]), [values[0].numel() for _, values in parts]
    rounds, stored_draws = -(-_PROBES // rows), []
    given_draws = given.draws[torch.arange(rounds * rows) % _PROBES].split(sizes, 1)
    for (prior, values), draws in zip(parts, given_draws):
        inside = in_support(prior, draws.reshape(rounds, *values.shape))
        if inside.double().mean() < 1 - _OUTSIDE_SHARE:
            return False
        with suppress(NotImplementedError):
            own = prior.sample((rounds,)).expand(rounds, *values.shape)
            stored_draws.append(own.reshape(rounds * rows, -1).float())
    if len(stored_draws) < len(parts):
        return True
    outside = given.log_density(torch.cat(stored_draws, 1)).isneginf()
    return float(outside.double().mean()) <= _OUTSIDE_SHARE


def _are_alike(theta: torch.Tensor, draws: torch.Tensor) -> bool:
    """Returns whether two samples pass Kolmogorov-Smirnov tests along several directions."""
    first, second = (each.float().double().numpy() for each in (theta, draws))
    spread, width = np.subtract(*np.quantile(second, [0.9, 0.1], axis=0)), first.shape[1]
    mixed = np.random.default_rng(0).normal(size=(width, _DIRECTIONS))
    mixed /= np.where(spread > 0, spread, 1)[:, None]
    # Sums are rounded, so that equal values of a discrete prior stay equal.
    views = [np.sort(np.hstack([each, (each @ mixed).round(6)]).T) for each in (first, second)]
    size = len(first) * len(second) / (len(first) + len(second))
    limit = math.sqrt(math.log(2 * len(views[0]) / _SIGNIFICANCE) / (2 * size))
    for samples in zip(*views):
        points = np.concatenate(samples)
        one, other = (each.searchsorted(points, "right") / len(each) for each in samples)
        if abs(one - other).max() > limit:
            return False
    return True
