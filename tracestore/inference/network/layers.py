"""The learned part of a network.

The *state* from which an element is drawn adds up its slot's own vector, the encoding of all the
observations, the encoding at its place, its features, and a memory of the earlier elements. Each
element leaves a *message*, and the memory has three parts: the sum of the messages from slots that
occur once, the mean of those from repeats, and the latest one. None grows with a trace's length.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tracestore.inference.network.blueprint import Blueprint
from tracestore.inference.network.choices import EarlierElements, Elements, Target
from tracestore.inference.network.encoders import Encoders, GatedLayer
from tracestore.inference.network.heads import (
    CategoryHead,
    NumberHead,
    category_log_probs,
    mixture_of,
)
from tracestore.inference.network.observations import ScaledObservations
from tracestore.inference.network.priors import CATEGORY, COUNT
from tracestore.inference.network.slots import FEATURES, Slots

Counts = TypeVar("Counts", Tensor, np.ndarray)


class Layers(nn.Module):
    """Holds all the parameters of a network, and computes the density of each element.

    Attributes:
        message_size: The length of a message.
    """

    def __init__(self, blueprint: Blueprint, slots: Slots, encoders: Encoders) -> None:
        super().__init__()
        width, self._slots = blueprint.width, slots
        self.message_size = size = max(width // 4, 2)
        self.encoders = encoders
        # A slot adds a vector to its state, and has factors for the observations and its message.
        spreads = torch.tensor([0.5] * width + [0.2] * width + [0.7] * size)
        self.by_stem = nn.Parameter(spreads * torch.randn(int(slots.stems.max()) + 1, len(spreads)))
        self.by_slot = nn.Parameter(spreads * torch.randn(len(slots), len(spreads)))
        self.numbers = nn.Linear(3, size)
        self.categories = nn.Parameter(F.pad(torch.randn(blueprint.categories, size), (0, 0, 1, 0)))
        self.inputs = nn.Linear(FEATURES + 3 * size, width)
        self.block, self.extra_block = GatedLayer(width), GatedLayer(width)
        self.number_head = NumberHead(width)
        self.category_head = CategoryHead(width, max(blueprint.categories, 1))

    @property
    def device(self) -> torch.device:
        return self.by_slot.device

    def forward(self, observed: ScaledObservations, elements: Elements) -> Tensor:
        """Returns the heads' log density of each element."""
        return torch.cat([self.score(*each) for each in self.head_inputs(observed, elements)])

    def head_inputs(
        self, observed: ScaledObservations, elements: Elements
    ) -> Iterator[tuple[Target, Tensor, Tensor]]:
        """Returns each target with the states and the initial Gaussians of its elements."""
        context, local = self.encode(observed, elements.estimates)
        rows, slots, places, features, start, revealed, categories = (
            each.to(self.device) for each in elements[:7]
        )
        query, focus, key = (F.embedding(slots, each) for each in self.slot_vectors())
        given = torch.addcmul(query, focus, context.index_select(0, rows))
        if local is not None:
            given = given + local.index_select(0, places)
        shared = self._slots.traits[elements.slots, 0]
        memory = _memory(self.message(key, revealed, categories), shared, elements.earlier)
        state = self.state(given, features, memory, shared)
        sizes = [len(target.values) for target in elements.targets]
        return zip(elements.targets, state.split(sizes), start.split(sizes))

    def encode(
        self, observed: ScaledObservations, estimates: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the encoding of each trace, and that of each place if choices lie on any."""
        context, encoded = self.encoders(observed, estimates[:, : self._slots.shown_estimates])
        local = [F.pad(each, (0, 0, 0, 1)) for each in encoded]
        return context, torch.cat(local) if local else None

    def slot_vectors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each slot's own vector, and its factors for the observations and its message."""
        table = self.by_slot + self.by_stem.index_select(0, self._slots.stems.to(self.device))
        query, focus, key = table.split(self.inputs.out_features, 1)
        return query, 1 + focus, key

    def message(self, key: Tensor, revealed: Tensor, categories: Tensor) -> Tensor:
        """Returns the message that each drawn element leaves for the later ones."""
        known = categories.where(categories < len(self.categories), 0)
        return key * (self.numbers(revealed) + F.embedding(known, self.categories))

    def state(
        self, given: Tensor, features: Tensor, memory: list[Tensor], shared: Tensor
    ) -> Tensor:
        """Returns the state from which each element is drawn, [n, width]. Elements whose slot is
        `shared` skip the second block, since there are many of them."""
        state, parts = given + self.inputs.bias, [features, *memory]
        for part, weight in zip(parts, self.inputs.weight.split([p.shape[1] for p in parts], 1)):
            state.addmm_(part, weight.T)
        state = self.block(state)
        own = (shared == 0).nonzero()[:, 0].to(self.device)
        if len(own) == len(state):
            return self.extra_block(state)
        if not len(own):
            return state
        return state.index_copy(0, own, self.extra_block(state.index_select(0, own)))

    def score(self, target: Target, state: Tensor, start: Tensor) -> Tensor:
        """Returns the log density of each element of a target, [n]."""
        values = target.values.to(self.device)
        if target.kind == CATEGORY:
            return self._log_probs(target, state).gather(1, values)[:, 0]
        mixture = mixture_of(self.number_head(state), start, target.bounds)
        if target.kind == COUNT:
            return mixture.log_mass(*values.unbind(1))
        return mixture.log_prob(values)

    def rank(self, target: Target, state: Tensor, start: Tensor) -> Tensor:
        """Returns the probability that a draw of each element is below its value. Ties are broken
        at random, so the ranks of a head's own draws are uniform."""
        values, generator = target.values.to(self.device), torch.Generator().manual_seed(0)
        share = torch.rand(len(values), generator=generator).to(state)
        if target.kind == CATEGORY:
            probs = self._log_probs(target, state).exp()
            return (probs.cumsum(1) - share[:, None] * probs).gather(1, values)[:, 0].double()
        mixture = mixture_of(self.number_head(state), start, target.bounds)
        if target.kind == COUNT:
            return mixture.cdf(values[:, 0]).lerp(mixture.cdf(values.sum(1)), share.double())
        return mixture.cdf(values)

    def _log_probs(self, target: Target, state: Tensor) -> Tensor:
        assert target.log_prior is not None
        factors = self.category_head.factors(state, target.log_prior.shape[1])
        return category_log_probs(factors, target.log_prior)


def memory_scales(own: Counts, shared: Counts) -> tuple[Counts, Counts]:
    """Returns the factors for the two sums of messages, from how many messages each has."""
    return (own + 1) ** -0.5, 1 / (shared + 1)


def _memory(messages: Tensor, shared: Tensor, earlier: EarlierElements) -> list[Tensor]:
    """Returns the three parts of each element's memory."""
    members = torch.stack([1 - shared, shared])[:, earlier.order]
    counts = F.pad(members.cumsum(1), (1, 0))
    counts = counts[:, earlier.seen] - counts[:, earlier.first]
    order, first, seen, last = (each.to(messages.device) for each in earlier)
    ordered, parts = messages.index_select(0, order), []
    for own, count, scale in zip(members, counts, memory_scales(*counts)):
        if not count.any():
            parts.append(torch.zeros_like(messages))
            continue
        own, count, scale = (each.to(messages)[:, None] for each in (own, count, scale))
        # One sum runs through the whole batch. Without the mean it stays small, and so precise.
        mean = (own.T @ ordered.detach()) / own.sum()
        sums = F.pad(((ordered - mean) * own).cumsum(0), (0, 0, 1, 0))
        total = sums.index_select(0, seen) - sums.index_select(0, first) + count * mean
        parts.append(total * scale)
    return [*parts, F.pad(ordered, (0, 0, 1, 0)).index_select(0, last)]
