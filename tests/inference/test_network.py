import math

import pytest
import torch
import torch.distributions as td
from torch import nn
from torch.distributions import Normal

import tracestore as ts
from tests.inference.models import unrefined
from tests.support import branching, python
from tracestore.inference import InferenceNetwork, train
from tracestore.inference.network.weights import CAP, Weighting
from tracestore.trace.distributions.extra_families import Mixture, TruncatedNormal

ONES = torch.ones(3)


def everything(dataset):
    [batch] = ts.make_loader(dataset, len(dataset))
    return batch


def log_priors(batch):
    scores = [
        [v.distribution.log_prob(v.value).sum() for v in t.variables_controlled]
        for t in batch.traces
    ]
    return torch.tensor([float(sum(each)) for each in scores])


PRIORS = [
    td.Laplace(ONES, 2.0),
    td.StudentT(1.0),
    td.Gumbel(1.0, 2.0),
    td.HalfCauchy(5.0),
    td.LogNormal(ONES.double(), 2.0),
    td.Pareto(2.0, 0.5),
    td.GeneralizedPareto(0.0, 1.0, 0.7),
    td.GeneralizedPareto(1.0, 2.0, -0.3),
    td.InverseGamma(0.5, 2.0),
    td.FisherSnedecor(3.0, 2.0),
    td.Kumaraswamy(2.0, 3.0),
    td.ContinuousBernoulli(0.3),
    td.LogisticNormal(ONES[:2], 1.0),
    td.VonMises(3.0, 2.0),
    td.Weibull(2.0, 0.7),
    td.Independent(td.Uniform(-ONES, 5 * ONES), 1),
    td.Exponential(torch.ones(2, 2)),
    td.Dirichlet(torch.ones(2, 3)),
    td.LKJCholesky(3, 2.0),
    td.LowRankMultivariateNormal(torch.zeros(40), torch.ones(40, 1), torch.ones(40)),
    td.MixtureSameFamily(td.Categorical(ONES), Normal(torch.arange(3.0), 0.3)),
    TruncatedNormal(0.0, 2.0, -1.0, math.inf),
    td.Bernoulli(logits=torch.zeros(2, 2)),
    td.Categorical(logits=torch.zeros(2, 5)),
    td.OneHotCategorical(ONES),
    td.Geometric(0.1),
    td.NegativeBinomial(3.0, 0.5 * ONES),
    td.Binomial(1000, 0.3),
]


@pytest.mark.parametrize("prior", PRIORS, ids=lambda prior: type(prior).__name__)
def test_a_network_learns_to_propose_the_prior_and_its_density_is_normalized(prior, tmp_path):
    def model(n=None):
        rows = torch.Size([] if n is None else [n])
        ts.sample("x", prior.expand(rows + prior.batch_shape))
        ts.observe("y", Normal(torch.zeros(rows), 1.0))

    dataset = ts.save_dataset(model, tmp_path, 2000, seed=0, vectorize=2000)
    network = InferenceNetwork(dataset, width=8)
    train(network, dataset, num_traces=4000, batch_size=100)
    result = unrefined(model, network, {"y": 0.0}, 3000, seed=0, vectorize=3000)
    assert result.fallback_rate == 0 and result.ess > 1200
    assert abs(result.log_evidence + 0.919) < 0.07
    for each in (result, unrefined(model, network, {"y": 0.0}, 20, seed=0)):
        values = each.resample(20)["x"]
        assert values.dtype == prior.sample().dtype and prior.support.check(values).all()


@pytest.mark.parametrize(
    "prior",
    [
        td.Wishart(torch.tensor(9.0), torch.eye(2)),
        Mixture(ONES[:2] / 2, [td.Poisson(2.0), Normal(0, 1)]),
    ],
    ids=["no bijection", "no density"],
)
@pytest.mark.filterwarnings("ignore:Singular sample")
def test_a_dataset_with_nothing_to_propose_is_refused(prior, tmp_path):
    def model():
        ts.observe("y", Normal(ts.sample("x", prior).sum(), 1.0))

    with pytest.raises(ValueError, match="can propose none of the choices 'x'"):
        InferenceNetwork(ts.save_dataset(model, tmp_path, 3, seed=0))


