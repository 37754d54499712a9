"""Which elements of a batch's values count: Pyro's masks, and padding."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tracestore.errors import NotStackableError, UnknownFamilyError
from tracestore.loading.batch.decoder import BatchDecoder
from tracestore.storage.columnar import columns
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.trace import forms
from tracestore.trace.tensors import stack_rows, to_tensor, view_rows


def mask_of(decoder: BatchDecoder, chosen: np.ndarray) -> torch.Tensor:
    """Returns the mask of some variables of one shape, in the shape of their log-probabilities."""
    variables, site_table = decoder.variables, decoder.rows.site_table
    shapes = {variables.site(group[0]).value[2:] for group in decoder.by_form(chosen)}
    if len(shapes) > 1 or shapes == {()}:
        address = variables.site(chosen[0]).address
        raise NotStackableError(f"the values of {address!r} aren't arrays of one shape")
    shape = _scored_shape(decoder, chosen[:1])
    mask = np.ones((len(chosen), *shape), bool)
    if (known := site_table.memo.get("masks")) is None:  # A loader's thread may clear the memo.
        known = site_table.memo["masks"] = _number_masks(site_table)
    layouts, numbers = known
    numbers = numbers[variables.sites[chosen]]
    for number in np.unique(numbers[numbers >= 0]).tolist():
        (form, skip), own = layouts[number], numbers == number
        if form[0] == "constant":
            mask[own] = json.loads(form[1])
        else:
            data = variables.gather(columns.EXTRAS, chosen[own], skip, forms.size(form))
            sides = (1,) * len(shape) + form[2]  # A mask broadcasts from the right.
            mask[own] = view_rows(form, data).reshape(len(data), *sides[len(form[2]) :])
    return decoder.tensor(mask)


def padded(decoder: BatchDecoder, key: str, fill: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the values and the mask of `Batch.padded`."""
    variables, count = decoder.variables, decoder.rows.count
    found = decoder.matches(key, 0, count)
    groups = decoder.by_form(found if len(found) else decoder.find(key, 0, count))
    sites = [variables.site(group[0]) for group in groups]
    if any(site.value == forms.JSON for site in sites):
        raise NotStackableError(f"{key!r} holds text, which can't be padded")
    if len(kinds := {(site.value[1], len(site.value[2])) for site in sites}) > 1:
        shown = " and ".join(f"{dtype} of {rank} dimensions" for dtype, rank in sorted(kinds))
        raise NotStackableError(f"{key!r} can't be padded, since it differs: {shown}")
    shape = [count, *map(max, zip(*(site.value[2] for site in sites)))]
    values = to_tensor(np.empty(shape, forms.CARRIERS[sites[0].value[1]]), sites[0].value[1])
    values.fill_(fill)
    mask = np.zeros(shape, bool)
    for group, site in zip(groups, sites):
        rows, sides = variables.owners[group], tuple(map(slice, site.value[2]))
        mask[(rows, *sides)] = True
        own = stack_rows(site.value, variables.values(group, site))
        place: Any = torch.from_numpy(rows), *sides
        values[place] = own
    return decoder.deliver(values), decoder.tensor(mask)


def _scored_shape(decoder: BatchDecoder, first: np.ndarray) -> tuple[int, ...]:
    """Returns the shape of a value without the dimensions of one event."""
    site = decoder.variables.site(first[0])
    settings = dict(site.notes).get("pyro")
    event_dim = json.loads(settings[1]).get("event_dim", 0) if settings else 0
    if site.distribution is not None and not event_dim:
        with suppress(UnknownFamilyError):
            event_dim = len(getattr(decoder.distribution(first), "event_shape", ()))
    return site.value[2][: len(site.value[2]) - event_dim]


def _number_masks(site_table: SiteTable) -> tuple[list[tuple[forms.Form, int]], np.ndarray]:
    """Returns the distinct forms of masks, each with its offset in EXTRAS, and for each site the
    number of its form, or -1 if it has no mask."""
    layouts: dict[tuple[forms.Form, int], int] = {}
    numbers = np.full(len(site_table.sites), -1)
    for number, site in enumerate(site_table.sites):
        skip = int(site_table.extras_sizes[number]) - site.notes_size
        for name, form in site.notes:
            if name == "mask":
                numbers[number] = layouts.setdefault((form, skip), len(layouts))
            skip += forms.size(form)
    return list(layouts), numbers
