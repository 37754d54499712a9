"""sort_dataset"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from tracestore.api.written import written_dataset
from tracestore.jobs.executors.engine import Engine, Progress
from tracestore.jobs.sort import DEFAULT_MEMORY, sort
from tracestore.jobs.sources import DatasetSource
from tracestore.loading.dataset import OfflineDataset
from tracestore.storage.fs.folder import LocalFolder, Location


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
        [_source(each) if isinstance(each, OfflineDataset) else each for each in sources],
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
    return written_dataset(destination) if finished else None


def _source(dataset: OfflineDataset) -> Location | DatasetSource:
    """A whole local dataset is opened again, so that it comes with what was appended since."""
    source = dataset._source.as_source()
    folder = source.snapshot.folder
    return folder.path if source.members is None and isinstance(folder, LocalFolder) else source
