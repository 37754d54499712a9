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
from pyro.poutine.runtime import _PYRO_STACK

from tracestore.interop.pyro.families import CODECS
from tracestore.interop.pyro.listener import Listener
from tracestore.interop.pyro.pitfalls import Pitfalls
from tracestore.simulate.recorder import Recorder
from tracestore.simulate.simulator import Runner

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
    return partial(_run, model, Pitfalls()) if callable(model) else None


def _run(
    model: Any,
    pitfalls: Pitfalls,
    recorder: Recorder,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    # Not `with`, which insists on being on top when it leaves: threads share Pyro's stack, and
    # other threads may be recording models that have nothing to do with Pyro.
    listener = Listener(recorder, pitfalls)
    _PYRO_STACK.append(listener)
    try:
        return model(*args, **kwargs)
    except BaseException:
        if listener.heard:  # A sequential plate that the error cut short is still on the stack.
            del _PYRO_STACK[_PYRO_STACK.index(listener) + 1 :]
        raise
    finally:
        _PYRO_STACK.remove(listener)
        if listener.heard:
            pitfalls.end_run(recorder.observed)
