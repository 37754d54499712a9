"""The ways in which `tracestore check` reads a dataset. Each adds one layer to the one before."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tracestore.cli.options import open_store
from tracestore.errors import TraceStoreError
from tracestore.jobs.executors.supervision import Doing
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace.site import CONTROLLED, OBSERVED

if TYPE_CHECKING:
    from tracestore.loading.batch.batch import Batch

_SHELVES = 8


@dataclass
class Reading:
    """
    Attributes:
        first_seconds: From the start, opening included, to the first block or batch.
        traces_per_second: After that; None if there was no second one.
        sub_batches: How many a batch has, on average.
        shapes: Of the first batch's latents and observations, by address.
    """

    traces: int = 0
    first_seconds: float = 0
    traces_per_second: float | None = None
    is_sorted: bool | None = None
    sub_batches: float | None = None
    shapes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stages:
    """
    Attributes:
        seconds: After so long a stage stops reading, so that a slow one isn't taken for a hang.
        opening: Keyword arguments for the dataset.
    """

    path: str
    batch_size: int
    batches: int
    seconds: float
    stream: bool
    start_method: str | None
    opening: dict[str, Any] = field(repr=False)

    def raw(self, doing: Doing) -> Reading:
        """Blocks from some shelves across the dataset, checksummed and decoded without torch."""
        reading = Reading()
        return self._measure(reading, self._blocks(reading, doing))

    def loader(self, workers: int, doing: Doing) -> Reading:
        reading = Reading()
        return self._measure(reading, self._batches(reading, workers, doing))

    def _measure(self, reading: Reading, counts: Iterator[int]) -> Reading:
        began, first = time.monotonic(), 0
        for count in counts:
            reading.traces += count
            elapsed = time.monotonic() - began
            if not first:
                first, reading.first_seconds = count, elapsed
            else:
                later = max(elapsed - reading.first_seconds, 1e-9)
                reading.traces_per_second = (reading.traces - first) / later
            if elapsed > self.seconds:
                break
        return reading

    def _blocks(self, reading: Reading, doing: Doing) -> Iterator[int]:
        doing("opening the dataset")
        store = open_store(self.path, **self.opening)
        if not store.count:
            raise TraceStoreError(f"{store.location} holds no traces")
        reading.is_sorted = store.is_sorted
        shelves = store.shelves[:: -(-len(store.shelves) // _SHELVES)]
        for shelf in shelves:
            doing(f"reading {shelf.location}")
            left = self.batches * self.batch_size / len(shelves)
            for rows in shelf.scan():
                VariableIndex(rows).check()
                yield rows.count
                if (left := left - rows.count) <= 0:
                    break

    def _batches(self, reading: Reading, workers: int, doing: Doing) -> Iterator[int]:
        import torch

        from tracestore.loading.dataset import OfflineDataset
        from tracestore.loading.loader import make_loader
        from tracestore.loading.stream.stream import TraceStream

        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
        doing("opening the dataset")
        alone: dict[str, Any] = {"rank": 0, "world_size": 1}  # Whatever a launcher has set.
        options: dict[str, Any] = {"num_workers": workers, "persistent_workers": False}
        options["multiprocessing_context"] = self.start_method
        if self.stream:
            stream = TraceStream(self.path, self.batch_size, **alone, **self.opening)
            loader = make_loader(stream, **options)
        else:
            dataset = OfflineDataset(self.path, **self.opening)
            doing("putting the traces in order of structure")
            loader = make_loader(dataset, self.batch_size, **alone, **options)
        doing("waiting for the first batch")
        sub_batches = 0
        for number, batch in enumerate(itertools.islice(loader, self.batches), 1):
            doing(f"waiting for batch {number + 1}")
            for sub in batch.sub_batches:
                sub.latents()
                sub_batches += 1
            reading.sub_batches = sub_batches / number
            reading.shapes = reading.shapes or _shapes(batch)
            yield len(batch)


def _shapes(batch: Batch) -> dict[str, str]:
    return {
        address: " and ".join(dict.fromkeys(_shape(part.values) for part in entry.parts))
        for kind in (OBSERVED, CONTROLLED)
        for address, entry in batch.by_address(kind).items()
    }


def _shape(values: Any) -> str:
    if isinstance(values, list):
        return f"a list of {len(values)}"
    return f"{str(values.dtype).removeprefix('torch.')} {list(values.shape)}"
