"""Builds HTML safely: every string is escaped, unless it is an `Html` from this module."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from tracestore.messages import printable


class Html(str):
    """A string of markup, which must not be escaped again."""


def join(parts: Iterable[object]) -> Html:
    """Concatenates markup and text, escaping the text."""
    return Html("".join(p if isinstance(p, Html) else html.escape(printable(p)) for p in parts))


def element(name: str, *children: object, style: str = "") -> Html:
    """Returns an HTML element with some children. `style` is its CSS class."""
    attribute = f' class="{style}"' if style else ""
    return Html(f"<{name}{attribute}>{join(children)}</{name}>")


def meter(share: float) -> Html:
    """Returns a horizontal bar that is filled to a share between 0 and 1."""
    width = 100 * min(share, 1)
    return Html(f'<svg class="meter"><rect width="{width:.1f}%" height="100%"/></svg>')


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], marked: int = -1) -> Html:
    """Returns an HTML table, in which the row with the index `marked` is highlighted."""
    body = [
        element("tr", *(element("td", cell) for cell in row), style="marked" * (at == marked))
        for at, row in enumerate(rows)
    ]
    return element("table", element("tr", *(element("th", head) for head in heads)), *body)
