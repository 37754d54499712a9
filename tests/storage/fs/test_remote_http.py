import multiprocessing
import os
import pickle
import random
import shutil
import sqlite3
import time
import traceback
from contextlib import closing
from types import SimpleNamespace

import pytest

import tracestore as ts
from tests.flaky_server import serving
from tests.support import branching, ids, shelves
from tracestore.storage.fs import retry
from tracestore.storage.fs.opening import open_folder
from tracestore.storage.fs.patterns import expand
from tracestore.storage.fs.remote import open_url
from tracestore.storage.fs.urls import redact
from tracestore.storage.manifest.snapshot import take_snapshot


@pytest.fixture
def server(tmp_path, sorted_path):
    shutil.copytree(sorted_path, tmp_path / "www" / "data")
    with serving(tmp_path / "www") as server:
        server.data = f"{server.url}/data"
        yield server


@pytest.fixture(scope="module")
def expected(sorted_path):
    return everything(ts.OfflineDataset(sorted_path))


def everything(dataset):
    return dataset.__getitems__(list(range(len(dataset)))).ids


def downloads(server):
    return [n for name, n in sorted(server.requests.copy().items()) if name.endswith(".sqlite")]


def cached(cache):
    return sorted([*cache.glob("*.sqlite"), *cache.glob("*.part")])


def rot(path):
    with closing(sqlite3.connect(path)) as database, database:
        [data] = database.execute("SELECT value FROM unnamed WHERE key = 'data/0'").fetchone()
        database.execute("UPDATE unnamed SET value = ? WHERE key = 'data/0'", (data[::-1],))


def truncate(path):
    os.truncate(path, 9000)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def double(path):
    path.write_bytes(path.read_bytes() * 2)


def swap(path):
    shutil.copy(shelves(path.parent)[0], path)


def eventually(condition):
    while not condition():  # pytest's own limit ends a wait that is in vain.
        time.sleep(0.01)


def limit_to(count, server, monkeypatch):
    limit = int(count * max(path.stat().st_size for path in shelves(server.root / "data")))
    monkeypatch.setenv("TRACESTORE_CACHE_SIZE", str(limit))
    return limit


def test_a_copied_dataset_opens_as_it_is(server, expected):
    dataset = ts.OfflineDataset(server.data + "/")
    assert dataset.is_sorted and dataset.metadata == {"energy": 13}
    assert downloads(server) == []
    assert everything(dataset) == everything(ts.OfflineDataset(server.data)) == expected
    assert downloads(server) == [1] * 4


def test_ranks_and_workers_share_each_download(server, expected):
    streams = [ts.TraceStream(server.data, 16, rank=r, world_size=2) for r in range(2)]
    loaders = [ts.make_loader(stream, num_workers=2) for stream in streams]
    assert sorted(ids(b for step in zip(*loaders) for b in step)) == sorted(expected)
    assert downloads(server) == [1] * 4


def test_forked_workers_and_their_parent_both_go_on(server, expected):
    dataset = ts.OfflineDataset(server.data)
    assert dataset[0].id == expected[0]
    assert sorted(ids(ts.make_loader(dataset, 32, num_workers=2))) == sorted(expected)
    assert everything(ts.OfflineDataset(server.data)) == expected
    assert downloads(server) == [1] * 4


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("fault", [503, 429, "cut", "cut unannounced", "stall", "silent", "garble"])
def test_a_passing_fault_costs_nothing(server, expected, monkeypatch, fault, ranges):
    if fault in ("stall", "silent"):
        monkeypatch.setenv("TRACESTORE_TIMEOUT", "0.3")
        monkeypatch.setenv("TRACESTORE_RETRIES", "20")
    server.faults, server.ranges = {"00001.sqlite": [fault], "manifest.json": [fault]}, ranges
    state = random.getstate()
    assert everything(ts.OfflineDataset(server.data)) == expected
    assert downloads(server)[1] >= 2
    assert random.getstate() == state


