"""What the values of a dataset are like, from one pass over it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tracestore.loading.batch.batch import decoder_of
from tracestore.loading.stored import StoredTraces
from tracestore.storage.columnar.tally import Tally
from tracestore.trace.trace import lookup_error


@dataclass(frozen=True)
class Statistics:
    """The values at one address.

    The tensors are float64 and describe the finite numbers, element by element. Where the values
    differ in shape, they are scalars that describe all elements together. They are NaN where there
    is no finite number, as for text. A complex number counts as its magnitude.

    Attributes:
        count: How many values there are. For an address, that is how many traces have it.
        nonfinite: How many of those values have a NaN or an infinity.
        std: With n - 1 in the denominator, as `torch.std` has it; zero for a single number.
    """

    count: int
    nonfinite: int
    mean: torch.Tensor
    std: torch.Tensor
    min: torch.Tensor
    max: torch.Tensor


def statistics(source: StoredTraces, keys: Sequence[str] | None) -> dict[str, Statistics]:
    site_table = source.store.site_table
    sites, wanted = {}, np.zeros(len(site_table.texts), bool)
    for key in site_table.addresses if keys is None else keys:
        if not site_table.knows(key):
            raise lookup_error(key, site_table.addresses, False)
        sites[key] = site_table.by_address.get(key) or site_table.by_name[key]
        wanted[sites[key]] = True
    tally = Tally(site_table)
    for batch in source.scan():
        variables = decoder_of(batch).variables
        tally.add(variables, np.flatnonzero(wanted[variables.sites]))
    return {key: _describe(tally, own) for key, own in sites.items()}


def _describe(tally: Tally, sites: list[int]) -> Statistics:
    figures = [np.array(np.nan) for _ in range(4)]
    if (found := tally.moments(sites)) is not None:
        std = np.sqrt(found.squares / np.maximum(found.numbers - 1, 1))
        each = (found.mean, std, found.least, found.greatest)
        figures = [np.where(found.numbers > 0, figure, np.nan) for figure in each]
    count, nonfinite = int(tally.counts[sites].sum()), int(tally.nonfinite[sites].sum())
    return Statistics(count, nonfinite, *map(torch.from_numpy, figures))
