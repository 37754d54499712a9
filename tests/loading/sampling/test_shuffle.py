"""The default order: how well it mixes, what it reads, and that it keeps every guarantee."""

import gc
import tracemalloc
import weakref
from collections import Counter
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from xxhash import xxh3_64_hexdigest

import tracestore as ts
from tests.format.test_orders import ROOT as FROZEN
from tests.storage.harm import copy
from tests.support import imaging, shelves
from tracestore.loading.reading import executor
from tracestore.loading.sampling.shuffle import spread
from tracestore.storage.columnar import gathering
from tracestore.storage.shelf.reader import Shelf

SWEEP = 200_000


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """theta rises with the order of writing, through 20 shelves of 0.8 MB when decoded."""
    path, theta = tmp_path_factory.mktemp("sweep"), np.linspace(-3, 3, SWEEP, dtype="f4")
    with ts.TraceWriter(path, num_traces_per_file=10_000) as writer:
        writer.add_arrays({"theta": theta}, {"x": np.random.default_rng(0).normal(size=SWEEP)})
    return path


@pytest.fixture(scope="module")
def tail(tmp_path_factory):
    """A long tail of lengths, as written and sorted. Each trace's y is its length."""
    root, random = tmp_path_factory.mktemp("tail"), np.random.default_rng(0)
    with ts.TraceWriter(root / "raw", num_traces_per_file=7000) as writer:
        for length in random.permutation(40) + 1:
            values = random.random((length, int(3000 * 0.85**length)), "f4")
            latents = {f"z{n}": each for n, each in enumerate(values)}
            writer.add_arrays(latents, {"y": np.full(values.shape[1], length, "f4")})
    ts.sort_dataset(root / "raw", root / "sorted", num_files=3)
    return root


def draws(batches):
    """How many independent draws of theta a batch is worth."""
    return 3 / np.mean([float(batch["theta"].mean()) ** 2 for batch in batches if len(batch) == 64])


def ranks(dataset, batch_size, world_size, **options):
    return [
        ts.DistributedTraceBatchSampler(
            dataset, batch_size, rank=rank, world_size=world_size, **options
        )
        for rank in range(world_size)
    ]


LOADERS = {
    "loader": lambda dataset, **options: ts.make_loader(dataset, 64, **options),
    "stream": lambda dataset, **options: ts.TraceStream(dataset, 64, **options),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("memory_limit, world_size", [("256MB", 1), ("6MB", 1), ("256MB", 8)])
def test_a_sweep_is_mixed_and_read_about_once(sweep, monkeypatch, kind, memory_limit, world_size):
    reads, records = Counter(), Shelf.records

    def counted(shelf, number, *options):
        reads[shelf.location, number] += 1
        return records(shelf, number, *options)

    monkeypatch.setattr(Shelf, "records", counted)
    dataset, seen = ts.OfflineDataset(sweep, memory_limit=memory_limit), []
    for rank in range(world_size):
        batches = list(LOADERS[kind](dataset, rank=rank, world_size=world_size))
        assert draws(batches) > 50
        seen += [batch.indices for batch in batches]
    assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(SWEEP))
    # A stream's buffer ends within a block of each shelf, which tells in one this small.
    assert reads.total() < (1.7 if (kind, memory_limit) == ("stream", "6MB") else 1.5) * len(reads)


@pytest.mark.parametrize("kind", LOADERS)
def test_workers_read_each_block_once_between_them(sweep, tmp_path, monkeypatch, kind):
    records = Shelf.records

    def logged(shelf, number, *options):
        with open(tmp_path / "reads", "a") as log:
            print(shelf.entry.part, number, psutil.Process().pid, file=log)
        return records(shelf, number, *options)

    dataset = ts.OfflineDataset(sweep, memory_limit="16MB")
    expected = [batch.indices.tolist() for batch in LOADERS[kind](dataset)]
    monkeypatch.setattr(Shelf, "records", logged)
    source = dataset if kind == "loader" else ts.TraceStream(dataset, 64)
    loader = ts.make_loader(source, 64, num_workers=3, multiprocessing_context="fork")
    assert [batch.indices.tolist() for batch in loader] == expected
    reads = np.loadtxt(tmp_path / "reads", int)
    assert len(reads) < 1.25 * len(np.unique(reads[:, :2], axis=0))
    assert len(set(reads[:, 2]) - {psutil.Process().pid}) == len(set(reads[:, 2])) == 3


