"""Puts a network together: it reads a batch on the CPU, and scores it with the layers."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor, nn

import tracestore as ts
from tracestore.inference.network.addresses import UNKNOWN, AddressBook
from tracestore.inference.network.blueprint import Blueprint
from tracestore.inference.network.choices import ChoiceReader, Elements
from tracestore.inference.network.encoders import Encoders
from tracestore.inference.network.layers import Layers
from tracestore.inference.network.observations import ObservationReader, ScaledObservations
from tracestore.inference.network.priors import REAL
from tracestore.inference.network.slots import Slots
from tracestore.inference.network.statistics import FittedStatistics

#: Traces don't fit a network if it doesn't know more than this share of their choices.
_MOST_UNKNOWN = 0.3


class RankedElements(NamedTuple):
    """Says where the true values of some elements lie in the network's distributions for them.

    Attributes:
        rows, slots: The trace and the slot of each element.
        log_density: The network's log density at the element's standard score.
        normal_score: The element's rank under the network, as the quantile of a standard normal.
        states: The state from which the network would draw the element, [n, width].
    """

    rows: Tensor
    slots: Tensor
    log_density: Tensor
    normal_score: Tensor
    states: Tensor


class Core(nn.Module):
    """Holds the readers, statistics and layers of a network.

    Args:
        source: The statistics of a saved network, or a sample of traces to fit them to.
        modules: The user's encoders, by the numbers of their observations.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        source: Mapping[str, Tensor] | ts.Batch,
        modules: Mapping[int, nn.Module],
    ) -> None:
        super().__init__()
        self.blueprint, self.batch_size = blueprint, blueprint.batch_size
        self.statistics = FittedStatistics(source if isinstance(source, Mapping) else None)
        self.addresses = AddressBook(blueprint.observations, blueprint.choices)
        self.slots = Slots(blueprint, self.statistics)
        self.read_observations = ObservationReader(blueprint, self.addresses, self.statistics)
        self.read_choices = ChoiceReader(blueprint, self.addresses, self.slots)
        if not isinstance(source, Mapping):
            self.fit(source)
        example = self.read_observations(ts.collate([ts.Trace([])]))
        separate, estimates = self.read_observations.separate, self.slots.shown_estimates
        encoders = Encoders(blueprint, example, separate, estimates, modules)
        self.layers = Layers(blueprint, self.slots, encoders)

    def forward(
        self, batch: ts.Batch, widen: bool = False, live: Mapping[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns each trace's log density, and on the CPU, whether its values are all finite.

        Args:
            widen: Whether the ranges of choices without a prior grow to include these values.
            live: By address, the tensors that the batch was made from, for gradients to reach.
        """
        observed, elements = self.read(batch, widen, live)
        finite, device = torch.from_numpy(observed.finite), self.layers.device
        if isinstance(elements, Tensor):
            return elements.float().to(device), finite
        scores = self.layers(observed, elements)
        total = elements.log_density.to(scores).index_add(0, elements.rows.to(device), scores)
        return total, finite

    def read(
        self, batch: ts.Batch, widen: bool = False, live: Mapping[str, Tensor] | None = None
    ) -> tuple[ScaledObservations, Elements | Tensor]:
        """Returns the observations and the choices of a batch, in the form that the layers take."""
        observed = self.read_observations(batch := batch.to("cpu"))
        return observed, self.read_choices(batch, observed, widen, live)

    @torch.no_grad()
    def rank(self, batch: ts.Batch) -> RankedElements | None:
        """Compares the elements of some traces with the network's distributions for them. Returns
        None if it can't read the traces, or proposes none of their choices."""
        try:
            observed, elements = self.read(batch)
        except ValueError:
            return None
        if isinstance(elements, Tensor):
            return None
        inputs = list(self.layers.head_inputs(observed, elements))
        scores = torch.cat([self.layers.score(*each) for each in inputs]).cpu()
        ranks = torch.cat([self.layers.rank(*each) for each in inputs]).cpu()
        is_real = torch.cat([torch.full([len(t.values)], t.kind == REAL) for t, *_ in inputs])
        normal_scores = torch.special.ndtri(ranks.clamp(1e-12, 1 - 1e-12))
        # A single count or one of many categories may well be improbable.
        scores = scores.where(is_real | (normal_scores.abs() > 3), 0)
        states = torch.cat([state for _, state, _ in inputs]).cpu()
        fields = elements.rows, elements.slots, scores, normal_scores, states
        return RankedElements(
            *(each[torch.from_numpy(observed.finite)[elements.rows]] for each in fields)
        )

    def frozen(self) -> Core:
        """Returns a copy on the CPU to draw from, which further training doesn't change."""
        shared = {id(self.blueprint): self.blueprint}
        return copy.deepcopy(self, shared).cpu().float().eval().requires_grad_(False)

    @property
    def is_untrained(self) -> bool:
        return not (self.layers.number_head.weight.any() or self.layers.category_head.weight.any())

    def fit(self, sample: ts.Batch) -> None:
        """Fits the statistics afresh. Whatever the layers have learned no longer applies."""
        before, self.statistics.tensors = self.statistics.tensors, {}
        try:
            if isinstance(self.read(sample)[1], Tensor):
                raise ValueError("the network can propose none of the choices in these traces")
        except BaseException:
            self.statistics.tensors = before
            raise

    def require_fit(self, batch: ts.Batch, what: str) -> None:
        """Raises unless some traces have the observations and choices that the network is for."""
        try:
            with torch.no_grad():
                elements = self.read(batch)[1]
            self._require_observations(batch)
            self._require_choices(batch, elements)
        except ValueError as error:
            raise ValueError(f"{what} doesn't fit the network: {error}") from None

    def known_addresses(self) -> list[str]:
        """Returns one address for each choice that the network proposes."""
        return [choice.address for choice in self.blueprint.choices if choice.kinds]

    def layout_digest(self) -> str:
        """Returns a digest of what the network is made for."""
        blueprint = self.blueprint
        layout = blueprint.width, blueprint.observations, blueprint.axes, blueprint.choices
        return xxhash.xxh3_64_hexdigest(ascii(layout).encode())

    def _require_observations(self, batch: ts.Batch) -> None:
        addresses = list(batch.by_address("observed"))
        present = {self.addresses[address].observation for address in addresses}
        for number, each in enumerate(self.blueprint.observations):
            if each.required and number not in present:
                raise ValueError(
                    f"it lacks the observation {each.label!r}, and has {addresses[:6]}"
                )

    def _require_choices(self, batch: ts.Batch, elements: Elements | Tensor) -> None:
        groups, choices = batch.by_address(), self.blueprint.choices
        numbers = {address: self.addresses[address].choice for address in groups}
        served = set[int]()
        if not isinstance(elements, Tensor):
            served.update(self.slots.choices[elements.slots.numpy()].tolist())
        unknown = [
            a for a, n in numbers.items() if n == UNKNOWN or (choices[n].kinds and n not in served)
        ]
        missed = sum(len(groups[address]) for address in unknown)
        if not served or missed > _MOST_UNKNOWN * sum(map(len, groups.values())):
            raise ValueError(
                f"the network doesn't know its choices {unknown[:6]}, or knows them with other "
                f"shapes or kinds of prior; it was made for {self.known_addresses()[:6]}"
            )
        expected = self.blueprint.order
        lacking = {self.addresses[address].choice for address in expected} - set(numbers.values())
        made = batch.sub_batches[0].addresses
        shared = set(expected).intersection(made)
        if lacking or [a for a in made if a in shared] != [a for a in expected if a in shared]:
            raise ValueError(
                f"it makes the choices {list(made[:8])}, and the network's dataset makes "
                f"{expected[:8]}, in that order"
            )
