"""Gives every run of a model random streams of its own, whoever runs it and in whatever order."""

from __future__ import annotations

import os
import random
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator
from xxhash import xxh3_128_intdigest as _digest

_WORDS = 624
# torch keeps only 32 bits of a seed, which would repeat runs in a large dataset. So the whole
# Mersenne Twister state is written: 624 words in 64-bit slots, after a 24-byte head.
_HEAD_SLOTS = 3
_lock = threading.RLock()


def fresh_seed() -> int:
    """From the system, so that a script that seeds torch doesn't get one dataset twice."""
    return secrets.randbits(53)  # Exact in every JSON parser.


class Streams:
    """Points the global generators of `random`, numpy and torch, and a model's own, at a stream."""

    def __init__(self, private: Sequence[Any]) -> None:
        self._private = private
        self._bits = np.random.PCG64(0)
        self._torch_state = torch.Generator().manual_seed(0).get_state()
        slots = self._torch_state.numpy().view(np.uint64)
        self._seed, self._words = slots[:1], slots[_HEAD_SLOTS : _HEAD_SLOTS + _WORDS]
        self._counter = {"state": 0, "inc": 1}
        self._state: Any = {**self._bits.state, "state": self._counter}

    def select(self, *key: int) -> None:
        text, counter = b"%a" % (key,), self._counter
        counter["state"], counter["inc"] = _digest(text, 0), _digest(text, 1) | 1
        self._bits.state = self._state
        self._words[:] = self._bits.random_raw(_WORDS // 2).view(np.uint32)
        self._seed[0] = short_seed = counter["inc"] >> 66
        torch.default_generator.set_state(self._torch_state)
        set_bit_generator(self._bits)  # This also forgets a Gaussian that numpy drew in advance.
        random.seed(_digest(text, 2))
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(short_seed)
        for number, generator in enumerate(self._private, 3):
            self._seed_private(generator, _digest(text, number))

    def _seed_private(self, generator: Any, seed: int) -> None:
        if isinstance(generator, random.Random):
            generator.seed(seed)
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(seed).state
        elif isinstance(generator, np.random.RandomState):
            bits = type(generator._bit_generator)(seed)
            generator.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})
        elif generator.device.type == "cpu":
            self._words[:] = np.random.PCG64(seed).random_raw(_WORDS // 2).view(np.uint32)
            generator.set_state(self._torch_state)
        else:
            generator.manual_seed(seed >> 65)


@contextmanager
def borrowed_streams(private: Sequence[Any] = ()) -> Iterator[Streams]:
    """Lends the global generators to one thread at a time, and restores the caller's afterwards.

    A model's private generators are left where its last run left them. torch runs on one thread
    meanwhile, since the bits of a sum depend on how it is split.
    """
    with _lock, torch.random.fork_rng(_cuda_devices()):
        python, threads = random.getstate(), torch.get_num_threads()
        bits, numpy = get_bit_generator(), np.random.get_state(legacy=False)
        torch.set_num_threads(1)
        try:
            yield Streams(private)
        finally:
            torch.set_num_threads(threads)
            random.setstate(python)
            set_bit_generator(bits)
            np.random.set_state(numpy)


def _cuda_devices() -> list[int]:
    return list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_lock)
