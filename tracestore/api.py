"""The jobs as public functions: generating, sorting, mapping, importing and exporting."""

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
    """Runs a model `num_traces` times, and stores the traces in a dataset.

    If the call is interrupted, the same call continues from the files that were finished.

    Args:
        model: A function that calls `sample` and `observe`, a Pyro model, a `pyprob.Model` or a
            `ppx.Simulator`.
        path: The dataset's folder, which is made if it doesn't exist.
        num_traces: How many traces the seed should have in all.
        num_traces_per_file: How many traces each file holds. The default depends on `num_traces`.
        args, kwargs: The arguments of the model.
        seed: Decides the traces, whatever the workers and file size. The same seed again finishes
            or extends its job, and another one appends. Without a seed, an interrupted job with the
            same options is resumed, or else a fresh seed is drawn and recorded.
        workers: The number of processes that run the model.
        executor: A `concurrent.futures.Executor` or a Dask client, which replaces the workers.
        vectorize: If given, each call `model(n, *args, **kwargs)` makes this many traces. Every
            value and distribution then has the shape [n, ...]. Another `vectorize` gives other
            traces for the same seed.
        prior_inflation: Whether to draw controlled Normal and Categorical choices from wider
            distributions, and store the weight that corrects for it.
        proposal: A dict of distributions by address, or `network.proposal(observed)`, from which
            controlled choices are drawn. The prior is stored, with the weight that corrects for the
            proposal. An sbi NPE posterior that has a default x can serve as a distribution.
        tags: Constant tags for every trace of the job, such as `{"round": 2}`.
        prune: If false, the traces also keep uncontrolled choices, the distributions of
            observations, log-probabilities and the model's result.
        metadata: A dict of JSON values, which readers find in `dataset.metadata`.
        max_failures: How many failed runs may be drawn again; `dataset.failures` lists them. A run
            fails if it raises. With workers, an executor or a timeout, it also fails if it crashes
            or exits.
        timeout: The seconds after which a run is killed, and counts as failed.
        max_length: The most choices that a run may make. A longer run counts as failed.
        allow_changed_model: Whether to resume, extend or append although the model now gives other
            traces than those that are stored.
        task, num_tasks: This process's number in a job array, from 0, and the size of the array.
            Each task writes its share of the files. All tasks need the same seed.
        progress: A function that is called with the number of traces done and their total.

    Returns:
        The dataset, with the traces of all its jobs. Until every task of a job array is done, it
        has the traces that are there so far.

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

    If the call is interrupted, the same call continues from the files that were finished.

    Args:
        source: A path, a URL, a dataset or a part of one, or a list of these.
        destination: The folder of the sorted dataset.
        num_traces_per_file, num_files: How many traces each file holds, or the number of files.
            Give at most one. By default a file has up to 100,000 traces or about 256 MB.
        begin_file_index, end_file_index: Write only the files from the first index up to, but not
            including, the second. Several processes can share a sort in this way.
        memory_limit: The memory for sorting, in bytes or as text such as "2GB". Local workers share
            it, and on an executor each task may use all of it. At least four blocks are always
            held, and SQLite takes about 10 MB more.
        workers, executor, progress: The processes that do the work and the function that follows
            it, as for `save_dataset`.
        overwrite: Whether to replace what the destination holds, once the sort is complete.
        drop_duplicates: Whether to keep one copy of a trace that comes twice, which is otherwise an
            error. Two versions of a trace or of a seed are refused either way.
        allow_incomplete: Whether to read sources that have unfinished jobs or missing files.
        storage_options: The options that fsspec needs to reach a source's URL.

    Returns:
        The sorted dataset. While files outside the chosen range are missing, it returns None, since
        the first files hold only the shortest traces.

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
    """Copies a dataset or a part of one, with observations that a function computes.

    The traces keep their order, ids, choices, tags and weights. The same call finishes an
    interrupted job, provided that the function still gives what the job has stored.

    Args:
        function: Gets a `Batch`, and returns a dict of observations, each of the shape [len(batch),
            ...]. They are added, or replace those of the same address or name, and None drops one.
            An observation may also be a list with an item for each trace. The items may then differ
            in shape, and a trace whose item is None gets no such observation.
        source: A path, a URL, a dataset or a part of one.
        destination: The folder of the new dataset.
        seed: Decides what the function draws, whatever the workers. By default it is the seed of
            the job in the destination, or else a fresh one, which `history` records.
        workers, executor, progress: The processes that do the work and the function that follows
            it, as for `save_dataset`.

    Returns:
        The new dataset.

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
    """Converts arrays, tables, WebDataset shards or a pyprob dataset into a dataset.

    Arrays and tables are .npy, .npz, HDF5, zarr, .pt, Parquet or text files. Row i of each array
    makes trace i, and an array that all traces share is kept in the dataset's metadata.

    The same call again finishes an interrupted import, and another source appends.

    Args:
        source: A folder, a file, a glob or a brace pattern, or a list of files and patterns. For
            shards it may also be their `_info.json` or `wdinfo.json`.
        destination: The dataset's folder, which is made if it doesn't exist.
        split: Which split of an info file to take.
        select: The members or arrays to keep. By default all are kept.
        rename: New names for members or arrays, by their old names.
        latents: The members or arrays that become controlled choices, and not observations or tags.
        drop_tags: The tags of a pyprob dataset to leave out.
        unnamed_weights: For a pruned pyprob dataset whose weights include variables without a name:
            "keep" if those were factors or inflated choices, "drop" if they were observations.
        groups: Columns to stack into one vector, each group as a list of names or as a pattern,
            such as {"theta": "theta_*"}.
        tags: The arrays that become tags. An array of text always does.
        shared: The arrays that all traces share, where their lengths don't show it.
        separator: What is between the cells of a text table. By default it is inferred.
        decimal: The decimal mark of a text table, "." or ",". By default it is inferred.
        encoding: The encoding of a text table, if that isn't UTF-8.
        skip_rows: How many lines of a text file come before its table.
        header: False if a text table has no line of names. It then becomes one array, which is
            named after its file.
        workers, executor, progress: The processes that do the work and the function that follows
            it, as for `save_dataset`.
        storage_options: The options that fsspec needs to reach a URL.

    Returns:
        The dataset, with the traces of all its jobs.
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
    """Writes a dataset as WebDataset shards, an HDF5 file or a Parquet file.

    The same call again finishes an interrupted export.

    Args:
        source: A dataset's path or URL, or a dataset, such as a part from `split` or `filter`.
        destination: A folder. For HDF5 and Parquet it may also be a file, such as "traces.h5".
        format: "webdataset", "hdf5" for traces of one shape, or "parquet".
        split: The name of the files in the folder. Exports under other names may share the folder.
        num_traces_per_file: How many traces a shard holds. The default is 10,000, or as many as
            make about 1 GB.
        compress: Whether to use gzip, for shards or HDF5. Parquet is always compressed.
        workers, executor, progress: The processes that do the work and the function that follows
            it, as for `save_dataset`.
        storage_options: The options that fsspec needs to reach a URL.

    Returns:
        The paths of the files that were written.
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
    """Returns what a sort should read for a dataset.

    For a whole local dataset that is its path, so that the sort includes what was appended since
    the dataset was opened.
    """
    source = dataset._source.as_source()
    folder = source.snapshot.folder
    return folder.path if source.members is None and isinstance(folder, LocalFolder) else source


def _open_written(path: Location, finished: bool = True) -> OfflineDataset:
    """Opens the dataset that a job has just written to."""
    snapshot = take_snapshot(
        LocalFolder(path), allow_incomplete=not finished, own_job_finished=True
    )
    return open_snapshot(snapshot)
