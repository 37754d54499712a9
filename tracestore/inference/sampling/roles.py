"""Finds out what the values are that a model passes to `observe`.

With a distribution, such a value is usually a placeholder or the model's own draw, and the given
value replaces it. But the model may compute it from its choices, as in `obs=data - mean`, and then
it must stay. Without a distribution, it is usually a simulator's output, which leaves the runs
without weights. But it may be an input, which no choice affects.

Trial runs tell these apart.
"""

from __future__ import annotations

from collections import Counter

import torch

from tracestore.inference.sampling import conditioning as facts
from tracestore.inference.sampling.conditioning import ObservationRoles, noted
from tracestore.inference.sampling.given import exactly
from tracestore.inference.sampling.trials import Dependence, Trials
from tracestore.simulate.values.densities import like_draws


class RoleFinder:
    """Decides the roles of a model's observations, as its runs show a need for that.

    Attributes:
        roles: What has been found so far.
        unscored: The observations that leave the runs without weights.
    """

    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.roles, self.unscored, self._tried = ObservationRoles(), list[str](), set[str]()
        self._constant = set[str]()

    def update(self, counts: Counter[str]) -> bool:
        """Updates the roles from what `Conditioning` counted in some runs. Returns True if those
        runs treated an observation wrongly, and so must be made again."""
        for address in noted(counts, facts.LACKING):
            raise ValueError(
                f"observed lacks the covariate {address!r}, which differs from run to run; give "
                "its value, or None if it is unknown"
            )
        if outputs := self._constant.intersection(noted(counts, facts.VARIES)):
            self.unscored = sorted(outputs)  # The choices change them, though rarely.
            self.roles = self.roles._replace(inputs=self.roles.inputs - outputs)
            return True
        unscored, before = noted(counts, facts.UNSCORED), self.roles
        suspects = {*noted(counts, facts.VARIES), *unscored} - self._tried
        if suspects and (not unscored or noted(counts, facts.SCORED)):
            self._tried |= suspects
            self._classify(suspects, set(unscored), counts)
        self.unscored = [address for address in unscored if address not in self.roles.inputs]
        return self.roles.computed != before.computed

    def is_simulator(self) -> bool:
        """Returns whether the observations without a likelihood depend on the choices, and so
        aren't placeholders. At least one must depend on them, and each of the others must be
        random or be an input of the model."""
        found = self.trials.dependence(self.unscored)
        unexplained = set(self.unscored) - found.on_choices - found.on_noise
        return bool(found.on_choices) and all(self._is_input(a, found) for a in unexplained)

    def _classify(self, suspects: set[str], unscored: set[str], counts: Counter[str]) -> None:
        found = self.trials.dependence(suspects)
        inputs = {a for a in unscored & suspects if self._is_input(a, found)}
        computed = {a for a in found.values.keys() - unscored if _is_computed(a, found, counts)}
        self._constant |= inputs - found.on_noise
        new = computed, suspects - unscored - computed, inputs
        self.roles = ObservationRoles(*(old | each for old, each in zip(self.roles, new)))

    def _is_input(self, address: str, found: Dependence) -> bool:
        """Returns whether an observation without a likelihood is an input of the model. A constant
        that differs from the given value is no input, but a placeholder for a simulator's output.
        """
        if address in found.on_choices or address not in found.values:
            return False
        if (given := self.trials.observed.get(address)) is None:
            return address not in found.on_noise
        given = like_draws(exactly(address, given), own := found.values[address])
        return address in found.on_noise or torch.equal(given, own)


def _is_computed(address: str, found: Dependence, counts: Counter[str]) -> bool:
    """Returns whether the model computes an observation's value from its choices, given that the
    value differs between runs."""
    if address in found.on_noise:  # It isn't a draw, if its distribution ignores the choices.
        return address in found.uninformative
    if facts.GIVEN + address not in counts or facts.MOVES + address not in counts:
        return True
    if facts.OFF_CENTRE + address in counts:
        raise ValueError(
            f"the model computes both the value of {address!r} and the location of its "
            "distribution from its choices, and observed has a value for it too. To condition on "
            "the computed value, leave it out of observed. To condition on the given one, pass no "
            "value in the model"
        )
    return False
