"""The blueprint of a network lists its observations and choices, and says how they line up.

Repeats are treated as an *axis*, whether they are written as a loop or as one long value. Each
*place* on an axis holds one row of observations, such as one step of a series. A choice that lies
on an axis sees the observations near its own place.

These records are plain data. Their fields are the schema of a saved network, so they must keep
their names.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

#: The names of the built-in encoders, and the name that stands for a user's own module.
SERIES, SET, IMAGE, VECTOR, OWN = "series", "set", "image", "vector", "own"

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Observation:
    """Describes one observation, or all the repeats of an observation in a loop.

    Attributes:
        address: Its address, or the address of its first repeat.
        label: What a user calls it.
        counters: For each number in the address, whether it counts the repeats. It is empty if the
            observation isn't repeated.
        shape: The shape of one value, with None for each dimension that may differ between traces.
            A complex number adds a dimension of two.
        along: For a series or a set, the dimension of a value that holds its places. With None,
            each value is one place. With -1, each number is one.
        required: Whether every trace has it, with values that vary.
        integer: Whether it has an integer dtype.
        order: The addresses of its repeats in the order in which runs make them. It is empty if
            that is the order of their numbers.
        places: For a loop that skips some repeats, how many it can have. Each then keeps the place
            that its number gives it. With 0, the repeats that a run makes follow one another.
        also_sorted: Whether the vector encoder gets its numbers a second time, in ascending order.
            It then needn't learn that all orders of repeated measurements mean the same.
    """

    address: str
    label: str
    counters: tuple[bool, ...]
    shape: Shape
    encoder: str
    along: int | None
    required: bool
    integer: bool
    order: tuple[str, ...] = ()
    places: int = 0
    also_sorted: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Axis:
    """Describes observations that have the same number of places, and are encoded side by side.

    Attributes:
        observations: The indices of the observations in the blueprint.
        ordered: Whether the order of the places matters, as in a series.
        shortest, longest: The least and greatest number of places in training, apart from zero.
    """

    observations: tuple[int, ...]
    ordered: bool
    shortest: int
    longest: int


@dataclass(frozen=True)
class Choice:
    """Describes one controlled choice, or all the repeats of a choice that share their weights.

    Attributes:
        address: Its address, or the address of its first repeat.
        counters: For each number in the address, whether it counts the repeats.
        kinds: The kinds of prior that it has: "real", "count" or "category". It is empty if the
            network doesn't propose it.
        slots: How many sets of weights its elements have. Element `i` uses set `i % slots`.
        size: The number of elements in a value, or None if any multiple of `slots` will do.
        shared: Whether one set of weights serves many elements of a trace.
        repeats: How many elements of a trace one set of weights typically serves.
        stand_in: "real" or "count" if it was stored without a prior, and otherwise None.
        axis: The number of the axis that it lies on, if any.
        offset, stride: Its elements in a trace lie evenly along the axis: element `i` is at the
            place `offset + i * stride / slots`. With a stride of None, each lies at the place of
            the next observation that the run makes.
        parallel: Whether the rows of one value are drawn at once, without seeing one another.
    """

    address: str
    counters: tuple[bool, ...]
    kinds: tuple[str, ...]
    slots: int
    size: int | None
    shared: bool
    repeats: int
    stand_in: str | None
    axis: int | None
    offset: float
    stride: float | None
    parallel: bool


@dataclass(frozen=True)
class FixedChoice:
    """Describes a choice that every trace makes, in the same form and at the same point.

    Attributes:
        key: What a user calls it: its name if no other choice has that, and otherwise its address.
        dtype: The name of a torch dtype, such as "float32".
        follows: The addresses of the observations between the choice before and this one.
    """

    address: str
    name: str | None
    key: str
    shape: tuple[int, ...]
    dtype: str
    follows: tuple[str, ...]


@dataclass(frozen=True)
class Blueprint:
    """Holds everything that decides the layers of a network and how it reads traces.

    Attributes:
        categories: The most categories that a choice has.
        batch_size: How many traces a training step should take.
        length: About how many elements the choices of a trace have.
        names: The addresses of observations, by those names that differ from their address.
        masks: By address, the elements of an observation that a Pyro model always masks.
        order: The choices' addresses as every trace has them; empty if traces differ in that.
        priors: By address, the stored form and bytes of priors that are the same in every trace.
        script: The choices in their order, if they can be drawn without the model. That needs the
            same choices in every trace, and no prior that depends on an earlier value.
    """

    width: int
    observations: tuple[Observation, ...]
    axes: tuple[Axis, ...]
    choices: tuple[Choice, ...]
    categories: int
    batch_size: int
    length: int
    names: dict[str, str]
    masks: dict[str, list[bool]]
    order: list[str]
    priors: dict[str, tuple[Any, list[int]]]
    script: tuple[FixedChoice, ...] = ()

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_plain(cls, fields: dict[str, Any]) -> Blueprint:
        records = {
            "observations": Observation,
            "axes": Axis,
            "choices": Choice,
            "script": FixedChoice,
        }
        parsed = {
            key: tuple(kind(**each) for each in fields.get(key, ()))
            for key, kind in records.items()
        }
        return cls(**{**fields, **parsed})
