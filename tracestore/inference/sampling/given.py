"""One set of observations, as a network has encoded them for all the runs of a posterior."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.errors import UnstorableError
from tracestore.inference.network.addresses import UNKNOWN
from tracestore.inference.network.core import Core
from tracestore.inference.network.observations import Observed, as_real
from tracestore.inference.network.series import as_places
from tracestore.inference.survey.sample import some_of
from tracestore.trace.values import numeric_tensor


class Given:
    """Checks the observations of a posterior against a network, and encodes them once.

    Attributes:
        values: The observations by address.
        untrained_gaps: The keys of the missing observations that training always had.
        by_slot: What each slot's state gets from the slot itself and from all the observations.
        keys, estimates: Each slot's factors for its message, and its estimate.
        local, windows: For each axis with choices, its places' encodings and windows. Each has a
            last row for the places past the end.
        steps: For each address that leads an axis, that axis and the number of its places.
    """

    @torch.no_grad()
    def __init__(self, core: Core, observed: Mapping[str, Any]) -> None:
        keys = _keys_by_address(core, observed)
        given = {address: key for address, key in keys.items() if observed[key] is not None}
        self.values = {address: exactly(key, observed[key]) for address, key in given.items()}
        self.observed = read = _read(core, self.values)
        if not read.finite.all():
            spoiled = [a for a, value in self.values.items() if not value.isfinite().all()]
            address = min(spoiled, key=core.blueprint.masks.__contains__)
            raise ValueError(
                f"the observation {keys[address]!r} has a NaN or an infinity; if it is missing, "
                "give None as its value"
            )
        self.untrained_gaps = []
        for address in (each for each in keys if each not in given):
            known = core.blueprint.observations[core.addresses[address].observation]
            if (known.required or known.counters) and not known.places:
                # A NaN keeps the later repeats in their places.
                self.untrained_gaps.append(keys[address])
                if None not in known.shape:
                    self.values[address] = torch.full([s or 0 for s in known.shape], torch.nan)
        if self.untrained_gaps:
            self.observed = read = _read(core, self.values)

        estimates = core.slots.estimates(read.summary)
        context, local = core.layers.encode(read, estimates)
        query, focus, self.keys = core.layers.slot_vectors()
        self.by_slot, self.estimates = query + focus * context, estimates[0, core.slots.columns]
        axes = core.read_choices.axes
        sizes = [len(read.axes[number].values) + 1 for number in axes]
        self.local = {} if local is None else dict(zip(axes, local.split(sizes)))
        self.windows = {
            n: read.axes[n].windows(np.arange(size), core.blueprint.axes[n].ordered)
            for n, size in zip(axes, sizes)
        }
        leads = {core.blueprint.axes[number].observations[0]: number for number in axes}
        self.steps: dict[str, tuple[int, int]] = {}
        for address, value in self.values.items():
            if (number := core.addresses[address].observation) in leads:
                along = core.blueprint.observations[number].along
                self.steps[address] = leads[number], as_places(as_real(value[None]), along).shape[1]


def _read(core: Core, values: Mapping[str, Tensor]) -> Observed:
    variables = [ts.Variable(address, value, kind="observed") for address, value in values.items()]
    return core.read_observations(ts.collate([ts.Trace(variables)]))


def exactly(key: str, value: Any) -> Tensor:
    """Returns an observation as a tensor. Python's floats keep their precision."""
    try:
        return numeric_tensor(np.asarray(value) if isinstance(value, float | list) else value)
    except (UnstorableError, ValueError) as error:
        raise TypeError(f"the observation {key!r} must be numbers: {error}") from None


def _keys_by_address(core: Core, observed: Mapping[str, Any]) -> dict[str, str]:
    """Raises if a key names no observation, or if one that every trace had is missing."""
    known, keys, numbers = core.blueprint.observations, {}, set()
    for key in observed:
        address = core.blueprint.names.get(key, key)
        if (number := core.addresses[address].observation) == UNKNOWN:
            labels = some_of(each.label for each in known)
            raise ValueError(f"the network has no observation {key!r}; it was made for {labels}")
        keys[address] = key
        numbers.add(number)
    for number, each in enumerate(known):
        if each.required and number not in numbers:
            raise ValueError(
                f"observed lacks {each.label!r}, which every trace of the network's dataset has"
            )
    return keys
