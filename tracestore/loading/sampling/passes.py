"""A pass over a loader: where it begins, how far it has come and the order of its steps.

Every pass is a new epoch, except after a *look*: a pass that took one batch, on one of several
ranks or from a loaded position. Ranks exchange no messages, so a look mustn't move their epoch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeVar

T = TypeVar("T")
#: After so many looks in a row, the next show the epoch's other batches, and then later epochs'.
_FEW_LOOKS, _MANY_LOOKS = 3, 64


class Position(NamedTuple):
    """A step of an epoch.

    Attributes:
        resizes: A (world size, steps) pair for each earlier part of this epoch.
        version, mix: The order of a loaded state, which holds for the rest of its epoch. They are
            zero for the loader's own order.
        unread: In an endless stream, the steps that earlier epochs left for later ones.
        rank, world_size: For whom the steps are counted.
    """

    epoch: int
    step: int = 0
    resizes: tuple[tuple[int, int], ...] = ()
    version: int = 0
    mix: int = 0
    unread: int = 0
    rank: int = 0
    world_size: int = 1

    @property
    def is_within_epoch(self) -> bool:
        return bool(self.step or self.resizes)


@dataclass
class Pass:
    """A pass that has begun, or the place for the next if it has taken nothing.

    Attributes:
        origin: Where it was to begin. After a look, the next pass begins there again.
        position: The origin, for the ranks that there were when the pass began.
        looks: How many looks came straight before it.
        taken: The steps that the loop has had.
        empty: How many of those steps had no batch.
        inner_looks: How many passes took one batch while this one was under way.
        is_open: Whether its iterator can still go on.
        is_exact: Whether `taken` is known for certain.
    """

    origin: Position
    position: Position
    looks: int = 0
    taken: int = 0
    empty: int = 0
    inner_looks: int = 0
    is_open: bool = False
    is_exact: bool = True

    @classmethod
    def at(cls, position: Position) -> Pass:
        """Returns a pass that will begin at a position."""
        return cls(position, position)

    def is_look(self, world_size: int) -> bool:
        """Returns whether this pass was a look, so that the next one begins where this one did."""
        return self.taken - self.empty == 1 and (world_size > 1 or self.origin.is_within_epoch)

    def first(self, steps: int) -> Position:
        """Returns the position of the batch that comes first, in an epoch of `steps` steps.

        A loop of looks mustn't get one batch for ever. But nothing tells a look from a whole pass
        until the second step, so a later batch is brought forward, and the others follow it.
        """
        position, left = self.position, steps - self.position.step
        repeats = _FEW_LOOKS if position.world_size > 1 or position.is_within_epoch else 1
        shown = self.looks + 1 - repeats
        if shown <= 0 or left <= 0:
            return position
        epochs, ahead = divmod(shown, left)
        if epochs and (left == 1 or shown >= _MANY_LOOKS):
            position = position._replace(epoch=position.epoch + epochs)
        return position._replace(step=position.step + ahead)

    def step(self, number: int, steps: int) -> Position:
        """Returns the position of the batch that comes in the place of step `number`."""
        first = self.first(steps)
        if number == self.position.step:
            return first
        return self.position._replace(step=number - (number <= first.step))

    def items(self, read: Callable[[Position], Iterable[T]], steps: int) -> Iterable[T]:
        """Returns the items of all steps, given a function that yields them from a position on."""
        first = self.first(steps)
        if first == self.position:
            return read(first)

        def reordered() -> Iterator[T]:
            yield from islice(read(first), 1)
            rest = enumerate(read(self.position), self.position.step)
            yield from (item for step, item in rest if step != first.step)

        return reordered()
