"""Turns the report's findings into an HTML page."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from string import Template

import numpy as np

from tracestore import __version__
from tracestore.cli.console import size_text
from tracestore.cli.report.address_table import address_table
from tracestore.cli.report.census import Census
from tracestore.cli.report.charts import length_chart, percent, rank_chart
from tracestore.cli.report.forecast import BatchQuality, Forecast
from tracestore.cli.report.inspection import Inspection
from tracestore.cli.report.markup import Html, element, join, meter, table
from tracestore.messages import counted, listed
from tracestore.storage.columnar import columns
from tracestore.storage.store import Store
from tracestore.trace.site import CONTROLLED

_FIELDS = {
    columns.STRUCTURE: "structure keys",
    columns.IDENTITY: "ids",
    columns.WEIGHT: "importance weights",
    columns.SITES: "address ids",
    columns.LATENTS: "values of choices",
    columns.PARAMETERS: "parameters of choices",
    columns.OBSERVED: "small observations",
    columns.EXTRAS: "tags and unpruned extras",
    columns.TEXT: "text and JSON tags",
}
_LONGEST_NOTE, _MOST_NOTES = 2000, 50


def render(store: Store, findings: tuple[Census, Forecast, Inspection] | None) -> str:
    """Returns the page's HTML. `findings` is None for a dataset without traces."""
    size = sum(shelf.entry.size for shelf in store.shelves)
    # A report gets shared, so it shows the folder's name without its path.
    name = store.location.rstrip("/").rpartition("/")[2]
    gaps = store.snapshots[0].missing[:_MOST_NOTES]
    parts = [element("p", gap.replace(store.location, name), style="warning") for gap in gaps]
    parts.append(_tiles(store, size, findings[0] if findings else None))
    addresses = None
    if findings:
        census, batches, found = findings
        addresses = address_table(store.site_table, found)
        parts += [_lengths(census), _structures(census), _bytes(store.count, size, found)]
        parts += [_batches(census, batches), _addresses(store.count, found)]
    parts.append(_origin(store))
    style, script = _asset("page.css"), _asset("table.js")
    return Template(_asset("page.html")).substitute(
        name=join([name]),
        version=__version__,
        body=join(parts),
        # In JSON a "<" is only ever within a string, where it could end the script element.
        addresses=json.dumps(addresses, separators=(",", ":")).replace("<", "\\u003c"),
        style=style,
        script=script,
        style_hash=_digest(style),
        script_hash=_digest(script),
    )


def _tiles(store: Store, size: int, census: Census | None) -> Html:
    """Returns the row of headline figures at the top of the page."""
    controlled = len({site.address for site in store.site_table.sites if site.kind == CONTROLLED})
    tiles = [
        (f"{store.count:,}", "traces", "sorted" if store.is_sorted else "not sorted"),
        (size_text(size), "on disk", counted(len(store.shelves), "shelf", "shelves")),
        (f"{len(store.site_table.addresses):,}", "addresses", f"{controlled:,} controlled"),
    ]
    if census:
        about = "" if census.exact else "≈ "
        bound = about if census.exact or census.is_sorted else "≥ "
        span = f"{census.lengths.min():,} to {census.lengths.max():,}" + " seen" * bool(about)
        tiles.insert(2, (size_text(size / store.count), "a trace", "on average"))
        commonest = f"largest {about}{percent(census.ranking[1][0] / census.seen)}"
        tiles.append((f"{bound}{census.num_structures:,}", "structures", commonest))
        tiles.append((f"{about}{census.mean_length:,.1f}", "mean length", span))
    boxes = [
        element("div", element("b", figure), element("span", label), element("small", note))
        for figure, label, note in tiles
    ]
    return element("div", *boxes, style="tiles")


def _lengths(census: Census) -> Html:
    """Returns the card on the traces' lengths."""
    places = np.array([0.5, 0.9, 0.99]) * census.seen
    half, most, nearly_all = census.lengths[np.cumsum(census.counts).searchsorted(places)]
    return _card(
        "Lengths",
        _basis(census.seen, census.total),
        f"Half of the traces make at most {counted(half, 'controlled choice')}, "
        f"90% at most {most:,} and 99% at most {nearly_all:,}.",
        Html(length_chart(census.lengths, census.counts)),
    )


def _structures(census: Census) -> Html:
    """Returns the card on how the traces are spread over structures."""
    keys, counts = census.ranking
    half, most = np.cumsum(counts).searchsorted(np.array([0.5, 0.9]) * census.seen) + 1
    alone, among = np.count_nonzero(counts == 1) / census.seen, "" if census.exact else " sampled"
    top = [
        (element("code", key["hash"].tobytes().hex()), f"{key['length']:,}", percent(share))
        for key, share in zip(keys[:10], counts[:10] / census.seen)
    ]
    commonest = table(["structure hash", "length", "traces"], top)
    return _card(
        "Structures",
        _basis(census.seen, census.total),
        f"Half of the{among} traces fall in {counted(half, 'structure')} and 90% in {most:,}; "
        f"{percent(alone)} have one of their own.",
        Html(rank_chart(counts)),
        element("details", element("summary", "The commonest"), commonest),
    )


