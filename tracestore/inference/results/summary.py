"""A table of a posterior's statistics, with a row for each element of each variable."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from tracestore.inference.results import tables
from tracestore.inference.results.marginal import Marginal, by_stem, shown_labels
from tracestore.messages import quoted

#: A table with more rows than this is shortened when it is printed.
_MOST_ROWS = 40
#: A shortened table shows this many rows from the start of each variable, and its last row.
_FIRST_ROWS = 3
#: If a shortened table is still too long, it shows only this many variables.
_MOST_VARIABLES = 10
_HEADER = "", "mean", "std", "5%", "95%", "MC error", "ESS", "P(made)"


class SummaryRow(NamedTuple):
    """The statistics of one element of a choice or tag, over the runs that contain it.

    Attributes:
        mean, std: The weighted mean and standard deviation.
        low, high: The 5% and 95% quantiles.
        error: The Monte Carlo error of the mean.
        ess: The effective sample size of the runs that contain the element.
        probability: The posterior probability that a run contains the element.
    """

    mean: float
    std: float
    low: float
    high: float
    error: float
    ess: float
    probability: float


class Summary(Mapping[str, SummaryRow]):
    """A mapping from labels such as "z" or "w[3]" to their `SummaryRow`. It prints as a table.

    The only element of a value with the shape [1] is also found under the value's key.

    Args:
        marginals: The variables to describe.
        least_size: The effective sample size that an element needs if only some runs contain it.
            Below that size, its statistics are NaN.
        from_prior: The keys whose values are only draws of the prior. Their statistics are NaN.
    """

    def __init__(self, marginals: list[Marginal], least_size: float, from_prior: set[str]) -> None:
        self._rows: dict[str, SummaryRow] = {}
        self._shown: dict[str, str] = {}
        for each in marginals:
            mean, std, error = each.moments()
            low, high = each.quantiles(torch.tensor([0.05, 0.95], dtype=torch.float64))
            size, figures = each.effective_size(), torch.stack([mean, std, low, high, error])
            is_known = each.is_reliable(least_size) & (each.key not in from_prior)
            figures = torch.cat([figures.where(is_known, math.nan), size[None]])
            figures = torch.cat([figures, each.probability()[None]]).reshape(len(figures) + 1, -1)
            self._rows.update(zip(each.labels(), map(SummaryRow._make, figures.T.tolist())))
            self._shown.update(zip(each.labels(), shown_labels(each.key, each.shape)))

    def __getitem__(self, label: str) -> SummaryRow:
        is_only_element = self._shown.get(first := f"{label}[0]") == label
        if (row := self._rows.get(first if is_only_element else label)) is None:
            raise KeyError(f"the summary has no row {label!r}; it has {quoted(self._rows)}")
        return row

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        lines: list[list[str] | str] = [list(_HEADER)]
        groups = by_stem(self) if len(self) > _MOST_ROWS else [list(self)]
        shown = (
            _MOST_VARIABLES
            if sum(min(len(g), _FIRST_ROWS + 2) for g in groups) > _MOST_ROWS
            else len(groups)
        )
        for labels in groups[:shown]:
            if len(self) <= _MOST_ROWS or len(labels) <= _FIRST_ROWS + 2:
                lines += map(self._cells, labels)
            else:
                lines += map(self._cells, labels[:_FIRST_ROWS])
                lines += [self._left_out(labels[_FIRST_ROWS:-1]), self._cells(labels[-1])]
        if rest := [label for labels in groups[shown:] for label in labels]:
            lines.append(self._left_out(rest))
        if any(math.isnan(row.mean) for row in self.values()):
            lines.append(
                "-: too few runs have it, some have a NaN, or its values are only the prior's"
            )
        return tables.layout(lines)

    def _cells(self, label: str) -> list[str]:
        row = self[label]
        figures = [tables.number(each, row.std) for each in row[:5]]
        return [self._shown[label], *figures, f"{row.ess:,.0f}", f"{row.probability:.3g}"]

    def _left_out(self, labels: list[str]) -> str:
        """Returns the line that stands for some rows which the printed table leaves out."""
        least = min(self[label].ess for label in labels)
        return f"... {len(labels):,} more, with an ESS of at least {least:,.0f}"
