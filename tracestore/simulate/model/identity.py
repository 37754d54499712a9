"""Describes a model by its qualified name and its arguments, the same in every process."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import inspect
import logging
import sys
from collections.abc import Mapping, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from tracestore.redaction import without_text
from tracestore.trace.distributions.codecs import capture_as_given
from tracestore.trace.values import capture_value

_DEPTH = 6
_SHOWN = 200
#: Other libraries' objects may print anything, such as a password, without quotes.
_PLAIN_REPRS = {"builtins", "datetime", "decimal", "fractions", "numpy", "torch"}


@dataclasses.dataclass(frozen=True)
class Call:
    """A model with its arguments, in words such as `physics.decay(3, noise=0.1)`.

    Attributes:
        public: The description that is stored and shown. It has a digest in place of each text.
        private: The description with the texts. The ids of traces are made from its digest.
    """

    public: str
    private: str = dataclasses.field(repr=False)

    def spellings(self) -> tuple[str, ...]:
        """Returns the descriptions that a stored job of this call can have, in any release."""
        return self.public, self.private, without_text(self.private)


def describe_call(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    """Returns the description of a model with its arguments."""
    describer = _Describer()
    name, arguments = describer.call(model, args, kwargs)
    public = without_text(_shorten(describer.quote_reprs(arguments)))
    return Call(f"{name}({public})", f"{name}({_shorten(arguments)})")


def arguments_digest(
    model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], vectorized: bool
) -> str:
    """Returns a digest of a call's arguments, the same whether they are given by position or name
    or left at their defaults. A vectorized model's number of traces is left out."""
    model, args, kwargs = _unwrapped(model, args, kwargs)
    arguments: Any = args, kwargs
    if callable(model):  # A pyprob model isn't.
        with suppress(TypeError, ValueError):  # Native code may have no signature.
            bound = inspect.signature(model).bind(*[None] * vectorized, *args, **kwargs)
            bound.apply_defaults()
            arguments = dict(list(bound.arguments.items())[vectorized:])
    return hashlib.sha256(ascii(describe_value(arguments)).encode()).hexdigest()[:16]


def describe_value(value: Any) -> str:
    """Returns a short description of a value, which is the same in every process."""
    return _shorten(_Describer().value(value, 0))


class _Describer:
    """Describes values, and collects the reprs of those that it knows nothing about."""

    def __init__(self) -> None:
        self._reprs: set[str] = set()

    def call(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str, str]:
        """Returns the model's name and the description of its arguments."""
        model, args, kwargs = _unwrapped(model, args, kwargs)
        parts = [self.value(value, 0) for value in args]
        parts += [f"{name}={self.value(kwargs[name], 0)}" for name in sorted(kwargs)]
        return _qualified_name(model), ", ".join(parts)

    def quote_reprs(self, description: str) -> str:
        """Puts the collected reprs in quotes, so that they are hidden as any other text is."""
        for text in sorted(self._reprs):
            description = description.replace(text, repr(text))
        return description

    def value(self, value: Any, depth: int) -> str:
        inner = functools.partial(self.value, depth=depth + 1)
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
            name, arguments = self.call(value, (), {})
            return f"{name}({_shorten(arguments)})"
        if isinstance(value, Mapping):
            pairs = (f"{inner(key)}: {inner(item)}" for key, item in value.items())
            return "{" + ", ".join(sorted(pairs)) + "}"
        if isinstance(value, Set):
            return "{" + ", ".join(sorted(map(inner, value))) + "}"
        if isinstance(value, np.ndarray):
            return self.value(value.tolist(), depth)
        if isinstance(value, list | tuple):
            return "[" + ", ".join(map(inner, value)) + "]"
        if isinstance(value, logging.Logger):  # Its attributes lead to every logger of the process.
            return f"<logger {value.name}>"
        if isinstance(value, torch.distributions.Distribution):
            # Its attributes grow with use, as when probs are worked out from logits.
            form, data = capture_as_given(value)
            if form[0] != "opaque":
                digest = xxhash.xxh3_64_hexdigest(repr(form).encode() + data)
                return f"<{type(value).__name__} {digest}>"
        if (contents := _contents(value)) is not None:
            return _qualified_name(value) + inner(contents)
        if " at 0x" in (text := repr(value)):
            return _qualified_name(value)
        if type(value).__module__.partition(".")[0] not in _PLAIN_REPRS:
            self._reprs.add(text)
        return text


def _unwrapped(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Returns the function within any `functools.partial`, with all its arguments."""
    while isinstance(model, functools.partial):
        model, args, kwargs = model.func, (*model.args, *args), {**model.keywords, **kwargs}
    return model, args, kwargs


def _contents(value: Any) -> Any:
    """Returns the weights, array or attributes that an object holds, or None if it shows none."""
    if isinstance(value, torch.nn.Module):
        return value.state_dict()
    if hasattr(value, "__array__"):  # Such as a data frame, whose repr leaves rows out.
        return np.asarray(value)
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    if not hasattr(value, "__dict__"):
        return None
    return {
        name: held
        for name, held in vars(value).items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _qualified_name(thing: Any) -> str:
    if inspect.ismethod(thing):
        return f"{_qualified_name(type(thing.__self__))}.{thing.__name__}"
    if not hasattr(thing, "__qualname__"):
        thing = type(thing)
    module = getattr(thing, "__module__", None) or ""
    if module in ("__main__", "__mp_main__"):  # A script has the name that importing it gives.
        module = Path(getattr(sys.modules.get(module), "__file__", None) or "__main__").stem
    return f"{module}.{thing.__qualname__}"


def _shorten(text: str) -> str:
    if len(text) <= _SHOWN:
        return text
    return f"{text[:_SHOWN]}... {xxhash.xxh3_64_hexdigest(text.encode(errors='replace'))}"
