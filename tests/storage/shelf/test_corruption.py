"""Accidents give the right data, or an error that names the file."""

import codecs
import json
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

import pytest

import tracestore as ts
from tests.format.make_sample import SAMPLE
from tests.format.reader import read_table
from tests.storage.harm import contents, copy, flip, in_child, read
from tests.support import branching, shelves
from tools import mutate
from tracestore.storage import checksummed_json

SORTED = SAMPLE / "sorted"


@pytest.fixture(scope="module")
def expected():
    return read(SORTED)


def test_seeded_mutations(tmp_path):
    outcomes = mutate.run(range(200), 0, tmp_path, mend_every=4)
    assert {outcome for _, outcome in outcomes} == {"right data", "error naming the file"}
    assert {kind for kind, _ in outcomes} == set(mutate.WEIGHTS)


def test_no_flipped_bit_changes_a_record():
    data = max((file.read_bytes() for file in SAMPLE.glob("unsorted/*.plan.json")), key=len)
    body = checksummed_json.unseal(data, "the plan")
    for bit in range(8 * len(data)):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        try:
            assert checksummed_json.unseal(bytes(changed), "the plan") == body
        except ts.CorruptDatasetError as error:
            assert "the plan" in str(error)


def test_a_deleted_shelf_is_named(sorted_path, tmp_path):
    path = copy(sorted_path, tmp_path)
    (lost := shelves(path)[2]).unlink()
    with pytest.raises(ts.IncompleteDatasetError, match=f"{lost.name} is missing.*100 traces"):
        ts.OfflineDataset(path)
    whole = read(sorted_path)
    assert read(path, allow_incomplete=True) == whole[:200] + whole[300:]


def test_a_shelf_deleted_after_opening_is_named(tmp_path):
    dataset = ts.OfflineDataset(path := copy(SORTED, tmp_path))
    (lost := shelves(path)[1]).unlink()
    with pytest.raises(ts.CorruptDatasetError, match=lost.name):
        dataset[-1]


def test_a_flipped_bit_in_the_index_of_sqlite_gives_no_other_block(tmp_path):
    path = copy(SAMPLE / "unsorted", tmp_path)
    shelf = next(each for each in shelves(path) if "data/1" in read_table(each))
    table, data = read_table(shelf), shelf.read_bytes()
    # The index is the third page, and in it each key is followed by the number of its row.
    at = data.index(b"data/1", 2 * 8192) + len(b"data/1")
    misled = 0
    for bit in range(3):
        shelf.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
        connection = sqlite3.connect(shelf)
        try:
            row = connection.execute("SELECT value FROM unnamed WHERE key = 'data/1'").fetchone()
            misled += row is not None and row[0] != table["data/1"] and row[0] in table.values()
        except sqlite3.DatabaseError:
            pass
        connection.close()
        with pytest.raises(ts.CorruptDatasetError, match=shelf.name):
            read(path)
    assert misled, "SQLite itself should have returned another record"


@pytest.mark.parametrize("donor", ["sibling", "twin"])
def test_a_shelf_replaced_by_one_of_equal_length(donor, tmp_path):
    for name, noise in (("ours", 0.1), ("theirs", 0.2)):
        ts.save_dataset(branching, tmp_path / name, 20, 10, seed=0, args=(noise,))
    target, sibling = shelves(tmp_path / "ours")
    source = sibling if donor == "sibling" else tmp_path / "theirs" / target.name
    assert source.stat().st_size == target.stat().st_size
    shutil.copyfile(source, target)
    with pytest.raises(ts.CorruptDatasetError, match=f"{target.name} isn't the shelf"):
        read(tmp_path / "ours")


