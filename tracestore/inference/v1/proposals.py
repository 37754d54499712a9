"""Draws from a network while the model runs, one choice at a time."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor

import tracestore as ts
from tracestore.inference.v1.core import V1Core
from tracestore.inference.v1.encoders import find, label
from tracestore.inference.v1.heads import Head, prior_where
from tracestore.inference.v1.priors import Coded, Continuous, V1Prior, as_prior
from tracestore.inference.v1.scalars import V1ScalarSteps
from tracestore.simulate.values.densities import like_draws
from tracestore.simulate.values.handlers import Handler, Statement, Weighted

#: A stand-in ends where its dataset did, so this share of the draws is from the model's own prior.
_OWN_SHARE = 0.02
#: An observed number is unusual if it is so many standard deviations from the mean.
_FARTHEST = 6


class V1Proposal(Handler):
    """A network as it was when this was made, together with the observations that it is given.

    Attributes:
        weighted: If false, nothing will use the weights, and values that the model drew itself
            are replaced too.
        counts: How many statements had a "known" address.
    """

    mixes_addresses = weighted = True

    def __init__(self, core: V1Core, observed: Mapping[str, Any]) -> None:
        super().__init__()
        self.core = copy.deepcopy(core).cpu().eval().requires_grad_(False)
        self._context, self._extremeness = _encode(self.core, observed)
        self._scalars = V1ScalarSteps(self.core, self._context)

    def options(self) -> dict[str, Any]:
        digest = xxhash.xxh3_64(" ".join(self.core.addresses).encode(errors="replace"))
        for tensor in (*self.core.parameters(), *self.core.buffers(), self._context):
            digest.update(tensor.numpy().tobytes())
        return {**super().options(), "proposal": f"network {digest.hexdigest()}"}

    def doubts(self, counts: Counter[str]) -> list[str]:
        foreign = "the network knows none of the model's choices; is it from another model?"
        return [] if counts["known"] else [foreign]

    def unusualness(self, record: Any) -> Tensor:
        """The file has only the means and spreads of training, so only single numbers compare."""
        return torch.tensor([self._extremeness / _FARTHEST])

    def begin(self, count: int) -> None:
        self._history = self._context.new_zeros(count, self._context.shape[1])
        self._last, self._count = self._history.clone(), self._context.new_zeros(count)
        self._scalars.begin(self._history, self._count, self._last)

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        if at.rows is None and (answer := self._scalars.step(at.address, prior)):
            self.counts["known"] += at.address in self.core.addresses
            return answer
        shape = getattr(prior, "batch_shape", ()) + getattr(prior, "event_shape", ())
        return self._step(at, prior, torch.Size(shape[at.rank :]), None)

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        """Answers a choice whose value the model supplied.

        With weights, the model's own value stays, because the model may have used it already.
        """
        own = at.as_rows(value)
        answer = self._step(at, prior, own.shape[1:], own if self.weighted else None)
        return answer and (like_draws(answer[0], own), answer[1])

    @torch.no_grad()
    def _step(
        self, at: Statement, distribution: Any, shape: torch.Size, value: Tensor | None
    ) -> Weighted | None:
        """Takes a choice into the state. It is drawn, unless its value is given."""
        core, ids = self.core, self._ids(at)
        prior = own = as_prior(distribution, shape)
        chosen = core.proposed[ids]
        if not core.blueprint.ranges.keys().isdisjoint(at.addresses):
            prior, chosen = core.stand_in(ids, shape)
        head = None if prior is None else core.head_for(prior)
        weighable = value is not None or not self.weighted or prior is own or _alike(prior, own)
        if prior is None or head is None or not weighable or not (served := int(chosen.sum())):
            return None
        self.counts["known"] += sum(address in core.addresses for address in at.addresses)
        if served < len(ids) and own is None and value is None:
            raise ValueError(f"only some rows of {at.name!r} can be proposed; leave out vectorize")
        rows, answer = slice(None) if at.rows is None else at.rows, None
        query, key = core.embed(ids)
        if value is not None:
            coded = prior.encode(value)
        else:
            before = self._history[rows], self._count[rows], self._last[rows]
            parameters = head(core.state(self._context + query, *before))
            value, coded, log_weight = self._draw(head, parameters, prior, own or prior)
            if served < len(ids) or not log_weight.sum().isfinite():
                # An impossible value has no weight, and the model gets one that it can run with.
                fine = log_weight.isfinite() & chosen
                value = prior_where(own or prior, value, ~fine)
                coded = prior.encode(value)
                log_weight = log_weight.where(fine, -math.inf).where(chosen, 0)
            answer = (value, log_weight) if at.rank else (value[0], float(log_weight))
        token = key * head.embed(coded.features)
        if served < len(ids):
            rows, token = rows[chosen], token[chosen]  # type: ignore[index]
        self._history[rows] += token
        self._count[rows] += 1
        self._last[rows] = token
        return answer

    def _draw(
        self, head: Head, parameters: tuple[Tensor, ...], prior: V1Prior, own: V1Prior
    ) -> tuple[Tensor, Coded, Tensor]:
        """Values, coded too, and their log weights. `prior` is the model's `own` or a stand-in."""
        value = head.sample(parameters, prior)
        if prior is own:
            coded = prior.encode(value)
            return value, coded, coded.log_prior.sum(1).double() - head.log_prob(parameters, coded)
        share = _OWN_SHARE if self.weighted else 0.0
        value = prior_where(own, like_draws(value, own.base), torch.rand(len(value)) < share)
        coded, log_prior = prior.encode(value), own.log_prob(value).sum(1).double()
        inside = coded.log_prior.sum(1).isfinite()
        ratio = (head.log_prob(parameters, coded) - log_prior).exp().where(inside, 0)
        log_weight = -(share + (1 - share) * ratio).log()
        return value, coded, log_weight if self.weighted else log_prior

    def _ids(self, at: Statement) -> Tensor:
        ids = torch.tensor([self.core.addresses[address].id for address in at.addresses])
        return ids.expand(at.count) if at.which is None else ids[at.which]

    def __repr__(self) -> str:
        return f"<proposal of a {self.options()['proposal']}>"


def _alike(stand_in: V1Prior | None, own: V1Prior | None) -> bool:
    """Whether the ratio of their densities means something: not for a simplex in a box, say."""
    if stand_in is None or own is None or stand_in.key[1] != own.key[1]:
        return False
    return isinstance(stand_in, Continuous) == isinstance(own, Continuous)


def _encode(core: V1Core, observed: Mapping[str, Any]) -> tuple[Tensor, float]:
    """Returns the observations as the network sees them, [1, width], and the largest scaled number
    of their vectors."""
    known = core.blueprint.observations
    observed = {key: value for key, value in observed.items() if value is not None}
    given = {find(known, key).address: (key, value) for key, value in observed.items()}
    for each in known:
        if each.required and each.address not in given:
            raise ValueError(
                f"observed lacks {label(known, each)!r}, which every trace of the network's "
                "dataset has"
            )
    variables = [
        ts.Variable(address, value, kind="observed") for address, (_, value) in given.items()
    ]
    context, finite = core.observations(batch := ts.collate([ts.Trace(variables)]))
    if not finite.all():
        keys = [given[v.address][0] for v in variables if not v.value.isfinite().all()]
        raise ValueError(f"the observation {(keys or [*observed])[0]!r} has a NaN or an infinity")
    return context, core.observations.extremeness(batch)
