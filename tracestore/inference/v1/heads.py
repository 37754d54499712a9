"""Proposal heads: each turns the network's state into a distribution over one kind of choice.

Every proposal is a mixture of the prior and something learned,

    q(value) = w * prior(value) + (1 - w) * learned(value),    w >= 0.001,

so it covers the prior's whole support and bounds each importance weight. A new head proposes
nearly the prior. Heads are shared by all addresses, which the state tells apart.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tracestore.inference.v1.flows import NSF, keep_own_base
from tracestore.inference.v1.priors import WIDEST_FLOW, Encoded, HeadKey, V1Categories, V1Prior

LEAST_PRIOR = 1e-3
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


class Head(nn.Module):
    """The base class of proposal heads.

    Calling a head on states, [n, width], returns the parameters that `log_prob` and `sample` take.

    Attributes:
        embed: The layer that embeds the features of n values as [n, width].
    """

    def __init__(self, width: int, features: int, bias: Tensor) -> None:
        super().__init__()
        self.embed, self.output = nn.Linear(features, width), nn.Linear(width, bias.numel())
        self._layout = bias.shape
        nn.init.zeros_(self.output.weight)
        self.output.bias.data.copy_(bias.flatten())

    def forward(self, state: Tensor) -> tuple[Tensor, ...]:
        return (self.output(state).unflatten(1, self._layout),)

    def log_prob(self, parameters: tuple[Tensor, ...], encoded: Encoded) -> Tensor:
        """Returns the proposal's log density of each of n values, [n]."""
        raise NotImplementedError

    def sample(self, parameters: tuple[Tensor, ...], prior: V1Prior) -> Tensor:
        """Draws a value for each of n choices, [n, *prior.shape]."""
        raise NotImplementedError


class MixtureHead(Head):
    """Proposes each element from a mixture of Gaussians, which can have several modes."""

    def __init__(self, width: int, size: int) -> None:
        # Eight components together resemble the prior, so they can start with half of the weight.
        count, odds = (8, 1) if size == 1 else (2, 9) if size > WIDEST_FLOW else (8, 9)
        logits = F.pad(torch.zeros(count), (1, 0), value=math.log(odds * count))
        bias = torch.cat([logits, torch.linspace(-1, 1, count), torch.full([count], -0.3)])
        super().__init__(width, 2 * size, bias.expand(size, -1))
        self._sizes = [count + 1, count, count]

    def forward(self, state: Tensor) -> tuple[Tensor, ...]:
        logits, loc, log_scale = super().forward(state)[0].split(self._sizes, -1)
        return _log_weights(logits), _unsquash(loc), log_scale.clamp(-12, 6)

    def log_prob(self, parameters: tuple[Tensor, ...], encoded: Encoded) -> Tensor:
        log_weights, loc, log_scale = parameters
        scores = torch.cat([encoded.log_prior[..., None], self._score(encoded, loc, log_scale)], -1)
        return (log_weights + scores).logsumexp(-1).sum(-1)

    def sample(self, parameters: tuple[Tensor, ...], prior: V1Prior) -> Tensor:
        log_weights, loc, log_scale = parameters
        component = _draw(log_weights.exp())
        learned = (component - 1).clamp(min=0)
        loc, log_scale = loc.gather(-1, learned), log_scale.gather(-1, learned)
        value = prior.decode((loc + log_scale.exp() * self._noise(loc))[..., 0])
        return prior_where(prior, value, (component == 0).reshape(value.shape))

    def _score(self, encoded: Encoded, loc: Tensor, log_scale: Tensor) -> Tensor:
        offset = (encoded.z[..., None] - loc) * (-log_scale).exp()
        return (encoded.extra[..., None] - LOG_ROOT_TWO_PI) - log_scale - 0.5 * offset.square()

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)


class CountsHead(MixtureHead):
    """Proposes whole numbers from a mixture of logistic distributions, by rounding its draws."""

    def _score(self, encoded: Encoded, loc: Tensor, log_scale: Tensor) -> Tensor:
        below, above = encoded.extra.split(1, -1)
        sharpness = 2 * (-log_scale).exp()
        # sigmoid(b) - sigmoid(a) = sigmoid(b) * sigmoid(-a) * (1 - exp(a - b))
        ends = F.logsigmoid((above - loc) * sharpness) + F.logsigmoid((loc - below) * sharpness)
        return ends + (-((below - above) * sharpness).expm1()).clamp(min=1e-30).log()

    def _noise(self, like: Tensor) -> Tensor:
        return torch.rand_like(like).logit(1e-9) / 2


