"""Keeps a Dask worker's own threads away from the generator that a model draws from."""

from __future__ import annotations

import functools
import importlib.util
import random
import sys

_MODULES = ("distributed.", "dask.sizeof", "tornado.ioloop")


def isolate_dask() -> None:
    """Does nothing outside a Dask worker.

    While a task runs, the worker's event loop draws from `random`, as when it estimates the size
    of a heartbeat. That would shift the model's stream now and then, and change a trace.
    """
    if distributed := sys.modules.get("distributed"):
        try:
            distributed.get_worker()
        except ValueError:
            return
        _give_dask_its_own_random()


@functools.cache
def _give_dask_its_own_random() -> None:
    assert random.__spec__ is not None and random.__spec__.loader is not None
    own = importlib.util.module_from_spec(random.__spec__)
    random.__spec__.loader.exec_module(own)
    stand_ins = {id(getattr(random, name)): getattr(own, name) for name in random.__all__}
    stand_ins[id(random)] = own
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(_MODULES):
            for name, value in list(vars(module).items()):
                if id(value) in stand_ins:
                    setattr(module, name, stand_ins[id(value)])
