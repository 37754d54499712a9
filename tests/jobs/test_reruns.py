"""A script with a TraceWriter that runs twice, or ends without closing it."""

import multiprocessing
import shutil

import numpy as np
import pytest

import tracestore as ts
from tests.format import make_work
from tests.jobs.rig import files, litter
from tests.support import ROOT, python

THETA = np.random.default_rng(0).normal(size=(300, 2))


def write(path, theta, *, piece=70, tags=None, **options):
    with ts.TraceWriter(path, **options) as writer:
        for start in range(0, len(theta), piece):
            own = theta[start : start + piece]
            labels = tags and {"label": np.full(len(own), tags)}
            writer.add_arrays({"theta": own}, {"x": 2 * own}, tags=labels)


def stored(path):
    return ts.OfflineDataset(path).stack("theta")["theta"].tolist()


@pytest.mark.parametrize("theta", [THETA, THETA[:1], (THETA > 0).astype(int)])
def test_the_same_rows_are_stored_once(tmp_path, theta):
    write(tmp_path, theta, num_traces_per_file=100)
    before = files(tmp_path)
    write(tmp_path, theta, piece=45, num_traces_per_file=64)
    assert files(tmp_path) == before and stored(tmp_path) == theta.tolist()


def test_traces_that_are_added_one_by_one_are_stored_once(tmp_path):
    for _ in range(2):
        with ts.TraceWriter(tmp_path) as writer:
            for theta in THETA[:20]:
                writer.add(ts.Trace([ts.Variable("theta", theta)]))
                writer.flush()
    assert stored(tmp_path) == THETA[:20].tolist()


def test_rows_that_have_grown_add_only_the_new_ones(tmp_path):
    for count, expected in (100, 100), (150, 150), (120, 150), (151, 151), (300, 300):
        write(tmp_path, THETA[:count], num_traces_per_file=40)
        assert stored(tmp_path) == THETA[:expected].tolist()


def test_a_loop_of_writers_may_run_again(tmp_path):
    for start in [0, 100, 0, 100, 200]:
        write(tmp_path, THETA[start : start + 100])
    assert stored(tmp_path) == THETA.tolist()


def test_new_metadata_is_kept(tmp_path):
    for version in (1, 2):
        write(tmp_path, THETA, metadata={"version": version})
    assert ts.OfflineDataset(tmp_path).metadata == {"version": 2}
    assert len(ts.sort_dataset(tmp_path, tmp_path / "sorted")) == 300


def test_another_version_of_the_same_rows_is_refused(tmp_path):
    write(tmp_path, THETA, tags=1)
    before, corrected = files(tmp_path), THETA.copy()
    corrected[250] = 0
    with pytest.raises(ts.JobConflictError, match="differ from trace 250 on"):
        write(tmp_path, corrected, tags=1)
    with pytest.raises(ts.JobConflictError, match="other tags or weights"):
        write(tmp_path, THETA, tags=2)
    assert files(tmp_path) == before


@pytest.mark.parametrize(
    "order", [np.r_[100:200, :100], np.r_[200:300, :200], np.random.default_rng(0).permutation(200)]
)
def test_the_same_rows_in_another_order_are_refused(tmp_path, order):
    write(tmp_path, THETA[:200])
    before = files(tmp_path)
    with pytest.raises(ts.JobConflictError, match="in another order"):
        write(tmp_path, THETA[order])
    assert files(tmp_path) == before


def test_noisy_observations_of_one_class_are_stored_once(tmp_path):
    for _ in range(2):
        with ts.TraceWriter(tmp_path) as writer:
            writer.add_arrays({"k": np.ones(4, int)}, {"x": THETA[:4]})
    assert len(ts.OfflineDataset(tmp_path)) == 4


def test_a_common_first_row_is_no_conflict_between_writers_that_flush(tmp_path):
    for start in (1, 100):
        with ts.TraceWriter(tmp_path) as writer:
            for row in np.r_[THETA[:1], THETA[start : start + 3]]:
                writer.add_arrays({"theta": row[None]})
                writer.flush()
    assert stored(tmp_path) == np.r_[THETA[:4], THETA[100:103]].tolist()


def test_rows_that_a_sort_holds_are_refused(tmp_path):
    write(tmp_path / "raw", THETA[:100])
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    with pytest.raises(ts.JobConflictError, match="a sort .* already holds"):
        write(tmp_path / "sorted", THETA)
    write(tmp_path / "sorted", THETA[100:])
    assert stored(tmp_path / "sorted") == THETA.tolist()


def test_honest_repeats_are_stored(tmp_path):
    coins = np.random.default_rng(0).integers(2, size=(12, 3))
    for row in coins:
        write(tmp_path / "coins", row)
    assert stored(tmp_path / "coins") == coins.reshape(-1).tolist()
    for start in (1, 100):  # Both begin with one reference point.
        write(tmp_path / "reference", np.r_[THETA[:1], THETA[start : start + 50]])
    assert len(stored(tmp_path / "reference")) == 102


SCRIPT = """
import os, sys, numpy as np, tracestore as ts
theta = np.random.default_rng(0).normal(size=(300, 2))
writer = ts.TraceWriter(sys.argv[1], num_traces_per_file=int(sys.argv[2]))
writer.add_arrays({"theta": theta[:250]}, {"x": 2 * theta[:250]})
"""


@pytest.mark.parametrize(
    ("ending", "per_file", "kept"),
    [("1 / 0", 1000, 250), ("os._exit(9)", 100, 200), ("os._exit(9)", 1000, 0)],
)
def test_running_a_crashed_script_again_finishes_its_job(tmp_path, ending, per_file, kept):
    assert python("-c", SCRIPT + ending, tmp_path, per_file, check=False).returncode
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path)
    assert len(ts.OfflineDataset(tmp_path, allow_incomplete=True)) == kept
    write(tmp_path, THETA)
    assert stored(tmp_path) == THETA.tolist() and litter(tmp_path) == []


def test_a_writer_that_is_still_at_work_is_not_taken_over(tmp_path):
    with ts.TraceWriter(tmp_path, num_traces_per_file=100) as first:
        first.add_arrays({"theta": THETA[:150]}, {"x": 2 * THETA[:150]})
        with pytest.raises(ts.JobConflictError, match="another TraceWriter"):
            write(tmp_path, THETA)
    assert stored(tmp_path) == THETA[:150].tolist()


@pytest.mark.parametrize("name", ["written", "interrupted"])
def test_rows_that_the_last_release_stored_are_recognized(tmp_path, name):
    path = shutil.copytree(ROOT / "tests/format/work" / name, tmp_path / name)
    latents, observed = make_work.written_rows()
    with ts.TraceWriter(path) as writer:
        writer.add_arrays(latents, observed)
    assert stored(path) == latents["theta"].tolist()


def never_closed(path, kept):
    kept.append(writer := ts.TraceWriter(path))
    writer.add_arrays({"theta": THETA})


def test_a_writer_that_is_never_closed_loses_nothing(tmp_path):
    python("-c", SCRIPT, tmp_path / "script", 100)
    assert stored(tmp_path / "script") == THETA[:250].tolist()
    kept = []
    never_closed(tmp_path / "dropped", kept)
    child = multiprocessing.get_context("fork").Process(
        target=never_closed, args=(tmp_path / "child", kept)
    )
    child.start()
    child.join()
    assert stored(tmp_path / "child") == THETA.tolist()
    with pytest.raises(ts.IncompleteDatasetError):  # The child left its parent's writer alone.
        ts.OfflineDataset(tmp_path / "dropped")
    kept.clear()
    assert stored(tmp_path / "dropped") == THETA.tolist()
