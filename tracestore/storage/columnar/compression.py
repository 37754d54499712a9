"""Compresses with zstd, and checks the size of a frame's content before decompressing it."""

from __future__ import annotations

import struct
import threading

import zstandard

from tracestore.storage.columnar.columns import Buffer
from tracestore.trace import limits

_FREE_BYTES, _EXPANSION = 4 << 20, 256
_SKIPPABLE = struct.Struct("<II")
_SKIPPABLE_MAGIC = 0x184D2A50


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_contexts = _Contexts()


def compress(data: Buffer) -> bytes:
    """Returns the data as one zstd frame."""
    return _contexts.compress(data)


def text_limit(frame: bytes) -> int:
    """Returns how many bytes of text a frame may hold. Parsed text takes many times its size in
    memory, so it has to stay in proportion to the file."""
    return min(_FREE_BYTES + _EXPANSION * len(frame), limits.RECORD_BYTES)


def compress_text(data: bytes) -> bytes:
    """Returns text as a zstd frame, padded if its content would otherwise be past `text_limit`."""
    frame = compress(data)
    if len(data) <= text_limit(frame):
        return frame
    padding = len(data) // _EXPANSION
    return frame + _SKIPPABLE.pack(_SKIPPABLE_MAGIC, padding) + bytes(padding)


def decompress(frame: Buffer, limit: int) -> bytes:
    """Returns a frame's content. Raises ValueError if it is malformed or over `limit` bytes."""
    try:
        size = zstandard.frame_content_size(frame)
        if not 0 <= size <= limit:
            raise ValueError(f"a frame declares {size:,} bytes, where the limit is {limit:,}")
        return _contexts.decompress(frame)
    except zstandard.ZstdError as error:
        kind = MemoryError if "not enough memory" in str(error) else ValueError
        raise kind(str(error)) from None
