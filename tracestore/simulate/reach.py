"""Finds the objects of some types that a model can reach.

The search follows every reference that Python's garbage collector knows of, so it needs to know
nothing of the objects on its way. It is selective only about code: of a module, it follows the
globals that a function names, and it stays out of the code of Python, numpy, torch and the like.
"""

from __future__ import annotations

import gc
import logging
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from tracestore.simulate.numbering import closure, is_users, names_in

#: A step's label, and where it leads.
_Step = tuple[Any, Any]

PLAIN = {type(None), bool, int, float, complex, str, bytes}
# Every torch module has a dozen empty ones, which would take most of a search's time.
_CONTAINERS = {dict, OrderedDict, set}
# A logger or a frame leads to the whole process.
_DEAD_ENDS = (np.generic, torch.Tensor, CodeType, FrameType, logging.Logger)


def reachable(roots: tuple[Any, ...], kinds: tuple[type, ...]) -> tuple[dict[str, Any], int]:
    """The objects by their shortest paths, and the number of references followed.

    A numpy Generator counts as its bit generator, which several may share.
    """
    found, seen, count = {}, dict[int, Any](), 0
    waiting: deque[tuple[Any, Any]] = deque([(roots, ())])
    while waiting:
        thing, path = waiting.popleft()
        if not issubclass(type(thing), kinds):
            for label, value in references(thing):
                count += 1
                if type(value) in _CONTAINERS and not value:
                    continue
                if type(value) is np.random.Generator:
                    value = value.bit_generator
                if type(value) not in PLAIN and id(value) not in seen:
                    seen[id(value)] = value
                    waiting.append((value, (path, label)))
        elif isinstance(thing, np.random.Generator):  # A subclass.
            waiting.append(([thing.bit_generator], path))
        else:
            text = _spell(path)
            while text in found:
                text += "'"
            found[text] = thing
    return found, count


def _spell(path: Any) -> str:
    labels = []
    while path:
        path, label = path
        labels.append(str(label))
    return "/".join(reversed(labels))


def references(thing: Any) -> Iterator[_Step]:
    """Yields what an object refers to, each with a label such as the name of the attribute."""
    kind = type(thing)  # A proxy may do anything when `isinstance` asks for its class.
    if kind is FunctionType:
        yield from _function_steps(thing)
    elif issubclass(kind, type):
        for owner in thing.__mro__:
            if is_users(str(getattr(owner, "__module__", ""))):
                yield from _by_name(vars(owner))
    elif issubclass(kind, ModuleType):
        if is_users(home := vars(thing).get("__name__")):
            yield from (step for step in _by_name(vars(thing)) if _is_own(*step, home))
    elif issubclass(kind, np.ndarray):
        yield from enumerate(np.asarray(thing).ravel().tolist() if thing.dtype.hasobject else ())
    elif kind in (list, tuple):
        yield from enumerate(thing)
    elif not issubclass(kind, _DEAD_ENDS):
        # Names come first. Unlike positions, they don't shift when a cache grows.
        if issubclass(kind, dict):
            yield from ((k, v) for k, v in list(dict.items(thing)) if type(k) in PLAIN)
        with suppress(AttributeError, TypeError):
            yield from _by_name(object.__getattribute__(thing, "__dict__"))
        yield "class", kind
        yield from enumerate(gc.get_referents(thing))


def _function_steps(function: FunctionType) -> Iterator[_Step]:
    held = [*closure(function), function.__defaults__, function.__kwdefaults__, vars(function)]
    space = function.__globals__
    if not is_users(space.get("__name__")):
        yield from enumerate(held)  # A library's decorator holds the user's function.
        return
    names = sorted(set(names_in(function.__code__)))
    imported = (n for name in names for n in (name, f"{space.get('__package__')}.{name}"))
    steps = deque[_Step](enumerate(held))
    steps += ((name, space[name]) for name in names if name in space)
    steps += ((name, sys.modules[name]) for name in imported if name in sys.modules)
    entered = set()
    while steps:
        label, value = steps.popleft()
        if not issubclass(type(value), ModuleType):
            yield label, value
        elif id(value) not in entered and is_users((members := vars(value)).get("__name__")):
            entered.add(id(value))
            steps += ((f"{label}.{name}", members[name]) for name in names if name in members)


def _by_name(space: Mapping[Any, Any]) -> list[_Step]:
    return sorted(((str(name), value) for name, value in space.items()), key=lambda step: step[0])


def _is_own(name: str, member: Any, module: str | None) -> bool:
    """Whether a module defines this global, as opposed to importing it."""
    if issubclass(type(member), FunctionType | type):
        return member.__module__ == module
    return not name.startswith("__") and not issubclass(type(member), ModuleType)
