"""Parts by masks, indices and functions, and saving them."""

import numpy as np
import pytest
import torch

import tracestore as ts
from tests.support import branching, by_id, ids, shelves
from tracestore.loading.held_out import hold_out, require_held_out


def ids_of(dataset):
    return [trace.id for trace in dataset]


@pytest.fixture(params=["raw_path", "sorted_path"])
def dataset(request):
    return ts.OfflineDataset(request.getfixturevalue(request.param))


@pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray, lambda each: each.tolist()])
def test_a_mask_or_indices_choose_what_they_would_of_a_tensor(dataset, convert):
    y = dataset.stack("y")["y"]
    for index in (y > 0, y.argsort()[:50], torch.tensor([3, 5, -1]), torch.tensor([7])):
        assert torch.equal(dataset[convert(index)].stack("y")["y"], y[index])
    assert len(dataset[[]]) == 0
    assert dataset[torch.tensor(7)] == dataset[np.int64(7)] == dataset[7]


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        ([True, False], IndexError, "2 booleans for 400"),
        ([0, 400], IndexError, "400 is out of range"),
        ([399, -1], ValueError, "399 is repeated"),
        (np.ones(400, int), ValueError, "dtype bool"),
        ([0.5], TypeError, "list of integers"),
        ((1, 2), TypeError, "list of integers"),
        (np.ones((400, 1), bool), TypeError, "a boolean for each"),
    ],
)
def test_a_wrong_index_is_refused(raw_path, index, error, message):
    with pytest.raises(error, match=message):
        ts.OfflineDataset(raw_path)[index]


def test_a_part_in_another_order_works_like_any_other(dataset):
    order = np.random.default_rng(0).permutation(400)[:150]
    part, ascending = dataset[order], dataset[np.sort(order)]
    own = ids_of(part)
    assert not part.is_sorted and ascending.is_sorted == dataset.is_sorted
    assert ids_of(part[10:20]) == own[10:20] and ids_of(part[[4, 2]]) == [own[4], own[2]]
    assert ids_of(part.filter(length=3)) == [t.id for t in part if t.length_controlled == 3]
    for first, second in zip(part.split([0.5, 0.5]), ascending.split([0.5, 0.5])):
        assert set(ids_of(first)) == set(ids_of(second))
    assert set(ids_of(hold_out(part)[1])) == set(ids_of(hold_out(ascending)[1]))
    for options in ({}, {"mix": 1}):
        batches = list(ts.make_loader(part, 16, **options))
        assert ids(batches) == [own[i] for batch in batches for i in batch.indices]
        assert sorted(ids(batches)) == sorted(own)
    assert sorted(ids(ts.TraceStream(part, batch_size=16))) == sorted(own)


def test_one_function_cuts_on_several_variables(dataset):
    expected = [t.id for t in dataset[50:] if "z#2" in t and t["y"] > t["z#2"]]
    assert 50 < len(expected) < 200
    for batched in (False, True):
        cut = {"address": "z#2", "where": lambda t: t["y"] > t["z#2"], "batched": batched}
        assert ids_of(dataset[50:].filter(**cut)) == expected
        stream = ts.TraceStream(dataset[50:], batch_size=64).filter(**cut)
        assert sorted(ids(stream)) == sorted(expected)
    with pytest.raises(ValueError, match="a boolean for each of the 400"):
        dataset.filter(where=lambda batch: batch["y"].mean() > 0, batched=True)


@pytest.mark.parametrize("options", [{}, {"workers": 2, "num_files": 3, "memory_limit": 65536}])
def test_a_saved_part_has_its_traces_in_sorted_order(dataset, sorted_path, tmp_path, cli, options):
    part = dataset[:310].filter(where=lambda trace: trace["y"] > 0)
    saved = ts.sort_dataset(part, tmp_path, **options)
    own = by_id(part)
    assert list(saved) == [trace for trace in ts.OfflineDataset(sorted_path) if trace.id in own]
    assert saved.is_sorted and saved.metadata == {"energy": 13}
    assert cli("verify", tmp_path).status == 0
    require_held_out(saved, dataset[310:])
    with pytest.raises(ValueError, match="shares traces"):
        require_held_out(saved, dataset[:20])


