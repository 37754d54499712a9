"""Which traces the report looks at. The choice is the same every time."""

from __future__ import annotations

import numpy as np

from tracestore.storage.store import Store


def choose_positions(store: Store, wanted: int, most_shelves: int) -> np.ndarray:
    """About `wanted` ascending positions, with an equal chance for every trace.

    Opening a shelf may mean downloading it, so of many shelves only some are used.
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
    """One from each of `wanted` equal ranges: sorted data would fool a sample that clusters."""
    if count <= wanted:
        return np.arange(count)
    edges = np.arange(wanted + 1) * count // wanted
    return random.integers(edges[:-1], edges[1:])