def test_the_manifest_of_a_twin_dataset_is_not_believed(tmp_path, caplog):
    for name, noise in (("ours", 0.1), ("theirs", 0.2)):
        ts.save_dataset(branching, tmp_path / name, 5, seed=0, args=(noise,), metadata={"n": noise})
    expected = read(tmp_path / "ours")
    shutil.copy(tmp_path / "theirs" / "manifest.json", tmp_path / "ours")
    dataset = ts.OfflineDataset(tmp_path / "ours")
    assert dataset.metadata == {"n": 0.1} and list(dataset) == expected
    assert "manifest.json contradicts" in caplog.text


def test_a_damaged_manifest_is_logged_and_done_without(tmp_path, expected, caplog):
    path = copy(SORTED, tmp_path)
    flip(path / "manifest.json", 200)
    assert read(path) == expected
    assert "manifest.json" in caplog.text


def test_stray_files_are_ignored_and_kept(tmp_path, expected, cli):
    path = copy(SORTED, tmp_path)
    shelf = shelves(path)[0].name
    strays = [".DS_Store", "notes.txt", "manifest.json~", ".manifest.json.swp", "mine.sqlite"]
    strays += [f"._{shelf}", f"{shelf}.bak", f"{shelf}-journal", f"{shelf}-wal", f"copy of {shelf}"]
    for name in (*strays, shelf.replace("-0", "-00"), os.fsdecode(b"\xff")):
        (path / name).write_bytes(b"stray" * 200)
    (path / "plots").mkdir()
    (path / "dangling").symlink_to("nowhere")
    os.mkfifo(path / "pipe")
    before = contents(path)
    assert read(path) == expected
    assert cli("verify", path).status == 0
    assert "nothing needed repair" in cli("repair", path).out
    assert contents(path) == before


def test_a_moved_or_linked_dataset_opens(tmp_path, expected):
    moved = copy(SORTED, tmp_path).rename(tmp_path / "moved")
    (tmp_path / "link").symlink_to(moved)
    (tmp_path / "links").mkdir()
    for file in moved.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    for name in ("moved", "link", "links"):
        assert read(tmp_path / name) == expected


def test_a_read_only_dataset_opens(expected):
    # Root may write anywhere, so it becomes nobody, who can't enter pytest's folders.
    with tempfile.TemporaryDirectory() as name:
        path = copy(SORTED, Path(name))
        for each in (*path.iterdir(), path, path.parent):
            each.chmod(0o555)

        def attempt():
            if not os.geteuid():
                os.setuid(65534)
            with pytest.raises(PermissionError):
                (path / "probe").touch()
            return read(path)

        try:
            assert in_child(attempt) == expected
        finally:
            path.chmod(0o755)
            path.parent.chmod(0o755)


def test_reading_changes_nothing(tmp_path, cli):
    path = copy(SORTED, tmp_path)

    def state():
        return {each: each.stat().st_mtime_ns for each in (path, *path.iterdir())}

    before = state()
    read(path)
    assert cli("verify", path).status == cli("info", path).status == 0
    assert state() == before


@pytest.mark.parametrize("name", ["a b é", "run[1]", "why?mode=rw", "#1", "100%20", "~x~", "a'\"b"])
def test_odd_names(name, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written = list(ts.save_dataset(branching, name, 4, 2, seed=0))
    assert cli("sort", name, f"{name}/{name}").status == 0
    for path in (name, tmp_path / name, (tmp_path / name).as_uri()):
        assert read(path) == written
    assert cli("verify", f"{name}/{name}").status == cli("repair", name).status == 0
    assert os.listdir(tmp_path) == [name]


def test_a_tilde_is_the_home_folder(tmp_path, expected, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    copy(SORTED, tmp_path)
    assert read("~/dataset") == expected


@pytest.mark.parametrize("prefix", [b"", codecs.BOM_UTF8])
def test_records_saved_by_an_editor(prefix, tmp_path, expected, cli):
    path = copy(SORTED, tmp_path)
    for record in path.glob("*.json"):
        text = json.dumps(json.loads(record.read_bytes()), indent=2, ensure_ascii=False)
        record.write_bytes(prefix + text.replace("\n", "\r\n").encode())
    assert read(path) == expected
    assert cli("verify", path).status == 0
