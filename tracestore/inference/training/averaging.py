"""A moving average of a network's weights, which removes the noise of a constant learning rate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tracestore.inference.training.schedule import AVERAGED_SHARE


class AveragedWeights:
    """An exponential moving average of a network's weights, whose horizon grows with the run.

    A BatchNorm's running statistics are averaged too, so that they match the averaged weights.

    Attributes:
        tensors: The average of each trainable parameter, and then of each running statistic.
    """

    def __init__(self, network: nn.Module) -> None:
        live: list[Tensor] = [each for each in network.parameters() if each.requires_grad]
        for name, buffer in network.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                live.append(buffer)
        self._live = [each.detach() for each in live]
        self.tensors = [each.clone() for each in self._live]

    def update(self, steps: int) -> None:
        """Adds the network's current weights to the average. `steps` counts the steps so far."""
        torch._foreach_lerp_(self.tensors, self._live, 1 / max(AVERAGED_SHARE * steps, 1))

    def load(self, tensors: Sequence[Tensor]) -> None:
        _copy(tensors, self.tensors)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the network the averaged weights within a `with` block, and then its own again."""
        own = [each.clone() for each in self._live]
        try:
            _copy(self.tensors, self._live)
            yield
        finally:
            _copy(own, self._live)


def _copy(sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.copy_(source)
