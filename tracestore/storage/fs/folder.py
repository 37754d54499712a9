"""Defines `Folder`, through which readers see a dataset's files wherever they are."""

from __future__ import annotations

import errno
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tracestore.errors import CorruptDatasetError, DatasetNotFoundError
from tracestore.storage.manifest.records import ShelfEntry
from tracestore.trace import limits

Location = str | os.PathLike[str]


class Folder(ABC):
    """Gives read access to a dataset's files. It can be pickled, and works after a fork."""

    @abstractmethod
    def location(self, name: str = "") -> str:
        """Returns the path or URL of the folder, or of a file in it, without any credentials."""

    @abstractmethod
    def listing(self) -> dict[str, int] | None:
        """Returns the size of each file by its name, or None if the folder can't be listed.

        Raises DatasetNotFoundError if there is no such folder.
        """

    def is_encoded(self, name: str) -> bool:
        """Returns whether a store compresses a file, so that its listed size is too small."""
        return False

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Returns the bytes of a small file, such as a record. Raises FileNotFoundError if absent.

        A file of more than `limits.RECORD_BYTES` is a CorruptDatasetError.
        """

    @abstractmethod
    def lease(self, entry: ShelfEntry) -> AbstractContextManager[Path]:
        """Returns a context that yields a local path of a shelf, valid until the context ends."""

    def prefetch(self, entries: Sequence[ShelfEntry]) -> None:  # noqa: B027
        """Starts fetching shelves that will be leased soon, in this order, and returns at once."""

    def cache_share(self, entry: ShelfEntry) -> float:
        """Returns the share of a reader's room in the download cache that a shelf takes."""
        return 0

    def renew(self, entry: ShelfEntry) -> bool:
        """Notes that a leased file was damaged, and returns whether a new lease may help."""
        return False


class LocalFolder(Folder):
    """Reads a folder on a local or mounted file system."""

    def __init__(self, path: Location) -> None:
        self.path = local_path(path)

    def location(self, name: str = "") -> str:
        return os.path.join(self.path, name) if name else str(self.path)

    def listing(self) -> dict[str, int]:
        sizes = {}
        try:
            with os.scandir(self.path) as entries:
                for entry in entries:
                    if (size := _file_size(entry)) is not None:
                        sizes[entry.name] = size
        except FileNotFoundError:
            raise DatasetNotFoundError(f"{self.path} doesn't exist") from None
        except NotADirectoryError:
            raise DatasetNotFoundError(f"{self.path} is a file; a dataset is a folder") from None
        return sizes

    def read(self, name: str) -> bytes:
        path = self.path / name
        if path.stat().st_size > limits.RECORD_BYTES:
            raise CorruptDatasetError(f"{path} is past the limit of {limits.RECORD_BYTES:,} bytes")
        return path.read_bytes()

    def lease(self, entry: ShelfEntry) -> AbstractContextManager[Any]:
        return nullcontext(self.path / entry.name)


def _file_size(entry: os.DirEntry[str]) -> int | None:
    """Returns a file's size, or None for a folder, a broken link or a file just removed."""
    try:
        return entry.stat().st_size if entry.is_file() else None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
            raise
        return None


def is_url(location: Location) -> bool:
    """Returns whether a location is an fsspec URL other than file://."""
    text = os.fspath(location)
    return bool(re.match(r"([a-z][\w+.-]*::)*[a-z][\w+.-]*://", text, re.I)) and not (
        text.startswith("file://")
    )


def local_path(location: Location) -> Path:
    """Returns a location as an absolute path, and raises ValueError for a remote URL.

    The path stays valid after a change of directory, and in a worker on another machine.
    """
    if not isinstance(location, str | os.PathLike):
        raise TypeError(f"expected a path, not a {type(location).__name__}")
    text = os.fspath(location)
    if not text:
        raise ValueError("the path is empty")
    if is_url(text):
        scheme = text.split(":")[0]
        raise ValueError(f"can't write to a {scheme}:// URL; write to a folder and copy it there")
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    return Path(text if os.path.lexists(text) else os.path.expanduser(text)).absolute()


def refuse_pipe(location: Location) -> None:
    """Raises ValueError for WebDataset's `pipe:` URLs, which would run a shell command."""
    if isinstance(location, str) and location.startswith("pipe:"):
        raise ValueError("pipe: URLs run a shell and aren't accepted; give a path or an fsspec URL")
