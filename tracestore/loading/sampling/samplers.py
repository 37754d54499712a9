"""Samplers that put traces of like structure into one batch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from tracestore.arguments import whole_number
from tracestore.lazy import cached_property
from tracestore.loading.sampling import order, ranks
from tracestore.loading.sampling.cursor import Cursor, Position
from tracestore.loading.sampling.order import DEFAULT_MIX, EpochPlan, Gaps, Options
from tracestore.loading.source import TraceDataset, TraceSource, source_of


class TraceSampler(Sampler[int]):
    """Every index, by controlled length and then by structure."""

    def __init__(self, dataset: TraceDataset[TraceSource]) -> None:
        self._source = _require_source(dataset)

    def __len__(self) -> int:
        return self._source.count

    def __iter__(self) -> Iterator[int]:
        indices = self._source.structure_order()
        return iter(range(len(self))) if indices is None else map(int, indices)


class DistributedTraceBatchSampler(Cursor, Sampler[list[int]]):
    """One rank's batches. All ranks take `len()` steps, and between them each trace once an epoch.

    Args:
        batch_size: The most traces that a rank gets in a step.
        rank, world_size: By default from torch.distributed, else from torchrun's or SLURM's
            variables, else a single process.
        seed: The same on every rank.
        shuffle_batches: If false, every epoch goes through the sorted order from its start.
        drop_last: Leave out a few traces, other ones each epoch, so that every batch is full.
        mix: The number of independent stretches of the sorted order in a batch. Fewer give larger
            sub-batches; more give batches closer to independent draws.
        num_buckets: Cut the sorted order into this many buckets, which take turns. By default
            each window is a bucket of its own.
        shuffle_buckets: Whether the turns are in random order; by default as `shuffle_batches`.
    """

    def __init__(
        self,
        dataset: TraceDataset[TraceSource],
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
        shuffle_batches: bool = True,
        drop_last: bool = False,
        mix: int = DEFAULT_MIX,
        num_buckets: int | None = None,
        shuffle_buckets: bool | None = None,
    ) -> None:
        self._source = _require_source(dataset)
        self.rank, self.world_size = ranks.resolve(rank, world_size)
        self._seed = whole_number("seed", seed, minimum=0)
        self._options = Options(
            whole_number("batch_size", batch_size),
            whole_number("mix", mix),
            bool(drop_last),
            bool(shuffle_batches),
            None if num_buckets is None else whole_number("num_buckets", num_buckets),
            bool(shuffle_batches if shuffle_buckets is None else shuffle_buckets),
        )
        self._steps = order.count_epoch_steps(len(dataset), self.world_size, batch_size, drop_last)
        self._counters = [0, 0, 0]

    @property
    def sampler(self) -> Cursor:
        """Itself. Lightning looks here for `set_epoch`."""
        return self

    def __len__(self) -> int:
        """The steps of a whole epoch."""
        return self._steps

    def __iter__(self) -> Iterator[list[int]]:
        return self._follow(self._requests)

    def __repr__(self) -> str:
        rank = f", rank {self.rank} of {self.world_size}" if self.world_size > 1 else ""
        return f"<{type(self).__name__} of {self._steps:,} steps{rank}, epoch {self.epoch}>"

    @cached_property
    def _line(self) -> np.ndarray | None:
        return self._source.structure_order()

    @cached_property
    def _fingerprint(self) -> str:
        return self._source.fingerprint

    def _identity(self) -> dict[str, Any]:
        dataset = {"dataset": self._fingerprint, "num_traces": self._source.count}
        return {**dataset, "seed": self._seed, **asdict(self._options)}

    def _steps_from(self, position: Position) -> int:
        try:
            return self._plan(position)[0].steps if position.resizes else self._steps
        except ValueError:
            raise ValueError(
                f"too few traces are left in epoch {position.epoch} to give each of "
                f"{self.world_size} ranks the same number of batches; finish it on the earlier "
                f"world size, or leave them out with set_epoch({position.epoch + 1})"
            ) from None

    def _requests(self, position: Position) -> Iterator[list[int]]:
        plan, taken = self._plan(position)
        self._source.expect_reads()
        for places, edges in plan.chunks(self.rank, position.step):
            for gaps in reversed(taken):
                places = gaps.widen(places)
            yield from order.split(places if self._line is None else self._line[places], edges)

    def _plan(self, position: Position) -> tuple[EpochPlan, list[Gaps]]:
        """After each resize, what is left of the epoch is dealt afresh."""
        count, taken = self._source.count, list[Gaps]()
        # Unshuffled epochs are all alike, unless they must drop other traces or vary the buckets.
        varies = self._options.shuffle_batches or self._options.shuffle_buckets
        epoch = position.epoch if varies or self._options.drop_last else 0
        for world_size, steps in position.resizes:
            plan = EpochPlan(count, world_size, self._options, (self._seed, epoch, len(taken)))
            taken.append(plan.taken(steps))
            count -= taken[-1].size
        return EpochPlan(
            count, self.world_size, self._options, (self._seed, epoch, len(taken))
        ), taken


class TraceBatchSampler(DistributedTraceBatchSampler):
    """Batches for a single process: each trace once an epoch, in company that changes.

    The options are those of DistributedTraceBatchSampler. Unsorted data works too, but slower.
    """

    def __init__(
        self,
        dataset: TraceDataset[TraceSource],
        batch_size: int,
        *,
        seed: int = 0,
        shuffle_batches: bool = True,
        drop_last: bool = False,
        mix: int = DEFAULT_MIX,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            rank=0,
            world_size=1,
            seed=seed,
            shuffle_batches=shuffle_batches,
            drop_last=drop_last,
            mix=mix,
        )


def _require_source(dataset: Any) -> TraceSource:
    if not isinstance(dataset, TraceDataset):
        raise TypeError(
            f"expected an OfflineDataset, not a {type(dataset).__name__}; its split() and filter() "
            "give parts that samplers take, and sort_dataset merges several"
        )
    return source_of(dataset)
