"""Reading the tensors in files from `torch.save`, without running anything in them."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnstorableError
from tracestore.interop.arrays.contents import UNNAMED, Contents
from tracestore.interop.inputs import Input

#: A list of more tensors than this isn't a pair such as (theta, x), but has one for each trace.
_MOST_LISTED = 8
_SAVE_AGAIN = "load it in your own program, and save a dict of tensors with torch.save"


@contextmanager
def open_torch(file: Input) -> Iterator[Contents]:
    """A tensor is named by its keys and positions, as in `train/x`, or `0` and `1` for a pair."""
    if torch.__version__ < "2.6":  # Before that, a file could get around weights_only.
        raise ImportError(".pt files need torch 2.6; install it with `pip install 'torch>=2.6'`")
    contents = Contents()
    with file.local_copy() as path:
        if not zipfile.is_zipfile(path):
            raise ValueError(
                f"it is truncated, or from before torch 1.6; if it is old, {_SAVE_AGAIN}"
            )
        mapped = _Mapped(path)
        for name, value in mapped.leaves.items():
            if isinstance(value, torch.Tensor):
                dtype = str(value.dtype).removeprefix("torch.")
                if value.layout is not torch.strided or value.is_nested:
                    contents.refuse(name, "only dense tensors can be stored")
                else:
                    contents.add(name, tuple(value.shape), dtype, partial(mapped.read, name))
            elif _is_plain_list(value):
                array = np.array(value)
                contents.add(name, array.shape, array.dtype, array.__getitem__)
            elif isinstance(value, list | tuple):
                contents.refuse(name, f"it is a list of {len(value):,} items; make it one tensor")
            else:  # A setting, which may be a dtype or a device.
                plain = isinstance(value, str | int | float | None)
                contents.attributes[name] = value if plain else str(value)
        yield contents


class _Mapped:
    """Maps the file afresh for each piece, so that the pages already read don't stay resident."""

    def __init__(self, path: Path) -> None:
        self._path, self._rows = path, None
        self.leaves = self._load()

    def read(self, name: str, rows: Any) -> torch.Tensor:
        if rows != self._rows:
            self.leaves, self._rows = self._load(), rows
        return self.leaves[name].detach()[rows].clone()

    def _load(self) -> dict[str, Any]:
        try:
            saved = torch.load(str(self._path), "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            culprit = re.search(r"GLOBAL (\S+)", str(error))
            raise UnstorableError(
                f"it holds pickled objects{f' ({culprit[1]})' if culprit else ''}, which "
                f"tracestore never loads; {_SAVE_AGAIN}"
            ) from None
        return dict(_leaves(UNNAMED, saved))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        items = list(value.items())
    elif (
        isinstance(value, list | tuple) and len(value) <= _MOST_LISTED and not _is_plain_list(value)
    ):
        items = list(enumerate(value))
    else:
        yield name, value
        return
    for key, item in items:
        yield from _leaves(f"{name}/{key}" if name else str(key), item)


def _is_plain_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(
        all(isinstance(item, kind) for item in value) for kind in (str, int | float)
    )
