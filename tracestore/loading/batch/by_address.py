"""The view of a batch that gathers each address from all the traces, whatever their structure."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tracestore.lazy import cached_property
from tracestore.loading.batch.decoder import BatchDecoder
from tracestore.loading.batch.masks import mask_of
from tracestore.trace import forms
from tracestore.trace.site import KINDS
from tracestore.trace.tensors import to_tensor, view_rows


class _Pool:
    """Variables, address after address. What is asked of one address is gathered for all at once.

    Args:
        alike: They have one form, and are small enough to be gathered unasked.
    """

    def __init__(self, decoder: BatchDecoder, variables: np.ndarray, alike: bool) -> None:
        self.decoder, self.variables, self.alike = decoder, variables, alike
        self.site = decoder.variables.site(variables[0])

    @cached_property
    def rows(self) -> np.ndarray:
        return self.decoder.variables.owners[self.variables]

    @cached_property
    def positions(self) -> np.ndarray:
        return self.decoder.variables.positions[self.variables]

    @cached_property
    def values(self) -> np.ndarray:
        return view_rows(self.site.value, self.decoder.variables.values(self.variables, self.site))

    @cached_property
    def parameters(self) -> np.ndarray:
        return self.decoder.variables.distributions(self.variables, self.site)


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
        return self._pool.decoder.tensor(self._pool.rows[self._own].copy())

    @property
    def positions(self) -> torch.Tensor:
        """How many variables of the same kind come before this one in its trace, [variables]."""
        return self._pool.decoder.tensor(self._pool.positions[self._own].copy())

    @property
    def values(self) -> Any:
        """One tensor, or a list if the values differ in shape or dtype."""
        pool = self._pool
        if not pool.alike:
            return pool.decoder.values(pool.variables)
        return pool.decoder.deliver(to_tensor(pool.values[self._own].copy(), pool.site.value[1]))

    @property
    def distribution(self) -> Any:
        """The distributions, as one with a leading batch dimension."""
        pool = self._pool
        if not pool.alike:
            return pool.decoder.distribution(pool.variables)
        return pool.decoder.restore(self.address, pool.site, pool.parameters[self._own])

    @property
    def mask(self) -> torch.Tensor:
        """Which entries of `distribution.log_prob(values)` count: all, unless Pyro masked some."""
        return mask_of(self._pool.decoder, self._pool.variables[self._own])

    @property
    def parts(self) -> list[AddressBatch]:
        """Split so that values and distributions stack. Most addresses have a single part."""
        decoder = self._pool.decoder
        groups = decoder.by_form(self._pool.variables[self._own])
        return [_alone(self.address, decoder, group) for group in groups]

    def __repr__(self) -> str:
        return f"<AddressBatch {self.address!r} in {len(self)} traces>"


def by_address(decoder: BatchDecoder, kind: str) -> dict[str, AddressBatch]:
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    site_table, sites = decoder.rows.site_table, decoder.variables.sites
    chosen = (site_table.kinds[sites] == KINDS.index(kind)).nonzero()[0]
    chosen = chosen[site_table.visible[sites[chosen]]]
    if len(used := sites[chosen]) and (used == used[0]).all():  # As with most observations.
        site = site_table.sites[used[0]]
        only = _Pool(decoder, chosen, not site.large and site.value != forms.JSON)
        return {site.address: AddressBatch(site.address, only, slice(0, len(chosen)))}
    chosen = chosen[np.argsort(site_table.address_ids[sites[chosen]], kind="stable")]
    found = []
    for pooled, variables in _pools(decoder, chosen):
        starts = _starts(site_table.address_ids[sites[variables]])
        firsts = variables[starts]
        pool = _Pool(decoder, variables, True) if pooled else None
        edges = [*starts.tolist(), len(variables)]
        for first, site, own in zip(
            firsts.tolist(), sites[firsts].tolist(), map(slice, edges, edges[1:])
        ):
            address = site_table.sites[site].address
            group = (
                AddressBatch(address, pool, own)
                if pool
                else _alone(address, decoder, variables[own])
            )
            found.append((first, group))
    return {group.address: group for _, group in sorted(found)}


def _pools(decoder: BatchDecoder, chosen: np.ndarray) -> list[tuple[bool, np.ndarray]]:
    """Splits variables by form. Addresses that can't be pooled come together, marked False."""
    if not len(chosen):
        return []
    site_table, sites = decoder.rows.site_table, decoder.variables.sites[chosen]
    labels = np.where(
        site_table.large[sites] | site_table.textual[sites], -1, site_table.form_ids[sites]
    )
    starts = _starts(site_table.address_ids[sites])
    mixed = np.minimum.reduceat(labels, starts) != np.maximum.reduceat(labels, starts)
    labels[np.repeat(mixed, np.diff(starts, append=len(labels)))] = -1
    return [(label >= 0, chosen[labels == label]) for label in np.unique(labels).tolist()]


def _starts(ids: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))


def _alone(address: str, decoder: BatchDecoder, variables: np.ndarray) -> AddressBatch:
    return AddressBatch(address, _Pool(decoder, variables, False), slice(0, len(variables)))
