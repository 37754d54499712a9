"""The view of a batch that gathers each address from all the traces, whatever their structure."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tracestore.loading.contents import Contents
from tracestore.trace.site import KINDS


class AddressBatch:
    """One address, in those traces of a batch that have it."""

    __slots__ = ("_contents", "_variables", "address")

    def __init__(self, address: str, contents: Contents, variables: np.ndarray) -> None:
        self.address, self._contents, self._variables = address, contents, variables

    def __len__(self) -> int:
        return len(self._variables)

    @property
    def rows(self) -> torch.Tensor:
        """Where those traces are in the batch, ascending."""
        return self._contents.tensor(self._contents.variables.owners[self._variables])

    @property
    def positions(self) -> torch.Tensor:
        """For each, how many variables of the same kind come before this one."""
        return self._contents.tensor(self._contents.variables.positions[self._variables])

    @property
    def values(self) -> Any:
        """One tensor, or a list if the values differ in shape or dtype."""
        return self._contents.values(self._variables)

    @property
    def distribution(self) -> Any:
        """The distributions, as one with a leading batch dimension."""
        return self._contents.distribution(self._variables)

    @property
    def parts(self) -> list[AddressBatch]:
        """Split so that values and distributions stack. Most addresses have a single part."""
        groups = self._contents.by_form(self._variables)
        return [AddressBatch(self.address, self._contents, group) for group in groups]

    def __repr__(self) -> str:
        return f"<AddressBatch {self.address!r} in {len(self)} traces>"


def by_address(contents: Contents, kind: str) -> dict[str, AddressBatch]:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    variables, catalog = contents.variables, contents.rows.catalog
    sites = variables.sites
    chosen = np.flatnonzero((catalog.kinds[sites] == KINDS.index(kind)) & catalog.visible[sites])
    ids = catalog.address_ids[sites[chosen]]
    order = np.argsort(ids, kind="stable")
    chosen = chosen[order]
    starts = np.flatnonzero(np.diff(ids[order], prepend=-1))
    edges, firsts = [*starts.tolist(), len(chosen)], chosen[starts]
    result = {}
    for at in np.argsort(firsts).tolist():
        address = variables.site(firsts[at]).address
        result[address] = AddressBatch(address, contents, chosen[edges[at] : edges[at + 1]])
    return result
