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
    workers: int = 1,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> OfflineDataset:
    """Converts WebDataset shards, .npz files or a pyprob dataset, and returns the dataset.

    The same call again finishes an interrupted import, and another source appends.

    Args:
        source: A folder, a file, a glob or a brace pattern, or a list of files and patterns; for
            shards also their `_info.json` or `wdinfo.json`.
        split: Which split of an info file to take.
        select: The members or arrays to keep; by default all.
        rename: New names for some of them.
        latents: Those that become controlled choices, and not observations or tags.
        drop_tags: The tags of a pyprob dataset to leave out.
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
        storage_options=storage_options,
    )
    return written_dataset(destination)


def export_dataset(
    source: Location | OfflineDataset,
    destination: Location,
    *,
    split: str = "train",
    num_traces_per_file: int | None = None,
    compress: bool = False,
    workers: int = 1,
    executor: Executor | None = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> list[Path]:
    """Writes WebDataset shards with their info files, and returns the paths of the shards.

    The same call again finishes an interrupted export.

    Args:
        source: A dataset's path or URL, or a dataset, such as a part from `split` or `filter`.
        split: What the shards are called. Exports under other names may share the folder.
        num_traces_per_file: By default 10,000, or as many as make about 1 GB.
        compress: Write .tar.gz files.
        storage_options: For a URL, what fsspec needs to reach it.
        workers, executor, progress: As for save_dataset.
    """
    from tracestore.interop.webdataset.exporter import export

    return export(
        source,
        destination,
        engine=Engine(workers, executor, progress),
        split=split,
        num_traces_per_file=num_traces_per_file,
        compress=compress,
        storage_options=storage_options,
    )
