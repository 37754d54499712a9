"""The result of `calibration`: ranks, the verdict on them, a table and a figure."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracestore.inference.results import plots, ranks, tables
from tracestore.inference.results.marginal import element_labels, shown_labels
from tracestore.inference.survey.sample import some_of

#: An exact posterior fails with at most this probability, however many choices it has.
FALSE_ALARMS = 0.01
#: The table has at most so many rows, and the figure so many panels, in rows of so many.
_MOST_ROWS, _MOST_PANELS, _PANELS_IN_ROW = 20, 12, 4
_JOINT = "jointly"


class RankedVariable(NamedTuple):
    """One variable of some traces. NaN stands for what a trace or a draw lacks.

    Attributes:
        ranks, truth: [traces, ...]: the ranks of the true values, from 0 to 1, and those values.
        draws: [traces, a few, ...].
    """

    ranks: Tensor
    truth: Tensor
    draws: Tensor


class Calibration:
    """Says whether a network's draws are those of the posterior, as far as ranks can show it.

    Attributes:
        passed: False if the ranks rule out an exact posterior. An exact one fails at most once in
            a hundred times.
        informative: False if the draws are no closer to their own true values than to others, so
            that the network has learned nothing but the prior.
        findings: What is wrong, by the label of each number that failed, or under "jointly".
        ranks: By key, [traces, ...]: the share of the draws below each true value. It is NaN where
            a trace lacks the choice. A key such as "made(z)" ranks whether a run makes z at all.
        joint_ranks: [traces]: the share of the draws whose density is above that of the true trace.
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
        # Half of the false alarms go to the joint ranks, and half to all the numbers together.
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
        """Returns, for each element of a choice, how often the central interval that holds `level`
        of the draws has the true value. With None as the key, it is how often the region of highest
        density has the whole true trace."""
        if not 0 <= level <= 1:
            raise ValueError(f"level must be from 0 to 1, such as 0.9, not {level!r}")
        if key is None:
            return _share(self.joint_ranks, self.joint_ranks <= level)
        if key not in self.ranks:
            raise KeyError(f"no choice {key!r} was ranked; there are {some_of(self.ranks)}")
        return _share(self.ranks[key], (2 * self.ranks[key] - 1).abs() <= level)

    def plot(self, keys: str | Iterable[str] | None = None) -> Any:
        """Returns a matplotlib figure with a panel for each of up to twelve numbers.

        A panel shows by how much the distribution of the ranks differs from a uniform one. An exact
        posterior stays within the grey band 99 times in 100. Of more numbers, the worst are shown.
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
                "dataset is of the same model, and train on more simulations."
            )
        if not self.informative:
            lines.append(
                "The network has learned nothing but the prior. Either the observations say "
                "nothing about the choices, or it needs more simulations or another encoder."
            )
        return "\n".join(lines)

    def _finding(self, column: int) -> str:
        """Prefers a shift or a wrong width, since the other tests react to those too."""
        p_values, names = self._p_values[:, column], list(ranks.FINDINGS)
        if column == len(self._labels) - 1:  # A true trace of low density has a high rank.
            is_high = self.joint_ranks.nanmean() > 0.5
            names[:3] = "too narrow or shifted" if is_high else "too wide", names[3], names[3]
        first = p_values[:3] if p_values[:3].min() < FALSE_ALARMS else p_values
        return names[int(first.argmin())]

    def _worst_first(self) -> list[int]:
        """Returns the joint column, and then the others by their evidence against the network."""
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
    """Returns the share of the traces with a rank for which a condition holds."""
    return holds.sum(0) / (~own.isnan()).sum(0)
