import random
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tracestore as ts
from tests.support import branching


def line(count):
    """A dataset whose indices are in structure order. Samplers read none of its traces."""
    dataset = ts.OnlineDataset(branching, count, seed=0)
    dataset._source._can_be_shared = True  # Finding that out takes a fork, for every example.
    return dataset


def ranks(dataset, batch_size, world_size, **options):
    return [
        ts.DistributedTraceBatchSampler(
            dataset, batch_size, rank=r, world_size=world_size, **options
        )
        for r in range(world_size)
    ]


def seen(epochs):
    return sorted(index for batches in epochs for batch in batches for index in batch)


OPTIONS = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**70),
        "mix": st.integers(1, 20),
        "num_buckets": st.none() | st.integers(1, 40),
        "shuffle_batches": st.booleans(),
        "shuffle_buckets": st.none() | st.booleans(),
        "drop_last": st.booleans(),
    }
)


@settings(max_examples=400)
@given(st.integers(1, 600), st.integers(1, 40), st.integers(1, 9), OPTIONS)
def test_an_epoch_is_a_partition_in_equal_steps(count, batch_size, world_size, options):
    per_step, drop = batch_size * world_size, options["drop_last"]
    steps = count // per_step if drop else -(-count // per_step)
    if not steps or count < steps * world_size:
        with pytest.raises(ValueError, match="drop_last"):
            ranks(line(count), batch_size, world_size, **options)
        return
    samplers = ranks(line(count), batch_size, world_size, **options)
    epochs = [list(sampler) for sampler in samplers]
    assert {len(each) for each in (*samplers, *epochs)} == {steps}
    for step, batches in enumerate(zip(*epochs)):
        sizes = [len(batch) for batch in batches]
        assert 1 <= min(sizes) <= max(sizes) <= min(batch_size, min(sizes) + 1)
        assert min(sizes) == batch_size or (step >= steps - 2 and not drop)
    if drop:
        assert len(set(seen(epochs))) == steps * per_step and seen(epochs)[-1] < count
    else:
        assert seen(epochs) == list(range(count))


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), max_size=4), OPTIONS)
def test_an_epoch_stays_a_partition_through_resizes(legs, options):
    dataset, state, batches = line(1003), None, []
    for world_size, steps in [*legs, (3, None)]:
        samplers = ranks(dataset, 7, world_size, **options)
        for sampler in samplers:
            sampler.load_state_dict(state or sampler.state_dict())
        own = [
            [batch for _, batch in zip(range(999 if steps is None else steps), s)] for s in samplers
        ]
        assert len({len(each) for each in own}) == 1
        assert all(sampler.state_dict() == samplers[0].state_dict() for sampler in samplers)
        state, batches = samplers[0].state_dict(), batches + own
    assert len(set(seen(batches))) == len(seen(batches))
    assert len(seen(batches)) > 1003 - 21 if options["drop_last"] else len(seen(batches)) == 1003
    assert (state["epoch"], state["resizes"]) == (1, [])


def test_five_traces_cannot_feed_four_ranks_one_at_a_time():
    for rank in range(4):
        with pytest.raises(ValueError, match="5 traces can't give 4 ranks the same number"):
            ts.DistributedTraceBatchSampler(line(5), 1, rank=rank, world_size=4)


def test_buckets_lose_nothing_and_a_small_dataset_takes_one_short_step():
    samplers = ranks(line(1000), 16, 4, num_buckets=10)
    assert all(seen(samplers) == list(range(1000)) for _ in range(50))
    assert [[len(batch) for batch in s] for s in ranks(line(40), 64, 4)] == [[10]] * 4


@pytest.mark.parametrize("mix", [1, 4, 8])
def test_mix_is_the_number_of_stretches(mix):
    batches = list(ts.TraceBatchSampler(line(64_000), 64, mix=mix))
    stretches = [1 + sum(b != a + 1 for a, b in pairwise(batch)) for batch in batches]
    assert np.median(stretches) == mix
    assert sum(count > mix for count in stretches) <= 1  # One wraps around the end.


