"""Holds the statistics that a network takes from its dataset before training, such as scalings."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from tracestore.inference.network.scaling import apply_scaling, fit_scaling


class FittedStatistics(nn.Module):
    """Keeps tensors by name, and fits each one when it is first asked for.

    They are therefore fitted to the first batch that the network reads, which is a sample of its
    dataset. They stay on the CPU and keep their precision wherever the network goes. In a
    `state_dict` they are one flat tensor.
    """

    def __init__(self, tensors: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self.tensors = dict(tensors or {})

    def get(self, name: str, fit: Callable[[], Tensor]) -> Tensor:
        if name not in self.tensors:
            with torch.no_grad():
                self.tensors[name] = fit().contiguous().clone()
        return self.tensors[name]

    def scaled(self, name: str, values: Tensor) -> Tensor:
        """Scales each channel of `values`, [..., channels], and returns float32."""
        table = self.get(name, lambda: fit_scaling(values.flatten(0, -2)))
        return apply_scaling(values, table.to(values.dtype))

    def get_extra_state(self) -> Tensor:
        return torch.cat([each.double().flatten() for _, each in sorted(self.tensors.items())])

    def set_extra_state(self, state: Tensor) -> None:
        names = sorted(self.tensors)
        parts = state.cpu().split([self.tensors[name].numel() for name in names])
        for name, part in zip(names, parts):
            self.tensors[name] = part.view_as(self.tensors[name]).to(self.tensors[name], copy=True)
