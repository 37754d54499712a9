"""Pyro models whose forward runs aren't what they seem."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import reparam

import tracestore as ts

DATA = torch.tensor([123.0, 124.0])


def hierarchy():
    theta = pyro.sample("theta", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 5.0)), 1.0))
    path = pyro.sample("path", dist.Normal(theta, 0.1).expand([4]).to_event(1))
    with pyro.plate("data", 2):
        pyro.sample("y", dist.StudentT(30.0, path.mean(), 0.5), obs=DATA)


def runs(model, count=12, **options):
    return ts.OnlineDataset(model, count, seed=0, **options).__getitems__(range(count))


@pytest.mark.filterwarnings("ignore:.*has no codec", "error:the obs=", "error:the factor")
@pytest.mark.parametrize(
    "config",
    [
        {"theta": reparam.LocScaleReparam(0.0)},
        {"path": reparam.HaarReparam()},
        {"y": reparam.LocScaleReparam(0.0)},
        {"y": reparam.StudentTReparam()},
        {"y": reparam.LocScaleReparam(0.0), "y_decentered": reparam.LocScaleReparam(0.5)},
    ],
)
def test_reparameterizing_changes_neither_what_is_observed_nor_its_law(config):
    batch = runs(poutine.reparam(hierarchy, config), 200)
    assert list(batch.by_address("observed")) == ["y"]
    noise = batch["y"] - batch["path"].mean(1, keepdim=True)
    assert abs(noise.mean()) < 0.1 and abs(noise.std() - 0.52) < 0.06
    assert abs((batch["theta"] - batch["mu"]).std() - 1) < 0.15


def test_an_obs_that_is_computed_from_latents_is_reported():
    def model():
        pyro.sample("y", dist.Normal(4.0, 0.1), obs=2 * pyro.sample("x", dist.Uniform(0.0, 10.0)))

    with pytest.warns(UserWarning, match="the obs= of 'y' changes"):
        runs(model)


def test_a_factor_that_varies_is_reported():
    def model():
        hierarchy()
        pyro.factor("penalty", -pyro.sample("x", dist.Uniform(0.0, 10.0)))

    with pytest.warns(UserWarning, match="the factor 'penalty' changes"):
        runs(model)


def test_a_model_without_observations_is_reported():
    with pytest.warns(UserWarning, match="makes no observation"):
        runs(lambda: pyro.sample("y", dist.Normal(0.0, 1.0), obs=None))


@pytest.mark.filterwarnings("error::UserWarning")
def test_subsampled_missing_and_copied_data_and_constant_factors_raise_no_alarm():
    def model():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("constant", torch.tensor(1.5))
        with pyro.plate("rows", 2, subsample_size=1) as rows:
            pyro.sample("some", dist.Normal(x, 1.0), obs=DATA[rows])
        for datum in (*DATA, torch.tensor(float("nan"))):
            pyro.sample("each", dist.Normal(x, 1.0), obs=datum.clone())

    assert runs(model)["each#3"].isfinite().all()
