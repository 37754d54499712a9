"""Implements the stages of `tracestore check`. Each reads through one more layer of code."""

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
class StageResult:
    """Holds what one stage measured.

    Attributes:
        traces: The number of traces that were read.
        first_seconds: The time to the first block or batch, including opening the dataset.
        traces_per_second: The rate after the first block or batch, or None if there was only one.
        sub_batches: The mean number of sub-batches in a batch.
        shapes: The dtype and shape of each latent and observation in the first batch, by address.
    """

    traces: int = 0
    first_seconds: float = 0
    traces_per_second: float | None = None
    is_sorted: bool | None = None
    sub_batches: float | None = None
    shapes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Stages:
    """Runs the stages on one dataset. Each method reports its current step by calling `doing`.

    Attributes:
        batches: The number of batches that each stage reads.
        seconds: A stage stops reading after this time, so that a slow one isn't taken for a hang.
        stream: Whether to load through a `TraceStream`.
        opening: The keyword arguments for opening the dataset.
    """

    path: str
    batch_size: int
    batches: int
    seconds: float
    stream: bool
    start_method: str | None
    opening: dict[str, Any] = field(repr=False)

    def raw(self, doing: Doing) -> StageResult:
        """Reads, checks and decodes blocks from a few shelves across the dataset, without torch."""
        result = StageResult()
        return self._measure(result, self._blocks(result, doing))

    def loader(self, workers: int, doing: Doing) -> StageResult:
        """Reads batches through `make_loader`, with this many worker processes."""
        result = StageResult()
        return self._measure(result, self._batches(result, workers, doing))

    def _measure(self, result: StageResult, counts: Iterator[int]) -> StageResult:
        began, first = time.monotonic(), 0
        for count in counts:
            result.traces += count
            elapsed = time.monotonic() - began
            if not first:
                first, result.first_seconds = count, elapsed
            else:
                later = max(elapsed - result.first_seconds, 1e-9)
                result.traces_per_second = (result.traces - first) / later
            if elapsed > self.seconds:
                break
        return result

    def _blocks(self, result: StageResult, doing: Doing) -> Iterator[int]:
        doing("opening the dataset")
        store = open_store(self.path, **self.opening)
        if not store.count:
            raise TraceStoreError(f"{store.location} holds no traces")
        result.is_sorted = store.is_sorted
        shelves = store.shelves[:: -(-len(store.shelves) // _SHELVES)]
        for shelf in shelves:
            doing(f"reading {shelf.location}")
            left = self.batches * self.batch_size / len(shelves)
            for rows in shelf.scan():
                VariableIndex(rows).check()
                yield rows.count
                if (left := left - rows.count) <= 0:
                    break

    def _batches(self, result: StageResult, workers: int, doing: Doing) -> Iterator[int]:
        import torch

        from tracestore.loading.dataset import OfflineDataset
        from tracestore.loading.loader import make_loader
        from tracestore.loading.stream.stream import TraceStream

        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
        doing("opening the dataset")
        # These override what a launcher such as torchrun has set.
        alone: dict[str, Any] = {"rank": 0, "world_size": 1}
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
            result.sub_batches = sub_batches / number
            result.shapes = result.shapes or _shapes(batch)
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
