"""A saved network that is used without its model."""

import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributions as td
from torch.distributions import Normal

import tracestore as ts
from tests.support import python
from tracestore.inference import InferenceNetwork, UnreliableError, posterior, train
from tracestore.inference.sampling import model_free


def model(n):
    z = ts.sample("z", Normal(torch.zeros(n, 2), 1.0))
    on = ts.sample("on", td.Categorical(torch.ones(n, 2)))
    ts.sample("share", td.Uniform(torch.zeros(n), 1.0))
    ts.observe("y", None, Normal(z, 0.5).sample())
    ts.observe("total", None, Normal(z.sum(1), 0.01).sample())
    ts.observe("light", None, Normal(on.float(), 0.5).sample())


def exact_mean(observed):
    y, total = observed["y"], observed["total"]
    return total[:, None] / 2 + 0.8 * (y - y.mean(1, keepdim=True))


def made(model, folder, count=6000, num_traces=60_000, **options):
    dataset = ts.save_dataset(model, folder / "traces", count, seed=0, vectorize=count)
    network = InferenceNetwork(dataset, width=32, **options)
    if num_traces:
        train(network, dataset, num_traces=num_traces)
    network.save(folder / "network.pt")
    return InferenceNetwork.load(folder / "network.pt")


def fresh(model, count, *keys):
    batch = ts.OnlineDataset(model, count, seed=9, vectorize=count).__getitems__(range(count))
    return {key: batch[key] for key in keys} if keys else batch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("network")


@pytest.fixture(scope="module")
def network(folder):
    return made(model, folder)


def observations(count):
    return fresh(model, count, "y", "total", "light")


ONE = {"y": [1.0, 0.0], "total": 1.0, "light": 0.8}


@pytest.mark.parametrize("piece", [700, 24_000])
def test_each_of_many_observations_gets_its_own_posterior(network, piece, monkeypatch):
    monkeypatch.setattr(model_free, "_DRAWS", piece)
    observed = observations(40)
    draws = network.sample(observed, 1000, batched=True, seed=0)
    assert draws["z"].shape == (40, 1000, 2) and draws["on"].dtype == torch.int64
    assert (draws["z"].mean(1) - exact_mean(observed)).abs().mean() < 0.05
    assert draws["z"].std(1).mean() == pytest.approx(math.sqrt(0.1), rel=0.12)
    on = (4 * observed["light"] - 2).sigmoid()
    assert (draws["on"].float().mean(1) - on).abs().mean() < 0.05
    assert len(draws["z"].flatten(0, 1).unique(dim=0)) == 40_000


def test_a_seed_decides_the_draws_and_leaves_the_generator_alone(network):
    state = torch.get_rng_state()
    first, again, other = (network.sample(ONE, 5, seed=s)["z"] for s in (1, 1, 1 + 2**32))
    assert first.shape == (5, 2) and torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_posterior_needs_no_model(network):
    result = posterior(None, network, ONE, 2000, seed=0)
    assert not result.weighted and result.reliable and result.ess == pytest.approx(2000)
    assert result.mean("z").tolist() == pytest.approx([0.9, 0.1], abs=0.08)
    assert result.traces[0]["total"] == 1
    with pytest.raises(ValueError, match="need a model"):
        result.predictive(5)
    with pytest.raises(UnreliableError, match="unlike those"):
        posterior(None, network, ONE | {"y": [90.0, 0.0]}, 100)


def test_the_error_names_the_failed_rows_and_carries_the_draws(network):
    observed = observations(1000)
    observed["y"][[3, 700]] = torch.tensor([[40.0, 0.0], [3.0, 3.0]])
    observed["total"][700] = -3.0
    with pytest.raises(UnreliableError, match=r"rows \[3, 700\]") as caught:
        network.sample(observed, 2, batched=True, seed=0)
    error = pickle.loads(pickle.dumps(caught.value))
    unchecked = network.sample(observed, 2, batched=True, seed=0, check=False)
    assert error.rows == [3, 700] and torch.equal(error.result["z"], unchecked["z"])


