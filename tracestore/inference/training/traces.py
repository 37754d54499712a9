"""Chooses the traces that a run trains and validates on, and makes their loader."""

from __future__ import annotations

from typing import Any, Literal, cast

import torch

import tracestore as ts
from tracestore.inference.network.core import Core
from tracestore.inference.network.network import InferenceNetwork
from tracestore.inference.network.stored import fixed_settings
from tracestore.inference.network.weights import Weighting
from tracestore.inference.survey.sample import draw_sample, sample_size
from tracestore.inference.training import ranks
from tracestore.inference.training.validation import require_usable
from tracestore.loading import held_out
from tracestore.loading.loader import TraceLoader
from tracestore.loading.sample import Traces, sample_batches
from tracestore.loading.sampling.samplers import mix_freely
from tracestore.loading.stream.stream import stream_of_parts

#: The limits of a validation sample, in batches of the network's batch size.
_FEWEST_BATCHES, _MOST_BATCHES = 2, 32
#: A validation sample has at least this many traces, if that many are held out.
_FEWEST_TRACES = 128
#: The validation sample of a run with a known length is at most this share of its traces.
_SHARE_OF_RUN = 1 / 8
#: With fewer held-out traces than this, the choice of the best weights would be left to chance.
_FEWEST_HELD_OUT = 20
#: The size of a quick sample, which shows whether a dataset fits a network.
_PILOT_TRACES = 256
#: At most this many traces of a stream are read to fit a network's statistics.
_MOST_FROM_STREAM = 8192


def split_off_validation(
    network: InferenceNetwork,
    dataset: Traces,
    validation: Traces | Literal[False] | None,
    num_traces: int | None,
) -> tuple[Traces, list[ts.Batch]]:
    """Returns the traces to train on, and a list of batches to validate on, which may be empty.

    Raises if the dataset or the validation set doesn't fit the network.
    """
    if validation is not None and validation is not False:
        require_usable(validation, dataset, num_traces)
    _require_fit(network, dataset, "the training set", num_traces)
    if validation is False:
        return dataset, []
    batch_size = network.core.batch_size
    count = _validation_size(batch_size, num_traces)
    if validation is not None:
        _require_fit(network, validation, "the validation set", num_traces)
        return dataset, sample_batches(validation, count, batch_size)
    training, batches = held_out.hold_out_sample(dataset, count, batch_size)
    # A run that has to stop by itself is better off with a few held-out traces than with none.
    fewest = 1 if num_traces is None else _FEWEST_HELD_OUT
    return (training, batches) if sum(map(len, batches)) >= fewest else (dataset, [])


def refit(network: InferenceNetwork, dataset: Traces, training: Traces) -> None:
    """Adapts a network's statistics to the traces that it is about to train on.

    Nothing is done if the network was made from `dataset` and has seen no other. The statistics of
    a different dataset may include the validation traces, cover other ranges, or lack the noise
    that a stream adds.

    An untrained network fits its scalings and first guesses again. Every network records the
    observations and importance weights of a sample, for the checks of its draws.

    Args:
        dataset: The traces that the user passed to `train`.
        training: The part of `dataset` that isn't held out.
    """
    core, made, record = network.core, network._arguments, network._record
    if not isinstance(core, Core) or (made and made.dataset is dataset and record.datasets == 1):
        return
    if isinstance(training, ts.OnlineDataset):  # A sample would cost many runs of the simulator.
        record.weight_model, record.datasets = None, record.datasets + 1
        if any(choice.stand_in for choice in core.blueprint.choices):
            core.read(sample_batches(training, _PILOT_TRACES, _PILOT_TRACES)[0], widen=True)
        return
    with fixed_settings():
        if isinstance(training, ts.OfflineDataset):
            sample = draw_sample(training)
        elif pilot := sample_batches(training, _PILOT_TRACES, _PILOT_TRACES):
            count = min(sample_size(pilot[0]), _MOST_FROM_STREAM)
            sample = sample_batches(training, count, count)[0]
        else:
            return
        if core.is_untrained:
            core.fit(sample)
            record.references.clear()
        # Widen the ranges now, or the initial weights would get too good a validation loss.
        core.read(sample, widen=True)
        weighting = Weighting.fit(sample.log_importance_weights) if network.weighted else None
        record.add(core, sample, weighting)


def loader_for(
    dataset: Traces, batch_size: int | None, seed: int, device: torch.device
) -> TraceLoader:
    """Returns a loader in the default order, after checking that it serves all the ranks."""
    order: dict[str, Any] = {} if isinstance(dataset, ts.TraceStream) else {"seed": seed}
    target = None if device.type == "cpu" else device
    loader = ts.make_loader(dataset, batch_size, device=target, **order)
    ranks.require_same_ranks(loader.sampler)
    return loader


def mixing_loader_for(
    dataset: Traces, batch_size: int | None, seed: int, device: torch.device
) -> TraceLoader:
    """Returns a loader whose batches take their traces from all over the shuffle buffer.

    The default order gives a batch only a few structures. Each step would then pull the network
    towards those structures, and it would learn the choices that decide the structure badly.
    """
    if isinstance(dataset, ts.TraceStream):
        return loader_for(stream_of_parts(dataset, dataset._datasets), batch_size, seed, device)
    loader = loader_for(dataset, batch_size, seed, device)
    mix_freely(cast(ts.DistributedTraceBatchSampler, loader.sampler))
    return loader


def _validation_size(batch_size: int, num_traces: int | None) -> int:
    """Returns how many traces to validate on, in a run that trains on `num_traces` traces."""
    count = _MOST_BATCHES * batch_size
    if num_traces is not None:
        count = min(count, max(int(_SHARE_OF_RUN * num_traces), _FEWEST_BATCHES * batch_size))
    return min(max(count, _FEWEST_TRACES), held_out.MOST_HELD_OUT)


def _require_fit(
    network: InferenceNetwork, dataset: Traces, role: str, num_traces: int | None
) -> None:
    """Raises if a sample of a dataset doesn't fit the network. `role` begins the message."""
    count = min(_PILOT_TRACES, 4 * network.core.batch_size)
    if isinstance(dataset, ts.OnlineDataset) and num_traces is not None:
        count = min(count, num_traces)  # Each trace costs a run of the simulator.
    for batch in sample_batches(dataset, count, count)[:1]:
        network.core.require_fit(batch, f"{role} {dataset!r}")
