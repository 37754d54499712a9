"""Draws a single normal, uniform or categorical number from a network of version 1, in numpy.

These are the commonest choices. In torch, nearly all the time for one of them would go to the
overhead of a hundred calls. So this module repeats the arithmetic of `V1Core.state` and of two
heads in numpy and plain floats. Tests check that it agrees with the density that training scores.
"""

from __future__ import annotations

import math
from bisect import bisect
from itertools import accumulate
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Categorical, Normal, Uniform

from tracestore.inference.v1.core import V1Core
from tracestore.inference.v1.heads import LEAST_PRIOR, LOG_ROOT_TWO_PI
from tracestore.inference.v1.supports import LOGISTIC_SPREAD

_normal_quantile = NormalDist().inv_cdf


class V1ScalarSteps:
    """Draws the scalar choices of one run at a time, given its encoded observations, `context`."""

    def __init__(self, core: V1Core, context: Tensor) -> None:
        self._core, self._context = core, context
        self._recall = _arrays(core.recall)
        self._blocks = [(*_arrays(each.first), *_arrays(each.second)) for each in core.blocks]
        layers = ((*_arrays(head.output), *_arrays(head.embed)) for head in core.heads)
        self._heads = dict(zip(core.blueprint.heads, layers))
        self._addresses: dict[str, tuple[np.ndarray, np.ndarray] | None] = {}

    def begin(self, history: Tensor, count: Tensor, last: Tensor) -> None:
        """Starts a run whose state is in these tensors, which the steps in torch update too."""
        self._history, self._count, self._last = history.numpy()[0], count.numpy(), last.numpy()[0]

    def step(self, address: str, prior: Any) -> tuple[Tensor, float] | None:
        """Returns a drawn value and its log weight, or None if the choice needs torch."""
        if (family := type(prior)) not in (Normal, Uniform, Categorical) or prior.batch_shape:
            return None
        key = ("categories", 1, len(prior.probs)) if family is Categorical else ("mixture", 1, 0)
        if address not in self._addresses:
            self._addresses[address] = self._embed(address)
        if (embedded := self._addresses[address]) is None or key not in self._heads:
            return None
        (given, address_key), (output, bias, embed, offset) = embedded, self._heads[key]
        history = self._history * (self._count.item() + 1) ** -0.5
        state = given + self._recall[0].dot(np.concatenate([history, self._last]))
        for first, first_bias, second, second_bias in self._blocks:
            hidden, width = first.dot(state) + first_bias, len(state)
            gates = 0.5 * np.tanh(0.5 * hidden) + 0.5
            state += second.dot(hidden[width:] * gates[width:] * gates[:width]) + second_bias
        parameters = (output.dot(state) + bias).tolist()
        if family is Categorical:
            index, log_weight = _category(parameters, prior.probs.tolist())
            value, embedding = torch.tensor(index), embed[:, index]
        else:
            value, features, log_weight = _number(parameters, prior)
            embedding = embed.dot(np.array(features, np.float32))
        np.multiply(address_key, embedding + offset, out=self._last)
        self._history += self._last
        self._count += 1
        return value, log_weight

    def _embed(self, address: str) -> tuple[np.ndarray, np.ndarray] | None:
        core, number = self._core, self._core.addresses[address].id
        if address in core.blueprint.ranges or not core.addresses.proposed[number]:
            return None
        query, key = core.embed(torch.tensor([number]))
        return (self._context + query).numpy()[0] + self._recall[1], key.numpy()[0]


def _category(shifts: list[float], prior: list[float]) -> tuple[int, float]:
    """Draws a category as `CategoriesHead` does, and returns it with its log weight."""
    learned = _softmax([s + math.log(p) if p else -math.inf for s, p in zip(shifts, prior)])
    probs = [(1 - LEAST_PRIOR) * q + LEAST_PRIOR * p for q, p in zip(learned, prior)]
    index = _pick(probs, torch.rand((), dtype=torch.float64).item())
    return index, math.log(prior[index] / probs[index])


def _number(parameters: list[float], prior: Any) -> tuple[Tensor, list[float], float]:
    """Draws a number as `MixtureHead` does, and returns it with its features and its log weight."""
    count, uniform = len(parameters) // 3, type(prior) is Uniform
    weights = [(1 - LEAST_PRIOR) * each + 1e-20 for each in _softmax(parameters[: count + 1])]
    weights[0] += LEAST_PRIOR
    locs = [3 * math.sinh(_clamp(each, -36, 36) / 3) for each in parameters[count + 1 : -count]]
    scales = [math.exp(_clamp(each, -12, 6)) for each in parameters[-count:]]
    first, second = (prior.low, prior.high) if uniform else (prior.loc, prior.scale)
    dtype, origin = first.dtype, first.item()
    unit = second.item() - origin if uniform else second.item()

    which, share = torch.rand(2, dtype=torch.float64).tolist()
    noise = _normal_quantile(share or 0.5)
    if component := _pick(weights, which):
        noise = locs[component - 1] + scales[component - 1] * noise
        share = 0.5 * math.tanh(0.5 * LOGISTIC_SPREAD * noise) + 0.5
    value = torch.scalar_tensor(origin + unit * (share if uniform else noise), dtype=dtype)
    if uniform and not value.item() < second.item():  # Rounding reached the excluded upper bound.
        return prior.sample(), [0.0, 0.0], -math.inf

    z = ((raw := value.item()) - origin) / unit  # Score the value after its rounding.
    if uniform:
        share = _clamp(z, eps := torch.finfo(dtype).eps, 1 - eps)
        z = math.log(share / (1 - share)) / LOGISTIC_SPREAD
        log_prior = math.log(LOGISTIC_SPREAD * share * (1 - share)) + LOG_ROOT_TWO_PI
    else:
        log_prior = -0.5 * z * z
    # The prior's and the components' densities are both taken in z, and times sqrt(2 pi).
    scores = [0.0, *(-0.5 * ((z - m) / s) ** 2 - log_prior for m, s in zip(locs, scales))]
    top = max(scores)
    ratio = sum(w / s * math.exp(e - top) for w, s, e in zip(weights, [1.0, *scales], scores))
    features = [3 * math.asinh(_clamp(each, -1e6, 1e6) / 3) for each in (z, raw)]
    return value, features, -top - math.log(ratio)


def _softmax(logits: list[float]) -> list[float]:
    top = max(logits)
    total = sum(grown := [math.exp(each - top) for each in logits])
    return [each / total for each in grown]


def _pick(probs: list[float], uniform: float) -> int:
    sums = list(accumulate(probs))
    return bisect(sums, uniform * sums[-1])


def _clamp(number: float, low: float, high: float) -> float:
    return low if number < low else high if number > high else number


def _arrays(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weight and the bias of a linear layer."""
    return layer.weight.numpy(), layer.bias.numpy()
