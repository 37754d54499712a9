"""How a job recognizes its model: by qualified name and arguments, not by code."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import logging
import sys
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from tracestore.trace.distributions.codecs import capture_as_given
from tracestore.trace.values import capture_value

_DEPTH = 6
_SHOWN = 200


def describe_call(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    """A text such as `physics.decay(3, noise=0.1)` that is the same in every process."""
    while isinstance(model, functools.partial):
        model, args, kwargs = model.func, (*model.args, *args), {**model.keywords, **kwargs}
    parts = [_describe(value, 0) for value in args]
    parts += [f"{name}={_describe(kwargs[name], 0)}" for name in sorted(kwargs)]
    return f"{_qualified_name(model)}({_shorten(', '.join(parts))})"


def describe_value(value: Any) -> str:
    return _shorten(_describe(value, 0))


def _qualified_name(thing: Any) -> str:
    if inspect.ismethod(thing):
        return f"{_qualified_name(type(thing.__self__))}.{thing.__name__}"
    if not hasattr(thing, "__qualname__"):
        thing = type(thing)
    module = getattr(thing, "__module__", None) or ""
    if module in ("__main__", "__mp_main__"):  # A script has the name that importing it gives.
        module = Path(getattr(sys.modules.get(module), "__file__", None) or "__main__").stem
    return f"{module}.{thing.__qualname__}"


def _describe(value: Any, depth: int) -> str:
    if isinstance(value, torch.Tensor | np.ndarray) and value.dtype != object:
        if isinstance(value, torch.Tensor):
            data = capture_value(value.to_dense())[1]
        else:
            data = value.tobytes()
        return f"<{value.dtype}{list(value.shape)} {xxhash.xxh3_64_hexdigest(data)}>"
    if isinstance(value, np.generic):
        return repr(value.item())
    if value is None or isinstance(value, str | bytes | int | float | complex | enum.Enum):
        return repr(value)
    if inspect.ismodule(value):
        return value.__name__
    if inspect.isroutine(value) or inspect.isclass(value) or depth > _DEPTH:
        return _qualified_name(value)
    if isinstance(value, functools.partial):
        return describe_call(value, (), {})
    if isinstance(value, Mapping):
        pairs = (f"{_describe(k, depth + 1)}: {_describe(v, depth + 1)}" for k, v in value.items())
        return "{" + ", ".join(sorted(pairs)) + "}"
    if isinstance(value, Set):
        return "{" + ", ".join(sorted(_describe(item, depth + 1) for item in value)) + "}"
    if isinstance(value, np.ndarray):
        return _describe(value.tolist(), depth)
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_describe(item, depth + 1) for item in value) + "]"
    if isinstance(value, logging.Logger):  # Its attributes lead to every logger of the process.
        return f"<logger {value.name}>"
    if isinstance(value, torch.distributions.Distribution):
        # Its attributes grow with use, as when probs are worked out from logits.
        form, data = capture_as_given(value)
        if form[0] != "opaque":
            return (
                f"<{type(value).__name__} {xxhash.xxh3_64_hexdigest(repr(form).encode() + data)}>"
            )
    if isinstance(value, torch.nn.Module):
        return _qualified_name(value) + _describe(value.state_dict(), depth + 1)
    if hasattr(value, "__array__"):  # Such as a data frame, whose repr leaves rows out.
        return _qualified_name(value) + _describe(np.asarray(value), depth + 1)
    if dataclasses.is_dataclass(value):
        fields = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return _qualified_name(value) + _describe(fields, depth + 1)
    if hasattr(value, "__dict__"):
        settings = {
            name: held
            for name, held in vars(value).items()
            if not isinstance(getattr(type(value), name, None), functools.cached_property)
        }
        return _qualified_name(value) + _describe(settings, depth + 1)
    text = repr(value)
    return _qualified_name(value) if " at 0x" in text else text


def _shorten(text: str) -> str:
    if len(text) <= _SHOWN:
        return text
    return f"{text[:_SHOWN]}... {xxhash.xxh3_64_hexdigest(text.encode(errors='replace'))}"
