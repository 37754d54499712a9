"""Traces simulated as they are asked for."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tracestore.arguments import whole_number
from tracestore.jobs.simulation import Simulation
from tracestore.loading.batch.batch import Batch
from tracestore.loading.batch.packed import number_by_digest
from tracestore.loading.dataset import checked_indices
from tracestore.loading.portable import Portable
from tracestore.loading.sampling.counters import SharedCounters
from tracestore.loading.source import TraceDataset
from tracestore.simulate.handlers import handler_for
from tracestore.simulate.seeding import fresh_seed
from tracestore.simulate.simulator import Simulator, warn_of_unknown_families
from tracestore.storage import checksummed_json
from tracestore.trace.trace import Trace


class SimulatedTraces:
    """The source of an OnlineDataset."""

    def __init__(self, simulator: Simulator, count: int, seed: int | None) -> None:
        self.model, self.count, self._seed = _Model(simulator), count, seed
        self.epoch = SharedCounters(1)
        self._told: set[str] = set()

    @property
    def fingerprint(self) -> str:
        return checksummed_json.digest([self.model.name, self._seed])

    def structure_order(self) -> None:
        return None

    def expect_reads(self) -> None:
        """Nothing can be fetched ahead."""

    def fetch(self, request: tuple[int, Sequence[int]]) -> Batch:
        """The batch of an epoch and some indices."""
        epoch, indices = request[0], checked_indices(request[1], self.count)
        if torch.utils.data.get_worker_info() is not None:
            self.model.simulator.check_parallel()
        seed = fresh_seed() if self._seed is None else self._seed
        numbers = [epoch * self.count + index for index in indices]
        simulation = Simulation(self.model.simulator, self.model.name, seed)
        [rows] = simulation.chunks(numbers, chunk_bytes=None)
        warn_of_unknown_families(rows.site_table.opaque_sites(), self._told)
        number_by_digest(rows.site_table)
        return Batch(rows, indices)


class _Model(Portable):
    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.name = simulator, simulator.describe()


class OnlineDataset(TraceDataset[SimulatedTraces]):
    """Runs the model for each trace, and gives the same batches as a stored dataset.

    Without a seed every read is a fresh run. With one, index i in epoch e is always the trace that
    `save_dataset` numbers `e * length + i` under that seed.
    """

    def __init__(
        self,
        model: Any,
        length: int,
        *,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        prior_inflation: bool = False,
        prune: bool = True,
    ) -> None:
        length = whole_number("length", length)
        seed = None if seed is None else whole_number("seed", seed, minimum=0)
        simulator = Simulator(model, args, kwargs or {}, handler_for(prior_inflation), prune)
        self._source = SimulatedTraces(simulator, length, seed)

    def __getitem__(self, index: int) -> Trace:
        return self.__getitems__([operator.index(index)]).traces[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return self._source.fetch((self._source.epoch.values[0], indices))

    def __iter__(self) -> Iterator[Trace]:
        return map(self.__getitem__, range(len(self)))

    def set_epoch(self, epoch: int) -> None:
        """Moves a seeded dataset on to other traces. `make_loader` does that by itself."""
        self._source.epoch.values[0] = whole_number("epoch", epoch, minimum=0)

    def __repr__(self) -> str:
        return f"<OnlineDataset of {len(self):,} traces from {self._source.model.name}>"
