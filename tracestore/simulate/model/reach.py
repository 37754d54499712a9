"""Finds the objects of some types that a model can reach.

The search follows every reference that Python's garbage collector knows of, so it needs to know
nothing of the objects on its way. It is selective only about code: of a module, it follows the
globals that a function names, and it stays out of the code of Python, numpy, torch and the like.
"""

from __future__ import annotations

import gc
import logging
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

from tracestore.simulate.randomness.numbering import closure, is_users, names_in

#: A reference: its label, such as an attribute's name, and the object to which it leads.
_Step = tuple[Any, Any]

PLAIN = {type(None), bool, int, float, complex, str, bytes}
# Empty containers are skipped. A torch module has a dozen, which would take most of the time.
_CONTAINERS = {dict, OrderedDict, set}
# A logger or a frame leads to the whole process.
_DEAD_ENDS = (np.generic, torch.Tensor, CodeType, FrameType, logging.Logger)
#: These large packages keep no generators in their globals, and their code leads to all of them.
_WITHOUT_GENERATORS = {
    *("h5py", "jax", "jaxlib", "keras", "llvmlite", "matplotlib", "numba", "pandas", "pyarrow"),
    *("sklearn", "_pytest"),  # In a test module, every `assert` refers to pytest's code.
}
_FUNCTIONS = {"function", "cython_function_or_method", "fused_cython_function"}
_IS_COLLECTED = 1 << 14  # Py_TPFLAGS_HAVE_GC
#: The types of a class's `__dict__` descriptor, unless the class computes it as a proxy does.
_SLOTS = {type(None), GetSetDescriptorType, MemberDescriptorType}


def reachable(roots: tuple[Any, ...], kinds: tuple[type, ...]) -> tuple[list[Any], int]:
    """Returns the objects of some kinds that the roots reach, in no particular order, and the
    number of references that were followed.

    The garbage collector is asked about a whole level of ordinary objects in one call. A numpy
    Generator counts as its bit generator, which several may share.
    """
    found, seen, count = [], dict[int, Any](), 0
    level: list[Any] = [roots]
    while level:
        count += len(level)
        by_type = defaultdict(list)
        for thing in level:
            by_type[type(thing)].append(thing)
        level = []
        for kind in by_type.keys() - PLAIN:
            met = filter(None, by_type[kind]) if kind in _CONTAINERS else by_type[kind]
            new = {key: each for each in met if (key := id(each)) not in seen}
            seen |= new
            if not (things := list(new.values())):
                continue
            if issubclass(kind, np.random.Generator):
                level += (each.bit_generator for each in things)
            elif issubclass(kind, kinds):
                found += things
            elif kind.__name__ in _FUNCTIONS and hasattr(kind, "__globals__"):
                level += (value for each in things for value in _from_function(each))
            elif _is_ordinary(kind):
                level += (kind, *gc.get_referents(*things))
            elif not issubclass(kind, _DEAD_ENDS):
                level += (value for each in things for _, value in references(each))
    return found, count


def _from_function(function: Any) -> Iterable[Any]:
    """Returns what a function refers to, without the globals of a library with no generators."""
    module = str(function.__globals__.get("__name__"))
    if is_users(module) and module.partition(".")[0] not in _WITHOUT_GENERATORS:
        return (value for _, value in references(function))
    if type(function) is FunctionType:
        return _held_by(function)
    return (value for value in gc.get_referents(function) if value is not function.__globals__)


def _is_ordinary(kind: type) -> bool:
    """Says whether the garbage collector knows all that `references` yields for such objects."""
    if issubclass(kind, (type, ModuleType, np.ndarray, *_DEAD_ENDS)):
        return False
    dictionaries = (vars(owner).get("__dict__") for owner in kind.__mro__)
    return bool(kind.__flags__ & _IS_COLLECTED) and _SLOTS.issuperset(map(type, dictionaries))


def by_path(roots: tuple[Any, ...], kinds: tuple[type, ...], wanted: list[Any]) -> dict[str, Any]:
    """Returns some of the objects that `reachable` found by their shortest paths, nearest first.

    A generator's path decides its stream, so the traces of stored seeds depend on these labels.
    """
    found, seen, left = {}, dict[int, Any](), {*map(id, wanted)}
    spelled: set[str] = set()
    waiting: deque[tuple[Any, Any]] = deque([(roots, ())])
    while waiting and left:
        thing, path = waiting.popleft()
        if not issubclass(type(thing), kinds):
            for label, value in references(thing):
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
            while text in spelled:
                text += "'"
            spelled.add(text)
            if id(thing) in left:
                left.remove(id(thing))
                found[text] = thing
    return found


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


def _held_by(function: FunctionType) -> list[Any]:
    return [*closure(function), function.__defaults__, function.__kwdefaults__, vars(function)]


def _function_steps(function: FunctionType) -> Iterator[_Step]:
    """Yields a function's closure and defaults, and for a user's function the globals it names."""
    held, space = _held_by(function), function.__globals__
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
    """Says whether a module defines this global, as opposed to importing it."""
    if issubclass(type(member), FunctionType | type):
        return member.__module__ == module
    return not name.startswith("__") and not issubclass(type(member), ModuleType)