@pytest.mark.parametrize("kind", LOADERS)
def test_small_blocks_go_to_a_rank_with_the_neighbours_that_share_their_pages(tmp_path, kind):
    with ts.TraceWriter(tmp_path, num_traces_per_file=SWEEP) as writer:
        writer.add_arrays({"theta": np.linspace(-3, 3, SWEEP, dtype="f4")}, {})
    batches = list(LOADERS[kind](ts.OfflineDataset(tmp_path), rank=1, world_size=2))
    indices = np.sort(np.concatenate([batch.indices for batch in batches]))
    [shelf] = ts.OfflineDataset(tmp_path)._source.store.shelves
    stretches = np.count_nonzero(np.diff(indices) > 1)
    assert stretches < len(shelf.index.ends) / 6 and draws(batches) > 50


def test_the_samplers_indices_are_the_loaders(sweep):
    part = ts.OfflineDataset(sweep)[::20]
    plain = DataLoader(part, batch_sampler=ts.TraceBatchSampler(part, 64), collate_fn=ts.collate)
    for ours, theirs in zip(ts.make_loader(part, 64), plain, strict=True):
        assert ours.ids == theirs.ids and np.array_equal(ours.indices, theirs.indices)


@pytest.mark.parametrize("width", [0, 300, 3000])
@pytest.mark.parametrize("memory_limit", [1, "1MB", "256MB"])
def test_rows_of_any_size_come_out_as_they_went_in(tmp_path, width, memory_limit):
    def model():
        imaging() if width else ts.tag("text", "a" * int(torch.randint(9, ())))
        ts.observe("wide", None, torch.rand(width + 1))

    ts.save_dataset(model, tmp_path, 50, 20, seed=0)
    dataset = ts.OfflineDataset(tmp_path, memory_limit=memory_limit)
    traces = list(dataset)
    for batches in (ts.make_loader(dataset, 16), ts.TraceStream(dataset, 16)):
        for batch in batches:
            wanted = [traces[index] for index in batch.indices]
            assert batch.traces == wanted
            assert torch.equal(batch["wide"], torch.stack([trace["wide"] for trace in wanted]))


@settings(max_examples=60)
@given(
    legs=st.lists(st.tuples(st.integers(1, 5), st.integers(0, 9)), max_size=3),
    batch_size=st.integers(2, 90),
    memory_limit=st.sampled_from([1, "100kB", "256MB"]),
    name=st.sampled_from(["raw", "sorted"]),
    drop_last=st.booleans(),
    num_buckets=st.none() | st.integers(1, 9),
)
def test_an_epoch_is_a_partition_in_equal_steps_through_resizes(
    tail, legs, batch_size, memory_limit, name, **options
):
    dataset = ts.OfflineDataset(tail / name, memory_limit=memory_limit)[::23]
    state, seen = None, []
    for world_size, steps in [*legs, (3, None)]:
        samplers = ranks(dataset, batch_size, world_size, **options)
        try:
            for sampler in samplers:
                sampler.load_state_dict(state or sampler.state_dict())
        except ValueError as error:
            assert "too few traces" in str(error) and len(dataset) - len(seen) < 2 * world_size
            return
        own = [list(islice(sampler, steps)) for sampler in samplers]
        for batches in zip(*own, strict=True):
            sizes = [len(batch) for batch in batches]
            assert 1 <= min(sizes) <= max(sizes) <= min(batch_size, min(sizes) + 1)
            assert min(sizes) == batch_size or not options["drop_last"]
            seen += [index for batch in batches for index in batch]
        if (state := samplers[0].state_dict())["epoch"]:
            break
    assert len(seen) == len(set(seen))
    assert len(dataset) - len(seen) < (world_size * batch_size if options["drop_last"] else 1)


def test_resuming_in_any_buffer_gives_the_batches_not_yet_consumed(tail):
    dataset = ts.OfflineDataset(tail / "raw", memory_limit="2MB")
    first = ts.TraceBatchSampler(dataset, 1000)
    states, batches = zip(*((first.state_dict(), batch) for batch in first))
    for step, state in enumerate(states, 1):
        second = ts.TraceBatchSampler(dataset, 1000)
        second.load_state_dict(state)
        assert tuple(second) == batches[step:]
    with pytest.raises(ValueError, match="memory_limit is 2000000 in the state"):
        ts.TraceBatchSampler(ts.OfflineDataset(tail / "raw"), 1000).load_state_dict(state)


@pytest.mark.parametrize("name", ["raw", "sorted"])
def test_ranks_get_like_lengths_in_few_sub_batches(tail, name):
    dataset = ts.OfflineDataset(tail / name)
    epochs = [list(ts.make_loader(dataset, 64, rank=rank, world_size=8)) for rank in range(8)]
    work = np.array([[float(batch["y"].sum()) for batch in each] for each in epochs])
    assert (work.max(0) / work.mean(0)).mean() < 1.06
    assert np.mean([len(batch.sub_batches) for batch in epochs[0]]) < 5


