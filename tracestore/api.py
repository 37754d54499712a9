"""The jobs as functions that return the dataset which they wrote."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from tracestore.jobs.engine import Engine, Progress
from tracestore.jobs.generate import generate
from tracestore.jobs.sort import DEFAULT_MEMORY, sort
from tracestore.loading.dataset import OfflineDataset
from tracestore.storage.folder import LocalFolder, Location
from tracestore.storage.snapshot import take_snapshot
from tracestore.trace.simulator import Simulator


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
    source: Location | Sequence[Location],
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
    finished = sort(
        source,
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


def written_dataset(path: Location, finished: bool = True) -> OfflineDataset:
    snapshot = take_snapshot(
        LocalFolder(path), allow_incomplete=not finished, own_job_finished=True
    )
    return OfflineDataset._of(snapshot)
