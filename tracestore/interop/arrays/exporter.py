"""Exports a dataset as one HDF5 or Parquet file."""

from __future__ import annotations

import glob
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tracestore.damage import reporting_damage
from tracestore.errors import (
    CorruptDatasetError,
    JobConflictError,
    NotStackableError,
    TraceStoreError,
)
from tracestore.interop import variable_arrays
from tracestore.interop.arrays import exported, formats, long_table
from tracestore.interop.arrays.contents import DESCRIPTION
from tracestore.interop.arrays.formats import Format
from tracestore.interop.arrays.hdf5 import write_hdf5
from tracestore.interop.arrays.parquet import write_parquet
from tracestore.interop.inputs import Input
from tracestore.jobs.executors.engine import Engine, advance
from tracestore.loading.batch.batch import Batch
from tracestore.loading.dataset import OfflineDataset
from tracestore.messages import quoted
from tracestore.storage.fs import atomic
from tracestore.trace import forms
from tracestore.trace.site import Site

logger = logging.getLogger(__name__)

#: Batches are joined into pieces of this size, since Parquet keeps a record for each in memory.
_PIECE_BYTES = 8 << 20


def export_file(
    dataset: OfflineDataset, path: Path, format: Format, compress: bool, engine: Engine
) -> None:
    """Writes a dataset to one file, atomically. An existing file is never overwritten.

    If the file is already an export of this dataset, nothing is done. Any other file at the path
    raises JobConflictError.
    """
    fingerprint = dataset._source.fingerprint
    if path.exists():
        if _source_of(path, format) != fingerprint:
            raise JobConflictError(f"{path} holds something else; delete it, or name another file")
        return
    try:
        variables = _one_shape(dataset)
    except NotStackableError as error:
        if format is formats.HDF5:
            raise NotStackableError(
                f"HDF5 takes traces of one shape, but {error}; export with --format parquet, or "
                "choose traces that agree with dataset.filter(structure=...)"
            ) from None
        logger.warning("%s has a row for each variable of each trace, because %s", path, error)
        variables = None
    attributes = {DESCRIPTION: exported.describe(variables, dataset.metadata, fingerprint)}

    def write(temporary: Path) -> None:
        if variables is None:
            write_parquet(temporary, map(long_table.columns, _scan(dataset)), attributes)
        elif format is formats.HDF5:
            write_hdf5(temporary, _pieces(dataset, variables), len(dataset), attributes, compress)
        else:
            write_parquet(temporary, _pieces(dataset, variables), attributes)

    path.parent.mkdir(parents=True, exist_ok=True)
    engine.expect(len(dataset))
    with atomic.publishing(path) as temporary:
        engine.run(write, [temporary], lambda result: None)
    # A killed export left it.
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.tmp"):
        leftover.unlink(missing_ok=True)


def _source_of(path: Path, format: Format) -> str | None:
    """Returns the fingerprint of the dataset that a file was exported from, or None."""
    file = Input(str(path))
    try:
        with reporting_damage(file, *formats.LIBRARY_ERRORS), format.open(file) as contents:
            return json.loads(contents.attributes[DESCRIPTION])["source"]
    except (TraceStoreError, KeyError, TypeError):
        return None


def _scan(dataset: OfflineDataset) -> Iterator[Batch]:
    """Yields all of a dataset's traces in batches, and raises if damage made it skip any."""
    count = 0
    for batch in dataset._source.scan():
        if batch.skipped:
            break
        yield batch
        count += len(batch)
    if count < len(dataset):
        raise CorruptDatasetError("the dataset is damaged; run `tracestore repair` first")


def _variable_numbers(batch: Batch) -> np.ndarray:
    """Returns the numbers of a batch's visible variables, as a [traces, variables] matrix."""
    variables = batch._decoder.variables
    shown = np.flatnonzero(variables.site_table.visible[variables.sites])
    counts = np.bincount(variables.owners[shown], minlength=len(batch))
    if counts.min() != counts.max():
        raise NotStackableError(
            f"some traces have {counts.min()} variables and some {counts.max()}"
        )
    return shown.reshape(len(batch), counts[0])


def _one_shape(dataset: OfflineDataset) -> list[exported.ExportedVariable]:
    """Returns the variables that every trace has. Raises NotStackableError if traces differ."""
    first: list[Site] | None = None
    strings: set[Site] = set()
    for batch in _scan(dataset):
        variables, places = batch._decoder.variables, _variable_numbers(batch)
        sites = [variables.site(variable) for variable in places[0]]
        if first is None:
            first, strings = sites, {site for site in sites if site.value == forms.JSON}
        odd_rows = places[(variables.sites[places] != variables.sites[places[0]]).any(axis=1)]
        for other in [sites, *([variables.site(v) for v in row] for row in odd_rows[:1])]:
            if [site.text for site in other] != [site.text for site in first]:
                pairs = itertools.zip_longest(first, other)
                odd = {s.address for a, b in pairs if a is not b for s in (a, b) if s}
                raise NotStackableError(f"the traces differ at {quoted(odd)}")
        for site, own in zip(first, places.T):
            if site in strings and not all(_is_string(variables.contents(v)[1]) for v in own):
                strings.remove(site)
    return exported.name_arrays(first or [], strings)


def _is_string(text: bytes) -> bool:
    """Returns whether stored JSON is a string without NULs or surrogates, which HDF5 can't hold."""
    value = json.loads(text)
    return isinstance(value, str) and not re.search(r"[\0\ud800-\udfff]", value)


def _pieces(
    dataset: OfflineDataset, stored: Sequence[exported.ExportedVariable]
) -> Iterator[dict[str, np.ndarray]]:
    """Yields the arrays to write, by name, a few megabytes of rows at a time."""
    held: list[dict[str, np.ndarray]] = []
    done = size = 0
    for batch in _scan(dataset):
        held.append(_arrays(batch, stored))
        advance(len(batch))
        done += len(batch)
        size += sum(
            array.nbytes * (12 if array.dtype == object else 1) for array in held[-1].values()
        )
        if size >= _PIECE_BYTES or done == len(dataset):
            yield {name: np.concatenate([piece[name] for piece in held]) for name in held[0]}
            held, size = [], 0


def _arrays(batch: Batch, stored: Sequence[exported.ExportedVariable]) -> dict[str, Any]:
    variables = batch._decoder.variables
    values = {exported.ID: np.array(batch.ids, object)}
    rest = {exported.WEIGHT: batch.log_importance_weights.numpy()}
    for (site, name, parameters, strings), own in zip(stored, _variable_numbers(batch).T):
        if site.value == forms.JSON:
            texts = [variables.contents(variable)[1].decode() for variable in own]
            values[name] = np.array([json.loads(t) if strings else t for t in texts], object)
        else:
            values[name] = variable_arrays.to_array(site.value, variables.values(own, site))
        rest.update(zip(parameters, variable_arrays.read_parameters(variables, own, site)))
    return values | rest
