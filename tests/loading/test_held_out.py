from collections import Counter

import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tracestore.loading.held_out import hold_out, hold_out_sample, never_held_out


def line(n):
    ts.observe("y", Normal(ts.sample("z", Normal(torch.zeros(n), 1.0)), 0.5))


def saved(path, count, seed=0):
    return ts.save_dataset(line, path, count, seed=seed, vectorize=500)


def values(dataset):
    return set(dataset.stack("z")["z"].tolist()) if len(dataset) else set()


def ids(batches):
    return [each for batch in batches for each in batch.ids]


def test_a_tenth_is_held_out_of_a_small_dataset_and_a_bounded_number_of_a_large_one(tmp_path):
    dataset = saved(tmp_path, 120_000)
    for part, expected in (dataset[:2000], 200), (dataset, 8192):
        training, held = hold_out(part)
        assert len(training) + len(held) == len(part)
        assert abs(len(held) - expected) < 4 * expected**0.5
    assert abs(len(never_held_out(dataset)) - 108_000) < 500


def test_appending_or_sorting_never_holds_out_a_trace_that_was_trained_on(tmp_path):
    small = saved(tmp_path / "raw", 1000)
    trained, safe = values(hold_out(small, 200)[0]), values(never_held_out(small))
    large = saved(tmp_path / "raw", 5000)
    held = values(hold_out(large, 200)[1])
    assert held and not held & trained and not held & values(never_held_out(large))
    assert safe == trained < values(never_held_out(large))
    assert held == values(hold_out(ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted"), 200)[1])


def test_a_part_of_a_users_split_still_holds_out_a_tenth(tmp_path):
    for part in saved(tmp_path, 4000).split([0.5, 0.5]):
        assert 150 < len(hold_out(part)[1]) < 250


def test_the_copies_of_a_trace_stay_on_one_side(tmp_path):
    z = torch.randn(500, generator=torch.Generator().manual_seed(0)).repeat(2)
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"z": z}, {"y": 2 * z})
    dataset = ts.OfflineDataset(tmp_path)
    training, held = hold_out(dataset)
    assert 50 < len(held) < 150 and not values(held) & values(training)
    assert values(never_held_out(dataset)) == values(training)


def test_a_dataset_is_never_held_out_whole(tmp_path):
    lone = hold_out(saved(tmp_path, 500))[1][:1]
    assert list(map(len, hold_out(lone))) == [1, 0] and len(never_held_out(lone)) == 1


def test_a_streams_held_out_traces_have_its_weights_and_functions(tmp_path):
    sources = [saved(tmp_path / "a", 5000), saved(tmp_path / "b", 2000, 1)]
    stream = ts.TraceStream([*sources, saved(tmp_path / "c", 1, 2)], 50, weights=[1, 3, 0.01])
    stream = stream.select(lambda trace: trace["z"] > 0).map(lambda t: t.with_values({"y": 7.0}))
    training, held = hold_out_sample(stream, 1000, 64)
    counts = Counter(source for batch in held for source in batch.sources.tolist())
    assert 2 < counts[1] / counts[0] < 4.5
    assert all((batch["y"] == 7).all() and (batch["z"] > 0).all() for batch in held)
    assert ids(held) == ids(hold_out_sample(stream, 1000, 64)[1])
    assert not set(ids(held)) & set(ids(batch for _, batch in zip(range(20), training)))


@pytest.mark.parametrize("seed", [None, 0])
def test_an_online_dataset_holds_out_the_same_runs_each_time_and_never_makes_them(seed):
    online = ts.OnlineDataset(line, 300, seed=seed, vectorize=100)
    first, second = (ids(hold_out_sample(online, 200, 64)[1]) for _ in range(2))
    assert first == second and len(set(first)) == 200
    assert not set(first) & set(ids(ts.make_loader(online, 100)))
