"""The encoders of version 1, which turn the observations of each trace into one vector."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import tracestore as ts
from tracestore.inference.v1.blueprint import V1Observation, as_real
from tracestore.inference.v1.priors import squash
from tracestore.messages import quoted

#: An image or a volume is averaged down to at most this many cells before it is convolved.
_MOST_CELLS = 4096


class V1Scaling(nn.Module):
    """Standardizes an observation, and sets the elements that a Pyro model always masks to zero."""

    centre: Tensor
    scale: Tensor

    def __init__(self, observation: V1Observation) -> None:
        super().__init__()
        self.register_buffer("centre", observation.centre, persistent=False)
        self.register_buffer("scale", observation.scale, persistent=False)
        self.masks = bool(observation.centre.isnan().any())

    def forward(self, values: Tensor) -> Tensor:
        scaled = ((values - self.centre) / self.scale).float()
        return scaled.masked_fill(self.centre.isnan(), 0) if self.masks else scaled


class Encoder(nn.Module):
    """The base class of the encoders of a single observation.

    `forward` takes the values of n traces. It returns their encodings, [n, width], and whether each
    trace's value is finite, [n].
    """

    def __init__(self, observation: V1Observation) -> None:
        super().__init__()
        self.scaling = V1Scaling(observation)


class GridEncoder(Encoder):
    """Encodes an image or a volume by averaging it to a coarse grid and convolving its patches."""

    def __init__(self, observation: V1Observation, width: int) -> None:
        super().__init__(observation)
        sides = [side for side in observation.shape if side]
        # A short first dimension, and any beyond three, count as channels.
        spatial = min(len(sides) - (len(sides) > 2 and sides[0] <= 4), 3)
        self._sides, channels = sides[-spatial:], math.prod(sides[:-spatial])
        patch, cells = [min(side, 4) for side in self._sides], list(self._sides)
        while math.prod(cells) > _MOST_CELLS:
            longest = cells.index(max(cells))
            cells[longest] = -(-cells[longest] // 2)
        cells = [max(side // step, 1) * step for side, step in zip(cells, patch)]
        for axis, (side, count) in enumerate(zip(self._sides, cells)):
            pool = _averaging(side, count) if side > count else None
            self.register_buffer(f"pool{axis}", pool, persistent=False)
        self._blocks = [n for side, step in zip(cells, patch) for n in (side // step, step)]
        self.patches = nn.Linear(channels * math.prod(patch), 16)
        count = math.prod(self._blocks[::2])
        self.layers = _perceptron(16 * (count + 1), width)

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        early = self.scaling.masks or values.dtype != torch.float32
        grid = self.scaling(values) if early else values  # Scaling after pooling is cheaper.
        grid = self._pooled(grid)
        grid, finite = _cleaned(grid if early else self.scaling(grid))
        last = len(self._blocks) + 2
        grid = grid.abs().log1p_().copysign_(grid)  # Like `squash`, but far quicker on many cells.
        blocks = grid.reshape(len(values), -1, *self._blocks)
        blocks = blocks.permute(0, *range(2, last, 2), 1, *range(3, last, 2))
        hidden = F.silu(self.patches(blocks.reshape(len(values), -1, self.patches.in_features)))
        # The mean over the patches adds features that don't depend on where something is.
        return self.layers(torch.cat([hidden.flatten(1), hidden.mean(1)], 1)), finite

    def _pooled(self, grid: Tensor) -> Tensor:
        """Averages a grid down by one matrix product for each axis, which is quickest in torch."""
        count = len(grid)
        for axis, side in enumerate(self._sides):
            if (pool := getattr(self, f"pool{axis}")) is not None:
                rest = math.prod(self._sides[axis + 1 :])
                lines = grid.reshape(-1, side, rest)
                grid = pool @ lines if rest > 1 else lines[..., 0] @ pool.T
        return grid.reshape(count, -1)


class SequenceEncoder(Encoder):
    """Encodes a sequence as the mean over its items, each paired with its predecessor."""

    def __init__(self, observation: V1Observation, width: int) -> None:
        super().__init__(observation)
        shape = observation.shape
        self._item = math.prod(side or 1 for side in shape[1:]) if None not in shape[1:] else 1
        self.items = _perceptron(2 * self._item + 2, width)
        self.layers = _perceptron(width + 1, width)

    def forward(self, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        count = len(values)
        rows, places = mask.reshape(count, -1)[:, :: self._item].nonzero(as_tuple=True)
        items = values.reshape(count, -1, self._item)[rows, places]  # This drops the padding.
        items, finite = _cleaned(self.scaling(items))
        lengths = torch.bincount(rows, minlength=count)[:, None].float()
        items, places = squash(items), places[:, None].float()
        before = items.roll(1, 0) * (places > 0)
        hidden = self.items(torch.cat([items, before, places / lengths[rows], 1 / (1 + places)], 1))
        mean = hidden.new_zeros(count, hidden.shape[1]).index_add(0, rows, hidden)
        mean = mean / lengths.clamp(min=1)
        whole = torch.bincount(rows[~finite], minlength=count) == 0
        return mean + self.layers(torch.cat([mean, lengths.log1p() - 2], 1)), whole


class V1OwnEncoder(Encoder):
    """The user's module, followed by a layer that takes its output to the network's width."""

    def __init__(self, observation: V1Observation, width: int, module: nn.Module) -> None:
        super().__init__(observation)
        floats = (each.dtype for each in module.parameters() if each.is_floating_point())
        self.module, self._integer = module, observation.integer
        self._dtype = torch.int64 if self._integer else next(floats, torch.float32)
        shape = [2, *(side or 4 for side in observation.shape)]
        inputs = [torch.zeros(shape, dtype=self._dtype)]
        inputs += [torch.ones(shape, dtype=torch.bool)] * (observation.layout == "sequence")
        training = module.training
        try:
            with torch.no_grad():
                size = module.eval()(*map(_columns, inputs))[0].numel()
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"the encoder of {observation.address!r} must take "
                f"{' and a mask of '.join(str(list(_columns(each).shape)) for each in inputs)}, "
                f"where the first dimension counts traces, but it raised: {error}"
            ) from error
        module.train(training)
        self.output = nn.Linear(size, width)

    def forward(self, values: Tensor, *mask: Tensor) -> tuple[Tensor, Tensor]:
        scaled, finite = _cleaned(self.scaling(values))
        inputs = (values if self._integer else scaled).to(self._dtype)
        inputs = inputs * mask[0] if mask else inputs
        encoded = self.module(_columns(inputs), *mask)
        return self.output(encoded.reshape(len(values), -1).float()), finite


class Observations(nn.Module):
    """Encodes all the observations of a trace as one vector, which is the sum of their encodings.

    Scalars and vectors share one encoder, which is also told which of them a trace has.
    """

    def __init__(
        self, observations: Sequence[V1Observation], width: int, own: Mapping[str, nn.Module]
    ) -> None:
        super().__init__()
        modules = {find(observations, key).address: module for key, module in own.items()}
        self.width, self._shared, self._separate = width, [], []
        self.scalings, self.encoders = nn.ModuleList(), nn.ModuleList()
        for each in observations:
            if each.address not in modules and each.layout == "vector":
                self._shared.append(each)
                self.scalings.append(V1Scaling(each))
                continue
            self._separate.append(each)
            if each.address in modules:
                self.encoders.append(V1OwnEncoder(each, width, modules[each.address]))
            else:
                kind = GridEncoder if each.layout == "grid" else SequenceEncoder
                self.encoders.append(kind(each, width))
        size = sum(_size(each) + 1 for each in self._shared)
        self.direct = nn.Linear(size, width) if size else None
        self.layers = _perceptron(size, width) if size else None

    def forward(self, batch: ts.Batch) -> tuple[Tensor, Tensor]:
        """Returns each trace's encoding, [n, width], and whether its observations are finite."""
        groups, device = batch.by_address("observed"), next(self.parameters()).device
        context = torch.zeros(len(batch), self.width, dtype=torch.float32, device=device)
        finite = torch.ones(len(batch), dtype=torch.bool, device=device)
        if self.direct is not None and self.layers is not None:
            vectors, finite = _cleaned(self._vectors(groups, context))
            vectors = squash(vectors)
            context = self.direct(vectors) + self.layers(vectors)
        for observation, encoder in zip(self._separate, self.encoders):
            if (group := groups.get(observation.address)) is None:
                continue
            rows = group.rows
            if observation.layout == "sequence":
                values, mask = batch.padded(observation.address)
                mask = mask[..., None].expand(*mask.shape, 2) if values.is_complex() else mask
                encoded, own = encoder(_checked(observation, values)[rows], mask[rows])
            else:
                encoded, own = encoder(_checked(observation, group.values))
            context = context.index_add(0, rows, encoded)
            finite[rows] &= own
        return context, finite

    def largest_scaled_value(self, batch: ts.Batch) -> float:
        """Returns the largest absolute value in a batch's scaled scalar and vector observations."""
        if self.direct is None:
            return 0.0
        groups, like = batch.by_address("observed"), torch.zeros(len(batch))
        return float(self._vectors(groups, like).abs().max())

    def _vectors(self, groups: Mapping[str, Any], like: Tensor) -> Tensor:
        parts = []
        for observation, scaling in zip(self._shared, self.scalings):
            part = like.new_zeros(len(like), _size(observation) + 1)
            part[:, -1] = 1  # The last column is 1 in the traces that lack the observation.
            if (group := groups.get(observation.address)) is not None:
                scaled = scaling(_checked(observation, group.values))
                part[group.rows] = F.pad(scaled.reshape(len(scaled), -1), (0, 1))
            parts.append(part)
        return torch.cat(parts, 1)


