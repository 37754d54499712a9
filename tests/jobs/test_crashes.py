"""Models that crash, hang, leak, wander off or record nothing."""

import atexit
import ctypes
import faulthandler
import gzip
import mmap
import os
import random
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.distributions import Categorical, Normal

import tracestore as ts
from tests.jobs.rig import Child, content, files, is_gone, program, quick, succeed, wait_until
from tracestore.jobs import simulation
from tracestore.jobs.executors import forking
from tracestore.trace import limits

WAYS = {
    "was killed by SIGSEGV": lambda: (faulthandler.disable(), ctypes.string_at(0)),
    "was killed by SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exited with status 0": lambda: os._exit(0),
    r"called sys.exit\(2\)": lambda: sys.exit(2),
    "raised ZeroDivisionError": lambda: 1 / 0,
}
LEAKED, LOG = [], None


def failing(way="exited with status 0"):
    if ts.sample("x", Normal(0.0, 1.0)) > 1:
        WAYS[way]()


def values(dataset):
    return [float(trace["x"]) for trace in dataset]


def runs_of(dataset):
    return [(failure.trace, failure.attempt) for failure in dataset.failures]


@pytest.mark.parametrize("way", list(WAYS)[:-1])
def test_a_crash_is_a_failed_run_like_an_exception(tmp_path, way):
    def save(name, way, **options):
        return ts.save_dataset(failing, tmp_path / name, 30, 15, args=(way,), seed=0, **options)

    expected = save("raised", "raised ZeroDivisionError", max_failures=30)
    with pytest.raises(ts.SimulatorError, match=rf"{way}.* in trace (\d+); to repeat.*\[\1\]"):
        save("crashed", way, workers=2)
    dataset = save("crashed", way, workers=2, max_failures=30)
    assert values(dataset) == values(expected) and runs_of(dataset) == runs_of(expected) != []


def test_a_crash_on_threads_or_under_the_command_is_drawn_again(tmp_path, cli):
    with ThreadPoolExecutor(2) as threads:
        ts.save_dataset(failing, tmp_path / "a", 30, 15, seed=0, executor=threads, max_failures=30)
    command = ["generate", f"{__name__}:failing", tmp_path / "b", "--seed", 0]
    command += ["--num-traces", 30, "--num-traces-per-file", 15]
    stopped = cli(*command)
    assert stopped.status == 1 and "exited with status 0 in trace" in stopped.err
    assert cli(*command, "--max-failures", 30).status == 0
    assert files(tmp_path / "a") == files(tmp_path / "b")


def test_a_command_whose_model_exits_on_import_fails(tmp_path):
    (tmp_path / "stops.py").write_text("import os\nos._exit(0)")
    child = Child(program, "generate", f"{tmp_path}/stops.py:model", tmp_path, "--num-traces", 1)
    assert child.wait() == 1 and "exited with status 0 before the job was done" in child.output


def test_a_model_that_starts_threads_on_import_is_not_forked(tmp_path):
    (tmp_path / "threaded.py").write_text(
        "import concurrent.futures, tracestore\n"
        "pool = concurrent.futures.ThreadPoolExecutor(1)\n"
        "pool.submit(int).result()\n"
        "def model(): tracestore.tag('n', pool.submit(int).result(timeout=5))"
    )
    model = f"{tmp_path}/threaded.py:model"
    child = Child(program, "generate", model, tmp_path / "data", "--num-traces", 2)
    assert child.wait() == 0, child.output


def test_an_open_gpu_driver_rules_out_forking(tmp_path, monkeypatch):
    monkeypatch.setattr(forking, "_DRIVERS", (str(tmp_path / "nvidia"),))
    assert forking.can_fork()
    with open(tmp_path / "nvidiactl", "w"):
        assert not forking.can_fork()


