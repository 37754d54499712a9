"""Values of the kinds that real simulators put out, in posteriors that no weight corrects."""

import math

import pytest
import torch
import torch.distributions as td

import tracestore as ts
from tracestore.inference import InferenceNetwork, posterior, train


def normal(n):
    return ts.sample("z", td.Normal(torch.zeros(n), 1.0))


def narrow_in_a_wide_prior(n):
    z = ts.sample("z", td.Uniform(torch.zeros(n), 100.0))
    return z, z + 0.1 * torch.randn(n)


def heavy_tailed_latent(n):
    z = ts.sample("z", None, value=(2.5 * torch.randn(n)).exp())
    return z, z.log() + 0.1 * torch.randn(n)


def latent_of_many_decades(n):
    z = ts.sample("z", None, value=10 ** (-12 * torch.rand(n))).log10()
    return z, z + 0.3 * torch.randn(n)


def counts_of_many_decades(n):
    z = ts.sample("z", td.Uniform(torch.full([n], -2.0), 14.0))
    return z, torch.poisson(z.exp())


def channels_in_other_units(n):
    z = normal(n)
    return z, torch.stack([1e5 + 1e3 * torch.randn(n, 36), z[:, None] + 3 * torch.randn(n, 36)], 2)


def constant_but_for_rounding(n):
    z, shares = normal(n), torch.rand(n, 5, dtype=torch.float64)
    constant = 0.1 * (shares / shares.sum(1, keepdim=True)).sum(1)
    return z, torch.stack([(z + 0.5 * torch.randn(n)).double(), constant], 1)


def offsets_in_float64(n):
    z = ts.sample("z", td.Normal(torch.full([n], 1e9, dtype=torch.float64), 1.0))
    return z - 1e9, z + 0.5 * torch.randn(n)


def outliers(n):
    z = normal(n)
    return z, (z + 0.5 * torch.randn(n)).where(torch.rand(n) > 0.01, -1e30)


def angle_near_pi(n):
    angle = ts.sample("z", td.VonMises(torch.full([n], math.pi), 1.0))
    y = td.VonMises(angle, 24.0).sample()
    return angle.remainder(2 * math.pi) - math.pi, torch.stack([y.cos(), y.sin()], 1)


NOISE = torch.randn(36, 2, generator=torch.Generator().manual_seed(0))
CHANNELS = torch.tensor([1e5, 1.5]) + torch.tensor([1e3, 3]) * (NOISE - NOISE.mean(0))
#: By model, an observation and the exact mean and standard deviation of what the model returns.
CASES = {
    narrow_in_a_wide_prior: (10.0, 10.0, 0.1),
    heavy_tailed_latent: (0.0, 1.005, 0.101),
    latent_of_many_decades: (-10.0, -10.0, 0.3),
    counts_of_many_decades: (30.0, 3.384, 0.184),
    channels_in_other_units: (CHANNELS, 1.2, 0.447),
    constant_but_for_rounding: ([1.5, 0.1], 1.2, 0.447),
    offsets_in_float64: (1e9 + 1.5, 1.2, 0.447),
    outliers: (1.5, 1.2, 0.447),
    angle_near_pi: ([-1.0, 0.0], 0.0, 0.202),
}


@pytest.mark.parametrize("body", CASES)
def test_plain_draws_have_the_exact_mean_and_spread(body, tmp_path):
    def model(n):
        wanted, y = body(n)
        ts.tag("wanted", wanted)
        ts.observe("y", None, y)

    dataset = ts.save_dataset(model, tmp_path, 10_000, seed=0, vectorize=10_000)
    network = InferenceNetwork(dataset)
    train(network, dataset, num_traces=200_000 if body is counts_of_many_decades else 30_000)
    y, mean, std = CASES[body]
    result = posterior(model, network, {"y": y}, 5000, seed=0, vectorize=5000)
    assert abs(result.mean("wanted") - mean) < 0.35 * std
    assert 0.75 < result.std("wanted") / std < 1.3


def test_a_rare_cause_is_not_unlearned(tmp_path):
    def model(n):
        fault = ts.sample("fault", td.Bernoulli(torch.full([n], 1e-3)))
        ts.observe("y", None, 6 * fault + torch.randn(n))

    dataset = ts.save_dataset(model, tmp_path, 50_000, seed=1, vectorize=10_000)
    network = InferenceNetwork(dataset)
    train(network, dataset, num_traces=100_000)
    assert posterior(model, network, {"y": 5.5}, 2000, seed=0, vectorize=2000).mean("fault") > 0.9
