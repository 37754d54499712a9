"""An endless stream goes through all of a source's traces before it repeats any."""

from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tracestore as ts
from tests.support import ids


@settings(max_examples=40)
@given(
    world_size=st.integers(1, 5),
    batch_size=st.integers(7, 40),
    sizes=st.sampled_from([[400], [131], [3], [300, 61], [90, 2, 37]]),
    weights=st.none() | st.lists(st.integers(1, 5), min_size=3, max_size=3),
    buffer_size=st.integers(1, 1000),
    steps_per_epoch=st.integers(1, 9),
    mix=st.none() | st.integers(1, 4),
)
def test_no_trace_is_ever_two_turns_ahead_of_another(
    raw_path, world_size, batch_size, sizes, weights, **options
):
    dataset, edges = ts.OfflineDataset(raw_path), np.cumsum([0, *sizes]).tolist()
    sources = [dataset[start:stop] for start, stop in pairwise(edges)]
    options.update(world_size=world_size, weights=weights and weights[: len(sizes)])
    streams = [ts.TraceStream(sources, batch_size, rank=r, **options) for r in range(world_size)]
    counts = np.zeros(edges[-1], int)
    while counts.sum() < 2.5 * len(counts):
        for batches in zip(*map(list, streams)):
            assert {len(batch) for batch in batches} == {batch_size}
            np.add.at(counts, np.concatenate([batch.indices for batch in batches]), 1)
            assert max(map(np.ptp, np.split(counts, edges[1:-1] if weights else []))) <= 1


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_worth_of_steps_has_every_trace_at_the_defaults(raw_path, workers):
    stream = ts.TraceStream(raw_path, 32, steps_per_epoch=4, buffer_size=4000)
    loader = ts.make_loader(stream, num_workers=workers)
    seen = [each for _ in range(7) for each in ids(loader)]
    assert len(set(seen[:400])) == len(set(seen[400:800])) == 400 and seen[:400] != seen[400:800]


def test_epochs_that_are_left_early_skip_nothing_also_after_resuming(raw_path):
    state, seen = None, []
    for epoch in range(10):
        stream = ts.TraceStream(raw_path, 10, steps_per_epoch=9, buffer_size=500)
        stream.load_state_dict(state or stream.state_dict())
        stream.set_epoch(epoch)
        seen += ids(islice(stream, 4))
        state = stream.state_dict()
    assert len(set(seen)) == 400


def test_weights_hold_in_each_batch_and_batches_keep_few_structures(raw_path):
    dataset = ts.OfflineDataset(raw_path)
    options = {"weights": [3, 1], "steps_per_epoch": 40, "buffer_size": 800, "mix": 1}
    batches = list(ts.TraceStream([dataset[:200], dataset[200:]], 20, **options))
    assert {Counter(batch.sources.tolist())[1] for batch in batches} <= {4, 5, 6}
    assert np.mean([len(batch.sub_batches) for batch in batches]) < 1.6  # Free draws give 3.


@pytest.mark.parametrize("count, world_size", [(87, 9), (127, 2), (399, 4)])
def test_ranks_with_unequal_shares_agree_on_a_finite_epoch(raw_path, count, world_size):
    part = ts.OfflineDataset(raw_path)[:count]
    streams = (ts.TraceStream(part, 8, rank=r, world_size=world_size) for r in range(world_size))
    assert sorted(each for stream in streams for each in ids(stream)) == sorted(t.id for t in part)
