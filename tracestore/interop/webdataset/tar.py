"""Reads and writes tar files as sequences of samples.

tarfile's own reader mistakes a truncated or damaged header for the end of the archive, and
allocates whatever an extended header asks for. So it is given only single headers, and single
sparse members whose sizes have been checked.
"""

from __future__ import annotations

import gzip
import io
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from tracestore.damage import reporting_damage
from tracestore.errors import CorruptDatasetError
from tracestore.interop.inputs import Input, read_up_to
from tracestore.trace import limits

SUFFIXES = (".tar", ".tar.gz", ".tgz")
SAMPLE_BYTES = limits.BLOCK_BYTES

_BLOCK = tarfile.BLOCKSIZE
_GZIP = b"\x1f\x8b"
_EXTENSION_BYTES = 1 << 20
_EDGE_BYTES = 64 << 10
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_RESERVED = re.compile(r"__[^/]*__($|/)|__MACOSX/")
_PAX_RECORD = re.compile(rb"([0-9]{1,7}) ([^=]+)=")
_TRUNCATED = "it is truncated"
_PLAIN = (tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE)
#: The offsets of the flag that says that a sparse member's map continues, in its header and in a
#: block of the map.
_MORE_AFTER_HEADER, _MORE_AFTER_MAP = 482, 504


class Sample(NamedTuple):
    """Holds the adjacent members that share a key, by suffix. An unwanted member holds None."""

    key: str
    members: dict[str, bytes | None]


class _Member(NamedTuple):
    """Describes a file in an archive.

    Attributes:
        size: The number of bytes that it takes in the archive.
        is_plain: Whether it is a regular file, and not a link or a device.
        sparse_headers: For a sparse file, all its headers as they are stored. Otherwise None.
    """

    name: str
    size: int
    is_plain: bool
    sparse_headers: bytes | None


def fingerprint(shard: Input) -> str:
    """Returns a hash of a shard's size and both ends. At a URL, only the start is read.

    It also detects most truncated shards, before any is converted.
    """
    with shard.open() as file:
        head, tail, size = read_up_to(file, _EDGE_BYTES), b"", shard.size() or 0
        if file.seekable():
            file.seek(max(size - _EDGE_BYTES, 0))
            tail = read_up_to(file, _EDGE_BYTES)
    if not head.startswith(_GZIP):
        with reporting_damage(shard):
            _header(head[:_BLOCK], 0)
            if any(tail[-_BLOCK:]):
                raise ValueError(f"{_TRUNCATED}: a tar archive ends with zeros")
    return xxhash.xxh3_64_hexdigest(head + tail, seed=size)


def read_samples(shard: Input, wanted: Callable[[str], bool]) -> Iterator[Sample]:
    """Yields a shard's samples, reading only the members whose suffixes are `wanted`."""
    with shard.open() as file, reporting_damage(shard):
        stream: Any = _Peeked(file)
        if stream.first == _GZIP:
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        try:
            yield from _group(stream, wanted)
        except EOFError:
            raise CorruptDatasetError(_TRUNCATED) from None
        except gzip.BadGzipFile as error:
            raise CorruptDatasetError(f"its gzip stream is damaged: {error}") from None


def write_samples(
    path: Path, samples: Iterable[tuple[str, dict[str, bytes]]], compress: bool
) -> None:
    """Writes a tar file. It records no time or owner, so the same samples give the same bytes."""
    with (
        open(path, "wb") as file,
        gzip.GzipFile("", "wb", 6, file, mtime=0) if compress else nullcontext(file) as stream,
    ):
        for key, members in samples:
            chunks = []
            for suffix, data in members.items():
                header = tarfile.TarInfo(f"{key}.{suffix}")
                header.size = len(data)
                chunks += [header.tobuf(encoding="utf-8"), data, bytes(-len(data) % _BLOCK)]
            stream.write(b"".join(chunks))
        stream.write(bytes(2 * _BLOCK))


class _Peeked:
    """Wraps a file that may be unable to seek, so that its first two bytes can be examined."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.first = self._unread = read_up_to(file, 2)

    def read(self, size: int) -> bytes:
        if not self._unread:
            return self._file.read(size)
        data, self._unread = self._unread[:size], self._unread[size:]
        return data + self._file.read(size - len(data))


def _group(stream: IO[bytes], wanted: Callable[[str], bool]) -> Iterator[Sample]:
    """Yields the samples of a tar stream, by grouping adjacent members with the same key."""
    sample, held = None, 0
    first_members: dict[int, str] = {}
    for member in _files(stream):
        name = member.name.removeprefix("./")
        parts = None if _RESERVED.match(name) else _NAME.fullmatch(name)
        if parts is None:
            _skip(stream, member.size)
            continue
        key, suffix = parts[1], parts[2].lower()
        if sample is None or key != sample.key:
            if sample is not None:
                yield _whole(sample, first_members)
            sample, held = Sample(key, {}), 0
        if suffix in sample.members:
            raise ValueError(f"it has {name!r} twice")
        sample.members[suffix] = None
        keep = wanted(suffix)
        what = f"the size in bytes of the sample {key!r}"
        held += _BLOCK + len(suffix)
        limits.check(what, held + keep * member.size, SAMPLE_BYTES)
        if not keep:
            _skip(stream, member.size)
            continue
        if member.sparse_headers is not None:
            stored = member.sparse_headers + _body(stream, member.size)
            with _opened_sparse(name, stored) as (file, size):
                limits.check(what, held + size, SAMPLE_BYTES)
                data = file.read()
        elif member.is_plain:
            data = _body(stream, member.size)
        else:
            raise ValueError(
                f"{name!r} is a link or a device; pack plain files, "
                "as with `tar --dereference --hard-dereference`"
            )
        sample.members[suffix], held = data, held + len(data)
    if sample is not None:
        yield _whole(sample, first_members)


def _whole(sample: Sample, first_members: dict[int, str]) -> Sample:
    """Returns a sample, or raises if it seems to be the rest of an earlier one with its key.

    A key may be reused by a sample that has the earlier sample's first member too.
    """
    if first_members.setdefault(hash(sample.key), min(sample.members)) not in sample.members:
        raise ValueError(
            f"the members of the sample {sample.key!r} aren't adjacent; "
            "pack them in order, as with `tar --sort=name`"
        )
    return sample


@contextmanager
def _opened_sparse(name: str, stored: bytes) -> Iterator[tuple[Any, int]]:
    """Takes a sparse member's headers and body, and yields it as a whole file, with its size."""
    try:
        with tarfile.TarFile(fileobj=io.BytesIO(stored)) as archive:
            header: Any = archive.next()
            starts, sizes = np.array(header.sparse, np.int64).reshape(-1, 2).T
            starts, sizes = starts[sizes != 0], sizes[sizes != 0]  # GNU's map has unused entries.
            edges = [0, *np.c_[starts, starts + sizes].flat, header.size]
            if edges != sorted(edges) or sizes.sum() != len(stored) - header.offset_data:
                raise tarfile.ReadError
            yield archive.extractfile(header), header.size
    except (tarfile.TarError, TypeError, ValueError, OverflowError):
        raise ValueError(f"the map of the sparse member {name!r} is damaged") from None


