"""Rearranges a network's layers so that drawing takes fewer multiplications.

Between an element's inputs and its head, only the gates of the blocks aren't linear. So drawing
never needs the state itself, but only its *readings*: the outputs of the first layer of each block,
and those of the head. Their weights are multiplied in advance by the weights of the layers that add
to the state. An input that many elements share then takes one product for all of them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tracestore.inference.network.layers import Layers


class FoldedLayers(NamedTuple):
    """Computes what `Layers.state` and then a head do, without gradients.

    Attributes:
        bias, of_state, of_inputs: The readings' constant, and their weights for the state and for
            the inputs of `Layers.inputs`.
        of_hidden: For each block, the weights of the later readings for its gated vector.
    """

    bias: Tensor
    of_state: Tensor
    of_inputs: Tensor
    of_hidden: list[Tensor]

    @classmethod
    def fold(cls, layers: Layers, head: nn.Linear, shared: bool) -> FoldedLayers:
        """Folds the layers with one of their heads. Slots that are `shared` skip a block."""
        blocks = [layers.block] if shared else [layers.block, layers.extra_block]
        readers = [*(block.first for block in blocks), head]
        of_state = torch.cat([each.weight for each in readers])
        bias = torch.cat([each.bias for each in readers]) + of_state @ layers.inputs.bias
        of_hidden, later = [], 0
        for block in blocks:
            later += block.first.out_features
            of_hidden.append(of_state[later:] @ block.second.weight)
            bias[later:] += of_state[later:] @ block.second.bias
        return cls(bias, of_state, of_state @ layers.inputs.weight, of_hidden)

    def first_outputs(self, count: int) -> FoldedLayers:
        """Returns layers that compute at most the first `count` outputs of the head."""
        unused = len(self.of_hidden[-1]) - count
        if unused <= 0:
            return self
        bias, of_state, of_inputs = (each[:-unused] for each in self[:3])
        return FoldedLayers(bias, of_state, of_inputs, [each[:-unused] for each in self.of_hidden])

    def __call__(self, given: list[tuple[Tensor, Tensor]], inputs: list[Tensor]) -> Tensor:
        """Returns the head's outputs, [runs * copies, outputs].

        Args:
            given: Tables of vectors that add to the state, each with indices of its rows that
                broadcast to [runs, copies].
            inputs: The parts of the features and of the memory. At least one is [runs, copies, k],
                and the others broadcast along the first two dimensions.
        """
        # With the readings along the first dimension, the gates and the head's columns are
        # contiguous.
        terms = [self._read(table, index).movedim(2, 0) for table, index in given]
        *broadcast, (whole_weight, whole) = self._by_shape(inputs)
        for weight, part in broadcast:
            terms.append((weight @ part.flatten(1)).unflatten(1, part.shape[1:]))
        # What many elements share is added up first, while the sum is still small.
        readings = reduce(_add, sorted(terms, key=Tensor.numel), self.bias[:, None, None])
        if readings.shape[1:] != whole.shape[1:]:
            readings = readings.expand(-1, *whole.shape[1:]).contiguous()
        readings = readings.flatten(1).addmm_(whole_weight, whole.flatten(1))
        for weight in self.of_hidden:
            later, width = weight.shape
            value, gate, readings = readings.split([width, width, later])
            readings.addmm_(weight, F.silu(value, inplace=True).mul_(gate.sigmoid_()))
        return readings.T

    def _read(self, table: Tensor, index: Tensor) -> Tensor:
        """Returns the readings of some rows of a table, by the smaller of two products."""
        if len(table) < index.numel():
            return F.embedding(index, F.linear(table, self.of_state))
        return F.linear(F.embedding(index, table), self.of_state)

    def _by_shape(self, inputs: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Joins the inputs of each shape into [k, runs, copies], so that they take one product.
        Returns the weights and the inputs of each shape, the largest last."""
        weights, parts = defaultdict(list), defaultdict(list)
        sizes = [part.shape[2] for part in inputs]
        for part, weight in zip(inputs, self.of_inputs.split(sizes, 1)):
            weights[part.shape[:2]].append(weight)
            parts[part.shape[:2]].append(part.movedim(2, 0))
        shapes = sorted(parts, key=math.prod)
        return [(torch.cat(weights[shape], 1), torch.cat(parts[shape])) for shape in shapes]


def _add(smaller: Tensor, larger: Tensor) -> Tensor:
    """Returns the sum of two tensors, and overwrites `larger` if it has the shape of the sum."""
    fits = all(own >= other for own, other in zip(larger.shape, smaller.shape))
    return larger.add_(smaller) if fits else larger + smaller
