"""Defines what the reader of any format returns: named arrays that can be read in pieces."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tracestore.json_values import as_json
from tracestore.trace import forms, limits

#: The dtype of an array of strings.
TEXT = "text"
#: The name of a file's only array, where the format gives it none.
UNNAMED = ""
#: The attribute in which a file that tracestore exported describes its arrays.
DESCRIPTION = "tracestore"

#: Reads an array's rows, given a slice, or () for an array without dimensions. Each slice starts
#: where the previous one stopped, so a reader needn't be able to seek backwards.
Read = Callable[[Any], Any]


class ArrayHeader(NamedTuple):
    """Describes one array of a file, without its values.

    Attributes:
        dtype: The name of a dtype that tracestore stores, or TEXT.
        problem: Why the array can't be imported. This is an error only if the array is selected.
        chunk: The number of rows that the file compresses together.
        doubt: Why the values may be misread. This is an error only if the array is selected.
        target: If the array has several names in its file, the first of them.
        stacked: Whether the file has it as a list, whose items are read as its rows.
        is_tag: Whether it becomes a tag, unless the user makes it a latent.
    """

    shape: tuple[int, ...] = ()
    dtype: str = TEXT
    problem: str | None = None
    chunk: int = 1
    doubt: str | None = None
    target: str | None = None
    stacked: bool = False
    is_tag: bool = False


class RowLabels:
    """Summarizes a table's index, piece by piece, so that two tables' indexes can be compared."""

    def __init__(self) -> None:
        self._count, self._rises = 0, True
        self._hash = xxhash.xxh3_64()
        self._ends: list[int] = []  # These are the minimum and the maximum so far.

    def add(self, labels: np.ndarray) -> None:
        if labels.dtype.kind in "OU":
            with suppress(ValueError, TypeError, OverflowError):
                labels = labels.astype(np.int64)
        if labels.dtype.kind in "iu" and len(labels):
            labels = labels.astype(np.int64)
            self._rises &= bool((np.diff(labels, prepend=self._ends[1:] or labels[:1]) >= 0).all())
            ends = [*self._ends, int(labels.min()), int(labels.max())]
            self._ends = [min(ends), max(ends)]
        text = labels.dtype.kind in "OU"
        self._hash.update("".join(f"{x}\0" for x in labels).encode() if text else labels.tobytes())
        self._count += len(labels)

    def summary(self) -> TableIndex:
        shuffled = not self._rises and self._ends[1] - self._ends[0] + 1 == self._count
        return TableIndex(self._hash.hexdigest(), shuffled)


class TableIndex(NamedTuple):
    """Summarizes the labels of a table's rows, such as the index that pandas writes.

    Attributes:
        digest: A hash of the labels in order.
        shuffled: Whether the labels are consecutive numbers in a different order.
    """

    digest: str
    shuffled: bool


@dataclass
class Contents:
    """Lists the arrays of an open file, with a function to read each.

    Attributes:
        headers, readers: The description and the reading function of each array, by name.
        attributes: The JSON values that the file keeps beside its arrays.
        remarks: Warnings for the user about how the file was read.
        digest: A hash that identifies the file, or None to use a hash of all its bytes.
        hints: Extra arguments for opening the file again, which save repeating work.
        read_index: Reads the labels of a table's rows, and returns None if it has none.
        gaps: For each row of empty cells that was left out, the number of rows before it.
        lengths: If such rows exist, the table's length with them. The first number counts up to the
            last row with a value, and the second counts all rows.
        keys: The arrays that come from the index. Files that are paired may all have these.
        partitions: The value of each column that appears only in the name of a folder.
        implied: The arrays that the file holds as links, metadata or the names of folders.
    """

    headers: dict[str, ArrayHeader] = field(default_factory=dict)
    readers: dict[str, Read] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    digest: str | None = None
    hints: tuple[Any, ...] = ()
    read_index: Callable[[], TableIndex | None] | None = None
    gaps: tuple[int, ...] = ()
    lengths: tuple[int, ...] = ()
    keys: set[str] = field(default_factory=set)
    partitions: dict[str, str] = field(default_factory=dict)
    implied: set[str] = field(default_factory=set)

    def add(
        self, name: str, shape: tuple[int, ...], dtype: Any, read: Read, chunk: int = 1
    ) -> None:
        """Adds an array, given its dtype or the dtype's name.

        Each field of a record array is added as an array of its own.
        """
        if not isinstance(dtype, str):
            for own in dtype.names or ():
                inner, path = dtype[own], f"{name}.{own}" if name else own
                self.add(
                    path, (*shape, *inner.shape), inner.base, partial(_field, read, own), chunk
                )
            if dtype.names:
                return
            strings = (dtype.metadata or {}).get("vlen") in (str, bytes)  # This is h5py's mark.
            dtype = TEXT if strings or dtype.kind in "UST" else dtype.name
        if dtype != TEXT and dtype not in forms.CARRIERS:
            self.refuse(name, f"values of {dtype} can't be stored")
        else:
            self._list(name, ArrayHeader(tuple(map(int, shape)), dtype, chunk=chunk))
            self.readers[name] = read

    def refuse(self, name: str, problem: str) -> None:
        """Lists an array that can't be imported, with the reason to give if it is selected."""
        self._list(name, ArrayHeader(problem=problem))

    def amend(self, name: str, **changes: Any) -> None:
        """Changes the header of an array, or those of its fields if it is a record array."""
        own = (
            [name]
            if name in self.headers
            else [n for n in self.headers if n.startswith(name and f"{name}.")]
        )
        self.headers.update({each: self.headers[each]._replace(**changes) for each in own})

    def add_attributes(self, owner: str, attributes: Mapping[str, Any]) -> None:
        """Adds the attributes of the array or group `owner`, except any that aren't JSON."""
        for name in attributes:
            with suppress(TypeError, ValueError, OSError):
                self.attributes[f"{owner}.{name}" if owner else name] = as_json(attributes[name])

    def _list(self, name: str, header: ArrayHeader) -> None:
        if self.headers.setdefault(name, header) is not header:
            raise ValueError(f"it has two arrays named {name!r}")
        limits.check_columns(len(self.headers))


def _field(read: Read, name: str, rows: Any) -> Any:
    return read(rows)[name]
