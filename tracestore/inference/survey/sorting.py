"""Finds the short vectors whose order says nothing, such as repeated measurements.

A network learns far more precisely from such a vector if it is sorted, since it needn't discover
that all orders mean the same. Sorting any other would lose information, so the test is strict. The
pattern of ranks within a value must be independent of every other number of its trace.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from tracestore.inference.network.blueprint import SORTED, VECTOR, Observation
from tracestore.inference.network.observations import as_real
from tracestore.inference.survey.observations import ObservationSurvey
from tracestore.inference.survey.sample import Variables

#: The test needs the first number of traces, and uses up to the second.
_FEWEST_TRACES, _MOST_TRACES = 1000, 8000
#: The test covers every number of a trace, so there may be at most so many beside the vector.
_MOST_NUMBERS = 32
#: Each of those is cut into so many bins, which show dependence of any shape.
_BINS = 3, 16


def with_sorting(
    seen: ObservationSurvey, choices: Variables, observed: Variables, named: Collection[str]
) -> tuple[Observation, ...]:
    """Returns the survey's observations, with `SORTED` as the encoder of those that allow it.

    Args:
        named: The observations whose encoder the user chose.
    """
    records, masks = list(seen.observations), seen.masks()
    sizes = [
        max(math.prod(form.shape) for form in forms)
        for variables in (choices, observed)
        for forms in variables.forms.values()
    ]
    for number, each in enumerate(records):
        size = (each.shape[0] or 0) if len(each.shape) == 1 else 0
        if each.encoder != VECTOR or not each.required or each.address in masks or size < 3:
            continue
        # Another value of the same length may belong to this one place by place.
        if sizes.count(size) > 1 or sum(sizes) - size > _MOST_NUMBERS or size > _MOST_NUMBERS:
            continue
        if observed.count >= _FEWEST_TRACES and not {each.address, each.label} & set(named):
            others = [_columns(choices, address) for address in choices.forms]
            others += [_columns(observed, a) for a in observed.forms if a != each.address]
            if is_exchangeable(_columns(observed, each.address), torch.cat(others, 1)):
                records[number] = replace(each, encoder=SORTED)
    return tuple(records)


def is_exchangeable(values: Tensor, others: Tensor) -> bool:
    """Returns whether the order within each row of [traces, k] looks random, given the rest of the
    trace in [traces, p]."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(values), generator=generator)[:_MOST_TRACES]
    values, others = values[rows], others[rows].nan_to_num(-math.inf)
    # Equal numbers share their rank, so ties need no special case.
    ranks = (values[:, :, None] - values[:, None]).sign().nan_to_num().mean(2).float()
    first, second = torch.triu_indices(values.shape[1], values.shape[1], 1)
    patterns = ranks, ranks.square(), ranks[:, first] * ranks[:, second]
    pattern = torch.cat([each - each.mean(1, keepdim=True) for each in patterns], 1)
    ordered = values.sort(1).values  # Even the rounding of its moments must ignore the order.
    columns = torch.cat([others.T, ordered.mean(1)[None], ordered.std(1)[None]])
    levels = torch.searchsorted(columns.sort(1).values, columns).T
    bins = [F.one_hot(levels * count // len(rows), count).flatten(1) for count in _BINS]
    members = torch.cat([torch.ones(len(rows), 1), *bins], 1).float()
    squares = (members.T @ pattern).square() / (members.T @ pattern.square() + 1e-6)
    # The largest of n squared standard normals seldom exceeds this.
    return bool(squares.max() < 2 * math.log(squares.numel()) + 6)


def _columns(variables: Variables, address: str) -> Tensor:
    """Returns the numbers at an address, [traces, k], with NaN where a trace lacks them."""
    parts = [(part.rows, as_real(part.values)) for part in variables.values([address])]
    width = max((values[0].numel() for _, values in parts), default=0)
    columns = torch.full([variables.count, width], math.nan, dtype=torch.float64)
    for rows, values in parts:
        columns[rows, : values[0].numel()] = values.reshape(len(rows), -1).double()
    return columns
