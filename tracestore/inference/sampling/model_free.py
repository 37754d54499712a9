"""Draws from a network and scores values without the model, for one set of observations or many.

The network's script stands in for the model. Work goes in pieces of a fixed size, so that memory
beyond the result doesn't grow with the number of observations or draws.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracestore.inference.network.core import Core
from tracestore.inference.network.record import TrainingRecord
from tracestore.inference.network.script import dtype_of, proposed_choices, saved_prior, traces_of
from tracestore.inference.sampling.given import exactly, keys_by_address
from tracestore.inference.sampling.proposals import NetworkProposal
from tracestore.simulate.randomness.seeding import borrowed_streams
from tracestore.simulate.values.densities import in_support, like_draws, row_sums
from tracestore.simulate.values.handlers import Statement

#: The most draws, drawn numbers and observed numbers in one piece.
_DRAWS, _DRAWN_NUMBERS, _OBSERVED_NUMBERS = 24_000, 2_000_000, 200_000


class PosteriorDraws(NamedTuple):
    """Holds the draws for m sets of observations.

    Attributes:
        values: The draws by address, [m, n, ...].
        unusualness: How unusual each set is, [m]. It is zero if there was no record to compare
            with.
    """

    values: dict[str, Tensor]
    unusualness: Tensor


def as_rows(observed: Mapping[str, Any], batched: bool) -> tuple[dict[str, Tensor | None], int]:
    """Returns values as tensors whose first dimension counts sets, and the number of sets."""
    if not isinstance(observed, Mapping):
        raise TypeError("the values must be a dict by name, such as {'y': 1.5}")
    given = {key: exactly(key, value) for key, value in observed.items() if value is not None}
    given = given if batched else {key: value[None] for key, value in given.items()}
    counts = {value.shape[:1] for value in given.values()}
    if len(counts) > 1 or () in counts or (batched and not counts):
        shapes = {key: list(value.shape) for key, value in given.items()}
        raise ValueError(f"all values need a first dimension of one length, but they are {shapes}")
    return {key: given.get(key) for key in observed}, counts.pop()[0] if counts else 1


def draw(
    core: Core,
    observed: Mapping[str, Any],
    sets: int,
    count: int,
    seed: int,
    record: TrainingRecord | None = None,
) -> PosteriorDraws:
    """Returns `count` draws for each set of observations.

    Args:
        core: A copy of the network from `Core.frozen`.
        observed, sets: The observations and the number of sets, as `as_rows` returns them.
        record: If it is given, the observations are compared with those of training.
    """
    if sets > 1:
        _require_finite(core, observed)
    choices = proposed_choices(core.blueprint)
    values = {c.address: torch.empty(sets, count, *c.shape, dtype=dtype_of(c)) for c in choices}
    unusualness = torch.zeros(sets)
    rows = max(min(_DRAWS, _DRAWN_NUMBERS // core.blueprint.length), 1)
    size = sum(value[:1].numel() for value in observed.values() if value is not None)
    with borrowed_streams() as streams:
        streams.select(seed)
        for own in _slices(sets, max(min(rows // count, _OBSERVED_NUMBERS // (size + 1)), 1)):
            piece = {key: None if value is None else value[own] for key, value in observed.items()}
            proposal = NetworkProposal(core, piece, batched=True)
            proposal.weighted = False
            if record is not None:
                proposal.require_trained_gaps()
                proposal.require_trained_lengths()
                unusualness[own] = proposal.unusualness(record)
            for some in _slices(count, rows):
                _fill(proposal, {address: whole[own, some] for address, whole in values.items()})
    return PosteriorDraws(values, unusualness)


def score(core: Core, values: Mapping[str, Any]) -> Tensor:
    """Returns the log density of each row of a dict of choices and observations, as
    `InferenceNetwork.log_prob` describes it."""
    blueprint, rows = core.blueprint, as_rows(values, batched=True)[0]
    proposed, choices = proposed_choices(blueprint), {}
    outside = torch.zeros((), dtype=torch.bool)
    for choice in blueprint.script:
        key = choice.key if choice.key in rows else choice.address
        if (value := rows.pop(key, None)) is None:
            if choice in proposed:
                raise ValueError(f"the values lack the choice {choice.key!r}")
            continue
        if value.shape[1:] != choice.shape:
            raise ValueError(
                f"{key!r} has the shape {list(value.shape)}, and must have a row of the shape "
                f"{list(choice.shape)} for each trace"
            )
        value = values[key].cpu() if isinstance(values[key], Tensor) else value
        choices[choice.address] = value = like_draws(
            value, value.new_zeros(0, dtype=dtype_of(choice))
        )
        if (prior := saved_prior(blueprint, choice.address)) is not None:
            outside = outside | (row_sums(~in_support(prior, value)) > 0)
        elif value.is_floating_point() and not dtype_of(choice).is_floating_point:
            outside = outside | (row_sums(value.frac() != 0) > 0)
    keys = keys_by_address(core, rows).items()
    observed = {address: value for address, key in keys if (value := rows[key]) is not None}
    if not len(next(iter(choices.values()))):
        return torch.zeros(0)
    log_prob, usable = core(batch := traces_of(blueprint, choices, observed), live=choices)
    losses = core.read_choices.beyond_ranges(batch, choices).masked_fill(outside, math.inf)
    return (log_prob - losses.to(log_prob)).where(usable.to(log_prob.device), math.nan)


def _require_finite(core: Core, observed: Mapping[str, Any]) -> None:
    for address, key in keys_by_address(core, observed).items():
        if (value := observed[key]) is None or address in core.blueprint.masks:
            continue
        if rows := row_sums(~value.isfinite()).nonzero()[:, 0].tolist():
            raise ValueError(
                f"the observation {key!r} has a NaN or an infinity in the rows {rows[:10]}, of "
                f"{len(rows):,} such. Leave those out, or if the value is missing, pass them in a "
                "call of their own with None for it"
            )


def _fill(proposal: NetworkProposal, values: Mapping[str, Tensor]) -> None:
    """Follows the script once, and writes the draws into tensors of [sets, draws, ...]."""
    blueprint, rows = proposal.core.blueprint, next(iter(values.values())).shape[:2].numel()
    every = torch.arange(rows)
    proposal.begin(rows)
    for choice in blueprint.script:
        for address in choice.follows:
            proposal.pass_observation(Statement((address,), None, every))
        if (target := values.get(choice.address)) is not None:
            at = Statement((choice.address,), choice.name, every)
            like = target.new_zeros(()).expand(rows, *choice.shape)
            answer = proposal.replace(
                at, _prior_of_rows(saved_prior(blueprint, at.address), like), like
            )
            assert answer is not None
            target.copy_(answer[0].reshape(target.shape))


def _prior_of_rows(prior: Any, values: Tensor) -> Any:
    return prior and prior.expand(values.shape[: values.ndim - len(prior.event_shape)])


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, count, size))
