"""Chooses an encoder for each observation, and puts those of equal lengths on one axis."""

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
    some_of,
)

#: Up to so many numbered names are different observations, and up to so many numbers a vector.
FEW_REPEATS, _SHORT_VECTOR = 8, 32
#: A value in a loop is one place if it has at most so many numbers.
_WIDEST_PLACE = 256
#: An image has more numbers than this, and two sides of at least so many that aren't too unequal.
_SMALLEST_IMAGE, _SHORTEST_SIDE, _MOST_OBLONG = 256, 8, 8
#: The tests of dependence look at so many traces, or at fewer if they have over so many places.
_TESTED_TRACES, _TESTED_PLACES = 2000, 250_000
#: Stands for a series or a set, until the test of its axis decides.
_UNDECIDED = "rows"


@dataclass(frozen=True)
class SampledAxis:
    """An axis with its values in the sample.

    Attributes:
        runs: The values of each of its observations.
    """

    axis: Axis
    runs: list[SeriesValues]

    @property
    def lengths(self) -> np.ndarray:
        return self.runs[0].lengths


class Lengths(NamedTuple):
    """The numbers of repeats that choices have, which an axis may match, and those of them that are
    the same in every trace."""

    all: set[int]
    fixed: set[int]


class ObservationSurvey:
    """Draws up the records of a dataset's observations and their axes.

    Args:
        encoders: The user's modules and names of encoders, by address or name.
        latents: [traces, k]: the scaled values of a few choices that aren't repeated.

    Attributes:
        modules: The user's modules, by the numbers of their observations.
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
        self.observations, self.axes = found, self._axes(found)
        for sampled in self.axes:
            encoder = SERIES if sampled.axis.ordered else SET
            for number in sampled.axis.observations:
                found[number] = replace(found[number], encoder=encoder)
        self.modules = {n: self._chosen[o.address] for n, o in enumerate(found) if o.encoder == OWN}

    def masks(self) -> dict[str, list[bool]]:
        """Returns the elements that a Pyro model masks in every trace, where there are any."""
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
        chosen, forms = {}, self._variables.forms
        for key, encoder in encoders.items():
            if not isinstance(encoder, nn.Module) and encoder not in (SERIES, SET, IMAGE, VECTOR):
                raise ValueError(
                    f"the encoder of {key!r} must be a torch module, 'series', 'set', 'image' or "
                    f"'vector', not {encoder!r}"
                )
            address = key if key in forms else self.names.get(key)
            if address is None:
                known = some_of(self._labels.get(each, each) for each in forms)
                raise ValueError(f"the dataset has no observation {key!r}; it has {known}")
            chosen[address] = encoder
        return chosen

    def _of_stem(self, addresses: list[str]) -> Iterator[Observation]:
        """Yields the observations of one stem. Its repeats become one, where that suits them."""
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
        chosen = next((self._chosen[a] for a in addresses if a in self._chosen), None)
        if chosen in (VECTOR, IMAGE):
            self._chosen.update(dict.fromkeys(addresses, chosen))
            return None
        if (shape := self._shape(addresses)) is None:
            return None
        found = self._record(addresses, counters, shape, chosen or _UNDECIDED)
        found = replace(found, order=self._execution_order(addresses))
        if None in shape or math.prod(s or 0 for s in shape) > _WIDEST_PLACE:
            found = self._along(found, self._side(shape))
        fixed = self._variables.occurrences(addresses) == len(addresses) * self._variables.count
        span = repeat_of(addresses[-1], found) if not found.order else len(addresses)
        if (
            not fixed
            and found.along is None
            and span == len(addresses)
            and span in self._lengths.fixed
        ):
            skips = (self._run(found).gaps > 1).any()
            found = replace(found, places=len(addresses)) if skips else found
        if chosen or not fixed or None in shape or len(addresses) in self._lengths.all:
            return found
        return None if dependence.differ_in_scale(dense([self._run(found)])[1]) else found

    def _execution_order(self, addresses: list[str]) -> tuple[str, ...]:
        """Returns the repeats in the order in which runs make them, unless their numbers say it."""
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
        label, chosen = self._labels.get(address, address), self._chosen.get(address)
        if (shape := self._shape([address])) is None:
            raise ValueError(f"the observation {label!r} differs in its number of dimensions")
        found = self._record([address], (), shape, OWN)
        if isinstance(chosen, nn.Module):
            return found
        encoder = chosen or self._automatic(found)
        needs = {VECTOR: None not in shape, IMAGE: len(shape) > 1}.get(encoder, bool(shape))
        if not needs:
            shown = [side or "varying" for side in shape]
            raise ValueError(
                f"{label!r} has the shape {shown}, which the {encoder} encoder can't take"
            )
        found = replace(found, encoder=encoder)
        if encoder == VECTOR and len(shape) == 1 and (shape[0] or 0) <= _SHORT_VECTOR:
            rows, data = dense([self._run(self._along(found, 0))])
            return replace(
                found, also_sorted=not dependence.order_matters(data, self._latents[rows])
            )
        return found if encoder in (VECTOR, IMAGE) else self._along(found, self._side(shape))

    def _automatic(self, found: Observation) -> str:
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
        if shape[0] in lengths or (shape[self._side(shape)] in lengths and not is_grid):
            return _UNDECIDED
        if is_grid and len(shape) > 2:
            return IMAGE
        rows, data = dense([self._run(self._along(found, self._side(shape)))])
        if is_grid:
            return IMAGE if dependence.order_matters(data, self._latents[rows]) else _UNDECIDED
        return VECTOR if dependence.differ_in_scale(data) else _UNDECIDED

    def _side(self, shape: Shape) -> int:
        """Returns the dimension that holds a value's places, or -1 if each number is a place."""
        if None in shape:
            return shape.index(None) if shape.count(None) == 1 else -1
        matching = [dimension for dimension, side in enumerate(shape) if side in self._lengths.all]
        longest = max(side or 0 for side in shape)
        # Rows usually come first, unless there are only a few of them, which are channels.
        first = (shape[0] or 0) >= min(_SHORT_VECTOR, longest)
        return matching[0] if matching else 0 if first else shape.index(longest)

    def _along(self, found: Observation, side: int) -> Observation:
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

    def _run(self, found: Observation) -> SeriesValues:
        members = self._members[found.address]
        parts = self._variables.values(members, partial(repeat_of, record=found))
        parts = [part._replace(values=as_real(part.values)) for part in parts]
        return SeriesValues(found, parts, self._variables.count)

    def _axes(self, observations: list[Observation]) -> list[SampledAxis]:
        alike: dict[tuple[bytes, bool], list[tuple[int, SeriesValues]]] = {}
        numbers = [n for n, o in enumerate(observations) if o.encoder in (SERIES, SET, _UNDECIDED)]
        # A loop leads its axis, since its statements tell how far a run has come.
        for number in sorted(numbers, key=lambda n: not observations[n].counters):
            run = self._run(observations[number])
            key = run.lengths.tobytes(), observations[number].encoder == SET
            alike.setdefault(key, []).append((number, run))
        axes = []
        for (lengths, is_set), members in list(alike.items()):
            if not is_set and (lengths, True) in alike:  # What is undecided joins a set beside it.
                alike[lengths, True] += [m for m in members if observations[m[0]].encoder != SERIES]
                members[:] = [m for m in members if observations[m[0]].encoder == SERIES]
        for (_, is_set), members in alike.items():
            if members:
                own, runs = map(list, zip(*members))
                named = any(observations[number].encoder == SERIES for number in own)
                ordered = not is_set and (named or self._order_matters(runs))
                lengths = runs[0].lengths[runs[0].lengths > 0]
                shortest, longest = int(lengths.min(initial=1 << 62)), int(lengths.max(initial=1))
                axis = Axis(tuple(own), ordered, min(shortest, longest), longest)
                axes.append(SampledAxis(axis, runs))
        return axes

    def _order_matters(self, runs: list[SeriesValues]) -> bool:
        """Where lengths differ, the longest traces are tested too, if there are enough of them."""
        tested = [dense(runs)]
        if np.ptp(runs[0].lengths) and len(runs[0].lengths) >= 500:
            tested.append(dense(runs, 0.9))
        return any(dependence.order_matters(data, self._latents[rows]) for rows, data in tested)


def dense(runs: list[SeriesValues], level: float = 0.5) -> tuple[np.ndarray, Tensor]:
    """Returns the rows of some traces whose lengths are above a quantile, and as many of their
    first places as they all have, scaled: [traces, places, channels]."""
    lengths = runs[0].lengths
    count = int(np.quantile(lengths[lengths > 0], level)) if lengths.any() else 1
    rows, starts = np.flatnonzero(lengths >= count), lengths.cumsum() - lengths
    rows = rows[: int(np.clip(_TESTED_PLACES / count, 100, _TESTED_TRACES))]
    data = packed(runs, lengths)[starts[rows, None] + np.arange(count)]
    return rows, apply_scaling(data, fit_scaling(data.flatten(0, 1)))
