"""How a stream and its copies in a DataLoader's workers agree on each pass.

A DataLoader calls nothing of an iterable dataset in the training process. So the stream notes
where it stands when workers are forked or it is pickled for them, and they all begin there. Each
worker reports its progress in shared memory, from which the stream learns how far the pass came,
and persistent workers learn where the next begins.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tracestore.loading.sampling.callers import Consumer
from tracestore.loading.sampling.counters import SharedCounters
from tracestore.loading.sampling.passes import Pass, Position
from tracestore.loading.sampling.ranks import Ranks

_MOST_WORKERS, _PATIENCE_SECONDS = 512, 60
_POSITION = ("epoch", "step", "version", "mix", "unread", "rank", "world_size")
#: A report on a pass. `run` tells one set of workers from another, and `number` counts its passes.
#: `asked` counts a worker's steps, and `restored` those that a loaded state says it had made.
_PROGRESS = ("looks", "asked", "restored", "finished", "closed", "workers", "ahead", "direct")
_REPORT = np.dtype([(name, np.int64) for name in (*_POSITION, *_PROGRESS, "run", "number", "time")])


class Reports:
    """The shared memory through which a stream and its workers report to each other.

    It holds the training process's ranks and latest pass, and two rows for each worker. A worker
    uses its rows in turn, so that a report lasts until all workers have begun the next pass.
    """

    def __init__(self, start: Pass, ranks: Ranks) -> None:
        self._shared = SharedCounters(2 + (1 + 2 * _MOST_WORKERS) * _REPORT.itemsize // 8)
        self.owner, self._start, self._ranks = os.getpid(), start, ranks
        self._run = self._ahead = self._direct = self._number = 0
        #: The attributes of the DataLoader iterators that count their loop's batches, by run.
        self._iterators: dict[int, dict[str, Any]] = {}
        self._iterator_id = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterators": {}}

    @property
    def _rows(self) -> np.ndarray:
        return np.asarray(self._shared.values)[2:].view(_REPORT)

    def _write(self, place: int, row: np.ndarray, now: int) -> None:
        """Writes a row. Its time is zero meanwhile, so that no reader takes half of it."""
        rows = self._rows
        rows["time"][place] = 0
        rows[place] = row
        rows["time"][place] = now

    def _snapshot(self) -> np.ndarray:
        """Returns a copy of the rows, in which any that were being written have the time zero."""
        times = self._rows["time"]
        before = times.copy()
        rows = np.array(self._shared.values)[2:].view(_REPORT)
        rows["time"] = np.where(times == before, before, 0)
        return rows

    # In the training process.

    def prepare(self, consumer: Consumer, start: Pass, ranks: Ranks, direct: bool) -> None:
        """Notes where a DataLoader's new workers begin.

        Args:
            direct: Whether each of the DataLoader's batches is one step of the stream.
        """
        # This is called for each worker. The list of workers tells whether it is the first.
        if consumer.attributes.get("_workers") and id(consumer.attributes) == self._iterator_id:
            return
        self._iterator_id, self._run = id(consumer.attributes), time.monotonic_ns()
        self._start, self._ranks = replace(start), ranks
        self._ahead, self._direct = consumer.ahead, direct and consumer.in_step
        self.tell_ranks(ranks)
        if self._direct:
            rows = self._rows[1:]
            runs = set(rows["run"].tolist())
            self._iterators = {run: each for run, each in self._iterators.items() if run in runs}
            self._iterators[self._run] = consumer.attributes

    def tell_ranks(self, ranks: Ranks) -> None:
        """Passes the ranks on to persistent workers, which may be older than the process group."""
        if not ranks.doubt:
            self._shared.values[0], self._shared.values[1] = ranks.rank, ranks.world_size

    def tell(self, latest: Pass) -> None:
        """Passes on the training process's latest pass, which overrides what workers have
        reported."""
        row = _row_for(latest)
        row["asked"] = latest.taken
        self._write(0, row, time.monotonic_ns())

    def newer(self, steps: Callable[[Position], int]) -> tuple[Pass, bool] | None:
        """Returns the workers' latest pass and whether it ran to its end, or None if the training
        process has overridden it."""
        rows = self._snapshot()
        newest = int(rows["time"].argmax())
        return self._combined(rows, newest, steps) if newest else None

    # In a worker.

    def ranks(self) -> Ranks:
        """Returns the ranks of the training process."""
        rank, world_size = self._shared.values[:2]
        return Ranks(rank, world_size) if world_size else self._ranks

    def previous(self, steps: Callable[[Position], int]) -> tuple[Pass, bool]:
        """Returns the pass before the one that this worker begins, and whether it ran to its
        end."""
        if not self._number:
            return self._start, False
        rows, worker = self._rows, torch.utils.data.get_worker_info()
        assert worker is not None
        earlier = rows[1 + (self._number - 1) % 2 :: 2][: worker.num_workers]
        earlier["closed"][worker.id] = True
        # Other workers may still be reading ahead for that pass. The DataLoader waits for them too.
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._direct and time.monotonic() < deadline:
            closed = (earlier["run"] == self._run) & (earlier["number"] == self._number - 1)
            closed &= earlier["closed"] > 0
            if closed.all() or (earlier["run"] > self._run).any():
                break
            time.sleep(0.0005)
        rows = self._snapshot()
        rows["time"][(rows["run"] == self._run) & (rows["number"] == self._number)] = 0
        if newest := int(rows["time"].argmax()):
            return self._combined(rows, newest, steps)
        told = _pass_in(rows[0])
        told.taken = int(rows[0]["asked"])
        return told, False

    def begin(self, this: Pass) -> Any:
        """Reports a new pass of this worker, and returns the row in which to count its steps."""
        worker = torch.utils.data.get_worker_info()
        assert worker is not None
        row, place = _row_for(this), 1 + 2 * worker.id + self._number % 2
        row["run"], row["number"], row["workers"] = self._run, self._number, worker.num_workers
        row["ahead"], row["direct"] = self._ahead, self._direct
        # A worker may start late, and must not override what the training process chose since.
        self._write(place, row, time.monotonic_ns() if self._number else self._run or 1)
        self._number += 1
        return self._rows[place]

    def _combined(
        self, rows: np.ndarray, newest: int, steps: Callable[[Position], int]
    ) -> tuple[Pass, bool]:
        """Returns the pass of the newest row, from the reports of all its workers, and whether it
        ran to its end."""
        top, rows = rows[newest], rows[1:]
        same = (rows["run"] == top["run"]) & (rows["number"] == top["number"]) & (rows["time"] > 0)
        rows = rows[same]
        asked, finished = int(rows["asked"].sum()), int(rows["finished"].sum())
        this = _pass_in(top, restored := int(rows["restored"].sum()))
        left = steps(this.position) - this.position.step
        iterator = self._iterators.get(int(top["run"])) if self.owner == os.getpid() else None
        if iterator is not None and "_num_yielded" in iterator:
            this.taken = max(iterator["_num_yielded"] - restored, 0)
            return this, this.taken >= left
        # A DataLoader asks for one more step as it hands over each, until a worker has finished.
        this.taken = max(asked - int(top["ahead"]), min(asked, 1))
        this.is_exact = bool(top["direct"]) and not finished
        return this, finished == top["workers"]


def _row_for(this: Pass) -> np.ndarray:
    row = np.zeros((), _REPORT)
    for name in _POSITION:
        row[name] = getattr(this.position, name)
    row["looks"] = this.looks
    return row


def _pass_in(row: Any, restored: int = 0) -> Pass:
    fields: dict[str, Any] = {name: int(row[name]) for name in _POSITION}
    position = Position(**{**fields, "step": fields["step"] + restored})
    return Pass(position, position, int(row["looks"]))
