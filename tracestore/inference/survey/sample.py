"""The sample of a dataset from which a network takes its layout and its statistics."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import tracestore as ts
from tracestore.inference.network.addresses import split_address, without_counters
from tracestore.inference.network.series import Values

#: A sample takes about as much memory as this many observed numbers.
_NUMBERS = 4_000_000
#: The limits of the number of traces in a sample.
_FEWEST_TRACES, _MOST_TRACES = 48, 20_000
#: The memory that an element of a choice and a pixel need, relative to any other observed number.
_ELEMENT_COST, _PIXEL_COST = 14, 1 / 6


def draw_sample(dataset: ts.OfflineDataset) -> ts.Batch:
    """Returns traces from all over a dataset. Every rank gets the same ones."""

    def some(count: int) -> ts.Batch:
        chosen = np.random.default_rng(0).choice(len(dataset), min(count, len(dataset)), False)
        return dataset.__getitems__(np.sort(chosen).tolist())

    return some(sample_size(some(32)))


def sample_size(pilot: ts.Batch) -> int:
    """Returns how many traces a sample should have, given a small batch of typical ones."""
    numbers: float = _ELEMENT_COST * len(pilot.packed().values)
    for family in pilot.by_family(kind="observed"):
        values = family.values
        is_grid = sum(side >= 16 for side in values.shape[1:]) > 1
        numbers += values.numel() * (_PIXEL_COST if is_grid else 1)
    return int(np.clip(_NUMBERS * len(pilot) / max(numbers, 1), _FEWEST_TRACES, _MOST_TRACES))


class SampledVariables:
    """The choices or the observations of a dataset, with their values in a sample of it.

    Args:
        kind: "controlled" for the choices, or "observed" for the observations.

    Attributes:
        count: The number of traces in the sample.
        forms: For each address, an `Address` record for each combination of family, dtype and shape
            that it has in the dataset.
        stems: The addresses that have each stem, in the order of their numbers.
        names: The address that each address id stands for.
        families: The sample's groups from `Batch.by_family`.
    """

    def __init__(self, dataset: ts.OfflineDataset, sample: ts.Batch, kind: str) -> None:
        self.count, addresses = len(sample), dataset.addresses
        forms = {a: [f for f in e.variants or [e] if f.kind == kind] for a, e in addresses.items()}
        self.forms: dict[str, list[Any]] = {a: own for a, own in forms.items() if own}
        self.stems: dict[str, list[str]] = defaultdict(list)
        for address in sorted(self.forms, key=split_address):
            self.stems[split_address(address)[0]].append(address)
        self.names = {entry.id: address for address, entry in addresses.items()}
        self.families = sample.by_family(addresses, kind=kind)
        self._found: dict[str, list[Values]] = defaultdict(list)
        for family in self.families:
            order = family.address_ids.argsort(stable=True)
            ids = family.address_ids[order].numpy()
            rows, places = family.rows[order].numpy(), family.order[order].numpy()
            values = family.values if ids[0] == ids[-1] else family.values[order]
            starts = np.flatnonzero(np.diff(ids, prepend=-1)).tolist()
            for start, stop in zip(starts, [*starts[1:], len(ids)]):
                own = slice(start, stop)
                part = Values(rows[own], places[own], np.zeros(stop - start), values[own])
                self._found[self.names[ids[start]]].append(part)

    def occurrences(self, addresses: Iterable[str]) -> int:
        """Returns how many values the sample has at some addresses."""
        return sum(len(part.rows) for address in addresses for part in self._found[address])

    def values(
        self, addresses: Sequence[str], repeat_of: Callable[[str], float] = lambda _: 0.0
    ) -> list[Values]:
        """Returns the sample's values at some addresses, in one part for each shape and dtype."""
        alike = defaultdict(list)
        for address in addresses:
            repeat = repeat_of(address)
            for part in self._found[address]:
                key = part.values.shape[1:], part.values.dtype
                alike[key].append(part._replace(repeats=part.repeats + repeat))
        joined = []
        for parts in alike.values():
            rows, order, repeats, values = zip(*parts)
            whole = values[0] if len(values) == 1 else torch.cat(values)
            rows, order, repeats = map(np.concatenate, (rows, order, repeats))
            joined.append(Values(rows, order, repeats, whole))
        return joined


def counters_of(addresses: Sequence[str], most: int) -> tuple[bool, ...]:
    """Returns, for each number in the addresses of one stem, whether it counts repeats.

    A number counts repeats if it takes more than `most` different values.
    """
    numbers = zip(*(split_address(address)[1] for address in addresses))
    return tuple(len(set(each)) > most for each in numbers)


def grouped(addresses: Sequence[str], counters: Sequence[bool]) -> list[list[str]]:
    """Divides the addresses of one stem into groups that differ only in their counters."""
    groups = defaultdict(list)
    for address in addresses:
        groups[without_counters(address, counters)].append(address)
    return list(groups.values())


def common_shape(shapes: Iterable[Sequence[int]]) -> tuple[int | None, ...] | None:
    """Returns the shape that some shapes have in common, with None for each side that differs.

    The result is None if the shapes differ in their number of dimensions.
    """
    distinct = set(map(tuple, shapes))
    if len(set(map(len, distinct))) != 1:
        return None
    return tuple(each[0] if len(set(each)) == 1 else None for each in zip(*distinct))


def is_whole(forms: Iterable[Any]) -> bool:
    """Returns whether all of some `Address` records have an integer or boolean dtype."""
    return not any(form.dtype.is_floating_point or form.dtype.is_complex for form in forms)


def unique_names(names: Mapping[str, str | None]) -> dict[str, str]:
    """Filters a mapping from addresses to names, and keeps the names that only one address has."""
    uses = Counter(names.values())
    return {address: name for address, name in names.items() if name and uses[name] == 1}
