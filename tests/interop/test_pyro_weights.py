"""What weighs a Pyro model's runs, or should have."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import tracestore as ts
from tracestore.inference import posterior


def test_an_obs_that_is_computed_into_one_buffer_is_reported(tmp_path):
    def model():
        buffer.copy_(pyro.sample("x", dist.Normal(0.0, 1.0)))
        pyro.sample("y", dist.Normal(0.0, 1.0), obs=buffer)

    buffer = torch.zeros(())
    with pytest.warns(UserWarning, match="obs= of 'y' changes"):
        ts.save_dataset(model, tmp_path, 5, seed=0)


def test_a_scaled_latent_weighs_as_in_pyro():
    def model():
        with pyro.poutine.scale(scale=3.0):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(x, 1.0), obs=torch.zeros(()))

    result = posterior(model, None, {"y": 2.0}, 1000, seed=0)
    assert float(result.mean("x")) == pytest.approx(2 / (3 + 1), abs=0.07)


def test_given_observations_cannot_meet_a_random_subsample():
    def model():
        with pyro.plate("data", 10, subsample_size=2) as rows:
            pyro.sample("y", dist.Normal(rows.float(), 1.0), obs=torch.zeros(2))

    with pytest.raises(ts.SimulatorError, match="'data' draws a random subsample"):
        posterior(model, None, {"y": [1.0, 2.0]}, 5, seed=0)
