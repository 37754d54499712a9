"""The plug-in that records Pyro models.

Nothing tells a Pyro model from another function, so once Pyro is imported every callable runs
under the handler. One that makes no Pyro statement pays for a push and a pop.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from functools import partial
from typing import Any

import cloudpickle
import pyro
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK

from tracestore.interop.pyro import sites
from tracestore.interop.pyro.families import CODECS, to_stored
from tracestore.simulate import recording
from tracestore.simulate.inflation import inflate
from tracestore.simulate.recording import Recorder
from tracestore.simulate.simulator import Runner
from tracestore.trace.site import CONTROLLED, OBSERVED

__all__ = ["CODECS", "adopt_state", "export_state", "runner"]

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
    handler = _Handler(recorder)
    _PYRO_STACK.append(handler)
    try:
        return model(*args, **kwargs)
    except BaseException:
        if handler.heard:  # A sequential plate that the error cut short is still on the stack.
            del _PYRO_STACK[_PYRO_STACK.index(handler) + 1 :]
        raise
    finally:
        _PYRO_STACK.remove(handler)


class _Handler(Messenger):
    """Outside the model's own handlers, so it sees each site with its plates, scale and mask."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self.heard = recorder, False

    def _is_mine(self) -> bool:
        """False for a site of another thread, or of a recording within this one."""
        return recording._active.get() is self._recorder

    def _pyro_sample(self, message: Any) -> None:
        if not self._is_mine():
            return
        self.heard, role = True, sites.role_of(message)
        if role == OBSERVED and message["is_observed"]:
            message.update(is_observed=False, value=None, done=False)
            message["infer"] = {**message["infer"], "was_observed": True}
        elif role == CONTROLLED and self._recorder.prior_inflation and message["value"] is None:
            prior = to_stored(sites.unmask(message)[0])
            if inflate(prior) is not None and not (message["args"] or message["kwargs"]):
                message.update(value=self._recorder.draw(prior), done=True)

    def _pyro_post_sample(self, message: Any) -> None:
        if self._is_mine() and not message["infer"].get("_do_not_trace"):
            recorder = self._recorder
            address = recorder.address(message["name"])
            recorder.variables.append(sites.to_variable(message, address, recorder.prune))
