"""The jobs as functions that return the dataset which they wrote."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from tracestore.jobs.executors.engine import Engine, Progress
from tracestore.jobs.generate import generate
from tracestore.jobs.sort import DEFAULT_MEMORY, sort
from tracestore.loading.dataset import OfflineDataset
from tracestore.simulate.simulator import Simulator
from tracestore.storage.fs.folder import LocalFolder, Location
from tracestore.storage.manifest.snapshot import take_snapshot


def save_dataset(
    model: Any,
    path: Location,
    num_traces: int,
    num_traces_per_file: int | None = None,
    *,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    workers: int = 1,
    executor: Executor | None = None,
    prior_inflation: bool = False,
    prune: bool = True,
    metadata: Mapping[str, Any] | None = None,
    max_failures: int = 0,
    task: int | None = None,
    num_tasks: int | None = None,
    progress: Progress | None = None,
) -> OfflineDataset:
    """Runs a model `num_traces` times, stores the traces and returns the dataset.

    Args:
        model: A function that calls `sample` and `observe`, a Pyro model or a pyprob.Model.
        seed: Decides the traces, whatever the workers and file size. The same seed again finishes
            or extends its job, and another one appends. With none, an interrupted job with the
            same options is resumed, or else a fresh seed is drawn and recorded.
        executor: Runs the tasks in place of a pool of `workers` processes.
        prior_inflation: Draw controlled Normal and Categorical choices from wider proposals, and
            store the weight that corrects for it.
        prune: If false, also keep uncontrolled choices, the distributions of observations,
            log-probabilities and the result.
        metadata: JSON that readers find in `dataset.metadata`.
        max_failures: How many runs that raise are drawn again. See `dataset.failures`.
        task, num_tasks: Do one share of a job array. Until all are done, the dataset that is
            returned holds what there is so far.
        progress: Called with the number of traces done and their total.
    """
    finished = generate(
        Simulator(model, args, kwargs or {}, prior_inflation, prune),
        path,
        num_traces,
        num_traces_per_file,
        seed=seed,
        engine=Engine(workers, executor, progress),
        metadata=metadata,
        max_failures=max_failures,
        task=task,
        num_tasks=num_tasks,
    )
    return written_dataset(path, finished)


def sort_dataset(
    source: Location | OfflineDataset | Sequence[Location | OfflineDataset],
    destination: Location,
    *,
    num_traces_per_file: int | None = None,
    num_files: int | None = None,
    begin_file_index: int | None = None,
    end_file_index: int | None = None,
    memory_limit: int | str = DEFAULT_MEMORY,
    workers: int = 1,
    executor: Executor | None = None,
    overwrite: bool = False,
    drop_duplicates: bool = False,
    allow_incomplete: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> OfflineDataset:
    """Merges datasets into one that is sorted by controlled length and then by structure hash.

    Args:
        begin_file_index, end_file_index: Write only the files from the first up to, but not
            including, the second. Until all are done, the dataset that is returned holds what
            there is so far.
        memory_limit: In bytes, or as text such as "2GB". Local workers share it; on an executor
            it holds for each task.
        overwrite: Replace what the destination holds, once the sort is complete.
        drop_duplicates: Keep one of each trace that comes twice, which is otherwise an error.
        allow_incomplete, storage_options: How to open the sources; see OfflineDataset.
        workers, executor, progress: As for save_dataset.
    """
    sources = [source] if isinstance(source, str | os.PathLike | OfflineDataset) else source
    finished = sort(
        [_whole(each) if isinstance(each, OfflineDataset) else each for each in sources],
        destination,
        engine=Engine(workers, executor, progress),
        num_traces_per_file=num_traces_per_file,
        num_files=num_files,
        begin_file_index=begin_file_index,
        end_file_index=end_file_index,
        memory_limit=memory_limit,
        overwrite=overwrite,
        drop_duplicates=drop_duplicates,
        allow_incomplete=allow_incomplete,
        storage_options=storage_options,
    )
    return written_dataset(destination, finished)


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


def _whole(dataset: OfflineDataset) -> Location:
    folder = dataset._store.snapshots[0].folder
    if dataset._members is not None or not isinstance(folder, LocalFolder):
        raise ValueError(
            "a source must be a path, a URL or a whole local dataset; split after sorting"
        )
    return folder.path


def written_dataset(path: Location, finished: bool = True) -> OfflineDataset:
    snapshot = take_snapshot(
        LocalFolder(path), allow_incomplete=not finished, own_job_finished=True
    )
    return OfflineDataset._of(snapshot)