def test_a_timeout_stops_native_code_and_what_it_started(tmp_path):
    def hanging():
        if ts.sample("x", Normal(0.0, 1.0)) > 1:
            (tmp_path / f"{subprocess.Popen(['sleep', '100']).pid}.pid").touch()
            ctypes.PyDLL(None).sleep(100)

    with pytest.raises(ts.SimulatorError, match="past the timeout of 1 s in trace"):
        ts.save_dataset(hanging, tmp_path / "data", 12, seed=0, timeout=1)
    dataset = ts.save_dataset(hanging, tmp_path / "data", 12, seed=0, timeout=1, max_failures=9)
    assert len(dataset) == 12 and max(values(dataset)) <= 1 and dataset.failures
    started = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert started
    wait_until(lambda: all(map(is_gone, started)))


def grammar():
    if ts.sample("rule", Categorical(torch.tensor([0.9, 0.04, 0.03, 0.03]))):
        grammar(), grammar(), grammar()


def test_runs_that_inflation_makes_endless(tmp_path):
    options = {"seed": 0, "prior_inflation": True}
    with pytest.raises(ts.SimulatorError, match="RecursionError.*prior inflation.*max_length"):
        ts.save_dataset(grammar, tmp_path, 10, **options)
    with pytest.raises(ts.SimulatorError, match="more than max_length=9 choices.*inflation"):
        ts.save_dataset(grammar, tmp_path, 10, max_length=9, **options)
    dataset = ts.save_dataset(grammar, tmp_path, 10, max_length=9, max_failures=200, **options)
    assert max(len(trace.variables) for trace in dataset) <= 9 and dataset.failures


@pytest.mark.parametrize("name", ["timeout", "max_length"])
def test_limits_must_be_positive_numbers(tmp_path, name):
    for value, error in ((0, ValueError), ("1", TypeError)):
        with pytest.raises(error, match=name):
            ts.save_dataset(quick, tmp_path, 1, **{name: value})


def leaking():
    # New pages, since the heap of a long test run has freed ones that the process already holds.
    LEAKED.append(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE))
    LEAKED[-1].write(b"x" * (1 << 20))
    ts.tag("leaked", len(LEAKED))


def test_a_leaking_process_is_replaced_within_a_shelf(tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "_LEAK_BYTES", 16 << 20)
    dataset = ts.save_dataset(leaking, tmp_path, 400, 200, workers=2)
    assert len(dataset) == 400 and 16 <= max(trace["leaked"] for trace in dataset) < 100


def test_shelves_do_not_depend_on_where_pieces_end(tmp_path, monkeypatch):
    ts.save_dataset(quick, tmp_path / "whole", 40, seed=0)
    monkeypatch.setattr(simulation, "_PIECE_BYTES", 2000)
    ts.save_dataset(quick, tmp_path / "pieces", 40, seed=0, workers=2)
    assert files(tmp_path / "whole") == files(tmp_path / "pieces")


def test_a_warning_from_workers_arrives_once(tmp_path):
    def model():
        quick()
        warnings.warn("the grid is coarse", RuntimeWarning, stacklevel=1)

    with pytest.warns(RuntimeWarning) as seen:
        ts.save_dataset(model, tmp_path, 20, 5, workers=2)
    assert [str(each.message) for each in seen].count("the grid is coarse") == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_a_model_may_change_the_working_directory(tmp_path, monkeypatch, workers):
    def model():
        if not moved:
            moved.append(os.chdir("scratch"))
        ts.tag("text", Path("input").read_text())

    moved = []
    (tmp_path / "scratch").mkdir()
    (tmp_path / "scratch" / "input").write_text("here")
    monkeypatch.chdir(tmp_path)
    dataset = ts.save_dataset(model, "data", 8, 2, workers=workers)
    assert [trace["text"] for trace in dataset] == ["here"] * 8 and Path.cwd() == tmp_path


