"""Pyro's compiled importance sampling, trained on stored traces."""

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
    """`pyro.infer.CSIS`, except that a step takes stored traces and doesn't run the model.

    Args:
        dataset: Is gone through epoch after epoch.
        training_batch_size: By default 10, or a stream's own.
        validation_dataset: Gives the validation batch, which is otherwise drawn from the model.
            It must share no trace with `dataset`.
        loader_options: `seed`, `mix`, `num_workers`, ... as for `make_loader`. By default the
            traces of a batch are independent: CSIS takes them one by one, whatever their structure.

    Attributes:
        loader: Its state can be saved, and loaded before the first step.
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
        if self._validation is None:
            super().set_validation_batch(*args, **kwargs)
        else:
            self.validation_batch = _converted(next(iter(self._validation)))

    def loss_and_grads(self, grads: bool, batch: Any, *args: Any, **kwargs: Any) -> float:
        if batch is None:
            batch = _converted(self._next_batch())
        return super().loss_and_grads(grads, batch, *args, **kwargs)

    def _next_batch(self) -> Batch:
        if (batch := next(self._epoch, None)) is None:
            # Twice, since a loaded state may be at the very end of its epoch.
            for _ in range(2):
                self._epoch = iter(self.loader)
                if (batch := next(self._epoch, None)) is not None:
                    return batch
            raise TraceStoreError(f"{self.loader.dataset!r} gives no traces to train on")
        return batch


def _converted(batch: Batch) -> list[poutine.Trace]:
    return [to_pyro_trace(trace) for trace in batch.traces]
