"""zstd, with the size of what comes out known before any of it is made."""

from __future__ import annotations

import threading

import zstandard

from tracestore.storage.columns import Buffer


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_contexts = _Contexts()


def compress(data: Buffer) -> bytes:
    return _contexts.compress(data)


def decompress(frame: Buffer, limit: int) -> bytes:
    """Raises ValueError for a malformed frame, or one that holds more than `limit` bytes."""
    try:
        size = zstandard.frame_content_size(frame)
        if not 0 <= size <= limit:
            raise ValueError(f"a frame declares {size:,} bytes, where the limit is {limit:,}")
        return _contexts.decompress(frame)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from None
