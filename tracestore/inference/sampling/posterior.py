"""`posterior`, which runs a model with its observations given, and checks the result."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from tracestore.arguments import timeout_seconds, whole_number
from tracestore.inference import v1
from tracestore.inference.network.network import InferenceNetwork
from tracestore.inference.results.posterior import Posterior, PosteriorData, require_reliable
from tracestore.inference.sampling.builds import rebuilding_hint, require_same_choices
from tracestore.inference.sampling.conditioning import Conditioning, ObservationRoles
from tracestore.inference.sampling.plain import draw_plainly, draw_without_model
from tracestore.inference.sampling.predictive import Predictor
from tracestore.inference.sampling.proposals import NetworkProposal
from tracestore.inference.sampling.roles import RoleFinder
from tracestore.inference.sampling.runner import Runner
from tracestore.inference.sampling.trials import Trials
from tracestore.inference.sampling.weighted import ImportanceSampler
from tracestore.loading.batch.batch import reweighted_rows
from tracestore.loading.simulating import Simulated
from tracestore.messages import quoted
from tracestore.simulate.randomness.seeding import fresh_seed
from tracestore.simulate.values.handlers import Handler
from tracestore.simulate.values.proposals import handler_for

#: Fewer runs than this can't fail a check, so this many are made, and the first few returned.
_FEWEST_CHECKED = 40


def posterior(
    model: Any,
    network: InferenceNetwork | Handler | Mapping[str, Any] | None,
    observed: Mapping[str, Any],
    num_traces: int = 1000,
    *,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    workers: int = 1,
    vectorize: int | None = None,
    refine: int | None = None,
    check: bool = True,
    max_failures: int = 0,
    timeout: float | None = None,
    max_length: int | None = None,
) -> Posterior:
    """Returns `num_traces` weighted runs of a model, with its observations given.

    The result is checked. If it is weak, with a low effective sample size or a failed check, it is
    *refined*: a proposal is fitted to this observation, and fresh runs are made with it. If the
    model has no likelihood, the runs are the network's draws, and nothing can be refined.

    Args:
        model: A function that calls `sample` and `observe`, a Pyro model, a pyprob.Model or a
            ppx.Simulator. With None, the runs are the draws of `network.sample`.
        network: Proposes the choices. It may also be anything that `save_dataset` takes as a
            `proposal`, or None for the prior.
        observed: The value of each observation, by address or name, or None if it is missing.
        num_traces: The number of runs in the result.
        args, kwargs: The arguments of the model.
        seed: Decides the result, whatever the number of workers.
        workers: The number of processes that run the model.
        vectorize: If given, each call `model(n, *args, **kwargs)` makes this many runs, and the
            network proposes for all of them at once.
        refine: The most further runs to spend on refining. With a positive number the result is
            always refined, and with 0 never. By default only a weak result is refined, with up to
            100 times `num_traces` runs.
        check: If false, a result that fails its checks is returned too.
        max_failures: How many runs may fail. A failed run has a weight of zero.
        timeout: The seconds after which a run is killed, and counts as failed.
        max_length: The most choices that a run may make. A longer run counts as failed.

    Returns:
        A `Posterior`, which has the runs, their weights and methods such as `mean` and `summary`.

    Raises:
        UnreliableError: If the result fails a check. The error's `result` is the posterior.
        ValueError: If `observed` doesn't fit the model or the network, or if no run can have led to
            the observations.

    Example:
        >>> import tracestore as ts
        >>> from torch.distributions import Normal
        >>> def model():
        ...     ts.observe("y", Normal(ts.sample("x", Normal(0.0, 1.0)), 1.0))
        >>> from tracestore.inference import posterior
        >>> result = posterior(model, None, {"y": 2.0}, 2000, seed=0)
        >>> abs(result.mean("x").item() - 1.0) < 0.1  # The exact mean is 1.
        True
    """
    if not isinstance(observed, Mapping):
        raise TypeError("observed must be a dict of values by name, such as {'y': 1.5}")
    wanted, least = whole_number("num_traces", num_traces), _FEWEST_CHECKED if check else 0
    runs = max(wanted, least)
    seed = fresh_seed() if seed is None else whole_number("seed", seed, minimum=0)
    refine = None if refine is None else whole_number("refine", refine, minimum=0)
    limits = whole_number("max_failures", max_failures, minimum=0), timeout_seconds(timeout)
    if model is None:
        if not isinstance(network, InferenceNetwork) or refine:
            raise ValueError("without a model there must be a network, and nothing can be refined")
        return _result(draw_without_model(network, observed, runs, seed), None, wanted, seed, check)
    runner = Runner(model, args, kwargs or {}, seed, workers, vectorize, *limits, max_length)
    with closing(runner):
        outcome, finder = _infer(runner, network, observed, runs, refine, least)
    return _result(outcome, finder, wanted, seed, check)


def _infer(
    runner: Runner,
    network: Any,
    observed: Mapping[str, Any],
    runs: int,
    refine: int | None,
    least: int,
) -> tuple[PosteriorData, RoleFinder]:
    """Makes weighted runs if the model has a likelihood, and otherwise the network's draws."""
    proposal = _proposal_for(network, observed)

    # Two runs from the prior usually show which observations have a likelihood, and which are
    # inputs or computed values. Finding that out later would mean making all the runs again.
    finder = RoleFinder(Trials(runner, observed, proposal))
    if pilot := runner.explore(Conditioning(observed, Handler(), ObservationRoles()), min(runs, 2)):
        finder.update(pilot.counts)
    while not finder.unscored:
        first = runner.run(Conditioning(observed, proposal, finder.roles), runs, runner.seed)
        if not finder.update(first.counts) and not finder.unscored:
            _require_known(first, proposal)
            sampler = ImportanceSampler(runner, observed, proposal, finder.roles)
            return sampler.complete(first, refine, least), finder

    lacking = f"{quoted(finder.unscored)} is observed without a distribution"
    if not isinstance(network, InferenceNetwork):
        raise ValueError(
            f"{lacking}, so the runs can't be weighted. Pass a trained network, whose draws need "
            "no weights; or if it is an input that no choice affects, record it with covariate()"
        )
    if refine:
        raise ValueError(f"refining needs a likelihood, and {lacking}")
    assert isinstance(proposal, NetworkProposal | v1.V1Proposal)
    outcome = draw_plainly(runner, network, proposal, observed, finder, runs, check=least > 0)
    _require_known(outcome.runs, proposal)
    return outcome, finder


