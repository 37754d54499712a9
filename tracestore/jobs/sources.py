"""The datasets or parts that a sort or a map reads, and what its result inherits from them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from tracestore.errors import TraceStoreError
from tracestore.redaction import without_folders
from tracestore.storage.checksummed_json import digest
from tracestore.storage.columnar import columns
from tracestore.storage.fs.folder import Folder, LocalFolder
from tracestore.storage.fs.urls import scrub
from tracestore.storage.manifest.history import Record, joined
from tracestore.storage.manifest.records import Failure
from tracestore.storage.manifest.snapshot import Snapshot
from tracestore.storage.manifest.splits import Split, Splits, common_splits
from tracestore.storage.store import Store


@dataclass(frozen=True, eq=False)
class DatasetSource:
    """A dataset, or a part of one.

    Attributes:
        members: The indices of a part's traces, ascending; None for the whole.
        splits: The splits by which the part was chosen from the dataset.
        cuts: The history records of how the part was chosen.
    """

    snapshot: Snapshot
    members: np.ndarray | None = None
    splits: tuple[Split, ...] = ()
    cuts: tuple[Record, ...] = ()

    @property
    def history(self) -> list[Record]:
        return [*self.snapshot.history, *self.cuts]


class Sources:
    """The sources of one job. They must hold traces, and lie outside the job's destination.

    Args:
        verb: What the job does, such as "sort", for messages.

    Attributes:
        store: All the traces of the sources' datasets, including those outside a part.
        count: The number of traces that belong to the sources.
    """

    def __init__(self, sources: Sequence[DatasetSource], destination: Path, verb: str) -> None:
        if not sources:
            raise ValueError("no source was given")
        self._sources, self.store = sources, Store([each.snapshot for each in sources])
        _require_outside(self.store, destination.resolve(), verb)
        sizes = zip(sources, np.diff(self.store.source_starts).tolist())
        self.count = sum(
            size if each.members is None else len(each.members) for each, size in sizes
        )
        if not self.count:
            raise TraceStoreError(f"{self.store.location} holds no traces to {verb}")

    @property
    def fingerprint(self) -> str:
        """A digest of the traces, which stays the same when the files are moved."""
        members = (each.members for each in self._sources)
        parts = [None if m is None else xxh3_64_hexdigest(m.astype("<u8").data) for m in members]
        return digest([self.store.fingerprint, parts]) if any(parts) else self.store.fingerprint

    @property
    def history(self) -> list[Record]:
        return joined(each.history for each in self._sources)

    @property
    def metadata(self) -> dict[str, Any]:
        return {k: v for snapshot in self.store.snapshots for k, v in snapshot.metadata.items()}

    @property
    def failures(self) -> list[Failure]:
        """The sources' failed runs, without the credentials or folders that an older record may
        have."""
        failures = dict.fromkeys(f for snapshot in self.store.snapshots for f in snapshot.failures)
        return [replace(f, error=without_folders(scrub(f.error, "", {}))) for f in failures]

    @property
    def are_mapped(self) -> bool:
        return any(job.plan.is_mapped for each in self.store.snapshots for job in each.jobs)

    def inherited_options(self) -> dict[str, Any]:
        """Returns the options by which the new job's plan tells where its traces came from."""
        snapshots = self.store.snapshots
        plans = [job.plan for snapshot in snapshots for job in snapshot.jobs]
        origins = (plan for each in plans for plan in each.sources(self.store.location))
        options = {
            "merged": sorted({mark for each in plans for mark in each.merged or [each.mark]}),
            "jobs": list(dict.fromkeys(plan.as_source() for plan in origins)),
            "losses": sorted({loss for each in snapshots for loss in each.losses}),
            "splits": self._splits().to_json(),
            "mapped": self.are_mapped,
        }
        return {name: value for name, value in options.items() if value}

    def masks(self) -> list[np.ndarray | None]:
        """Returns for each shelf which of its rows on disk belong to a source; None if all do."""
        masks = list[np.ndarray | None]()
        for shelf, (_, own) in zip(self.store.shelves, self._by_shelf()):
            mask = None if own is None else np.zeros(shelf.entry.count, bool)
            if mask is not None and len(own):  # A remote shelf is downloaded only if it is needed.
                mask[own if shelf.order is None else shelf.order[own]] = True
            masks.append(mask)
        return masks

    def _splits(self) -> Splits:
        """Returns the splits of the result, under which each trace stays on its side."""
        each_source = [each.snapshot.splits.followed_by(each.splits) for each in self._sources]
        if all(splits == each_source[0] for splits in each_source):
            return each_source[0]
        parts = defaultdict[int, set[tuple[Split, ...]]](set)
        for ids, (number, own) in zip(self.store.key_column(columns.IDENTITY), self._by_shelf()):
            for origin in np.unique(ids["origin"] if own is None else ids["origin"][own]).tolist():
                parts[origin].add(each_source[number].of(origin))
        common = {origin: common_splits(list(own)) for origin, own in parts.items()}
        return Splits(by_origin={origin: own for origin, own in common.items() if own})

    def _by_shelf(self) -> Iterator[tuple[int, Any]]:
        """Yields for each shelf its source's number, and the indices of the source's traces in the
        shelf, or None if the source is a whole dataset."""
        for number, source in enumerate(self._sources):
            start, members = 0, source.members
            for entry in source.snapshot.shelves:
                if members is None:
                    yield number, None
                else:
                    own = members[slice(*members.searchsorted([start, start + entry.count]))]
                    yield number, own.astype(np.int64) - start
                start += entry.count


def require_other_folder(source: Folder, destination: Path, verb: str) -> None:
    """Raises if a source's folder is the destination."""
    if isinstance(source, LocalFolder) and source.path.resolve() == destination.resolve():
        raise ValueError(f"the destination {destination} is a source; {verb} into another folder")


def _require_outside(store: Store, destination: Path, verb: str) -> None:
    for snapshot in store.snapshots:
        require_other_folder(snapshot.folder, destination, verb)
    for shelf in store.shelves:
        # The source may be a folder of links into the destination, which overwriting would break.
        if isinstance(shelf.folder, LocalFolder) and (
            (shelf.folder.path / shelf.entry.name).resolve().parent == destination
        ):
            raise ValueError(f"{shelf.location} links into the destination {destination}")
