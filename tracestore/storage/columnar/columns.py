"""The columns that traces are stored in. Each holds some bytes, possibly none, for every trace.

- STRUCTURE: the number, the hash and the total width of the controlled choices, and a hash of the
  observations' forms.
- IDENTITY: the trace's id.
- WEIGHT: the log importance weight, as a float64.
- SITES: the number of each variable's site, as a uint32.
- LATENTS: the values of the controlled choices, as float32.
- PARAMETERS: their distributions, and the exact value of any that isn't float32.
- OBSERVED: the values of the small observations.
- EXTRAS: all other array values, distributions and notes.
- TEXT: a line of JSON for each value that isn't an array.
- LARGE and those after it: two columns for each large observation, as `sparse` describes.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tracestore.trace.site import CONTROLLED, Site
from tracestore.trace.structure import observations_digest, structure_digest

STRUCTURE, IDENTITY, WEIGHT, SITES, LATENTS, PARAMETERS, OBSERVED, EXTRAS, TEXT, LARGE = range(10)
#: STRUCTURE and IDENTITY make the sort key, and are stored apart from the other columns.
KEY_COLUMNS = 2
_NAMES = "structure identity weight sites latents parameters observed extras text"

# Big-endian, so that the order of the bytes is the sort order.
STRUCTURE_FIELDS = np.dtype(
    [("length", ">u4"), ("hash", "V16"), ("width", ">u4"), ("observations", "V8")]
)
IDENTITY_FIELDS = np.dtype([("origin", ">u8"), ("row", ">u8"), ("check", ">u8")])
STRUCTURE_STRUCT, IDENTITY_STRUCT = struct.Struct(">I16sI8s"), struct.Struct(">QQQ")
KEY = np.dtype(f"S{STRUCTURE_STRUCT.size + IDENTITY_STRUCT.size}")

#: The columns in which every trace has this many bytes.
STRIDES = {STRUCTURE: STRUCTURE_STRUCT.size, IDENTITY: IDENTITY_STRUCT.size, WEIGHT: 8}

Buffer = bytes | memoryview


class Column(NamedTuple):
    """One column of some rows. A row's bytes in a column are called its *cell*.

    Cell i is `data[offsets[i] : offsets[i + 1]]`. If all cells have one size, `offsets` is None and
    `stride` is that size.
    """

    data: memoryview
    stride: int
    offsets: Any


EMPTY = Column(memoryview(b""), 0, None)


def make_column(data: Buffer | np.ndarray, sizes: np.ndarray | Sequence[int]) -> Column:
    """Returns a column of cells that lie end to end in `data` and have these sizes."""
    sizes = np.asarray(sizes, np.int64)
    view = as_bytes(data) if isinstance(data, np.ndarray) else memoryview(data)
    if not len(sizes) or (sizes == sizes[0]).all():
        return Column(view, int(sizes[0]) if len(sizes) else 0, None)
    return Column(view, 0, boundaries(sizes).data)


def as_bytes(array: np.ndarray) -> memoryview:
    """Returns a flat view of an array's bytes. An array that isn't contiguous is copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def boundaries(sizes: np.ndarray) -> np.ndarray:
    """Returns the n + 1 offsets at which n adjacent items of these sizes start and end."""
    result = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, dtype=np.int64, out=result[1:])
    return result


def expand_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Returns the integers of many ranges, one range after another."""
    edges = boundaries(sizes)
    return np.repeat(starts - edges[:-1], sizes) + np.arange(edges[-1])


def structure_key(sites: Sequence[Site]) -> bytes:
    """Returns the cell of the STRUCTURE column for a trace with these sites."""
    widths = [site.width for site in sites if site.kind == CONTROLLED]
    return STRUCTURE_STRUCT.pack(
        len(widths), structure_digest(sites), sum(widths), observations_digest(sites)
    )


def label(items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index of one example of each distinct item, and for every item the number of the
    example that it equals.

    It is several times quicker than `np.unique` where few items are distinct.
    """
    ascending = np.sort(items)
    distinct = ascending[np.r_[True, ascending[1:] != ascending[:-1]]]
    labels, examples = distinct.searchsorted(items), np.empty(len(distinct), np.intp)
    examples[labels] = np.arange(len(items))
    return examples, labels


def large_columns(slot: int) -> tuple[int, int]:
    """Returns the columns for the words and the gaps of a trace's large observation number
    `slot`."""
    return LARGE + 2 * slot, LARGE + 2 * slot + 1


def column_name(column: int) -> str:
    """Returns a column's name for error messages."""
    return _NAMES.split()[column] if column < LARGE else f"large {(column - LARGE) // 2}"


def format_ids(data: Buffer) -> list[str]:
    """Returns the ids in some cells of the IDENTITY column as text."""
    return [f"{origin:016x}-{row}-{check:x}" for origin, row, check in _unpack_ids(data)]


def parse_id(text: str) -> tuple[int, int, int]:
    """Returns the three numbers in a trace's id: its origin, its row and its check."""
    match = re.fullmatch(r"([0-9a-f]{16})-([0-9]{1,19})-([0-9a-f]{1,16})", text)
    if match is None:
        raise ValueError(f"{text!r} isn't the id of a trace")
    return int(match[1], 16), int(match[2]), int(match[3], 16)


_unpack_ids = IDENTITY_STRUCT.iter_unpack
