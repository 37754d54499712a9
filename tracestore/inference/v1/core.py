"""The layers of an inference network of version 1.

Each choice is summarized by a *token*: an embedding of its value, multiplied by an embedding of its
address. The state before a choice is computed from the observations, the choice's address, the last
token and the sum of all earlier tokens. A running sum needs neither padding nor a loop over
positions. So a batch costs a few operations on all its choices at once, and one call of a head for
each family.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tracestore as ts
from tracestore.inference.v1.addresses import V1AddressBook
from tracestore.inference.v1.blueprint import V1Blueprint, stored_prior
from tracestore.inference.v1.encoders import Observations
from tracestore.inference.v1.heads import Head, make_head
from tracestore.inference.v1.priors import Encoded, V1Prior, stand_in
from tracestore.simulate.values.densities import row_sums


class _FamilyGroup(NamedTuple):
    """The choices of one family that the network proposes."""

    head: Head
    encoded: Encoded
    rows: Tensor
    positions: Tensor
    ids: Tensor


class V1Core(nn.Module):
    """The layers of a network of version 1, which score the choices of a batch.

    Args:
        encoders: The user's encoder modules, by the address or name of their observation.
    """

    stems: Tensor
    proposed: Tensor
    ranges: Tensor
    range_places: Tensor
    batch_size = 256

    def __init__(self, blueprint: V1Blueprint, encoders: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.blueprint, width = blueprint, blueprint.width
        self.own_encoders = sorted(encoders)
        self.addresses = book = V1AddressBook(blueprint.addresses, blueprint.proposed)
        self.observations = Observations(blueprint.observations, width, encoders)
        # An address has a query, which is a part of its state, and a key, which marks its token.
        self.by_stem = nn.Parameter(0.5 * torch.randn(max(book.stems) + 1, 2 * width))
        unseen = len(book.stems) - len(book)
        self.by_address = nn.Parameter(
            F.pad(0.2 * torch.randn(len(book), 2 * width), (0, 0, 0, unseen))
        )
        self.recall = nn.Linear(2 * width, width)
        self.blocks = nn.ModuleList(_Block(width) for _ in range(2))
        self.heads = nn.ModuleList(make_head(key, width) for key in blueprint.heads)
        self._heads = {tuple(key): number for number, key in enumerate(blueprint.heads)}

        # Where each address's range starts in `ranges`, its size, and whether it is of integers.
        places, parts, start = torch.zeros(len(book.stems), 3, dtype=torch.int64), [], 0
        for address, each in blueprint.ranges.items():
            parts.append(torch.stack([each.low, each.high]).reshape(2, -1))
            places[book[address].id] = torch.tensor([start, each.low.numel(), each.integer])
            start += each.low.numel()
        for name, tensor in (
            ("stems", torch.tensor(book.stems)),
            ("proposed", torch.tensor(book.proposed)),
            ("ranges", torch.cat([torch.empty(2, 0), *parts], 1)),
            ("range_places", places),
        ):
            self.register_buffer(name, tensor, persistent=False)

    def forward(self, batch: ts.Batch) -> tuple[Tensor, Tensor]:
        """Returns each trace's log density, [n], and whether its values are all finite, [n]."""
        context, usable = self.observations(batch)
        total, groups = context.new_zeros(len(batch)), []
        for family in batch.by_family(self.addresses):  # type: ignore[arg-type]
            rows, ids, values = family.rows, family.address_ids, family.values
            if values.is_floating_point() and not values.sum().isfinite():
                usable[rows[~row_sums(values * 0).isfinite()]] = False
            served = None
            for prior, chosen in self._priors(family, ids, values):
                if prior is None or (head := self.head_for(prior)) is None or not chosen.any():
                    continue
                group = _FamilyGroup(head, prior.encode(values), rows, family.positions, ids)
                if not chosen.all():
                    encoded = Encoded(*(part[chosen] for part in group.encoded))
                    group = _FamilyGroup(head, encoded, *(part[chosen] for part in group[2:]))
                groups.append(group)
                served = chosen if served is None else served | chosen
            if served is None or not served.all():
                scores = _log_prior(family, context)
                total = total.index_add(0, rows, scores if served is None else scores * ~served)
        if groups:
            rows = torch.cat([group.rows for group in groups])
            total = total.index_add(0, rows, self._score(groups, rows, context))
        return total, usable

    def require_fit(self, batch: ts.Batch, what: str) -> None:
        """Does nothing, since a network of version 1 takes any traces that it can score."""

    def known_addresses(self) -> list[str]:
        return [a for a, chosen in zip(self.blueprint.addresses, self.blueprint.proposed) if chosen]

    def layout_digest(self) -> str:
        return "version 1"

    def embed(self, ids: Tensor) -> tuple[Tensor, ...]:
        """Returns the queries and the keys of the addresses with some ids, each [n, width]."""
        return (
            self.by_stem.index_select(0, self.stems[ids]) + self.by_address.index_select(0, ids)
        ).chunk(2, 1)

    def state(self, given: Tensor, history: Tensor, count: Tensor, last: Tensor) -> Tensor:
        """Returns the state from which a head proposes each of n choices, [n, width].

        Args:
            given: The encoded observations plus the query of the choice's address, [n, width].
            history: The sum of the tokens before the choice, [n, width].
            count: How many tokens that sum has, [n].
            last: The token just before the choice, [n, width].
        """
        history = history * (count.float() + 1).rsqrt()[:, None]
        state = given + self.recall(torch.cat([history, last], 1))
        for block in self.blocks:
            state = block(state)
        return state

    def head_for(self, prior: V1Prior) -> Any:
        """Returns the head that proposes for a prior, or None if the network has none."""
        number = self._heads.get(prior.key)
        return None if number is None else self.heads[number]

    def stand_in(self, ids: Tensor, shape: torch.Size) -> tuple[V1Prior | None, Tensor]:
        """Returns a stand-in prior for the choices that were stored without one, and their mask.

        A head's output is relative to the prior that it was trained with. So these addresses always
        keep their stand-in, even if a model or a later dataset gives them a distribution.
        """
        size = math.prod(shape)
        starts, sizes, integers = self.range_places[ids].unbind(1)
        known = (sizes == size) | (sizes == 1)
        if not size or not known.any():
            return None, known
        places = starts[:, None] + torch.arange(size, device=ids.device) * (sizes == size)[:, None]
        low, high = self.ranges[:, places].reshape(2, len(ids), *shape)
        integer = integers[known][0]
        return stand_in(low, high, bool(integer)), known & (integers == integer)

    def _priors(
        self, family: Any, ids: Tensor, values: Tensor
    ) -> list[tuple[V1Prior | None, Tensor]]:
        """Returns the priors of a group from `by_family`, each with a mask of its choices."""
        shape, chosen, priors = values.shape[1:], self.proposed[ids], []
        if self.blueprint.ranges:
            priors.append(self.stand_in(ids, shape))
            chosen &= self.range_places[ids, 1] == 0
        return priors if family.family is None else [*priors, (stored_prior(family, shape), chosen)]

    def _score(self, groups: list[_FamilyGroup], rows: Tensor, context: Tensor) -> Tensor:
        """Returns the log density of each choice in some groups. `rows` has each one's trace."""
        query, key = self.embed(torch.cat([group.ids for group in groups]))
        tokens = key * torch.cat([group.head.embed(group.encoded.features) for group in groups])
        before = _history(tokens, rows, torch.cat([group.positions for group in groups]))
        states = self.state(context.index_select(0, rows) + query, *before)
        own = states.split([len(group.rows) for group in groups])
        return torch.cat([g.head.log_prob(g.head(s), g.encoded) for g, s in zip(groups, own)])


