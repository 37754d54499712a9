"""A site: all that is known of a variable apart from its numbers."""

from __future__ import annotations

import json
import math
import re
from functools import lru_cache
from typing import Any

from tracestore.trace import forms, limits
from tracestore.trace.forms import Fields, Form

KINDS = ("controlled", "uncontrolled", "observed", "tag", "result")
CONTROLLED, UNCONTROLLED, OBSERVED, TAG, RESULT = KINDS

#: An observation of this many bytes gets sections of its own, which a reader can skip.
LARGE_BYTES = 2048

# Settings and empty arrays take no bytes, so the limit on size doesn't bound them.
_UNBOUNDED = re.compile(rb'"constant"|\[0|,0')


class Site:
    """Shared by every variable with one address, kind and form; obtain it from `make_site`.

    Attributes:
        text: The line that stands for the site in a shelf's dictionary.
        signature: What the site adds to the structure hash, or to the hash of observations.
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
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
        if value[0] != "tensor" and (kind in (CONTROLLED, OBSERVED) or value[0] not in _VALUES):
            raise ValueError(f"the {kind} value of {address!r} must be a tensor")
        if distribution is not None and distribution[0] not in ("family", "opaque"):
            raise ValueError(f"the distribution of {address!r} must have a family")
        longest = max(len(address), len(name or ""))
        limits.check(f"the length of the address {address[:40]!r}", longest, limits.ADDRESS_LENGTH)
        self.address, self.name, self.kind = address, name, kind
        self.value, self.distribution, self.notes = value, distribution, notes
        self.value_size = forms.size(value)
        self.distribution_size = forms.size(distribution)
        self.notes_size = sum(forms.size(form) for _, form in notes)
        total = self.value_size + self.distribution_size + self.notes_size
        limits.check(f"the size of {address!r} in bytes", total, limits.TRACE_BYTES)
        self.large = kind == OBSERVED and self.value_size >= LARGE_BYTES
        self.width = 0
        if kind == CONTROLLED:
            self.width = math.prod(value[2]) * (2 if "complex" in value[1] else 1)
        self.signature = _line(address, value, distribution if kind == CONTROLLED else None) + b"\n"
        self.text = _line(address, name == address or name, kind, value, distribution, notes)
        if _UNBOUNDED.search(self.text):
            for _, form in forms.walk(("list", value, distribution, *(n for _, n in notes))):
                if form[0] == "constant":
                    limits.check_nesting(f"a setting of {address!r}", json.loads(form[1]))
                elif form[0] in forms.ARRAYS:
                    extent = forms.extent(form[2])
                    limits.check(f"the extent of {address!r}", extent, limits.TRACE_BYTES)

    def __reduce__(self) -> tuple[Any, ...]:
        return parse_site, (self.text,)

    def __repr__(self) -> str:
        return f"Site({self.text.decode()})"


_VALUES = (*forms.ARRAYS, "json")
CACHED_SITES = 1 << 17
make_site = lru_cache(maxsize=CACHED_SITES)(Site)


@lru_cache(maxsize=CACHED_SITES)
def parse_site(text: bytes) -> Site:
    """The inverse of `Site.text`. Raises ValueError, or UnstorableError past a limit."""
    try:
        raw = json.loads(text)
        match raw:
            case [str(address), True | None | str() as name, str(kind), value, dist, list(notes)]:
                if kind not in KINDS:
                    raise forms.UnknownFormError(f"the kind of variable {kind!r}")
                return make_site(
                    address,
                    address if name is True else name,
                    kind,
                    forms.parse(value),
                    None if dist is None else forms.parse(dist),
                    forms.parse_fields(notes),
                )
    except RecursionError:
        raise ValueError("a site is nested too deeply") from None
    raise ValueError("a site is malformed")


def _line(*parts: Any) -> bytes:
    return json.dumps(parts, separators=(",", ":")).encode()
