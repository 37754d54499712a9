"""The recorder listens to the statements of one run, and asks a handler for their values."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch

from tracestore.simulate.drawing import draw
from tracestore.simulate.handlers import Handler, Weighted
from tracestore.simulate.scalars import Scalars, read_scalars, scalar_variable
from tracestore.trace.site import CONTROLLED, OBSERVED, RESULT, TAG, UNCONTROLLED
from tracestore.trace.trace import RESULT_ADDRESS, Trace
from tracestore.trace.variable import Variable


def escape(name: str) -> str:
    """The address of a name's first use. A "#" is doubled, so that no name imitates a repeat."""
    return name.replace("#", "##")


def plain_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a name must be text and come first, not {name!r}")
    return str.__str__(name)  # An enum would print otherwise.


class Recorder:
    """Collects one run. While it is entered, `sample`, `observe` and `tag` report to it."""

    def __init__(self, handler: Handler, prune: bool) -> None:
        self.handler, self.prune = handler, prune
        self.variables: list[Variable | Scalars] = []
        self.log_weight = 0.0
        self._uses: dict[str, int] = {}

    def __enter__(self) -> Recorder:
        self.handler.begin()
        self._token = _active.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._token)

    def address(self, name: str) -> tuple[str, str]:
        """The address for one more use of a name (`z`, then `z#2`), and the name as plain text."""
        if type(name) is not str:
            name = plain_name(name)
        self._uses[name] = use = self._uses.get(name, 0) + 1
        escaped = escape(name) if "#" in name else name
        return escaped if use == 1 else f"{escaped}#{use}", name

    def sample(self, name: str, prior: Any, control: bool) -> torch.Tensor:
        address, name = self.address(name)
        answer = self.handler.choose(address, name, prior) if control else None
        value = draw(prior) if answer is None else self.accept(answer)
        self._add(address, name, CONTROLLED if control else UNCONTROLLED, value, prior)
        return value

    def observe(self, name: str, likelihood: Any, value: Any) -> Any:
        address, name = self.address(name)
        if (answer := self.handler.observe(address, name, likelihood, value)) is not None:
            value = self.accept(answer)
        elif value is None:
            value = draw(likelihood)
        self._add(address, name, OBSERVED, value, likelihood)
        return value

    def tag(self, name: str, value: Any) -> None:
        self._add(*self.address(name), TAG, value, None)

    def accept(self, answer: Weighted) -> torch.Tensor:
        """Takes the handler's value, and its weight."""
        self.log_weight += answer[1]
        return answer[0]

    def _add(self, address: str, name: str, kind: str, value: Any, distribution: Any) -> None:
        """Records a statement, less what pruning leaves out."""
        notes = None
        if self.prune:
            if kind == UNCONTROLLED:
                return
            if kind == OBSERVED:
                distribution = None
            if scalars := read_scalars(address, name, kind, value, distribution):
                self.variables.append(scalars)
                return
        elif distribution is not None:
            notes = _score(distribution, value)
        self.variables.append(
            Variable(address, value, distribution, kind=kind, name=name, notes=notes)
        )

    def finish(self, result: Any) -> Trace:
        if not self.prune and result is not None:
            self.variables.append(Variable(RESULT_ADDRESS, result, kind=RESULT, name=None))
        variables = [scalar_variable(v) if isinstance(v, tuple) else v for v in self.variables]
        return Trace(variables, self.log_weight)


_active: ContextVar[Recorder | None] = ContextVar("tracestore_recorder", default=None)
#: The recorder of the run that this thread is in, if any.
active_recorder = _active.get


def _score(distribution: Any, value: Any) -> dict[str, torch.Tensor] | None:
    try:
        return {"log_prob": distribution.log_prob(torch.as_tensor(value))}
    except (NotImplementedError, AttributeError, ValueError):
        # A simulator's own family may only sample, and torch won't score outside the support.
        return None
