"""Refuses a model that gives a global generator the same seed in run after run, and draws from it.

Such runs repeat one another's draws, even if the draws are added to fresh ones and no stored value
shows it. They leave the generator in the same state, so the next draw from it gives them away.
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator

from tracestore.errors import RepeatedDrawsError

_CHECKED_RUNS = 256
_REFUSED_RUNS = 3  # Two runs that each choose a seed at random agree now and then.
_COMMON_SEEDS = range(2048)


class _Global(NamedTuple):
    """One of the global generators.

    Attributes:
        seeding: The name of the function that seeds it.
        draw: Draws a number, which shows the generator's state.
        is_unused: Says whether such a number was the first draw since the generator was seeded.
    """

    seeding: str
    draw: Callable[[], int]
    is_unused: Callable[[int], bool]


def _torch_draw(generator: torch.Generator | None = None) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


_GLOBALS = (
    _Global(
        "torch.manual_seed",
        _torch_draw,
        lambda drawn: drawn == _torch_draw(torch.Generator().manual_seed(torch.initial_seed())),
    ),
    _Global(
        "np.random.seed",
        lambda: get_bit_generator().random_raw(),
        lambda drawn: any(np.random.PCG64(seed).random_raw() == drawn for seed in _COMMON_SEEDS),
    ),
    # The state ends with its position. Our 64-bit draw takes two 32-bit words, so a position of 2
    # means that the model drew nothing after seeding.
    _Global("random.seed", lambda: random.getrandbits(64), lambda _: random.getstate()[1][-1] == 2),
)


class FixedSeedCheck:
    """Watches the first runs that a process makes of one model."""

    def __init__(self) -> None:
        self._runs: defaultdict[tuple[str, int], set[Hashable]] = defaultdict(set)
        self._count, self._fault, self._always_seeds = 0, "", False
        self._repeated: Hashable = None

    def should_repeat(self, run: Hashable, seed: int) -> bool:
        """Says whether a run must be made again, because it seeded torch while setting the model
        up.

        `seed` is torch's seed at the start of the run. If the repeat seeds torch too, then the
        model does so in every run, and nothing more is repeated.
        """
        if self._always_seeds or torch.initial_seed() == seed:
            return False
        self._always_seeds, self._repeated = run == self._repeated, run
        return not self._always_seeds

    def add(self, run: Hashable) -> None:
        """Notes the generators' states after a run. Once several runs have ended in the same state,
        this and every later call raises."""
        self._count += 1
        if self._count <= _CHECKED_RUNS:
            for generator in _GLOBALS:
                runs = self._runs[generator.seeding, drawn := generator.draw()]
                runs.add(run)
                if len(runs) == _REFUSED_RUNS and not generator.is_unused(drawn):
                    self._fault = (
                        f"the model calls {generator.seeding} with the same seed in several runs, "
                        "so they repeat one another's draws. Remove that call, since tracestore "
                        "seeds each run. Draw numbers that should stay fixed outside the model, or "
                        "from a generator of their own"
                    )
        if self._fault:
            raise RepeatedDrawsError(self._fault)
