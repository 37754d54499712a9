"""Computes the statistics of each address in one pass over a dataset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tracestore.loading.stored import StoredTraces
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.columnar.tally import Tally
from tracestore.trace import forms
from tracestore.trace.trace import lookup_error


@dataclass(frozen=True)
class Statistics:
    """The statistics of the values at one address.

    The tensors are float64 and describe the finite numbers, element by element, so they have the
    shape of one value. Where the values differ in shape, they are scalars that describe all
    elements together. They are NaN where there is no finite number, as for text. A complex number
    counts as its magnitude.

    Attributes:
        count: How many values there are. For an address, that is how many traces have it.
        nonfinite: How many of the values have a NaN or an infinity.
        mean, min, max: The mean, the smallest number and the largest number.
        std: The standard deviation, with n - 1 in the denominator as in `torch.std`. It is zero for
            a single number.
    """

    count: int
    nonfinite: int
    mean: torch.Tensor
    std: torch.Tensor
    min: torch.Tensor
    max: torch.Tensor


def statistics(source: StoredTraces, keys: Sequence[str] | None) -> dict[str, Statistics]:
    """Returns the statistics at some addresses or names, or at all addresses if `keys` is None."""
    site_table, sites = source.store.site_table, {}
    for key in site_table.addresses if keys is None else keys:
        if not site_table.knows(key):
            raise lookup_error(key, site_table.addresses, False)
        sites[key] = site_table.by_address.get(key) or site_table.by_name[key]
    tally = _tally(source, sites)
    # A part of a dataset may have only one of the shapes, and then needs a second pass.
    narrowed = {}
    for key, own in sites.items():
        if _count_shapes(site_table, own) > 1:
            present = [site for site in own if tally.counts[site]]
            if _count_shapes(site_table, present) == 1:
                narrowed[key] = present
    again = _tally(source, narrowed) if narrowed else tally
    return {key: _describe(again if key in narrowed else tally, own) for key, own in sites.items()}


def _count_shapes(site_table: SiteTable, sites: Iterable[int]) -> int:
    values = (site_table.sites[site].value for site in sites)
    return len({value[2] for value in values if value != forms.JSON})


def _tally(source: StoredTraces, sites: Mapping[str, list[int]]) -> Tally:
    """Scans the values at some sites. A key whose sites have one shape is tallied by element."""
    site_table = source.store.site_table
    wanted, by_element = np.zeros((2, len(site_table.texts)), bool)
    for own in sites.values():
        wanted[own] = True
        by_element[own] |= _count_shapes(site_table, own) == 1
    tally = Tally(site_table, by_element)
    for batch in source.scan():
        variables = batch._decoder.variables
        tally.add(variables, np.flatnonzero(wanted[variables.sites]))
    return tally


def _describe(tally: Tally, sites: list[int]) -> Statistics:
    figures = [np.array(np.nan) for _ in range(4)]
    if (found := tally.moments(sites)) is not None:
        std = np.sqrt(found.squares / np.maximum(found.numbers - 1, 1))
        each = (found.mean, std, found.least, found.greatest)
        figures = [np.where(found.numbers > 0, figure, np.nan) for figure in each]
    count, nonfinite = int(tally.counts[sites].sum()), int(tally.nonfinite[sites].sum())
    return Statistics(count, nonfinite, *map(torch.from_numpy, figures))
