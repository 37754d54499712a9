"""The columns of a partitioned table that are only in the names of its folders, as `heat=1/`."""

from __future__ import annotations

import math
import re
from urllib.parse import unquote

import numpy as np

from tracestore.interop.arrays.contents import Contents
from tracestore.interop.inputs import Input


def add_partitions(contents: Contents, file: Input, as_tags: bool) -> None:
    """Adds to a table the columns that the folders right above its file name.

    Args:
        as_tags: They become tags unless they are latents.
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
    """Returns a partition column. Numbers are float64, since another folder may have a fraction."""
    value: str | float = text
    if text == "__HIVE_DEFAULT_PARTITION__":
        value = math.nan
    elif re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]*)?([eE][-+]?[0-9]+)?", text):
        value = float(text)
    return np.broadcast_to(np.array(value), count)
