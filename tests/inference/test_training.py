import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

import tracestore as ts
from tests.inference.encoders import Failing, ids, watch
from tests.support import branching
from tracestore.inference import InferenceNetwork, train
from tracestore.loading.held_out import never_held_out


def noisy(n):
    """Most of the observation is noise, which a network can learn by heart."""
    z = ts.sample("z", Normal(torch.zeros(n), 1.0))
    ts.observe("y", Normal(z[:, None] * (torch.arange(30) < 4), 1.0))


def test_by_default_a_small_dataset_stops_by_itself_and_is_not_overfitted(tmp_path):
    dataset = ts.save_dataset(noisy, tmp_path, 3000, seed=0, vectorize=1000)
    network = InferenceNetwork(dataset[:1000], width=32)
    history = train(network, dataset[:1000])
    assert history[-1].num_traces < 250_000
    [fresh] = ts.make_loader(dataset[1000:], 2000)
    exact = 0.5 * math.log(2 * math.pi * math.e / 5)
    assert network(fresh) < exact + 0.2


def test_the_weights_with_the_best_validation_loss_are_kept(dataset):
    training, validation = dataset[:12], dataset[12:200]
    network = InferenceNetwork(training, width=16)
    history = train(network, training, validation=validation, num_traces=1500, learning_rate=0.02)
    losses = [entry.validation for entry in history]
    assert history[-1].num_traces == 1500 and history[-1].training < history[0].training
    [batch] = ts.make_loader(validation, len(validation))
    assert network(batch).item() <= min(losses) + 1e-4 < losses[-1] - 0.1


def test_the_weights_from_before_the_run_are_kept_if_none_beat_them(dataset):
    network, batch = InferenceNetwork(dataset, width=8), ts.collate(dataset[:50])
    train(network, dataset, num_traces=5000)
    before = network(batch)
    train(network, dataset[:2], validation=dataset[2:], num_traces=20, learning_rate=0.2)
    assert network(batch) == before


def test_a_loss_that_turns_nan_stops_the_run_with_the_last_good_weights(dataset):
    encoder = Failing(45, lambda values: torch.full([len(values), 8], math.nan))
    network = InferenceNetwork(dataset, encoders={"y": encoder})
    [batch] = ts.make_loader(dataset, 2000)
    before = network.eval()(batch)
    with pytest.raises(ts.TraceStoreError, match="became NaN or infinite after 2,... traces"):
        train(network, dataset, num_traces=4000, batch_size=50)
    encoder.left = None
    assert network(batch) < before


