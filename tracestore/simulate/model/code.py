"""Looks at a model's code and settings without running it. What it finds is a hint, never proof.

A cache changes the digest of a model that is the same, and a library's state can change the model
and leave the digest as it is.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from tracestore.simulate.model.pickling import generator_types
from tracestore.simulate.model.reach import PLAIN, references
from tracestore.simulate.randomness.numbering import is_users, names_in

_MOST_REFERENCES, _MOST_NUMBERS = 10_000, 1000
_SEEDING = {"seed", "manual_seed", "default_rng", "Random", "RandomState", "PRNGKey", "srand"}
_FILE_NAME = re.compile(r"[^\n\0]{0,300}[./][^\n\0]{1,100}")

#: The digest that a model had before a job, by the digest that it had afterwards.
_before_running: dict[str, str] = {}


def code_digest(roots: tuple[Any, ...]) -> str:
    """Returns a digest of the user's functions that a model reaches, of their settings, and of the
    sizes and dates of the files that they name."""
    digest = hashlib.sha256()
    for value in _with_literals(roots):
        if type(value) is CodeType:  # Comments and line numbers leave these as they are.
            digest.update(value.co_code + ascii(value.co_names).encode())
        elif type(value) in PLAIN or issubclass(type(value), np.generic):
            digest.update(ascii(hex(value) if type(value) is int else value).encode())
        elif (numbers := _first_numbers(value)) is not None:
            digest.update(numbers.tobytes())
        if issubclass(type(value), str | PurePath) and _FILE_NAME.fullmatch(str(value)):
            with suppress(OSError, ValueError):
                if stat.S_ISREG((file := os.stat(value)).st_mode):
                    digest.update(b"%d %d" % (file.st_size, file.st_mtime_ns))
    text = digest.hexdigest()[:16]
    return _before_running.get(text, text)


def keep_digest(roots: tuple[Any, ...], before: str) -> None:
    """Lets a model keep its digest although running it has changed a cache or a counter."""
    if (after := code_digest(roots)) != before:
        _before_running[after] = before


def may_draw_with_fixed_seed(roots: tuple[Any, ...], size: float) -> bool:
    """Says whether a number of this magnitude may come from a generator that the model seeds.

    That is so if its code makes or seeds a generator, and the number isn't one that it holds.
    """
    seeds = False
    for value in _with_literals(roots):
        if type(value) is CodeType and value.co_name != "__init__":
            seeds |= not _SEEDING.isdisjoint(names_in(value))
        numbers = value if issubclass(type(value), float | np.floating) else _first_numbers(value)
        if numbers is not None and np.isclose(np.abs(numbers), size, rtol=2e-7, atol=0).any():
            return False
    return seeds


def texts_in(roots: tuple[Any, ...]) -> set[str]:
    """Returns the texts among a model's arguments and settings, any of which may be a secret."""
    texts = set()
    for value in _nearest(roots):
        if type(value) is np.ndarray and value.dtype.kind == "U":
            texts.update(value.flat[:_MOST_NUMBERS].tolist())
        elif issubclass(type(value), str | bytes | PurePath):
            texts.add(os.fsdecode(value))
        elif type(value) is FunctionType and value.__name__ == "<lambda>":  # It passes arguments.
            texts.update(each for each in _literals(value.__code__) if isinstance(each, str))
    settings = {word for text in texts for word in re.findall(r"=([^\s;,&]+)", text)}
    return texts | settings


def _nearest(roots: tuple[Any, ...]) -> Iterator[Any]:
    """Yields the first objects that a model reaches, the nearest first."""

    def walk() -> Iterator[Any]:
        waiting, seen, generators = deque[Any]([roots]), dict[int, Any](), generator_types()
        while waiting:
            for label, value in references(waiting.popleft()):
                if label == "__doc__" or issubclass(type(value), generators) or id(value) in seen:
                    continue
                yield value
                if type(value) not in PLAIN and not issubclass(type(value), PurePath):
                    seen[id(value)] = value
                    waiting.append(value)

    return islice(walk(), _MOST_REFERENCES)


def _with_literals(roots: tuple[Any, ...]) -> Iterator[Any]:
    """Yields what a model reaches, and for each of the user's functions its code and literals."""
    for value in _nearest(roots):
        is_own = type(value) is FunctionType and is_users(value.__module__)
        yield from _literals(value.__code__) if is_own else [value]


def _literals(constant: Any) -> Iterator[Any]:
    """Yields a constant, or a code object and all the constants within it."""
    if isinstance(constant, frozenset):  # The order of a set of texts differs between processes.
        constant = tuple(sorted(constant, key=ascii))
    if not isinstance(constant, tuple):
        yield constant
    if isinstance(constant, tuple | CodeType):
        for each in constant if isinstance(constant, tuple) else constant.co_consts:
            yield from _literals(each)


def _first_numbers(value: Any) -> np.ndarray | None:
    """Returns the first numbers of an array or a tensor, and None for anything else."""
    if type(value) is np.ndarray and value.dtype.kind in "iuf":
        return value.flat[:_MOST_NUMBERS]
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        with suppress(RuntimeError, TypeError):  # It may be sparse, or have no data.
            return np.array(value.detach().flatten()[:_MOST_NUMBERS].tolist())
    return None
