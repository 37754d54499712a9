"""Converts the values of variables to bytes and back. Anything but an array is stored as JSON."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch

from tracestore.errors import CorruptDatasetError, FormatVersionError, UnstorableError
from tracestore.trace import forms, limits
from tracestore.trace.forms import Form
from tracestore.trace.rounding import check_floats
from tracestore.trace.tensors import capture_array, capture_tensor, restore_array


def capture_numeric(value: Any) -> tuple[Form, bytes]:
    """Returns the form and the bytes of a choice or observation, which is read back as a tensor."""
    if hasattr(value, "to_numpy"):  # torch would index a pandas Series by its labels.
        value = _from_pandas(value)
    if isinstance(value, np.ndarray | np.generic):
        return capture_array(value, "tensor")
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise UnstorableError(f"a {type(value).__name__} isn't a tensor or numbers") from None
    if tensor is not value and (tensor.is_floating_point() or tensor.is_complex()):
        check_floats(value, tensor)
    return capture_tensor(tensor)


def numeric_tensor(value: Any) -> torch.Tensor:
    """Returns the tensor that a choice or an observation would be after storing and reading it."""
    return restore_array(*capture_numeric(value))


def capture_value(value: Any) -> tuple[Form, bytes]:
    """Returns the form and the bytes of a tag or a result, which is read back in its own type."""
    if isinstance(value, torch.Tensor):
        return capture_tensor(value)
    if hasattr(value, "to_numpy"):
        value = _from_pandas(value)
    if isinstance(value, np.ndarray):
        return capture_array(value, "ndarray")
    if isinstance(value, float | complex | np.number | np.bool_) or (
        isinstance(value, int) and -(2**63) <= value < 2**63
    ):
        return capture_array(value, "number")
    text = json.dumps(_to_json(value, 0), separators=(",", ":")).encode()
    limits.check_items(text)
    return forms.JSON, text


def restore_value(form: Form, data: bytes) -> Any:
    """Returns a new copy of a variable's value from its form and its bytes."""
    if form != forms.JSON:
        return restore_array(form, data)
    try:
        limits.check_items(data)
        return _from_json(json.loads(data), 0)
    except forms.UnknownFormError as error:
        raise FormatVersionError.found("a stored value", str(error)) from None
    except (ValueError, TypeError, RecursionError, UnstorableError) as error:
        raise CorruptDatasetError(f"a stored value is malformed: {error}") from None


def exact_array(numbers: Any) -> np.ndarray:
    """Converts like `np.asarray`, but to objects if floats would round large integers."""
    array = np.asarray(numbers)
    if array.dtype.kind in "fc" and (large := abs(array) >= 2**53).any():
        objects = np.array(numbers, object)
        if any(isinstance(n, Integral) and int(n) != float(n) for n in objects[large]):
            return objects
    return array


def _from_pandas(value: Any) -> np.ndarray:
    """Converts a pandas object to an array of numbers, even if its columns differ in type."""
    array = np.asarray(value.to_numpy())
    if array.dtype.kind == "f" and hasattr(value, "iloc") and (abs(array) >= 2**53).any():
        exact = exact_array(value.astype(object).to_numpy().tolist())  # A column may be integers.
        return exact if exact.dtype == object else array
    return exact_array(array.tolist()) if array.dtype == object else array


def _to_json(value: Any, depth: int) -> Any:
    """Converts a value to JSON types, wrapping the others as in {"tuple": [1, 2]}.

    A dict is wrapped too, so a user's value can never be mistaken for such a wrapper.
    """
    limits.check("the nesting of a value", depth, limits.NESTING)
    if isinstance(value, np.generic) and not isinstance(value, np.longdouble):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [_to_json(item, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        return {"dict": [[_to_json(x, depth + 1) for x in pair] for pair in value.items()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.Tensor | np.ndarray | complex):
        form, data = capture_value(value)
        return {"array": [form, base64.b64encode(data).decode()]}
    raise UnstorableError(
        f"a {type(value).__qualname__} can't be stored; "
        "use tensors, arrays, numbers, text, or lists and dicts of these"
    )


def _from_json(raw: Any, depth: int) -> Any:
    """Rebuilds the value that `_to_json` converted."""
    if depth > limits.NESTING:
        raise ValueError(f"nesting is past the limit of {limits.NESTING}")
    match raw:
        case list():
            return [_from_json(item, depth + 1) for item in raw]
        case {"tuple": list(items)}:
            return tuple(_from_json(items, depth))
        case {"dict": list(pairs)}:
            return dict(_from_json(pair, depth) for pair in pairs)
        case {"bytes": str(text)}:
            return base64.b64decode(text)
        case {"array": [["tensor" | "ndarray" | "number", *_] as form, str(text)]}:
            return restore_array(forms.parse(form), base64.b64decode(text))
        case dict() if len(raw) == 1 and not raw.keys() & {"tuple", "dict", "bytes", "array"}:
            raise forms.UnknownFormError(f"the type {next(iter(raw))!r}")
        case dict():
            raise ValueError("an object names no known type")
    return raw
