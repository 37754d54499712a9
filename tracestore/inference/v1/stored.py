"""The core of version 1 and its stored forms: a saved network, or the dataset of a checkpoint."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

import tracestore as ts
from tracestore.inference.v1.blueprint import Range, V1Blueprint, V1Observation, draw_up
from tracestore.inference.v1.core import V1Core

#: The file names the weights as the whole network does.
_PREFIX = "core."


def core_for(
    dataset: ts.OfflineDataset,
    width: int,
    infer: Collection[str] | None,
    encoders: Mapping[str, nn.Module],
) -> V1Core:
    """Returns the core that these arguments of `InferenceNetwork` used to give."""
    return _build(draw_up(dataset, width, infer), encoders)


def load_core(content: Mapping[str, Any], encoders: Mapping[str, nn.Module]) -> V1Core:
    """Returns the core in a saved network's content. The user's encoders get the saved weights."""
    fields = dict(content["blueprint"])
    fields["observations"] = [V1Observation(**each) for each in fields["observations"]]
    fields["ranges"] = {address: Range(**each) for address, each in fields["ranges"].items()}
    core = _build(V1Blueprint(**fields), encoders)
    # A parent with the file's names, since renaming would lose the versions of the user's modules.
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
    """Builds a core. The same blueprint gives the same one, whatever torch's global settings
    are."""
    default_dtype = torch.get_default_dtype()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        try:
            return V1Core(blueprint, encoders)
        finally:
            torch.set_default_dtype(default_dtype)
