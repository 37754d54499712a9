"""Gives importers one interface to the files that they read, by path or by URL."""

from __future__ import annotations

import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import quote

import xxhash

from tracestore.errors import DatasetNotFoundError
from tracestore.storage.fs import listing, patterns
from tracestore.storage.fs.folder import is_url, local_path, refuse_pipe
from tracestore.storage.fs.remote import open_url
from tracestore.storage.fs.transfer import Remote
from tracestore.storage.fs.urls import is_http, redact, split_query


@dataclass(frozen=True)
class Input:
    """Refers to a local or remote file or folder, with methods like those of `pathlib.Path`.

    `str` gives the location without credentials, so that it can be shown in a message.
    """

    location: str
    storage_options: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        refuse_pipe(self.location)
        if not self.is_remote:  # Workers may have another working directory.
            object.__setattr__(self, "location", str(local_path(self.location)))

    def __str__(self) -> str:
        return redact(self.location) if self.is_remote else self.location

    __repr__ = __str__

    @property
    def is_remote(self) -> bool:
        return is_url(self.location)

    @property
    def name(self) -> str:
        return posixpath.basename(self._split()[0].rstrip("/"))

    @property
    def parent(self) -> Input:
        path, query = self._split()
        return Input(posixpath.dirname(path.rstrip("/")) + query, self.storage_options)

    def __truediv__(self, relative: str) -> Input:
        path, query = self._split()
        for step in relative.split("/"):
            if step == ".." and self.is_remote:
                path = posixpath.dirname(path.rstrip("/")) if path.count("/") > 2 else path
            elif step not in ("", "."):
                path = posixpath.join(path, step)
        return Input(path + query, self.storage_options)

    def child(self, relative: str) -> Input:
        """Joins a path as `/` does, but takes characters such as # and % literally in a URL."""
        return self / (quote(relative) if is_http(self.location) else relative)

    def expand(self) -> list[Input]:
        """Returns the matches of a glob or a brace pattern. Any other location gives itself."""
        # zarr is the only format that is stored as a folder.
        stores = self.name.lower().endswith(".zarr")
        matches = patterns.expand(self.location, self.storage_options, folders=stores)
        return [Input(match, self.storage_options) for match in matches]

    def files(self) -> list[Input]:
        """Returns the visible files in a folder. HTTP can't list folders, and gives none."""
        found = [] if is_http(self.location) else listing.entries(self._lister())
        names = sorted(entry.name for entry in found if not entry.is_folder)
        return [self / name for name in names if not name.startswith(".")]

    def is_file(self) -> bool:
        """Returns whether this is an existing file. A remote one is opened to find out."""
        if not self.is_remote:  # Opening a named pipe would wait for ever.
            return Path(self.location).is_file()
        try:
            with self.open():
                return True
        except (DatasetNotFoundError, IsADirectoryError, NotADirectoryError):
            return False
        except PermissionError:
            # A store also denies access to a missing file, if the user may not list its folder.
            if self._is_listed():
                raise
            return False

    def size(self) -> int | None:
        """Returns the size in bytes before any Content-Encoding is undone, or None."""
        if not self.is_remote:
            return os.path.getsize(self.location)
        try:
            return Remote(self.location, self.storage_options).call(lambda fs, path: fs.size(path))
        except (FileNotFoundError, PermissionError):  # A URL may be signed for GET alone.
            return None

    def walk(self) -> list[str]:
        """Returns the relative paths of all the files below a folder, hidden ones too.

        Raises ValueError over HTTP, where an index page may name only some of them, or none.
        """
        if is_http(self.location):
            raise ValueError(f"HTTP can't list the files below {self}")
        return listing.walk(self._lister())

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Opens the file for reading. A remote file can be read only in sequence."""
        with ExitStack() as stack:
            try:
                if self.is_remote:
                    file = stack.enter_context(open_url(self.location, self.storage_options))
                else:
                    file = stack.enter_context(open(self.location, "rb"))
            except FileNotFoundError:
                raise DatasetNotFoundError(f"{self} doesn't exist") from None
            yield file

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        """Yields the path of a local file, or of a temporary copy of a remote one."""
        if not self.is_remote:
            yield Path(self.location)
            return
        with tempfile.NamedTemporaryFile() as copy:
            with self.open() as file:
                shutil.copyfileobj(file, copy)
            copy.flush()
            yield Path(copy.name)

    def _lister(self) -> listing.Lister:
        return listing.lister(self.location, self.storage_options)

    def _is_listed(self) -> bool:
        with suppress(PermissionError):
            return not is_http(self.location) and any(
                entry.name == self.name for entry in listing.entries(self.parent._lister())
            )
        return False

    def _split(self) -> tuple[str, str]:
        """Returns the location's path, and its query, which may hold a URL's signature."""
        return split_query(self.location) if self.is_remote else (self.location, "")


class FileDigests(NamedTuple):
    """Holds one digest of several files and their names, and each file's own digest by name."""

    together: str
    each: dict[str, int]


def digests_of(files: Iterable[tuple[str, Input]]) -> FileDigests:
    """Returns the digests of all the bytes of some files, given as (name, file) pairs."""
    together, each = xxhash.xxh3_64(), {}
    for name, file in files:
        together.update(name.encode(errors="replace") + b"\0")
        own = xxhash.xxh3_64()
        with file.open() as stream:
            while data := stream.read(1 << 20):
                together.update(data)
                own.update(data)
        each[name] = own.intdigest()
    return FileDigests(together.hexdigest(), each)


def read_up_to(file: IO[bytes], size: int) -> bytes:
    """Reads `size` bytes, or fewer at the end of the file.

    It reads in chunks, so a huge `size` from a damaged header takes no more memory than the file.
    """
    chunks = []
    while size and (chunk := file.read(min(size, 16 << 20))):
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)
