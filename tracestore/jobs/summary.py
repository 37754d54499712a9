"""What a dataset holds, from its records and its sort keys."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracestore.storage.checksummed_json import FORMAT_VERSION
from tracestore.storage.columnar import columns
from tracestore.storage.store import Store
from tracestore.trace.site import CONTROLLED

_STRUCTURE = np.dtype([("length", ">u4"), ("hash", "V16")])


def structure_counts(store: Store) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each structure's length and hash, how many traces have it and the index of the first.

    They come in sort order.
    """
    parts = [(np.empty(0, f"S{_STRUCTURE.itemsize}"), np.empty(0, np.int64), np.empty(0, np.int64))]
    for base, keys in zip(store.starts, store.key_column(columns.STRUCTURE)):
        heads = keys.view(np.uint8).reshape(len(keys), -1)[:, : _STRUCTURE.itemsize].copy()
        distinct, first, counts = np.unique(
            heads.view(parts[0][0].dtype)[:, 0], return_index=True, return_counts=True
        )
        parts.append((distinct, counts, first + base))
    every, counts, firsts = map(np.concatenate, zip(*parts))
    distinct, first, inverse = np.unique(every, return_index=True, return_inverse=True)
    totals = np.bincount(inverse, counts, len(distinct)).astype(np.int64)
    return distinct.view(_STRUCTURE), totals, firsts[first]


def summarize(store: Store, top: int = 10) -> dict[str, Any]:
    """JSON for `tracestore info`."""
    [snapshot] = store.snapshots
    structures, counts, firsts = structure_counts(store)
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
            {"id": job.plan.id, "kind": job.plan.kind, "options": job.plan.options}
            for job in snapshot.jobs
        ],
        "metadata": snapshot.metadata,
    }


def _controlled_addresses(store: Store, index: int) -> list[str]:
    sites = map(store.site_table.site, store.read(store.positions([index])).site_ids().tolist())
    return [site.address for site in sites if site.kind == CONTROLLED]
