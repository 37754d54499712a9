"""Maps numbers of any size and shape of distribution to about the range of a standard normal.

    scaled = (x - origin) / unit                                    if that is good enough,
    scaled = (asinh((x - origin) / unit) - shift) / spread          otherwise.

The second form is linear near its origin and logarithmic far from it. With a suitable origin and
unit it therefore serves heavy tails, counts, and values of many decades. Both are fitted to
quantiles, which outliers don't move. The first is preferred, since it keeps linear models linear.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

#: The quantiles that a scaling is fitted to, and about how many values they are taken from.
_LEVELS = torch.linspace(0.025, 0.975, 39, dtype=torch.float64)
_SAMPLE = 50_000
#: The straight form is kept if it explains all but this share of the quantiles' normal scores.
_TOLERATED_MISFIT = 0.1
#: Values that differ by no more than this share of their size differ only by rounding.
_ROUNDING = 256 * torch.finfo(torch.float64).eps
#: `squash` is the identity up to here.
LINEAR_RANGE = 6.0
_PIECE = 1 << 19


class Scaling(NamedTuple):
    """Maps each element by an increasing function. The fields broadcast against the values.

    Attributes:
        curve: None if every element has the straight form. Otherwise its last dimension holds
            whether the element has the curved form (1 or 0), the shift and the spread.
    """

    origin: Tensor
    unit: Tensor
    curve: Tensor | None = None

    @classmethod
    def from_table(cls, table: Tensor) -> Scaling:
        """Returns the scaling that some rows of a table from `fit_scaling` describe."""
        curve = table[..., 2:]
        return cls(table[..., 0], table[..., 1], curve if curve[..., 0].any() else None)

    def select(self, take: Callable[[Tensor], Tensor]) -> Scaling:
        """Returns the scaling of some elements, which `take` picks out of each field."""
        curve = None if self.curve is None else take(self.curve)
        return Scaling(take(self.origin), take(self.unit), curve)

    def __call__(self, values: Tensor) -> Tensor:
        """Returns the scaled values."""
        scaled = (values - self.origin) / self.unit
        if self.curve is None:
            return scaled
        curved, shift, spread = self.curve.unbind(-1)
        return (torch.where(curved > 0, _asinh(scaled), scaled) - shift) / spread

    def inverse(self, scaled: Tensor) -> Tensor:
        """Returns the values that have these scaled values."""
        if self.curve is not None:
            curved, shift, spread = self.curve.unbind(-1)
            scaled = scaled * spread + shift
            scaled = torch.where(curved > 0, scaled.sinh(), scaled)
        return self.origin + self.unit * scaled

    def log_slope(self, values: Tensor) -> Tensor:
        """Returns the log of the map's derivative at some values."""
        if self.curve is None:
            return -self.unit.log().expand(values.shape)
        curved, _, spread = self.curve.unbind(-1)
        return -(torch.hypot((values - self.origin) * curved, self.unit) * spread).log()


def squash(values: Tensor) -> Tensor:
    """Leaves ordinary scaled values as they are, and makes outliers grow only logarithmically. A
    NaN or an infinity becomes zero."""
    if not values.numel() or values.abs().amax() <= LINEAR_RANGE:
        return values.float()
    values = values.nan_to_num(0.0, 0.0, 0.0)
    inner = values.clamp(-LINEAR_RANGE, LINEAR_RANGE)
    return (inner + (values - inner).abs().log1p().copysign(values)).float()


def averaged_down(features: Tensor, most: int) -> Tensor:
    """Averages neighbouring columns of [n, columns], so that at most `most` are left."""
    return F.adaptive_avg_pool1d(features, most) if features.shape[1] > most else features


def apply_scaling(values: Tensor, table: Tensor) -> Tensor:
    """Scales and squashes `values`, [..., channels], by a table from `fit_scaling`.

    Many values are taken in pieces, since each step makes a copy in double precision.
    """
    scaling = Scaling.from_table(table)
    if values.numel() <= _PIECE:
        return squash(scaling(values))
    result, rows = torch.empty_like(values, dtype=torch.float32), _PIECE // values[0].numel() + 1
    for start in range(0, len(values), rows):
        result[start : start + rows] = squash(scaling(values[start : start + rows]))
    return result


