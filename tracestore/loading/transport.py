"""Sends rows between processes as one buffer: each tensor sent would cost a descriptor."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tracestore.storage import columns
from tracestore.storage.catalog import Catalog, split_lines
from tracestore.storage.columns import make_column
from tracestore.storage.rows import Rows, Table
from tracestore.storage.unpacking import Variables

_SHARED_FROM = 1 << 18  # Below this a pipe is quicker than shared memory.


def flatten(rows: Rows) -> tuple[Any, ...]:
    """Arguments for `unflatten`. Only the sites in use go along, not the whole dictionary."""
    catalog, wanted = rows.catalog, _wanted_columns(rows)
    used, ids = np.unique(rows.site_ids(), return_inverse=True)
    parts = [
        columns.as_bytes(ids.astype(np.uint32)) if column == columns.SITES else rows.data(column)
        for column in wanted
    ]
    buffer: Any = b"".join(parts)
    if len(buffer) >= _SHARED_FROM and torch.utils.data.get_worker_info() is not None:
        shared = torch.empty(len(buffer), dtype=torch.uint8).share_memory_()
        shared.numpy()[:] = np.frombuffer(buffer, np.uint8)
        buffer = shared
    sizes = np.array([rows.sizes(column) for column in wanted], np.int64)
    texts = b"\n".join([catalog.texts[number] for number in used.tolist()])
    dictionary = (catalog.location, catalog.hidden, catalog.address_ids[used])
    return buffer, wanted, sizes.reshape(len(wanted), rows.count), texts, dictionary


def unflatten(
    buffer: Any, wanted: list[int], sizes: np.ndarray, texts: bytes, dictionary: tuple[Any, ...]
) -> Rows:
    data = memoryview(buffer if isinstance(buffer, bytes) else buffer.numpy())
    edges = columns.boundaries(sizes.sum(axis=1)).tolist()
    table = Table(
        (column, make_column(data[start:stop], own))
        for column, own, start, stop in zip(wanted, sizes, edges, edges[1:])
    )
    return Rows.of(table, sizes.shape[1], Catalog(split_lines(texts), *dictionary))


def _wanted_columns(rows: Rows) -> list[int]:
    """All but those that hold only observations which weren't asked for."""
    catalog = rows.catalog
    if not catalog.hidden:
        return list(range(rows.width))
    variables = Variables(rows)
    shown = (catalog.large[variables.sites] > 0) & catalog.visible[variables.sites]
    slots = np.unique(variables.slots[shown]).tolist()
    return [*range(columns.LARGE), *(c for slot in slots for c in columns.large_columns(slot))]
