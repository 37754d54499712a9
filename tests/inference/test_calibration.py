import matplotlib.pyplot as plt
import pytest
import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from tracestore.inference import InferenceNetwork, calibration, train
from tracestore.inference.results import ranks
from tracestore.inference.results.calibration import Calibration, RankedVariable


def judged(seed, width=1, traces=500, shift=0.0, scale=1.0, follows=1.0, rounded=False):
    """Judges draws for z ~ Normal(0, 1) and y ~ Normal(z, 1), which are exact by default."""
    generator = torch.Generator().manual_seed(seed)
    z, noise, draws = (
        torch.randn(traces, n, width, generator=generator).double() for n in (1, 1, 20)
    )
    mean, std = follows * (z + noise) / 2, (1 - follows / 2) ** 0.5
    draws = (mean := mean + shift * std) + scale * std * draws
    distances = [(each - mean).square().sum(2) for each in (z, draws)]
    joint = ranks.rank(distances[0][:, 0], distances[1], generator)
    truth, draws = (each.round() if rounded else each for each in (z[:, 0], draws))
    ranked = RankedVariable(ranks.rank(truth, draws, generator), truth, draws[:, :4])
    return Calibration({"z": ranked}, joint, (z + noise)[:, 0])


@pytest.mark.parametrize(
    ("options", "repeats"),
    [({}, 600), ({"rounded": True}, 300), ({"width": 300, "traces": 100}, 100)],
)
def test_an_exact_posterior_passes_at_the_stated_rate(options, repeats):
    reports = [judged(seed, **options) for seed in range(repeats)]
    assert sum(not each.passed for each in reports) <= 0.01 * repeats + 3
    assert all(each.informative for each in reports)


@pytest.mark.parametrize(
    ("options", "finding"),
    [
        ({"scale": 0.7}, "too narrow"),
        ({"scale": 1.4}, "too wide"),
        ({"shift": 0.3}, "shifted"),
        ({"follows": 0.0}, "wrong for some observations"),
    ],
)
def test_a_wrong_posterior_fails_with_its_fault(options, finding):
    for seed in range(10):
        report = judged(seed, **options)
        assert not report.passed and report.findings["z[0]"] == finding and finding in str(report)
        assert ("nothing but the prior" in str(report)) == ("follows" in options)


def test_the_joint_ranks_show_a_small_error_in_hundreds_of_choices():
    report = judged(0, width=300, traces=200, scale=0.97)
    assert report.findings == {"jointly": "too narrow or shifted"}
    assert len(str(report).splitlines()) < 25 and len(report.plot().axes) == 12
    plt.close("all")


def model(n, noise=0.5):
    z = ts.sample("z", Normal(torch.zeros(n, 2), 1.0))
    on = ts.sample("on", td.Bernoulli(torch.full([n], 0.3)))
    ts.observe("y", None, Normal(z, noise).sample())
    ts.observe("light", None, Normal(on, 1.0).sample())


def simulated(model, count, seed, **options):
    return ts.OnlineDataset(model, count, seed=seed, vectorize=count, **options)


def learned(model, folder, num_traces=40_000):
    dataset = ts.save_dataset(model, folder / "traces", 8000, seed=0, vectorize=4000)
    training, test = dataset.split([0.9, 0.1])
    train(network := InferenceNetwork(training, width=32), training, num_traces=num_traces)
    network.save(folder / "network.pt")
    return InferenceNetwork.load(folder / "network.pt"), training, test


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    return learned(model, tmp_path_factory.mktemp("calibrated"))


def test_a_trained_network_passes_on_held_out_traces(prepared):
    network, _, test = prepared
    report = calibration(network, test, seed=0)
    assert report.passed and report.informative and report.ranks["z"].shape == (len(test), 2)
    for key in "z", "on", None:
        assert (report.coverage(key, 0.8) - 0.8).abs().max() < 0.06
    assert torch.equal(report.joint_ranks, calibration(network, test, seed=0).joint_ranks)


