"""Draws a posterior: a corner plot of single numbers, and below it a band for each series."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from tracestore.inference.results.marginal import FEW, Marginal, with_repeats
from tracestore.inference.results.tables import shortened
from tracestore.interop.optional import require

#: A series with up to this many numbers at each index gets a separate band for each of them.
_MOST_CHANNELS = 4
_MOST_BANDS = 6
#: A positive number is drawn as its logarithm if its 99% quantile is this many times its median.
_LONG_TAIL = 30
#: Whole numbers get a bar each if their range is no wider than this.
_MOST_BARS = 40
#: The range of an axis leaves out this share of the weight at either end, and then has a margin.
_TAIL = 0.002
#: Contours and bands hold these shares of the posterior.
_OUTER, _INNER = 0.9, 0.5
#: The side of a panel, and the least width of a figure with bands. Both are in inches.
_PANEL, _BAND_WIDTH = 1.7, 6.0
DARK, MEDIUM, LIGHT = "#1f4e79", "#6f9fcb", "#c9dcee"


def new_figure(width: float, height: float) -> Any:
    pyplot = require("matplotlib.pyplot", "matplotlib", "plots")
    return pyplot.figure(figsize=(width, height), layout="constrained")


def plain_text(label: str) -> str:
    """Returns a label that is shortened, and escaped so that matplotlib sees no formula in it."""
    return shortened(label).replace("$", r"\$")


def plot_posterior(marginals: list[Marginal], left_out: int) -> Any:
    """Returns a matplotlib figure of some variables.

    `left_out` counts the variables that the caller has dropped, which a note in the figure
    mentions.
    """
    numbers, series = list[Marginal](), list[Marginal]()
    for each in with_repeats(marginals):
        each = each._replace(mask=each.mask & each.values.isfinite())
        if each.shape.numel() > FEW:
            series += _channels(each)
        else:
            numbers += (m for m in map(each.element, range(each.shape.numel())) if m.mask.any())
    left_out += len(numbers[FEW:]) + len(series[_MOST_BANDS:])
    numbers, series = numbers[:FEW], series[:_MOST_BANDS]
    side = _PANEL * len(numbers) + 1.2 * bool(numbers)
    heights = [each for each in (side, 1.2 * _PANEL * len(series)) if each]
    figure = new_figure(max(side, _BAND_WIDTH * bool(series)), sum(heights))
    parts = figure.add_gridspec(len(heights), height_ratios=heights)
    if numbers:
        across = max(len(numbers), 2 * bool(series))
        _draw_corner(figure, parts[0].subgridspec(len(numbers), across), numbers)
    if series:
        for axes, each in zip(
            parts[-1].subgridspec(len(series), 1).subplots(squeeze=False), series
        ):
            _draw_band(axes[0], each)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize="small")
    if left_out:
        note = f"{left_out:,} more are not shown: too many, or made by too few runs."
        figure.supxlabel(note, fontsize="small", color="gray")
    return figure


def _channels(series: Marginal) -> list[Marginal]:
    """Splits a series of vectors into one series for each element. Wide vectors are flattened."""
    values, mask = (each.reshape(*each.shape[:2], -1) for each in (series.values, series.mask))
    if not 1 < values.shape[2] <= _MOST_CHANNELS:
        places = series.places if values.shape[2] == 1 else None
        return [series._replace(values=values.flatten(1), mask=mask.flatten(1), places=places)]
    return [
        Marginal(f"{series.key}[:, {n}]", values[..., n], mask[..., n], *series[3:])
        for n in range(values.shape[2])
    ]


class _Binned:
    """The marginal of a scalar, with the histogram bins that all of its panels share."""

    def __init__(self, marginal: Marginal) -> None:
        least, median, high = marginal.quantiles(torch.tensor([0, 0.5, 0.99])).tolist()
        if least > 0 and high > _LONG_TAIL * median:
            logs = marginal.values.double().log10()
            marginal = marginal._replace(key=f"log10 {marginal.key}", values=logs)
        self.marginal, self.values = (
            marginal,
            marginal.values.double().nan_to_num(0.0, 0.0, 0.0).numpy(),
        )
        ends = marginal.quantiles(torch.tensor([0, _TAIL, 1 - _TAIL, 1], dtype=torch.float64))
        least, low, high, most = ends.nan_to_num(0.0).tolist()
        if not marginal.is_discrete:
            low, high = max(least, low - 0.1 * (high - low)), min(most, high + 0.1 * (high - low))
        self.has_bars = marginal.is_discrete and high - low <= _MOST_BARS
        if low == high:
            self.has_bars, self.edges = True, np.array([low - 0.5, low + 0.5])
        elif self.has_bars:
            self.edges = np.arange(low - 0.5, high + 1)
        else:
            bins = int(np.clip(2 * marginal.effective_size().item() ** (1 / 3), 12, 60))
            self.edges = np.histogram_bin_edges([low, high], bins)
            if marginal.is_discrete:  # Each bin must hold equally many whole numbers.
                step = math.ceil(self.edges[1] - self.edges[0])
                self.edges = np.arange(low - 0.5, high + step, step)
        self.centres = (self.edges[1:] + self.edges[:-1]) / 2

    def smoothing(self, size: float) -> np.ndarray:
        """Returns a Gaussian smoothing matrix, [bins, bins], for an effective sample size."""
        width = max(len(self.centres) / 9 / size ** (1 / 6), 0.7)
        places = np.arange(len(self.centres))
        kernel = np.exp(-0.5 * ((places[:, None] - places) / width) ** 2)
        return np.eye(len(places)) if self.has_bars else kernel / kernel.sum(1, keepdims=True)

    def set_up(self, axis: Any, is_labelled: bool) -> None:
        """Sets the limits, ticks and label of a matplotlib axis that shows this scalar."""
        ticker = require("matplotlib.ticker", "matplotlib", "plots")
        axis.axes.set(**{f"{axis.axis_name}lim": (self.edges[0], self.edges[-1])})
        steps = [1, 2, 5, 10]
        axis.set_major_locator(ticker.MaxNLocator(4, integer=self.has_bars, steps=steps))
        if len(self.centres) == 1:
            axis.set_ticks(self.centres)
        if is_labelled:
            axis.set_label_text(plain_text(self.marginal.key))
        else:
            axis.set_major_formatter(ticker.NullFormatter())


def _draw_corner(figure: Any, grid: Any, numbers: list[Marginal]) -> None:
    binned = list(map(_Binned, numbers))
    for row, vertical in enumerate(binned):
        for column, horizontal in enumerate(binned[: row + 1]):
            axes = figure.add_subplot(grid[row, column])
            if row == column:
                _draw_marginal(axes, horizontal)
            else:
                _draw_pair(axes, horizontal, vertical)
                vertical.set_up(axes.yaxis, column == 0)
            horizontal.set_up(axes.xaxis, row == len(binned) - 1)


def _draw_marginal(axes: Any, number: _Binned) -> None:
    marginal = number.marginal
    masses = np.histogram(number.values, number.edges, weights=marginal.weights().numpy())[0]
    if number.has_bars:
        axes.bar(number.centres, masses, 0.75, color=MEDIUM)
        axes.yaxis.tick_right()
        axes.locator_params("y", nbins=3)
        axes.tick_params("y", length=0)
    else:
        density = masses / np.diff(number.edges)
        axes.stairs(density, number.edges, fill=True, color=LIGHT)
        axes.stairs(density, number.edges, color=DARK)
        axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    title = plain_text(marginal.key)
    if (probability := marginal.probability().item()) < 0.995:
        title += f" (P = {probability:.2g})"
    if axes.get_subplotspec().get_gridspec().nrows > 1 or probability < 0.995:
        axes.set_title(title, fontsize="medium")


def _draw_pair(axes: Any, horizontal: _Binned, vertical: _Binned) -> None:
    both = horizontal.marginal._replace(mask=horizontal.marginal.mask & vertical.marginal.mask)
    weights, edges = both.weights().nan_to_num().numpy(), (vertical.edges, horizontal.edges)
    masses = np.histogram2d(vertical.values, horizontal.values, edges, weights=weights)[0]
    if not masses.any():
        return
    size = both.effective_size().item() / (10 if horizontal.has_bars or vertical.has_bars else 1)
    masses = vertical.smoothing(size) @ masses @ horizontal.smoothing(size).T
    if horizontal.has_bars or vertical.has_bars:
        colors = require("matplotlib.colors", "matplotlib", "plots")
        shades = colors.LinearSegmentedColormap.from_list("", ["white", MEDIUM, DARK])
        axes.pcolormesh(*edges[::-1], masses, cmap=shades, vmin=0, rasterized=True)
        return
    ranked = np.sort(masses, None)[::-1]
    outer, inner = ranked[ranked.cumsum().searchsorted(np.array([_OUTER, _INNER]) * ranked.sum())]
    levels = [outer * (1 - 1e-9), inner, 2 * ranked[0]]
    # The outer bins reach to the edges, so that a contour doesn't stop short of a bound.
    points = [np.r_[each.edges[0], each.centres, each.edges[-1]] for each in (horizontal, vertical)]
    masses = np.pad(masses, 1, "edge")
    axes.contourf(*points, masses, levels, colors=[LIGHT, MEDIUM])
    axes.contour(*points, masses, levels[:2], colors=DARK, linewidths=0.7)


def _draw_band(axes: Any, series: Marginal) -> None:
    levels = (1 + torch.tensor([-_OUTER, -_INNER, 0, _INNER, _OUTER], dtype=torch.float64)) / 2
    lowest, low, median, high, highest = series.quantiles(levels).numpy()
    places, step = series.places or range(len(median)), "mid" if series.is_discrete else None
    axes.fill_between(places, lowest, highest, color=LIGHT, step=step, lw=0, label=f"{_OUTER:.0%}")
    axes.fill_between(places, low, high, color=MEDIUM, step=step, lw=0, label=f"{_INNER:.0%}")
    style = "steps-mid" if step else "default"
    axes.plot(places, median, color=DARK, lw=1, drawstyle=style, label="median")
    axes.set(
        xlabel="index",
        ylabel=plain_text(series.key),
        xlim=(places[0], max(places[-1], places[0] + 1)),
    )
    axes.locator_params("y", integer=series.is_discrete, nbins=4)
    axes.locator_params("x", integer=True)
    axes.legend(
        ncols=3, frameon=False, fontsize="small", loc="lower right", bbox_to_anchor=(1, 0.95)
    )
