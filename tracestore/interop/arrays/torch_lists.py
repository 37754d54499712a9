"""Names the values in a .pt file, and distinguishes a list of rows from a pair like (theta, x)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tracestore.interop.arrays.contents import TEXT, UNNAMED

#: A longer list than this is taken to have an item for each trace, and not for each array.
_MOST_ARRAYS = 8

#: A dtype's name and a shape.
Form = tuple[str, tuple[int, ...]]


class RowList:
    """Holds an array that was saved as a list of its rows.

    Attributes:
        form: The dtype and shape of its first row, or None if that is no array.
        problem: Why the rows can't be stacked, or None if they can.
    """

    def __init__(self, rows: list[Any]) -> None:
        self.rows: Any = rows
        forms = [form_of(row) for row in rows]
        self.form, self.problem = forms[0], _misfit(rows, forms)
        if self.form and not self.problem and not torch.is_tensor(rows[0]):
            self.rows = np.array(rows)  # One row's 0 and another's 0.5 become floats.
            self.form = (TEXT if self.form[0] == TEXT else self.rows.dtype.name), self.form[1]

    def read(self, rows: slice) -> Any:
        own = self.rows[rows]
        return torch.stack(own).detach() if isinstance(own, list) else own


def _misfit(rows: list[Any], forms: list[Form | None]) -> str | None:
    """Describes the first row that doesn't stack with those before it."""
    kinds: dict[Any, str] = {}
    for number, (row, form) in enumerate(zip(rows, forms)):
        if form is None:
            return f"item {number:,} of its list has no dense tensor, number or text"
        dtype, shape = form
        kind = dtype if torch.is_tensor(row) or dtype == TEXT else "number"
        kinds.setdefault((kind, shape), f"{kind}{list(shape)}")
        if len(kinds) > 1:
            first, odd = kinds.values()
            return (
                f"item {number:,} is {odd}, but the first is {first}; pad the rows, or join "
                "batches with torch.cat"
            )
    return None


def form_of(value: Any) -> Form | None:
    """Returns the dtype and shape of a dense tensor, number, string or regular nested list.

    Anything else gives None.
    """
    if isinstance(value, torch.Tensor):
        dense = value.layout is torch.strided and not value.is_nested
        return (str(value.dtype).removeprefix("torch."), tuple(value.shape)) if dense else None
    if isinstance(value, str):
        return TEXT, ()
    if isinstance(value, int | float):
        return np.array(value).dtype.name, ()
    if is_plain_list(value):
        array = np.array(value)
        return TEXT if array.dtype.kind == "U" else array.dtype.name, array.shape
    if isinstance(value, list) and not any(map(torch.is_tensor, value)):
        nested = RowList(value)
        if nested.form and not nested.problem:
            return nested.form[0], (len(value), *nested.form[1])
    return None


def is_plain_list(value: Any) -> bool:
    """Returns whether a value is a list or tuple of only strings or only numbers."""
    return isinstance(value, list | tuple) and any(
        all(isinstance(item, kind) for item in value) for kind in (str, int | float)
    )


def leaves(saved: Any, is_named: Callable[[str], bool]) -> dict[str, Any]:
    """Returns the tensors, the lists of rows and the settings by their paths, as in `train/x`.

    Args:
        is_named: Says whether an option names a path, which shows how the user reads the file.
    """
    parts = dict(_parts(UNNAMED, saved))
    found: dict[str, Any] = {}
    for name, part in parts.items():
        if not isinstance(part, _List):
            found[name] = part
        elif len(part.items) > _MOST_ARRAYS or _has_rows(part, [*parts.values()], is_named):
            found |= part.columns
        else:
            found |= part.side_by_side(is_named)
    return found


class _List:
    """Holds a saved list, with the columns that it would have if its items were rows."""

    def __init__(self, name: str, items: Sequence[Any]) -> None:
        self.name, self.items = name, items
        rows = [dict(_fields(name, item)) for item in items]
        paths = dict.fromkeys(path for row in rows for path in row)
        self.columns = {path: RowList([row.get(path) for row in rows]) for path in paths}
        self.shapes = [column.form[1] for column in self.columns.values() if column.form]
        self.stacks = bool(paths) and not any(each.problem for each in self.columns.values())

    def side_by_side(self, is_named: Callable[[str], bool]) -> dict[str, Any]:
        """Returns the list's values by path, taking its items as separate arrays."""
        return leaves({_path(self.name, n): item for n, item in enumerate(self.items)}, is_named)


def _has_rows(short: _List, parts: list[Any], is_named: Callable[[str], bool]) -> bool:
    """Guesses whether a short list's items are rows, from the options and the other `parts`."""
    count, lists = len(short.items), [part for part in parts if isinstance(part, _List)]
    for name, leaf in short.side_by_side(is_named).items():
        # In a list of pairs, `0` is the first of every pair, and not the first pair.
        is_pair = isinstance(leaf, RowList) and (leaf.problem or max(len(leaf.rows), 2) < count)
        if is_named(name) and not is_pair:
            return False
    if any(map(is_named, short.columns)):
        return True
    if not short.stacks:
        return False
    tensors = [form[1] for part in parts if (form := form_of(part)) and form[1]]
    lengths, firsts = {shape[0] for shape in tensors}, {shape[:1] for shape in short.shapes}
    if count in lengths:
        return not any(first and first[0] in lengths for first in firsts)
    alike = [each for each in lists if each.stacks and len(each.items) == count]
    if count == 2 and not any(is_named(name) for each in alike for name in each.columns):
        alike = [short]  # The others may be pairs too, as for training and for testing.
    shapes = [shape for each in alike for shape in each.shapes]
    sizes = [math.prod(shape) for shape in tensors]
    sizes += [len(o.items) * math.prod(s) for o in lists if o not in alike for s in o.shapes]
    if max(sizes, default=0) > count * sum(map(math.prod, shapes)):
        return False  # The list is a small extra beside the real data.
    first, *others = {shape[:1] for shape in shapes}
    if others or not first:
        return True  # As separate arrays, the items would differ in their number of rows.
    return bool(short.name) and count > 2 and first[0] <= _MOST_ARRAYS


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _parts(_path(name, key), item)
    elif isinstance(value, list | tuple) and not is_plain_list(value):
        yield name, _List(name, value)
    else:
        yield name, value


def _fields(name: str, row: Any) -> Iterator[tuple[str, Any]]:
    """Yields the values of one row, which may be a dict or a tuple of them."""
    if isinstance(row, Mapping):
        items = list(row.items())
    elif isinstance(row, list | tuple) and len(row) <= _MOST_ARRAYS and form_of(row) is None:
        items = list(enumerate(row))
    else:
        yield name, row
        return
    for key, item in items:
        yield from _fields(_path(name, key), item)


def _path(name: str, key: Any) -> str:
    return f"{name}/{key}" if name else str(key)
