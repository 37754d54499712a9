"""Reads datasets and files at URLs. Shelves are read from checked copies in the local cache."""

from __future__ import annotations

import io
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_128_hexdigest

from tracestore.errors import CorruptDatasetError, DatasetNotFoundError, FormatVersionError
from tracestore.storage import checksummed_json
from tracestore.storage.fs.cache import Cache, Item
from tracestore.storage.fs.download import download
from tracestore.storage.fs.folder import Folder, LocalFolder
from tracestore.storage.fs.replies import version_of
from tracestore.storage.fs.retry import FileChangedError
from tracestore.storage.fs.transfer import Remote
from tracestore.storage.fs.urls import is_http, redact
from tracestore.storage.manifest.records import ShelfEntry
from tracestore.storage.shelf.connections import Connections
from tracestore.storage.shelf.reader import Shelf
from tracestore.trace import limits

logger = logging.getLogger(__name__)

_COPY_BYTES = 1 << 20
#: One reader may keep this share of the cache open, and always at least one shelf.
_OPEN_SHARE = 1 / 32
_AHEAD_SHARE, _AHEAD_THREADS = 1 / 2, 2
#: A damaged shelf isn't downloaded again for this long, or each of its traces would cost a
#: download.
_ERROR_CACHE_SECONDS = 300
_RECENT_DOWNLOADS, _TOO_OFTEN = 64, 3


