"""Seeds the user's transforms, so that each step and rank has random numbers of its own."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from tracestore.loading.sampling.passes import Position
from tracestore.simulate.randomness.generators import PrivateGenerators
from tracestore.simulate.randomness.seeding import borrowed_streams

T = TypeVar("T")
_DEVICES = ("cuda", "xpu")


class SeededCalls:
    """Seeds the global generators, and those that some functions can reach, from a position.

    Args:
        key: Tells these streams from others. With the position it is longer than the key of a
            model's run, so no stream is one that generated a trace.
    """

    def __init__(self, functions: tuple[Any, ...], key: tuple[int, ...]) -> None:
        self._generators, self._key = PrivateGenerators(*functions), key
        self._searched_epoch: int | None = None

    def __call__(self, at: Position, call: Callable[[], T]) -> T:
        """Makes a call on the streams of a position, and then restores the caller's generators."""
        if at.epoch != self._searched_epoch:
            self._searched_epoch = at.epoch
            self._generators.refresh()
        result, started_gpu = self._call(at, call)
        # What a function sets up in its first call has drawn without a seed, so it is made again.
        if self._generators.search_after_first_run() or started_gpu:
            result, _ = self._call(at, call)
        return result

    def watched(self, at: Position, call: Callable[[], T]) -> tuple[T, bool]:
        """Makes a seeded call, and returns its result and whether it drew any random numbers."""

        def compared() -> tuple[T, bool]:
            before = self._states()
            return call(), self._states() != before

        return self(at, compared)

    def _states(self) -> bytes:
        """Returns the states of all the generators as bytes that can be compared."""
        generators = random, np.random, torch.default_generator, *self._generators.named.values()
        states = list(map(_state, generators))
        for name in _DEVICES:
            backend = vars(torch).get(name)
            if backend is not None and backend.is_initialized():
                states += backend.get_rng_state_all()
        return pickle.dumps([each.numpy() if torch.is_tensor(each) else each for each in states])

    def _call(self, at: Position, call: Callable[[], T]) -> tuple[T, bool]:
        """Makes one seeded call, and returns its result and whether it started an accelerator."""
        private = self._generators.named
        states = [(each, _state(each)) for each in private.values()]
        with borrowed_streams(private) as streams:
            streams.select(*self._key, at.world_size, at.rank, at.epoch, len(at.resizes), at.step)
            try:
                return call(), streams.adopt_accelerators()
            finally:
                for generator, state in states:
                    _restore(generator, state)


def _state(generator: Any) -> Any:
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.BitGenerator | np.random.SeedSequence):
        return generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return generator.get_state(legacy=False)


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.SeedSequence):
        type(generator).__init__(generator, **state)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        generator.set_state(state)
