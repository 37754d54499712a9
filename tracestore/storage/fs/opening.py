"""Picks the kind of folder for a path or a URL."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tracestore.storage.fs.folder import Folder, LocalFolder, Location, is_url, refuse_pipe


def open_folder(
    location: Location, storage_options: Mapping[str, Any] | None = None, *, fresh: bool = False
) -> Folder:
    """Opens a local or remote folder. With `fresh`, cached shelves are downloaded again."""
    refuse_pipe(location)
    if isinstance(location, str) and is_url(location):
        from tracestore.storage.fs.remote import RemoteFolder  # fsspec is slow to import.

        return RemoteFolder(location, dict(storage_options or {}), fresh)
    return LocalFolder(location)
