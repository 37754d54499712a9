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
from tracestore.inference.core import Core
from tracestore.inference.encoders import find, label
from tracestore.inference.priors import Prior, as_prior
from tracestore.simulate.handlers import Handler, Statement, Weighted


class NetworkProposal(Handler):
    """A network as it was when this was made, together with the observations that it is given.

    Attributes:
        counts: How many choices were "proposed", how many of those at a "known" address, and how
            many came from the "prior".
    """

    mixes_addresses = True

    def __init__(self, core: Core, observed: Mapping[str, Any]) -> None:
        super().__init__()
        self._core = copy.deepcopy(core).cpu().eval().requires_grad_(False)
        self._context = _encode(self._core, observed)

    def options(self) -> dict[str, Any]:
        digest = xxhash.xxh3_64(" ".join(self._core.addresses).encode(errors="replace"))
        for tensor in (*self._core.parameters(), *self._core.buffers(), self._context):
            digest.update(tensor.numpy().tobytes())
        return {**super().options(), "proposal": f"network {digest.hexdigest()}"}

    def doubts(self, counts: Counter[str]) -> list[str]:
        foreign = "the network knows none of the model's choices; is it from another model?"
        return [] if counts["known"] else [foreign]

    def begin(self, count: int) -> None:
        self._history = self._context.new_zeros(count, self._context.shape[1])
        self._last, self._count = self._history.clone(), self._context.new_zeros(count)

    @torch.no_grad()
    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        shape = getattr(prior, "batch_shape", ()) + getattr(prior, "event_shape", ())
        return self._step(at, as_prior(prior, torch.Size(shape[at.rank :])), None)

    @torch.no_grad()
    def replace(self, at: Statement, prior: Any, value: Any, draw: bool = False) -> Weighted | None:
        """The model's own value stays, unless `draw`: the model may have used it already."""
        value = at.as_rows(value)
        if prior is None:
            coded = self._core.stand_in(self._ids(at), value)[0]
        else:
            coded = as_prior(prior, value.shape[1:])
        answer = self._step(at, coded, None if draw else value)
        return answer and (answer[0].to(value.dtype), answer[1])

    def _step(self, at: Statement, prior: Prior | None, value: Tensor | None) -> Weighted | None:
        """Takes a choice into the state. It is drawn, unless its value is given."""
        core, ids = self._core, self._ids(at)
        chosen = core.proposed[ids]
        if prior is None or (head := core.head_for(prior)) is None or not chosen.any():
            self.counts["prior"] += len(ids)
            return None
        rows = slice(None) if at.rows is None else at.rows
        (query, key), answer = core.embed(ids), None
        if value is not None:
            self.counts.update(prior=len(ids), known=int((ids < len(core.addresses)).sum()))
            coded = prior.encode(value)
        else:
            before = self._history[rows], self._count[rows], self._last[rows]
            parameters = head(core.state(self._context + query, *before))
            value = head.sample(parameters, prior)
            coded = prior.encode(value)
            log_weight = coded.log_prior.sum(1).double() - head.log_prob(parameters, coded)
            if not (fine := log_weight.isfinite() & chosen).all():
                # An impossible value has no weight, and the model gets one that it can run with.
                keep = fine.reshape(-1, *[1] * len(prior.shape))
                value = torch.where(keep, value, prior.sample(len(ids)))
                coded = prior.encode(value)
                log_weight = log_weight.where(fine, -math.inf).where(chosen, 0)
            proposed, known = int(chosen.sum()), int((ids < len(core.addresses)).sum())
            self.counts.update(proposed=proposed, prior=len(ids) - proposed, known=known)
            answer = (value, log_weight) if at.rank else (value[0], float(log_weight))
        token = key * head.embed(coded.features)
        if not chosen.all():
            rows, token = rows[chosen], token[chosen]  # type: ignore[index]
        self._history[rows] += token
        self._count[rows] += 1
        self._last[rows] = token
        return answer

    def _ids(self, at: Statement) -> Tensor:
        ids = torch.tensor([self._core.addresses[address].id for address in at.addresses])
        return ids.expand(at.count) if at.which is None else ids[at.which]

    def __repr__(self) -> str:
        return f"<proposal of a {self.options()['proposal']}>"


def _encode(core: Core, observed: Mapping[str, Any]) -> Tensor:
    """The observations as the network sees them, [1, width]."""
    known = core.blueprint.observations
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
    context, finite = core.observations(ts.collate([ts.Trace(variables)]))
    if not finite.all():
        keys = [given[v.address][0] for v in variables if not v.value.isfinite().all()]
        raise ValueError(f"the observation {(keys or [*observed])[0]!r} has a NaN or an infinity")
    return context
