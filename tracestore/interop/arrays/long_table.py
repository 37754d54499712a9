"""Exports traces of any structures as a table with a row for each variable of each trace."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracestore.interop import variable_arrays
from tracestore.interop.arrays.exported import ID, WEIGHT
from tracestore.interop.arrays.parquet import arrow
from tracestore.jobs.executors.engine import advance
from tracestore.loading.batch.batch import Batch
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace import forms
from tracestore.trace.site import Site

#: From this size on, a float64 can't hold every integer.
_EXACT = 2**53


def columns(batch: Batch) -> dict[str, Any]:
    """Returns a batch's columns of the table. Rows are in order of trace, then of execution."""
    pa, variables = arrow(), batch._decoder.variables
    site_table = variables.site_table
    shown = np.flatnonzero(site_table.visible[variables.sites])
    used, codes = np.unique(variables.sites[shown], return_inverse=True)
    sites, owners = [site_table.sites[site] for site in used], variables.owners[shown]

    def of_site(values: list[Any], kind: Any) -> Any:
        return pa.array(values, kind).take(codes)

    table = {
        ID: pa.array(batch.ids, pa.string()).take(owners),
        "position": pa.array(np.arange(len(shown)) - owners.searchsorted(owners), pa.int32()),
        "address": of_site([site.address for site in sites], pa.string()),
        "name": of_site([site.name for site in sites], pa.string()),
        "kind": of_site([site.kind for site in sites], pa.string()),
        "family": of_site([s.distribution and s.distribution[1] for s in sites], pa.string()),
        "dtype": of_site([(*s.value, None)[1] for s in sites], pa.string()),
        "shape": of_site([(*s.value, None, None)[2] for s in sites], pa.list_(pa.int64())),
    }
    # Sites that differ only in their addresses are converted together.
    alike: dict[Any, int] = {}
    groups = [
        alike.setdefault((s.kind, s.value, s.distribution, s.notes), len(alike)) for s in sites
    ]
    labels = np.array(groups, np.intp)[codes]
    order = np.argsort(labels, kind="stable")
    parts = [
        _numbers(variables, own, variables.site(own[0]))
        for own in np.split(shown[order], np.flatnonzero(np.diff(labels[order])) + 1)
        if len(own)
    ]
    numbers = pa.concat_tables([_schema().empty_table(), *parts]).take(np.argsort(order))
    table |= dict(zip(numbers.column_names, numbers.columns))
    table[WEIGHT] = batch.log_importance_weights.numpy()[owners]
    advance(len(batch))
    return table


def _schema() -> Any:
    pa = arrow()
    floats = pa.list_(pa.float64())
    parameters = pa.map_(pa.string(), floats)
    return pa.schema(
        {"value": pa.float64(), "elements": floats, "json": pa.string(), "parameters": parameters}
    )


def _numbers(variables: VariableIndex, own: np.ndarray, site: Site) -> Any:
    """Returns the value and parameter columns of the variables `own`, which have `site`'s forms."""
    pa, schema = arrow(), _schema()
    cells = {field.name: pa.nulls(len(own), field.type) for field in schema}
    if site.value == forms.JSON:
        cells["json"] = [variables.contents(variable)[1].decode() for variable in own]
    else:
        array = variable_arrays.to_array(site.value, variables.values(own, site))
        floats = _floats(array)
        if array.ndim == 1 and array.dtype.kind != "c":
            cells["value"] = floats[:, 0]
        else:
            cells["elements"] = _lists(floats.reshape(-1), np.full(len(own), floats.shape[1]))
        if array.dtype.kind in "iu" and (rounded := (np.abs(floats) >= _EXACT).any(axis=1)).any():
            cells["json"] = [str(v.tolist()) if r else None for v, r in zip(array, rounded)]
    if arrays := variable_arrays.read_parameters(variables, own, site):
        matrices = list(map(_floats, arrays))
        sizes = np.tile([matrix.shape[1] for matrix in matrices], len(own))
        paths = pa.array([path for path, _ in variable_arrays.parameters(site)])
        cells["parameters"] = pa.MapArray.from_arrays(
            pa.array(np.arange(len(own) + 1) * len(arrays), pa.int32()),
            paths.take(np.tile(np.arange(len(arrays)), len(own))),
            _lists(np.hstack(matrices).reshape(-1), sizes),
        )
    return pa.table(cells, schema)


def _floats(array: np.ndarray) -> np.ndarray:
    """Returns an array as a [rows, elements] float64 matrix. A complex number is two elements."""
    with np.errstate(invalid="ignore"):
        flat = array.astype(np.complex128 if array.dtype.kind == "c" else np.float64).reshape(-1)
    flat = flat.view(np.float64)
    return flat.reshape(len(array), len(flat) // len(array))


def _lists(values: np.ndarray, sizes: np.ndarray) -> Any:
    pa = arrow()
    return pa.ListArray.from_arrays(pa.array(np.append(0, sizes.cumsum()), pa.int32()), values)
