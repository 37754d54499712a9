"""BayesFlow: a dataset in the form that its `fit(dataset=...)` takes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import bayesflow  # noqa: F401  It chooses the backend, which must happen before Keras is imported.
import keras
import numpy as np
import torch

from tracestore.arguments import whole_number
from tracestore.errors import NotStackableError
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.held_out import require_held_out
from tracestore.loading.sampling.callers import keras_validation_data

__all__ = ["Dataset"]

#: Weights are too uneven to learn from if they leave less than this share and fewer than so many.
_LOW_EFFECTIVE_SHARE, _FEWEST_EFFECTIVE = 0.1, 100


class Dataset(keras.utils.PyDataset):
    """Shuffled batches, each of traces whose observations have the same shapes.

    A batch is a dict of numpy arrays by address, with every value that its traces have in one
    shape. As from BayesFlow's simulators, a number is an array of shape `[batch, 1]`.

    An epoch has each trace once. But traces from a proposal or an inflated prior are drawn by their
    importance weights, so that the posterior is the one under the prior. BayesFlow's own
    `sample_weight` can't do that: several of its losses broadcast it along the wrong dimension.

    Args:
        batch_size: The most traces in a batch.
        adapter: The `bayesflow.Adapter` that is applied to each batch, or None.
        options: `workers`, `use_multiprocessing` and `max_queue_size`, as for any `PyDataset`.
    """

    def __init__(
        self,
        dataset: OfflineDataset,
        batch_size: int,
        adapter: Callable[[dict[str, np.ndarray]], dict[str, Any]] | None,
        *,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(dataset, OfflineDataset):
            raise TypeError(f"expected an OfflineDataset, not a {type(dataset).__name__}")
        self.batch_size, self.adapter = whole_number("batch_size", batch_size), adapter
        self._generator = np.random.default_rng(whole_number("seed", seed, minimum=0))
        self._dataset, self._groups = dataset, _groups(dataset)
        self._held_out: OfflineDataset | None = None
        if not self._groups:
            raise ValueError("the dataset is empty, or all its importance weights are zero")
        effective = sum(group.effective_size() for group in self._groups)
        if effective < min(_LOW_EFFECTIVE_SHARE * len(dataset), _FEWEST_EFFECTIVE):
            raise ValueError(
                f"the importance weights are so uneven that these {len(dataset):,} traces count "
                f"as {effective:,.0f} draws from the prior, which the network would learn by "
                "heart; generate more traces, or draw them from a proposal closer to the prior"
            )
        self.on_epoch_end()

    @property
    def num_batches(self) -> int:
        return len(self._batches)

    def __len__(self) -> int:
        return self.num_batches

    def __getitem__(self, index: int) -> dict[str, Any]:
        batch, arrays = self._dataset.__getitems__(self._batches[index]), {}
        for address in self._dataset.addresses:
            with suppress(NotStackableError):
                if address in batch and isinstance(values := batch[address], torch.Tensor):
                    values = values.float() if values.dtype is torch.bfloat16 else values
                    arrays[address] = (values[:, None] if values.ndim == 1 else values).numpy()
        return arrays if self.adapter is None else self.adapter(arrays)

    def on_epoch_begin(self) -> None:
        """Raises if the `fit` that trains on these traces also validates on some of them."""
        validation = keras_validation_data(self)
        if isinstance(validation, Dataset) and validation._dataset is not self._held_out:
            require_held_out(self._dataset, validation._dataset)
            self._held_out = validation._dataset

    def on_epoch_end(self) -> None:
        batches = []
        for indices, chances in self._groups:
            drawn = self._generator.choice(indices, len(indices), chances is not None, chances)
            # Of even size, because each counts as one step however few traces it has.
            batches += np.array_split(drawn, math.ceil(len(drawn) / self.batch_size))
        self._batches = [batches[number] for number in self._generator.permutation(len(batches))]


class _ShapeGroup(NamedTuple):
    """Traces whose observations have the same shapes.

    The network is given those shapes, so how often a group is drawn doesn't change what it learns.

    Attributes:
        chances: Their normalized importance weights; None if these are all equal.
    """

    indices: np.ndarray
    chances: np.ndarray | None

    def effective_size(self) -> float:
        return len(self.indices) if self.chances is None else 1 / float(self.chances @ self.chances)


def _groups(dataset: OfflineDataset) -> list[_ShapeGroup]:
    pieces, dtype = defaultdict(list), np.min_scalar_type(len(dataset))
    for batch in dataset._source.scan():
        shapes = batch._decoder.rows.structures()["observations"].copy().view(np.uint64)
        indices, log_weights = batch.indices.astype(dtype), batch.log_importance_weights.numpy()
        possible = log_weights != -np.inf
        for shape in np.unique(shapes[possible]).tolist():
            own = possible & (shapes == shape)
            pieces[shape].append((indices[own], log_weights[own]))
    return [_group(*map(np.concatenate, zip(*each))) for each in pieces.values()]


def _group(indices: np.ndarray, log_weights: np.ndarray) -> _ShapeGroup:
    if (log_weights == log_weights[0]).all():
        return _ShapeGroup(indices, None)
    return _ShapeGroup(indices, torch.from_numpy(log_weights).softmax(0).numpy())