def test_many_slightly_unusual_observations_fail_together(network):
    observed = observations(2000)
    observed["light"][:] = 4.5
    with pytest.raises(UnreliableError) as caught:
        network.sample(observed, 1, batched=True)
    assert len(caught.value.rows) > 1900


def test_ordinary_observations_pass_however_many_there_are(network):
    assert network.sample(observations(200_000), 1, batched=True)["z"].shape == (200_000, 1, 2)


def test_an_untrained_network_is_refused(tmp_path):
    with pytest.raises(UnreliableError, match="untrained"):
        made(model, tmp_path, 300, 0).sample(ONE, 5)


def test_memory_beyond_the_result_is_bounded(network, folder, tmp_path):
    (tmp_path / "many.py").write_text(f"""if True:
        import resource, torch
        from tracestore.inference import InferenceNetwork
        network = InferenceNetwork.load({str(folder / "network.pt")!r})
        for sets, draws in (20, 2500), (1, 400_000), (400_000, 1):
            y = torch.zeros(sets, 2)
            network.sample(dict(y=y, total=y[:, 0], light=y[:, 0]), draws, batched=True)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    """)
    small, *_, large = map(int, python(tmp_path / "many.py").stdout.split())
    assert large - small < 90  # The states of all rows at once would take 400 MB.


@pytest.mark.parametrize(
    ("observed", "message"),
    [
        ({"y": torch.zeros(3, 2), "total": torch.zeros(4), "light": torch.zeros(3)}, "one length"),
        (ONE, "one length"),
        ({"y": torch.zeros(3, 2), "total": torch.zeros(3)}, "lacks 'light'"),
        ({"y": torch.zeros(3, 5), "total": torch.zeros(3), "light": torch.zeros(3)}, "shape"),
        ({"y": torch.zeros(1, 2), "total": [math.nan], "light": [0.0]}, "'total' has a NaN"),
        ({"y": torch.zeros(2, 2), "total": [0, math.inf], "light": [0, 0]}, r"rows \[1\]"),
    ],
)
def test_bad_observations_are_named(network, observed, message):
    with pytest.raises(ValueError, match=message):
        network.sample(observed, 5, batched=True)


def test_a_dict_scores_as_its_batch_does_and_has_gradients(network):
    batch = fresh(model, 50)
    values = {key: batch[key] for key in ("light", "y", "share", "on", "z", "total")}
    torch.testing.assert_close(network.log_prob(values), network.log_prob(batch))
    z = values["z"].double().requires_grad_()
    [slopes] = torch.autograd.grad(network.log_prob(values | {"z": z}).sum(), z)
    step = torch.tensor([0.003, -0.003])
    up, down = (network.log_prob(values | {"z": z + sign * step}) for sign in (1, -1))
    torch.testing.assert_close(
        (up - down).double() / 2, slopes @ step.double(), atol=2e-3, rtol=0.03
    )
    assert slopes.abs().mean() > 1
    values["share"][0] = 1.5
    assert network.log_prob(values).isneginf().tolist() == [True] + [False] * 49
    with pytest.raises(ValueError, match="lack the choice 'on'"):
        network.log_prob({key: value for key, value in values.items() if key != "on"})


def test_the_density_of_arrays_without_a_prior_integrates_to_one(tmp_path):
    theta = torch.rand(3000, generator=torch.Generator().manual_seed(0))
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"theta": theta}, {"x": theta + 0.2 * theta.flip(0)})
    network, grid = InferenceNetwork(ts.OfflineDataset(tmp_path)), torch.linspace(-1, 2, 3001)
    density = network.log_prob({"theta": grid, "x": torch.full([3001], 0.05)}).exp()
    assert density.sum().item() / 1000 == pytest.approx(1, abs=0.05)
    far = torch.tensor([-3.0, 4.0], requires_grad=True)
    network.log_prob({"theta": far, "x": [0.5, 0.5]}).sum().backward()
    assert far.grad[0] > 0.3 and far.grad[1] < -0.3
    assert network.sample({"x": 0.05}, 500, check=False)["theta"].min() >= 0


