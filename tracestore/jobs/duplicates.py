"""Handles a trace that a sort meets twice: it keeps one copy if asked to, and otherwise refuses."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tracestore.errors import JobConflictError
from tracestore.jobs.merge import Merge
from tracestore.jobs.shelf_rows import (
    ids_of,
)
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import CONTENT, row_digests
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.store import Store

_COMPARED_IDS = 100_000
_COPIES_IN_MEMORY, _MOST_SHARES = 4, 64
_KEY_FIELDS = np.dtype(
    [("structure", columns.STRUCTURE_FIELDS), ("id", f"V{columns.IDENTITY_FIELDS.itemsize}")]
)
_REMEDY = "Sort only the version that you want, or generate one of them with another seed"


def distinct(store: Store, merge: Merge, drop: bool) -> Iterator[tuple[Rows, np.ndarray]]:
    """Yields the merged rows with their sort keys. A duplicate is dropped if `drop` is set, and
    else refused. The merge always yields equal keys together."""
    masks = merge.masks or [None] * len(store.shelves)
    store.prefetch([number for number, mask in enumerate(masks) if mask is None or mask.any()])
    for rows in merge.rows(store.shelves):
        keys = rows.keys()
        fresh = np.r_[True, keys[1:] != keys[:-1]]
        if not fresh.all():
            if not drop:
                raise JobConflictError(
                    f"the trace {_id(rows, int(fresh.argmin()))} comes twice in {store.location}, "
                    "as when one seed is generated twice; keep one with drop_duplicates=True "
                    "(--drop-duplicates)"
                )
            rows, keys = rows.take(np.flatnonzero(fresh)), keys[fresh]
        yield rows, keys


def require_true_copies(store: Store, merge: Merge) -> None:
    """Raises unless the traces that come twice are the same in every byte, and their seeds agree in
    all other traces too.

    Of two versions of a seed, the traces that differ would count twice as much as the others.
    """
    origins = set[int]()
    for rows in merge.rows(store.shelves):
        keys = rows.keys()
        if len(second := np.flatnonzero(keys[1:] == keys[:-1]) + 1):
            both = (
                row_digests(rows.take(n), (*CONTENT, columns.SITES)) for n in (second - 1, second)
            )
            for at in second[np.not_equal(*both)][:1].tolist():
                raise JobConflictError(
                    f"the trace {_id(rows, at)} comes in two versions in {store.location}, with "
                    f"other observations, tags, priors, weights or pruning. {_REMEDY}"
                )
            ids = ids_of(rows)
            origins.update(ids["origin"][second].tolist())
    step, shared = np.uint64(store.count // _COMPARED_IDS + 1), np.array(list(origins), np.uint64)
    sample = (
        ids[(ids["row"] % step == 0) & np.isin(ids["origin"], shared)]
        for ids in store.key_column(columns.IDENTITY)
    )
    ids = np.unique(np.concatenate(list(sample)))
    for row in ids["row"][1:][ids[["origin", "row"]][1:] == ids[["origin", "row"]][:-1]][:1]:
        raise JobConflictError(
            f"{store.location} hold two versions of one seed, which agree in some traces but not "
            f"in trace {row:,}. {_REMEDY}"
        )


def refuse_mapped_copies(store: Store, merge: Merge) -> None:
    """Raises if a trace comes both before and after a map, or after two different ones.

    Observations of another shape give it another sort key, so its versions wouldn't meet in the
    merge. To stay within the memory limit, the ids are compared one share at a time.
    """
    size = columns.KEY.itemsize
    shares = min(_COPIES_IN_MEMORY * size * store.count // merge.memory + 1, _MOST_SHARES)
    for share in range(shares):
        parts = [np.empty(0, columns.KEY)]
        for shelf, mask in zip(store.shelves, merge.masks):
            if mask is not None and not mask.any():
                continue
            for number in range(len(shelf.index.ends)):
                rows = shelf.rows(number, keys_only=True)
                ids = ids_of(rows)
                own = ids["row"] % shares == share
                own &= True if mask is None else mask[slice(*shelf.span(number))]
                parts.append(rows.keys()[own])
        ids = np.sort(np.unique(np.concatenate(parts)).view(_KEY_FIELDS)["id"])
        for twice in ids[1:][ids[1:] == ids[:-1]][:1].tolist():
            raise JobConflictError(
                f"the trace {columns.format_ids(twice)[0]} comes in two versions in "
                f"{store.location}, since a map changed its observations; sort only one of them"
            )


def _id(rows: Rows, at: int) -> str:
    return columns.format_ids(rows.cut(at, at + 1).data(columns.IDENTITY))[0]
