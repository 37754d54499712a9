"""Builds the table of addresses as JSON, for the page's script to search and draw."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tracestore.cli.report.inspection import Inspection
from tracestore.messages import printable
from tracestore.storage.columnar.columns import boundaries
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.storage.columnar.tally import Tally
from tracestore.trace import forms
from tracestore.trace.site import Site

_BINS = 24
#: A histogram is sent as text, with one of these characters for the height of each bar.
_HEIGHTS = np.frombuffer(b"0123456789abcdefghijklmnopqrstuvwxyz", np.uint8)
#: This share of the values at each end of a histogram is counted in the outermost bar.
_TAIL = 0.005
#: Matches one frame of an address. Long addresses are call stacks or paths with most frames in
#: common, so the page stores each frame once.
_PIECE = re.compile(r"[^;/]+[;/]*|[;/]+")


def address_table(site_table: SiteTable, found: Inspection) -> dict[str, Any]:
    """Returns the data of the table of addresses.

    Returns:
        A dict of "seen", the number of traces that were read, "texts", a list of strings, and
            "rows". A row has an address's frames, kind, family, dtype and shape, and name, all as
            indices into "texts". Then come the number of traces read that have it, and a summary of
            its values or None.
    """
    texts: dict[str, int] = {}

    def number(text: str) -> int:
        return texts.setdefault(text, len(texts))

    histograms = _histograms(np.concatenate(found.owners), np.concatenate(found.values))
    rows = []
    for at, address in enumerate(site_table.addresses):
        sites = [site_table.sites[site] for site in site_table.by_address[address]]
        about = (
            _distinct(site.kind for site in sites),
            _distinct(site.distribution[1] for site in sites if site.distribution),
            _distinct(map(_form, sites)),
            _distinct(site.name for site in sites if site.name and site.name != address),
        )
        summary = _summary(found.tally, site_table.by_address[address], histograms.get(at))
        pieces = [number(piece) for piece in _PIECE.findall(address)]
        rows.append([pieces, *map(number, about), int(found.occurrences[at]), summary])
    return {"seen": found.seen, "texts": [printable(text) for text in texts], "rows": rows}


def _form(site: Site) -> str:
    if site.value == forms.JSON:
        return "JSON"
    return site.value[1] + (str(list(site.value[2])) if site.value[2] else "")


def _distinct(texts: Iterable[str]) -> str:
    """Joins the first few distinct texts with bars, since a shape may contain commas."""
    distinct = list(dict.fromkeys(texts))
    return " | ".join(distinct[:3]) + (" | …" if len(distinct) > 3 else "")


def _summary(tally: Tally, sites: list[int], histogram: tuple[float, str] | None) -> Any:
    """Returns an address's minimum, median, maximum, histogram and count of non-finite values."""
    odd, moments = int(tally.nonfinite[sites].sum()), tally.moments(sites)
    if histogram is None or moments is None:
        return [None, None, None, "", odd] if odd else None
    median, bars = histogram
    return [*map(_rounded, (moments.least.min(), median, moments.greatest.max())), bars, odd]


def _histograms(owners: np.ndarray, values: np.ndarray) -> dict[int, tuple[float, str]]:
    """Returns the median and the histogram of each address. `owners` has each value's address."""
    finite = np.isfinite(values)
    owners, values = owners[finite], values[finite]
    if not len(values):
        return {}
    order = np.lexsort((values, owners))
    values = values[order]
    present, sizes = np.unique(owners, return_counts=True)
    firsts, tails = boundaries(sizes)[:-1], (sizes * _TAIL).astype(np.int64)
    lasts = firsts + sizes - 1
    least, median, greatest = values[firsts], values[firsts + sizes // 2], values[lasts]

    # If the values are a few whole numbers, each gets a bar. Otherwise the tails join the outer
    # bars, so that one outlier doesn't squeeze the rest into a single bar. Values are halved so
    # that their differences can't overflow.
    span = greatest / 2 - least / 2
    whole = np.logical_and.reduceat(values == np.rint(values), firsts) & (span < _BINS)
    trimmed = ~whole & (values[firsts + tails] < values[lasts - tails])
    low = np.where(trimmed, values[firsts + tails], least) / 2
    high = np.where(trimmed, values[lasts - tails], greatest) / 2
    bins = np.where(whole | (span == 0), 2 * np.minimum(span, _BINS) + 1, _BINS).astype(np.int64)
    low, high, top = (np.repeat(each, sizes) for each in (low, high, bins))
    place = (np.clip(values / 2, low, high) - low) / np.where(high > low, high - low, 1)
    edges = boundaries(bins)
    bar = np.repeat(edges[:-1], sizes) + np.minimum(place * top, top - 1).astype(np.int64)
    counts = np.bincount(bar, minlength=edges[-1])
    tallest = np.repeat(np.maximum.reduceat(counts, edges[:-1]), bins)
    bars = _HEIGHTS[-(-counts * (len(_HEIGHTS) - 1) // tallest)].tobytes().decode()

    return {
        at: (median[row], bars[edges[row] : edges[row + 1]])
        for row, at in enumerate(present.tolist())
    }


def _rounded(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
