"""Encoders with which tests watch and disturb a training run."""

import torch
from torch import nn


class Failing(nn.Sequential):
    """An encoder with dropout and a BatchNorm that goes wrong in one of its training steps."""

    def __init__(self, step=None, fault=None):
        torch.manual_seed(0)
        super().__init__(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.left, self.fault = step, fault

    def forward(self, values):
        if self.training and self.left is not None:
            self.left -= 1
        return self.fault(values) if self.left == 0 else super().forward(values)


def interrupt(values):
    raise KeyboardInterrupt


def watch(network):
    """Returns two lists, which will hold the batches that the network trains and validates on."""
    trained, validated = [], []
    network.register_forward_pre_hook(
        lambda _, inputs: (trained if network.training else validated).append(inputs[0])
    )
    return trained, validated


def ids(batches):
    return {each for batch in batches for each in batch.ids}
