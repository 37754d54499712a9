"""Reads and writes PPX messages, which are FlatBuffers tables.

The numbers of the kinds and the order of the fields are those of pyprob's schema. Tensors arrive as
pyprob makes them: in float32, and a scalar with the shape [1].
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import torch
from flatbuffers import number_types
from flatbuffers.table import Table
from torch import distributions as td

#: A fixed prior sends the same message in every run. Those of up to this size are read only once.
_CACHED_BYTES = 4096


class Kind(IntEnum):
    HANDSHAKE = 1
    HANDSHAKE_RESULT = 2
    RUN = 3
    RUN_RESULT = 4
    SAMPLE = 5
    SAMPLE_RESULT = 6
    OBSERVE = 7
    OBSERVE_RESULT = 8
    TAG = 9
    TAG_RESULT = 10
    RESET = 11


#: Each family by its number, with the number of its parameters. torch takes them in PPX's order.
_FAMILIES: dict[int, tuple[Callable[..., td.Distribution], int]] = {
    1: (td.Normal, 2),
    2: (td.Uniform, 2),
    3: (td.Categorical, 1),
    4: (td.Poisson, 1),
    5: (td.Bernoulli, 1),
    6: (td.Beta, 2),
    7: (td.Exponential, 1),
    8: (td.Gamma, 2),
    9: (td.LogNormal, 2),
    10: (td.Binomial, 2),
    11: (td.Weibull, 2),
}


class Message(NamedTuple):
    """What a simulator has sent.

    Attributes:
        address: The simulator's own, followed by the family, as in `[main+0x1f]__Normal`.
    """

    kind: Kind
    address: str = ""
    name: str | None = None
    distribution: Any = None
    value: torch.Tensor | None = None
    control: bool = True


def read(data: bytes) -> Message:
    """Returns a simulator's message. Its tensors may be shared, and must not be changed."""
    return _read_cached(data) if len(data) <= _CACHED_BYTES else _read(data)


def _read(data: bytes) -> Message:
    root = Table(data, int.from_bytes(data[:4], "little"))
    kind, body = Kind(_byte(root, 0)), _table(root, 1)
    if body is None or kind not in (Kind.RUN_RESULT, Kind.SAMPLE, Kind.OBSERVE, Kind.TAG):
        return Message(kind)
    if kind is Kind.RUN_RESULT:
        return Message(kind, value=_tensor(body, 0))
    distribution = None if kind is Kind.TAG else _distribution(body)
    statement = f"{_text(body, 0)}__{_family_name(distribution)}", _text(body, 1) or None
    if kind is Kind.SAMPLE:
        return Message(kind, *statement, distribution, control=bool(_byte(body, 4, default=1)))
    return Message(kind, *statement, distribution, _tensor(body, 2 if kind is Kind.TAG else 4))


_read_cached = lru_cache(maxsize=4096)(_read)


def _distribution(statement: Table) -> Any:
    if not (number := _byte(statement, 2)) or (fields := _table(statement, 3)) is None:
        return None
    if number not in _FAMILIES:
        raise ValueError(f"the simulator uses family {number}, which pyprob 1.5's PPX doesn't have")
    family, count = _FAMILIES[number]
    return family(*(_tensor(fields, field) for field in range(count)))


def _family_name(distribution: Any) -> str:
    if isinstance(distribution, td.Categorical):
        return f"Categorical(len_probs:{distribution.param_shape[-1]})"
    return "None" if distribution is None else type(distribution).__name__


def _offset(table: Table, field: int) -> int:
    """Returns where a field is within its table, or 0 if it is left out."""
    return table.Offset(4 + 2 * field)


def _byte(table: Table, field: int, default: int = 0) -> int:
    return table.Bytes[table.Pos + offset] if (offset := _offset(table, field)) else default


def _text(table: Table, field: int) -> str:
    return table.String(table.Pos + offset).decode() if (offset := _offset(table, field)) else ""


def _table(table: Table, field: int) -> Table | None:
    offset = _offset(table, field)
    return Table(table.Bytes, table.Indirect(table.Pos + offset)) if offset else None


def _vector(table: Table, field: int, flags: Any) -> np.ndarray:
    offset = _offset(table, field)
    return table.GetVectorAsNumpy(flags, offset) if offset else np.empty(0)


def _tensor(table: Table, field: int) -> torch.Tensor | None:
    if (tensor := _table(table, field)) is None:
        return None
    data = _vector(tensor, 0, number_types.Float64Flags).astype(np.float32)
    shape = _vector(tensor, 1, number_types.Int32Flags).tolist()
    return torch.from_numpy(data.reshape(shape or -1)) if len(data) else None


def sample_result(value: torch.Tensor) -> bytes:
    """Returns the message that gives the simulator the value of a choice."""
    before, after = _around_numbers(value.shape)
    return before + value.numpy(force=True).astype("<f8").tobytes() + after


@lru_cache(maxsize=256)
def _around_numbers(shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """Returns the bytes before and after the numbers in a `sample_result` of this shape."""
    builder, size = flatbuffers.Builder(64), math.prod(shape)
    data = builder.CreateNumpyVector(np.zeros(size))
    sides = builder.CreateNumpyVector(np.array(shape, np.int32))
    message = _finish(builder, Kind.SAMPLE_RESULT, _build(builder, data, sides))
    start = len(message) - data + 4  # A builder counts from the end, and the length comes first.
    return message[:start], message[start + 8 * size :]


def _build(builder: flatbuffers.Builder, *fields: int) -> int:
    builder.StartObject(len(fields))
    for field, offset in enumerate(fields):
        builder.PrependUOffsetTRelativeSlot(field, offset, 0)
    return builder.EndObject()


def _finish(builder: flatbuffers.Builder, kind: Kind, *fields: int) -> bytes:
    body = _build(builder, *fields)
    builder.StartObject(2)
    builder.PrependUint8Slot(0, kind, 0)
    builder.PrependUOffsetTRelativeSlot(1, body, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def _fixed(kind: Kind, *texts: str) -> bytes:
    builder = flatbuffers.Builder(64)
    return _finish(builder, kind, *map(builder.CreateString, texts))


HANDSHAKE = _fixed(Kind.HANDSHAKE, "tracestore")
RUN = _fixed(Kind.RUN)
OBSERVE_RESULT = _fixed(Kind.OBSERVE_RESULT)
TAG_RESULT = _fixed(Kind.TAG_RESULT)
