"""Heads turn the network's state into a distribution over one element of a choice.

A number gets a mixture of Gaussians over its standard score, cut off at the prior's bounds. The
mixture is laid out around one Gaussian: the product of the prior and a learned stand-in for the
likelihood. With the *gain* k = prior variance / (prior variance + likelihood variance),

    mean = k * (likelihood's mean - prior's mean) / prior's spread,    variance = 1 - k.

So a head needn't learn how a posterior depends on the width of its prior. A category gets the
prior's probabilities, each multiplied by a learned factor. Neither holds a share of the prior.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

COMPONENTS = 8
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
#: The limits of a component's log scale, relative to the Gaussian that it is laid out around.
NARROWEST, WIDEST = -9.0, 2.5
#: The limit of the gain's logit.
MOST_GAIN = 40.0
#: A component's centre lies at most this many of its standard deviations outside the bounds.
OVERHANG = 4.0


class TruncatedMixture(NamedTuple):
    """A mixture of Gaussians for each of n elements. Its components share their bounds.

    Attributes:
        log_weights, loc, log_scale: [n, COMPONENTS].
        bounds: The least and greatest standard scores, each [n, 1].
    """

    log_weights: Tensor
    loc: Tensor
    log_scale: Tensor
    bounds: tuple[Tensor, Tensor] | None

    def log_prob(self, scores: Tensor) -> Tensor:
        """Returns the log density at some standard scores, [n]."""
        offset = (scores[:, None] - self.loc) * (-self.log_scale).exp()
        return self._total(-0.5 * offset.square() - self.log_scale) - LOG_ROOT_TWO_PI

    def log_mass(self, below: Tensor, width: Tensor) -> Tensor:
        """Returns the log probability of an interval of standard scores, [n]."""
        sharpness = (-self.log_scale).exp()
        low, width = (below[:, None] - self.loc) * sharpness, width[:, None] * sharpness
        high, width = low + width, width.clamp(min=1e-18)
        # A difference of two probabilities has no precision in a narrow or a distant interval.
        nearest = torch.maximum(low, -high).clamp(min=0)
        rough = -0.5 * nearest.square() - LOG_ROOT_TWO_PI - (1 / width + nearest / 2).log()
        mass = _mass(low, high)
        exact = (width > 1e-3) & (mass > 1e-30)
        return self._total(mass.clamp(min=1e-30).log().where(exact, rough))

    def cdf(self, scores: Tensor) -> Tensor:
        """Returns the probability below some standard scores, [n]."""
        sharpness = (-self.log_scale).exp()
        ends = self.bounds or (self.loc.new_tensor(-math.inf), self.loc.new_tensor(math.inf))
        low, high, below = (
            torch.special.ndtr(((each - self.loc) * sharpness).double())
            for each in (*ends, scores[:, None])
        )
        return (self.log_weights.exp() * (below - low) / (high - low).clamp(min=1e-30)).sum(1)

    def sample(self) -> Tensor:
        """Draws a standard score for each element, [n], in float64."""
        component = draw_index(self.log_weights.exp())
        loc, scale = self.loc.gather(1, component), self.log_scale.gather(1, component).exp()
        loc, scale = loc.double(), scale.double()
        if self.bounds is None:
            return (loc + scale * torch.randn_like(loc))[:, 0]
        low, high = (torch.special.ndtr((end - loc) / scale) for end in self.bounds)
        noise = torch.special.ndtri(torch.lerp(low, high, torch.rand_like(loc))).clamp(-9, 9)
        return (loc + scale * noise).clamp(*self.bounds)[:, 0]

    def _total(self, terms: Tensor) -> Tensor:
        if self.bounds is not None:
            sharpness = (-self.log_scale).exp()
            low, high = ((end - self.loc) * sharpness for end in self.bounds)
            terms = terms - _mass(low, high).clamp(min=1e-30).log()
        return (self.log_weights + terms).logsumexp(1)


class NumberHead(nn.Linear):
    """Maps the state of each numeric element to the outputs that `mixture_of` takes."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 2 + 3 * COMPONENTS)
        # Together these resemble a standard normal. They differ, so that they can go separate ways.
        shifts = F.pad(torch.linspace(-1.5, 1.5, COMPONENTS - 2), (2, 0))
        logits, log_scales = -0.35 * shifts.square(), torch.full([COMPONENTS], -0.55)
        logits[:2], log_scales[:2] = torch.tensor([2.3, -2.0]), torch.tensor([0.0, 0.8])
        nn.init.zeros_(self.weight)
        self.bias.data.copy_(torch.cat([torch.zeros(2), logits, shifts, log_scales]))

    def forward(self, state: Tensor) -> Tensor:
        # With each column contiguous, the arithmetic on these narrow tensors is vectorized.
        return torch.addmm(self.bias[:, None], self.weight, state.T).T


class CategoryHead(nn.Linear):
    """Maps the state of each categorical element to a factor for each category."""

    def __init__(self, width: int, categories: int) -> None:
        super().__init__(width, categories)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def factors(self, state: Tensor, count: int) -> Tensor:
        """Returns the logs of the factors of the first `count` categories, or of all if fewer."""
        return F.linear(state, self.weight[:count], self.bias[:count])


def mixture_of(
    outputs: Tensor, start: Tensor, bounds: tuple[Tensor, Tensor] | None
) -> TruncatedMixture:
    """Returns the distribution of the standard scores of n elements.

    Args:
        outputs: The outputs of a `NumberHead`.
        start: The Gaussian of a network that has learned nothing yet, [n, 4]. Its columns are the
            logit of the gain, a pull, a unit and a log scale. Its mean is the product of the gain,
            the pull and the unit.
    """
    sizes = [1, 1, COMPONENTS, COMPONENTS, COMPONENTS]
    more_gain, more_pull, logits, shift, log_scale = outputs.split(sizes, 1)
    gain, pull, unit, log_spread = start.split(1, 1)
    bounds = bounds and (bounds[0].to(outputs), bounds[1].to(outputs))
    gain = (gain + more_gain).clamp(-MOST_GAIN, MOST_GAIN)
    log_spread = log_spread.add(F.logsigmoid(-gain), alpha=0.5)
    loc = torch.addcmul(gain.sigmoid() * unit * (pull + more_pull), log_spread.exp(), shift)
    log_scale = log_spread + log_scale.clamp(NARROWEST, WIDEST)
    if bounds is not None:
        overhang = OVERHANG * log_scale.exp()
        loc = loc.clamp(bounds[0] - overhang, bounds[1] + overhang)
    return TruncatedMixture(logits.T.log_softmax(0).T, loc, log_scale, bounds)


def category_log_probs(factors: Tensor, log_prior: Tensor) -> Tensor:
    """Returns the log probabilities, [n, categories], given the factors of a `CategoryHead`. What
    the prior rules out stays impossible."""
    unknown = log_prior.shape[1] - factors.shape[1]
    return (log_prior.to(factors) + F.pad(factors, (0, unknown))).log_softmax(1)


def draw_index(probs: Tensor) -> Tensor:
    """Draws an index into the last dimension, which is kept."""
    sums = probs.movedim(-1, 0).double().cumsum(0)
    return (sums < sums[-1] * (1 - torch.rand_like(sums[-1]))).sum(0)[..., None]


def _mass(low: Tensor, high: Tensor) -> Tensor:
    """Returns a standard normal's probability between two ends. `erfc` is precise in the upper
    tail, so intervals in the lower one are mirrored."""
    mirror = torch.where(low + high < 0, -math.sqrt(0.5), math.sqrt(0.5))
    return 0.5 * ((low * mirror).erfc() - (high * mirror).erfc()).abs()
