"""A stored dataset, or a part of one."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, cast, overload

import numpy as np
import torch

from tracestore.arguments import whole_number
from tracestore.errors import NotStackableError
from tracestore.lazy import cached_property
from tracestore.loading import selection, splitting
from tracestore.loading.addresses import Address, describe_addresses
from tracestore.loading.batch.batch import Batch
from tracestore.loading.damage import DamagePolicy, OnDamage
from tracestore.loading.source import TraceDataset
from tracestore.loading.statistics import Statistics, statistics
from tracestore.loading.stored import StoredTraces
from tracestore.storage.block_cache import DEFAULT_MEMORY_LIMIT
from tracestore.storage.fs.folder import Location
from tracestore.storage.fs.opening import open_folder
from tracestore.storage.manifest.records import Failure
from tracestore.storage.manifest.snapshot import Snapshot, take_snapshot
from tracestore.storage.shelf.connections import DEFAULT_OPEN
from tracestore.storage.store import Store
from tracestore.trace.trace import Trace

_Part = slice | Sequence[int] | np.ndarray | torch.Tensor


class OfflineDataset(TraceDataset[StoredTraces]):
    """A stored dataset, with the traces that it held when it was opened.

    Opening it never writes to it.

    Args:
        path: The folder or URL of the dataset.
        allow_incomplete: Read what there is of unfinished jobs, and leave out missing shelves.
        on_damage: "raise"; "warn", to log damaged traces and leave them out of their batches; or
            a function, which is given the error and may raise it, and otherwise acts as "warn".
        max_open_files: How many shelves each process keeps open.
        memory_limit: In bytes, or as text such as "2GB". It bounds the decoded traces in a loader's
            shuffle buffer, and those in the cache that serves reads by index.
        storage_options: For a URL, what fsspec needs to reach it.
    """

    _snapshot: Snapshot

    def __init__(
        self,
        path: Location,
        *,
        allow_incomplete: bool = False,
        on_damage: OnDamage = "raise",
        max_open_files: int = DEFAULT_OPEN,
        memory_limit: int | str = DEFAULT_MEMORY_LIMIT,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        policy = DamagePolicy(on_damage)
        max_open_files = whole_number("max_open_files", max_open_files)
        folder = open_folder(path, storage_options)
        snapshot = take_snapshot(
            folder, allow_incomplete=allow_incomplete, allow_damage=policy.tolerant
        )
        store = Store([snapshot], max_open_files, memory_limit=memory_limit)
        self._source = StoredTraces(store, policy)

    @overload
    def __getitem__(self, index: int) -> Trace: ...

    @overload
    def __getitem__(self, index: _Part) -> OfflineDataset: ...

    def __getitem__(self, index: int | _Part) -> Trace | OfflineDataset:
        """Returns one `Trace`, or a part of the dataset as another `OfflineDataset`.

        Traces are in the order of writing until the dataset is sorted.

        Args:
            index: An integer chooses one trace. A slice, a boolean for each trace, or a list of
                distinct indices in any order chooses a part.
        """
        if isinstance(index, slice):
            return self._part(self._source.sliced(index))
        if not hasattr(index, "__index__") or getattr(index, "shape", None):
            chosen, by = selection.checked_part(index, len(self))
            return self._part(self._source.part(self._source.indices()[chosen], by))
        indices = checked_indices([operator.index(cast(int, index))], len(self))
        return Batch(self._source.read(indices, self._store.cache), indices).traces[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        """Returns the traces at some `indices` as one `Batch`. A DataLoader calls this method."""
        return self._source.batch(checked_indices(indices, len(self)), self._store.cache)

    def __iter__(self) -> Iterator[Trace]:
        """Yields every trace in order, reading many at a time."""
        for batch in self._source.scan():
            yield from batch.traces

    @property
    def is_sorted(self) -> bool:
        """Whether the traces are in order of controlled length and then of structure hash."""
        return self._source.is_sorted

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of the `metadata` that the dataset's jobs were given. Where two jobs have the same
        key, the later one's value counts."""
        return copy.deepcopy(self._store.snapshots[0].metadata)

    @property
    def history(self) -> list[dict[str, Any]]:
        """How the dataset came to be: a dict for each job and each cut, oldest first.

        It includes those of the datasets that this one was made from. Each has a `kind`. A job has
        its id as `job`, its `date`, `commit` and `versions`, and any `model`, `function` and
        `seed`. A cut says `by` what it chose `num_traces` traces out `of` how many.
        """
        return copy.deepcopy(self._source.as_source().history)

    @property
    def failures(self) -> tuple[Failure, ...]:
        """The runs of the model that failed and were drawn again."""
        return self._store.snapshots[0].failures

    @property
    def addresses(self) -> Mapping[str, Address]:
        """A mapping from every address to an `Address`, which gives its family, dtype and shape.

        No trace is read for it. A part has the addresses of the whole dataset, so that the ids
        agree between parts.
        """
        # The same object each time, so that what was looked up in it can be kept.
        return self._store.site_table.memo.setdefault(
            "addresses", MappingProxyType(self._addresses)
        )

    def split(
        self, fractions: Sequence[float], seed: int = 0, *, stable: bool = True
    ) -> list[OfflineDataset]:
        """Divides the traces at random, and returns one dataset for each fraction. The parts are
        the same before and after sorting.

        Args:
            fractions: The share of each part, such as [0.9, 0.1]. They add up to 1.
            seed: Decides which trace goes into which part.
            stable: A trace's part depends on its id and the seed alone, so that none moves when
                traces are added or lost, and the sizes are approximate. If false, the sizes are
                exact, and an append moves traces from one part to another.
        """
        parts = splitting.split(self._source, fractions, seed, stable)
        splitting.refuse_copies(self._source)
        return list(map(self._part, parts))

    def filter(
        self,
        *,
        structure: str | Iterable[str] | None = None,
        address: str | Iterable[str] | None = None,
        length: int | Collection[int] | None = None,
        where: selection.Tests | selection.Test | None = None,
        batched: bool = False,
    ) -> OfflineDataset:
        """Returns the part of the dataset whose traces meet every condition given.

        Args:
            structure: A `structure_hash`, or several, of which a trace must have one.
            address: An address or name, or several, of which a trace must have all.
            length: A number of controlled choices, or a collection such as `range(2, 10)`.
            where: A function of a trace, such as `lambda t: t["x"] > t["y"]`, which gets only
                those that meet the other conditions. Or tests by address or name, such as
                `{"k": lambda k: k > 0}`, which leave out a trace without that key.
            batched: Give the function a `Batch`, or each test the values of many traces as one
                tensor. It returns a boolean for each trace.
        """
        test, tests = (where, {}) if callable(where) else (None, {} if where is None else where)
        if not (isinstance(tests, Mapping) and all(map(callable, tests.values()))):
            raise TypeError(
                "where must be a function of a trace, or a dict of tests such as "
                "{'k': lambda k: k > 0}"
            )
        structure, address = (
            each if each is None or isinstance(each, str) else list(each)
            for each in (structure, address)
        )
        store, tolerant = self._store, self._source.policy.tolerant
        mask = np.zeros(store.count, bool)
        mask[slice(None) if self._source.members is None else self._source.members] = True
        if structure is not None or length is not None:
            mask &= selection.key_mask(store, structure, length, tolerant)
        if address is not None or tests:
            addresses = selection.as_list(address)
            mask = selection.value_mask(store, mask, addresses, tests, batched, tolerant)
        by = selection.describe_filter(
            structure=structure, address=address, length=length, where=where
        )
        indices = self._source.indices()
        indices = indices[mask[indices]]
        if test is not None:
            indices = indices[selection.passing(self._source.part(indices, by), test, batched)]
        return self._part(self._source.part(indices, by))

    def stack(self, keys: str | Iterable[str]) -> dict[str, torch.Tensor]:
        """Returns, for each of some addresses or names, its values as one tensor, [traces, ...].

        Raises a NotStackableError unless every trace has each of the `keys`, with one shape.
        """
        keys, stacked, done = selection.as_list(keys), dict[str, torch.Tensor](), 0
        if not len(self):
            raise NotStackableError("the dataset is empty, so there is nothing to stack")
        for batch in self._source.scan():
            for key in keys:
                values = self._stacked(batch, key, stacked.get(key))
                if key not in stacked:
                    stacked[key] = values.new_empty((len(self), *values.shape[1:]))
                stacked[key][done : done + len(batch)] = values
            done += len(batch)
        return {key: each[:done] for key, each in stacked.items()}

    def statistics(self, keys: str | Iterable[str] | None = None) -> dict[str, Statistics]:
        """Reads the whole dataset, and returns a `Statistics` for each address or name, with the
        count, mean, standard deviation and range of its values.

        Args:
            keys: The addresses or names to describe. By default all addresses are described.
        """
        return statistics(self._source, None if keys is None else selection.as_list(keys))

    def close(self) -> None:
        """Closes the open shelves and empties the cache. Reading opens them again."""
        self._store.close()

    def __enter__(self) -> OfflineDataset:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shelves = len(self._store.shelves)
        part = "" if self._source.members is None else f" of {self._store.count:,}"
        return (
            f"<OfflineDataset {self._store.location!r}: {len(self):,}{part} traces in "
            f"{shelves:,} {'shelf' if shelves == 1 else 'shelves'}, "
            f"{'sorted' if self.is_sorted else 'unsorted'}>"
        )

    @cached_property
    def _source(self) -> StoredTraces:  # type: ignore[override]
        """The dataset's traces. The result of a job is opened only when it is first used, since the
        caller of an append often ignores it."""
        return StoredTraces(Store([self._snapshot]), DamagePolicy("raise"))

    @cached_property
    def _addresses(self) -> dict[str, Address]:
        return describe_addresses(self._store.site_table)

    @property
    def _store(self) -> Store:
        return self._source.store

    def _part(self, source: StoredTraces) -> OfflineDataset:
        part = copy.copy(self)
        part._source = source
        return part

    def _stacked(self, batch: Batch, key: str, first: torch.Tensor | None) -> torch.Tensor:
        """Returns a batch's values at a key, and raises unless they have the shape and dtype of the
        `first` batch's."""
        try:
            values = batch[key]
        except (KeyError, NotStackableError) as error:
            if key not in batch and self._store.site_table.knows(key):
                raise NotStackableError(
                    f"not every trace has {key!r}; keep those that do with filter(address={key!r})"
                ) from None
            if not isinstance(error, NotStackableError):
                raise
            values = None
        if not isinstance(values, torch.Tensor) or (
            first is not None and (values.shape[1:], values.dtype) != (first.shape[1:], first.dtype)
        ):
            raise NotStackableError(
                f"the values of {key!r} aren't arrays of one shape and dtype; "
                "choose traces that agree with filter(structure=...) or filter(where=...)"
            )
        return values


def sample_of(dataset: OfflineDataset, share: float) -> OfflineDataset:
    """Returns the first part of a stable split. As nothing is held out, copies do no harm."""
    return dataset._part(splitting.split(dataset._source, [share, 1 - share], 0, True)[0])


def open_snapshot(snapshot: Snapshot) -> OfflineDataset:
    """Returns the dataset of a snapshot, without scanning its folder again."""
    dataset = OfflineDataset.__new__(OfflineDataset)
    dataset._snapshot = snapshot
    return dataset


def checked_indices(indices: Sequence[int], count: int) -> list[int]:
    """Returns indices as a new list of integers from 0 to `count`, and raises if any is out of
    range. Negative ones count from the end."""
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
