"""Defines sites. A site is everything about a variable except its numbers."""

from __future__ import annotations

import json
import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from tracestore.trace import forms, limits
from tracestore.trace.forms import Fields, Form

KINDS = ("controlled", "uncontrolled", "observed", "tag", "result")
CONTROLLED, UNCONTROLLED, OBSERVED, TAG, RESULT = KINDS

#: An observation of at least this many bytes is stored in its own columns, which a reader can skip.
LARGE_BYTES = 2048

# Settings and empty arrays take no bytes, so the limit on size doesn't bound them.
_UNBOUNDED = re.compile(rb'"constant"|\[0|,0')
_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
#: Matches the address and the name at the start of a site's text.
_NAMES = re.compile(rb"\s*\[\s*(%b)\s*,\s*(%b|true|null)\s*," % (_STRING, _STRING))


class Site:
    """Describes a variable's address, name and kind, and the forms of its contents.

    Variables that agree in all of these share one site. Create it with `make_site`, which caches.

    Attributes:
        value, distribution: The forms of the value, and of the distribution or None.
        notes: The name and the form of each note.
        value_size, distribution_size, notes_size: The sizes of their arrays in bytes.
        text: The site as one line of JSON, as a shelf stores it.
        signature: The bytes that the site adds to the structure hash or the observations' hash.
        large: Whether it is an observation of at least `LARGE_BYTES`.
        width: The number of floats that a controlled value takes in `latents()`.
    """

    __slots__ = (
        "address",
        "distribution",
        "distribution_size",
        "kind",
        "large",
        "name",
        "notes",
        "notes_size",
        "signature",
        "text",
        "value",
        "value_size",
        "width",
    )

    def __init__(
        self,
        address: str,
        name: str | None,
        kind: str,
        value: Form,
        distribution: Form | None,
        notes: Fields,
    ) -> None:
        if not isinstance(address, str) or not isinstance(name, str | None):
            raise TypeError(f"an address and a name must be text, not {address!r} and {name!r}")
        longest = max(len(address), len(name or ""))
        if longest > limits.ADDRESS_LENGTH:
            what = f"the length of the address {address[:40]!r}"
            limits.check(what, longest, limits.ADDRESS_LENGTH)
        forms_of = kind, value, distribution, notes
        if (layout := _layouts.get(forms_of)) is None:
            if len(_layouts) >= _CACHED_LAYOUTS:
                _layouts.clear()
            layout = _layouts[forms_of] = _lay_out(address, *forms_of)
        self.address, self.name, self.kind = address, name, kind
        self.value, self.distribution, self.notes = value, distribution, notes
        self.value_size, self.distribution_size, self.notes_size = layout.sizes
        self.large, self.width = layout.large, layout.width
        quoted = json.dumps(address).encode()
        self.signature = b"[%b,%b\n" % (quoted, layout.signature)
        named = b"true" if name == address else json.dumps(name).encode()
        self.text = b"[%b,%b,%b" % (quoted, named, layout.text)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_site, (self.text,)

    def __repr__(self) -> str:
        return f"Site({self.text.decode()})"


class _SiteLayout(NamedTuple):
    """Holds the attributes of a site that don't depend on its address and name.

    A long trace has many sites but few layouts, so layouts are cached.
    """

    sizes: tuple[int, int, int]
    large: bool
    width: int
    #: The parts of `Site.signature` and `Site.text` that follow the address and the name.
    signature: bytes
    text: bytes


def _lay_out(
    address: str, kind: str, value: Form, distribution: Form | None, notes: Fields
) -> _SiteLayout:
    """Checks a site's forms and computes their layout. The address is only for error messages."""
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    if value[0] != "tensor" and (kind in (CONTROLLED, OBSERVED) or value[0] not in _VALUES):
        raise ValueError(f"the {kind} value of {address!r} must be a tensor")
    if distribution is not None and distribution[0] not in ("family", "opaque"):
        raise ValueError(f"the distribution of {address!r} must have a family")
    sizes = forms.size(value), forms.size(distribution), sum(forms.size(form) for _, form in notes)
    limits.check(f"the size of {address!r} in bytes", sum(sizes), limits.TRACE_BYTES)
    width = math.prod(value[2]) * (2 if "complex" in value[1] else 1) if kind == CONTROLLED else 0
    signature = _line(value, distribution if kind == CONTROLLED else None)
    text = _line(kind, value, distribution, notes)
    if _UNBOUNDED.search(text):
        for _, form in forms.walk(("list", value, distribution, *(n for _, n in notes))):
            if form[0] == "constant":
                limits.check_nesting(f"a setting of {address!r}", json.loads(form[1]))
            elif form[0] in forms.ARRAYS:
                extent = forms.extent(form[2])
                limits.check(f"the extent of {address!r}", extent, limits.TRACE_BYTES)
    large = kind == OBSERVED and sizes[0] >= LARGE_BYTES
    return _SiteLayout(sizes, large, width, signature[1:], text[1:])


_VALUES = (*forms.ARRAYS, "json")
_CACHED_LAYOUTS = 4096
_layouts: dict[tuple[Any, ...], _SiteLayout] = {}
CACHED_SITES = 1 << 17
make_site = lru_cache(maxsize=CACHED_SITES)(Site)


@lru_cache(maxsize=CACHED_SITES)
def parse_site(text: bytes) -> Site:
    """Parses a `Site.text`. Raises ValueError if malformed, or UnstorableError past a limit."""
    if (match := _NAMES.match(text)) is None:
        raise ValueError("a site is malformed")
    address, name = json.loads((b"[%b,%b]" % match.groups()).decode())
    return make_site(address, address if name is True else name, *_parse_forms(text[match.end() :]))


@lru_cache(maxsize=_CACHED_LAYOUTS)
def _parse_forms(rest: bytes) -> tuple[str, Form, Form | None, Fields]:
    """Returns the kind and the forms from the part of a site's text after the address and name."""
    try:
        match json.loads(b"[" + rest):
            case [str(kind), value, dist, list(notes)]:
                if kind not in KINDS:
                    raise forms.UnknownFormError(f"the kind of variable {kind!r}")
                distribution = None if dist is None else forms.parse(dist)
                return kind, forms.parse(value), distribution, forms.parse_fields(notes)
    except RecursionError:
        raise ValueError("a site is nested too deeply") from None
    raise ValueError("a site is malformed")


def _line(*parts: Any) -> bytes:
    return json.dumps(parts, separators=(",", ":")).encode()
