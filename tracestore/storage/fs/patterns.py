"""Globs and brace patterns, for paths and URLs."""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping
from typing import Any

from braceexpand import braceexpand

from tracestore.errors import DatasetNotFoundError
from tracestore.storage.fs.folder import Location, is_url, local_path, refuse_pipe


def expand(
    pattern: Location, storage_options: Mapping[str, Any] | None = None, *, folders: bool = False
) -> list[str]:
    """The files, or the folders, that a pattern names. A path that exists is taken literally."""
    text = os.fspath(pattern)
    refuse_pipe(text)
    if not is_url(text) and os.path.lexists(local_path(text)):
        return [text]
    try:
        alternatives = list(braceexpand(text, escape=False))
    except ValueError:  # The braces are unbalanced, and so part of a name.
        alternatives = [text]
    return [match for each in alternatives for match in _glob(each, storage_options, folders)]


def _glob(text: str, storage_options: Mapping[str, Any] | None, folders: bool) -> list[str]:
    if is_url(text):
        from tracestore.storage.fs.remote import glob_url  # fsspec is slow to import.

        return glob_url(text, dict(storage_options or {}), folders)
    if not glob.has_magic(text) or os.path.lexists(local_path(text)):
        return [text]
    matches = glob.glob(os.path.expanduser(text.removeprefix("file://")), recursive=True)
    if matches := sorted(match for match in matches if os.path.isdir(match) == folders):
        return matches
    raise DatasetNotFoundError(f"no {'folder' if folders else 'file'} matches {text}")
