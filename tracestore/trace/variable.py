"""Defines `Variable`, which is one choice, observation or tag of a trace."""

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
    """Holds one value of a trace with its address, kind and distribution. It is immutable.

    A variable copies what it is given, and each read returns a new copy on the CPU. Get one from
    `trace.variable(key)`, or build your own for a `Trace`:

    >>> import torch, tracestore as ts
    >>> z = ts.Variable("z", torch.zeros(3), torch.distributions.Normal(torch.zeros(3), 2.0))
    >>> z.kind, z.family, z.value.shape
    ('controlled', 'Normal', torch.Size([3]))
    >>> z.distribution.scale
    tensor([2., 2., 2.])

    Args:
        address: A string that no other variable of the trace has.
        value: A tensor of any shape, or an array or numbers, which become a tensor. A tag or a
            result keeps its type, and may also be text, or lists and dicts of such values.
        distribution: The distribution that the value was drawn from, if any.
        kind: "controlled" or "uncontrolled" for a choice, or "observed", "tag" or "result".
        name: By default the address. Several variables of a trace may share a name.
        notes: Further tensors and JSON values to keep, by name, such as "log_prob".

    Raises:
        UnstorableError: If the value or a note can't be stored, or is too large.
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
        """Returns the address, which is unique within the trace, such as "z" or "z#2"."""
        return self._site.address

    @property
    def name(self) -> str | None:
        """Returns the name that the model gave, or None. Several variables may share a name."""
        return self._site.name

    @property
    def kind(self) -> str:
        """Returns "controlled", "uncontrolled", "observed", "tag" or "result"."""
        return self._site.kind

    @property
    def value(self) -> Any:
        """Returns a copy of the value, with the shape and the dtype that it was recorded with.

        A controlled choice or an observation is a tensor. A tag or a result has the type that it
        was given.
        """
        return restore_value(self._site.value, self._value)

    @property
    def family(self) -> str | None:
        """Returns the name of the distribution's class, such as "Normal", or None.

        The name is available even if the class has no codec. It is None if there was no
        distribution, or if it was pruned.
        """
        return self._site.distribution[1] if self._site.distribution else None

    @property
    def distribution(self) -> Any:
        """Returns the rebuilt distribution, or None if there was none or it was pruned.

        Raises UnknownFamilyError if the distribution's class has no codec.
        """
        if self._site.distribution is None:
            return None
        try:
            return restore_single(self._site.distribution, self._distribution)
        except UnknownFamilyError as error:
            raise UnknownFamilyError(f"{self.address!r}: {error}") from None

    @property
    def notes(self) -> dict[str, Any]:
        """Returns a new dict of the extra tensors and JSON values that were stored, by name."""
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
        """Returns the value's log-probability as it was recorded, or None if it was pruned.

        The shape is the one that the distribution's `log_prob` gave.
        """
        return self.notes.get("log_prob")

    def _contents(self) -> tuple[bytes, ...]:
        return self._site.text, self._value, self._distribution, self._notes

    def __eq__(self, other: object) -> bool:
        """Compares bit for bit, so a NaN equals itself."""
        return isinstance(other, Variable) and self._contents() == other._contents()

    def __hash__(self) -> int:
        return hash(self._contents())

    def __repr__(self) -> str:
        form = self._site.value
        shown = f"{form[1]}{list(form[2])}" if len(form) > 1 and form[2] else repr(self.value)[:60]
        drawn = f" ~ {self.family}" if self.family else ""
        return f"<Variable {self.address!r} = {shown}{drawn}, {self.kind}>"


# These accessors are for the rest of the package, and are kept out of the public class.
site_of: Callable[[Variable], Site] = attrgetter("_site")
#: Returns a variable's site, and the bytes of its value, its distribution and its notes.
to_bytes: Callable[[Variable], tuple[Site, bytes, bytes, bytes]] = attrgetter(
    "_site", "_value", "_distribution", "_notes"
)


def check_rounding(variables: Iterable[Variable], check: RoundingCheck) -> None:
    """Passes the Python floats that some variables were made from to a `RoundingCheck`."""
    for variable in variables:
        if variable._rounded is not None:
            check.add(variable.name or variable.address, variable._rounded)


def from_bytes(site: Site, value: bytes, distribution: bytes, notes: bytes) -> Variable:
    """Builds a variable from its stored bytes, without checking or copying them."""
    new = Variable.__new__(Variable)
    new._site, new._value, new._distribution, new._notes = site, value, distribution, notes
    new._rounded = None
    return new


def with_value(variable: Variable, value: Any) -> Variable:
    """Returns a variable with another value, and the same distribution and notes."""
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
