"""A stored dataset, or a part of one."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import xxhash

from tracestore.arguments import whole_number
from tracestore.errors import CorruptDatasetError, NotStackableError
from tracestore.lazy import cached_property
from tracestore.loading import selection
from tracestore.loading.addresses import Address, describe_addresses
from tracestore.loading.batch.batch import Batch
from tracestore.loading.damage import DamagePolicy, OnDamage, scattered
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.fs.folder import Location
from tracestore.storage.fs.opening import open_folder
from tracestore.storage.manifest.records import Failure
from tracestore.storage.manifest.snapshot import Snapshot, take_snapshot
from tracestore.storage.shelf.connections import DEFAULT_OPEN
from tracestore.storage.store import Store
from tracestore.trace.trace import Trace

_SCAN_TRACES, _SCAN_BYTES = 4096, 16 << 20


class OfflineDataset(torch.utils.data.Dataset[Trace]):
    """The traces that a folder or URL held when it was opened. Opening never writes to it.

    Args:
        allow_incomplete: Read what there is of unfinished jobs, and leave out missing shelves.
        on_damage: "raise"; "warn", to log damaged traces and leave them out of their batches; or
            a function, which is given the error and may raise it, and otherwise acts as "warn".
        max_open_files: How many shelves each process keeps open.
        storage_options: For a URL, what fsspec needs to reach it.
    """

    def __init__(
        self,
        path: Location,
        *,
        allow_incomplete: bool = False,
        on_damage: OnDamage = "raise",
        max_open_files: int = DEFAULT_OPEN,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        policy = DamagePolicy(on_damage)
        max_open_files = whole_number("max_open_files", max_open_files)
        folder = open_folder(path, storage_options)
        snapshot = take_snapshot(
            folder, allow_incomplete=allow_incomplete, allow_damage=policy.tolerant
        )
        self._begin(Store([snapshot], max_open_files), policy)

    @classmethod
    def _of(cls, snapshot: Snapshot) -> OfflineDataset:
        self = cls.__new__(cls)
        self._begin(Store([snapshot]), DamagePolicy("raise"))
        return self

    def _begin(self, store: Store, policy: DamagePolicy) -> None:
        self._store, self._policy, self._count = store, policy, store.count
        #: The indices in the store of a part's traces, ascending; None for the whole.
        self._members: np.ndarray | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Trace:
        """One trace. They are in the order of writing until the dataset is sorted."""
        if not hasattr(index, "__index__"):
            raise TypeError(f"an index must be an integer, not {index!r}")
        indices = checked_indices([operator.index(index)], self._count)
        return Batch(self._read(indices), indices).traces[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        """Many traces at once, without an object for each. A DataLoader calls this."""
        indices = checked_indices(indices, self._count)
        try:
            return Batch(self._read(indices), indices)
        except CorruptDatasetError:
            if not self._policy.tolerant:
                raise
        stand_ins = scattered(indices[0], self._count)
        rows, kept, skipped = self._policy.salvage(self._read, indices, stand_ins)
        return Batch(rows, kept, None, skipped)

    def __iter__(self) -> Iterator[Trace]:
        for batch in self._scan():
            yield from batch.traces

    @property
    def is_sorted(self) -> bool:
        return self._store.is_sorted

    @property
    def metadata(self) -> dict[str, Any]:
        """What the jobs were given as `metadata`; a later job's keys win."""
        return copy.deepcopy(self._store.snapshots[0].metadata)

    @property
    def failures(self) -> tuple[Failure, ...]:
        """The runs of the model that raised and were drawn again."""
        return self._store.snapshots[0].failures

    @property
    def addresses(self) -> Mapping[str, Address]:
        """Every address, without a scan. A part has those of the whole, so that ids agree."""
        return MappingProxyType(self._addresses)

    def split(self, fractions: Sequence[float], seed: int = 0) -> list[OfflineDataset]:
        """Disjoint parts that hold every trace, the same ones before and after sorting."""
        if np.ndim(fractions) != 1:
            raise TypeError(f"fractions must be a list such as [0.9, 0.1], not {fractions!r}")
        fractions, tolerant = [float(each) for each in fractions], self._policy.tolerant
        labels = selection.split_labels(self._store, self._members, fractions, seed, tolerant)
        members = np.arange(self._count) if self._members is None else self._members
        return [self._part(members[labels == part]) for part in range(len(fractions))]

    def filter(
        self,
        *,
        structure: str | Iterable[str] | None = None,
        address: str | Iterable[str] | None = None,
        length: int | Collection[int] | None = None,
        where: selection.Tests | None = None,
    ) -> OfflineDataset:
        """The traces that meet every condition given.

        Args:
            structure: A `structure_hash`, or several, of which a trace must have one.
            address: An address or name, or several, of which a trace must have all.
            length: A number of controlled choices, or a collection such as `range(2, 10)`.
            where: Tests by address or name, such as `{"k": lambda k: k > 0}`. A trace without
                that key is left out.
        """
        if where is not None and not (
            isinstance(where, Mapping) and all(map(callable, where.values()))
        ):
            raise TypeError("where must be a dict of tests, such as {'k': lambda k: k > 0}")
        store, tolerant = self._store, self._policy.tolerant
        mask = np.zeros(store.count, bool)
        mask[slice(None) if self._members is None else self._members] = True
        if structure is not None or length is not None:
            mask &= selection.key_mask(store, structure, length, tolerant)
        if address is not None or where:
            addresses = selection.as_list(address)
            mask = selection.value_mask(store, mask, addresses, where or {}, tolerant)
        return self._part(np.flatnonzero(mask))

    def stack(self, keys: str | Iterable[str]) -> dict[str, torch.Tensor]:
        """The values at some addresses or names, each as one tensor with a row for every trace."""
        parts: dict[str, list[torch.Tensor]] = {key: [] for key in selection.as_list(keys)}
        if not self._count:
            raise NotStackableError("the dataset is empty, so there is nothing to stack")
        for batch in self._scan():
            for key, own in parts.items():
                own.append(self._stacked(batch, key, own[0] if own else None))
        return {key: torch.cat(own) for key, own in parts.items()}

    def close(self) -> None:
        """Closes the open shelves. Reading opens them again."""
        self._store.connections.close()

    def __enter__(self) -> OfflineDataset:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shelves = len(self._store.shelves)
        part = "" if self._members is None else f" of {self._store.count:,}"
        return (
            f"<OfflineDataset {self._store.location!r}: {self._count:,}{part} traces in "
            f"{shelves:,} {'shelf' if shelves == 1 else 'shelves'}, "
            f"{'sorted' if self.is_sorted else 'unsorted'}>"
        )

    @cached_property
    def _addresses(self) -> dict[str, Address]:
        return describe_addresses(self._store.site_table)

    @property
    def _fingerprint(self) -> str:
        if self._members is None:
            return self._store.fingerprint
        return f"{self._store.fingerprint}/{xxhash.xxh3_64_hexdigest(self._members.tobytes())}"

    def _structure_order(self) -> np.ndarray | None:
        """The indices by length and structure; None if they are in that order already."""
        if self.is_sorted or not self._count:
            return None
        shelves = self._store.key_column(columns.STRUCTURE, self._policy.tolerant)
        keys = np.concatenate([each.view(f"S{each.itemsize}") for each in shelves])
        return np.argsort(keys if self._members is None else keys[self._members], kind="stable")

    def _expect_reads(self) -> None:
        """An epoch soon visits every shelf, so remote ones are fetched as far as there is room."""
        self._store.prefetch(range(len(self._store.shelves)))

    def _read(self, indices: list[int]) -> Rows:
        if self._members is not None:
            indices = self._members[indices].tolist()
        return self._store.read(self._store.positions(indices))

    def _scan(self) -> Iterator[Batch]:
        stored = sum(shelf.entry.size for shelf in self._store.shelves)
        widest = int(self._store.site_table.large_sizes.max(initial=1))  # Zeros aren't stored.
        step = min(
            _SCAN_BYTES // max(stored // max(self._store.count, 1), widest, 1) + 1, _SCAN_TRACES
        )
        for start in range(0, self._count, step):
            wanted = range(start, min(start + step, self._count))
            batch = self.__getitems__(list(wanted))
            if batch.skipped < len(wanted):  # Otherwise it holds only a stand-in.
                yield batch

    def _part(self, members: np.ndarray) -> OfflineDataset:
        part = copy.copy(self)
        part._members = members.astype(np.min_scalar_type(self._store.count))
        part._count = len(members)
        return part

    def _stacked(self, batch: Batch, key: str, first: torch.Tensor | None) -> torch.Tensor:
        if key not in batch and self._store.site_table.knows(key):
            raise NotStackableError(
                f"not every trace has {key!r}; keep those that do with filter(address={key!r})"
            )
        try:
            values = batch[key]
        except NotStackableError:
            values = None
        if not isinstance(values, torch.Tensor) or (
            first is not None and (values.shape[1:], values.dtype) != (first.shape[1:], first.dtype)
        ):
            raise NotStackableError(
                f"the values of {key!r} aren't arrays of one shape and dtype; "
                "choose traces that agree with filter(structure=...) or filter(where=...)"
            )
        return values


def checked_indices(indices: Sequence[int], count: int) -> list[int]:
    """A new list of indices from 0 to `count`; negative ones count from the end."""
    if type(indices) is list and indices and type(indices[0]) is int:
        checked = indices.copy()
    else:
        array = np.asarray(indices)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"indices must be a sequence of integers, not {indices!r:.60}")
        checked = array.tolist()
    ascending = sorted(checked)  # Quicker than min and max: the indices come in stretches.
    if ascending and (ascending[0] < 0 or ascending[-1] >= count):
        for index in (ascending[0], ascending[-1]):
            if not -count <= index < count:
                raise IndexError(f"index {index} is out of range for {count:,} traces")
        checked = [index % count for index in checked]
    return checked
