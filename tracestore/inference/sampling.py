"""Importance sampling: run the model with proposed choices and given observations.

    weight = prior(choices) * likelihood(observed | choices) / proposal(choices | observed)

The weights make up for whatever the network hasn't learned, so its errors cost time, not accuracy.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

import tracestore as ts
from tracestore.arguments import whole_number
from tracestore.inference.conditioning import MISFIT, NO_LIKELIHOOD, Conditioning
from tracestore.inference.network import InferenceNetwork, training_counts
from tracestore.inference.result import Posterior
from tracestore.loading.batch.batch import unweighted_rows
from tracestore.loading.simulating import simulate_batch
from tracestore.simulate.seeding import fresh_seed
from tracestore.simulate.simulator import Simulator

#: An effective sample size below this is too small to trust, unless it is a good share of the runs.
_LOW_ESS, _GOOD_SHARE = 50, 0.5
#: The share of unweighted draws that may be off before a warning is given.
_NOTICEABLE = 0.02


def posterior(
    model: Any,
    network: InferenceNetwork | None,
    observed: Mapping[str, Any],
    num_traces: int = 1000,
    *,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    workers: int = 1,
    vectorize: int | None = None,
) -> Posterior:
    """Runs a model `num_traces` times with the observations given, and returns weighted traces.

    If an observation has no distribution, there are no weights. The traces are then draws from the
    network, and only as good as it is.

    Args:
        model: A function that calls `sample` and `observe`, a Pyro model or a pyprob.Model.
        network: Proposes the choices. With None they come from the prior.
        observed: The value of each observation, by address or name.
        seed: Decides the result, whatever the number of workers.
        vectorize: As for `save_dataset`. The network is then called once for each statement.
    """
    if not isinstance(network, InferenceNetwork | None):
        raise TypeError(f"network must be an InferenceNetwork or None: {type(network).__name__}")
    if not isinstance(observed, Mapping):
        raise TypeError("observed must be a dict of values by name, such as {'y': 1.5}")
    num_traces = whole_number("num_traces", num_traces)
    seed = fresh_seed() if seed is None else whole_number("seed", seed, minimum=0)
    proposal = None if network is None else network.proposal(observed)

    def run(count: int, weighted: bool) -> tuple[ts.Batch, Counter[str]]:
        simulator = Simulator(model, args, kwargs or {}, Conditioning(observed, proposal, weighted))
        return simulate_batch(simulator, count, seed, workers if count > 2 else 1, vectorize)

    # Two runs usually show whether there is a likelihood, and save making them all twice.
    for count in dict.fromkeys([min(2, num_traces), num_traces]):
        batch, counts = run(count, True)
        if not (weighted := NO_LIKELIHOOD not in counts):
            if network is None:
                raise ValueError(
                    "the model has an observation without a distribution, so its runs can't be "
                    "weighted; train a network, whose draws need no weights"
                )
            batch, counts = run(num_traces, False)
            break
    choices = counts["proposed"] + counts["prior"]
    if network is not None and not counts["known"]:
        raise ValueError(_another_model(batch, network))
    if network is not None and not weighted:
        _check_order(batch, network.core.blueprint.order)
    misfits = [why.removeprefix(MISFIT) for why, _ in counts.most_common() if MISFIT in why]
    result = Posterior(
        batch, weighted, counts["prior"] / choices if choices else 1.0, seed, misfits
    )
    for doubt in _doubts(result, network, counts["impossible"]):
        warnings.warn(doubt, stacklevel=2)
    return result


def _another_model(batch: ts.Batch, network: InferenceNetwork) -> str:
    made, known = list(batch.by_address())[:4], list(network.core.addresses)[:4]
    return (
        "the network proposed none of the model's choices, so it seems to be from another model: "
        f"it knows addresses such as {known}, and the model has {made}. Their supports and shapes "
        "must agree too"
    )


def _check_order(batch: ts.Batch, order: list[str]) -> None:
    """Each choice is proposed given the earlier ones, and no weight would show a mistake."""
    [first] = unweighted_rows(batch, np.arange(1)).traces
    made = [each.address for each in first.variables_controlled if each.address in order]
    if made != order[: len(made)]:
        raise ValueError(
            f"the model makes its choices in the order {made}, and the network's dataset has "
            f"them in the order {order}; the model must keep to that"
        )


def _doubts(result: Posterior, network: InferenceNetwork | None, impossible: int) -> list[str]:
    doubts, runs = [], len(result)
    if result.weighted and result.ess < min(_LOW_ESS, _GOOD_SHARE * runs):
        doubts.append(
            f"the effective sample size is {result.ess:.1f} of {runs:,} runs, too small to trust "
            "the result; ask for more runs, or train a network for longer"
        )
    if not result.weighted and network is not None:
        counts = training_counts(network)
        if result.fallback_rate:
            doubts.append(
                f"{result.fallback_rate:.0%} of the choices came from the prior, and without a "
                "likelihood nothing corrects them or what depends on them"
            )
        if impossible > _NOTICEABLE * runs:
            doubts.append(
                f"the model's priors ruled out {impossible:,} of the network's draws, which were "
                "replaced by draws of the prior, and without a likelihood nothing corrects that"
            )
        if counts["capped"] > _NOTICEABLE * counts["traces"]:
            done = "capped" if network.weighted else "ignored"
            doubts.append(
                f"training {done} {counts['capped'] / counts['traces']:.0%} of the dataset's "
                "importance weight, so the draws lean towards the proposal that it was simulated "
                "from, and without a likelihood nothing corrects that"
            )
    return doubts
