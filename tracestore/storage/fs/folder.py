"""Where a dataset's files are. Readers see every kind of place through `Folder`."""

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
    """Pickles without handles, and works after a fork."""

    @abstractmethod
    def location(self, name: str = "") -> str:
        """The folder or one of its files, as messages show it: without credentials."""

    @abstractmethod
    def listing(self) -> dict[str, int] | None:
        """The names and sizes of the files, or None where a folder can't be listed.

        Raises DatasetNotFoundError if there is no such folder.
        """

    def is_encoded(self, name: str) -> bool:
        """Says whether a store keeps a file compressed, so that the listing lacks its true size."""
        return False

    @abstractmethod
    def read(self, name: str) -> bytes:
        """A record, of at most `limits.RECORD_BYTES`. Raises FileNotFoundError."""

    @abstractmethod
    def lease(self, entry: ShelfEntry) -> AbstractContextManager[Path]:
        """A local file with the shelf, which stays until the context ends."""

    def prefetch(self, entries: Sequence[ShelfEntry]) -> None:  # noqa: B027
        """A hint that these shelves will be leased soon, in this order. Returns at once."""

    def cache_share(self, entry: ShelfEntry) -> float:
        """How much of what one reader may keep leased this shelf takes, where 1 is all of it."""
        return 0

    def renew(self, entry: ShelfEntry) -> bool:
        """Told that a leased file was damaged, says whether a new lease may give a sound one."""
        return False


class LocalFolder(Folder):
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
    """None for what isn't a file: a folder, a link that leads nowhere, or what has just gone."""
    try:
        return entry.stat().st_size if entry.is_file() else None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
            raise
        return None


def is_url(location: Location) -> bool:
    """True for an fsspec URL other than file://."""
    text = os.fspath(location)
    return bool(re.match(r"([a-z][\w+.-]*::)*[a-z][\w+.-]*://", text, re.I)) and not (
        text.startswith("file://")
    )


def local_path(location: Location) -> Path:
    """An absolute path, so that a later change of directory or another machine agrees on it."""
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
    if isinstance(location, str) and location.startswith("pipe:"):
        raise ValueError("pipe: URLs run a shell and aren't accepted; give a path or an fsspec URL")
