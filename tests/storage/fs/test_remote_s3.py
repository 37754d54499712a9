import gzip
import json
import pickle
import re
import subprocess
import sys
import time
import zipfile
from types import SimpleNamespace

import pytest
import s3fs

import tracestore as ts
from tests.flaky_server import serving
from tests.interop.arrays.test_nothing_lost import NOISE, column
from tests.interop.arrays.test_zarr import save
from tests.storage.fs.proxy import proxying
from tests.support import branching, ids, python, shelves
from tracestore.interop.inputs import Input
from tracestore.storage.fs import replies, retry
from tracestore.storage.fs.patterns import expand
from tracestore.storage.fs.remote import open_url

CREDENTIALS = {"key": "dummy-key", "secret": "dummy-secret"}

pytestmark = pytest.mark.usefixtures("s3")


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    log = tmp_path_factory.mktemp("moto") / "log"
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
    with pytest.MonkeyPatch.context() as patch, log.open("w") as output:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = subprocess.Popen(command, stdout=output, stderr=output)
        try:
            while not (found := re.search(r"http://127\.0\.0\.1:\d+(?=\D)", log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.05)
            yield {**CREDENTIALS, "endpoint_url": found[0]}
        finally:
            server.kill()
            server.wait()


@pytest.fixture(scope="module")
def sorted_path(tmp_path_factory):
    """Other traces than those of `raw_path`, so that a stream can have both."""
    folder = tmp_path_factory.mktemp("other")
    ts.save_dataset(branching, folder / "raw", 400, seed=1)
    ts.sort_dataset(folder / "raw", folder / "sorted", num_traces_per_file=100)
    return folder / "sorted"


@pytest.fixture(scope="module")
def s3(options, raw_path, sorted_path):
    s3 = s3fs.S3FileSystem(**options)
    s3.mkdir("traces")
    upload(s3, raw_path, "run-0")
    upload(s3, sorted_path, "run-1")
    s3.pipe("traces/run-notes", b"text")
    return s3


def upload(s3, path, name, leave_out=()):
    files = [file for file in path.iterdir() if not file.name.endswith(leave_out)]
    s3.pipe({f"traces/{name}/{file.name}": file.read_bytes() for file in files})


def test_a_copied_dataset_has_the_same_traces(options, raw_path, cache):
    dataset = ts.OfflineDataset("s3://traces/run-0", storage_options=options)
    assert list(dataset) == list(ts.OfflineDataset(raw_path))
    assert len(list(cache.glob("*.sqlite"))) == 4
    assert "dummy" not in repr(dataset)


def test_a_pickle_keeps_the_server_and_not_the_credentials(options, raw_path, tmp_path):
    dataset = ts.OfflineDataset("s3://traces/run-0", storage_options=options)
    (tmp_path / "saved").write_bytes(pickle.dumps(dataset))
    stream = pickle.dumps(ts.TraceStream(dataset[:10], 4))
    assert b"dummy" not in (tmp_path / "saved").read_bytes() + stream
    first = ts.OfflineDataset(raw_path)[0]
    assert pickle.loads((tmp_path / "saved").read_bytes())[0] == first
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))[399].id)"
    own = {"AWS_ACCESS_KEY_ID": "other", "AWS_SECRET_ACCESS_KEY": "other"}
    done = python("-c", program, tmp_path / "saved", env=own)
    assert done.stdout.strip() == ts.OfflineDataset(raw_path)[399].id


@pytest.mark.parametrize("context, workers", [("fork", 2), ("spawn", 1)])
def test_workers_read_the_store(options, sorted_path, context, workers):
    remote = ts.OfflineDataset("s3://traces/run-1/", storage_options=options)
    loader = ts.make_loader(remote, 32, num_workers=workers, multiprocessing_context=context)
    assert ids(loader) == ids(ts.make_loader(ts.OfflineDataset(sorted_path), 32))


@pytest.mark.parametrize("pattern", ["run-*", "run-?/", "run-[01]", "run-{0..1}"])
def test_a_stream_takes_patterns(options, raw_path, sorted_path, pattern):
    stream = ts.TraceStream(f"s3://traces/{pattern}", 50, storage_options=options)
    assert stream.sources == ["s3://traces/run-0", "s3://traces/run-1"]
    assert ids(stream) == ids(ts.TraceStream([raw_path, sorted_path], 50))


