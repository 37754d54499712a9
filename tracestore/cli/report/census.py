"""Counts lengths and structures, from all the sort keys if that is quick, or else a sample."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracestore.cli.report.sampling import choose_positions
from tracestore.jobs.summary import count_keys, stretch_starts
from tracestore.storage.columnar import columns
from tracestore.storage.store import Store

_MOST_TRACES, _MOST_BLOCKS, _MOST_SHELVES = 4_000_000, 40_000, 256
_SAMPLE = 20_000
_KEY = np.dtype(f"S{columns.STRUCTURE_FIELDS.itemsize}")
#: The first 20 bytes of a key are the length and the structure hash. The rest tells sub-batches
#: apart.
_STRUCTURE = np.dtype("S20")


@dataclass(frozen=True)
class Census:
    """Holds the counts of a dataset's sort keys, or of a sample of them.

    Attributes:
        total: The number of traces in the dataset.
        keys: The distinct keys that were seen, in sort order.
        counts: The number of traces seen with each key.
        changes: The share of traces whose key differs from the previous one in sort order. A sample
            of unsorted data overestimates it.
        num_structures: The number of structures in the dataset. For a sample of unsorted data, it
            is only the number that were seen.
    """

    total: int
    is_sorted: bool
    keys: np.ndarray
    counts: np.ndarray
    changes: float
    num_structures: int

    @property
    def seen(self) -> int:
        return int(self.counts.sum())

    @property
    def exact(self) -> bool:
        return self.seen == self.total

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.keys.view(columns.STRUCTURE_FIELDS)["length"].astype(np.int64)

    @property
    def mean_length(self) -> float:
        return float(self.lengths @ self.counts / self.seen)

    @cached_property
    def ranking(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns one key for each structure and its number of traces seen, commonest first."""
        firsts = stretch_starts(self.keys.astype(_STRUCTURE))
        counts = np.add.reduceat(self.counts, firsts)
        order = np.argsort(-counts, kind="stable")
        return self.keys[firsts[order]].view(columns.STRUCTURE_FIELDS), counts[order]


def take_census(store: Store) -> Census:
    """Counts all the sort keys of a small dataset, or a sample of those of a large one."""
    small = store.count <= _MOST_TRACES and len(store.shelves) <= _MOST_SHELVES
    if store.count <= _SAMPLE or (
        small and sum(len(shelf.index.ends) for shelf in store.shelves) <= _MOST_BLOCKS
    ):
        keys, counts, _ = count_keys(store, _KEY)
        changes = (len(keys) - 1) / store.count
        return Census(store.count, store.is_sorted, keys, counts, changes, _structures_in(keys))

    positions = choose_positions(store, _SAMPLE, _MOST_SHELVES)
    # In sorted data, a trace that differs from the previous one starts a structure, so comparing
    # neighbours estimates their number. In unsorted data, the share of keys that occur once in the
    # sample estimates the share that was never seen.
    pairs = np.stack([np.maximum(positions - store.is_sorted, 0), positions], axis=1)
    before, chosen = _keys_at(store, pairs.reshape(-1)).reshape(-1, 2).T
    keys, counts = np.unique(chosen, return_counts=True)
    changes, structures = (counts == 1).sum() / len(chosen), _structures_in(keys)
    if store.is_sorted:
        changes = (before != chosen).mean()
        starts = (before.astype(_STRUCTURE) != chosen.astype(_STRUCTURE)).mean()
        structures = max(structures, round(starts * store.count))
    changes = max(float(changes), (len(keys) - 1) / store.count)
    return Census(store.count, store.is_sorted, keys, counts, changes, structures)


def _keys_at(store: Store, positions: np.ndarray) -> np.ndarray:
    """Returns the sort keys of the traces at some ascending positions."""
    keys = []
    for number, own in store.by_shelf(positions):
        shelf, rows = store.shelves[number], positions[own] - store.starts[number]
        blocks = np.searchsorted(shelf.index.ends, rows, side="right")
        for block in np.unique(blocks).tolist():
            in_block = shelf.rows(block, keys_only=True).structures().view(_KEY)
            keys.append(in_block[rows[blocks == block] - shelf.span(block)[0]])
    return np.concatenate(keys)


def _structures_in(keys: np.ndarray) -> int:
    return len(stretch_starts(keys.astype(_STRUCTURE)))
