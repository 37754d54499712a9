"""Looks at a model's code and settings without running it. What it finds is a hint, never proof.

A cache changes the digest of a model that is the same, and native code or a file can change the
model and leave the digest as it is.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from tracestore.simulate.numbering import is_users, names_in
from tracestore.simulate.pickling import generator_types
from tracestore.simulate.reach import PLAIN, references

_MOST_REFERENCES, _MOST_NUMBERS = 10_000, 1000
_SEEDING = {"seed", "manual_seed", "default_rng", "Random", "RandomState", "PRNGKey", "srand"}


def code_digest(roots: tuple[Any, ...]) -> str:
    """Returns a digest of the user's functions that a model reaches, and of their settings."""
    digest = hashlib.sha256()
    for value in _nearest(roots):
        if type(value) is FunctionType and is_users(value.__module__):
            digest.update(_code_bytes(value.__code__))
        elif type(value) in PLAIN or issubclass(type(value), np.generic):
            digest.update(ascii(hex(value) if type(value) is int else value).encode())
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            digest.update(value.flat[:_MOST_NUMBERS].tobytes())
        elif type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided:
            digest.update(ascii(value.detach().flatten()[:_MOST_NUMBERS].tolist()).encode())
    return digest.hexdigest()[:16]


def seeds_a_generator(roots: tuple[Any, ...]) -> bool:
    """Says whether one of the user's functions that a model reaches seeds or makes a generator."""
    functions = (value for value in _nearest(roots) if type(value) is FunctionType)
    own = (each for each in functions if is_users(each.__module__) and each.__name__ != "__init__")
    return any(_SEEDING.intersection(names_in(function.__code__)) for function in own)


def _nearest(roots: tuple[Any, ...]) -> Iterator[Any]:
    """Yields the first objects that a model reaches, the nearest first."""

    def walk() -> Iterator[Any]:
        waiting, seen, generators = deque[Any]([roots]), dict[int, Any](), generator_types()
        while waiting:
            for _, value in references(waiting.popleft()):
                if type(value) in PLAIN:
                    yield value
                elif id(value) not in seen and not issubclass(type(value), generators):
                    seen[id(value)] = value
                    waiting.append(value)
                    yield value

    return islice(walk(), _MOST_REFERENCES)


def _code_bytes(code: CodeType) -> bytes:
    """Comments and line numbers leave these bytes as they are."""
    constants = (
        _code_bytes(each) if isinstance(each, CodeType) else _constant_bytes(each)
        for each in code.co_consts
    )
    return b" ".join([code.co_code, ascii(code.co_names).encode(), *constants])


def _constant_bytes(constant: Any) -> bytes:
    """The order of a set of texts differs between processes."""
    is_set = isinstance(constant, frozenset)
    return ascii(sorted(map(ascii, constant)) if is_set else constant).encode()
