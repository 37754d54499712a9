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
from tracestore.inference.network.script import require_script
from tracestore.inference.network.weights import Weighting, weighting_of
from tracestore.inference.results import network_checks
from tracestore.inference.results.checks import Check
from tracestore.inference.results.errors import require
from tracestore.inference.sampling import model_free
from tracestore.inference.sampling.proposals import NetworkProposal
from tracestore.inference.survey.blueprint import make_blueprint
from tracestore.inference.survey.sample import draw_sample
from tracestore.loading.held_out import never_held_out
from tracestore.simulate.randomness.seeding import fresh_seed


class Arguments(NamedTuple):
    """Holds the arguments that a network was made with. Copies and saved files don't keep them."""

    dataset: ts.OfflineDataset
    width: int
    infer: Collection[str] | None
    encoders: Mapping[str, nn.Module | str]


class InferenceNetwork(nn.Module):
    """Proposes the choices of a model, given its observations. `print` shows what it is made of.

    A new network is untrained, so pass it to `train` and then to `posterior`. The constructor makes
    every layer, so all ranks and all checkpoints have the same parameters.

    Args:
        dataset: An `OfflineDataset`, or a part of one. It decides the choices, the observations and
            how they are scaled. The traces that `train` would hold out of it aren't looked at.
        width: The size of the network's hidden vectors.
        encoders: By observation, the name of a built-in encoder ("series", "set", "image" or
            "vector") or your own module, which takes the values of n traces to a vector for each.
            Floats come scaled, integers as they are, and scalars as [n, 1]. Values of differing
            lengths come padded with zeros, together with a mask.
        infer: The addresses or names of the choices to propose, in which `*` stands for any text
            and `?` for any character. The other choices come from the prior.
        weighted: If false, the loss ignores importance weights. The network then learns the
            posterior under the dataset's proposal, which only a likelihood can correct.
    """

    core: Core | v1.V1Core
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
            blueprint, modules = make_blueprint(part, sample, width, infer, encoders)
            core = Core(blueprint, sample, modules)
        numbers = {blueprint.observations[number].address: number for number in modules}
        own = {key: numbers.get(blueprint.names.get(key, key)) for key in encoders}
        self._build(core, {key: number for key, number in own.items() if number is not None})
        self._arguments = Arguments(dataset, width, infer, encoders)
        self._weighting, self.weighted = weighting_of(part), bool(weighted)
        self._record.add(core, sample, self._weighting if weighted else None)

    def forward(self, batch: ts.Batch) -> Tensor:
        """Returns the training loss of a batch, as a scalar tensor.

        The loss is the mean of `-log_prob(batch)`, under the traces' importance weights. A weight
        is capped at eight times the mean weight of the network's dataset, and a trace with a NaN or
        an infinity is left out.

        Args:
            batch: Traces of the model, as a loader yields them.
        """
        if isinstance(self.core, Core) and self.training and torch.is_grad_enabled():
            log_prob, usable = self.core(batch, widen=True)
            self._record.seen.add(batch)
            self._counts["steps"] += 1
        else:
            log_prob, usable = self.core(batch)
        logs, count = batch.log_importance_weights.to(usable.device), int(usable.sum())
        weights = self._weighting(logs) * usable if self.weighted else usable.float()
        weights = weights.to(log_prob.device)
        if self.training:
            capped = len(batch) * (self._weighting.capped if self.weighted else bool(logs.any()))
            self._counts.update(traces=len(batch), left_out=len(batch) - count, capped=capped)
        return (weights * log_prob.where(weights > 0, 0)).sum() / -max(count, 1)

    def log_prob(self, values: ts.Batch | Mapping[str, Any]) -> Tensor:
        """Returns the log density with which the network draws each of n traces' choices, [n].

        Choices that come from the prior count with the prior's density. The result is NaN for a
        trace whose values aren't finite. For a choice that was stored without a prior, the density
        falls steeply outside the range of the training data.

        Args:
            values: A batch, or a dict of choices and observations with one row for each trace. The
                result is differentiable in such a dict's choices, and is minus infinity outside
                the support of their priors.
        """
        if not isinstance(values, ts.Batch):
            require_script((core := current_core(self, "log_prob of a dict")).blueprint)
            return model_free.score(core, values)
        log_prob, usable = self.core(values)
        if isinstance(self.core, Core):
            log_prob = log_prob - self.core.read_choices.beyond_ranges(values.to("cpu")).to(
                log_prob
            )
        return log_prob.where(usable.to(log_prob.device), math.nan)

    def sample(
        self,
        observed: Mapping[str, Any],
        n: int,
        *,
        batched: bool = False,
        seed: int | None = None,
        check: bool = True,
    ) -> dict[str, Tensor]:
        """Draws each choice that the network proposes, without the model or any likelihood.

        Every trace of the model must make the same choices, and no prior may depend on an earlier
        value.

        Args:
            observed: The value of each observation, by address or name.
            n: The number of draws for each observation.
            batched: Whether each value in `observed` has a first dimension of m, for m separate
                posteriors.
            seed: Decides the draws. By default they are new each time.
            check: Whether to check the network's training and the observations.

        Returns:
            The draws of each choice, by name or address. They are CPU tensors of the shape
            [n, *shape], or [m, n, *shape] if `batched`.

        Raises:
            UnreliableError: If the network is badly trained, or an observation is unlike those of
                training. The error's `result` has the draws, and its `rows` the indices of the
                observations that failed.
        """
        require_script((core := current_core(self, "sample")).blueprint)
        seed = fresh_seed() if seed is None else whole_number("seed", seed, minimum=0)
        given, count = model_free.as_rows(observed, batched), whole_number("n", n)
        values, unusualness = model_free.draw(core.frozen(), *given, count, seed, self._record)
        keys = {choice.address: choice.key for choice in core.blueprint.script}
        draws = {keys[address]: each if batched else each[0] for address, each in values.items()}
        if check:
            lost, correctable = (
                network_checks.lost_weight(self._counts),
                self._record.weight_model is not None,
            )
            of_observations, rows = network_checks.check_observations(unusualness)
            checks = [*check_training(self), network_checks.check_lost_weight(lost, correctable)]
            if not all(each.passed for each in checks):
                rows = list(range(len(unusualness)))
            require([*checks, of_observations], lambda: draws, rows)
        return draws

    def proposal(self, observed: Mapping[str, Any]) -> NetworkProposal | v1.V1Proposal:
        """Returns a proposal for `save_dataset(proposal=...)`, to simulate near one posterior.

        Later training doesn't change the proposal.

        Args:
            observed: The value of each observation, by address or name.
        """
        if isinstance(self.core, Core):
            return NetworkProposal(self.core.frozen(), observed)
        return v1.V1Proposal(self.core, observed)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the network to one file, which `InferenceNetwork.load` reads.

        Args:
            path: The file, which is replaced atomically. It holds the weights of your own encoders,
                but not their code.
        """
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
        """Returns a saved network, on the CPU.

        Args:
            path: A file that `save` wrote.
            encoders: Your own modules again, by observation. They get the saved weights. The file
                knows the built-in encoders, so their names are ignored here.
        """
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

    def _build(self, core: Core | v1.V1Core, own_encoders: dict[str, int]) -> None:
        super().__init__()
        self.core, self._own_encoders = core, own_encoders
        # What the network was made with. A loaded or copied one doesn't know.
        self._arguments = None
        # The "steps" and "traces" of all its training, how many traces were "left_out" as not
        # finite, and how many traces' worth of weight was "capped" or ignored.
        self._counts: Any = Counter()
        self._record = TrainingRecord()


def current_core(network: InferenceNetwork, purpose: str) -> Core:
    """Returns a network's core, or raises if it is of the first format version."""
    if not isinstance(network.core, Core):
        raise ValueError(
            f"{purpose} needs more than a network of format version 1 knows; use posterior with "
            "the model, or train a new network"
        )
    return network.core


def check_training(network: InferenceNetwork) -> list[Check]:
    """Returns the checks of whether a network was trained enough for plain draws."""
    checks = [network_checks.check_steps(network._counts)]
    seen = network._record.seen
    # `seen` counts distinct training traces up to a cap, which is far above what this check needs.
    # It is empty in a network from an old file.
    if simulations := max(len(seen.ids), len(seen.values)):
        usable = 1 - network._counts["left_out"] / max(network._counts["traces"], 1)
        checks.append(network_checks.check_simulations(round(usable * simulations)))
    if isinstance(network.core, Core):
        gain, elements = network._record.recent_gain, network.core.blueprint.length
        checks.append(network_checks.check_convergence(gain, elements))
    return checks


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
    if isinstance(network.core, v1.V1Core):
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
    """Makes a network's loss use another dataset's weighting within a `with` block."""
    before, network._weighting = network._weighting, weighting
    try:
        yield
    finally:
        network._weighting = before
