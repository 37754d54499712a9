"""The recorder listens to the statements of one run, and asks a handler for their values."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from tracestore.errors import UnstorableError
from tracestore.simulate.recording.run_size import RunSize
from tracestore.simulate.recording.scalars import Scalars, read_scalars, scalar_variable
from tracestore.simulate.values.drawing import draw
from tracestore.simulate.values.handlers import Handler, Statement, Weighted
from tracestore.trace.rounding import RoundingCheck
from tracestore.trace.site import CONTROLLED, OBSERVED, RESULT, TAG, UNCONTROLLED
from tracestore.trace.trace import RESULT_ADDRESS, Trace
from tracestore.trace.variable import Variable, check_rounding, to_bytes

_statement = tuple.__new__  # Several times quicker than a NamedTuple's own constructor.


def address_of(name: str, use: int = 1) -> str:
    """Returns the address of a name's nth use in a run: `z`, then `z#2` and so on.

    A "#" in the name is doubled, so that no name looks like a repeat of another.
    """
    escaped = name.replace("#", "##") if "#" in name else name
    return escaped if use == 1 else f"{escaped}#{use}"


def plain_name(name: object) -> str:
    """Returns a statement's name as a plain `str`, or raises if it isn't text."""
    if not isinstance(name, str):
        raise TypeError(f"a name must be text and come first, not {name!r}")
    return str.__str__(name)  # An enum would print otherwise.


@contextmanager
def naming_errors(kind: str, address: str) -> Iterator[None]:
    """Adds a variable's kind and address to an UnstorableError that is raised in the block."""
    try:
        yield
    except UnstorableError as error:
        raise UnstorableError(f"{kind} {address!r}: {error}") from None


class TooLongError(Exception):
    """A run made more choices than it was allowed."""

    def __init__(self, max_length: int) -> None:
        super().__init__(max_length)

    def __str__(self) -> str:
        return f"it made more than max_length={self.args[0]:,} choices"


class Recorder:
    """Collects one run. Within its `with` block, the statements report to it.

    Attributes:
        size: Stops the run if it grows past a limit.
        unrecorded: The name of a statement that another thread made during the run, by thread.
        threads: The threads that existed when the run began.
    """

    #: How many traces the run makes.
    count = 1

    def __init__(
        self, handler: Handler, prune: bool, max_length: int | None, rounding: RoundingCheck
    ) -> None:
        self.handler, self.prune, self.max_length = handler, prune, max_length
        self.rounding, self.threads = rounding, threading.enumerate()
        self.unrecorded: dict[threading.Thread, str] = {}
        self.observed = False
        self.restart_counts()
        self._asks = type(handler) is not Handler  # The prior never answers, and asking takes time.
        self.variables: list[Variable | Scalars] = []
        self.log_weight = 0.0
        self._uses: dict[str, int] = {}

    def __enter__(self) -> Recorder:
        self.handler.begin(self.count)
        self._token = _active.set(self)
        _running.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _running.discard(self)
        _active.reset(self._token)

    def restart_counts(self) -> None:
        """Starts to count choices and bytes from zero, as after a run that a model has rejected."""
        self._choices, self.size = 0, RunSize(self.max_length is not None)

    def address(self, name: str) -> tuple[str, str]:
        """Counts one more use of a name, and returns its address and the name as plain text."""
        if type(name) is not str:
            name = plain_name(name)
        self._uses[name] = use = self._uses.get(name, 0) + 1
        return (name if use == 1 and "#" not in name else address_of(name, use)), name

    def count_choice(self) -> None:
        """Counts a choice, and raises if the run has passed `max_length`."""
        self._choices += 1
        if self.max_length is not None and self._choices > self.max_length:
            raise TooLongError(self.max_length)

    def sample(self, name: str, prior: Any, control: bool, value: Any, where: Any) -> Any:
        if where is not None and not _is_true(name, where):
            return draw(prior) if value is None else value
        address, name = self.address(name)
        return self.sample_at(address, name, prior, control, value)

    def sample_at(
        self, address: str, name: str | None, prior: Any, control: bool, value: Any
    ) -> Any:
        """Makes a choice whose address is already known, and returns its value."""
        if self.max_length is not None:
            self.count_choice()
        kind = CONTROLLED if control else UNCONTROLLED
        if self._asks and (control or self.handler.decides_uncontrolled):
            at = _statement(Statement, ((address,), name, None, None, control))
            if value is None:
                if (answer := self.handler.choose(at, prior)) is not None:
                    value = self.accept(answer)
            elif answer := self.handler.replace(at, prior, value):
                self.add(address, name, kind, self.accept(answer), prior)
                return _as_type_of(value, answer[0])
        if value is None:
            value = draw(prior)
        self.add(address, name, kind, value, prior)
        return value

    def observe(
        self, name: str, likelihood: Any, value: Any, where: Any, is_covariate: bool = False
    ) -> Any:
        if where is not None and not _is_true(name, where):
            return draw(likelihood) if value is None else value
        address, name = self.address(name)
        return self.observe_at(address, name, likelihood, value, is_covariate)

    def observe_at(
        self,
        address: str,
        name: str | None,
        likelihood: Any,
        value: Any,
        is_covariate: bool = False,
    ) -> Any:
        """Makes an observation whose address is already known, and returns its value."""
        self.observed = True
        if self._asks:
            at = _statement(Statement, ((address,), name, None, None, True))
            if (answer := self._ask(at, likelihood, value, is_covariate)) is not None:
                self.add(address, name, OBSERVED, self.accept(answer), likelihood)
                return _as_type_of(value, answer[0])
        if value is None:
            value = draw(likelihood)
        self.add(address, name, OBSERVED, value, likelihood)
        return value

    def _ask(
        self, at: Statement, likelihood: Any, value: Any, is_covariate: bool
    ) -> Weighted | None:
        if is_covariate:
            return self.handler.covariate(at, value)
        return self.handler.observe(at, likelihood, value)

    def tag(self, name: str, value: Any, where: Any) -> None:
        if where is None or _is_true(name, where):
            self.add(*self.address(name), TAG, value, None)

    def require_unused(self, name: str, used: bool) -> None:
        if used:
            raise ValueError(f"{name!r} is one of the job's tags, and a name in the model too")

    def accept(self, answer: Weighted) -> torch.Tensor:
        """Adds the weight of a handler's answer to the run's, and returns the answer's value."""
        self.log_weight += answer[1]
        return answer[0]

    def add(self, address: str, name: str | None, kind: str, value: Any, distribution: Any) -> None:
        """Records a statement, less what pruning leaves out."""
        notes = None
        if self.prune:
            if kind == UNCONTROLLED and not self.handler.keeps_outputs:
                self.size.add_pruned(address)
                return
            if kind == OBSERVED:
                distribution = None
            if scalars := read_scalars(address, name, kind, value, distribution):
                self.size.add(address, 4)
                self.variables.append(scalars)
                return
        elif distribution is not None:
            notes = _log_prob_note(distribution, value)
        variable = Variable(address, value, distribution, kind=kind, name=name, notes=notes)
        check_rounding([variable], self.rounding)
        self.keep(variable)

    def keep(self, variable: Variable) -> None:
        """Adds a variable to the trace."""
        site, value, distribution, notes = to_bytes(variable)
        self.size.add(site.address, len(value) + len(distribution) + len(notes))
        self.variables.append(variable)

    def finish(self, result: Any, tags: Mapping[str, Any]) -> Any:
        """Returns the trace, given the model's result and the tags that the job adds to every
        trace."""
        for name, value in tags.items():
            self.require_unused(name, name in self._uses)
            self.tag(name, value, None)
        if not self.prune and result is not None:
            self.variables.append(Variable(RESULT_ADDRESS, result, kind=RESULT, name=None))
        elif result is not None and self.handler.keeps_outputs:
            with suppress(UnstorableError):  # A model may return anything.
                self.variables.append(Variable(RESULT_ADDRESS, result, kind=RESULT, name=None))
        variables = [scalar_variable(v) if isinstance(v, tuple) else v for v in self.variables]
        if type(last := self.handler.end()) is not float:
            last = last.item()
        return Trace(variables, self.log_weight + last)


