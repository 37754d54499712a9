"""Finds the random generators that a model keeps for itself.

Each worker has a copy of such a generator, in the same state. Unless it is seeded for each run,
like the global ones, they would all write the same traces.
"""

from __future__ import annotations

import pickle
import time
from typing import Any

import numpy as np

from tracestore.simulate.model.pickling import generator_types
from tracestore.simulate.model.reach import by_path, reachable
from tracestore.simulate.randomness.numbering import needs_no_seed, numbered_generators

#: What selects a generator's stream: its number, or else the path from the model to it.
Name = int | str

#: The version of the seeding. Version 1 seeds only generators with a number, and version 2 all
#: but a SeedSequence.
SEEDING = 3

#: A search of fewer objects than this takes at most about two milliseconds.
_QUICK_SEARCH = 2000
#: A larger model is searched only so often that searching takes this share of the time.
_SEARCH_SHARE = 0.01


class PrivateGenerators:
    """The generators of one model. Each keeps its name, also in a copy that a worker is sent.

    Attributes:
        version: The version of the seeding. An earlier one repeats the runs of that version's jobs.
        named: The generators that were found, by name.
    """

    def __init__(self, *roots: Any) -> None:
        self.version = SEEDING
        self._roots, self._searched, self._has_run = roots, 0, False
        self._next_search = 0.0
        self._paths: dict[str, Name] = {}
        self.named: dict[Name, Any] = {}

    @property
    def is_quick(self) -> bool:
        """Whether the last search was quick enough to repeat at any time, or there was none yet."""
        return self._searched < _QUICK_SEARCH

    def refresh(self) -> list[str] | None:
        """Searches again, and returns the paths of new generators. Returns None without searching
        if that would take too much of the time."""
        if not self.is_quick and time.monotonic() < self._next_search:
            return None
        before = self._paths
        self._search()
        return [path for path in self._paths if path not in before]

    def search_after_first_run(self) -> bool:
        """Says whether the model's first run has made or imported a generator. Only the first call
        searches, and later ones return False."""
        if self._has_run:
            return False
        self._has_run = True
        new, self._next_search = self._search(), 0.0
        return new

    def _search(self) -> bool:
        start = time.monotonic()
        found, self._searched = reachable(self._roots, generator_types())
        found = list(filter(self._needs_seed, found))
        is_same = {*map(id, found)} == {*map(id, self.named.values())}
        has_new = not is_same and self._name(by_path(self._roots, generator_types(), found))
        self._next_search = start + (time.monotonic() - start) / _SEARCH_SHARE
        return has_new

    def _name(self, found: dict[str, Any]) -> bool:
        """Names the generators that are at these paths, and says whether any of them is new."""
        known = {id(generator): name for name, generator in self.named.items()}
        names = {path: known[id(each)] for path, each in found.items() if id(each) in known}
        new = [path for path in found if path not in names]
        numbers, taken = numbered_generators(*self._roots) if new else {}, set(names.values())
        for path in new:
            name = self._paths.get(path) or numbers.get(id(found[path])) or path
            while name in taken:
                name = f"{path} after {name}"
            names[path] = name
            taken.add(name)
        self._paths, self.named = names, {names[path]: each for path, each in found.items()}
        return bool(new)

    def _needs_seed(self, generator: Any) -> bool:
        if self.version == 1:
            return id(generator) in numbered_generators(*self._roots)
        if isinstance(generator, np.random.SeedSequence):  # Only spawning changes its state.
            return self.version > 2 and generator.n_children_spawned > 0
        return not needs_no_seed(generator)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled with the model, these are the very objects in its copy. The paths name those
        # that stay behind in a module.
        self.refresh()
        named = {name: each for name, each in self.named.items() if _can_pickle(each)}
        state = {"named": named, "_paths": self._paths, "version": self.version}
        return PrivateGenerators, self._roots, state


def _can_pickle(generator: Any) -> bool:
    try:
        return bool(pickle.dumps(generator))
    except Exception:
        return False
