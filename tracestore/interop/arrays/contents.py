"""What the reader of any format hands over: named arrays that can be read in pieces."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tracestore.trace import forms

#: The dtype of an array of strings.
TEXT = "text"
#: The name of a file's only array, where the format gives it none.
UNNAMED = ""
#: The attribute in which a file that tracestore exported describes its arrays.
DESCRIPTION = "tracestore"

#: Takes a slice of the first dimension, or () for an array without dimensions. Each slice starts
#: where the last one stopped, so a reader may be one that can't go back.
Read = Callable[[Any], Any]


class Header(NamedTuple):
    """
    Attributes:
        dtype: The name of one that tracestore stores, or TEXT.
        problem: Why the array can't be imported. That is an error only if the array is selected.
        chunk: How many rows the file compresses together.
    """

    shape: tuple[int, ...] = ()
    dtype: str = TEXT
    problem: str | None = None
    chunk: int = 1


@dataclass
class Contents:
    """An open file.

    Attributes:
        attributes: The JSON values that the file keeps beside its arrays.
        remarks: What the user should know about how the file was read.
        digest: Set where the format's own checksums identify the file, so it needn't be hashed.
        hints: More arguments for opening the file again, which spare work that has been done.
    """

    headers: dict[str, Header] = field(default_factory=dict)
    readers: dict[str, Read] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    digest: str | None = None
    hints: tuple[Any, ...] = ()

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
            self._list(name, Header(tuple(map(int, shape)), dtype, chunk=chunk))
            self.readers[name] = read

    def refuse(self, name: str, problem: str) -> None:
        self._list(name, Header(problem=problem))

    def add_attributes(self, owner: str, attributes: Mapping[str, Any]) -> None:
        """Those that aren't JSON, such as references within the file, are passed over."""
        for name in attributes:
            with suppress(TypeError, ValueError, OSError):
                self.attributes[f"{owner}.{name}" if owner else name] = as_json(attributes[name])

    def _list(self, name: str, header: Header) -> None:
        if self.headers.setdefault(name, header) is not header:
            raise ValueError(f"it has two arrays named {name!r}")


def as_json(value: Any) -> Any:
    """Arrays as lists, and bytes as text. Raises TypeError or ValueError if there is no JSON."""
    return json.loads(json.dumps(value, default=_plain))


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "tolist") and not isinstance(value, np.longdouble | np.clongdouble):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} isn't a JSON value")


def _field(read: Read, name: str, rows: Any) -> Any:
    return read(rows)[name]