def _proposal_for(network: Any, observed: Mapping[str, Any]) -> Handler:
    if isinstance(network, InferenceNetwork):
        return network.proposal(observed)
    if not isinstance(network, Handler | Mapping | None):
        raise TypeError(
            "network must be an InferenceNetwork, a dict of distributions by address or None, "
            f"not a {type(network).__name__}"
        )
    return handler_for(False, network)


def _require_known(made: Simulated, proposal: Handler) -> None:
    """Raises if a proposal has nothing to do with the model."""
    if isinstance(proposal, NetworkProposal | v1.V1Proposal):
        require_same_choices(proposal.core, made.batch)
    if isinstance(proposal, NetworkProposal | v1.V1Proposal) and not made.counts["known"]:
        raise ValueError(
            "the network proposed none of the model's choices, so it seems to be from another "
            f"model: it knows addresses such as {proposal.core.known_addresses()[:4]}, and the "
            f"model has {list(made.batch.by_address())[:4]}. Their supports and shapes must "
            f"agree too.{rebuilding_hint(proposal.core)}"
        )
    for doubt in proposal.doubts(made.counts):
        warnings.warn(doubt, stacklevel=4)


def _result(
    outcome: PosteriorData, finder: RoleFinder | None, wanted: int, seed: int, check: bool
) -> Posterior:
    result = Posterior(outcome, Predictor(finder), seed, check)
    require_reliable(result, result.checks)
    if wanted == len(result):
        return result
    logs = result.log_weights[:wanted].numpy()
    runs = outcome.runs._replace(batch=reweighted_rows(outcome.runs.batch, np.arange(wanted), logs))
    return Posterior(outcome._replace(runs=runs), Predictor(finder), seed, check)
