"""Makes posterior predictive runs. The model runs again with a posterior's choices, and draws its
observations afresh."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.inference.sampling.conditioning import ASKED, Conditioning, noted
from tracestore.inference.sampling.fresh_runs import DrawingObservations
from tracestore.inference.sampling.roles import RoleFinder
from tracestore.loading.batch.batch import reweighted_rows
from tracestore.messages import quoted
from tracestore.simulate.values.handlers import Statement, Weighted

_DIVERGED = "diverged: "
#: A run is repeated this many times to see what its tags depend on.
_REPEATS = 16


@dataclass
class Predictor:
    """Makes the predictive runs of one posterior. A pickled copy has no model.

    Attributes:
        finder: Holds the model's runner and the roles of its observations. It is None if the
            posterior has no model.
    """

    finder: RoleFinder | None = field(repr=False, default=None)

    def run(self, posterior: ts.Batch, count: int, seed: int) -> ts.Batch:
        """Returns `count` equally weighted runs, given the weighted runs of the posterior."""
        finder = self.finder
        if finder is None or (finder.unscored and not finder.is_simulator()):
            raise ValueError(
                "predictive runs need a model that simulates its observations, and this result "
                "has none. It was made without one, or it is a pickled copy"
            )
        # Without a likelihood the uncontrolled choices are noise, which the runs say nothing about.
        handler = _PredictiveReplay(posterior, finder.roles.inputs)
        handler.decides_uncontrolled = not finder.unscored
        with closing(finder.trials.runner) as runner:
            made = runner.run(handler, count, seed)
        uncontrolled = made.batch.by_address("uncontrolled") if not finder.unscored else {}
        drawn = {a for a, each in uncontrolled.items() if _is_real(each.parts[0].values)}
        if lost := [*noted(made.counts, _DIVERGED), *drawn.difference(noted(made.counts, ASKED))]:
            raise ValueError(
                f"the posterior's runs can't be repeated at {quoted(lost)}. Make every random "
                "value that decides the model's course a controlled choice"
            )
        return reweighted_rows(made.batch, np.arange(count))

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Predictor, ()


def noisy_tags(finder: RoleFinder, runs: ts.Batch, unproposed: Collection[str]) -> list[str]:
    """Returns the tags that vary when a run is repeated with the same proposed choices and
    observations. Without a likelihood, such a tag partly follows its prior, so its figures are
    refused."""
    if not runs.by_address("tag"):
        return []
    rows = runs.log_importance_weights.isfinite().nonzero()[:2, 0].numpy()
    noisy = []
    for row in rows[:, None]:
        replay = _PredictiveReplay(reweighted_rows(runs, row), fresh=unproposed)
        handler = Conditioning(finder.trials.observed, replay, finder.roles, weighted=False)
        if (made := finder.trials.runner.explore(handler, _REPEATS)) is not None:
            tags = ((a, each.values) for a, each in made.batch.by_address("tag").items())
            noisy += [a for a, values in tags if isinstance(values, Tensor) and _varies(values)]
    return noisy


def _varies(values: Tensor) -> bool:
    return not torch.isclose(values, values[:1], rtol=1e-5, atol=0, equal_nan=True).all()


def _is_real(values: Any) -> bool:
    """Returns whether values are real numbers. That leaves out the indices of Pyro's plates, which
    are recorded as uncontrolled choices too."""
    return isinstance(values, Tensor) and values.is_floating_point()


class _PredictiveReplay(DrawingObservations):
    """A handler that repeats the choices and inputs of runs which it picks at random by weight.

    Args:
        inputs: The observations that the model treats as covariates.
        fresh: The choices that the model draws anew.
    """

    keeps_outputs = True

    def __init__(
        self, runs: ts.Batch, inputs: Collection[str] = (), fresh: Collection[str] = ()
    ) -> None:
        super().__init__()
        self._runs, self._inputs, self._fresh = runs, inputs, fresh
        self._weights = runs.log_importance_weights.softmax(0)
        self._stored: dict[str, tuple[Tensor, Any]] = {}

    def begin(self, count: int) -> None:
        self._sources = torch.multinomial(self._weights, count, replacement=True)

    def choose(self, at: Statement, prior: Any) -> Weighted | None:
        if at.address in self._fresh:
            return None
        self.counts[ASKED + at.address] += 1
        if (answer := self._repeat(at)) is None:
            self.counts[_DIVERGED + at.address] += 1
        return answer

    def replace(self, at: Statement, prior: Any, value: Any) -> Weighted | None:
        return self.choose(at, prior)

    def covariate(self, at: Statement, value: Any) -> Weighted | None:
        return self._repeat(at)

    def observe(self, at: Statement, likelihood: Any, value: Any) -> Weighted | None:
        if at.address in self._inputs:
            return self._repeat(at)
        return super().observe(at, likelihood, value)

    def _repeat(self, at: Statement) -> Weighted | None:
        """Returns the stored values of a statement, unless a picked run didn't make it."""
        if not self._stored:
            for kind in ("controlled", "uncontrolled", "observed"):
                groups = self._runs.by_address(kind).items()
                self._stored |= {address: (each.rows, each.values) for address, each in groups}
        if at.address not in self._stored:
            return None
        rows, values = self._stored[at.address]
        sources = self._sources if at.rows is None else self._sources[at.rows]
        places = torch.searchsorted(rows, sources).clamp(max=len(rows) - 1)
        if not torch.equal(rows[places], sources):
            return None
        picked = (
            values[places]
            if isinstance(values, Tensor)
            else torch.stack([values[p] for p in places])
        )
        return picked if at.rank else picked[0], 0.0
