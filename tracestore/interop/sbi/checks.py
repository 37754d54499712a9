"""Checks that sbi would learn the right posterior from some stored simulations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from sbi.utils.sbiutils import nle_nre_apt_msg_on_invalid_x, npe_msg_on_invalid_x, within_support

from tracestore.interop.sbi.priors import fits_stored_prior, stored_log_prior
from tracestore.interop.sbi.simulations import Simulations
from tracestore.simulate.values.densities import log_density
from tracestore.trace.distributions.equivalents import as_distribution

# How far a stored log weight may stray from the expected one. A proposal may normalize its
# density by sampling, so that the processes that drew from it disagree a little.
_TOLERANCE = 0.5
_ROUNDING, _PROBES = 1e-3, 1000


@dataclass(frozen=True)
class Method:
    """Describes how a trainer is about to learn.

    Attributes:
        name: The name of the trainer's class.
        learns_posterior: True for NPE, FMPE and NPSE. NLE and NRE learn a likelihood or a ratio,
            for which it doesn't matter where theta came from.
        from_prior: Whether sbi takes the simulations for draws from the prior.
        accepts_nan: Whether the embedding of x takes NaN as padding, such as for missing trials.
        prior: The trainer's prior, or None if it was made without one.
        proposal: The distribution that the user says theta came from, or None.
    """

    name: str
    learns_posterior: bool
    from_prior: bool
    accepts_nan: bool
    prior: Any
    proposal: Any

    @property
    def tolerates_exclusion(self) -> bool:
        """Returns whether the posterior stays right if simulations with invalid x are left out."""
        return self.learns_posterior and self.from_prior


def check(simulations: Simulations, method: Method, exclude_invalid_x: bool) -> bool:
    """Checks every simulation, and raises or warns as sbi would.

    Returns whether any x has a NaN or an infinity.
    """
    nans = infinities = valid = 0
    distinct: set[float] = set()
    for (_, x), log_weights in simulations.scan():
        x = x.flatten(1)
        nans += int(x.isnan().any(1).sum())
        infinities += int(x.isinf().any(1).sum())
        valid += int(x.isfinite().all(1).sum())
        distinct.update(map(float, log_weights.aminmax()))
    # A factor that is the same in every run changes nothing.
    weighted = distinct != {0} and (len(distinct) > 1 or not simulations.factors())
    if weighted and method.proposal is None:
        _check_without_proposal(simulations, method)
    elif weighted:
        _check_proposal(simulations, method)
    # Otherwise the weights have already been checked against theta.
    if not weighted or method.proposal is None:
        _check_prior(simulations, method, weighted)
    if exclude_invalid_x and not valid:
        advice = "; pass exclude_invalid_x=False if NaN is padding" if method.accepts_nan else ""
        raise ValueError(f"no simulation is valid: every x has a NaN or an infinity{advice}")
    keeps_padding = method.accepts_nan and not (infinities or exclude_invalid_x)
    if method.tolerates_exclusion or keeps_padding:
        npe_msg_on_invalid_x(nans, infinities, exclude_invalid_x, method.name, method.accepts_nan)
    else:
        nle_nre_apt_msg_on_invalid_x(nans, infinities, exclude_invalid_x, method.name)
    failures = len(simulations.dataset.failures)
    if failures and not (method.tolerates_exclusion or exclude_invalid_x):
        raise ValueError(
            f"{failures:,} runs of the model failed and aren't in the dataset. That biases "
            f"{method.name} wherever the chance of failing depends on theta, as leaving out an "
            "invalid x does. Use NPE on draws from the prior, or pass exclude_invalid_x=True if "
            "the failures have nothing to do with theta"
        )
    return valid < len(simulations)


def _check_prior(simulations: Simulations, method: Method, weighted: bool) -> None:
    """Raises unless theta was stored with the trainer's prior, or else with the proposal."""
    if method.prior is None or fits_stored_prior(simulations, method.prior, weighted):
        return
    if not method.from_prior and fits_stored_prior(simulations, method.proposal, weighted):
        return
    stored = simulations.dataset[0].variable
    families = ", ".join(f"{key!r} from {stored(key).family}" for key in simulations.theta)
    raise ValueError(
        f"the trainer's prior isn't the one that theta was stored with ({families}): their "
        f"densities or supports differ. Make the {method.name} with the stored prior, and name "
        "theta's addresses in that prior's order. To infer under another prior, pass the stored "
        "one as proposal="
    )


@torch.no_grad()
def _check_proposal(simulations: Simulations, method: Method) -> None:
    """Raises unless the log weights are log prior minus log proposal of theta, up to a constant."""
    # `save_dataset` scores a posterior's draws before they are cut off at the prior's support.
    proposal = as_distribution(method.proposal)
    device = method.prior.sample().device
    # These are the smallest and largest errors, under the trainer's prior and the stored one.
    extremes = [torch.empty(0, dtype=torch.float64)] * 2
    for batch in simulations.dataset._source.scan():
        theta, log_weights = simulations.pairs(batch)[0], batch.log_importance_weights
        log_prior, log_proposal = (
            log_density(each, theta.to(device)).reshape(len(theta), -1).sum(1).cpu()
            for each in (method.prior, proposal)
        )
        for number, own in enumerate([log_prior, stored_log_prior(simulations, batch)]):
            impossible = own.isneginf() & log_weights.isneginf()
            gaps = torch.cat([extremes[number], (log_weights - own + log_proposal)[~impossible]])
            extremes[number] = torch.stack(gaps.aminmax()) if len(gaps) else gaps
    is_constant = any((each.diff() <= _TOLERANCE).any() for each in extremes)
    is_lowered = any((each <= _ROUNDING).all() for each in extremes) and not simulations.factors()
    if not is_constant and not (is_lowered and _draws_outside_prior(method.prior, proposal)):
        raise ValueError(
            "the dataset's log_importance_weights aren't those of theta drawn from this proposal: "
            "it holds several rounds, came from another proposal or prior, has a factor, or had "
            "other choices than theta drawn from a proposal. Pass one round at a time, each with "
            "its own proposal, as from dataset.filter(where={'round': lambda r: r == 2})"
        )


def _draws_outside_prior(prior: Any, proposal: Any) -> bool:
    """Returns whether a proposal ever draws outside the prior's support.

    `save_dataset` then draws again, and lowers the weight by a random amount to make up for it.
    """
    return not within_support(prior, proposal.sample((_PROBES,))).all()


def _check_without_proposal(simulations: Simulations, method: Method) -> None:
    """Raises if the trainer would learn the wrong thing by ignoring the dataset's weights."""
    if factors := simulations.factors():
        raise ValueError(
            f"the dataset's log_importance_weights hold the model's factor {factors[0]!r}, and "
            f"{method.name} would ignore it. If it depends on theta alone, make it part of the "
            "trainer's prior and pass the stored prior as proposal=. Otherwise train "
            "tracestore.inference.InferenceNetwork, which uses the weights"
        )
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
