"""Checks the arguments of an export, and runs the exporter for its format."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracestore.arguments import whole_number
from tracestore.errors import TraceStoreError
from tracestore.interop.arrays import formats
from tracestore.interop.arrays.exporter import export_file
from tracestore.interop.webdataset.exporter import export_shards
from tracestore.jobs.executors.engine import Engine
from tracestore.loading.dataset import OfflineDataset
from tracestore.storage.fs.folder import LocalFolder, Location, local_path

logger = logging.getLogger(__name__)

_FILES = {format.name: format for format in (formats.HDF5, formats.PARQUET)}


def export(
    source: Location | OfflineDataset,
    destination: Location,
    *,
    engine: Engine,
    format: str = "webdataset",
    split: str = "train",
    num_traces_per_file: int | None = None,
    compress: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Exports a dataset and returns the paths. `tracestore.export_dataset` has the arguments."""
    if format not in ("webdataset", *_FILES):
        raise ValueError(f"format must be 'webdataset', 'hdf5' or 'parquet', not {format!r}")
    if not isinstance(split, str) or not re.fullmatch(r"\w[\w.-]{0,99}", split):
        raise ValueError(f"split must be a plain name such as 'train', not {split!r}")
    if num_traces_per_file is not None:
        num_traces_per_file = whole_number("num_traces_per_file", num_traces_per_file)
    path = local_path(destination)
    dataset = _open(source, path, storage_options)
    named = next((n for n, each in _FILES.items() if path.suffix.lower() in each.suffixes), None)
    if format == "webdataset":
        if named:
            logger.warning(
                "%s will be a folder of shards; for a file, pass --format %s", path, named
            )
        return export_shards(dataset, path, split, num_traces_per_file, bool(compress), engine)
    if named not in (None, format):
        raise ValueError(f"the format is {format}, but {path} is named like a {named} file")
    if num_traces_per_file is not None or engine.is_parallel:
        raise ValueError(
            f"{format} is written as one file by one process, so num_traces_per_file, workers and "
            "executor (--scheduler) don't apply"
        )
    if not named or path.is_dir():
        path /= split + _FILES[format].suffixes[0]
    export_file(dataset, path, _FILES[format], bool(compress), engine)
    return [path]


def _open(
    source: Location | OfflineDataset, folder: Path, storage_options: Mapping[str, Any] | None
) -> OfflineDataset:
    """Returns the source as a dataset. Raises if it is empty, or is the destination `folder`."""
    if not isinstance(source, OfflineDataset):
        source = OfflineDataset(source, storage_options=storage_options)
    elif storage_options:
        raise ValueError("storage_options doesn't apply to a dataset that is already open")
    home = source._source.store.snapshots[0].folder
    if isinstance(home, LocalFolder) and home.path.resolve() == folder.resolve():
        raise ValueError(f"the destination {folder} is the source; export to another folder")
    if not len(source):
        raise TraceStoreError("the dataset is empty, so there is nothing to export")
    return source
