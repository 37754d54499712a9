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
        """Stands for the traces and their order, in a saved state."""

    def structure_order(self) -> np.ndarray | None:
        """The indices by length and structure; None if they are in that order already."""

    def expect_reads(self) -> None:
        """A hint that an epoch begins."""


S = TypeVar("S", bound=TraceSource, covariant=True)


class TraceDataset(torch.utils.data.Dataset[Trace], Generic[S]):
    """The base of the public datasets, which keep their source out of their users' way."""

    _source: S

    def __len__(self) -> int:
        return self._source.count