def test_whole_numbers_without_a_prior_have_no_density_in_between(tmp_path):
    count = torch.arange(300) % 5
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"count": count}, {"x": count + torch.arange(300) / 100})
    network = InferenceNetwork(ts.OfflineDataset(tmp_path))
    scores = network.log_prob({"count": [1.0, 1.5], "x": [2.0, 2.0]})
    assert scores.isfinite().tolist() == [True, False]
    assert not len(network.log_prob({"count": count[:0], "x": count[:0]}))


def test_what_depends_on_a_choice_that_is_not_proposed_is_refused(tmp_path):
    def partly(n):
        k = ts.sample("k", td.Bernoulli(torch.full([n], 0.5)))
        z = ts.sample("z", Normal(torch.zeros(n), 1.0))
        ts.tag("of k", 10 * k)
        ts.tag("of z", 2 * z)
        ts.observe("y", None, z + k + torch.randn(n))

    network = made(partly, tmp_path, 3000, 20_000, infer="z")
    result = posterior(partly, network, {"y": 2.0}, 500, vectorize=500, seed=0)
    assert result.mean("of z") == 2 * result.mean("z")
    for refused in lambda: result.mean("of k"), lambda: result.predictive(10):
        with pytest.raises(UnreliableError, match="keeps its prior"):
            refused()
    assert set(result.save(tmp_path / "saved").addresses) == {"z", "of z", "y"}


def interleaved(n):
    for _ in range(12):
        ts.observe("y", Normal(ts.sample("x", Normal(torch.zeros(n), 1.0)), 0.2))


def test_choices_in_a_loop_keep_their_places(tmp_path):
    network, batch = made(interleaved, tmp_path, 2000, 0), fresh(interleaved, 30)
    observed = {address: each.values for address, each in batch.by_address("observed").items()}
    draws = network.sample(observed, 200, batched=True, check=False)
    assert (draws["x#7"].mean(1) - observed["y#7"] / 1.04).abs().max() < 0.1
    values = observed | {address: batch[address] for address in draws}
    torch.testing.assert_close(network.log_prob(values), network.log_prob(batch))


def branching(n):
    on = ts.sample("on", td.Bernoulli(torch.full([n], 0.5)))
    ts.observe("y", Normal(on * ts.sample("z", Normal(torch.zeros(n), 1.0), where=on > 0), 1.0))


def hierarchical(n):
    ts.observe(
        "y", Normal(ts.sample("z", Normal(ts.sample("top", Normal(torch.zeros(n), 1.0)), 1.0)), 1.0)
    )


def moving_bounds(n):
    centre = ts.sample("centre", td.Uniform(-torch.ones(n), 1.0))
    ts.observe("y", Normal(ts.sample("z", td.Uniform(centre - 300, centre + 300)), 1.0))


@pytest.mark.parametrize("needed", [branching, hierarchical, moving_bounds])
def test_a_network_that_needs_its_model_says_so(needed, tmp_path):
    network = made(needed, tmp_path, 200, 0)
    for call in (
        lambda: network.sample({"y": 0.0}, 5),
        lambda: network.log_prob({"y": [0.0], "z": [0.0]}),
        lambda: posterior(None, network, {"y": 0.0}),
    ):
        with pytest.raises(ValueError, match="Pass the model"):
            call()


def test_a_network_of_the_first_version_says_what_it_cannot_do():
    path = Path(__file__).parents[1] / "format/network/network.pt"
    with pytest.raises(ValueError, match="format version 1"):
        InferenceNetwork.load(path, encoders={"own": torch.nn.Linear(1, 2)}).sample({}, 5)


@pytest.mark.parametrize("sequence", [list, tuple])
def test_plain_numbers_keep_their_precision(sequence):
    rows, _ = model_free.as_rows({"y": sequence([1e9 + 0.5, 2.0])}, batched=False)
    assert rows["y"].tolist() == [[1e9 + 0.5, 2.0]]
