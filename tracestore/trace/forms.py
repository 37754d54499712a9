"""Defines forms, which say how stored bytes are to be read.

A form is a nested tuple, and is written to disk as JSON lists:

    ("tensor" | "ndarray" | "number", dtype, shape)    an array, and the type that it is read as
    ("json",)                                          a value kept as text
    ("constant", json_text)                            a setting that is part of the form
    ("list", form, ...)                                a list of forms
    ("family", name, ((field, form), ...))             a distribution or a transform
    ("opaque", name)                                   a family that had no codec

The bytes that a form describes are those of its arrays, depth first, in C order and little-endian.
"""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tracestore.trace import limits

Form = tuple[Any, ...]
Fields = tuple[tuple[str, Form], ...]

ARRAYS = ("tensor", "ndarray", "number")
JSON: Form = ("json",)

_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
#: The numpy dtype that holds each stored dtype. numpy has no bfloat16, so uint16 holds its bits.
CARRIERS: dict[str, np.dtype] = {name: np.dtype(name) for name in _NUMPY_NAMES.split()}
CARRIERS["bfloat16"] = np.dtype("uint16")


class UnknownFormError(ValueError):
    """Raised for a valid form that names a dtype or a kind which this release doesn't know."""


def walk(form: Form | None, path: str = "") -> Iterator[tuple[str, Form]]:
    """Yields every form within `form`, depth first, with its dotted path."""
    if form is None:
        return
    yield path, form
    if form[0] in ("family", "list"):
        for name, child in form[2] if form[0] == "family" else enumerate(form[1:]):
            yield from walk(child, f"{path}.{name}" if path else str(name))


def size(form: Form | None) -> int:
    """Returns the total number of bytes in a form's arrays."""
    if form is not None and form[0] in ARRAYS:
        return CARRIERS[form[1]].itemsize * math.prod(form[2])
    if form is None or form[0] not in ("family", "list"):
        return 0
    return sum(size(leaf) for _, leaf in walk(form) if leaf[0] in ARRAYS)


def extent(shape: Iterable[int]) -> int:
    """Returns the number of elements in a shape, counting an empty dimension as one.

    Limits apply to this number, because an empty array takes no bytes however large its other
    dimensions are.
    """
    return math.prod(max(n, 1) for n in shape)


def as_float32(data: bytes, dtype: str) -> bytes:
    """Converts an array's bytes to float32 for `latents()`. A complex number is two floats."""
    # This is a shortcut for the common case of one small integer, such as a category.
    if dtype == "int64" and len(data) == 8 and data[3:] == bytes(5):
        return struct.pack("<f", int.from_bytes(data, "little"))
    array = np.frombuffer(data, CARRIERS[dtype])
    if dtype == "bfloat16":
        return (array.astype(np.uint32) << 16).tobytes()
    if dtype in ("float64", "complex128"):
        with np.errstate(over="ignore", invalid="ignore"):
            return array.view(np.float64).astype(np.float32).tobytes()
    return data if dtype == "complex64" else array.astype(np.float32).tobytes()


def parse(raw: Any, depth: int = 0) -> Form:
    """Returns the form that parsed JSON describes. Raises ValueError if it is malformed."""
    if depth > limits.NESTING:
        raise ValueError(f"nesting is past the limit of {limits.NESTING}")
    match raw:
        case ["tensor" | "ndarray" | "number" as kind, str(dtype), list(shape)]:
            if dtype not in CARRIERS:
                raise UnknownFormError(f"the dtype {dtype!r}")
            if len(shape) > limits.DIMENSIONS or any(type(n) is not int or n < 0 for n in shape):
                raise ValueError("a shape is malformed")
            if extent(shape) > limits.TRACE_BYTES or (kind == "number" and shape):
                raise ValueError("a shape is past the limit")
            return (kind, dtype, tuple(shape))
        case ["json"]:
            return JSON
        case ["constant", str(text)]:
            json.loads(text)
            return ("constant", text)
        case ["opaque", str(name)]:
            return ("opaque", name)
        case ["list", *items]:
            return ("list", *(parse(item, depth + 1) for item in items))
        case ["family", str(name), list(fields)]:
            return ("family", name, parse_fields(fields, depth + 1))
        case [str(word), *_] if word not in (*ARRAYS, "json", "constant", "opaque", "family"):
            raise UnknownFormError(f"the form {word!r}")
    raise ValueError("a form is malformed")


def parse_fields(raw: list[Any], depth: int = 0) -> Fields:
    """Returns the (name, form) pairs that parsed JSON describes. Raises ValueError if malformed."""
    if not all(type(pair) is list and len(pair) == 2 and type(pair[0]) is str for pair in raw):
        raise ValueError("a field is malformed")
    return tuple((name, parse(form, depth)) for name, form in raw)
