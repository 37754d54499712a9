import errno
import os
import stat

import h5py
import numpy as np
import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.jobs.rig import content, litter, numbered, write
from tests.support import branching, python, shelves
from tracestore.jobs import arrays


def numbers(path, **options):
    return [int(trace["x0"]) for trace in ts.OfflineDataset(path, **options)]


def test_traces_come_back_in_order_of_writing(tmp_path):
    traces = [ts.record(branching) for _ in range(25)]
    dataset = write(tmp_path, traces, num_traces_per_file=10, metadata={"by": "hand"})
    assert [values for _, values in content(dataset)] == [values for _, values in content(traces)]
    assert len({trace.id for trace in dataset}) == 25 and len(shelves(tmp_path)) == 3
    assert dataset.metadata == {"by": "hand"} and litter(tmp_path) == []


def test_arrays_and_traces_mix_and_share_a_structure(tmp_path):
    with ts.TraceWriter(tmp_path, num_traces_per_file=4) as writer:
        writer.add(numbered(0))
        writer.add_arrays({"x0": np.arange(1, 10, dtype=np.float32)})
        writer.add_arrays({"x0": torch.zeros(0)})
        writer.add(numbered(10))
        assert len(writer) == 11
    dataset = ts.OfflineDataset(tmp_path)
    assert numbers(tmp_path) == list(range(11)) and len(shelves(tmp_path)) == 3
    assert len({t.structure_hash for t in dataset}) == 1 and len({t.id for t in dataset}) == 11


def test_arrays_keep_their_dtypes_priors_and_weights(tmp_path):
    theta, k, images = torch.randn(2, 6).T, torch.arange(6), torch.rand(6, 40, 40).double()
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays(
            {"theta": theta, "k": k},
            {"image": images},
            tags={"odd": k.numpy() % 2 == 1},
            distributions={"theta": Normal(torch.zeros(2), 3.0)},
            log_importance_weights=-k,
        )
    batch = ts.OfflineDataset(tmp_path).__getitems__(range(6))
    for key, expected in {"theta": theta, "k": k, "image": images, "odd": k % 2 == 1}.items():
        assert batch[key].dtype == expected.dtype and torch.equal(batch[key], expected)
    assert batch.log_importance_weights.tolist() == (-k).tolist()
    assert batch.sub_batches[0].distribution("theta").scale.unique().tolist() == [3]


def test_a_trace_without_a_choice_is_stored_sorted_and_batched(tmp_path):
    write(tmp_path / "a", [numbered(1), ts.record(lambda: ts.tag("t", 1)), ts.Trace([])])
    batch = ts.sort_dataset(tmp_path / "a", tmp_path / "b").__getitems__(range(3))
    assert [trace.length_controlled for trace in batch.traces] == [0, 0, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: w.add({"x": 1}), TypeError, "expected a Trace"),
        (lambda w: w.add_arrays(), ValueError, "no arrays"),
        (lambda w: w.add_arrays({"a": np.ones(2)}, {"b": np.ones(3)}), ValueError, "one row for"),
        (lambda w: w.add_arrays({"a": np.ones(2)}, {"a": np.ones(2)}), ValueError, "twice"),
        (lambda w: w.add_arrays({"a": torch.tensor(1.0)}), ValueError, "first dimension"),
        (lambda w: w.add_arrays({"a": np.array([object()])}), ts.UnstorableError, "'a'"),
    ],
)
def test_what_is_refused_leaves_the_writer_usable(tmp_path, call, error, message):
    with ts.TraceWriter(tmp_path) as writer:
        writer.add(numbered(0))
        with pytest.raises(error, match=message):
            call(writer)
        writer.add(numbered(1))
    assert numbers(tmp_path) == [0, 1]


def test_a_closed_writer_refuses_more_and_an_unused_one_changes_nothing(tmp_path):
    write(tmp_path, [numbered(0)])
    with ts.TraceWriter(tmp_path) as writer:
        pass
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.add(numbered(1))
    assert numbers(tmp_path) == [0]


def test_after_an_exception_the_traces_are_kept_but_unfinished(tmp_path):
    with pytest.raises(KeyboardInterrupt), ts.TraceWriter(tmp_path, num_traces_per_file=2) as w:
        w.add_arrays({"x0": torch.arange(3.0)})
        raise KeyboardInterrupt
    with pytest.raises(ts.IncompleteDatasetError, match="repair --accept"):
        ts.OfflineDataset(tmp_path)
    assert numbers(tmp_path, allow_incomplete=True) == [0, 1, 2]