def test_dropped_traces_favour_no_part_of_the_dataset(tail):
    samplers = ranks(ts.OfflineDataset(tail / "sorted")[::160], 10, 4, drop_last=True)
    dropped = np.ones((300, len(samplers[0]._source.members)))
    for epoch in dropped:
        epoch[[index for sampler in samplers for batch in sampler for index in batch]] = 0
    shares = [part.mean() for part in np.array_split(dropped, 5, axis=1)]
    assert shares == pytest.approx([dropped.mean()] * 5, abs=0.03) and dropped.mean() > 0.1


def test_an_epoch_is_not_resumed_after_a_shelf_was_lost_within_it(sorted_path, tmp_path):
    path = copy(sorted_path, tmp_path)
    loader = ts.make_loader(ts.OfflineDataset(path), 32)
    next(iter(loader))
    shelves(path)[1].unlink()
    first, second = (ts.make_loader(ts.OfflineDataset(path, on_damage="warn"), 32) for _ in "12")
    with pytest.raises(ValueError, match=r"repeat some traces.*set_epoch\(1\)"):
        first.load_state_dict(loader.state_dict())
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())  # This state was saved after the loss.
    assert [batch.ids for batch in second] == [batch.ids for batch in batches]


@pytest.mark.parametrize("mix", [None, 4])
@pytest.mark.parametrize("kind", LOADERS)
def test_memory_is_bounded_in_decoded_bytes(tmp_path, kind, mix):
    with ts.TraceWriter(tmp_path) as writer:  # 40 MB that take almost nothing on disk.
        writer.add_arrays({"t": np.arange(2000, dtype="f4")}, {"x": np.ones((2000, 5000), "f4")})
    loader = LOADERS[kind](ts.OfflineDataset(tmp_path, memory_limit="8MB"), mix=mix)
    tracemalloc.start()
    try:
        assert sum(len(batch["x"]) for batch in loader) == 2000
        assert tracemalloc.get_traced_memory()[1] < 8e6 + 5 * 64 * 20_000
    finally:
        tracemalloc.stop()


@given(st.integers(1, 3000), st.integers(0, 9))
def test_every_run_of_a_spread_order_covers_the_range(count, seed):
    order = spread(count, np.random.default_rng(seed))
    assert sorted(order) == list(range(count))
    for start in range(0, count - 64, 97):
        assert len(set(order[start : start + 64] * 8 // count)) == 8


@pytest.mark.parametrize("kind", LOADERS)
def test_batches_are_right_whenever_they_are_read_and_keep_no_buffer(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(executor, "CHUNK_BYTES", 4096)
    with ts.TraceWriter(tmp_path) as writer:
        for length in (1, 2, 3):
            t = np.arange(900, dtype="f4") + 1000 * length
            latents = {"t": t, **{f"z{n}": t + n for n in range(length)}}
            writer.add_arrays(latents, {"y": -t, "image": t[:, None] + np.zeros(2000, "f4")})

    def check(batch):
        t = batch["t"]
        assert torch.equal(batch["y"], -t) and (batch["image"] == t[:, None]).all()
        for sub in batch.sub_batches:
            assert torch.equal(sub.latents()[:, -1], sub["t"] + len(sub.addresses) - 2)
        return t.tolist()

    pools, select = [], gathering.BlockPool.select

    def noted(pool, *arguments):
        pools.append(weakref.ref(pool))
        return select(pool, *arguments)

    monkeypatch.setattr(gathering.BlockPool, "select", noted)
    batches = iter(LOADERS[kind](ts.OfflineDataset(tmp_path, memory_limit="24MB")))
    early = list(islice(batches, 10))
    seen = [t for batch in early[::-2] for t in check(batch)]
    assert pools
    late = early[::2] + list(batches)
    del batches
    gc.collect()
    assert not any(pool() for pool in pools)
    assert len({*seen, *(t for batch in late for t in check(batch))}) == 2700


def test_the_default_order_never_changes():
    """Saved states depend on it. Another order needs another order_version."""
    batches = []
    for name in ("sorted", "unsorted"):
        for limit in ("30kB", "256MB"):
            dataset = ts.OfflineDataset(FROZEN / name, memory_limit=limit)
            for make in (ts.make_loader, ts.TraceStream):
                for options in ({}, {"rank": 1, "world_size": 3, "drop_last": True, "seed": 7}):
                    batches += [batch.indices.tolist() for batch in make(dataset, 12, **options)]
    assert xxh3_64_hexdigest(repr(batches).encode()) == "bad1ed09c4f9a9e0"
