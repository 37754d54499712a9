"""Short vectors are sorted only if their order says nothing."""

import pytest
import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork

STEPS = torch.arange(6.0)


def autoregressive(z, noise):
    for step in range(1, 6):
        noise[:, step] = (
            0.9 * z[:, 0].tanh() * noise[:, step - 1]
            + (1 - 0.81 * z[:, 0].tanh() ** 2).sqrt() * noise[:, step]
        )
    return noise


ORDERLESS = {
    "repeats": lambda z, noise: z + z.exp() * noise,
    "counts with ties": lambda z, noise: td.Poisson(z.exp().expand(-1, 6)).sample(),
}
ORDERED = {
    "a slight trend": lambda z, noise: 0.08 * z * STEPS + noise,
    "one place is noisier": lambda z, noise: z + noise * (1 + 0.5 * (STEPS == 2)),
    "a wave of unknown phase": lambda z, noise: (8 * z + STEPS).sin() + noise,
    "a correlation of either sign": autoregressive,
    "which place is lit": lambda z, noise: ((20 * z).floor() % 6 == STEPS) + 0.1 * noise,
}


def network_for(model, folder, **options):
    return InferenceNetwork(ts.save_dataset(model, folder, 4000, seed=0, vectorize=4000), **options)


def observing(function):
    def model(n):
        z = ts.sample("z", Normal(torch.zeros(n, 1), 1.0))
        ts.observe("y", None, function(z, torch.randn(n, 6)))

    return model


@pytest.mark.parametrize("name", [*ORDERLESS, *ORDERED])
def test_a_vector_is_sorted_if_its_order_says_nothing(name, tmp_path):
    network = network_for(observing((ORDERLESS | ORDERED)[name]), tmp_path)
    assert ("sorted vector" in repr(network)) == (name in ORDERLESS)
    y = torch.tensor([[0.0, 1.0, 0.0, 2.0, 1.0, 3.0]])
    first, second = (network.log_prob({"z": [[0.5]], "y": each}) for each in (y, y.flip(1)))
    assert first == second or name in ORDERED


def test_a_vector_that_pairs_with_another_or_is_named_stays_as_it_is(tmp_path):
    def regression(n):
        x = ts.covariate("x", torch.randn(n, 6))
        ts.observe("y", Normal(ts.sample("slope", Normal(torch.zeros(n, 1), 1.0)) * x, 1.0))

    assert "sorted" not in repr(network_for(regression, tmp_path / "a"))
    repeats = observing(ORDERLESS["repeats"])
    assert "sorted" not in repr(network_for(repeats, tmp_path / "b", encoders={"y": "vector"}))
