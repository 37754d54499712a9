"""A statement as many traces executed it, in stored form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracestore.trace.site import Site


class Executed(NamedTuple):
    """Each matrix of bytes has a row for each of those traces, or a single row that all share.

    Attributes:
        sites: One, or several that differ in their address alone.
        distribution, notes: The matrices of their arrays, in order.
        rows: Which traces executed it, ascending; None for all.
        which: For each of those traces, the place of its site, if there are several.
    """

    sites: Sequence[Site]
    value: np.ndarray
    distribution: Sequence[np.ndarray] = ()
    notes: Sequence[np.ndarray] = ()
    rows: np.ndarray | None = None
    which: np.ndarray | None = None


def byte_rows(data: bytes, count: int) -> np.ndarray:
    """The bytes of `count` values as a matrix, with a single row if they are all equal."""
    size = len(data) // count
    first = data[:size]
    if data.endswith(first) and data == first * count:
        data, count = first, 1
    return np.frombuffer(data, np.uint8).reshape(count, size)


def cells(matrix: np.ndarray) -> np.ndarray:
    """Each row as one item, which numpy moves far quicker than its bytes."""
    return np.ascontiguousarray(matrix).view(f"V{matrix.shape[1]}")[:, 0]


def take_rows(matrix: np.ndarray, rows: np.ndarray | slice | None) -> np.ndarray:
    if rows is None or len(matrix) == 1:
        return matrix
    if isinstance(rows, slice) or not matrix.shape[1]:
        return matrix[rows]
    return cells(matrix).take(rows).view(np.uint8).reshape(len(rows), matrix.shape[1])
