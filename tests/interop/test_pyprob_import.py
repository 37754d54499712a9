import collections
import fractions
import importlib.util
import multiprocessing
import os
import pickle
import shelve
import shutil
import signal
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing

import numpy as np
import pyprob
import pytest
import torch

import tracestore as ts
from tests.interop.pyprob_models import (
    TAGS,
    Branching,
    Tagging,
    Zoo,
    assert_same_trace,
    assert_same_value,
    read_files,
    sort_files,
    write_files,
)
from tests.support import ROOT, by_id, python, shelves
from tracestore.interop.pyprob import importer
from tracestore.interop.pyprob.pickles import PickleLoader, plain


def files(folder):
    return sorted(folder.glob("pyprob_traces_*"))


def execute(file, statement, *values):
    with closing(sqlite3.connect(file)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def store(file, key, pickled):
    record = zlib.compress(pickle.dumps(pickled))
    execute(file, "UPDATE unnamed SET value = ? WHERE key = ?", record, key)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """24 pruned traces in 3 files, and the same sorted into files of 10, 10 and 4."""
    folder = tmp_path_factory.mktemp("pyprob")
    write_files(Branching(), folder / "raw", 24, 8)
    sort_files(folder / "raw", folder / "sorted", 10)
    return folder


@pytest.fixture
def raw(originals, tmp_path):
    return shutil.copytree(originals / "raw", tmp_path / "raw [1] ?#%")


@pytest.fixture
def in_order(originals, tmp_path):
    return shutil.copytree(originals / "sorted", tmp_path / "sorted")


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("dictionary", [True, False])
def test_everything_equals_what_pyprob_reads(tmp_path, prune, dictionary):
    model = Branching(address_dict_file_name=str(tmp_path / "ids") if dictionary else None)
    raw = write_files(model, tmp_path / "raw", 8, 4, prune=prune, inflate=True)
    for source in (raw, sort_files(raw, tmp_path / "sorted", 5)):
        dataset = ts.import_dataset(source, source.with_suffix(".new"))
        for ours, theirs in zip(dataset, read_files(source), strict=True):
            assert_same_trace(ours, theirs)
            assert ours["pyprob_log_weight"] == theirs.log_importance_weight
            likelihood = theirs.named_variables["y"].log_importance_weight
            expected = theirs.log_importance_weight - likelihood
            assert ours.log_importance_weight == pytest.approx(expected)
            kinds = [ours.variable(name).kind for name in ("k", "total", "y")]
            assert kinds == ["controlled", "tag", "observed"]
            assert ours.variables[0].address.startswith("__A1__") == dictionary
            if not prune:
                assert ours.result == theirs.result
                for mine, other in zip(ours.variables, theirs.variables):
                    assert (mine.address, mine.name) == (other.address, other.name)
                    assert other.tagged or mine.log_prob == other.log_prob


@pytest.mark.parametrize("prune", [True, False])
def test_files_and_live_models_give_the_same_traces(tmp_path, prune):
    source = write_files(Zoo(), tmp_path / "raw", 1, 1, prune=prune)
    [ours], [theirs] = ts.import_dataset(source, tmp_path / "new"), read_files(source)
    assert_same_trace(ours, theirs)
    for name, value in TAGS.items():
        assert_same_value(ours[name], value)
    pyprob.seed(1)
    live = ts.record(Zoo(), prune=prune)
    assert ours.structure_hash == live.structure_hash
    assert ours.variables_controlled == live.variables_controlled
    if not prune:
        assert tuple(v for v in ours.variables if v.name != "pyprob_log_weight") == live.variables


def test_names_survive_a_sort_that_cloned_the_variables(originals, tmp_path):
    source = sort_files(originals / "raw", tmp_path / "moved", 25, device="cpu")
    for ours, theirs in zip(
        ts.import_dataset(source, tmp_path / "new"), read_files(source), strict=True
    ):
        assert ours.variables[0].name == "k"
        assert_same_trace(ours, theirs)


def test_the_command_needs_no_pyprob_and_leaves_the_source_alone(raw, tmp_path):
    before = {path: path.read_bytes() for path in raw.iterdir()}
    script = (
        "import sys; sys.modules['pyprob'] = None\n"
        "from tracestore.cli.main import run\n"
        "import tracestore as ts\n"
        "assert run(['import', *sys.argv[1:3]]) == 0\n"
        "[trace] = ts.OfflineDataset(sys.argv[3])\n"
        "print(*{type(variable.distribution).__name__ for variable in trace.variables})"
    )
    ts.save_dataset(Zoo(), tmp_path / "zoo", 1)
    done = python("-c", script, raw, tmp_path / "new", tmp_path / "zoo")
    assert {"Mixture", "ScaledBeta", "TruncatedNormal"} < set(done.stdout.split())
    assert len(ts.OfflineDataset(tmp_path / "new")) == 24
    assert {path: path.read_bytes() for path in raw.iterdir()} == before


def test_a_pyprob_folder_is_recognized(raw, tmp_path):
    assert importer.recognizes(raw)
    assert not any(map(importer.recognizes, (tmp_path, tmp_path / "absent", files(raw)[0])))
    with pytest.raises(ts.DatasetNotFoundError, match="pyprob dataset.*tracestore import"):
        ts.OfflineDataset(raw)
    with pytest.raises(ts.DatasetNotFoundError, match="no pyprob_traces_"):
        importer.PyprobImporter(tmp_path)


def test_workers_parts_and_a_moved_source_give_the_same_traces(raw, tmp_path, monkeypatch):
    whole = list(ts.import_dataset(raw, tmp_path / "a"))
    assert len({trace.id for trace in whole}) == 24
    moved = raw.rename(tmp_path / "moved")
    assert list(ts.import_dataset(moved, tmp_path / "a")) == whole
    monkeypatch.setattr(importer, "_PART_TRACES", 5)
    assert list(ts.import_dataset(moved, tmp_path / "b", workers=2)) == whole
    assert len(shelves(tmp_path / "b")) == 6


def test_a_tag_is_dropped_only_on_request_and_the_import_continues(tmp_path, cli):
    model = Tagging(1, 2, 3, fractions.Fraction(1, 3))
    source = write_files(model, tmp_path / "raw", 4, 2)
    for file in files(source):  # So that the file with the fraction comes last.
        with closing(pyprob.util.open_shelf(str(file), "r")) as shelf:
            first = shelf["0"]["extra"]
        file.rename(source / f"pyprob_traces_2_{first}")
    with pytest.raises(ts.UnstorableError, match="trace 1 .*'extra': a Fraction.*--drop-tag extra"):
        ts.import_dataset(source, tmp_path / "new")
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path / "new")
    [done] = shelves(tmp_path / "new")
    written = done.stat().st_mtime_ns
    assert cli("import", source, tmp_path / "new", "--drop-tag", "extra").status == 0
    dataset = ts.OfflineDataset(tmp_path / "new")
    assert [trace["extra"] for trace in dataset if "extra" in trace] == [1, 2, 3]
    assert (len(dataset), done.stat().st_mtime_ns) == (4, written)
    with pytest.raises(TypeError, match="drop_tags takes names"):
        ts.import_dataset(source, tmp_path / "new", drop_tags=[1])