def test_an_unfinished_first_job_is_seen_without_a_listing(server, cli):
    path = server.root / "partial"
    share = ["--num-traces", 4, "--seed", 0, "--task", 0, "--num-tasks", 2]
    cli("generate", "tests.support:branching", path, *share)
    with pytest.warns(UserWarning, match="is unfinished"):
        ts.save_dataset(branching, path, 3, seed=1)
    with pytest.raises(ts.IncompleteDatasetError, match="is unfinished, says manifest.json"):
        ts.OfflineDataset(f"{server.url}/partial")
    assert len(ts.OfflineDataset(f"{server.url}/partial", allow_incomplete=True)) == 3


def test_a_download_that_keeps_advancing_outlasts_the_retries(server):
    # aiohttp drops what it has buffered when a reply is cut, so each part must be more than that.
    data = random.Random(0).randbytes(64_000_000)
    (server.root / "big.tar").write_bytes(data)
    server.faults = {"big.tar": ["cut", 503] * 3}
    with open_url(f"{server.url}/big.tar") as file:
        assert file.read(10) + file.read() == data
    with pytest.raises(FileNotFoundError, match="absent.tar"), open_url(f"{server.url}/absent.tar"):
        pass


@pytest.mark.parametrize("fault", [503, "cut", "cut unannounced"])
def test_a_lasting_failure_is_not_damage(server, cache, expected, fault):
    dataset = ts.OfflineDataset(server.data, on_damage="warn")
    server.faults, server.ranges = {".sqlite": [fault] * 1000}, False
    with pytest.raises(ConnectionError, match="00000.sqlite.*gave up after try 4"):
        dataset[0]
    assert downloads(server)[0] <= 8 and cached(cache) == []
    with pytest.raises(ConnectionError):
        everything(dataset)
    server.faults = {}
    assert everything(dataset) == expected


def test_delays_double_up_to_a_limit(server, monkeypatch):
    delays = []
    monkeypatch.setattr(retry, "_FIRST_DELAY", 1)
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=delays.append))
    monkeypatch.setenv("TRACESTORE_RETRIES", "6")
    server.faults = {"manifest.json": [503] * 100}
    with pytest.raises(ConnectionError, match="503"):
        ts.OfflineDataset(server.data)
    assert len(delays) == 6
    assert all(most / 2 <= delay <= most for delay, most in zip(delays, [1, 2, 4, 8, 10, 10]))


def test_a_refusal_is_not_retried(server):
    server.faults = {"data/manifest.json": [403] * 10}
    with pytest.raises(PermissionError, match="403"):
        ts.OfflineDataset(server.data)
    assert server.requests == {"data/manifest.json": 1}
    with pytest.raises(ts.DatasetNotFoundError, match="elsewhere"):
        ts.OfflineDataset(f"{server.url}/elsewhere")


@pytest.mark.parametrize("harm", [rot, os.remove, truncate, double, swap])
def test_a_damaged_shelf_never_enters_the_cache(server, cache, expected, harm):
    harm(shelves(server.root / "data")[1])
    with pytest.raises(ts.CorruptDatasetError, match=f"{server.data}/.*00001.sqlite"):
        ts.OfflineDataset(server.data)[199]
    assert cached(cache) == []
    kept = everything(ts.OfflineDataset(server.data, on_damage="warn"))
    assert kept == expected[:100] + expected[200:]
    assert downloads(server)[1] <= 6  # Not one for each of its hundred traces.


@pytest.mark.parametrize("while_open", [False, True])
@pytest.mark.parametrize("harm", [rot, truncate, zero])
def test_a_copy_that_rots_is_fetched_again(server, cache, expected, harm, while_open):
    dataset = ts.OfflineDataset(server.data, memory_limit=1)
    assert dataset[0].id == expected[0]
    if while_open:  # SQLite would still have the whole of so small a shelf in memory.
        dataset._store.connections.query(
            dataset._store.shelves[0]._file, "PRAGMA shrink_memory", ()
        )
    else:
        dataset.close()
    harm(*cached(cache))
    assert everything(dataset) == expected
    assert downloads(server) == [2, 1, 1, 1]


