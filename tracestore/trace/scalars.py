"""The commonest choice: a float32 scalar whose distribution has float32 scalars for parameters.

Between a model's own calls to torch, our code runs with cold caches and several times slower. So
only the numbers are read then, and the variables are built together after the run.
"""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

import torch

from tracestore.trace.codecs import Codec, codec_of
from tracestore.trace.site import CACHED_SITES, CONTROLLED, Site, make_site
from tracestore.trace.tensors import FLOAT_SCALAR
from tracestore.trace.variable import Variable

#: The address, the name, the codec, and the value followed by the parameters.
Scalars = tuple[str, str, Codec, list[float]]

_TENSOR, _FLOAT32 = torch.Tensor, torch.float32


def read_scalars(address: str, name: str, value: Any, distribution: Any) -> Scalars | None:
    """None for any other sort of choice."""
    codec = codec_of(type(distribution))
    if codec is None or not codec.attributes:
        return None
    numbers = []
    for attribute in (None, *codec.attributes):
        field = getattr(distribution, attribute) if attribute else value
        if type(field) is not _TENSOR or field.ndim or field.dtype is not _FLOAT32:
            return None
        number = field.item()
        if number != number:  # A trip through a double would alter the bits of some NaNs.
            return None
        numbers.append(number)
    return address, name, codec, numbers


def scalar_variable(address: str, name: str, codec: Codec, numbers: list[float]) -> Variable:
    site, layout = _site(address, name, codec)
    data = layout.pack(*numbers)
    return Variable._stored(site, data[:4], data[4:], b"")


@lru_cache(maxsize=CACHED_SITES)
def _site(address: str, name: str, codec: Codec) -> tuple[Site, struct.Struct]:
    form = ("family", codec.name, tuple((each, FLOAT_SCALAR) for each in codec.attributes))
    site = make_site(address, name, CONTROLLED, FLOAT_SCALAR, form, ())
    return site, struct.Struct(f"<{1 + len(codec.attributes)}f")
