"""Notices a dataset that holds many traces twice, from a sample of it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from tracestore.loading.batch.decoder import Decoder
from tracestore.loading.stored import StoredTraces
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import ignoring_damage
from tracestore.trace.site import CONTROLLED, OBSERVED

# Of n runs of traces, c * sqrt(n) are read. If each has a copy, c * c / 2 pairs are among them.
_RUN_BYTES, _RUN_FACTOR, _FEWEST_RUNS, _MOST_RUNS = 32 << 10, 6, 64, 4096
_FEWEST_COPIES, _SMALLEST_SHARE, _EXAMPLES = 4, 0.01, 8


def count_copies(source: StoredTraces) -> tuple[int, int] | None:
    """How many traces of a sample repeat another's choices and observations, and the sample's size.

    None if that is rare, or may be chance because the values are discrete.
    """
    seen, choices, copies, size = set[int](), set[int](), list[int](), 0
    for positions, rows in _sample(source):
        with ignoring_damage(True):
            latents = _cells(rows, columns.LATENTS)
            others = [
                _cells(rows, c) for c in (columns.OBSERVED, *range(columns.LARGE, rows.width))
            ]
            for position, cells in zip(positions, zip(latents, *others)):
                if (digest := xxh3_64_intdigest(b"".join(cells))) in seen:
                    copies.append(position)
                seen.add(digest)
            choices.update(map(xxh3_64_intdigest, latents))
            size += rows.count
    # Both traces of a pair must be in the sample, so it shows a smaller share than there is.
    if len(copies) < max(_FEWEST_COPIES, _SMALLEST_SHARE * size * size / max(source.count, 1)):
        return None
    # Observations that follow from discrete choices repeat with them, whatever their dtype.
    kinds = (CONTROLLED, OBSERVED) if len(choices) < len(seen) else (CONTROLLED,)
    examples = Decoder(source.store.read(copies[:: -(-len(copies) // _EXAMPLES)]))
    traces = examples.traces([0] * examples.rows.count)
    values = (v.value for trace in traces for v in trace.variables if v.kind in kinds)
    return (len(copies), size) if any(map(_is_fractional, values)) else None


def _sample(source: StoredTraces) -> Iterator[tuple[list[int], Rows]]:
    """Runs of neighbours on disk. Damage is left for reading to report."""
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


def _cells(rows: Rows, column: int) -> list[memoryview]:
    data, edges = memoryview(rows.data(column)), columns.boundaries(rows.sizes(column)).tolist()
    return [data[start:stop] for start, stop in pairwise(edges)]


def _is_fractional(value: torch.Tensor) -> bool:
    value = torch.view_as_real(value) if value.is_complex() else value
    return value.is_floating_point() and bool((value.frac().abs() > 0).any())
