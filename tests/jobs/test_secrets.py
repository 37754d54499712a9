"""Datasets and reports get shared, so they hold no password and no absolute path."""

import contextlib
import functools
import shutil
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zstandard
from torch.distributions import Normal

import tracestore as ts
from tests.format import make_work
from tests.support import ROOT

URL = "https://me:hunter2@db.invalid/t"


def everything_in(folder):
    """The bytes of all files, with the records of shelves decompressed."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    data = [path.read_bytes() for path in files]
    for path in (path for path in files if path.suffix == ".sqlite"):
        with contextlib.closing(sqlite3.connect(path)) as shelf:
            [[job]] = shelf.execute("SELECT value FROM unnamed WHERE key = 'job'")
        data.append(zstandard.decompress(job))
    return b"".join(data).decode("latin-1")


class Connection:
    __slots__ = ("password",)

    def __init__(self, password):
        self.password = password

    def __repr__(self):
        return f"Connection(password={self.password})"


def log_in(login):
    if ts.sample("z", Normal(0.0, 1.0)) > 0:
        raise OSError("--password hunter2 was refused")


def model(argument):
    ts.sample("z", Normal(0.0, 1.0))


@pytest.mark.parametrize(
    "holding",
    [
        lambda text: text,
        lambda text: text.encode(),
        lambda text: f'it\'s "{text}"',
        lambda text: Path("/home/me") / text,
        lambda text: {"db": [("user", text)], f"https://me:{text}@db.invalid": 1},
        lambda text: {text: 1},
        lambda text: SimpleNamespace(password=text),
        lambda text: functools.partial(print, text),
        lambda text: [0] * 61 + [text * 20],
        Connection,
    ],
)
def test_text_arguments_are_told_apart_and_never_stored(tmp_path, holding, cli):
    raw = tmp_path / "raw"
    for count in (3, 6):
        ts.save_dataset(model, raw, count, seed=0, args=(holding("hunter2"),))
    with pytest.raises(ts.JobConflictError, match="model is") as refusal:
        ts.save_dataset(model, raw, 9, seed=0, args=(holding("hunter3"),))
    ts.sort_dataset(raw, tmp_path / "sorted")
    text = everything_in(tmp_path) + str(refusal.value) + cli("info", raw, "--json").out
    assert "hunter" not in text and "/home/me" not in text


def test_the_record_of_a_failure_has_no_secret_and_no_folder(tmp_path):
    def failing(table, key):
        if ts.sample("z", Normal(0.0, 1.0)) > 0:
            raise OSError(f"no {table} as me/hunter2 with {key} in '/data/My Runs/x.h5'")

    secrets = {"table": URL, "key": "opensesame"}
    dataset = ts.save_dataset(failing, tmp_path, 9, seed=0, kwargs=secrets, max_failures=99)
    assert dataset.failures[0].error == (
        "OSError: no https://db.invalid/t as me/*** with *** in '.../x.h5'"
    )


@pytest.mark.parametrize(
    "held", ["hunter2", "host=h password=hunter2", Path("hunter2"), np.array(["hunter2"])]
)
def test_a_failure_repeats_no_text_that_the_model_holds(tmp_path, held):
    dataset = ts.save_dataset(
        lambda login=held: log_in(login), tmp_path, 9, seed=0, max_failures=99
    )
    assert dataset.failures[0].error == "OSError: --password *** was refused"


def test_a_failure_repeats_no_text_that_a_lambda_passes(tmp_path):
    dataset = ts.save_dataset(lambda: log_in("hunter2"), tmp_path, 9, seed=0, max_failures=99)
    assert dataset.failures[0].error == "OSError: --password *** was refused"


def test_what_is_made_from_an_older_dataset_drops_its_secret(tmp_path, cli):
    work, made = ROOT / "tests/format/work", tmp_path / "made"
    assert "hunter2" in everything_in(work / "text")
    ts.sort_dataset(work / "text", made / "sorted", allow_incomplete=True)
    ts.sort_dataset(work / "sorted_text", made / "again")
    shown = ""
    for name in ("text", "sorted_text"):
        assert not cli("report", work / name, "--allow-incomplete", "-o", made / name).status
        shown += cli("info", work / name, "--allow-incomplete", "--json").out
    assert "hunter2" not in everything_in(made) + shown and str(ROOT) not in everything_in(made)
    function, options = make_work.job("text", work)
    for path in shutil.copytree(work / "sorted_text", tmp_path / "old"), made / "again":
        with pytest.raises(ts.JobConflictError, match="a sort already holds"):
            ts.save_dataset(function, path, 12, seed=1, **options)
        with pytest.raises(ts.JobConflictError, match="gives other traces"):
            ts.save_dataset(lambda table, noise: model(0), path, 3, seed=2, **options)
        assert len(ts.save_dataset(function, path, 3, seed=2, **options)) == 15


def test_no_job_or_report_stores_where_its_files_were(tmp_path, cli):
    source, made = tmp_path / "source", tmp_path / "made"
    source.mkdir(), made.mkdir()
    np.save(source / "x.npy", np.arange(5.0))
    np.savez(source / "a.npz", x=np.arange(5.0))
    (source / "a.csv").write_text("x\n1\n2\n")
    for name in ("x.npy", "a.npz", "a.csv"):
        dataset = ts.import_dataset(source / name, made / f"from {name}")
    for name, format in {"shards": "webdataset", "a.h5": "hdf5", "a.parquet": "parquet"}.items():
        ts.export_dataset(dataset, made / name, format=format)
        ts.import_dataset(made / name, made / f"again {name}")
    ts.sort_dataset(dataset, made / "sorted", num_files=2)
    next((made / "sorted").glob("*.sqlite")).unlink()
    ts.sort_dataset(made / "sorted", made / "lacking", allow_incomplete=True)
    for name in ("sorted", "lacking", "again shards"):
        assert not cli(
            "report", made / name, "--allow-incomplete", "-o", made / f"{name}.html"
        ).status
    assert tmp_path.name not in everything_in(made)
