"""Converts a network's core to and from the content of a saved file.

The file names each tensor by the table below, so the modules' attributes are free to change.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tracestore.inference.network.blueprint import Blueprint
from tracestore.inference.network.core import Core

#: The name of each part in a file, and its path below `Core.layers`.
_PARTS = {
    "stem vectors": "by_stem",
    "slot vectors": "by_slot",
    "message of numbers": "numbers",
    "message of categories": "categories",
    "state inputs": "inputs",
    "state block 1": "block",
    "state block 2": "extra_block",
    "number head": "number_head",
    "category head": "category_head",
    "vector encoder": "encoders.fixed",
    "summary encoder": "encoders.summary",
    "axis encoders": "encoders.axes",
    "separate encoders": "encoders.separate",
    "observation blocks": "encoders.blocks",
}


@contextmanager
def fixed_settings() -> Iterator[None]:
    """Makes the same dataset give the same network, whatever torch's global settings are."""
    default_dtype = torch.get_default_dtype()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default_dtype)


def content_of(core: Core) -> dict[str, Any]:
    """Returns the core's part of a saved network's content."""
    names = {path: name for name, path in _PARTS.items()}
    return {
        "blueprint": core.blueprint.to_plain(),
        "statistics": core.statistics.tensors,
        "weights": _renamed(core.layers.state_dict(), names),
    }


def load_core(content: Mapping[str, Any], modules: Mapping[int, nn.Module]) -> Core:
    """Returns the core in a saved network's content. The user's encoders get the saved weights."""
    with fixed_settings():
        core = Core(Blueprint.from_plain(content["blueprint"]), content["statistics"], modules)
    core.layers.load_state_dict(_renamed(content["weights"], _PARTS))
    return core


def _renamed(weights: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """Returns a state dict in which the start of each key is replaced according to `names`."""
    return {
        new + key.removeprefix(old): tensor
        for key, tensor in weights.items()
        for old, new in names.items()
        if key == old or key.startswith(f"{old}.")
    }
