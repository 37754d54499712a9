"""Opening, filtering and weighting the sources of a stream."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tracestore.loading import overlap
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.selection import as_list
from tracestore.loading.stream.schedule import ShelfSlice
from tracestore.storage.fs.folder import Location
from tracestore.storage.fs.patterns import expand
from tracestore.storage.store import Store
from tracestore.trace.site import OBSERVED
from tracestore.trace.trace import lookup_error

Source = Location | OfflineDataset

_WEIGHT_UNITS = 1 << 40
_COMPARED_TRACES = 8192


def open_source(
    item: Source, opening: dict[str, Any], storage_options: Mapping[str, Any] | None
) -> list[OfflineDataset]:
    """Returns the datasets that one item of a stream's sources names. A pattern may name many."""
    if isinstance(item, OfflineDataset):
        return [item]
    locations = expand(item, storage_options, folders=True)
    return [OfflineDataset(each, storage_options=storage_options, **opening) for each in locations]


def refuse_overlaps(datasets: list[OfflineDataset]) -> None:
    """Raises if two sources share traces, which an epoch would then have twice."""
    sample = _COMPARED_TRACES // len(datasets)
    if pair := overlap.find_shared([dataset._source for dataset in datasets], sample):
        first, second = (f"source {place}, {datasets[place]!r}," for place in pair)
        raise ValueError(
            f"{first} and {second} share traces, which the stream would repeat. {overlap.ADVICE}. "
            "To draw from a source more often, give it a larger weight"
        )


def join(
    datasets: list[OfflineDataset],
    observations: str | Iterable[str] | None,
    memory_limit: int | str,
) -> Store:
    """Returns one store of all the datasets, which hides any observation that isn't wanted."""
    snapshots = [dataset._source.store.snapshots[0] for dataset in datasets]
    store = Store(snapshots, memory_limit=memory_limit)
    if observations is None:
        return store
    wanted = set(as_list(observations))
    sites = [site for site in store.site_table.sites if site.kind == OBSERVED]
    if unknown := wanted - {name for site in sites for name in (site.address, site.name)}:
        raise lookup_error(min(unknown), sorted({site.address for site in sites}), False)
    hidden = frozenset(site.address for site in sites if not wanted & {site.address, site.name})
    return Store(snapshots, hidden=hidden, memory_limit=memory_limit)


def members_of(datasets: list[OfflineDataset]) -> list[list[ShelfSlice]]:
    """Returns, for each dataset, the shelves of the joined store that hold its traces."""
    sources, first = [], 0
    for dataset in datasets:
        chosen, starts, members = dataset._source.members, dataset._source.store.starts, []
        for number, (start, stop) in enumerate(itertools.pairwise(starts), first):
            own = None
            if chosen is not None:
                own = chosen[slice(*chosen.searchsorted([start, stop]))].astype(np.int64) - start
            if own is None or len(own):
                members.append(ShelfSlice(number, stop - start if own is None else len(own), own))
        sources.append(members)
        first += len(starts) - 1
    return sources


def filtered(dataset: OfflineDataset, store: Store, conditions: dict[str, Any]) -> OfflineDataset:
    """Returns the part of one source that meets the conditions. It is empty if they name an address
    that only the stream's other sources have."""
    own, every = dataset._source.store.site_table, store.site_table
    tests = where if isinstance(where := conditions.get("where"), Mapping) else ()
    for key in (*as_list(conditions.get("address")), *tests):
        if not own.knows(key) and every.knows(key):
            return dataset.filter(length=())
    return dataset.filter(**conditions)


def weight_units(weights: Sequence[float], groups: list[list[OfflineDataset]]) -> tuple[int, ...]:
    """Returns a whole-number weight for each dataset. The datasets of one pattern share its weight
    in proportion to their sizes."""
    if len(weights) != len(groups):
        raise ValueError(f"there are {len(weights)} weights for {len(groups)} sources")
    if not all(0 <= weight < math.inf for weight in weights) or not sum(weights):
        raise ValueError(f"weights must be finite, not negative and not all zero: {list(weights)}")
    units = []
    for weight, group in zip(weights, groups):
        size = sum(map(len, group))
        if weight and not size:
            raise ValueError(f"{group[0]} has a weight but no traces")
        share = _WEIGHT_UNITS * float(weight / sum(weights)) / max(size, 1)
        units += [round(share * len(dataset)) for dataset in group]
    return tuple(units)
