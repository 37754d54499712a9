"""Makes sure that a validation set is really held out of training."""

from __future__ import annotations

from typing import Any

from tracestore.loading import overlap
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.online import OnlineDataset, SimulatedTraces
from tracestore.loading.source import source_of
from tracestore.loading.stored import StoredTraces
from tracestore.loading.stream.stream import TraceStream, datasets_of

_FEWEST_COMPARED = 4096


def require_held_out(
    training: OfflineDataset | OnlineDataset | TraceStream,
    validation: OfflineDataset | OnlineDataset,
    num_traces: int = 0,
) -> None:
    """Raises if a run would validate on some of the traces that it trains on.

    Args:
        num_traces: How many traces the run trains on, if that is known.
    """
    datasets = datasets_of(training) if isinstance(training, TraceStream) else [training]
    # Comparing the values of a trace takes under a twentieth of the time of training on it.
    sample = max(num_traces // (2 * len(datasets)), _FEWEST_COMPARED)
    for dataset in datasets:
        trained, held = map(_source, (dataset, validation))
        if isinstance(trained, SimulatedTraces):  # Later epochs go on to further traces.
            shared = _makes_some_of(trained, max(trained.count, num_traces), held)
        elif isinstance(held, SimulatedTraces):
            shared = _makes_some_of(held, held.count, trained)
        else:
            shared = overlap.find_shared([trained, held], sample) is not None
        if shared:
            raise ValueError(
                f"the validation set {validation!r} shares traces with the training set "
                f"{dataset!r}, so its loss would look better than it is. {overlap.ADVICE}"
            )


def _source(dataset: Any) -> SimulatedTraces | StoredTraces:
    return source_of(dataset)


def _makes_some_of(
    online: SimulatedTraces, count: int, other: SimulatedTraces | StoredTraces
) -> bool:
    """Says whether the first `count` runs of an online dataset include a trace of another one."""
    if online.origin is None:
        return False
    if isinstance(other, SimulatedTraces):
        return online.origin == other.origin and online.id_of(0) == other.id_of(0)
    if f"{online.origin:016x}" in overlap.lineage(other):
        for ids in overlap.ids_of(other):
            if len(own := ids[(ids["origin"] == online.origin) & (ids["row"] < count)]):
                return online.id_of(int(own[0]["row"])) == own[0].tobytes()
    return False
