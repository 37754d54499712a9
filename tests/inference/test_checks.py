"""A result is right or refused, and ordinary results are not refused."""

import math
import pickle

import pytest
import scipy.stats
import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, UnreliableError, posterior, train
from tracestore.inference.results.checks import check_weights, pareto_k

UNIT = Normal(0.0, 1.0)


def inferred(model, network, y, runs=2000, **options):
    observed = y if isinstance(y, dict) else {"y": y}
    return posterior(model, network, observed, runs, vectorize=runs, seed=0, **options)


def refusal(message):
    return pytest.raises(UnreliableError, match=message)


def assert_near(result, mean, std):
    assert abs(result.mean("z") - mean) < std / 3 and abs(result.std("z") / std - 1) < 0.25


def gaussian(n, prior=UNIT, noise=0.5):
    ts.observe("y", None, ts.sample("z", prior.expand([n])) + noise * torch.randn(n))


def trained(model, path, weighted=True, num_traces=20_000, **options):
    dataset = ts.save_dataset(model, path, 8000, seed=0, vectorize=8000, **options)
    network = InferenceNetwork(dataset, width=16, weighted=weighted)
    train(network, dataset, num_traces=num_traces)
    network.save(path / "network.pt")  # All that the checks need must be in the file.
    return InferenceNetwork.load(path / "network.pt")


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return trained(gaussian, tmp_path_factory.mktemp("gaussian"))


def sharp(n):
    ts.observe("y", Normal(ts.sample("z", UNIT.expand([n])), 0.003))


def test_the_error_says_what_was_measured_and_carries_the_result():
    with refusal("effective sample size: .*limit of 100. The 2,000 runs.*Ask for more") as raised:
        inferred(sharp, None, 1.0, refine=0)
    result, unchecked = raised.value.result, inferred(sharp, None, 1.0, refine=0, check=False)
    assert isinstance(raised.value, ts.TraceStoreError) and not result.reliable
    assert result.mean("z") == unchecked.mean("z") and result.checks == unchecked.checks
    [size] = [each for each in result.checks if each.name == "effective sample size"]
    assert (size.figure, size.limit, size.passed) == (result.ess, 100, False)
    assert result.log_evidence_error == pytest.approx(math.sqrt(1 / result.ess - 1 / 2000))
    assert pickle.loads(pickle.dumps(raised.value)).result.ess == result.ess


@pytest.mark.parametrize("shape", [-0.2, 0.3, 0.9])
def test_pareto_k_is_the_shape_of_the_tail(shape):
    weights = scipy.stats.genpareto(shape).rvs(200_000, random_state=0)
    assert abs(pareto_k(torch.tensor(weights).log()) - shape) < 0.12


def test_a_heavy_tail_fails_although_the_effective_size_passes():
    levels = (torch.arange(3000, dtype=torch.float64) + 0.5) / 3000
    size, tail, _ = check_weights((levels**-0.9 + 8).log(), True)
    assert size.passed and not tail.passed


def test_the_figures_of_a_choice_that_few_runs_make_are_refused():
    def model(n):
        rare = ts.sample("rare", td.Bernoulli(torch.full([n], 0.004))) > 0
        ts.sample("a", UNIT.expand([n]), where=rare)
        ts.observe("y", UNIT.expand([n]))

    result = inferred(model, None, 0.0)
    assert result.reliable and result.mean("rare") < 0.01
    with refusal("effective sample size of 'a'.*of the 2,000 runs have 'a'"):
        result.std("a")
    assert inferred(model, None, 0.0, check=False).mean("a").isfinite()


def test_ordinary_observations_pass_and_a_distant_one_is_refused(plain):
    for y in torch.linspace(-3.2, 3.2, 9):
        assert_near(inferred(gaussian, plain, y), 0.8 * y, 0.447)
    with refusal("unlike those that the network was trained on"):
        inferred(gaussian, plain, 8.0)


def on_a_line(z, noise):
    return torch.stack([z, z], 1) + 0.05 * noise


def on_a_circle(z, noise):
    return torch.stack([(2 * z).cos(), (2 * z).sin()], 1) + 0.05 * noise


@pytest.mark.parametrize(
    ("curve", "usual", "impossible"),
    [(on_a_line, [1.0, 1.0], [0.5, -0.1]), (on_a_circle, [0.0, 1.0], [0.1, 0.0])],
)
def test_ordinary_numbers_in_an_impossible_combination(curve, usual, impossible, tmp_path):
    def model(n):
        ts.observe("y", None, curve(ts.sample("z", UNIT.expand([n])), torch.randn(n, 2)))

    network = trained(model, tmp_path, num_traces=1)
    for y, passes in ((usual, True), (impossible, False)):
        checks = inferred(model, network, y, 10, check=False).checks
        assert [each.passed for each in checks if "unusual" in each.name] == [passes]


