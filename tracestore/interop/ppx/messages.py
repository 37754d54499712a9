"""Reads and writes PPX messages, which are FlatBuffers tables.

The numbers of the kinds and the order of the fields are those of pyprob's schema. Fields are read
with `struct`, since the readers of the flatbuffers package would take half of a job's time.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import flatbuffers
import numpy as np
import torch
from torch import distributions as td

_integer = struct.Struct("<i").unpack_from
#: No table that is read has more fields than this.
_MOST_FIELDS = 5


class MessageKind(IntEnum):
    """Numbers the kinds of message as PPX's schema does."""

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


#: The class and the number of parameters of each family, by its number in PPX. torch takes the
#: parameters in the same order.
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
    """Holds a message from a simulator. Its arrays are float64, and a scalar has the shape [1].

    Attributes:
        address: The simulator's address followed by the family, as in `[main+0x1f]__Normal`.
        family, parameters: The class of the statement's distribution, and its arguments.
        value: The observed, tagged or returned value, if the message has one.
        control: Whether a choice is controlled.
    """

    kind: MessageKind
    address: str = ""
    name: str | None = None
    family: Callable[..., td.Distribution] | None = None
    parameters: tuple[np.ndarray, ...] = ()
    value: np.ndarray | None = None
    control: bool = True


def read(data: bytes) -> Message:
    """Parses a message from a simulator."""
    number, body, *_ = _table(data, 0)
    kind = MessageKind(data[number] if number else 0)
    if not body or kind not in (
        MessageKind.RUN_RESULT,
        MessageKind.SAMPLE,
        MessageKind.OBSERVE,
        MessageKind.TAG,
    ):
        return Message(kind)
    fields = _table(data, body)
    if kind is MessageKind.RUN_RESULT:
        return Message(kind, value=_array(data, fields[0]))
    address, name = _text(data, fields[0]), _text(data, fields[1]) or None
    if kind is MessageKind.TAG:
        return Message(kind, f"{address}__None", name, value=_array(data, fields[2]))
    family, parameters = _distribution(data, fields[2], fields[3])
    address += f"__{family.__name__ if family else None}"
    if family is td.Categorical:
        address += f"(len_probs:{parameters[0].shape[-1]})"
    if kind is MessageKind.OBSERVE:
        return Message(kind, address, name, family, parameters, _array(data, fields[4]))
    control = not fields[4] or bool(data[fields[4]])
    return Message(kind, address, name, family, parameters, None, control)


def _distribution(
    data: bytes, number: int, table: int
) -> tuple[Callable[..., td.Distribution] | None, tuple[np.ndarray, ...]]:
    """Returns a statement's family and parameters, given the positions of their two fields."""
    if not (number and data[number] and table):
        return None, ()
    if data[number] not in _FAMILIES:
        raise ValueError(f"pyprob 1.5's PPX has no family with the number {data[number]}")
    family, count = _FAMILIES[data[number]]
    arrays = [_array(data, field) for field in _table(data, table)[:count]]
    if len(parameters := tuple([each for each in arrays if each is not None])) < count:
        raise ValueError(f"a parameter of its {family.__name__} distribution is empty")
    return family, parameters


# In the functions below, a field is given as its position in the message, or as 0 if it is absent.
# A field for a table, a string or a vector holds the offset to that object.


def _table(data: bytes, field: int) -> list[int]:
    """Returns the positions of a table's fields. Position 0 of a message points to its root."""
    start = field + _integer(data, field)[0]
    layout = start - _integer(data, start)[0]
    return [offset and start + offset for offset in _offsets(data[layout : layout + data[layout]])]


@lru_cache(maxsize=256)
def _offsets(layout: bytes) -> tuple[int, ...]:
    """Returns where each field is within a table, given the bytes of its vtable."""
    offsets = struct.unpack(f"<{len(layout) // 2}H", layout)[2:]
    return offsets + (0,) * (_MOST_FIELDS - len(offsets))


def _vector(data: bytes, field: int) -> tuple[int, int]:
    """Returns the length of a vector or text, and the position of its first element."""
    if not field:
        return 0, 0
    start = field + _integer(data, field)[0]
    return _integer(data, start)[0], start + 4


def _text(data: bytes, field: int) -> str:
    length, start = _vector(data, field)
    return data[start : start + length].decode()


def _array(data: bytes, field: int) -> np.ndarray | None:
    if not field:
        return None
    fields = _table(data, field)
    (size, first), (rank, sides) = _vector(data, fields[0]), _vector(data, fields[1])
    if not size:
        return None
    numbers = np.frombuffer(data, "<f8", size, first)
    return numbers.reshape(struct.unpack_from(f"<{rank}i", data, sides)) if rank > 1 else numbers


def sample_result(value: torch.Tensor) -> bytes:
    """Returns the message that gives the simulator the value of a choice."""
    before, after = _sample_result_template(value.shape)
    return before + value.numpy(force=True).astype("<f8").tobytes() + after


@lru_cache(maxsize=256)
def _sample_result_template(shape: tuple[int, ...]) -> tuple[bytes, bytes]:
    """Returns the bytes before and after the numbers in a `sample_result` of this shape."""
    builder, size = flatbuffers.Builder(64), math.prod(shape)
    data = builder.CreateNumpyVector(np.zeros(size))
    sides = builder.CreateNumpyVector(np.array(shape, np.int32))
    message = _finish(builder, MessageKind.SAMPLE_RESULT, _build(builder, data, sides))
    start = len(message) - data + 4  # A builder counts from the end, and the length comes first.
    return message[:start], message[start + 8 * size :]


def _build(builder: flatbuffers.Builder, *fields: int) -> int:
    builder.StartObject(len(fields))
    for field, offset in enumerate(fields):
        builder.PrependUOffsetTRelativeSlot(field, offset, 0)
    return builder.EndObject()


def _finish(builder: flatbuffers.Builder, kind: MessageKind, *fields: int) -> bytes:
    body = _build(builder, *fields)
    builder.StartObject(2)
    builder.PrependUint8Slot(0, kind, 0)
    builder.PrependUOffsetTRelativeSlot(1, body, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())


def _fixed(kind: MessageKind, *texts: str) -> bytes:
    """Builds a message whose fields are all strings."""
    builder = flatbuffers.Builder(64)
    return _finish(builder, kind, *map(builder.CreateString, texts))


HANDSHAKE = _fixed(MessageKind.HANDSHAKE, "tracestore")
RUN = _fixed(MessageKind.RUN)
OBSERVE_RESULT = _fixed(MessageKind.OBSERVE_RESULT)
TAG_RESULT = _fixed(MessageKind.TAG_RESULT)
