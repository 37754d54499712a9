"""What samplers and loaders need of a dataset, whether it is stored or simulated on the fly."""

from __future__ import annotations

from typing import Generic, Protocol, TypeVar

import numpy as np
import torch

from tracestore.trace.trace import Trace


class TraceSource(Protocol):
    """Where the traces of a dataset come from."""

    @property
    def count(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """A digest of the traces and their order, by which a saved state recognizes them."""

    def structure_order(self) -> np.ndarray | None:
        """Returns the indices sorted by length and structure, or None if they are in that order
        already."""

    def expect_reads(self) -> None:
        """Tells the source that an epoch begins, so that it can start any downloads."""


S = TypeVar("S", bound=TraceSource, covariant=True)


class TraceDataset(torch.utils.data.Dataset[Trace], Generic[S]):
    """The base class of the public datasets. Samplers and loaders use its private `_source`."""

    _source: S

    def __len__(self) -> int:
        """Returns the number of traces."""
        return self._source.count