def test_a_later_dataset_makes_its_observations_ordinary(plain, tmp_path):
    network, wider = pickle.loads(pickle.dumps(plain)), Normal(0.0, 4.0)
    train(
        network,
        ts.save_dataset(gaussian, tmp_path, 2000, args=(wider,), vectorize=2000),
        num_traces=1,
    )
    checks = inferred(gaussian, network, 8.0, 10, args=(wider,), check=False).checks
    assert all(each.passed for each in checks if "unusual" in each.name)


def squared(n):
    ts.observe("y", None, ts.sample("z", UNIT.expand([n])) ** 2 + 0.02 * torch.randn(n))


@pytest.mark.parametrize(("num_traces", "cause"), [(1000, "untrained"), (15_000, "still learning")])
def test_a_network_that_has_not_finished_learning_is_refused(num_traces, cause, tmp_path):
    with refusal(cause):
        inferred(squared, trained(squared, tmp_path, num_traces=num_traces), 1.0)


def mostly_failing(n):
    y = ts.sample("z", UNIT.expand([n])) + 0.5 * torch.randn(n)
    ts.observe("y", None, y.where(torch.rand(n) < 0.3, math.nan))


@pytest.mark.filterwarnings("ignore:.*NaN or infinite")
@pytest.mark.parametrize(("simulator", "count"), [(gaussian, 300), (mostly_failing, 900)])
def test_few_usable_simulations_are_refused_however_long_the_training(simulator, count, tmp_path):
    dataset = ts.save_dataset(simulator, tmp_path, count, seed=0, vectorize=count)
    train(network := InferenceNetwork(dataset, width=8), dataset, num_traces=15_000)
    for model in (gaussian, None):
        with refusal("simulations trained on: 2"):
            inferred(model, network, 1.0)
    with refusal("Train on more simulations"):
        network.sample({"y": 1.0}, 10)


def two_readings(n, second_informs):
    z = ts.sample("z", UNIT.expand([n]))
    second = 0.6 * z + 0.8 * torch.randn(n) if second_informs else torch.randn(n)
    ts.observe("y", None, torch.stack([0.2 * z + torch.randn(n), second], 1))


def test_a_network_that_is_calibrated_but_ignores_an_observation_is_refused(tmp_path):
    network = trained(two_readings, tmp_path, args=(False,))
    assert inferred(two_readings, network, [0.0, 1.0], args=(False,)).reliable
    with refusal("the observations predict how the network's draws of 'z' miss") as error:
        inferred(two_readings, network, [0.0, 1.0], runs=10, args=(True,))
    assert sum(not check.passed for check in error.value.result.checks) == 1


def unsteady(n, has_drifted):
    """The second reading is noise, unless the first is high and the device has drifted."""
    z, first = ts.sample("z", UNIT.expand([n])), torch.rand(n)
    second = torch.randn(n).where(~(has_drifted & (first > 0.7)), 0.8 * z + 0.6 * torch.randn(n))
    ts.observe("y", None, torch.stack([first, second, z + 2 * torch.randn(n)], 1))


def test_errors_at_distant_observations_refuse_only_those(tmp_path):
    network = trained(unsteady, tmp_path, args=(False,))
    assert_near(inferred(unsteady, network, [0.1, 0.0, 1.0], args=(True,)), 0.2, 0.894)
    with refusal("the observations predict"):
        inferred(unsteady, network, [0.95, 1.5, 1.0], args=(True,))


def many_readings(n, flipped=None):
    z = ts.sample("z", UNIT.expand([n, 60]))
    signs = 1 - 2 * (torch.arange(60) == (-1 if flipped is None else flipped))
    ts.observe("y", None, signs * z + 0.5 * torch.randn(n, 60))


def test_a_fault_in_one_element_of_a_long_vector_is_refused(tmp_path):
    dataset = ts.save_dataset(many_readings, tmp_path, 1000, seed=0, vectorize=1000)
    train(network := InferenceNetwork(dataset, width=8), dataset, num_traces=1800, batch_size=32)
    y = dataset[0]["y"]
    assert inferred(many_readings, network, y, runs=400).reliable
    with refusal("draws of 'z' are shifted, too narrow or too wide"):
        inferred(many_readings, network, y, runs=400, args=(5,))


@pytest.mark.parametrize("vectorize", [1000, None])
@pytest.mark.parametrize(
    "prior", [td.Bernoulli(1e-4), td.Categorical(torch.tensor([1 - 1e-4, 1e-4, 0]))]
)
def test_a_rare_category_is_found_without_a_network(prior, vectorize):
    def model(*rows):
        ts.observe("y", Normal(5.0 * ts.sample("fault", prior.expand(rows)), 1.0))

    for y, chance in (4.5, 0.688), (0.0, 0.0):
        result = posterior(model, None, {"y": y}, 1000, vectorize=vectorize, seed=0)
        evidence = torch.tensor([1 - 1e-4, 1e-4]) @ UNIT.log_prob(y - torch.tensor([0, 5])).exp()
        assert result.mean("fault") == pytest.approx(chance, rel=0.1, abs=1e-6)
        assert result.log_evidence == pytest.approx(math.log(evidence), abs=0.1)


