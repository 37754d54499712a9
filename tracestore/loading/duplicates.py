"""Notices a dataset that holds many traces twice, from a sample of it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tracestore.loading.stored import StoredTraces
from tracestore.storage.columnar.digests import are_continuous, row_digests
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import ignoring_damage

# Of n runs of traces, c * sqrt(n) are read. If each has a copy, c * c / 2 pairs are among them.
_RUN_BYTES, _RUN_FACTOR, _FEWEST_RUNS, _MOST_RUNS = 32 << 10, 6, 64, 4096
_FEWEST_COPIES, _SMALLEST_SHARE, _EXAMPLES = 4, 0.01, 8
_MOST_COPIES = 16


def count_copies(source: StoredTraces) -> tuple[int, int] | None:
    """Returns how many traces of a sample repeat another's choices and observations, and the size
    of the sample.

    Returns None if repeats are rare, or if the values are discrete and may repeat by chance.
    """
    seen, copies, size = set[int](), list[int](), 0
    for positions, rows in _sample(source):
        with ignoring_damage(True):
            for position, digest in zip(positions, row_digests(rows).tolist()):
                if digest in seen:
                    copies.append(position)
                seen.add(digest)
            size += rows.count
    # Both traces of a pair must be in the sample, so it shows a smaller share than there is.
    if len(copies) < max(_FEWEST_COPIES, _SMALLEST_SHARE * size * size / max(source.count, 1)):
        return None
    if len(seen) * _MOST_COPIES < size:  # Its values come from a short list.
        return None
    examples = source.store.read(copies[:: -(-len(copies) // _EXAMPLES)])
    return (len(copies), size) if are_continuous(examples) else None


def _sample(source: StoredTraces) -> Iterator[tuple[list[int], Rows]]:
    """Yields random runs of traces that are neighbours on disk, each with its positions. Damaged
    runs are left out."""
    store, every = source.store, source.positions()
    decoded = sum(int(store.outline(n, True).sizes.sum()) for n in range(len(store.shelves)))
    length = max(_RUN_BYTES * source.count // max(decoded, 1), 1)
    runs = -(-source.count // length)
    wanted = min(max(_RUN_FACTOR * math.isqrt(runs), _FEWEST_RUNS), _MOST_RUNS, runs)
    for run in np.sort(np.random.default_rng(0).choice(runs, wanted, replace=False)).tolist():
        start, stop = run * length, min(run * length + length, source.count)
        positions = list(range(start, stop)) if every is None else every[start:stop].tolist()
        with ignoring_damage(True):
            yield positions, store.read(positions)
