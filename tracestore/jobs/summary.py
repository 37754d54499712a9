"""Summarizes a dataset from its records and its sort keys."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracestore.storage.checksummed_json import FORMAT_VERSION
from tracestore.storage.columnar import columns
from tracestore.storage.manifest.records import Plan
from tracestore.storage.store import Store
from tracestore.trace.site import CONTROLLED

_STRUCTURE = np.dtype([("length", ">u4"), ("hash", "V16")])


def count_keys(store: Store, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Counts the traces of each structure.

    Args:
        dtype: A type of byte strings. The structure keys are cut to its length.

    Returns:
        The distinct keys in sort order, the number of traces with each, and the index of the first
        trace with each.
    """
    parts = [(np.empty(0, dtype), np.empty(0, np.int64), np.empty(0, np.int64))]
    for base, keys in zip(store.starts, store.key_column(columns.STRUCTURE)):
        keys = keys.view(f"S{keys.itemsize}").astype(dtype)
        starts = stretch_starts(keys)  # Sorted data has few, which saves most of the sorting.
        parts.append(_merged(keys[starts], np.diff(starts, append=len(keys)), starts + base))
    return _merged(*map(np.concatenate, zip(*parts)))


def stretch_starts(items: np.ndarray) -> np.ndarray:
    """Returns the index at which each stretch of equal items starts."""
    return np.flatnonzero(np.r_[True, items[1:] != items[:-1]][: len(items)])


def _merged(
    keys: np.ndarray, counts: np.ndarray, firsts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the distinct keys, with their summed counts and their first indices."""
    distinct, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return distinct, np.bincount(inverse, counts, len(distinct)).astype(np.int64), firsts[first]


def summarize(store: Store, top: int = 10) -> dict[str, Any]:
    """Returns the JSON that `tracestore info` shows, with the `top` commonest structures."""
    [snapshot] = store.snapshots
    totals = snapshot.totals
    keys, counts, firsts = count_keys(store, np.dtype(f"S{_STRUCTURE.itemsize}"))
    structures = keys.view(_STRUCTURE)
    lengths = structures["length"].astype(np.int64)
    distinct, inverse = np.unique(lengths, return_inverse=True)
    histogram = np.bincount(inverse, counts).astype(np.int64)
    size = sum(shelf.entry.size for shelf in store.shelves)
    return {
        "path": store.location,
        "format_version": FORMAT_VERSION,
        "num_traces": store.count,
        "num_files": len(store.shelves),
        "bytes": size,
        "is_sorted": store.is_sorted,
        "is_complete": not snapshot.gaps,
        "missing": snapshot.missing,
        "num_addresses": len(store.site_table.addresses),
        "num_structures": len(structures),
        "num_failures": len(snapshot.failures),
        "nonfinite": totals and totals.nonfinite,
        "effective_sample_size": totals and totals.effective_sample_size,
        "lengths": {
            "min": int(lengths.min()) if store.count else None,
            "mean": float(lengths @ counts / store.count) if store.count else None,
            "max": int(lengths.max()) if store.count else None,
            "counts": {str(n): int(count) for n, count in zip(distinct, histogram)},
        },
        "structures": [
            {
                "hash": structures["hash"][at].tobytes().hex(),
                "count": int(counts[at]),
                "length": int(lengths[at]),
                "addresses": _controlled_addresses(store, int(firsts[at])),
            }
            for at in np.argsort(-counts, kind="stable")[:top]
        ],
        "jobs": [
            _describe(job.plan, store.location)
            | {"effective_sample_size": job.totals and job.totals.effective_sample_size}
            for job in snapshot.jobs
        ],
        "history": snapshot.history,
        "metadata": snapshot.metadata,
    }


def _describe(plan: Plan, location: str) -> dict[str, Any]:
    sources = [each for each in plan.sources(location) if each is not plan]
    return {
        "id": plan.id,
        "kind": plan.kind,
        "options": plan.shown,
        "tags": plan.options.get("tags", {}),
        "metadata": plan.metadata,
        "sources": [_describe(each, location) for each in sources],
    }


def _controlled_addresses(store: Store, index: int) -> list[str]:
    sites = map(store.site_table.site, store.read(store.positions([index])).site_ids().tolist())
    return [site.address for site in sites if site.kind == CONTROLLED]
