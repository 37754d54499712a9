"""Reads pyprob's pickles as data. No name in a pickle is imported, and none is called.

Tensors become `Array`s and every other object a `Placeholder` that holds its attributes.
"""

from __future__ import annotations

import io
import math
import pickle
import re
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from tracestore.errors import UnstorableError
from tracestore.trace import limits
from tracestore.trace.forms import CARRIERS, Form
from tracestore.trace.tensors import restore_array


class Array(NamedTuple):
    """Holds a tensor from a pickle, as its stored form and its bytes."""

    form: Form
    data: bytes


class Placeholder:
    """Holds the attributes of a pickled object. A subclass has the name of the object's class."""


class _ForeignObject(Placeholder):
    """Replaces an object of any class. It accepts any pickled state, and runs nothing."""

    _arguments: tuple[Any, ...] = ()
    _state: Any = None

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._arguments = arguments

    def __setstate__(self, state: Any) -> None:
        if type(state) is dict:
            vars(self).update(state)
        else:
            self._state = state

    def __call__(self, *arguments: Any) -> _ForeignObject:
        return self

    def _ignore(self, *items: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore


class PickleLoader:
    """Loads pickles safely. It has its own placeholder classes, since a pickle can alter them."""

    def __init__(self) -> None:
        self._classes = dict(_UNDERSTOOD)

    def loads(self, data: bytes) -> Any:
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.classes = self._classes
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    classes: dict[tuple[str, str], Any]

    def find_class(self, module: str, name: str) -> Any:
        found = self.classes.get((module, name))
        if found is None:
            # The commonest classes pickle as plain attributes, which restore without a call.
            base = Placeholder if module in _ORDINARY else _ForeignObject
            found = self.classes[module, name] = type(name, (base,), {"__module__": module})
        return found


def plain(value: Any, depth: int = 0) -> Any:
    """Returns a loaded value with real tensors and arrays. Other placeholders stay unchanged."""
    limits.check("the nesting of a value", depth, limits.NESTING)
    kind = type(value)
    if kind is Array:
        return restore_array(*value)
    if kind is list or kind is tuple:
        return kind(plain(item, depth + 1) for item in value)
    if kind is dict or kind is OrderedDict:
        return {plain(key, depth + 1): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, _ForeignObject) and kind.__module__.startswith("numpy."):
        return _numpy_value(value)
    return value


def _numpy_value(value: _ForeignObject) -> Any:
    """Rebuilds a pickled numpy array or scalar from its placeholder."""
    match type(value).__name__, value._arguments, value._state:
        case "scalar", (dtype, bytes(data)), _:
            return np.frombuffer(data, _numpy_dtype(dtype))[0]
        case "_reconstruct", (holder, *_), (_, shape, dtype, fortran, data) if (
            holder.__name__ == "ndarray"
        ):
            dtype = _numpy_dtype(dtype)
            return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
        case "_frombuffer", (data, dtype, shape, order), _:
            return np.frombuffer(data, _numpy_dtype(dtype)).reshape(shape, order=order)
    return value


def _numpy_dtype(stand_in: _ForeignObject) -> np.dtype:
    code, byte_order = stand_in._arguments[0], stand_in._state[1]
    if not re.fullmatch(r"[biufcU]\d+", code):
        raise UnstorableError(f"an array of the numpy type {code!r} can't be stored")
    return np.dtype(byte_order + code)


class _Storage(NamedTuple):
    dtype: str
    data: bytes


_STORAGE_DTYPES = {
    b"Bool": "bool",
    b"Byte": "uint8",
    b"Char": "int8",
    b"Short": "int16",
    b"Int": "int32",
    b"Long": "int64",
    b"Half": "float16",
    b"BFloat16": "bfloat16",
    b"Float": "float32",
    b"Double": "float64",
    b"ComplexFloat": "complex64",
    b"ComplexDouble": "complex128",
}
# torch.save's old format is five small pickles, a count and the numbers. The fourth pickle names
# the type of the storage, and the fifth is a list of one key.
_STORAGE_TYPE = re.compile(rb"ctorch[.a-z]*\n(\w+)Storage\n")
_KEY_LIST = re.compile(rb"Q\.\x80\x02\]q\x00X.\x00\x00\x00\w+q\x01a\.", re.DOTALL)
_HEAD_BYTES = 512


def _storage(payload: bytes) -> _Storage | None:
    """Replaces torch's `_load_from_bytes`, and returns a storage's dtype and bytes."""
    named = _STORAGE_TYPE.search(payload, 0, _HEAD_BYTES)
    keys = named and _KEY_LIST.search(payload, named.end(), _HEAD_BYTES)
    if not named or not keys:
        raise ValueError("a tensor isn't in torch's format")
    dtype, start = _STORAGE_DTYPES.get(named[1]), keys.end() + 8
    if dtype is None:  # A quantized or untyped storage is only passed on to a placeholder.
        return None
    count = int.from_bytes(payload[start - 8 : start], "little")
    if count * CARRIERS[dtype].itemsize != len(payload) - start:
        raise ValueError("a tensor has the wrong number of bytes")
    return _Storage(dtype, payload[start:])


def _tensor(
    storage: _Storage,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool = False,
    hooks: Any = None,
    flags: Any = None,
) -> Array:
    """Replaces torch's `_rebuild_tensor`, and copies a tensor's elements out of its storage."""
    if type(storage) is not _Storage:
        raise ValueError("a tensor has no storage")
    dtype, data = storage
    carrier = CARRIERS[dtype]
    size = carrier.itemsize
    if shape == () and len(data) == size and not offset and not flags:  # Most are such scalars.
        return Array(("tensor", dtype, ()), data)
    count = math.prod(map(int, shape))
    limits.check("the size of a value in bytes", count * size, limits.TRACE_BYTES)
    limits.check("the number of dimensions of a value", len(shape), limits.DIMENSIONS)
    if not count:
        return Array(("tensor", dtype, np.empty(shape, carrier).shape), b"")
    if not data or offset < 0:
        raise ValueError("a tensor lies outside its storage")
    # numpy refuses a view that reaches past the buffer.
    view = np.ndarray(shape, carrier, data, offset * size, [int(step) * size for step in strides])
    if flags:  # torch conjugates and negates lazily.
        view = view.conj() if flags.get("conj") else view
        view = -view if flags.get("neg") else view
    return Array(("tensor", dtype, view.shape), view.tobytes())


#: The modules whose classes pickle as plain attributes.
_ORDINARY = (
    "pyprob.trace",
    *(f"pyprob.distributions.{name}" for name in ("normal", "uniform", "categorical")),
    *(f"torch.distributions.{name}" for name in ("normal", "uniform", "categorical")),
)
#: The safe replacements for the functions and classes whose results are needed.
_UNDERSTOOD: dict[tuple[str, str], Any] = {
    ("torch.storage", "_load_from_bytes"): _storage,
    ("torch._utils", "_rebuild_tensor"): _tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *rest: tensor,
    ("torch", "Size"): tuple,
    ("builtins", "complex"): complex,
    ("collections", "OrderedDict"): OrderedDict,
    ("collections", "Counter"): dict,
    ("collections", "defaultdict"): lambda *factory: {},
}
