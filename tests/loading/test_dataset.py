import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import tracestore as ts
from tests.support import branching, ids, imaging, python, shelves
from tracestore.storage.shelf.reader import Shelf


@pytest.fixture(params=["raw_path", "sorted_path"])
def dataset(request):
    return ts.OfflineDataset(request.getfixturevalue(request.param))


def id_set(traces):
    return {trace.id for trace in traces}


def test_an_unsorted_dataset_is_in_the_order_of_writing(raw_path):
    assert list(ts.OfflineDataset(raw_path)) == list(ts.OnlineDataset(branching, 400, seed=0))


def test_indices_work_as_in_a_list(dataset):
    assert dataset[-1] == dataset[399] == dataset[np.int32(399)] == dataset[torch.tensor(399)]
    for indices in ([3, 3, -1], np.array([3, 3, 399]), torch.tensor([3, 3, 399]), (3, 3, 399)):
        assert dataset.__getitems__(indices).ids == [dataset[i].id for i in (3, 3, 399)]
    assert dataset.__getitems__([]).sub_batches == []
    for index in (400, -401):
        with pytest.raises(IndexError, match=f"index {index} is out of range for 400"):
            dataset[index]
    with pytest.raises(TypeError, match="integers"):
        dataset.__getitems__([0.5])


def test_addresses_are_known_without_opening_a_shelf(tmp_path, monkeypatch):
    ts.save_dataset(imaging, tmp_path, 30, seed=0)
    monkeypatch.delattr(Shelf, "header")
    addresses = ts.OfflineDataset(tmp_path).addresses
    assert list(addresses) == ["image", "k", "label", "noise", "ragged", "spots", "y"]
    k, spots, image = (addresses[key] for key in ("k", "spots", "image"))
    assert (k.id, k.family, k.dtype, k.shape) == (1, "Categorical", torch.int64, ())
    assert (k.parameters, image.kind, image.shape) == ({"probs": (4,)}, "observed", (40, 40))
    assert (spots.family, spots.shape) == ("Normal", None)
    assert [variant.shape for variant in spots.variants] == [(1,), (2,), (3,), (4,)]


def test_opening_and_reading_never_write(raw_path, tmp_path):
    def state():
        return {each: each.stat().st_mtime_ns for each in (tmp_path, *tmp_path.iterdir())}

    shutil.copytree(raw_path, tmp_path, dirs_exist_ok=True)
    (tmp_path / "manifest.json").unlink()
    before = state()
    assert len(ids(ts.make_loader(ts.OfflineDataset(tmp_path), 32))) == 400
    assert state() == before


def test_what_is_not_a_dataset_says_what_it_is(tmp_path):
    with pytest.raises(ts.DatasetNotFoundError, match="nowhere doesn't exist"):
        ts.OfflineDataset(tmp_path / "nowhere")
    with pytest.raises(ts.DatasetNotFoundError, match="is empty"):
        ts.OfflineDataset(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(ts.DatasetNotFoundError, match="isn't a tracestore dataset.*notes.txt"):
        ts.OfflineDataset(tmp_path)
    with pytest.raises(ts.DatasetNotFoundError, match="is a file"):
        ts.OfflineDataset(tmp_path / "notes.txt")


def test_links_that_lead_nowhere_are_strays_and_a_pipe_is_a_missing_shelf(sorted_path, tmp_path):
    shutil.copytree(sorted_path, tmp_path, dirs_exist_ok=True)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "through").symlink_to("manifest.json/x")
    assert len(ts.OfflineDataset(tmp_path)) == 400
    shelf = shelves(tmp_path)[0]
    shelf.unlink()
    os.mkfifo(shelf)
    assert len(list(ts.OfflineDataset(tmp_path, on_damage="warn"))) == 300


def test_iterating_over_sparse_traces_builds_only_a_few_at_a_time(tmp_path):
    dataset = ts.save_dataset(
        lambda: ts.observe("y", None, torch.zeros(10**6)), tmp_path, 20, seed=0
    )
    assert max(map(len, dataset._source.scan())) <= 5


def test_open_shelves_are_bounded_and_safe_under_threads(tmp_path):
    def open_files():
        return [f for f in psutil.Process().open_files() if f.path.startswith(str(tmp_path))]

    expected = list(ts.OnlineDataset(branching, 60, seed=0))
    ts.save_dataset(branching, tmp_path, 60, 5, seed=0)
    with ts.OfflineDataset(tmp_path, max_open_files=3) as dataset, ThreadPoolExecutor(8) as pool:
        indices = np.random.default_rng(0).integers(60, size=600).tolist()
        assert list(pool.map(dataset.__getitem__, indices)) == [expected[i] for i in indices]
        assert len(open_files()) == 3
    assert not open_files()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_a_dataset_whose_shelves_are_open(sorted_path, context):
    part = ts.OfflineDataset(sorted_path, on_damage=lambda error: None).split([0.5, 0.5])[0]
    expected = [trace.id for trace in part]
    options = {"num_workers": 2 if context == "fork" else 1, "multiprocessing_context": context}
    assert ids(DataLoader(part, batch_size=32, collate_fn=ts.collate, **options)) == expected


