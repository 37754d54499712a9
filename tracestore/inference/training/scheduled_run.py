"""The training run of the current format version."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

import tracestore as ts
from tracestore.inference.network.network import InferenceNetwork, identity_of
from tracestore.inference.training import ranks
from tracestore.inference.training.averaging import AveragedWeights
from tracestore.inference.training.run import Settings, TrainingRun, require_same
from tracestore.inference.training.schedule import BETAS, WEIGHT_DECAY, Schedule
from tracestore.inference.training.validation import Validation
from tracestore.loading.loader import TraceLoader
from tracestore.loading.sketch import TraceSketch


class ScheduledRun(TrainingRun):
    """A run with AdamW that follows a `Schedule`, and validates and keeps the averaged weights.

    It ends after `num_traces` traces. Without that setting, it ends when the schedule is over.

    Args:
        batch_size: The number of traces in a full batch of the loader.
    """

    version = 2

    def __init__(
        self,
        network: InferenceNetwork,
        loader: TraceLoader,
        validation: Validation,
        settings: Settings,
        batch_size: int,
    ) -> None:
        super().__init__(network, loader, validation, settings)
        self._schedule, self._average = Schedule(), AveragedWeights(network)
        self._batch_size = batch_size
        batches = max(validation.num_batches, validation.num_traces / batch_size)
        #: How many batches, of at most the training size, each rank scores in an evaluation.
        self._scored_batches = math.ceil(batches / ranks.world_size())

    def _optimizer(self, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        fused = parameters[0].device.type in ("cpu", "cuda")  # Not every device has the kernel.
        return torch.optim.AdamW(parameters, betas=BETAS, weight_decay=WEIGHT_DECAY, fused=fused)

    def _advance(self, batch: ts.Batch) -> None:
        rate = self.settings.learning_rate * self._schedule.rate_share(self.steps)
        # The loss is a mean, so the traces of a short batch would count for more than others.
        self._step(batch, rate, weight=len(batch) / self._batch_size)
        self._average.update(self.steps)
        if self._schedule.is_due(self.steps, self._scored_batches):
            self._schedule.record(self.steps, self._evaluate())
        elif self._is_over():  # Recording this one would change the schedule of an extended run.
            self._evaluate()

    def _is_over(self) -> bool:
        return self._schedule.is_over if self.settings.num_traces is None else super()._is_over()

    def _evaluate(self) -> float | None:
        with self._average.applied():
            return super()._evaluate()

    def _state(self) -> dict[str, Any]:
        return {
            **super()._state(),
            "identity": identity_of(self.network),
            "schedule": vars(self._schedule),
            "average": self._average.tensors,
            "seen": vars(self.network._record.seen),
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        require_same(saved["identity"], identity_of(self.network), "the network's ")
        there, here = saved["best_loss"] is not None, self.validation.num_traces > 0
        require_same({"validation": there}, {"validation": here})
        super()._restore(saved)
        self._schedule = Schedule(**saved["schedule"])
        self._average.load(saved["average"])
        self.network._record.seen = TraceSketch(**saved.get("seen", {}))
        self._score_best_again()

    def _score_best_again(self) -> None:
        """Scores the best weights on the current validation sample, and shifts the loss to beat.

        Later losses are then comparable with the checkpoint's. The sample may have changed, since
        an extended run may take a larger one, and a user may pass another validation set.
        """
        current, before = self._snapshot(), self.best_loss
        self.network.load_state_dict(self.best)
        self.best_loss = self.validation.loss(self.network)
        self.network.load_state_dict(current)
        if self.best_loss is not None and before is not None:
            change = self.best_loss - before
            self._schedule.loss_to_beat += change if math.isfinite(change) else 0
