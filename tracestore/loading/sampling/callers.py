"""Finds the DataLoader, training loop or Accelerate wrapper that is asking for batches.

A sampler must know whether its consumer reads ahead, has restarted or divides the batches, and none
of these libraries tells it. So this module finds them on the call stack and reads their state. It
changes nothing of theirs.

None of them tells what it iterates over that it reads ahead, has restarted, divides the batches or
has a validation set. The only sign is that it is among the callers. Nothing of theirs is changed.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, get_worker_info

_ACCELERATE = ("accelerate.data_loader",)
_SHARDING_WRAPPERS = ("BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher")
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_LENGTH_CHECKS = ("lightning.pytorch.utilities.data", "pytorch_lightning.utilities.data")
_FIT_LOOPS = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_KERAS = tuple(f"keras.src.backend.{name}.trainer" for name in ("torch", "jax", "tensorflow"))


class Consumer(NamedTuple):
    """A DataLoader that is starting a pass.

    Attributes:
        attributes: The `vars` of its iterator, which don't keep the workers alive.
        ahead: How many batches it asks for before its loop has had any.
        in_step: Whether its loop gets each batch in order, as the DataLoader hands it over.
    """

    loader: DataLoader[Any]
    attributes: dict[str, Any]
    ahead: int
    in_step: bool


class Fit(NamedTuple):
    """Where Lightning's training loop stands as it sets up a loader.

    Attributes:
        loader: The DataLoader that it was given, if it was given one.
        epoch: How many epochs have ended.
        steps: How many batches it has trained on, in all epochs.
        within_epoch: Whether it restarts from a checkpoint that was saved before an epoch's end.
        at_last_batch: Whether that checkpoint was saved after the epoch's last batch.
    """

    loader: DataLoader[Any] | None
    epoch: int
    steps: int
    within_epoch: bool
    at_last_batch: bool


def starting_loader() -> Consumer | None:
    """Returns the DataLoader that is making or resetting its iterator in this process, if any."""
    if get_worker_info() is not None:  # A forked worker still has its parent's frames.
        return None
    for variables in _callers(_LOADERS):
        if isinstance(loader := variables.get("loader"), DataLoader) and "self" in variables:
            ahead = loader.num_workers * (loader.prefetch_factor or 0)
            # Accelerate's wrapper holds back one batch.
            in_step = getattr(loader, "in_order", True) and not any(_callers(_ACCELERATE))
            return Consumer(loader, vars(variables["self"]), ahead, in_step)
    return None


def starting_fit() -> Fit | None:
    """Returns the state of Lightning's training loop, if that is asking for the length of a loader
    before starting it."""
    if get_worker_info() is not None:
        return None
    for variables in _callers(_FIT_LOOPS, "setup_data"):
        # It checks the length before it loads states and starts workers, and again afterwards.
        if "max_batches" in variables or not any(_callers(_LENGTH_CHECKS, "has_len_all_ranks")):
            return None
        loop, loaders = variables["self"], (each.get("self") for each in _callers(_LOADERS))
        epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
        loader = next((each for each in loaders if isinstance(each, DataLoader)), None)
        within = loop.restarting and epochs.started > epochs.processed and batches.current.ready
        steps = batches.total.ready
        return Fit(loader, epochs.processed, steps, bool(within), batches.is_last_batch)
    return None


def keras_validation_data(training: object) -> Any:
    """Returns the `validation_data` of the Keras `fit` that is training on this dataset, if any."""
    for variables in _callers(_KERAS, "fit"):
        if variables.get("x") is training:
            return variables.get("validation_data")
    return None


def refuse_second_sharding(world_size: int) -> None:
    """Raises if Accelerate is about to share out what is already one rank's share."""
    if world_size == 1:
        return
    for variables in _callers(_ACCELERATE):
        if type(variables.get("self")).__name__ in _SHARDING_WRAPPERS:
            raise ValueError(
                f"this DataLoader already gives each of the {world_size} ranks its share, and "
                "accelerator.prepare() would share that out again and lose traces. Leave it out "
                "of prepare(), and use make_loader(..., device=accelerator.device)"
            )


def _callers(modules: tuple[str, ...], function: str | None = None) -> Iterator[dict[str, Any]]:
    """Yields the local variables of the calling functions from these modules, innermost first."""
    frame = inspect.currentframe() if any(map(sys.modules.get, modules)) else None
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") in modules and function in (None, frame.f_code.co_name):
            yield frame.f_locals
