"""generate, sort and info, and what all commands have in common."""

import fcntl
import json
import os
import pty
import re
import struct
import sys
import termios
from collections import Counter
from contextlib import suppress

import pytest
import termcolor

import tracestore as ts
from tests.jobs.rig import Child, content, files, program
from tests.support import python, shelves
from tracestore.cli import console
from tracestore.cli.main import sort_main

MODELS = """
import sys
import threading

from torch.distributions import Normal

import tracestore as ts
from neighbour_of_models import CENTRE

UNPICKLABLE = threading.Lock()

def model(scale=1.0, *, shift=0.0):
    with UNPICKLABLE:
        ts.observe("y", Normal(ts.sample("x", Normal(CENTRE + shift, scale)), 1.0))

def flaky():
    if ts.sample("x", Normal(0.0, 1.0)) > 0:
        raise RuntimeError("two\\nlines")

def quits():
    sys.exit(0)

class Detector:
    def __call__(self):
        model()
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "neighbour_of_models.py").write_text("CENTRE = 100.0")
    (tmp_path / "broken.py").write_text("def model(:")
    (tmp_path / "empty").mkdir()
    yield
    for name in ("models", "neighbour_of_models", "broken"):
        sys.modules.pop(name, None)


def test_a_model_file_goes_through_generate_sort_and_info(cli):
    job = ["--num-traces", 25, "--num-traces-per-file", 10, "--seed", 3, "--workers", 2]
    job += ["--args", "[0.5]", "--kwargs", '{"shift": 100}', "--metadata", '{"run": "é"}']
    for _ in range(2):
        done = cli("generate", "models.py:model", "raw", *job)
        assert done.status == 0 and done.out.startswith("done: raw has 25 traces in 3 shelves")
    options = {"args": (0.5,), "kwargs": {"shift": 100}, "seed": 3}
    online = ts.OnlineDataset(sys.modules["models"].model, 25, **options)
    assert content(ts.OfflineDataset("raw")) == content(online)
    assert "25 traces in 2 shelves" in cli("sort", "raw", "sorted", "--num-files", 2).out
    assert "models.model(0.5, shift=100), seed 3" in cli("info", "raw").out
    shown = cli("info", "sorted").out
    assert "25, sorted" in shown and '{"run": "é"}' in shown and "100.0%" in shown


@pytest.mark.parametrize("model", ["models:model", "models.py:Detector"])
def test_a_model_may_be_in_a_module_or_be_a_class(cli, model):
    assert cli("generate", model, "raw", "--num-traces", 2, "--no-prune").status == 0
    assert ts.OfflineDataset("raw")[1].variable("y").distribution.scale == 1


def test_a_model_file_may_be_named_like_a_loaded_module(cli, tmp_path):
    (tmp_path / "json.py").write_text("import tracestore\ndef model(): tracestore.tag('a', 1)")
    job = ["--num-traces", 2, "--num-traces-per-file", 1, "--workers", 2]
    assert cli("generate", "json.py:model", "raw", *job).status == 0
    assert sys.modules["json"] is json and len(ts.OfflineDataset("raw")) == 2


def test_a_task_of_an_array_succeeds_and_says_what_is_missing(cli):
    job = ["generate", "models.py:model", "raw", "--num-traces", 8, "--num-traces-per-file", 2]
    job += ["--seed", 0, "--num-tasks", 2, "--task"]
    first = cli(*job, 1)
    assert first.status == 0 and re.match(r"incomplete: .*\(numbers 0, 2\)", first.out)
    assert cli("info", "raw").status == 1
    summary = json.loads(cli("info", "raw", "--json", "--allow-incomplete").out)
    assert (summary["num_traces"], summary["is_complete"], len(summary["missing"])) == (4, False, 1)
    assert cli(*job, 0).out.startswith("done: raw has 8 traces")


def test_skipped_failures_are_shown(cli):
    job = ["--num-traces", 10, "--seed", 0, "--max-failures", 99]
    done = cli("generate", "models.py:flaky", "raw", *job)
    count = len(ts.OfflineDataset("raw").failures)
    assert f"{count} failed runs were drawn again, which changes the prior" in done.out
    assert f"{count} runs raised" in cli("info", "raw").out


def test_info_json_agrees_with_the_traces(cli, raw_path):
    summary = json.loads(cli("info", raw_path, "--json").out)
    traces = list(ts.OfflineDataset(raw_path))
    assert (summary["num_traces"], summary["num_files"], summary["is_sorted"]) == (400, 4, False)
    assert summary["bytes"] == sum(shelf.stat().st_size for shelf in shelves(raw_path))
    assert summary["lengths"]["counts"] == Counter(str(t.length_controlled) for t in traces)
    commonest = Counter(trace.structure_hash for trace in traces).most_common()
    assert [(row["hash"], row["count"]) for row in summary["structures"]] == commonest
    assert ["k", "z", "z#2"] in [row["addresses"] for row in summary["structures"]]
    assert summary["metadata"] == {"energy": 13}


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("frobnicate", 2, "No such command"),
        ("info", 2, "Missing argument"),
        ("info absent", 1, "absent doesn't exist"),
        ("info empty", 1, "is empty"),
        ("info .", 1, "isn't a tracestore dataset"),
        ("info models.py", 1, "is a file"),
        ("sort absent out", 1, "absent doesn't exist"),
        ("sort empty empty", 1, "is a source"),
        ("sort empty out --memory-limit lots", 1, "such as 512MB"),
        ("generate models.py:model out", 2, "--num-traces"),
        ("generate models.py:model out --num-traces 0", 1, "at least 1"),
        ("generate models.py:model out --num-traces 2 --args 3", 2, "JSON list"),
        ("generate models.py:model out --num-traces 2 --args [1,2]", 1, "too many positional"),
        ("generate models.py:model out --num-traces 2 --task 0", 1, "job array needs"),
        ("generate models.py:model models.py/out --num-traces 2", 1, "Not a directory"),
        ("generate models.py out --num-traces 2", 2, "FILE.py:FUNCTION"),
        ("generate absent.py:model out --num-traces 2", 2, "absent.py doesn't exist"),
        ("generate absent:model out --num-traces 2", 1, "No module named 'absent'"),
        ("generate broken.py:model out --num-traces 2", 1, "SyntaxError"),
        ("generate models.py:modle out --num-traces 2", 2, "defines model, flaky"),
        ("generate models.py:CENTRE out --num-traces 2", 1, "must be callable"),
        ("generate models.py:quits out --num-traces 2", 1, "sys.exit(0)"),
        ("generate models.py:quits out --num-traces 200 --workers 2", 1, "sys.exit(0)"),
        ("generate models.py:flaky out --num-traces 50", 1, "RuntimeError: two\\nlines"),
    ],
)
def test_a_failure_is_one_line_and_a_non_zero_exit(cli, command, status, message):
    done = cli(*command.split())
    [line] = done.err.splitlines()
    assert (done.status, done.out) == (status, "")
    assert line.startswith("error: ") and message in line


def test_the_traceback_is_there_on_request(cli, monkeypatch):
    monkeypatch.setenv("TRACESTORE_DEBUG", "1")
    with pytest.raises(ts.SimulatorError) as error:
        cli("generate", "models.py:flaky", "raw", "--num-traces", 50)
    assert isinstance(error.value.__cause__, RuntimeError)


def test_a_log_gets_plain_lines(cli, monkeypatch):
    monkeypatch.setattr(console, "_LOG_SECONDS", 0)
    monkeypatch.setattr("tracestore.jobs.simulation._PIECE_SECONDS", -1)
    done = cli("generate", "models.py:model", "raw", "--num-traces", 20)
    pattern = r"generating: (\d+) of 20 traces, [\d,]+ a second, \d\d:\d\d left"
    counts = [int(re.fullmatch(pattern, line)[1]) for line in done.err.splitlines()]
    assert counts == list(range(1, 21))
    assert "\x1b" not in done.out and "\r" not in done.err


@pytest.mark.parametrize("colour", [True, False])
def test_a_terminal_gets_a_bar_and_colour(raw_path, monkeypatch, colour):
    def on_terminal():
        os.dup2(terminal, 1)
        sys.stdout = sys.stderr = open(terminal, "w")  # noqa: SIM115
        with suppress(AttributeError):  # Recent releases remember the first answer.
            termcolor.can_colorize.cache_clear()
        program("sort", raw_path, "sorted")

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    if colour:
        monkeypatch.delenv("NO_COLOR")
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    child, shown = Child(on_terminal), b""
    os.close(terminal)
    with open(screen, "rb", buffering=0) as reader, suppress(OSError):  # The end of a pty.
        while more := reader.read(4096):
            shown += more
    assert child.wait() == 0
    assert re.search(r"\rsorting: 100%\|.*400/400 \[.*<.* traces/s\]", shown.decode())
    assert (b"\x1b[32mdone:" in shown) == colour


def test_sort_dataset_is_the_same_command(raw_path, sorted_path, monkeypatch):
    arguments = [str(raw_path), "sorted", "--num-traces-per-file", "100"]
    monkeypatch.setattr(sys, "argv", ["sort_dataset", *arguments])
    assert Child(sort_main).wait() == 0
    assert files("sorted") == files(sorted_path)


def test_commands_that_run_no_model_do_not_import_torch(raw_path):
    script = """if True:
        import sys
        from tracestore.cli.main import run
        raw = sys.argv[1]
        for command in (["info", raw], ["verify", raw], ["sort", raw, "sorted"], ["--help"]):
            assert run(command) == 0, command
            assert "torch" not in sys.modules, command
    """
    assert "400 traces" in python("-c", script, raw_path).stdout
