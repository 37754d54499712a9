"""What the sbi adapter accepts as simulations for a trainer's prior."""

import pyro
import pytest
import torch
from sbi.inference import NLE, NPE
from sbi.utils import BoxUniform, MultipleIndependent, process_prior
from torch.distributions import (
    Bernoulli,
    Gamma,
    Independent,
    MultivariateNormal,
    Normal,
    Uniform,
)

import tracestore as ts
from tracestore.interop.sbi import train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ONE, TWO = torch.ones(1), torch.ones(2)
BOX, WIDE = BoxUniform(-TWO, TWO), BoxUniform(-2 * TWO, 2 * TWO)
NORMAL = MultivariateNormal(0 * TWO, torch.eye(2))
REFUSAL = "the trainer's prior isn't the one that theta was stored with"


@pytest.fixture(autouse=True)
def no_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    for kind in (NPE, NLE):
        monkeypatch.setattr(kind, "train", lambda self, **options: "trained")


def written(stored, drawn=None, path="d"):
    theta = (drawn or stored).sample((60,))
    with ts.TraceWriter(path) as writer:
        distributions = {} if stored is None else {"theta": stored}
        writer.add_arrays({"theta": theta}, {"x": theta + 1}, distributions=distributions)
    return ts.OfflineDataset(path)


class Unnormalized:
    def sample(self, shape=()):
        return BOX.sample(shape)

    def log_prob(self, value):
        return (value.abs() <= 1).all(-1).float().log()


@pytest.mark.parametrize(
    ("stored", "prior"),
    [
        (Uniform(-TWO, TWO), BOX),
        (BOX, MultipleIndependent([Uniform(-ONE, ONE), Uniform(-ONE, ONE)])),
        (Independent(Uniform(-TWO.double(), TWO.double()), 1), BOX),
        (Normal(0 * TWO, TWO), NORMAL),
        (Uniform(-1.0, 1.0), BoxUniform(-ONE, ONE)),
        (MultipleIndependent([Gamma(2 * ONE, ONE), Bernoulli(ONE / 3)]),) * 2,
        (BOX, process_prior(Unnormalized(), {"lower_bound": -TWO, "upper_bound": TWO})[0]),
        (BOX, None),
    ],
)
def test_the_same_prior_is_accepted_in_any_form(stored, prior):
    trainer = NPE(prior)
    assert train(trainer, written(stored)) == train(trainer, written(stored, path="e")) == "trained"


@pytest.mark.parametrize("kind", [NPE, NLE])
@pytest.mark.parametrize(
    ("stored", "prior"),
    [
        (BOX, WIDE),
        (WIDE, BOX),
        (BOX, BoxUniform(-TWO, torch.tensor([1.0, 1.01]))),
        (BoxUniform(-TWO, torch.tensor([1.0, 1.01])), BOX),
        (BoxUniform(0 * TWO, TWO), BoxUniform(-TWO / 2, TWO / 2)),
        (BOX, NORMAL),
        (Normal(0 * TWO, 1.05 * TWO), NORMAL),
        (BOX, BoxUniform(-ONE, ONE)),
    ],
)
def test_another_prior_is_refused(kind, stored, prior):
    with pytest.raises(ValueError, match=f"{REFUSAL}.*proposal="):
        train(kind(prior), written(stored))


def test_every_trace_counts_and_one_without_a_prior_says_nothing():
    assert train(NPE(WIDE), written(None, BOX))
    assert train(NPE(WIDE), written(WIDE))
    with pytest.raises(ValueError, match=REFUSAL):
        train(NPE(WIDE), written(BOX))


def test_a_proposal_explains_the_stored_prior_only_if_it_is_that():
    narrow = written(BOX)
    for kind in (NPE, NLE):
        assert train(kind(WIDE), narrow, proposal=Independent(Uniform(-TWO, TWO), 1))
    for wrong in (WIDE, NORMAL):
        with pytest.raises(ValueError, match=REFUSAL):
            train(NPE(WIDE), narrow, proposal=wrong)
    assert train(NPE(WIDE), written(WIDE, BOX, "second"), proposal=BOX)