def test_readers_see_an_append_only_once_it_is_closed(tmp_path):
    write(tmp_path, [numbered(0)])
    with ts.TraceWriter(tmp_path, num_traces_per_file=1) as writer:
        writer.add(numbered(1))
        with pytest.warns(UserWarning, match="left out"):
            assert numbers(tmp_path) == [0]
    assert numbers(tmp_path) == [0, 1]


@pytest.mark.parametrize("is_the_one", [stat.S_ISREG, stat.S_ISDIR], ids=["shelf", "folder"])
def test_the_writer_goes_on_after_a_full_disk(tmp_path, monkeypatch, is_the_one):
    def fsync(descriptor):
        if is_the_one(os.fstat(descriptor).st_mode):
            raise OSError(errno.ENOSPC, "No space left on device")

    with ts.TraceWriter(tmp_path, num_traces_per_file=2) as writer:
        writer.add(numbered(0))
        with monkeypatch.context() as patch, pytest.raises(OSError, match=tmp_path.name):
            patch.setattr(os, "fsync", fsync)
            writer.add(numbered(1))
        for number in range(len(writer), 5):
            writer.add(numbered(number))
    assert numbers(tmp_path) == list(range(5))


def test_a_shelf_that_vanishes_before_the_end_is_noticed(tmp_path):
    writer = ts.TraceWriter(tmp_path, num_traces_per_file=1)
    writer.add_arrays({"x0": torch.arange(3.0)})
    (lost := shelves(tmp_path)[2]).unlink()
    with pytest.raises(ts.IncompleteDatasetError, match=lost.name):
        writer.close()
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path)


def test_each_row_may_have_a_prior_of_its_own(tmp_path):
    centres = torch.arange(5.0)[:, None]
    with ts.TraceWriter(tmp_path, num_traces_per_file=2) as writer:
        prior = torch.distributions.Normal(centres.expand(5, 3), 2.0)
        writer.add_arrays({"x": prior.sample()}, distributions={"x": prior})
        with pytest.raises(ValueError, match=r"has the shape \[5, 3\].*a batch of 4 such"):
            writer.add_arrays({"x": torch.ones(4, 3)}, distributions={"x": prior})
        with pytest.raises(ValueError, match=r"has the shape \[5\].*with 2 dimensions"):
            prior = torch.distributions.Normal(centres[:, 0], 2.0)
            writer.add_arrays({"x": torch.ones(5, 3)}, distributions={"x": prior})
    priors = [trace.variable("x").distribution for trace in ts.OfflineDataset(tmp_path)]
    assert [(p.loc.tolist(), p.scale.tolist()) for p in priors] == [
        ([n] * 3, [2] * 3) for n in range(5)
    ]


def test_an_array_on_disk_is_read_in_pieces(tmp_path, monkeypatch):
    values, reads = np.arange(3000.0).reshape(1000, 3), []
    read = h5py.Dataset.__getitem__
    monkeypatch.setattr(arrays, "_PIECE_BYTES", 20_000)
    monkeypatch.setattr(h5py.Dataset, "__array__", None)
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda *key: reads.append(read(*key)) or reads[-1]
    )
    with h5py.File(tmp_path / "a.h5", "w") as file, ts.TraceWriter(tmp_path / "d") as writer:
        writer.add_arrays(observed={"x": file.create_dataset("x", data=values)})
    assert np.array_equal(ts.OfflineDataset(tmp_path / "d").stack("x")["x"], values)
    assert max(map(len, reads)) < 100


def test_what_was_flushed_survives_a_kill(tmp_path):
    program = """
import os, signal, sys, numpy, tracestore
with tracestore.TraceWriter(sys.argv[1]) as writer:
    writer.add_arrays({"x": numpy.arange(90_000)})
    writer.flush()
    writer.add_arrays({"x": numpy.arange(5)})
    os.kill(os.getpid(), signal.SIGTERM)
"""
    assert python("-c", program, tmp_path, check=False).returncode == -15
    kept = ts.OfflineDataset(tmp_path, allow_incomplete=True).stack("x")["x"]
    assert torch.equal(kept, torch.arange(90_000))
