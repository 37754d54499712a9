"""Packs `Trace` objects into rows, one at a time."""

from __future__ import annotations

import struct
from array import array
from functools import lru_cache
from itertools import zip_longest

import xxhash

from tracestore.storage.columnar import columns, sparse
from tracestore.storage.columnar.columns import (
    IDENTITY_STRUCT,
    LARGE,
    LATENTS,
    PARAMETERS,
    TEXT,
    make_column,
    structure_key,
)
from tracestore.storage.columnar.rows import Rows, Table
from tracestore.storage.columnar.site_table import SiteTable, value_in_parameters
from tracestore.trace import forms, limits
from tracestore.trace.site import CACHED_SITES, CONTROLLED, OBSERVED, Site
from tracestore.trace.trace import Trace
from tracestore.trace.variable import to_bytes

_pack_weight = struct.Struct("<d").pack
_LAYOUTS = 256  # The common structures come early, and the rare ones aren't worth keeping.
_ROW_OVERHEAD = 500  # About what Python spends on the objects of one row.


@lru_cache(maxsize=CACHED_SITES)
def columns_of(site: Site) -> tuple[int, int]:
    """Returns the column of a site's value and the column of its distribution. Notes are always in
    EXTRAS.

    A value in PARAMETERS is a choice that isn't float32, and has a converted copy in LATENTS.
    """
    if site.kind == CONTROLLED:
        return PARAMETERS if value_in_parameters(site) else LATENTS, PARAMETERS
    if site.kind == OBSERVED:
        return LARGE if site.large else columns.OBSERVED, columns.EXTRAS
    return TEXT if site.value == forms.JSON else columns.EXTRAS, columns.EXTRAS


class Packer:
    """Gathers traces, to hand them over as rows.

    Attributes:
        size: About how many bytes of memory the gathered traces take.
    """

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}
        self._layouts: dict[tuple[Site, ...], tuple[bytes, bytes]] = {}
        self._rows: list[tuple[bytes, ...]] = []
        self.size = 0

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, trace: Trace, origin: int, row: int, check: int | None = 0) -> None:
        """Adds a trace under an id. With `check=None` the check is a digest of its content."""
        variables = list(map(to_bytes, trace.variables))
        sites = tuple([variable[0] for variable in variables])
        structure, ids = self._layouts.get(sites) or self._lay_out(sites)
        parts: list[list[bytes]] = [[], [], [], [], []]  # From LATENTS to TEXT.
        large: list[bytes] = []
        unpacked = 0
        for site, value, distribution, notes in variables:
            column, beside = columns_of(site)
            if column == LARGE:
                large += sparse.encode(value)
                unpacked += len(value) - len(large[-2]) - len(large[-1])
            else:
                parts[column - LATENTS].append(value + b"\n" if column == TEXT else value)
                if column == PARAMETERS:
                    parts[0].append(forms.as_float32(value, site.value[1]))
            parts[beside - LATENTS].append(distribution)
            if notes:
                parts[columns.EXTRAS - LATENTS].append(notes)
        weight = _pack_weight(trace.log_importance_weight)
        cells = [structure, b"", weight, ids, *map(b"".join, parts), *large]
        if check is None:
            content = (cells[0], cells[columns.LATENTS], cells[columns.OBSERVED], *large)
            check = xxhash.xxh3_64_intdigest(b"".join(content))
        cells[columns.IDENTITY] = IDENTITY_STRUCT.pack(origin, row, check)
        size = sum(map(len, cells))
        if size + unpacked > limits.TRACE_BYTES or len(sites) > limits.VARIABLES:
            check_limits(size + unpacked, len(sites))
        self._rows.append(tuple(cells))  # The garbage collector stops visiting a tuple of bytes.
        self.size += size + _ROW_OVERHEAD

    def finish(self) -> Rows:
        """Returns the rows gathered so far, and empties the packer."""
        rows, site_table = self._rows, SiteTable(list(self._numbers))
        self._numbers, self._layouts, self._rows, self.size = {}, {}, [], 0
        table = Table(
            (column, make_column(b"".join(cells), list(map(len, cells))))
            for column, cells in enumerate(zip_longest(*rows, fillvalue=b""))
        )
        return Rows.of(table, len(rows), site_table)

    def _lay_out(self, sites: tuple[Site, ...]) -> tuple[bytes, bytes]:
        """Returns the cells of STRUCTURE and SITES for a trace with these sites."""
        numbers = self._numbers
        ids = array("I", [numbers.setdefault(site.text, len(numbers)) for site in sites])
        layout = structure_key(sites), ids.tobytes()
        if len(self._layouts) < _LAYOUTS:
            self._layouts[sites] = layout
        return layout


def check_limits(size: int, variables: int) -> None:
    """Raises if a trace of `size` bytes with so many variables is too large to be stored."""
    limits.check("the size of a trace in bytes", size, limits.TRACE_BYTES)
    limits.check("the number of variables in a trace", variables, limits.VARIABLES)
