"""Feeds pyprob's own inference networks from a tracestore dataset."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyprob
import pyprob.model
import pyprob.nn

from tracestore.errors import TraceStoreError
from tracestore.interop.pyprob.models import base_model
from tracestore.loading.addresses import Address
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.held_out import require_held_out
from tracestore.loading.online import OnlineDataset
from tracestore.storage.fs.folder import Location
from tracestore.trace.site import CONTROLLED, OBSERVED, TAG
from tracestore.trace.trace import Trace

logger = logging.getLogger(__name__)

_TRIAL_RUNS = 20

#: The families for which pyprob has proposal layers, and what their constructors take.
_PROPOSABLE = {
    "Bernoulli": ("probs",),
    "Categorical": ("probs",),
    "Normal": ("loc", "scale"),
    "Poisson": ("rate",),
    "Uniform": ("low", "high"),
}


def learn_inference_network(
    model: Any,
    dataset: OfflineDataset | Location,
    num_traces: int,
    *,
    dataset_valid: OfflineDataset | Location | None = None,
    **options: Any,
) -> None:
    """Trains a pyprob model's inference network on a tracestore dataset.

    This calls `model.learn_inference_network`, which leaves the network in the model. pyprob's
    `posterior` and `save_inference_network` then work as usual, and nothing is returned.

    Args:
        model: A `pyprob.Model`, with the addresses that the dataset was generated with.
        dataset: An `OfflineDataset`, a part of one, or a path or URL. It replaces `dataset_dir`.
        num_traces: The number of traces to train on, counting repeats in later epochs.
        dataset_valid: The validation data, which replaces `dataset_valid_dir`. It must share no
            trace with `dataset`.
        options: pyprob's other arguments, such as `observe_embeddings` and `batch_size`.
    """
    if not isinstance(model, pyprob.Model):
        raise TypeError(f"the model must be a pyprob.Model, not a {type(model).__name__}")
    for name in ("dataset_dir", "dataset_valid_dir"):
        if name in options:
            raise TypeError(f"pass {name.removesuffix('_dir')} in place of {name}")
    training = _Adapter(dataset)
    validation = None if dataset_valid is None else _Adapter(dataset_valid)
    if validation is not None:
        require_held_out(training.dataset, validation.dataset, num_traces)
    _require_own_traces(model, training.dataset.addresses)
    # pyprob's method takes only folders, and opens them through this name.
    original = pyprob.model.OfflineDataset
    pyprob.model.OfflineDataset = lambda dataset_dir: (
        dataset_dir if isinstance(dataset_dir, _Adapter) else original(dataset_dir)
    )
    try:
        model.learn_inference_network(
            num_traces=num_traces, dataset_dir=training, dataset_valid_dir=validation, **options
        )
    finally:
        pyprob.model.OfflineDataset = original


def _require_own_traces(model: Any, addresses: Mapping[str, Address]) -> None:
    """Raises if the model makes none of the dataset's addresses in a few trial runs.

    pyprob's network proposes by address, and silently uses the prior for any address that it lacks.
    """
    if isinstance(base_model(model), pyprob.RemoteModel):
        return  # Its simulator needn't be running.
    try:
        inspect.signature(model.forward).bind()
    except TypeError:
        return  # It can't be run without arguments that we don't have.
    seen: dict[str, None] = {}
    for trace in OnlineDataset(model, _TRIAL_RUNS, seed=0):
        seen.update(dict.fromkeys(variable.address for variable in trace.variables_controlled))
        if not seen.keys().isdisjoint(addresses):
            return
    if seen:
        stored = next(
            each.address for each in addresses.values() if each.kind in (CONTROLLED, None)
        )
        raise TraceStoreError(
            f"the dataset shares no address with the model: it has {stored!r} where the model has "
            f"{next(iter(seen))!r}, so the network would never be used. pyprob's addresses change "
            "with the model's code unless each sample has address=; generate the dataset again"
        )


class _Adapter(pyprob.nn.OfflineDataset):
    """Presents a tracestore dataset as pyprob's own class, which its trainer and samplers require.

    The base constructor isn't called, because it would open pyprob's files.
    """

    def __init__(self, dataset: OfflineDataset | Location) -> None:
        if not isinstance(dataset, OfflineDataset):
            dataset = OfflineDataset(dataset)
        self.dataset = dataset
        order = dataset._source.structure_order()
        order = np.arange(len(dataset)) if order is None else order
        # pyprob's batches refuse a trace without controlled choices. Such traces sort first.
        empty = len(dataset.filter(length=0)) if len(dataset) else 0
        if empty == len(dataset):
            raise TraceStoreError(f"{dataset!r} has no trace with a controlled choice to learn")
        if empty:
            logger.warning("leaving out %d traces that have no controlled choice", empty)
        self._order = order[empty:]
        self._sorted_indices = np.arange(len(self._order))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        batch = self.dataset.__getitems__(self._order[np.asarray(indices)].tolist())
        return [_pyprob_trace(trace) for trace in batch.traces]


def _pyprob_trace(trace: Trace) -> Any:
    """Returns a pyprob trace with what its networks read: controlled choices and named values."""
    result = pyprob.trace.Trace()
    for variable in trace.variables:
        kind, name = variable.kind, variable.name
        if kind != CONTROLLED and name is None:
            continue
        converted = pyprob.trace.Variable(
            distribution=_pyprob_distribution(variable) if kind == CONTROLLED else None,
            value=variable.value,
            address=variable.address,
            name=name,
            control=kind == CONTROLLED,
            observed=kind == OBSERVED,
            tagged=kind == TAG,
        )
        result.variables.append(converted)
        if kind == CONTROLLED:
            result.variables_controlled.append(converted)
        if name is not None:
            result.named_variables[name] = converted
    result.length = len(result.variables)
    result.length_controlled = len(result.variables_controlled)
    return result


def _pyprob_distribution(variable: Any) -> Any:
    if variable.family not in _PROPOSABLE:
        raise TraceStoreError(
            f"pyprob's networks can't propose for the {variable.family} at {variable.address!r}; "
            f"they know {', '.join(_PROPOSABLE)}. Draw it with control=False"
        )
    distribution = variable.distribution
    parameters = (getattr(distribution, field) for field in _PROPOSABLE[variable.family])
    return getattr(pyprob.distributions, variable.family)(*parameters)
