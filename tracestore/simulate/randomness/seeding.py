"""Gives every run of a model random streams of its own, whoever runs it and in whatever order."""

from __future__ import annotations

import functools
import os
import random
import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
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
#: torch's modules with the interface of `torch.cuda`. Plug-ins add the last three.
_ACCELERATORS = ("cuda", "xpu", "hpu", "npu", "mlu")
_lock = threading.RLock()

Key = tuple[int, ...]
#: The start of a stream: its key as text, numpy's generator, torch's state, and the seeds of the
#: accelerators and of `random`.
_Start = tuple[bytes, np.random.PCG64, torch.Tensor, int, int]


def fresh_seed() -> int:
    """Returns a seed from the operating system, which no call of `torch.manual_seed` affects."""
    return secrets.randbits(53)  # Exact in every JSON parser.


class Streams:
    """Seeds the global generators of `random`, numpy and torch, and a model's own generators.

    A *stream* is the state of all of them, and is selected by a key such as (seed, run, attempt).
    """

    def __init__(self, private: Mapping[int | str, Any]) -> None:
        self.private, self.torch_seed = private, -1
        self._accelerators: list[tuple[Any, Any]] = []  # Each with the caller's state.
        backends: Iterator[Any] = (vars(torch).get(name) for name in _ACCELERATORS)
        self._dormant = [each for each in backends if hasattr(each, "get_rng_state_all")]
        self._dormant += [_Metal] * torch.backends.mps.is_available()
        self._bits = np.random.PCG64(0)
        self._template = _state_template()
        self._pool: list[np.random.PCG64] = []
        self._prepared: dict[Key, _Start] = {}

    def prepare(self, keys: Sequence[Key]) -> None:
        """Computes the starts of several streams at once, for `select` to use.

        Between two runs of a model the caches are cold, and each would take several times as long.
        """
        self._pool += (np.random.PCG64(0) for _ in keys[len(self._pool) :])
        self._prepared = {key: self._start(key, bits) for key, bits in zip(keys, self._pool)}

    def select(self, *key: int) -> None:
        """Sets every generator to the start of the stream with this key."""
        start = self._prepared.pop(key, None) or self._start(key, self._bits)
        text, bits, torch_state, short_seed, python_seed = start
        torch.default_generator.set_state(torch_state)
        self.torch_seed = short_seed
        set_bit_generator(bits)  # This also forgets a Gaussian that numpy drew in advance.
        random.seed(python_seed)
        for backend, _ in self._accelerators:
            backend.manual_seed_all(short_seed)
        for name, generator in self.private.items():
            seed = _digest(text, name) if isinstance(name, int) else _digest(b"%b%a" % (text, name))
            self._seed_private(generator, seed)

    def adopt_accelerators(self) -> bool:
        """Includes newly started accelerators in the seeding, and says whether there are any.

        torch can queue a seed for a GPU that hasn't started, but that would slow down every run
        of a model that never uses it. So the one run that starts a GPU is repeated instead.
        """
        started = [backend for backend in self._dormant if backend.is_initialized()]
        for backend in started:
            self._dormant.remove(backend)
            self._accelerators.append((backend, backend.get_rng_state_all()))
        return bool(started)

    def restore_accelerators(self) -> None:
        for backend, state in self._accelerators:
            backend.set_rng_state_all(state)

    def _start(self, key: Key, bits: np.random.PCG64) -> _Start:
        text = b"%a" % (key,)
        counter: Any = {"state": _digest(text, 0), "inc": _digest(text, 1) | 1}
        bits.state = {"bit_generator": "PCG64", "state": counter, "has_uint32": 0, "uinteger": 0}
        short_seed = counter["inc"] >> 66
        torch_state = self._torch_state(bits, short_seed)
        return text, bits, torch_state, short_seed, _digest(text, 2)

    def _torch_state(self, bits: np.random.PCG64, seed: int) -> torch.Tensor:
        state = self._template.copy()
        slots = state.view(np.uint64)
        slots[0] = seed
        slots[_HEAD_SLOTS : _HEAD_SLOTS + _WORDS] = bits.random_raw(_WORDS // 2).view(np.uint32)
        return torch.from_numpy(state)

    def _seed_private(self, generator: Any, seed: int) -> None:
        if isinstance(generator, random.Random):
            generator.seed(seed)
        elif isinstance(generator, np.random.BitGenerator):
            type(generator).__init__(generator, seed)  # Its state alone leaves spawn() as it was.
        elif isinstance(generator, np.random.SeedSequence):
            type(generator).__init__(generator, seed, n_children_spawned=1)
        elif isinstance(generator, np.random.RandomState):
            bits = type(generator._bit_generator)(seed)
            generator.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})
        elif generator.device.type == "cpu":
            generator.set_state(self._torch_state(np.random.PCG64(seed), seed >> 66))
        else:
            generator.manual_seed(seed >> 65)


class _Metal:
    """Gives Apple's GPU the interface of `torch.cuda`."""

    is_initialized = staticmethod(lambda: True)
    manual_seed_all = staticmethod(torch.mps.manual_seed)
    get_rng_state_all = staticmethod(torch.mps.get_rng_state)
    set_rng_state_all = staticmethod(torch.mps.set_rng_state)


@contextmanager
def borrowed_streams(private: Mapping[int | str, Any] | None = None) -> Iterator[Streams]:
    """Lends the global generators to one thread at a time, and restores the caller's afterwards.

    A model's private generators are left where its last run left them. torch runs on one thread
    meanwhile, since the bits of a sum depend on how it is split.
    """
    with _lock:
        streams, cpu = Streams(private or {}), torch.get_rng_state()
        streams.adopt_accelerators()
        python, threads = random.getstate(), torch.get_num_threads()
        bits, numpy = get_bit_generator(), np.random.get_state(legacy=False)
        torch.set_num_threads(1)
        try:
            yield streams
        finally:
            streams.restore_accelerators()
            torch.set_rng_state(cpu)
            torch.set_num_threads(threads)
            random.setstate(python)
            set_bit_generator(bits)
            if numpy["has_gauss"]:  # The bits are as they were, and setting them is slow.
                np.random.set_state(numpy)


@functools.cache
def _state_template() -> np.ndarray:
    """Returns the state of a freshly seeded torch generator, after checking its layout."""
    seed = 12345
    state = torch.Generator().manual_seed(seed).get_state().numpy()
    twister: Any = np.random.RandomState(seed).get_state()  # The same one, seeded the same way.
    words = state[8 * _HEAD_SLOTS :][: 8 * _WORDS].tobytes()
    if words != twister[1].astype(np.uint64).tobytes() or state[:8].view(np.uint64) != seed:
        raise RuntimeError(
            f"torch {torch.__version__} lays out the state of its generator in a way that "
            "tracestore doesn't know, so runs can't be seeded; upgrade tracestore, or use an "
            "earlier torch"
        )
    return state


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_forget_lock)
