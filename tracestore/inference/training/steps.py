"""One step of training: the gradient of a batch, averaged over the ranks, clipped and applied."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

import tracestore as ts
from tracestore.inference.network.network import InferenceNetwork
from tracestore.inference.training import ranks

#: A gradient is clipped at this many times the largest recent norm. A fixed limit would shrink the
#: gradients of some structures more than others, and the network would learn that they are rarer.
_CLIP_FACTOR = 3.0
#: The largest recent norm decays by this factor at each step.
_NORM_DECAY = 0.99


class StepResult(NamedTuple):
    """The outcome of one step, on all ranks together.

    Attributes:
        loss: The mean loss of the step's traces.
        traces, left_out: How many traces the step had, and how many of them weren't finite.
    """

    loss: float
    traces: int
    left_out: int


class Stepper:
    """Takes the optimizer steps of a training run.

    Attributes:
        largest_norm: The largest norm of the recent gradients, which sets the limit for clipping.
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
        """Trains on one batch.

        Args:
            number: How many steps came before this one.
            rate: The learning rate.
            weight: The factor by which this batch's gradient is multiplied.

        Returns:
            The step's loss and counts, or None if the loss or its gradient isn't finite. The
            weights are then unchanged.
        """
        self._seed(number)
        counts = self._network._counts
        before = counts["left_out"]
        for parameter in self._parameters:
            parameter.grad = None
        loss = self._network(batch)
        if loss.requires_grad:
            (loss * weight).backward()
        metrics = [loss.item() * len(batch), len(batch), counts["left_out"] - before]
        total, traces, left_out = ranks.average_gradients(self._parameters, metrics)
        if not math.isfinite(total + self._clip()):
            return None
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        return StepResult(total / traces, round(traces), round(left_out))

    def _seed(self, number: int) -> None:
        """Seeds torch for a step, so that dropout in a user's encoder repeats after resuming."""
        seed = int(np.random.SeedSequence([*self._key, number]).generate_state(1)[0])
        on_cpu = self._parameters[0].device.type == "cpu"
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)

    def _clip(self) -> float:
        """Clips the gradient, and returns its norm before clipping."""
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm().item() if gradients else 0.0
        limit = _CLIP_FACTOR * self.largest_norm
        if norm > limit:
            torch.nn.utils.clip_grad_norm_(self._parameters, limit, foreach=True)
        self.largest_norm = max(_NORM_DECAY * self.largest_norm, min(norm, limit), 1.0)
        return norm
