"""A download gives all the bytes of one version of a file, or an error that isn't damage."""

import gzip
import random
import shutil
import ssl
import subprocess
import time
from email.utils import formatdate
from types import SimpleNamespace

import pytest

import tracestore as ts
from tests.flaky_server import serving
from tests.storage.fs.proxy import proxying
from tracestore.interop.inputs import Input
from tracestore.storage.fs import retry

# aiohttp drops what it has buffered when a reply is cut, so half of this must be more than that.
DATA = random.Random(0).randbytes(3_000_000)
TABLE = b"z,y\n" + b"".join(b"%07d,%.6f\n" % (row, row / 7) for row in range(2000))
VALIDATORS = {
    "etag": {},
    "weak etag": {"ETag": 'W/"same"'},
    "just modified": {"ETag": None, "Last-Modified": formatdate(2e9, usegmt=True)},
    "none": {"ETag": None},
}


@pytest.fixture
def server(tmp_path):
    (tmp_path / "www").mkdir()
    (tmp_path / "www" / "file").write_bytes(DATA)
    (tmp_path / "www" / "table.csv").write_bytes(TABLE)
    with serving(tmp_path / "www") as server:
        yield server


@pytest.fixture
def delays(monkeypatch):
    delays = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=delays.append))
    return delays


def read(url, **options):
    with Input(url, options).open() as file:
        return file.read()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize("fault", ["cut", "cut unannounced", "unannounced"])
@pytest.mark.parametrize("validator", ["etag", "none"])
def test_a_reply_that_ends_early_is_completed(server, validator, fault, head, compress):
    server.headers, server.head, server.compress = VALIDATORS[validator], head, compress
    server.faults, server.ranges = {"file": [fault, *["unannounced"] * 9]}, validator == "etag"
    assert read(f"{server.url}/file") == DATA


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("fault", ["cut", "cut unannounced"])
def test_a_table_that_always_ends_early_is_not_imported(server, tmp_path, fault, compress):
    server.faults, server.ranges, server.compress = {".csv": [fault] * 100}, False, compress
    with pytest.raises(ConnectionError, match="table.csv"):
        ts.import_dataset(f"{server.url}/table.csv", tmp_path / "out")


def test_without_head_a_range_tells_the_size(server, tmp_path):
    server.head, server.headers, server.faults = (
        False,
        {"ETag": None},
        {"": ["cut unannounced"] * 99},
    )
    with pytest.raises(ConnectionError, match="the reply ended at byte"):
        read(f"{server.url}/table.csv")


def test_a_table_of_unknown_size_must_end_with_its_line(server, tmp_path):
    (server.root / "table.csv").write_text("x\n1.25\n2.75\n3.125\n")
    server.head = server.ranges = False
    server.faults = {"": ["cut unannounced"] * 99}
    with pytest.raises(OSError, match="ends within a line"):
        ts.import_dataset(f"{server.url}/table.csv", tmp_path / "out")
    server.faults = {"": ["unannounced"] * 99}
    assert len(ts.import_dataset(f"{server.url}/table.csv", tmp_path / "out")) == 3


def test_a_cache_in_a_chain_passes_on_a_file_of_unknown_size(server, tmp_path):
    server.head, server.faults = False, {"": ["unannounced"] * 99}
    url = f"simplecache::{server.url}/table.csv"
    assert read(url, cache_storage=str(tmp_path / "copies")) == TABLE


def test_a_server_that_fails_midway_does_not_make_a_table_damaged(server, tmp_path):
    server.faults = {".csv": [None, *[503] * 100]}
    with pytest.raises(ConnectionError, match="503"):
        ts.import_dataset(f"{server.url}/table.csv", tmp_path / "out")


@pytest.mark.parametrize("if_range", [True, False])
@pytest.mark.parametrize("validator", VALIDATORS)
@pytest.mark.parametrize("new", [DATA[::-1], DATA[:10][::-1]], ids=["same size", "shorter"])
def test_two_versions_are_never_joined(server, validator, if_range, new):
    server.headers, server.if_range = VALIDATORS[validator], if_range
    server.faults = {"file": ["cut", lambda: (server.root / "file").write_bytes(new)]}
    with pytest.raises(OSError, match="changed while it was being read"):
        read(f"{server.url}/file")


def test_a_file_that_has_grown_meanwhile_is_read_as_it_is_now(server):
    server.faults = {"file": ["cut", lambda: (server.root / "file").write_bytes(DATA + b"more")]}
    assert read(f"{server.url}/file") == DATA + b"more"


@pytest.mark.parametrize(
    "headers", [{}, {"ETag": None, "Last-Modified": formatdate(0, usegmt=True)}]
)
def test_only_the_rest_of_an_unchanged_file_is_sent_again(server, headers):
    server.faults, server.headers = {"file": ["cut"]}, headers
    assert read(f"{server.url}/file") == DATA
    assert ["If-Range" in headers for _, headers in server.seen] == [False, True]


