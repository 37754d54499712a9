"""Chooses an encoder for each observation, and puts observations of equal lengths on one axis."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from tracestore.inference.network.addresses import repeat_of
from tracestore.inference.network.blueprint import (
    IMAGE,
    OWN,
    SERIES,
    SET,
    VECTOR,
    Axis,
    Observation,
    Shape,
)
from tracestore.inference.network.observations import as_real
from tracestore.inference.network.scaling import apply_scaling, fit_scaling
from tracestore.inference.network.series import SeriesValues, packed
from tracestore.inference.survey import dependence
from tracestore.inference.survey.sample import (
    SampledVariables,
    common_shape,
    counters_of,
    grouped,
    is_whole,
)
from tracestore.messages import quoted

#: Up to this many numbered names, such as `x_1` and `x_2`, are separate variables and not a loop.
FEW_REPEATS = 8
#: A value of a fixed shape with up to this many numbers gets the vector encoder.
_SHORT_VECTOR = 32
#: A value in a loop takes a single place if it has at most this many numbers.
_WIDEST_PLACE = 256
#: An image has more numbers than this.
_SMALLEST_IMAGE = 256
#: The two longest sides of an image have at least this length, and at most this ratio.
_SHORTEST_SIDE, _MOST_OBLONG = 8, 8
#: The tests of dependence use up to this many traces, with about this many places in all at most.
_TESTED_TRACES, _TESTED_PLACES = 2000, 250_000
#: A placeholder for the series or set encoder, until a test of the axis decides between them.
_UNDECIDED = "rows"


@dataclass(frozen=True)
class SampledAxis:
    """An axis, with the values that its observations have in the sample.

    Attributes:
        series: The values of each observation on the axis.
    """

    axis: Axis
    series: list[SeriesValues]

    @property
    def lengths(self) -> np.ndarray:
        """The number of places in each trace of the sample."""
        return self.series[0].lengths


class Lengths(NamedTuple):
    """The numbers of repeats or rows that the choices have, which an axis may match.

    Attributes:
        all: Every such number.
        fixed: The numbers of the choices that have the same length in every trace.
        elements: The mean number of elements in all the choices of a trace.
    """

    all: set[int]
    fixed: set[int]
    elements: float


class ObservationSurvey:
    """Makes the blueprint's `Observation` and `Axis` records for a dataset.

    Args:
        variables: The dataset's observations.
        encoders: The user's encoders by address or name. Each is a module or a built-in's name.
        lengths: The lengths of the dataset's choices.
        latents: The scaled values of a few choices that aren't repeated, [traces, k].

    Attributes:
        observations, axes: The records.
        names: The address of each observation that has a unique name other than its address.
        modules: The user's modules, by the index of their observation.
    """

    def __init__(
        self,
        variables: SampledVariables,
        encoders: Mapping[str, Any],
        lengths: Lengths,
        latents: Tensor,
    ) -> None:
        self._variables, self._lengths, self._latents = variables, lengths, latents
        used = Counter(forms[0].name for forms in variables.forms.values())
        named = {forms[0].name: address for address, forms in variables.forms.items()}
        self.names = {
            name: a for name, a in named.items() if name and used[name] == 1 and name != a
        }
        self._labels = {address: name for name, address in self.names.items()}
        self._chosen = self._by_address(encoders)
        self._members: dict[str, list[str]] = {}
        found = [each for stem in variables.stems.values() for each in self._of_stem(stem)]
        for table in self._tables(found):
            for number in table:
                found[number] = replace(
                    self._along(found[number], 0), encoder=SET, also_sorted=False
                )
        self.observations, self.axes = found, self._axes(found)
        for sampled in self.axes:
            encoder = SERIES if sampled.axis.ordered else SET
            for number in sampled.axis.observations:
                found[number] = replace(found[number], encoder=encoder)
        self.modules = {n: self._chosen[o.address] for n, o in enumerate(found) if o.encoder == OWN}

    def masks(self) -> dict[str, list[bool]]:
        """Returns, by address, a flag for each element that a Pyro model masks in every trace.

        Observations without such elements are left out.
        """
        masks = {}
        for family in self._variables.families:
            if not (counted := family.mask).all():
                ids, shape = family.address_ids, as_real(family.values).shape[1:]
                for entry in ids.unique().tolist():
                    ever = counted[ids == entry].any(0)
                    ever = ever.reshape(ever.shape + (1,) * (len(shape) - ever.ndim)).expand(shape)
                    address = self._variables.names[entry]
                    shapes = {form.shape for form in self._variables.forms[address]}
                    if not ever.all() and len(shapes) == 1:
                        masks[address] = (~ever).flatten().tolist()
        return masks

    def has_fixed_shapes(self, found: Observation) -> bool:
        """Returns whether all the values of an observation, and of its repeats, have one shape."""
        return None not in (self._shape(self._members[found.address]) or ())

    def _by_address(self, encoders: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the user's encoders, and returns them by the address of their observation."""
        chosen, forms = {}, self._variables.forms
        for key, encoder in encoders.items():
            if not isinstance(encoder, nn.Module) and encoder not in (SERIES, SET, IMAGE, VECTOR):
                raise ValueError(
                    f"the encoder of {key!r} must be a torch module, 'series', 'set', 'image' or "
                    f"'vector', not {encoder!r}"
                )
            address = key if key in forms else self.names.get(key)
            if address is None:
                known = quoted(self._labels.get(each, each) for each in forms)
                raise ValueError(f"the dataset has no observation {key!r}; it has {known}")
            chosen[address] = encoder
        return chosen

    def _of_stem(self, addresses: list[str]) -> Iterator[Observation]:
        """Yields the records for one stem's addresses. The repeats of a loop share a record."""
        modules = [a for a in addresses if isinstance(self._chosen.get(a), nn.Module)]
        yield from map(self._single, modules)
        if not (addresses := [each for each in addresses if each not in modules]):
            return
        by_name = any(self._chosen.get(each) in (SERIES, SET) for each in addresses)
        counters = counters_of(addresses, 1 if by_name else FEW_REPEATS)
        counters = (*counters[:-1], counters_of(addresses, 1)[-1])  # "#" always marks a repeat.
        for group in grouped(addresses, counters):
            loop = self._loop(group, counters) if any(counters) else None
            yield from [loop] if loop else map(self._single, group)

    def _loop(self, addresses: list[str], counters: tuple[bool, ...]) -> Observation | None:
        """Returns one record for the repeats of a loop, or None if each needs its own."""
        chosen = next((self._chosen[a] for a in addresses if a in self._chosen), None)
        if chosen in (VECTOR, IMAGE):
            self._chosen.update(dict.fromkeys(addresses, chosen))
            return None
        if (shape := self._shape(addresses)) is None:
            return None
        found = self._record(addresses, counters, shape, chosen or _UNDECIDED)
        found = replace(found, order=self._execution_order(addresses))
        if None in shape or math.prod(s or 0 for s in shape) > _WIDEST_PLACE:
            found = self._along(found, self._place_dimension(shape))
        fixed = self._variables.occurrences(addresses) == len(addresses) * self._variables.count
        span = repeat_of(addresses[-1], found) if not found.order else len(addresses)
        if (
            not fixed
            and found.along is None
            and span == len(addresses)
            and span in self._lengths.fixed
        ):
            skips = (self._series(found).gaps > 1).any()
            found = replace(found, places=len(addresses)) if skips else found
        if chosen or not fixed or None in shape or len(addresses) in self._lengths.all:
            return found
        _, data = leading_places([self._series(found)])
        return None if dependence.differ_in_scale(data) else found

    def _execution_order(self, addresses: list[str]) -> tuple[str, ...]:
        """Returns the addresses of a loop in execution order.

        The result is empty if runs make them in the order of their numbers.
        """
        parts = [(n, p) for n, a in enumerate(addresses) for p in self._variables.values([a])]
        if not parts:
            return ()
        numbers = np.concatenate([np.full(len(part.rows), number) for number, part in parts])
        rows, order = (np.concatenate([part[k] for _, part in parts]) for k in range(2))
        numbers, rows = numbers[order.argsort()], rows[order.argsort()]
        if not ((np.diff(numbers) < 0) & (np.diff(rows) == 0)).any():
            return ()
        ranks = np.arange(len(rows)) - rows.searchsorted(rows)
        sums, counts = (np.bincount(numbers, each, len(addresses)) for each in (ranks, None))
        means = sums / counts.clip(min=1)
        return tuple(addresses[n] for n in means.argsort(kind="stable"))

    def _single(self, address: str) -> Observation:
        """Returns the record of an observation that isn't part of a loop."""
        label, chosen = self._labels.get(address, address), self._chosen.get(address)
        if (shape := self._shape([address])) is None:
            raise ValueError(f"the observation {label!r} differs in its number of dimensions")
        found = self._record([address], (), shape, OWN)
        if isinstance(chosen, nn.Module):
            return found
        encoder = chosen or self._default_encoder(found)
        needs = {VECTOR: None not in shape, IMAGE: len(shape) > 1}.get(encoder, bool(shape))
        if not needs:
            shown = [side or "varying" for side in shape]
            raise ValueError(
                f"{label!r} has the shape {shown}, which the {encoder} encoder can't take"
            )
        found = replace(found, encoder=encoder)
        if encoder == VECTOR and len(shape) == 1 and (shape[0] or 0) <= _SHORT_VECTOR:
            rows, data = leading_places([self._series(self._along(found, 0))])
            return replace(
                found, also_sorted=not dependence.order_matters(data, self._latents[rows])
            )
        if encoder in (VECTOR, IMAGE):
            return found
        return self._along(found, self._place_dimension(shape))

    def _default_encoder(self, found: Observation) -> str:
        """Returns the name of the built-in encoder that suits an observation."""
        shape, forms = found.shape, self._variables.forms[found.address]
        sides = sorted(np.median([form.shape for form in forms], 0).tolist(), reverse=True)
        is_grid = (
            math.prod(sides) > _SMALLEST_IMAGE
            and len(sides) > 1
            and sides[1] >= max(_SHORTEST_SIDE, sides[0] / _MOST_OBLONG)
        )
        if None in shape:
            return IMAGE if is_grid and shape.count(None) > 1 else _UNDECIDED
        if math.prod(side or 0 for side in shape) <= _SHORT_VECTOR:
            return VECTOR
        lengths = self._lengths.all
        if shape[0] in lengths or (shape[self._place_dimension(shape)] in lengths and not is_grid):
            return _UNDECIDED
        if is_grid and len(shape) > 2:
            return IMAGE
        as_series = self._along(found, self._place_dimension(shape))
        rows, data = leading_places([self._series(as_series)])
        if is_grid:
            return IMAGE if dependence.order_matters(data, self._latents[rows]) else _UNDECIDED
        return VECTOR if dependence.differ_in_scale(data) else _UNDECIDED

    def _tables(self, observations: list[Observation]) -> Iterator[list[int]]:
        """Yields the indices of short observations that are columns of one table of unordered rows.

        The inputs and outputs of a small regression are an example. The vector encoder would have
        to learn for each row that its columns belong together, and the set encoder learns it once.
        """
        by_length: dict[int, list[int]] = {}
        for number, each in enumerate(observations):
            shape = self._shape(self._members[each.address])
            by_rows = each.encoder == VECTOR or (each.encoder == _UNDECIDED and each.along == 0)
            is_free = each.address not in self._chosen and not each.counters
            if by_rows and is_free and each.required and shape and None not in shape:
                by_length.setdefault(shape[0] or 0, []).append(number)
        for length, numbers in by_length.items():
            has_vector = any(observations[number].encoder == VECTOR for number in numbers)
            # With as many choices as rows, each row may have a choice of its own.
            if has_vector and self._lengths.elements < length <= _SHORT_VECTOR:
                columns = [self._series(self._along(observations[n], 0)) for n in numbers]
                rows, data = leading_places(columns)
                if dependence.is_table(data, self._latents[rows]):
                    yield numbers

    def _place_dimension(self, shape: Shape) -> int:
        """Returns the dimension that holds a value's places, or -1 if each number is a place."""
        if None in shape:
            return shape.index(None) if shape.count(None) == 1 else -1
        matching = [dimension for dimension, side in enumerate(shape) if side in self._lengths.all]
        longest = max(side or 0 for side in shape)
        # Rows usually come first, unless there are only a few of them, which are channels.
        first = (shape[0] or 0) >= min(_SHORT_VECTOR, longest)
        return matching[0] if matching else 0 if first else shape.index(longest)

    def _along(self, found: Observation, side: int) -> Observation:
        """Returns a copy of a record whose places lie along the dimension `side`."""
        shape = tuple(None if side in (d, -1) else each for d, each in enumerate(found.shape))
        return replace(found, along=side, shape=shape)

    def _shape(self, addresses: list[str]) -> Shape | None:
        forms = [form for address in addresses for form in self._variables.forms[address]]
        return common_shape((*form.shape, *[2] * form.dtype.is_complex) for form in forms)

    def _record(
        self, addresses: list[str], counters: tuple[bool, ...], shape: Shape, encoder: str
    ) -> Observation:
        first, variables = addresses[0], self._variables
        self._members[first], parts = addresses, variables.values(addresses)
        everywhere = len({row for p in parts for row in np.unique(p.rows)}) == variables.count
        constant = len(parts) == 1 and bool((parts[0].values == parts[0].values[0]).all())
        required = everywhere and not constant
        integer = is_whole(form for address in addresses for form in variables.forms[address])
        label = self._labels.get(first, first)
        return Observation(first, label, counters, shape, encoder, None, required, integer)

    def _series(self, found: Observation) -> SeriesValues:
        """Returns an observation's values in the sample as a series of places."""
        members = self._members[found.address]
        parts = self._variables.values(members, partial(repeat_of, record=found))
        parts = [part._replace(values=as_real(part.values)) for part in parts]
        return SeriesValues(found, parts, self._variables.count)

    def _axes(self, observations: list[Observation]) -> list[SampledAxis]:
        """Puts the series and sets that have equal lengths in every trace on one axis each."""
        alike: dict[tuple[bytes, bool], list[tuple[int, SeriesValues]]] = {}
        numbers = [n for n, o in enumerate(observations) if o.encoder in (SERIES, SET, _UNDECIDED)]
        # A loop comes first on its axis, since its statements show how far a run has come.
        for number in sorted(numbers, key=lambda n: not observations[n].counters):
            values = self._series(observations[number])
            key = values.lengths.tobytes(), observations[number].encoder == SET
            alike.setdefault(key, []).append((number, values))
        axes = []
        for (lengths, is_set), members in list(alike.items()):
            # An observation whose encoder is undecided joins a set of the same length.
            if not is_set and (lengths, True) in alike:
                alike[lengths, True] += [m for m in members if observations[m[0]].encoder != SERIES]
                members[:] = [m for m in members if observations[m[0]].encoder == SERIES]
        for (_, is_set), members in alike.items():
            if members:
                own, series = map(list, zip(*members))
                named = any(observations[number].encoder == SERIES for number in own)
                ordered = not is_set and (named or self._order_matters(series))
                lengths = series[0].lengths[series[0].lengths > 0]
                shortest, longest = int(lengths.min(initial=1 << 62)), int(lengths.max(initial=1))
                axis = Axis(tuple(own), ordered, min(shortest, longest), longest)
                axes.append(SampledAxis(axis, series))
        return axes

    def _order_matters(self, series: list[SeriesValues]) -> bool:
        """Returns whether the order of the places on an axis matters.

        If the lengths vary and the sample is large, the longest traces get a test of their own too.
        """
        tested = [leading_places(series)]
        if np.ptp(series[0].lengths) and len(series[0].lengths) >= 500:
            tested.append(leading_places(series, 0.9))
        return any(dependence.order_matters(data, self._latents[rows]) for rows, data in tested)


def leading_places(series: list[SeriesValues], level: float = 0.5) -> tuple[np.ndarray, Tensor]:
    """Cuts series of varying lengths to one length, so that they stack.

    The length is the quantile `level` of their lengths. Shorter traces are left out, and so are any
    beyond the number that the tests of dependence need.

    Returns:
        The indices of the traces that were used, and their scaled first places,
        [traces, places, channels].
    """
    lengths = series[0].lengths
    count = int(np.quantile(lengths[lengths > 0], level)) if lengths.any() else 1
    rows, starts = np.flatnonzero(lengths >= count), lengths.cumsum() - lengths
    rows = rows[: int(np.clip(_TESTED_PLACES / count, 100, _TESTED_TRACES))]
    data = packed(series, lengths)[starts[rows, None] + np.arange(count)]
    return rows, apply_scaling(data, fit_scaling(data.flatten(0, 1)))
