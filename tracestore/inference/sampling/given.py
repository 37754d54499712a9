"""Encodes the given observations once, for all the runs that are conditioned on them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tracestore.errors import UnstorableError
from tracestore.inference.network.addresses import OFFSET, UNKNOWN
from tracestore.inference.network.core import Core
from tracestore.inference.network.observations import ScaledObservations, as_real
from tracestore.inference.network.scaling import Scaling
from tracestore.inference.network.series import as_places
from tracestore.inference.network.slots import Guess
from tracestore.inference.sampling.folded import FoldedLayers
from tracestore.loading.batch.stacked import Stacked, batch_from
from tracestore.messages import quoted
from tracestore.trace.values import numeric_tensor

#: Stands for the set of observations of every run, if there is only one.
ONLY_SET = np.zeros(1, np.int64)
_SHARED_NAME = (
    ". A name stands for an observation only if no other address has it. Name the observations of "
    "a loop apart, and observe after the branches have joined"
)


class SlotTables(NamedTuple):
    """Holds what a slot's elements have in common, whatever the observations.

    Attributes:
        messages, of_revealed: An element's message is the row of `messages` for its category, plus
            `of_revealed` times its three revealed numbers. That equals `Layers.message`.
    """

    scaling: Scaling
    guess: Guess
    messages: Tensor
    of_revealed: Tensor


class Given:
    """Checks some sets of observations against a network, and encodes them.

    Args:
        batched: Whether each value has a first dimension that counts the sets. Otherwise there is
            one set.

    Attributes:
        count: The number of sets.
        values: The observations by address, with a row for each set.
        untrained_gaps: The keys of the missing observations that training always had.
        local, windows: For each axis with choices, the encodings and windows of its places, set
            after set. Each has a last row for the places past the end.
        steps: For each address that leads an axis, that axis and the number of its places.
    """

    @torch.no_grad()
    def __init__(self, core: Core, observed: Mapping[str, Any], batched: bool = False) -> None:
        self._core, keys = core, keys_by_address(core, observed)
        self._tables: dict[int, SlotTables] = {}
        self._layers: dict[tuple[nn.Linear, bool], FoldedLayers] = {}
        given = {address: key for address, key in keys.items() if observed[key] is not None}
        values = {address: exactly(key, observed[key]) for address, key in given.items()}
        self.values = values if batched else {a: value[None] for a, value in values.items()}
        for address, value in self.values.items():
            known = core.blueprint.observations[core.addresses[address].observation]
            if value.ndim == 1 and known.shape == (1,):  # PPX has no other scalars.
                self.values[address] = value[:, None]
        self.count = max(map(len, self.values.values()), default=1)
        self.observed = read = self._read(core)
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
                    shape = [self.count, *(side or 0 for side in known.shape)]
                    self.values[address] = torch.full(shape, torch.nan)
        if self.untrained_gaps:
            self.observed = read = self._read(core)

        estimates = core.slots.estimates(read.summary)
        self._estimates, self._columns = estimates.numpy(), core.slots.columns.numpy()
        self._context, local = core.layers.encode(read, estimates)
        self._query, self._focus, self._keys = core.layers.slot_vectors()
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
                self.steps[address] = leads[number], as_places(as_real(value), along).shape[1]

    def states(self, slot: int) -> Tensor:
        """Returns the part of a slot's state that doesn't depend on the run, for each set."""
        return torch.addcmul(self._query[slot], self._focus[slot], self._context)

    def tables(self, slot: int) -> SlotTables:
        """Returns a slot's tables, which are looked up only once."""
        if slot not in self._tables:
            slots, layers, key = self._core.slots, self._core.layers, self._keys[slot]
            self._tables[slot] = SlotTables(
                slots.scaling(index := torch.tensor([slot])),
                slots.guess(index),
                key * (layers.numbers.bias + layers.categories),
                key[:, None] * layers.numbers.weight,
            )
        return self._tables[slot]

    def layers(self, head: nn.Linear, shared: bool) -> FoldedLayers:
        """Returns the layers with one of their heads, which are folded only once."""
        if (head, shared) not in self._layers:
            self._layers[head, shared] = FoldedLayers.fold(self._core.layers, head, shared)
        return self._layers[head, shared]

    def estimate(self, slot: int, sets: np.ndarray) -> Tensor:
        """Returns a slot's linear estimate from some of the sets."""
        return torch.from_numpy(self._estimates[sets, self._columns[slot]])

    def place_index(self, axis: int, sets: np.ndarray, places: np.ndarray) -> Tensor:
        """Returns where some places of some sets are in `local` and `windows`."""
        return torch.from_numpy(self.observed.axes[axis].packed_index(sets, places))

    def _read(self, core: Core) -> ScaledObservations:
        variables = [Stacked(a, None, "observed", values) for a, values in self.values.items()]
        nothing = Stacked("", None, "tag", torch.zeros(self.count))  # A batch needs a variable.
        return core.read_observations(batch_from(variables or [nothing], self.count))


def exactly(key: str, value: Any) -> Tensor:
    """Returns an observation as a tensor. Python's floats keep their double precision."""
    is_plain = isinstance(value, float | list | tuple)
    try:
        return numeric_tensor(np.asarray(value) if is_plain else value)
    except (UnstorableError, ValueError) as error:
        raise TypeError(f"the observation {key!r} must be numbers: {error}") from None


def keys_by_address(core: Core, observed: Mapping[str, Any]) -> dict[str, str]:
    """Returns the user's key for the address of each given observation. Raises a ValueError if a
    key names no observation, or if one that every training trace had is missing."""
    known, keys, numbers = core.blueprint.observations, {}, set()
    for key in observed:
        address = core.blueprint.names.get(key, key)
        if (number := core.addresses[address].observation) == UNKNOWN:
            labels = quoted(each.label for each in known)
            hint = _SHARED_NAME if any(OFFSET.search(each.label) for each in known) else ""
            raise ValueError(
                f"the network has no observation {key!r}; it was made for {labels}{hint}"
            )
        keys[address] = key
        numbers.add(number)
    for number, each in enumerate(known):
        if each.required and number not in numbers:
            raise ValueError(
                f"observed lacks {each.label!r}, which every trace of the network's dataset has"
            )
    return keys
