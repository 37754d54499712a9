"""The view of a batch that gathers like choices from all the traces, whatever their addresses."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tracestore.loading.batch.decoder import BatchDecoder
from tracestore.loading.batch.masks import mask_of
from tracestore.loading.batch.numbering import Addresses, address_ids, no_addresses_error
from tracestore.trace import forms
from tracestore.trace.site import CONTROLLED, OBSERVED
from tracestore.trace.tensors import stack_rows

#: Up to so many, a pass for each form is quicker than sorting the choices.
_FEW_FORMS = 8


class FamilyBatch:
    """The choices or the observations of a batch that have one family, dtype and shape.

    Every tensor has one row for each choice, trace after trace and in execution order.
    """

    __slots__ = ("_chosen", "_decoder", "_ids", "_site")

    def __init__(self, decoder: BatchDecoder, chosen: np.ndarray, ids: np.ndarray | None) -> None:
        self._decoder, self._chosen, self._ids = decoder, chosen, ids
        self._site = decoder.variables.site(chosen[0])

    def __len__(self) -> int:
        """Returns the number of choices."""
        return len(self._chosen)

    @property
    def family(self) -> str | None:
        """The name of the distribution's class, or None if no distribution is stored."""
        return self._site.distribution[1] if self._site.distribution else None

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the distribution's tensors for one choice, such as {"probs": (3,)}."""
        parts = forms.walk(self._site.distribution)
        return {path: form[2] for path, form in parts if form[0] in forms.ARRAYS}

    @property
    def rows(self) -> torch.Tensor:
        """The index in the batch of the trace that made each choice, [choices]."""
        return self._decoder.tensor(self._decoder.variables.owners[self._chosen])

    @property
    def positions(self) -> torch.Tensor:
        """How many variables of the same kind come before each choice in its trace, [choices]."""
        return self._decoder.tensor(self._decoder.variables.positions[self._chosen])

    @property
    def order(self) -> torch.Tensor:
        """Each choice's index among all variables of the batch, trace after trace, [choices]. It
        tells which observations a trace made before a choice."""
        return self._decoder.tensor(self._chosen.copy())

    @property
    def address_ids(self) -> torch.Tensor:
        """The index of each choice's address among the addresses given to `by_family`,
        [choices]."""
        if self._ids is None:
            raise no_addresses_error()
        return self._decoder.tensor(self._ids.copy())

    @property
    def values(self) -> torch.Tensor:
        """The value of each choice, [choices, ...]."""
        rows = self._decoder.variables.values(self._chosen, self._site)
        return self._decoder.deliver(stack_rows(self._site.value, rows))

    @property
    def distribution(self) -> Any:
        """The choices' distributions as one, whose batch shape begins with [choices]."""
        parameters = self._decoder.variables.distributions(self._chosen, self._site)
        return self._decoder.restore(self._site.address, self._site, parameters)

    @property
    def mask(self) -> torch.Tensor:
        """Which entries of `distribution.log_prob(values)` count, as booleans of that shape. All
        are true, unless Pyro masked some."""
        return mask_of(self._decoder, self._chosen)

    def __repr__(self) -> str:
        _, dtype, shape = self._site.value
        return f"<FamilyBatch of {len(self)} {self.family} choices, {dtype}{list(shape)}>"


def by_family(decoder: BatchDecoder, addresses: Addresses | None, kind: str) -> list[FamilyBatch]:
    """Returns the groups of `Batch.by_family`, in order of first occurrence."""
    if kind not in (CONTROLLED, OBSERVED):
        raise ValueError(f"kind must be {CONTROLLED!r} or {OBSERVED!r}, not {kind!r}")
    site_table, sites = decoder.rows.site_table, decoder.variables.sites
    wanted = site_table.controlled if kind == CONTROLLED else site_table.observed
    chosen = wanted.take(sites).nonzero()[0]
    sites = sites.take(chosen)
    ids = None if addresses is None else address_ids(site_table, addresses, sites)
    labels = site_table.form_ids.take(sites)
    forms_used = np.bincount(labels).nonzero()[0].tolist()
    if len(forms_used) <= _FEW_FORMS:
        groups = [(labels == form).nonzero()[0] for form in forms_used]
    else:
        order = np.argsort(labels, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    groups.sort(key=lambda group: group[0])
    return [FamilyBatch(decoder, chosen[own], ids if ids is None else ids[own]) for own in groups]
