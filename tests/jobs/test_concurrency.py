"""Independent processes on one folder."""

import errno
import fcntl
import itertools
import os
import shutil
import sqlite3
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import tracestore as ts
from tests.jobs import rig
from tests.jobs.rig import Child, content, files, gated, numbered, quick, succeed, wait_until, write
from tracestore.jobs import generate
from tracestore.storage.fs.atomic import advisory_lock
from tracestore.storage.shelf.database import new_database


@pytest.fixture(params=["locks", "no locks"])
def locks(request, monkeypatch):
    if request.param == "no locks":
        rig.disable_locks(monkeypatch)


def array_task(path, task, count=14):
    return ts.save_dataset(quick, path, count, 2, seed=0, task=task, num_tasks=3)


def sort_task(source, path, task, **options):
    span = {"begin_file_index": 2 * task, "end_file_index": 2 * task + 2}
    return ts.sort_dataset(source, path, num_files=5, **span, **options)


@pytest.mark.parametrize("job", ["array", "ranges"])
def test_tasks_run_in_any_order_and_the_rest_is_named(raw_path, tmp_path, job):
    if job == "array":
        ts.save_dataset(quick, tmp_path / "whole", 14, 2, seed=0)
        run, missing = array_task, ["0, 3, 6", "1, 4", "2, 5"]
    else:
        ts.sort_dataset(raw_path, tmp_path / "whole", num_files=5)
        run, missing = partial(sort_task, raw_path), ["0-1", "2-3", "4"]
    for first, second, last in itertools.permutations(range(3)):
        path = tmp_path / f"{first}{second}{last}"
        for task in (first, second, first):  # A scheduler may run a task twice.
            run(path, task)
        with pytest.raises(ts.IncompleteDatasetError, match=rf"\(numbers {missing[last]}\)"):
            ts.OfflineDataset(path)
        run(path, last)
        assert files(path) == files(tmp_path / "whole")


def test_an_array_may_have_more_tasks_than_shelves_and_be_extended(tmp_path):
    for count, task in itertools.product((2, 9), (2, 0, 1)):
        array_task(tmp_path, task, count)
    assert content(ts.OfflineDataset(tmp_path)) == content(ts.OnlineDataset(quick, 9, seed=0))


def test_the_tasks_of_an_array_run_at_once_and_twice(tmp_path, locks):
    succeed(*[Child(array_task, tmp_path, task) for task in (2, 1, 0, 0, 1, 2)])
    assert content(ts.OfflineDataset(tmp_path)) == content(ts.OnlineDataset(quick, 14, seed=0))


def test_the_ranges_of_a_sort_run_at_once_and_twice(raw_path, sorted_path, tmp_path, locks):
    path = shutil.copytree(raw_path, tmp_path / "copy")
    run = partial(sort_task, raw_path, path, overwrite=True, memory_limit=65536)
    succeed(*[Child(run, task) for task in (2, 1, 0, 0, 1, 2)])
    assert content(ts.OfflineDataset(path)) == content(ts.OfflineDataset(sorted_path))


def test_writers_append_while_readers_keep_their_snapshots(tmp_path, locks):
    def generate_twice(seed):
        for count in (6, 12):
            ts.save_dataset(quick, tmp_path, count, 2, seed=seed)

    def write_twice():
        for _ in range(2):
            write(tmp_path, map(numbered, range(6)), num_traces_per_file=2)

    early = ts.save_dataset(quick, tmp_path, 6, 2, seed=0)
    snapshots = [(early, content(early))]
    writers = [Child(generate_twice, 1), Child(generate_twice, 2), Child(write_twice)]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*left out")
        while any(writer.is_running() for writer in writers) and len(snapshots) < 100:
            dataset = ts.OfflineDataset(tmp_path)
            snapshots.append((dataset, content(dataset)))
            dataset.close()
    succeed(*writers)
    final = dict(content(ts.OfflineDataset(tmp_path)))
    assert len(final) == 42
    for dataset, seen in snapshots:
        with dataset:
            assert len(seen) % 6 == 0 and content(dataset) == seen
        assert all(final[trace_id] == values for trace_id, values in seen)


@pytest.mark.parametrize("extending", [False, True])
def test_a_writer_without_a_seed_leaves_a_running_job_alone(tmp_path, extending):
    run = partial(ts.save_dataset, path=tmp_path / "data", num_traces_per_file=2)
    running = partial(run, gated, args=(str(tmp_path),), seed=0, allow_changed_model=True)
    if extending:
        running(num_traces=2)
    (tmp_path / "wait").touch()
    with Child(running, num_traces=6) as child:
        wait_until(lambda: list(tmp_path.glob("*.waiting")))
        with pytest.warns(UserWarning, match="left out"):
            run(quick, num_traces=5)
        (tmp_path / "wait").unlink()
        succeed(child)
    assert len(ts.OfflineDataset(tmp_path / "data")) == 11


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_where_nothing_can_be_locked_no_marker_is_left_to_go_stale(tmp_path, monkeypatch, code):
    def flock(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    with advisory_lock(tmp_path / "name") as first, advisory_lock(tmp_path / "name") as second:
        assert first and second
    array_task(tmp_path, 0)
    assert len(ts.save_dataset(quick, tmp_path, 14, 2)) == 14


def test_a_writer_without_a_seed_does_not_take_a_job_that_just_ended(tmp_path, monkeypatch):
    def claim_late(*args):
        monkeypatch.undo()
        ts.save_dataset(quick, tmp_path, 14, 2, seed=0)
        return generate.claim_seed(*args)

    array_task(tmp_path, 0)
    monkeypatch.setattr(generate, "claim_seed", claim_late)
    assert len(ts.save_dataset(quick, tmp_path, 14, 2)) == 28


def test_a_fork_can_use_sqlite_while_another_thread_writes_a_shelf(tmp_path):
    """SQLite has mutexes for the whole process, and a fork would inherit them locked."""
    done = threading.Event()

    def keep_writing():
        with new_database(tmp_path / "shelf") as database:
            while not done.is_set():
                database.put([(os.urandom(8).hex(), b"") for _ in range(100)])

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(keep_writing)
        try:
            for _ in range(100):
                with Child(sqlite3.connect, ":memory:") as child:
                    wait_until(lambda: not child.is_running())
                    succeed(child)
        finally:
            done.set()
        writing.result()
