"""Makes posteriors without a likelihood.

The runs are then the network's own draws, and no weight would show its errors. So the network, the
observation and the model are checked in other ways.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import tracestore as ts
from tracestore.inference import v1
from tracestore.inference.network.core import Core
from tracestore.inference.network.network import (
    InferenceNetwork,
    check_training,
    current_core,
)
from tracestore.inference.network.script import require_script, saved_prior, traces_of
from tracestore.inference.results import network_checks
from tracestore.inference.results.checks import Check, effective_size
from tracestore.inference.results.posterior import PosteriorData
from tracestore.inference.sampling import conditioning as facts
from tracestore.inference.sampling import fresh_runs, model_free
from tracestore.inference.sampling.builds import require_same_build
from tracestore.inference.sampling.conditioning import Conditioning, noted
from tracestore.inference.sampling.given import keys_by_address
from tracestore.inference.sampling.predictive import noisy_tags
from tracestore.inference.sampling.proposals import NetworkProposal
from tracestore.inference.sampling.roles import RoleFinder
from tracestore.inference.sampling.runner import Runner
from tracestore.inference.sampling.training_priors import UNCOVERED, TrainingPriors
from tracestore.loading.batch.batch import reweighted_rows
from tracestore.loading.simulating import Simulated
from tracestore.messages import quoted

#: The network is checked on as many fresh simulations as the result has runs, within these limits.
_FEWEST_FRESH_RUNS, _MOST_FRESH_RUNS = 400, 2000
#: That is meaningful only if corrective weights leave at least this effective share of the runs.
_NEARLY_EVEN = 0.9


def draw_plainly(
    runner: Runner,
    network: InferenceNetwork,
    proposal: NetworkProposal | v1.V1Proposal,
    observed: Mapping[str, Any],
    finder: RoleFinder,
    runs: int,
    check: bool,
) -> PosteriorData:
    """Returns runs of the model whose choices are the network's draws, together with their checks.
    If `check` is false, the checks make no more runs than the result has."""
    core, proposal.weighted = proposal.core, False
    followed = set[str]()
    if isinstance(proposal, NetworkProposal):
        followed = set(proposal.followed)
        proposal.require_trained_gaps()
        proposal.require_trained_lengths()
    priors = {}
    if isinstance(core, Core):
        priors = {
            address: saved_prior(core.blueprint, address) for address in core.blueprint.priors
        }
    handler = Conditioning(observed, TrainingPriors(proposal, priors), finder.roles, weighted=False)
    made = runner.run(handler, runs, runner.seed)
    require_same_build(core, made.batch)
    _require_order(made.batch, core.blueprint.order)
    logs, lost_weight = _with_lost_weights(made, network)
    of_observation, _ = network_checks.check_observations(proposal.unusualness(network._record))
    checks = [
        *check_training(network),
        of_observation,
        *check_choices(made.counts, priors),
        lost_weight,
    ]
    if isinstance(proposal, NetworkProposal) and effective_size(logs) > _NEARLY_EVEN * runs:
        fresh = max(min(runs, _MOST_FRESH_RUNS), _FEWEST_FRESH_RUNS if check else 0)
        checks += _check_model(runner, proposal, network, finder, fresh)

    logs = logs.where(_can_observe(made, finder, followed), -math.inf)
    batch = reweighted_rows(made.batch, np.arange(runs), logs.numpy())
    uncontrolled = list(batch.by_address("uncontrolled"))
    unproposed = [*noted(made.counts, facts.FROM_PRIOR), *uncontrolled]
    unproposed += noisy_tags(finder, batch, unproposed)
    return PosteriorData(made._replace(batch=batch), False, checks, unproposed)


def draw_without_model(
    network: InferenceNetwork, observed: Mapping[str, Any], runs: int, seed: int
) -> PosteriorData:
    """Returns traces of the network's draws and the given observations, with their checks."""
    require_script((core := current_core(network, "a posterior without a model")).blueprint)
    given, _ = model_free.as_rows(observed, batched=False)
    values, unusualness = model_free.draw(core.frozen(), given, 1, runs, seed, network._record)
    observations = {
        address: value.expand(runs, *value.shape[1:])
        for address, key in keys_by_address(core, given).items()
        if (value := given[key]) is not None
    }
    batch = traces_of(core.blueprint, {a: each[0] for a, each in values.items()}, observations)
    made = Simulated(batch, Counter({facts.CHOICES: runs * len(values)}), [])
    logs, lost_weight = _with_lost_weights(made, network)
    checks = [
        *check_training(network),
        network_checks.check_observations(unusualness)[0],
        lost_weight,
    ]
    batch = reweighted_rows(batch, np.arange(runs), logs.numpy())
    return PosteriorData(made._replace(batch=batch), False, checks)