def test_a_reply_that_is_not_the_file_is_refused(server):
    server.faults = {"file": [202]}
    with pytest.raises(OSError, match="202"):
        read(f"{server.url}/file")


def test_a_compressed_dataset_reads_like_a_plain_one(server, raw_path):
    shutil.copytree(raw_path, server.root / "data")
    server.compress, server.faults = True, {"00001.sqlite": ["cut", "cut unannounced"]}
    assert list(ts.OfflineDataset(f"{server.url}/data")) == list(ts.OfflineDataset(raw_path))


@pytest.mark.parametrize("twice", [False, True])
def test_a_gz_file_that_is_labelled_as_encoded_stays_a_gz_file(server, twice):
    (server.root / "table.csv.gz").write_bytes(gzip.compress(TABLE))
    server.headers, server.compress = {"Content-Encoding": "gzip"}, twice
    assert gzip.decompress(read(f"{server.url}/table.csv.gz")) == TABLE


def test_other_encodings_are_named_or_mean_nothing(server):
    server.headers = {"Content-Encoding": "UTF-8"}
    assert read(f"{server.url}/table.csv") == TABLE
    server.headers = {"Content-Encoding": "br"}
    with pytest.raises(OSError, match="Content-Encoding: br"):
        read(f"{server.url}/table.csv")


@pytest.mark.parametrize("redirected", [False, True])
def test_a_signed_url_is_sent_as_it_was_signed(server, tmp_path, redirected):
    signed = "/heat%3D1/t%7E.csv?Credential=a%2Fb%3Ac&Signature=x%2By%3D%7e"
    (server.root / "heat=1").mkdir()
    (server.root / "heat=1" / "t~.csv").write_bytes(TABLE)
    server.head, server.faults = False, {"link.csv": [(302, {"Location": signed})] * 100}
    url = server.url + ("/link.csv" if redirected else signed)
    assert len(ts.import_dataset(url, tmp_path / "out")) == 2000
    assert {path for path, _ in server.seen if "heat" in path and ".csv" in path} == {signed}


@pytest.mark.parametrize("name", ["my table.csv", "größe.csv", "100%.csv", "a[1].csv"])
def test_a_url_may_be_typed_without_escapes(server, name):
    (server.root / name).write_bytes(TABLE)
    assert read(f"{server.url}/{name}") == TABLE


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_obeyed(server, delays, status):
    date = formatdate(time.time() + 300, usegmt=True)
    server.faults = {"file": [(status, {"Retry-After": when}) for when in ("40", date, "soon")]}
    assert read(f"{server.url}/file") == DATA
    assert 40 <= delays[0] < 41 and 60 < delays[1] < 301 and delays[2] < 1


def test_a_very_long_retry_after_is_reported_at_once(server, delays):
    server.faults = {"file": [(503, {"Retry-After": "86400"})]}
    with pytest.raises(ConnectionError, match="86,400 seconds"):
        read(f"{server.url}/file")
    assert delays == []


@pytest.mark.parametrize("status, kind", [(503, ConnectionError), (403, PermissionError)])
def test_a_failure_behind_another_file_system_is_not_a_missing_file(server, status, kind):
    server.head, server.faults = False, {"": [status] * 100}
    with pytest.raises(kind, match=str(status)):
        read(f"zip://inner::{server.url}/all.zip")


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    with proxying(server.url) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("://", "://bob:hunter2@"))
        assert read(f"{server.url}/table.csv") == TABLE
        [(_, headers)] = proxy.seen
        assert headers["Proxy-Authorization"].startswith("Basic")
        proxy.faults = {"": [407]}
        with pytest.raises(PermissionError, match="proxy answered 407"):
            read(f"{server.url}/table.csv")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert read(f"{server.url}/table.csv") == TABLE
        assert len(proxy.seen) == 2


def test_https_goes_through_a_tunnel(server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request, "-addext", "subjectAltName=IP:127.0.0.1", *files], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = f"{server.url.replace('http', 'https')}/table.csv"
    trusting = ssl.create_default_context(cafile=certificate)
    with proxying(server.url) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        proxy.faults = {"CONNECT": [404] * 4}  # It says nothing about the file.
        with pytest.raises(ConnectionError, match="proxy answered 404"):
            read(url, ssl=trusting)
        assert read(url, ssl=trusting) == TABLE
        assert proxy.requests.total() == 5


def test_a_netrc_file_does_not_clash_with_a_token(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login bob password dummy\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert read(f"{server.url}/table.csv", headers={"Authorization": "Bearer dummy"}) == TABLE
