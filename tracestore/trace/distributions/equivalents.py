"""Converts other libraries' distributions to the equivalent families that are stored.

Pyro's `Normal` is stored as torch's, and sbi's `BoxUniform` as an `Independent` of a `Uniform`, so
that reading them needs neither library.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

from torch.distributions import Distribution

#: The module to import when a library's distribution is first seen. Its function `equivalent`
#: converts the outermost object only, and returns unknown ones unchanged.
_PLUGINS = {
    "pyro": "tracestore.interop.pyro.families",
    "sbi": "tracestore.interop.sbi_priors",
}


def to_stored(distribution: Any) -> Any:
    """Converts a distribution and its parts to the classes that are stored, sharing its tensors."""
    if not isinstance(distribution, Distribution):
        return distribution
    library = type(distribution).__module__.partition(".")[0]
    if library in _PLUGINS and (other := _converter(library)(distribution)) is not distribution:
        return to_stored(other)
    return map_parts(distribution, to_stored)


def as_distribution(thing: Any) -> Any:
    """Applies `to_stored`, and also converts objects that only act like a distribution.

    An example is sbi's posterior.
    """
    library = type(thing).__module__.partition(".")[0]
    if library in _PLUGINS and not isinstance(thing, Distribution):
        return _converter(library)(thing)
    return to_stored(thing)


def map_parts(distribution: Any, convert: Callable[[Any], Any]) -> Any:
    """Applies `convert` to the distributions inside another, which is copied if any changes."""
    changed: dict[str, Any] = {}
    for name, field in vars(distribution).items():
        if isinstance(field, Distribution):
            if (part := convert(field)) is not field:
                changed[name] = part
        elif type(field) is list and field and isinstance(field[0], Distribution):
            changed[name] = [convert(part) for part in field]
    return recast(distribution, type(distribution), **changed) if changed else distribution


def recast(distribution: Any, family: type, /, **changed: Any) -> Any:
    """Returns a shallow copy of a distribution, with another class and `changed` attributes."""
    # A constructor would normalize and broadcast again, which costs time and moves the last bits.
    copy: Any = object.__new__(family)
    vars(copy).update(vars(distribution), **changed)
    return copy


@cache
def _converter(library: str) -> Callable[[Any], Any]:
    return importlib.import_module(_PLUGINS[library]).equivalent
