"""Tells a corrected file from new runs, by comparing the two column by column.

Independent runs agree in no column. Replicates of one design agree in their parameters, and differ
in their outcomes by noise. A corrected file may have no row left as it was, but its columns are the
old ones: rounded, in other units, or with some of their values replaced.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from xxhash import xxh32_intdigest

from tracestore.storage.columnar.digests import looks_random
from tracestore.storage.columnar.rows import Rows
from tracestore.storage.columnar.tally import as_floats
from tracestore.storage.columnar.unpacking import VariableIndex
from tracestore.trace import forms
from tracestore.trace.site import CONTROLLED, Site

#: Equal traces of discrete values are no coincidence if their chance is below exp(-EVIDENCE).
EVIDENCE = 25
#: Different runs may have fewer rows than this in common, such as a few reference points.
COMMON_ROWS = 16
#: A column with fewer different values than this is discrete.
_MANY_VALUES = 8
#: A correction may move fewer rare values than this to other rows.
_FEW_EVENTS = 3
#: A sample has this many first rows, and half as many from each later doubling of the row number.
_DENSE_ROWS = 256
#: A sample has at most this many variables, and this many columns for each.
_MOST_VARIABLES, _MOST_COLUMNS = 64, 16
#: A signature covers this many rows, and only this many of a variable's columns get signatures.
_SIGNED_ROWS, _SIGNED_COLUMNS = 8, 4


class ColumnKey(NamedTuple):
    """Names a column: one element of a variable, or the sum of several if it has many."""

    address: str
    element: int
    is_latent: bool


#: Columns of float64 with a value for each of some traces, which is NaN where one has none.
Sample = dict[ColumnKey, np.ndarray]


def is_sampled(rows: np.ndarray) -> np.ndarray:
    """Says of each row number whether it belongs to a sample, whatever the length of the file."""
    return rows % (1 << np.frexp(rows // _DENSE_ROWS)[1].astype(np.int64)) == 0


def sample_of(chunks: Iterable[Rows]) -> Sample:
    """Returns the columns of some traces."""
    pieces = [(rows.count, _columns(rows)) for rows in chunks if rows.count]
    keys = dict.fromkeys(key for _, columns in pieces for key in columns)
    return {
        key: np.concatenate([own.get(key, np.full(count, np.nan)) for count, own in pieces])
        for key in list(keys)[: _MOST_VARIABLES * _MOST_COLUMNS]
    }


def signatures(head: Sample) -> set[int]:
    """Returns a number for each few rows of each continuous column, from the order of their values.

    Rounding and other units keep that order, and other runs seldom repeat it unless it is sorted.
    """
    found = set()
    for key in (key for key in head if key.element < _SIGNED_COLUMNS):
        column = head[key]
        for start in range(0, min(len(column), 2 * _SIGNED_ROWS), _SIGNED_ROWS):
            own = column[start : start + _SIGNED_ROWS]
            if not _are_whole(own) and len(np.unique(own)) > 1:
                values = tuple(f"{value:.2g}" for value in own) if _is_sorted(own) else ()
                found.add(hash((key, start, np.argsort(own, kind="stable").tobytes(), values)))
    return found


def is_copy(old: Sample, new: Sample) -> bool:
    """Says whether every new column is the old one, up to rounding or units. Not even replicates of
    one design are that alike."""
    if old.keys() != new.keys():
        return False
    pairs = _pairs(old, new).values()
    # A column that is only shifted may come from a sweep of a parameter with one seed.
    return all(_is_kept(*pair) or _scale(*pair) not in (None, 1) for pair in pairs) and any(
        _is_varied(first) and not _are_whole(first) and _is_kept(first, second)
        for first, second in pairs
    )


def is_related(old: Sample, new: Sample) -> bool:
    """Says whether two files have more in common than independent runs have."""
    pairs = _pairs(old, new)
    same_design = all(_is_kept(*pair) for key, pair in pairs.items() if key.is_latent)
    scales = []
    for key, (first, second) in pairs.items():
        # Independent runs have the same counters, clocks and cycles of settings.
        plain = _are_whole(first) or _is_sorted(first) or _singles(first).sum() < _MANY_VALUES
        informative = not plain or (key.is_latent and same_design)
        if informative and _is_varied(first) and _is_kept(first, second):
            return True
        if not plain:
            scales.append(_scale(first, second))
            if scales[-1] not in (None, 1) or _overlap(old[key], new[key]):
                return True
    # One column that is only shifted may be the next stretch of a range or a quasi-random sequence.
    if scales and None not in scales:
        return True
    varying = [pair for pair in pairs.values() if len(np.unique(pair[0])) > 1]
    return bool(varying) and all(_agree_beyond_chance(*pair) for pair in varying)


def has_other_events(old: Sample, new: Sample) -> bool:
    """Says whether a discrete column has rare values in both samples, but mostly in other rows.

    Replicates with rare events have nearly all their rows in common, as a correction has too.
    """
    for first, second in _pairs(old, new).values():
        if _are_whole(first) and not np.isnan(first + second).any():
            values, counts = np.unique(first, return_counts=True)
            before, after = (column != values[counts.argmax()] for column in (first, second))
            moved = min(np.sum(before & ~after), np.sum(after & ~before))
            if moved >= max(_FEW_EVENTS, np.sum(before & after)):
                return True
    return False


def _columns(rows: Rows) -> Sample:
    variables, found = VariableIndex(rows), Sample()
    for number in list(dict.fromkeys(variables.sites.tolist()))[:_MOST_VARIABLES]:
        own, site = np.flatnonzero(variables.sites == number), rows.site_table.sites[number]
        for element, values in enumerate(_numbers(variables, own, site).T):
            key = ColumnKey(site.address, element, site.kind == CONTROLLED)
            found.setdefault(key, np.full(rows.count, np.nan))[variables.owners[own]] = values
    return found


@np.errstate(all="ignore")
def _numbers(variables: VariableIndex, own: np.ndarray, site: Site) -> np.ndarray:
    """Returns a [variables, columns] matrix, in which a text counts as its digest."""
    if site.value == forms.JSON:
        return np.array([[xxh32_intdigest(variables.contents(each)[1])] for each in own], float)
    if not site.value_size:
        return np.empty((len(own), 0))
    values = as_floats(variables.values(own, site), site).reshape(len(own), -1)
    step = math.ceil(values.shape[1] / _MOST_COLUMNS)
    sums = np.add.reduceat(values, np.arange(0, values.shape[1], step), axis=1)
    return np.where(np.isfinite(sums), sums, np.nan)


def _pairs(old: Sample, new: Sample) -> dict[ColumnKey, tuple[np.ndarray, np.ndarray]]:
    """Returns the columns that both have, cut to the rows that both have."""
    return {
        key: (old[key][: len(new[key])], new[key][: len(old[key])]) for key in old if key in new
    }


def _is_kept(old: np.ndarray, new: np.ndarray) -> bool:
    """Says whether a column has the old values: nearly all of them up to rounding, or many exactly.

    A value that recurs in the column, such as a zero, says nothing about a continuous one.
    """
    single = _singles(old)
    if _are_whole(old) or single.sum() < _MANY_VALUES:
        return np.array_equal(old, new, equal_nan=True)
    exact = np.sum(single & (old == new) & looks_random(old))
    error = np.maximum(_rounding(old), _rounding(new))
    return exact >= max(COMMON_ROWS, single.sum() / 10) or _are_close(
        old[single], new[single], error[single]
    )


@np.errstate(all="ignore")
def _scale(old: np.ndarray, new: np.ndarray) -> float | None:
    """Returns the factor between two columns to four digits, if one is the other in other units.
    Otherwise returns None."""
    both = ~np.isnan(old + new)
    old, new = old[both], new[both]
    if not (_is_varied(old) and _is_varied(new)):
        return None
    centred = old - old.mean()
    slope = centred @ (new - new.mean()) / (centred @ centred)
    error = _rounding(new) + abs(slope) * _rounding(old)
    return float(f"{slope:.4g}") if _are_close(new.mean() + slope * centred, new, error) else None


@np.errstate(all="ignore")
def _are_close(old: np.ndarray, new: np.ndarray, error: np.ndarray) -> bool:
    """Says whether nearly all values agree within errors that are small beside their spread."""
    spread = np.subtract(*np.percentile(old, [75, 25]))
    close = abs(old - new) <= error + spread * 1e-5
    return bool(np.median(error) < spread / 25 and close.mean() >= 0.95)


@np.errstate(all="ignore")
def _rounding(column: np.ndarray) -> np.ndarray:
    """Returns how far each value may have moved when it was saved: by half of the column's last
    decimal, or of its own sixth digit."""
    error = 5e-6 * abs(column)
    for decimals in range(9):
        if np.allclose(column, column.round(decimals), rtol=2e-7, atol=0, equal_nan=True):
            return error + (0.5 / 10**decimals if decimals else 0)
    return error


def _overlap(old: np.ndarray, new: np.ndarray) -> bool:
    """Says whether a new column begins with many values of an old one, in which values don't
    recur."""
    old, first = old[~np.isnan(old)], np.unique(new[:_DENSE_ROWS])
    unique = len(np.unique(old)) >= 0.99 * len(old)
    return unique and bool(np.isin(first, old).sum() >= max(COMMON_ROWS, len(first) / 4))


def _agree_beyond_chance(old: np.ndarray, new: np.ndarray) -> bool:
    """Says whether two columns are equal in far more rows than independent ones would be."""
    count = len(old)
    first, second = np.unique([*old, *new], return_inverse=True)[1].reshape(2, count)
    chance = np.bincount(first, minlength=2 * count) @ np.bincount(second, minlength=2 * count)
    expected, found = chance / count**2, np.mean(first == second)
    if found * count < COMMON_ROWS or found - expected <= (1 - expected) / 10:
        return False
    shares = ((found, expected), (1 - found, 1 - expected))
    return count * sum(p * math.log(p / q) for p, q in shares if p) >= EVIDENCE


def _singles(column: np.ndarray) -> np.ndarray:
    """Says of each value whether it is a number that occurs only once."""
    _, numbers, counts = np.unique(column, return_inverse=True, return_counts=True)
    return (counts[numbers] == 1) & ~np.isnan(column)


def _is_varied(column: np.ndarray) -> bool:
    return len(np.unique(column)) >= _MANY_VALUES


def _are_whole(column: np.ndarray) -> bool:
    return np.array_equal(column, column.round(), equal_nan=True)


def _is_sorted(column: np.ndarray) -> bool:
    return not (column[1:] < column[:-1]).any() or not (column[1:] > column[:-1]).any()
