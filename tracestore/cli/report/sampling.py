"""Chooses the traces that the report reads. The choice is the same every time."""

from __future__ import annotations

import numpy as np

from tracestore.storage.store import Store


def choose_positions(store: Store, wanted: int, most_shelves: int) -> np.ndarray:
    """Returns about `wanted` ascending positions, giving every trace an equal chance.

    Opening a shelf may mean downloading it, so at most `most_shelves` shelves are used.
    """
    random = np.random.default_rng(0)
    if store.count <= wanted or len(store.shelves) <= most_shelves:
        return _spread(store.count, wanted, random)
    starts = np.array(store.starts)
    anchors = _spread(store.count, min(most_shelves, wanted), random)
    numbers, hits = np.unique(starts.searchsorted(anchors, side="right") - 1, return_counts=True)
    return np.concatenate(
        [
            starts[number] + _spread(store.shelves[number].entry.count, share, random)
            for number, share in zip(numbers, hits * wanted // len(anchors))
        ]
    )


def _spread(count: int, wanted: int, random: np.random.Generator) -> np.ndarray:
    """Returns one random position from each of `wanted` equal ranges of `count` positions.

    A sample that clustered would misrepresent sorted data.
    """
    if count <= wanted:
        return np.arange(count)
    edges = np.arange(wanted + 1) * count // wanted
    return random.integers(edges[:-1], edges[1:])
