"""Lengths and structures, from all the sort keys if that is quick and otherwise from a sample."""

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
#: The start of a key, which is the length and the hash. The rest tells sub-batches apart.
_STRUCTURE = np.dtype("S20")


@dataclass(frozen=True)
class Census:
    """
    Attributes:
        total: The traces in the dataset.
        keys, counts: The distinct keys in sort order, and how many of the traces seen have each.
        changes: The share of the dataset's traces whose key is not that of the one before in sort
            order. From a sample of unsorted data it is an upper estimate.
        num_structures: In the dataset. From a sample of unsorted data, only those seen.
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
        """A key of each structure and how many of the traces seen have it, commonest first."""
        firsts = stretch_starts(self.keys.astype(_STRUCTURE))
        counts = np.add.reduceat(self.counts, firsts)
        order = np.argsort(-counts, kind="stable")
        return self.keys[firsts[order]].view(columns.STRUCTURE_FIELDS), counts[order]


def take_census(store: Store) -> Census:
    small = store.count <= _MOST_TRACES and len(store.shelves) <= _MOST_SHELVES
    if store.count <= _SAMPLE or (
        small and sum(len(shelf.index.ends) for shelf in store.shelves) <= _MOST_BLOCKS
    ):
        keys, counts, _ = count_keys(store, _KEY)
        changes = (len(keys) - 1) / store.count
        return Census(store.count, store.is_sorted, keys, counts, changes, _structures_in(keys))

    positions = choose_positions(store, _SAMPLE, _MOST_SHELVES)
    # In sorted data a trace unlike its neighbour starts a structure, so neighbours tell how many
    # there are. Otherwise the traces that are alone in the sample stand for those never seen.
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
