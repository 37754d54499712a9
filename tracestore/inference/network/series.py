"""Lays the observations on one axis out place by place, and describes each place and each trace.

The places of all traces are packed into one tensor, trace after trace, so nothing is padded.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tracestore.inference.network.blueprint import Axis, Blueprint, Observation
from tracestore.inference.network.statistics import FittedStatistics
from tracestore.lazy import cached_property

#: A summary has the correlations of this many channels, with one another and at these lags.
_CORRELATED, _LAGS = 6, (1, 2, 3, 5, 8)
#: A profile is a series that is averaged down to about this many numbers.
_PROFILE = 128
#: This many of the first places have a row of their own in `_place_statistics`.
_DESCRIBED = 4096
_FARTHEST_PLACE = 1_000_000
#: Statistics are computed on about `_PIECE` numbers at a time. Values that average more than
#: `_LONG` places are copied one by one.
_PIECE, _LONG = 1 << 19, 2048
#: How many scaled numbers a choice's window holds, and over how many places at most.
WINDOW, _WINDOW_PLACES = 48, 24


class Values(NamedTuple):
    """Holds some observed values of one shape.

    Attributes:
        rows: The trace of each value.
        order: The index of each value among all variables of the batch.
        repeats: A number that orders the repeats of one observation.
    """

    rows: np.ndarray
    order: np.ndarray
    repeats: np.ndarray
    values: Tensor


class _Stretch:
    """Holds the scaled places of some consecutive traces, [places, channels].

    Their statistics take many times as much memory, so each is computed only on demand.

    Attributes:
        rows, numbers: For each place, its trace and its number within that trace.
    """

    def __init__(self, values: Tensor, lengths: np.ndarray) -> None:
        self.values, self.lengths = values, lengths
        self.sizes = torch.from_numpy(lengths).float()[:, None]

    def pieces(self) -> Iterator[_Stretch]:
        """Yields the same traces in stretches of a bounded size, or of a single trace."""
        if self.values.numel() <= _PIECE:
            yield self
            return
        labels = self.lengths.cumsum() * self.values.shape[1] // _PIECE
        groups = np.split(self.lengths, np.flatnonzero(np.diff(labels)) + 1)
        yield from map(_Stretch, self.values.split([int(g.sum()) for g in groups]), groups)

    @cached_property
    def rows(self) -> Tensor:
        return torch.from_numpy(np.arange(len(self.lengths)).repeat(self.lengths))

    @cached_property
    def numbers(self) -> Tensor:
        starts = torch.from_numpy(self.lengths.cumsum() - self.lengths)
        return torch.arange(len(self.rows)) - starts[self.rows]

    @cached_property
    def centre(self) -> Tensor:
        return self.mean(self.values)

    @cached_property
    def centred(self) -> Tensor:
        return self.values - self.centre[self.rows]

    @cached_property
    def spread(self) -> Tensor:
        return (self.mean(self.centred.square()) + 1e-8).sqrt()

    @cached_property
    def standard(self) -> Tensor:
        return self.centred / self.spread[self.rows]

    def mean(self, numbers: Tensor) -> Tensor:
        """Returns each trace's mean of some numbers, [places, k]."""
        sums = numbers.new_zeros(len(self.lengths), numbers.shape[1])
        return sums.index_add(0, self.rows, numbers) / self.sizes.clamp(min=1)