def test_files_are_globbed_and_read_in_pieces(options, raw_path, monkeypatch):
    monkeypatch.setattr(replies, "_RANGE_BYTES", 20_000)
    urls = expand("s3://traces/run-0/*.sqlite", options)
    assert urls == [f"s3://traces/run-0/{path.name}" for path in shelves(raw_path)]
    with open_url(urls[0], options) as file:
        assert file.read() == shelves(raw_path)[0].read_bytes()
    with pytest.raises(ts.DatasetNotFoundError, match="no file matches"):
        expand("s3://traces/*.tar", options)


def test_commands_take_a_url(options, cli, tmp_path, sorted_path):
    source = ("s3://traces/run-1", "--storage-options", json.dumps(options))
    assert json.loads(cli("info", *source, "--json").out)["num_traces"] == 400
    assert "400 traces in 4 shelves sound" in cli("verify", *source, "--workers", 2).out
    assert cli("sort", *source, tmp_path / "out", "--num-files", 2, "--workers", 2).status == 0
    assert list(ts.OfflineDataset(tmp_path / "out")) == list(ts.OfflineDataset(sorted_path))
    assert b"dummy" not in b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    "url, message",
    [
        ("s3://traces/absent", "doesn't exist"),
        ("s3://absent/run", "doesn't exist"),
        ("s3://traces/run-notes", "is a file"),
        ("s3://traces", "isn't a tracestore dataset"),
    ],
)
def test_what_is_no_dataset_is_named(options, url, message):
    with pytest.raises(ts.DatasetNotFoundError, match=f"{url} {message}"):
        ts.OfflineDataset(url, storage_options=options)


def test_an_upload_under_way_is_incomplete_until_it_ends(s3, options, raw_path, cache, cli):
    url = "s3://traces/arriving"
    upload(s3, raw_path, "arriving", ("manifest.json", "done.json", "00003.sqlite"))
    with pytest.raises(ts.IncompleteDatasetError, match="1 of 4 shelves"):
        ts.OfflineDataset(url, storage_options=options)
    partial = ts.OfflineDataset(url, storage_options=options, allow_incomplete=True)
    assert list(partial) == list(ts.OfflineDataset(raw_path))[:300]
    assert len(list(cache.glob("*.sqlite"))) == 3
    result = cli("verify", url, "--storage-options", json.dumps(options))
    assert result.status == 1 and "300 traces in 3 shelves sound" in result.out
    upload(s3, raw_path, "arriving")
    assert len(ts.OfflineDataset(url, storage_options=options)) == 400


@pytest.mark.parametrize("status, kind", [(503, ConnectionError), (403, PermissionError)])
def test_a_failing_endpoint_gets_few_requests(tmp_path, monkeypatch, caplog, status, kind):
    monkeypatch.setenv("TRACESTORE_RETRIES", "2")
    with serving(tmp_path) as server, pytest.raises(kind, match="s3://traces/run") as caught:
        server.faults = {"": [status] * 100}
        options = {**CREDENTIALS, "endpoint_url": server.url}
        ts.OfflineDataset("s3://traces/run", storage_options=options)
    assert server.requests.total() == (3 if status == 503 else 1)
    assert caught.value.__context__ is None and "dummy" not in f"{caught.value}{caplog.text}"


def test_credentials_in_the_url_are_not_repeated(options):
    with pytest.raises(ValueError, match="s3://traces/run-0") as caught:
        ts.OfflineDataset("s3://alice:hunter2@traces/run-0", storage_options=options)
    assert "alice" not in str(caught.value) and "hunter2" not in str(caught.value)


