"""Wraps a posterior from sbi's NPE as a distribution, so that it can serve as a proposal."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints


class EstimatedPosterior(Distribution):
    """The distribution that a `DirectPosterior`'s density estimator gives for its default x.

    sbi's posterior truncates this to the prior's support, and estimates the lost mass by sampling,
    with a different result in each process. The untruncated density is exact, and depends only on
    the network's weights and x.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = constraints.real_vector

    def __init__(self, posterior: Any) -> None:
        if posterior.default_x is None:
            raise ValueError("a posterior needs its observation to be a proposal; set_default_x")
        self.estimator = copy.deepcopy(posterior.posterior_estimator).cpu().eval()
        self.x = posterior.default_x.cpu().reshape(1, *self.estimator.condition_shape)
        super().__init__(event_shape=torch.Size(self.estimator.input_shape), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> EstimatedPosterior:
        other = copy.copy(self)
        Distribution.__init__(other, torch.Size(batch_shape), self.event_shape, validate_args=False)
        return other

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size([*sample_shape, *self.batch_shape])
        draws = self.estimator.sample(torch.Size([shape.numel()]), condition=self.x)
        return draws.reshape(shape + self.event_shape)

    @torch.no_grad()
    def log_prob(self, value: Tensor) -> Tensor:
        rows = value.to(self.x).reshape(-1, 1, *self.event_shape)
        scores = self.estimator.log_prob(rows, condition=self.x)
        return scores.reshape(value.shape[: value.ndim - len(self.event_shape)]).to(value.device)
