import getpass
import json
import re
import socket
import subprocess
import sys
from datetime import UTC, datetime

import torch

import tracestore as ts
from tests.support import ROOT, branching, shelves


def halve(batch):
    return {"y": batch["y"] / 2}


def is_positive(trace):
    return trace["y"] > 0


def test_a_history_tells_every_job_and_cut_in_order(tmp_path, cli):
    began = datetime.now(UTC).replace(microsecond=0)
    raw = ts.save_dataset(branching, tmp_path / "raw", 60, seed=3, kwargs={"noise": 0.5})
    part = raw.split([0.9, 0.1])[0].filter(where=is_positive)
    saved = ts.sort_dataset(part, tmp_path / "saved")
    history = ts.map_dataset(halve, saved[:10], tmp_path / "mapped", seed=4).history

    assert [each["kind"] for each in history] == ["generate", "cut", "cut", "sort", "cut", "map"]
    assert history[:3] == part.history and history[:1] == raw.history
    generated, split, cut, _, sliced, mapped = history
    assert generated["model"] == "tests.support.branching(noise=0.5)"
    assert (generated["seed"], generated["num_traces"], mapped["seed"]) == (3, 60, 4)
    assert generated["versions"]["tracestore"] == ts.__version__
    assert torch.__version__.startswith(generated["versions"]["torch"])
    assert began <= datetime.fromisoformat(generated["date"]) <= datetime.now(UTC)
    assert (split["by"], split["of"]) == ("split([0.9, 0.1], seed=0)[0]", 60)
    assert "is_positive" in cut["by"] and cut["num_traces"] == len(part)
    assert sliced["by"] == "[0:10]" and mapped["function"].endswith("halve()")

    assert json.loads(cli("info", tmp_path / "mapped", "--json").out)["history"] == history
    shown = cli("info", tmp_path / "mapped").out
    assert generated["date"][:10] in shown and "halve(), seed 4" in shown and split["by"] in shown
    assert "NaN or inf  none" in shown


def test_a_history_names_no_user_host_or_path(tmp_path):
    def model(table):
        branching()

    raw = ts.save_dataset(model, tmp_path / "raw", 10, seed=0, args=(tmp_path / "table.csv",))
    ts.export_dataset(raw, tmp_path / "runs", format="webdataset")
    imported = ts.import_dataset(tmp_path / "runs", tmp_path / "imported")
    text = json.dumps([*ts.sort_dataset(raw[:5], tmp_path / "saved").history, *imported.history])
    assert imported.history[-1]["kind"] == "import" and "/" not in text
    assert not {getpass.getuser(), socket.gethostname()} & set(re.findall(r"[\w.-]+", text))


def test_merged_histories_have_a_shared_job_once(raw_path, tmp_path):
    raw = ts.OfflineDataset(raw_path)
    later = ts.save_dataset(branching, tmp_path / "later", 10, seed=1)
    history = ts.sort_dataset([later, raw[:5], raw[5:9]], tmp_path / "sorted").history
    assert [each.get("seed", each["kind"]) for each in history] == [0, "cut", "cut", 1, "sort"]


def test_the_commit_is_that_of_the_models_file(tmp_path, monkeypatch, cli):
    def git(*words):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.org"]
        return subprocess.check_output(["git", *identity, *words], text=True).strip()

    def commit(folder):
        monkeypatch.delitem(sys.modules, "committed", raising=False)
        assert cli("generate", "committed.py:model", folder, "--num-traces", 1).status == 0
        return ts.OfflineDataset(folder).history[0]["commit"]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    source = "import tracestore\ndef model(): tracestore.tag('a', 1)\n"
    git("init", "-q")
    git("commit", "--allow-empty", "-qm", "Start")
    (tmp_path / "committed.py").write_text(source)
    assert commit("untracked") is None
    (tmp_path / "committed.py").write_text(source)
    git("add", "committed.py")
    git("commit", "-qm", "Add the model")
    assert commit("clean") == git("rev-parse", "HEAD")
    (tmp_path / "committed.py").write_text(source + "# Edited.\n")
    assert commit("edited") == git("rev-parse", "HEAD") + "-dirty"


def test_the_history_changes_no_shelf_and_survives_resuming_and_repair(raw_path, tmp_path, cli):
    again = ts.save_dataset(branching, tmp_path, 400, 100, seed=0, metadata={"energy": 13})
    history = again.history
    assert history[0]["date"] != ts.OfflineDataset(raw_path).history[0]["date"]
    assert [s.read_bytes() for s in shelves(tmp_path)] == [
        s.read_bytes() for s in shelves(raw_path)
    ]
    for lost in (shelves(tmp_path)[0], tmp_path / "manifest.json", *tmp_path.glob("*.done.json")):
        lost.unlink()
    assert ts.save_dataset(branching, tmp_path, 400, 100, seed=0).history == history
    next(tmp_path.glob("*.plan.json")).unlink()
    assert cli("repair", tmp_path).status == 0
    assert ts.OfflineDataset(tmp_path).history == history


def test_a_dataset_of_the_release_has_an_undated_history_and_can_be_mapped(tmp_path, cli):
    old = ts.OfflineDataset(ROOT / "tests/format/v1/unsorted")
    assert len(old.history) == 3 and {each["date"] for each in old.history} == {None}
    mapped = ts.map_dataset(lambda batch: {}, old, tmp_path)
    assert mapped.history[:-1] == old.history and list(mapped) == list(old)
    assert cli("info", tmp_path).out.count(" undated ") == 3
