"""Records facts about a network's training, so that draws without weights can be checked."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import tracestore as ts
from tracestore.inference.network import typicality
from tracestore.inference.network.choices import log_priors
from tracestore.inference.network.core import Core
from tracestore.inference.network.observations import ScaledObservations
from tracestore.inference.network.typicality import Reference
from tracestore.inference.network.weights import CAP, Weighting
from tracestore.loading.sketch import TraceSketch

#: The observations of this many of the latest datasets count as ordinary.
_DATASETS = 4
#: The regression of the log weights uses the values of `_SLOTS` slots, the products of the first
#: `_PAIRED_SLOTS` of them, and `_CATEGORIES` categories of each.
_SLOTS, _PAIRED_SLOTS, _CATEGORIES = 32, 10, 8
#: The regression is used only if its error on other traces is below this.
_MOST_ERROR = 0.15


@dataclass
class TrainingRecord:
    """Holds what a network remembers of its training. The fields are part of the saved file.

    Attributes:
        references: The observations of the latest datasets.
        datasets: The number of datasets that were recorded.
        recent_gain: By how much the validation loss fell in the last third of the latest run.
        weight_model: The coefficients that give the latest dataset's log importance weights from
            the choices, if it has weights and a quadratic function describes them.
        log_cap: The log weight above which training counted less than the full weight.
        seen: The traces that it has learned from, on this rank.
    """

    references: list[Reference] = field(default_factory=list)
    datasets: int = 0
    recent_gain: float = 0.0
    weight_model: Tensor | None = None
    log_cap: float = -math.inf
    seen: TraceSketch = field(default_factory=TraceSketch)

    @torch.no_grad()
    def add(self, core: Core, sample: ts.Batch, weighting: Weighting | None) -> None:
        """Records a dataset from a sample of it. `weighting` is None if its weights are ignored."""
        observed, logs = core.read_observations(sample), sample.log_importance_weights
        if observed.finite.sum() >= typicality.FEWEST:
            self.references = [*self.references, Reference.fit(observed)][-_DATASETS:]
        self.log_cap = -math.inf if weighting is None else weighting.log_mean + math.log(CAP)
        self.weight_model, self.datasets = None, self.datasets + 1
        if logs.any():
            terms = _terms(core, sample)[logs.isfinite()]
            logs = logs[logs.isfinite()]
            model = torch.linalg.lstsq(terms[::2], logs[::2, None], driver="gelsd").solution[:, 0]
            if (terms[1::2] @ model - logs[1::2]).square().mean().sqrt() < _MOST_ERROR:
                self.weight_model = model

    def unusualness(self, observed: ScaledObservations) -> Tensor:
        """Returns each trace's unusualness for the dataset that it is most like."""
        scores = [each.unusualness(observed) for each in self.references]
        return torch.stack(scores).amin(0) if scores else torch.zeros(len(observed.finite))

    @torch.no_grad()
    def lost_log_weights(self, core: Core, batch: ts.Batch) -> Tensor:
        """Returns the part of some runs' log importance weights that training left out, up to a
        constant. Multiplying the network's density by these weights gives the posterior."""
        assert self.weight_model is not None
        return (_terms(core, batch) @ self.weight_model).clamp(min=self.log_cap)

    def to_plain(self) -> dict[str, Any]:
        references = [each._asdict() for each in self.references]
        return {**vars(self), "references": references, "seen": vars(self.seen)}

    @classmethod
    def from_plain(cls, fields: dict[str, Any]) -> TrainingRecord:
        references = [Reference(**each) for each in fields["references"]]
        seen = TraceSketch(**fields.get("seen", {}))
        return cls(**{**fields, "references": references, "seen": seen})


def _terms(core: Core, batch: ts.Batch) -> Tensor:
    """Returns each trace's log prior and the terms of a quadratic function of its choices."""
    elements, slots = core.read(batch)[1], min(len(core.slots), _SLOTS)
    sums = torch.zeros(len(batch) * slots, 4 + _CATEGORIES, dtype=torch.float64)
    if not isinstance(elements, Tensor):
        value, score = elements.revealed[:, :2].double().unbind(1)
        categories = F.one_hot(elements.categories.clamp(max=_CATEGORIES - 1), _CATEGORIES)
        own = torch.cat([torch.stack([value, value**2, score, score**2], 1), categories], 1)
        sums.index_add_(0, elements.rows * slots + elements.slots.clamp(max=slots - 1), own)
    values = sums.view(len(batch), slots, -1)[:, :_PAIRED_SLOTS, 0]
    first, second = torch.triu_indices(values.shape[1], values.shape[1], 1)
    priors, products = log_priors(batch)[:, None], values[:, first] * values[:, second]
    return torch.cat([torch.ones_like(priors), priors, sums.view(len(batch), -1), products], 1)
