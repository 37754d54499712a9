"""The Pyro handler that passes a model's sample sites on to the recorder."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import pyro.distributions as pd
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger

from tracestore.interop.pyro import sites
from tracestore.interop.pyro.pitfalls import Pitfalls
from tracestore.simulate.densities import log_density
from tracestore.simulate.handlers import Handler, Statement
from tracestore.simulate.recorder import Recorder, active_recorder
from tracestore.trace.distributions.equivalents import to_stored
from tracestore.trace.site import CONTROLLED, OBSERVED

# Our keys in Pyro's messages: the site's address, and the message before it was reparameterized.
_ADDRESS, _ORIGINAL = "tracestore_address", "tracestore_original"


class Listener(Messenger):
    """Outside the model's own handlers, so it sees each site with its plates, scale and mask."""

    def __init__(self, recorder: Recorder, pitfalls: Pitfalls) -> None:
        self._recorder, self._pitfalls, self.heard = recorder, pitfalls, False
        #: The observation that a reparameterizer is working on.
        self._reparameterizing: Any = None

    def _is_mine(self) -> bool:
        """False for a site of another thread, or of a recording within this one."""
        return active_recorder() is self._recorder

    def _pyro_get_init_messengers(self, message: Any) -> None:
        """`poutine.reparam` shows a site to these before it rewrites the site."""
        if self._is_mine():
            early = SimpleNamespace(_process_message=self._before_reparam)
            message["value"] = [*(message["value"] or ()), early]

    def _before_reparam(self, message: Any) -> None:
        message.setdefault(_ORIGINAL, dict(message))
        if self._reparameterizing is None and sites.role_of(message) == OBSERVED:
            self._reparameterizing = message
            fn, given = message["fn"], message["value"]
            value = self._recorder.handler.observed.get(message["name"])
            if value is None:  # Plates around the reparameterizer haven't expanded it yet.
                shape = given.shape[: given.ndim - fn.event_dim]
                value = fn.expand(torch.broadcast_shapes(fn.batch_shape, shape)).sample()
            message["value"] = value

    def _undo_reparam(self, message: Any) -> bool:
        """Gives a rewritten site its true role. Says whether it is an observation that was drawn
        before the rewrite, and must keep its value."""
        if message is self._reparameterizing:
            self._reparameterizing = None
            if drawn := isinstance(sites.unmask(message)[0], pd.Delta):
                message["fn"] = message[_ORIGINAL]["fn"]
            return drawn
        was_latent = not message.get(_ORIGINAL, message)["is_observed"]
        rewritten = was_latent or self._reparameterizing is not None
        if rewritten and message["is_observed"] and sites.role_of(message) == OBSERVED:
            message["infer"] = {**message["infer"], "_deterministic": True}
            if was_latent:  # A flow leaves the site's density here, where others leave nothing.
                self._factor(message)
        return False

    def _pyro_sample(self, message: Any) -> None:
        if not self._is_mine():
            return
        self.heard, drawn = True, self._undo_reparam(message)
        role, given = sites.role_of(message), message.get(_ORIGINAL, message)["value"]
        if role == OBSERVED and message["is_observed"]:
            self._pitfalls.observation(message, given)
            message.update(is_observed=False, value=message["value"] if drawn else None, done=drawn)
            message["infer"] = {**message["infer"], "was_observed": True}
        if message["infer"].get("_do_not_trace"):
            return
        message[_ADDRESS] = self._recorder.address(message["name"])[0]
        if role == CONTROLLED:
            self._recorder.count_choice()
        if role == sites.PLATE and self._recorder.handler.observed:
            _require_known_rows(message)
        if role == sites.FACTOR:
            self._factor(message)
        elif type(self._recorder.handler) is not Handler:  # Converting the prior takes time.
            self._ask_handler(message, role)

    def _factor(self, message: Any) -> None:
        log_factor = message["fn"].log_prob(message["value"])
        log_factor = scale_and_mask(log_factor, message["scale"], message["mask"])
        if weight := self._recorder.handler.factor(log_factor):
            self._recorder.log_weight += weight
        elif not self._recorder.handler.observed:
            self._pitfalls.ignored_factor(message, log_factor.sum())

    def _ask_handler(self, message: Any, role: str) -> None:
        recorder, answer = self._recorder, None
        at = Statement((message[_ADDRESS],), message["name"])
        free = message["value"] is None and not (message["args"] or message["kwargs"])
        if role == OBSERVED:
            answer = recorder.handler.observe(at, _Likelihood(message), None)
        elif role == CONTROLLED and free:
            answer = recorder.handler.choose(at, to_stored(sites.unmask(message)[0]))
        if answer is not None:
            message.update(value=recorder.accept(answer), done=True)

    def _pyro_post_sample(self, message: Any) -> None:
        if self._is_mine() and _ADDRESS in message:
            recorder = self._recorder
            recorder.variables.append(sites.to_variable(message, message[_ADDRESS], recorder.prune))
            if recorder.handler.observed and sites.role_of(message) == CONTROLLED:
                self._weigh_scale(message)

    def _weigh_scale(self, message: Any) -> None:
        """Pyro's density has a scaled latent's prior to that power, and drawing it gives one."""
        if isinstance(scale := message["scale"], torch.Tensor) or scale != 1:
            rest = message["fn"].log_prob(message["value"]) * (scale - 1)
            rest = scale_and_mask(rest, mask=message["mask"])
            self._recorder.log_weight += self._recorder.handler.factor(rest)


def _require_known_rows(plate: Any) -> None:
    fn = plate["fn"]
    if plate["value"] is None and fn.subsample_size is not None and fn.subsample_size < fn.size:
        raise ValueError(
            f"the plate {plate['name']!r} draws a random subsample, so the given observations "
            "can't be matched to its rows; run the model without subsample_size"
        )


class _Likelihood:
    """A site's distribution, which scores values under the site's scale and mask."""

    def __init__(self, message: Any) -> None:
        (self._fn, self._mask), self._scale = sites.unmask(message), message["scale"]
        self.base_dist = to_stored(self._fn)
        self.batch_shape = getattr(self._fn, "batch_shape", ())
        self.event_shape = getattr(self._fn, "event_shape", ())

    def sample(self) -> torch.Tensor:
        return self._fn.sample()

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        if isinstance(self._mask, torch.Tensor):  # Data that is masked out may hold anything.
            counted = self._mask.reshape(self._mask.shape + (1,) * self._fn.event_dim)
            value = torch.where(counted, value, self._fn.sample())
        return scale_and_mask(log_density(self.base_dist, value), self._scale, self._mask)
