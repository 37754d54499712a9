"""Encoders turn scaled observations into vectors: one for each trace, and one for each place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tracestore.inference.network.blueprint import OWN, Axis, Blueprint, Observation
from tracestore.inference.network.images import PATCH, grid_of
from tracestore.inference.network.observations import ScaledObservations
from tracestore.inference.network.series import Places

#: How far apart the places are that each convolution of a series combines.
_DILATIONS = (1, 3, 9, 27)
#: A series on which no choice lies is thinned out between convolutions to at most this length.
_THINNED_LENGTH = 48
_ATTENTION_HEADS = 2
#: The number of terms in each sum of squares of a vector.
_SQUARES = 6
#: An image is convolved until it has at most this many cells.
_LAST_CELLS = 64
#: The summary has hundreds of columns. This factor slows their learning, which would overfit.
_SUMMARY_WEIGHT = 0.1


class GatedLayer(nn.Module):
    """A residual layer with a gate. The gate lets one input select among the others. It is bounded,
    so that an outlier doesn't grow from layer to layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(width, 2 * width), nn.Linear(width, width)

    def forward(self, state: Tensor) -> Tensor:
        value, gate = self.first(state).chunk(2, 1)
        if torch.is_grad_enabled():
            return state + self.second(F.silu(value) * gate.sigmoid())
        hidden = F.silu(value, inplace=True).mul_(gate.sigmoid_())  # This takes a third less time.
        return self.second(hidden).add_(state)


