"""Weak results are refined, and then agree with exact answers."""

import math

import pytest
import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from benchmarks import exact_models, hard_models, suite_models
from tests.inference.models import CASES
from tracestore.inference import InferenceNetwork, UnreliableError, posterior, train

RUNS = 1000


def inferred(model, network, observed, **options):
    return posterior(model, network, observed, RUNS, vectorize=RUNS, **{"seed": 0, **options})


def assert_exact(result, log_evidence, moments, least_ess=300):
    assert len(result) == RUNS and result.reliable and result.ess > least_ess
    assert log_evidence is None or abs(result.log_evidence - log_evidence) < 0.15
    for key, (mean, std) in moments.items():
        assert ((result.mean(key) - mean).abs() < 0.25 * std + 0.005).all(), key
        assert ((result.std(key) - std).abs() < 0.25 * std + 0.03 * (std < 0.1)).all(), key


MODELS = {
    "regression": hard_models.Regression(),
    "vague priors": hard_models.VagueBinomial(),
    "change point": hard_models.ChangePoint(40),
    "state space": exact_models.Tracking(12),
    "hidden Markov": exact_models.Regimes(12),
    "correlated state": exact_models.PositionAndVelocity(8),
    "hierarchy": exact_models.Clinics(10),
    "branches": suite_models.Bursts(4, 0.01),
    "ring": suite_models.FIRST["ring"],
    "bounded": suite_models.FIRST["decay"],
    "count": suite_models.OnGrid(lambda k: Normal(k, 0.7), k=(td.Poisson(300.0), range(600))),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_prior_is_refined_to_the_exact_posterior(name):
    model = MODELS[name]
    drawn = exact_models.observed_in(ts.OnlineDataset(model, 1, seed=3, vectorize=1)[0])
    observed = model.data(0) if name == "vague priors" else drawn
    assert inferred(model, None, observed, refine=0, check=False).ess < 250
    assert_exact(inferred(model, None, observed), *model.exact(observed))


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_prior_can_be_refined_in_a_model_of_single_runs(name):
    case = CASES[name]()
    result = posterior(case.model, None, case.observed, 200, seed=0, refine=600, check=False)
    error = 5 / math.sqrt(result.ess)
    assert abs(result.log_evidence - case.log_evidence) < error and result.ess > 2
    for key, (mean, std) in case.moments.items():
        assert ((result.mean(key) - mean).abs() < error * std + 0.01).all(), key


def four_modes(n):
    z = ts.sample("z", Normal(torch.full([n, 2], 0.2), 1.0))
    ts.tag("signs", (z > 0).float())
    ts.observe("y", Normal(z.abs(), 0.02))


@pytest.mark.parametrize("seed", range(3))
def test_narrow_modes_keep_their_proportions(seed):
    result = inferred(four_modes, None, {"y": [1.0, 1.5]}, seed=seed)
    assert (result.mean("signs") - torch.tensor([0.4, 0.6]).sigmoid()).abs().max() < 0.08


@pytest.mark.parametrize(("signs", "others", "noise"), [(1, 11, 0.05), (4, 0, 0.1)])
def test_no_mode_fades_away_over_many_rounds(signs, others, noise):
    """The data leave some signs open. The prior makes each positive with a probability of 0.6."""

    def model(n):
        z = ts.sample("z", Normal(torch.full([n, others + signs], 0.2), 1.0))
        ts.tag("signs", (z[:, others:] > 0).float())
        ts.observe("others", Normal(z[:, :others], 0.2))
        ts.observe("squares", Normal(z[:, others:].square(), noise))

    result = inferred(model, None, {"others": torch.zeros(others), "squares": torch.ones(signs)})
    assert (result.mean("signs") - 0.6).abs().max() < 0.06
    assert len(result.resample(1000)["signs"].unique(dim=0)) == 2**signs


@pytest.mark.parametrize("seed", range(2))
def test_a_category_with_a_narrow_mode_keeps_its_share(seed):
    def model(n):
        is_precise = ts.sample("precise", td.Bernoulli(torch.full([n], 0.5))) > 0
        z = ts.sample("z", Normal(torch.zeros(n, 6), 3.0))
        ts.observe("y", Normal(z, torch.where(is_precise, 0.1, 0.4)[:, None]))

    evidence = Normal(0.0, torch.tensor([9.16, 9.01]).sqrt()).log_prob(torch.tensor(1.0)) * 6
    result = inferred(model, None, {"y": torch.ones(6)}, seed=seed)
    assert result.mean("precise") == pytest.approx(evidence.softmax(0)[1].item(), rel=0.15)
    assert result.log_evidence == pytest.approx(evidence.logsumexp(0).item() - math.log(2), abs=0.1)


def test_a_mode_that_only_the_unrefined_proposal_has_is_kept():
    def model(n):
        z = ts.sample("z", Normal(torch.zeros(n), 1.0))
        ts.observe("y", Normal(z.abs(), 0.001))

    modes = td.MixtureSameFamily(
        td.Categorical(torch.tensor([0.97, 0.03])), Normal(torch.tensor([1.0, -1.0]), 0.002)
    )
    result = inferred(model, {"z": modes}, {"y": 1.0})
    assert abs(result.expectation(lambda trace: trace["z"] > 0) - 0.5) < 0.1


@pytest.fixture(scope="module")
def trained_on_a_cut(tmp_path_factory):
    """The network has seen only the positive one of two narrow modes."""
    model = suite_models.OnGrid(lambda z: Normal(z.abs(), 0.003), z=suite_models.UNIT)
    dataset = ts.save_dataset(model, tmp_path_factory.mktemp("cut"), 6000, seed=0, vectorize=6000)
    network = InferenceNetwork(part := dataset.filter(where={"z": lambda z: z > 0}, batched=True))
    train(network, part, num_traces=5000)
    return model, network


def test_mass_that_a_network_overlooks_is_found(trained_on_a_cut):
    with pytest.raises(UnreliableError, match="overlooked.*'z'.*cut of the data") as raised:
        inferred(*trained_on_a_cut, {"y": [1.0]}, refine=0)
    assert raised.value.result.ess > 0.5 * RUNS and raised.value.result.mean("z") > 0.9
    assert_exact(inferred(*trained_on_a_cut, {"y": [1.0]}), None, {"z": (0, torch.tensor(1.0))})


def counted(noise):
    def model(n):
        model.runs += n
        ts.observe("y", Normal(ts.sample("z", Normal(torch.zeros(n), 1.0)), noise))

    model.runs = 0
    return model


@pytest.mark.parametrize(
    ("noise", "refine", "fewest", "most"),
    [(0.01, 0, 0, 0), (0.01, 2500, 1000, 3500), (10.0, None, 0, 0), (10.0, 500, 1100, 1500)],
)
def test_refine_bounds_the_further_runs_and_a_good_result_needs_none(noise, refine, fewest, most):
    inferred(model := counted(noise), None, {"y": 1.0}, refine=refine, check=False)
    assert RUNS + fewest <= model.runs <= RUNS + most + 150  # The checks make a few runs too.


def test_a_seed_decides_a_refined_result_whatever_the_workers():
    model, options = suite_models.FIRST["sharp"], {"vectorize": 100, "seed": 1, "refine": 2000}
    alone, shared = (
        posterior(model, None, {"y": [3.0]}, 400, workers=n, **options) for n in (1, 2)
    )
    assert alone.traces == shared.traces and torch.equal(alone.log_weights, shared.log_weights)


def test_a_value_that_the_model_draws_itself_keeps_its_prior():
    def model(n):
        own = ts.sample("own", Normal(torch.zeros(n), 1.0), value=torch.randn(n))
        ts.observe("y", Normal(own + ts.sample("z", Normal(torch.zeros(n), 30.0)), 1.0))

    result = inferred(model, None, {"y": 5.0})
    exact = {"own": (0, torch.tensor(1.0)), "z": (5, torch.tensor(2**0.5))}
    assert_exact(result, Normal(0, 902**0.5).log_prob(torch.tensor(5.0)), exact)


@pytest.mark.parametrize(
    ("power", "proposal", "mean", "std"),
    [(1, td.Uniform(0.0, 1.0), 0.917, 0.287), (2, Normal(1.0, 0.2), 0.0, 0.952)],
)
def test_mass_that_a_mapping_overlooks_is_found(power, proposal, mean, std):
    model = suite_models.OnGrid(lambda z: Normal(z**power, 0.3), z=suite_models.UNIT)
    with pytest.raises(UnreliableError, match="overlooked mass"):
        inferred(model, {"z": proposal}, {"y": [1.0]}, refine=0)
    assert_exact(
        inferred(model, {"z": proposal}, {"y": [1.0]}), None, {"z": (mean, torch.tensor(std))}
    )


def test_draws_that_are_rounded_onto_a_bound_keep_their_mass():
    def model(n):
        ts.observe("y", td.Binomial(20, ts.sample("z", td.Beta(0.1, 0.1).expand([n]))))

    assert abs(inferred(model, None, {"y": 20}, refine=5000).log_evidence + 1.026) < 0.12


def test_refining_searches_on_if_no_first_run_has_any_weight():
    def model(n):
        z = ts.sample("z", Normal(torch.zeros(n), 1.0))
        ts.observe("y", td.Uniform(z - 0.003, z + 0.003))

    assert abs(inferred(model, None, {"y": 2.0}).mean("z") - 2) < 0.0005


def test_even_a_single_run_is_checked_and_refined():
    result = posterior(counted(0.02), None, {"y": 2.0}, 1, vectorize=100, seed=0)
    assert len(result) == 1 and abs(result.mean("z") - 2) < 0.08


@pytest.mark.parametrize("seed", range(6))
def test_a_prior_that_never_changes_explains_nothing(seed):
    model, observed = suite_models.FIRST["class and offset"], {"y": torch.full([2], seed / 2)}
    assert_exact(inferred(model, None, observed, seed=seed, refine=3000), *model.exact(observed))