class RemoteFolder(Folder):
    """Reads a folder at a URL, and downloads its shelves into the cache as they are needed.

    Args:
        storage_options: The options for fsspec, such as credentials.
        fresh: Download each shelf even if the cache has it, to see what the store holds now.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any], fresh: bool = False) -> None:
        self._remote, self._fresh = Remote(url, storage_options), fresh
        self._location = redact(url).rstrip("/")
        #: The store's content key and the size of each shelf that has no checksum in a record.
        self._unlisted: dict[str, tuple[str, int]] = {}
        self._reset_process_state()

    def _reset_process_state(self) -> None:
        """Creates the attributes that can't be shared with another process."""
        self._cache, self._process = Cache.from_environment(), os.getpid()
        self._cached_errors: dict[str, tuple[float, type[Exception], str]] = {}
        self._suspects: set[str] = set()
        self._wanted: dict[ShelfEntry, None] = {}
        self._free_threads = threading.Semaphore(_AHEAD_THREADS)
        self._recent: deque[str] | None = deque(maxlen=_RECENT_DOWNLOADS)

    def __getstate__(self) -> dict[str, Any]:
        return {n: vars(self)[n] for n in ("_remote", "_fresh", "_location", "_unlisted")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_process_state()

    def __repr__(self) -> str:
        return f"<RemoteFolder {self._location}>"

    def location(self, name: str = "") -> str:
        return f"{self._location}/{name}" if name else self._location

    def listing(self) -> dict[str, int] | None:
        if is_http(self._remote.url):
            return None
        try:
            found = self._remote.ls()
        except FileNotFoundError:
            raise DatasetNotFoundError(f"{self._location} doesn't exist") from None
        except NotADirectoryError:
            raise DatasetNotFoundError(
                f"{self._location} is a file; a dataset is a folder"
            ) from None
        return {name: each["size"] for name, each in found if each["type"] != "directory"}

    def is_encoded(self, name: str) -> bool:
        return bool(self._remote.call(version_of, name).encoding)

    def read(self, name: str) -> bytes:
        record = io.BytesIO()
        if self._copy(name, record, limits.RECORD_BYTES) > limits.RECORD_BYTES:
            raise CorruptDatasetError(
                f"{self.location(name)} is past the limit of {limits.RECORD_BYTES:,} bytes"
            )
        return record.getvalue()

    @contextmanager
    def lease(self, entry: ShelfEntry) -> Iterator[Path]:
        self._wanted.pop(entry, None)
        with self._cache.lease(self._item(entry), partial(self._trusts, entry)) as path:
            self._suspects.discard(entry.name)
            yield path

    def prefetch(self, entries: Sequence[ShelfEntry]) -> None:
        if self._process != os.getpid():
            self._reset_process_state()
        room = self._cache.limit * _AHEAD_SHARE
        for entry in entries:
            if (room := room - entry.size) < 0:
                break
            if not self._cache.has(self._item(entry)):
                self._wanted[entry] = None
                if self._free_threads.acquire(blocking=False):
                    threading.Thread(target=self._fetch_ahead, daemon=True).start()

    def cache_share(self, entry: ShelfEntry) -> float:
        return max(entry.size, 1) / (self._cache.limit * _OPEN_SHARE)

    def renew(self, entry: ShelfEntry) -> bool:
        if self._cached_error(entry) is not None:
            return False
        self._suspects.add(entry.name)
        return True

    def _fetch_ahead(self) -> None:
        try:
            while wanted := list(self._wanted):
                # Whatever fails here is tried again, and reported, when the shelf is needed.
                with suppress(Exception):
                    del self._wanted[wanted[0]]
                    self._cache.fetch_ahead(self._item(wanted[0]))
        finally:
            self._free_threads.release()

    def _item(self, entry: ShelfEntry) -> Item:
        if not entry.checksum and entry.name not in self._unlisted:
            self._unlisted[entry.name] = self._identify(entry.name)
        version, size = self._unlisted.get(entry.name, (entry.checksum, entry.size))
        key = xxh3_128_hexdigest(checksummed_json.canonical([self.location(entry.name), version]))
        return Item(key, size, partial(self._fill, entry, size))

    def _identify(self, name: str) -> tuple[str, int]:
        """Returns the store's key for a file's content, such as an ETag, and its decoded size."""
        version = self._remote.call(version_of, name)
        content_key = self._remote.call(lambda system, path: system.ukey(path), name)
        if version.size is not None and not version.encoding:
            return str(content_key), version.size
        with download(self._remote, name) as source:
            return str(content_key), sum(map(len, iter(partial(source.read, _COPY_BYTES), b"")))

    def _trusts(self, entry: ShelfEntry, path: Path) -> bool:
        """Returns whether a cached copy may be used, checking it if damage was reported."""
        if entry.name in self._suspects:
            try:
                _check(path, entry, self.location())
            except (CorruptDatasetError, FormatVersionError):
                logger.warning("the cached copy of %s is damaged", self.location(entry.name))
                return False
        return not self._fresh

    def _cached_error(self, entry: ShelfEntry) -> Exception | None:
        until, kind, message = self._cached_errors.get(entry.name, (0, Exception, ""))
        return kind(message) if until and time.monotonic() < until else None

    def _fill(self, entry: ShelfEntry, size: int, path: Path) -> None:
        """Downloads a shelf into the cache's file, with one more try if it arrives damaged."""
        if (cached_error := self._cached_error(entry)) is not None:
            raise cached_error
        self._notice_thrashing(entry)
        try:
            try:
                self._download(entry, size, path)
            # The damage may have happened in transit.
            except (CorruptDatasetError, FileChangedError):
                self._download(entry, size, path)
        except (CorruptDatasetError, FileNotFoundError) as error:
            until = time.monotonic() + _ERROR_CACHE_SECONDS
            self._cached_errors[entry.name] = until, type(error), str(error)
            raise

    def _download(self, entry: ShelfEntry, size: int, path: Path) -> None:
        try:
            # Unbuffered, or a forked child could flush its copy of the buffer into the file.
            file = open(path, "r+b", buffering=0)  # noqa: SIM115
        except FileNotFoundError:  # This mustn't look like a shelf that the store lacks.
            raise OSError(f"the cache in {path.parent} was emptied during a download") from None
        with file:
            found = self._copy(entry.name, file, size, exact=True)
        if found != size:
            has = f"more than {size:,}" if found > size else f"{found:,}"
            raise CorruptDatasetError(
                f"{self.location(entry.name)} has {has} bytes, but was written with {size:,}"
            )
        _check(path, entry, self.location())

    def _copy(self, name: str, target: BinaryIO, most: int, exact: bool = False) -> int:
        """Copies a remote file and returns its size, or stops once that exceeds `most`."""
        count = 0
        with download(self._remote, name, most if exact else 0) as source:
            while (piece := source.read(_COPY_BYTES)) and (count := count + len(piece)) <= most:
                while piece:
                    piece = piece[target.write(piece) :]
        return count

    def _notice_thrashing(self, entry: ShelfEntry) -> None:
        """Warns once if the same shelf keeps being downloaded because the cache is too small."""
        if (recent := self._recent) is not None:
            recent.append(entry.name)
            if list(recent).count(entry.name) == _TOO_OFTEN:
                self._recent = None
                logger.warning(
                    "shelves of %s are being downloaded again and again; "
                    "raise TRACESTORE_CACHE_SIZE, which is %s bytes",
                    self._location,
                    f"{self._cache.limit:,}",
                )


class _DownloadedCopy(LocalFolder):
    """Presents a downloaded file under its original's URL, which is what errors should show."""

    def __init__(self, file: Path, origin: str) -> None:
        self._file, self._origin = file, origin

    def location(self, name: str = "") -> str:
        return f"{self._origin}/{name}"

    def lease(self, entry: ShelfEntry) -> Any:
        return nullcontext(self._file)


def _check(path: Path, entry: ShelfEntry, origin: str) -> None:
    """Reads every record and block of a downloaded shelf, and raises if a checksum fails."""
    with closing(Shelf(_DownloadedCopy(path, origin), entry, Connections(1))) as shelf:
        _ = shelf.index, shelf.order
        for read in (shelf.site_texts, shelf.fences, shelf.provenance):
            read()
        for number in range(len(shelf.index.ends)):
            shelf.block(number)


def open_url(
    url: str, storage_options: Mapping[str, Any] | None = None
) -> AbstractContextManager[BinaryIO]:
    """Opens a remote file for reading in sequence, without using the cache."""
    return download(Remote(url, storage_options or {}))
