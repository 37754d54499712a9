"""Finds what all traces of a dataset have in common: the order of their choices, and priors."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

import tracestore as ts
from tracestore.inference.network.addresses import AddressBook
from tracestore.inference.network.blueprint import Blueprint, FixedChoice
from tracestore.inference.survey.sample import SampledVariables, unique_names
from tracestore.trace.distributions.batched import capture_rows
from tracestore.trace.distributions.codecs import capture_distribution

#: The priors of at most this many addresses are saved, each of at most this many bytes.
_SAVED_PRIORS, _PRIOR_BYTES = 4096, 1 << 20


def fixed_order(choices: SampledVariables, sample: ts.Batch) -> list[str]:
    """Returns the choices' addresses in execution order, or an empty list if traces differ."""
    first, *others = sample.sub_batches
    same = all(each.structure_hash == first.structure_hash for each in others)
    return list(first.addresses) if same and len(first.addresses) == len(choices.forms) else []


def fixed_priors(
    choices: SampledVariables, sample: ts.Batch, dataset: ts.OfflineDataset
) -> dict[str, tuple[Any, list[int]]]:
    """Returns the stored form and bytes of each prior that is the same in every trace."""
    if len(choices.forms) > _SAVED_PRIORS:
        return {}
    priors, groups = {}, sample.by_address()
    first = {each.address: each for each in dataset[int(sample.indices[0])].variables_controlled}
    for address in choices.forms:
        group = groups.get(address)
        if group is None or len(group) < len(sample) or len(choices.forms[address]) > 1:
            continue
        with suppress(ts.UnknownFamilyError, ts.NotStackableError):
            parameters = capture_rows(group.distribution, len(group))[1]
            if all((each == each[0]).all() for each in parameters):
                form, data = capture_distribution(first[address].distribution)
                if len(data) <= _PRIOR_BYTES:
                    priors[address] = form, list(data)
    return priors


def script_of(
    blueprint: Blueprint, choices: SampledVariables, observed: SampledVariables
) -> tuple[FixedChoice, ...]:
    """Returns the blueprint's script, a list of choices that can be drawn without the model.

    The script is empty if the traces differ in their choices or priors, since drawing then needs
    the model.
    """
    book = AddressBook(blueprint.observations, blueprint.choices)
    for address in blueprint.order:
        learned = blueprint.choices[book[address].choice]
        if learned.kinds and not learned.stand_in and address not in blueprint.priors:
            return ()
        if len(choices.forms[address]) > 1:
            return ()
    if not blueprint.order or (follows := _follows(blueprint, choices, observed)) is None:
        return ()
    forms = [choices.forms[address][0] for address in blueprint.order]
    names = unique_names({address: form.name for address, form in zip(blueprint.order, forms)})
    return tuple(
        FixedChoice(
            address,
            form.name,
            names.get(address, address),
            tuple(form.shape),
            str(form.dtype).removeprefix("torch."),
            tuple(before),
        )
        for address, form, before in zip(blueprint.order, forms, follows)
    )


def _follows(
    blueprint: Blueprint, choices: SampledVariables, observed: SampledVariables
) -> list[list[str]] | None:
    """Returns, for each choice, the addresses of the observations since the previous choice.

    The lists are empty unless the network needs them to find a choice's place on an axis. The
    result is None if they differ between traces.
    """
    follows: list[list[str]] = [[] for _ in range(len(blueprint.order) + 1)]
    if any(each.axis is not None and each.stride is None for each in blueprint.choices):
        made = np.sort(np.concatenate([family.order for family in choices.families]))
        for address in (each for own in observed.stems.values() for each in own):
            parts = observed.values([address])
            before = {
                count
                for part in parts
                for count in made.searchsorted(part.order) - part.rows * len(blueprint.order)
            }
            if len(before) > 1:
                return None
            follows[before.pop() if before else -1].append(address)
    return follows[:-1]
