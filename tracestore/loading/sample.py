"""A fixed sample of the traces in a dataset or a stream."""

from __future__ import annotations

import numpy as np

from tracestore.loading.batch.batch import Batch
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.online import OnlineDataset
from tracestore.loading.stream.stream import TraceStream, read_alone

Traces = OfflineDataset | OnlineDataset | TraceStream


def count_traces(traces: Traces) -> int:
    """Returns the length of a dataset, or of all of a stream's sources together."""
    return sum(map(len, traces._datasets)) if isinstance(traces, TraceStream) else len(traces)


def sample_batches(traces: Traces, count: int, batch_size: int) -> list[Batch]:
    """Returns about `count` traces from all over a dataset or a stream, or all if it has fewer.

    The sample is the same on every rank and in every call, unless it is of an online dataset
    without a seed. A stream stays where it is.
    """
    if isinstance(traces, TraceStream):
        return sample_of_parts(traces, traces._datasets, count, batch_size)
    count = min(count, len(traces))
    indices = np.arange(count)
    if isinstance(traces, OfflineDataset):
        indices = np.sort(np.random.default_rng(0).choice(len(traces), count, replace=False))
    starts = range(0, count, batch_size)
    return [traces.__getitems__(indices[start : start + batch_size].tolist()) for start in starts]


def sample_of_parts(
    stream: TraceStream, parts: list[OfflineDataset], count: int, batch_size: int
) -> list[Batch]:
    """Returns about `count` traces of a part of each of a stream's sources, with the stream's
    weights and functions."""
    batches = []
    for batch in read_alone(stream, parts, batch_size):
        batches.append(batch)
        if (count := count - len(batch)) <= 0:
            break
    return batches
