"""One resume test, run against everything that has a state."""

import json
from itertools import islice

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import tracestore as ts
from tests.support import branching, ids

STEPS = 13


def stateful(dataset, **options):
    sampler = ts.TraceBatchSampler(dataset, 32, seed=3)
    return StatefulDataLoader(dataset, batch_sampler=sampler, collate_fn=ts.collate, **options)


LOADERS = {
    "loader": lambda dataset: ts.make_loader(dataset, 32, seed=3),
    "loader with workers": lambda dataset: ts.make_loader(dataset, 32, seed=3, num_workers=2),
    "loader with a device": lambda dataset: ts.make_loader(dataset, 32, seed=3, device="cpu"),
    "stateful": stateful,
    "stateful with workers": lambda dataset: stateful(dataset, num_workers=2),
    "stateful, persistent": lambda dataset: stateful(
        dataset, num_workers=1, persistent_workers=True
    ),
}


@pytest.fixture(scope="module")
def dataset(sorted_path):
    return ts.OfflineDataset(sorted_path)


def endless(loader):
    while True:
        yield from (batch.ids for batch in loader)


@pytest.mark.parametrize("stop", [0, 5, STEPS - 1, STEPS, "exhausted", STEPS + 1])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resumed_loader_gives_exactly_the_batches_not_yet_consumed(dataset, kind, stop):
    expected = list(islice(endless(LOADERS["loader"](dataset)), 2 * STEPS + 2))
    first, second = LOADERS[kind](dataset), LOADERS[kind](dataset)
    running = endless(first)
    before = [batch.ids for batch in first] if stop == "exhausted" else list(islice(running, stop))
    second.load_state_dict(first.state_dict())
    assert before + list(islice(endless(second), len(expected) - len(before))) == expected


def test_the_state_is_small_json_and_survives_set_epoch_and_a_peek(dataset):
    first, second = ts.make_loader(dataset, 32), ts.make_loader(dataset, 32)
    first.set_epoch(4)
    batches = iter(first)
    next(batches)
    text = json.dumps(first.state_dict())
    second.load_state_dict(json.loads(text))
    second.set_epoch(4)
    next(iter(second))
    assert len(text) < 400 and ids(second) == ids(batches)


def test_a_peek_during_training_does_not_freeze_the_state(dataset):
    loader = ts.make_loader(dataset, 32)
    for step, _ in zip(range(1, 6), loader):
        assert loader.state_dict()["step"] == step
        next(iter(loader))


def test_a_remainder_too_small_for_more_ranks_says_how_to_go_on():
    dataset = ts.OnlineDataset(branching, 10, seed=0)
    old = ts.TraceBatchSampler(dataset, 8)
    next(iter(old))
    new = ts.DistributedTraceBatchSampler(dataset, 8, rank=0, world_size=3)
    with pytest.raises(ValueError, match=r"too few traces are left.*set_epoch\(1\)"):
        new.load_state_dict(old.state_dict())


def test_another_world_size_and_worker_count_deliver_the_rest_once(dataset):
    old = [ts.make_loader(dataset, 16, rank=r, world_size=2, num_workers=1) for r in range(2)]
    consumed = [trace_id for loader in old for trace_id in ids(islice(loader, 5))]
    for rank in range(3):
        loader = ts.make_loader(dataset, 16, rank=rank, world_size=3)
        loader.load_state_dict(old[0].state_dict())
        consumed += ids(loader)
    assert sorted(consumed) == sorted(trace.id for trace in dataset)


def test_a_state_that_does_not_fit_is_refused_with_both_sides(dataset, raw_path):
    state = ts.make_loader(dataset, 32).state_dict()
    for other in (ts.OfflineDataset(raw_path), dataset.split([0.5, 0.5])[0]):
        loader = ts.make_loader(other, 32)
        both = f"{state['dataset']}.* in the state and .*{loader.state_dict()['dataset']}"
        with pytest.raises(ValueError, match=both):
            loader.load_state_dict(state)
    with pytest.raises(ValueError, match="batch_size is 32 in the state and 16 here"):
        ts.make_loader(dataset, 16).load_state_dict(state)
    with pytest.raises(ValueError, match="isn't the state"):
        ts.make_loader(dataset, 32).load_state_dict({"epoch": 1})


def test_a_seeded_online_loader_resumes_too():
    first, second = (ts.make_loader(ts.OnlineDataset(branching, 12, seed=0), 4) for _ in range(2))
    running = endless(first)
    list(islice(running, 4))
    second.load_state_dict(first.state_dict())
    assert list(islice(endless(second), 4)) == list(islice(running, 4))


def test_the_transform_sees_batches_on_the_device(dataset):
    loader = ts.make_loader(dataset, 100, device="meta", transform=lambda batch: batch["y"] * 2)
    assert [(y.device.type, y.shape) for y in loader] == [("meta", (100,))] * 4
