"""The statements of a model, and the recorder that listens to them."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from tracestore.simulate.drawing import draw
from tracestore.simulate.inflation import inflate
from tracestore.simulate.scalars import Scalars, read_scalars, scalar_variable
from tracestore.trace.site import CONTROLLED, OBSERVED, RESULT, TAG, UNCONTROLLED
from tracestore.trace.trace import RESULT_ADDRESS, Trace
from tracestore.trace.variable import Variable

T = TypeVar("T")


def escape(name: str) -> str:
    """The address of a name's first use. A "#" is doubled, so that no name imitates a repeat."""
    return name.replace("#", "##")


class Recorder:
    """Collects one run. While it is entered, `sample`, `observe` and `tag` report to it."""

    def __init__(self, prior_inflation: bool, prune: bool) -> None:
        self.prior_inflation, self.prune = prior_inflation, prune
        self.variables: list[Variable | Scalars] = []
        self.log_weight = 0.0
        self._uses: dict[str, int] = {}

    def __enter__(self) -> Recorder:
        self._token = _active.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._token)

    def address(self, name: str) -> str:
        """`z`, then `z#2`."""
        if not isinstance(name, str):
            raise TypeError(f"a name must be text and come first, not {name!r}")
        name = name if type(name) is str else str.__str__(name)  # An enum would print otherwise.
        self._uses[name] = use = self._uses.get(name, 0) + 1
        escaped = escape(name) if "#" in name else name
        return escaped if use == 1 else f"{escaped}#{use}"

    def draw(self, prior: Any) -> torch.Tensor:
        """Draws a controlled choice, from the inflated prior if that was asked for."""
        proposal = inflate(prior) if self.prior_inflation else None
        if proposal is None:
            return draw(prior)
        value = draw(proposal)
        self.log_weight += float((prior.log_prob(value) - proposal.log_prob(value)).sum().detach())
        return value

    def add(self, name: str, kind: str, value: Any, distribution: Any) -> None:
        """Records a statement, less what pruning leaves out."""
        address, notes = self.address(name), None
        name = name if type(name) is str else str.__str__(name)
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


def sample(name: str, distribution: Any, *, control: bool = True) -> torch.Tensor:
    """Draws a random choice. One with `control=False` isn't inferred, and pruning drops it."""
    recorder = _active.get()
    if not hasattr(distribution, "sample"):
        raise _not_a_distribution("sample", name, distribution)
    if recorder is None:
        return distribution.sample()
    inflated = control and recorder.prior_inflation
    value = recorder.draw(distribution) if inflated else draw(distribution)
    recorder.add(name, CONTROLLED if control else UNCONTROLLED, value, distribution)
    return value


def observe(name: str, distribution: Any, value: Any = None) -> Any:
    """Records an observation and returns it. It is drawn, unless a value is given."""
    if not hasattr(distribution, "sample") and (value is None or distribution is not None):
        raise _not_a_distribution("observe", name, distribution)
    recorder = _active.get()
    if value is None:
        value = distribution.sample() if recorder is None else draw(distribution)
    if recorder is not None:
        recorder.add(name, OBSERVED, value, distribution)
    return value


def tag(name: str, value: T) -> T:
    """Keeps a tensor, array, number, text, or lists and dicts of these, and returns it."""
    if (recorder := _active.get()) is not None:
        recorder.add(name, TAG, value, None)
    return value


def _score(distribution: Any, value: Any) -> dict[str, torch.Tensor] | None:
    try:
        return {"log_prob": distribution.log_prob(torch.as_tensor(value))}
    except (NotImplementedError, AttributeError, ValueError):
        # A simulator's own family may only sample, and torch won't score outside the support.
        return None


def _not_a_distribution(statement: str, name: object, found: object) -> TypeError:
    return TypeError(
        f"{statement}({name!r}, ...) takes a name and then a distribution, "
        f"not a {type(found).__name__}"
    )
