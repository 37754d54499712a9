"""Checks a network's draws without weights or a model. The checks ask how the network was trained,
and whether an observation is like those that it was trained on."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from tracestore.inference.network.typicality import GROWTH
from tracestore.inference.results.checks import Check
from tracestore.messages import listed

#: A network needs `_FEWEST_STEPS` of training. Files of version 1 count only traces, so their steps
#: are estimated with `_OLD_BATCH_SIZE`.
_FEWEST_STEPS, _OLD_BATCH_SIZE = 50, 256
#: With fewer simulations, even a network that passes the other checks is often wrong.
_FEWEST_SIMULATIONS = 500
#: The most that the loss may have fallen in the last third of training: a fixed amount, plus an
#: amount for each element of a trace.
_MOST_GAIN, _MOST_GAIN_PER_ELEMENT = 0.25, 0.02
#: Training may leave out this share of the importance weight without a correction.
MOST_LOST_WEIGHT = 0.02
_TRAIN = "Call train(network, dataset) without num_traces, so that it goes on until it is done"


def check_steps(counts: Counter[str]) -> Check:
    """Checks that a network has been trained at all, given the counts that it keeps."""
    steps = counts["steps"] or counts["traces"] / _OLD_BATCH_SIZE
    cause = "The network is untrained, or nearly so"
    return Check.at_least("steps of training", steps, _FEWEST_STEPS, cause, _TRAIN)


def check_simulations(count: int) -> Check:
    """Checks that a network has learned from enough different simulations."""
    cause = (
        "A network that has learned from so few is wrong for many observations. Traces that were "
        "held out, or have a NaN or an infinity, don't count"
    )
    advice = "Train on more simulations, or give the model a likelihood"
    return Check.at_least("simulations trained on", count, _FEWEST_SIMULATIONS, cause, advice)


def check_convergence(recent_gain: float, elements: int) -> Check:
    """Checks that the validation loss had stopped falling when training ended."""
    limit = _MOST_GAIN + _MOST_GAIN_PER_ELEMENT * elements
    cause = "The network was still learning when its training ended"
    return Check.at_most("late fall of the loss", recent_gain, limit, cause, _TRAIN)


def lost_weight(counts: Counter[str]) -> float:
    """Returns the share of its datasets' importance weight that training capped or ignored."""
    return counts["capped"] / max(counts["traces"], 1)


def check_lost_weight(lost: float, correctable: bool) -> Check:
    """Checks how much importance weight training left out. `correctable` says whether weights on
    the draws could put that share back."""
    cause = (
        "Training capped or ignored that share of the dataset's importance weights, so the draws "
        "lean towards the dataset's proposal"
    )
    advice = "Train with the weights, on a dataset whose proposal is closer to the prior"
    if correctable:
        advice = "Call posterior(None, network, observed), whose weights correct for that"
    return Check.at_most("weight left out", lost, MOST_LOST_WEIGHT, cause, advice)


def check_observations(unusualness: Tensor) -> tuple[Check, list[int]]:
    """Returns the check of m sets of observations, and the numbers of those that fail it.

    Some of many ordinary observations are bound to look unusual. So, as in the procedure of
    Benjamini and Hochberg, the k most unusual fail if all of them exceed the limit for m / k.
    """
    scores, order = unusualness.sort(descending=True)
    ratios = scores / (len(scores) / torch.arange(1, len(scores) + 1)) ** GROWTH
    failing = (ratios > 1).nonzero()[:, 0]
    rows = sorted(order[: failing[-1] + 1].tolist()) if len(failing) else []
    subject = "The observation is"
    if len(scores) > 1:
        subject = f"The observations in the rows [{listed(list(map(str, rows)), 10)}] are"
    cause = f"{subject} unlike those that the network was trained on"
    advice = "Check the units and the simulator, or train on simulations that resemble them"
    worst = ratios.max() if len(ratios) else 0
    return Check.at_most("unusualness of the observation", worst, 1, cause, advice), rows
