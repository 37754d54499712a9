"""Resumes a checkpoint of version 1 exactly as the release that wrote it would have.

Such a run uses Adam with a cosine schedule, holds no traces out, and reads in the loader's default
order. Its checkpoint has weights but no blueprint, so the network is rebuilt from its dataset.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal, cast

import torch

import tracestore as ts
from tracestore.inference.network.network import InferenceNetwork, rebuild_as_version_1
from tracestore.inference.training.run import OtherRunError, Settings, TrainingRun
from tracestore.inference.training.traces import loader_for
from tracestore.inference.training.validation import Validation, require_usable
from tracestore.loading.sample import Traces

_NUM_TRACES, _LEARNING_RATE, _BATCH_SIZE = 500_000, 0.005, 256
_EVALUATIONS, _FEWEST_STEPS_BETWEEN = 20, 10
_VALIDATION_BATCHES = 32
_WARM_UP_STEPS = 20


@contextmanager
def old_run(
    network: InferenceNetwork,
    dataset: Traces,
    num_traces: int | None,
    validation: Traces | Literal[False] | None,
    batch_size: int | None,
    learning_rate: float | None,
    seed: int,
    device: torch.device,
) -> Iterator[TrainingRun]:
    """Sets up a run from the arguments of `train`, with the defaults of version 1.

    The network's layers are replaced by layers of version 1. They are put back if the checkpoint
    turns out to belong to another run.
    """
    rate = _LEARNING_RATE if learning_rate is None else float(learning_rate)
    settings = Settings(num_traces or _NUM_TRACES, rate, seed)
    if not isinstance(dataset, ts.TraceStream):
        batch_size = batch_size or _BATCH_SIZE
    loader, held_out = loader_for(dataset, batch_size, seed, device), []
    if validation is not None and validation is not False:
        require_usable(validation, dataset, settings.num_traces)
        batches = ts.make_loader(validation, _BATCH_SIZE, rank=0, world_size=1)
        held_out = list(islice(batches, _VALIDATION_BATCHES))
    core = network.core
    rebuild_as_version_1(network)
    try:
        yield _CosineRun(network.to(device), loader, Validation(held_out, device), settings)
    except OtherRunError:
        network.core = core.to(device)
        raise


class _CosineRun(TrainingRun):
    """A run of version 1, whose learning rate warms up and then follows a cosine down to zero."""

    version = 1

    def _optimizer(self, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        return torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)

    def _advance(self, batch: ts.Batch) -> None:
        before, total = self.traces, cast(int, self.settings.num_traces)
        cosine = (1 + math.cos(math.pi * before / total)) / 2
        warm_up = min((self.steps + 1) / _WARM_UP_STEPS, 1)
        self._step(batch, self.settings.learning_rate * cosine * warm_up)
        is_due = self.traces * _EVALUATIONS // total > before * _EVALUATIONS // total
        if (is_due and len(self.recent) >= _FEWEST_STEPS_BETWEEN) or self._is_over():
            self._evaluate()
