"""Converts Python values, arrays and tensors to the plain values that JSON can hold."""

from __future__ import annotations

import json
from typing import Any

import numpy as np


def as_json(value: Any) -> Any:
    """Returns a value as it would read back from JSON, with arrays as lists and bytes as text.

    Raises TypeError or ValueError if the value has no JSON form.
    """
    return json.loads(json.dumps(value, default=_convert))


def _convert(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "tolist") and not isinstance(value, np.longdouble | np.clongdouble):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} isn't a JSON value")