@pytest.mark.parametrize("mix", [1, 4])
def test_membership_changes_by_epoch_and_by_seed(mix):
    def members(seed, epoch):
        sampler = ts.TraceBatchSampler(line(6400), 64, seed=seed, mix=mix)
        sampler.set_epoch(epoch)
        return {frozenset(batch) for batch in sampler}

    assert members(0, 1) == members(0, 1)
    assert not members(0, 0) & members(0, 1) and not members(1, 0) & members(0, 1)


def test_unshuffled_batches_go_through_the_sorted_order():
    sampler = ts.TraceBatchSampler(line(10), 4, shuffle_batches=False)
    assert list(sampler) == list(sampler) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_dropped_traces_change_by_epoch_and_favour_no_part_of_the_order():
    samplers = ranks(line(100), 10, 4, drop_last=True)
    dropped = np.ones((300, 100))
    for epoch in dropped:
        epoch[seen(samplers)] = 0
    assert dropped.mean(0).reshape(10, 10).mean(1) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("num_buckets", [None, 10])
def test_ranks_share_a_window_at_each_step_and_the_windows_roam(num_buckets):
    samplers = ranks(line(12_800), 8, 8, mix=1, num_buckets=num_buckets)
    steps = [seen([batches]) for batches in zip(*samplers)]
    assert sum(step[-1] - step[0] != 63 for step in steps) <= 1
    starts = [step[0] for step in steps]
    assert np.mean([abs(b - a) < 1280 for a, b in pairwise(starts)]) < 0.25


def test_buckets_take_turns_in_order_when_they_are_not_shuffled():
    options = {"mix": 1, "num_buckets": 4, "shuffle_batches": False}
    [sampler] = ranks(line(80), 10, 1, **options)
    assert [batch[0] for batch in sampler] == [0, 20, 40, 60, 10, 30, 50, 70]


def test_64_ranks_stay_balanced_on_a_long_tail_of_lengths():
    lengths = np.sort(3 + np.random.default_rng(0).geometric(0.05, 200_000))
    work = np.array([[lengths[batch].sum() for batch in s] for s in ranks(line(200_000), 64, 64)])
    assert (work.max(0) / work.mean(0)).mean() < 1.1


def test_sampling_leaves_the_global_generators_alone(sorted_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    list(ts.make_loader(ts.OfflineDataset(sorted_path), 64, num_workers=1))
    assert states() == before


@pytest.mark.parametrize("path", ["raw_path", "sorted_path"])
def test_samplers_go_by_structure_whether_or_not_the_data_is_sorted(request, path):
    dataset = ts.OfflineDataset(request.getfixturevalue(path))
    traces = dataset.__getitems__(list(ts.TraceSampler(dataset))).traces
    keys = [(trace.length_controlled, trace.structure_hash) for trace in traces]
    assert keys == sorted(keys) and len({trace.id for trace in traces}) == 400
    counts = [len(batch.sub_batches) for batch in ts.make_loader(dataset, 20, mix=1)]
    assert sum(counts) <= len(counts) + 3


def test_wrong_arguments_are_named(raw_path):
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        ts.TraceBatchSampler(line(10), 0)
    with pytest.raises(TypeError, match="mix must be an integer"):
        ts.TraceBatchSampler(line(10), 4, mix=0.5)
    with pytest.raises(ValueError, match="rank must be below the world size 2"):
        ts.DistributedTraceBatchSampler(line(10), 4, rank=2, world_size=2)
    with pytest.raises(TypeError, match=r"not a list.*split\(\)"):
        ts.TraceBatchSampler([1, 2], 4)
    with pytest.raises(ValueError, match="no traces"):
        ts.TraceBatchSampler(ts.OfflineDataset(raw_path).filter(length=99), 4)
