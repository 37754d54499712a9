"""The choices of some runs as a table, with one column for each element of each address.

A real number is stored as a *coordinate*: a transformed value that a Gaussian can describe. The
transformation stretches bounds to infinity, and pulls heavy tails in. A category is stored as its
index.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.inference.network.choices import fixed_noise, stored_prior
from tracestore.inference.network.heads import LOG_ROOT_TWO_PI
from tracestore.inference.network.priors import COUNT, REAL, Categories, Numbers, Prior


class ChoiceKey(NamedTuple):
    """Identifies the choices that share columns of a table.

    The address isn't enough, since its kind of prior and its size may differ between runs.
    """

    address: str
    kind: str
    size: int
    categories: int

    @classmethod
    def of(cls, address: str, prior: Prior) -> ChoiceKey:
        categories = prior.probs.shape[-1] if isinstance(prior, Categories) else 0
        return cls(address, prior.kind, prior.size, categories)


class ChoiceTable(NamedTuple):
    """The choices of some runs. The tensors are [columns, runs] and in float64.

    Attributes:
        columns: The columns of each key, in about the order in which runs make the choices.
        values: The coordinate of each element.
        centre, log_spread: The centre and the log spread of each element's prior, as coordinates.
        position: A number that orders the elements of a run. It is infinite where the run lacks the
            element.
        log_prior: Terms whose sum over a choice's columns is the log density of its coordinates
            under the prior.
        end: For a count, -1 or 1 if it is the least or the greatest possible one, and otherwise 0.
        log_probs: For each categorical column, the prior's log probabilities, [runs, categories].
    """

    columns: dict[ChoiceKey, range]
    values: Tensor
    centre: Tensor
    log_spread: Tensor
    position: Tensor
    log_prior: Tensor
    end: Tensor
    log_probs: dict[int, Tensor]

    def of_kind(self, kind: str) -> Tensor:
        """Returns for each column whether its choice has this kind of prior."""
        kinds = [key.kind == kind for key in self.columns for _ in range(key.size)]
        return torch.tensor(kinds, dtype=torch.bool)


class _KeyedChoices(NamedTuple):
    """Some choices with one `ChoiceKey`.

    Attributes:
        rows: The run that each choice belongs to, [choices].
        fields: The choices' entries for each field of the table, [choices, size, ...].
    """

    rows: Tensor
    fields: list[Tensor]


def read_table(
    batch: ts.Batch, addresses: Container[str], columns: dict[ChoiceKey, range] | None = None
) -> ChoiceTable:
    """Returns a table of a batch's choices at some addresses.

    With `columns`, the table has the columns of an earlier one, and leaves out all other choices.
    """
    found: dict[ChoiceKey, list[_KeyedChoices]] = {}
    known = list(batch.by_address())
    for family in batch.by_family(known):
        if family.family is None or not (prior := stored_prior(family, family.values.shape[1:])):
            continue
        ids, rows, fields = family.address_ids, family.rows, _fields(family, prior)
        numbers, counts = ids.unique(return_counts=True)
        for number, own in zip(numbers.tolist(), ids.argsort(stable=True).split(counts.tolist())):
            if known[number] in addresses:
                part = _KeyedChoices(rows[own], [field[own] for field in fields])
                found.setdefault(ChoiceKey.of(known[number], prior), []).append(part)
    if columns is None:
        keys = sorted(found, key=lambda key: found[key][0].fields[3][:, 0].mean())
        ends = np.cumsum([key.size for key in keys]).tolist()
        columns = {key: range(end - key.size, end) for key, end in zip(keys, ends)}

    tensors = torch.zeros(6, sum(map(len, columns.values())), len(batch), dtype=torch.float64)
    tensors[3], log_probs = torch.inf, dict[int, Tensor]()
    for key, own in columns.items():
        logs = tensors.new_zeros(key.size, len(batch), key.categories)
        for rows, fields in found.get(key, ()):
            tensors[:, own.start : own.stop, rows] = torch.stack(fields[:6]).mT
            if key.categories:
                logs[:, rows] = fields[6].transpose(0, 1)
        if key.categories:
            log_probs.update(zip(own, logs))
    values, centre, log_spread, position, log_prior, end = tensors
    return ChoiceTable(columns, values, centre, log_spread, position, log_prior, end, log_probs)


def centre_and_log_spread(prior: Numbers) -> tuple[Tensor, Tensor]:
    """Returns the centre and the log spread of a prior's coordinates, each [n, size]."""
    origin, unit, _ = prior.standard
    if _is_bounded(prior) or prior.standard.curve is not None:
        return torch.zeros_like(origin), torch.zeros_like(origin)
    return origin, unit.log()


def to_coordinates(prior: Numbers, elements: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the coordinates of a choice's elements, and the log of their derivatives."""
    if _is_bounded(prior):
        assert prior.bounds is not None
        low, high = prior.bounds
        values = torch.special.ndtri(((elements - low) / (high - low)).clamp(1e-9, 1 - 1e-9))
        return values, 0.5 * values.square() + LOG_ROOT_TWO_PI - (high - low).log()
    if prior.standard.curve is None:
        return elements, torch.zeros_like(elements)
    return prior.standard(elements), prior.standard.log_slope(elements)


def to_elements(prior: Numbers, coordinates: Tensor) -> Tensor:
    """Converts coordinates back to the elements of a choice with this prior."""
    if _is_bounded(prior):
        assert prior.bounds is not None
        return torch.lerp(*prior.bounds, torch.special.ndtr(coordinates))
    return coordinates if prior.standard.curve is None else prior.standard.inverse(coordinates)


def _fields(family: Any, prior: Prior) -> list[Tensor]:
    """Returns the fields of `ChoiceTable` for a group from `by_family`, each [n, size, ...]."""
    elements = prior.to_elements(family.values, fixed_noise)
    zeros = torch.zeros_like(elements)
    position = family.positions[:, None] + (torch.arange(prior.size) / prior.size).double()
    log_prior, end = zeros.clone(), zeros
    log_prior[:, 0] = prior.log_prob(elements)
    if isinstance(prior, Categories):
        return [elements, zeros, zeros, position, log_prior, end, prior.probs.log()]
    assert isinstance(prior, Numbers)
    if prior.kind == COUNT and prior.bounds is not None:
        low, high = prior.bounds
        end = (elements + 1 > high).double() - (elements - 1 < low).double()
    values, log_slope = to_coordinates(prior, elements)
    centre, log_spread = centre_and_log_spread(prior)
    return [values, centre.double(), log_spread.double(), position, log_prior - log_slope, end]


def _is_bounded(prior: Numbers) -> bool:
    return prior.kind == REAL and prior.bounds is not None
