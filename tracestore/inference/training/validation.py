"""The loss on traces that a network isn't trained on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import tracestore as ts
from tracestore.inference.network.network import InferenceNetwork, weighted_by
from tracestore.inference.network.weights import Weighting
from tracestore.inference.training import ranks
from tracestore.loading.held_out import require_held_out


class Validation:
    """A fixed sample of validation traces. Each rank scores a share, and all get the same loss.

    Args:
        batches: The whole sample. If it is empty, there is no validation loss.

    Attributes:
        num_traces, num_batches: The size of the whole sample.
    """

    def __init__(self, batches: Sequence[ts.Batch], device: torch.device) -> None:
        self.num_traces, self.num_batches = sum(map(len, batches)), len(batches)
        logs = [batch.log_importance_weights for batch in batches]
        self._weighting = Weighting.fit(torch.cat([torch.empty(0), *logs]))
        self._own = [batch.to(device) for batch in batches[ranks.rank() :: ranks.world_size()]]
        self._device = device

    @torch.no_grad()
    def loss(self, network: InferenceNetwork) -> float | None:
        """Returns the network's mean loss on the sample, or None if the sample is empty.

        Scoring leaves the network in training mode.
        """
        if not self.num_traces:
            return None
        with weighted_by(network.eval(), self._weighting):
            total = sum(network(batch).item() * len(batch) for batch in self._own)
        network.train()
        return ranks.total(total, self._device) / self.num_traces


def require_usable(validation: Any, training: Any, num_traces: int | None) -> None:
    """Raises unless a user's validation set has traces, and none that the run would train on."""
    if not isinstance(validation, ts.OfflineDataset | ts.OnlineDataset):
        found = "stream" if isinstance(validation, ts.TraceStream) else type(validation).__name__
        raise TypeError(f"validation must be a dataset or a part of one, not a {found}")
    if not len(validation):
        raise ValueError("the validation dataset is empty")
    require_held_out(training, validation, num_traces)
