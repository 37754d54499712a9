"""Expands globs and brace patterns, in paths and in URLs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from glob import has_magic
from typing import Any

from braceexpand import braceexpand

from tracestore.errors import DatasetNotFoundError
from tracestore.storage.fs import listing
from tracestore.storage.fs.folder import Location, is_url, local_path, refuse_pipe
from tracestore.storage.fs.urls import is_http, redact, split_query

#: Matches a path from its first segment that has a wildcard to its end.
_WILD_IN_PATH = re.compile(r"(?:^|(?<=/))[^/]*[*?\[].*", re.S)
#: Matches a URL's path from its first segment that has a wildcard, up to any "::" of a chained URL.
#: It never matches a host or a password.
_WILD_IN_URL = re.compile(r"(?<=/)(?!\[[\da-f:]+\])[^/:@]*[*?\[](?:(?!::)[^@])*(?=::|$)")


def expand(
    pattern: Location, storage_options: Mapping[str, Any] | None = None, *, folders: bool = False
) -> list[str]:
    """Returns the files, or `folders`, that match a pattern. An existing path matches itself."""
    text = os.fspath(pattern)
    refuse_pipe(text)
    if not is_url(text) and os.path.lexists(local_path(text)):
        return [text]
    try:
        alternatives = list(braceexpand(text, escape=False))
    except ValueError:  # The braces are unbalanced, and so part of a name.
        alternatives = [text]
    return [match for each in alternatives for match in _glob(each, storage_options or {}, folders)]


def _glob(pattern: str, storage_options: Mapping[str, Any], folders: bool) -> list[str]:
    """Returns what matches a glob. Each URL has the pattern's credentials."""
    if is_url(pattern):
        base, query = split_query(pattern)
        if is_http(pattern) and "*" in base:
            raise ValueError(
                f"HTTP can't list what matches {redact(pattern)}; "
                "use a brace pattern such as run-{000..015}"
            )
        wild = None if is_http(pattern) else _WILD_IN_URL.search(base)
    else:
        base, query = os.path.expanduser(pattern.removeprefix("file://")), ""
        wild = _WILD_IN_PATH.search(base)
    if wild is None or _is_literal(pattern, storage_options):
        return [pattern]
    before, after = base[: wild.start()], base[wild.end() :] + query
    if names := listing.glob(listing.lister(before + after, storage_options), wild[0], folders):
        return [before + name + after for name in names]
    raise DatasetNotFoundError(f"no {'folder' if folders else 'file'} matches {redact(pattern)}")


def _is_literal(pattern: str, storage_options: Mapping[str, Any]) -> bool:
    """Returns whether a pattern, despite its wildcards, is the name of a file or folder."""
    if not is_url(pattern):
        return os.path.lexists(local_path(pattern))
    from tracestore.storage.fs.transfer import Remote  # fsspec is slow to import.

    remote = Remote(pattern, storage_options)
    return remote.call(lambda system, path: not has_magic(path) or system.exists(path))
