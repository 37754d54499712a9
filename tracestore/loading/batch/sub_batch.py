"""The traces of a batch that share one structure."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tracestore.loading.batch.grouping import Grouping
from tracestore.loading.batch.masks import mask_of
from tracestore.trace.site import CONTROLLED

_FLOAT32 = torch.float32


class SubBatch:
    """The traces of a batch that have the same controlled choices, and observations of the same
    shapes. Get them from `Batch.sub_batches`; the constructor's arguments are internal."""

    __slots__ = ("_grouping", "_number")

    def __init__(self, grouping: Grouping, number: int) -> None:
        self._grouping = grouping
        self._number = number

    def __len__(self) -> int:
        """Returns the number of traces."""
        return self._grouping.counts[self._number]

    def __getitem__(self, key: str) -> Any:
        """Returns the values at an address or a unique name, [traces, ...]. Tags that don't stack
        come as a list."""
        tensors = self._grouping.waiting.get(key)
        if tensors is None or (tensor := tensors[self._number]) is None:
            return self._grouping.values(key, self._number)
        tensors[self._number] = None
        return tensor

    def __contains__(self, key: str) -> bool:
        """Returns whether every trace has this address or name."""
        return len(self._grouping.decoder.matches(key, *self._span)) == len(self)

    @property
    def addresses(self) -> tuple[str, ...]:
        """The addresses of the controlled choices, in execution order."""
        rows, first = self._grouping.decoder.rows, self._span[0]
        ids = rows.site_ids_of(first)
        sites = map(rows.site_table.sites.__getitem__, ids)
        return tuple([site.address for site in sites if site.kind == CONTROLLED])

    @property
    def structure_hash(self) -> str:
        """The hash of the structure that these traces share, in hexadecimal."""
        return self._grouping.decoder.rows.structures()["hash"][self._span[0]].tobytes().hex()

    @property
    def rows(self) -> torch.Tensor:
        """The index in the batch of each of these traces, [traces]."""
        order, rows = self._grouping.order, np.arange(*self._span)
        return self._grouping.decoder.tensor(rows if order is None else order[rows])

    @property
    def log_importance_weights(self) -> torch.Tensor:
        """The log importance weight of each trace, [traces]."""
        return self._grouping.decoder.weights(*self._span)

    def distribution(self, address: str) -> Any:
        """Returns the traces' distributions at an `address` as one distribution, whose batch shape
        begins with [traces]."""
        decoder = self._grouping.decoder
        return decoder.distribution(decoder.find(address, *self._span))

    def mask(self, address: str) -> torch.Tensor:
        """Returns which entries of the `log_prob` at an `address` count, as booleans of its shape.
        All are true, unless Pyro masked some."""
        decoder = self._grouping.decoder
        return mask_of(decoder, decoder.find(address, *self._span))

    def latents(self, dtype: torch.dtype = _FLOAT32) -> torch.Tensor:
        """Returns all controlled values as one [traces, width] matrix of `dtype`.

        The columns are in execution order, and a complex number takes two.
        """
        if dtype is not _FLOAT32:
            return self._exact_latents(dtype)
        tensors = self._grouping.waiting.get(None)
        if tensors is None or (tensor := tensors[self._number]) is None:
            return self._grouping.latents(self._number)
        tensors[self._number] = None
        return tensor

    @property
    def _span(self) -> list[int]:
        return self._grouping.edges[self._number : self._number + 2]

    def _exact_latents(self, dtype: torch.dtype) -> torch.Tensor:
        """Builds the latents from each choice's own dtype, so that none is rounded to float32."""
        parts = [self.latents()[:, :0].to(dtype)]
        for address in self.addresses:
            values = self[address]
            values = torch.view_as_real(values) if values.is_complex() else values
            parts.append(values.reshape(len(self), values[0].numel()).to(dtype))
        return torch.cat(parts, dim=1)

    def __repr__(self) -> str:
        return (
            f"<SubBatch of {len(self)} traces, {len(self.addresses)} controlled, "
            f"structure {self.structure_hash[:8]}>"
        )
