"""The table of addresses as JSON, for the page's script to search and draw."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tracestore.cli.console import printable
from tracestore.cli.report.inspection import Inspection
from tracestore.storage.columnar.columns import boundaries
from tracestore.storage.columnar.site_table import SiteTable
from tracestore.trace import forms
from tracestore.trace.site import Site

_BINS = 24
_HEIGHTS = np.frombuffer(b"0123456789abcdefghijklmnopqrstuvwxyz", np.uint8)
_TAIL = 0.005
#: Long addresses are call stacks or paths, which share most of their frames.
_PIECE = re.compile(r"[^;/]+[;/]*|[;/]+")


def address_table(site_table: SiteTable, found: Inspection) -> dict[str, Any]:
    """`rows` has for each address: its pieces, kind, family, form and name, all as indices into
    `texts`; how many of the traces `seen` have it; and a summary of its values, or None."""
    texts: dict[str, int] = {}

    def number(text: str) -> int:
        return texts.setdefault(text, len(texts))

    summaries = _summarize(np.concatenate(found.owners), np.concatenate(found.values))
    rows = []
    for at, address in enumerate(site_table.addresses):
        sites = [site_table.sites[site] for site in site_table.by_address[address]]
        about = (
            _some(site.kind for site in sites),
            _some(site.distribution[1] for site in sites if site.distribution),
            _some(map(_form, sites)),
            _some(site.name for site in sites if site.name and site.name != address),
        )
        pieces = [number(piece) for piece in _PIECE.findall(address)]
        rows.append([pieces, *map(number, about), int(found.occurrences[at]), summaries.get(at)])
    return {"seen": found.seen, "texts": [printable(text) for text in texts], "rows": rows}


def _form(site: Site) -> str:
    if site.value == forms.JSON:
        return "JSON"
    return site.value[1] + (str(list(site.value[2])) if site.value[2] else "")


def _some(texts: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    return " | ".join(distinct[:3]) + (" | …" if len(distinct) > 3 else "")


def _summarize(owners: np.ndarray, values: np.ndarray) -> dict[int, list[Any]]:
    """By address: the least, median and greatest value, the bars, and how many weren't finite."""
    finite = np.isfinite(values)
    odd = dict(zip(*(part.tolist() for part in np.unique(owners[~finite], return_counts=True))))
    summaries: dict[int, list[Any]] = {at: [None, None, None, "", n] for at, n in odd.items()}
    owners, values = owners[finite], values[finite]
    if not len(values):
        return summaries
    order = np.lexsort((values, owners))
    values = values[order]
    present, sizes = np.unique(owners, return_counts=True)
    firsts, tails = boundaries(sizes)[:-1], (sizes * _TAIL).astype(np.int64)
    lasts = firsts + sizes - 1
    least, median, greatest = values[firsts], values[firsts + sizes // 2], values[lasts]

    # Few whole numbers get a bar each. Elsewhere the tails join the outer bars, so that one
    # outlier doesn't squeeze the rest into a single one. Halving keeps differences finite.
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

    for row, at in enumerate(present.tolist()):
        figures = [_rounded(each[row]) for each in (least, median, greatest)]
        summaries[at] = [*figures, bars[edges[row] : edges[row + 1]], odd.get(at, 0)]
    return summaries


def _rounded(value: float) -> str:
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"
