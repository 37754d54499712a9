"""Metadata and sizes of files that are past a limit are refused before anything is written."""

import tracemalloc

import numpy as np
import pytest
import torch

import tracestore as ts
from tests.jobs.rig import numbered, quick
from tracestore.jobs import metadata
from tracestore.trace import limits

HUGE = {
    "texts": ["x" * 10**6] * 600,
    "array": np.broadcast_to(0.5, (150_000_000,)),
    "tensor": torch.zeros(1).expand(10_000, 15_000),
    "lists": [[0.5] * 10_000] * 15_000,
    "keys": [{"x" * 10**6: 0}] * 600,
}


@pytest.mark.parametrize("name", HUGE)
def test_huge_metadata_is_refused_without_a_copy(tmp_path, name):
    path, given = tmp_path / "data", {"settings": {name: HUGE[name]}}
    tracemalloc.start()
    try:
        with pytest.raises(ts.UnstorableError, match="the metadata has .* past the limit"):
            ts.TraceWriter(path, metadata=given)
        with pytest.raises(ts.UnstorableError, match="the metadata has .* past the limit"):
            ts.save_dataset(quick, path, 1, metadata=given)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20 and not path.exists()
    finally:
        tracemalloc.stop()


def test_stored_metadata_past_the_limit_is_read_sorted_and_mapped(tmp_path, monkeypatch):
    given = {"table": [0.123456] * 1000}
    ts.save_dataset(quick, tmp_path / "raw", 5, metadata=given)
    monkeypatch.setattr(metadata, "MOST_BYTES", 5000)
    with pytest.raises(ts.UnstorableError, match="bytes or more"):
        ts.TraceWriter(tmp_path / "raw", metadata=given)
    ordered = ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    assert ts.map_dataset(lambda batch: {}, ordered, tmp_path / "mapped").metadata == given


def test_metadata_that_the_manifest_has_no_room_for_is_refused_first(tmp_path, monkeypatch):
    def append(number):
        with ts.TraceWriter(tmp_path, metadata={"notes": "x" * 60_000}) as writer:
            writer.add(numbered(number))

    monkeypatch.setattr(limits, "RECORD_BYTES", 100_000)
    append(0)
    with pytest.raises(ts.UnstorableError, match="with this job's metadata"):
        append(1)
    assert len(list(tmp_path.glob("*.plan.json"))) == len(ts.OfflineDataset(tmp_path)) == 1


def test_more_traces_than_a_file_can_hold_are_refused_by_every_job(raw_path, tmp_path, cli):
    path, size = tmp_path / "data", {"num_traces_per_file": 2**33}
    for job in (
        lambda: ts.save_dataset(quick, path, 2**34, **size),
        lambda: ts.TraceWriter(path, **size),
        lambda: ts.sort_dataset(raw_path, path, **size),
        lambda: ts.export_dataset(raw_path, path, format="webdataset", **size),
    ):
        with pytest.raises(ts.UnstorableError, match="num_traces_per_file is 8,589,934,592, past"):
            job()
    refused = cli("sort", raw_path, path, "--num-traces-per-file", 2**33)
    assert refused.status and "past the limit of 4,294,967,295" in refused.err
    assert not path.exists()
