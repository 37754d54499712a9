"""Refuses to import traces that a dataset already holds from other files of pyprob's.

pyprob's traces have no ids, so those of a sorted copy are known only by their values.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from tracestore.errors import JobConflictError, TraceStoreError
from tracestore.loading.dataset import OfflineDataset
from tracestore.trace.trace import Trace

WEIGHT_TAG = "pyprob_log_weight"


def require_new(sample: Sequence[tuple[Trace, int]], source: Path, destination: Path) -> None:
    """Raises if some traces of a source, each given with its origin, are there under other ids."""
    origins = {_key(trace): origin for trace, origin in sample if _cannot_recur(trace)}
    weights, found = {trace[WEIGHT_TAG] for trace, _ in sample}, []
    with suppress(TraceStoreError):  # The import may be about to finish or restore the dataset.
        if origins and WEIGHT_TAG in (held := OfflineDataset(destination)).addresses:
            found = list(held.filter(where={WEIGHT_TAG: lambda weight: float(weight) in weights}))
    for trace in found:
        origin = origins.get(_key(trace))
        if origin is not None and not str(trace.id).startswith(f"{origin:016x}"):
            raise JobConflictError(
                f"{destination} already holds traces of {source} from other files, so one of them "
                "is a sorted copy of the other, or pyprob made both with one seed. Import only "
                "one of the two, or import into another folder"
            )


def _key(trace: Trace) -> tuple[object, ...]:
    return trace.variables_controlled, trace[WEIGHT_TAG]


def _cannot_recur(trace: Trace) -> bool:
    """Returns whether a trace has too many fractions for another run to repeat them by chance."""
    values = (each.value for each in trace.variables if each.kind in ("controlled", "observed"))
    floats = (each for each in values if torch.is_tensor(each) and each.is_floating_point())
    return sum(int((each != each.round()).sum()) for each in floats) >= 2
