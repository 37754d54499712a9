"""Finds the files below a path or a URL, and raises if a folder can't be listed.

The `glob` and `walk` of Python and of fsspec would silently leave such a folder out.
"""

from __future__ import annotations

import fnmatch
import os
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from tracestore.storage.fs.folder import is_url


class FolderEntry(NamedTuple):
    """Describes one file or folder in a listing."""

    name: str
    #: This is None for a broken link, which may have led to a file or a folder.
    is_folder: bool | None
    #: This is True for a link to an enclosing folder, which a walk must not follow.
    is_loop: bool = False


#: Lists a folder, given its path relative to a root. The root's own path is "".
Lister = Callable[[str], list[FolderEntry]]


def lister(root: str, storage_options: Mapping[str, Any]) -> Lister:
    """Returns the function that lists the folders below a path or a URL."""
    if not is_url(root):
        return partial(_list_local, root)
    from tracestore.storage.fs.transfer import Remote  # fsspec is slow to import.

    remote = Remote(root, storage_options)
    return lambda folder: [
        FolderEntry(name, details["type"] == "directory") for name, details in remote.ls(folder)
    ]


def entries(ls: Lister) -> list[FolderEntry]:
    """Returns what the root holds, which is nothing if it isn't a folder."""
    try:
        return ls("")
    except (FileNotFoundError, NotADirectoryError):
        return []


def walk(ls: Lister) -> list[str]:
    """Returns the relative paths of all the files below the root, hidden ones too."""

    def files(folder: str, held: list[FolderEntry]) -> Iterator[str]:
        for name, is_folder, is_loop in held:
            path = posixpath.join(folder, name)
            if is_loop:
                continue
            if not is_folder:
                yield path
            elif name.startswith("."):
                with suppress(PermissionError):  # A hidden folder may be another user's trash.
                    yield from files(path, ls(path))
            else:
                yield from files(path, ls(path))

    return sorted(files("", entries(ls)))


def glob(ls: Lister, pattern: str, folders: bool) -> list[str]:
    """Returns the relative paths of the files, or the folders, that match a pattern.

    As in a shell, `**` stands for any number of folders, and no wildcard matches a leading dot.
    """
    ls = cache(ls)

    def matches(folder: str, steps: list[str]) -> Iterator[str]:
        step, *rest = steps
        if step == "**":
            yield from matches(folder, rest or ["*"])
        for name, is_folder, is_loop in (
            [FolderEntry(step, True)] if step in (".", "..") else ls(folder)
        ):
            hidden = name.startswith(".") and not step.startswith(".")
            if hidden or not fnmatch.fnmatchcase(name, step):
                continue
            path = posixpath.join(folder, name)
            if step == "**":
                if is_folder and not is_loop:
                    yield from matches(path, steps)
            elif rest:
                if is_folder in (True, None):
                    yield from matches(path, rest)
            elif is_folder in (folders, None):
                yield path

    steps = [step for step in pattern.split("/") if step]
    return sorted(set(matches("", steps))) if entries(ls) else []


def _list_local(root: str, folder: str) -> list[FolderEntry]:
    """Lists a folder on disk, following symbolic links."""
    steps = [Path(folder), *Path(folder).parents]
    way_here = [Path(os.path.realpath(root / step)) for step in steps]
    above = {str(each) for step in way_here for each in [step, *step.parents]}
    with os.scandir(Path(root, folder)) as found:
        return [
            FolderEntry(
                each.name,
                None if _is_broken_link(each) else each.is_dir(),
                each.is_symlink() and os.path.realpath(each) in above,
            )
            for each in found
            if each.name != "lost+found"  # Only root may list this folder.
        ]


def _is_broken_link(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and not os.path.exists(entry)
