"""Converts variables between their stored bytes and the numpy arrays that exports contain.

Every export format writes a variable as its value and its parameters, which here means all the
arrays in its distribution and its notes. The site says what their dtypes and shapes are, so the
conversion loses nothing in either direction.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tracestore.errors import FormatVersionError
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace import forms
from tracestore.trace.forms import Form
from tracestore.trace.site import Site, parse_site
from tracestore.trace.values import capture_value
from tracestore.trace.variable import Variable, from_bytes


@lru_cache(maxsize=1 << 14)
def parameters(site: Site) -> list[tuple[str, Form]]:
    """Returns the path and the form of each parameter, such as "loc" or "notes.log_prob"."""
    leaves = list(forms.walk(site.distribution))
    for name, form in site.notes:
        leaves += forms.walk(form, f"notes.{name}")
    return [(path, form) for path, form in leaves if form[0] in forms.ARRAYS]


def exported_dtype(form: Form) -> np.dtype:
    """Returns the dtype in which an array is exported. bfloat16, which numpy lacks, is float32."""
    return forms.CARRIERS["float32" if form[1] == "bfloat16" else form[1]]


def to_array(form: Form, matrix: np.ndarray) -> np.ndarray:
    """Turns an [n, bytes] matrix into an [n, *shape] array of the values that a form describes."""
    data = np.ascontiguousarray(matrix).reshape(-1).view(forms.CARRIERS[form[1]])
    if form[1] == "bfloat16":
        data = (data.astype(np.uint32) << 16).view(np.float32)
    return data.reshape(len(matrix), *form[2])


def to_parameters(site: Site, matrix: np.ndarray) -> list[np.ndarray]:
    """Splits an [n, bytes] matrix of distributions and notes into one array for each parameter."""
    arrays = []
    for _, form in parameters(site):
        size = forms.size(form)
        arrays.append(to_array(form, matrix[:, :size]))
        matrix = matrix[:, size:]
    return arrays


def read_parameters(variables: VariableIndex, chosen: np.ndarray, site: Site) -> list[np.ndarray]:
    """Returns the parameter arrays of some variables of a batch, which have `site`'s forms."""
    matrix = variables.distributions(chosen, site)
    if site.notes_size:
        notes = b"".join(variables.contents(variable)[3] for variable in chosen)
        matrix = np.hstack([matrix, np.frombuffer(notes, np.uint8).reshape(len(chosen), -1)])
    return to_parameters(site, matrix)


def to_variables(site: Site, values: Any, arrays: Sequence[np.ndarray]) -> list[Variable]:
    """Rebuilds n variables of one site from what was exported.

    Args:
        values: An [n, *shape] array, or a list of n Python values if the site stores JSON.
        arrays: An [n, *shape] array for each entry of `parameters(site)`.
    """
    stored = map(json_bytes, values) if site.value == forms.JSON else _rows(site.value, values)
    columns = [_rows(form, array) for (_, form), array in zip(parameters(site), arrays)]
    variables, cut = [], site.distribution_size
    for value, *pieces in zip(stored, *columns):
        data = b"".join(pieces)
        variables.append(from_bytes(site, value, data[:cut], data[cut:]))
    return variables


def json_bytes(value: Any) -> bytes:
    """Returns the stored JSON text of a value, even of a number, which is otherwise an array."""
    return capture_value([value])[1][1:-1]


def site_from_json(raw: Any, where: str) -> Site:
    """Parses the site that an export lists for a variable. `where` names the file in errors."""
    try:
        return parse_site(json.dumps(raw, separators=(",", ":")).encode())
    except forms.UnknownFormError as error:
        raise FormatVersionError.found(where, str(error)) from None


def _rows(form: Form, array: np.ndarray) -> list[bytes]:
    """Returns the stored bytes of each row of an exported array."""
    data = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    if form[1] == "bfloat16":
        data = (data.view(np.uint32) >> 16).astype(np.uint16)
    stored, size = data.tobytes(), forms.size(form)
    return [stored[row * size : (row + 1) * size] for row in range(len(array))]
