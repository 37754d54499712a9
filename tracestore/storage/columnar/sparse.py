"""Large observations. One that is mostly zero keeps only its non-zero 4-byte words.

Such a value has a uint16 gap for each kept word: its distance from the one before. The last word
is always kept, so the gaps of a value add up to its length, and the values of many traces decode
together in one running sum. A value without gaps is stored whole.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from tracestore.storage.columnar.columns import boundaries, large_columns
from tracestore.storage.columnar.rows import Rows

_LONGEST_GAP = 0xFFFF
_DENSEST = 1 / 3


def encode(data: bytes) -> tuple[bytes, bytes]:
    """Returns the words and the gaps that store one value."""
    if len(data) % 4:
        return data, b""
    words = np.frombuffer(data, np.uint32)
    kept = words != 0
    kept[_LONGEST_GAP - 1 :: _LONGEST_GAP] = kept[-1] = True
    if np.count_nonzero(kept) > len(words) * _DENSEST:
        return data, b""
    places = kept.nonzero()[0]
    gaps = places.astype(np.uint16)  # Differences are right even where the places wrap around.
    gaps[1:] -= gaps[:-1].copy()
    gaps[0] += 1
    return words[places].tobytes(), gaps.tobytes()


def encode_rows(values: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Encodes each row of a [rows, size] matrix of bytes. Returns the words and the gaps, each as
    its bytes and the number of bytes for each row."""
    count, size = values.shape
    values, none = np.ascontiguousarray(values), np.zeros(count, np.int64)
    if size % 4 == 0:
        words = values.view(np.uint32)
        kept = words != 0
        kept[:, _LONGEST_GAP - 1 :: _LONGEST_GAP] = kept[:, -1] = True
        numbers = kept.sum(1, dtype=np.uint32).astype(np.int64)
        dense = numbers > words.shape[1] * _DENSEST
    if size % 4 or dense.all():
        return [(values.reshape(-1), none + size), (np.empty(0, np.uint8), none)]
    # The last word of a row is kept, so the gaps of all the sparse rows are one sequence.
    gaps = np.diff(np.flatnonzero(kept[~dense] if dense.any() else kept), prepend=-1)
    kept[dense] = True
    return [
        (words[kept].view(np.uint8), np.where(dense, size, 4 * numbers)),
        (gaps.astype(np.uint16).view(np.uint8), np.where(dense, 0, 2 * numbers)),
    ]


def decode(rows: Rows, slot: int, size: int) -> np.ndarray:
    """Returns a new [rows, size] matrix of the large observation in a slot, which all rows must
    have."""
    words_column, gaps_column = large_columns(slot)
    gaps = rows.data(gaps_column)
    if not len(gaps):
        return _whole(rows, words_column, size)
    words = rows.data(words_column)
    if len(words) == 2 * len(gaps) <= rows.count * size and not len(gaps) % 2:
        places = np.add.accumulate(np.frombuffer(gaps, np.uint16), dtype=np.intp)
        if places[-1] * 4 == rows.count * size:
            # The sums count from one. Three spare words in front keep the values aligned.
            padded = np.zeros(rows.count * size // 4 + 4, np.uint32)
            padded[3:][places] = np.frombuffer(words, np.uint32)
            return padded[4:].view(np.uint8).reshape(rows.count, size)
    sparse = rows.sizes(gaps_column) > 0
    changes = np.flatnonzero(sparse[1:] != sparse[:-1]) + 1
    if not len(changes):
        raise rows.misfit(gaps_column)
    edges = [0, *changes.tolist(), rows.count]
    return np.concatenate([decode(rows.cut(a, b), slot, size) for a, b in pairwise(edges)])


def check(rows: Rows, slot: int, sizes: np.ndarray) -> None:
    """Raises unless each row's value in the slot has the given size. It builds none of them."""
    words_column, gaps_column = large_columns(slot)
    words, gaps = rows.sizes(words_column), rows.sizes(gaps_column)
    if (gaps % 2).any() or (words != np.where(gaps, 2 * gaps, sizes)).any():
        raise rows.misfit(words_column)
    rows.array(words_column, np.uint8, words.sum())
    edges = boundaries(gaps // 2)
    steps = rows.array(gaps_column, np.uint16, edges[-1])
    lengths = np.add.reduceat(steps, edges[:-1][gaps > 0], dtype=np.int64)
    if not steps.all() or (4 * lengths != sizes[gaps > 0]).any():
        raise rows.misfit(gaps_column)


def _whole(rows: Rows, column: int, size: int) -> np.ndarray:
    """Returns a new [rows, size] matrix of values that are stored whole."""
    if len(rows.pieces) == 1:
        [(table, start, stop)] = rows.pieces
        copied = table.copy_of(column, start, stop)
        if copied is not None and len(copied) == rows.count * size:
            return np.frombuffer(copied, np.uint8).reshape(rows.count, size)
    parts = []
    for table, start, stop in rows.pieces:
        if (own := table.parts(column, start, stop, size)) is None:
            raise rows.misfit(column)
        parts += own
    return np.frombuffer(bytearray().join(parts), np.uint8).reshape(rows.count, size)
