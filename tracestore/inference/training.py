"""A plain training loop: Adam with a cosine schedule, on one process or on many ranks."""

from __future__ import annotations

import atexit
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from tqdm.auto import tqdm

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.inference import files
from tracestore.inference.network import InferenceNetwork, training_counts, weighted_by
from tracestore.inference.weights import Weighting, weighting_of
from tracestore.loading.held_out import require_held_out

logger = logging.getLogger(__name__)

Traces = Any  # What make_loader takes.

_EVALUATIONS, _FEWEST_STEPS_BETWEEN = 20, 10
_MOST_VALIDATION_TRACES = 8192
_CHECKPOINT_SECONDS = 30
_WARM_UP_STEPS = 20
#: A gradient is clipped at this many times the largest of late. A fixed limit would shrink the
#: batches of some structures more than others, and the network would learn that they are rarer.
_SPIKE, _MEMORY = 3.0, 0.99


@dataclass(frozen=True)
class Losses:
    """One entry of the history.

    Attributes:
        num_traces: How many the run had trained on by then, on all ranks together.
        training: The mean loss since the entry before.
        validation: None if no validation dataset was given.
        left_out: How many of those traces were left out, since they weren't finite.
    """

    num_traces: int
    training: float
    validation: float | None
    left_out: int


def train(
    network: InferenceNetwork,
    dataset: Traces,
    *,
    num_traces: int = 500_000,
    validation: Traces | None = None,
    batch_size: int | None = None,
    learning_rate: float = 0.005,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
) -> list[Losses]:
    """Trains a network, and returns the losses at about twenty points of the run.

    Args:
        dataset: A dataset, a part of one, an online dataset or a stream.
        num_traces: How many to train on, on all ranks together, in as many epochs as that takes.
        validation: The network ends with the weights that did best on these traces. Of more than
            8,192, a fixed sample is used. It must share no trace with `dataset`.
        batch_size: For each rank. By default 256, or a stream's own.
        learning_rate: The largest. It falls to zero by the end of the run.
        checkpoint: A file that is written as training goes. If it exists, the run goes on from it.
        device: By default, the one that the network is on. Under torchrun, "cuda" is the rank's.
    """
    if not isinstance(network, InferenceNetwork):
        raise TypeError(f"train takes an InferenceNetwork first, not a {type(network).__name__}")
    target = _join_ranks(next(network.parameters()).device if device is None else device)
    order: dict[str, Any] = {"batch_size": batch_size}
    if not isinstance(dataset, ts.TraceStream):
        order = {"batch_size": 256 if batch_size is None else batch_size, "seed": seed}
    loader = ts.make_loader(dataset, device=None if target.type == "cpu" else target, **order)
    _require_all_ranks(loader.sampler)
    settings = {
        "num_traces": whole_number("num_traces", num_traces),
        "learning_rate": float(learning_rate),
        "seed": whole_number("seed", seed, minimum=0),
    }
    held_out, was_training = _held_out(validation, target), network.training
    if validation is not None:
        require_held_out(dataset, validation, num_traces)
    run = _Run(network.to(target), loader, held_out, settings)
    with ExitStack() as stack:
        stack.callback(network.train, was_training)
        stack.enter_context(torch.random.fork_rng([target] if target.type == "cuda" else []))
        stack.enter_context(torch.enable_grad())
        if not isinstance(dataset, ts.TraceStream):  # A stream can't be sampled without moving it.
            stack.enter_context(weighted_by(network, weighting_of(dataset)))
        run.complete(None if checkpoint is None else Path(checkpoint))
    return run.history


