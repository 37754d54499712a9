"""Holds traces out of training, and makes sure that a validation set is really held out.

Each stored trace has a *place* between 0 and 1, which is a hash of its id. Those with the lowest
places are held out. The limit only falls as a dataset grows, so an append never moves a trace from
training to validation.
"""

from __future__ import annotations

import sys
from typing import Any

from tracestore.loading import overlap, splitting
from tracestore.loading.batch.batch import Batch
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.online import OnlineDataset, SimulatedTraces, reseeded
from tracestore.loading.sample import Traces, sample_batches, sample_of_parts
from tracestore.loading.stored import StoredTraces
from tracestore.loading.stream.stream import TraceStream, stream_of_parts

#: A tenth of a dataset is held out, or about so many traces if that is fewer.
MOST_HELD_OUT, _LARGEST_SHARE = 8192, 0.1
#: So many runs of a simulator are enough, since an online dataset can't be overfitted.
_MOST_RUNS = 2048
#: No user's split or simulation has this seed. Checkpoints depend on it, so it never changes.
_SEED = 0x68656C645F6F7574
_FEWEST_COMPARED = 4096


def hold_out(
    dataset: OfflineDataset, most: float = MOST_HELD_OUT
) -> tuple[OfflineDataset, OfflineDataset]:
    """Returns the part of a dataset to train on, and the part to validate on.

    The second is a tenth of the dataset, or about `most` traces if that is fewer. For a tiny
    dataset it may be empty, but the first never is.
    """
    return _divide(dataset, min(_LARGEST_SHARE, most / max(len(dataset), 1)))


def never_held_out(dataset: OfflineDataset) -> OfflineDataset:
    """Returns the nine tenths of a dataset that `hold_out` leaves to training at any size, or the
    whole dataset if that part is empty."""
    return _divide(dataset, _LARGEST_SHARE)[0]


def hold_out_sample(traces: Traces, count: int, batch_size: int) -> tuple[Traces, list[Batch]]:
    """Returns what is left to train on, and up to about `count` held-out traces in batches.

    A stream holds out a part of each source, which goes through its functions too. For an online
    dataset the model runs under another seed.
    """
    if isinstance(traces, OnlineDataset):
        runs = reseeded(traces, min(count, _MOST_RUNS), _SEED)
        return traces, sample_batches(runs, count, batch_size)
    if isinstance(traces, OfflineDataset):
        training, held = hold_out(traces)
        return training, sample_batches(held, count, batch_size)
    datasets = traces._datasets
    weights = traces._reader.weights or list(map(len, datasets))
    pairs = [hold_out(d, MOST_HELD_OUT * w / sum(weights)) for d, w in zip(datasets, weights)]
    kept, parts = map(list, zip(*pairs))
    return stream_of_parts(traces, kept), sample_of_parts(traces, parts, count, batch_size)


def require_held_out(
    training: Traces,
    validation: OfflineDataset | OnlineDataset,
    num_traces: int | None = 0,
) -> None:
    """Raises if a run would validate on some of the traces that it trains on.

    Args:
        num_traces: How many traces the run trains on at least, or None if it has no known end.
    """
    datasets = training._datasets if isinstance(training, TraceStream) else [training]
    # Comparing the values of a trace takes under a twentieth of the time of training on it.
    sample = max((num_traces or 0) // (2 * len(datasets)), _FEWEST_COMPARED)
    for dataset in datasets:
        trained, held = map(_source, (dataset, validation))
        if isinstance(trained, SimulatedTraces):  # Later epochs go on to further traces.
            runs = sys.maxsize if num_traces is None else max(trained.count, num_traces)
            shared = _makes_some_of(trained, runs, held)
        elif isinstance(held, SimulatedTraces):
            shared = _makes_some_of(held, held.count, trained)
        else:
            shared = overlap.find_shared([trained, held], sample) is not None
        if shared:
            raise ValueError(
                f"the validation set {validation!r} shares traces with the training set "
                f"{dataset!r}, so its loss would look better than it is. {overlap.ADVICE}"
            )


def _divide(dataset: OfflineDataset, share: float) -> tuple[OfflineDataset, OfflineDataset]:
    """Returns the traces that are kept for training, and the `share` of them that is held out."""
    is_held = splitting.places(dataset._source, _SEED) < share
    if is_held.all():
        is_held[:] = False
    return dataset[~is_held], dataset[is_held]


def _source(dataset: Any) -> SimulatedTraces | StoredTraces:
    return dataset._source


def _makes_some_of(
    online: SimulatedTraces, count: int, other: SimulatedTraces | StoredTraces
) -> bool:
    """Returns whether the first `count` runs of an online dataset include a trace of another
    one."""
    if online.origin is None:
        return False
    if isinstance(other, SimulatedTraces):
        return online.origin == other.origin and online.id_of(0) == other.id_of(0)
    if f"{online.origin:016x}" in overlap.lineage(other):
        for ids in overlap.ids_of(other):
            if len(own := ids[(ids["origin"] == online.origin) & (ids["row"] < count)]):
                return online.id_of(int(own[0]["row"])) == own[0].tobytes()
    return False
