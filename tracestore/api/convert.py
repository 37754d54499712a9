"""import_dataset and export_dataset"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from tracestore.api.written import written_dataset
from tracestore.jobs.executors.engine import Engine, Progress
from tracestore.loading.dataset import OfflineDataset
from tracestore.storage.fs.folder import Location


def import_dataset(
    source: Location | Sequence[Location],
    destination: Location,
    *,
    split: str | None = None,
    select: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    latents: str | Iterable[str] = (),
    drop_tags: str | Iterable[str] = (),
    unnamed_weights: str | None = None,
    groups: Mapping[str, str | Iterable[str]] | None = None,
    tags: str | Iterable[str] = (),
    shared: str | Iterable[str] = (),
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip_rows: int = 0,
    header: bool = True,
    workers: int = 1,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> OfflineDataset:
    """Converts arrays, tables, WebDataset shards or a pyprob dataset, and returns the dataset.

    Arrays and tables are .npy, .npz, HDF5, zarr, .pt, Parquet or text files. Row i of each array
    makes trace i, and an array that all traces share is kept in the dataset's metadata.

    The same call again finishes an interrupted import, and another source appends.

    Args:
        source: A folder, a file, a glob or a brace pattern, or a list of files and patterns; for
            shards also their `_info.json` or `wdinfo.json`.
        split: Which split of an info file to take.
        select: The members or arrays to keep; by default all.
        rename: New names for some of them.
        latents: Those that become controlled choices, and not observations or tags.
        drop_tags: The tags of a pyprob dataset to leave out.
        unnamed_weights: For a pruned pyprob dataset whose weights include variables without a name:
            "keep" if those were factors or inflated choices, "drop" if they were observations.
        groups: Columns to stack into one vector, each group as a list of names or as a pattern:
            {"theta": "theta_*"}.
        tags: The arrays that become tags. Text does so by itself.
        shared: The arrays that all traces share, where their lengths don't show it.
        separator: What is between the cells of a text table; by default, as its first lines show.
        decimal: Its decimal mark, "." or ","; by default, as its numbers show.
        encoding: Its encoding, if that isn't UTF-8.
        skip_rows: How many lines come before it.
        header: False if it has no line of names. It is then one array, named after its file.
        storage_options: For a URL, what fsspec needs to reach it.
        workers, executor, progress: As for save_dataset.
    """
    from tracestore.interop.convert import convert

    convert(
        source,
        destination,
        engine=Engine(workers, executor, progress),
        split=split,
        select=select,
        rename=rename,
        latents=latents,
        drop_tags=drop_tags,
        unnamed_weights=unnamed_weights,
        groups=groups,
        tags=tags,
        shared=shared,
        separator=separator,
        decimal=decimal,
        encoding=encoding,
        skip_rows=skip_rows,
        header=header,
        storage_options=storage_options,
    )
    return written_dataset(destination)


def export_dataset(
    source: Location | OfflineDataset,
    destination: Location,
    *,
    format: str = "webdataset",
    split: str = "train",
    num_traces_per_file: int | None = None,
    compress: bool = False,
    workers: int = 1,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Writes WebDataset shards, an HDF5 file or a Parquet file, and returns their paths.

    The same call again finishes an interrupted export.

    Args:
        source: A dataset's path or URL, or a dataset, such as a part from `split` or `filter`.
        destination: A folder; for HDF5 and Parquet also a file, such as "traces.h5".
        format: "webdataset", "hdf5" for traces of one shape, or "parquet".
        split: What the files in a folder are called. Exports under other names may share it.
        num_traces_per_file: For shards; by default 10,000, or as many as make about 1 GB.
        compress: Use gzip, for shards or HDF5. Parquet is always compressed.
        storage_options: For a URL, what fsspec needs to reach it.
        workers, executor, progress: As for save_dataset.
    """
    from tracestore.interop.export import export

    return export(
        source,
        destination,
        engine=Engine(workers, executor, progress),
        format=format,
        split=split,
        num_traces_per_file=num_traces_per_file,
        compress=compress,
        storage_options=storage_options,
    )
