"""Holds the variables that one statement made in many traces, as matrices of bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracestore.trace.site import Site


class Executed(NamedTuple):
    """Holds the variables that one statement of a model made in many traces.

    Each matrix is uint8, with a row of bytes for each trace that executed the statement. If all the
    rows would be equal, it may have a single row.

    Attributes:
        sites: The statement's site. There are several if its address differs between traces.
        value: The matrix of the values.
        distribution, notes: One matrix for each array of the distribution, and of the notes.
        rows: The ascending numbers of the traces that executed it, or None if all did.
        which: If there are several sites, each trace's index into `sites`.
    """

    sites: Sequence[Site]
    value: np.ndarray
    distribution: Sequence[np.ndarray] = ()
    notes: Sequence[np.ndarray] = ()
    rows: np.ndarray | None = None
    which: np.ndarray | None = None


def byte_rows(data: bytes, count: int) -> np.ndarray:
    """Returns `count` values as a [count, bytes] matrix, or as one row if all are equal."""
    size = len(data) // count
    first = data[:size]
    if data.endswith(first) and data == first * count:
        data, count = first, 1
    return np.frombuffer(data, np.uint8).reshape(count, size)


def cells(matrix: np.ndarray) -> np.ndarray:
    """Views each row of a byte matrix as one item, which numpy copies much faster than bytes."""
    return np.ascontiguousarray(matrix).view(f"V{matrix.shape[1]}")[:, 0]


def take_rows(matrix: np.ndarray, rows: np.ndarray | slice | None) -> np.ndarray:
    """Selects rows of a byte matrix. A single shared row, or `rows=None`, leaves it unchanged."""
    if rows is None or len(matrix) == 1:
        return matrix
    if isinstance(rows, slice) or not matrix.shape[1]:
        return matrix[rows]
    return cells(matrix).take(rows).view(np.uint8).reshape(len(rows), matrix.shape[1])
