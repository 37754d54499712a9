"""Gives Pyro's params the same values in every process that runs a model.

Existing params are sent to the workers. A param that a run creates would get its random initial
value from that run, and so would depend on which run a process makes first. It gets the value from
a trial run instead, which depends on the model alone.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from inspect import getattr_static
from types import FunctionType, MethodType
from typing import Any

import cloudpickle
import pyro
import torch
from pyro.nn import PyroModule

from tracestore.errors import UnstorableError
from tracestore.interop.pyro.trials import RunTrial, TrialHandler, differ, select, values_of
from tracestore.simulate.model.reach import by_path, reachable
from tracestore.simulate.randomness.numbering import closure, is_users, names_in
from tracestore.simulate.randomness.seeding import borrowed_streams
from tracestore.trace.site import CONTROLLED, OBSERVED

#: The most trial runs that look for a param on a branch which the model takes at random.
_ATTEMPTS = 50

#: The params that earlier jobs brought to this worker.
_adopted: set[str] = set()


def export_state(model: Any) -> bytes:
    """Returns what a worker needs to run a model with this process's params, as a pickle.

    That is the param store, and the weights of the global networks that a worker would initialize
    anew when it imports the model.
    """
    weights = {place: network.state_dict() for place, network in _global_networks(model).items()}
    return cloudpickle.dumps((pyro.get_param_store().get_state(), weights))


def adopt_state(state: bytes, override: bool) -> None:
    """Loads what `export_state` returned. Existing params are replaced only if `override` is set.

    Unpickling `state` is safe, since it comes from the program that started the job, and never from
    a file.
    """
    store, (sent, weights) = pyro.get_param_store(), pickle.loads(state)
    if override:
        for (module, name, path), own in weights.items():
            networks = _networks_in(getattr(sys.modules.get(module), name, None))
            if path in networks:
                networks[path].load_state_dict(own)
        for name in (_adopted | sent["params"].keys()) & store.keys():
            del store[name]
        _adopted.clear()
        _adopted.update(sent["params"])
    for name in sent["params"].keys() & store.keys():
        del sent["params"][name], sent["constraints"][name]
    store.set_state(sent)


def _global_networks(model: Any) -> dict[tuple[str, str, str], torch.nn.Module]:
    """Returns the networks with Pyro params that a model's functions reach through their globals.

    Each key is the name of a module, the name of the global, and the path from there.
    """
    found = {}
    for function in _functions(model):
        module, names = function.__globals__.get("__name__", ""), names_in(function.__code__)
        if module == "__main__":  # The globals of a script's functions are pickled with them.
            continue
        for name in names:
            value = function.__globals__.get(name)
            if "module" in names or isinstance(value, PyroModule):
                for path, network in _networks_in(value).items():
                    found[id(network)] = (module, name, path), network
    return dict(found.values())


def _functions(model: Any) -> Iterator[FunctionType]:
    """Yields the user's functions and methods that a model is, wraps or calls by name."""
    waiting: list[tuple[Any, type | None]] = [(model, None)]
    seen = {}
    while waiting:
        each, owner = waiting.pop()
        if not callable(each) or id(each) in seen:
            continue
        seen[id(each)], kind = each, type(each)
        if issubclass(kind, partial):
            waiting += ((part, None) for part in (each.func, *each.args))
        elif kind is MethodType:
            waiting.append((each.__func__, type(each.__self__)))
        elif kind is not FunctionType:
            waiting += ((getattr_static(kind, n, None), kind) for n in ("__call__", "forward"))
        else:
            waiting += ((held, owner) for held in closure(each))
            if is_users(each.__globals__.get("__name__")):
                yield each
                for name in names_in(each.__code__):
                    waiting.append((each.__globals__.get(name), None))
                    waiting.append((getattr_static(owner, name, None), owner))


def _networks_in(value: Any) -> dict[str, Any]:
    roots, kinds = (value,), (torch.nn.Module,)
    return by_path(roots, kinds, reachable(roots, kinds)[0])


def initial_value(name: str, initializer: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Calls a param's initializer with a random stream of its own.

    The run's draws then don't depend on whether the param already existed.
    """
    with borrowed_streams() as streams:
        select(streams, "param", name)
        return initializer()


def reinitialize(
    made: Collection[str], statements: Sequence[str], variables: list[Any], run_trial: RunTrial
) -> bool:
    """Replaces the values of the params that a run has created by those from a trial run.

    Args:
        made: The names of the params that the run has created.
        statements: The names of the run's param statements, in order.
        variables: The variables that the run recorded.

    Returns:
        Whether a value has changed, so that the run must be repeated.
    """
    store = pyro.get_param_store()
    _adopted.update(made)  # The next job in this worker may use their names for other params.
    values, own = values_of(variables, CONTROLLED, OBSERVED), _remove(made)

    def initialize() -> Any:
        # The first trial is the same for every run. The others follow this run into its branches.
        for attempt in range(1 + _ATTEMPTS):
            if missing := [name for name in made if name not in store]:
                copied = (values, statements) if attempt else ({}, ())
                run_trial(TrialHandler(*copied, attempt, missing))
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
    """Yields the names of the params that have different values in two states of the store."""
    for name, value in first["params"].items():
        other = second["params"].get(name, value)
        if other.shape != value.shape or differ(value, other):
            yield name
