"""Stands in for the model when a network is used without one.

That is possible if every run makes the same choices in the same order, with fixed priors. The list
of those choices is the network's *script*.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.inference.network.addresses import AddressBook
from tracestore.inference.network.blueprint import Blueprint, FixedChoice
from tracestore.loading.batch.stacked import Stacked, batch_from
from tracestore.trace.distributions.codecs import restore_distribution


def saved_prior(blueprint: Blueprint, address: str) -> Any | None:
    """Returns the prior that a choice has in every trace, if there is one."""
    if address not in blueprint.priors:
        return None
    form, data = blueprint.priors[address]
    return restore_distribution(form, np.array([data], np.uint8), None)


def dtype_of(choice: FixedChoice) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, choice.dtype)
    return dtype


def proposed_choices(blueprint: Blueprint) -> list[FixedChoice]:
    """Returns the choices of the script that the network draws."""
    book = AddressBook(blueprint.observations, blueprint.choices)
    return [each for each in blueprint.script if blueprint.choices[book[each.address].choice].kinds]


def require_script(blueprint: Blueprint) -> None:
    """Raises a ValueError if a network needs its model in order to draw."""
    if not blueprint.script:
        raise ValueError(
            "the network's traces differ in which choices they make, or a prior depends on an "
            "earlier value, so only the model can say what comes next. Pass the model to posterior "
            "or calibration, and give log_prob a Batch of its traces"
        )


def traces_of(
    blueprint: Blueprint, choices: Mapping[str, Tensor], observations: Mapping[str, Tensor]
) -> ts.Batch:
    """Returns a batch of traces that follow the script. The choices and observations are given by
    address, with one row for each trace."""
    names = {address: name for name, address in blueprint.names.items()}
    waiting = {a: Stacked(a, names.get(a), "observed", v) for a, v in observations.items()}
    variables = []
    for each in blueprint.script:
        variables += [waiting.pop(address) for address in each.follows if address in waiting]
        if (values := choices.get(each.address)) is not None:
            prior = saved_prior(blueprint, each.address)
            variables.append(Stacked(each.address, each.name, "controlled", values, prior))
    variables += waiting.values()
    return batch_from(variables, len(variables[0].values))