def test_verify_reads_the_store_and_not_the_cache(server, cli):
    assert cli("verify", server.data).status == 0
    rot(shelves(server.root / "data")[2])
    result = cli("verify", server.data)
    assert result.status == 1 and "00002.sqlite is damaged" in result.out


def test_the_cache_keeps_its_bound_and_spares_other_files(server, cache, expected, monkeypatch):
    limit = limit_to(2.5, server, monkeypatch)
    cache.mkdir()
    (cache / "notes.txt").write_text("mine")
    dataset = ts.OfflineDataset(server.data)
    for index in [0, 100, 0, 200, 0, 300, 0]:
        assert dataset[index].id == expected[index]
        assert sum(path.stat().st_size for path in cached(cache)) <= limit
    assert downloads(server) == [1] * 4  # The first was never the longest unused.
    assert (cache / "notes.txt").read_text() == "mine"


def test_a_shelf_in_use_stays_until_its_lease_ends(server, cache, monkeypatch):
    limit_to(1, server, monkeypatch)
    folder = open_folder(server.data)
    first, *others = take_snapshot(folder).shelves
    with folder.lease(first) as held:
        for entry in others:
            with folder.lease(entry) as path:
                assert cached(cache) == sorted([held, path])
            assert cached(cache) == [held]


def test_a_cache_smaller_than_a_shelf_works(server, cache, expected, monkeypatch, caplog):
    limit_to(0.5, server, monkeypatch)
    with ts.OfflineDataset(server.data, memory_limit=1) as dataset:
        for _ in range(3):
            assert everything(dataset) == expected
    assert cached(cache) == []
    assert caplog.text.count("raise TRACESTORE_CACHE_SIZE") == 1


def test_workers_get_everything_through_a_tight_cache(server, cache, expected, monkeypatch):
    limit = limit_to(2, server, monkeypatch)
    stream = ts.TraceStream(server.data, 50, interleave=1)
    loader = ts.make_loader(stream, num_workers=2, persistent_workers=False)
    assert sorted(ids(loader)) == sorted(expected)
    with ts.OfflineDataset(server.data) as dataset:  # Any reader gives back what they overdrew.
        assert dataset[0].id == expected[0]
    assert sum(path.stat().st_size for path in cached(cache)) <= limit


def test_shelves_are_fetched_ahead_of_need(server, cache):
    next(iter(ts.TraceStream(server.data, 10, buffer_size=20, interleave=1)))
    eventually(lambda: len(list(cache.glob("*.sqlite"))) == 2)
    assert downloads(server) == [1, 1]
    next(iter(ts.make_loader(ts.OfflineDataset(server.data), 1)))
    eventually(lambda: len(list(cache.glob("*.sqlite"))) == 4)
    assert downloads(server) == [1] * 4


def test_a_download_that_was_killed_is_taken_over(server, cache, expected):
    dataset = ts.OfflineDataset(server.data)
    server.faults = {"00000.sqlite": ["stall"]}
    child = multiprocessing.get_context("fork").Process(target=dataset.__getitem__, args=(0,))
    child.start()
    eventually(lambda: downloads(server))
    assert [path.suffix for path in cached(cache)] == [".part"]
    child.kill()
    child.join()
    assert everything(dataset) == expected
    assert [path.suffix for path in cached(cache)] == [".sqlite"] * 4


def test_a_fork_during_a_download_holds_nothing_up(server, expected, monkeypatch):
    monkeypatch.setenv("TRACESTORE_TIMEOUT", "1")
    dataset = ts.OfflineDataset(server.data)
    server.faults = {"00000.sqlite": ["stall"]}
    dataset._store.prefetch([0])
    eventually(lambda: downloads(server))
    assert sorted(ids(ts.make_loader(dataset, 50, num_workers=1))) == sorted(expected)


