"""Real signals, sent to the real program in the middle of a job."""

import ctypes
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

import tracestore as ts
from tests.jobs.rig import (
    Child,
    content,
    gated,
    is_gone,
    litter,
    program,
    stamps,
    wait_until,
    write,
)
from tests.support import shelves


def native(folder):
    """Stays in C code that holds the interpreter and heeds no signal."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    Path(folder, f"{os.getpid()}.waiting").touch()
    ctypes.PyDLL(None).sleep(100)


def waiting(folder):
    return [int(marker.stem) for marker in folder.glob("*.waiting")]


@pytest.mark.parametrize(
    ("number", "workers", "send"),
    [
        (signal.SIGKILL, 1, os.kill),
        (signal.SIGKILL, 2, os.kill),
        (signal.SIGINT, 1, os.kill),
        (signal.SIGINT, 2, os.killpg),  # As Ctrl-C does.
        (signal.SIGTERM, 1, os.kill),
        (signal.SIGTERM, 2, os.kill),
        (signal.SIGTERM, 2, os.killpg),  # As a scheduler does.
    ],
)
def test_a_signal_ends_every_process_and_the_same_command_finishes(
    tmp_path, cli, number, workers, send
):
    data = tmp_path / "data"
    command = ["generate", "tests.jobs.rig:gated", data, "--args", f'["{tmp_path}"]']
    command += ["--num-traces", 18, "--num-traces-per-file", 3, "--workers", workers]
    (tmp_path / "wait").touch()
    with Child(program, *command) as child:
        wait_until(lambda: len(waiting(tmp_path)) == workers)
        send(child.pid, number)
        child.wait()
    if number == signal.SIGKILL:
        wait_until(lambda: all(map(is_gone, waiting(tmp_path))))
    else:
        assert all(map(is_gone, waiting(tmp_path)))
        assert child.status == 128 + number and not list(data.glob("*.tmp"))
        [line] = [line for line in child.output.splitlines() if not line.startswith("generating")]
        assert line.startswith(f"stopped: by {number.name}")
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(data)
    begun, before = ts.OfflineDataset(data, allow_incomplete=True), stamps(data)
    (tmp_path / "wait").unlink()

    assert cli(*command).status == 0
    seed = begun._store.snapshots[0].jobs[0].plan.options["seed"]
    unbroken = ts.OnlineDataset(gated, 18, args=(str(tmp_path),), seed=seed)
    assert content(ts.OfflineDataset(data)) == content(unbroken)
    assert before and before.items() <= stamps(data).items() and litter(data) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_workers_in_native_code_do_not_outlive_their_parent(tmp_path, number):
    options = {"args": (str(tmp_path),), "workers": 2}
    with Child(ts.save_dataset, native, tmp_path / "data", 2, 1, **options) as child:
        wait_until(lambda: len(waiting(tmp_path)) == 2)
        os.kill(child.pid, number)
        child.wait()
    wait_until(lambda: all(map(is_gone, waiting(tmp_path))))
    assert shelves(tmp_path / "data") == []  # Left alone, they would have ended by publishing.


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        (lambda pid: pid, "was killed by SIGKILL (perhaps for lack of memory) in trace"),
        (lambda pid: psutil.Process(pid).ppid(), "TraceStoreError: a worker died"),
    ],
    ids=["model", "worker"],
)
def test_a_killed_process_is_an_error_and_a_rerun_finishes(tmp_path, victim, message):
    def run():
        return ts.save_dataset(gated, tmp_path / "data", 12, 2, args=(str(tmp_path),), workers=2)

    (tmp_path / "wait").touch()
    with Child(run) as child:
        wait_until(lambda: waiting(tmp_path))
        os.kill(victim(waiting(tmp_path)[0]), signal.SIGKILL)
        assert child.wait() == 1 and message in child.output
    (tmp_path / "wait").unlink()
    assert len(run()) == 12


def test_a_sort_killed_at_trace_250_of_400_is_finished_by_the_same_call(raw_path, tmp_path):
    source, path = tmp_path / "source", tmp_path / "sorted"
    write(source, ts.OfflineDataset(raw_path), num_traces_per_file=40)

    def die(done, total):
        if done >= 250:
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"num_traces_per_file": 100, "memory_limit": 65536}
    killed = Child(ts.sort_dataset, source, path, progress=die, **options)
    assert killed.wait() == -signal.SIGKILL and any(entry.is_dir() for entry in path.iterdir())
    with pytest.raises(ts.IncompleteDatasetError, match="2 of 4 shelves"):
        ts.OfflineDataset(path)
    assert len(ts.sort_dataset(source, path, **options)) == 400 and litter(path) == []


class _Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)


def signalled_in_a_finalizer(*line):
    _Finalized()
    time.sleep(5)


def test_a_signal_that_lands_in_a_finalizer_is_not_lost(raw_path, monkeypatch):
    monkeypatch.setattr("tracestore.cli.console.say", signalled_in_a_finalizer)
    child = Child(program, "info", raw_path)
    assert child.wait() == 128 + signal.SIGTERM, child.output
