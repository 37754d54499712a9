"""Trains the guide of Pyro's compiled importance sampling (CSIS) on stored traces."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from pyro import poutine
from pyro.infer import CSIS

from tracestore.errors import TraceStoreError
from tracestore.interop.pyro.sites import to_pyro_trace
from tracestore.loading.batch.batch import Batch
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.held_out import require_held_out
from tracestore.loading.loader import make_loader
from tracestore.loading.stream.stream import TraceStream


class OfflineCSIS(CSIS):
    """A `pyro.infer.CSIS` whose training steps take stored traces, and don't run the model.

    Use `step`, `validation_loss` and `run` as in Pyro.

    Args:
        model, guide, optim: The Pyro model, its guide and a Pyro optimizer, as for `CSIS`.
        dataset: An `OfflineDataset` or a `TraceStream` of the model's traces. When an epoch ends,
            the next one starts.
        num_inference_samples: The number of importance samples that `run` draws.
        training_batch_size: The number of traces in a step. The default is 10, or a stream's own
            batch size.
        validation_batch_size: The number of traces in the validation batch.
        validation_dataset: The source of the validation batch, which is otherwise drawn from the
            model. It must share no trace with `dataset`.
        loader_options: Options of `make_loader`, such as `seed` and `num_workers`. By default the
            traces of a batch are drawn independently, since CSIS handles them one by one.

    Attributes:
        loader: The loader of training batches. To resume, load its state before the first step.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        optim: Any,
        dataset: OfflineDataset | TraceStream,
        *,
        num_inference_samples: int = 10,
        training_batch_size: int | None = None,
        validation_batch_size: int = 20,
        validation_dataset: OfflineDataset | None = None,
        **loader_options: Any,
    ) -> None:
        size = training_batch_size
        if isinstance(dataset, TraceStream):
            size = dataset.batch_size if size is None else size
        else:
            size = 10 if size is None else size
            loader_options.setdefault("mix", size)
        super().__init__(model, guide, optim, num_inference_samples, size, validation_batch_size)
        self.loader = make_loader(dataset, size, **loader_options)
        self._epoch: Iterator[Batch] = iter(())
        self._validation = None
        if validation_dataset is not None:
            size = validation_batch_size
            self._validation = make_loader(validation_dataset, size, mix=size, rank=0, world_size=1)
            require_held_out(dataset, validation_dataset)

    def set_validation_batch(self, *args: Any, **kwargs: Any) -> None:
        """Takes the validation batch from `validation_dataset`, or else draws it from the model.

        `args` and `kwargs` are the model's arguments, and are used only for drawing.
        """
        if self._validation is None:
            super().set_validation_batch(*args, **kwargs)
        else:
            self.validation_batch = _converted(next(iter(self._validation)))

    def loss_and_grads(self, grads: bool, batch: Any, *args: Any, **kwargs: Any) -> float:
        """Returns the mean loss of a batch as a float, and accumulates gradients if `grads` is set.

        `batch` is a list of Pyro traces, or None for the next stored batch. `args` and `kwargs` are
        passed to the guide.
        """
        if batch is None:
            batch = _converted(self._next_batch())
        return super().loss_and_grads(grads, batch, *args, **kwargs)

    def _next_batch(self) -> Batch:
        if (batch := next(self._epoch, None)) is None:
            # Try twice, since a loaded state may be at the very end of its epoch.
            for _ in range(2):
                self._epoch = iter(self.loader)
                if (batch := next(self._epoch, None)) is not None:
                    return batch
            raise TraceStoreError(f"{self.loader.dataset!r} gives no traces to train on")
        return batch


def _converted(batch: Batch) -> list[poutine.Trace]:
    return [to_pyro_trace(trace) for trace in batch.traces]
