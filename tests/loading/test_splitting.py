import numpy as np
import pytest

import tracestore as ts
from tests.support import shelves
from tracestore.loading.dataset import sample_of


def write(path, count, seed=0, **options):
    theta = np.random.default_rng(seed).normal(size=count).astype("f4")
    with ts.TraceWriter(path, **options) as writer:
        writer.add_arrays({"theta": theta}, {"x": theta + 1})
    return ts.OfflineDataset(path)


def sides(dataset, fractions=(0.7, 0.2, 0.1), **options):
    parts = dataset.split(fractions, **options)
    return [set(part.__getitems__(list(range(len(part)))).ids) for part in parts]


def test_a_split_moves_nothing_when_traces_are_added_sorted_or_left_out(tmp_path):
    before = sides(write(tmp_path / "raw", 4000))
    assert [len(side) for side in before] == pytest.approx([2800, 800, 400], abs=160)
    grown = write(tmp_path / "raw", 1000, seed=1)
    after = sides(grown)
    assert sum(map(len, after)) == 5000 and all(map(set.issubset, before, after))
    assert sides(ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")) == after
    assert sides(grown[:4000]) == before != sides(grown[:4000], seed=1)
    assert [len(side) for side in sides(grown, [0, 1, 0])] == [0, 5000, 0]


@pytest.mark.parametrize("stable", [False, True])
def test_a_part_can_be_split_again_with_the_same_seed(tmp_path, stable):
    for part in write(tmp_path, 4000).split([0.5, 0.5], stable=stable):
        assert len(part.split([0.5, 0.5])[0]) == pytest.approx(1000, abs=160)


@pytest.mark.parametrize("stable", [False, True])
def test_a_lost_shelf_moves_no_trace_to_another_part(tmp_path, stable):
    whole = write(tmp_path, 5000, num_traces_per_file=500)
    before = [sides(whole, seed=seed, stable=stable) for seed in range(10)]
    shelves(tmp_path)[3].unlink()
    for seed, old in enumerate(before):
        with pytest.warns(UserWarning, match="500 damaged traces are in no part"):
            new = sides(ts.OfflineDataset(tmp_path, on_damage="warn"), seed=seed, stable=stable)
        assert all(map(set.issubset, new, old))
        assert sum(map(len, new)) >= (4500 if stable else 4200) and len(new[2]) > 300


def test_exact_sizes_of_an_incomplete_dataset_come_with_a_warning(tmp_path):
    write(tmp_path, 200, num_traces_per_file=100)
    shelves(tmp_path)[0].unlink()
    with pytest.warns(UserWarning, match="traces are missing.*stable=True"):
        ts.OfflineDataset(tmp_path, allow_incomplete=True).split([0.5, 0.5], stable=False)


def test_a_slice_is_a_part(raw_path):
    dataset = ts.OfflineDataset(raw_path)
    traces = list(dataset)
    for chosen in (slice(90, 130), slice(-5, None), slice(None, 999, 7), slice(5, 2)):
        assert list(dataset[chosen]) == traces[chosen]
        assert list(dataset[50:][chosen]) == traces[50:][chosen]
    with pytest.raises(ValueError, match="step can't be -1"):
        dataset[::-1]


@pytest.mark.parametrize("count", [20, 100_000])
def test_copies_that_would_land_on_both_sides_are_refused(tmp_path, count):
    for name in "ab":
        assert sum(map(len, write(tmp_path / name, count).split([0.9, 0.1]))) == count
    merged = ts.sort_dataset([tmp_path / "a", tmp_path / "b"], tmp_path / "merged")
    with pytest.raises(ts.TraceStoreError, match="identical traces with continuous values"):
        merged.split([0.9, 0.1])
    assert len(sample_of(merged, 0.5)) == pytest.approx(count, rel=0.5)


@pytest.mark.parametrize("levels", [np.arange(5), np.linspace(0, 1, 7)])
def test_discrete_traces_may_repeat(tmp_path, levels):
    k = np.random.default_rng(0).choice(levels, 500)
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"k": k}, {"x": np.sin(k)})
    assert sum(map(len, ts.OfflineDataset(tmp_path).split([0.5, 0.5]))) == 500
