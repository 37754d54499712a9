"""Lets the BatchNorm layers of a user's encoder take a batch of a single trace.

Such a batch can occur at the end of an epoch, after a stream's `select`, and where only one trace
of a batch has the encoder's observation.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@contextmanager
def allowing_single_traces(network: nn.Module) -> Iterator[None]:
    """Makes the network's BatchNorm layers normalize a single trace by their running statistics."""
    with ExitStack() as stack:
        for layer in network.modules():
            if isinstance(layer, _LAYERS):
                hooks = _Hooks()
                stack.enter_context(layer.register_forward_pre_hook(hooks.before))
                stack.enter_context(layer.register_forward_hook(hooks.after))
        yield


class _Hooks:
    """Runs one layer in evaluation mode whenever its input has one number for each channel."""

    _is_single = _was_training = False

    def before(self, layer: nn.Module, inputs: tuple[Any, ...]) -> Tensor | None:
        self._is_single = bool(inputs) and inputs[0].numel() == layer.num_features
        if not self._is_single:
            return None
        self._was_training, layer.training = layer.training, False
        # A layer that keeps no running statistics needs two rows even then.
        return torch.cat([inputs[0], inputs[0]])

    def after(self, layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor | None:
        if not self._is_single:
            return None
        layer.training = self._was_training
        return output[:1]