def _bytes(count: int, size: int, found: Inspection) -> Html:
    """Returns the card on what each field takes on disk."""
    fields = [
        (stored / found.seen, _FIELDS.get(column) or _large_field(found.large[column]))
        for column, stored in found.stored.items()
        if stored and (column in _FIELDS or column in found.large)
    ]
    rest = max(size / count - sum(each for each, _ in fields), 0)
    fields = sorted([*fields, (rest, "dictionaries, indexes, padding")], key=lambda f: -f[0])
    whole = sum(each for each, _ in fields)
    rows = [
        (name, f"{each:,.1f}", size_text(each * count), f"{each / whole:.1%}", meter(each / whole))
        for each, name in fields
    ]
    return _card(
        "Bytes",
        _basis(found.seen, count),
        "What each field takes on disk, after compression.",
        table(["field", "bytes a trace", "in all", "share", ""], rows),
    )


def _large_field(addresses: set[str]) -> str:
    ends = [each if len(each) <= 40 else "…" + each[-39:] for each in sorted(addresses)]
    return f"observation {listed(ends, 1)}"


def _batches(census: Census, batches: Forecast) -> Html:
    """Returns the card on the predicted batches."""
    chosen = batches.chosen
    setting = chosen.setting
    bound = "about" if census.exact or census.is_sorted else "at most about"
    order = f"mix {setting.mix:,}" if setting.mix else "the default shuffle"
    words = (
        f"With batch size {setting.batch_size:,}, {order} and "
        f"{counted(setting.world_size, 'rank')}, an epoch has {counted(chosen.steps, 'step')}. "
        f"A batch has {bound} {chosen.sub_batches:,.1f} sub-batches. Imbalance is how many more "
        "choices the busiest rank gets in a step than the mean. Only the default shuffles the "
        "traces of a structure; with a mix, a batch is that many runs of neighbours."
    )
    if not census.is_sorted:
        words += " Sorting the dataset makes these batches faster to read."

    def compare(label: str, option: str, outcomes: list[BatchQuality]) -> Html:
        rows = [
            (
                _option_text(getattr(o.setting, option)),
                f"{o.sub_batches:,.1f}",
                f"{o.imbalance:.1%}",
            )
            for o in outcomes
        ]
        return table([label, "sub-batches", "imbalance"], rows, outcomes.index(chosen))

    tables = (
        compare("mix", "mix", batches.by_mix),
        compare("ranks", "world_size", batches.by_world_size),
    )
    basis = element("span", "estimated by simulation", style="basis estimated")
    return _card("Batches", basis, words, element("div", *tables, style="pair"))


def _option_text(value: int | None) -> str:
    return "default" if value is None else f"{value:,}"


def _addresses(count: int, found: Inspection) -> Html:
    """Returns the card with the table of addresses, which the page's script fills."""
    return _card(
        "Addresses",
        _basis(found.seen, count),
        "The list is complete; click a shortened address to see all of it. Values come "
        "from some of each tensor's elements, and the outer 0.5% join a histogram's end bars.",
        Html(_asset("table.html")),
        style="wide",
    )


def _origin(store: Store) -> Html:
    """Returns the card on the dataset's jobs and metadata."""
    [snapshot] = store.snapshots
    notes = [(f"{job.plan.kind} {job.plan.id}", job.plan.shown) for job in snapshot.jobs]
    items = []
    for group in (notes, list(snapshot.metadata.items())):
        for label, note in group[:_MOST_NOTES]:
            text = json.dumps(note, ensure_ascii=False)
            shown = text[:_LONGEST_NOTE] + "…" * (len(text) > _LONGEST_NOTE)
            items += [element("dt", label), element("dd", shown)]
        if len(group) > _MOST_NOTES:
            more = f"{len(group) - _MOST_NOTES:,} more; `tracestore info` lists them"
            items += [element("dt", "…"), element("dd", more)]
    words = f"{counted(len(snapshot.failures), 'run')} of the model raised and had to be redrawn."
    words = words if snapshot.failures else ""
    return _card("Jobs and metadata", Html(), words, element("dl", *items), style="wide")


def _card(title: str, basis: Html, words: str, *content: Html, style: str = "") -> Html:
    head = element("header", element("h2", title), basis)
    return element("section", head, element("p", words), *content, style=style)


def _basis(seen: int, total: int) -> Html:
    """Returns the label that says whether a card describes all traces or a sample."""
    if seen == total:
        return element("span", "all traces", style="basis")
    return element("span", f"estimated from {seen:,} traces", style="basis estimated")


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    """Returns the hash by which the page's content security policy allows a style or script."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
