"""map_dataset"""

from __future__ import annotations

from concurrent.futures import Executor

from tracestore.api.written import written_dataset
from tracestore.arguments import whole_number
from tracestore.jobs.executors.engine import Engine, Progress
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.mapping.function import Function
from tracestore.loading.mapping.job import map_traces
from tracestore.storage.fs.folder import Location, local_path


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
    return written_dataset(destination)
