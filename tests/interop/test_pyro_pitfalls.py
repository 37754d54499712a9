"""Pyro models whose forward runs aren't what they seem."""

from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import reparam

import tracestore as ts
from tracestore.inference import posterior

DATA = torch.tensor([123.0, 124.0])
UNIT = dist.Normal(0.0, 1.0)


def hierarchy():
    theta = pyro.sample("theta", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 5.0)), 1.0))
    path = pyro.sample("path", dist.Normal(theta, 0.1).expand([4]).to_event(1))
    with pyro.plate("data", 2):
        pyro.sample("y", dist.StudentT(30.0, path.mean(), 0.5), obs=DATA)


def runs(model, count=12, **options):
    return ts.OnlineDataset(model, count, seed=0, **options).__getitems__(range(count))


@pytest.mark.filterwarnings("ignore:.*has no codec")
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


def doubled():
    pyro.sample("y", dist.Normal(4.0, 0.1), obs=2 * pyro.sample("x", UNIT))


def into_one_buffer(buffer=torch.zeros(())):  # noqa: B008
    buffer.copy_(pyro.sample("x", UNIT))
    pyro.sample("y", UNIT, obs=buffer)


def through_numbers():
    x = ts.sample("x", UNIT).item()
    pyro.sample("y", UNIT, obs=torch.tensor(x) + torch.randn(()))


def in_a_subsample():
    x = pyro.sample("x", UNIT)
    with pyro.plate("rows", 2, subsample_size=1) as rows:
        pyro.sample("y", UNIT, obs=DATA[rows] - x)


def by_a_rare_choice():
    pyro.sample("x", UNIT)
    with pyro.plate("rows", 2, subsample_size=1) as rows:
        pyro.sample("other", UNIT, obs=DATA[rows])
    pyro.sample("y", UNIT, obs=DATA[pyro.sample("k", dist.Bernoulli(0.1)).long()])


COMPUTED = [doubled, into_one_buffer, through_numbers, in_a_subsample]


@pytest.mark.parametrize("model", [*COMPUTED, by_a_rare_choice])
def test_an_obs_that_is_computed_from_choices_is_refused(model, tmp_path):
    with pytest.raises(ts.UnstorableError, match="the obs= of 'y' is computed.*pyro.factor"):
        ts.save_dataset(model, tmp_path, 60, seed=0, max_failures=100)
    with pytest.raises(ts.UnstorableError, match="the obs= of 'y' is computed"):
        runs(model, 60)


@pytest.mark.parametrize("model", COMPUTED)
def test_a_single_run_with_a_computed_obs_is_refused(model):
    for _ in range(5):
        with pytest.raises(ts.UnstorableError, match="the obs= of 'y' is computed"):
            ts.record(model)


def test_in_a_posterior_a_computed_obs_conditions_the_run():
    for observed in ({"y": 4.0}, {}):
        result = posterior(doubled, None, observed, 300, seed=0)
        assert abs(result.mean("x") - 1.995) < 0.015 and abs(result.std("x") - 0.05) < 0.012


def test_a_computed_obs_with_noise_conditions_the_run_too():
    result = posterior(through_numbers, None, {"y": 1.0}, 400, seed=0, refine=0)
    assert abs(result.mean("x")) < 0.2 and abs(result.std("x") - (2 / 3) ** 0.5) < 0.1


@pytest.mark.filterwarnings("ignore:.*has no codec")
def test_data_may_vary_for_other_reasons_than_choices():
    calls = []

    def model():
        calls.append(None)
        x = pyro.sample("x", UNIT)
        if x > 0:
            pyro.sample("branch", UNIT)
        pyro.sample("batch", dist.Normal(x, 1.0), obs=DATA[torch.randint(2, ())])
        pyro.sample("any value", dist.Normal(x, 1.0), obs=torch.randn(()))
        pyro.sample("next", dist.Normal(x, 1.0), obs=torch.tensor(float(len(calls))))
        y = pyro.sample("y", dist.Normal(x, 1.0), obs=DATA[0])
        pyro.sample("summary", dist.Normal(x, 1.0), obs=y.square())
        pyro.sample("exact", dist.Delta(2 * x), obs=2 * x)
        for row in pyro.plate("rows", 2, subsample_size=1):
            pyro.sample("row", dist.Normal(x, 1.0), obs=DATA[row])
        pyro.sample("some", UNIT, obs=DATA[: 1 + int(x > 0)])

    batch = runs(model, 130)
    assert torch.equal(batch["exact"], 2 * batch["x"]) and not batch.log_importance_weights.any()
    assert len(calls) < 150
    assert ts.OnlineDataset(model, 130, seed=0)[1].variables == batch.traces[1].variables
    assert "y" in ts.record(model)


def test_a_statement_in_a_thread_of_the_model_is_refused(tmp_path):
    def model():
        pyro.sample("a", UNIT)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(pyro.sample, "b", UNIT).result()

    with pytest.raises(ts.UnstorableError, match="'b' ran in a thread that the model started"):
        ts.save_dataset(model, tmp_path, 3, max_failures=9)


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
