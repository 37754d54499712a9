"""Other libraries' distributions, as the equivalent families that are stored in their place.

Pyro's `Normal` is stored as torch's, and sbi's `BoxUniform` as an `Independent` of a `Uniform`, so
that reading them needs neither library.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

from torch.distributions import Distribution

#: For each library, the plug-in that is loaded when one of its distributions is first met. Its
#: `equivalent(distribution)` converts the outermost object only, or returns it as it is.
_PLUGINS = {
    "pyro": "tracestore.interop.pyro.families",
    "sbi": "tracestore.interop.sbi_priors",
}


def to_stored(distribution: Any) -> Any:
    """The distribution with every part of it in the class that is stored. It shares its tensors."""
    if not isinstance(distribution, Distribution):
        return distribution
    library = type(distribution).__module__.partition(".")[0]
    if library in _PLUGINS and (other := _converter(library)(distribution)) is not distribution:
        return to_stored(other)
    return map_parts(distribution, to_stored)


def as_distribution(thing: Any) -> Any:
    """Like `to_stored`, but also for what only acts as a distribution, such as sbi's posterior."""
    library = type(thing).__module__.partition(".")[0]
    if library in _PLUGINS and not isinstance(thing, Distribution):
        return _converter(library)(thing)
    return to_stored(thing)


def map_parts(distribution: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts the distributions that another one holds, in a copy if any of them changes."""
    changed: dict[str, Any] = {}
    for name, field in vars(distribution).items():
        if isinstance(field, Distribution):
            if (part := convert(field)) is not field:
                changed[name] = part
        elif type(field) is list and field and isinstance(field[0], Distribution):
            changed[name] = [convert(part) for part in field]
    return recast(distribution, type(distribution), **changed) if changed else distribution


def recast(distribution: Any, family: type, /, **changed: Any) -> Any:
    """A shallow copy as an instance of `family`."""
    # A constructor would normalize and broadcast again, which costs time and moves the last bits.
    copy: Any = object.__new__(family)
    vars(copy).update(vars(distribution), **changed)
    return copy


@cache
def _converter(library: str) -> Callable[[Any], Any]:
    return importlib.import_module(_PLUGINS[library]).equivalent
