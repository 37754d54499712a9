"""Finds values that a model should have drawn afresh, and didn't.

Equal values prove nothing: discrete ones recur, and among millions of float32 numbers so do
continuous ones. What chance doesn't explain is that equal values are *followed* by equal values in
the next trace, as when a copied generator goes through its stream again. If the runs are
independent, that happens only as often as the following value occurs at all, whatever its
distribution. So the likelihood ratio of "a third of repeats go on" to "independent" has the mean
1, and by Markov's inequality passes e^25 for a sound address less than once in 10^10 datasets.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from tracestore.jobs.shelf_rows import (
    ids_of,
    with_used_sites,
)
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import looks_random
from tracestore.storage.columnar.encoding import Cells
from tracestore.storage.columnar.nonfinite import by_form, float_size
from tracestore.storage.columnar.rows import Rows, unite
from tracestore.storage.columnar.tally import as_floats
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace.site import CONTROLLED, OBSERVED, RESULT, TAG, Site

#: With fewer traces than this, values may well be equal by chance.
FEWEST_TRACES = 20

_EVIDENCE = 25
_STRETCH, _MOST_SEEDS = 192, 16
_WAITING_BYTES, _BLOCK_BYTES = 8 << 20, 96 << 10  # A part may keep its whole block in memory.
# Only this many variables are taken from the start and the end of a trace. A large sample takes
# fewer, to bound its memory.
_VARIABLES, _FEWEST_VARIABLES, _SAMPLE_VARIABLES = 64, 8, 2_000_000
WHOLE_NUMBERS = 2.0**23  # From this size on, every float32 is a whole number.
# A series is the values at one address, or the first or the last elements of those values.
_DRAW = np.dtype(
    [("series", "u8"), ("origin", "u8"), ("row", "u8"), ("digest", "u8"), ("tag", "?")]
)


@dataclass(frozen=True)
class Repeat:
    """Two traces, by their numbers, of which the second repeats a value of the first."""

    first: int
    second: int
    same_seed: bool


@dataclass(frozen=True)
class SamplePlan:
    """Picks traces by their numbers, so that a repeat shows at any distance, in any order on disk.

    It takes the first `spacing` traces of a seed, and a short stretch every `spacing` after them.
    Wherever the stream starts again, the next stretch then repeats some of those first traces.

    Attributes:
        thinning: Only one seed in this many gives more than its first few traces.
        variables: How many variables to take from each trace.
    """

    spacing: int
    thinning: int
    variables: int

    @classmethod
    def across(cls, traces: int, seeds: int) -> SamplePlan:
        """Returns the plan for a dataset with these numbers of traces and seeds."""
        spacing = max(math.isqrt(_STRETCH * traces // max(seeds, 1)), 8 * _STRETCH)
        thinning = max(seeds // _MOST_SEEDS, 1)
        sample = max(min(2 * spacing * seeds // thinning, traces), 1)
        variables = min(max(_SAMPLE_VARIABLES // sample, _FEWEST_VARIABLES), _VARIABLES)
        return cls(spacing, thinning, variables)

    def places(self, rows: Rows) -> list[int]:
        """Returns the places of the sampled traces among some rows."""
        ids = ids_of(rows)
        numbers, spacing = ids["row"], np.uint64(self.spacing)
        marked = (numbers < spacing) | (numbers % spacing < _STRETCH)
        marked &= ids["origin"] % np.uint64(self.thinning) == 0
        return np.flatnonzero(
            (marked | (numbers < 2 * FEWEST_TRACES)) & (ids["check"] != 0)
        ).tolist()


class DrawDigests:
    """Collects digests of the floats in generated traces, in order to find repeated draws.

    Whole numbers are taken to be discrete, and are left out.
    """

    def __init__(self, variables: int = _VARIABLES) -> None:
        self._first, self._last = variables - variables // 4, variables // 4
        self._parts = [np.empty(0, _DRAW)]
        self._addresses: dict[int, str] = {}
        self._choices: set[int] = set()
        self._values: dict[str, np.ndarray] = {}
        self._kinds: set[str] = set()

    def add(self, rows: Rows, in_order: bool = False) -> None:
        """Adds the digests of some traces.

        With `in_order`, the traces count as one seed's, in the order in which they come.
        """
        variables = VariableIndex(rows)
        ids = ids_of(rows)
        if in_order:
            ids = ids.copy()
            ids["origin"], ids["row"] = 0, np.arange(rows.count)
        owners, places = variables.owners, np.arange(len(variables.sites))
        chosen = (places - variables.edges[owners] < self._first) | (
            variables.edges[owners + 1] - places <= self._last
        )
        # Traces that a writer was given have no check, and may repeat a design on purpose.
        chosen = np.flatnonzero(chosen & (ids["check"] != 0)[owners])
        series = np.zeros(len(rows.site_table.texts), np.uint64)
        numbers, examples = np.unique(variables.sites[chosen], return_index=True)
        for number in numbers.tolist():
            series[number] = self._series(rows.site_table.sites[number])
        for example in chosen[examples][:_VARIABLES, None]:
            if float_size(site := variables.site(example[0])) and site.address not in self._values:
                values = as_floats(variables.values(example, site), site).reshape(-1)
                self._values[site.address] = values[values != 0][:_VARIABLES]
        for group, site in by_form(variables, chosen):
            for part, (kept, digests) in enumerate(_series_digests(variables, group, site)):
                draws, own = np.empty(len(kept), _DRAW), ids[owners[kept]]
                draws["series"] = series[variables.sites[kept]] + np.uint64(part)
                draws["origin"], draws["row"] = own["origin"], own["row"]
                draws["digest"], draws["tag"] = digests, site.kind in (TAG, RESULT)
                self._parts.append(draws)

    def update(self, other: DrawDigests) -> None:
        self._parts += other._parts
        self._addresses |= other._addresses
        self._choices |= other._choices
        self._values |= other._values
        self._kinds |= other._kinds

    @property
    def has_observations(self) -> bool:
        return OBSERVED in self._kinds

    def drawn_size(self, address: str) -> float:
        """Returns the magnitude of a value at an address if it looks drawn at random, or else 0."""
        numbers = self._values.get(address, np.empty(0))
        return float(abs(numbers[looks_random(numbers)]).max(initial=0))

    def repeats(self) -> dict[str, Repeat]:
        """Returns the addresses at which traces repeat one another, each with an example."""
        draws = self._in_order()
        series, digests, origins = draws["series"], draws["digest"], draws["origin"]
        order = np.lexsort((digests, series))
        first, second = order[:-1], order[1:]
        goes_on = np.r_[(series[1:] == series[:-1]) & (origins[1:] == origins[:-1]), False]
        pairs = (series[first] == series[second]) & (digests[first] == digests[second])
        pairs &= goes_on[first] & goes_on[second]
        # A tag may be a counter or the time of day, so it counts only if there is nothing else.
        only_tags = self._kinds.isdisjoint((CONTROLLED, OBSERVED))
        pairs &= ~draws["tag"][first] | (only_tags & (second > first + 1))
        first, second = first[pairs], second[pairs]
        if not len(first):
            return {}
        hits = digests[first + 1] == digests[second + 1]
        # Each seed has frequencies of its own, since it may have another prior.
        frequencies = _group_sizes(series, origins, digests) / _group_sizes(series, origins)
        evidence = np.log((2 + hits / frequencies[second + 1]) / 3)
        names, inverse = np.unique(series[first], return_inverse=True)
        found: dict[str, Repeat] = {}
        for at in np.flatnonzero(np.bincount(inverse, evidence) > _EVIDENCE).tolist():
            example = np.flatnonzero((inverse == at) & (evidence > 0))
            example = example[np.argmin(second[example])]
            one, other = draws[first[example]], draws[second[example]]
            repeat = Repeat(int(one["row"]), int(other["row"]), one["origin"] == other["origin"])
            found.setdefault(self._addresses[int(names[at]) & ~3], repeat)
        return dict(sorted(found.items()))

    def has_equal_values(self) -> bool:
        """Says whether two traces agree at an address whose values look drawn at random."""
        draws = np.concatenate(self._parts)
        series = np.unique(draws["series"][_group_sizes(draws["series"], draws["digest"]) > 1])
        return any(self.drawn_size(self._addresses[each & ~3]) for each in series.tolist())

    def constant_choices(self) -> list[str]:
        """Returns the addresses of continuous choices that have one value in all traces of a
        seed."""
        draws = self._in_order()
        draws = draws[np.isin(draws["series"], np.fromiter(self._choices, np.uint64))]
        sizes = _group_sizes(draws["series"], draws["origin"])
        alike = _group_sizes(draws["series"], draws["origin"], draws["digest"])
        constant = np.unique(draws["series"][(alike == sizes) & (sizes >= FEWEST_TRACES)])
        return sorted(self._addresses[series] for series in constant.tolist())

    def _series(self, site: Site) -> int:
        """Registers a site, and returns the number of its first series. The lowest two bits are
        left free to tell the series of one address apart."""
        series = xxh3_64_intdigest(site.address.encode(errors="surrogatepass")) & ~3
        self._addresses[series] = site.address
        self._kinds.add(site.kind)
        if site.kind == CONTROLLED and "Delta" not in str(site.distribution):
            self._choices.add(series)
        return series

    def _in_order(self) -> np.ndarray:
        draws = np.concatenate(self._parts)
        return draws[np.lexsort((draws["row"], draws["origin"], draws["series"]))]


def draws_of(parts: Iterable[Rows], variables: int = _VARIABLES) -> DrawDigests:
    """Returns the digests of some traces. Parts are joined first, since each call of `add` has a
    fixed cost."""
    draws, waiting, size = DrawDigests(variables), list[Rows](), 0
    for rows in parts:
        if size > _WAITING_BYTES:
            draws.add(unite(waiting))
            waiting, size = [], 0
        waiting.append(with_used_sites(rows))
        size += _BLOCK_BYTES + int(waiting[-1].row_bytes().sum())
    if waiting:
        draws.add(unite(waiting))
    return draws


def fixed_observations(chunks: Iterable[Rows]) -> list[str]:
    """Returns the observed addresses if all traces have the same observations, and else nothing.

    It stops reading as soon as two traces differ.
    """
    addresses: list[str] = []
    seen, count = set[tuple[bytes, ...]](), 0
    for rows in chunks:
        if not count:
            sites = map(rows.site_table.site, rows.cut(0, 1).site_ids().tolist())
            addresses = [site.address for site in sites if site.kind == OBSERVED]
        forms = rows.structures()["observations"]
        if not addresses or (forms != forms[0]).any():
            return []
        cells = [Cells(rows, c) for c in (columns.OBSERVED, *range(columns.LARGE, rows.width))]
        if any(each.shared is None for each in cells):
            return []
        seen.add((forms[0].tobytes(), *(each.shared for each in cells if each.shared)))
        if len(seen) > 1:
            return []
        count += rows.count
    return addresses if count >= FEWEST_TRACES else []


def _series_digests(
    variables: VariableIndex, group: np.ndarray, site: Site
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the variables that may be continuous, with their digests.

    It does so for whole values, and then for their first and last elements.
    """
    if not float_size(site):
        return
    if site.large:  # The stored bytes are hashed, which are far fewer if most are zero.
        digests = [
            xxh3_64_intdigest(variables.rows.cut(row, row + 1).data(columns.large_columns(slot)[0]))
            for row, slot in zip(variables.owners[group].tolist(), variables.slots[group].tolist())
        ]
        yield group, np.array(digests, np.uint64)
        return
    values = variables.values(group, site)
    numbers = as_floats(values, site).reshape(len(group), -1)
    with np.errstate(invalid="ignore"):
        continuous = (numbers != np.floor(numbers)) | (abs(numbers) >= WHOLE_NUMBERS)
    continuous &= np.isfinite(numbers)
    if numbers.shape[1] > 1:
        kept = continuous.any(1)
        yield group[kept], np.array([xxh3_64_intdigest(row) for row in values[kept]], np.uint64)
    for element in (0, -1)[: numbers.shape[1]]:
        kept = continuous[:, element]
        yield group[kept], numbers[kept, element].view(np.uint64)


def _group_sizes(*keys: np.ndarray) -> np.ndarray:
    """Returns, for each item, how many items agree with it in all keys."""
    order = np.lexsort(keys)
    starts = np.zeros(len(order), bool)
    for key in keys:
        starts[1:] |= key[order[1:]] != key[order[:-1]]
    groups, sizes = np.cumsum(starts), np.empty(len(order), np.int64)
    sizes[order] = np.bincount(groups)[groups]
    return sizes
