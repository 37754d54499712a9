"""Decides which choices share the network's weights, and on which axis each choice lies."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracestore.inference.network.blueprint import Choice, Observation
from tracestore.inference.network.choices import stored_prior
from tracestore.inference.network.observations import as_real
from tracestore.inference.network.priors import CATEGORY, COUNT, REAL, Numbers, Prior
from tracestore.inference.network.series import SeriesValues
from tracestore.inference.survey import dependence
from tracestore.inference.survey.observations import FEW_REPEATS, SampledAxis, leading_places
from tracestore.inference.survey.sample import (
    SampledVariables,
    common_shape,
    counters_of,
    grouped,
    is_whole,
)
from tracestore.messages import quoted

logger = logging.getLogger(__name__)

#: Repeats that lie on no axis get separate weights if every trace has them, and they have at most
#: this many elements together. A single value with more elements shares weights among its rows.
_OWN_ELEMENTS = 256
#: Repeats that only some traces have get separate weights if there are at most this many.
_OWN_REPEATS = 32
#: An address that occurs less often than this in the sample uses the weights of a similar address.
_RARE = 20


class Alignment(NamedTuple):
    """Where the repeats of a choice lie on an axis of observations.

    Attributes:
        axis: The index of the axis.
        stride: How many places lie between one repeat and the next. With None, each repeat lies at
            the place of the next observation that the run makes.
        offset: The place of the first repeat.
        shared: Whether the repeats are similar enough to share their weights.
    """

    axis: int
    stride: float | None
    offset: float = 0.0
    shared: bool = True


class ChoiceSurvey:
    """Makes the blueprint's `Choice` records for a dataset.

    Args:
        variables: The dataset's controlled choices.
        axes: The axes of its observations.
        infer: The addresses or names of the choices to propose, or None for all. In each of them,
            `*` stands for any text and `?` for any character.

    Attributes:
        categories: The most categories that a choice has.
    """

    def __init__(
        self, variables: SampledVariables, axes: list[SampledAxis], infer: Collection[str] | None
    ) -> None:
        self._variables, self._axes, forms = variables, axes, variables.forms
        names = {address: own[0].name or address for address, own in forms.items()}
        self._wanted = list(forms) if infer is None else _selected(names, infer)
        self._priors: dict[tuple[str | None, tuple[int, ...]], Prior | None] = {}
        for family in variables.families:
            shape = family.values.shape[1:]
            self._priors[family.family, tuple(shape)] = stored_prior(family, shape)
        self._kinds: dict[str | None, str | None] = {}
        for (name, sides), prior in self._priors.items():
            if math.prod(sides) and self._kinds.get(name) is None:
                self._kinds[name] = None if prior is None else prior.kind
        self._proposable = {address: self._proposable_kinds(address) for address in self._wanted}
        counts = [
            shape[-1]
            for address in self._wanted
            for form in forms[address]
            if self._kinds.get(form.family, CATEGORY) == CATEGORY
            and "Categorical" in str(form.family)
            for shape in form.parameters.values()
            if shape
        ]
        self.categories = max([2, *counts])

    def choices(self) -> tuple[Choice, ...]:
        """Returns the records of the choices, the most frequent first."""
        if not any(kinds for kinds, _ in self._proposable.values()):
            raise ValueError(f"the network can propose none of the choices {quoted(self._wanted)}")
        found = [each for stem in self._variables.stems.values() for each in self._of_stem(stem)]
        return tuple(choice for _, choice in sorted(found, key=lambda each: -each[0]))

    def warn_of_unsupported(self) -> None:
        """Logs a warning that names the wanted choices whose priors the network can't handle."""
        forms = self._variables.forms
        unsupported = [a for a, (kinds, _) in self._proposable.items() if not kinds]
        unsupported = [a for a in unsupported if any(math.prod(form.shape) for form in forms[a])]
        if unsupported:
            shown = quoted(f"{address} ({forms[address][0].family})" for address in unsupported)
            logger.warning("the network can't propose %s, which come from the prior", shown)

    def _proposable_kinds(self, address: str) -> tuple[tuple[str, ...], str | None]:
        """Returns the kinds of prior that the network can propose for at an address.

        The second result is None, unless the choice was stored without a prior. It is then the kind
        of the stand-in, a distribution that is fitted to the values and takes the place of the
        prior.
        """
        forms = [form for form in self._variables.forms[address] if math.prod(form.shape)]
        if any(not f.family for f in forms) and not any(f.dtype.is_complex for f in forms):
            kind = COUNT if is_whole(forms) else REAL
            return (kind,), kind
        kinds: set[str | None] = set()
        for form in forms:
            if form.family in self._kinds:
                kinds.add(self._kinds[form.family])
            elif form.parameters:  # The sample lacks this rare family, so allow every kind.
                kinds.update([REAL, COUNT, CATEGORY])
        return tuple(sorted(filter(None, kinds))), None

    def _of_stem(self, addresses: list[str]) -> Iterator[tuple[int, Choice]]:
        """Yields the choices of one stem, each as its count in the sample and its record."""
        variables, follows = self._variables, self._followed_axis(addresses)
        uses = [self._proposable.get(address, ((), None)) for address in addresses]
        alike = len({(bool(kinds), stand_in) for kinds, stand_in in uses}) == 1
        counters = counters_of(addresses, FEW_REPEATS if alike else len(addresses))
        groups = grouped(addresses, counters)
        alignments = [self._alignment(group, counters, follows) for group in groups]
        if any(counters) and all(each and not each.shared for each in alignments):
            pairs = [
                ([address], each._replace(offset=repeat * (each.stride or 0)))
                for group, each in zip(groups, filter(None, alignments))
                for repeat, address in enumerate(group)
            ]
            groups, alignments = [each for each, _ in pairs], [each for _, each in pairs]
            counters = (False,) * len(counters)
        elif any(counters) and not any(alignments):
            always = variables.occurrences(addresses) == len(addresses) * variables.count
            size = max(math.prod(form.shape) for form in variables.forms[addresses[0]])
            most = max(_OWN_ELEMENTS // max(size, 1), FEW_REPEATS) if always else _OWN_REPEATS
            groups = grouped(addresses, counters := counters_of(addresses, most))
            alignments = [None] * len(groups)

        counts = [variables.occurrences(group) for group in groups]
        shapes = {form.shape for address in addresses for form in variables.forms[address]}
        needed = min(_RARE, variables.count / 4, max(counts)) if alike and len(shapes) == 1 else 0
        kinds = tuple(sorted({kind for own, _ in uses for kind in own}))
        for group, alignment, count in zip(groups, alignments, counts):
            if count >= needed:
                own, stand_in = self._proposable.get(group[0], ((), None))
                choice = self._choice(group, counters, alignment)
                yield count, replace(choice, kinds=kinds if alike else own, stand_in=stand_in)
                if not count and alike and len(shapes) == 1:
                    return

    def _choice(
        self, addresses: list[str], counters: tuple[bool, ...], alignment: Alignment | None
    ) -> Choice:
        """Returns the record for addresses that share their weights, without its priors yet."""
        forms = [form for address in addresses for form in self._variables.forms[address]]
        stand_in = self._proposable.get(addresses[0], ((), None))[1]
        priors = [None if stand_in else self._priors.get((f.family, f.shape)) for f in forms]
        shape = common_shape(p.inner if p else f.shape for p, f in zip(priors, forms))
        if not stand_in and not any(priors):  # Only a prior tells how many elements a value has.
            shape = None if shape != () else shape
        size = None if shape is None or None in shape else math.prod(s or 0 for s in shape)
        axis, stride, offset, shared = alignment or (None, None, 0.0, False)
        looped, row = any(counters), _size(shape[1:]) if shape else None
        by_rows = not size or size > _OWN_ELEMENTS or (shared and stride is not None and not looped)
        slots = size if size and not by_rows else row if row and row <= _OWN_ELEMENTS else 1

        parts = self._variables.values(addresses)
        elements = sum(part.values.numel() for part in parts)
        traces = len({row for part in parts for row in np.unique(part.rows).tolist()})
        repeats = max(round(elements / max(traces, 1) / slots), 1)
        apart = repeats > _OWN_ELEMENTS if axis is None else not self._axes[axis].axis.ordered
        coupled = [p.coupling for p in priors if isinstance(p, Numbers) and p.coupling is not None]
        parallel = by_rows and apart and not looped and all(c.shape[-1] <= slots for c in coupled)
        described = slots, None if by_rows else size, looped or by_rows, repeats
        return Choice(addresses[0], counters, (), *described, None, axis, offset, stride, parallel)

    def _followed_axis(self, addresses: list[str]) -> int | None:
        """Returns the axis whose observations alternate with some choices, if there is one."""
        if len(addresses) < 2 or not (parts := self._variables.values(addresses)):
            return None
        order = np.concatenate([part.order for part in parts])
        rows, order = np.concatenate([part.rows for part in parts])[order.argsort()], np.sort(order)
        made = [np.sort(each.series[0].order).searchsorted(order) for each in self._axes]
        changes = [((np.diff(each) > 0) & (np.diff(rows) == 0)).sum() for each in made]
        changes = [n * (not each.series[0].by_number) for n, each in zip(changes, self._axes)]
        return int(np.argmax(changes)) if any(changes) else None

    def _alignment(
        self, addresses: list[str], counters: tuple[bool, ...], follows: int | None
    ) -> Alignment | None:
        """Returns where a loop's repeats or a long value's rows lie, or None if on no axis.

        `follows` is the result of `_followed_axis`.
        """
        found = None if follows is None else Alignment(follows, None)
        if (series := self._series(addresses, counters)) is None:
            return found
        if (found := found or self._matching(series)) is None:
            return None
        axis, count = self._axes[found.axis], series.lengths.max()
        fixed = series.lengths.min() == count and axis.axis.shortest == axis.axis.longest
        if not fixed or count * series.channels > _OWN_ELEMENTS:
            return found
        stride = 1 if abs(axis.axis.longest - count) <= 1 else axis.axis.longest / count
        if not dependence.differ_by_place(*_paired(series, axis, stride)):
            return found
        if found.stride and not any(counters):  # The whole value is then one repeat.
            return Alignment(found.axis, found.stride * int(count), shared=False)
        return found._replace(shared=False)

    def _series(self, addresses: list[str], counters: tuple[bool, ...]) -> SeriesValues | None:
        """Returns a choice's values in the sample as a series, with a place for each repeat or row.

        The result is None if the values form no series, or if the observations have no axis.
        """
        forms = [form for address in addresses for form in self._variables.forms[address]]
        shape = common_shape(form.shape for form in forms)
        if not self._axes or shape is None or (not shape and not any(counters)):
            return None
        size = _size(shape)
        along = None if any(counters) and size and size <= _OWN_ELEMENTS else 0
        if along == 0 and not _size(shape[1:]):
            return None
        layout = Observation("", "", counters, shape, "", along, False, False)
        parts = self._variables.values(addresses)
        parts = [part._replace(values=as_real(part.values), repeats=part.order) for part in parts]
        series = SeriesValues(layout, parts, self._variables.count)
        return series if series.lengths.max() > (FEW_REPEATS if size else 1) else None

    def _matching(self, series: SeriesValues) -> Alignment | None:
        """Looks for an axis that has a fixed number of places for each repeat of a choice."""
        present = series.lengths > 0
        own = series.lengths[present]
        distances = [abs(each.lengths - series.lengths).sum() for each in self._axes]
        for number in np.argsort(distances, kind="stable").tolist():
            theirs = self._axes[number].lengths[present]
            stride = 1.0 if (abs(theirs - own) <= 1).all() else float(theirs[0] / own[0])
            if not stride or not (abs(theirs - stride * own) <= 1).all():
                continue
            # Fixed lengths may agree by chance, and wrongly shared weights can't be trained apart.
            certain = own.min() < own.max() or (stride == 1 and own[0] > _OWN_ELEMENTS)
            if certain or dependence.are_aligned(*_paired(series, self._axes[number], stride)):
                return Alignment(number, stride)
        return None


def _selected(names: Mapping[str, str], keys: Collection[str]) -> list[str]:
    """Returns the addresses that match some keys or patterns, given the name of each address.

    Brackets in a pattern are matched literally, since the addresses of C++ simulators are full of
    them.
    """
    exact = {*names, *names.values()}
    texts = exact.intersection(keys)
    for key in sorted(set(keys) - exact):
        if not (found := {text for text in exact if fnmatchcase(text, key.replace("[", "[[]"))}):
            choices = quoted(dict.fromkeys(names.values()))
            raise ValueError(f"infer names {key!r}, which isn't among the choices {choices}")
        texts |= found
    return [address for address, name in names.items() if address in texts or name in texts]


def _paired(series: SeriesValues, axis: SampledAxis, stride: float) -> tuple[Tensor, Tensor]:
    """Returns a choice's values and the observations at the same places of an axis.

    Both tensors are [traces, places, channels].
    """
    (rows, choices), (their_rows, data) = leading_places([series]), leading_places(axis.series)
    _, own, theirs = np.intersect1d(rows, their_rows, return_indices=True)
    places = torch.arange(choices.shape[1]) * stride
    places = places[places < data.shape[1]].long()
    return choices[own, : len(places)], data[theirs][:, places]


def _size(shape: tuple[Any, ...]) -> int | None:
    return None if None in shape else math.prod(shape)