@pytest.mark.parametrize(("noise", "finding"), [(0.9, "too narrow"), (0.15, "too wide")])
def test_it_fails_on_another_simulator(prepared, noise, finding):
    report = calibration(prepared[0], simulated(model, 500, 1, kwargs={"noise": noise}), seed=0)
    assert report.findings["z[0]"] == report.findings["z[1]"] == finding
    assert "on" not in report.findings


@pytest.mark.filterwarnings("ignore:.*effective sample size")
def test_weighted_traces_are_thinned_to_the_prior(prepared, tmp_path):
    wide = {"z": Normal(torch.zeros(2), 2.0)}
    dataset = ts.save_dataset(model, tmp_path, 3000, seed=1, vectorize=3000, proposal=wide)
    assert calibration(prepared[0], dataset, seed=0).passed


def test_traces_of_training_are_refused_and_so_are_their_copies(prepared, tmp_path):
    network, training, _ = prepared
    with ts.TraceWriter(tmp_path) as writer:
        for trace in training[:100]:
            writer.add(trace)
    again = ts.OnlineDataset(model, 4000, seed=0, vectorize=4000)
    for dataset in training, training[500:560], ts.OfflineDataset(tmp_path), again:
        with pytest.raises(ValueError, match="was trained on traces of"):
            calibration(network, dataset)


def test_a_resumed_run_remembers_its_traces(prepared, tmp_path):
    training = prepared[1]
    for _ in range(2):
        network = InferenceNetwork(training, width=8)
        train(network, training, num_traces=3000, checkpoint=tmp_path / "run.pt")
    with pytest.raises(ValueError, match="was trained on"):
        calibration(network, training)


def test_a_network_that_knows_only_the_prior_is_told_so(tmp_path):
    def squares(n, related):
        z = ts.sample("z", Normal(torch.zeros(n), 1.0))
        ts.observe("y", Normal((z if related else torch.randn(n)) ** 2, 0.1))

    dataset = ts.save_dataset(squares, tmp_path, 3000, seed=0, vectorize=3000, args=(False,))
    network = InferenceNetwork(dataset)
    for related in False, True:
        report = calibration(network, simulated(squares, 300, 1, args=(related,)), seed=0)
        assert not report.informative and report.passed != related


def bursts(n, share=0.5):
    on = ts.sample("on", td.Bernoulli(torch.full([n], share)))
    size = ts.sample("size", Normal(torch.full([n], 2.0), 1.0), where=on > 0)
    ts.observe("y", Normal(on * size, 1.0))


def test_a_model_that_branches_is_run(tmp_path):
    network, _, test = learned(bursts, tmp_path, 25_000)
    with pytest.raises(ValueError, match="Pass the model"):
        calibration(network, test)
    options = {"model": bursts, "vectorize": 30, "num_traces": 200, "num_draws": 30, "seed": 0}
    report = calibration(network, test, **options)
    assert (
        report.passed and report.informative and set(report.ranks) == {"on", "size", "made(size)"}
    )
    assert 60 < report.ranks["size"].isnan().sum() < 140
    with pytest.raises(ValueError, match="can't propose 'on'"):
        calibration(InferenceNetwork(test, infer="size"), test, **options)
    summed = ts.map_dataset(lambda batch: {"twice": 2 * batch["y"]}, test, tmp_path / "summed")
    with pytest.raises(ValueError, match="doesn't observe 'twice'"):
        calibration(InferenceNetwork(summed), summed, **options)
    other = calibration(network, simulated(bursts, 200, 1, kwargs={"share": 0.95}), **options)
    assert other.findings["made(size)"] == "shifted"


def test_too_few_traces_are_refused(prepared):
    with pytest.raises(ValueError, match="at least 20"):
        calibration(prepared[0], prepared[2][:5])
