"""A quick way to record the commonest variable: a float32 scalar whose parameters, if any, are
float32 scalars too. They may also all have the shape [1], as those of PPX simulators do.

Between a model's own calls to torch, our code runs with cold caches and several times slower. So
only the numbers are read then, and the variables are built together after the run.
"""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

import torch

from tracestore.trace.distributions.codecs import Codec, codec_of
from tracestore.trace.site import CACHED_SITES, Site, make_site
from tracestore.trace.variable import Variable, from_bytes

#: The address, name, kind, codec and rank, and the value followed by the parameters.
Scalars = tuple[str, str | None, str, Codec | None, int, list[float]]

_TENSOR, _FLOAT32 = torch.Tensor, torch.float32


def read_scalars(
    address: str, name: str | None, kind: str, value: Any, prior: Any
) -> Scalars | None:
    """Returns the numbers of a scalar variable, or None for any other sort of variable."""
    codec, numbers = codec_of(type(prior)), []
    attributes = codec.attributes if codec else ()
    if prior is not None and not attributes:
        return None
    if type(value) is not _TENSOR or ((rank := value.ndim) and value.shape != (1,)):
        return None
    for attribute in (None, *attributes):
        field = getattr(prior, attribute) if attribute else value
        if type(field) is not _TENSOR or field.ndim != rank or field.dtype is not _FLOAT32:
            return None
        if rank and field.numel() != 1:
            return None
        number = field.item()
        if number != number:  # A trip through a double would alter the bits of some NaNs.
            return None
        numbers.append(number)
    return address, name, kind, codec, rank, numbers


def scalar_variable(scalars: Scalars) -> Variable:
    """Builds the variable for what `read_scalars` has read."""
    site, layout = _site(*scalars[:5])
    data = layout.pack(*scalars[5])
    return from_bytes(site, data[:4], data[4:], b"")


@lru_cache(maxsize=CACHED_SITES)
def _site(
    address: str, name: str | None, kind: str, codec: Codec | None, rank: int
) -> tuple[Site, struct.Struct]:
    number = ("tensor", "float32", (1,) * rank)
    fields = tuple((each, number) for each in (codec.attributes if codec else ()))
    form = ("family", codec.name, fields) if codec else None
    site = make_site(address, name, kind, number, form, ())
    return site, struct.Struct(f"<{1 + len(fields)}f")
