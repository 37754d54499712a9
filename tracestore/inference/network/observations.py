"""Reads the observations of a batch into the tensors that the encoders take. It runs on the CPU."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

import tracestore as ts
from tracestore.inference.network import images, series
from tracestore.inference.network.addresses import UNKNOWN, AddressBook
from tracestore.inference.network.blueprint import IMAGE, OWN, VECTOR, Blueprint, Shape
from tracestore.inference.network.scaling import Scaling, averaged_down, fit_scaling, squash, varies
from tracestore.inference.network.series import Places, Values
from tracestore.inference.network.statistics import FittedStatistics

#: For a summary, the vectors are averaged down to at most this many numbers.
_SUMMARIZED = 1024
#: For a user's encoder, each element of a value gets its own scaling if there are at most this
#: many. Otherwise they share one.
_SCALED_APART = 256


class ScaledObservations(NamedTuple):
    """Holds the scaled observations of n traces.

    Attributes:
        vectors: The input of the vector encoder, [n, numbers]. It holds the values, then a flag for
            each observation that a trace may lack, and then the sorted copies.
        axes: The series and sets, with one entry for each axis.
        separate: For each image and each observation with a user's encoder, the traces that have it
            and the encoder's arguments.
        summary: Fixed statistics of all observations, [n, numbers], for a linear first guess.
        finite: For each trace, whether its observations are free of NaN and infinity.
    """

    vectors: Tensor
    axes: list[Places]
    separate: list[tuple[Tensor, list[Tensor]]]
    summary: Tensor
    finite: np.ndarray


class ObservationReader:
    """Converts the observations of a batch to `ScaledObservations`.

    Attributes:
        separate: The indices of the observations in `ScaledObservations.separate`.
    """

    def __init__(
        self, blueprint: Blueprint, book: AddressBook, statistics: FittedStatistics
    ) -> None:
        self._blueprint, self._book, self._statistics = blueprint, book, statistics
        self._observations = known = blueprint.observations
        self.separate = [n for n, each in enumerate(known) if each.encoder in (IMAGE, OWN)]
        self._is_vector = np.array([each.encoder == VECTOR for each in known])
        self._starts = np.cumsum([0, *[_size(each.shape) for each in known] * self._is_vector])
        spans = zip(known, map(slice, self._starts, self._starts[1:]))
        self._sorted = [span for each, span in spans if each.also_sorted]
        self._optional = np.flatnonzero(self._is_vector & [not each.required for each in known])
        self._masks = {book[a].id: torch.tensor(mask) for a, mask in blueprint.masks.items()}
        self._fitting: dict[tuple[int, ...], np.ndarray] = {}

    def __call__(self, batch: ts.Batch) -> ScaledObservations:
        count, finite = len(batch), np.ones(len(batch), bool)
        vectors = torch.full([count, self._starts[-1]], math.nan, dtype=torch.float64)
        absent = np.ones((count, len(self._observations)), np.float32)
        found: dict[int, list[Values]] = defaultdict(list)
        for numbers, group in self._groups(batch, finite):
            absent[group.rows, numbers] = 0
            if (own := self._is_vector[numbers]).any():
                rows, values = group.rows[own], _rows(group.values, own).reshape(own.sum(), -1)
                columns = self._starts[numbers[own], None] + np.arange(values.shape[1])
                vectors[rows[:, None], columns] = values.double()
            for number in np.flatnonzero(np.bincount(numbers[~own])).tolist():
                same = numbers == number
                found[number].append(Values(*(_rows(each, same) for each in group)))

        scaled = self._statistics.scaled("vectors", vectors) if vectors.numel() else vectors.float()
        flags = torch.from_numpy(absent[:, self._optional])
        axes = [
            series.read_axis(self._blueprint, number, found, count, self._statistics)
            for number in range(len(self._blueprint.axes))
        ]
        summaries, separate = [each.summary for each in axes], []
        for number in self.separate:
            parts, name = found[number], f"observation {number}"
            rows = torch.from_numpy(np.concatenate([np.arange(0), *(each.rows for each in parts)]))
            values = [each.values for each in parts]
            if self._observations[number].encoder == OWN:
                separate.append((rows, self._for_module(number, values, name)))
                continue
            shape = self._observations[number].shape
            grid, summary = images.read_images(values, shape, self._statistics, name)
            separate.append((rows, [grid]))
            zeros = summary.new_zeros(count, summary.shape[1])
            summaries.append(zeros.index_copy(0, rows, summary))
        pooled = averaged_down(scaled, _SUMMARIZED)
        summary = torch.cat([pooled, flags, self._standardized(summaries, count)], 1)
        ordered = [
            self._statistics.scaled(f"sorted from {span.start}", vectors[:, span].sort(1).values)
            for span in self._sorted
        ]
        return ScaledObservations(
            torch.cat([scaled, flags, *ordered], 1), axes, separate, summary, finite
        )

    def _groups(self, batch: ts.Batch, finite: np.ndarray) -> list[tuple[np.ndarray, Values]]:
        """Returns the known observations in groups of one shape, each with its indices in the
        blueprint. It sets `finite` to False for the traces that have a NaN or an infinity."""
        groups = []
        for family in batch.by_family(self._book, kind="observed"):  # type: ignore[arg-type]
            ids, values = family.address_ids.numpy(), as_real(family.values)
            _, numbers, repeats = self._book.look_up(ids)
            group = Values(family.rows.numpy(), family.order.numpy(), repeats, values)
            if not (known := numbers != UNKNOWN).any():
                continue
            self._require_shape(numbers[known], tuple(values.shape[1:]))
            masked = [(ids == entry, mask) for entry, mask in self._masks.items() if entry in ids]
            for own, mask in masked:
                values[own] = values[own].masked_fill(mask.view(values.shape[1:]), 0)
            if not values.sum().isfinite():  # The sum is quick, but it may have overflowed.
                spoiled = ~values.reshape(len(values), -1).isfinite().all(1).numpy()
                finite[group.rows[spoiled & known]] = False
            for own, mask in masked:
                values[own] = values[own].masked_fill(mask.view(values.shape[1:]), math.nan)
            groups.append((numbers[known], Values(*(_rows(each, known) for each in group))))
        return groups

    def _require_shape(self, numbers: np.ndarray, shape: tuple[int, ...]) -> None:
        if shape not in self._fitting:
            self._fitting[shape] = np.array([_fits(shape, o.shape) for o in self._observations])
        if not (fitting := self._fitting[shape][numbers]).all():
            observation = self._observations[numbers[fitting.argmin()]]
            message = (
                f"the observation {observation.label!r} has the shape {list(shape)}, but the "
                f"network was made for {shape_text(observation.shape)}"
            )
            if _fits(shape[1:], observation.shape) and shape:
                message += "; for many observations at once, call sample(..., batched=True)"
            if observation.encoder == VECTOR and len(shape) == len(observation.shape):
                message += "; for other lengths, make it with "
                message += f"encoders={{{observation.label!r}: 'series'}}"
            raise ValueError(message)

    def _standardized(self, summaries: list[Tensor], count: int) -> Tensor:
        """Joins and scales some summaries. A statistic that never varied in training, such as a
        fixed length, is set to zero."""
        if not summaries:
            return torch.zeros(count, 0, dtype=torch.float32)
        summary = torch.cat(summaries, 1)
        used = self._statistics.get("summary varies", lambda: varies(summary))
        return self._statistics.scaled("summary", summary) * used

    def _for_module(self, number: int, parts: list[Tensor], name: str) -> list[Tensor]:
        """Returns the arguments of a user's encoder: the values, and a mask if they are padded."""
        observation = self._observations[number]
        sides = [side or 1 for side in observation.shape]
        parts = parts or [torch.zeros(0, *sides)]
        longest = np.max([part.shape[1:] for part in parts], 0).astype(int).tolist()
        values = torch.cat([_padded(part, longest) for part in parts])
        mask = values.isfinite()
        if observation.integer:
            values = values.nan_to_num(0.0, 0.0, 0.0).long()
        else:
            small = len(sides) < 2 or _size(sides) <= _SCALED_APART
            apart = small and None not in observation.shape
            flat = values.reshape(-1, _size(sides) if apart else 1)
            table = self._statistics.get(name, lambda: fit_scaling(flat))
            values = squash(Scaling.from_table(table)(flat)).view(values.shape)
        if None in observation.shape:
            return [values, mask]
        return [values if sides else values[:, None]]


def as_real(values: Tensor) -> Tensor:
    """Returns values in float32 or float64. A complex number becomes a pair."""
    values = torch.view_as_real(values) if values.is_complex() else values
    if values.is_floating_point():
        return values if values.dtype is torch.float64 else values.float()
    return values.float() if values.dtype.itemsize <= 2 else values.double()


def shape_text(shape: Shape) -> str:
    return f"[{', '.join('any' if side is None else str(side) for side in shape)}]"


def _fits(shape: tuple[int, ...], expected: Shape) -> bool:
    return len(shape) == len(expected) and all(e in (None, s) for s, e in zip(shape, expected))


def _size(shape: Sequence[int | None]) -> int:
    return math.prod(side or 0 for side in shape)


def _rows(array: Any, mask: np.ndarray) -> Any:
    return array if mask.all() else array[mask]


def _padded(values: Tensor, sides: list[int]) -> Tensor:
    """Pads values, [n, ...], with NaN to the given sides."""
    padding = [n for side, own in zip(sides[::-1], values.shape[:0:-1]) for n in (0, side - own)]
    return F.pad(values, padding, value=math.nan) if any(padding) else values