class VectorEncoder(nn.Module):
    """Encodes a vector by a linear layer, plus the logarithms of some learned sums of squares.

    Noise levels and amplitudes show in such sums, over a range that other layers resolve badly.
    """

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        sums = max(width // 8, 1)
        self.terms = nn.Linear(inputs, sums * _SQUARES)
        self.linear, self.powers = nn.Linear(inputs, width), nn.Linear(sums, width, bias=False)

    def forward(self, values: Tensor) -> Tensor:
        sums = self.terms(values).square().unflatten(1, [-1, _SQUARES]).sum(2)
        return self.linear(values) + self.powers(0.5 * (sums + 1e-4).log())


class AxisEncoder(nn.Module):
    """Encodes a series or a set with the same weights at every place, so any length will do.

    A series then gets convolutions that reach 40 places to either side. They start at zero, and
    are linear while their gates are constant.

    Args:
        has_choices: Whether choices lie on the axis. If not, no place needs its own encoding, and
            a long series is thinned out between the convolutions.
    """

    def __init__(self, axis: Axis, features: int, width: int, has_choices: bool) -> None:
        super().__init__()
        inner = max(width * (3 if axis.ordered else 4) // 8, 2)
        self._ordered, self._has_choices = axis.ordered, has_choices
        self._thinning = sum(axis.longest > _THINNED_LENGTH * 3**level for level in range(3))
        self._thinning *= axis.ordered and not has_choices
        self.places = nn.Sequential(nn.Linear(features, inner), GatedLayer(inner))
        self.convolutions = nn.ModuleList(
            _zeroed(nn.Linear(3 * inner, 2 * inner)) for _ in (_DILATIONS if axis.ordered else ())
        )
        if has_choices:
            self.local = nn.Linear(inner, width, bias=False)
        self.position = nn.Linear(2, inner, bias=False)
        self.pooled = GatedLayer(inner)
        self.attention = nn.Linear(inner, _ATTENTION_HEADS)
        means, attended = (3 + self._thinning) * inner, _ATTENTION_HEADS * (inner + 2)
        self.output = nn.Linear(means + attended, width)

    def forward(self, places: Places) -> tuple[Tensor, Tensor | None]:
        """Returns a vector for each trace, and one for each place if choices lie on the axis."""
        lengths = torch.from_numpy(places.lengths)[places.rows]
        at = _Packing(places.rows, places.numbers, lengths, len(places.lengths))
        state, pooled, spacing = self.places(places.features.to(self.output.weight.device)), [], 1
        for level, (dilation, layer) in enumerate(zip(_DILATIONS, self.convolutions)):
            shift = dilation // spacing
            before = state.roll(shift, 0) * (at.numbers >= dilation).to(state)[:, None]
            after = state.roll(-shift, 0) * (at.numbers + dilation < at.lengths).to(state)[:, None]
            state = state + F.glu(layer(torch.cat([before, state, after], 1)))
            if level < self._thinning:
                pooled.append(at.mean(state))
                at, state = at.only(at.numbers % (spacing := 3 * spacing) == 0, state)

        # An initial state depends on the start of a series.
        starts, first = at.only((at.numbers == 0) & self._ordered, state)
        pooled += [at.mean(state), starts.mean(first)]
        hidden = state
        if self._ordered and self._has_choices:  # Each place has seen its neighbours by now.
            at, hidden = at.only(at.numbers % 3 == 0, state)
        along = (self._ordered * (2 * (at.numbers + 0.5) / at.lengths - 1)).to(state)[:, None]
        position = 2 * torch.cat([along, along.square()], 1)
        hidden = self.pooled(hidden + self.position(position))
        pooled += [at.mean(hidden), self._attended(hidden, position, at)]
        return self.output(torch.cat(pooled, 1)), self.local(state) if self._has_choices else None

    def _attended(self, hidden: Tensor, position: Tensor, at: _Packing) -> Tensor:
        """Returns weighted means that can single out a few places, and say where they are."""
        weights = (10 * (self.attention(hidden) / 10).tanh()).exp()
        terms = weights[:, :, None] * torch.cat([hidden, position], 1)[:, None]
        means = at.mean(terms.flatten(1)).unflatten(1, terms.shape[1:])
        return (means / (at.mean(weights)[..., None] + 1e-12)).flatten(1)


class _Packing(NamedTuple):
    """Says where the places of several traces came from, once they are packed into one tensor.

    Attributes:
        rows, numbers, lengths: For each place, its trace, its index within that trace, and the
            number of places in that trace.
        traces: The number of traces.
    """

    rows: Tensor
    numbers: Tensor
    lengths: Tensor
    traces: int

    def mean(self, values: Tensor) -> Tensor:
        """Returns the mean over each trace's places, or zeros if it has none."""
        sizes = torch.bincount(self.rows, minlength=self.traces).clamp(min=1).to(values)[:, None]
        sums = values.new_zeros(self.traces, values.shape[1])
        return sums.index_add(0, self.rows.to(values.device), values) / sizes

    def only(self, mask: Tensor, values: Tensor) -> tuple[_Packing, Tensor]:
        """Returns the packing and the values of the places that a mask selects."""
        kept = mask.nonzero()[:, 0]
        packing = _Packing(self.rows[kept], self.numbers[kept], self.lengths[kept], self.traces)
        return packing, values.index_select(0, kept.to(values.device))


class ImageEncoder(nn.Module):
    """Encodes images and volumes: a layer on small patches, then strided convolutions."""

    def __init__(self, observation: Observation, width: int) -> None:
        super().__init__()
        grid, inner = grid_of(observation.shape), max(width // 2, 2)
        self._patch = [min(side, PATCH) for side in grid.sides]
        self._cells = cells = [side // step for side, step in zip(grid.sides, self._patch)]
        self.patches = nn.Linear(grid.channels * math.prod(self._patch), inner)
        convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[len(cells) - 1]
        self.convolutions = nn.ModuleList()
        while math.prod(cells) > _LAST_CELLS:
            self.convolutions.append(convolution(inner, inner, 3, stride=2, padding=1))
            cells = [-(-side // 2) for side in cells]
        self.output = nn.Linear(inner * math.prod(cells), width)
        self.anywhere = nn.Linear(2 * inner, width)

    def forward(self, grid: Tensor) -> Tensor:
        sides = [side for pair in zip(self._cells, self._patch) for side in pair]
        blocks = grid.reshape(len(grid), *sides, -1)
        last = blocks.ndim - 1
        blocks = blocks.permute(0, *range(1, last, 2), *range(2, last, 2), last)
        hidden = F.silu(self.patches(blocks.flatten(1 + len(self._cells)))).movedim(-1, 1)
        fine = hidden.flatten(2).mean(2)
        for convolution in self.convolutions:
            hidden = F.silu(convolution(hidden))
        # The cells say where a feature is, and their means say whether it occurs anywhere.
        means = torch.cat([fine, hidden.flatten(2).mean(2)], 1)
        return self.output(hidden.movedim(1, -1).flatten(1)) + self.anywhere(means)


class OwnEncoder(nn.Module):
    """Wraps a user's encoder, and projects its output to the network's width."""

    def __init__(self, observation: Observation, width: int, module: nn.Module) -> None:
        super().__init__()
        self.module, training = module, module.training
        shape = [2, *(side or 4 for side in observation.shape or [1])]
        inputs = [torch.zeros(shape, dtype=torch.int64 if observation.integer else torch.float32)]
        inputs += [torch.ones(shape, dtype=torch.bool)] * (None in observation.shape)
        try:
            with torch.no_grad():
                size = self.eval()._encode(*inputs).shape[1]
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"the encoder of {observation.label!r} must take "
                f"{' and a mask of '.join(str(list(each.shape)) for each in inputs)}, "
                f"where the first dimension counts traces, but it raised: {error}"
            ) from error
        finally:
            self.train(training)
        self.output = nn.Linear(size, width)

    def forward(self, values: Tensor, *mask: Tensor) -> Tensor:
        return self.output(self._encode(values, *mask).to(self.output.weight))

    def _encode(self, values: Tensor, *mask: Tensor) -> Tensor:
        like = next((p for p in self.module.parameters() if p.is_floating_point()), values)
        values = values.to(like if values.is_floating_point() else like.device)
        encoded = self.module(values, *(each.to(like.device) for each in mask))
        return encoded.reshape(len(values), -1)


class Encoders(nn.Module):
    """Encodes all the observations of a trace.

    Args:
        example: The scaled observations of any batch. Their shapes give the sizes of the layers.
        separate: The indices of the observations that have an image encoder or a user's encoder.
        estimates: How many linear estimates of the choices the encoders get as further inputs.
        modules: The user's encoders, by the indices of their observations.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        example: ScaledObservations,
        separate: list[int],
        estimates: int,
        modules: Mapping[int, nn.Module],
    ) -> None:
        super().__init__()
        width, has_choices = blueprint.width, {choice.axis for choice in blueprint.choices}
        self.fixed = VectorEncoder(estimates + example.vectors.shape[1], width)
        self.summary = nn.Parameter(torch.zeros(example.summary.shape[1], width))
        self.axes, self.separate = nn.ModuleList(), nn.ModuleList()
        for number, (axis, places) in enumerate(zip(blueprint.axes, example.axes)):
            features = places.features.shape[1]
            self.axes.append(AxisEncoder(axis, features, width, number in has_choices))
        for number in separate:
            observation = blueprint.observations[number]
            if observation.encoder == OWN:
                self.separate.append(OwnEncoder(observation, width, modules[number]))
            else:
                self.separate.append(ImageEncoder(observation, width))
        self.blocks = nn.Sequential(GatedLayer(width), GatedLayer(width))

    def forward(
        self, observed: ScaledObservations, estimates: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns a vector for each trace, [n, width], and for each axis on which choices lie, a
        vector for each place."""
        device = self.summary.device
        context = self.fixed(torch.cat([estimates, observed.vectors], 1).to(device))
        context = context.addmm(observed.summary.to(device), self.summary, alpha=_SUMMARY_WEIGHT)
        encoded = []
        for encoder, places in zip(self.axes, observed.axes):
            pooled, own = encoder(places)
            context = context + pooled
            encoded += [] if own is None else [own]
        for encoder, (rows, inputs) in zip(self.separate, observed.separate):
            if len(rows):
                vectors = encoder(*(each.to(device) for each in inputs))
                context = context.index_add(0, rows.to(device), vectors)
        return self.blocks(context), encoded


def _zeroed(layer: nn.Linear) -> nn.Linear:
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
