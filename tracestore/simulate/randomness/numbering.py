"""Numbers the private generators that lie close to a model.

A generator's number decides its stream, so the traces of stored seeds depend on every detail of
this search. It must never change. `generators.py` finds all the other generators.
"""

from __future__ import annotations

import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np
import torch

_LIBRARIES = {"numpy", "torch", "scipy", "pyro", "pyprob", "tracestore", *sys.stdlib_module_names}
_KINDS = (np.random.BitGenerator, np.random.RandomState, random.Random, torch.Generator)
_MOST_OBJECTS, _MOST_ITEMS = 5000, 64


def numbered_generators(*roots: Any) -> dict[int, int]:
    """Returns each generator's number, by its `id`. The global generators have those below 3."""
    found, seen, waiting = [], dict[int, Any](), deque(roots)
    while waiting and len(seen) < _MOST_OBJECTS:
        thing = waiting.popleft()
        thing = thing.bit_generator if isinstance(thing, np.random.Generator) else thing
        if id(thing) in seen or isinstance(thing, str | int | float | torch.Tensor | np.ndarray):
            continue
        seen[id(thing)] = thing
        if not isinstance(thing, _KINDS):
            waiting.extend(_reached_from(thing))
        elif not needs_no_seed(thing):
            found.append(thing)
    return {id(generator): number for number, generator in enumerate(found, 3)}


def needs_no_seed(generator: Any) -> bool:
    """Says whether a generator is a global one, or draws from the operating system."""
    shared = (torch.default_generator, np.random.mtrand._rand, getattr(random.seed, "__self__", 0))
    return isinstance(generator, random.SystemRandom) or any(generator is g for g in shared)


def _reached_from(thing: Any) -> Iterator[Any]:
    if isinstance(thing, functools.partial):
        yield from (thing.func, thing.args, thing.keywords)
    elif inspect.ismethod(thing) or inspect.isbuiltin(thing):
        yield thing.__self__
    elif isinstance(thing, dict | list | tuple):
        yield from islice(thing.values() if isinstance(thing, dict) else thing, _MOST_ITEMS)
    elif inspect.isfunction(thing):
        yield from closure(thing)  # Also a library's decorator around the user's function.
        if is_users(thing.__module__):
            yield from (thing.__defaults__, thing.__kwdefaults__)
            yield from _named(thing.__globals__, names_in(thing.__code__))
    elif inspect.isclass(thing):
        for owner in thing.__mro__:
            if is_users(owner.__module__):
                yield from _named(vars(owner), sorted(vars(owner)))
    elif isinstance(getattr(thing, "__dict__", None), dict) and not inspect.ismodule(thing):
        module = type(thing).__module__
        if is_users(module) or module == "types" or callable(thing):  # A namespace, a wrapper.
            yield from (type(thing), *vars(thing).values())


def _named(space: Mapping[str, Any], names: list[str]) -> Iterator[Any]:
    for value in (space[name] for name in names if name in space):
        if not inspect.ismodule(value):
            yield value
        elif is_users(value.__name__):
            yield from (vars(value)[name] for name in names if name in vars(value))


def names_in(code: CodeType) -> list[str]:
    """Returns the global and attribute names that some code uses, including its inner functions."""
    inner = (name for c in code.co_consts if isinstance(c, CodeType) for name in names_in(c))
    return [*code.co_names, *inner]


def closure(function: Any) -> Iterator[Any]:
    """Yields the values of the variables in a function's closure."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Its variable isn't assigned yet.
            continue


def is_users(module: str | None) -> bool:
    """Says whether a module lies outside Python itself and the libraries that models build on."""
    return (module or "").partition(".")[0] not in _LIBRARIES