def _with_lost_weights(made: Simulated, network: InferenceNetwork) -> tuple[torch.Tensor, Check]:
    """Returns the runs' log weights, corrected where possible for importance weights that training
    capped or ignored. It also returns the check of the weight that remains uncorrected."""
    record, logs = network._record, made.batch.log_importance_weights
    lost = network_checks.lost_weight(network._counts)
    same_prior = not logs[logs.isfinite()].any() and not noted(made.counts, UNCOVERED)
    if lost > network_checks.MOST_LOST_WEIGHT and same_prior and record.weight_model is not None:
        assert isinstance(network.core, Core)
        logs, lost = logs + record.lost_log_weights(network.core, made.batch), 0
    return logs, network_checks.check_lost_weight(lost, correctable=False)


def check_choices(counts: Counter[str], fixed_priors: Mapping[str, Any]) -> list[Check]:
    """Checks that the network was able to propose the choices of some runs, given their handler's
    counts."""
    uncovered = noted(counts, UNCOVERED)
    cause = f"The prior of {quoted(uncovered)} now allows values that it didn't in training"
    advice = "Train on simulations from this prior or a wider one"
    checks = [Check.at_most("priors that have widened", len(uncovered), 0, cause, advice)]

    # A choice with a fixed prior is right whatever the others are, and a result refuses those.
    unproposed = noted(counts, facts.FROM_PRIOR)
    asked = {*noted(counts, facts.ASKED), *noted(counts, facts.SELF_DRAWN)}
    harmless = asked.difference(unproposed) <= fixed_priors.keys()
    cause = f"The network can't propose {quoted(unproposed)}, on which other choices may depend"
    advice = "Make a network that proposes them, or pass control=False if nothing depends on them"
    count = 0 if harmless else len(unproposed)
    return [*checks, Check.at_most("choices from the prior", count, 0, cause, advice)]


def _check_model(
    runner: Runner,
    proposal: NetworkProposal,
    network: InferenceNetwork,
    finder: RoleFinder,
    runs: int,
) -> list[Check]:
    """Checks the network against fresh simulations. Calibration is skipped if the model only names
    some arrays, since its observations are then placeholders."""
    if (fresh := fresh_runs.simulate_afresh(runner, runs)) is None:
        return []
    core, given = proposal.core, proposal.scaled_observations
    checks = fresh_runs.check_stand_ins(core, fresh)
    if finder.is_simulator():
        checks += fresh_runs.check_calibration(core, network._record, fresh, given)
    return checks


def _can_observe(made: Simulated, finder: RoleFinder, followed: set[str]) -> torch.Tensor:
    """Returns False for the runs whose choices keep them from making a given observation.

    One that goes missing by chance rules nothing out, since the network has allowed for that,
    unless the network needs it to keep track of how far the run has come.
    """
    groups, count = made.batch.by_address("observed"), len(made.batch)
    given = [a for a in noted(made.counts, facts.GIVEN) if a in groups and len(groups[a]) < count]
    needed = set(given) - (finder.trials.dependence(given).by_chance - followed) if given else set()
    rows = torch.cat([torch.arange(0), *(groups[address].rows for address in needed)])
    return torch.bincount(rows, minlength=count) == len(needed)


def _require_order(batch: ts.Batch, order: list[str]) -> None:
    """Raises if the model makes its choices in another order than the network's dataset. Each
    choice is proposed given the earlier ones, and no weight would show the mistake."""
    [first] = reweighted_rows(batch, np.arange(1)).traces
    made = [each.address for each in first.variables_controlled if each.address in order]
    if made != order[: len(made)]:
        raise ValueError(
            f"the model makes its choices in the order {made}, and the network's dataset has "
            f"them in the order {order}; the model must keep to that"
        )
