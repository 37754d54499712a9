"""Sends rows between processes as one buffer: each tensor sent would cost a descriptor."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tracestore.storage.columnar import columns
from tracestore.storage.columnar.columns import make_column
from tracestore.storage.columnar.rows import Rows, Table
from tracestore.storage.columnar.site_table import SiteTable, split_lines
from tracestore.storage.columnar.unpacking import VariableIndex

_SHARED_FROM = 1 << 18  # Below this a pipe is quicker than shared memory.


def flatten(rows: Rows) -> tuple[Any, ...]:
    """Returns the arguments from which `unflatten` rebuilds some rows. They include only the sites
    that the rows use."""
    site_table, wanted = rows.site_table, _wanted_columns(rows)
    used, ids = np.unique(rows.site_ids(), return_inverse=True)
    parts = [
        columns.as_bytes(ids.astype(np.uint32)) if column == columns.SITES else rows.data(column)
        for column in wanted
    ]
    buffer: Any = b"".join(parts)
    if len(buffer) >= _SHARED_FROM and torch.utils.data.get_worker_info() is not None:
        shared = torch.empty(len(buffer), dtype=torch.uint8, device="cpu").share_memory_()
        shared.numpy()[:] = np.frombuffer(buffer, np.uint8)
        buffer = shared
    sizes = np.array([rows.sizes(column) for column in wanted], np.int64)
    texts = b"\n".join([site_table.texts[number] for number in used.tolist()])
    dictionary = (site_table.location, site_table.hidden)
    return buffer, wanted, sizes.reshape(len(wanted), rows.count), texts, dictionary


def unflatten(
    buffer: Any, wanted: list[int], sizes: np.ndarray, texts: bytes, dictionary: tuple[Any, ...]
) -> Rows:
    """Rebuilds rows from the result of `flatten`."""
    data = memoryview(buffer if isinstance(buffer, bytes) else buffer.numpy())
    edges = columns.boundaries(sizes.sum(axis=1)).tolist()
    table = Table(
        (column, make_column(data[start:stop], own))
        for column, own, start, stop in zip(wanted, sizes, edges, edges[1:])
    )
    return Rows.of(table, sizes.shape[1], SiteTable(split_lines(texts), *dictionary))


def _wanted_columns(rows: Rows) -> list[int]:
    """Returns all columns except those that hold only observations which the user left out."""
    site_table = rows.site_table
    if not site_table.hidden:
        return list(range(rows.width))
    variables = VariableIndex(rows)
    shown = (site_table.large[variables.sites] > 0) & site_table.visible[variables.sites]
    slots = np.unique(variables.slots[shown]).tolist()
    return [*range(columns.LARGE), *(c for slot in slots for c in columns.large_columns(slot))]
