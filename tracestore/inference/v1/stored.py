"""Builds a `V1Core` from a saved network or from a dataset, and returns its content for saving."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

import tracestore as ts
from tracestore.inference.v1.blueprint import Range, V1Blueprint, V1Observation, make_blueprint
from tracestore.inference.v1.core import V1Core

#: A saved file names the weights as `InferenceNetwork.state_dict` does, which adds this prefix.
_PREFIX = "core."


def core_for(
    dataset: ts.OfflineDataset,
    width: int,
    infer: Collection[str] | None,
    encoders: Mapping[str, nn.Module],
) -> V1Core:
    """Returns an untrained core, given the arguments of `InferenceNetwork`."""
    return _build(make_blueprint(dataset, width, infer), encoders)


def load_core(content: Mapping[str, Any], encoders: Mapping[str, nn.Module]) -> V1Core:
    """Returns the core in a saved network's content. The user's encoders get the saved weights."""
    fields = dict(content["blueprint"])
    fields["observations"] = [V1Observation(**each) for each in fields["observations"]]
    fields["ranges"] = {address: Range(**each) for address, each in fields["ranges"].items()}
    core = _build(V1Blueprint(**fields), encoders)
    # The wrapper adds the prefix. Stripping it from the saved names instead would lose the state
    # dict's metadata, which has the versions of the user's modules.
    nn.ModuleDict({"core": core}).load_state_dict(content["weights"])
    return core


def content_of(core: V1Core) -> dict[str, Any]:
    """Returns the core's part of a saved network's content."""
    return {
        "blueprint": asdict(core.blueprint),
        "encoders": core.own_encoders,
        "weights": core.state_dict(prefix=_PREFIX),
    }


def _build(blueprint: V1Blueprint, encoders: Mapping[str, nn.Module]) -> V1Core:
    """Builds a core whose initial weights depend on neither torch's seed nor its default dtype."""
    default_dtype = torch.get_default_dtype()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        try:
            return V1Core(blueprint, encoders)
        finally:
            torch.set_default_dtype(default_dtype)
