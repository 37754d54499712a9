"""Makes a network's blueprint from the surveys of a dataset's observations and choices."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

import tracestore as ts
from tracestore.inference.network.addresses import split_address
from tracestore.inference.network.blueprint import SERIES, VECTOR, Blueprint, Choice
from tracestore.inference.network.observations import as_real
from tracestore.inference.network.scaling import Scaling, fit_scaling, squash
from tracestore.inference.survey import dependence
from tracestore.inference.survey.choices import ChoiceSurvey
from tracestore.inference.survey.fixed import fixed_order, fixed_priors, script_of
from tracestore.inference.survey.observations import (
    FEW_REPEATS,
    Lengths,
    ObservationSurvey,
    leading_places,
)
from tracestore.inference.survey.sample import SampledVariables, counters_of, grouped

#: A training batch aims at about this many elements of choices and places of observations.
_BATCH_ELEMENTS = 13_000
#: The usual limits of the number of traces in a training batch.
_FEWEST_TRACES, _MOST_TRACES = 16, 256
#: A batch has even fewer traces if it would otherwise exceed this many elements and places.
_MOST_BATCH_ELEMENTS = 50_000
#: The tests of dependence use about this many elements of the choices.
_LATENTS = 32
#: If this many elements of the choices depend on particular places, a vector encoder suits best.
_MANY_CHOICES = 12
#: An axis gets a vector encoder only if a trace has at most this many numbers on it.
_LONGEST_VECTOR = 1024


def make_blueprint(
    dataset: ts.OfflineDataset,
    sample: ts.Batch,
    width: int,
    infer: Collection[str] | None,
    encoders: Mapping[str, nn.Module | str],
) -> tuple[Blueprint, dict[int, nn.Module]]:
    """Decides the layout of a network for a dataset.

    Args:
        sample: Traces of the dataset, from `draw_sample`.
        width, infer, encoders: The arguments of `InferenceNetwork` with these names.

    Returns:
        The blueprint, and the user's encoder modules by the index of their observation in it.
    """
    choices, observed = (
        SampledVariables(dataset, sample, kind) for kind in ("controlled", "observed")
    )
    if not choices.forms or not observed.forms:
        lack = "observations" if choices.forms else "controlled choices"
        raise ValueError(f"{dataset!r} has no {lack}, so there is nothing to learn")
    small = [a for own in choices.stems.values() if len(own) <= FEW_REPEATS for a in own]
    length = len(sample.packed().values) / len(sample)
    lengths, latents = _lengths(choices, length), _latents(choices, small, FEW_REPEATS)
    seen = ObservationSurvey(observed, encoders, lengths, latents)
    made = ChoiceSurvey(choices, seen.axes, infer)
    records = made.choices()
    if better := _better_encoders(seen, records, choices, encoders):
        seen = ObservationSurvey(observed, {**better, **encoders}, lengths, latents)
        made = ChoiceSurvey(choices, seen.axes, infer)
        records = made.choices()
    made.warn_of_unsupported()
    work = length + sum(each.lengths.mean() for each in seen.axes)
    blueprint = Blueprint(
        width=width,
        observations=tuple(seen.observations),
        axes=tuple(each.axis for each in seen.axes),
        choices=records,
        categories=made.categories,
        batch_size=_batch_size(max(work, 1)),
        length=math.ceil(length),
        names=seen.names,
        masks=seen.masks(),
        order=fixed_order(choices, sample),
        priors=fixed_priors(choices, sample, dataset),
    )
    return replace(blueprint, script=script_of(blueprint, choices, observed)), seen.modules


def _better_encoders(
    seen: ObservationSurvey,
    records: tuple[Choice, ...],
    choices: SampledVariables,
    named: Collection[str],
) -> dict[str, str]:
    """Returns new encoders, by address, for observations whose encoder doesn't suit the choices.

    A set encoder ignores the order of the places. So it doesn't suit a loop, whose choices may
    belong to the place before or after. Nor does it suit many choices that each depend on
    particular places, but lie on no axis. A vector encoder suits such choices best, unless the
    vector is too long.

    Args:
        named: The observations whose encoders the user chose, which are left unchanged.
    """
    unaligned = {split_address(c.address)[0] for c in records if c.axis is None and c.kinds}
    addresses = [address for stem in sorted(unaligned) for address in choices.stems[stem]]
    latents, better = _latents(choices, addresses, sys.maxsize), dict[str, str]()
    for number, sampled in enumerate(seen.axes):
        members = [seen.observations[each] for each in sampled.axis.observations]
        if any(each.address in named or each.label in named for each in members):
            continue
        aligned = [each for each in records if each.axis == number]
        rows, data = leading_places(sampled.series)
        by_place = dependence.depends_on_place(data, latents[rows] - latents[rows].mean(0))
        skips = any((each.gaps > 1).any() for each in sampled.series)
        has_holes = skips and (np.ptp(sampled.lengths) or any(each.places for each in members))
        is_fixed = all(seen.has_fixed_shapes(each) for each in members)
        is_small = is_fixed and data[0].numel() <= _LONGEST_VECTOR and not aligned
        if is_small and (has_holes or (by_place and latents.shape[1] >= _MANY_CHOICES)):
            better |= {each.address: VECTOR for each in members}
        elif not sampled.axis.ordered and (by_place or any(c.stride is None for c in aligned)):
            better |= {each.address: SERIES for each in members}
    return better


def _batch_size(work: float) -> int:
    """Returns the training batch size for traces that have `work` elements and places each."""
    size = np.clip(2 ** math.floor(math.log2(_BATCH_ELEMENTS / work)), _FEWEST_TRACES, _MOST_TRACES)
    return max(int(min(size, _MOST_BATCH_ELEMENTS / work)), 1)


def _lengths(choices: SampledVariables, elements: float) -> Lengths:
    """Returns the numbers of rows that long choices have, and the numbers of repeats in loops."""
    found = Lengths(set(), set(), elements)
    for addresses in choices.stems.values():
        groups = grouped(addresses, counters_of(addresses, FEW_REPEATS))
        for group in groups:
            rows = {form.shape[0] for a in group for form in choices.forms[a] if form.shape}
            lengths = {length for length in (len(group), *rows) if length > FEW_REPEATS}
            found.all.update(lengths)
            if len(rows) <= 1 and choices.occurrences(group) == len(group) * choices.count:
                found.fixed.update(lengths)
    return found


def _latents(choices: SampledVariables, addresses: list[str], largest: int) -> Tensor:
    """Returns a subset of the elements of the choices at some addresses, scaled, [traces, k].

    Choices with more than `largest` elements are left out.
    """
    columns = [torch.zeros(choices.count, 0, dtype=torch.float64)]
    for address in addresses[:: len(addresses) // _LATENTS + 1]:
        for part in choices.values([address])[:4]:
            values = as_real(part.values).reshape(len(part.rows), -1)
            if 0 < values.shape[1] <= largest:
                values = values[:, :: values.shape[1] // _LATENTS + 1]
                columns.append(values.new_full([choices.count, values.shape[1]], math.nan).double())
                columns[-1][part.rows] = values.double()
    values = torch.cat(columns, 1)
    values = values[:, :: values.shape[1] // _LATENTS + 1]
    if not values.numel():
        return values.float()
    return squash(Scaling.from_table(fit_scaling(values))(values))
