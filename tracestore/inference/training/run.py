"""The base class of training runs, which takes steps, keeps the best weights and checkpoints."""

from __future__ import annotations

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from tqdm.auto import tqdm

import tracestore as ts
from tracestore.inference.network import files
from tracestore.inference.network.network import InferenceNetwork
from tracestore.inference.training import ranks
from tracestore.inference.training.steps import Stepper
from tracestore.inference.training.validation import Validation
from tracestore.loading.loader import TraceLoader

logger = logging.getLogger(__name__)

_CHECKPOINT_SECONDS = 30
#: The attributes of a run that a checkpoint stores unchanged, under the same names.
_PROGRESS = ("steps", "traces", "left_out", "recent", "best_loss", "best")


@dataclass(frozen=True)
class Losses:
    """The losses at one evaluation of a training run. `train` returns a list of these records.

    Attributes:
        num_traces: How many traces the run had trained on by then, on all ranks together.
        training: The mean training loss since the previous evaluation.
        validation: The mean loss on the validation traces, or None if there are none.
        left_out: How many of the `num_traces` traces were skipped for a NaN or an infinity.
    """

    num_traces: int
    training: float
    validation: float | None
    left_out: int


@dataclass(frozen=True)
class Settings:
    """The arguments of `train` that decide the course of a run."""

    num_traces: int | None
    learning_rate: float
    seed: int


class OtherRunError(ValueError):
    """A checkpoint can't be resumed, since another network or other settings made it."""


class _DivergedError(Exception):
    """A loss or a gradient is no longer finite. The message says which one."""


