"""`make_loader`, which joins a dataset, a sampler and any workers into a loader for training."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain, pairwise, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from tracestore.arguments import whole_number
from tracestore.loading.batch.batch import Batch
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.device import Step, prefetch
from tracestore.loading.noise import SeededCalls
from tracestore.loading.online import OnlineDataset
from tracestore.loading.reading.buffer import BlockId, Buffer, read_records
from tracestore.loading.reading.executor import Buffers
from tracestore.loading.sampling.passes import Position
from tracestore.loading.sampling.samplers import DistributedTraceBatchSampler
from tracestore.loading.stream.stream import TraceStream
from tracestore.storage.store import Store

#: A transform's seeding key starts with this, which sets it apart from any stream's key.
_TRANSFORM = -1
#: A transform that hasn't been seen to draw is seeded in the first steps, and then at intervals.
_FIRST_STEPS, _STEPS_BETWEEN = 2, 2048


class TraceLoader:
    """Yields the batches of a new epoch in each pass. `make_loader` creates it.

    Its state counts the batches that the loop has had, however far ahead they are read.

    Attributes:
        sampler: What decides the order: a batch sampler, or the stream.
        skipped: How many damaged traces this loader has left out, where that was allowed.
    """

    def __init__(
        self,
        dataset: OfflineDataset | OnlineDataset | TraceStream,
        sampler: DistributedTraceBatchSampler | TraceStream,
        workers: dict[str, Any],
        pin_memory: bool,
        device: torch.device | None,
        transform: Callable[[Batch], Any] | None,
        seed: int,
    ) -> None:
        self.dataset, self.sampler, self.skipped = dataset, sampler, 0
        self.batch_sampler = None  # Lightning reads this of a validation loader with a `sampler`.
        self._pin_memory, self._device, self._transform = pin_memory, device, transform
        self._seeded = SeededCalls((transform,), (_TRANSFORM, seed))
        self._seeded_at: Position | None = None
        self._draws = False
        self._requests = _Requests()
        #: Into how many requests a buffer is cut, so that the workers stay one buffer ahead.
        self._shares: int = workers["num_workers"] * workers["prefetch_factor"]
        self._workers: DataLoader[Any] | None = None
        if workers["num_workers"]:
            self._workers = DataLoader(
                _WorkerDataset(_fetcher(dataset), _store_of(dataset)),
                batch_size=None,
                sampler=self._requests,
                collate_fn=_unchanged,
                pin_memory=pin_memory,
                generator=torch.Generator(),  # Or each epoch would draw from the global one.
                **workers,
            )

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass, or of the next one if the latest ran to its end."""
        return self.sampler.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the `epoch` of the next pass. If a loaded state is in that epoch, its position is
        kept."""
        self.sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Returns the loader's position as a small dict of JSON values, which is the same on every
        rank."""
        return self.sampler.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass continue from a `state` that `state_dict` returned, with the first
        batch that the loop hadn't had."""
        self.sampler.load_state_dict(state)

    def __len__(self) -> int:
        """Returns the number of batches that this rank gets in a whole epoch."""
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._deliver(self.sampler._follow(self._noted_steps))

    def __repr__(self) -> str:
        return f"<TraceLoader over {self.dataset!r}, epoch {self.epoch}>"

    def _deliver(self, steps: Generator[Step, None, None]) -> Iterator[Any]:
        with closing(steps):  # The traceback of a transform's error would keep the thread.
            for batch in steps:
                if batch is not None:
                    self.skipped += batch.skipped
                    yield batch if self._transform is None else self._apply(self._transform, batch)

    def _apply(self, transform: Callable[[Batch], Any], batch: Batch) -> Any:
        """Calls the transform on a batch, with seeded generators if this step needs them."""
        if self._seeded_at is None:
            return transform(batch)
        call = partial(transform, batch)
        if self._draws:
            return self._seeded(self._seeded_at, call)
        result, self._draws = self._seeded.watched(self._seeded_at, call)
        return result

    def _noted_steps(self, start: Position) -> Iterable[Step]:
        steps, self._seeded_at = self._steps(start), None
        if self._transform is None or start.world_size == 1:
            return steps
        return self._noting(start, steps)

    def _noting(self, start: Position, steps: Iterable[Step]) -> Iterator[Step]:
        """Notes the position from which each step's transform is seeded. Ranks are usually seeded
        alike, and would otherwise all draw the same noise.

        Seeding takes longer than loading a batch. So until the transform is seen to draw, it is
        seeded only in the first steps of a pass and in occasional later ones.
        """
        for step, batch in enumerate(steps, start.step):
            seeds = self._draws or step < start.step + _FIRST_STEPS or not step % _STEPS_BETWEEN
            self._seeded_at = start._replace(step=step) if seeds else None
            yield batch

    def _steps(self, position: Position) -> Iterable[Step]:
        """Returns the batches from a position on, pinned and moved to the device if that was
        asked."""
        steps: Iterable[Step]
        must_pin = self._pin_memory
        if self._workers is None:
            steps = self.sampler._batches(position)
        elif (buffers := self.sampler._buffers(position)) is not None:
            # No name refers to a buffer, so each is freed before the next is read.
            steps = chain.from_iterable(map(itemgetter(1), self._filled(self._workers, buffers)))
        else:
            requests: Iterable[Any] = self.sampler._requests(position)
            if isinstance(self.dataset, OnlineDataset):
                requests = zip(repeat(position.epoch), requests)
            steps, must_pin = self._from_workers(self._workers, requests), False
        if must_pin:
            steps = (None if batch is None else batch.pin_memory() for batch in steps)
        return steps if self._device is None else prefetch(steps, self._device)

    def _filled(self, workers: DataLoader[Any], buffers: Buffers) -> Buffers:
        """Has the workers read each buffer's blocks. If they made the batches instead, every one
        of them would have to read every block."""
        waiting, shares = deque[tuple[Buffer, Iterator[Batch]]](), self._shares

        def requests() -> Iterator[_Blocks]:
            for each in buffers:
                waiting.append(each)
                blocks = each[0].unread_blocks()
                del each
                edges = [len(blocks) * share // shares for share in range(shares + 1)]
                yield from (_Blocks(blocks[start:stop]) for start, stop in pairwise(edges))

        for number, records in enumerate(self._from_workers(workers, requests()), 1):
            waiting[0][0].records.update(records)
            records.clear()
            if not number % shares:
                yield waiting.popleft()

    def _from_workers(self, workers: DataLoader[Any], requests: Iterable[Any]) -> Iterator[Any]:
        """Sends requests to the workers, and yields their answers in order."""
        self._requests.current = requests
        with torch.device("cpu"):  # A DataLoader draws its seed on the default device.
            answers = iter(workers)
        for answer in answers:
            yield answer
            # Persistent workers serve one iterator. Going on would take the other one's answers.
            if workers.persistent_workers and self._requests.current is not requests:
                raise RuntimeError("a newer iterator over this loader has taken over its workers")


def make_loader(
    dataset: OfflineDataset | OnlineDataset | TraceStream,
    batch_size: int | None = None,
    *,
    num_workers: int = 0,
    device: torch.device | str | int | None = None,
    transform: Callable[[Batch], Any] | None = None,
    pin_memory: bool | None = None,
    persistent_workers: bool = True,
    prefetch_factor: int = 4,
    multiprocessing_context: Any = None,
    timeout: float = 0,
    **sampler_options: Any,
) -> TraceLoader:
    """Returns a loader of shuffled batches, for one process or for many ranks.

    Each pass over it is a new epoch, and yields a `Batch` for each step.

    Args:
        dataset: A dataset, a part of one, an online dataset or a stream.
        batch_size: The most traces that a rank gets in a step. A stream has its own.
        device: Batches are moved here one step ahead.
        transform: Applied to each batch in the training process, after the move. On several
            ranks its random generators are seeded for each step, so that each has its own noise.
        pin_memory: Whether to pin each batch. By default it is pinned for a CUDA device.
        num_workers, persistent_workers, prefetch_factor, multiprocessing_context, timeout: As for
            a DataLoader.
        sampler_options: `seed`, `mix`, `drop_last` and the other options of
            DistributedTraceBatchSampler. A stream has its own.

    Example:
        >>> import tracestore as ts
        >>> from torch.distributions import Normal
        >>> def model():
        ...     ts.observe("y", Normal(ts.sample("x", Normal(0.0, 1.0)), 1.0))
        >>> dataset = ts.save_dataset(model, "runs", 96, seed=0)
        >>> [batch["y"].shape for batch in ts.make_loader(dataset, batch_size=32)]
        [torch.Size([32]), torch.Size([32]), torch.Size([32])]
    """
    sampler: DistributedTraceBatchSampler | TraceStream
    if isinstance(dataset, TraceStream):
        if batch_size not in (None, dataset.batch_size):
            sampler_options["batch_size"] = batch_size
        if sampler_options:
            raise ValueError(
                f"give {', '.join(sampler_options)} to the TraceStream, not the loader"
            )
        sampler, seed = dataset, dataset._reader.seed
    else:
        batch_size = whole_number("batch_size", batch_size)
        known = list(inspect.signature(DistributedTraceBatchSampler).parameters)[2:]
        if unknown := sorted(sampler_options.keys() - known):
            raise TypeError(
                f"make_loader has no option {unknown[0]!r}; "
                f"for the order it takes {', '.join(known)}"
            )
        sampler = DistributedTraceBatchSampler(dataset, batch_size, **sampler_options)
        seed = int(sampler_options.get("seed", 0))
    target = None if device is None else torch.device(device)
    on_cuda = target is not None and target.type == "cuda"
    if on_cuda and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but torch finds no CUDA device")
    workers = {
        "num_workers": whole_number("num_workers", num_workers, minimum=0),
        "persistent_workers": persistent_workers,
        "prefetch_factor": whole_number("prefetch_factor", prefetch_factor),
        "multiprocessing_context": multiprocessing_context,
        "timeout": timeout,
    }
    pin = (on_cuda if pin_memory is None else pin_memory) and torch.cuda.is_available()
    return TraceLoader(dataset, sampler, workers, pin, target, transform, seed)


class _Requests:
    """The DataLoader's sampler. It runs ahead of the loop, so it doesn't move the loader's
    position."""

    current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current)


class _Blocks(NamedTuple):
    """A request that a worker read some of a buffer's blocks, instead of making a batch."""

    ids: list[BlockId]


class _WorkerDataset(Dataset[Any]):
    """Answers the loader's requests in a worker process."""

    def __init__(self, fetch: Callable[[Any], Step], store: Store | None) -> None:
        self._fetch, self._store = fetch, store

    def __getitem__(self, request: Any) -> Any:
        if isinstance(request, _Blocks) and self._store is not None:
            return read_records(self._store, request.ids)
        return self._fetch(request)


def _store_of(dataset: OfflineDataset | OnlineDataset | TraceStream) -> Store | None:
    if isinstance(dataset, TraceStream):
        return dataset._reader.store
    return None if isinstance(dataset, OnlineDataset) else dataset._source.store


def _fetcher(dataset: OfflineDataset | OnlineDataset | TraceStream) -> Callable[[Any], Step]:
    """Returns the function with which a worker makes a batch from a request."""
    if isinstance(dataset, TraceStream):
        return dataset._readers.fetch
    return dataset._source.fetch if isinstance(dataset, OnlineDataset) else dataset.__getitems__


def _unchanged(batch: Any) -> Any:
    return batch