def test_weights_show_that_theta_came_from_the_proposal_whatever_the_models_prior():
    def model():
        ts.observe("x", Normal(ts.sample("theta", Normal(0 * TWO, 3.0)), 1.0))

    dataset = ts.save_dataset(model, "d", 40, seed=0, proposal={"theta": BOX})
    assert train(NPE(NORMAL), dataset, proposal=BOX)


def hierarchy(n):
    mean = ts.sample("mean", Normal(torch.zeros(n), 1.0))
    ts.observe("x", Normal(ts.sample("theta", Normal(mean, 0.5)), 1.0))


def test_a_hierarchical_prior_is_compared_as_a_joint_or_a_marginal():
    dataset = ts.save_dataset(hierarchy, "d", 1000, seed=0, vectorize=1000)
    joint = MultivariateNormal(0 * TWO, torch.tensor([[1.0, 1.0], [1.0, 1.25]]))
    assert train(NPE(joint), dataset, theta=["mean", "theta"])
    assert train(NPE(Independent(Normal(0 * ONE, 1.25**0.5), 1)), dataset)
    for prior, theta in [
        (Independent(Normal(0 * ONE, 0.5), 1), "theta"),
        (Independent(Normal(0 * TWO, joint.stddev), 1), ["mean", "theta"]),
    ]:
        with pytest.raises(ValueError, match=REFUSAL):
            train(NPE(prior), dataset, theta=theta)


def test_several_addresses_are_compared_in_their_order():
    def model():
        total = ts.sample("a", Uniform(0.0, 1.0)) + ts.sample("b", Uniform(0.0, 2.0))
        ts.observe("x", Normal(total + ts.sample("noise", Normal(0.0, 1.0)), 1.0))

    dataset, prior = ts.save_dataset(model, "d", 30, seed=0), BoxUniform(0 * TWO, TWO.cumsum(0))
    assert train(NPE(prior), dataset, theta=["a", "b"])
    with pytest.raises(ValueError, match=REFUSAL):
        train(NPE(prior), dataset, theta=["b", "a"])


@pytest.mark.parametrize("kind", [NPE, NLE])
def test_a_factor_is_refused_unless_it_is_constant_or_in_the_trainers_prior(kind):
    def model(strength):
        theta = pyro.sample("theta", pyro.distributions.Normal(0 * TWO, 1.0).to_event(1))
        pyro.factor("tilt", 1.5 + strength * theta.sum())
        pyro.sample("x", pyro.distributions.Normal(theta, 1.0).to_event(1), obs=TWO)

    assert train(kind(NORMAL), ts.save_dataset(model, "constant", 30, args=(0,), seed=0))
    tilted = ts.save_dataset(model, "tilted", 30, args=(1,), seed=0)
    with pytest.raises(ValueError, match="the model's factor 'tilt'"):
        train(kind(NORMAL), tilted)
    with pytest.raises(ValueError, match="weights"):
        train(kind(NORMAL), tilted, proposal=NORMAL)
    assert train(kind(MultivariateNormal(TWO, torch.eye(2))), tilted, proposal=NORMAL)


def test_failed_runs_are_refused_where_leaving_them_out_biases():
    def model():
        theta = ts.sample("theta", NORMAL)
        if theta[0] >= 1:
            raise ValueError("out of range")
        ts.observe("x", Normal(theta, 0.5))

    dataset = ts.save_dataset(model, "d", 40, seed=0, max_failures=100)
    assert train(NPE(NORMAL), dataset)
    with pytest.raises(ValueError, match=f"{len(dataset.failures)} runs.*exclude_invalid_x=True"):
        train(NLE(NORMAL), dataset)
    assert train(NLE(NORMAL), dataset, exclude_invalid_x=True)