def _files(stream: IO[bytes]) -> Iterator[_Member]:
    """Yields each file of a tar stream. The caller must read or skip its body before the next."""
    extended: dict[bytes, bytes] = {}
    offset, headers = 0, b""
    while (header := _header(block := read_up_to(stream, _BLOCK), offset)) is not None:
        if header.type in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME):
            limits.check("the size of an extended header", header.size, _EXTENSION_BYTES)
            data = _body(stream, header.size)
            if header.type == tarfile.XHDTYPE:
                headers = block + data + bytes(-len(data) % _BLOCK)
                extended.update(_pax(data))
            else:
                extended[b"path"] = data.rstrip(b"\0")
        elif header.type in (tarfile.XGLTYPE, tarfile.GNUTYPE_LONGLINK):
            _skip(stream, header.size)
        else:
            is_sparse = any(key.startswith(b"GNU.sparse.") for key in extended)
            if header.type == tarfile.GNUTYPE_SPARSE:
                rest = _rest_of_map(stream) if block[_MORE_AFTER_HEADER] else b""
                is_sparse, block, offset = True, block + rest, offset + len(rest)
            path = extended.get(b"GNU.sparse.name", extended.get(b"path"))
            name = path.decode("utf-8", "surrogateescape") if path else header.name
            header.size = 0 if header.isdir() else int(extended.get(b"size", header.size))
            if not header.isdir():
                sparse_headers = headers + block if is_sparse else None
                yield _Member(name, header.size, header.type in _PLAIN, sparse_headers)
            extended, headers = {}, b""
        offset += _BLOCK + header.size + -header.size % _BLOCK
    # Reading on also makes gzip check its CRC.
    while rest := stream.read(1 << 20):
        if rest.count(0) < len(rest):
            raise ValueError(
                f"it has data after the end marker at byte {offset:,}, so it is damaged, "
                "or was joined with `cat` and not `tar --concatenate`"
            )


def _rest_of_map(stream: IO[bytes]) -> bytes:
    """Reads the blocks in which the map of a sparse member goes on after its header."""
    blocks = [_body(stream, _BLOCK)]
    while blocks[-1][_MORE_AFTER_MAP]:
        limits.check("the size of a sparse member's map", len(blocks) * _BLOCK, _EXTENSION_BYTES)
        blocks.append(_body(stream, _BLOCK))
    return b"".join(blocks)


def _header(block: bytes, offset: int) -> tarfile.TarInfo | None:
    """Parses the header block at `offset`. Returns None for the end marker."""
    if len(block) < _BLOCK:
        raise ValueError(_TRUNCATED if offset else f"{_TRUNCATED}, or isn't a tar archive")
    if block.count(0) == _BLOCK:
        return None
    try:
        header = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        if header.size >= 0:
            return header
    except tarfile.HeaderError:
        pass
    if not offset:
        raise ValueError("it isn't a tar archive, plain or gzipped")
    raise ValueError(f"the header at byte {offset:,} is damaged")


def _pax(data: bytes) -> dict[bytes, bytes]:
    """Returns the fields of a pax header that give a member's path, size or sparse map."""
    fields, start = {}, 0
    while start < len(data) and data[start]:
        record = _PAX_RECORD.match(data, start)
        if record is None or (stop := start + int(record[1])) <= record.end():
            raise ValueError("an extended header is malformed")
        if record[2] in (b"path", b"size") or record[2].startswith(b"GNU.sparse."):
            fields[record[2]] = data[record.end() : stop - 1]
        start = stop
    if not fields.get(b"size", b"0").isdigit():
        raise ValueError("an extended header is malformed")
    return fields


def _body(stream: IO[bytes], size: int) -> bytes:
    data, padding = read_up_to(stream, size), read_up_to(stream, -size % _BLOCK)
    if len(data) < size or len(padding) < -size % _BLOCK:
        raise EOFError
    return data


def _skip(stream: IO[bytes], size: int) -> None:
    for done in range(0, size, 1 << 20):
        _body(stream, min(size - done, 1 << 20))
