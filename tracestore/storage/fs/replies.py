"""Makes one request for the rest of a remote file, to an HTTP server or an object store."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, NamedTuple

from tracestore.storage.fs.clients import speaks
from tracestore.storage.fs.retry import RefusedReplyError
from tracestore.storage.fs.transfer import Remote
from tracestore.storage.fs.urls import GZIP_SUFFIXES, split_query

_RANGE_BYTES, _STREAM_BYTES = 16 << 20, 1 << 20
#: The keys under which file systems report a value that changes with a file's content, most
#: reliable first.
_VALIDATORS = ("generation", "ETag", "etag", "mtime", "last_modified", "modify", "created")


class Version(NamedTuple):
    """Identifies one version of a remote file.

    Attributes:
        validator: A value that changes with the content, such as an ETag, or None.
        size: The number of bytes as sent, before decoding, or None if the server doesn't say.
        encoding: The Content-Encoding, or "".
    """

    validator: str | None
    size: int | None
    encoding: str


@dataclass(frozen=True)
class Reply:
    """Holds a server's answer to a request for a file.

    Attributes:
        start: The offset in the file at which the pieces begin.
        pieces: The bytes as they were sent. They may end early.
        least: The least size of the complete file, or None if a cut couldn't be detected.
    """

    version: Version
    start: int
    pieces: Iterator[bytes]
    least: int | None


def request(
    remote: Remote, name: str, start: int, known: Version | None, expected: int
) -> AbstractContextManager[Reply]:
    """Asks for a file from `start` on if it is still the known version, and else for all of it.

    Args:
        expected: The file's size after decoding, or 0 if that isn't known.
    """
    system, path = remote.resolve(name)
    if speaks(system, "http"):
        return _request_http(system, path, start, known, expected)
    version = version_of(system, path)
    start = start if version == known and version.validator and version.size else 0
    reader = system
    if version.encoding and speaks(system, "gcs"):  # gcsfs would try to decompress each range.
        session = {**remote.options.get("session_kwargs", {}), "auto_decompress": False}
        reader, _ = Remote(remote.url, {**remote.options, "session_kwargs": session}).resolve(name)
    read, look = partial(reader.cat_file, path), partial(version_of, system, path)
    return nullcontext(Reply(version, start, _ranges(read, look, start, version), version.size))


def version_of(system: Any, path: str) -> Version:
    """Asks an object store for the current version of a file."""
    system.invalidate_cache()
    details = _head_object(system, path) if speaks(system, "s3") else None
    details = details or system.info(path)
    if details["type"] == "directory":
        raise IsADirectoryError("it is a folder")
    validator = next((str(details[key]) for key in _VALIDATORS if details.get(key)), None)
    return Version(validator, details["size"], details.get("contentEncoding") or "")


def _head_object(system: Any, path: str) -> dict[str, Any] | None:
    """Returns s3fs's `info` for an object plus its encoding, or None if it doesn't exist."""
    bucket, key, version = system.split_path(path)
    if not key:
        return None
    which = {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}
    try:
        head = system.call_s3("head_object", system.kwargs, **which, **system.req_kw)
    except FileNotFoundError:
        return None
    size, encoding = head["ContentLength"], head.get("ContentEncoding")
    return {"type": "file", "size": size, "ETag": head.get("ETag"), "contentEncoding": encoding}


def _ranges(
    read: Callable[..., bytes], look: Callable[[], Version], start: int, version: Version
) -> Iterator[bytes]:
    """Yields a file's bytes in ranges, checking after each that the file hasn't been replaced."""
    if (size := version.size) is None:
        yield read()
        return
    while start < size and (piece := read(start=start, end=min(start + _RANGE_BYTES, size))):
        if look() != version:
            raise ConnectionError("it was replaced")
        if len(piece) == size:  # A server may ignore the range.
            piece = piece[start:]
        if (start := start + len(piece)) > size:
            raise RefusedReplyError(f"the server sent more than the {size:,} bytes that it lists")
        yield piece


@contextmanager
def _request_http(
    system: Any, url: str, start: int, known: Version | None, expected: int
) -> Iterator[Reply]:
    """Requests a file over HTTP, and finds out how a cut in the reply could be detected."""
    file = _get_rest(system, url, start, known) if start and known and known.validator else None
    if file is None:
        file, start = _get(system, url, {}), 0
    with file:
        if file.r.status not in (200, 203, 206):
            raise RefusedReplyError(f"the server answered {file.r.status}, and not with the file")
        version = _http_version(file.r)
        least = version.size
        if least is None and not version.encoding:
            least = _size_from_head(system, url) or expected or None
        if least is None and "chunked" in file.r.headers.get("Transfer-Encoding", "").lower():
            least = 0  # aiohttp raises if the last chunk doesn't come.
        if least is None:
            least = _size_from_range(system, url, version.encoding)
        pieces = iter(partial(file.read, _STREAM_BYTES), b"")
        yield Reply(version, start if file.r.status == 206 else 0, pieces, least)


def _get(system: Any, url: str, extra: Mapping[str, str]) -> Any:
    # Unless gzip is accepted, Google Cloud Storage unpacks a .gz file that is labelled as encoded.
    accepted = "gzip" if split_query(url)[0].lower().endswith(GZIP_SUFFIXES) else "identity"
    headers = {"Accept-Encoding": accepted, **dict(system.kwargs.get("headers") or {}), **extra}
    # Without a size, fsspec would first ask for one.
    return system.open(url, "rb", block_size=0, size=1, headers=headers, auto_decompress=False)


def _get_rest(system: Any, url: str, start: int, known: Version) -> Any:
    """Returns a reply with the rest of the known version or with a whole file, or else None."""
    file = _get_range(system, url, {"Range": f"bytes={start}-", "If-Range": str(known.validator)})
    if file is None or file.r.status != 206:
        return file
    # Some servers ignore If-Range, so the reply has to name the version too.
    in_place = file.r.headers.get("Content-Range", "").startswith(f"bytes {start}-")
    version = _http_version(file.r)
    if in_place and known in (version, version._replace(size=None)):
        return file
    file.close()
    return None


def _get_range(system: Any, url: str, headers: Mapping[str, str]) -> Any:
    """Requests a range of a file. Returns None if the server says that it has no such range."""
    try:
        return _get(system, url, headers)
    except Exception as error:
        if getattr(error, "status", None) in (412, 416):
            return None
        raise


def _http_version(response: Any) -> Version:
    size = response.content_length
    if response.status == 206:
        total = re.search(r"/(\d+)$", response.headers.get("Content-Range", ""))
        size = int(total[1]) if total else None
    encoding = response.headers.get("Content-Encoding", "")
    return Version(_strong_validator(response.headers), size, encoding)


def _strong_validator(headers: Mapping[str, str]) -> str | None:
    """Returns a value for the If-Range header, or None if the reply has no reliable one.

    That is a strong ETag, or else a date too old to be shared by two versions of the file.
    """
    if tag := headers.get("ETag"):
        return None if tag.startswith("W/") else tag
    with suppress(KeyError, ValueError, TypeError):
        now, modified = (parsedate_to_datetime(headers[key]) for key in ("Date", "Last-Modified"))
        if (now - modified).total_seconds() >= 60:
            return headers["Last-Modified"]
    return None


def _size_from_head(system: Any, url: str) -> int | None:
    try:
        return system.size(url)
    except FileNotFoundError:  # fsspec raises this for any failure of the request.
        return None


def _size_from_range(system: Any, url: str, encoding: str) -> int | None:
    """Finds a file's size by requesting one byte, since a signed URL may not allow HEAD."""
    if (file := _get_range(system, url, {"Range": "bytes=0-0"})) is None:
        return None
    with file:
        version = _http_version(file.r)
    return version.size if version.encoding == encoding else None
