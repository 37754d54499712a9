"""What weighs a Pyro model's runs."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDiagonalNormal
from pyro.infer.reparam import NeuTraReparam

import tracestore as ts
from tracestore.inference import posterior
from tracestore.interop.pyro import OfflineCSIS

DATA = torch.tensor([1.0, 2.0, 4.0])
UNIT = dist.Normal(0.0, 1.0)


@pytest.fixture(autouse=True)
def own_params():
    with pyro.get_param_store().scope():
        yield


def pulled():
    pyro.factor("pull", -0.5 * (pyro.sample("z", UNIT) - 2) ** 2)


def test_a_factor_is_in_the_weight_once_wherever_the_model_runs(tmp_path):
    traces = [
        *ts.save_dataset(pulled, tmp_path, 4, 2, seed=0, workers=2),
        *ts.OnlineDataset(pulled, 2, seed=0),
        ts.record(pulled),
        ts.record(pulled, prune=False),
    ]
    for trace in traces:
        assert trace.log_importance_weight == pytest.approx(-0.5 * (trace["z"].item() - 2) ** 2)
    result = posterior(pulled, None, {}, 600, seed=0)
    assert float(result.mean("z")) == pytest.approx(1, abs=0.15)
    assert result.log_evidence == pytest.approx(-1 - math.log(2) / 2, abs=0.15)


def test_a_factor_adds_to_the_weight_of_a_proposal():
    wide = dist.Normal(0.0, 3.0)
    for options in ({"prior_inflation": True}, {"proposal": {"z": wide}}):
        trace = ts.OnlineDataset(pulled, 1, seed=0, **options)[0]
        expected = trace["pull"] + UNIT.log_prob(trace["z"]) - wide.log_prob(trace["z"])
        assert trace.log_importance_weight == pytest.approx(float(expected), abs=1e-5)


def test_factors_count_under_their_plates_scales_and_masks():
    def model():
        z = pyro.sample("z", UNIT)
        pyro.factor("constant", torch.tensor(1.5))
        pyro.factor("data", dist.Normal(z, 1.0).log_prob(DATA))
        with pyro.plate("rows", 3), poutine.scale(scale=0.5), poutine.mask(mask=DATA > 1):
            pyro.factor("each", z * DATA)
        with pyro.plate("copies", 2):
            pyro.factor("twice", z)
        with pyro.plate("part", 4, subsample=torch.tensor([0, 1])):
            pyro.factor("scaled up", z)
            pyro.sample("local", UNIT)
        with poutine.mask(mask=False):
            pyro.factor("off", z)

    trace = ts.record(model)
    z = trace["z"]
    expected = 1.5 + dist.Normal(z, 1.0).log_prob(DATA).sum() + 3 * z + 2 * z + 4 * z
    assert trace.log_importance_weight == pytest.approx(float(expected), abs=1e-4)


def test_a_factor_may_rule_runs_out():
    def model():
        pyro.factor("positive", (pyro.sample("z", UNIT) > 0).float().log())

    for trace in ts.OnlineDataset(model, 6, seed=0):
        assert trace.log_importance_weight == (0 if trace["z"] > 0 else -math.inf)


def test_a_factor_that_is_no_weight_is_refused(tmp_path):
    def subsampled():
        z = pyro.sample("z", UNIT)
        with pyro.plate("rows", 3, subsample_size=1) as rows:
            pyro.factor("fit", z * DATA[rows])

    with pytest.raises(ts.UnstorableError, match="'fit'.*'rows'.*without subsample_size"):
        ts.save_dataset(subsampled, tmp_path, 3, max_failures=9)
    with pytest.raises(ValueError, match="'broken' adds inf"):
        ts.record(lambda: pyro.factor("broken", torch.tensor(math.inf)))


def test_a_scaled_latent_weighs_as_in_pyro():
    def model():
        with poutine.scale(scale=3.0):
            x = pyro.sample("x", UNIT)
        pyro.sample("y", dist.Normal(x, 1.0), obs=torch.zeros(()))

    result = posterior(model, None, {"y": 2.0}, 1000, seed=0)
    assert float(result.mean("x")) == pytest.approx(2 / (3 + 1), abs=0.07)
    trace = ts.record(model)
    assert trace.log_importance_weight == pytest.approx(2 * float(UNIT.log_prob(trace["x"])))


@pytest.mark.parametrize("has_factor", [False, True])
def test_a_scale_on_the_whole_model_stays_out_of_the_stored_weights(has_factor, tmp_path):
    @poutine.scale(scale=1 / 3)
    def model():
        x = pyro.sample("x", UNIT)
        if has_factor:
            pyro.factor("pull", -x * x)
        with pyro.plate("data", 3, subsample_size=2) as rows:
            pyro.sample("y", dist.Normal(x, 1.0), obs=DATA[rows])

    for trace in ts.save_dataset(model, tmp_path, 4, seed=0):
        expected = -(trace["x"].item() ** 2) if has_factor else 0
        assert trace.log_importance_weight == pytest.approx(expected, rel=1e-5)


def test_a_posterior_applies_a_scale_on_the_whole_model_as_pyro_does():
    @poutine.scale(scale=4.0)
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("x", UNIT), 1.0), obs=torch.zeros(()))

    result = posterior(model, None, {"y": 1.0}, 1000, seed=0)
    assert float(result.mean("x")) == pytest.approx(0.5, abs=0.07)


def test_a_flow_weighs_a_run_by_the_models_density_over_its_own():
    def model():
        pyro.sample("x", UNIT)

    guide = AutoDiagonalNormal(model, init_scale=2.0)
    guide()
    trace = ts.record(NeuTraReparam(guide).reparam(model))
    drawn = dist.Normal(guide.loc.item(), 2.0).log_prob(trace["x"])
    expected = float(UNIT.log_prob(trace["x"]) - drawn)
    assert trace.log_importance_weight == pytest.approx(expected, abs=1e-4)


def test_csis_corrects_for_a_factor_that_its_loss_ignores(tmp_path):
    def model(observations):
        pulled()

    def guide(observations):
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 1.5))

    pyro.set_rng_seed(0)
    dataset = ts.save_dataset(model, tmp_path, 10, args=({},), seed=0)
    csis = OfflineCSIS(model, guide, pyro.optim.Adam({}), dataset, num_inference_samples=400)
    csis.step()
    found = pyro.infer.EmpiricalMarginal(csis.run(observations={}), "z").mean
    assert found.item() == pytest.approx(1, abs=0.2)


def test_given_observations_cannot_meet_a_random_subsample():
    def model():
        with pyro.plate("data", 10, subsample_size=2) as rows:
            pyro.sample("y", dist.Normal(rows.float(), 1.0), obs=torch.zeros(2))

    with pytest.raises(ts.SimulatorError, match="'data' draws a random subsample"):
        posterior(model, None, {"y": [1.0, 2.0]}, 5, seed=0)
