"""Reads the columns of a partitioned table that appear only in folder names, as in `heat=1/`."""

from __future__ import annotations

import math
import re
from urllib.parse import unquote

import numpy as np

from tracestore.interop.arrays.contents import Contents
from tracestore.interop.inputs import Input


def add_partitions(contents: Contents, file: Input, as_tags: bool) -> None:
    """Adds a constant column to a table for each NAME=VALUE folder directly above its file.

    Args:
        as_tags: Whether the columns become tags, unless the user makes them latents.
    """
    count = max(
        (header.shape[0] for header in contents.headers.values() if header.shape), default=0
    )
    for name, text in _named_by_folders(file).items():
        if name not in contents.headers:
            contents.partitions[name], values = text, _constant(text, count)
            contents.add(name, (count,), values.dtype, values.__getitem__)
            contents.amend(name, is_tag=as_tags)
            contents.implied.add(name)


def _named_by_folders(file: Input) -> dict[str, str]:
    columns: dict[str, str] = {}
    while match := re.fullmatch(r"([^=]+)=([^=]*)", (file := file.parent).name):
        columns.setdefault(unquote(match[1]), unquote(match[2]))
    return columns


def _constant(text: str, count: int) -> np.ndarray:
    """Returns `count` copies of a value. Numbers are float64, as another folder may have 0.5."""
    value: str | float = text
    if text == "__HIVE_DEFAULT_PARTITION__":
        value = math.nan
    elif re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]*)?([eE][-+]?[0-9]+)?", text):
        value = float(text)
    return np.broadcast_to(np.array(value), count)