class Touches:
    """Creates a folder when pickle loads it."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_pickle_is_run_or_imported(raw, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    source = write_files(Tagging(Touches(marker)), tmp_path / "tagged", 1, 1)
    assert "extra" not in ts.import_dataset(source, tmp_path / "a", drop_tags=["extra"])[0]
    (tmp_path / "eager.py").write_text(f"import os\nos.mkdir({str(marker)!r})\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Storage:
        def __reduce__(self):
            return torch.storage._load_from_bytes, (pickle.dumps(Touches(marker), 2),)

    for pickled in (b"ceager\nthing\n)R.", pickle.dumps(Touches(marker)), pickle.dumps(Storage())):
        store(files(raw)[0], b"3", pickled)
        with pytest.raises(ts.CorruptDatasetError, match="trace 3 of"):
            ts.import_dataset(raw, tmp_path / "b")
    assert not marker.exists()


@pytest.mark.parametrize(
    "value",
    [
        collections.deque([1]),
        {1, 2},
        np.array([None]),
        np.array(["text"]),
        np.ma.masked_array([1]),
        [torch.nn.Linear(1, 1)],
        torch.eye(2).to_sparse(),
        torch.zeros(1, dtype=torch.float8_e5m2),
        pyprob.InferenceEngine.IMPORTANCE_SAMPLING,
        pyprob.distributions.Normal(0.0, 1.0),
        len,
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_foreign_tag_is_reported_by_name(tmp_path, value):
    source = write_files(Tagging(value), tmp_path / "raw", 1, 1)
    with pytest.raises(ts.UnstorableError, match="the tag 'extra'.*--drop-tag extra"):
        ts.import_dataset(source, tmp_path / "new")


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_values_load_under_each_pickle_protocol(protocol):
    more = [torch.ones(1).expand(2, 3), torch.arange(4)[2], np.arange(3), collections.Counter("aa")]
    for value in [*TAGS.values(), *more]:
        assert_same_value(plain(PickleLoader().loads(pickle.dumps(value, protocol))), value)


def test_a_tensor_that_reaches_past_its_storage_is_refused():
    class Overlong:
        def __reduce__(self):
            rebuild, (storage, *_) = torch.zeros(2).__reduce_ex__(4)
            return rebuild, (storage, 1, (2,), (1,), False, {})

    with pytest.raises(ValueError, match="buffer"):
        PickleLoader().loads(pickle.dumps(Overlong()))


def flip_a_bit(file):
    [(record,)] = execute(file, "SELECT value FROM unnamed WHERE key = ?", b"4")
    flipped = record[:99] + bytes([record[99] ^ 1]) + record[100:]
    execute(file, "UPDATE unnamed SET value = ? WHERE key = ?", flipped, b"4")


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (flip_a_bit, "trace 4 of"),
        (lambda file: execute(file, "DELETE FROM unnamed WHERE key = ?", b"4"), "trace 4 of"),
        (lambda file: execute(file, "DELETE FROM unnamed"), "stopped while writing"),
        (lambda file: execute(file, "DROP TABLE unnamed"), "lacks pyprob's table"),
        (lambda file: store(file, b"__length", pickle.dumps(10**12)), "lacks some"),
        (lambda file: os.truncate(file, file.stat().st_size // 2), "damaged"),
        (lambda file: os.truncate(file, 0), "neither an SQLite nor a gdbm"),
    ],
)
def test_a_damaged_file_is_named(raw, tmp_path, harm, message):
    harm(files(raw)[1])
    with pytest.raises(ts.TraceStoreError, match=message) as caught:
        ts.import_dataset(raw, tmp_path / "new")
    assert files(raw)[1].name in str(caught.value)
    with pytest.raises((ts.IncompleteDatasetError, ts.DatasetNotFoundError)):
        ts.OfflineDataset(tmp_path / "new")


def test_a_path_that_sqlite_cannot_open_is_not_damage(raw, tmp_path):
    deep = shutil.copytree(raw, tmp_path.joinpath(*["long" * 50] * 3))
    with pytest.raises(OSError, match="can't read .*unable to open"):
        ts.import_dataset(deep, tmp_path / "out")


def test_a_missing_unsorted_file_is_noticed_by_the_hashes(raw, tmp_path):
    files(raw)[0].unlink()
    with pytest.raises(ts.IncompleteDatasetError, match="holds 16 traces, but held 24"):
        importer.PyprobImporter(raw)
    (raw / "pyprob_hashes").unlink()
    assert len(ts.import_dataset(raw, tmp_path / "new")) == 16


def test_a_partly_sorted_source_is_reported(originals, raw, in_order, tmp_path, caplog):
    first, second, last = files(in_order)
    shutil.copy(last, second)
    with pytest.raises(ts.IncompleteDatasetError, match="sorted_10_1 holds 4 traces, not 10"):
        importer.PyprobImporter(in_order)
    second.unlink()
    with pytest.raises(ts.IncompleteDatasetError, match="sorted_10_1 is missing"):
        importer.PyprobImporter(in_order)
    last.unlink()
    importer.PyprobImporter(in_order)
    assert "Check that 10 traces are all" in caplog.text
    shutil.copy(first, raw)
    with pytest.raises(ts.IncompleteDatasetError, match="hold 10 traces and the others 24"):
        importer.PyprobImporter(raw)
    sort_files(originals / "raw", tmp_path / "early", 2, end_file_index=3)
    with pytest.raises(ts.IncompleteDatasetError, match="sorted_2_03 is missing"):
        importer.PyprobImporter(tmp_path / "early")
    shutil.copy(first, tmp_path / "early")
    with pytest.raises(ts.CorruptDatasetError, match="more than one sort"):
        importer.PyprobImporter(tmp_path / "early")


def test_a_sort_that_was_stopped_within_a_file_is_reported(in_order, tmp_path):
    execute(files(in_order)[-1], "DELETE FROM unnamed WHERE key = ?", b"__length")
    with pytest.raises(ts.IncompleteDatasetError, match="partly sorted.*import the unsorted"):
        ts.import_dataset(in_order, tmp_path / "new")


def test_a_source_that_gained_files_adds_only_those(raw, tmp_path, caplog):
    late = files(raw)[1].rename(tmp_path / files(raw)[1].name)
    (raw / "pyprob_hashes").unlink()
    before = list(ts.import_dataset(raw, tmp_path / "new"))
    late.rename(raw / late.name)
    for _ in range(2):
        after = list(ts.import_dataset(raw, tmp_path / "new"))
        assert (after[:16], len(after)) == (before, 24)
    assert by_id(after) == by_id(ts.import_dataset(raw, tmp_path / "whole"))
    assert "already holds 16 of these traces; importing the others" in caplog.text


def test_a_file_that_grew_is_not_imported_twice(raw, tmp_path):
    (raw / "pyprob_hashes").unlink()
    store(files(raw)[0], b"__length", pickle.dumps(5))
    ts.import_dataset(raw, tmp_path / "new")
    store(files(raw)[0], b"__length", pickle.dumps(8))
    with pytest.raises(ts.JobConflictError, match=f"already holds.*{files(raw)[0].name}"):
        ts.import_dataset(raw, tmp_path / "new")
    assert len(ts.OfflineDataset(tmp_path / "new")) == 21


@pytest.mark.parametrize("remedy", ["restore", "remove", "accept and restore"])
def test_a_rerun_after_damage_gives_each_trace_once(raw, tmp_path, cli, caplog, remedy):
    new, harmed, whole = tmp_path / "new", files(raw)[1], ts.import_dataset(raw, tmp_path / "whole")
    sound = harmed.read_bytes()
    flip_a_bit(harmed)
    assert cli("import", raw, new).status == 1
    [job] = (plan.name.partition(".")[0] for plan in new.glob("*.plan.json"))
    if remedy == "accept and restore":
        assert cli("repair", new, "--accept", job).status == 0
    if remedy == "remove":
        harmed.unlink()
        (raw / "pyprob_hashes").unlink()
    else:
        harmed.write_bytes(sound)
    assert cli("import", raw, new).status == 0
    if remedy == "remove":
        caplog.clear()
        assert cli("import", raw, new).status == 0
        assert f"--abandon {job}" in caplog.text
        assert cli("repair", new, "--abandon", job).status == 0
    found, expected = list(ts.OfflineDataset(new)), list(whole)
    assert found == (expected[:8] + expected[16:] if remedy == "remove" else expected)


def test_an_import_that_was_killed_is_finished_by_a_rerun(raw, tmp_path):
    def die_halfway(done, total):
        if done >= 16:
            os.kill(os.getpid(), signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(
        target=lambda: ts.import_dataset(raw, tmp_path / "new", progress=die_halfway)
    )
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and len(shelves(tmp_path / "new")) == 1
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path / "new")
    whole = list(ts.import_dataset(raw, tmp_path / "whole"))
    assert list(ts.import_dataset(raw, tmp_path / "new")) == whole
    assert not list((tmp_path / "new").glob("*.tmp"))


def test_a_file_or_two_folders_get_advice(raw, in_order, tmp_path):
    with pytest.raises(ValueError, match="name its folder"):
        ts.import_dataset(files(in_order)[0], tmp_path / "new")
    with pytest.raises(ValueError, match="one by one"):
        ts.import_dataset([in_order, raw], tmp_path / "new")


def test_a_folder_sorted_in_place_gives_each_trace_once(raw, in_order, tmp_path):
    shutil.copytree(in_order, raw, dirs_exist_ok=True)
    assert list(ts.import_dataset(raw, tmp_path / "a")) == list(
        ts.import_dataset(in_order, tmp_path / "b")
    )


@pytest.fixture
def gdbm(monkeypatch):
    """dbm.gnu: this Python's own, or else on Debian's build of the extension."""
    if importlib.util.find_spec("_gdbm") is None:
        folder = ROOT / "build" / "gdbm"
        if not any(folder.glob("_gdbm.*")):
            subprocess.run([ROOT / "tools" / "fetch_gdbm.sh", folder], check=True)
        monkeypatch.syspath_prepend(folder)
    return importlib.import_module("dbm.gnu")


def test_old_gdbm_shelves(gdbm, tmp_path, monkeypatch):
    source = tmp_path / "old"
    source.mkdir()
    file = source / "pyprob_traces_3_a"
    mode = pyprob.TraceMode.PRIOR_FOR_INFERENCE_NETWORK
    traces = [Branching().sample(mode) for _ in range(3)]
    with shelve.Shelf(gdbm.open(str(file), "c"), protocol=3) as shelf:
        for index, trace in enumerate(traces):
            for variable in trace.variables:
                variable.replace = False
            shelf[str(index)] = trace
        shelf["__length"] = 3
    for ours, theirs in zip(ts.import_dataset(source, tmp_path / "new"), traces, strict=True):
        assert_same_trace(ours, theirs)
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(ts.TraceStoreError, match=file.name):
        ts.import_dataset(source, tmp_path / "cut")
    monkeypatch.setitem(sys.modules, "dbm.gnu", None)
    with pytest.raises(ts.TraceStoreError, match="no dbm.gnu; install python3-gdbm"):
        importer.PyprobImporter(source)


def test_a_replaced_choice_of_an_old_trace_is_uncontrolled(tmp_path):
    trace = Tagging(0).sample(pyprob.TraceMode.PRIOR_FOR_INFERENCE_NETWORK)
    rejected = trace.variables[0].clone()
    rejected.value, rejected.replace = torch.tensor(99.0), True
    trace.variables.insert(0, rejected)
    source = write_files(Tagging(0), tmp_path / "raw", 1, 1)
    store(files(source)[0], b"0", pickle.dumps(trace))
    [ours] = ts.import_dataset(source, tmp_path / "new")
    assert (ours.variables[0].kind, ours.variables[0].value) == ("uncontrolled", 99)
    assert_same_trace(ours, trace)