def find(observations: Sequence[V1Observation], key: str) -> V1Observation:
    """Returns the observation whose address is `key`, or else the only one with that name."""
    found = [each for each in observations if each.address == key]
    found = found or [each for each in observations if each.name == key]
    if len(found) != 1:
        known = quoted(label(observations, each) for each in observations)
        raise ValueError(f"the network has no observation {key!r}; it was made for {known}")
    return found[0]


def label(observations: Sequence[V1Observation], one: V1Observation) -> str:
    """Returns an observation's key: its name if that is unique, and otherwise its address."""
    unique = one.name is not None and sum(each.name == one.name for each in observations) == 1
    return str(one.name) if unique else one.address


def _checked(observation: V1Observation, values: Any) -> Tensor:
    """Returns an observation's values as one real tensor, or raises if their shape doesn't fit."""
    if isinstance(values, list):  # A batch gives a list if the values differ in dtype.
        values = torch.stack([as_real(each).double() for each in values])
    values = as_real(values)
    shape, expected = values.shape[1:], observation.shape
    if len(shape) != len(expected) or any(e not in (None, s) for s, e in zip(shape, expected)):
        shown = ", ".join("any" if side is None else str(side) for side in expected)
        raise ValueError(
            f"the observation {observation.name or observation.address!r} has the shape "
            f"{list(shape)}, but the network was made for [{shown}]"
        )
    return values.float() if values.dtype is torch.bool else values


def _cleaned(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns values with NaN and infinity replaced by zero, and whether each row was finite.

    A single NaN would otherwise spoil the gradient of the whole batch.
    """
    finite = values.reshape(len(values), math.prod(values.shape[1:])).sum(1).isfinite()
    return values if finite.all() else values.nan_to_num(0.0, 0.0, 0.0), finite


def _averaging(side: int, cells: int) -> Tensor:
    """Returns the [cells, side] matrix that averages neighbouring elements into cells."""
    members = (torch.arange(side) * cells // side == torch.arange(cells)[:, None]).float()
    return members / members.sum(1, keepdim=True)


def _columns(values: Tensor) -> Tensor:
    return values[:, None] if values.ndim == 1 else values


def _size(observation: V1Observation) -> int:
    return math.prod(side or 0 for side in observation.shape)


def _perceptron(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
