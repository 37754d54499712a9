"""Packs many traces from their statements, with array operations and no loop over the traces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import xxhash

from tracestore.storage.columnar import columns, sparse
from tracestore.storage.columnar.columns import Column, as_bytes, boundaries, make_column
from tracestore.storage.columnar.encoding import repeated_column
from tracestore.storage.columnar.packing import check_limits, columns_of
from tracestore.storage.columnar.rows import Rows, Table
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.trace import forms
from tracestore.trace.executed import Executed, byte_rows, cells, take_rows
from tracestore.trace.site import Site

#: Some rows, or None for all, and the bytes that each of them adds to a column.
Part = tuple[np.ndarray | None, np.ndarray]

_NEWLINE = np.frombuffer(b"\n", np.uint8)[None]
_ODD = np.uint64(0x9E3779B97F4A7C15)


def pack_statements(
    statements: Sequence[Executed],
    weights: np.ndarray,
    origin: int,
    first_row: int,
    check: int | None = 0,
) -> Rows:
    """Returns the rows that `Packer` would make of the same traces, one for each weight.

    With `check=None` the check in their ids is a digest of the content of them all.
    """
    count, numbers = len(weights), dict[Site, int]()
    parts: dict[int, list[Part]] = defaultdict(list)
    for each in statements:
        site, value = each.sites[0], each.value
        ids = np.array([numbers.setdefault(own, len(numbers)) for own in each.sites], np.uint32)
        ids = ids if each.which is None else ids[each.which]
        column, beside = columns_of(site)
        added = [(columns.SITES, ids.view(np.uint8).reshape(-1, 4)), (column, value)]
        if column == columns.PARAMETERS:
            floats = np.frombuffer(forms.as_float32(value.tobytes(), site.value[1]), np.uint8)
            added.append((columns.LATENTS, floats.reshape(len(value), 4 * site.width)))
        added += [(columns.TEXT, _NEWLINE)] * (column == columns.TEXT)
        added += [(beside, matrix) for matrix in each.distribution]
        added += [(columns.EXTRAS, matrix) for matrix in each.notes]
        for target, matrix in added:
            if matrix.shape[1]:
                parts[target].append((each.rows, matrix))

    parts[columns.WEIGHT] = [(None, byte_rows(weights.astype(np.float64).tobytes(), count))]
    table = _large_columns(parts.pop(columns.LARGE, []), count)
    table.update({column: _interleaved(own, count) for column, own in parts.items()})
    rows = Rows.of(table, count, SiteTable([site.text for site in numbers]))
    table[columns.STRUCTURE] = _structures(rows, list(numbers), parts[columns.SITES])
    if check is None:
        digest = xxhash.xxh3_64()
        for column in (columns.LATENTS, columns.OBSERVED, *range(columns.LARGE, table.width)):
            digest.update(table[column].data)
        check = digest.intdigest()
    identities = np.empty(count, columns.IDENTITY_FIELDS)
    identities["origin"], identities["check"] = np.array([origin, check], ">u8")[:, None]
    identities["row"] = np.arange(first_row, first_row + count, dtype=np.uint64)
    table[columns.IDENTITY] = Column(as_bytes(identities), columns.IDENTITY_STRUCT.size, None)
    return rows


def _interleaved(parts: list[Part], count: int) -> Column:
    """Returns a column in which each row has the bytes of the parts that include it, in order."""
    # Statements in a row often have the same mask, and then move as one.
    stretches = [list(own) for _, own in groupby(parts, lambda part: id(part[0]))]
    merged = [(own[0][0], _side_by_side([matrix for _, matrix in own])) for own in stretches]
    if len(merged) == 1 and merged[0][0] is None:
        matrix = merged[0][1]
        if len(matrix) == 1:
            return repeated_column(matrix.tobytes(), count)
        return Column(as_bytes(matrix), matrix.shape[1], None)
    sizes = np.zeros(count, np.int64)
    for rows, matrix in merged:
        sizes[_all_or(rows)] += matrix.shape[1]
    edges = boundaries(sizes)
    column, ends = np.empty(edges[-1], np.uint8), edges[:-1].copy()
    for rows, matrix in merged:
        size, starts = matrix.shape[1], ends[_all_or(rows)]
        windows: np.ndarray = np.ndarray(len(column) - size + 1, f"V{size}", column, 0, (1,))
        windows[starts] = cells(matrix)
        ends[_all_or(rows)] = starts + size
    return Column(column.data, 0, edges.data)


def _side_by_side(matrices: list[np.ndarray]) -> np.ndarray:
    """Joins matrices of bytes along their columns. One with a single row is repeated for all
    rows."""
    if len(matrices) == 1:
        return matrices[0]
    count, width = max(map(len, matrices)), sum(matrix.shape[1] for matrix in matrices)
    joined, start = np.empty((count, width), np.uint8), 0
    for matrix in matrices:
        np.ndarray(count, f"V{matrix.shape[1]}", joined, start, (width,))[:] = cells(matrix)
        start += matrix.shape[1]
    return joined


def _large_columns(parts: list[Part], count: int) -> Table:
    """Returns the columns of the large observations. A row's first one goes into slot 0, its second
    into slot 1, and so on."""
    slots, by_slot = np.zeros(count, np.int64), defaultdict(list)
    for chosen, matrix in parts:
        rows = np.arange(count) if chosen is None else chosen
        for slot in np.unique(slots[rows]).tolist():
            own = np.flatnonzero(slots[rows] == slot)
            values = take_rows(matrix, own) if len(own) < len(rows) else matrix
            values = np.broadcast_to(values, (len(own), matrix.shape[1]))
            by_slot[slot].append((rows[own], sparse.encode_rows(values)))
        slots[rows] += 1
    table = Table()
    for slot, found in by_slot.items():
        owners = np.concatenate([rows for rows, _ in found])
        for column, pieces in zip(columns.large_columns(slot), zip(*(pair for _, pair in found))):
            data, own_sizes = (np.concatenate(each) for each in zip(*pieces))
            if len(found) > 1:
                mixed = Rows.of(
                    Table({0: make_column(data, own_sizes)}), len(owners), SiteTable([])
                )
                data = np.frombuffer(mixed.take(np.argsort(owners)).data(0), np.uint8)
            sizes = np.zeros(count, np.int64)
            sizes[owners] = own_sizes
            table[column] = make_column(data, sizes)
    return table


def _structures(rows: Rows, sites: list[Site], parts: list[Part]) -> Column:
    """Returns the STRUCTURE column. Its cell is worked out once for each distinct sequence of
    sites."""
    chosen_rows, inverse = rows.cut(0, 1), None
    if any(chosen is not None or len(ids) > 1 for chosen, ids in parts):
        marks = np.array([xxhash.xxh3_64_intdigest(site.text) for site in sites], np.uint64)
        paths = np.zeros(rows.count, np.uint64)
        for chosen, ids in parts:
            own = _all_or(chosen)
            paths[own] = paths[own] * _ODD + marks[ids.view(np.uint32)[:, 0]]
        firsts, inverse = columns.label(paths)
        chosen_rows = rows.take(firsts, [columns.SITES])
    every, edges = chosen_rows.site_ids(), boundaries(chosen_rows.sizes(columns.SITES) // 4)
    sizes = [site.value_size + site.distribution_size + site.notes_size for site in sites]
    largest = np.diff(boundaries(np.array(sizes, np.int64)[every])[edges]).max()
    check_limits(int(largest), int(np.diff(edges).max()))
    own_sites = list(map(sites.__getitem__, every.tolist()))
    spans = map(slice, edges[:-1].tolist(), edges[1:].tolist())
    keys = b"".join(map(columns.structure_key, map(own_sites.__getitem__, spans)))
    if inverse is None:
        return repeated_column(keys, rows.count)
    size = columns.STRUCTURE_STRUCT.size
    return Column(as_bytes(np.frombuffer(keys, f"V{size}").take(inverse)), size, None)


def _all_or(rows: np.ndarray | None) -> np.ndarray | slice:
    return slice(None) if rows is None else rows