class TrainingRun(ABC):
    """One run of training. A subclass decides the learning rate, when to evaluate and when to stop.

    Attributes:
        version: The format version of the run's checkpoints.
        steps: The number of optimizer steps so far.
        traces, left_out: How many traces the ranks have trained on together, and how many of them
            were skipped for a NaN or an infinity.
        recent: The loss of each step since the last evaluation.
        best, best_loss: The network's state with the lowest validation loss, and its loss. Without
            validation traces, `best` is the state at the last evaluation.
    """

    version: ClassVar[int]

    def __init__(
        self,
        network: InferenceNetwork,
        loader: TraceLoader,
        validation: Validation,
        settings: Settings,
    ) -> None:
        self.network, self.loader = network.train(), loader
        self.validation, self.settings = validation, settings
        ranks.share_state(network)
        parameters = [each for each in network.parameters() if each.requires_grad]
        self.stepper = Stepper(network, self._optimizer(parameters), settings.seed)
        self.history: list[Losses] = []
        self.steps = self.traces = self.left_out = 0
        self.recent: list[float] = []
        self.best_loss: float | None = None
        self.best = self._snapshot()

    def resume(self, path: Path, saved: Mapping[str, Any]) -> None:
        """Loads a checkpoint. If it doesn't fit, this raises and leaves the network unchanged."""
        try:
            self._restore(saved)
        except (ValueError, RuntimeError) as error:
            self.network.load_state_dict(self.best)
            raise OtherRunError(
                f"{path} is the checkpoint of another run; remove it or name another file: {error}"
            ) from None

    def complete(self, checkpoint: Path | None) -> list[Losses]:
        """Trains to the end, leaves the best weights in the network and returns the history."""
        if not self.steps:  # The initial weights are kept if training only makes them worse.
            self.best_loss = self.validation.loss(self.network)
        total, batches, saved_at = self.settings.num_traces, self._batches(), time.monotonic()
        quiet = True if ranks.rank() else None  # None shows the bar on a terminal only.
        with tqdm(desc="training", total=total, initial=self.traces, disable=quiet) as bar:
            while not self._is_over():
                self._advance_or_fall_back(next(batches))
                bar.update(min(self.traces, total or self.traces) - bar.n)
                if evaluated := not self.recent:
                    bar.set_postfix(loss=self.history[-1].training, best=self.best_loss)
                # Between evaluations each rank has buffers of its own, which one file can't hold.
                is_late = time.monotonic() > saved_at + _CHECKPOINT_SECONDS
                is_due = evaluated or (is_late and ranks.world_size() == 1)
                if is_due and checkpoint is not None and ranks.rank() == 0:
                    files.write(checkpoint, "checkpoint", self.version, self._state())
                    saved_at = time.monotonic()
        self.network.load_state_dict(self.best)
        ranks.wait_for_all()  # No rank may return before the last checkpoint is written.
        self._report_left_out()
        return self.history

    @abstractmethod
    def _optimizer(self, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        """Returns a new optimizer with one group of parameters."""

    @abstractmethod
    def _advance(self, batch: ts.Batch) -> None:
        """Takes a step, and evaluates if that is due or the run is over."""

    def _is_over(self) -> bool:
        return self.settings.num_traces is not None and self.traces >= self.settings.num_traces

    def _batches(self) -> Iterator[ts.Batch]:
        while True:
            yield from self.loader

    def _advance_or_fall_back(self, batch: ts.Batch) -> None:
        """Takes a step. If training diverges, this restores the best weights and raises."""
        try:
            self._advance(batch)
        except _DivergedError as error:
            self.network.load_state_dict(self.best)
            raise ts.TraceStoreError(
                f"{error} became NaN or infinite after {self.traces:,} traces. The network has its "
                "last good weights again; try a lower learning_rate, and check any encoders of "
                "your own"
            ) from None

    def _step(self, batch: ts.Batch, rate: float, weight: float = 1.0) -> None:
        """Trains on a batch at the learning rate `rate`, with its gradient scaled by `weight`."""
        if (step := self.stepper.step(batch, self.steps, rate, weight)) is None:
            raise _DivergedError("the loss or its gradient")
        self.steps += 1
        self.traces += step.traces
        self.left_out += step.left_out
        self.recent.append(step.loss)

    def _evaluate(self) -> float | None:
        """Returns the validation loss of the current weights, and adds an entry to the history.

        The weights are kept if they are the best so far.
        """
        ranks.merge_buffers(self.network)
        loss = self.validation.loss(self.network)
        if loss is not None and math.isnan(loss):
            raise _DivergedError("the validation loss")
        self.history.append(Losses(self.traces, float(np.mean(self.recent)), loss, self.left_out))
        self.recent = []
        if loss is None or self.best_loss is None or not loss > self.best_loss:
            self.best_loss, self.best = loss, self._snapshot()
        return loss

    def _snapshot(self) -> dict[str, torch.Tensor]:
        return {name: tensor.clone() for name, tensor in self.network.state_dict().items()}

    def _report_left_out(self) -> None:
        if self.left_out == self.traces:
            raise ts.TraceStoreError("every trace has a NaN or an infinity; nothing was learned")
        if self.left_out and ranks.rank() == 0:
            message = "%d of the %d traces trained on had a NaN or an infinity, and were left out"
            logger.warning(message, self.left_out, self.traces)

    def _state(self) -> dict[str, Any]:
        """Returns the content of a checkpoint."""
        return {
            "settings": vars(self.settings),
            "loader": self.loader.state_dict(),
            "network": self.network.state_dict(),
            "optimizer": self.stepper.optimizer.state_dict(),
            "largest_norm": self.stepper.largest_norm,
            "history": list(map(astuple, self.history)),
            "counts": dict(self.network._counts),
            **{name: getattr(self, name) for name in _PROGRESS},
        }

    def _restore(self, saved: Mapping[str, Any]) -> None:
        """Loads the content of a checkpoint, or raises with the reason why it doesn't fit."""
        there, here = dict(saved["settings"]), dict(vars(self.settings))
        if (there["num_traces"] or saved["traces"]) <= (here["num_traces"] or math.inf):
            del here["num_traces"]  # A run may be extended.
        require_same(there, here)
        self.loader.load_state_dict(saved["loader"])
        self.network.load_state_dict(saved["network"])
        self.stepper.optimizer.load_state_dict(saved["optimizer"])
        self.stepper.largest_norm = saved["largest_norm"]
        self.history = [Losses(*entry) for entry in saved["history"]]
        dict.update(self.network._counts, saved["counts"])
        vars(self).update({name: saved[name] for name in _PROGRESS})


def require_same(there: Mapping[str, Any], here: Mapping[str, Any], whose: str = "") -> None:
    """Raises a ValueError that names the first field in which a run differs from a checkpoint.

    Args:
        there, here: The fields of the checkpoint, and the fields of the current run.
        whose: The text before the field's name in the message, such as "the network's ".
    """
    for name, value in here.items():
        if there.get(name) != value:
            raise ValueError(f"{whose}{name} is {there.get(name)!r} there and {value!r} here")