def test_a_trace_scores_the_same_in_any_company(network, dataset):
    batch = everything(dataset[:200])
    alone = torch.cat([network.log_prob(ts.collate([trace])) for trace in batch.traces[:10]])
    torch.testing.assert_close(network.log_prob(batch)[:10], alone, atol=1e-3, rtol=0)
    torch.testing.assert_close(network(batch), -network.log_prob(batch).mean())


OBSERVATIONS = {
    "offset in float64": lambda x: 1e9 + x.double() + 0.1 * torch.randn(()),
    "heavy tails": lambda x: x + 0.005 * td.Cauchy(0.0, 1.0).sample([3]) ** 3,
    "integers": lambda x: (100 * x).long(),
    "complex": lambda x: torch.complex(torch.randn(2), x + 0.1 * torch.randn(2)),
    "image": lambda x: x * torch.eye(90) + 0.1 * torch.randn(90, 90),
    "channels": lambda x: torch.randn(3, 17, 9) + x,
    "volume": lambda x: torch.randn(9, 8, 70) + x,
    "ragged": lambda x: x + 0.3 * torch.randn(int(torch.randint(0, 30, ())), 2),
    "ragged twice": lambda x: x + 0.3 * torch.randn(torch.randint(1, 5, [2]).tolist()),
    "sometimes missing": lambda x: x + 0.1 * torch.randn(()) if x > 0 else None,
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_the_network_learns_from_every_kind_of_observation(name, tmp_path):
    def model():
        if (value := OBSERVATIONS[name](ts.sample("x", Normal(0.0, 1.0)))) is not None:
            ts.observe("y", None, value)

    training, held_out = ts.save_dataset(model, tmp_path, 500, seed=0).split([0.8, 0.2])
    network, batch = InferenceNetwork(training, width=16), everything(held_out)
    train(network, training, num_traces=3000, batch_size=32, learning_rate=0.01)
    assert (network.log_prob(batch) - log_priors(batch)).mean() > 0.5
    errors = [
        unrefined(model, network, {"y": trace["y"]}, 3, seed=seed).mean("x") - trace["x"]
        for seed, trace in enumerate(held_out)
        if trace["x"] > 0.4
    ]
    assert torch.stack(errors).abs().median() < 0.7  # For the prior it is about 1.


def spoiled():
    x = ts.sample("x", Normal(0.0, 1.0))
    ts.observe("y", Normal(x.expand(2), 0.1), x + torch.tensor([0, math.inf if x > 1 else 0]))
    ts.observe("image", None, torch.full([20, 20], math.nan if x < -1 else 0))


def test_traces_that_are_not_finite_are_left_out_and_counted(tmp_path, caplog):
    dataset = ts.save_dataset(spoiled, tmp_path, 100, seed=0)
    network, batch = InferenceNetwork(dataset, width=8), everything(dataset)
    bad = batch["x"].abs() > 1
    history = train(network, dataset, num_traces=200, batch_size=50)
    assert history[-1].left_out == 2 * bad.sum() > 0
    assert f"{2 * bad.sum()} of the 200 traces trained on had a NaN" in caplog.text
    scores = network.log_prob(batch)
    assert torch.equal(scores.isnan(), bad)
    torch.testing.assert_close(network(batch), -scores[~bad].mean())


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 5)

    def forward(self, values, mask):
        return self.layer(values.sum(1, keepdim=True) / mask.sum(1, keepdim=True))


