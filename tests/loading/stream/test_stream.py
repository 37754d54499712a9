import itertools
import shutil
import sqlite3
import tracemalloc
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tracestore as ts
from tests.support import branching, by_id, ids, imaging, num_choices, shelves
from tracestore.storage.columnar import block, columns


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """run-0 has uneven shelves; run-1 and run-2 have one each."""
    root = tmp_path_factory.mktemp("runs")
    for seed, (count, per_file) in enumerate([(61, 30), (2, 1), (24, 7)], 10):
        ts.save_dataset(branching, root / "run-0", count, per_file, seed=seed)
    ts.save_dataset(branching, root / "run-1", 30, seed=1)
    ts.save_dataset(branching, root / "run-2", 3, seed=2)
    (root / "run-notes.txt").write_text("not a dataset")
    return root


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return ts.save_dataset(imaging, tmp_path_factory.mktemp("images"), 60, 30, seed=0)


@pytest.fixture
def damaged(raw_path, tmp_path):
    shutil.copytree(raw_path, tmp_path / "damaged")
    return tmp_path / "damaged"


def ruin(path, key):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE unnamed SET value = zeroblob(length(value)) WHERE key = ?", (key,))


def all_ids(*paths):
    return sorted(trace.id for path in paths for trace in ts.OfflineDataset(path))


@settings(max_examples=70)
@given(
    world_size=st.integers(1, 9),
    batch_size=st.integers(1, 40),
    buffer_size=st.integers(1, 150),
    interleave=st.integers(1, 5),
    mix=st.none() | st.integers(1, 5),
    drop_last=st.booleans(),
    epoch=st.integers(0, 3),
    names=st.sampled_from(["run-0", "run-1", "run-2", "run-{0..2}"]),
)
def test_ranks_share_out_an_epoch(runs, world_size, batch_size, drop_last, epoch, names, **options):
    count = {"run-0": 87, "run-1": 30, "run-2": 3, "run-{0..2}": 120}[names]
    per_step = world_size * batch_size
    steps = count // per_step if drop_last else -(-count // per_step)
    options.update(world_size=world_size, drop_last=drop_last)
    if not steps or count < steps * world_size:
        with pytest.raises(ValueError, match="drop_last"):
            ts.TraceStream(runs / names, batch_size, rank=0, **options)
        return
    seen = []
    for rank in range(world_size):
        stream = ts.TraceStream(runs / names, batch_size, rank=rank, **options)
        stream.set_epoch(epoch)
        sizes = [len(batch) for batch in stream if not seen.extend(batch.ids)]
        assert len(sizes) == len(stream) == steps
        assert min(sizes) >= 1 and max(sizes) <= batch_size
        assert set(sizes[: None if drop_last else -2]) <= {batch_size}
    assert len(seen) == len(set(seen)) == (steps * per_step if drop_last else count)


@settings(max_examples=20)
@given(
    world_size=st.integers(1, 5),
    batch_size=st.integers(1, 20),
    buffer_size=st.integers(1, 60),
    weights=st.none() | st.lists(st.integers(0, 3), min_size=3, max_size=3).filter(any),
)
def test_endless_ranks_always_get_full_batches(runs, world_size, batch_size, weights, buffer_size):
    paths = [runs / f"run-{n}" for n in range(3)]
    options = {"weights": weights, "buffer_size": buffer_size, "world_size": world_size}
    for rank in range(world_size):
        stream = ts.TraceStream(paths, batch_size, steps_per_epoch=5, rank=rank, **options)
        batches = [*stream, *stream]
        assert [len(batch) for batch in batches] == [batch_size] * 10
        assert all((weights or [1] * 3)[n] for batch in batches for n in batch.sources)


@pytest.mark.parametrize("pattern", ["run-*", "run-{0..2}", "run-{0,[12]}", "**/run-?"])
def test_patterns_name_datasets(runs, pattern):
    stream = ts.TraceStream(f"{runs}/{pattern}", 16)
    assert stream.sources == [str(runs / f"run-{n}") for n in range(3)]
    assert sorted(ids(stream)) == all_ids(*stream.sources)


def test_each_trace_tells_where_it_came_from(runs, sorted_path):
    part = ts.OfflineDataset(runs / "run-0").split([0.5, 0.5])[1]
    stream = ts.TraceStream([runs / "run-1", part, sorted_path], 32)
    datasets = [ts.OfflineDataset(source) for source in stream.sources]
    seen = Counter()
    for batch in stream:
        assert isinstance(batch, ts.Batch)
        for trace, source, index in zip(batch.traces, batch.sources, batch.indices):
            assert trace.source == source and trace.id == datasets[source][index].id
            seen[source] += source != 1 or trace.id in by_id(part)
    assert seen == {0: 30, 1: len(part), 2: 400}


def test_weights_are_shares_of_the_traces(runs, raw_path):
    stream = ts.TraceStream([raw_path, runs / "run-{0,1}"], 20, weights=[1, 3], buffer_size=260)
    assert len(stream) == 26  # As many traces as there are.
    counts = np.bincount(np.concatenate([batch.sources for batch in stream]))
    assert counts == pytest.approx([130, 390 * 87 / 117, 390 * 30 / 117], abs=1.5)


