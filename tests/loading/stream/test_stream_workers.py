import copy
import json
import pickle

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tracestore as ts
from tests.support import branching

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
]
STEPS = 7
MODES = {"finite": {}, "endless": {"steps_per_epoch": STEPS}}


def stream(path, **options):
    return ts.TraceStream(path, 60, buffer_size=180, seed=3, **options)


def epochs(loader, count):
    return [[batch.ids for batch in loader] for _ in range(count)]


def plain(source, **options):
    return DataLoader(source, batch_size=None, **options)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("load", [plain, ts.make_loader])
def test_workers_change_nothing(raw_path, load, persistent):
    expected = epochs(stream(raw_path), 6)
    source = stream(raw_path)
    loader = load(source, num_workers=2, persistent_workers=persistent)
    assert len(loader) == STEPS
    assert epochs(loader, 2) == expected[:2] and expected[0] != expected[1]
    for epoch in (4, 4):
        source.set_epoch(epoch)
        assert epochs(loader, 1) == [expected[epoch]]
    assert next(iter(loader)).ids == expected[5][0]
    source.set_epoch(3)
    assert epochs(loader, 1) == [expected[3]]


@pytest.mark.parametrize("load", [plain, ts.make_loader])
def test_more_workers_than_shelves_or_steps(tmp_path, load):
    dataset = ts.save_dataset(branching, tmp_path, 11, seed=0)
    streams = [ts.TraceStream(tmp_path, 4, rank=rank, world_size=2) for rank in range(2)]
    loaders = [load(each, num_workers=3, persistent_workers=True) for each in streams]
    for first, second in zip(*(epochs(loader, 2) for loader in loaders)):
        assert len(first) == len(second) == 2
        assert sorted(n for batch in first + second for n in batch) == sorted(t.id for t in dataset)


@pytest.mark.parametrize("load", [plain, ts.make_loader])
def test_lambdas_reach_spawned_workers(raw_path, load):
    def chain():
        source = stream(raw_path, steps_per_epoch=2, on_damage=lambda error: None)
        source = source.filter(where={"k": lambda k: k > 0}).select(lambda t: t["y"] > 0)
        return source.map(lambda t: t.with_values({"y": -t["y"]}))

    loader = load(chain(), num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    assert epochs(loader, 2) == epochs(chain(), 2)
    assert all((batch["y"] < 0).all() for batch in loader)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda s: pickle.loads(pickle.dumps(s))])
def test_a_copy_counts_its_own_epochs(raw_path, duplicate):
    source = stream(raw_path)
    epochs(source, 1)
    assert epochs(duplicate(source), 2) == epochs(source, 2)


@pytest.mark.parametrize(
    "kind, workers, mode",
    [
        ("stream", 0, "finite"),
        ("stream", 0, "endless"),
        ("make_loader", 0, "finite"),
        ("make_loader", 2, "endless"),
        ("stateful", 0, "finite"),
        ("stateful", 2, "finite"),
        ("persistent", 2, "endless"),
    ],
)
def test_resume_is_exact(raw_path, kind, workers, mode):
    def load():
        source = stream(raw_path, **MODES[mode])
        if kind == "make_loader":
            return ts.make_loader(source, num_workers=workers, device="cpu")
        options = {"num_workers": workers, "persistent_workers": kind == "persistent"}
        return source if kind == "stream" else StatefulDataLoader(source, None, **options)

    expected = epochs(stream(raw_path, **MODES[mode]), 4)
    loader = load()
    states = [(loader.state_dict(), expected[:2])]
    epochs(loader, 1)
    for step, _ in enumerate(loader, 1):
        if step in (3, STEPS - 1, STEPS):
            states.append((copy.deepcopy(loader.state_dict()), [expected[1][step:], expected[2]]))
    states.append((loader.state_dict(), expected[2:]))
    for number, (state, rest) in enumerate(states):
        resumed = load()
        resumed.load_state_dict(state)
        assert epochs(resumed, 2) == rest, f"state {number}"


def test_a_state_is_json_and_the_same_on_every_rank(raw_path):
    streams = [stream(raw_path, rank=rank, world_size=2) for rank in range(2)]
    for each in streams:
        next(iter(each))
    state = json.loads(json.dumps(streams[0].state_dict()))
    assert state == streams[1].state_dict()
    with pytest.raises(ValueError, match="only between epochs"):
        stream(raw_path, world_size=1).load_state_dict(state)
    epochs(streams[0], 1)
    resized = stream(raw_path)
    resized.load_state_dict(streams[0].state_dict())
    assert epochs(resized, 1) == epochs(stream(raw_path), 2)[1:]


def test_a_state_that_does_not_fit_is_refused(raw_path, sorted_path):
    state = stream(raw_path).state_dict()
    for other, name in [
        (stream(sorted_path), "dataset"),
        (stream(raw_path, interleave=2), "interleave"),
        (stream(raw_path).filter(length=2), "num_traces"),
    ]:
        with pytest.raises(ValueError, match=name):
            other.load_state_dict(state)


def test_a_loader_transforms_and_leaves_the_order_to_the_stream(raw_path):
    loader = ts.make_loader(stream(raw_path), device="cpu", transform=lambda batch: batch.ids)
    assert [list(loader)] == epochs(stream(raw_path), 1)
    with pytest.raises(ValueError, match="give seed to the TraceStream"):
        ts.make_loader(stream(raw_path), seed=1)
