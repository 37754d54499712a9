"""Tells whether the chunks that a zarr array lacks were lost, or hold only its fill value.

zarr leaves out both kinds, and reads both as the fill value.
"""

from __future__ import annotations

import math
import os
import posixpath
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from tracestore.interop.inputs import Input

ADVICE = (
    "zarr stores no chunk that holds only that value, nor one that was never written. If the "
    "array is whole, store them with `a.with_config({'write_empty_chunks': True})[:] = a[:]`"
)
#: This many stored chunks are read to see whether the fill value is common in them.
_SAMPLED = 16
_FEW_VALUES = 16


class MissingChunks(NamedTuple):
    """Describes the chunks that an array lacks.

    Attributes:
        text: A description for a message.
        are_intended: Whether they can be read as the fill value without hiding a loss.
    """

    text: str
    are_intended: bool


def paths(array: Any) -> dict[tuple[int, ...], str]:
    """Returns the path in the store of each chunk, or of each shard, by its place in the grid."""
    keys = array.metadata.encode_chunk_key
    places = np.ndindex(*_grid(array.shape, array.shards or array.chunks))
    return {place: posixpath.join(array.path, keys(place)) for place in places}


def find_gaps(array: Any, store: Input, files: Collection[str]) -> MissingChunks | None:
    """Returns the chunks that an array lacks, given the paths of its store's files."""
    if array.size < 2 or not (missing := ~_stored(array, store, files)).any():
        return None
    fill = array.fill_value
    text = f"{missing.sum():,} of its chunks aren't stored, and read as {fill}"
    # Any other fill value, such as NaN or -1, is the user's own mark for what is missing.
    if fill and np.asarray(fill).tolist() != 1:
        return MissingChunks(text, True)
    scattered = array.dtype == bool or _are_scattered(missing)
    return MissingChunks(text, scattered and _is_sparse(array, missing))


def _are_scattered(missing: np.ndarray) -> bool:
    """Returns whether every row of chunks has a stored one, and several rows lack some.

    One failed write would leave out whole rows, or chunks of a single row.
    """
    by_row = missing.reshape(len(missing), -1)
    return not by_row.all(axis=1).any() and by_row.any(axis=1).sum() > 1


def _is_sparse(array: Any, missing: np.ndarray) -> bool:
    """Returns whether the fill value is common in the stored chunks that adjoin missing ones."""
    adjoining = np.zeros_like(missing)
    for axis in range(missing.ndim):
        near, lacking = np.moveaxis(adjoining, axis, 0), np.moveaxis(missing, axis, 0)
        near[1:] |= lacking[:-1]
        near[:-1] |= lacking[1:]
    places = np.argwhere(adjoining & ~missing)
    shares, varied = [], array.dtype.kind in "fc"
    for place in places[:: len(places) // _SAMPLED + 1].tolist():
        chunk = array[_span(place, array.chunks)]
        shares.append(np.mean(chunk == np.full((), array.fill_value or 0).astype(chunk.dtype)))
        varied = varied or len(np.unique(chunk)) > _FEW_VALUES
    # Flags and small counts often equal the fill value in a dense array too.
    return not shares or bool(np.mean(shares) >= (0.1 if varied else 0.6))


def _stored(array: Any, store: Input, files: Collection[str]) -> np.ndarray:
    """Returns a boolean array over the grid of chunks, which is True where a chunk is stored."""
    outer = array.shards or array.chunks
    within = _grid(outer, array.chunks)
    stored = np.zeros(np.multiply(_grid(array.shape, outer), within), bool)
    for place, path in paths(array).items():
        if path in files:
            stored[_span(place, within)] = not array.shards or _in_shard(array, store.child(path))
    return stored[tuple(map(slice, _grid(array.shape, array.chunks)))]


def _in_shard(array: Any, shard: Input) -> np.ndarray:
    """Returns a boolean array over a shard's chunks, which is True where a chunk is stored.

    The shard's index has an offset and a size for each chunk, with all bits set if it is absent.
    """
    codec, within = array.metadata.codecs[-1], _grid(array.shards, array.chunks)
    size, checksum = 16 * math.prod(within), 4 * (len(codec.index_codecs) - 1)
    with shard.local_copy() as path, path.open("rb") as file:
        if codec.to_dict()["configuration"]["index_location"] == "end":
            file.seek(max(os.path.getsize(path) - size - checksum, 0))
        return np.frombuffer(file.read(size), "<i8")[::2].reshape(within) != -1


def _grid(shape: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(size / each) for size, each in zip(shape, chunk))


def _span(place: tuple[int, ...], chunk: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(at * each, (at + 1) * each) for at, each in zip(place, chunk))
