"""Holds the network's memory of the earlier choices in runs that are under way."""

from __future__ import annotations

import numpy as np

from tracestore.inference.network.slots import LAGS

Rows = slice | np.ndarray


class History:
    """Holds the memory of some runs, with one row of each array for each run. Training computes the
    same values with running sums.

    Attributes:
        sets: Which set of observations each run is given. Each set has equally many runs in a row.
        sums, counts: The sum and the number of the messages from slots that occur once, and from
            those that repeat: [runs, 2, message] and [runs, 2].
        last, lags: The latest message, and the latest residuals, oldest first.
        made, marks: For each axis, how many places the run has observed, and how many elements it
            had drawn at the last of them.
    """

    def __init__(self, runs: int, message_size: int, axes: int, sets: int) -> None:
        self.sets = np.arange(runs) // (runs // sets)
        # NumPy and torch are slow along short rows, so the arrays are contiguous along the runs.
        self.sums = np.zeros((runs, 2, message_size), np.float32, order="F")
        self.counts = np.zeros((runs, 2), np.float32, order="F")
        self.last = np.zeros((runs, message_size), np.float32, order="F")
        self.lags = np.zeros((runs, LAGS), np.float32, order="F")
        self.made, self.marks = np.zeros((2, axes, runs), np.int64).mT
        self._repeats: dict[int, np.ndarray] = {}

    def repeats(self, slot: int) -> np.ndarray:
        """Returns [runs, 2]: the number and the sum of the scaled values of a slot so far."""
        if slot not in self._repeats:
            self._repeats[slot] = np.zeros((len(self.last), 2), order="F")
        return self._repeats[slot]

    def observe(self, rows: Rows, axis: int, places: int) -> None:
        self.made[rows, axis] += places
        self.marks[rows, axis] = self.counts[rows].sum(1)

    def add(
        self, rows: Rows, shared: bool, total: np.ndarray, last: np.ndarray, residuals: np.ndarray
    ) -> None:
        """Takes in k elements of each of some runs: the sum of their messages and the last one,
        each [runs, message], and their residuals, [runs, k]."""
        self.sums[rows, int(shared)] += total
        self.counts[rows, int(shared)] += residuals.shape[1]
        self.last[rows] = last
        new = min(residuals.shape[1], LAGS)
        self.lags[rows, :-new] = self.lags[rows, new:]
        self.lags[rows, -new:] = residuals[:, -new:]
