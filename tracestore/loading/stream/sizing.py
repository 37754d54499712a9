"""A stream's default sizes. They decide its order, so they depend on the data alone."""

from __future__ import annotations

from tracestore.storage.block_cache import BUFFER_SHARE
from tracestore.storage.store import Store, ignoring_damage

#: The shelves that a rank reads side by side take about so much of the download cache.
_INTERLEAVED_BYTES = 10**9
_FEWEST_SHELVES, _MOST_SHELVES = 8, 64
#: For an explicit `mix`: the most traces in a buffer, and the most bytes that they take on disk.
_RUN_TRACES, _RUN_BYTES = 16384, 256 << 20
_PROBES = 4


def default_buffer_size(store: Store, shuffled: bool) -> int:
    """Returns how many traces a buffer holds. `shuffled` is false for an explicit `mix`."""
    stored = store.stored_bytes
    if not shuffled:
        return min(_RUN_TRACES, _RUN_BYTES * store.count // max(stored, 1) + 1)
    # Only a shelf's index has the decoded size, and reading it may take a download.
    decoded = stored
    for shelf in store.shelves[len(store.shelves) // 2 :][:_PROBES]:
        with ignoring_damage(True):
            decoded = max(stored * sum(shelf.index.sizes) // shelf.entry.size, stored)
            break
    return int(store.cache.limit * BUFFER_SHARE) * store.count // max(decoded, 1)


def default_interleave(store: Store, sources: int, shuffled: bool) -> int:
    """Returns how many shelves of each of `sources` weighted sources are read side by side."""
    if not shuffled:
        return _FEWEST_SHELVES
    stored = store.stored_bytes
    most = min(_INTERLEAVED_BYTES * len(store.shelves) // max(stored, 1), _MOST_SHELVES)
    return max(most // sources, _FEWEST_SHELVES)
