"""Makes trial runs of a Pyro model, to find what its params and observations depend on.

A trial makes no trace. Its choices may be copied from another run, and the global generators are
seeded anew at each statement, so that what the model draws by itself doesn't depend on the choices.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyro
import torch
from xxhash import xxh3_64_intdigest

from tracestore.simulate.randomness.seeding import Streams, borrowed_streams
from tracestore.simulate.recording.scalars import scalar_variable
from tracestore.simulate.runner import ModelRunner
from tracestore.simulate.values.handlers import Handler, Statement, Weighted
from tracestore.trace.values import numeric_tensor

#: A loop that the model ends by its own draws may never end in a trial.
_SPARE_STATEMENTS = 10_000

#: Runs the model with its arguments, and returns the trial that it was given.
RunTrial = Callable[["TrialHandler"], "TrialHandler"]


class _EndOfTrial(BaseException):
    """Ends a trial early. It isn't an Exception, which the model might catch."""


class TrialHandler(Handler):
    """Decides the values of a trial run, and collects what the run shows.

    Args:
        values: The choices and observations to copy, by address. All others are drawn.
        labels: The names of the random streams that the model draws from before its first param
            statement, before its second, and so on. Without labels, each statement starts a stream
            of its own.
        attempt: A number that is mixed into every stream's seed.
        until: The trial ends as soon as these params exist.

    Attributes:
        given: The values that the model passed as `obs=`, by address.
        drawn: The choices and observations that the trial used, by address.
    """

    def __init__(
        self,
        values: Mapping[str, torch.Tensor],
        labels: Sequence[str] = (),
        attempt: int = 0,
        until: Collection[str] = (),
    ) -> None:
        super().__init__()
        self._values, self._labels, self._attempt, self._until = values, labels, attempt, until
        self._params, self._statements_left = 0, 2 * len(values) + _SPARE_STATEMENTS
        self.given: dict[str, torch.Tensor] = {}
        self.drawn: dict[str, torch.Tensor] = {}

    def run(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> TrialHandler:
        """Runs the model, ignoring errors, and removes new params except those of `until`."""
        store = pyro.get_param_store()
        kept = {*store.keys(), *self._until}
        with borrowed_streams() as self._streams, suppress(Exception, SystemExit, _EndOfTrial):
            ModelRunner(model, args, kwargs, self).run(lambda: self._after(""))
        for name in store.keys() - kept:
            del store[name]
        return self

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        return self._answer(at, prior, None)

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        return self._answer(at, prior, value)

    def observe(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        return self._answer(at, likelihood, value)

    def note_param(self, name: str) -> None:
        """Takes note of a param statement that has just been executed."""
        if self._until and all(each in pyro.get_param_store() for each in self._until):
            raise _EndOfTrial
        self._params += 1
        self._after(name)

    def _answer(self, at: Statement, distribution: Any, own: Any) -> Weighted | None:
        if own is None and not hasattr(distribution, "sample"):
            return None
        select(self._streams, "draw", at.address, self._attempt)
        value = distribution.sample() if own is None else numeric_tensor(own)
        if (copied := self._values.get(at.address)) is not None and copied.shape == value.shape:
            value = copied.to(value, copy=True)
        self.drawn[at.address] = value.clone()
        self._after(at.address)
        return value, 0.0

    def _after(self, statement: str) -> None:
        """Counts a statement, and seeds the model's own draws up to the next statement."""
        self._statements_left -= 1
        if self._statements_left < 0:
            raise _EndOfTrial
        if self._labels:
            statement = self._labels[min(self._params, len(self._labels) - 1)]
        select(self._streams, "between", statement, self._attempt)


def select(streams: Streams, *key: str | int) -> None:
    """Seeds the global generators from a key, with a stream that no run of a job uses."""
    streams.select(xxh3_64_intdigest(ascii(key).encode()))


def values_of(recorded: Iterable[Any], *kinds: str) -> dict[str, torch.Tensor]:
    """Returns the values of a recorder's variables of these kinds, by address."""
    variables = (scalar_variable(each) if isinstance(each, tuple) else each for each in recorded)
    return {each.address: each.value for each in variables if each.kind in kinds}


def differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether two tensors of one shape differ anywhere. A NaN equals a NaN."""
    if torch.equal(first, second):
        return False
    return bool(((first != second) & ~(first.isnan() & second.isnan())).any())