def fit_scaling(values: Tensor) -> Tensor:
    """Fits a scaling to each column of `values`, [n, columns], leaving out what isn't finite.

    Returns a [columns, 5] table for `Scaling.from_table`.
    """
    values = values.detach()
    if len(values) > _SAMPLE:  # A stride could fall in step with a period of the data.
        generator = torch.Generator().manual_seed(0)
        values = values[torch.randint(len(values), [_SAMPLE], generator=generator)]
    padding = values.new_full([1, values.shape[1]], torch.nan, dtype=torch.float64)
    ordered = torch.cat([values.double().where(values.isfinite(), torch.nan), padding])
    ordered = ordered.T.sort().values  # NaN comes last.
    counts = ordered.isfinite().sum(1, keepdim=True)
    last = (counts - 1).clamp(min=0)
    quantiles = ordered.gather(1, (_LEVELS * last).round().long()).nan_to_num()
    least, most = ordered[:, 0].nan_to_num(), ordered.gather(1, last)[:, 0].nan_to_num()

    straight = _straight(quantiles, ordered, least, most)
    scores = _normal_scores(quantiles)
    curved, curved_misfit = _curved(quantiles, scores, least, most)
    misfit = _misfit(quantiles, scores)
    better = (misfit > _TOLERATED_MISFIT) & (curved_misfit < misfit / 2)
    better &= (counts[:, 0] >= 20) & ~_constant(quantiles[:, 0], quantiles[:, -1])
    return torch.where(better[:, None], curved, straight)


def varies(values: Tensor) -> Tensor:
    """Returns whether each column of [n, columns] differs between rows by more than rounding."""
    return (values.amax(0) - values.amin(0)) > 1e-5 * values.abs().amax(0) + 1e-6


def _straight(quantiles: Tensor, ordered: Tensor, least: Tensor, most: Tensor) -> Tensor:
    """Returns the table of a linear scaling for each column."""
    origin = quantiles.mean(1)
    unit = quantiles.std(1) / torch.special.ndtri(_LEVELS).std()
    # A column that is nearly always the same is measured by its exceptions.
    deviations = (ordered - origin[:, None]).abs()
    exceptions = deviations.where(deviations > _ROUNDING * origin.abs()[:, None], torch.nan)
    unit = unit.where(~_constant(quantiles[:, 0], quantiles[:, -1]), exceptions.nanmedian(1).values)
    # A constant one gets a unit in which rounding is invisible and any real change is plain.
    unit = unit.where(~_constant(least, most), 1e-3 * origin.abs())
    zeros, ones = torch.zeros_like(unit), torch.ones_like(unit)
    return torch.stack([origin, unit.where(unit > 0, 1), zeros, zeros, ones], 1)


def _curved(
    quantiles: Tensor, scores: Tensor, least: Tensor, most: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the table of the best asinh scaling for each column, and its misfit. The best is
    chosen from a few candidate origins and units."""
    origins = torch.stack([quantiles.median(1).values, torch.zeros_like(least), least, most], 1)
    offsets = quantiles[:, None] - origins[..., None]
    distances = offsets.abs().where(offsets != 0, torch.nan)
    units = distances.nanquantile(_LEVELS.new_tensor([0, 0, 0.1, 0.3, 0.5, 0.7]), 2).movedim(0, 2)
    units[..., 0] /= 30
    mapped = torch.asinh(offsets[:, :, None] / units[..., None]).flatten(1, 2)
    misfit, best = _misfit(mapped, scores[:, None]).nan_to_num(1.0).min(1)
    columns = torch.arange(len(best))
    mapped, origin = mapped[columns, best], origins[columns, best // units.shape[2]]
    spread = mapped.std(1) / torch.special.ndtri(_LEVELS).std()
    unit, ones = units.flatten(1)[columns, best], torch.ones_like(origin)
    return torch.stack([origin, unit, ones, mapped.mean(1), spread], 1), misfit


def _normal_scores(quantiles: Tensor) -> Tensor:
    """Returns where the quantiles would lie in a standard normal. Equal ones share their mean."""
    equal = (quantiles[:, :, None] == quantiles[:, None]).double()
    return equal @ torch.special.ndtri(_LEVELS) / equal.sum(2)


def _misfit(mapped: Tensor, scores: Tensor) -> Tensor:
    """Returns one minus the squared correlation along the last dimension."""
    mapped = mapped - mapped.mean(-1, keepdim=True)
    return 1 - torch.cosine_similarity(mapped / mapped.abs().amax(-1, True), scores, -1).square()


def _constant(least: Tensor, most: Tensor) -> Tensor:
    return most - least <= _ROUNDING * most.abs()


def _asinh(values: Tensor) -> Tensor:
    """Returns the inverse hyperbolic sine, several times faster than `torch.asinh` does."""
    size = values.abs()
    return (size + torch.hypot(size, size.new_ones(()))).log().copysign(values)
