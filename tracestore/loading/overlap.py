"""Finds traces that two datasets share.

Datasets that come from the same job or seed are compared exactly, by the ids of their traces. A
copy with new ids, or the same seed under another model's name, is found by its values, among the
first and last traces. An imported copy is found there by its ids too, since a map may have changed
its values.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from tracestore.loading.stored import StoredTraces
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import are_continuous, row_digests
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import LocalFolder
from tracestore.storage.manifest.records import Plan
from tracestore.storage.store import ignoring_damage

ADVICE = (
    "Datasets of one model and seed have the same traces, and so do a map or a saved part and its "
    "source; give each its own seed, or use split"
)

_ID = np.dtype(f"S{columns.IDENTITY_FIELDS.itemsize}")
_ROWS_AT_ONCE, _TRACE_BYTES = 1024, 1024
#: A few equal traces may be reference points, or agree by chance if they have few numbers.
_FEWEST_COPIES = 8


def find_shared(sources: Sequence[StoredTraces], sample: int) -> tuple[int, int] | None:
    """Returns the indices of two of the `sources` that share traces, or None if no two do.

    Args:
        sample: For how many traces of each source the values are compared; fewer if they are large.
    """
    related, seeds = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for place, source in enumerate(sources):
        for name in lineage(source):
            related[name].append(place)
        for name in {plan.id for plan in _plans(source)}:
            seeds[name].append(place)
    for pair in sorted({pair for own in related.values() for pair in combinations(own, 2)}):
        if _share_ids(sources[pair[0]], sources[pair[1]]):
            return pair
    if len({source.store.fingerprint for source in sources}) < 2:
        return None
    # Reading a remote source takes a download, so it needs a reason.
    suspects = {place for places in seeds.values() if len(places) > 1 for place in places}
    suspects.update(
        place
        for place, source in enumerate(sources)
        if isinstance(source.store.snapshots[0].folder, LocalFolder)
    )
    return _share_values({place: sources[place] for place in sorted(suspects)}, sample)


def lineage(source: StoredTraces) -> set[str]:
    """Returns a name for each job that first made some of the traces. It is the origin in their ids
    if the job had a seed, and otherwise the job's id."""
    return {plan.shown.get("origin", plan.id) for plan in _plans(source)}


def ids_of(source: StoredTraces) -> Iterator[np.ndarray]:
    """Yields the ids of a source's traces, shelf by shelf. Damaged ones are left out."""
    store, members = source.store, source.members
    for start, ids in zip(store.starts, store.key_column(columns.IDENTITY, tolerant=True)):
        if members is not None:
            own = members[slice(*members.searchsorted([start, start + len(ids)]))]
            ids = ids[own.astype(np.int64) - start]
        yield ids[ids.view(_ID) != b""]


def _plans(source: StoredTraces) -> Iterator[Plan]:
    """Yields the plans of the jobs that first wrote a source's traces."""
    for job in source.store.snapshots[0].jobs:
        yield from job.plan.sources(source.store.location)


def _share_ids(first: StoredTraces, second: StoredTraces) -> bool:
    """Returns whether two sources have any id in common."""
    if first.store.fingerprint == second.store.fingerprint:
        taken = np.zeros(first.store.count, bool)
        taken[first.indices()] = True
        return bool(taken[second.indices()].any())
    smaller, larger = sorted((first, second), key=lambda source: source.count)
    known = np.concatenate([np.empty(0, _ID), *(ids.view(_ID) for ids in ids_of(smaller))])
    if not len(known):
        return False
    known.sort()
    places = ((known.searchsorted(ids.view(_ID)), ids.view(_ID)) for ids in ids_of(larger))
    return any((known.take(at, mode="clip") == ids).any() for at, ids in places)


def _share_values(sources: dict[int, StoredTraces], sample: int) -> tuple[int, int] | None:
    """Returns the keys of two sources whose first and last traces have ids or values in common."""
    owners: dict[int, int] = {}
    id_owners: dict[bytes, int] = {}
    copies = defaultdict[tuple[int, int], set[int]](set)
    for place, source in sources.items():
        for rows in _ends(source, sample):
            for each in rows.array(columns.IDENTITY, _ID, rows.count).tolist():
                if id_owners.setdefault(each, place) != place:
                    return id_owners[each], place
            # A copy may lack the priors, so only the values count.
            digests = row_digests(rows, (columns.LATENTS, columns.OBSERVED)).tolist()
            found = [n for n, each in enumerate(digests) if owners.setdefault(each, place) != place]
            if not (found and are_continuous(rows.take(np.array(found[:_FEWEST_COPIES])))):
                continue
            for digest in (digests[n] for n in found):
                copies[pair := (owners[digest], place)].add(digest)
                first, second = (min(sources[each].count, sample) for each in pair)
                if len(copies[pair]) >= _fewest_copies(first, second, rows):
                    return pair
    return None


def _fewest_copies(first: int, second: int, rows: Rows) -> float:
    """Returns how many equal traces show that samples of these two sizes overlap. Traces of a
    single float32 agree by chance about once in ten million pairs."""
    numbers = sum(len(rows.data(each)) for each in (columns.LATENTS, columns.OBSERVED)) / 4
    by_chance = first * second * 1e-6 if numbers < 2 * rows.count else 0
    return min(_FEWEST_COPIES + by_chance, first, second)


def _ends(source: StoredTraces, count: int) -> Iterator[Rows]:
    """Yields the first and the last traces of a source, about `count` in all, or fewer large
    ones."""
    store = source.store
    size = store.stored_bytes // max(store.count, 1)
    half = max(count * _TRACE_BYTES // max(size, _TRACE_BYTES) // 2, _FEWEST_COPIES)
    head = range(min(half, source.count))
    for indices in head, range(max(source.count - half, len(head)), source.count):
        for start in range(0, len(indices), _ROWS_AT_ONCE):
            with ignoring_damage(True):
                yield source.read(list(indices[start : start + _ROWS_AT_ONCE]))
