"""Reads the tensors in files from `torch.save`, without running any code in them."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnstorableError
from tracestore.interop.arrays.contents import Contents
from tracestore.interop.arrays.torch_lists import RowList, form_of, is_plain_list, leaves
from tracestore.interop.inputs import Input
from tracestore.trace import limits

_SAVE_AGAIN = "load it in your own program, and save a dict of tensors with torch.save"


@contextmanager
def open_torch(file: Input, is_named: Callable[[str], bool]) -> Iterator[Contents]:
    """Opens a .pt file. A tensor is named by its keys and positions, as in `train/x` or `0`.

    Args:
        is_named: Says whether an option names an array.
    """
    contents = Contents()
    with file.local_copy() as path:
        if not zipfile.is_zipfile(path):
            raise ValueError(
                f"it is truncated, or from before torch 1.6; if it is old, {_SAVE_AGAIN}"
            )
        mapped = _Mapped(path, lambda name: is_named(name or Path(file.name).stem))
        limits.check_columns(len(mapped.leaves))
        for name, value in mapped.leaves.items():
            if isinstance(value, torch.Tensor):
                if form := form_of(value):
                    contents.add(name, form[1], form[0], partial(mapped.read, name))
                else:
                    contents.refuse(name, "only dense tensors can be stored")
            elif is_plain_list(value):
                array = np.array(value)
                contents.add(name, array.shape, array.dtype, array.__getitem__)
            elif isinstance(value, RowList):
                if value.form and not value.problem:
                    contents.add(name, (len(value.rows), *value.form[1]), value.form[0], value.read)
                    contents.amend(name, stacked=True)
                else:
                    contents.refuse(name, str(value.problem))
            else:  # This is a setting, such as a number, a dtype or a device.
                plain = isinstance(value, str | int | float | None)
                contents.attributes[name] = value if plain else str(value)
        yield contents


class _Mapped:
    """Reads rows through a new memory map each time, so that earlier pages don't stay resident.

    A file with a list of rows is mapped only once, since loading all its items is slow.
    """

    def __init__(self, path: Path, is_named: Callable[[str], bool]) -> None:
        self._path, self._is_named, self._rows = path, is_named, None
        self.leaves = self._load()
        self._is_kept = any(isinstance(leaf, RowList) for leaf in self.leaves.values())

    def read(self, name: str, rows: Any) -> torch.Tensor:
        if rows != self._rows and not self._is_kept:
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
        return leaves(saved, self._is_named)