class Places(_Stretch):
    """Holds the places on one axis, for n traces.

    Attributes:
        summary: Fixed statistics of each trace, [n, numbers], not yet scaled.
        made_at, made_rows: The `order` of each value of the axis's first observation, ascending,
            and its trace.
        made: The number of places before each of those values, counted over all traces. A last
            entry holds the total.
    """

    def __init__(
        self, axis: Axis, runs: list[SeriesValues], statistics: FittedStatistics, name: str
    ) -> None:
        lengths = np.max([run.lengths for run in runs], 0)
        super().__init__(statistics.scaled(name, packed(runs, lengths)), lengths)
        self.summary = torch.cat([_summary(axis, each) for each in self.pieces()])
        self._place_statistics = None
        if axis.ordered:
            self._place_statistics = statistics.get(
                f"{name} places", lambda: _place_statistics(axis, self)
            )
        self._loops = [
            run
            for n, run in enumerate(runs)
            if run.by_number or (run.observation.counters and not n)
        ]
        lead, order = runs[0], np.argsort(runs[0].order)
        self.made_at, self.made_rows = lead.order[order], lead.rows[order]
        self.made = np.concatenate([[0], lead.sizes[order].cumsum()])

    @cached_property
    def features(self) -> Tensor:
        """Returns the encoder's input, [places, features]: the values at each place, and its
        position in the series and in the loop that made it."""
        features, numbers = [self.values, self.standard], self.numbers
        if (table := self._place_statistics) is not None:
            ends = torch.stack([numbers, self.sizes[self.rows, 0] - 1 - numbers], 1)
            features += [(-ends).exp(), (-ends / 6).exp(), table[numbers.clamp(max=len(table) - 1)]]
        starts = self.lengths.cumsum() - self.lengths
        return torch.cat(
            [*features, *(run.statements(self.values, starts) for run in self._loops)], 1
        )

    def packed_index(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Returns the packed indices of some places of some traces. A place beyond the end of its
        trace gets the index after the last of all places."""
        starts = self.lengths.cumsum() - self.lengths
        return np.where(places < self.lengths[rows], starts[rows] + places, len(self.values))

    def made_before(self, made: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns how many places some traces had observed after so many entries of `made_at`."""
        return self.made[made] - self.made[self.made_rows.searchsorted(rows)]

    def windows(self, places: np.ndarray, ordered: bool) -> Tensor:
        """Returns the values around some packed indices, [n, WINDOW]. Most of a window lies ahead,
        since a run makes its choices in order, and later observations have the most to add."""
        values = self.values[:, :WINDOW]
        count = min(WINDOW // values.shape[1], _WINDOW_PLACES) if ordered else 1
        # With zeros between the traces, each window is one stretch of memory.
        spaced = torch.arange(len(values)) + (self.rows + 1) * count
        padded = values.new_zeros(len(values) + (len(self.lengths) + 1) * count, values.shape[1])
        padded = padded.index_copy(0, spaced, values)
        starts = F.pad(spaced - count // 6, (0, 1))[places]
        size = count * values.shape[1]
        windows = padded.flatten().unfold(0, size, values.shape[1]).index_select(0, starts)
        return F.pad(windows, (0, WINDOW - size)) if size < WINDOW else windows


def channels_of(observation: Observation) -> int:
    """Returns how many numbers an observation has at each place."""
    if observation.along == -1:
        return 1
    return math.prod(s or 0 for d, s in enumerate(observation.shape) if d != observation.along)


def as_places(values: Tensor, along: int | None) -> Tensor:
    """Returns values, [n, ...], as [n, places, channels]."""
    if along is None or along == -1:
        flat = values.reshape(len(values), math.prod(values.shape[1:]))
        return flat[:, None] if along is None else flat[..., None]
    values = values.movedim(along + 1, 1)
    return values.reshape(*values.shape[:2], math.prod(values.shape[2:]))


def read_axis(
    blueprint: Blueprint,
    number: int,
    found: Mapping[int, list[Values]],
    count: int,
    statistics: FittedStatistics,
) -> Places:
    """Reads one axis of `count` traces, from the values that were found for each observation."""
    axis = blueprint.axes[number]
    runs = [
        SeriesValues(blueprint.observations[n], found.get(n, []), count) for n in axis.observations
    ]
    return Places(axis, runs, statistics, f"axis {number}")


def packed(runs: list[SeriesValues], lengths: np.ndarray) -> Tensor:
    """Returns the places of some observations side by side, [places, channels], with NaN where one
    has fewer than its trace's length."""
    channels = [run.channels for run in runs]
    values = torch.full([int(lengths.sum()), sum(channels)], math.nan, dtype=torch.float64)
    for run, columns in zip(runs, values.split(channels, 1)):
        run.fill(columns, lengths.cumsum() - lengths)
    return values


class SeriesValues:
    """Holds the values of one observation, laid out as consecutive places in each trace.

    Attributes:
        rows, order, sizes, firsts: For each value, its trace, its order among the batch's
            variables, its number of places, and the index of its first place within its trace.
        gaps: For each value, by how much its repeat's number has risen since the one before.
    """

    def __init__(self, observation: Observation, parts: list[Values], count: int) -> None:
        self.observation, self.channels = observation, channels_of(observation)
        self.by_number = bool(observation.places)
        self._parts = [as_places(part.values, observation.along) for part in parts]
        none = np.arange(0)
        self.rows = np.concatenate([none, *(part.rows for part in parts)])
        self.order = np.concatenate([none, *(part.order for part in parts)])
        self.sizes = np.concatenate([none, *([p.shape[1]] * len(p) for p in self._parts)])
        repeats = np.concatenate([none, *(part.repeats for part in parts)])
        self.lengths = np.bincount(self.rows, self.sizes, count).astype(np.int64)
        ranked = np.lexsort([repeats, self.rows])
        self.firsts = np.empty_like(self.sizes)
        self.gaps = repeats.astype(float)
        self.firsts[ranked] = self.sizes[ranked].cumsum() - self.sizes[ranked]
        self.firsts -= (self.lengths.cumsum() - self.lengths)[self.rows]
        if self.by_number:
            self.firsts = (repeats - 1).clip(0, _FARTHEST_PLACE).astype(np.int64)
            self.lengths[:] = observation.places
            np.maximum.at(self.lengths, self.rows, self.firsts + 1)
        self.gaps[ranked[1:]] -= repeats[ranked[:-1]] * (np.diff(self.rows[ranked]) == 0)

    def fill(self, columns: Tensor, starts: np.ndarray) -> None:
        """Writes the values into `columns`, [places, channels]. `starts` holds the packed index of
        each trace's first place."""
        if self.sizes.sum() > _LONG * len(self.sizes):  # An index would be larger than the values.
            values = (value for part in self._parts for value in part)
            for first, value in zip((starts[self.rows] + self.firsts).tolist(), values):
                columns[first : first + len(value)] = value
        elif self._parts:
            columns[self._places(starts)] = torch.cat(
                [p.flatten(0, 1).double() for p in self._parts]
            )

    def statements(self, values: Tensor, starts: np.ndarray) -> Tensor:
        """Returns features of the `observe` statement that made each place, [places, features].

        They say whether there was such a statement, and how many repeats its address skipped. If a
        statement makes several places, they also hold their number and their mean.
        """
        places, sizes = self._places(starts), torch.from_numpy(self.sizes)
        gaps = torch.from_numpy(self.gaps.clip(1, 1000)).float()
        described = torch.stack([torch.ones_like(gaps), gaps.log(), (1 - gaps).exp()], 1)
        owners = torch.arange(len(sizes)).repeat_interleave(sizes)
        if self.observation.along is not None:
            sums = values.new_zeros(len(sizes), values.shape[1])
            sums = sums.index_add(0, owners, values[places])
            counts = sizes.float().clamp(min=1)[:, None]
            described = torch.cat([described, counts.rsqrt(), sums / counts], 1)
        zeros = values.new_zeros(len(values), described.shape[1])
        return zeros.index_copy(0, places, described[owners])

    def _places(self, starts: np.ndarray) -> Tensor:
        """Returns where the places of all values are among the packed ones."""
        shifts = starts[self.rows] + self.firsts - (self.sizes.cumsum() - self.sizes)
        return torch.from_numpy(shifts.repeat(self.sizes) + np.arange(self.sizes.sum()))


def _summary(axis: Axis, traces: _Stretch) -> Tensor:
    """Returns fixed statistics of each trace's places, such as means, spreads and correlations."""
    few, numbers = traces.standard[:, :_CORRELATED], traces.numbers
    first, second = torch.triu_indices(few.shape[1], few.shape[1], 1)
    correlations = traces.mean(few[:, first] * few[:, second])
    summary = [traces.sizes.log1p(), traces.centre, traces.spread.log(), correlations]
    if axis.ordered:
        lagged = [few * few.roll(lag, 0) * (numbers >= lag)[:, None] for lag in _LAGS]
        profile = _profile(axis, traces.values, traces.rows, numbers, len(traces.lengths))
        summary += [traces.mean(torch.cat(lagged, 1)), profile]
    return torch.cat(summary, 1)


def _profile(axis: Axis, values: Tensor, rows: Tensor, index: Tensor, count: int) -> Tensor:
    """Averages a series into a fixed number of cells, which cover the lengths seen in training."""
    cells = max(_PROFILE // min(values.shape[1], 4), 1)
    values = values[:, : 4 * _PROFILE // cells]
    span = max(axis.longest, cells)
    cell = rows * (cells + 1) + (index * cells // span).clamp(max=cells)
    sums = values.new_zeros(count * (cells + 1), values.shape[1]).index_add(0, cell, values)
    return sums.view(count, cells + 1, -1)[:, :cells].flatten(1) * (cells / span)


def _place_statistics(axis: Axis, places: _Stretch) -> Tensor:
    """Returns how each place's mean and spread over the dataset differ from those of all places.

    That lets shared weights recognize, say, a group that is always measured less precisely. The
    last row serves all later places.
    """
    described = min(axis.longest, _DESCRIBED)
    sums = places.values.new_zeros(described + 1, 3)
    for each in places.pieces():
        mean, square = each.centred.mean(1), each.centred.square().mean(1)
        moments = torch.stack([mean, square, torch.ones_like(mean)], 1)
        sums += torch.zeros_like(sums).index_add(0, each.numbers.clamp(max=described), moments)
    counts = sums[:, 2:]
    overall = (sums[:, 1].sum() / counts.sum()).nan_to_num() + 1e-12
    mean, square = (sums[:, :2] / counts.clamp(min=1)).unbind(1)
    table = torch.stack([mean / overall.sqrt(), (square / overall + 1e-4).log()], 1)
    table[-1] = 0
    return table * (counts / (counts + 100))
