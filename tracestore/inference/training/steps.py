"""One step of training: the gradient of a batch, averaged over the ranks, clipped and applied."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

import tracestore as ts
from tracestore.inference.network.network import InferenceNetwork
from tracestore.inference.training import ranks

#: A gradient is clipped at this many times the largest of late. A fixed limit would shrink the
#: batches of some structures more than others, and the network would learn that they are rarer.
_SPIKE, _MEMORY = 3.0, 0.99


class StepResult(NamedTuple):
    """The mean loss of a step, its traces and those that were left out, on all ranks together."""

    loss: float
    traces: int
    left_out: int


class Stepper:
    """Takes an optimizer's steps.

    Attributes:
        largest_norm: The largest norm of the recent gradients.
    """

    def __init__(
        self, network: InferenceNetwork, optimizer: torch.optim.Optimizer, seed: int
    ) -> None:
        self.optimizer, self.largest_norm = optimizer, 1.0
        self._network, self._key = network, (seed, ranks.rank())
        self._parameters = optimizer.param_groups[0]["params"]

    def step(
        self, batch: ts.Batch, number: int, rate: float, weight: float = 1.0
    ) -> StepResult | None:
        """Trains on a batch. Returns None, with the weights as they were, if the loss or its
        gradient isn't finite.

        Args:
            number: How many steps came before.
            weight: The factor of this batch's gradient.
        """
        self._seed(number)
        counts = self._network._counts
        before = counts["left_out"]
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._network(batch)
        if loss.requires_grad:
            (loss * weight).backward()
        figures = [loss.item() * len(batch), len(batch), counts["left_out"] - before]
        total, traces, left_out = ranks.average_gradients(self._parameters, figures)
        if not math.isfinite(total + self._clip()):
            return None
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return StepResult(total / traces, round(traces), round(left_out))

    def _seed(self, number: int) -> None:
        """Makes dropout in a user's encoder draw the same after resuming."""
        seed = int(np.random.SeedSequence([*self._key, number]).generate_state(1)[0])
        on_cpu = self._parameters[0].device.type == "cpu"
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)

    def _clip(self) -> float:
        """Clips the gradient, and returns the norm that it had."""
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm().item() if gradients else 0.0
        limit = _SPIKE * self.largest_norm
        if norm > limit:
            torch.nn.utils.clip_grad_norm_(self._parameters, limit, foreach=True)
        self.largest_norm = max(_MEMORY * self.largest_norm, min(norm, limit), 1.0)
        return norm
