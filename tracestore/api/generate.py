"""save_dataset"""

from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from tracestore.api.written import written_dataset
from tracestore.jobs.executors.engine import Engine, Progress
from tracestore.jobs.generate import generate
from tracestore.loading.dataset import OfflineDataset
from tracestore.simulate.runner import ModelRunner
from tracestore.simulate.values.proposals import handler_for
from tracestore.storage.fs.folder import Location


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
    return written_dataset(path, finished)
