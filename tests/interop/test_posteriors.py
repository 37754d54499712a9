"""Pyro's and pyprob's models, unchanged, from a dataset to a posterior."""

import math

import pyprob
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.reparam import LocScaleReparam

import tracestore as ts
from tracestore.inference import InferenceNetwork, posterior, train
from tracestore.interop.pyro import to_pyro_trace

DATA, COUNTED = torch.tensor([1.0, math.nan, 2.0]), torch.tensor([True, False, True])


def with_pyro(data):
    mean = pyro.sample("mean", dist.Normal(0.0, 2.0))
    with pyro.plate("data", 3), poutine.mask(mask=COUNTED):
        pyro.sample("y", dist.Normal(mean, 0.5), obs=data.nan_to_num())


class WithPyprob(pyprob.Model):
    def forward(self, data):
        mean = pyprob.sample(pyprob.distributions.Normal(0.0, 2.0), name="mean")
        for name in ("first", "second"):
            pyprob.observe(pyprob.distributions.Normal(mean, 0.5), name=name)
        return mean


MODELS = {
    "Pyro": (with_pyro, {"y": DATA}),
    "reparameterized": (
        poutine.reparam(with_pyro, {"mean": LocScaleReparam(0.0), "y": LocScaleReparam(0.0)}),
        {"y": DATA.nan_to_num()},
    ),
    "pyprob": (WithPyprob(), {"first": 1.0, "second": 2.0}),
}
JOINT = dist.MultivariateNormal(torch.zeros(2), 4 + 0.25 * torch.eye(2))


@pytest.mark.parametrize("name", MODELS)
def test_the_posterior_is_the_exact_one(name, tmp_path):
    model, observed = MODELS[name]
    dataset = ts.save_dataset(model, tmp_path, 800, args=(DATA,), seed=0)
    network = InferenceNetwork(dataset, width=16)
    train(network, dataset, num_traces=8000, batch_size=100, learning_rate=0.01)
    result = posterior(model, network, observed, 200, args=(DATA,), seed=0)
    assert result.ess > 150 and result.fallback_rate == 0
    assert abs(result.mean("mean") - 12 / 8.25) < 0.12 and abs(result.std("mean") - 0.348) < 0.09
    assert abs(result.log_evidence - JOINT.log_prob(DATA[COUNTED])) < 0.08
    with pytest.raises(ValueError, match="observed lacks '(y|first)'"):
        posterior(model, None, {}, 3, args=(DATA,))


def test_factors_and_scales_weigh_a_run():
    def with_factor():
        x = pyro.sample("x", dist.Normal(0.0, 1.0))
        pyro.factor("tilt", x)
        with poutine.scale(scale=2.0):
            pyro.sample("y", dist.Normal(x, math.sqrt(2)), obs=torch.tensor(0.0))

    class WithFactor(pyprob.Model):
        def forward(self):
            x = pyprob.sample(pyprob.distributions.Normal(0.0, 1.0), name="x")
            pyprob.factor(log_prob=x)
            pyprob.observe(pyprob.distributions.Normal(x, 1.0), 0.0)

    for model, observed in ((with_factor, {"y": 0.0}), (WithFactor(), {})):
        result = posterior(model, None, observed, 800, seed=0)
        assert abs(result.mean("x") - 0.5) < 0.08 and abs(result.std("x") ** 2 - 0.5) < 0.08


def test_the_views_have_pyros_masks(tmp_path):
    def model():
        on = pyro.sample("on", dist.Bernoulli(0.5).expand([2])).bool()
        with pyro.plate("pair", 2), poutine.mask(mask=on):
            pyro.sample("some", dist.Normal(0.0, 1.0))
            pyro.sample("vectors", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        with pyro.plate("other", 2):
            pyro.sample("all", dist.Normal(0.0, 1.0))
            pyro.sample("none", dist.Normal(0.0, 1.0).mask(False))
            pyro.sample("scalar", dist.Normal(0.0, 1.0).mask(on[0]))

    batch = ts.save_dataset(model, tmp_path, 9, seed=0).__getitems__(range(9))
    replayed = (poutine.replay(model, to_pyro_trace(t)) for t in batch.traces)
    exact = torch.stack([poutine.trace(each).get_trace().log_prob_sum() for each in replayed])
    for groups in (batch.by_family(), batch.by_address().values()):
        total = torch.zeros(9)
        for group in groups:
            scores = group.distribution.log_prob(group.values) * group.mask
            total.index_add_(0, group.rows, scores.sum(1))
        torch.testing.assert_close(total, exact)
    [sub] = batch.sub_batches
    assert torch.equal(sub.mask("vectors"), sub["on"].bool()) and sub.mask("all").all()


@pytest.mark.filterwarnings("ignore:.*effective sample size")
@pytest.mark.parametrize("name", ["Pyro", "pyprob"])
def test_a_second_round_is_drawn_from_a_mapping_or_a_network(name, tmp_path):
    model, observed = MODELS[name]
    first = ts.save_dataset(model, tmp_path / "first", 400, args=(DATA,), seed=0)
    network, given = InferenceNetwork(first, width=16), dist.Normal(1.5, 0.5)
    train(network, first, num_traces=9000, batch_size=100, learning_rate=0.01)
    for number, proposal in enumerate([{"mean": given}, network.proposal(observed)]):
        options = {"args": (DATA,), "seed": 1, "proposal": proposal, "workers": 2}
        batch = ts.save_dataset(model, tmp_path / str(number), 60, 30, **options).__getitems__(
            range(60)
        )
        [group] = batch.by_family()
        assert abs(group.values.median() - 1.5) < 0.3 and (group.distribution.scale == 2).all()
        drawn = batch["y"][:, 0] if name == "Pyro" else batch["first"]
        assert abs((drawn - group.values).std() - 0.5) < 0.2
        density = given.log_prob(group.values)
        if number:
            values = {key: torch.as_tensor(value) for key, value in observed.items()}
            density = network.log_prob(ts.collate(t.with_values(values) for t in batch.traces))
        expected = group.distribution.log_prob(group.values) - density
        if number:  # A hundredth of a network's draws are the prior's.
            expected = -(0.99 * (-expected).exp() + 0.01).log()
        weights = batch.log_importance_weights.float()
        torch.testing.assert_close(weights, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["Pyro", "pyprob"])
def test_max_length_holds_and_vectorize_is_refused(name, tmp_path):
    def endless():
        for step in range(10**6):
            pyro.sample(f"x{step}", dist.Normal(0.0, 1.0))

    class Endless(pyprob.Model):
        def forward(self):
            while True:
                pyprob.sample(pyprob.distributions.Normal(0.0, 1.0))

    with pytest.raises(ts.SimulatorError, match="more than max_length=5"):
        ts.save_dataset(endless if name == "Pyro" else Endless(), tmp_path / "a", 1, max_length=5)
    model = (lambda n: with_pyro(DATA)) if name == "Pyro" else WithPyprob()
    with pytest.raises(ts.SimulatorError, match="tracestore's own sample"):
        ts.save_dataset(model, tmp_path / "b", 1, vectorize=2)
