"""Running statistics of stored values, in memory that doesn't grow with the number of traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.columnar.unpacking import Variables
from tracestore.trace import forms
from tracestore.trace.site import Site


class Moments(NamedTuple):
    """Arrays of one shape, each item of which describes some finite numbers.

    Attributes:
        squares: The sum of their squared distances from their mean.
    """

    numbers: np.ndarray
    mean: np.ndarray
    squares: np.ndarray
    least: np.ndarray
    greatest: np.ndarray

    def pooled(self) -> Moments:
        """Those of all the numbers along the first dimension."""
        numbers = self.numbers.sum(0)
        mean = (self.mean * (self.numbers / np.maximum(numbers, 1))).sum(0)
        between = np.where(self.numbers, self.numbers * (self.mean - mean) ** 2, 0)
        least, greatest = self.least.min(0, initial=np.inf), self.greatest.max(0, initial=-np.inf)
        return Moments(numbers, mean, (self.squares + between).sum(0), least, greatest)


class Tally:
    """
    Attributes:
        counts: For each site, how many of its variables were added.
        nonfinite: How many of those have a NaN or an infinity.
    """

    def __init__(self, site_table: SiteTable) -> None:
        self._site_table = site_table
        self.counts, self.nonfinite, self._rows = np.zeros((3, len(site_table.texts)), np.int64)
        self._forms: dict[int, Moments] = {}

    @np.errstate(all="ignore")
    def add(self, variables: Variables, chosen: np.ndarray) -> None:
        """Counts some variables, with a few array operations for each form among them."""
        chosen = chosen[np.argsort(variables.sites[chosen], kind="stable")]
        np.add.at(self.counts, variables.sites[chosen], 1)
        form_ids = self._site_table.form_ids[variables.sites[chosen]]
        for form_id in np.unique(form_ids).tolist():
            group = chosen[form_ids == form_id]
            site = variables.site(group[0])
            if site.value != forms.JSON:
                values = as_floats(variables.values(group, site), site)
                self._add(form_id, variables.sites[group], values)

    @np.errstate(all="ignore")
    def moments(self, sites: Sequence[int]) -> Moments | None:
        """For each element if the sites agree in shape, and otherwise for all elements together.
        None if no number of theirs was added."""
        parts = [
            [array[self._rows[site]] for array in self._forms[form_id]]
            for site in sites
            if self.counts[site] and (form_id := self._site_table.form_ids[site]) in self._forms
        ]
        if len(parts) < 2:
            return Moments(*parts[0]) if parts else None
        if len({part[0].shape for part in parts}) == 1:
            return Moments(*map(np.stack, zip(*parts))).pooled()
        return Moments(*(np.concatenate(arrays, axis=None) for arrays in zip(*parts))).pooled()

    def _add(self, form_id: int, sites: np.ndarray, values: np.ndarray) -> None:
        if form_id not in self._forms:
            own = np.flatnonzero(self._site_table.form_ids == form_id)
            self._rows[own] = np.arange(len(own))
            shape = len(own), *values.shape[1:]
            empty = (np.full(shape, start) for start in (0.0, 0.0, 0.0, np.inf, -np.inf))
            self._forms[form_id] = Moments(*empty)
        finite = np.isfinite(values)
        np.add.at(self.nonfinite, sites[~finite.reshape(len(sites), -1).all(1)], 1)
        present, starts = np.unique(sites, return_index=True)
        totals, rows = self._forms[form_id], self._rows[present]
        added = _moments(values, finite, starts)
        both = Moments(*(np.stack([old[rows], new]) for old, new in zip(totals, added)))
        for total, pooled in zip(totals, both.pooled()):
            total[rows] = pooled


def as_floats(rows: np.ndarray, site: Site) -> np.ndarray:
    """A [variables, bytes] matrix as float64 values. A complex number counts as its magnitude."""
    _, dtype, shape = site.value
    numbers = np.frombuffer(rows, forms.CARRIERS[dtype])
    if dtype == "bfloat16":
        numbers = np.frombuffer(forms.as_float32(numbers.tobytes(), dtype), np.float32)
    with np.errstate(all="ignore"):
        numbers = np.abs(numbers) if numbers.dtype.kind == "c" else numbers
        return numbers.astype(np.float64).reshape(len(rows), *shape)


def _moments(values: np.ndarray, finite: np.ndarray, starts: np.ndarray) -> Moments:
    """Those of each stretch of rows."""

    def reduced(operation: np.ufunc, array: np.ndarray, neutral: float) -> np.ndarray:
        array = array if whole else np.where(finite, array, neutral)
        if len(starts) == 1:  # Many times quicker than reduceat on wide values.
            return operation.reduce(array, keepdims=True, dtype=np.float64)
        return operation.reduceat(array, starts, dtype=np.float64)

    whole = finite.all()
    numbers = reduced(np.add, finite, 0)
    mean = reduced(np.add, values, 0) / np.maximum(numbers, 1)
    centres = mean if len(starts) == 1 else np.repeat(mean, np.diff(starts, append=len(values)), 0)
    return Moments(
        numbers,
        mean,
        reduced(np.add, (values - centres) ** 2, 0),
        reduced(np.minimum, values, np.inf),
        reduced(np.maximum, values, -np.inf),
    )
