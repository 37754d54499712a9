"""Scores of values that a distribution didn't draw."""

import pytest
import torch
import torch.distributions as td

from tracestore.simulate.values.densities import log_density

BY_ROW = torch.linspace(1.0, 3.0, 200)[:, None]


@pytest.mark.parametrize(
    "distribution",
    [
        td.Binomial(7, BY_ROW / 4),
        td.Cauchy(BY_ROW, 2.0),
        td.Gamma(2.0, BY_ROW),
        td.Laplace(1.0, BY_ROW),
        td.NegativeBinomial(BY_ROW, logits=0.3),
        td.Normal(BY_ROW, 2.0),
        td.Poisson(BY_ROW),
        td.StudentT(3.0, BY_ROW),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_expanded_distribution_scores_many_values_as_torch_does(distribution):
    expanded = distribution.expand([200, 60])
    value = 1.0 + torch.arange(12_000.0).view(200, 60) % 7
    torch.testing.assert_close(log_density(expanded, value), expanded.log_prob(value))
