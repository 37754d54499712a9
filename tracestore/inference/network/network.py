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
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.inference import v1
from tracestore.inference.network import files, stored
from tracestore.inference.network.core import Core
from tracestore.inference.network.description import describe
from tracestore.inference.network.record import TrainingRecord
from tracestore.inference.network.weights import Weighting, weighting_of
from tracestore.inference.sampling.proposals import NetworkProposal
from tracestore.inference.survey.blueprint import draw_up
from tracestore.inference.survey.sample import draw_sample
from tracestore.loading.held_out import never_held_out


class Arguments(NamedTuple):
    """What a network was made with. Neither a copy of the network nor its file keeps them."""

    dataset: ts.OfflineDataset
    width: int
    infer: Collection[str] | None
    encoders: Mapping[str, nn.Module | str]


class InferenceNetwork(nn.Module):
    """Proposes the choices of a model, given its observations. `print` shows what it is made of.

    Every layer is made here, so all ranks and all checkpoints have the same parameters.

    Args:
        dataset: Decides the choices, the observations and how they are scaled. The traces that
            `train` would hold out of it aren't looked at.
        width: The size of the network's state.
        encoders: By observation, the name of a built-in encoder ("series", "set", "image" or
            "vector") or your own module, which takes the values of n traces to a vector for each.
            Floats come scaled, integers as they are, and scalars as [n, 1]. Values of differing
            lengths come padded with zeros, together with a mask.
        infer: The addresses or names of the choices to propose. The others come from the prior.
        weighted: If false, the loss ignores importance weights. The network then learns the
            posterior under the dataset's proposal, which only a likelihood can correct.
    """

    core: Core | v1.Core
    _arguments: Arguments | None

    def __init__(
        self,
        dataset: ts.OfflineDataset,
        *,
        width: int = 64,
        encoders: Mapping[str, nn.Module | str] | None = None,
        infer: str | Collection[str] | None = None,
        weighted: bool = True,
    ) -> None:
        if not isinstance(dataset, ts.OfflineDataset):
            raise TypeError(
                f"a network is made from an OfflineDataset, not a {type(dataset).__name__}; "
                "train() then takes streams and online datasets too"
            )
        if not len(dataset):
            raise ValueError(f"{dataset!r} has no traces, so there is nothing to learn")
        infer, encoders = [infer] if isinstance(infer, str) else infer, dict(encoders or {})
        width, part = whole_number("width", width, minimum=2), never_held_out(dataset)
        with stored.fixed_settings():
            sample = draw_sample(part)
            blueprint, modules = draw_up(part, sample, width, infer, encoders)
            core = Core(blueprint, sample, modules)
        numbers = {blueprint.observations[number].address: number for number in modules}
        own = {key: numbers.get(blueprint.names.get(key, key)) for key in encoders}
        self._build(core, {key: number for key, number in own.items() if number is not None})
        self._arguments = Arguments(dataset, width, infer, encoders)
        self._weighting, self.weighted = weighting_of(part), bool(weighted)
        self._record.add(core, sample, self._weighting if weighted else None)

    def forward(self, batch: ts.Batch) -> Tensor:
        """The loss: the mean of -log_prob, under the traces' importance weights.

        No trace counts for more than eight times the mean of the dataset that the network was made
        from, and one that isn't finite counts for nothing.
        """
        log_prob, usable = self.core(batch)
        logs, count = batch.log_importance_weights.to(usable.device), int(usable.sum())
        weights = self._weighting(logs) * usable if self.weighted else usable.float()
        weights = weights.to(log_prob.device)
        if self.training:
            capped = len(batch) * (self._weighting.capped if self.weighted else bool(logs.any()))
            self._counts.update(traces=len(batch), left_out=len(batch) - count, capped=capped)
            self._counts["steps"] += isinstance(self.core, Core) and torch.is_grad_enabled()
        return (weights * log_prob.where(weights > 0, 0)).sum() / -max(count, 1)

    def log_prob(self, batch: ts.Batch) -> Tensor:
        """For each trace, the log density with which the network draws its controlled choices.

        Those that come from the prior count with the prior's density. It is NaN for a trace whose
        values aren't finite.
        """
        log_prob, usable = self.core(batch)
        return log_prob.where(usable.to(log_prob.device), math.nan)

    def proposal(self, observed: Mapping[str, Any]) -> NetworkProposal | v1.NetworkProposal:
        """For `save_dataset(proposal=...)`, to simulate near the posterior of an observation."""
        if isinstance(self.core, Core):
            return NetworkProposal(self.core, observed)
        return v1.NetworkProposal(self.core, observed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which holds all that `load` needs but the code of your own encoders."""
        content = {
            "counts": dict(self._counts),
            "weighted": self.weighted,
            "weighting": asdict(self._weighting),
        }
        if isinstance(self.core, Core):
            content |= {"encoders": self._own_encoders, "record": self._record.to_plain()}
            content |= stored.content_of(self.core)
            files.write(path, "network", 2, content)
        else:
            files.write(path, "network", 1, content | v1.content_of(self.core))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, encoders: Mapping[str, nn.Module | str] | None = None
    ) -> InferenceNetwork:
        """Reads a saved network onto the CPU. Your own modules must be given again, and get the
        saved weights. The file knows the built-in encoders, so their names are ignored."""
        version, content = files.read(path, "network")
        modules, own = _modules(encoders or {}), content["encoders"]
        if sorted(modules) != sorted(own):
            raise ValueError(
                f"the network in {path} has its own encoders for {sorted(own)}, and load was "
                f"given encoders for {sorted(modules)}"
            )
        network = cls.__new__(cls)
        if version == 1:
            network._build(v1.load_core(content, modules), {})
        else:
            by_number = {own[key]: module for key, module in modules.items()}
            network._build(stored.load_core(content, by_number), own)
            network._record = TrainingRecord.from_plain(content["record"])
        network._counts.update(content["counts"])
        network.weighted = content["weighted"]
        network._weighting = Weighting(**content["weighting"])
        return network

    def __repr__(self) -> str:
        size = sum(each.numel() for each in self.parameters())
        lines = ["format version 1"]
        if isinstance(self.core, Core):
            lines = describe(self.core.blueprint)
        return "\n  ".join([f"InferenceNetwork with {size:,} parameters", *lines])

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_arguments": None}

    def _build(self, core: Core | v1.Core, own_encoders: dict[str, int]) -> None:
        super().__init__()
        self.core, self._own_encoders = core, own_encoders
        self._arguments = None
        self._counts: Any = Counter()
        self._record = TrainingRecord()


def arguments_of(network: InferenceNetwork) -> Arguments | None:
    """Returns what a network was made with, unless it was loaded or copied."""
    return network._arguments


def record_of(network: InferenceNetwork) -> TrainingRecord:
    """Returns what a network remembers of its training. That of version 1 is empty."""
    return network._record


def identity_of(network: InferenceNetwork) -> dict[str, Any]:
    """Returns plain data that tells this network from any that can't share its checkpoints."""
    shapes = [(name, list(each.shape)) for name, each in network.named_parameters()]
    return {
        "width": network.core.blueprint.width,
        "weighted": network.weighted,
        "choices": network.core.known_addresses()[:32],
        "layout": network.core.layout_digest(),
        "layers": xxhash.xxh3_64_hexdigest(repr(shapes).encode()),
    }


def rebuild_as_version_1(network: InferenceNetwork) -> None:
    """Gives a new network the core that its arguments gave in the first format version."""
    if isinstance(network.core, v1.Core):
        return
    if (made := network._arguments) is None:
        raise ValueError(
            "a checkpoint of version 1 needs a network that was just made from its dataset"
        )
    network.core = v1.core_for(made.dataset, made.width, made.infer, _modules(made.encoders))


def _modules(encoders: Mapping[str, nn.Module | str]) -> dict[str, nn.Module]:
    return {key: each for key, each in encoders.items() if isinstance(each, nn.Module)}


@contextmanager
def weighted_by(network: InferenceNetwork, weighting: Weighting) -> Iterator[None]:
    before, network._weighting = network._weighting, weighting
    try:
        yield
    finally:
        network._weighting = before


def training_counts(network: InferenceNetwork) -> Counter[str]:
    """Of all that it was trained on: the "steps", the "traces", how many were "left_out" as not
    finite, and how many traces' worth of weight was "capped" or ignored."""
    return network._counts