@pytest.mark.parametrize("noise", [0.2, 1.0])
def test_a_network_for_another_simulator_is_refused(plain, noise):
    with refusal("draws of 'z' are shifted, too narrow or too wide"):
        inferred(gaussian, plain, 1.0, args=(UNIT, noise))


@pytest.mark.parametrize(
    ("prior", "mean", "std"),
    [
        (Normal(0.0, 0.5), 0.75, 0.354),
        (Normal(1.0, 1.0), 1.4, 0.447),
        (td.Uniform(0.0, 1.0), 0.76, 0.2),
    ],
)
@pytest.mark.parametrize("vectorized", [False, True])
def test_a_changed_prior_is_corrected_for(plain, prior, mean, std, vectorized):
    def single():
        ts.observe("y", None, ts.sample("z", prior) + 0.5 * torch.randn(()))

    if vectorized:
        result = inferred(gaussian, plain, 1.5, args=(prior,))
    else:
        result = posterior(single, plain, {"y": 1.5}, 700, seed=0, check=False)
    assert_near(result, mean, std)
    assert not result.weighted and result.log_evidence is None


def test_a_prior_beyond_that_of_training_is_refused(tmp_path):
    network = trained(gaussian, tmp_path, args=(td.Uniform(0.0, 1.0),))
    with refusal("The prior of 'z' now allows values that it didn't"):
        inferred(gaussian, network, 1.0, args=(td.Uniform(0.0, 2.0),))


def test_another_prior_than_that_of_some_arrays_is_refused(tmp_path):
    def unknown_prior(n):
        ts.observe("y", None, ts.sample("z", None, value=torch.randn(n)) + 0.5 * torch.randn(n))

    def naming(n, prior):
        ts.sample("z", prior.expand([n]))
        ts.observe("y", None, torch.zeros(n))

    network = trained(unknown_prior, tmp_path)
    assert_near(inferred(naming, network, 1.5, args=(UNIT,)), 1.2, 0.447)
    with refusal("prior of 'z' isn't that of the network's dataset"):
        inferred(naming, network, 1.5, args=(Normal(0.0, 0.5),))


@pytest.mark.filterwarnings("ignore:.*effective sample size")
def test_weights_that_training_ignored_are_put_back_or_refused(tmp_path):
    network = trained(gaussian, tmp_path / "a", False, proposal={"z": Normal(2.0, 0.7)})
    assert_near(inferred(gaussian, network, 2.0, 8000), 1.6, 0.447)
    network = trained(gaussian, tmp_path / "b", False, proposal={"z": td.StudentT(2.0, 2.0, 0.3)})
    with refusal("Training capped or ignored that share of the dataset's importance weights"):
        inferred(gaussian, network, 2.0)


def test_a_run_that_ends_before_it_observes_is_no_draw(tmp_path):
    def model(n):
        z = ts.sample("z", UNIT.expand([n]))
        ts.observe("y", None, z + 0.5 * torch.randn(n), where=z <= 1)

    result = inferred(model, trained(model, tmp_path), 1.5, check=False)
    assert result.resample(2000)["z"].max() <= 1 and result.ess > 1200


def test_observations_that_go_missing_by_chance(tmp_path, plain):
    def model(n):
        for day in range(12):
            z = ts.sample(f"z{day}", UNIT.expand([n]))
            ts.observe(f"y{day}", None, z + 0.5 * torch.randn(n), where=torch.rand(n) < 0.7)

    observed = {f"y{day}": (day - 6) / 3 for day in range(12) if day % 3}
    result = inferred(model, trained(model, tmp_path), observed | {"y0": None}, check=False)
    assert result.ess == pytest.approx(2000)
    assert abs(result.std("z0") - 1) < 0.2 and abs(result.mean("z10") - 1.07) < 0.15
    with pytest.raises(
        ValueError, match="'y' is missing, and the network wasn't trained with such"
    ):
        inferred(lambda n: (gaussian(n), ts.observe("x", None, torch.zeros(n))), plain, {"y": None})


def test_a_choice_that_keeps_its_prior_has_no_figures(tmp_path):
    def model(n):
        z, noise = (ts.sample(name, UNIT.expand([n])) for name in ("z", "noise"))
        ts.observe("y", None, z + 0.5 * noise)

    dataset = ts.save_dataset(model, tmp_path, 8000, seed=0, vectorize=8000)
    train(network := InferenceNetwork(dataset, width=16, infer="z"), dataset, num_traces=20_000)
    assert_near(result := inferred(model, network, 1.5), 1.2, 0.447)
    with refusal("'noise' keeps its prior"):
        result.mean("noise")


def test_refining_without_a_likelihood_is_refused(plain):
    with pytest.raises(ValueError, match="refining needs a likelihood"):
        inferred(gaussian, plain, 1.0, refine=1000)
