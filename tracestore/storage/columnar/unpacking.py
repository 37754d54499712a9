"""Finds the bytes of each variable in some rows."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence

import numpy as np

from tracestore.errors import UnstorableError
from tracestore.lazy import cached_property
from tracestore.storage.columnar import columns, sparse
from tracestore.storage.columnar.columns import boundaries, expand_ranges
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.site_table import value_in_extras, value_in_parameters
from tracestore.trace import forms, limits
from tracestore.trace.site import CONTROLLED, OBSERVED, Site

# Sorting the variables by site pays once so many searches have gone through so many each.
_SCANS, _LONG_SCAN = 8, 8192


class VariableIndex:
    """Numbers the variables of some rows, trace after trace, and finds each one's bytes.

    Attributes:
        sites: The site of each variable.
        edges: Where each trace's variables start, and where the last one's end.
    """

    def __init__(self, rows: Rows) -> None:
        self.rows, self.site_table = rows, rows.site_table
        sizes = rows.sizes(columns.SITES)
        if (sizes % 4).any() or (sizes > 4 * limits.VARIABLES).any():
            raise rows.misfit(columns.SITES)
        self._lengths = sizes // 4
        self.edges = boundaries(self._lengths)
        self.sites = rows.array(columns.SITES, np.uint32, self.edges[-1]).astype(np.intp)
        self._places: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._scans = 0

    @cached_property
    def owners(self) -> np.ndarray:
        """The row of each variable."""
        return np.arange(self.rows.count).repeat(self._lengths)

    @cached_property
    def positions(self) -> np.ndarray:
        """How many variables of its own kind come before each one in its trace."""
        kinds, positions = self.site_table.kinds.take(self.sites), np.empty_like(self.sites)
        for kind in np.bincount(kinds).nonzero()[0].tolist():
            chosen = (kinds == kind).nonzero()[0]
            firsts = chosen.searchsorted(self.edges)
            positions[chosen] = np.arange(len(chosen)) - firsts.take(self.owners.take(chosen))
        return positions

    @cached_property
    def slots(self) -> np.ndarray:
        """How many large observations come before each variable in its trace."""
        # These are stored without their zeros, so the limit on a block doesn't bound them.
        sizes = self.site_table.large_sizes[self.sites]
        ends = boundaries(sizes).take(self.edges)
        if (ends[1:] - ends[:-1] > limits.TRACE_BYTES).any():
            raise self.rows.damaged(f"a trace is past the limit of {limits.TRACE_BYTES:,} bytes")
        return self._count_before(sizes > 0)

    def site(self, variable: int) -> Site:
        """Returns the site of a variable."""
        return self.site_table.sites[self.sites[variable]]

    def find(self, sites: Sequence[int], start: int, stop: int) -> np.ndarray:
        """Returns the variables in the rows from `start` to `stop` that have one of these sites, in
        ascending order."""
        first, last = self.edges.item(start), self.edges.item(stop)
        self._scans += (long := last - first > _LONG_SCAN)
        if not long or self._scans <= _SCANS:
            own = self.sites[first:last]
            return (
                first + (own == sites[0] if len(sites) == 1 else np.isin(own, sites)).nonzero()[0]
            )
        bases = np.array(sites, np.int64) * len(self.sites)
        lows, highs = self._by_site.searchsorted([bases + first, bases + last])
        return np.sort(self._by_site[expand_ranges(lows, highs - lows)] % len(self.sites))

    @cached_property
    def _by_site(self) -> np.ndarray:
        """The variables sorted by site. Each is encoded as its site times the number of variables,
        plus its own number."""
        return np.sort(self.sites * len(self.sites) + np.arange(len(self.sites)))

    def values(self, variables: np.ndarray, site: Site) -> np.ndarray:
        """Returns a new [variables, bytes] matrix of array values, which all have the form of
        `site`."""
        if site.large:
            return self._large(variables, site.value_size)
        if site.kind == CONTROLLED:
            column = columns.PARAMETERS if value_in_parameters(site) else columns.LATENTS
        else:
            column = columns.OBSERVED if site.kind == OBSERVED else columns.EXTRAS
        return self.gather(column, variables, 0, site.value_size)

    def distributions(self, variables: np.ndarray, site: Site) -> np.ndarray:
        """Returns the bytes of some variables' distribution parameters, with a row for each."""
        if site.kind == CONTROLLED:
            column, skip = columns.PARAMETERS, value_in_parameters(site)
        else:
            column, skip = columns.EXTRAS, value_in_extras(site)
        return self.gather(column, variables, skip, site.distribution_size)

    def contents(self, variable: int) -> tuple[Site, bytes, bytes, bytes]:
        """Returns one variable's site, and the bytes of its value, its distribution and its
        notes."""
        site = self.site(variable)
        extras = self._cell(columns.EXTRAS, variable)
        skip, notes = value_in_extras(site), extras[len(extras) - site.notes_size :]
        value, distribution = extras[:skip], extras[skip : len(extras) - site.notes_size]
        if site.kind == CONTROLLED:
            parameters, skip = self._cell(columns.PARAMETERS, variable), value_in_parameters(site)
            value = parameters[:skip] if skip else self._cell(columns.LATENTS, variable)
            distribution = parameters[skip:]
        elif site.large:
            value = self._large(np.array([variable]), site.value_size).tobytes()
        elif site.kind == OBSERVED:
            value = self._cell(columns.OBSERVED, variable)
        elif site.value == forms.JSON:
            value = self._lines[variable]
        return site, value, distribution, notes

    def check(self) -> None:
        """Raises unless every column holds just what the sites call for."""
        for column in (columns.LATENTS, columns.PARAMETERS, columns.OBSERVED, columns.EXTRAS):
            self._locate(column)
        try:
            for line in set(self._lines.values()):
                limits.check_items(line)
                json.loads(line)
        except (ValueError, RecursionError, UnstorableError) as error:
            raise self.rows.damaged(f"a stored value is malformed: {error}") from None
        sizes = self.site_table.large_sizes[self.sites]
        large = np.flatnonzero(sizes)
        slots, stored = self.slots[large], (self.rows.width - columns.LARGE + 1) // 2
        for slot in range(max(slots.max(initial=-1) + 1, stored)):
            chosen, expected = large[slots == slot], np.zeros(self.rows.count, np.int64)
            expected[self.owners[chosen]] = sizes[chosen]
            sparse.check(self.rows, slot, expected)

    @cached_property
    def _lines(self) -> dict[int, bytes]:
        """The JSON text of each variable whose value isn't an array."""
        textual = np.flatnonzero(self.site_table.textual[self.sites]).tolist()
        *lines, rest = bytes(self.rows.data(columns.TEXT)).split(b"\n")
        if rest or len(lines) != len(textual):
            raise self.rows.misfit(columns.TEXT)
        return dict(zip(textual, lines))

    def _count_before(self, chosen: np.ndarray) -> np.ndarray:
        """Returns, for each variable, how many chosen variables come before it in its trace."""
        before = boundaries(chosen)
        return before[:-1] - before[self.edges[:-1]][self.owners]

    def _locate(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a column's bytes, and the offset in them at which each variable's bytes start."""
        if column not in self._places:
            if column == columns.LATENTS:
                sizes = 4 * self.site_table.widths[self.sites]
            elif column == columns.PARAMETERS:
                sizes = self.site_table.parameters_sizes[self.sites]
            elif column == columns.OBSERVED:
                sizes = self.site_table.observed_sizes[self.sites]
            else:
                sizes = self.site_table.extras_sizes[self.sites]
            starts = boundaries(sizes)
            ends = starts.take(self.edges)
            if (ends[1:] - ends[:-1]).tobytes() != self.rows.sizes(column).tobytes():
                raise self.rows.misfit(column)
            self._places[column] = self.rows.array(column, np.uint8, starts[-1]), starts
        return self._places[column]

    def _cell(self, column: int, variable: int) -> bytes:
        data, starts = self._locate(column)
        return data[starts[variable] : starts[variable + 1]].tobytes()

    def gather(self, column: int, variables: np.ndarray, skip: int, size: int) -> np.ndarray:
        """Returns a [variables, size] matrix of each variable's bytes in a column, after `skip`
        bytes."""
        if not size:
            return np.empty((len(variables), 0), np.uint8)
        data, starts = self._locate(column)
        count = len(data) - skip - size + 1
        windows: np.ndarray = np.ndarray(count, f"V{size}", data.data, skip, (1,))
        return windows[starts.take(variables)].view(np.uint8).reshape(-1, size)

    def _large(self, variables: np.ndarray, size: int) -> np.ndarray:
        """Returns a [variables, size] matrix of the bytes of some large observations."""
        owners, slots = self.owners[variables], self.slots[variables]
        breaks = ((owners[1:] - owners[:-1] != 1) | (slots[1:] != slots[:-1])).nonzero()[0] + 1
        edges = [0, *breaks.tolist(), len(variables)]
        parts = [
            sparse.decode(
                self.rows.cut(int(owners[a]), int(owners[a]) + b - a), int(slots[a]), size
            )
            for a, b in itertools.pairwise(edges)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
