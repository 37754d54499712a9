"""Compares the observations that two calls of a map's function gave the same traces."""

from __future__ import annotations

import numpy as np
import torch

from tracestore.loading.batch.decoder import BatchDecoder
from tracestore.storage.columnar.rows import Rows

#: The rows that have an observation and their values, by the observation's address and site.
Observations = dict[tuple[str, bytes], tuple[np.ndarray, torch.Tensor]]

#: Another machine or size of batch may change a value by this share of the spread of the values.
ROUNDING = 1e-3
_EPSILONS = 16


def observations_of(rows: Rows) -> Observations:
    """Returns all the observations of some traces."""
    decoder, found = BatchDecoder(rows), {}
    variables = decoder.variables
    for number in np.unique(variables.sites[rows.site_table.observed[variables.sites]]).tolist():
        site, own = rows.site_table.site(number), variables.find([number], 0, rows.count)
        found[site.address, site.text] = variables.owners[own], decoder.values(own)
    return found


def differences(first: Observations, second: Observations, tolerance: float) -> set[str]:
    """Returns the addresses at which the observations of the same traces differ.

    Args:
        tolerance: The share of the values' spread by which they may differ, beyond rounding.
    """
    changed = {address for address, _ in first.keys() ^ second.keys()}
    for key in first.keys() & second.keys():
        (rows, values), (other_rows, others) = first[key], second[key]
        if not (np.array_equal(rows, other_rows) and _are_close(values, others, tolerance)):
            changed.add(key[0])
    return changed


def _are_close(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> bool:
    if not (first.is_floating_point() or first.is_complex()):
        return torch.equal(first, second)
    finite, epsilon = first[first.isfinite()].abs().double(), torch.finfo(first.dtype).eps
    if not len(finite):
        return bool(torch.isclose(first, second, equal_nan=True).all())
    allowed = tolerance * finite.std(correction=0) + _EPSILONS * epsilon * finite.max()
    return bool(torch.isclose(first, second, rtol=0, atol=float(allowed), equal_nan=True).all())