def test_a_replaced_dataset_is_not_served_from_the_cache(server):
    for noise in (0.1, 0.2):
        shutil.rmtree(server.root / "data")
        local = ts.save_dataset(branching, server.root / "data", 20, seed=9, args=(noise,))
        assert list(ts.OfflineDataset(server.data)) == list(local)


@pytest.mark.parametrize("fault", [403, 404, 503, "cut", "garble"])
@pytest.mark.parametrize("name", ["manifest.json", ".sqlite"])
def test_credentials_are_sent_and_never_shown(server, cli, caplog, name, fault):
    url = server.data.replace("://", "://alice:hunter2@") + "?token=sesame"
    options = {"headers": {"X-Key": "swordfish"}}
    shown = [repr(ts.OfflineDataset(url)), repr(open_folder(url)), *ts.TraceStream(url, 4).sources]
    server.faults, server.ranges = {name: [fault] * 1000}, False
    with pytest.raises((OSError, ts.TraceStoreError), match="127.0.0.1") as caught:
        ts.OfflineDataset(url, storage_options=options)[0]
    path, headers = server.seen[-1]
    assert path.endswith("?token=sesame") and headers["X-Key"] == "swordfish"
    assert headers["Authorization"].startswith("Basic")
    error = caught.value
    while error is not None:
        shown += traceback.format_exception_only(error)
        error = error.__cause__ or error.__context__
    result = cli("verify", url)
    text = "".join([*shown, caplog.text, result.out, result.err])
    assert result.status == 1
    assert [s for s in ("alice", "hunter2", "sesame", "swordfish") if s in text] == []


def test_sort_takes_a_url_and_records_no_credential(server, tmp_path, expected):
    url = server.data.replace("://", "://alice:hunter2@") + "?token=sesame"
    assert everything(ts.sort_dataset(url, tmp_path / "again", num_files=2)) == expected
    written = b"".join(path.read_bytes() for path in (tmp_path / "again").iterdir())
    assert b"hunter2" not in written and b"sesame" not in written


@pytest.mark.parametrize(
    "url, shown",
    [
        ("https://u:p@host:8/a/b?sig=1#c", "https://host:8/a/b"),
        ("https://token@host/a@b", "https://host/a@b"),
        ("https://host:8/a@b?bare", "https://host:8/a@b"),
        ("s3://key:se/cr+et@bucket/run-?", "s3://bucket/run-?"),
        ("az://box/a?sv=1&sig=2", "az://box/a"),
        ("zip://a::ftp://u:p@host/a.zip", "zip://a::ftp://host/a.zip"),
        ("/data/what?a=b@c", "/data/what?a=b@c"),
    ],
)
def test_redact(url, shown):
    assert redact(url) == shown


def test_patterns_over_http(server):
    assert expand(f"{server.url}/r{{0,1}}?k=v") == [f"{server.url}/r{n}?k=v" for n in (0, 1)]
    with pytest.raises(ValueError, match="brace pattern"):
        expand(f"{server.url}/run-*")


def test_a_pickle_uses_the_cache_of_the_machine_where_it_lands(server, tmp_path, monkeypatch):
    payload = pickle.dumps(ts.OfflineDataset(server.data))
    monkeypatch.setenv("TRACESTORE_CACHE_DIR", str(tmp_path / "there"))
    pickle.loads(payload)[0]
    assert len(cached(tmp_path / "there")) == 1


@pytest.mark.parametrize("name", ["CACHE_SIZE", "RETRIES", "TIMEOUT"])
def test_a_bad_setting_is_named(server, monkeypatch, name):
    monkeypatch.setenv(f"TRACESTORE_{name}", "lots")
    with pytest.raises(ValueError, match=f"TRACESTORE_{name}"):
        ts.OfflineDataset(server.data)


def test_a_cache_that_cannot_be_made_is_not_damage(server, cache):
    cache.write_text("a file")
    with pytest.raises(OSError, match="TRACESTORE_CACHE_DIR"):
        everything(ts.OfflineDataset(server.data, on_damage="warn"))
