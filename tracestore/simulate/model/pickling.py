"""Pickles a model for another process.

A generator that is a global of some module must arrive as that module's generator, not as a copy.
A frozen scipy distribution, for one, holds numpy's global generator, and a copy of it would be
beyond the reach of `numpy.random`'s seed.
"""

from __future__ import annotations

import importlib
import io
import pickle
import random
import sys
from collections import OrderedDict
from contextlib import suppress
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

_FIRST = ("numpy.random.mtrand", "random", "torch")  # Other modules import these generators.
_SMALL_BYTES = 1 << 20


def dumps(thing: Any) -> bytes:
    """Pickles a model, or a task that holds one. Raises TypeError if that is impossible."""
    file = io.BytesIO()
    try:
        _Pickler(file).dump(thing)
    except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"the model and its arguments can't be sent to workers: {error}") from error
    return file.getvalue()


def generator_types() -> tuple[type, ...]:
    """Returns the classes of the random generators that can be seeded."""
    torch = sys.modules.get("torch")  # Sorting sends tasks to workers without it.
    kinds = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)
    return *kinds, np.random.SeedSequence, *([] if torch is None else [torch.Generator])


class _Pickler(cloudpickle.CloudPickler):
    def __init__(self, file: io.BytesIO) -> None:
        # The table is consulted for most objects, and a miss in cloudpickle's ChainMap is slow.
        self.dispatch_table = dict(cloudpickle.CloudPickler.dispatch_table)
        super().__init__(file)

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is OrderedDict and not thing and not vars(thing):
            return OrderedDict, ()  # A torch module has a dozen, and their __reduce__ is slow.
        if issubclass(type(thing), self._kinds) and (home := self._homes.get(id(thing))):
            copy = None
            with suppress(Exception):  # SystemRandom has no state.
                copy = cloudpickle.dumps(thing)
            return _module_global, (*home, copy)
        if type(thing) is self._tensor and (array := _as_array(thing)) is not None:
            return _as_tensor, (array, thing.stride())
        return super().reducer_override(thing)

    @cached_property
    def _tensor(self) -> Any:
        return getattr(sys.modules.get("torch"), "Tensor", None)

    @cached_property
    def _kinds(self) -> tuple[type, ...]:
        return generator_types()

    @cached_property
    def _homes(self) -> dict[int, tuple[str, str]]:
        """The module and name of each generator that is an importable global, by its `id`."""
        by_value = {"__main__", "__mp_main__", *cloudpickle.list_registry_pickle_by_value()}
        homes: dict[int, tuple[str, str]] = {}
        for module in (*_FIRST, *sorted(sys.modules.keys() - by_value)):
            for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
                if issubclass(type(value), self._kinds):
                    homes.setdefault(id(value), (module, name))
        return homes


def _as_array(tensor: Any) -> np.ndarray | None:
    """Returns a small, plain tensor as a numpy array, and None for any other tensor.

    torch writes a file in memory for each tensor, which takes seconds for a model of thousands.
    """
    # A tensor raises if it is sparse, on a GPU, or of a dtype that numpy lacks.
    with suppress(RuntimeError, TypeError):
        if (
            tensor.nbytes <= _SMALL_BYTES
            and tensor.is_contiguous()
            and not (vars(tensor) or tensor.requires_grad)
        ):
            return tensor.clone().numpy()  # numpy() would keep the original from being resized.
    return None


def _as_tensor(array: np.ndarray, strides: tuple[int, ...]) -> Any:
    import torch

    values = torch.from_numpy(array)
    return values.new_empty_strided(values.shape, strides).copy_(values)


def _module_global(module: str, name: str, copy: bytes | None) -> Any:
    """Returns a module's generator, or its pickled copy on a machine that lacks the module or has
    yet to make that generator."""
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ImportError:
        found = None
    return found if copy is None or isinstance(found, generator_types()) else pickle.loads(copy)
