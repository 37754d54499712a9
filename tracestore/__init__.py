"""The offline dataset store for probabilistic-program traces."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tracestore.errors import (
    CorruptDatasetError,
    DatasetNotFoundError,
    FormatVersionError,
    IncompleteDatasetError,
    JobConflictError,
    NotStackableError,
    SimulatorError,
    TraceStoreError,
    UnknownFamilyError,
    UnstorableError,
)

if TYPE_CHECKING:
    from tracestore.api import (
        export_dataset,
        import_dataset,
        map_dataset,
        save_dataset,
        sort_dataset,
    )
    from tracestore.jobs.writer import TraceWriter
    from tracestore.loading.batch.batch import Batch, collate
    from tracestore.loading.batch.sub_batch import SubBatch
    from tracestore.loading.dataset import OfflineDataset
    from tracestore.loading.loader import make_loader
    from tracestore.loading.online import OnlineDataset
    from tracestore.loading.sampling.samplers import (
        DistributedTraceBatchSampler,
        TraceBatchSampler,
        TraceSampler,
    )
    from tracestore.loading.stream.stream import TraceStream
    from tracestore.simulate.runner import record
    from tracestore.simulate.statements import covariate, observe, sample, tag
    from tracestore.trace.distributions.codecs import register_codec
    from tracestore.trace.trace import Trace
    from tracestore.trace.variable import Variable

__version__ = "0.2.0"

# These load on first use, so that commands which need no torch start without it.
_MODULES = {
    "api": "export_dataset import_dataset map_dataset save_dataset sort_dataset",
    "jobs.writer": "TraceWriter",
    "loading.batch.batch": "Batch collate",
    "loading.dataset": "OfflineDataset",
    "loading.loader": "make_loader",
    "loading.online": "OnlineDataset",
    "loading.sampling.samplers": "DistributedTraceBatchSampler TraceBatchSampler TraceSampler",
    "loading.stream.stream": "TraceStream",
    "loading.batch.sub_batch": "SubBatch",
    "trace.distributions.codecs": "register_codec",
    "simulate.statements": "covariate observe sample tag",
    "simulate.runner": "record",
    "trace.trace": "Trace",
    "trace.variable": "Variable",
}

__all__ = [
    "Batch",
    "CorruptDatasetError",
    "DatasetNotFoundError",
    "DistributedTraceBatchSampler",
    "FormatVersionError",
    "IncompleteDatasetError",
    "JobConflictError",
    "NotStackableError",
    "OfflineDataset",
    "OnlineDataset",
    "SimulatorError",
    "SubBatch",
    "Trace",
    "TraceBatchSampler",
    "TraceSampler",
    "TraceStoreError",
    "TraceStream",
    "TraceWriter",
    "UnknownFamilyError",
    "UnstorableError",
    "Variable",
    "collate",
    "covariate",
    "export_dataset",
    "import_dataset",
    "make_loader",
    "map_dataset",
    "observe",
    "record",
    "register_codec",
    "sample",
    "save_dataset",
    "sort_dataset",
    "tag",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names.split():
            globals()[name] = value = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
