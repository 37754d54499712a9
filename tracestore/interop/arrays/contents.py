"""What the reader of any format hands over: named arrays that can be read in pieces."""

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

#: Takes a slice of the first dimension, or () for an array without dimensions. Each slice starts
#: where the last one stopped, so a reader may be one that can't go back.
Read = Callable[[Any], Any]


class ArrayHeader(NamedTuple):
    """
    Attributes:
        dtype: The name of one that tracestore stores, or TEXT.
        problem: Why the array can't be imported. That is an error only if the array is selected.
        chunk: How many rows the file compresses together.
        doubt: Why its values may be misread. That too is an error only if the array is selected.
        target: For an array that has several names in its file, the first of them.
        stacked: The file has it as a list, whose items are read as its rows.
        is_tag: It becomes a tag, unless it is a latent.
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
    """Sums up a table's index, which is given in pieces, to compare it with that of another."""

    def __init__(self) -> None:
        self._count, self._rises = 0, True
        self._hash = xxhash.xxh3_64()
        self._ends: list[int] = []  # The least and the greatest number so far.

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
    """
    Attributes:
        shuffled: The index has the numbers of the rows in another order.
    """

    digest: str
    shuffled: bool


@dataclass
class Contents:
    """An open file.

    Attributes:
        attributes: The JSON values that the file keeps beside its arrays.
        remarks: What the user should know about how the file was read.
        digest: Identifies the file, where that isn't simply a digest of its bytes.
        hints: More arguments for opening the file again, which spare work that has been done.
        index: Reads the labels of a table's rows, where it has any.
        gaps: For each row of empty cells that was left out, how many rows come before it.
        lengths: If there are such rows, the length with them: up to the last value, and in all.
        keys: The arrays that come from the index, which paired files may all have.
        partitions: The columns that are only in the names of the file's folders, with their values.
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
        """Takes a dtype or its name. Each field of a record array becomes an array."""
        if not isinstance(dtype, str):
            for own in dtype.names or ():
                inner, path = dtype[own], f"{name}.{own}" if name else own
                self.add(
                    path, (*shape, *inner.shape), inner.base, partial(_field, read, own), chunk
                )
            if dtype.names:
                return
            strings = (dtype.metadata or {}).get("vlen") in (str, bytes)  # As h5py marks them.
            dtype = TEXT if strings or dtype.kind in "UST" else dtype.name
        if dtype != TEXT and dtype not in forms.CARRIERS:
            self.refuse(name, f"values of {dtype} can't be stored")
        else:
            self._list(name, ArrayHeader(tuple(map(int, shape)), dtype, chunk=chunk))
            self.readers[name] = read

    def refuse(self, name: str, problem: str) -> None:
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
        """Keeps a file's attributes, except those that aren't JSON, such as references within
        it."""
        for name in attributes:
            with suppress(TypeError, ValueError, OSError):
                self.attributes[f"{owner}.{name}" if owner else name] = as_json(attributes[name])

    def _list(self, name: str, header: ArrayHeader) -> None:
        if self.headers.setdefault(name, header) is not header:
            raise ValueError(f"it has two arrays named {name!r}")
        limits.check_columns(len(self.headers))


def _field(read: Read, name: str, rows: Any) -> Any:
    return read(rows)[name]
