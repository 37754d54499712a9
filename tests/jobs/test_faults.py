"""A fault at every step that touches the disk, in every job that writes."""

import errno
import itertools
import os
import resource
import shutil
import warnings
from pathlib import Path

import pytest

import tracestore as ts
from tests.jobs.rig import Child, Counting, files, litter, quick, stamps, succeed
from tests.support import imaging, shelves
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.importing import run_import
from tracestore.storage.fs import atomic as publishing
from tracestore.storage.shelf.database import Database

_CRASHED = 77

#: For each job: whether its folder holds a dataset already, and the call.
JOBS = {
    "generate": (False, lambda old, path: ts.save_dataset(quick, path, 3, 2, seed=1)),
    "append": (True, lambda old, path: ts.save_dataset(quick, path, 3, 2, seed=1)),
    "sort": (False, lambda old, path: ts.sort_dataset(old, path, num_files=2)),
    "overwrite": (True, lambda old, path: ts.sort_dataset(old, path, num_files=2, overwrite=True)),
    "import": (False, lambda old, path: run_import(Counting(2), path, Engine())),
}


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    path = tmp_path_factory.mktemp("old")
    ts.save_dataset(quick, path, 4, 2, seed=0)
    return path


def intercept(patch, before):
    """Calls `before` with the name and the arguments of each step that changes the disk."""

    def wrap(owner, name, counts=lambda *args: True):
        real = getattr(owner, name)

        def step(*args, **kwargs):
            if counts(*args):
                before(name, *args)
            return real(*args, **kwargs)

        patch.setattr(owner, name, step)

    for name in ("fsync", "link", "replace"):
        wrap(os, name)
    wrap(Path, "write_bytes")
    wrap(Path, "touch")  # A shelf is begun.
    wrap(Path, "unlink", lambda path: path.suffix != ".lock" and path.exists())
    wrap(Database, "commit")


def fault_at(number, fault):
    steps = itertools.count()

    def before(name, *args):
        if next(steps) == number:
            if name == "write_bytes":
                with args[0].open("wb") as torn:
                    torn.write(args[1][:20])
            fault(name)

    return before


def full_disk(name):
    raise OSError(errno.ENOSPC, "No space left on device")


def no_links(*args):
    raise OSError(errno.EPERM, "Operation not permitted")


def visible(path):
    """The ids that a reader gets, or None if it is told that there is no whole dataset."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return [trace.id for trace in ts.OfflineDataset(path)]
    except (ts.IncompleteDatasetError, ts.DatasetNotFoundError) as error:
        assert not isinstance(error, ts.CorruptDatasetError)
        return None


@pytest.mark.parametrize(
    ("job", "fault"),
    [*itertools.product(JOBS, ["full disk", "crash"]), ("generate", "full disk without links")],
)
def test_a_rerun_after_any_fault_gives_the_unbroken_result(old, tmp_path, monkeypatch, job, fault):
    occupied, call = JOBS[job]
    if "without links" in fault:
        monkeypatch.setattr(os, "link", no_links)

    def folder(name):
        return shutil.copytree(old, tmp_path / name) if occupied else tmp_path / name

    def crash(number, path):
        intercept(monkeypatch, fault_at(number, lambda name: os._exit(_CRASHED)))
        call(old, path)

    steps, unbroken = [], folder("unbroken")
    with monkeypatch.context() as patch:
        intercept(patch, lambda name, *args: steps.append(name))
        call(old, unbroken)
    assert {"fsync", "link", "replace", "write_bytes", "touch", "commit"} <= set(steps)
    expected = files(unbroken)
    allowed = [visible(unbroken), *[visible(old)] * occupied, *[None] * (job != "append")]

    for number, step in enumerate(steps):
        path = folder(f"{number}-{step}")
        if fault == "crash":
            assert Child(crash, number, path).wait() == _CRASHED
        elif step == "unlink":  # Deleting needs no space.
            continue
        else:
            with monkeypatch.context() as patch, pytest.raises(OSError, match=tmp_path.name) as e:
                intercept(patch, fault_at(number, full_disk))
                call(old, path)
            assert e.value.errno == errno.ENOSPC
            assert not list(path.glob("*.tmp"))
        assert visible(path) in allowed, path
        published = {name: stamp for name, stamp in stamps(path).items() if name in expected}
        call(old, path)
        assert files(path) == expected and litter(path) == [], path
        assert published.items() <= stamps(path).items(), path


def test_each_file_is_on_disk_before_its_name_and_its_name_before_the_next(tmp_path, monkeypatch):
    events = []

    def note(name, *args):
        if name in ("fsync", "link", "replace"):
            events.append((name == "fsync", os.stat(args[0]).st_ino, args[-1]))

    intercept(monkeypatch, note)
    ts.save_dataset(quick, tmp_path, 4, 2)
    names = []
    for before, (is_sync, inode, target), after in zip(events, events[1:], events[2:]):
        if not is_sync:
            assert (before[:2], after[:2]) == ((True, inode), (True, tmp_path.stat().st_ino))
            names.append(target.name.lstrip("0123456789abcdef"))
    assert names == [".plan.json", "-00000.sqlite", "-00001.sqlite", ".done.json", "manifest.json"]


@pytest.mark.parametrize("limit", [0, 5_000, 30_000, 60_000])
@pytest.mark.parametrize("job", ["generate", "sort"])
def test_a_real_limit_on_file_size_is_an_error_that_a_rerun_mends(tmp_path, job, limit):
    def call(name):
        if job == "generate" or name == "raw":
            return ts.save_dataset(imaging, tmp_path / name, 30, seed=0)
        return ts.sort_dataset(tmp_path / "raw", tmp_path / name)

    def limited():
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
        with pytest.raises(OSError, match=r"out/[0-9a-f]{16}(-00000.sqlite|.plan.json)"):
            call("out")

    expected = {trace.id for trace in call("raw")}
    succeed(Child(limited))
    assert shelves(tmp_path / "out") == [] and not list((tmp_path / "out").glob("*.tmp"))
    assert {trace.id for trace in call("out")} == expected


def test_the_first_of_two_writers_of_a_name_wins(tmp_path):
    with publishing.publishing(tmp_path / "file") as temporary:
        temporary.write_bytes(b"second")
        publishing.publish(tmp_path / "file", b"first")
    assert files(tmp_path) == {"file": b"first"}


@pytest.mark.parametrize("job", ["generate", "overwrite"])
def test_a_rival_may_finish_the_job_at_any_step(old, tmp_path, monkeypatch, job):
    occupied, call = JOBS[job]
    outcomes = []
    for number in itertools.count():
        path, rivals = tmp_path / str(number), []
        if occupied:
            shutil.copytree(old, path)
        with monkeypatch.context() as patch:
            patch.setattr("filelock.FileLock.acquire", lambda *args, **kwargs: None)
            rival = fault_at(number, lambda name, p=path, r=rivals: r.append(call(old, p)))
            intercept(patch, rival)
            call(old, path)
        outcomes.append(files(path))
        if not rivals:
            break
    assert len(outcomes) > 20 and all(outcome == outcomes[-1] for outcome in outcomes)
