"""Finds the tensors that all rows of a batched distribution share.

A user's codec may return a tensor, such as a grid, whose length equals the number of rows by
coincidence. Its shape can't show that it is shared, so this module finds out by experiment. It
builds a batch of a few rows, cutting some tensors to those rows and leaving the others whole. If
that batch gives the same densities as the full one, the whole tensors are the shared ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import combinations, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from tracestore.errors import UnstorableError
from tracestore.trace import forms
from tracestore.trace.distributions.codecs import added_codec, restore_single
from tracestore.trace.forms import Form

_FEWEST_ROWS, _MOST_TRIALS, _CACHE_SIZE = 7, 256, 1024

#: The results of `shared_tensors`, by the codecs and the shapes that they were found for.
_cache: dict[Any, frozenset[int]] = {}


class _Tensor(NamedTuple):
    """Describes one tensor of a distribution.

    Attributes:
        codec: The innermost user's codec that contains it, or None if all are built in.
        field: The name of the field of that codec which contains it.
    """

    form: Form
    codec: Any
    field: str


def shared_tensors(form: Form, data: bytes, rows: int) -> frozenset[int]:
    """Returns the positions, among a form's tensors, of those without a dimension for the rows.

    Only a user's codec can return such tensors. Raises UnstorableError if the experiment can't
    decide about one.
    """
    if not any(map(added_codec, _families(form))):
        return frozenset()
    tensors = list(_tensors(form, None, ""))
    doubtful = [
        position
        for position, each in enumerate(tensors)
        if each.codec and each.form[2][:1] not in ((), (1,)) and forms.size(each.form)
    ]
    if not doubtful:
        return frozenset()
    shapes = (tuple(side == rows or side for side in each.form[2]) for each in tensors)
    key = _with_arrays(form, lambda own: own[:2]), *shapes, *(each.codec for each in tensors)
    if key not in _cache:
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            _cache[key] = _find(form, data, rows, tensors, doubtful)
    return _cache[key]


def _find(
    form: Form, data: bytes, rows: int, tensors: list[_Tensor], doubtful: list[int]
) -> frozenset[int]:
    """Tries subsets of the doubtful tensors as the shared ones, and returns those that must be."""
    sides = {side for each in tensors for side in each.form[2]}
    size = next(size for size in count(_FEWEST_ROWS) if size not in sides)
    chosen = np.linspace(rows - 1, 0, size).round().astype(int)
    others = {position for position in doubtful if tensors[position].form[2][0] != rows}
    either = [position for position in doubtful if position not in others]
    fitting: list[set[int]] = []
    with suppress(Exception):  # The family may be unable to draw or to be built as a batch.
        fits = _make_test(form, data, rows, chosen)
        subsets = (each for size in range(len(either) + 1) for each in combinations(either, size))
        fitting = [{*each} for each in islice(subsets, _MOST_TRIALS) if fits({*each})]
        others = {each for each in others if fitting and not fits(fitting[0], cut=each)}
    if not fitting:
        return frozenset()
    shared = set.intersection(*fitting)
    for position in sorted(set.union(*fitting) - shared):
        if not _is_declared(tensor := tensors[position]):
            raise UnstorableError(
                f"the parameter {tensor.field!r} of its {tensor.codec.name} has the shape "
                f"{list(tensor.form[2])}, and nothing shows whether it has a row for each of the "
                f"{rows} traces or all share it. If they share it, give it the shape [1, ...]. "
                "Otherwise list it in the class's arg_constraints"
            )
    return frozenset(shared | others)


def _make_test(form: Form, data: bytes, rows: int, chosen: np.ndarray) -> Callable[..., bool]:
    """Returns a function that tests whether a guess at the shared tensors is right."""

    whole = restore_single(form, data)
    values, scores = whole.sample(), None
    with suppress(NotImplementedError, AttributeError):
        scores = whole.log_prob(values)[chosen]
    values = values[chosen]

    def fits(shared: set[int], cut: int | None = None) -> bool:
        """Returns whether the rows are right if all tensors but the `shared` ones are cut.

        `cut` is a tensor whose length isn't the number of rows. It is cut too, to see whether that
        matters.
        """
        parts: list[bytes] = []
        used = 0

        def take(own: Form) -> Form:
            nonlocal used
            position, part = len(parts), data[used : (used := used + forms.size(own))]
            if part and (position == cut or (own[2][:1] == (rows,) and position not in shared)):
                matrix = np.frombuffer(part, np.uint8).reshape(own[2][0], -1)
                part = matrix[chosen % len(matrix)].tobytes()
                own = (*own[:2], (len(chosen), *own[2][1:]))
            parts.append(part)
            return own

        with suppress(Exception):
            few = restore_single(_with_arrays(form, take), b"".join(parts))
            if few.sample().shape == values.shape:
                return scores is None or torch.allclose(
                    few.log_prob(values), scores, rtol=1e-3, atol=1e-3, equal_nan=True
                )
        return False

    return fits


def _is_declared(tensor: _Tensor) -> bool:
    """Returns whether a tensor is in its class's `arg_constraints`, and so has the batch shape."""
    declared = getattr(tensor.codec.family, "arg_constraints", None)
    return isinstance(declared, dict) and tensor.field in declared


@lru_cache(maxsize=_CACHE_SIZE)
def _families(form: Form) -> frozenset[str]:
    """Returns the names of the families that a form is made of."""
    return frozenset(part[1] for _, part in forms.walk(form) if part[0] == "family")


def _tensors(form: Form, codec: Any, field: str) -> Iterator[_Tensor]:
    if form[0] in forms.ARRAYS:
        yield _Tensor(form, codec, field)
    elif form[0] == "list":
        for item in form[1:]:
            yield from _tensors(item, codec, field)
    elif form[0] == "family":
        for name, part in form[2]:
            holder = (added, name) if (added := added_codec(form[1])) else (codec, field)
            yield from _tensors(part, *holder)


def _with_arrays(form: Form, change: Callable[[Form], Form]) -> Form:
    """Returns a form in which each array's form is replaced by `change` of it."""
    if form[0] in forms.ARRAYS:
        return change(form)
    if form[0] == "list":
        return ("list", *(_with_arrays(item, change) for item in form[1:]))
    if form[0] == "family":
        return (*form[:2], tuple((name, _with_arrays(part, change)) for name, part in form[2]))
    return form
