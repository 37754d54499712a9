"""The epoch and step of whatever yields batches, and how they are saved."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from tracestore.arguments import whole_number
from tracestore.loading.batch.batch import Batch
from tracestore.loading.reading.executor import Buffers
from tracestore.loading.sampling import callers
from tracestore.loading.sampling.passes import Pass, Position
from tracestore.loading.sampling.ranks import Ranks, find_ranks

T = TypeVar("T")
#: The `order_version` of a saved state: runs of stored neighbours, the shuffle in two levels, and
#: a stream's order in whole cycles. An order that has been released never changes; a new one gets
#: a new version.
RUNS, SHUFFLED, CYCLES = 1, 2, 3
_NO_MORE: Any = object()


class Cursor(ABC):
    """The position of a sampler or a stream: its epoch, its step, and the state that saves them.

    Where a pass begins is decided at its first step. So a state that is saved after a `break` is
    still within its epoch, and `set_epoch` may follow `iter()`. A subclass supplies the order.
    """

    #: The rank and world size from the arguments.
    _given: tuple[int | None, int | None]
    #: Zero for the default order.
    _mix: int
    #: The pass that last handed over a batch, unless the position was chosen since.
    _own: Pass
    _is_endless = False
    #: How often a position was chosen, and the last epoch that a pass has gone into since.
    _moves = _highest = 0

    @property
    def epoch(self) -> int:
        """The epoch of the latest pass, or of the next if that pass ran to its end."""
        return self._latest.position.epoch

    @property
    def rank(self) -> int:
        """This process's rank, as a loop that started now would find it."""
        return self._ranks().require().rank

    @property
    def world_size(self) -> int:
        """The number of ranks, as a loop that started now would find it."""
        return self._ranks().require().world_size

    @property
    def sampler(self) -> Cursor:
        """This object itself. Lightning looks for `set_epoch` under this name."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Chooses the `epoch` of the next pass. If a loaded state is in that epoch, its position is
        kept."""
        epoch, world_size = whole_number("epoch", epoch, minimum=0), self._ranks().world_size
        callers.refuse_second_sharding(world_size)  # Here too, since only one rank may iterate.
        last = self._latest
        if not last.taken or last.is_look(world_size):
            last = Pass.at(last.origin)
        at = last.position
        if epoch == at.epoch:
            # A pass that is under way goes on: Lightning calls this after it has started workers.
            start = at._replace(step=0, resizes=(), version=0, mix=0) if last.taken else at
            self._keep(Pass.at(start))
            self._highest = 0
        elif epoch == at.epoch + 1 and at.step + last.taken:
            self._move_to(self._after(last)._replace(epoch=epoch))
        else:
            self._move_to(Position(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Returns which batches the loop has had, as a small dict of JSON values that is the same
        on every rank."""
        last = self._latest
        if not last.is_exact:
            raise ValueError(
                "the DataLoader reads ahead, and it isn't known how many batches of this epoch the "
                "loop has had. Save the state of make_loader(...) or of torchdata's "
                "StatefulDataLoader instead, or save after the epoch's end"
            )
        return self._state(last.position._replace(step=last.position.step + last.taken))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass continue from a `state` that `state_dict` returned.

        Raises a ValueError if the state was saved with another dataset or other options.
        """
        try:
            version, own = state["order_version"], self._versions(self._mix)
            adopts = not self._mix and version == RUNS
            mix = whole_number("mix", state["mix"]) if adopts else self._mix
            version = version if version in self._versions(mix) else own[0]
            differences = [
                f"{name} is {state[name]!r} in the state and {value!r} here"
                for name, value in self._order(version, mix).items()
                if state[name] != value
            ]
            epoch, step = (whole_number(n, state[n], minimum=0) for n in ("epoch", "step"))
            resizes = tuple(
                (whole_number("world_size", size), whole_number("step", steps))
                for size, steps in state["resizes"]
            )
            position = Position(
                epoch,
                step,
                resizes,
                *((0, 0) if (version, mix) == (own[0], self._mix) else (version, mix)),
                unread=whole_number("unread", state.get("unread", 0), minimum=0),
                world_size=whole_number("world_size", state["world_size"]),
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"this isn't the state of a {type(self).__name__}: {error}") from None
        if differences:
            hint = ". A part must come from a split with the same `stable` as when it was saved"
            is_other_part = any(text.startswith("num_traces") for text in differences)
            raise ValueError(
                f"the state doesn't fit: {'; '.join(differences)}{hint * is_other_part}"
            )
        self._check_notes(position, state)
        if step and step > (steps := self._steps_from(position)):
            raise ValueError(f"the state is at step {step} of an epoch that has {steps}")
        ranks = self._ranks()
        self._move_to(self._on_ranks(position, ranks) if ranks.settled else position)

    @abstractmethod
    def _versions(self, mix: int) -> tuple[int, ...]:
        """Returns the version of the order with this `mix`, and then the older versions that a
        saved state may have."""

    @abstractmethod
    def _identity(self, mix: int) -> dict[str, Any]:
        """Returns JSON for everything that decides the order, except the position and the world
        size."""

    @abstractmethod
    def _steps_from(self, position: Position) -> int:
        """Returns the number of steps in a position's epoch since the world size last changed.
        Raises if the traces can't be dealt to the position's ranks."""

    @abstractmethod
    def _requests(self, position: Position) -> Iterable[Any]:
        """Yields, for each step from the position on, what a worker needs to read its batch."""

    @abstractmethod
    def _batches(self, position: Position) -> Iterator[Batch | None]:
        """Makes the batches from the position on, in this process."""

    @abstractmethod
    def _buffers(self, position: Position) -> Buffers | None:
        """Returns the buffers from the position on, for workers to read, or None if workers must
        make each batch from its request."""

    def _notes(self, position: Position) -> dict[str, Any]:
        """Returns further JSON for the state at a position."""
        return {"unread": position.unread} if position.unread else {}

    def _check_notes(self, position: Position, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Raises if the notes in a state show that its epoch can't be finished."""

    @property
    def _latest(self) -> Pass:
        """The latest pass in this process or, for a stream, in a DataLoader's workers."""
        return self._own

    def _keep(self, latest: Pass) -> None:
        """Records the latest pass."""
        self._own = latest

    def _ranks(self) -> Ranks:
        return find_ranks(*self._given)

    def _order(self, version: int, mix: int) -> dict[str, Any]:
        return {"order_version": version, **self._identity(mix), "mix": mix or None}

    def _state(self, position: Position) -> dict[str, Any]:
        mix = position.mix or self._mix
        counted = position.is_within_epoch or position.unread
        return {
            **self._order(position.version or self._versions(mix)[0], mix),
            "world_size": position.world_size if counted else self._ranks().world_size,
            "epoch": position.epoch,
            "step": position.step,
            "resizes": [list(resize) for resize in position.resizes],
            **self._notes(position),
        }

    def _move_to(self, position: Position) -> None:
        """Makes the next pass begin at a position. A pass that is under way no longer counts."""
        self._keep(Pass.at(position))
        self._moves, self._highest = self._moves + 1, 0

    def _on_ranks(self, position: Position, ranks: Ranks) -> Position:
        """Returns a position as these ranks see it. Raises if they can't share the rest of its
        epoch."""
        moved = position._replace(rank=ranks.rank, world_size=ranks.world_size)
        if position.world_size != ranks.world_size:
            resize = [(position.world_size, position.step)] if position.step else []
            moved = moved._replace(step=0, resizes=(*position.resizes, *resize), unread=0)
            self._steps_from(moved)
        return moved

    def _after(self, last: Pass) -> Position:
        """Returns the start of the epoch after a pass. An endless stream goes on where it
        stopped."""
        at, unread = last.position, 0
        if self._is_endless and not at.version:
            left = self._steps_from(at) - at.step - last.taken
            unread = at.unread + (max(left, 0) if last.is_exact else 0)
        epoch = max(at.epoch, self._highest) + 1
        return Position(epoch, unread=unread, rank=at.rank, world_size=at.world_size)

    def _next_pass(self) -> Pass:
        """Returns the pass that would begin now, without moving the cursor."""
        ranks, last = self._ranks().require(), self._latest
        origin, looks = last.origin, last.looks
        if last.is_look(ranks.world_size):
            looks += 1
        elif last.taken:
            origin, looks = self._after(last), 0
        if last.is_open:  # Looks within a loop vary, and mustn't reorder the pass after it.
            looks += last.inner_looks
        return Pass(origin, self._on_ranks(origin, ranks), looks)

    def _follow(self, read: Callable[[Position], Iterable[T]]) -> Generator[T, None, None]:
        """Yields the steps of a new pass, and keeps the position with what has been handed over."""
        callers.refuse_second_sharding(self._ranks().world_size)
        return self._following(read)

    def _follow_for(
        self, consumer: callers.Consumer | None, read: Callable[[Position], Iterable[T]]
    ) -> Iterator[T]:
        """Yields the steps of a new pass to a DataLoader, which may ask ahead of its loop."""
        if consumer is None:
            return self._follow(read)
        callers.refuse_second_sharding(self._ranks().world_size)
        loader, _, ahead, in_step = consumer
        direct = any(self is each for each in (loader.batch_sampler, loader.sampler))
        exact = hasattr(loader, "state_dict") or (in_step and (direct or not ahead))
        steps = self._following(read, ahead, exact, waits=direct)
        return _AskedAhead(self, steps) if ahead else steps

    def _following(
        self,
        read: Callable[[Position], Iterable[T]],
        ahead: int = 0,
        exact: bool = True,
        waits: bool = False,
    ) -> Generator[T, None, None]:
        """Yields the steps of a new pass, and counts those that the loop has had.

        Args:
            ahead: How many steps the caller asks for before its loop has had any. After that, it
                asks for one more as it hands over each.
            exact: Whether that gives the loop's position for certain.
            waits: Whether the caller goes on asking after the last step, and gets _NO_MORE.
        """
        this = self._next_pass()
        outer, moves, asked = self._latest, self._moves, 0
        this.is_open, this.is_exact = True, exact
        try:
            for item in this.items(read, self._steps_from(this.position)):
                asked += 1
                if item is None:
                    this.empty += 1
                if self._own is this and this.taken > 1:  # The usual case, kept quick.
                    this.taken += 1
                else:
                    self._hand_over(this, asked - ahead, moves)
                yield item
            if waits:
                for beyond in range(1, ahead):
                    self._hand_over(this, asked + beyond - ahead, moves)
                    yield _NO_MORE
            if self._moves == moves:
                this.taken = asked
                self._keep(Pass.at(self._after(this)))
        finally:
            this.is_open = False
            if self._latest is this:
                self._keep(this)  # A stream tells its workers how far the pass came.
            if outer.is_open and this.taken == 1 and self._own is this:
                outer.inner_looks += 1
                self._keep(outer)

    def _hand_over(self, this: Pass, taken: int, moves: int) -> None:
        """Records that the loop has had `taken` steps of a pass."""
        this.taken = max(taken, 0)
        if self._moves == moves:  # Otherwise set_epoch or a loaded state has left the pass behind.
            self._keep(this)
            if taken > 1 and this.position.epoch > self._highest:
                self._highest = this.position.epoch

    def _follow_lightning(self, has_length: bool = True) -> None:
        """Takes the position from a Lightning loop that is about to start its loader.

        Lightning starts workers before it sets a sampler's epoch, and never sets a dataset's. It
        keeps no state for a plain DataLoader, and loads none that was saved at an epoch's end.
        """
        if (fit := callers.starting_fit()) is None:
            return
        loader, last = fit.loader, self._latest
        restored = not last.taken and last.origin.is_within_epoch
        if fit.within_epoch:
            has_state = restored or loader is None or hasattr(loader, "state_dict")
            told = loader is not None and loader.batch_sampler is self and not loader.num_workers
            # Without a length, Lightning has read one batch more than it has trained on.
            if not (has_length and has_state) and not (told and fit.at_last_batch):
                raise ValueError(
                    "Lightning is resuming within an epoch, but its checkpoint doesn't say which "
                    "batches this loader has had. Restart from one that was saved at an epoch's "
                    "end. To resume anywhere, return make_loader(...) from train_dataloader, not "
                    "a plain DataLoader, and give steps_per_epoch to a stream that uses select()"
                )
        elif fit.epoch and self._is_endless and not restored:
            start = Position(fit.epoch, world_size=self._ranks().world_size)
            unread = max(fit.epoch * self._steps_from(start) - fit.steps, 0)
            self._move_to(start._replace(unread=unread))
        elif fit.epoch or not self.epoch:  # A fresh run may start at an epoch that the user chose.
            self.set_epoch(fit.epoch)


class _AskedAhead(Iterator[T]):
    """A sampler's iterator for a DataLoader with workers.

    Its own state counts the steps that were asked for. A StatefulDataLoader saves that with each
    request, and reports it when the loop gets the answer.
    """

    def __init__(self, cursor: Cursor, steps: Iterator[T]) -> None:
        self._cursor, self._steps, self._asked = cursor, steps, 0
        self._start: Position | None = None

    def __next__(self) -> T:
        self._start = self._start or self._cursor._next_pass().position
        if (item := next(self._steps)) is _NO_MORE:
            raise StopIteration
        self._asked += 1
        return item

    def state_dict(self) -> dict[str, Any]:
        start = self._start or self._cursor._next_pass().position
        return self._cursor._state(start._replace(step=start.step + self._asked))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load_state_dict(state)
