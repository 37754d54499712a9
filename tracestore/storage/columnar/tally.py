"""Running statistics of stored values, in memory that doesn't grow with the number of traces."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.columnar.unpacking import VariableIndex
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
        """Returns the moments of all the numbers along the first dimension together."""
        numbers = self.numbers.sum(0)
        mean = (self.mean * (self.numbers / np.maximum(numbers, 1))).sum(0)
        between = np.where(self.numbers, self.numbers * (self.mean - mean) ** 2, 0)
        least, greatest = self.least.min(0, initial=np.inf), self.greatest.max(0, initial=-np.inf)
        return Moments(numbers, mean, (self.squares + between).sum(0), least, greatest)


class Tally:
    """The moments of each site's values.

    Args:
        by_element: A mask of the sites whose elements are described one by one. That takes ten
            times the memory of a value for each site, and every length of a value is a site.

    Attributes:
        counts: For each site, how many of its variables were added.
        nonfinite: How many of those have a NaN or an infinity.
    """

    def __init__(self, site_table: SiteTable, by_element: np.ndarray | None = None) -> None:
        self._site_table, count = site_table, len(site_table.texts)
        self._by_element = np.zeros(count, bool) if by_element is None else by_element
        self.counts, self.nonfinite, self._rows = np.zeros((3, count), np.int64)
        self._is_numeric = np.zeros(count, bool)
        self._whole, self._forms = _no_moments((count,)), dict[int, Moments]()

    @np.errstate(all="ignore")
    def add(self, variables: VariableIndex, chosen: np.ndarray) -> None:
        """Counts some variables, with a few array operations for each form among them."""
        sites = variables.sites[chosen]
        np.add.at(self.counts, sites, 1)
        labels = 2 * self._site_table.form_ids[sites].astype(np.int64) + self._by_element[sites]
        order = np.lexsort([sites, labels])
        for group in np.split(chosen[order], np.flatnonzero(np.diff(labels[order])) + 1):
            if len(group) and (site := variables.site(group[0])).value != forms.JSON:
                self._add(variables.sites[group], as_floats(variables.values(group, site), site))

    @np.errstate(all="ignore")
    def moments(self, sites: Sequence[int]) -> Moments | None:
        """Returns the moments of some sites together, or None if no number of theirs was added.

        They are of each element if the sites are all `by_element` and agree in shape.
        """
        parts = [self._of_site(site) for site in sites if self._is_numeric[site]]
        if len(parts) < 2:
            return Moments(*parts[0]) if parts else None
        if len({part[0].shape for part in parts}) == 1:
            return Moments(*map(np.stack, zip(*parts))).pooled()
        return Moments(*(np.concatenate(arrays, axis=None) for arrays in zip(*parts))).pooled()

    def _of_site(self, site: int) -> list[np.ndarray]:
        if not self._by_element[site]:
            return [array[site] for array in self._whole]
        return [array[self._rows[site]] for array in self._forms[self._site_table.form_ids[site]]]

    def _add(self, sites: np.ndarray, values: np.ndarray) -> None:
        """Adds the values of some sites of one form, which are in ascending order."""
        finite = np.isfinite(values)
        np.add.at(self.nonfinite, sites[~finite.reshape(len(sites), -1).all(1)], 1)
        present, starts = np.unique(sites, return_index=True)
        self._is_numeric[present] = True
        if self._by_element[sites[0]]:
            totals = self._of_form(int(self._site_table.form_ids[sites[0]]), values.shape[1:])
            rows, added = self._rows[present], _moments(values, finite, starts)
        elif size := values[0].size:
            totals, rows = self._whole, present
            added = _moments(values.ravel(), finite.ravel(), starts * size)
        else:
            return
        both = Moments(*(np.stack([old[rows], new]) for old, new in zip(totals, added)))
        for total, pooled in zip(totals, both.pooled()):
            total[rows] = pooled

    def _of_form(self, form_id: int, shape: tuple[int, ...]) -> Moments:
        """Returns the moments of each element, with a row for each `by_element` site of a form."""
        if form_id not in self._forms:
            own = np.flatnonzero((self._site_table.form_ids == form_id) & self._by_element)
            self._rows[own] = np.arange(len(own))
            self._forms[form_id] = _no_moments((len(own), *shape))
        return self._forms[form_id]


def _no_moments(shape: tuple[int, ...]) -> Moments:
    return Moments(*(np.full(shape, start) for start in (0.0, 0.0, 0.0, np.inf, -np.inf)))


def as_floats(rows: np.ndarray, site: Site) -> np.ndarray:
    """Returns a [variables, bytes] matrix as float64 values, [variables, ...]. A complex number
    counts as its magnitude."""
    _, dtype, shape = site.value
    numbers = np.frombuffer(rows, forms.CARRIERS[dtype])
    if dtype == "bfloat16":
        numbers = np.frombuffer(forms.as_float32(numbers.tobytes(), dtype), np.float32)
    with np.errstate(all="ignore"):
        numbers = np.abs(numbers) if numbers.dtype.kind == "c" else numbers
        return numbers.astype(np.float64).reshape(len(rows), *shape)


def _moments(values: np.ndarray, finite: np.ndarray, starts: np.ndarray) -> Moments:
    """Returns the moments of each stretch of rows."""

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