class _Run:
    def __init__(
        self,
        network: InferenceNetwork,
        loader: Any,
        held_out: list[ts.Batch],
        settings: Any,
    ) -> None:
        self.network, self.loader, self.held_out = network, loader, held_out
        self.settings, self.rank = settings, loader.sampler.rank
        logs = [batch.log_importance_weights.cpu() for batch in held_out]
        self.held_out_weighting = Weighting.fit(torch.cat([torch.empty(0), *logs]))
        self.shared = dist.is_initialized() and dist.get_world_size() > 1
        self.parameters = [each for each in network.parameters() if each.requires_grad]
        self.optimizer = torch.optim.Adam(self.parameters, betas=(0.9, 0.99), fused=True)
        for tensor in network.state_dict().values() if self.shared else ():
            dist.broadcast(tensor, 0)
        self.history: list[Losses] = []
        self.steps = self.traces = self.left_out = 0
        self.recent: list[float] = []
        self.largest_norm = 1.0
        self.best_loss: float | None
        self.best_loss, self.best = self._validation_loss(), _snapshot(network)

    def complete(self, checkpoint: Path | None) -> None:
        if checkpoint is not None and checkpoint.exists():
            self._restore(checkpoint)
        total, saved = self.settings["num_traces"], time.monotonic()
        batches = self._batches()
        quiet = True if self.rank else None  # None shows the bar on a terminal only.
        with tqdm(desc="training", total=total, initial=self.traces, disable=quiet) as bar:
            while self.traces < total:
                before = self.traces
                self._step(next(batches))
                bar.update(min(self.traces, total) - before)
                due = self.traces * _EVALUATIONS // total > before * _EVALUATIONS // total
                if (due and len(self.recent) >= _FEWEST_STEPS_BETWEEN) or self.traces >= total:
                    self._evaluate()
                    bar.set_postfix(loss=self.history[-1].training, best=self.best_loss)
                due = not self.recent or time.monotonic() > saved + _CHECKPOINT_SECONDS
                if due and checkpoint is not None and self.rank == 0:
                    self._save(checkpoint)
                    saved = time.monotonic()
        self.network.load_state_dict(self.best)
        if self.shared:
            dist.barrier()  # No rank goes on before the last checkpoint is there.
        if self.left_out == self.traces:
            raise ts.TraceStoreError("every trace has a NaN or an infinity; nothing was learned")
        if self.left_out and self.rank == 0:
            message = "%d of the %d traces trained on had a NaN or an infinity, and were left out"
            logger.warning(message, self.left_out, self.traces)

    def _batches(self) -> Iterator[ts.Batch]:
        while True:
            yield from self.loader

    def _step(self, batch: ts.Batch) -> None:
        # Dropout in a user's encoder must draw the same after resuming.
        key = [self.settings["seed"], self.rank, self.steps]
        seed = int(np.random.SeedSequence(key).generate_state(1)[0])
        on_cpu = self.parameters[0].device.type == "cpu"
        (torch.default_generator.manual_seed if on_cpu else torch.manual_seed)(seed)
        counts = training_counts(self.network)
        before = counts["left_out"]
        self.optimizer.zero_grad()
        loss = self.network(batch)
        if loss.requires_grad:
            loss.backward()
        figures = [loss.item() * len(batch), len(batch), counts["left_out"] - before]
        total, traces, left_out = self._averaged(figures) if self.shared else figures
        limit = _SPIKE * self.largest_norm
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, limit, foreach=True).item()
        if not math.isfinite(total + norm):
            raise self._diverged("the loss or its gradient")
        self.largest_norm = max(_MEMORY * self.largest_norm, min(norm, limit), 1.0)
        cosine = (1 + math.cos(math.pi * self.traces / self.settings["num_traces"])) / 2
        rate = self.settings["learning_rate"] * cosine * min((self.steps + 1) / _WARM_UP_STEPS, 1)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.steps, self.traces = self.steps + 1, self.traces + round(traces)
        self.left_out += round(left_out)
        self.recent.append(total / traces)

    def _averaged(self, figures: list[Any]) -> list[float]:
        """Averages the gradients over the ranks, and adds up their figures, in one message."""
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        flat = torch.cat([*(part.flatten() for part in parts), parts[0].new_tensor(figures)])
        dist.all_reduce(flat)
        *gradients, sums = flat.split([*(part.numel() for part in parts), len(figures)])
        for parameter, gradient in zip(self.parameters, gradients):
            parameter.grad = (gradient / dist.get_world_size()).view_as(parameter).to(parameter)
        return sums.tolist()

    def _evaluate(self) -> None:
        for buffer in self.network.buffers() if self.shared else ():  # Such as a BatchNorm's.
            dist.broadcast(buffer, 0)
        loss = self._validation_loss()
        if loss is not None and math.isnan(loss):
            raise self._diverged("the validation loss")
        self.history.append(Losses(self.traces, float(np.mean(self.recent)), loss, self.left_out))
        self.recent = []
        if loss is None or self.best_loss is None or not loss >= self.best_loss:
            self.best_loss, self.best = loss, _snapshot(self.network)

    @torch.no_grad()
    def _validation_loss(self) -> float | None:
        with weighted_by(self.network.eval(), self.held_out_weighting):
            losses = [self.network(batch).item() * len(batch) for batch in self.held_out]
        self.network.train()
        return sum(losses) / sum(map(len, self.held_out)) if losses else None

    def _diverged(self, what: str) -> Exception:
        self.network.load_state_dict(self.best)
        return ts.TraceStoreError(
            f"{what} became NaN or infinite after {self.traces:,} traces. The network has its last "
            "good weights again; try a lower learning_rate, and check any encoders of your own"
        )

    def _save(self, path: Path) -> None:
        parts = {name: getattr(self, name).state_dict() for name in _PARTS}
        progress = {name: getattr(self, name) for name in _PROGRESS}
        history, counts = list(map(astuple, self.history)), dict(training_counts(self.network))
        about = {"settings": self.settings, "history": history, "counts": counts}
        files.write(path, "checkpoint", {**parts, **progress, **about})

    def _restore(self, path: Path) -> None:
        saved = files.read(path, "checkpoint")
        try:
            for name, value in self.settings.items():
                there = saved["settings"][name]
                if there > value if name == "num_traces" else there != value:
                    raise ValueError(f"{name} is {there} there and {value} here")
            for name in _PARTS:
                getattr(self, name).load_state_dict(saved[name])
        except (ValueError, RuntimeError) as error:
            self.network.load_state_dict(self.best)
            raise ValueError(
                f"{path} is the checkpoint of another run; remove it or name another file: {error}"
            ) from None
        vars(self).update({name: saved[name] for name in _PROGRESS})
        self.history = [Losses(*entry) for entry in saved["history"]]
        dict.update(training_counts(self.network), saved["counts"])