SOURCES = {
    "part": lambda d: d[:600],
    "stream": lambda d: ts.TraceStream(d[:600], 64),
    "endless": lambda d: ts.TraceStream(d[:600], 64, steps_per_epoch=3),
    "weighted": lambda d: ts.TraceStream([d[:500], d[500:600], d[600:601]], 64, weights=[4, 9, 1]),
    "filtered": lambda d: ts.TraceStream(d[:900], 64).filter(length=[2, 3]).map(lambda t: t),
    "selected": lambda d: ts.TraceStream(d[:900], 64).select(lambda trace: trace["y"] > 0),
    "online": lambda d: ts.OnlineDataset(branching, 256),
    "seeded": lambda d: ts.OnlineDataset(branching, 256, seed=0),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_kind_of_source_validates_on_traces_that_it_does_not_train_on(dataset, source):
    network, state = InferenceNetwork(dataset, width=8), torch.get_rng_state()
    trained, validated = watch(network)
    last = train(network, SOURCES[source](dataset), num_traces=700, batch_size=64)[-1]
    assert 700 <= last.num_traces < 764 and math.isfinite(last.validation)
    assert len(ids(validated)) >= 20 and not ids(validated) & ids(trained)
    assert not ids(validated) & {trace.id for trace in never_held_out(dataset)}
    assert torch.equal(state, torch.get_rng_state())


def test_a_second_run_on_a_stream_goes_on_to_other_traces(dataset):
    network = InferenceNetwork(dataset, width=8)
    stream, (trained, _) = ts.TraceStream(dataset, 50, steps_per_epoch=2), watch(network)
    for _ in range(2):
        train(network, stream, num_traces=100)
    assert len(ids(trained)) == 200


@pytest.mark.parametrize(("count", "validation"), [(3, None), (50, None), (400, False)])
def test_a_tiny_dataset_or_one_without_validation_is_trained_on_whole(dataset, count, validation):
    network = InferenceNetwork(dataset, width=8)
    trained, validated = watch(network)
    history = train(network, dataset[:count], num_traces=count, validation=validation)
    assert len(ids(trained)) == count and not validated and history[-1].validation is None


def test_a_run_ends_even_if_nothing_can_be_held_out(dataset, caplog):
    network = InferenceNetwork(dataset, width=8)
    assert train(network, never_held_out(dataset)[:3])[-1].validation is None
    assert "too few traces to hold any out" in caplog.text
    with pytest.raises(ValueError, match="validation=False.*give num_traces"):
        train(network, dataset, validation=False)


def arrays(path, z, y, name="y"):
    with ts.TraceWriter(path) as writer:
        writer.add_arrays({"z": z}, {name: y})
    return ts.OfflineDataset(path)


def test_an_imported_validation_set_is_scored_with_the_models_prior(tmp_path):
    dataset = ts.save_dataset(noisy, tmp_path / "model", 2000, seed=0, vectorize=1000)
    [fresh] = ts.make_loader(dataset[1500:], 500)
    network = InferenceNetwork(dataset[:1500], width=16)
    validation = arrays(tmp_path / "arrays", fresh["z"], fresh["y"])
    history = train(network, dataset[:1500], validation=validation, num_traces=3000)
    assert abs(history[-1].validation - network(fresh)) < 0.03


@pytest.mark.parametrize(
    ("z", "y", "name", "reason"),
    [
        ([], [30], "x", r"it lacks the observation 'y', and has \['x'\]"),
        ([], [31], "y", r"'y' has the shape \[31\], but the network was made for \[30\]"),
        ([2], [30], "y", r"doesn't know its choices \['z'\], or knows them with other shapes"),
    ],
)
def test_a_set_that_does_not_fit_is_refused_with_the_reason(tmp_path, z, y, name, reason):
    dataset = ts.save_dataset(noisy, tmp_path / "model", 100, seed=0, vectorize=100)
    other = arrays(tmp_path / "arrays", torch.randn(50, *z), torch.randn(50, *y), name)
    network = InferenceNetwork(dataset, width=8)
    with pytest.raises(ValueError, match=f"the validation set .* doesn't fit.*{reason}"):
        train(network, dataset, validation=other)
    with pytest.raises(ValueError, match=f"the training set .* doesn't fit.*{reason}"):
        train(network, other)


@pytest.mark.parametrize("trained_before", [False, True])
def test_a_later_dataset_may_have_a_wider_range(tmp_path, trained_before):
    z = 2 * torch.rand(4000, generator=(generator := torch.Generator().manual_seed(0)))
    y = z + 0.05 * torch.randn(4000, generator=generator)
    narrow, wide = arrays(tmp_path / "narrow", z / 2, y / 2), arrays(tmp_path / "wide", z, y)
    network = InferenceNetwork(narrow, width=16)
    if trained_before:
        train(network, narrow, num_traces=2000)
    train(network, wide, num_traces=15_000)
    batch = ts.collate(wide.filter(where={"z": lambda z: z > 1.5}, batched=True))
    assert network(batch) < 0.5 * math.log(2 * math.pi * math.e * 0.05**2) + 0.1


def test_nothing_is_fitted_to_the_traces_that_are_held_out(tmp_path):
    dataset = ts.save_dataset(noisy, tmp_path, 500, seed=0, vectorize=500)
    whole, kept = InferenceNetwork(dataset), InferenceNetwork(never_held_out(dataset))
    assert len(never_held_out(dataset)) < 470
    torch.testing.assert_close(whole.state_dict(), kept.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize("wrap", [lambda part: part, lambda part: ts.TraceStream(part, 16)])
def test_a_batch_norm_gets_through_a_batch_of_one_trace(dataset, wrap, running):
    layer = nn.BatchNorm1d(8, track_running_stats=running)
    network = InferenceNetwork(dataset, encoders={"y": nn.Sequential(nn.Linear(1, 8), layer)})
    trained, _ = watch(network)
    train(network, wrap(dataset[:33]), validation=dataset[33:34], num_traces=66, batch_size=16)
    assert [len(batch) for batch in trained] == [16, 16, 1] * 2
    assert layer.training and not layer._forward_hooks


def sixteen_ways(n):
    k = ts.sample("k", Categorical(torch.ones(n, 16)))
    for way in range(16):
        ts.sample(f"z{way}", Normal(torch.zeros(n), 1.0), where=k == way)
    ts.observe("y", Normal(k.float(), 1.0))


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    root = tmp_path_factory.mktemp("branches")
    ts.save_dataset(sixteen_ways, root / "raw", 20_000, seed=0, vectorize=5000)
    ts.sort_dataset(root / "raw", root / "sorted")
    return root


@pytest.mark.parametrize(
    "opened",
    [
        lambda root: ts.OfflineDataset(root / "raw"),
        lambda root: ts.OfflineDataset(root / "sorted"),
        lambda root: ts.OfflineDataset(root / "sorted", memory_limit="2MB"),
        lambda root: ts.TraceStream(root / "sorted", 128),
        lambda root: ts.TraceStream(root / "sorted", 128, steps_per_epoch=100),
    ],
)
def test_batches_mix_structures_as_well_as_free_draws(branches, opened):
    network = InferenceNetwork(ts.OfflineDataset(branches / "raw")[:1000], width=8)
    trained, _ = watch(network)
    train(network, opened(branches), num_traces=1280, batch_size=128)
    counts = torch.stack([batch["k"].bincount(minlength=16) for batch in trained]).float()
    assert counts.var() < 2 * 8  # Free draws give 7.5, and four stretches about 250.
