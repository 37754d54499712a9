"""Every pass is a new epoch, and a look isn't, whatever does the loading."""

from itertools import islice

import pytest
from torch.utils.data import ChainDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tracestore as ts
from tests.support import branching, ids

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.filterwarnings("ignore:'set_vital' is deprecated"),
]
STEPS = 10
WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
#: What decides the order, what loads, and its options.
KINDS = {
    "loader": ("sampler", ts.make_loader, {}),
    "loader, workers": ("sampler", ts.make_loader, WORKERS),
    "loader, online": ("online", ts.make_loader, {}),
    "loader, endless": ("endless", ts.make_loader, {}),
    "stream": ("stream", None, {}),
    "sampler, plain": ("sampler", DataLoader, {}),
    "sampler, workers": ("sampler", DataLoader, WORKERS),
    "online, persistent": ("online", DataLoader, PERSISTENT),
    "sampler, stateful": ("sampler", StatefulDataLoader, PERSISTENT),
    "stream, workers": ("stream", DataLoader, WORKERS),
    "stream, persistent": ("stream", DataLoader, PERSISTENT),
    "endless, persistent": ("endless", DataLoader, PERSISTENT),
    "stream, stateful": ("stream", StatefulDataLoader, PERSISTENT),
}


@pytest.fixture(scope="module")
def dataset(raw_path):
    return ts.OfflineDataset(raw_path)


def build(dataset, order, load=ts.make_loader, options=None, world_size=1):
    """The loader, and what has its `set_epoch` and its state."""
    options, ranks = options or {}, {"rank": 0, "world_size": world_size}
    size = 400 // STEPS // world_size
    if order in ("stream", "endless"):
        steps = STEPS if order == "endless" else None
        stream = ts.TraceStream(dataset, size, steps_per_epoch=steps, **ranks)
        return stream if load is None else load(stream, None, **options), stream
    if order == "online":
        dataset, size = ts.OnlineDataset(branching, STEPS * world_size, seed=0), 1
    if load is ts.make_loader:
        loader = load(dataset, size, **ranks, **options)
        return loader, loader
    sampler = ts.DistributedTraceBatchSampler(dataset, size, **ranks)
    return load(dataset, batch_sampler=sampler, collate_fn=ts.collate, **options), sampler


def take(loader, count=None):
    return [batch.ids for batch in islice(loader, count)]


def epochs(dataset, kind, count, world_size=1):
    loader, _ = build(dataset, KINDS[kind][0], world_size=world_size)
    return [take(loader) for _ in range(count)]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_every_pass_is_a_new_epoch(dataset, kind, world_size):
    loader, cursor = build(dataset, *KINDS[kind], world_size)
    counts = [2, STEPS, None, 3, 1 if world_size == 1 else 2, 2]
    expected = [batches[:n] for batches, n in zip(epochs(dataset, kind, 6, world_size), counts)]
    if KINDS[kind][0] == "endless":  # It goes on where the loop left.
        steps = (batch for epoch in epochs(dataset, kind, 4, world_size) for batch in epoch)
        expected = [list(islice(steps, count or STEPS)) for count in counts]
    assert [take(loader, count) for count in counts] == expected
    for _ in range(2):
        cursor.set_epoch(5)
        assert take(loader, 2) == expected[5]


@pytest.mark.parametrize("kind", KINDS)
def test_looks_on_one_rank_leave_it_in_step(dataset, kind):
    loader, _ = build(dataset, *KINDS[kind], world_size=2)
    first, second = epochs(dataset, kind, 2, world_size=2)
    assert take(loader, 1) == first[:1] and take(loader) == first
    looks = [take(loader, 1)[0] for _ in range(5)]
    assert looks == [second[0]] * 3 + second[1:3]
    assert sorted(take(loader)) == sorted(second)


def test_a_loop_of_looks_on_all_ranks_goes_through_the_traces_and_on(dataset):
    samplers = [ts.DistributedTraceBatchSampler(dataset, 20, rank=r, world_size=2) for r in (0, 1)]
    looks = [[tuple(next(iter(each))) for each in samplers] for _ in range(90)]
    assert len({index for step in looks[:12] for batch in step for index in batch}) == 400
    assert len({step[0] for step in looks}) > 30 and samplers[0].epoch == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_after_a_break_is_exact_and_survives_a_look(dataset, kind):
    (first, saving), (second, loading) = (build(dataset, *KINDS[kind]) for _ in range(2))
    expected = epochs(dataset, kind, 1)[0]
    take(first, 3)
    assert saving.state_dict()["step"] == 3
    if isinstance(first, StatefulDataLoader):
        saving, loading = first, second
    loading.load_state_dict(saving.state_dict())
    assert take(second, 1) == expected[3:4] and take(second) == expected[3:]


@pytest.mark.parametrize("kind", ["sampler, workers", "stream, workers", "stream, persistent"])
def test_a_state_does_not_count_what_workers_have_read_ahead(dataset, kind):
    loader, cursor = build(dataset, *KINDS[kind])
    states = [cursor.state_dict() for _ in loader]
    assert [s["epoch"] * STEPS + s["step"] for s in states] == list(range(1, STEPS + 1))


def test_a_state_that_cannot_be_exact_is_refused(dataset):
    unordered, sampler = build(dataset, "sampler", DataLoader, {**WORKERS, "in_order": False})
    stream = ts.TraceStream(dataset, 10)
    chained = DataLoader(ChainDataset([stream]), None, **WORKERS)
    for loader, cursor in (unordered, sampler), (chained, stream):
        first = take(loader, 3)
        with pytest.raises(ValueError, match="make_loader"):
            cursor.state_dict()
        assert not set(map(tuple, first)) & set(map(tuple, take(loader)))
        assert cursor.state_dict()["epoch"] == 2


@pytest.mark.parametrize("world_size", [1, 2])
def test_looks_within_a_loop_change_neither_its_state_nor_the_next_epoch(dataset, world_size):
    loader, looks = build(dataset, "sampler", world_size=world_size)[0], set()
    for step, _ in enumerate(loader, 1):
        looks.add(tuple(next(iter(loader)).ids))
        assert (loader.epoch, loader.state_dict()["step"]) == (0, step)
    assert len(looks) >= 8 and take(loader) == epochs(dataset, "loader", 2, world_size)[1]


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("order", ["sampler", "endless"])
def test_looks_within_a_loop_that_is_left_early_change_nothing(dataset, order, world_size):
    looking, other = (build(dataset, order, world_size=world_size)[0] for _ in range(2))
    for _ in islice(looking, 6):
        next(iter(looking))
    take(other, 6)
    assert take(looking) == take(other)


def test_passes_side_by_side_are_all_new(dataset):
    loader = ts.make_loader(dataset, 40)
    pairs = [pair for _ in range(2) for pair in zip(loader, loader)]
    assert len({tuple(batch.ids) for pair in pairs for batch in pair}) == 40


def test_an_online_dataset_in_a_plain_loader_gets_new_traces_and_obeys_set_epoch():
    online = ts.OnlineDataset(branching, 6, seed=0)
    loader = DataLoader(
        online, batch_sampler=ts.TraceBatchSampler(online, 3), collate_fn=ts.collate
    )
    assert len(set(ids(loader) + ids(loader))) == 12
    online.set_epoch(7)
    assert sorted(ids(loader)) == sorted(trace.id for trace in online)
