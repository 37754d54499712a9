"""What keeps the cost of reading in proportion to the job. benchmarks/growth.py has the timings."""

import gc
import tracemalloc

import numpy as np
import psutil
import pytest
import torch

import tracestore as ts
from tests.support import imaging
from tracestore.storage.shelf.reader import Shelf


def test_long_traces_are_searched_by_an_index_with_the_same_results():
    def trace(shift):
        names = [(f"z#{n}", "z") for n in range(9000)] + [("last", "unique")]
        values = torch.arange(len(names), dtype=torch.float64) + shift
        return ts.Trace(ts.Variable(a, value, name=n) for (a, n), value in zip(names, values))

    first, second = trace(0), trace(0.5)
    batch = ts.collate([first, ts.Trace(first.variables[:5]), second])
    for n in range(0, 9000, 450):
        assert batch.sub_batches[0][f"z#{n}"].tolist() == [n, n + 0.5] and first[f"z#{n}"] == n
    assert batch.sub_batches[0]["unique"].tolist() == [9000, 9000.5] and "unique" in first
    assert "z#4" in batch and "z#5" not in batch and "typo" not in first
    for each in (batch, first):
        with pytest.raises(KeyError, match="more than once"):
            each["z"]


def test_a_list_of_addresses_may_change_between_batches(raw_path):
    dataset = ts.OfflineDataset(raw_path)
    batch, addresses = dataset.__getitems__(range(50)), list(dataset.addresses)
    own = batch.packed(dataset.addresses).address_ids
    assert torch.equal(batch.packed(addresses).address_ids, own)
    addresses.reverse()
    assert torch.equal(batch.packed(addresses).address_ids, len(addresses) - 1 - own)
    addresses.remove("k")
    with pytest.raises(KeyError, match="'k', which isn't among"):
        batch.packed(addresses)


def test_stack_needs_little_more_than_its_result(tmp_path):
    x = np.random.default_rng(0).random((40_000, 100), "f4")
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"theta": x[:, 0]}, {"x": x})
    dataset = ts.OfflineDataset(tmp_path)
    tracemalloc.start()  # It sees the arrays of the batches, and not torch's own for the result.
    try:
        stacked = dataset.stack("x")["x"]
        assert tracemalloc.get_traced_memory()[1] < 0.6 * x.nbytes
    finally:
        tracemalloc.stop()
    assert np.array_equal(stacked, x)


def test_a_batched_filter_chooses_as_one_by_one(tmp_path):
    dataset = ts.save_dataset(imaging, tmp_path, 60, seed=0)[5:]
    for key in ("y", "spots", "image"):
        slow = dataset.filter(where={key: lambda value: value.sum() > 0})
        test = {key: lambda values: values.reshape(len(values), -1).sum(1) > 0}
        assert list(dataset.filter(where=test, batched=True)) == list(slow) and 5 < len(slow) < 50
    with pytest.raises(ValueError, match="a boolean for each"):
        dataset.filter(where={"y": lambda y: y.sum() > 0}, batched=True)


def test_reads_by_index_come_from_a_bounded_cache(raw_path, monkeypatch):
    reads, records = [], Shelf.records
    monkeypatch.setattr(Shelf, "records", lambda *given: reads.append(1) or records(*given))
    for memory_limit, expected in (("1MB", 4), ("20kB", 40)):
        dataset = ts.OfflineDataset(raw_path, memory_limit=memory_limit)
        reads.clear()
        for index in [0, 100, 200, 300] * 10:
            dataset[index]
        assert len(reads) == expected


@pytest.mark.parametrize("make", [ts.make_loader, ts.TraceStream])
def test_what_is_dropped_closes_its_files_at_once(raw_path, make):
    def open_shelves():
        return sum(each.path.endswith(".sqlite") for each in psutil.Process().open_files())

    gc.collect()
    gc.disable()
    try:
        before, loader = open_shelves(), make(ts.OfflineDataset(raw_path), 32)
        assert sum(map(len, loader)) == 400 and open_shelves() == before + 4
        del loader
        assert open_shelves() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("memory_limit", ["1MB", "30kB"])
def test_scattered_reads_are_the_same_from_a_cache_that_has_settled(raw_path, memory_limit):
    dataset = ts.OfflineDataset(raw_path, memory_limit=memory_limit)
    traces, random = list(dataset), np.random.default_rng(0)
    for low, high in [(100, 200)] * 8 + [(100, 300)] * 8 + [(0, 400)] * 8:
        indices = random.integers(low, high, 40)
        assert dataset.__getitems__(indices).traces == [traces[index] for index in indices]
