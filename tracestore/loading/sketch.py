"""Remembers which traces were seen, in bounded space.

A sketch keeps only the lowest hashes of what it has seen. Those are a random sample that any other
set of traces can be compared with, without knowing how the sample was drawn.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tracestore.loading import overlap
from tracestore.loading.batch.batch import Batch
from tracestore.loading.dataset import OfflineDataset
from tracestore.loading.splitting import hash_ids
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.digests import are_continuous, row_digests

#: So many hashes of ids are kept, and as many hashes of values.
_SIZE = 16_384
#: Fewer traces than this may have equal values by chance.
_FEWEST_COPIES = 8


def _no_hashes() -> Tensor:
    return torch.zeros(0, dtype=torch.int64)


@dataclass
class TraceSketch:
    """The lowest hashes of some traces' ids and of their values, each in ascending order."""

    ids: Tensor = field(default_factory=_no_hashes)
    values: Tensor = field(default_factory=_no_hashes)

    def add(self, batch: Batch) -> None:
        """Remembers the traces of a batch."""
        self.ids = _merged(self.ids, _id_hashes(_ids(batch)))
        self.values = _merged(self.values, _value_hashes(batch))

    def shares_traces(self, dataset: object, sample: Batch) -> bool:
        """Returns whether a dataset is seen to hold any of the remembered traces.

        Args:
            dataset: If it is an `OfflineDataset`, all of its ids are compared.
            sample: Some traces of the dataset, whose ids and values are compared.
        """
        if any(np.isin(_id_hashes(ids), self.ids).any() for ids in _all_ids(dataset, sample)):
            return True
        copies = np.flatnonzero(np.isin(_value_hashes(sample), self.values))
        return len(copies) >= _FEWEST_COPIES and are_continuous(sample._decoder.rows.take(copies))


def _all_ids(dataset: object, sample: Batch) -> Iterator[np.ndarray]:
    yield _ids(sample)
    if isinstance(dataset, OfflineDataset):
        yield from overlap.ids_of(dataset._source)


def _ids(batch: Batch) -> np.ndarray:
    """Returns the ids that came from a job. Traces that were collated from a list may have none."""
    ids = np.frombuffer(batch._decoder.rows.data(columns.IDENTITY), columns.IDENTITY_FIELDS)
    return ids[ids["origin"] != 0]


def _id_hashes(ids: np.ndarray) -> np.ndarray:
    return hash_ids(ids, np.zeros(1, np.uint64)).view(np.int64)


def _value_hashes(batch: Batch) -> np.ndarray:
    return row_digests(batch._decoder.rows, (columns.LATENTS, columns.OBSERVED)).view(np.int64)


def _merged(kept: Tensor, hashes: np.ndarray) -> Tensor:
    """Returns the lowest distinct hashes among the kept ones and some new ones, ascending."""
    lowest = kept.numpy()
    hashes = np.unique(hashes[hashes < lowest[-1]] if len(lowest) == _SIZE else hashes)
    places = lowest.searchsorted(hashes)
    is_new = places == lowest.searchsorted(hashes, side="right")
    if not is_new.any():
        return kept
    return torch.from_numpy(np.insert(lowest, places[is_new], hashes[is_new])[:_SIZE].copy())
