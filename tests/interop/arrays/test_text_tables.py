import gzip

import numpy as np
import pandas as pd
import pytest

import tracestore as ts
from tests.support import shelves
from tracestore.interop.arrays import importer
from tracestore.interop.arrays.text import parsing, tables

CLEAN = "a,b,y\n1,2.5,0.1\n-3,4e-2,7\n"


def imported(tmp_path, text, name="t.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ts.import_dataset(tmp_path / name, tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        *((CLEAN.replace(",", separator), {}) for separator in (";", "\t", "|", ", ")),
        (CLEAN.replace(",", "   "), {"name": "t.txt"}),
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
        ("#" + CLEAN, {}),
        (CLEAN.replace("-", "\N{MINUS SIGN}"), {}),
        (CLEAN.replace("\n", ",\n"), {}),
        ("\n" + CLEAN.replace("\n", "\n\n,,\n"), {}),
        (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (("Résultats\n" + CLEAN).encode("cp1252"), {"skip_rows": 1, "encoding": "cp1252"}),
        ('"","a","b","y"\n"1",1,2.5,0.1\n"2",-3,4e-2,7', {}),
    ],
)
def test_tables_as_people_save_them(tmp_path, text, options):
    dataset = imported(tmp_path, text, groups={"theta": ["b", "a"]}, latents="theta", **options)
    stacked = {name: value.tolist() for name, value in dataset.stack(dataset.addresses).items()}
    assert stacked == {"theta": [[2.5, 1], [0.04, -3]], "y": [0.1, 7]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,2\n", "t.csv: line 4 has 2 cells"),
        (CLEAN + "1,2,red\n", "t.csv: line 4 has 'red'"),
        ("run_0,1,2\nrun_1,3,4\n", "add a line of names"),
        ("a,b\n", "no rows"),
        ("a,b\n# 1,2\n", "no rows"),
    ],
)
def test_a_refused_table_leaves_nothing_behind(tmp_path, text, message):
    with pytest.raises(ts.TraceStoreError, match=message):
        imported(tmp_path, text)
    assert not list(tmp_path.glob("out/*.json"))


def test_text_becomes_a_tag_and_the_user_is_told_what_is_left_out(tmp_path, caplog):
    dataset = imported(tmp_path, "Runs of March\nx,note\n1,checked\n2,rerun\nTotal,3\n")
    assert [(trace["x"], trace["note"]) for trace in dataset] == [(1, "checked"), (2, "rerun")]
    assert all(word in caplog.text for word in ("Runs of March", "Total", "tags: 'note'"))


