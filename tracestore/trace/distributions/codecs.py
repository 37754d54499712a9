"""Registers and applies codecs, which take a distribution apart and put it together again."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.distributions import Distribution, Transform

from tracestore.errors import (
    CorruptDatasetError,
    NotStackableError,
    UnknownFamilyError,
    UnstorableError,
)
from tracestore.trace import forms, limits
from tracestore.trace.devices import to_device
from tracestore.trace.distributions.equivalents import to_stored
from tracestore.trace.distributions.families import BUILT_IN, Unsqueezed
from tracestore.trace.forms import Form
from tracestore.trace.tensors import (
    capture_array,
    capture_tensor,
    stack_rows,
    to_tensor,
)


@dataclass(frozen=True, eq=False)
class Codec:
    """Stores one class of distribution or transform. `register_codec` describes the fields."""

    family: type
    name: str
    encode: Callable[[Any], Mapping[str, Any]]
    decode: Callable[..., Any]
    #: The attributes that `encode` reads, if it was given as a list of names.
    attributes: tuple[str, ...] = ()


#: The exceptions that a constructor may raise when the stored parameters are invalid.
_CONSTRUCTOR_ERRORS = (
    TypeError,
    ValueError,
    AttributeError,
    LookupError,
    ArithmeticError,
    AssertionError,
    RuntimeError,
)

_by_type: dict[type, Codec] = {}
_by_name: dict[str, Codec] = {}
codec_of = _by_type.get


def register_codec(
    family: type,
    encode: Sequence[str] | Callable[[Any], Mapping[str, Any]],
    decode: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
) -> None:
    """Tells tracestore how to store a distribution or transform class of your own.

    Call it before writing, and again in every program that reads the distributions. Without a
    codec, values are stored, but of their distribution only the name is.

    Args:
        family: The class. Its subclasses need codecs of their own.
        encode: The names of the attributes to store, or a function from an instance to a dict of
            fields. Tensors and floats are stored for each trace, and come back as tensors. Fields
            may also be distributions, transforms and lists of them. Any other JSON value is a
            setting, and traces that differ in a setting differ in structure.
        decode: A function that takes the fields as keyword arguments and returns an instance. The
            default is the class. For a batch, every tensor has an extra leading dimension.
        name: The name under which the family is stored. The default is the name of the class.
    """
    if not isinstance(family, type):
        raise TypeError(f"family must be a class, not {family!r}")
    name = name or family.__name__
    if name in _BUILT_IN_NAMES:
        raise ValueError(f"{name!r} is the name of a built-in family; pass another as name=")
    _install(_codec(family, name, encode, decode))


def added_codecs() -> list[Codec]:
    """Returns the codecs that aren't built in. A worker needs them to record the same traces."""
    return [codec for codec in _by_type.values() if codec.name not in _BUILT_IN_NAMES]


def added_codec(name: str) -> Codec | None:
    """Returns the codec with this name, unless it is built in."""
    return None if name in _BUILT_IN_NAMES else _by_name.get(name)


def install_codecs(codecs: Sequence[Codec]) -> None:
    """Registers codecs that another process returned from `added_codecs`."""
    for codec in codecs:
        _install(codec)


def capture_distribution(distribution: Any) -> tuple[Form, bytes]:
    """Returns the form of a distribution and the bytes of its parameters.

    A class without a codec is stored as its equivalent in torch. If it has none either, the form is
    opaque, and holds only the name of the class.
    """
    captured = capture_as_given(distribution)
    return capture_as_given(to_stored(distribution)) if captured[0][0] == "opaque" else captured


def capture_as_given(distribution: Any) -> tuple[Form, bytes]:
    """Returns a distribution's form and bytes, without looking for an equivalent in torch."""
    chunks: list[bytes] = []
    if (codec := _by_type.get(type(distribution))) is not None:
        if codec.name == "Categorical":
            return _capture_categorical(distribution)
        try:
            return _flatten(distribution, chunks, 0, 0), b"".join(chunks)
        except _NoCodec as missing:
            return ("opaque", f"{type(distribution).__name__} with {missing}"), b""
    if not hasattr(distribution, "sample") and not hasattr(distribution, "log_prob"):
        raise TypeError(f"expected a distribution, not a {type(distribution).__name__}")
    return ("opaque", type(distribution).__name__), b""


def restore_distribution(
    form: Form,
    rows: np.ndarray,
    value_rank: int | None,
    device: torch.device | None = None,
) -> Any:
    """Builds a distribution from its form and an [n, bytes] matrix of parameters.

    Args:
        value_rank: The number of dimensions of one trace's value. The result is then a batch of n
            distributions, which broadcasts against values of shape [n, ...]. With None, the matrix
            has one row, and the result is the distribution as it was recorded.
        device: The device for the parameters, by default the CPU.
    """

    def build(leading: tuple[int, ...]) -> Any:
        return _Builder(rows, leading, device).build(form)

    try:
        if value_rank is None:
            return build(())
        batched = build((len(rows),))
        if not isinstance(batched, Distribution):
            return batched
        # One distribution may have scored many values, as in observe("y", Normal(0, 1), vector).
        lacking = 1 + value_rank - len(batched.batch_shape) - len(batched.event_shape)
        if lacking < 0:
            raise NotStackableError(
                f"this {form[1]!r} has more dimensions than its value, so as a batch it would "
                "score other traces' values; take each trace's own distribution"
            )
        return build((len(rows), *[1] * lacking)) if lacking else batched
    except _CONSTRUCTOR_ERRORS as error:
        raise CorruptDatasetError(
            f"the stored parameters of {form[1]!r} don't fit its codec: {error}"
        ) from error