_PARTS = ("loader", "network", "optimizer")
_PROGRESS = ("steps", "traces", "left_out", "recent", "largest_norm", "best_loss", "best")


def _snapshot(network: InferenceNetwork) -> dict[str, torch.Tensor]:
    return {name: tensor.clone() for name, tensor in network.state_dict().items()}


def _held_out(validation: Traces | None, device: torch.device) -> list[ts.Batch]:
    """Every rank scores the same traces, so all keep the same weights."""
    if validation is None:
        return []
    if isinstance(validation, ts.TraceStream):
        raise TypeError("validation must be a dataset or a part of one, not a stream")
    if not len(validation):
        raise ValueError("the validation dataset is empty")
    loader = ts.make_loader(validation, 256, rank=0, world_size=1)
    return [batch.to(device) for batch in islice(loader, _MOST_VALIDATION_TRACES // 256)]


def _require_all_ranks(sampler: Any) -> None:
    """Raises unless the loader's shares are those of the processes that average their gradients."""
    group = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if (sampler.rank, sampler.world_size) != group:
        found = "is rank {} of {} in its process group".format(*group)
        raise ValueError(
            f"the traces are shared out for rank {sampler.rank} of {sampler.world_size}, but this "
            f"process {found if dist.is_initialized() else 'would train alone on that share'}. "
            "Leave out a stream's rank and world_size, and to train on several ranks, start the "
            "program with torchrun or call torch.distributed.init_process_group first"
        )


def _join_ranks(device: Any) -> torch.device:
    """Starts the process group under a launcher, and returns this rank's device."""
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no CUDA device")
    if device.type == "cuda" and device.index is None:
        device = torch.device(
            "cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        )
        torch.cuda.set_device(device)
    launched = all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))
    if launched and os.environ["WORLD_SIZE"] != "1" and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return device
