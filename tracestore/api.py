"""The jobs as public functions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

from tracestore.arguments import whole_number
from tracestore.jobs.executors.engine import Engine, Progress
from tracestore.jobs.generate import generate
from tracestore.jobs.sort import DEFAULT_MEMORY, sort
from tracestore.jobs.sources import DatasetSource
from tracestore.loading.dataset import OfflineDataset, open_snapshot
from tracestore.loading.mapping.function import Function
from tracestore.loading.mapping.job import map_traces
from tracestore.simulate.runner import ModelRunner
from tracestore.simulate.values.proposals import handler_for
from tracestore.storage.fs.folder import LocalFolder, Location, local_path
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
    vectorize: int | None = None,
    prior_inflation: bool = False,
    proposal: Any = None,
    tags: Mapping[str, Any] | None = None,
    prune: bool = True,
    metadata: Mapping[str, Any] | None = None,
    max_failures: int = 0,
    timeout: float | None = None,
    max_length: int | None = None,
    allow_changed_model: bool = False,
    task: int | None = None,
    num_tasks: int | None = None,
    progress: Progress | None = None,
) -> OfflineDataset:
    """Runs a model `num_traces` times, stores the traces and returns the dataset.

    Args:
        model: A function that calls `sample` and `observe`, a Pyro model or a pyprob.Model.
        path: The dataset's folder, which is made if it doesn't exist.
        num_traces_per_file: How many traces a shelf holds. The default depends on `num_traces`.
        args, kwargs: The arguments of the model.
        seed: Decides the traces, whatever the workers and file size. The same seed again finishes
            or extends its job, and another one appends. With none, an interrupted job with the
            same options is resumed, or else a fresh seed is drawn and recorded.
        executor: Runs the tasks in place of a pool of `workers` processes.
        vectorize: Call `model(n, *args, **kwargs)` for this many traces at once. Every value and
            distribution then has `n` as its first dimension. It is a part of what the seed means.
        prior_inflation: Draw controlled Normal and Categorical choices from wider proposals, and
            store the weight that corrects for it.
        proposal: Draw controlled choices from these distributions, by address, or from
            `network.proposal(observed)`. The prior is stored, with the weight that corrects for it.
            An sbi NPE posterior that has a default x can serve as a distribution.
        tags: Constant tags for every trace of the job, such as `{"round": 2}`.
        prune: If false, also keep uncontrolled choices, the distributions of observations,
            log-probabilities and the result.
        metadata: JSON that readers find in `dataset.metadata`.
        max_failures: How many failed runs are drawn again. See `dataset.failures`. A run fails if
            it raises, or with workers, an executor or a timeout, if it crashes or exits.
        timeout: A run that takes more seconds is killed, and has failed.
        max_length: A run that makes more choices has failed.
        allow_changed_model: Resume or extend a seed although the model now gives other traces.
        task, num_tasks: Do one share of a job array. Until all are done, the dataset that is
            returned holds what there is so far.
        progress: Called with the number of traces done and their total.

    Example:
        >>> import tracestore as ts
        >>> from torch.distributions import Normal
        >>> def model():
        ...     ts.observe("y", Normal(ts.sample("x", Normal(0.0, 1.0)), 1.0))
        >>> len(ts.save_dataset(model, "runs", 100, seed=0))
        100
        >>> len(ts.save_dataset(model, "runs", 150, seed=0))  # The same seed extends its job.
        150
        >>> len(ts.save_dataset(model, "runs", 50, seed=1))  # Another seed appends.
        200
    """
    handler = handler_for(prior_inflation, proposal)
    finished = generate(
        ModelRunner(
            model, args, kwargs or {}, handler, prune, max_length, {} if tags is None else tags
        ),
        path,
        num_traces=num_traces,
        num_traces_per_file=num_traces_per_file,
        seed=seed,
        engine=Engine(workers, executor, progress),
        metadata=metadata,
        max_failures=max_failures,
        timeout=timeout,
        vectorize=vectorize,
        allow_changed_model=allow_changed_model,
        task=task,
        num_tasks=num_tasks,
    )
    return _open_written(path, finished)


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
) -> OfflineDataset | None:
    """Merges datasets into one that is sorted by controlled length and then by structure hash.

    Args:
        source: A path, a URL, a dataset or a part of one, or a list of these.
        destination: The folder of the sorted dataset, which is returned.
        num_traces_per_file, num_files: How many traces a shelf holds, or the number of shelves.
        begin_file_index, end_file_index: Write only the files from the first up to, but not
            including, the second. Until all are done the call returns None, since the first files
            hold only the shortest traces.
        memory_limit: In bytes, or as text such as "2GB". Local workers share it; on an executor
            it holds for each task.
        overwrite: Replace what the destination holds, once the sort is complete.
        drop_duplicates: Keep one of each trace that comes twice, which is otherwise an error.
            Two versions of a trace or of a seed are still refused.
        allow_incomplete, storage_options: How to open the sources; see OfflineDataset.
        workers, executor, progress: As for save_dataset.

    Example:
        >>> import tracestore as ts
        >>> from torch.distributions import Normal
        >>> def model():
        ...     ts.observe("y", Normal(ts.sample("x", Normal(0.0, 1.0)), 1.0))
        >>> sources = [ts.save_dataset(model, f"runs-{seed}", 50, seed=seed) for seed in (0, 1)]
        >>> dataset = ts.sort_dataset(sources, "sorted")
        >>> len(dataset), dataset.is_sorted
        (100, True)
    """
    sources = [source] if isinstance(source, str | os.PathLike | OfflineDataset) else source
    finished = sort(
        [_sort_source(each) if isinstance(each, OfflineDataset) else each for each in sources],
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
    return _open_written(destination) if finished else None


def map_dataset(
    function: Function,
    source: Location | OfflineDataset,
    destination: Location,
    *,
    seed: int | None = None,
    workers: int = 1,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> OfflineDataset:
    """Writes a dataset or a part again with other observations, and returns the new dataset.

    The traces keep their order, ids, choices, tags and weights. The same call finishes an
    interrupted job, provided that the function still gives what the job has stored.

    Args:
        function: Gets a `Batch`, and returns a dict of observations with a row for each trace.
            They are added, or replace those of the same address or name, and None drops one. In a
            list, the rows may differ in shape, and a trace whose row is None goes without.
        source: A path, a URL, a dataset or a part of one.
        destination: The folder of the new dataset.
        seed: Decides what the function draws, whatever the workers. By default it is that of the
            job in the destination, or else a fresh one, which `history` records.
        workers, executor, progress: As for save_dataset.

    Example:
        >>> import tracestore as ts
        >>> from torch.distributions import Normal
        >>> def model():
        ...     ts.observe("y", Normal(ts.sample("x", Normal(0.0, 1.0)), 1.0))
        >>> runs = ts.save_dataset(model, "runs", 100, seed=0)
        >>> mapped = ts.map_dataset(lambda batch: {"size": batch["y"].abs()}, runs, "mapped")
        >>> mapped[0].id == runs[0].id, bool(mapped[0]["size"] == runs[0]["y"].abs())
        (True, True)
    """
    if not callable(function):
        raise TypeError(f"the first argument must be a function of a Batch, not {function!r:.60}")
    seed = None if seed is None else whole_number("seed", seed, minimum=0)
    dataset = source if isinstance(source, OfflineDataset) else OfflineDataset(source)
    engine = Engine(workers, executor, progress)
    map_traces(function, dataset._source, local_path(destination), seed, engine)
    return _open_written(destination)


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
    return _open_written(destination)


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


def _sort_source(dataset: OfflineDataset) -> Location | DatasetSource:
    """A whole local dataset is opened again, so that it comes with what was appended since."""
    source = dataset._source.as_source()
    folder = source.snapshot.folder
    return folder.path if source.members is None and isinstance(folder, LocalFolder) else source


def _open_written(path: Location, finished: bool = True) -> OfflineDataset:
    snapshot = take_snapshot(
        LocalFolder(path), allow_incomplete=not finished, own_job_finished=True
    )
    return open_snapshot(snapshot)