def restore_single(form: Form, data: bytes) -> Any:
    """Rebuilds one distribution from what `capture_distribution` returned for it."""
    return restore_distribution(form, np.frombuffer(data, np.uint8)[None], None)


class _NoCodec(Exception):
    """Raised with the name of a nested class that has no codec."""


def _flatten(value: Any, chunks: list[bytes], pad: int, depth: int) -> Form:
    """Returns the form of a distribution or field, and appends its tensors' bytes to `chunks`.

    Each tensor gains `pad` leading dimensions of size 1.
    """
    if depth >= limits.NESTING:
        limits.check("the nesting of a distribution", depth + 1, limits.NESTING)
    codec = _by_type.get(type(value))
    if codec is not None:
        fields = []
        for name, field in codec.encode(value).items():
            if type(field) is torch.Tensor and not pad:  # A shortcut for the usual case.
                form, data = capture_tensor(field)
                chunks.append(data)
            else:
                form = _flatten(field, chunks, pad, depth + 1)
            fields.append((name, form))
        return ("family", codec.name, tuple(fields))
    if isinstance(value, Unsqueezed):
        return _flatten(value.field, chunks, pad + value.dimensions, depth)
    if isinstance(value, Distribution | Transform):
        raise _NoCodec(type(value).__name__)
    if isinstance(value, list | tuple):
        return ("list", *(_flatten(item, chunks, pad, depth + 1) for item in value))
    if isinstance(value, float):
        value = torch.tensor(value, device="cpu")
    if isinstance(value, torch.Tensor):
        form, data = capture_tensor(value)
    elif isinstance(value, np.ndarray | np.generic):
        form, data = capture_array(value, "tensor")
    else:
        try:
            return ("constant", json.dumps(value, sort_keys=True))
        except TypeError:
            raise UnstorableError(f"a codec returned a {type(value).__qualname__}") from None
    chunks.append(data)
    return ("tensor", form[1], (1,) * pad + form[2])


class _Builder:
    """Rebuilds the objects that a form describes, reading a byte matrix from left to right.

    Each tensor gets the dimensions `leading` in front of its own shape.
    """

    def __init__(
        self, rows: np.ndarray, leading: tuple[int, ...], device: torch.device | None
    ) -> None:
        self._rows, self._leading, self._device = rows, leading, device
        self._used = 0

    def build(self, form: Form) -> Any:
        kind = form[0]
        if kind in forms.ARRAYS:
            rows, item = self._rows, _item(form)
            if item.itemsize:
                array: np.ndarray = np.ndarray(len(rows), item, rows, self._used, rows.shape[1:])
                tensor = to_tensor(array.copy(), form[1])
            else:
                tensor = stack_rows(form, rows[:, :0].copy())
            self._used += item.itemsize
            if len(self._leading) != 1:
                tensor = tensor.reshape(self._leading + form[2])
            return tensor if self._device is None else to_device(tensor, self._device)
        if kind == "constant":
            return json.loads(form[1])
        if kind == "list":
            return [self.build(item) for item in form[1:]]
        if kind == "opaque":
            raise UnknownFamilyError(
                f"the parameters of {form[1]!r} weren't stored: it had no codec; "
                "call tracestore.register_codec before generating"
            )
        if form[1] not in _by_name:
            raise UnknownFamilyError(
                f"the family {form[1]!r} has no codec in this process; "
                "call tracestore.register_codec as the program that wrote it did"
            )
        return _by_name[form[1]].decode(**{name: self.build(field) for name, field in form[2]})


@lru_cache(maxsize=1024)
def _item(form: Form) -> np.dtype:
    """Returns the numpy dtype of which one item is a whole array of this form."""
    return np.dtype((forms.CARRIERS[form[1]], form[2]))


def _codec(family: type, name: str, encode: Any, decode: Callable[..., Any] | None) -> Codec:
    if callable(encode):
        return Codec(family, name, encode, decode or family)
    names = encode.split() if isinstance(encode, str) else list(encode)

    def attributes(instance: Any) -> dict[str, Any]:
        return {field: getattr(instance, field) for field in names}

    return Codec(family, name, attributes, decode or family, tuple(dict.fromkeys(names)))


def _capture_categorical(instance: Any) -> tuple[Form, bytes]:
    """Returns what the codec of `Categorical` would, but faster."""
    parameter = instance._param
    form, data = capture_tensor(parameter)
    given = "probs" if parameter is instance.__dict__.get("probs") else "logits"
    return ("family", "Categorical", ((given, form),)), data


def _install(codec: Codec) -> None:
    _by_type[codec.family] = _by_name[codec.name] = codec


_BUILT_IN_NAMES = {name for _, name, _, _ in BUILT_IN}
install_codecs([_codec(*entry) for entry in BUILT_IN])
