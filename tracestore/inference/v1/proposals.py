"""Draws from a network of version 1 while the model runs, one choice at a time."""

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
from tracestore.inference.v1.priors import Continuous, Encoded, V1Prior, as_prior
from tracestore.inference.v1.scalars import V1ScalarSteps
from tracestore.simulate.values.densities import like_draws
from tracestore.simulate.values.handlers import Handler, Statement, Weighted

#: This share of the draws of a choice with a stand-in prior comes from the model's own prior,
#: since the stand-in covers only the range of the training data.
_OWN_SHARE = 0.02
#: An observed number is unusual if it is this many standard deviations from the mean.
_FARTHEST = 6


class V1Proposal(Handler):
    """A handler that proposes choices from a frozen copy of a network, given some observations.

    Attributes:
        weighted: Whether the caller uses the weights. If not, values that the model drew itself are
            replaced too.
        counts: Its entry "known" counts the statements whose address the network knows.
    """

    mixes_addresses = weighted = True

    def __init__(self, core: V1Core, observed: Mapping[str, Any]) -> None:
        super().__init__()
        self.core = copy.deepcopy(core).cpu().eval().requires_grad_(False)
        self._context, self._largest_value = _encode(self.core, observed)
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
        """Returns a score, [1], that is above one if the observations are unlike the training data.

        A file of version 1 has only the means and spreads of the training data. So each number is
        compared by itself, and `record` is unused.
        """
        return torch.tensor([self._largest_value / _FARTHEST])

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
        """Returns a draw to replace a value that the model supplied, or None if the value stays.

        If the weights are used, the value always stays, because the model may have used it already.
        """
        own = at.as_rows(value)
        answer = self._step(at, prior, own.shape[1:], own if self.weighted else None)
        return answer and (like_draws(answer[0], own), answer[1])

    @torch.no_grad()
    def _step(
        self, at: Statement, distribution: Any, shape: torch.Size, value: Tensor | None
    ) -> Weighted | None:
        """Adds a choice to the state of its runs, and draws it first unless `value` is given.

        Returns the drawn value with its log weight, or None if nothing was drawn.
        """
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
            encoded = prior.encode(value)
        else:
            before = self._history[rows], self._count[rows], self._last[rows]
            parameters = head(core.state(self._context + query, *before))
            value, encoded, log_weight = self._draw(head, parameters, prior, own or prior)
            if served < len(ids) or not log_weight.sum().isfinite():
                # An impossible value gets zero weight, and the model gets a valid one to go on.
                fine = log_weight.isfinite() & chosen
                value = prior_where(own or prior, value, ~fine)
                encoded = prior.encode(value)
                log_weight = log_weight.where(fine, -math.inf).where(chosen, 0)
            answer = (value, log_weight) if at.rank else (value[0], float(log_weight))
        token = key * head.embed(encoded.features)
        if served < len(ids):
            rows, token = rows[chosen], token[chosen]  # type: ignore[index]
        self._history[rows] += token
        self._count[rows] += 1
        self._last[rows] = token
        return answer

    def _draw(
        self, head: Head, parameters: tuple[Tensor, ...], prior: V1Prior, own: V1Prior
    ) -> tuple[Tensor, Encoded, Tensor]:
        """Draws values, and returns them with their encoding and their log weights.

        `prior` is the one that the head was trained with: the model's `own` prior or a stand-in.
        """
        value = head.sample(parameters, prior)
        if prior is own:
            encoded = prior.encode(value)
            log_prior = encoded.log_prior.sum(1).double()
            return value, encoded, log_prior - head.log_prob(parameters, encoded)
        share = _OWN_SHARE if self.weighted else 0.0
        value = prior_where(own, like_draws(value, own.base), torch.rand(len(value)) < share)
        encoded, log_prior = prior.encode(value), own.log_prob(value).sum(1).double()
        inside = encoded.log_prior.sum(1).isfinite()
        ratio = (head.log_prob(parameters, encoded) - log_prior).exp().where(inside, 0)
        log_weight = -(share + (1 - share) * ratio).log()
        return value, encoded, log_weight if self.weighted else log_prior

    def _ids(self, at: Statement) -> Tensor:
        ids = torch.tensor([self.core.addresses[address].id for address in at.addresses])
        return ids.expand(at.count) if at.which is None else ids[at.which]

    def __repr__(self) -> str:
        return f"<proposal of a {self.options()['proposal']}>"


def _alike(stand_in: V1Prior | None, own: V1Prior | None) -> bool:
    """Returns whether the densities of a stand-in prior and the model's prior are comparable.

    For example, a density on a simplex can't be compared with a density on a box around it.
    """
    if stand_in is None or own is None or stand_in.key[1] != own.key[1]:
        return False
    return isinstance(stand_in, Continuous) == isinstance(own, Continuous)


def _encode(core: V1Core, observed: Mapping[str, Any]) -> tuple[Tensor, float]:
    """Returns the encoded observations, [1, width], and their largest scaled absolute value."""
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
    return context, core.observations.largest_scaled_value(batch)
