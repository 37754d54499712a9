"""Feeds a stored dataset to BayesFlow's `fit(dataset=...)`."""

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

#: A dataset is refused if its effective sample size is below both this share of its traces and this
#: number.
_LOW_EFFECTIVE_SHARE, _FEWEST_EFFECTIVE = 0.1, 100


class Dataset(keras.utils.PyDataset):
    """Serves shuffled batches of a stored dataset to BayesFlow, as a `keras.utils.PyDataset`.

    A batch is a dict from addresses to numpy arrays of shape `[batch, ...]`. As in BayesFlow's
    simulators, a scalar has the shape `[batch, 1]`. The observations of one batch always have the
    same shapes. Any other address is included only if it has one shape in all the batch's traces.

    An epoch has each trace once. But if the traces came from a proposal or an inflated prior, they
    are drawn with replacement by their importance weights, so that the network learns the posterior
    under the prior. BayesFlow's own `sample_weight` can't do this, because several of its losses
    broadcast it along the wrong dimension.

    Args:
        dataset: An `OfflineDataset`, or a part of one from `split` or `filter`.
        batch_size: The largest number of traces in a batch.
        adapter: The `bayesflow.Adapter` to apply to each batch, or None.
        seed: The seed for shuffling.
        options: `workers`, `use_multiprocessing` and `max_queue_size`, as for any `PyDataset`.

    Raises:
        ValueError: If the dataset is empty, or its weights are too uneven to learn from.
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
        """Returns the number of batches in an epoch."""
        return len(self._batches)

    def __len__(self) -> int:
        return self.num_batches

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Returns the batch at `index` in the current epoch, after the adapter."""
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
        """Draws the batches of the next epoch."""
        batches = []
        for indices, chances in self._groups:
            drawn = self._generator.choice(indices, len(indices), chances is not None, chances)
            # The batches get even sizes, because a small one would count as a full step.
            batches += np.array_split(drawn, math.ceil(len(drawn) / self.batch_size))
        self._batches = [batches[number] for number in self._generator.permutation(len(batches))]


class _ShapeGroup(NamedTuple):
    """Holds the traces whose observations have the same shapes.

    The network is given those shapes, so how often a group is drawn doesn't change what it learns.

    Attributes:
        indices: The traces' indices in the dataset.
        chances: Their normalized importance weights, or None if the weights are all equal.
    """

    indices: np.ndarray
    chances: np.ndarray | None

    def effective_size(self) -> float:
        return len(self.indices) if self.chances is None else 1 / float(self.chances @ self.chances)


def _groups(dataset: OfflineDataset) -> list[_ShapeGroup]:
    """Groups a dataset's traces by their observations' shapes, leaving out those of weight zero."""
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
