"""A dataset whose traces are simulated when they are read."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from tracestore.arguments import whole_number
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.model_checks.hidden_state import guard_restarts, refuse_hidden_state
from tracestore.jobs.simulation import Simulation
from tracestore.loading.batch.batch import Batch
from tracestore.loading.dataset import checked_indices
from tracestore.loading.portable import Portable
from tracestore.loading.repeat_check import RepeatCheck
from tracestore.loading.sampling.counters import SharedCounters
from tracestore.loading.source import TraceDataset
from tracestore.simulate.model.code import may_draw_with_fixed_seed
from tracestore.simulate.randomness.seeding import fresh_seed
from tracestore.simulate.runner import ModelRunner, warn_of_unknown_families
from tracestore.simulate.values.proposals import handler_for
from tracestore.storage import checksummed_json
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows, unite
from tracestore.storage.manifest.records import origin_of
from tracestore.trace.trace import Trace

_KEPT_BYTES = 128 << 20


class SimulatedTraces:
    """Runs the model of an OnlineDataset, and gives loaders and samplers its batches."""

    def __init__(
        self, simulator: ModelRunner, count: int, seed: int | None, vectorize: int | None
    ) -> None:
        self.model, self.count, self._seed = _Model(simulator), count, seed
        self.epoch = SharedCounters(1)
        self._vectorize, self._warned_families = vectorize, set[str]()
        self._calls: dict[int, Rows] = {}
        self._can_be_shared = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_calls": {}}

    @property
    def fingerprint(self) -> str:
        """A digest of what decides the traces, which a loader's saved state must match."""
        identity = [self.model.simulator.call.private, self._seed]
        if self._vectorize:
            identity.append(self._vectorize)
        return checksummed_json.digest(identity)

    @property
    def origin(self) -> int | None:
        """The number with which the ids of its traces begin, or None if it has no seed."""
        call = self.model.simulator.call
        return None if self._seed is None else origin_of(self._seed, call.private)

    def id_of(self, number: int) -> bytes:
        """Makes one trace of the seed, and returns its id as it is stored."""
        return bytes(self._simulate([number], self._vectorize).data(columns.IDENTITY))

    def reseeded(self, count: int, seed: int) -> SimulatedTraces:
        """Returns the first `count` runs of the same model under another seed."""
        vectorize = self._vectorize and min(self._vectorize, count)
        return SimulatedTraces(self.model.simulator, count, seed, vectorize)

    def structure_order(self) -> None:
        """Returns None, since a trace's structure isn't known before it is simulated."""
        return None

    def expect_reads(self) -> None:
        """Does nothing, since there are no files to fetch ahead."""

    def check_shared(self) -> None:
        """Raises if workers or ranks that each run the model would repeat one another's draws."""
        if not self._can_be_shared:
            simulation = Simulation(self.model.simulator, 0, vectorize=self._vectorize)
            refuse_hidden_state(simulation, Engine(), self.count)
            self._can_be_shared = True

    def fetch(self, request: tuple[int, Sequence[int]]) -> Batch:
        """Returns the batch for a pair of an epoch and some indices."""
        epoch, indices = request[0], checked_indices(request[1], self.count)
        if torch.utils.data.get_worker_info() is not None:
            self.model.simulator.check_parallel()
            self.check_shared()
        numbers = [epoch * self.count + index for index in indices]
        if not self._vectorize or not numbers:
            rows = self._simulate(numbers, None)
        elif self._seed is None:  # Any fresh traces will do.
            rows = self._simulate(range(len(numbers)), min(self._vectorize, len(numbers)))
        else:
            rows = self._from_calls(numbers, self._vectorize)
        warn_of_unknown_families(rows.site_table.opaque_sites(), self._warned_families)
        return Batch(rows, indices)

    def _simulate(self, numbers: Sequence[int], vectorize: int | None) -> Rows:
        seed = fresh_seed() if self._seed is None else self._seed
        simulation = Simulation(self.model.simulator, seed, vectorize=vectorize)
        guard_restarts(simulation)
        [rows] = simulation.chunks(numbers, chunk_bytes=None)
        self.model.repeats.add(rows)
        return rows

    def _from_calls(self, numbers: list[int], size: int) -> Rows:
        """Returns seeded traces of a vectorized model. Each is a row of one particular call, so the
        latest calls are cached."""
        parts = []
        for call, own in groupby(numbers, lambda number: number // size):
            if (rows := self._calls.get(call)) is None:
                rows = self._simulate(range(call * size, (call + 1) * size), size)
                if len(self._calls) * int(rows.row_bytes().sum()) > _KEPT_BYTES:
                    del self._calls[next(iter(self._calls))]
                self._calls[call] = rows
            places = np.array(list(own)) % size
            first = int(places.min())
            parts.append(rows.cut(first, int(places.max()) + 1).take(places - first))
        return unite(parts)


class _Model(Portable):
    """A model that can be sent to a loader's workers, with the check for its repeated draws."""

    def __init__(self, simulator: ModelRunner) -> None:
        self.simulator, self.name = simulator, simulator.call.public
        self.repeats = RepeatCheck(partial(may_draw_with_fixed_seed, simulator.roots))


class OnlineDataset(TraceDataset[SimulatedTraces]):
    """Runs a model for each trace that is read, and gives the same batches as a stored dataset.

    Without a seed, every read is a fresh run. With one, index i in epoch e is always the trace that
    `save_dataset` numbers `e * length + i` under that seed.

    Args:
        model: A function that calls `sample` and `observe`, a Pyro model, a `pyprob.Model` or a
            `ppx.Simulator`.
        length: The number of traces in an epoch.
        args, kwargs: The arguments of the model.
        seed: Decides the traces, whatever the workers and the order of reading.
        vectorize: If given, each call `model(n, *args, **kwargs)` makes up to this many traces.
            Every value and distribution then has the shape [n, ...].
        prior_inflation: Whether to draw controlled Normal and Categorical choices from wider
            distributions, and weight the traces to correct for it.
        proposal: A dict of distributions by address, or `network.proposal(observed)`, from which
            controlled choices are drawn. The traces are weighted to correct for it.
        prune: If false, the traces also keep uncontrolled choices, the distributions of
            observations, log-probabilities and the model's result.

    Example:
        >>> import tracestore as ts
        >>> from torch.distributions import Normal
        >>> def model():
        ...     ts.observe("y", Normal(ts.sample("x", Normal(0.0, 1.0)), 1.0))
        >>> dataset = ts.OnlineDataset(model, 100, seed=0)
        >>> dataset[7].id == ts.save_dataset(model, "runs", 10, seed=0)[7].id
        True
    """

    def __init__(
        self,
        model: Any,
        length: int,
        *,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
        seed: int | None = None,
        vectorize: int | None = None,
        prior_inflation: bool = False,
        proposal: Any = None,
        prune: bool = True,
    ) -> None:
        length = whole_number("length", length)
        seed = None if seed is None else whole_number("seed", seed, minimum=0)
        vectorize = None if vectorize is None else whole_number("vectorize", vectorize)
        handler = handler_for(prior_inflation, proposal)
        simulator = ModelRunner(model, args, kwargs or {}, handler, prune)
        self._source = SimulatedTraces(simulator, length, seed, vectorize)

    def __getitem__(self, index: int) -> Trace:
        """Runs the model, and returns the trace at an index of the current epoch."""
        return self.__getitems__([operator.index(index)]).traces[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        """Runs the model, and returns the traces at some indices as a batch."""
        # The package's samplers send their epoch along with the indices.
        epoch = getattr(indices, "epoch", self._source.epoch.values[0])
        return self._source.fetch((epoch, indices))

    def __iter__(self) -> Iterator[Trace]:
        return map(self.__getitem__, range(len(self)))

    def set_epoch(self, epoch: int) -> None:
        """Selects the epoch, so that a seeded dataset gives other traces.

        A loader from `make_loader` does this by itself.

        Args:
            epoch: The epoch's number, from 0.
        """
        self._source.epoch.values[0] = whole_number("epoch", epoch, minimum=0)

    def __repr__(self) -> str:
        return f"<OnlineDataset of {len(self):,} traces from {self._source.model.name}>"


def reseeded(dataset: OnlineDataset, length: int, seed: int) -> OnlineDataset:
    """Returns an online dataset of the same model and options, with another length and seed."""
    other = copy.copy(dataset)
    other._source = dataset._source.reseeded(length, seed)
    return other
