"""HTML in which every string is text, unless it was made here."""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence

from tracestore.messages import printable


class Html(str):
    """Markup, which is not to be escaped again."""


def join(parts: Iterable[object]) -> Html:
    return Html("".join(p if isinstance(p, Html) else html.escape(printable(p)) for p in parts))


def element(name: str, *children: object, style: str = "") -> Html:
    """`style` is the element's class."""
    attribute = f' class="{style}"' if style else ""
    return Html(f"<{name}{attribute}>{join(children)}</{name}>")


def meter(share: float) -> Html:
    width = 100 * min(share, 1)
    return Html(f'<svg class="meter"><rect width="{width:.1f}%" height="100%"/></svg>')


def table(heads: Sequence[str], rows: Iterable[Sequence[object]], marked: int = -1) -> Html:
    body = [
        element("tr", *(element("td", cell) for cell in row), style="marked" * (at == marked))
        for at, row in enumerate(rows)
    ]
    return element("table", element("tr", *(element("th", head) for head in heads)), *body)
