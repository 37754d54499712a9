"""Reads one version of a remote file from start to end, resuming after broken connections."""

from __future__ import annotations

import gzip
import io
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import xxhash

from tracestore.storage.fs.replies import Version, request
from tracestore.storage.fs.retry import FileChangedError, RefusedReplyError, with_errno
from tracestore.storage.fs.transfer import Remote
from tracestore.storage.fs.urls import GZIP_SUFFIXES, redact

_BUFFER_BYTES = 1 << 20
#: Plain tables are the only files whose own format doesn't show that they were cut.
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")
_GZIP_MAGIC = b"\x1f\x8b"
#: The encodings that can't be decoded. One is accepted only for a file with its suffix, which is
#: meant to stay compressed.
_OTHER_ENCODINGS = {"zstd": ".zst", "br": ".br", "deflate": ".zz", "compress": ".z"}


@contextmanager
def download(remote: Remote, name: str = "", expected: int = 0) -> Iterator[BinaryIO]:
    """Opens a remote file for reading in sequence, and undoes its Content-Encoding.

    Args:
        name: The file's name within `remote`, or "" if `remote` is the file.
        expected: The file's size if known, which reveals a cut in a reply that states no length.
    """
    url, transfer = redact(remote.url_of(name)), _Transfer(remote, name, expected)
    with io.BufferedReader(transfer, _BUFFER_BYTES) as sent:
        if _needs_gunzip(url, transfer.encoding, sent):
            with io.BufferedReader(_Gunzipped(sent, url), _BUFFER_BYTES) as decoded:
                yield decoded
        else:
            yield sent


def _needs_gunzip(url: str, encoding: str, sent: io.BufferedReader[Any]) -> bool:
    """Returns whether a reply has to be decompressed, and refuses compressions other than gzip.

    Like a browser, it ignores a Content-Encoding that names no compression, such as UTF-8.
    """
    labels = {label.strip().removeprefix("x-") for label in encoding.lower().split(",")}
    for label in labels & _OTHER_ENCODINGS.keys():
        if not url.lower().endswith(_OTHER_ENCODINGS[label]):
            why = f"it is stored with Content-Encoding: {label}; store it plain, or with gzip"
            raise with_errno(RefusedReplyError(f"can't read {url}: {why}"))
    if "gzip" not in labels:
        return False
    if not url.lower().endswith(GZIP_SUFFIXES):
        return True
    # On a .gz file, the label usually describes the file itself, and not a second compression.
    with suppress(zlib.error):
        return zlib.decompressobj(wbits=31).decompress(sent.peek(), 2) == _GZIP_MAGIC
    return False


class _Transfer(io.RawIOBase):
    """Reads the bytes of a file as the server sends them, over as many requests as needed.

    After a failure, it asks for the rest of the same version. If the server can't guarantee the
    version, it reads the file from its start, and continues only if that matches the bytes that it
    has already returned.
    """

    def __init__(self, remote: Remote, name: str, expected: int) -> None:
        self._remote, self._name, self._expected = remote, name, expected
        self._pieces: Generator[bytes, None, None] | None = None
        self._version: Version | None = None
        self._received, self._digest = 0, xxhash.xxh3_128()
        self._ends_a_line = True
        self._rest = self._fetch()  # Fetching now makes a missing file an error on opening.

    @property
    def encoding(self) -> str:
        return self._version.encoding if self._version else ""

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
        self._digest.update(piece)
        if text := piece.rstrip(b"\0"):  # In UTF-16, a zero follows the line break.
            self._ends_a_line = text.endswith((b"\n", b"\r"))
        return memoryview(piece)

    def _next_piece(self) -> bytes:
        pieces, self._pieces = self._pieces or self._remainder(), None
        piece = next(pieces, b"")
        self._pieces = pieces
        return piece

    def _remainder(self) -> Generator[bytes, None, None]:
        """Yields the rest of the file, in pieces.

        If the size is unknown, the file is taken to end where two replies in a row end.
        """
        last_end = None
        while True:
            asked = self._remote, self._name, self._received, self._version, self._expected
            with request(*asked) as reply:
                first = b"" if reply.start else self._skip_received(reply.pieces, reply.least)
                self._version = reply.version
                if first:
                    yield first
                yield from reply.pieces
            if self._received < (reply.least or 0):
                raise ConnectionError(f"the reply ended at byte {self._received:,}")
            if reply.least is not None:
                return
            if self._received == last_end:
                return self._require_whole_lines()
            last_end = self._received

    def _require_whole_lines(self) -> None:
        """Refuses a text table of unknown size that ends within a line.

        A server's limit on the size of replies cuts each at the same byte, but seldom between
        lines.
        """
        is_table = redact(self._remote.url_of(self._name)).lower().endswith(_TABLE_SUFFIXES)
        if is_table and not self._ends_a_line and "gzip" not in self.encoding.lower():
            raise RefusedReplyError(
                f"the server states no size, and the reply ends within a line, at byte "
                f"{self._received:,}; download the file, and import it if it is whole"
            )

    def _skip_received(self, pieces: Iterator[bytes], least: int | None) -> bytes:
        """Checks and skips the bytes already returned, and returns the last piece's rest."""
        digest, left, rest = xxhash.xxh3_128(), self._received, b""
        while left and (piece := next(pieces, b"")):
            digest.update(piece[:left])
            rest, left = piece[left:], max(left - len(piece), 0)
        end = self._received - left
        if left and (least is None or end < least):
            raise ConnectionError(f"the reply ended at byte {end:,}")
        if digest.digest() != self._digest.digest():
            raise FileChangedError("it changed while it was being read; try again")
        return rest


class _Gunzipped(io.RawIOBase):
    """Decompresses a gzip-encoded reply. A failure is an error of the transfer, not of the file."""

    def __init__(self, sent: BinaryIO, url: str) -> None:
        self._file, self._url = gzip.GzipFile(fileobj=sent, mode="rb"), url
        self._count = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._count

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._file.readinto(buffer)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            message = f"can't read {self._url}: its Content-Encoding is gzip, but: {error}"
            raise with_errno(ConnectionError(message)) from None
        self._count += count
        return count
