"""A variable: one choice, observation or tag of a trace."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnknownFamilyError, UnstorableError
from tracestore.trace import forms
from tracestore.trace.distributions.codecs import capture_distribution, restore_single
from tracestore.trace.forms import Fields
from tracestore.trace.rounding import RoundingCheck, largest_float
from tracestore.trace.site import CONTROLLED, RESULT, TAG, Site, make_site
from tracestore.trace.tensors import capture_tensor, restore_array
from tracestore.trace.values import capture_numeric, capture_value, restore_value

_SAME: Any = object()


class Variable:
    """An immutable record. It copies what it is given, and each read returns a fresh copy.

    Args:
        address: Unique within a trace.
        value: A tensor; for a tag also an array, a number, text, or lists and dicts of these.
        distribution: What the value was drawn from.
        kind: "controlled", "uncontrolled", "observed", "tag" or "result".
        name: By default the address. Several variables of a trace may share a name.
        notes: Further tensors and JSON settings by name, such as "log_prob".
    """

    __slots__ = ("_distribution", "_notes", "_rounded", "_site", "_value")

    def __init__(
        self,
        address: str,
        value: Any,
        distribution: Any = None,
        *,
        kind: str = CONTROLLED,
        name: str | None = _SAME,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        self._rounded: float | None = None
        try:
            if type(value) is torch.Tensor:
                value_form, self._value = capture_tensor(value)
            else:
                capture = capture_value if kind in (TAG, RESULT) else capture_numeric
                value_form, self._value = capture(value)
                if capture is capture_numeric:
                    self._rounded = largest_float(value)
            form, self._distribution = (
                (None, b"") if distribution is None else capture_distribution(distribution)
            )
            fields, self._notes = _capture_notes(notes) if notes else ((), b"")
        except UnstorableError as error:
            raise UnstorableError(f"{kind} {address!r}: {error}") from None
        self._site = make_site(
            address, address if name is _SAME else name, kind, value_form, form, fields
        )

    @property
    def address(self) -> str:
        return self._site.address

    @property
    def name(self) -> str | None:
        return self._site.name

    @property
    def kind(self) -> str:
        return self._site.kind

    @property
    def value(self) -> Any:
        return restore_value(self._site.value, self._value)

    @property
    def family(self) -> str | None:
        """The name of the distribution's class, known even where its parameters aren't."""
        return self._site.distribution[1] if self._site.distribution else None

    @property
    def distribution(self) -> Any:
        """The distribution, or None if there was none or it was pruned."""
        if self._site.distribution is None:
            return None
        try:
            return restore_single(self._site.distribution, self._distribution)
        except UnknownFamilyError as error:
            raise UnknownFamilyError(f"{self.address!r}: {error}") from None

    @property
    def notes(self) -> dict[str, Any]:
        notes, start = {}, 0
        for name, form in self._site.notes:
            stop = start + forms.size(form)
            if form[0] in forms.ARRAYS:
                notes[name] = restore_array(form, self._notes[start:stop])
            elif form[0] == "constant":
                notes[name] = json.loads(form[1])
            start = stop
        return notes

    @property
    def log_prob(self) -> torch.Tensor | None:
        """The value's log-probability as recorded, or None if it was pruned."""
        return self.notes.get("log_prob")

    def _contents(self) -> tuple[bytes, ...]:
        return self._site.text, self._value, self._distribution, self._notes

    def __eq__(self, other: object) -> bool:
        """Equal bit for bit, so that a NaN equals itself."""
        return isinstance(other, Variable) and self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash(self._contents())

    def __repr__(self) -> str:
        form = self._site.value
        shown = f"{form[1]}{list(form[2])}" if len(form) > 1 and form[2] else repr(self.value)[:60]
        drawn = f" ~ {self.family}" if self.family else ""
        return f"<Variable {self.address!r} = {shown}{drawn}, {self.kind}>"


# A variable's stored form is for the rest of the package, and no part of the public class.
site_of: Callable[[Variable], Site] = attrgetter("_site")
#: The site, and the bytes of the value, the distribution and the notes.
to_bytes: Callable[[Variable], tuple[Site, bytes, bytes, bytes]] = attrgetter(
    "_site", "_value", "_distribution", "_notes"
)


def check_rounding(variables: Iterable[Variable], check: RoundingCheck) -> None:
    """Shows the check the Python floats that these variables were made from."""
    for variable in variables:
        if variable._rounded is not None:
            check.add(variable.name or variable.address, variable._rounded)


def from_bytes(site: Site, value: bytes, distribution: bytes, notes: bytes) -> Variable:
    new = Variable.__new__(Variable)
    new._site, new._value, new._distribution, new._notes = site, value, distribution, notes
    new._rounded = None
    return new


def with_value(variable: Variable, value: Any) -> Variable:
    old, _, distribution, notes = to_bytes(variable)
    new = Variable(old.address, value, kind=old.kind)
    site = make_site(old.address, old.name, old.kind, new._site.value, old.distribution, old.notes)
    return from_bytes(site, new._value, distribution, notes)


def _capture_notes(notes: Mapping[str, Any]) -> tuple[Fields, bytes]:
    fields, chunks = [], []
    for name, note in notes.items():
        if isinstance(note, torch.Tensor | np.ndarray | np.number | np.bool_ | float):
            form, data = capture_value(note)
            chunks.append(data)
        else:
            try:
                form = ("constant", json.dumps(note, sort_keys=True))
            except (TypeError, ValueError):
                raise UnstorableError(f"the note {name!r} is neither an array nor JSON") from None
        fields.append((str(name), form))
    return tuple(fields), b"".join(chunks)
