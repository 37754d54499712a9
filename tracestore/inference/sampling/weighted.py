"""Importance sampling: runs with proposed choices and given observations, and their weights.

    weight = prior(choices) * likelihood(observed | choices) / proposal(choices | observed)

If the result is weak, a proposal is fitted to this observation. The final runs then come from a
mixture of that one and the first, so that no mode of the first is lost.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tracestore as ts
from tracestore.inference import v1
from tracestore.inference.network.choices import log_priors
from tracestore.inference.network.core import Core
from tracestore.inference.refining.mixture import RunMixture
from tracestore.inference.refining.proposal import FittedProposal
from tracestore.inference.refining.rounds import Refiner, Unrefined
from tracestore.inference.results.checks import Check, check_weights, effective_size
from tracestore.inference.results.posterior import PosteriorData
from tracestore.inference.sampling import conditioning as facts
from tracestore.inference.sampling import fresh_runs
from tracestore.inference.sampling.conditioning import Conditioning, ObservationRoles, noted
from tracestore.inference.sampling.proposals import DEFENSIVE_SHARE, NetworkProposal
from tracestore.inference.sampling.rare_events import find_rare_events
from tracestore.inference.sampling.runner import Runner
from tracestore.loading.batch.batch import joined, reweighted_rows
from tracestore.loading.simulating import Simulated
from tracestore.simulate.values.densities import log_density, row_sums
from tracestore.simulate.values.handlers import Handler
from tracestore.simulate.values.proposals import Proposals

#: A result is weak if its effective size is less than this share of its runs.
_WEAK_SHARE = 0.3
#: For runs of few elements, refining is quick and nearly always helps, so the share is higher.
_FEW_ELEMENTS, _WEAK_SHARE_OF_FEW = 30, 0.75
#: Refining may make this many times the runs of a result that fails its checks.
_BUDGET = 100
#: A result that is only weak gets a smaller multiple, and only if that is enough runs to help.
_OPTIONAL_BUDGET, _LEAST_BUDGET = 10, 3000
#: This share of the final runs comes from the unrefined proposal.
_UNREFINED_SHARE = 0.08
#: A network's coverage is checked on at most this many fresh simulations.
_FRESH_RUNS = 100
#: A dict of distributions may overlook at most this share of the posterior's mass.
_MOST_MISSED = 0.03
#: Refining has lost a mode if one of the first runs had this share of the final runs' total weight,
#: and would have it among them too.
_HEAVY_SHARE = 0.2
#: The first fit should have this many runs whose weight isn't zero.
_FEWEST_POSSIBLE = 12


class ImportanceSampler:
    """Checks and improves the runs that a proposal gave."""

    def __init__(
        self,
        runner: Runner,
        observed: Mapping[str, Any],
        proposal: Handler,
        roles: ObservationRoles,
    ) -> None:
        self._runner, self._observed, self._proposal = runner, observed, proposal
        self._roles, self._addresses, self._self_drawn = roles, set[str](), set[str]()

    def complete(self, first: Simulated, refine: int | None, least_fresh: int) -> PosteriorData:
        """Returns the first runs if they are good enough, and otherwise runs after refining.

        Args:
            least_fresh: The checks make at least this many further runs.
        """
        outcome = self._refined_if_weak(first, refine, least_fresh)
        logs = outcome.runs.batch.log_importance_weights
        return self._with_rare_events(outcome, refine) if _passes(logs, outcome.checks) else outcome

    def _with_rare_events(self, outcome: PosteriorData, refine: int | None) -> PosteriorData:
        """Refines a result that overlooks rare events, and checks that it then has them."""
        made = outcome.runs
        found = find_rare_events(made.batch, self._runner, self._conditioned)
        budget = _BUDGET * len(made.batch) if refine is None else refine
        if found is not None and budget:
            start = made._replace(batch=_equally_weighted([made.batch, found.runs]))
            if (refined := self._refined(made, start, budget)) is not None:
                made = refined
                found = find_rare_events(made.batch, self._runner, self._conditioned, effort=4)
        checks = [*outcome.checks, found.check()] if found else outcome.checks
        return outcome._replace(runs=made, checks=checks)

    def _refined_if_weak(
        self, first: Simulated, refine: int | None, least_fresh: int
    ) -> PosteriorData:
        logs, runs = first.batch.log_importance_weights, len(first.batch)
        misfits = sum(first.counts[facts.MISFIT + why] for why in noted(first.counts, facts.MISFIT))
        if logs.isnan().any() or (misfits >= runs and not effective_size(logs)):
            return PosteriorData(first, True, [])
        coverage = self._check_coverage(first.batch, least_fresh) if effective_size(logs) else []
        overlooks = not all(each.passed for each in coverage)
        passes = _passes(logs, coverage)
        budget = _budget(first.batch, passes) if refine is None else refine
        if not budget:
            return PosteriorData(first, True, coverage)
        if (refined := self._refined(first, *self._start(first, budget, overlooks))) is None:
            return PosteriorData(first, True, coverage)
        if refine is None and passes and _is_no_better(refined.batch, first.batch):
            return PosteriorData(first, True, coverage)
        return PosteriorData(refined, True, [] if overlooks else coverage)

    def _check_coverage(self, first: ts.Batch, least: int) -> list[Check]:
        """Looks for mass where the proposal hardly goes."""
        if isinstance(self._proposal, Proposals):
            made = self._runner.explore(
                self._conditioned(Handler()), max(len(first) // 2, least, 1)
            )
            return [] if made is None else [self._check_missed_mass(first, made.batch)]
        core = getattr(self._proposal, "core", None)
        if not isinstance(core, Core) or self._roles.computed:
            return []
        runs = max(min(len(first) // 5, _FRESH_RUNS), least)
        fresh = fresh_runs.simulate_afresh(self._runner, runs)
        return [] if fresh is None else fresh_runs.check_coverage(core, fresh)

    def _check_missed_mass(self, first: ts.Batch, from_prior: ts.Batch) -> Check:
        is_missed = self._log_ratio(from_prior) < math.log(2 * DEFENSIVE_SHARE)
        missed = from_prior.log_importance_weights.where(is_missed, -math.inf)
        odds = (missed - math.log(len(missed))).logsumexp(0)
        odds -= (first.log_importance_weights - math.log(len(first))).logsumexp(0)
        cause = (
            "Runs from the prior find that share of the posterior where the proposal hardly goes"
        )
        advice = "Allow refining, or pass a wider proposal"
        return Check.at_most(
            "share of overlooked mass", odds.sigmoid(), _MOST_MISSED, cause, advice
        )

    def _start(self, first: Simulated, budget: int, from_prior: bool) -> tuple[Simulated, int]:
        """Returns the runs for the first fit, and what is left of the budget. If too few runs have
        any weight, it spends some of the budget on more.

        With `from_prior`, the fit starts from the prior, which overlooks nothing.
        """
        parts, runs, spent = [] if from_prior else [first], len(first.batch), 0
        proposal = Handler() if from_prior else self._proposal
        while (possible := _possible(parts)) < _FEWEST_POSSIBLE and spent < budget / 2:
            if not possible and spent >= max(_OPTIONAL_BUDGET * runs, budget / 5):
                break
            spent += (count := max(min(runs, budget // 2), 1))
            if (made := self._runner.explore(self._conditioned(proposal), count)) is None:
                break
            parts.append(made)
        return _together(parts or [first]), budget - spent

    def _refined(self, first: Simulated, start: Simulated, budget: int) -> Simulated | None:
        """Fits a proposal to the observation, beginning with the runs of `start`. Returns as many
        runs from it as `first` has, or None if there is no fit, or it has lost what `first` found.
        """
        runs = len(first.batch)
        self._note_addresses(start.counts)
        refiner = Refiner(self._draw, self._addresses)
        mixture = refiner.refine(start.batch, Unrefined(first.batch, self._log_ratio), budget)
        if mixture is None:
            return None

        unrefined = int(_UNREFINED_SHARE * runs)
        parts = [self._runner.run(self._conditioned(FittedProposal(mixture)), runs - unrefined)]
        if unrefined:
            parts.append(self._runner.run(self._conditioned(self._proposal), unrefined))
        batch = (made := _together(parts)).batch
        # Each run's weight is shared out among the proposals by their densities. The shares sum to
        # one, so the result is unbiased even where the unrefined density is only approximate.
        tries = [len(part.batch) + len(part.failures) for part in parts]
        shares = torch.tensor([*tries, 0][:2], dtype=torch.float64) / sum(tries)

        def final_log_weights(batch: ts.Batch, fitted_runs: int) -> Tensor:
            """Reweights runs of which the first few are from the fit, and the rest unrefined."""
            ratios = torch.stack([refiner.log_ratio(mixture, batch), self._log_ratio(batch)])
            logs = batch.log_importance_weights - (ratios + shares.log()[:, None]).logsumexp(0)
            logs[fitted_runs:] += ratios[1, fitted_runs:]
            return logs

        logs = final_log_weights(batch, runs - unrefined)
        least = logs.logsumexp(0) + math.log(_HEAVY_SHARE)
        if len(heavy := np.flatnonzero((old := first.batch.log_importance_weights) > least)):
            witnesses = reweighted_rows(first.batch, heavy, old[heavy].numpy())
            if (final_log_weights(witnesses, 0) > least).any():
                return None
        return made._replace(batch=reweighted_rows(batch, np.arange(runs), logs.numpy()))

    def _draw(self, mixture: RunMixture, runs: int) -> ts.Batch | None:
        made = self._runner.explore(self._conditioned(FittedProposal(mixture)), runs)
        if made is None:
            return None
        self._note_addresses(made.counts)
        return made.batch

    def _note_addresses(self, counts: Counter[str]) -> None:
        """Notes which choices a fit may draw. A later round may take a branch with new ones."""
        self._self_drawn.update(noted(counts, facts.SELF_DRAWN))
        self._addresses.update(noted(counts, facts.ASKED))
        self._addresses -= self._self_drawn

    def _conditioned(self, proposal: Handler) -> Conditioning:
        return Conditioning(self._observed, proposal, self._roles)

    @torch.no_grad()
    def _log_ratio(self, batch: ts.Batch) -> Tensor:
        """Returns the approximate log of the unrefined proposal's density over the prior's."""
        ratios = torch.zeros(len(batch), dtype=torch.float64)
        # A network can score only runs that hold the observations which it was given.
        as_given = not self._roles.computed and all(v is not None for v in self._observed.values())
        if isinstance(self._proposal, Proposals):
            ratios = _mapping_log_ratio(self._proposal, batch)
        elif isinstance(self._proposal, NetworkProposal | v1.V1Proposal) and as_given:
            ratios = _log_densities(self._proposal.core, batch) - log_priors(batch)
        ratios = ratios.nan_to_num(0.0, 0.0, -math.inf)
        return ratios.logaddexp(ratios.new_tensor(DEFENSIVE_SHARE).log())


def _log_densities(core: Core | v1.V1Core, batch: ts.Batch) -> Tensor:
    parts = np.array_split(np.arange(len(batch)), -(-len(batch) // (4 * core.batch_size)))
    return torch.cat([core(reweighted_rows(batch, part))[0] for part in parts]).double()


def _mapping_log_ratio(proposals: Proposals, batch: ts.Batch) -> Tensor:
    """Returns the log of the user's distributions' density over the prior's, for each run."""
    ratios, groups = torch.zeros(len(batch), dtype=torch.float64), batch.by_address()
    for address in groups.keys() & proposals.proposed.keys():
        for part in groups[address].parts:
            with suppress(ts.UnknownFamilyError, ts.NotStackableError):
                both = proposals.proposed[address], part.distribution
                own, prior = (row_sums(log_density(each, part.values)) for each in both)
                ratios.index_add_(0, part.rows, (own - prior).double())
    return ratios


