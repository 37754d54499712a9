"""Reaching a URL through fsspec, and reading a file there from its start to its end."""

from __future__ import annotations

import io
import os
import secrets
import traceback
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeVar

import fsspec
from fsspec.utils import tokenize

from tracestore.storage.fs.retry import retrying, timeout
from tracestore.storage.fs.urls import is_http, redact, split_query

T = TypeVar("T")
Pieces = Generator[bytes, None, None]

_RANGE_BYTES, _STREAM_BYTES = 16 << 20, 1 << 20

# A forked child makes its own clients, but keeps those of its parent alive: collecting one would
# close its sockets in the event loop that the two processes share.
_clients: dict[str, Any] = {}

#: The credentials that this process has left out of pickles, so that it can load those itself.
_pickled: dict[str, tuple[str, dict[str, Any]]] = {}
#: The modules that pickle an object to send it to a worker.
_SENDERS = {
    "multiprocessing.reduction",
    "distributed.protocol.pickle",
    "joblib.externals.loky.backend.reduction",
    "tracestore.simulate.pickling",
}
#: The options whose text says where the data is. Any other text may be a secret.
_PUBLIC_OPTIONS = {"endpoint_url", "region_name", "profile", "project", "account_name", "host"}


class Remote:
    """A file or a folder at a URL. It holds credentials, so it is never shown."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, dict(options)
        self._found: tuple[int, Any, str] | None = None
        self._token, self._lost_credentials = secrets.token_hex(8), False

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may be saved and shared, so only one for a worker has the credentials."""
        public = redact(self.url), _public(self.options)
        if public == (self.url, self.options) or _is_for_a_worker():
            return Remote, (self.url, self.options)
        _pickled[self._token] = self.url, self.options
        return _unpickle, (self._token, *public)

    def call(self, operation: Callable[[Any, str], T], name: str = "") -> T:
        """Applies an operation to the file system and the path, with retries."""
        return self.retrying(lambda: operation(*self.resolve(name)), name)

    def retrying(self, attempt: Callable[[], T], name: str = "") -> T:
        try:
            return retrying(attempt, self.url_of(name), self.options)
        except PermissionError as error:
            if not self._lost_credentials:
                raise
            raise PermissionError(
                f"{error}. This dataset comes from a pickle, which doesn't keep credentials; open "
                "it again with them, or give them in the environment"
            ) from None

    def url_of(self, name: str) -> str:
        if not name:
            return self.url
        base, query = split_query(self.url)
        return f"{base.rstrip('/')}/{name}{query}"

    def resolve(self, name: str) -> tuple[Any, str]:
        if self._found is None or self._found[0] != os.getpid():
            self._found = os.getpid(), *_connect(self.url, self.options)
        _, system, path = self._found
        system.invalidate_cache()  # A dataset may have grown since it was last listed.
        base, query = split_query(path) if is_http(path) else (path, "")
        return system, f"{base.rstrip('/')}/{name}{query}" if name else path


def _is_for_a_worker() -> bool:
    return any(f.f_globals.get("__name__") in _SENDERS for f, _ in traceback.walk_stack(None))


def _public(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options without those that may be credentials."""
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            kept[name] = _public(value)
        elif isinstance(value, str) and name in _PUBLIC_OPTIONS:
            kept[name] = redact(value)
        elif value is None or isinstance(value, int | float):
            kept[name] = value
    return kept


def _unpickle(token: str, url: str, options: dict[str, Any]) -> Remote:
    remote = Remote(*_pickled.get(token, (url, options)))
    remote._lost_credentials = token not in _pickled
    return remote


class Download(io.RawIOBase):
    """A remote file that goes on from where it was when its connection fails.

    Args:
        expected: The file's size, by which to notice a cut in a reply that declares no length.
    """

    def __init__(self, remote: Remote, name: str = "", expected: int = 0) -> None:
        self._remote, self._name, self._expected = remote, name, expected
        self._pieces: Pieces | None = None
        self._received = 0
        self._rest = self._fetch()  # So that a missing file is an error on opening.

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._received - len(self._rest)

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or self._fetch()
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count

    def close(self) -> None:
        if self._pieces is not None:
            self._pieces.close()
        super().close()

    def _fetch(self) -> memoryview:
        piece = self._remote.retrying(self._next_piece, self._name)
        self._received += len(piece)
        return memoryview(piece)

    def _next_piece(self) -> bytes:
        pieces, self._pieces = self._pieces, None
        if pieces is None:
            system, path = self._remote.resolve(self._name)
            if "http" in system.protocol:
                pieces = _streamed(system, path, self._received, self._expected)
            else:
                pieces = _ranges(system, path, self._received)
        piece = next(pieces, b"")
        self._pieces = pieces
        return piece


def _ranges(system: Any, path: str, start: int) -> Pieces:
    details = system.info(path)
    if details["type"] == "directory":
        raise IsADirectoryError("it is a folder")
    while start < details["size"]:
        piece = system.cat_file(path, start=start, end=min(start + _RANGE_BYTES, details["size"]))
        if not piece:
            raise ConnectionError(f"the reply ended at byte {start:,}")
        start += len(piece)
        yield piece


def _streamed(system: Any, url: str, start: int, expected: int) -> Pieces:
    headers = dict(system.kwargs.get("headers") or {})
    if start:
        headers.update({"Range": f"bytes={start}-", "Accept-Encoding": "identity"})
    # Without a size fsspec asks for one first, and takes any failure of that for a missing file.
    with system.open(url, "rb", block_size=0, size=1, headers=headers) as file:
        at = start if file.r.status == 206 else 0  # A server may ignore the range.
        while piece := file.read(_STREAM_BYTES):
            at += len(piece)
            if at > start:
                yield piece[-(at - start) :]
        if at < start or (at < expected and file.r.content_length is None):
            raise ConnectionError(f"the reply ended at byte {at:,}")


def _connect(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    seconds, scheme = timeout(), url.partition("://")[0].lower()
    options = {**options, "skip_instance_cache": True}
    if scheme in ("http", "https"):
        import aiohttp

        # By default a whole download has five minutes, and a silent server has all of them.
        limits = aiohttp.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)
        options["client_kwargs"] = {"timeout": limits, **options.get("client_kwargs", {})}
    elif scheme in ("s3", "s3a"):
        # s3fs and botocore each retry too, which would multiply the tries.
        config = {"connect_timeout": seconds, "read_timeout": seconds}
        once = {"retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = {**config, **once, **options.get("config_kwargs", {})}
    system, path = fsspec.core.url_to_fs(url, **options)
    if scheme in ("s3", "s3a"):
        system.retries = 1
    key = tokenize(os.getpid(), type(system), system.storage_args, system.storage_options)
    return _clients.setdefault(key, system), path
