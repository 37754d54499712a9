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
    """The form that each row's own distribution would have, and a matrix for each of its arrays."""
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
            # Codecs give every tensor its full rank, so a 1 in front is a row that all share.
            rows = form[2][0] if form[2][:1] in ((count,), (1,)) else None
            if rows is None and form[2] and own:  # With that many rows it would be cut apart.
                raise UnstorableError(
                    f"a parameter of its {batched[1]} has the shape {list(form[2])}, but there "
                    f"are {count} traces, so it must be [{count}, ...], or [1, ...] for all"
                )
            matrices.append(byte_rows(own, rows or 1))
            return form if rows is None else (*form[:2], form[2][1:])
        if form[0] == "list":
            return ("list", *map(of_one_row, form[1:]))
        if form[0] == "family":
            fields = ((name, of_one_row(_setting(form[1], name, each))) for name, each in form[2])
            return (*form[:2], tuple(fields))
        return form

    return of_one_row(batched), matrices


def restore_rows(form: Form, matrices: Sequence[np.ndarray], count: int, rank: int) -> Any:
    """The inverse, for values with `rank` dimensions in each row."""
    parts = [np.broadcast_to(matrix, (count, matrix.shape[1])) for matrix in matrices]
    return restore_distribution(form, np.hstack([np.empty((count, 0), np.uint8), *parts]), rank)


def _unexpanded(distribution: Any) -> Any:
    """A stand-in for the codec, in which parameters that `expand` made have a single row again."""
    codec, fields = codec_of(type(distribution)), getattr(distribution, "__dict__", {})
    if codec and added_codec(codec.name):  # Its first dimension may not be that of the rows.
        return distribution
    shared = {
        name: field[:1]
        for name in (codec.attributes if codec else ())
        if isinstance(field := fields.get(name), torch.Tensor) and field.stride()[:1] == (0,)
    }
    return recast(distribution, type(distribution), **shared) if shared else distribution


def _setting(family: str, name: str, form: Form) -> Form:
    """The two settings that count the dimension of the rows."""
    if name == "dim" and family in ("CatTransform", "StackTransform") and int(form[1]) > 0:
        return ("constant", str(int(form[1]) - 1))
    if name == "shape" and family == "pyro.ExpandedDistribution":
        return ("constant", json.dumps({"of": json.loads(form[1])["of"][1:]}))
    return form
