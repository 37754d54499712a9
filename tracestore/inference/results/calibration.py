"""The result of `calibration`: the ranks of true values, their tests, a table and a plot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracestore.inference.results import plots, ranks, tables
from tracestore.inference.results.marginal import element_labels, shown_labels
from tracestore.messages import quoted

#: An exact posterior fails with at most this probability, however many choices it has.
FALSE_ALARMS = 0.01
#: The most rows that the printed table has.
_MOST_ROWS = 20
#: The most panels that the plot has, in all and side by side.
_MOST_PANELS, _PANELS_IN_ROW = 12, 4
_JOINT = "jointly"


class RankedVariable(NamedTuple):
    """The true values of one variable, with their ranks among a network's draws.

    NaN stands for an element that a trace or a draw lacks.

    Attributes:
        ranks: The rank of each true value, from 0 to 1, [traces, *shape].
        truth: The true values, [traces, *shape].
        draws: A few of the draws for each trace, [traces, draws, *shape].
    """

    ranks: Tensor
    truth: Tensor
    draws: Tensor


class Calibration:
    """The result of `calibration`, which tests a network on simulations. It prints as a table.

    For each trace of a dataset, the true value of each choice is ranked among the network's draws
    given the trace's observations. If the draws come from the exact posterior, the ranks are
    uniform.

    Args:
        variables: The ranks, true values and draws of each variable, by key.
        joint: The joint ranks, [traces].
        features: Numbers that describe each trace's observations, [traces, features]. The ranks are
            also tested within groups of traces whose features are similar.

    Attributes:
        passed: False if the ranks rule out an exact posterior. An exact posterior fails at most
            once in a hundred times.
        informative: False if the draws are no closer to their own trace's true values than to
            another trace's. The network has then learned nothing but the prior.
        findings: A short description of each failure, such as "too narrow". Its key is the label of
            the element that failed, such as "w[3]", or "jointly" for the joint ranks.
        ranks: For each key, the share of the draws below each true value, [traces, *shape]. It is
            NaN where a trace lacks the choice. A key such as "made(z)" ranks whether a run makes
            the choice z at all.
        joint_ranks: For each trace, the share of the draws whose density is above the density of
            the true choices, [traces].
    """

    def __init__(
        self, variables: Mapping[str, RankedVariable], joint: Tensor, features: Tensor
    ) -> None:
        self.ranks, self.joint_ranks = {key: each.ranks for key, each in variables.items()}, joint
        shapes = [(key, each.shape[1:]) for key, each in self.ranks.items()]
        self._labels = [*(label for pair in shapes for label in element_labels(*pair)), _JOINT]
        self._shown = [*(label for pair in shapes for label in shown_labels(*pair)), _JOINT]
        own, truth, draws = (
            torch.cat([each.reshape(*each.shape[:kept], -1) for each in field], -1)
            for kept, field in zip((1, 1, 2), zip(*variables.values()))
        )
        self._ranks = torch.cat([own, joint[:, None]], 1)
        p_values = ranks.p_values(self._ranks, ranks.similar_groups(features))
        # A Bonferroni correction: the joint ranks get half of the false alarms, and the single
        # elements share the other half.
        shares = torch.full([len(self._labels)], 0.5 / (len(self._labels) - 1))
        shares[-1] = 0.5
        self._p_values = p_values * len(p_values) / shares
        failed = self._p_values < FALSE_ALARMS
        self.findings = {
            self._labels[n]: self._finding(n) for n in failed.any(0).nonzero()[:, 0].tolist()
        }
        self.passed = not self.findings
        self._closer, by_chance = ranks.closeness(truth, draws)
        self.informative = bool((by_chance / shares < FALSE_ALARMS).any())
        self._like_prior = (by_chance > FALSE_ALARMS) & (self._closer < 0.05)

    def coverage(self, key: str | None, level: float) -> Tensor:
        """Returns how often a credible region of the draws contains the true value.

        Args:
            key: The key of a choice, whose central intervals are tested. With None, the region of
                highest density of all the choices together is tested.
            level: The share of the draws that the region holds, from 0 to 1, such as 0.9.

        Returns:
            The share of the traces whose region contains the true value, among the traces that have
            the choice. It is close to `level` for an exact posterior. The tensor has the shape of
            one value of the choice, or no dimensions if `key` is None.
        """
        if not 0 <= level <= 1:
            raise ValueError(f"level must be from 0 to 1, such as 0.9, not {level!r}")
        if key is None:
            return _share(self.joint_ranks, self.joint_ranks <= level)
        if key not in self.ranks:
            raise KeyError(f"no choice {key!r} was ranked; there are {quoted(self.ranks)}")
        return _share(self.ranks[key], (2 * self.ranks[key] - 1).abs() <= level)

    def plot(self, keys: str | Iterable[str] | None = None) -> Any:
        """Plots the distribution of the ranks, with a panel for each of up to twelve elements.

        A panel shows the ranks' empirical distribution function minus the uniform one. An exact
        posterior stays within the grey band 99 times in 100. If there are more than twelve
        elements, the worst are shown.

        Args:
            keys: The key of a choice to show, or several keys. By default all choices and the joint
                ranks are shown.

        Returns:
            A matplotlib `Figure`.
        """
        columns = self._worst_first()
        if keys is not None:
            keys = [keys] if isinstance(keys, str) else keys
            shapes = ((key, self.coverage(key, 1).shape) for key in keys)
            wanted = {label for pair in shapes for label in element_labels(*pair)}
            columns = [n for n in columns if self._labels[n] in wanted]
        if not columns:
            raise ValueError("keys is empty, so there is nothing to plot")
        columns = sorted(columns[:_MOST_PANELS])
        across = min(len(columns), _PANELS_IN_ROW)
        down = -(-len(columns) // across)
        figure = plots.new_figure(2.2 * across + 0.6, 1.9 * down + 0.4)
        for place, column in enumerate(columns, 1):
            self._draw(figure.add_subplot(down, across, place), column)
        figure.supxlabel("rank of the true value", fontsize="medium")
        figure.supylabel("ECDF minus uniform", fontsize="medium")
        return figure

    def __repr__(self) -> str:
        rows: list[list[str] | str] = [["", "traces", "in 50%", "in 90%", "closer by", "finding"]]
        columns = self._worst_first()
        for column in sorted(columns[:_MOST_ROWS]):
            own, label = self._ranks[:, column], self._labels[column]
            distance = own if column == len(self._labels) - 1 else (2 * own - 1).abs()
            shares = [
                *(_share(own, distance <= level) for level in (0.5, 0.9)),
                self._closer[column],
            ]
            count, finding = f"{int((~own.isnan()).sum()):,}", self.findings.get(label, "")
            finding = finding or ("(like the prior)" if self._like_prior[column] else "")
            rows.append(
                [self._shown[column], count, *(f"{share.item():.0%}" for share in shares), finding]
            )
        if more := len(columns[_MOST_ROWS:]):
            rows.append(f"... and {more:,} more numbers, none of which is worse")
        lines = [tables.layout(rows), "Passed: the ranks agree with an exact posterior."]
        if not self.passed:
            lines[1] = (
                f"Failed in {len(self.findings):,} of {len(self._labels):,} rows. Check that this "
                "dataset is a random sample of the same model, which a slice of a sorted dataset "
                "is not. Then train on more simulations."
            )
        if not self.informative:
            lines.append(
                "The network has learned nothing but the prior. Either the observations say "
                "nothing about the choices, or it needs more simulations or another encoder."
            )
        return "\n".join(lines)

    def _finding(self, column: int) -> str:
        """Returns the description of what is wrong with the ranks in one column.

        A shift or a wrong width is reported first, since either can also fail the other tests.
        """
        p_values, names = self._p_values[:, column], list(ranks.FINDINGS)
        if column == len(self._labels) - 1:  # A true trace of low density has a high rank.
            is_high = self.joint_ranks.nanmean() > 0.5
            names[:3] = "too narrow or shifted" if is_high else "too wide", names[3], names[3]
        first = p_values[:3] if p_values[:3].min() < FALSE_ALARMS else p_values
        return names[int(first.argmin())]

    def _worst_first(self) -> list[int]:
        """Returns the column of the joint ranks, and then the others by their least p-value."""
        others = self._p_values[:, :-1].amin(0).clamp(max=1).argsort(stable=True).tolist()
        return [len(others), *others]

    def _draw(self, axes: Any, column: int) -> None:
        every, label = self._ranks[:, column], self._labels[column]
        own = every[~every.isnan()].sort().values.numpy()
        count, points = max(len(own), 1), np.linspace(0, 1, 201)
        band = math.sqrt(math.log(2 / FALSE_ALARMS) / (2 * count))
        axes.axhspan(-band, band, color="0.9", lw=0)
        axes.axhline(0, color="0.6", lw=0.6)
        color = "#b2182b" if label in self.findings else plots.DARK
        axes.plot(points, own.searchsorted(points) / count - points, color=color, lw=1.2)
        limit = max(1.6 * band, *map(abs, axes.get_ylim()))
        axes.set(xlim=(0, 1), xticks=[0, 0.5, 1], ylim=(-limit, limit))
        finding = f"\n{self.findings[label]}" if label in self.findings else ""
        axes.set_title(plots.plain_text(self._shown[column]) + finding, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize="small")


def _share(own: Tensor, holds: Tensor) -> Tensor:
    """Returns the share of the traces for which `holds` is true, among those with a rank."""
    return holds.sum(0) / (~own.isnan()).sum(0)
