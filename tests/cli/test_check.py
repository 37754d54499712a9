import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import tracestore as ts
from tests.flaky_server import serving
from tests.jobs.rig import is_gone, wait_until
from tests.support import environment, imaging, shelves
from tracestore.storage.shelf.connections import Connections


@pytest.fixture
def server(sorted_path, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACESTORE_CACHE_DIR", str(tmp_path / "cache"))
    with serving(sorted_path) as server:
        yield server


def in_workers(monkeypatch, action):
    """Makes reading misbehave in a DataLoader's workers, which are forked from this process."""
    read = Connections.query

    def patched(*arguments):
        if torch.utils.data.get_worker_info() is not None:
            action()
        return read(*arguments)

    monkeypatch.setattr(Connections, "query", patched)


def failure(cli, *arguments):
    result = cli("check", *arguments, "--json", "--multiprocessing-context", "fork")
    report = json.loads(result.out)
    assert result.status == 1 and not report["ok"] and result.err.count("\n") == 1
    return report["failure"]


def test_a_sound_dataset_passes_every_stage(cli, raw_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    result = cli("check", raw_path, "--batch-size", 50)
    assert result.status == 0
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    stages = [line.split(",")[0] for line in lines[:3]]
    assert stages == ["raw: 400 traces", "loader: 400 traces", "workers: 400 traces"]
    assert all("a second" in line for line in lines[:3])
    assert {"shape: y float32 [50]", "shape: k int64 [50]", "ok: every stage passed"} <= {*lines}
    assert "isn't sorted" in result.out


def test_a_stream_from_a_url(cli, server):
    result = cli("check", server.url, "--stream", "--batches", 2, "--num-workers", 0, "--json")
    report = json.loads(result.out)
    assert report["ok"] and list(report["stages"]) == ["raw", "loader"]
    assert report["stages"]["loader"]["traces"] == 128


def test_shapes_that_differ_are_all_shown(cli, tmp_path):
    ts.save_dataset(imaging, tmp_path, 20, seed=0)
    report = json.loads(cli("check", tmp_path, "--num-workers", 0, "--json").out)
    shapes = report["stages"]["loader"]["shapes"]
    assert shapes["image"] == "float32 [20, 40, 40]" and shapes["spots"].count("float32") == 4


def test_faults_of_the_files_fail_the_raw_stage(cli, raw_path, tmp_path):
    path = tmp_path / "copy"
    assert "isn't that of a dataset" in failure(cli, path)["cause"]
    shutil.copytree(raw_path, path)
    harmed = shelves(path)[2]
    harmed.write_bytes(bytes(harmed.stat().st_size))
    found = failure(cli, path)
    assert found["stage"] == "raw" and harmed.name in found["problem"]
    assert "tracestore verify" in found["cause"]
    for file in [harmed, path / "manifest.json", *path.glob("*.done.json")]:
        file.unlink()
    assert "--allow-incomplete" in failure(cli, path)["cause"]
    assert cli("check", path, "--allow-incomplete", "--num-workers", 0).status == 0


def test_a_silent_server_is_blamed_without_its_credentials(cli, server):
    server.faults = {"00000.sqlite": ["silent"]}
    result = cli("check", server.url.replace("://", "://alice:hunter2@"), "--timeout", 3)
    assert result.status == 1 and "the raw stage: it was still" in result.out
    assert "likely cause: the store is unreachable" in result.out
    assert "hunter2" not in result.out + result.err


def test_stuck_workers_are_stopped(cli, sorted_path, tmp_path, monkeypatch):
    def hang():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        (tmp_path / str(os.getpid())).touch()
        time.sleep(1000)

    in_workers(monkeypatch, hang)
    found = failure(cli, sorted_path, "--timeout", 5)
    assert found["stage"] == "workers" and "waiting for the first batch" in found["problem"]
    workers = [int(path.name) for path in tmp_path.iterdir()]
    assert workers
    wait_until(lambda: all(map(is_gone, workers)))  # A killed process closes its files first.


@pytest.mark.parametrize(
    "action, cause",
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "memory"),
        (lambda: bytearray(1 << 62), "memory ran out"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_failing_worker_is_explained(cli, sorted_path, monkeypatch, action, cause):
    in_workers(monkeypatch, action)
    found = failure(cli, sorted_path, "--num-workers", 1)
    assert found["stage"] == "workers" and cause in found["cause"]


def test_a_stage_that_dies_is_noticed(cli, sorted_path, monkeypatch):
    monkeypatch.setattr(
        ts.Batch, "__init__", lambda *args, **more: os.kill(os.getpid(), signal.SIGKILL)
    )
    found = failure(cli, sorted_path)
    assert found["stage"] == "loader" and "status -9" in found["problem"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stage_ends_with_the_command(server, number):
    server.faults = {"manifest.json": ["silent"] * 100}
    command = [sys.executable, "-m", "tracestore", "check", server.url]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL) as process:
        while not server.requests and process.poll() is None:
            time.sleep(0.02)
        [stage] = psutil.Process(process.pid).children()
        process.send_signal(number)
    assert process.returncode != 0
    wait_until(lambda: is_gone(stage.pid))
