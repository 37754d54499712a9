"""Makes trial runs, which vary a model's choices and its other randomness separately. They show
what the values that it passes to `observe` depend on."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from tracestore.inference.sampling.conditioning import SCORED, Conditioning, ObservationRoles
from tracestore.inference.sampling.runner import Runner
from tracestore.loading.simulating import Simulated
from tracestore.simulate.values.handlers import Handler, Statement, Weighted

#: Trials go on until each observation has been in `_ENOUGH_RUNS` runs, or `_MOST_RUNS` have been
#: made. A vectorized model makes `_ROWS` runs at a time.
_ENOUGH_RUNS, _MOST_RUNS, _ROWS = 8, 256, 64

#: The values of each observation in a trial, by address and row.
Trial = dict[str, dict[int, torch.Tensor]]


@dataclass
class Dependence:
    """Holds what trial runs have shown about some observations, by address.

    Attributes:
        on_choices, on_noise: The observations whose own values change with the choices, and with
            the model's other randomness.
        by_chance: The observations that a run may or may not make, even with the same choices.
        uninformative: The observations in `on_choices` whose given value has the same likelihood
            for all choices.
        values, runs: One value of each observation, and the number of runs that made it.
    """

    on_choices: set[str] = field(default_factory=set)
    on_noise: set[str] = field(default_factory=set)
    by_chance: set[str] = field(default_factory=set)
    uninformative: set[str] = field(default_factory=set)
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    runs: Counter[str] = field(default_factory=Counter)

    def note(self, address: str, base: Trial, other_noise: Trial, other_choices: Trial) -> None:
        own, again = base.get(address, {}), other_noise.get(address, {})
        self.runs[address] += len(own)
        if own.keys() != again.keys():
            self.by_chance.add(address)
        if _differ(own, again):
            self.on_noise.add(address)
        if _differ(own, other_choices.get(address, {})):
            self.on_choices.add(address)
        if own:
            self.values[address] = next(iter(own.values()))

    def is_known(self, address: str) -> bool:
        return self.runs[address] >= _ENOUGH_RUNS or address in self.on_choices & self.on_noise


@dataclass
class Trials:
    """Makes the trials of one posterior.

    Attributes:
        proposal: Makes choices near the posterior, on which an observation may depend when it
            hardly does under the prior.
    """

    runner: Runner
    observed: Mapping[str, Any]
    proposal: Handler

    def dependence(self, addresses: Collection[str]) -> Dependence:
        """Finds out what the own values of some observations depend on."""
        found = Dependence()
        for call in range(_MOST_RUNS // self._rows):
            seeds = self.runner.next_seed(), self.runner.next_seed()
            proposals = (self.proposal, Handler()) if call % 2 else (Handler(), self.proposal)
            choices, others = map(_SeededChoices, proposals, seeds)
            self._compare(addresses, choices, others, seeds, found)
            if all(map(found.is_known, addresses)):
                break
        return found

    @property
    def _rows(self) -> int:
        return _ROWS if self.runner.vectorize else 1

    def _compare(
        self,
        addresses: Collection[str],
        choices: Handler,
        others: Handler,
        seeds: tuple[int, int],
        found: Dependence,
    ) -> None:
        """Compares one trial with another that differs in its noise, and one in its choices."""

        def trial(proposal: Handler, seed: int) -> Trial | None:
            keeping = Conditioning(
                self.observed, proposal, ObservationRoles(computed=frozenset(addresses))
            )
            return _observations(self.runner.explore(keeping, self._rows, seed))

        if not (base := trial(choices, seeds[0])) or base.keys().isdisjoint(addresses):
            return
        other_noise, other_choices = trial(choices, seeds[1]), trial(others, seeds[0])
        if other_noise is None or other_choices is None:
            return
        known = found.on_choices.copy()
        for address in addresses:
            found.note(address, base, other_noise, other_choices)
        for address in sorted(found.on_choices - known):
            if self._is_uninformative(address, [choices, others], seeds[0]):
                found.uninformative.add(address)

    def _is_uninformative(self, address: str, proposals: list[Handler], seed: int) -> bool:
        """Returns whether an observation's given value has one likelihood under some choices."""
        if self.observed.get(address) is None:
            return False
        alone = {key: each if key == address else None for key, each in self.observed.items()}
        weights = set[float]()
        for proposal in proposals:
            made = self.runner.explore(
                Conditioning(alone, proposal, ObservationRoles()), self._rows, seed
            )
            if made is None or not made.counts[SCORED + address]:
                return False
            weights.update(made.batch.log_importance_weights.tolist())
            if len(weights) > 1:
                return False
        return math.isfinite(weights.pop())


class _SeededChoices(Handler):
    """Makes choices that depend on a key alone, and leaves the model's generator as it was."""

    def __init__(self, proposal: Handler, key: int) -> None:
        self._proposal, self._key, self.counts = proposal, key, proposal.counts

    def begin(self, count: int) -> None:
        with self._seeded(""):
            self._proposal.begin(count)

    def pass_observation(self, at: Statement) -> None:
        self._proposal.pass_observation(at)

    def choose(self, at: Statement, prior: Any) -> Weighted:
        with self._seeded(at.address):
            return (self._proposal.choose(at, prior) or (prior.sample(),))[0], 0.0

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        own = torch.as_tensor(value)
        if prior is not None and prior.batch_shape + prior.event_shape == own.shape:
            return self.choose(at, prior)
        with self._seeded(at.address):
            return self._proposal.replace(at, prior, value)

    @contextmanager
    def _seeded(self, address: str) -> Iterator[None]:
        with torch.random.fork_rng([]):
            seed = xxhash.xxh3_64_intdigest(address.encode(errors="replace"), self._key)
            torch.default_generator.manual_seed(seed)
            yield


def _observations(made: Simulated | None) -> Trial | None:
    """Returns the observed values of a trial. Returns None if any run failed, since that run was
    then drawn again with other noise."""
    if made is None or made.failures:
        return None
    groups = made.batch.by_address("observed")
    return {address: dict(zip(each.rows.tolist(), each.values)) for address, each in groups.items()}


def _differ(first: dict[int, torch.Tensor], second: dict[int, torch.Tensor]) -> bool:
    """Returns whether any row that has an observation in two trials has two different values."""
    pairs = ((first[row], second[row]) for row in first.keys() & second.keys())
    return not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)