def test_a_column_that_is_not_selected_may_hold_anything(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_PIECE_BYTES", 8)
    dataset = imported(tmp_path, CLEAN + "5,6,red\n", select="a")
    assert dataset.stack("a")["a"].tolist() == [1, -3, 5]


def test_a_grown_table_adds_only_the_rows_before_its_footer(tmp_path):
    rows = [f"{n / 7};ok\n".replace(".", ",") for n in range(60)]
    for count in (40, 60):
        dataset = imported(tmp_path, f"Runs\nx;note\n{''.join(rows[:count])}# {count} runs\nEnd\n")
        assert dataset.stack("x")["x"].tolist() == [n / 7 for n in range(count)]


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz", ".zst"])
def test_tables_from_pandas_come_back_exactly(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(importer, "_PIECE_ROWS", 7)
    x = np.random.default_rng(0).normal(size=30)
    x[3] = np.nan
    path = tmp_path / f"t.csv{suffix}"
    pd.DataFrame({"x": x, "kept": x > 0, "note": 'a, "b"\nc'}).to_csv(path)
    dataset = ts.import_dataset(path, tmp_path / "out", tags="note")
    np.testing.assert_array_equal(dataset.stack("x")["x"], x)
    np.testing.assert_array_equal(dataset.stack("kept")["kept"], x > 0)
    assert dataset[29]["note"] == 'a, "b"\nc'
    if suffix:
        path.write_bytes(path.read_bytes()[:-9])
        with pytest.raises(ts.CorruptDatasetError, match=path.name):
            ts.import_dataset(path, tmp_path / "cut", tags="note")


@pytest.mark.parametrize(
    ("theta", "x", "y"),
    [
        ("123", "1_3", "123"),
        ("123", "12_", "_23"),
        ("123", "1_3", "1_3"),
        ("1_3", "1__", "12_"),
        ("123", "1_23__", "123"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*NaN")
def test_a_failed_run_keeps_its_place_among_paired_files(tmp_path, theta, x, y):
    texts = {"theta": theta, "x": x, "y": y}
    if "123" not in texts.values():
        texts["z"] = "123"
    for name, rows in texts.items():
        lines = [f"{name},{name}2", *(f"{n},{n}".replace("_", "") for n in rows)]
        (tmp_path / f"{name}.csv").write_text("\n".join(lines) + "\n")
    dataset = ts.import_dataset(tmp_path / "*.csv", tmp_path / "out")
    for name, rows in texts.items():
        kept = rows if len(rows) == 3 else rows.replace("_", "")
        expected = [np.nan if n == "_" else int(n) for n in kept]
        np.testing.assert_array_equal(dataset.stack(name)[name], expected)


@pytest.mark.filterwarnings("ignore:.*NaN")
def test_an_empty_column_that_gains_text_does_not_double_the_rows(tmp_path):
    text = "x,note\n" + "".join(f"{n / 7},\n" for n in range(30))
    imported(tmp_path, text)
    with pytest.raises(ts.JobConflictError, match="'note' holds text"):
        imported(tmp_path, text + "9.5,odd\n")


def test_a_matrix_with_a_separator_after_each_row(tmp_path):
    assert imported(tmp_path, "1,2,\n3,4,\n", header=False).stack("t")["t"].tolist() == [
        [1, 2],
        [3, 4],
    ]


def test_tables_from_numpy(tmp_path, cli):
    theta, x = np.arange(6.0).reshape(3, 2) / 7, np.arange(3.0)
    np.savetxt(tmp_path / "theta.txt", theta, header="a b")
    np.savetxt(tmp_path / "x.txt", x)
    cli("import", tmp_path / "*.txt", tmp_path / "out", "--no-header", "--latent", "theta")
    stacked = ts.OfflineDataset(tmp_path / "out").stack(["theta", "x"])
    assert stacked["theta"].tolist() == theta.tolist() and stacked["x"].tolist() == x.tolist()
    named = ts.import_dataset(tmp_path / "theta.txt", tmp_path / "named")
    assert named.stack("b")["b"].tolist() == theta[:, 1].tolist()


@pytest.mark.parametrize("header", [True, False])
def test_an_interrupted_table_keeps_its_finished_parts(tmp_path, monkeypatch, header):
    monkeypatch.setattr(importer, "_PIECE_ROWS", 7)
    monkeypatch.setattr(importer, "_PART_ROWS", 20)
    monkeypatch.setattr(parsing, "_BLOCK_ROWS", 8)
    rows = (f'{n},"#{n}\n"' if header else f"{n}" for n in range(50))
    text = "Title\n" + "t,note\n" * header + "".join(row + "\n" * len(row) for row in rows)
    options = {"skip_rows": 1, "header": header, "tags": ["note"] * header}
    packed = gzip.compress(text.encode())

    def stop(done, total):
        if done > 25:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        imported(tmp_path, packed, "t.csv.gz", progress=stop, **options)
    [first] = shelves(tmp_path / "out")
    written = first.stat().st_mtime_ns
    dataset = imported(tmp_path, packed, "t.csv.gz", **options)
    assert dataset.stack("t")["t"].tolist() == list(range(50))
    assert len(shelves(tmp_path / "out")) == 3 and first.stat().st_mtime_ns == written


def test_matrices_with_numbered_columns_are_not_taken_for_more_of_the_same(tmp_path):
    for n, name in enumerate(["theta", "x", "x2"]):
        pd.DataFrame(np.eye(2) + n).to_csv(tmp_path / f"{name}.csv")
    with pytest.raises(ValueError, match="only number their columns"):
        ts.import_dataset(tmp_path, tmp_path / "out")
    assert len(ts.import_dataset(tmp_path / "x*.csv", tmp_path / "out")) == 4
