"""A variable's stored bytes as the arrays that every export writes, and back again."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any

import numpy as np

from tracestore.errors import FormatVersionError
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace import forms
from tracestore.trace.forms import Form
from tracestore.trace.site import Site, parse_site
from tracestore.trace.values import capture_value


@lru_cache(maxsize=1 << 14)
def parameters(site: Site) -> list[tuple[str, Form, int]]:
    """The path, form and size of each array in a site's distribution and notes."""
    leaves = list(forms.walk(site.distribution))
    for name, form in site.notes:
        leaves += forms.walk(form, f"notes.{name}")
    return [(path, form, forms.size(form)) for path, form in leaves if form[0] in forms.ARRAYS]


def parameter_arrays(variables: VariableIndex, own: np.ndarray, site: Site) -> list[np.ndarray]:
    """Returns the parameters and notes of some variables with the forms of `site`, a row for
    each."""
    data, arrays = variables.distributions(own, site), []
    if site.notes_size:
        notes = b"".join(variables.contents(variable)[3] for variable in own)
        data = np.hstack([data, np.frombuffer(notes, np.uint8).reshape(len(own), -1)])
    for _, form, size in parameters(site):
        arrays.append(to_array(form, data[:, :size]))
        data = data[:, size:]
    return arrays


def exported_dtype(form: Form) -> np.dtype:
    """numpy has no bfloat16, but float32 holds every one exactly."""
    return forms.CARRIERS["float32" if form[1] == "bfloat16" else form[1]]


def to_array(form: Form, matrix: np.ndarray) -> np.ndarray:
    """Turns a [values, bytes] matrix into an array of values of this form."""
    data = np.ascontiguousarray(matrix).reshape(-1).view(forms.CARRIERS[form[1]])
    if form[1] == "bfloat16":
        data = (data.astype(np.uint32) << 16).view(np.float32)
    return data.reshape(len(matrix), *form[2])


def to_matrix(form: Form, array: np.ndarray) -> np.ndarray:
    """The inverse of `to_array`."""
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    if form[1] == "bfloat16":
        data = (data.view(np.uint32) >> 16).astype(np.uint16)
    return data.view(np.uint8).reshape(len(array), forms.size(form))


def json_bytes(value: Any) -> bytes:
    # In a list, a bare number is stored as text too.
    return capture_value([value])[1][1:-1]


def site_from_json(raw: Any, where: str) -> Site:
    try:
        return parse_site(json.dumps(raw, separators=(",", ":")).encode())
    except forms.UnknownFormError as error:
        raise FormatVersionError.found(where, str(error)) from None
