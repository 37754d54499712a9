"""An append reads only what is new, and still notices what happened to the folder meanwhile."""

import os
import random
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
from torch.distributions import Normal

import tracestore as ts
from tests.format import forge
from tests.jobs.rig import Child, numbered, quick, succeed, write
from tests.support import shelves
from tracestore.storage.checksummed_json import seal
from tracestore.storage.columnar import site_table
from tracestore.storage.fs.folder import LocalFolder
from tracestore.storage.manifest import updating
from tracestore.storage.manifest.records import Job, summary_to_json
from tracestore.storage.manifest.scan import scan_folder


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
    assert "manifest.json" not in reads[29]


def generate(path, seed):
    ts.save_dataset(quick, path, 2, seed=seed, allow_changed_model=True)


@pytest.mark.parametrize("add", [append, generate])
@pytest.mark.parametrize("is_new_process", [False, True])
def test_the_work_of_an_append_does_not_grow(tmp_path, monkeypatch, add, is_new_process):
    def work(path):
        if is_new_process:
            monkeypatch.setattr(updating, "_known", {})
        with monkeypatch.context() as patch:
            counts = counted(patch, (LocalFolder, "read"), (os, "listdir"), (os, "scandir"))
            if not is_new_process:
                counted(patch, (Job, "to_json"), counts=counts)
            add(path, 100)
        return counts

    for number in range(15):
        add(tmp_path / "many", number)
    for number in range(5):
        add(tmp_path / "few", number)
    assert work(tmp_path / "few") == work(tmp_path / "many") != {}


def counted(patch, *functions, counts=None):
    counts = Counter() if counts is None else counts

    def counting(name, function):
        return lambda *given, **options: (counts.update([name]), function(*given, **options))[1]

    for owner, name in functions:
        patch.setattr(owner, name, counting(name, getattr(owner, name)))
    return counts


def test_an_append_parses_only_the_addresses_of_the_traces_that_it_looks_at(tmp_path, monkeypatch):
    def model():
        for _ in range(10):
            ts.sample(f"z{random.getrandbits(40)}", Normal(0.0, 1.0))

    ts.save_dataset(model, tmp_path, 300, 300, seed=0)
    with ts.TraceWriter(tmp_path) as writer:
        writer.add(ts.Trace([ts.Variable(f"wide{n}", 0.5) for n in range(20_000)]))
    counts = counted(monkeypatch, (site_table, "parse_site"))
    ts.save_dataset(model, tmp_path, 2, seed=1)
    assert 0 < counts["parse_site"] < 10_000 and in_manifest(tmp_path) == (3, 23_020)


def test_the_manifest_is_always_what_the_records_say(tmp_path):
    def check():
        found = scan_folder(LocalFolder(tmp_path), thorough=True)
        whole = seal(summary_to_json(found.jobs, found.sites))
        assert not found.recoverable_errors and (tmp_path / "manifest.json").read_bytes() == whole

    unfinished = ts.TraceWriter(tmp_path, metadata={"b": float("nan"), "a": "é"})
    for number, address in enumerate(["m", 'a"b', "z", "a#", "a\\", "m", "é\n", "a b"]):
        with ts.TraceWriter(tmp_path, metadata={"z": number, "a": [1e-5]}) as writer:
            writer.add(numbered(number, address=address))
            if number == 2:  # It begins later than this writer, and finishes after several others.
                unfinished.add(numbered(100, address="late"))
        check()
    unfinished.close()
    check()
    assert len(ts.OfflineDataset(tmp_path)) == 9


def test_a_sort_that_overwrites_the_folder_meanwhile_is_noticed(raw_path, tmp_path):
    append(tmp_path)
    writer = ts.TraceWriter(tmp_path)
    writer.add(numbered(1))
    overwrite = partial(ts.sort_dataset, raw_path, tmp_path, num_files=2, overwrite=True)
    succeed(Child(partial(overwrite, end_file_index=1)))
    with pytest.raises(ts.JobConflictError, match="replaced or abandoned"), writer:
        pass
    assert len(overwrite()) == 400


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


def test_an_import_does_not_open_the_earlier_shelves_again(tmp_path, monkeypatch):
    counts, opened = counted(monkeypatch, (LocalFolder, "lease")), []
    for number in range(6):
        source = tmp_path / f"{number}.npz"
        np.savez(source, theta=np.random.default_rng(number).random(10))
        ts.import_dataset(source, tmp_path / "data", latents=["theta"])
        opened.append(counts.pop("lease"))
    assert opened[5] == opened[2]