def test_other_file_systems_work_too(raw_path, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in raw_path.iterdir():
            archive.write(path, f"run-0/{path.name}")
    stream = ts.TraceStream(f"zip://run-*::file://{tmp_path}/all.zip", 50)
    assert ids(stream) == ids(ts.TraceStream(raw_path, 50))
    with pytest.raises(ValueError, match="nonesuch"):
        ts.OfflineDataset("nonesuch://run")


@pytest.fixture
def proxy(options, monkeypatch):
    with proxying(options["endpoint_url"]) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        # A client reads the environment once, and each set of options has its own.
        proxy.options = {**options, "config_kwargs": {"user_agent_extra": proxy.url}}
        yield proxy


def listing_of(folder):
    return f"prefix={folder.replace('/', '%2F')}%2F&delimiter=%2F&encoding-type=url"


@pytest.mark.parametrize("status, kind", [(503, ConnectionError), (403, PermissionError)])
def test_a_listing_that_fails_in_part_is_an_error(s3, proxy, tmp_path, status, kind):
    s3.pipe({f"traces/parts/{n}/x.csv": b"z\n%d.5\n%d.25\n" % (n, n) for n in range(4)})
    pattern = "s3://traces/parts/*/x.csv"
    proxy.faults = {listing_of("parts/2"): [status] * 100}
    with pytest.raises(kind, match=str(status)):
        ts.import_dataset(pattern, tmp_path / "out", storage_options=proxy.options)
    proxy.faults = {listing_of(f"parts/{n}"): [503, 503] for n in range(4)}
    assert len(ts.import_dataset(pattern, tmp_path / "out", storage_options=proxy.options)) == 8
    assert not any(proxy.faults.values())


def test_a_file_that_is_listed_but_refused_is_not_taken_for_absent(proxy):
    proxy.faults = {"run-notes": [403] * 100}
    with pytest.raises(PermissionError):
        Input("s3://traces/run-notes", proxy.options).is_file()
    proxy.head, proxy.faults = False, {"": [403] * 100}  # As for one who may not list the bucket.
    assert not Input("s3://traces/absent", proxy.options).is_file()


def test_retry_after_is_obeyed(proxy, monkeypatch):
    delays = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=delays.append))
    proxy.faults = {listing_of("run-0"): [(503, {"Retry-After": "40"})]}
    assert len(ts.OfflineDataset("s3://traces/run-0", storage_options=proxy.options)) == 400
    assert list(map(int, delays)) == [40]


def test_two_versions_are_never_joined(s3, options, monkeypatch):
    monkeypatch.setattr(replies, "_RANGE_BYTES", 2 << 20)
    s3.pipe("traces/changing", b"a" * (3 << 20))
    with open_url("s3://traces/changing", options) as file:
        s3.pipe("traces/changing", b"b" * (3 << 20))
        with pytest.raises(OSError, match="changed while it was being read"):
            file.read()


@pytest.mark.parametrize("leave_out", [(), ("manifest.json", "done.json")])
def test_objects_may_be_stored_compressed(s3, options, raw_path, leave_out):
    folder = f"traces/compressed-{len(leave_out)}"
    for file in raw_path.iterdir():
        if not file.name.endswith(leave_out):
            data = gzip.compress(file.read_bytes())
            s3.pipe_file(f"{folder}/{file.name}", data, ContentEncoding="gzip")
    dataset = ts.OfflineDataset(f"s3://{folder}", storage_options=options, allow_incomplete=True)
    assert list(dataset) == list(ts.OfflineDataset(raw_path))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(("version", "layout"), [(2, {}), (3, {"shards": (10,)})])
def test_a_zarr_store_outlasts_failures_but_not_refusals(s3, options, tmp_path, version, layout):
    save(tmp_path / "a.zarr", NOISE[0], version, fill_value=-1, **layout)
    s3.put(str(tmp_path / "a.zarr"), f"traces/{version}.zarr", recursive=True)
    url = f"s3://traces/{version}.zarr"
    with proxying(options["endpoint_url"]) as proxy:
        through = {**options, "endpoint_url": proxy.url}
        proxy.faults = {"/1": [None, *[403] * 99]}
        with pytest.raises(PermissionError, match="403"):
            ts.import_dataset(url, tmp_path / "out", storage_options=through)
        proxy.faults = {"/1": [503, None] * 20}
        dataset = ts.import_dataset(url, tmp_path / "out", storage_options=through)
    assert column(dataset, "train/x") == NOISE[0].tolist()
    assert dataset[0].id == ts.import_dataset(tmp_path / "a.zarr", tmp_path / "local")[0].id
