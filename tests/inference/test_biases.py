"""Cases in which a plausible network gives a wrong answer, and nothing in the result shows it."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributions as td
from torch import nn, tensor
from torch.distributions import Normal

import tracestore as ts
from tests.inference.models import unrefined
from tracestore.inference import InferenceNetwork, train


def fitted(dataset, num_traces=25_000):
    network = InferenceNetwork(dataset, width=16)
    train(network, dataset, num_traces=num_traces, learning_rate=0.01)
    return network


def simulated(model, path, **options):
    return ts.save_dataset(model, path, 8000, vectorize=8000, seed=0, **options)


def inferred(model, network, observed, count=8000):
    return unrefined(model, network, observed, count, vectorize=count, seed=0)


@pytest.mark.parametrize("family", ["Beta", "Dirichlet"])
def test_sparse_priors_whose_draws_are_rounded_onto_a_bound(family, tmp_path):
    alpha, counts = torch.full([2 if family == "Beta" else 4], 0.1), tensor([10.0, 0, 0, 0])
    counts = counts[: len(alpha)]

    def model(n):
        if family == "Beta":
            x = ts.sample("x", td.Beta(*alpha).expand([n]))
            shares = torch.stack([x, 1 - x], 1)
        else:
            shares = ts.sample("x", td.Dirichlet(alpha).expand([n]))
        ts.observe("y", td.Multinomial(10, shares))

    result = inferred(model, fitted(simulated(model, tmp_path)), {"y": counts})
    exact = (alpha[0] + 10).lgamma() - alpha[0].lgamma()
    exact += alpha.sum().lgamma() - (alpha.sum() + 10).lgamma()
    assert result.ess > 2200 and abs(result.log_evidence - exact) < 0.06


def test_weights_count_between_structures_although_a_batch_has_few(tmp_path):
    def model(n):
        k = ts.sample("k", td.Bernoulli(torch.full([n], 0.1)))
        ts.sample("z", Normal(torch.zeros(n), 1.0), where=k > 0)
        ts.observe("y", None, k + torch.randn(n))

    network = fitted(simulated(model, tmp_path, proposal={"k": td.Bernoulli(0.5)}))
    # The likelihood ratio is e. Without the weights the share would be 0.73.
    assert abs(inferred(model, network, {"y": 1.5}).mean("k") - math.e / (9 + math.e)) < 0.08


def test_weights_that_training_ignored_are_put_back(tmp_path):
    def model(n):
        ts.sample("k", td.Bernoulli(torch.full([n], 0.1)))
        ts.observe("y", None, torch.randn(n))

    dataset = simulated(model, tmp_path / "data", proposal={"k": td.Bernoulli(0.5)})
    network = InferenceNetwork(dataset, width=8, weighted=False)
    network.save(tmp_path / "network.pt")
    network = InferenceNetwork.load(tmp_path / "network.pt")
    train(network, dataset, num_traces=20_000, learning_rate=0.02)
    result = inferred(model, network, {"y": 0.0})
    assert abs(torch.stack([trace["k"] for trace in result.traces[:400]]).mean() - 0.5) < 0.12
    assert result.reliable and abs(result.mean("k") - 0.1) < 0.03


def test_a_branch_with_large_gradients_is_not_learned_as_a_rare_one(tmp_path):
    def model(n):
        k = ts.sample("k", td.Bernoulli(torch.full([n], 0.3)))
        x = ts.sample("x", Normal(torch.zeros(n), 1.0), where=k > 0)
        ts.observe("y", None, x + 0.003 * torch.randn(n))

    network = fitted(simulated(model, tmp_path), 60_000)
    result = inferred(model, network, {"y": 0.0})
    assert abs(result.mean("k") - 0.3) < 0.06 and result.std("x") < 0.6


@pytest.fixture(scope="module")
def without_priors(tmp_path_factory):
    """Given x = 1.5, a is 0.5 and b is 1, each within 0.816."""
    path = tmp_path_factory.mktemp("arrays")
    a, b, x = torch.randn(3, 6000, generator=torch.Generator().manual_seed(0)).cumsum(0)
    with ts.TraceWriter(path) as writer:
        writer.add_arrays({"a": a, "b": b}, {"x": x})
    return fitted(ts.OfflineDataset(path), 60_000)


def with_priors(n, likelihood=True):
    b = ts.sample("b", Normal(ts.sample("a", Normal(torch.zeros(n), 1.0)), 1.0))
    ts.observe("x", Normal(b, 1.0) if likelihood else None, b + torch.randn(n))


def placeholders(n, names="ab"):
    for name in names:
        ts.sample(name, None, value=torch.zeros(n))
    ts.observe("x", None, torch.zeros(n))


@pytest.mark.parametrize("model", [placeholders, with_priors, lambda n: with_priors(n, False)])
def test_a_model_may_have_the_priors_that_its_arrays_lacked(without_priors, model):
    result = inferred(model, without_priors, {"x": 1.5})
    assert result.ess > 7000 and result.fallback_rate == 0
    assert abs(result.mean("a") - 0.5) < 0.12 and abs(result.mean("b") - 1) < 0.12
    assert abs(result.std("a") - 0.816) < 0.1
    if result.weighted:
        assert abs(result.log_evidence - Normal(0, math.sqrt(3)).log_prob(tensor(1.5))) < 0.01


def test_a_placeholder_need_not_have_the_dtype_of_the_arrays(without_priors):
    def model():
        ts.sample("a", None, value=0)
        ts.observe("x", None, 0)

    draws = unrefined(model, without_priors, {"x": 1.5}, 20, seed=0).resample(20)
    assert draws["a"].frac().all() and (draws["x"] == 1.5).all()


@pytest.mark.parametrize("zeros", [partial(torch.zeros, dtype=int), partial(np.zeros, dtype=int)])
def test_nor_need_the_placeholder_of_a_vectorized_model(without_priors, zeros):
    def model(n):
        ts.sample("a", None, value=zeros(n))
        ts.observe("x", None, zeros(n))

    draws = inferred(model, without_priors, {"x": 1.5}, 20).resample(20)
    assert draws["a"].frac().all() and (draws["x"] == 1.5).all()


def test_the_models_prior_is_covered_beyond_the_range_of_the_arrays(without_priors):
    def wider(n):
        ts.sample("a", td.Uniform(torch.zeros(n), 100.0))
        ts.observe("x", Normal(torch.zeros(n), 1.0))

    assert abs(inferred(wider, without_priors, {"x": 1.5}, 20_000).mean("a") - 50) < 5


def test_a_later_round_with_priors_is_scored_as_the_first(without_priors, tmp_path):
    proposal = without_priors.proposal({"x": 1.5})
    batch = simulated(with_priors, tmp_path, proposal=proposal).__getitems__(range(20))
    bare = [
        ts.Trace([ts.Variable(v.address, v.value, kind=v.kind) for v in trace.variables])
        for trace in batch.traces
    ]
    assert torch.equal(without_priors.log_prob(batch), without_priors.log_prob(ts.collate(bare)))


@pytest.mark.parametrize("names", ["ba", "b"])
def test_unweighted_draws_in_another_order_are_refused(without_priors, names):
    with pytest.raises(ValueError, match=r"has them in the order \['a', 'b'\]"):
        inferred(lambda n: placeholders(n, names), without_priors, {"x": 1.5}, 4)


def test_unweighted_draws_that_the_prior_rules_out_have_no_weight(without_priors):
    def narrower(n):
        ts.observe("x", None, ts.sample("a", td.Uniform(torch.zeros(n), 0.1)))

    result = inferred(narrower, without_priors, {"x": 1.5}, 1000)
    assert 15 < result.ess < 90 and not result.reliable


@pytest.mark.filterwarnings("ignore:.*has no codec")
def test_a_family_that_training_could_not_read_is_not_proposed(tmp_path):
    class Own(td.Laplace):
        pass

    def model():
        ts.observe("y", Normal(ts.sample("a", Own(0.0, 1.0)) + ts.sample("b", Normal(0, 1)), 1.0))

    network = InferenceNetwork(ts.save_dataset(model, tmp_path, 20, seed=0), width=8)
    assert unrefined(model, network, {"y": 0.0}, 10).fallback_rate == 0.5


def test_one_prior_for_all_the_elements_of_a_value(tmp_path):
    def model():
        ts.observe("y", None, ts.sample("x", Normal(0.0, 1.0), value=torch.randn(3)))

    network = InferenceNetwork(ts.save_dataset(model, tmp_path, 20, seed=0), width=8)
    draws = unrefined(model, network, {"y": [0, 0, 0]}, 60, seed=0).resample(60)["x"]
    assert (draws.T.corrcoef() - torch.eye(3)).abs().max() < 0.45


def test_float64_as_the_default_dtype(tmp_path):
    def model():
        x = ts.sample("x", Normal(0.0, 1.0))
        for name, distribution in {"n": td.Poisson(2.0), "p": td.Dirichlet(torch.ones(3))}.items():
            ts.sample(name, distribution)
        length = int(ts.sample("k", td.Categorical(torch.ones(2)))) + 1
        for name, shape in {"y": [], "own": [2], "ragged": [length], "image": [20, 20]}.items():
            ts.observe(name, Normal(x.expand(shape), 30.0))

    torch.set_default_dtype(torch.float64)
    try:
        dataset = ts.save_dataset(model, tmp_path, 30, seed=0)
        network = InferenceNetwork(dataset, width=8, encoders={"own": nn.Linear(2, 3)})
        train(network, dataset, num_traces=60)
        observed = {key: dataset[0][key] for key in ("y", "own", "ragged", "image")}
        result = unrefined(model, network, observed, 20, seed=0)
        assert result.mean("x").dtype == torch.float64 == torch.get_default_dtype()
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.fallback_rate == 0
