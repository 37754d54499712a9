"""Handlers decide where the values of a run come from.

The recorder asks its handler at each statement, for native, Pyro and pyprob models alike. A handler
answers with a value and what that adds to the run's log weight, or with None, which leaves the
statement to the model.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch.distributions import Categorical, Independent, Normal

from tracestore.simulate.values.densities import row_sums
from tracestore.simulate.values.drawing import draw
from tracestore.trace.values import numeric_tensor

#: A value, and what it adds to the log weight: a number, or a tensor with one for each row.
Weighted = tuple[torch.Tensor, Any]

_WIDENING = 3.0


class Statement(NamedTuple):
    """The statement about which a handler is asked.

    In a vectorized run, distributions and values have one row for each trace that executes the
    statement. In any other run they have no such dimension.

    Attributes:
        addresses: The statement's address. There are several only if the handler `mixes_addresses`
            and the rows differ in how often they have used the name.
        rows: The rows of a vectorized run that execute the statement.
        which: For each of those rows, the index of its address, if there are several.
        control: False for an uncontrolled choice.
    """

    addresses: tuple[str, ...]
    name: str | None
    rows: torch.Tensor | None = None
    which: torch.Tensor | None = None
    control: bool = True

    @property
    def address(self) -> str:
        [address] = self.addresses
        return address

    @property
    def is_repeat(self) -> bool:
        """Whether the run has used the statement's name before."""
        return self.name is not None and self.address.startswith(f"{self.name}#")

    @property
    def rank(self) -> int:
        """The number of leading dimensions that count rows: 1 in a vectorized run, and else 0."""
        return int(self.rows is not None)

    @property
    def count(self) -> int:  # type: ignore[override]
        """The number of traces that execute the statement."""
        return 1 if self.rows is None else len(self.rows)

    def key_in(self, keys: Container[str]) -> str | None:
        """Returns the key that stands for the statement, or None if there is none.

        That is its address, or else its name where addresses aren't made from names, as in pyprob.
        """
        if self.address in keys:
            return self.address
        return self.name if self.name in keys and not self.is_repeat else None

    def total(self, scores: torch.Tensor) -> Any:
        """Returns the sum of some log-probabilities, for the run or for each of its rows."""
        return row_sums(scores.detach()) if self.rank else float(scores.sum().detach())

    def as_rows(self, value: Any) -> torch.Tensor:
        """Returns a value as a tensor of the shape [rows, ...], even in a run for one trace."""
        return value if self.rank else numeric_tensor(value)[None]


class Handler:
    """The base handler, which takes every value from the model's own distributions.

    Attributes:
        observed: The observations that the handler will give, for frameworks that want them before
            the run.
        keeps_outputs: Whether pruning spares the uncontrolled choices and the model's result.
        decides_uncontrolled: Whether `choose` and `replace` are asked for uncontrolled choices too.
        mixes_addresses: Whether one call can draw choices at several addresses.
        counts: Events that the handler counts. They are summed over all processes that run a model.
    """

    observed: Mapping[str, torch.Tensor] = MappingProxyType({})
    keeps_outputs = decides_uncontrolled = mixes_addresses = False

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def doubts(self, counts: Counter[str]) -> list[str]:
        """Returns the warnings to issue, given the counts of a whole job."""
        return []

    def options(self) -> dict[str, Any]:
        """Returns what a job records of the handler, by the names of `save_dataset`'s arguments."""
        return {"prior_inflation": False}

    def begin(self, count: int) -> None:
        """Is called at the start of a run that makes `count` traces."""

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        """Returns the value of a controlled choice, or None to draw it from the prior."""
        return None

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        """Returns another value for a choice that the model's own code drew, or None to keep it."""
        return None

    def observe(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        """Returns the value of an observation, or None to leave it to the model.

        The model may have passed None for the likelihood or the value.
        """
        return None

    def covariate(self, at: Statement, value: Any) -> Weighted | None:
        """Returns the value of a covariate, or None to keep the model's value."""
        return self.observe(at, None, value)

    def computed(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        """Returns an observation's own value with its weight if that value must stay, or else None.

        A framework that would otherwise draw the observation afresh calls this before `observe`.
        """
        return None

    def may_compute(self, address: str) -> bool:
        """Says whether the model may compute an observation's value from its choices, which a
        framework would otherwise refuse."""
        return False

    def pass_observation(self, at: Statement) -> None:
        """Is called as the run passes an observation, in a framework that calls `observe` later."""

    def end(self) -> Any:
        """Ends the run, and returns a last term of the log weight: a number, or one for each
        row."""
        return 0.0


class InflatedPrior(Handler):
    """Draws from wider distributions, so that training also sees the prior's tails."""

    def options(self) -> dict[str, Any]:
        return {"prior_inflation": True}

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        if (proposal := inflate(prior)) is None:
            return None
        value = draw(proposal)
        return value, at.total(prior.log_prob(value) - proposal.log_prob(value))


def inflate(prior: Any) -> Any | None:
    """Returns the wider distribution for a prior, or None if the prior is left as it is."""
    if draws_as(prior, Normal):
        return Normal(prior.loc, prior.scale * _WIDENING, validate_args=False)
    if draws_as(prior, Categorical):
        # An impossible category stays impossible: the model may have no branch for it.
        return Categorical((prior.probs > 0).to(prior.probs.dtype), validate_args=False)
    if draws_as(prior, Independent) and (base := inflate(prior.base_dist)) is not None:
        return Independent(base, prior.reinterpreted_batch_ndims, validate_args=False)
    return None


def draws_as(prior: Any, family: Any) -> bool:
    """Says whether a prior draws as a family does. A subclass that draws in its own way may have
    another support."""
    return isinstance(prior, family) and type(prior).sample is family.sample
