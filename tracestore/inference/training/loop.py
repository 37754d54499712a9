"""The function `train`, which sets up a training run from its arguments and completes it."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

import torch

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.inference.network import files
from tracestore.inference.network.network import InferenceNetwork, weighted_by
from tracestore.inference.network.weights import weighting_of
from tracestore.inference.training import ranks
from tracestore.inference.training.batch_norm import allowing_single_traces
from tracestore.inference.training.run import Losses, Settings, TrainingRun
from tracestore.inference.training.schedule import LEARNING_RATE
from tracestore.inference.training.scheduled_run import ScheduledRun
from tracestore.inference.training.traces import mixing_loader_for, refit, split_off_validation
from tracestore.inference.training.validation import Validation
from tracestore.inference.v1 import resuming
from tracestore.loading.sample import Traces, count_traces

logger = logging.getLogger(__name__)

#: The length of a run without `num_traces` whose dataset is too small to hold any traces out.
_EPOCHS_WITHOUT_VALIDATION = 20


def train(
    network: InferenceNetwork,
    dataset: Traces,
    *,
    num_traces: int | None = None,
    validation: ts.OfflineDataset | ts.OnlineDataset | Literal[False] | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
) -> list[Losses]:
    """Trains a network in place, and returns the history of its losses.

    The network ends with the weights that had the lowest validation loss. Under torchrun, every
    rank makes the same call, and the ranks share out the traces.

    Args:
        network: The network to train. A trained one goes on from its current weights.
        dataset: The traces to train on: a dataset, a part of one, an online dataset or a stream.
        num_traces: How many traces to train on, on all ranks together, in as many epochs as that
            takes. By default training stops when the validation loss no longer improves.
        validation: The traces to validate on. By default a stable part of `dataset` is held out. A
            dataset of your own must share no trace with `dataset`, and at most 8,192 of its traces
            are used. With False nothing is held out, and `num_traces` is required.
        batch_size: The number of traces in a batch of one rank. By default it is a stream's own
            batch size, or else one that suits the length of the traces.
        learning_rate: The peak learning rate, 0.005 by default. The rate is halved whenever the
            validation loss stalls.
        seed: The seed for the order of the batches, and for dropout in your own encoders.
        checkpoint: The path of a file that is written during training. If the file exists, the run
            resumes from it.
        device: The device to train on. By default it is the one that the network is on. Under
            torchrun, "cuda" means the GPU of the local rank.

    Returns:
        A record for each evaluation, in order. Its `num_traces` counts the traces trained on so
        far, `training` and `validation` are the mean losses, and `left_out` counts the traces that
        were skipped for a NaN or an infinity. `validation` is None if nothing is held out.

    Raises:
        ValueError: If the validation set shares traces with `dataset`, or if the checkpoint belongs
            to another run.
        TraceStoreError: If the loss becomes NaN or infinite. The network then has its last good
            weights.
    """
    if not isinstance(network, InferenceNetwork):
        raise TypeError(f"train takes an InferenceNetwork first, not a {type(network).__name__}")
    if not isinstance(dataset, Traces):
        raise TypeError(f"train takes a dataset or a stream second, not a {type(dataset).__name__}")
    if next(network.parameters()).dtype != torch.float32:
        raise TypeError("the network computes in float32, whatever its data; call network.float()")
    num_traces = None if num_traces is None else whole_number("num_traces", num_traces)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    seed = whole_number("seed", seed, minimum=0)
    target = ranks.join(next(network.parameters()).device if device is None else device)
    path = None if checkpoint is None else Path(checkpoint)
    version, saved = files.read(path, "checkpoint") if path and path.exists() else (None, {})

    with ExitStack() as stack:
        stack.callback(network.train, network.training)
        stack.enter_context(torch.random.fork_rng([target] if target.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        start = resuming.old_run if version == 1 else _new_run
        arguments = num_traces, validation, batch_size, learning_rate, seed, target
        run = stack.enter_context(start(network, dataset, *arguments))
        stack.enter_context(allowing_single_traces(network))
        if not isinstance(dataset, ts.TraceStream):  # A stream keeps the network's own weighting.
            stack.enter_context(weighted_by(network, weighting_of(run.loader.dataset)))
        if path and saved:
            run.resume(path, saved)
        history = run.complete(path)
        network._record.recent_gain = _recent_gain(history)
        return history


def _recent_gain(history: list[Losses]) -> float:
    """Returns by how much the best validation loss fell in the last third of a run."""
    scored = [(each.num_traces, each.validation) for each in history if each.validation is not None]
    earlier = [loss for traces, loss in scored if traces <= 0.7 * history[-1].num_traces]
    return min(earlier) - min(loss for _, loss in scored) if earlier else 0.0


@contextmanager
def _new_run(
    network: InferenceNetwork,
    dataset: Traces,
    num_traces: int | None,
    validation: Traces | Literal[False] | None,
    batch_size: int | None,
    learning_rate: float | None,
    seed: int,
    device: torch.device,
) -> Iterator[TrainingRun]:
    """Sets up a run of the current format version from the arguments of `train`.

    A stream is read through a copy. When the run has ended, the user's stream moves to the epoch
    after the last one that was read.
    """
    if validation is False and num_traces is None:
        raise ValueError("with validation=False nothing tells when to stop; give num_traces too")
    training, held_out = split_off_validation(network, dataset, validation, num_traces)
    refit(network, dataset, training)
    if isinstance(dataset, ts.TraceStream):
        batch_size = batch_size or dataset.batch_size
    batch_size = batch_size or network.core.batch_size
    loader = mixing_loader_for(training, batch_size, seed, device)
    if num_traces is None and not held_out:
        num_traces = _EPOCHS_WITHOUT_VALIDATION * count_traces(dataset)
        logger.warning(
            "%r has too few traces to hold any out, so training stops after %d",
            dataset,
            num_traces,
        )
    rate = LEARNING_RATE if learning_rate is None else float(learning_rate)
    settings = Settings(num_traces, rate, seed)
    yield ScheduledRun(
        network.to(device), loader, Validation(held_out, device), settings, batch_size
    )
    if isinstance(dataset, ts.TraceStream):
        dataset.set_epoch(loader.epoch + 1)