@pytest.mark.parametrize(
    "sources, options, kind, message",
    [
        ([], {}, ValueError, "no source"),
        (["absent-*"], {}, ts.DatasetNotFoundError, "no folder matches"),
        (["run-{2..3}"], {}, ts.DatasetNotFoundError, "run-3 doesn't exist"),
        (["run-0"], {"weights": [1, 2]}, ValueError, "2 weights for 1 sources"),
        (["run-0"], {"weights": [0]}, ValueError, "not all zero"),
        (["run-0"], {"weights": [float("nan")]}, ValueError, "finite"),
        (["run-0"], {"steps_per_epoch": 0}, ValueError, "steps_per_epoch"),
        (["run-0"], {"buffer_size": 1.5}, TypeError, "buffer_size"),
        (["run-0"], {"observations": "k"}, KeyError, "'k'"),
        (["run-0"], {"on_damage": "skip"}, ValueError, "on_damage"),
    ],
)
def test_bad_arguments_are_named(runs, sources, options, kind, message):
    with pytest.raises(kind, match=message):
        ts.TraceStream([runs / source for source in sources], 4, **options)


def test_a_shell_is_never_run():
    with pytest.raises(ValueError, match="pipe:"):
        ts.TraceStream("pipe:cat shard", 4)


def test_seed_and_epoch_decide_the_order(raw_path):
    def order(seed, epoch):
        stream = ts.TraceStream(raw_path, 16, seed=seed, buffer_size=64)
        stream.set_epoch(epoch)
        return tuple(ids(stream))

    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    assert len({order(seed, epoch) for seed in range(2) for epoch in range(2)}) == 4
    stream = ts.TraceStream(raw_path, 16, buffer_size=64)
    assert [tuple(ids(stream)) for _ in range(2)] == [order(0, 0), order(0, 1)]
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


