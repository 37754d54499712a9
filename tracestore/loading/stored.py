"""Some or all of the traces in a store, read under a policy for damage."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash

from tracestore.errors import CorruptDatasetError
from tracestore.jobs.sources import DatasetSource
from tracestore.loading.batch.batch import Batch
from tracestore.loading.damage import DamagePolicy, scattered
from tracestore.storage.block_cache import BlockCache
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.manifest.history import Record, cut_record
from tracestore.storage.manifest.splits import Split
from tracestore.storage.store import Store

_SCAN_TRACES, _SCAN_BYTES = 4096, 16 << 20


@dataclass(frozen=True, eq=False)
class StoredTraces:
    """The traces behind an `OfflineDataset`: a whole store or a part of it.

    Attributes:
        members: The indices in the store of a part's traces, ascending; None for the whole.
        order: For each trace of a part, its place among the members; None if they are in order.
        splits, cuts: How a part was chosen from the store.
    """

    store: Store
    policy: DamagePolicy
    members: np.ndarray | None = None
    order: np.ndarray | None = None
    splits: tuple[Split, ...] = ()
    cuts: tuple[Record, ...] = ()

    @property
    def count(self) -> int:
        return self.store.count if self.members is None else len(self.members)

    @property
    def fingerprint(self) -> str:
        """A digest of the traces and their order, by which a saved state recognizes them."""
        if self.members is None:
            return self.store.fingerprint
        return f"{self.store.fingerprint}/{xxhash.xxh3_64_hexdigest(self.indices().tobytes())}"

    @property
    def is_sorted(self) -> bool:
        return self.store.is_sorted and self.order is None

    @property
    def trace_bytes(self) -> int:
        """An estimate of a trace's size in bytes."""
        widest = int(self.store.site_table.large_sizes.max(initial=1))  # Zeros aren't stored.
        return max(self.store.stored_bytes // max(self.store.count, 1), widest, 1)

    def as_source(self) -> DatasetSource:
        """Returns the traces as the source of a sort or a map."""
        return DatasetSource(self.store.snapshots[0], self.members, self.splits, self.cuts)

    def strict(self) -> StoredTraces:
        """Returns the same traces, for a reader that must not skip damaged ones."""
        return replace(self, policy=DamagePolicy("raise"))

    def structure_order(self) -> np.ndarray | None:
        """Returns the indices sorted by length and structure, or None if they are in that order
        already."""
        if self.is_sorted or not self.count:
            return None
        shelves = self.store.key_column(columns.STRUCTURE, self.policy.tolerant)
        keys = np.concatenate([each.view(f"S{each.itemsize}") for each in shelves])
        return np.argsort(keys if self.members is None else keys[self.indices()], kind="stable")

    def expect_reads(self) -> None:
        """Starts to download remote shelves, as many as fit in the cache. An epoch soon visits
        all."""
        self.store.prefetch(range(len(self.store.shelves)))

    def indices(self) -> np.ndarray:
        """Returns the index in the store of each trace."""
        if self.members is None:
            return np.arange(self.count)
        return self.members if self.order is None else self.members[self.order]

    def store_indices(self, indices: np.ndarray) -> np.ndarray:
        """Returns the indices in the store of some of these traces."""
        if self.members is None:
            return indices
        return self.members[indices if self.order is None else self.order[indices]].astype(np.int64)

    def own_indices(self, indices: np.ndarray) -> np.ndarray:
        """Converts indices in the store to indices among these traces. It inverts
        `store_indices`."""
        if self.members is None:
            return indices
        places = self.members.searchsorted(indices.astype(self.members.dtype))
        return places if self.order is None else np.argsort(self.order)[places]

    def positions(self) -> np.ndarray | None:
        """Returns the positions on disk of a part's traces, ascending, or None for a whole
        store."""
        if self.members is None or self.store.is_sorted:
            return self.members
        return np.sort(self.store.locate(self.members, self.policy.tolerant))

    def part(self, indices: np.ndarray, by: str) -> StoredTraces:
        """Returns the traces at some distinct indices of the store, in that order.

        Args:
            by: How they were chosen, in words for the history.
        """
        members, order = indices.astype(np.min_scalar_type(self.store.count)), None
        if (members[1:] < members[:-1]).any():
            members, order = np.unique(members, return_inverse=True)
        cuts = (*self.cuts, cut_record(by, len(members), self.count))
        return replace(self, members=members, order=order, cuts=cuts)

    def sliced(self, chosen: slice) -> StoredTraces:
        """Returns the part that a slice chooses."""
        start, stop, step = chosen.indices(self.count)
        if step < 0:
            raise ValueError(f"a slice keeps the dataset's order, so the step can't be {step}")
        indices = np.arange(start, stop, step) if self.members is None else self.indices()[chosen]
        return self.part(indices, f"[{start}:{stop}{f':{step}' * (step != 1)}]")

    def read(self, indices: list[int], cache: BlockCache | None = None) -> Rows:
        """Returns the rows at some indices. Damage raises an error, whatever the policy is."""
        if self.members is not None:
            indices = self.store_indices(np.array(indices, np.int64)).tolist()
        return self.store.read(self.store.positions(indices), cache)

    def batch(self, indices: list[int], cache: BlockCache | None = None) -> Batch:
        """Returns a batch of the traces at some indices, without damaged ones if the policy allows
        it."""
        try:
            return Batch(self.read(indices, cache), indices)
        except CorruptDatasetError:
            if not self.policy.tolerant:
                raise
        stand_ins = scattered(indices[0], self.count)
        rows, kept, skipped = self.policy.salvage(
            partial(self.read, cache=cache), indices, stand_ins
        )
        return Batch(rows, kept, None, skipped)

    def scan(self) -> Iterator[Batch]:
        """Yields every trace in order, in batches of a bounded size."""
        step = min(_SCAN_BYTES // self.trace_bytes + 1, _SCAN_TRACES)
        for start in range(0, self.count, step):
            wanted = range(start, min(start + step, self.count))
            batch = self.batch(list(wanted))
            if batch.skipped < len(wanted):  # Otherwise it holds only a stand-in.
                yield batch