def _passes(log_weights: Tensor, other_checks: list[Check]) -> bool:
    if not effective_size(log_weights):
        return False
    return all(each.passed for each in (*other_checks, *check_weights(log_weights, True)))


def _together(parts: list[Simulated]) -> Simulated:
    counts = sum((part.counts for part in parts), Counter[str]())
    failures = [failure for part in parts for failure in part.failures]
    return Simulated(joined([part.batch for part in parts]), counts, failures)


def _equally_weighted(batches: list[ts.Batch]) -> ts.Batch:
    """Joins some batches, and gives each the same total weight as the first."""
    total = batches[0].log_importance_weights.logsumexp(0)
    logs = torch.cat([each.log_importance_weights.log_softmax(0) for each in batches]) + total
    return reweighted_rows(joined(batches), np.arange(len(logs)), logs.numpy())


def _possible(parts: list[Simulated]) -> int:
    return sum(int(part.batch.log_importance_weights.isfinite().sum()) for part in parts)


def _budget(batch: ts.Batch, passes: bool) -> int:
    """Returns how many runs refining may make by default."""
    if not passes:
        return _BUDGET * len(batch)
    few = len(batch.packed().values) <= _FEW_ELEMENTS * len(batch)
    share = effective_size(batch.log_importance_weights) / len(batch)
    is_weak = share < (_WEAK_SHARE_OF_FEW if few else _WEAK_SHARE)
    budget = _OPTIONAL_BUDGET * len(batch)
    return budget if is_weak and budget >= _LEAST_BUDGET else 0


def _is_no_better(refined: ts.Batch, first: ts.Batch) -> bool:
    """Returns whether refined runs are worth fewer draws, without having found more of the mass."""
    new, old = refined.log_importance_weights, first.log_importance_weights
    found_more = new.logsumexp(0) - old.logsumexp(0) > 4 / math.sqrt(effective_size(old))
    return effective_size(new) < effective_size(old) and not found_more
