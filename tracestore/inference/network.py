"""An inference network proposes a trace's choices one after another, given its observations:

    q(choices | observations) = prod_t q(choice_t | observations, address_t, earlier choices)

Minimizing -log q on traces of the model makes q approach the posterior.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.inference import files
from tracestore.inference.blueprint import Blueprint, Observation, Range, draw_up
from tracestore.inference.core import Core
from tracestore.inference.proposals import NetworkProposal
from tracestore.inference.weights import Weighting, weighting_of


class InferenceNetwork(nn.Module):
    """Every layer is made here, so all ranks and all checkpoints have the same parameters.

    Args:
        dataset: Decides the addresses, the observations and how they are scaled.
        width: The size of the network's state.
        encoders: By observation, your own module, which takes its values for n traces to a vector
            for each. Floats come scaled, integers as they are, and scalars as [n, 1]. For values of
            differing lengths it is called with the two results of `Batch.padded`.
        infer: The addresses or names of the choices to propose. The others come from the prior.
        weighted: If false, the loss ignores importance weights. The network then learns the
            posterior under the dataset's proposal, which only a likelihood can correct.
    """

    def __init__(
        self,
        dataset: ts.OfflineDataset,
        *,
        width: int = 64,
        encoders: Mapping[str, nn.Module] | None = None,
        infer: str | Collection[str] | None = None,
        weighted: bool = True,
    ) -> None:
        if not isinstance(dataset, ts.OfflineDataset):
            raise TypeError(
                f"a network is made from an OfflineDataset, not a {type(dataset).__name__}; "
                "train() then takes streams and online datasets too"
            )
        infer = [infer] if isinstance(infer, str) else infer
        self._build(draw_up(dataset, whole_number("width", width), infer), encoders or {})
        self._weighting = weighting_of(dataset)
        self.weighted = bool(weighted)

    def forward(self, batch: ts.Batch) -> Tensor:
        """The loss: the mean of -log_prob, under the traces' importance weights.

        No trace counts for more than eight times the mean of the dataset that the network was made
        from, and one that isn't finite counts for nothing.
        """
        log_prob, usable = self.core(batch)
        logs, count = batch.log_importance_weights, int(usable.sum())
        weights = self._weighting(logs) * usable if self.weighted else usable.float()
        if self.training:
            capped = len(batch) * (self._weighting.capped if self.weighted else bool(logs.any()))
            self._counts.update(traces=len(batch), left_out=len(batch) - count, capped=capped)
        return (weights * log_prob.where(weights > 0, 0)).sum() / -max(count, 1)

    def log_prob(self, batch: ts.Batch) -> Tensor:
        """For each trace, the log density with which the network draws its controlled choices.

        Those that come from the prior count with the prior's density. It is NaN for a trace whose
        values aren't finite.
        """
        log_prob, usable = self.core(batch)
        return log_prob.where(usable, math.nan)

    def proposal(self, observed: Mapping[str, Any]) -> NetworkProposal:
        """For `save_dataset(proposal=...)`, to simulate near the posterior of an observation."""
        return NetworkProposal(self.core, observed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which holds all that `load` needs but the code of your own encoders."""
        content = {
            "blueprint": asdict(self.core.blueprint),
            "encoders": self._own_encoders,
            "counts": dict(self._counts),
            "weighted": self.weighted,
            "weighting": asdict(self._weighting),
            "weights": self.state_dict(),
        }
        files.write(path, "network", content)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, encoders: Mapping[str, nn.Module] | None = None
    ) -> InferenceNetwork:
        """Reads a saved network onto the CPU. Your own encoders must be given again, and get the
        saved weights."""
        content = files.read(path, "network")
        if sorted(encoders or ()) != content["encoders"]:
            raise ValueError(
                f"the network in {path} has its own encoders for {content['encoders']}, and "
                f"load was given encoders for {sorted(encoders or ())}"
            )
        fields = content["blueprint"]
        fields["observations"] = [Observation(**each) for each in fields["observations"]]
        fields["ranges"] = {address: Range(**each) for address, each in fields["ranges"].items()}
        network = cls.__new__(cls)
        network._build(Blueprint(**fields), encoders or {})
        network._counts.update(content["counts"])
        network.weighted, network._weighting = (
            content["weighted"],
            Weighting(**content["weighting"]),
        )
        network.load_state_dict(content["weights"])
        return network

    def _build(self, blueprint: Blueprint, encoders: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._own_encoders = sorted(encoders)
        self._counts: Any = Counter()
        # The same dataset gives the same network, whatever torch's global settings are.
        default_dtype = torch.get_default_dtype()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            torch.set_default_dtype(torch.float32)
            try:
                self.core = Core(blueprint, encoders)
            finally:
                torch.set_default_dtype(default_dtype)


@contextmanager
def weighted_by(network: InferenceNetwork, weighting: Weighting) -> Iterator[None]:
    before, network._weighting = network._weighting, weighting
    try:
        yield
    finally:
        network._weighting = before


def training_counts(network: InferenceNetwork) -> Counter[str]:
    """Of all that it was trained on: the "traces", how many were "left_out" as not finite, and how
    many traces' worth of weight was "capped" or ignored."""
    return network._counts