class _Block(nn.Module):
    """A gated residual layer. The product lets an address select among the observations."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, state: Tensor) -> Tensor:
        gate, value = self.first(state).chunk(2, 1)
        return state + self.second(F.silu(value) * gate.sigmoid())


def _history(tokens: Tensor, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sum, the number and the last of the tokens that precede each in its trace."""
    order = (rows * (positions.max() + 1) + positions).argsort()
    place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=rows.device))
    first = torch.searchsorted(rows[order], rows)
    count = place - first
    shifted = F.pad(tokens.index_select(0, order), (0, 0, 1, 0))
    # One cumulative sum covers the whole batch. Subtracting the mean keeps it small and precise.
    mean = tokens.detach().mean(0)
    sums = (shifted - mean).cumsum(0)
    history = torch.addr(sums.index_select(0, place), count.to(mean.dtype), mean)
    return (
        history - sums.index_select(0, first),
        count,
        shifted.index_select(0, place * (count > 0)),
    )


def _log_prior(family: Any, like: Tensor) -> Tensor:
    """Returns the log prior of each choice in a group from `by_family`, or zero if unknown."""
    with suppress(ts.UnknownFamilyError, ts.NotStackableError, NotImplementedError):
        scores = row_sums(family.distribution.log_prob(family.values))
        return scores.to(like.dtype).nan_to_num(0.0, 0.0, 0.0)
    return like.new_zeros(len(family))
