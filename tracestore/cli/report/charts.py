"""Draws the report's two charts as SVG. They hold only numbers, so nothing needs escaping."""

from __future__ import annotations

import math

import numpy as np

_WIDTH, _HEIGHT = 520, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 504, 10, 190
_MOST_BARS, _MOST_POINTS = 72, 300

#: The position of each tick, from 0 to 1 along its axis, and its label.
Ticks = list[tuple[float, str]]


def length_chart(lengths: np.ndarray, counts: np.ndarray) -> str:
    """Returns a bar chart of the share of traces at each length."""
    low, span = int(lengths.min()), int(np.ptp(lengths)) + 1
    each = math.ceil(span / _MOST_BARS)
    shares = np.bincount((lengths - low) // each, counts) / counts.sum()
    # Without a margin, a single length would be one bar as wide as the chart.
    margin = max(9 - len(shares), 0) / 2
    slots = len(shares) + 2 * margin
    step = _round_step(shares.max() / 4)
    top = math.ceil(shares.max() / step - 1e-9) * step
    bars = []
    for at in np.flatnonzero(shares).tolist():
        first, height = low + at * each, max((_BOTTOM - _TOP) * shares[at] / top, 1)
        label = f"{first:,}" + (f" to {first + each - 1:,}" if each > 1 else "")
        bars.append(
            f'<rect x="{_x((margin + at + 0.08) / slots):.1f}" y="{_BOTTOM - height:.1f}" '
            f'width="{0.84 * (_RIGHT - _LEFT) / slots:.1f}" height="{height:.1f}">'
            f"<title>length {label}: {percent(shares[at])}</title></rect>"
        )
    stride = max(int(_round_step(span / 9)), 1)
    across = [
        ((margin + (length - low + 0.5) / each) / slots, f"{length:,}")
        for length in range(-(-low // stride) * stride, low + span, stride)
    ]
    up = [(n * step / top, percent(n * step)) for n in range(round(top / step) + 1)]
    return _frame("".join(bars), across, up, "controlled choices in a trace")


def rank_chart(counts: np.ndarray) -> str:
    """Returns a log-log chart of each structure's share of the traces, commonest first."""
    ranks = np.unique(np.rint(np.geomspace(1, len(counts), _MOST_POINTS)).astype(np.int64))
    shares = counts[ranks - 1] / counts.sum()
    wide = max(math.ceil(math.log10(len(counts))), 1)
    high = math.ceil(math.log10(shares[0]))
    low = min(math.ceil(math.log10(shares[-1])) - 1, high - 1)
    xs = [_x(math.log10(rank) / wide) for rank in ranks]
    ys = [_y((math.log10(share) - low) / (high - low)) for share in shares]
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys))
    marks = [
        f'<polygon points="{_LEFT},{_BOTTOM} {points} {xs[-1]:.1f},{_BOTTOM}"/>',
        f'<polyline points="{points}"/>',
    ]
    marks += [
        f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3">'
        f"<title>rank {rank}: {percent(share)}</title></circle>"
        for rank, share, x, y in zip(ranks[:10], shares, xs, ys)
    ]
    across = [(n / wide, f"{10**n:,}") for n in range(wide + 1)]
    up = [((n - low) / (high - low), percent(10.0**n)) for n in range(low, high + 1)]
    return _frame("".join(marks), across, up, "rank of the structure")


def percent(share: float) -> str:
    """Formats a share as a percentage with two or three significant digits."""
    digits = np.format_float_positional(100 * share, 2 + (share >= 0.1), False, False, "-")
    return f"{digits}%"


def _round_step(least: float) -> float:
    """Returns the smallest number of the series 1, 2, 5, 10, ... that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _x(share: float) -> float:
    return _LEFT + share * (_RIGHT - _LEFT)


def _y(share: float) -> float:
    return _BOTTOM - share * (_BOTTOM - _TOP)


def _frame(marks: str, across: Ticks, up: Ticks, caption: str) -> str:
    """Returns a chart's SVG: the grid, the ticks' labels and the caption, around its `marks`."""
    parts = [
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{_y(at):.1f}" y2="{_y(at):.1f}"/>'
        f'<text x="{_LEFT - 6}" y="{_y(at) + 4:.1f}" text-anchor="end">{label}</text>'
        for at, label in up
    ]
    parts += [
        f'<text x="{_x(at):.1f}" y="{y}" text-anchor="middle">{label}</text>'
        for y, ticks in ((_BOTTOM + 16, across), (_HEIGHT - 5, [(0.5, caption)]))
        for at, label in ticks
    ]
    return (
        f'<svg class="chart" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="Share of traces by {caption}">{"".join(parts)}{marks}</svg>'
    )
