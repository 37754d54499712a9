"""What must hold of stored simulations for sbi to learn the right posterior from them."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from sbi.utils.sbiutils import nle_nre_apt_msg_on_invalid_x, npe_msg_on_invalid_x, within_support

from tracestore.interop.sbi.simulations import Simulations
from tracestore.trace.distributions.equivalents import as_distribution

# How far a stored log weight may stray from the expected one. A proposal may normalize its
# density by sampling, so that the processes that drew from it disagree a little.
_TOLERANCE = 0.5
_ROUNDING, _PROBES = 1e-3, 1000


@dataclass(frozen=True)
class Method:
    """How a trainer is about to learn.

    Attributes:
        learns_posterior: True for NPE and FMPE. NLE and NRE don't care where theta came from.
        from_prior: Whether sbi takes the simulations for draws from the prior.
    """

    name: str
    learns_posterior: bool
    from_prior: bool
    prior: Any
    proposal: Any

    @property
    def tolerates_exclusion(self) -> bool:
        """Whether the posterior stays right when simulations are left out because of their x."""
        return self.learns_posterior and self.from_prior


def check(simulations: Simulations, method: Method, exclude_invalid_x: bool) -> bool:
    """Reads every simulation, and raises or warns as sbi would. Returns whether any is invalid."""
    nans = infinities = valid = 0
    weighted = False
    for (_, x), log_weights in simulations.scan():
        x = x.flatten(1)
        nans += int(x.isnan().any(1).sum())
        infinities += int(x.isinf().any(1).sum())
        valid += int(x.isfinite().all(1).sum())
        weighted |= bool(log_weights.any())
    if weighted and method.proposal is None:
        _check_without_proposal(simulations, method)
    elif weighted:
        _check_proposal(simulations, method)
    if exclude_invalid_x and not valid:
        raise ValueError("no simulation is valid: every x has a NaN or an infinity")
    report = npe_msg_on_invalid_x if method.tolerates_exclusion else nle_nre_apt_msg_on_invalid_x
    report(nans, infinities, exclude_invalid_x, method.name)
    if (failures := len(simulations.dataset.failures)) and not method.tolerates_exclusion:
        warnings.warn(
            f"{failures:,} runs of the model failed and aren't in the dataset. That biases "
            f"{method.name} wherever the chance of failing depends on theta",
            stacklevel=3,
        )
    return valid < len(simulations)


@torch.no_grad()
def _check_proposal(simulations: Simulations, method: Method) -> None:
    """The weights must be log prior minus log proposal of theta, up to a constant."""
    # `save_dataset` scores a posterior's draws before they are cut off at the prior's support.
    proposal = as_distribution(method.proposal)
    device, extremes = method.prior.sample().device, torch.empty(0, dtype=torch.float64)
    for (theta, _), log_weights in simulations.scan():
        log_prior, log_proposal = (
            each.log_prob(theta.to(device)).reshape(len(theta), -1).sum(1).cpu()
            for each in (method.prior, proposal)
        )
        impossible = log_prior.isneginf() & log_weights.isneginf()
        gaps = torch.cat([extremes, (log_weights - log_prior + log_proposal)[~impossible]])
        extremes = torch.stack(gaps.aminmax()) if len(gaps) else gaps
    is_constant = bool((extremes.diff() <= _TOLERANCE).any())
    if not is_constant and not ((extremes <= _ROUNDING).all() and _leaves(method.prior, proposal)):
        raise ValueError(
            "the dataset's log_importance_weights aren't those of theta drawn from this proposal: "
            "it holds several rounds, came from another proposal or prior, or had other choices "
            "than theta drawn from a proposal. Pass one round at a time, each with its own "
            "proposal, as from dataset.filter(where={'round': lambda r: r == 2})"
        )


def _leaves(prior: Any, proposal: Any) -> bool:
    """`save_dataset` draws again where a proposal falls outside the prior, and lowers the weight
    by a random amount to make up for that."""
    return not within_support(prior, proposal.sample((_PROBES,))).all()


def _check_without_proposal(simulations: Simulations, method: Method) -> None:
    found = (
        "the dataset has non-zero log_importance_weights, so it was drawn from a proposal or "
        "with prior inflation"
    )
    if method.learns_posterior:
        raise ValueError(
            f"{found}, and {method.name} would learn the posterior under that distribution and not "
            "under the prior. Give NPE the distribution that theta came from as proposal=, "
            "or use NLE or NRE"
        )
    if others := simulations.other_choices():
        raise ValueError(
            f"{found}. If that changed {others[0]!r}, which is no part of theta, {method.name} "
            "would learn another likelihood. Add it to theta=, or pass the distribution that "
            "theta came from as proposal=, which the weights are then checked against"
        )
