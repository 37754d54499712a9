"""Gives Pyro's params the same values in every process that runs a model.

Params that exist travel to the workers. One that a run creates would get its random initial value
from that run, and so depend on which run a process makes first. It gets the value that it has in a
trial run instead, which depends on the model alone.
"""

from __future__ import annotations

import inspect
import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import cloudpickle
import pyro
import torch
from pyro.nn import PyroModule

from tracestore.errors import UnstorableError
from tracestore.interop.pyro.trials import RunTrial, Trial, differ, select, values_of
from tracestore.simulate.numbering import is_users, names_in
from tracestore.simulate.seeding import borrowed_streams
from tracestore.trace.site import CONTROLLED, OBSERVED

#: How many trials look for a param on a branch that the model takes by its own draws.
_ATTEMPTS = 50

#: The params that earlier jobs brought to this worker.
_adopted: set[str] = set()


def export_state(model: Any) -> bytes:
    """Returns the param store, without which a worker's model would run on its initial values, and
    the weights of the networks that a worker would initialize anew when it imports the model."""
    weights = {place: network.state_dict() for place, network in _global_networks(model, set())}
    return cloudpickle.dumps((pyro.get_param_store().get_state(), weights))


def adopt_state(state: bytes, override: bool) -> None:
    """`state` came with the model, from the program that started the job, and never from a file."""
    store, (sent, weights) = pyro.get_param_store(), pickle.loads(state)
    if override:
        for (module, name), own in weights.items():
            if isinstance(network := getattr(sys.modules.get(module), name, None), torch.nn.Module):
                network.load_state_dict(own)
        for name in (_adopted | sent["params"].keys()) & store.keys():
            del store[name]
        _adopted.clear()
        _adopted.update(sent["params"])
    for name in sent["params"].keys() & store.keys():
        del sent["params"][name], sent["constraints"][name]
    store.set_state(sent)


def _global_networks(model: Any, seen: set[Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """Yields the global networks with Pyro params that a function and those it calls refer to."""
    while isinstance(model, partial):
        model = model.func
    model = getattr(model, "__func__", model)
    if not inspect.isfunction(model) or model in seen or not is_users(model.__module__):
        return
    seen.add(model)
    names = names_in(model.__code__)
    for name in names:
        value = model.__globals__.get(name)
        if not isinstance(value, torch.nn.Module):
            yield from _global_networks(value, seen)
        elif model.__module__ != "__main__" and (
            "module" in names or isinstance(value, PyroModule)
        ):
            yield (model.__module__, name), value


def initial_value(name: str, initializer: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Calls a param's initializer on a stream of its own, so that the run's draws don't depend on
    whether the param already existed."""
    with borrowed_streams() as streams:
        select(streams, "param", name)
        return initializer()


def reinitialize(
    made: Collection[str], statements: Sequence[str], variables: list[Any], run_trial: RunTrial
) -> bool:
    """Gives the params that a run has created their values from a trial.

    Args:
        statements: The names of the run's param statements, in order.
        variables: What the run recorded.

    Returns:
        Whether a value has changed, so that the run must be made again.
    """
    store = pyro.get_param_store()
    _adopted.update(made)  # The next job in this worker may use their names for other params.
    values, own = values_of(variables, CONTROLLED, OBSERVED), _remove(made)

    def initialize() -> Any:
        # The first trial is the same for every run. The others follow this run into its branches.
        for attempt in range(1 + _ATTEMPTS):
            if missing := [name for name in made if name not in store]:
                copied = (values, statements) if attempt else ({}, ())
                run_trial(Trial(*copied, attempt, missing))
        return _remove(made)

    found = initialize()
    changed = any(_changes(own, found))
    if changed and (name := next(_changes(found, initialize()), None)) is not None:
        raise UnstorableError(
            f"the initial value of the param {name!r} differs from one process to the next. Draw "
            "it from torch's, numpy's or Python's global generator, or create the param before "
            "you generate traces"
        )
    store.set_state(own)
    if changed:
        _remove(found["params"])
        store.set_state(found)
    return changed


def _remove(names: Collection[str]) -> Any:
    """Takes params out of the store, and returns them as a state for `set_state`."""
    store = pyro.get_param_store()
    present = [name for name in names if name in store]
    state: Any = store.get_state()
    for name in present:
        del store[name]
    return {part: {name: held[name] for name in present} for part, held in state.items()}


def _changes(first: dict[str, Any], second: dict[str, Any]) -> Iterator[str]:
    for name, value in first["params"].items():
        other = second["params"].get(name, value)
        if other.shape != value.shape or differ(value, other):
            yield name
