"""Stores a batched distribution as one distribution for each row of its first dimension."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnstorableError
from tracestore.trace import forms
from tracestore.trace.distributions.codecs import (
    added_codec,
    capture_distribution,
    codec_of,
    restore_distribution,
)
from tracestore.trace.distributions.equivalents import recast
from tracestore.trace.distributions.shared import shared_tensors
from tracestore.trace.executed import byte_rows
from tracestore.trace.forms import Form


def capture_rows(distribution: Any, count: int) -> tuple[Form, list[np.ndarray]]:
    """Splits a distribution whose first dimension has `count` rows into one for each row.

    Returns:
        The form of a single row's distribution, and a byte matrix for each of its arrays. A matrix
            has `count` rows, or one if the rows all share that array.
    """
    batched, data = capture_distribution(_unexpanded(distribution))
    matrices: list[np.ndarray] = []
    used, shared = 0, shared_tensors(batched, data, count)

    def of_one_row(form: Form) -> Form:
        nonlocal used
        if form[0] in forms.ARRAYS:
            own = data[used : (used := used + forms.size(form))]
            if len(matrices) in shared:
                matrices.append(byte_rows(own, 1))
                return form
            # Codecs give every tensor its full rank, so a leading 1 means that all rows share it.
            rows = form[2][0] if form[2][:1] in ((count,), (1,)) else None
            # Any other length is refused, or a batch of that size would cut the tensor apart.
            if rows is None and form[2] and own:
                raise UnstorableError(
                    f"a parameter of its {batched[1]} has the shape {list(form[2])}, but there "
                    f"are {count} traces, so it must be [{count}, ...], or [1, ...] for all"
                )
            matrices.append(byte_rows(own, rows or 1))
            return form if rows is None else (*form[:2], form[2][1:])
        if form[0] == "list":
            return ("list", *map(of_one_row, form[1:]))
        if form[0] == "family":
            fields = (
                (name, of_one_row(_setting_of_one_row(form[1], name, each)))
                for name, each in form[2]
            )
            return (*form[:2], tuple(fields))
        return form

    return of_one_row(batched), matrices


def restore_rows(form: Form, matrices: Sequence[np.ndarray], count: int, rank: int) -> Any:
    """Rebuilds the batched distribution that `capture_rows` split.

    `rank` is the number of dimensions of one row's value.
    """
    parts = [np.broadcast_to(matrix, (count, matrix.shape[1])) for matrix in matrices]
    return restore_distribution(form, np.hstack([np.empty((count, 0), np.uint8), *parts]), rank)


def _unexpanded(distribution: Any) -> Any:
    """Returns a copy in which the parameters that `expand` repeated have a single row again."""
    codec, fields = codec_of(type(distribution)), getattr(distribution, "__dict__", {})
    if codec and added_codec(codec.name):  # A user's tensors may have no dimension for rows.
        return distribution
    shared = {
        name: field[:1]
        for name in (codec.attributes if codec else ())
        if isinstance(field := fields.get(name), torch.Tensor) and field.stride()[:1] == (0,)
    }
    return recast(distribution, type(distribution), **shared) if shared else distribution


def _setting_of_one_row(family: str, name: str, form: Form) -> Form:
    """Adjusts a field for a single row. Only two settings count the dimension of the rows."""
    if name == "dim" and family in ("CatTransform", "StackTransform") and int(form[1]) > 0:
        return ("constant", str(int(form[1]) - 1))
    if name == "shape" and family == "pyro.ExpandedDistribution":
        return ("constant", json.dumps({"of": json.loads(form[1])["of"][1:]}))
    return form
