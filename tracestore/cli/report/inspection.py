"""Reads a sample of whole traces, to find their addresses, values and sizes on disk."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tracestore.cli.report.sampling import choose_positions
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.block import Block
from tracestore.storage.columnar.tally import Tally, as_floats
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.storage.store import Store
from tracestore.trace import forms
from tracestore.trace.site import LARGE_BYTES

_FEWEST_TRACES, _MOST_TRACES, _MOST_SHELVES = 16, 5000, 64
_MOST_CHOICES, _MOST_BYTES = 500_000, 256 << 20
_READS = 32
#: The mean number of elements of each tensor that are counted in its histogram.
_ELEMENTS = 16


@dataclass
class Inspection:
    """Holds what was found in a sample of whole traces.

    Attributes:
        seen: The number of traces that were read.
        occurrences: The number of those traces that have each address.
        tally: The statistics of the values that were read.
        values: Some of the numbers that were read, as a list of arrays.
        owners: The id of the address of each of those numbers, in matching arrays.
        stored: The bytes on disk that those traces take in each column. A large observation has two
            columns, and both are counted under the first.
        large: The addresses that were found in each column of large observations.
    """

    seen: int
    occurrences: np.ndarray
    tally: Tally
    owners: list[np.ndarray] = field(default_factory=lambda: [np.empty(0, np.int64)])
    values: list[np.ndarray] = field(default_factory=lambda: [np.empty(0)])
    stored: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    large: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))


def inspect(store: Store, mean_length: float) -> Inspection:
    """Reads as many traces as is quick, evenly spread over the dataset."""
    trace_bytes = sum(shelf.entry.size for shelf in store.shelves) / store.count
    affordable = min(_MOST_TRACES, _MOST_CHOICES / max(mean_length, 1), _MOST_BYTES / trace_bytes)
    positions = choose_positions(store, max(int(affordable), _FEWEST_TRACES), _MOST_SHELVES)
    occurrences = np.zeros(len(store.site_table.addresses), np.int64)
    found = Inspection(len(positions), occurrences, Tally(store.site_table))
    random = np.random.default_rng(0)
    for some in np.array_split(positions, min(_READS, len(positions))):
        rows = store.read(some.tolist())
        for block, start, stop in rows.pieces:
            assert isinstance(block, Block)
            _add_sizes(found, block, stop - start)
        _add_values(found, VariableIndex(rows), random)
    return found


def _add_sizes(found: Inspection, block: Block, traces: int) -> None:
    """Adds the share of a block's bytes on disk that `traces` of its rows take."""
    keys = block[columns.STRUCTURE]
    share = traces * keys.stride / len(keys.data)
    for column, size in block.stored_sizes():
        gaps = column > columns.LARGE and (column - columns.LARGE) % 2
        found.stored[column - gaps] += size * share


def _add_values(found: Inspection, variables: VariableIndex, random: np.random.Generator) -> None:
    """Counts the addresses of some variables, and keeps a sample of their values."""
    site_table, sites = variables.site_table, variables.sites
    addresses, form_ids = site_table.address_ids[sites], site_table.form_ids[sites]
    found.occurrences += np.bincount(addresses, minlength=len(found.occurrences))
    for variable in np.flatnonzero(site_table.large_sizes[sites]).tolist():
        column, _ = columns.large_columns(int(variables.slots[variable]))
        found.large[column].add(variables.site(variable).address)
    for form_id in np.unique(form_ids):
        chosen = np.flatnonzero(form_ids == form_id)
        site = variables.site(chosen[0])
        if site.value == forms.JSON or not site.value_size:
            continue
        # Large values are slow to decode, so more elements are taken from fewer of them.
        thinning = math.ceil(site.value_size / LARGE_BYTES)
        kept = random.random(len(chosen)) * thinning < 1
        # Every address keeps at least one value.
        kept[np.unique(addresses[chosen], return_index=True)[1]] = True
        found.tally.add(variables, chosen[kept])
        numbers = as_floats(variables.values(chosen[kept], site), site).reshape(kept.sum(), -1)
        if numbers.shape[1] > _ELEMENTS * thinning:
            picks = random.integers(numbers.shape[1], size=(len(numbers), _ELEMENTS * thinning))
            numbers = np.take_along_axis(numbers, picks, 1)
        found.owners.append(np.repeat(addresses[chosen[kept]], numbers.shape[1]))
        found.values.append(numbers.reshape(-1))