def test_a_part_of_many_shelves_is_saved_in_several_passes(tmp_path):
    with ts.TraceWriter(tmp_path / "raw", num_traces_per_file=100) as writer:
        for _ in range(24):
            for width in (100, 101):
                writer.add_arrays({"z": torch.randn(50, width)})
    part = ts.OfflineDataset(tmp_path / "raw")[::3]
    assert by_id(ts.sort_dataset(part, tmp_path / "saved", memory_limit=65536)) == by_id(part)


def test_a_sort_resumes_only_with_the_same_cut(dataset, tmp_path):
    assert ts.sort_dataset(dataset[:100], tmp_path, num_files=2, end_file_index=1) is None
    for other in (dataset[1:101], dataset):
        with pytest.raises(ts.JobConflictError, match="other traces"):
            ts.sort_dataset(other, tmp_path, num_files=2)
    saved = ts.sort_dataset(dataset[range(100)], tmp_path, num_files=2)
    assert by_id(saved) == by_id(dataset[:100]) and len(shelves(tmp_path)) == 2


def test_parts_merge_unless_they_overlap_or_are_empty(dataset, tmp_path):
    with pytest.raises(ts.JobConflictError, match="comes twice"):
        ts.sort_dataset([dataset[:100], dataset[99:150]], tmp_path)
    with pytest.raises(ts.TraceStoreError, match="no traces"):
        ts.sort_dataset(dataset[:0], tmp_path)
    merged = ts.sort_dataset([dataset[:100], dataset[99:150]], tmp_path, drop_duplicates=True)
    assert by_id(merged) == by_id(dataset[:150])


def test_a_saved_part_splits_as_the_part_does_also_after_a_map_or_an_append(raw_path, tmp_path):
    def second_half(dataset):
        return set(ids_of(dataset.split([0.5, 0.5])[1]))

    dataset = ts.OfflineDataset(raw_path)
    training, validation = dataset.split([0.5, 0.5])
    saved = ts.sort_dataset(training, tmp_path / "training")
    mapped = ts.map_dataset(lambda batch: {"y": -batch["y"]}, saved, tmp_path / "mapped")
    assert len(second_half(training)) > 50
    assert second_half(saved) == second_half(mapped) == second_half(training)
    assert set(ids_of(hold_out(saved)[1])) == set(ids_of(hold_out(training)[1]))
    both = ts.sort_dataset([saved, validation], tmp_path / "both")
    assert second_half(both) == set(ids_of(validation))
    grown = ts.save_dataset(branching, tmp_path / "training", 20, seed=1)
    assert second_half(grown) > second_half(training)
    with pytest.raises(ts.JobConflictError, match="already holds"):
        ts.save_dataset(branching, tmp_path / "training", 400, seed=0)


def test_no_trace_changes_sides_when_saved_parts_are_merged(raw_path, tmp_path):
    def held(*datasets):
        return {trace.id for each in datasets for trace in each.split([0.7, 0.3])[1]}

    def saved(*sources):
        return ts.sort_dataset(sources, tmp_path / str(len(list(tmp_path.iterdir()))))

    raw = ts.OfflineDataset(raw_path)
    more = ts.save_dataset(branching, tmp_path / "more", 200, seed=1)
    first, second, third = raw.split([0.3, 0.3, 0.4])
    for other in (more, more.split([0.9, 0.1])[0], more.split([0.3, 0.7])[1]):
        merged = saved(saved(first), other)
        assert held(merged) == held(saved(merged)) == held(first, other)
        assert held(saved(merged.split([0.5, 0.5])[0])) == held(merged.split([0.5, 0.5])[0])
    ends = saved(first, third)
    assert held(ends) == held(saved(ends)) == held(first, third)
    assert held(saved(ends, second, more)) == held(raw, more)
