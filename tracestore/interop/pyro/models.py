"""The plug-in that records Pyro models.

Nothing tells a Pyro model from another function, so once Pyro is imported every callable runs
under the listener. One that makes no Pyro statement pays for a push and a pop.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any

import cloudpickle
import pyro
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK

from tracestore.interop.pyro import sites
from tracestore.interop.pyro.families import CODECS, to_stored
from tracestore.simulate.handlers import Handler
from tracestore.simulate.recorder import Recorder, active_recorder
from tracestore.simulate.simulator import Runner
from tracestore.trace.site import CONTROLLED, OBSERVED

__all__ = ["CODECS", "adopt_state", "export_state", "runner"]

_ADDRESS = "tracestore_address"  # Our key in Pyro's messages.
#: The params that earlier jobs brought to this worker.
_adopted: set[str] = set()


def export_state() -> bytes:
    """The param store, without which a worker's model would run on its initial values."""
    return cloudpickle.dumps(pyro.get_param_store().get_state())


def adopt_state(state: bytes, override: bool) -> None:
    """`state` came with the model, from the program that started the job, and never from a file."""
    store, sent = pyro.get_param_store(), pickle.loads(state)
    if override:
        for name in (_adopted | sent["params"].keys()) & store.keys():
            del store[name]
        _adopted.clear()
        _adopted.update(sent["params"])
    for name in sent["params"].keys() & store.keys():
        del sent["params"][name], sent["constraints"][name]
    store.set_state(sent)


def runner(model: Any) -> Runner | None:
    return partial(_run, model) if callable(model) else None


def _run(model: Any, recorder: Recorder, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    # Not `with`, which insists on being on top when it leaves: threads share Pyro's stack, and
    # other threads may be recording models that have nothing to do with Pyro.
    listener = _Listener(recorder)
    _PYRO_STACK.append(listener)
    try:
        return model(*args, **kwargs)
    except BaseException:
        if listener.heard:  # A sequential plate that the error cut short is still on the stack.
            del _PYRO_STACK[_PYRO_STACK.index(listener) + 1 :]
        raise
    finally:
        _PYRO_STACK.remove(listener)


class _Listener(Messenger):
    """Outside the model's own handlers, so it sees each site with its plates, scale and mask."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.heard = recorder, False

    def _is_mine(self) -> bool:
        """False for a site of another thread, or of a recording within this one."""
        return active_recorder() is self._recorder

    def _pyro_sample(self, message: Any) -> None:
        if not self._is_mine():
            return
        self.heard, role = True, sites.role_of(message)
        given = message["value"]
        if role == OBSERVED and message["is_observed"]:
            message.update(is_observed=False, value=None, done=False)
            message["infer"] = {**message["infer"], "was_observed": True}
        if not message["infer"].get("_do_not_trace"):
            message[_ADDRESS] = self._recorder.address(message["name"])[0]
            if type(self._recorder.handler) is not Handler:  # Converting the prior takes time.
                self._ask_handler(message, role, given)

    def _ask_handler(self, message: Any, role: str, given: Any) -> None:
        recorder, answer = self._recorder, None
        site = message[_ADDRESS], message["name"]
        if role == OBSERVED:
            answer = recorder.handler.observe(*site, _Likelihood(message), given)
        elif role == sites.FACTOR:
            recorder.log_weight += recorder.handler.factor(_Likelihood(message).log_prob(given))
        elif role == CONTROLLED and given is None and not (message["args"] or message["kwargs"]):
            answer = recorder.handler.choose(*site, to_stored(sites.unmask(message)[0]))
        if answer is not None:
            message.update(value=recorder.accept(answer), done=True)

    def _pyro_post_sample(self, message: Any) -> None:
        if self._is_mine() and _ADDRESS in message:
            recorder = self._recorder
            recorder.variables.append(sites.to_variable(message, message[_ADDRESS], recorder.prune))


class _Likelihood:
    """A site's distribution, which scores values under the site's scale and mask."""

    def __init__(self, message: Any) -> None:
        self._fn, self._scale, self._mask = message["fn"], message["scale"], message["mask"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fn, name)

    def log_prob(self, value: torch.Tensor) -> torch.Tensor:
        return scale_and_mask(self._fn.log_prob(value), self._scale, self._mask)
