"""Converts tensors and arrays to bytes and back, without changing a bit."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnstorableError
from tracestore.trace import limits
from tracestore.trace.forms import CARRIERS, Form

_NAMES = {getattr(torch, name): name for name in CARRIERS}
FLOAT_SCALAR: Form = ("tensor", "float32", ())
_INTEGER_SCALAR: Form = ("tensor", "int64", ())
_pack_float, _pack_integer = struct.Struct("<f").pack, struct.Struct("<q").pack
_FLOAT32, _INT64 = torch.float32, torch.int64


def capture_tensor(tensor: torch.Tensor) -> tuple[Form, bytes]:
    """Returns a tensor's form and a copy of its bytes, which later changes to it don't affect."""
    dtype, ndim = tensor.dtype, tensor.ndim
    if not ndim and dtype is _FLOAT32:
        number = tensor.item()
        if number == number:  # Converting to a double would change the bits of some NaNs.
            return FLOAT_SCALAR, _pack_float(number)
    elif not ndim and dtype is _INT64:
        return _INTEGER_SCALAR, _pack_integer(tensor.item())
    if dtype not in _NAMES:
        raise UnstorableError(f"a tensor of {dtype} can't be stored")
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):
        array = _copy_to_numpy(tensor)
    if array.nbytes > limits.TRACE_BYTES or ndim > limits.DIMENSIONS:
        _check_size(array)
    return ("tensor", _NAMES[dtype], array.shape), array.tobytes()


def capture_array(array: Any, kind: str) -> tuple[Form, bytes]:
    """Returns the form and the bytes of a numpy array or a number.

    `kind` is the type that it will be read back as: "tensor", "ndarray" or "number".
    """
    if isinstance(array, np.ma.MaskedArray):
        raise UnstorableError("a masked array can't be stored; store its data and its mask")
    array = np.asarray(array)
    if array.dtype.name not in CARRIERS:
        raise UnstorableError(f"an array of {array.dtype} can't be stored")
    _check_size(array)
    data = array.astype(CARRIERS[array.dtype.name], copy=False).tobytes()
    return (kind, array.dtype.name, array.shape), data


def to_tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    """Wraps an array, whose dtype is `CARRIERS[dtype]`, as a tensor of `dtype` without copying."""
    if dtype == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def view_rows(form: Form, rows: np.ndarray) -> np.ndarray:
    """Views an [n, bytes] matrix as an [n, *shape] numpy array of the values of one form."""
    return rows.reshape(-1).view(CARRIERS[form[1]]).reshape(len(rows), *form[2])


def stack_rows(form: Form, rows: np.ndarray) -> torch.Tensor:
    """Views an [n, bytes] matrix as an [n, *shape] tensor, which may share its memory."""
    return to_tensor(view_rows(form, rows), form[1])


def restore_array(form: Form, data: bytes) -> Any:
    """Returns a new tensor, numpy array or number from its form and its bytes."""
    kind, dtype, shape = form
    array = np.frombuffer(data, CARRIERS[dtype]).reshape(shape).copy()
    if kind == "tensor":
        return to_tensor(array, dtype)
    return array if kind == "ndarray" else array.item()


def _copy_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Converts a tensor that `Tensor.numpy` refuses, such as one with gradients or on a GPU."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        raise UnstorableError("only dense tensors that hold data can be stored")
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    return (plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain).numpy()


def _check_size(array: np.ndarray) -> None:
    limits.check("the size of a value in bytes", array.nbytes, limits.TRACE_BYTES)
    limits.check("the number of dimensions of a value", array.ndim, limits.DIMENSIONS)