def test_a_model_that_records_nothing_stops_early(tmp_path):
    with pytest.raises(ts.SimulatorError, match="recorded nothing.*tracestore.observe"):
        ts.save_dataset(lambda: {"x": random.random()}, tmp_path, 10**8, seed=0)
    assert not list(tmp_path.glob("*.sqlite"))


def test_traces_may_be_empty_most_of_the_time(tmp_path):
    dataset = ts.save_dataset(lambda: random.random() < 0.02 and quick(), tmp_path, 200, 2, seed=0)
    assert 0 < sum(bool(variables) for _, variables in content(dataset)) < 20


def test_inflation_has_a_limit_on_choices_by_default(tmp_path, monkeypatch):
    def loop():
        waiting = 1
        while waiting:
            waiting += 2 if ts.sample("rule", Categorical(torch.tensor([0.98, 0.01, 0.01]))) else -1

    monkeypatch.setattr(limits, "VARIABLES", 200)
    with pytest.raises(ts.SimulatorError, match="more than 200 choices.*prior inflation"):
        ts.save_dataset(loop, tmp_path, 10, seed=0, prior_inflation=True)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_model_may_change_the_directory_on_import(tmp_path, monkeypatch, workers):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "input").write_text("here")
    (tmp_path / "code" / "moving.py").write_text(
        "import os, pathlib, tracestore\n"
        "os.chdir('code')\n"
        "def model(): tracestore.tag('text', pathlib.Path('input').read_text())"
    )
    monkeypatch.chdir(tmp_path)
    options = ["--num-traces", 4, "--num-traces-per-file", 2, "--workers", workers]
    succeed(Child(program, "generate", "code/moving.py:model", "data", *options))
    assert [trace["text"] for trace in ts.OfflineDataset("data")] == ["here"] * 4


def log():
    return LOG


@pytest.mark.parametrize("options", [{"workers": 2}, {"timeout": 60}])
def test_a_child_finishes_the_files_of_its_model(tmp_path, options):
    def model():
        if not own:
            own.append(gzip.open(tmp_path / f"{os.getpid()}.gz", "wt"))  # noqa: SIM115
            atexit.register((tmp_path / f"{os.getpid()}.ended").touch)
        for file in (log(), *own):
            file.write("run\n")
        quick()

    global LOG
    own = []
    with open(tmp_path / "log", "w") as LOG:
        LOG.write("head\n")
        ts.save_dataset(model, tmp_path / "data", 8, 2, **options)
    assert (tmp_path / "log").read_text() == "head\n" + "run\n" * 8
    packed = list(tmp_path.glob("*.gz"))
    assert b"".join(gzip.decompress(path.read_bytes()) for path in packed) == b"run\n" * 8
    assert len(list(tmp_path.glob("*.ended"))) == len(packed)


def test_the_command_ends_like_a_program(tmp_path, monkeypatch):
    """The C code writes its buffer at exit, as Fortran's runtime does."""
    monkeypatch.chdir(tmp_path)
    Path("native.c").write_text(
        "#include <stdio.h>\nstatic int runs;\nvoid run(void) { runs++; }\n"
        "__attribute__((destructor)) static void end(void) "
        '{ fprintf(fopen("native.log", "a"), "%d runs", runs); }'
    )
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "native.so", "native.c"], check=True)
    Path("logged.py").write_text(
        "import atexit, ctypes, pathlib, tracestore\n"
        "native, log = ctypes.CDLL('./native.so'), open('log', 'w')\n"
        "log.write('head ')\n"
        "atexit.register(pathlib.Path('ended').touch, exist_ok=False)\n"
        "def model(): native.run(), log.write('.'), tracestore.tag('n', 1)"
    )
    child = Child(program, "generate", "logged.py:model", "data", "--num-traces", 3)
    assert child.wait() == 0 and "Error" not in child.output
    assert Path("log").read_text() == "head ..." and Path("ended").exists()
    assert Path("native.log").read_text() == "3 runs"
