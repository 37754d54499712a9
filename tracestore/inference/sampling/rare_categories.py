"""Makes sure that weighted runs try the rare categories of a choice that nothing proposes.

A category with a prior probability of 0.0001 may well be the most probable one given the data. No
run from the prior would have it, and the weights of the others would look perfect.
"""

from __future__ import annotations

from typing import Any

from torch.distributions import Bernoulli, Categorical, OneHotCategorical

from tracestore.inference.network.heads import draw_index
from tracestore.inference.network.priors import Categories, as_prior
from tracestore.inference.network.supports import without_wrappers
from tracestore.inference.sampling.proposals import DEFENSIVE_SHARE
from tracestore.simulate.values.handlers import Handler, Statement, Weighted, draws_as

#: One of k categories is rare if its probability is below both `_RARE` and `_RARE_FACTOR / k`.
_RARE, _RARE_FACTOR = 0.005, 0.1
#: A smaller probability is how some models rule a category out, as with a logit of -100.
_RULED_OUT = 1e-12


class RareCategories(Handler):
    """A handler that draws from the prior, with a little more probability on rare categories.

    The k-th such choice of a run gets a k-th of the extra probability, so that long runs keep
    nearly all of their weight.
    """

    def begin(self, count: int) -> None:
        self._choices = 0

    def choose(self, at: Statement, distribution: Any) -> Weighted | None:
        if not _may_have_rare_categories(without_wrappers(distribution)):
            return None
        shape = (distribution.batch_shape + distribution.event_shape)[at.rank :]
        if not isinstance(prior := as_prior(distribution, at.count, shape), Categories):
            return None
        limit = min(_RARE, _RARE_FACTOR / prior.probs.shape[2])
        is_rare = (prior.probs > _RULED_OUT) & (prior.probs < limit)
        if not is_rare.any():
            return None
        self._choices += 1
        extra = DEFENSIVE_SHARE / (self._choices * prior.size)
        proposed = prior.probs + extra * is_rare / is_rare.sum(2, keepdim=True).clamp(min=1)
        proposed /= proposed.sum(2, keepdim=True)
        indices = draw_index(proposed)
        log_weight = (prior.probs / proposed).gather(2, indices).log().sum((1, 2))
        value = prior.to_value(indices[..., 0])
        return (value, log_weight) if at.rank else (value[0], log_weight.item())


def _may_have_rare_categories(distribution: Any) -> bool:
    """Returns whether a distribution needs a closer look. It is quick, since most don't."""
    if draws_as(distribution, Bernoulli):
        return bool(((distribution.probs - 0.5).abs() > 0.5 - _RARE).any())
    is_categorical = any(draws_as(distribution, each) for each in (Categorical, OneHotCategorical))
    return is_categorical and bool((distribution.probs < _RARE).any())