def test_a_dataset_pickles_without_its_index(sorted_path):
    dataset = ts.OfflineDataset(sorted_path)
    size = len(pickle.dumps(dataset))
    assert list(dataset) == list(pickle.loads(pickle.dumps(dataset)))
    assert len(pickle.dumps(dataset)) == size


def test_the_interpreter_exits_with_shelves_open_and_workers_alive(sorted_path):
    program = (
        "import sys, tracestore as ts; dataset = ts.OfflineDataset(sys.argv[1]); dataset[0]; "
        "batches = iter(ts.make_loader(dataset, 8, num_workers=2)); print(len(next(batches)))"
    )
    done = python("-c", program, sorted_path)
    assert (done.stdout, done.stderr) == ("8\n", "")


def test_an_exact_split_is_disjoint_complete_and_the_same_after_sorting(raw_path, sorted_path):
    raw, ordered = ts.OfflineDataset(raw_path), ts.OfflineDataset(sorted_path)
    parts = [id_set(part) for part in raw.split([0.7, 0.2, 0.0, 0.1], 1, stable=False)]
    assert [len(part) for part in parts] == [280, 80, 0, 40]
    assert set.union(*parts) == id_set(raw)
    assert parts == [id_set(part) for part in ordered.split([0.7, 0.2, 0, 0.1], 1, stable=False)]
    assert parts[0] != id_set(raw.split([0.7, 0.3], seed=2)[0])
    assert [len(part) for part in raw.split([1.0, 0.0])] == [400, 0]
    with pytest.raises(ValueError, match="add up to 1"):
        raw.split([0.5, 0.4])


@pytest.mark.parametrize(
    ("conditions", "test"),
    [
        ({"length": 3}, lambda t: t.length_controlled == 3),
        ({"length": range(3, 10**12)}, lambda t: t.length_controlled >= 3),
        ({"address": "z#3"}, lambda t: t["k"] == 2),
        ({"address": ["z#2", "y"], "length": [2, 3]}, lambda t: t["k"] == 1),
        ({"where": {"y": lambda y: y > 0}}, lambda t: t["y"] > 0),
        ({"where": {"z#2": lambda z: z < 0}}, lambda t: "z#2" in t and t["z#2"] < 0),
    ],
)
def test_filters_choose_the_right_traces_and_compose(dataset, conditions, test):
    assert list(dataset.filter(**conditions)) == [trace for trace in dataset if test(trace)]
    half = dataset.split([0.5, 0.5])[1]
    assert list(half.filter(**conditions)) == [trace for trace in half if test(trace)]


def test_a_filter_by_structure_and_its_mistakes(dataset):
    wanted = dataset[0].structure_hash
    assert list(dataset.filter(structure=wanted)) == [
        t for t in dataset if t.structure_hash == wanted
    ]
    with pytest.raises(KeyError, match="no address or name 'typo'"):
        dataset.filter(address="typo")
    with pytest.raises(ValueError, match="32 hex digits"):
        dataset.filter(structure="abc")


def test_every_sampler_takes_a_part(dataset):
    part = dataset.filter(address="z#2").split([0.6, 0.4])[0]
    assert sorted(ts.TraceSampler(part)) == list(range(len(part)))
    loaders = [ts.make_loader(part, 16, rank=rank, world_size=3) for rank in range(3)]
    assert sorted(ids(batch for loader in loaders for batch in loader)) == sorted(id_set(part))


def test_stack_gives_whole_columns_or_says_why_not(dataset, tmp_path):
    stacked = dataset.stack(["k", "y"])
    assert stacked["k"].tolist() == [int(trace["k"]) for trace in dataset]
    assert stacked["y"].shape == (400,)
    with pytest.raises(ts.NotStackableError, match=r"filter\(address='z#2'\)"):
        dataset.stack("z#2")
    assert len(dataset.filter(address="z#2").stack("z#2")["z#2"]) == (stacked["k"] > 0).sum()
    with pytest.raises(ts.NotStackableError, match="'spots' aren't arrays of one shape"):
        ts.save_dataset(imaging, tmp_path, 20, seed=0).stack("spots")


def test_an_online_dataset_without_a_seed_is_fresh_in_every_worker_and_epoch():
    options = {"collate_fn": ts.collate, "num_workers": 2, "persistent_workers": True}
    loader = DataLoader(ts.OnlineDataset(branching, 20), batch_size=5, **options)
    assert len({y for _ in range(2) for batch in loader for y in batch["y"].tolist()}) == 40


def test_a_seeded_online_dataset_moves_on_with_the_epoch(raw_path):
    stored = [trace.id for trace in ts.OfflineDataset(raw_path)]
    online = ts.OnlineDataset(branching, 20, seed=0)
    loader = ts.make_loader(online, 5, num_workers=1)
    assert [set(ids(loader)) for _ in range(2)] == [set(stored[:20]), set(stored[20:40])]
    plain = DataLoader(online, 5, collate_fn=ts.collate, num_workers=1, persistent_workers=True)
    for epoch in (0, 3):
        online.set_epoch(epoch)
        assert ids(plain) == stored[20 * epoch : 20 * epoch + 20]
