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


class _Gathered:
    """The variables of several addresses, sorted by address. Whatever is asked of one address is
    gathered for all of them at once.

    Args:
        variables: Their numbers in the batch's `VariableIndex`.
        alike: Whether they have one form, and are small enough to be gathered before they are
            needed.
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
    """The variables at one address, from all traces of a batch that have it.

    Every tensor has one row for each of those traces.

    Attributes:
        address: The address.
    """

    __slots__ = ("_gathered", "_own", "address")

    def __init__(self, address: str, gathered: _Gathered, own: slice) -> None:
        self.address, self._gathered, self._own = address, gathered, own

    def __len__(self) -> int:
        """Returns the number of traces that have the address."""
        return self._own.stop - self._own.start

    @property
    def rows(self) -> torch.Tensor:
        """The index in the batch of each trace that has the address, ascending, [traces]."""
        return self._gathered.decoder.tensor(self._gathered.rows[self._own].copy())

    @property
    def positions(self) -> torch.Tensor:
        """How many variables of the same kind come before this one in each trace, [traces]."""
        return self._gathered.decoder.tensor(self._gathered.positions[self._own].copy())

    @property
    def values(self) -> Any:
        """The values as one tensor, [traces, ...], or as a list if they differ in shape or
        dtype."""
        gathered = self._gathered
        if not gathered.alike:
            return gathered.decoder.values(gathered.variables)
        return gathered.decoder.deliver(
            to_tensor(gathered.values[self._own].copy(), gathered.site.value[1])
        )

    @property
    def distribution(self) -> Any:
        """The distributions as one, whose batch shape begins with [traces]."""
        gathered = self._gathered
        if not gathered.alike:
            return gathered.decoder.distribution(gathered.variables)
        return gathered.decoder.restore(self.address, gathered.site, gathered.parameters[self._own])

    @property
    def mask(self) -> torch.Tensor:
        """Which entries of `distribution.log_prob(values)` count, as booleans of that shape. All
        are true, unless Pyro masked some."""
        return mask_of(self._gathered.decoder, self._gathered.variables[self._own])

    @property
    def parts(self) -> list[AddressBatch]:
        """The same variables in groups whose values and distributions stack. Most addresses have a
        single part."""
        decoder = self._gathered.decoder
        groups = decoder.by_form(self._gathered.variables[self._own])
        return [_alone(self.address, decoder, group) for group in groups]

    def __repr__(self) -> str:
        return f"<AddressBatch {self.address!r} in {len(self)} traces>"


def by_address(decoder: BatchDecoder, kind: str) -> dict[str, AddressBatch]:
    """Returns the entries of `Batch.by_address`."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    site_table, sites = decoder.rows.site_table, decoder.variables.sites
    chosen = (site_table.kinds[sites] == KINDS.index(kind)).nonzero()[0]
    chosen = chosen[site_table.visible[sites[chosen]]]
    if len(used := sites[chosen]) and (used == used[0]).all():  # As with most observations.
        site = site_table.sites[used[0]]
        only = _Gathered(decoder, chosen, not site.large and site.value != forms.JSON)
        return {site.address: AddressBatch(site.address, only, slice(0, len(chosen)))}
    chosen = chosen[np.argsort(site_table.address_ids[sites[chosen]], kind="stable")]
    found = []
    for is_alike, variables in _groups_by_form(decoder, chosen):
        starts = _starts(site_table.address_ids[sites[variables]])
        firsts = variables[starts]
        gathered = _Gathered(decoder, variables, True) if is_alike else None
        edges = [*starts.tolist(), len(variables)]
        for first, site, own in zip(
            firsts.tolist(), sites[firsts].tolist(), map(slice, edges, edges[1:])
        ):
            address = site_table.sites[site].address
            group = (
                AddressBatch(address, gathered, own)
                if gathered
                else _alone(address, decoder, variables[own])
            )
            found.append((first, group))
    return {group.address: group for _, group in sorted(found)}


def _groups_by_form(decoder: BatchDecoder, chosen: np.ndarray) -> list[tuple[bool, np.ndarray]]:
    """Splits variables by form, and says of each group whether it can be gathered at once. The
    addresses that can't all come in one group."""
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
    """Returns where each run of equal ids starts."""
    return np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))


def _alone(address: str, decoder: BatchDecoder, variables: np.ndarray) -> AddressBatch:
    return AddressBatch(address, _Gathered(decoder, variables, False), slice(0, len(variables)))