def test_shelves_and_dropped_traces_change_with_the_epoch(raw_path):
    stream = ts.TraceStream(raw_path, 30, buffer_size=60, interleave=1, drop_last=True)
    epochs = [list(stream) for _ in range(6)]
    assert len({batches[0].indices[0] // 100 for batches in epochs}) > 1
    assert len({trace for batches in epochs for trace in ids(batches)}) == 400


def test_unsorted_data_gives_large_sub_batches_of_changing_structure(raw_path):
    batches = list(ts.TraceStream(raw_path, 10, mix=1))
    assert np.mean([len(batch.sub_batches) for batch in batches]) < 1.1  # Free draws give 2.9.
    lengths = [round(num_choices(batch) / len(batch)) for batch in batches]
    assert max(len(list(run)) for _, run in itertools.groupby(lengths)) <= 6  # Of 13 or so.


def test_a_sorted_dataset_is_mixed_from_the_first_step(sorted_path):
    batches = itertools.islice(ts.TraceStream(sorted_path, 10, buffer_size=40), 4)
    assert {t.length_controlled for batch in batches for t in batch.traces} == {2, 3, 4}


def test_the_endless_mode_goes_on_where_an_epoch_ends(raw_path):
    options = {"steps_per_epoch": 4, "buffer_size": 50, "world_size": 2}
    streams = [ts.TraceStream(raw_path, 10, rank=rank, **options) for rank in range(2)]
    for _ in range(2):
        seen = [trace for stream in streams for _ in range(5) for trace in ids(stream)]
        assert sorted(seen) == all_ids(raw_path)


def test_a_buffer_larger_than_the_data_keeps_copies_apart(runs):
    stream = ts.TraceStream(runs / "run-2", 3, steps_per_epoch=30, mix=1, buffer_size=90)
    assert np.mean([len(set(batch.ids)) for batch in stream]) > 2.5


def test_memory_does_not_grow_with_the_traces_read(tmp_path):
    for seed in range(10):
        with ts.TraceWriter(tmp_path) as writer:
            values = np.random.default_rng(seed).random(10_000, np.float32)
            writer.add_arrays(latents={"x": values}, observed={"y": values})
    tracemalloc.start()
    try:
        stream = ts.TraceStream(tmp_path, 1000, buffer_size=5000, interleave=1)
        held = [tracemalloc.get_traced_memory()[0] for _ in stream]
    finally:
        tracemalloc.stop()
    assert held[-1] - held[29] < 70_000 * 2  # A shelf's order alone takes 4 bytes a trace.


def test_filter_keeps_a_true_length_on_every_rank(runs, images):
    sources = [runs / "run-0", images]
    wanted = ts.OfflineDataset(sources[0]).filter(address="z#2", where={"y": lambda y: y > 0})
    seen = []
    for rank in range(2):
        stream = ts.TraceStream(sources, 8, rank=rank, world_size=2)
        stream = stream.filter(address="z#2").filter(where={"y": lambda y: y > 0})
        batches = list(stream)
        assert len(batches) == len(stream) == -(-len(wanted) // 16)
        seen += ids(batches)
    assert sorted(seen) == sorted(by_id(wanted))
    with pytest.raises(ValueError, match="leaves nothing"):
        ts.TraceStream(sources, 8, weights=[1, 1]).filter(address="z")


def test_transforms_apply_in_order(runs):
    plain = ts.TraceStream([runs / "run-0", runs / "run-1"], 16)
    chain = plain.map(lambda t: t.with_values({"y": t["y"] - 1})).select(lambda t: t["y"] > 0)
    chain = chain.map(lambda t: t.with_values({"y": t["y"] * 2}))

    def rows(stream):
        columns = ((b.ids, b.sources.tolist(), b.indices.tolist(), b["y"]) for b in stream)
        return [row for each in columns for row in zip(*each)]

    assert rows(chain) == [(*row, (y - 1) * 2) for *row, y in rows(plain) if y - 1 > 0] != []
    with pytest.raises(TypeError, match="no length"):
        len(chain)
    with pytest.raises(TypeError, match="use select"):
        list(plain.map(lambda trace: None))


def test_dropping_across_ranks_needs_the_endless_mode(raw_path):
    with pytest.raises(ValueError, match="endless mode"):
        ts.TraceStream(raw_path, 8, rank=0, world_size=2).select(bool)
    stream = ts.TraceStream(raw_path, 8, rank=0, world_size=2, steps_per_epoch=20, buffer_size=200)
    batches = list(stream.select(lambda trace: trace["y"] > 1))
    assert [len(batch) for batch in batches] == [8] * 20
    assert all((batch["y"] > 1).all() for batch in batches)
    shared = [len({*a.ids} & {*b.ids}) for a, b in itertools.pairwise(batches)]
    assert np.mean(shared) < 3


def test_a_test_that_drops_everything_ends_in_an_error(runs):
    stream = ts.TraceStream(runs / "run-2", 2, steps_per_epoch=1, buffer_size=4)
    with pytest.raises(ts.TraceStoreError, match="in a row"):
        list(stream.select(lambda trace: False))


@pytest.mark.parametrize("wanted, slots", [("y", []), (["image"], [0]), (["noise", "y"], [1])])
def test_other_observations_are_not_decoded(images, monkeypatch, wanted, slots):
    originals, decoded, decode = by_id(images), set(), block.Block.__missing__
    monkeypatch.setattr(block.Block, "__missing__", lambda b, c: decoded.add(c) or decode(b, c))
    stream = ts.TraceStream(images, 16, observations=wanted)
    others = {"image", "noise", "y"} - {*wanted}
    for batch in [*stream, *stream.map(lambda trace: trace)]:
        for view in (batch, batch.__reduce__()[0](*batch.__reduce__()[1])):
            assert set(view.by_address("observed")) == {*wanted}
            assert view.packed().values.numel() == sum(
                s.latents().numel() for s in view.sub_batches
            )
            for key in wanted:
                assert torch.equal(view[key], torch.stack([originals[n][key] for n in view.ids]))
            for key in others:
                assert key not in view and key not in view.traces[0]
                with pytest.raises(KeyError, match=key):
                    view[key]
    large = {column for column in decoded if column >= columns.LARGE}
    assert large <= {column for slot in slots for column in columns.large_columns(slot)}
    assert bool(large) == bool(slots)


@pytest.mark.parametrize("key", ["data/0", "keys/0", "index", "order", "sites", "header", None])
def test_damage_raises_or_is_skipped_in_equal_steps(damaged, caplog, key):
    sound = {trace.id for trace in ts.OfflineDataset(damaged)}
    harmed = shelves(damaged)[1]
    harmed.unlink() if key is None else ruin(harmed, key)
    with pytest.raises(ts.CorruptDatasetError, match=harmed.name):
        list(ts.TraceStream(damaged, 16))
    batches = []
    for rank in range(4):  # One of them has only the damaged shelf.
        stream = ts.TraceStream(damaged, 16, rank=rank, world_size=4, on_damage="warn")
        batches += (own := list(stream))
        assert len(own) == len(stream) and all(own)
    lost = sound - set(ids(batches))
    assert len(lost) == sum(batch.skipped for batch in batches) == 100
    assert harmed.name in caplog.text


def test_a_handler_decides_about_damage(damaged):
    ruin(shelves(damaged)[1], "data/0")
    errors = []
    assert len(set(ids(ts.TraceStream(damaged, 16, on_damage=errors.append)))) == 300
    assert errors and all(isinstance(error, ts.CorruptDatasetError) for error in errors)

    def refuse(error):
        raise error

    with pytest.raises(ts.CorruptDatasetError, match="block 0"):
        list(ts.TraceStream(damaged, 16, on_damage=refuse))
    for path in shelves(damaged):
        ruin(path, "data/0")
    with pytest.raises(ts.CorruptDatasetError, match="no readable trace"):
        list(ts.TraceStream(damaged, 16, on_damage="warn"))
