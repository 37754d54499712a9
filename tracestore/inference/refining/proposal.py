"""Draws from a fitted mixture while the model runs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tracestore.inference.network.heads import draw_index
from tracestore.inference.network.priors import COUNT, Categories, Numbers, as_prior
from tracestore.inference.refining.mixture import WIDE_SHARE, RunMixture, category_probs
from tracestore.inference.refining.table import ChoiceKey, centre_and_log_spread, to_elements
from tracestore.inference.sampling.proposals import prior_draws, where_rows
from tracestore.simulate.values.densities import row_sums
from tracestore.simulate.values.handlers import Handler, Statement, Weighted


class FittedProposal(Handler):
    """A handler that draws the choices of a run from a fitted mixture.

    It changes a run's weight only if it draws an impossible value, which makes the weight zero. The
    caller corrects the other weights with `RunMixture.log_ratio` once the runs are over.
    """

    def __init__(self, mixture: RunMixture) -> None:
        super().__init__()
        self._mixture, self._parents = mixture, mixture.parents.numpy()
        self._shift, self._scale = mixture.shift[..., 0].numpy(), mixture.scale[..., 0].numpy()
        self._coefficients = torch.stack(mixture.gaussians[:2], 2).transpose(0, 1).numpy()
        self._limits = mixture.gaussians.limits.transpose(0, 1).numpy()
        self._columns = {k: own for k, own in mixture.columns.items() if mixture.fitted[own.start]}
        self._wider, self._even_share = mixture.widening

    def begin(self, count: int) -> None:
        self._components = draw_index(self._mixture.shares.expand(count, -1))[:, 0].numpy()
        self._wide = (torch.rand(count) < WIDE_SHARE).numpy()
        self._values = np.zeros((len(self._parents) + 1, count))

    def choose(self, at: Statement, distribution: Any) -> Weighted | None:
        shape = getattr(distribution, "batch_shape", ()) + getattr(distribution, "event_shape", ())
        shape = torch.Size(shape[at.rank :])
        prior = as_prior(distribution, at.count, shape)
        if prior is None or (columns := self._columns.get(ChoiceKey.of(at.address, prior))) is None:
            return None
        rows = np.arange(1) if at.rows is None else at.rows.numpy()
        if isinstance(prior, Categories):
            elements = self._categories(prior, columns, rows)
        else:
            assert isinstance(prior, Numbers)
            elements = to_elements(prior, self._numbers(prior, columns, rows))
        value = prior.to_value(elements)
        possible = (prior.log_prob(elements.nan_to_num()) + row_sums(value * 0)).isfinite()
        if not possible.all():  # The weight is zero, but the model needs a valid value to go on.
            value = where_rows(possible, value, prior_draws(distribution, at.count, shape))
        log_weight = torch.where(possible, 0, -math.inf)
        return (value, log_weight) if at.rank else (value[0], log_weight.item())

    def _numbers(self, prior: Numbers, columns: range, rows: np.ndarray) -> Tensor:
        """Draws a real or integer choice, and returns its coordinates, [rows, size]."""
        own, components = slice(columns.start, columns.stop), self._components[rows]
        shift, scale = self._shift[:, own, None], self._scale[:, own, None]
        described = np.stack([each.numpy(force=True).T for each in centre_and_log_spread(prior)])
        described = np.nan_to_num((described - shift[1:]) / scale[1:], posinf=0, neginf=0)
        drawn = torch.randn(len(columns), len(rows), dtype=torch.float64).numpy()
        drawn *= np.exp(0.5 * self._wider * self._wide[rows])
        inputs = np.ones((3 + self._parents.shape[1], len(rows)))
        for index, column in enumerate(columns):
            inputs[1:3] = described[:, index]
            inputs[3:] = self._values[self._parents[column]][:, rows]
            predicted = self._coefficients[column] @ inputs
            mean, log_variance = predicted[components, :, np.arange(len(rows))].T
            least, most = self._limits[column][components].T
            spread = np.exp(0.5 * np.minimum(np.maximum(log_variance, least), most))
            drawn[index] = (mean + spread * drawn[index]) * scale[0, index] + shift[0, index]
            if prior.kind == COUNT and prior.bounds is not None:
                low, high = (end[:, index].numpy() for end in prior.bounds)
                drawn[index] = drawn[index].round().clip(low + 0.5, high - 0.5)
            self._values[column, rows] = (drawn[index] - shift[0, index]) / scale[0, index]
        return torch.from_numpy(drawn.T)

    def _categories(self, prior: Categories, columns: range, rows: np.ndarray) -> Tensor:
        """Draws the elements of a categorical choice, and returns their indices, [rows, size]."""
        factors = torch.stack([self._mixture.factors[column] for column in columns], 1)
        both = category_probs(prior.probs.log(), factors[self._components[rows]], self._even_share)
        indices = draw_index(both[self._wide[rows].astype(int), np.arange(len(rows))])[..., 0]
        own = slice(columns.start, columns.stop)
        self._values[own, rows] = ((indices.numpy() - self._shift[0, own]) / self._scale[0, own]).T
        return indices.double()
