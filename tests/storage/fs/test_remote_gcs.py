"""The real gcsfs, against the little of Google Cloud Storage's JSON API that it reads from."""

import json
import re
import shutil
import zlib
from urllib.parse import parse_qsl, urlsplit

import pytest

import tracestore as ts
from tests.flaky_server import Handler, serving
from tests.storage.fs.proxy import proxying
from tracestore.interop.inputs import Input
from tracestore.storage.fs import replies


class _Storage(Handler):
    @property
    def name(self):
        """An object's name, or the prefix of a listing."""
        found = re.fullmatch(r".*?b/bucket/o/?(.*)", super().name)
        return found[1] or dict(parse_qsl(urlsplit(self.path).query)).get("prefix", "")

    def serve(self, fault):
        root, url = self.server.root, urlsplit(self.path)
        if url.path.startswith("/download"):
            return super().serve(fault)
        if url.path.rstrip("/").endswith("/o"):
            names = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
            rests = [name.removeprefix(self.name) for name in names if name.startswith(self.name)]
            deeper = [rest for rest in rests if "/" in rest and "delimiter" in url.query]
            body = {
                "kind": "storage#objects",
                "items": [self.describe(self.name + rest) for rest in rests if rest not in deeper],
                "prefixes": sorted({f"{self.name}{rest.split('/')[0]}/" for rest in deeper}),
            }
        elif (root / self.name).is_file():
            body = self.describe(self.name)
        else:
            return self.answer(404)
        self.answer(200, body=json.dumps(body).encode())

    def describe(self, name):
        data = self.stored(self.server.root / name)
        details = {"bucket": "bucket", "name": name, "size": str(len(data))}
        encoding = {"contentEncoding": "gzip"} if self.server.compress else {}
        return {**details, **encoding, "generation": str(zlib.crc32(data))}


def refusal(status):
    return status, {}, json.dumps({"error": {"code": status, "message": "No access."}}).encode()


@pytest.fixture
def server(tmp_path, raw_path):
    shutil.copytree(raw_path, tmp_path / "www" / "run")
    with serving(tmp_path / "www", _Storage) as server:
        server.options = {"token": "anon", "endpoint_url": server.url, "project": "dummy"}
        yield server


@pytest.mark.parametrize("compress", [False, True])
def test_a_dataset_reads_as_it_was_uploaded(server, raw_path, monkeypatch, cli, compress):
    monkeypatch.setattr(replies, "_RANGE_BYTES", 8000)
    server.compress = compress
    dataset = ts.OfflineDataset("gs://bucket/run", storage_options=server.options)
    assert list(dataset) == list(ts.OfflineDataset(raw_path))
    verified = cli("verify", "gs://bucket/run", "--storage-options", json.dumps(server.options))
    assert verified.status == 0


@pytest.mark.parametrize("status", [401, 403])
def test_refused_access_is_neither_retried_nor_damage(server, caplog, status):
    dataset = ts.OfflineDataset("gs://bucket/run", storage_options=server.options, on_damage="warn")
    server.faults = {".sqlite": [refusal(status)] * 1000}
    with pytest.raises(PermissionError, match="00000.sqlite.*No access"):
        dataset.__getitems__([0, 1])
    assert "trying again" not in caplog.text


def test_a_listing_that_fails_in_part_is_an_error(server):
    for name in ("a", "b"):
        (server.root / name).mkdir()
        (server.root / name / "x.csv").write_text("z\n1\n")
    pattern = Input("gs://bucket/*/x.csv", server.options)
    assert list(map(str, pattern.expand())) == ["gs://bucket/a/x.csv", "gs://bucket/b/x.csv"]
    assert Input("gs://bucket/a", server.options).walk() == ["x.csv"]
    server.faults = {"b/": [refusal(403)] * 100}
    with pytest.raises(PermissionError):
        pattern.expand()


def test_two_versions_are_never_joined(server, monkeypatch):
    monkeypatch.setattr(replies, "_RANGE_BYTES", 2 << 20)
    (server.root / "file").write_bytes(b"a" * (3 << 20))
    with Input("gs://bucket/file", server.options).open() as file:
        (server.root / "file").write_bytes(b"b" * (3 << 20))
        with pytest.raises(OSError, match="changed while it was being read"):
            file.read()


def test_the_proxy_of_the_environment_is_used(server, monkeypatch):
    with proxying(server.url) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert len(ts.OfflineDataset("gs://bucket/run", storage_options=server.options)) == 400
    assert proxy.seen