_active: ContextVar[Recorder | None] = ContextVar("tracestore_recorder", default=None)
#: The recorder of the run that this thread is in, if any.
active_recorder = _active.get
#: The recorders of all the runs that are under way, in any thread.
_running: set[Recorder] = set()
_in_forked_run = False


def note_unrecorded(name: str) -> None:
    """Reports a statement that has no recorder to the runs that it may belong to."""
    if _in_forked_run:
        raise unrecorded_error(name, "process")
    for recorder in tuple(_running):
        recorder.unrecorded.setdefault(threading.current_thread(), name)


def unrecorded_error(name: str, place: str) -> UnstorableError:
    return UnstorableError(
        f"the statement {name!r} ran in a {place} that the model started, where it can't be "
        f"recorded. Let that {place} return its results, and call sample, observe and tag in the "
        "model's own thread"
    )


def _leave_runs() -> None:
    """Detaches a forked process from its parent's runs, since what it records would be lost."""
    global _in_forked_run
    _in_forked_run = _in_forked_run or active_recorder() is not None
    _active.set(None)
    _running.clear()


os.register_at_fork(after_in_child=_leave_runs)


def _as_type_of(given: Any, tensor: torch.Tensor) -> Any:
    """Converts a handler's value to the type of the value that the model gave."""
    if given is None or isinstance(given, torch.Tensor):
        return tensor
    return tensor.item() if isinstance(given, int | float) else tensor.numpy()[()]


def _is_true(name: str, where: Any) -> bool:
    if math.prod(shape := np.shape(where)) != 1:
        raise ValueError(
            f"the where of {name!r} has the shape {list(shape)}, but this run makes a single "
            "trace; pass vectorize= for a model that makes many at once"
        )
    return bool(where)


def _log_prob_note(distribution: Any, value: Any) -> dict[str, torch.Tensor] | None:
    """Returns the note with a value's log-probability, or None if it can't be scored."""
    try:
        return {"log_prob": distribution.log_prob(torch.as_tensor(value))}
    except (NotImplementedError, AttributeError, ValueError):
        # A simulator's own family may only sample, and torch won't score outside the support.
        return None
