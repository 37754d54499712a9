"""The view of a batch that gathers each address from all the traces, whatever their structure."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tracestore.lazy import cached_property
from tracestore.loading.contents import Contents
from tracestore.trace.site import KINDS
from tracestore.trace.tensors import to_tensor, view_rows


class _Pool:
    """Variables, address after address. What is asked of one address is gathered for all at once.

    Args:
        alike: They have one form, and are small enough to be gathered unasked.
    """

    def __init__(self, contents: Contents, variables: np.ndarray, alike: bool) -> None:
        self.contents, self.variables, self.alike = contents, variables, alike
        self.site = contents.variables.site(variables[0])

    @cached_property
    def rows(self) -> np.ndarray:
        return self.contents.variables.owners[self.variables]

    @cached_property
    def positions(self) -> np.ndarray:
        return self.contents.variables.positions[self.variables]

    @cached_property
    def values(self) -> np.ndarray:
        return view_rows(self.site.value, self.contents.variables.values(self.variables, self.site))

    @cached_property
    def parameters(self) -> np.ndarray:
        return self.contents.variables.distributions(self.variables, self.site)


class AddressBatch:
    """One address, in those traces of a batch that have it."""

    __slots__ = ("_own", "_pool", "address")

    def __init__(self, address: str, pool: _Pool, own: slice) -> None:
        self.address, self._pool, self._own = address, pool, own

    def __len__(self) -> int:
        return self._own.stop - self._own.start

    @property
    def rows(self) -> torch.Tensor:
        """Where those traces are in the batch, ascending."""
        return self._pool.contents.tensor(self._pool.rows[self._own].copy())

    @property
    def positions(self) -> torch.Tensor:
        """For each, how many variables of the same kind come before this one."""
        return self._pool.contents.tensor(self._pool.positions[self._own].copy())

    @property
    def values(self) -> Any:
        """One tensor, or a list if the values differ in shape or dtype."""
        pool = self._pool
        if not pool.alike:
            return pool.contents.values(pool.variables)
        return pool.contents.deliver(to_tensor(pool.values[self._own].copy(), pool.site.value[1]))

    @property
    def distribution(self) -> Any:
        """The distributions, as one with a leading batch dimension."""
        pool = self._pool
        if not pool.alike:
            return pool.contents.distribution(pool.variables)
        return pool.contents.restore(self.address, pool.site, pool.parameters[self._own])

    @property
    def parts(self) -> list[AddressBatch]:
        """Split so that values and distributions stack. Most addresses have a single part."""
        contents = self._pool.contents
        groups = contents.by_form(self._pool.variables[self._own])
        return [_alone(self.address, contents, group) for group in groups]

    def __repr__(self) -> str:
        return f"<AddressBatch {self.address!r} in {len(self)} traces>"


def by_address(contents: Contents, kind: str) -> dict[str, AddressBatch]:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    catalog, sites = contents.rows.catalog, contents.variables.sites
    chosen = np.flatnonzero((catalog.kinds[sites] == KINDS.index(kind)) & catalog.visible[sites])
    chosen = chosen[np.argsort(catalog.address_ids[sites[chosen]], kind="stable")]
    found = []
    for pooled, variables in _pools(contents, chosen):
        starts = _starts(catalog.address_ids[sites[variables]])
        firsts = variables[starts]
        pool = _Pool(contents, variables, True) if pooled else None
        edges = [*starts.tolist(), len(variables)]
        for first, site, own in zip(
            firsts.tolist(), sites[firsts].tolist(), map(slice, edges, edges[1:])
        ):
            address = catalog.sites[site].address
            group = (
                AddressBatch(address, pool, own)
                if pool
                else _alone(address, contents, variables[own])
            )
            found.append((first, group))
    return {group.address: group for _, group in sorted(found)}


def _pools(contents: Contents, chosen: np.ndarray) -> list[tuple[bool, np.ndarray]]:
    """Splits variables by form. Addresses that can't be pooled come together, marked False."""
    if not len(chosen):
        return []
    catalog, sites = contents.rows.catalog, contents.variables.sites[chosen]
    labels = np.where(catalog.large[sites] | catalog.textual[sites], -1, catalog.form_ids[sites])
    starts = _starts(catalog.address_ids[sites])
    mixed = np.minimum.reduceat(labels, starts) != np.maximum.reduceat(labels, starts)
    labels[np.repeat(mixed, np.diff(starts, append=len(labels)))] = -1
    return [(label >= 0, chosen[labels == label]) for label in np.unique(labels).tolist()]


def _starts(ids: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))


def _alone(address: str, contents: Contents, variables: np.ndarray) -> AddressBatch:
    return AddressBatch(address, _Pool(contents, variables, False), slice(0, len(variables)))