def test_own_encoders_are_trained_saved_and_asked_for_again(tmp_path):
    def model():
        x = ts.sample("x", Normal(0.0, 1.0))
        ts.observe("y", Normal(x, 1.0))
        ts.observe("ys", Normal(x.expand(int(torch.randint(1, 4, ()))), 1.0))

    def encoders():
        return {"y": nn.Linear(1, 3), "ys": Total()}

    dataset, own = ts.save_dataset(model, tmp_path / "d", 50, seed=0), encoders()
    before = own["ys"].layer.weight.clone()
    network, batch = InferenceNetwork(dataset, encoders=own), everything(dataset)
    train(network, dataset, num_traces=200)
    assert not torch.equal(before, own["ys"].layer.weight)
    network.save(tmp_path / "network.pt")
    loaded = InferenceNetwork.load(tmp_path / "network.pt", encoders=encoders())
    assert torch.equal(loaded.log_prob(batch), network.log_prob(batch))
    with pytest.raises(ValueError, match=r"its own encoders for \['y', 'ys'\]"):
        InferenceNetwork.load(tmp_path / "network.pt")
    with pytest.raises(ValueError, match=r"the encoder of 'y' must take \[2, 1\]"):
        InferenceNetwork(dataset, encoders={"y": nn.Linear(4, 3)})


class Trap:
    def __reduce__(self):
        return pytest.fail, ("stored code ran",)


def test_a_saved_network_gives_the_same_posterior_and_bad_files_are_named(network, tmp_path):
    path = tmp_path / "network.pt"
    network.save(path)
    first, second = (
        unrefined(branching, each, {"y": 1.0}, 10, seed=0)
        for each in (network, InferenceNetwork.load(path))
    )
    assert first.traces == second.traces
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    for spoil in (lambda: path.write_bytes(data), lambda: torch.save(Trap(), path)):
        spoil()
        with pytest.raises(ts.CorruptDatasetError, match="network.pt is damaged"):
            InferenceNetwork.load(path)


@pytest.mark.parametrize("spread", [0.1, 3, 300])
def test_no_few_traces_carry_the_loss_and_mild_weights_stay_exact(spread):
    logs = spread * torch.randn(64, generator=torch.Generator().manual_seed(0), dtype=float)
    weighting = Weighting.fit(logs)
    weights, moved = weighting(logs) / 64, weighting.capped
    assert abs(weights.sum() - 1) < 1e-6 and weights.max() < CAP / 64 + 1e-6
    assert (weights[logs.argsort()].diff() >= 0).all()
    assert torch.allclose(weights, logs.softmax(0).float()) == (moved < 1e-9) == (spread < 1)


def test_with_its_weights_an_inflated_dataset_teaches_the_models_own_posterior(tmp_path):
    def model():
        ts.observe("y", None, ts.sample("x", Normal(0.0, 1.0)) + torch.randn(()))

    dataset = ts.save_dataset(model, tmp_path, 3000, seed=0, prior_inflation=True)
    network = InferenceNetwork(dataset, width=16)
    train(network, dataset, num_traces=25_000, learning_rate=0.01)
    # Under the inflated prior the mean would be 1.35.
    assert abs(unrefined(model, network, {"y": 1.5}, 400, seed=0).mean("x") - 0.75) < 0.15


def test_wrong_arguments_are_named(dataset, tmp_path):
    with pytest.raises(ValueError, match="infer names 'q', which isn't among the choices 'k', 'z'"):
        InferenceNetwork(dataset, infer="q")
    with pytest.raises(ValueError, match="no observation 'q'"):
        InferenceNetwork(dataset, encoders={"q": nn.Identity()})
    with pytest.raises(ValueError, match="has no observations"):
        InferenceNetwork(ts.save_dataset(lambda: ts.sample("x", Normal(0, 1)), tmp_path, 2, seed=0))


def test_importing_the_network_leaves_torchs_checks_of_a_model_on():
    model = "lambda: ts.sample('x', torch.distributions.Normal(0.0, -1.0))"
    code = f"import torch, tracestore as ts, tracestore.inference; ts.record({model})"
    assert "Expected parameter scale" in python("-c", code, check=False).stderr
