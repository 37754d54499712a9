"""Names the arrays of an exported HDF5 or Parquet file, and imports such a file bit for bit.

The traces all have the same sites, and each array has a row for each trace:

    trace_id, log_importance_weight
    ADDRESS                              the values of a variable
    ADDRESS.loc, ADDRESS.notes.log_prob  the arrays of its distribution and of its notes

A JSON attribute holds each variable's site, the names of its arrays, and the metadata.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tracestore.damage import reporting_damage
from tracestore.errors import FormatVersionError, UnstorableError
from tracestore.interop import variable_arrays
from tracestore.interop.arrays.contents import DESCRIPTION, TEXT, ArrayHeader, Read
from tracestore.interop.arrays.sources import ArraySource
from tracestore.interop.options import ImportOptions
from tracestore.jobs.importing import Start, pack_runs
from tracestore.json_values import as_json
from tracestore.messages import quoted
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.rows import Rows
from tracestore.trace import forms
from tracestore.trace.forms import Form
from tracestore.trace.site import CONTROLLED, Site
from tracestore.trace.trace import Trace
from tracestore.trace.values import restore_value
from tracestore.trace.variable import Variable

ID, WEIGHT = "trace_id", "log_importance_weight"
_VERSION = 1
_IMPORT_AS_DATA = "to import its arrays as plain data, name them with select (--select)"


class ExportedVariable(NamedTuple):
    """Says which arrays of an exported file hold one variable.

    Attributes:
        value: The name of the array of values.
        parameters: The names of the arrays of its distribution and notes, in their stored order.
        strings: Whether the values are all strings, and are written as they are and not as JSON.
    """

    site: Site
    value: str
    parameters: list[str]
    strings: bool


def name_arrays(sites: Sequence[Site], strings: Collection[Site]) -> list[ExportedVariable]:
    """Chooses a unique name for each array of some sites. Those in `strings` hold only strings."""
    taken = {ID, WEIGHT}

    def unique(wish: str) -> str:
        name = re.sub(r"^\.?$|[/\0\ud800-\udfff]", "_", wish)  # A slash would make an HDF5 group.
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    values = [unique(site.address) for site in sites]
    return [
        ExportedVariable(
            site,
            value,
            [unique(f"{value}.{path}") for path, _ in variable_arrays.parameters(site)],
            site in strings,
        )
        for site, value in zip(sites, values)
    ]


def describe(
    variables: Sequence[ExportedVariable] | None, metadata: dict[str, Any], source: str
) -> str:
    """Returns the JSON attribute that lets an exported file be imported again.

    `variables` is None for a table with a row for each variable of each trace. `source` is the
    dataset's fingerprint.
    """
    entries = None
    if variables is not None:
        entries = [{**v._asdict(), "site": json.loads(v.site.text)} for v in variables]
    return json.dumps(
        {"format": _VERSION, "source": source, "metadata": metadata, "variables": entries}
    )


class Exported:
    """Reads a file that tracestore exported. Its traces come back with their ids."""

    def __init__(self, source: ArraySource, options: ImportOptions) -> None:
        self.source, headers = source, source.headers
        with reporting_damage(source):
            self._variables, self.shared = _parse(source.attributes[DESCRIPTION])
            expected: dict[str, Form] = {ID: forms.JSON, WEIGHT: ("number", "float64", ())}
            for site, value, parameters, _ in self._variables:
                expected[value] = site.value
                expected.update(
                    zip(parameters, (form for _, form in variable_arrays.parameters(site)))
                )
            if odd := expected.keys() ^ headers.keys():
                raise ValueError(f"it has gained or lost {quoted(odd)}; {_IMPORT_AS_DATA}")
            self.length = (*headers[ID].shape, 0)[0]
            for name, form in expected.items():
                if not _fits(headers[name], form, self.length):
                    raise ValueError(f"{name!r} has another shape or dtype now; {_IMPORT_AS_DATA}")
        latents = {v.value for v in self._variables if v.site.kind == CONTROLLED}
        if options.for_arrays() or options.fields.rename or options.fields.latents - latents:
            raise ValueError(
                f"{source} was exported by tracestore, and its traces come back as they were; "
                "other options apply only to arrays named with select (--select)"
            )
        self.headers = list(headers.values())
        self.names = [variable.site.address for variable in self._variables]
        self.remarks: list[str] = []

    def start(self, row: int) -> Start:
        """Returns the id of the trace in a row."""
        with self.source.open() as readers, reporting_damage(self.source):
            [first] = as_json(readers[ID](slice(row, row + 1)))
            return Start(str(self.source), *columns.parse_id(first))

    def pack(self, readers: Mapping[str, Read], rows: slice) -> Iterator[Rows]:
        """Reads some rows, and yields their traces in stored form."""
        piece = {name: read(rows) for name, read in readers.items()}
        with reporting_damage(self.source):
            ids = [columns.parse_id(text) for text in as_json(piece[ID])]
            cells = [_variables(stored, piece) for stored in self._variables]
        traces = (Trace(own, weight) for weight, *own in zip(piece[WEIGHT].tolist(), *cells))
        return pack_runs(zip(traces, ids))


def _parse(text: Any) -> tuple[list[ExportedVariable], dict[str, Any]]:
    """Returns the variables and the metadata in the attribute that `describe` wrote."""
    match json.loads(text) if isinstance(text, str) else None:
        case {"format": int(version)} if version > _VERSION:
            raise FormatVersionError.found("an exported file", f"format version {version}")
        case {"variables": None}:
            raise UnstorableError(
                "it has a row for each variable, because its traces differ in shape, and such a "
                "table can't be imported; WebDataset shards bring any traces back"
            )
        case {"variables": list(entries), "metadata": dict(metadata)}:
            return [_stored(entry) for entry in entries], metadata
    raise ValueError(f"the attribute {DESCRIPTION!r} is malformed")


def _stored(entry: Any) -> ExportedVariable:
    match entry:
        case {"site": site, "value": str(value), "parameters": list(names), "strings": bool(plain)}:
            site = variable_arrays.site_from_json(site, "an exported file")
            if len(names) == len(variable_arrays.parameters(site)):
                return ExportedVariable(site, value, list(map(str, names)), plain)
    raise ValueError(f"the attribute {DESCRIPTION!r} lists a malformed variable")


def _fits(header: ArrayHeader, form: Form, length: int) -> bool:
    """Returns whether an array still has the dtype and shape that were exported for a form."""
    if form == forms.JSON:
        return (header.dtype, header.shape, header.problem) == (TEXT, (length,), None)
    dtype, shape = variable_arrays.exported_dtype(form).name, (length, *form[2])
    if 0 in form[2]:  # Parquet loses the dimensions inside an empty list.
        return header.shape[:1] == (length,) and 0 in header.shape
    parts = {"complex64": "float32", "complex128": "float64"}.get(dtype)
    return (header.dtype, header.shape) in ((dtype, shape), (parts, (*shape, 2)))


def _variables(stored: ExportedVariable, piece: Mapping[str, Any]) -> list[Variable]:
    values = piece[stored.value]
    if stored.site.value == forms.JSON:
        values = as_json(values)
        if not stored.strings:
            values = [restore_value(forms.JSON, str(text).encode()) for text in values]
    arrays = [piece[name] for name in stored.parameters]
    return variable_arrays.to_variables(stored.site, values, arrays)
