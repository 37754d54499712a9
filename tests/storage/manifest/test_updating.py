"""An append reads only what is new, and still notices what happened to the folder meanwhile."""

import shutil

import pytest

import tracestore as ts
from tests.format import forge
from tests.jobs.rig import Child, numbered, succeed, write
from tests.support import shelves
from tracestore.storage.fs.folder import LocalFolder


def append(path, number=0):
    with ts.TraceWriter(path) as writer:
        writer.add(numbered(number, address=f"x{number}-"))


def in_manifest(path):
    body = forge.body_of((path / "manifest.json").read_bytes())
    return len(body["jobs"]), len(body["sites"])


def test_the_files_that_an_append_reads_do_not_grow_with_the_jobs(tmp_path, monkeypatch):
    reads, read = [], LocalFolder.read
    monkeypatch.setattr(LocalFolder, "read", lambda *a: (reads[-1].append(a[1]), read(*a))[1])
    for number in range(30):
        reads.append([])
        append(tmp_path, number)
    assert len(reads[29]) == len(reads[2]) and in_manifest(tmp_path) == (30, 30)


def test_another_process_appends_in_between(tmp_path):
    append(tmp_path, 0)
    succeed(Child(append, tmp_path, 1))
    append(tmp_path, 2)
    assert in_manifest(tmp_path) == (3, 3)


def test_a_job_that_finished_without_reaching_the_manifest(tmp_path):
    append(tmp_path / "data", 0)
    succeed(Child(append, tmp_path / "other", 1))
    shutil.copytree(
        tmp_path / "other",
        tmp_path / "data",
        ignore=shutil.ignore_patterns("manifest.json"),
        dirs_exist_ok=True,
    )
    append(tmp_path / "data", 2)
    assert in_manifest(tmp_path / "data") == (3, 3)


def test_damage_in_between_is_refused(tmp_path):
    append(tmp_path)
    shelves(tmp_path)[0].write_bytes(b"short")
    with pytest.raises(ts.CorruptDatasetError, match="before writing here"):
        append(tmp_path)


def test_the_folder_is_replaced_in_between(tmp_path):
    append(tmp_path / "data")
    shutil.rmtree(tmp_path / "data")
    assert len(write(tmp_path / "data", [numbered(1)])) == 1
    assert in_manifest(tmp_path / "data") == (1, 1)
