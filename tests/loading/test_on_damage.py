"""Reading on past damage."""

import pytest
from torch.utils.data import DataLoader

import tracestore as ts
from tests.storage.harm import copy, flip_record, read
from tests.support import ids, shelves

HARMS = {
    "block": flip_record,
    "keys": lambda shelf: flip_record(shelf, "keys/0"),
    "header": lambda shelf: flip_record(shelf, "header"),
    "sites": lambda shelf: flip_record(shelf, "sites"),
    "truncated": lambda shelf: shelf.write_bytes(shelf.read_bytes()[:9000]),
    "missing": lambda shelf: shelf.unlink(),
}


@pytest.fixture
def damaged(sorted_path, tmp_path):
    path = copy(sorted_path, tmp_path)
    flip_record(shelves(path)[1])
    return path


def epoch(dataset, sampler, **options):
    return list(DataLoader(dataset, batch_sampler=sampler, collate_fn=ts.collate, **options))


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("source", ["raw_path", "sorted_path"])
def test_damage_is_skipped_counted_and_logged(harm, source, request, tmp_path, caplog):
    source = request.getfixturevalue(source)
    path, whole = copy(source, tmp_path), read(source)
    HARMS[harm](shelves(path)[1])
    with pytest.raises(ts.CorruptDatasetError, match=shelves(source)[1].name):
        read(path)
    dataset = ts.OfflineDataset(path, on_damage="warn")
    batches = epoch(dataset, ts.TraceBatchSampler(dataset, 50, seed=0))
    assert sum(batch.skipped for batch in batches) == 100
    assert {t.id: t for b in batches for t in b.traces} == {
        trace.id: trace for trace in whole[:100] + whole[200:]
    }
    assert sum(record.args[0] for record in caplog.records) == 100
    assert all(shelves(source)[1].name in message for message in caplog.messages)
    assert list(dataset) == whole[:100] + whole[200:]


def test_ranks_stay_in_step(damaged):
    dataset = ts.OfflineDataset(damaged, on_damage="warn")
    epochs = []
    for rank in range(4):
        sampler = ts.DistributedTraceBatchSampler(dataset, 5, rank=rank, world_size=4, mix=1)
        epochs.append(epoch(dataset, sampler))
        assert len(epochs[-1]) == len(sampler) == 20
    batches = [batch for each in epochs for batch in each]
    assert all(map(len, batches)) and any(batch.skipped == 5 for batch in batches)
    assert sum(batch.skipped for batch in batches) == 100 and len(set(ids(batches))) == 300


def test_the_count_comes_back_from_a_worker(damaged):
    dataset = ts.OfflineDataset(damaged, on_damage="warn")
    sampler = ts.TraceBatchSampler(dataset, 100, seed=0)
    batches = epoch(dataset, sampler, num_workers=1, multiprocessing_context="fork")
    assert sum(batch.skipped for batch in batches) == 100


def test_a_handler_sees_the_error_and_may_raise(damaged):
    seen = []

    def once(error):
        seen.append(error)
        if len(seen) > 1:
            raise error

    dataset = ts.OfflineDataset(damaged, on_damage=once)
    batch = dataset.__getitems__([99, 100, 101])
    assert (batch.indices.tolist(), batch.skipped) == ([99], 2)
    assert shelves(damaged)[1].name in str(*seen)
    with pytest.raises(ts.CorruptDatasetError):
        dataset.__getitems__([100])


def test_a_single_trace_is_never_replaced(damaged):
    with pytest.raises(ts.CorruptDatasetError):
        ts.OfflineDataset(damaged, on_damage="warn")[100]


def test_a_dataset_with_nothing_left_raises(damaged):
    for shelf in shelves(damaged):
        shelf.unlink()
    with pytest.raises(ts.CorruptDatasetError, match="no readable trace"):
        ts.OfflineDataset(damaged, on_damage="warn").__getitems__([0])


def test_an_unknown_policy_is_refused(sorted_path):
    with pytest.raises(ValueError, match="on_damage"):
        ts.OfflineDataset(sorted_path, on_damage="ignore")
