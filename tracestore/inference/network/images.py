"""Resizes and scales images and volumes to the grid that their encoder takes."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tracestore.inference.network.blueprint import Shape
from tracestore.inference.network.statistics import FittedStatistics

#: The greatest number of cells in a grid, by its number of dimensions.
_MOST_CELLS = {1: 16_384, 2: 16_384, 3: 4096}
#: A first or last side of at most this length counts channels.
_MOST_CHANNELS = 4
#: The side of a patch, and the number of cells for a dimension whose length varies.
PATCH, _VARYING_SIDE = 4, 32
#: About how many cells the summary of an image has.
_SUMMARY_CELLS = 128


class Grid(NamedTuple):
    """Describes the grid to which the images of one observation are resized.

    Attributes:
        channels_last: Whether the last dimension of a value counts channels.
        sides: The number of cells along each dimension of the grid.
    """

    channels: int
    channels_last: bool
    sides: tuple[int, ...]


def grid_of(shape: Shape) -> Grid:
    """Returns the grid for images or volumes of a shape."""
    sides = [side or _VARYING_SIDE for side in shape]
    last = len(sides) > 2 and sides[-1] <= _MOST_CHANNELS < sides[0]
    sides = [sides[-1], *sides[:-1]] if last else sides
    spatial = min(len(sides) - (len(sides) > 2 and sides[0] <= _MOST_CHANNELS), 3)
    cells = sides[-spatial:]
    while math.prod(cells) > _MOST_CELLS[spatial]:
        longest = cells.index(max(cells))
        cells[longest] = -(-cells[longest] // 2)
    cells = [side if side < PATCH else side // PATCH * PATCH for side in cells]
    return Grid(math.prod(sides[:-spatial]), last, tuple(cells))


def read_images(
    parts: list[Tensor], shape: Shape, statistics: FittedStatistics, name: str
) -> tuple[Tensor, Tensor]:
    """Returns images resized and scaled, [n, *sides, channels], and a summary of each, [n,
    numbers]. Each of the `parts` is a stack of images of one shape."""
    grid, grids = grid_of(shape), []
    sizes = [torch.tensor(part.shape[1:]).log1p().expand(len(part), -1) for part in parts]
    for part in parts:
        part = part.movedim(-1, 1) if grid.channels_last else part
        part = part.reshape(len(part), grid.channels, *part.shape[-len(grid.sides) :])
        grids.append(_resized(part, grid.sides))
    if not parts:
        grids, sizes = [torch.zeros(0, grid.channels, *grid.sides)], [torch.zeros(0, len(shape))]
    values = grids[0] if len(grids) == 1 else torch.cat(grids)
    scaled = statistics.scaled(name, values.movedim(1, -1))

    side = max(round((_SUMMARY_CELLS / grid.channels) ** (1 / len(grid.sides))), 1)
    planes = scaled.movedim(-1, 1)
    coarse = _resized(planes, tuple(min(side, each) for each in grid.sides)).flatten(1)
    cells = planes.flatten(2)
    mean = cells.mean(2)
    variance = torch.linalg.vector_norm(cells, dim=2).square() / cells.shape[2] - mean.square()
    summary = [coarse, mean, variance.clamp(min=1e-6).log(), torch.cat(sizes).float()]
    return scaled, torch.cat(summary, 1)


def _resized(values: Tensor, sides: tuple[int, ...]) -> Tensor:
    """Resizes [n, channels, ...] by averaging. One matrix product for each dimension is quicker
    than torch's adaptive pooling."""
    shape = list(values.shape)
    for axis, cells in enumerate(sides, 2):
        if shape[axis] != cells:
            matrix = _averaging(shape[axis], cells).to(values.dtype)
            before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
            lines = values.reshape(before, shape[axis], after)
            values = matrix @ lines if lines.shape[2] > 1 else lines[..., 0] @ matrix.T
            shape[axis] = cells
    return values.reshape(shape)


@lru_cache(maxsize=256)
def _averaging(side: int, cells: int) -> Tensor:
    """Returns the [cells, side] matrix that averages the elements which each cell overlaps."""
    ends = torch.linspace(0, side, cells + 1, dtype=torch.float64)[:, None]
    covered = (ends - torch.arange(side)).clamp(0, 1).diff(dim=0)
    return covered / covered.sum(1, keepdim=True)
