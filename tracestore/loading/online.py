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
from tracestore.simulate.seeding import fresh_seed
from tracestore.simulate.simulator import Simulator, warn_of_unknown_families
from tracestore.storage import checksummed_json
from tracestore.trace.trace import Trace


class _Model(Portable):
    def __init__(self, simulator: Simulator) -> None:
        self.simulator, self.name = simulator, simulator.describe()


class OnlineDataset(torch.utils.data.Dataset[Trace]):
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
        self._count = whole_number("length", length)
        self._seed = None if seed is None else whole_number("seed", seed, minimum=0)
        self._model = _Model(Simulator(model, args, kwargs or {}, prior_inflation, prune))
        self._epoch = SharedCounters(1)
        self._told: set[str] = set()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Trace:
        return self.__getitems__([operator.index(index)]).traces[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        return self._fetch((self._epoch.values[0], indices))

    def __iter__(self) -> Iterator[Trace]:
        return map(self.__getitem__, range(self._count))

    def set_epoch(self, epoch: int) -> None:
        """Moves a seeded dataset on to other traces. `make_loader` does that by itself."""
        self._epoch.values[0] = whole_number("epoch", epoch, minimum=0)

    def __repr__(self) -> str:
        return f"<OnlineDataset of {self._count:,} traces from {self._model.name}>"

    @property
    def _fingerprint(self) -> str:
        return checksummed_json.digest([self._model.name, self._seed])

    def _structure_order(self) -> None:
        return None

    def _expect_reads(self) -> None:
        """Nothing can be fetched ahead."""

    def _fetch(self, request: tuple[int, Sequence[int]]) -> Batch:
        epoch, indices = request[0], checked_indices(request[1], self._count)
        if torch.utils.data.get_worker_info() is not None:
            self._model.simulator.check_parallel()
        seed = fresh_seed() if self._seed is None else self._seed
        numbers = [epoch * self._count + index for index in indices]
        simulation = Simulation(self._model.simulator, self._model.name, seed)
        [rows] = simulation.chunks(numbers, chunk_bytes=None)
        warn_of_unknown_families(rows.site_table.opaque_sites(), self._told)
        number_by_digest(rows.site_table)
        return Batch(rows, indices)
