"""The view of a batch as flat sequences of controlled choices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from tracestore.loading.batch.decoder import KEY_BYTES, BatchDecoder
from tracestore.loading.batch.numbering import Addresses, NoAddressIds, address_ids
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.columns import boundaries


class Padded(NamedTuple):
    """The controlled choices of a batch, padded to the length of its longest trace.

    Attributes:
        values: [traces, longest trace, widest choice], zero where there is none.
        address_ids: [traces, longest trace], -1 where there is no choice.
        mask: [traces, longest trace], true where there is a choice.
    """

    values: torch.Tensor
    address_ids: torch.Tensor
    mask: torch.Tensor


class Packed(NamedTuple):
    """Every controlled choice of a batch, trace after trace.

    Attributes:
        values: The choices' values, flattened and as float32, [numbers].
        address_ids: The index of each choice's address among those given to `packed`, [choices].
        offsets: Trace i has the choices `offsets[i]` to `offsets[i + 1]`, [traces + 1].
        value_offsets: Choice j has the values `value_offsets[j]` to `value_offsets[j + 1]`,
            [choices + 1].
    """

    values: torch.Tensor
    address_ids: torch.Tensor
    offsets: torch.Tensor
    value_offsets: torch.Tensor

    def padded(self) -> Padded:
        """Returns the choices padded to the length of the longest trace, for sequence models."""
        mask, filled = _mask(self.offsets), _mask(self.value_offsets)
        choices = self.values.new_zeros(filled.shape).masked_scatter_(filled, self.values)
        values = self.values.new_zeros((*mask.shape, filled.shape[1]))
        values[mask] = choices
        if isinstance(ids := self.address_ids, torch.Tensor):
            ids = ids.new_full(mask.shape, -1).masked_scatter_(mask, ids)
        return Padded(values, ids, mask)


def pack(decoder: BatchDecoder, addresses: Addresses | None) -> Packed:
    """Returns the result of `Batch.packed`."""
    rows, site_table = decoder.rows, decoder.rows.site_table
    sites = rows.site_ids()
    sites = sites[site_table.controlled.take(sites)]
    offsets = boundaries(np.ndarray(rows.count, ">u4", decoder.structures, 0, (KEY_BYTES,)))
    if offsets[-1] != len(sites):
        raise rows.misfit(columns.SITES)
    if site_table.all_scalars:
        value_offsets = np.arange(len(sites) + 1)
    else:
        value_offsets = boundaries(site_table.widths.take(sites))
    values = rows.array(columns.LATENTS, np.float32, value_offsets[-1]).copy()
    ids: Any = NoAddressIds()
    if addresses is not None:
        ids = decoder.tensor(address_ids(site_table, addresses, sites))
    return Packed(decoder.tensor(values), ids, *map(decoder.tensor, (offsets, value_offsets)))


def _mask(offsets: torch.Tensor) -> torch.Tensor:
    """Returns a [ranges, longest range] mask with as many true entries in a row as its range has
    items."""
    sizes = offsets.diff()
    most = int(sizes.max()) if len(sizes) else 0
    return torch.arange(most, device=offsets.device) < sizes[:, None]
