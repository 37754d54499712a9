"""Lets zarr read a store at a URL with the retries and checks that every other file gets.

This module imports zarr, so it is itself imported only when it is needed.
"""

from __future__ import annotations

import asyncio
import io
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import IO, Any, NoReturn
from urllib.parse import unquote

import xxhash
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype

from tracestore.errors import DatasetNotFoundError
from tracestore.interop.inputs import Input
from tracestore.storage.fs import listing
from tracestore.storage.fs.urls import is_http

_ABSENT = (DatasetNotFoundError, IsADirectoryError, NotADirectoryError)


class RemoteStore(Store):
    """A read-only zarr store at a URL. It keeps downloaded shards on disk until it is closed.

    Attributes:
        digests: The digest of each of the store's files, once they are known. From then on, a file
            that has changed or has gone is an error.
    """

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, folder: Input, digests: Mapping[str, int] | None) -> None:
        super().__init__(read_only=True)
        self._folder, self.digests = folder, digests
        self._copies = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._shards: dict[str, str] = {}

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return str(self._folder)

    def close(self) -> None:
        self._copies.cleanup()
        super().close()

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self._read, key, byte_range)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self.has, key)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        lister = listing.lister(self._folder.child(prefix).location, self._folder.storage_options)
        for name, *_ in await asyncio.to_thread(listing.entries, lister):
            if not is_http(self._folder.location):
                yield name
            elif name.strip(".") and not {*name} & {*"/?#"}:  # An index page has other links too.
                yield unquote(name)

    def _unused(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("reading arrays doesn't need this")

    set = delete = list = list_prefix = get_partial_values = _unused

    def has(self, key: str) -> bool:
        """Returns whether the store has a file. A server's refusal to tell is an error."""
        with suppress(*_ABSENT), self._folder.child(key).open():
            return True
        return False

    def _read(self, key: str, wanted: ByteRequest | None) -> bytes | None:
        """Returns a file or a range of it, or None if it is missing. Only shards have ranges."""
        if wanted is None:
            whole = io.BytesIO()
            return whole.getvalue() if self._download(key, whole) else None
        if key not in self._shards:
            with tempfile.NamedTemporaryFile(dir=self._copies.name, delete=False) as copy:
                if not self._download(key, copy):
                    return None
            self._shards[key] = copy.name
        with open(self._shards[key], "rb") as shard:
            if isinstance(wanted, RangeByteRequest):
                shard.seek(wanted.start)
                return shard.read(wanted.end - wanted.start)
            if isinstance(wanted, OffsetByteRequest):
                shard.seek(wanted.offset)
            else:
                shard.seek(max(shard.seek(0, io.SEEK_END) - wanted.suffix, 0))
            return shard.read()

    def _download(self, key: str, target: IO[bytes]) -> bool:
        """Copies a file, or returns False if the store has none of that name."""
        if self.digests is not None and key not in self.digests:
            return False
        digest, found = xxhash.xxh3_64(), None
        with suppress(*_ABSENT), self._folder.child(key).open() as file:
            while data := file.read(1 << 20):
                digest.update(data)
                target.write(data)
            found = digest.intdigest()
        if self.digests is not None and found != self.digests[key]:
            raise ValueError(f"{key} changed during the import")
        return found is not None