class CategoriesHead(Head):
    """Proposes categories by adding to the prior's logits, so impossible ones stay impossible."""

    def __init__(self, width: int, size: int, categories: int) -> None:
        super().__init__(width, size * categories, torch.zeros(size, categories))

    def log_prob(self, parameters: tuple[Tensor, ...], encoded: Encoded) -> Tensor:
        chosen = self._probs(parameters[0], encoded.extra).gather(-1, encoded.z)
        return chosen.clamp(min=1e-37).log().sum((1, 2))

    def sample(self, parameters: tuple[Tensor, ...], prior: V1Prior) -> Tensor:
        assert isinstance(prior, V1Categories)
        return prior.decode(_draw(self._probs(parameters[0], prior.probs(len(parameters[0])))))

    def _probs(self, shift: Tensor, prior: Tensor) -> Tensor:
        return torch.lerp((prior.log() + shift).softmax(-1), prior, LEAST_PRIOR)


class FlowHead(Head):
    """Proposes a vector of correlated elements, by an affine map and a spline flow.

    The affine map learns the posterior's location, scale and correlations, so the splines only have
    to learn its shape.
    """

    def __init__(self, width: int, size: int) -> None:
        shears = size * size if size <= WIDEST_FLOW else 0
        super().__init__(width, 2 * size, F.pad(torch.tensor([2.2]), (0, 1 + 2 * size + shears)))
        self._sizes = [2, size, size, shears]
        hidden = [2 * width, 2 * width]
        self.flow = NSF(
            size, width, transforms=3, passes=2, hidden_features=hidden, activation=nn.SiLU
        )
        for transform in self.flow.transform.transforms:  # A spline of zeros is the identity.
            for parameter in transform.hyper[-1].parameters():
                nn.init.zeros_(parameter)
        self.flow.register_load_state_dict_pre_hook(keep_own_base)

    def forward(self, state: Tensor) -> tuple[Tensor, ...]:
        logits, loc, log_scale, shear = self.output(state).split(self._sizes, -1)
        shear = shear.unflatten(1, (loc.shape[1], -1)).tril(-1)
        return _log_weights(logits), _unsquash(loc), log_scale.clamp(-12, 6), shear, state

    def log_prob(self, parameters: tuple[Tensor, ...], encoded: Encoded) -> Tensor:
        log_weights, loc, log_scale, shear, state = parameters
        offset = encoded.z - loc
        if shear.numel():
            offset = offset + (shear @ offset[..., None])[..., 0]
        inner = (offset * (-log_scale).exp()).clamp(-1e6, 1e6)
        # The flow's own `log_prob` would raise at a NaN, and training needs to get the NaN.
        noise, log_det = self.flow.transform(state).call_and_ladj(inner)
        learned = log_det - (0.5 * noise.square() + LOG_ROOT_TWO_PI + log_scale).sum(-1)
        scores = torch.cat([encoded.log_prior, learned[:, None] + encoded.extra], -1)
        return (log_weights + scores).logsumexp(-1)

    def sample(self, parameters: tuple[Tensor, ...], prior: V1Prior) -> Tensor:
        log_weights, loc, log_scale, shear, state = parameters
        offset = self.flow.transform(state).inv(torch.randn_like(loc)) * log_scale.exp()
        if shear.numel():
            solve = torch.linalg.solve_triangular
            offset = solve(shear, offset[..., None], upper=False, unitriangular=True)[..., 0]
        return prior_where(prior, prior.decode(loc + offset), _draw(log_weights.exp())[:, 0] == 0)


def make_head(key: HeadKey, width: int) -> Head:
    kind, size, categories = key
    if kind == "categories":
        return CategoriesHead(width, size, categories)
    return {"mixture": MixtureHead, "counts": CountsHead, "flow": FlowHead}[kind](width, size)


def prior_where(prior: V1Prior, value: Tensor, chosen: Tensor) -> Tensor:
    """Returns values in which the `chosen` rows or elements are replaced by draws of the prior."""
    if not chosen.any():
        return value
    chosen = chosen.reshape(chosen.shape + (1,) * (value.ndim - chosen.ndim))
    return torch.where(chosen, prior.sample(len(value)), value)


def _log_weights(logits: Tensor) -> Tensor:
    """Returns the log weights of a mixture whose first component is the prior."""
    least = logits.new_full(logits.shape[-1:], 1e-20)
    least[0] = LEAST_PRIOR
    return torch.add(least, logits.softmax(-1), alpha=1 - LEAST_PRIOR).log()


def _unsquash(loc: Tensor) -> Tensor:
    """Returns the inverse of `squash`, so that a head can reach a mean far out in a heavy tail."""
    grown = (loc.clamp(-36, 36) / 3).exp()
    return 1.5 * (grown - grown.reciprocal())


def _draw(probs: Tensor) -> Tensor:
    """Draws an index from the probabilities along the last dimension, and returns [..., 1]."""
    return (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)
