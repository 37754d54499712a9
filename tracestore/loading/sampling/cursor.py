"""The epoch and step of whatever yields batches, and how they are saved."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from tracestore.arguments import whole_number
from tracestore.loading.buffer import Fill
from tracestore.loading.sampling.ranks import refuse_second_sharding

T = TypeVar("T")
EPOCH, START, STEP, MIX = range(4)
#: The `order_version` of a saved state: runs of stored neighbours, and the shuffle in two levels.
#: An order that has been released never changes; a new one gets a new version.
_RUNS, _SHUFFLED = 1, 2


class Position(NamedTuple):
    """
    Attributes:
        resizes: A (world size, steps) pair for each earlier part of this epoch.
        mix: That of a loaded state, which holds for the rest of its epoch; otherwise zero.
    """

    epoch: int
    step: int
    resizes: tuple[tuple[int, int], ...] = ()
    mix: int = 0


class Cursor(ABC):
    """Every iterator begins where the epoch began, or where a loaded state left off."""

    world_size: int
    #: Zero for the default order.
    _mix: int
    #: The epoch, the step at which iterators begin, the step that the latest has reached, and the
    #: position's mix.
    _counters: Any
    _resizes: tuple[tuple[int, int], ...] = ()
    _moves: int = 0

    @property
    def epoch(self) -> int:
        """Exhausting an iterator advances it."""
        return self._counters[EPOCH]

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch. If it is that of a loaded state, the position within it is kept."""
        refuse_second_sharding(self.world_size)  # Here too, since only one rank may iterate.
        if whole_number("epoch", epoch, minimum=0) != self.epoch:
            self._move_to(Position(int(epoch), 0))

    def state_dict(self) -> dict[str, Any]:
        """A little JSON, the same on every rank, that says which batches have been yielded."""
        return {
            **self._order(self._counters[MIX] or self._mix),
            "world_size": self.world_size,
            "epoch": self.epoch,
            "step": self._counters[STEP],
            "resizes": [list(resize) for resize in self._resizes],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator continue from a saved state."""
        try:
            adopts = not self._mix and state["order_version"] == _RUNS
            mix = whole_number("mix", state["mix"]) if adopts else 0
            differences = [
                f"{name} is {state[name]!r} in the state and {value!r} here"
                for name, value in self._order(mix or self._mix).items()
                if state[name] != value
            ]
            epoch, step = (whole_number(n, state[n], minimum=0) for n in ("epoch", "step"))
            world_size = whole_number("world_size", state["world_size"])
            resizes = tuple(
                (whole_number("world_size", size), whole_number("step", steps))
                for size, steps in state["resizes"]
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"this isn't the state of a {type(self).__name__}: {error}") from None
        if differences:
            raise ValueError(f"the state doesn't fit: {'; '.join(differences)}")
        if world_size != self.world_size and step:
            step, resizes = 0, (*resizes, (world_size, step))
        position = Position(epoch, step, resizes, mix)
        if step > (steps := self._steps_from(position)):
            raise ValueError(f"the state is at step {step} of an epoch that has {steps}")
        self._move_to(position)

    def _order(self, mix: int) -> dict[str, Any]:
        version = _RUNS if mix else _SHUFFLED
        return {"order_version": version, **self._identity(mix), "mix": mix or None}

    @abstractmethod
    def _identity(self, mix: int) -> dict[str, Any]:
        """JSON for all that decides the order, other than the position and the world size."""

    @abstractmethod
    def _steps_from(self, position: Position) -> int:
        """The steps since the last resize and to come. Raises if the position can't be served."""

    @abstractmethod
    def _requests(self, position: Position) -> Iterable[Any]:
        """For each step from the position on, what a worker needs to know to read its batch."""

    @abstractmethod
    def _fills(self, position: Position) -> Iterator[Fill] | None:
        """The same steps by whole buffers; None if each must be made from its request."""

    def _move_to(self, position: Position) -> None:
        counters = self._counters
        counters[EPOCH], counters[START], counters[STEP] = position.epoch, *[position.step] * 2
        self._resizes, counters[MIX] = position.resizes, position.mix
        self._moves += 1

    def _follow(self, steps: Callable[[Position], Iterable[T]]) -> Iterator[T]:
        """Yields the steps, and keeps the position with what has been handed over."""
        refuse_second_sharding(self.world_size)
        self._counters[STEP] = self._counters[START]
        return self._following(steps)

    def _following(self, steps: Callable[[Position], Iterable[T]]) -> Iterator[T]:
        # Only now, at the first step: Lightning sets the epoch after it has called iter().
        position = Position(self.epoch, self._counters[START], self._resizes, self._counters[MIX])
        moves = self._moves
        for step, item in enumerate(steps(position), position.step + 1):
            if self._moves == moves:  # Otherwise set_epoch or a loaded state has left it behind.
                self._counters[STEP] = step
            yield item
        if self.epoch == position.epoch:
            self._move_to(Position(position.epoch + 1, 0))


# A cursor is the base of public classes. What a loader needs of it is no part of their interface.


def follow(cursor: Cursor, steps: Callable[[Position], Iterable[T]]) -> Iterator[T]:
    """Yields a loader's own steps, and keeps the cursor with what has been handed over."""
    return cursor._follow(steps)


def requests_from(cursor: Cursor, position: Position) -> Iterable[Any]:
    """What a loader's workers are to read from a position on. The cursor stays where it is."""
    return cursor._requests(position)


def fills_from(cursor: Cursor, position: Position) -> Iterator[Fill] | None:
    """Likewise the buffers, if the order has any that a loader can fill."""
    return cursor._fills(position)
