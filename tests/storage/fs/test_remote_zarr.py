"""The chunks of a zarr store on a web server are fetched like any other file."""

import functools
import http.server
import shutil
import threading

import pytest
import zarr

import tracestore as ts
from tests.flaky_server import serving
from tests.interop.arrays.test_nothing_lost import NOISE, column
from tests.interop.arrays.test_zarr import save
from tests.storage.fs.proxy import proxying

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
CHUNK = "x/c/1"


@pytest.fixture
def server(tmp_path):
    with serving(tmp_path) as server:
        yield server


def imported(server):
    dataset = ts.import_dataset(f"{server.url}/a.zarr", server.root / "out")
    return column(dataset, "train/x")


@pytest.mark.parametrize("layout", [{}, {"shards": (10,)}])
@pytest.mark.parametrize("fault", [503, "cut", "cut unannounced"])
def test_a_chunk_is_asked_for_again(server, fault, layout):
    save(server.root / "a.zarr", NOISE[0], compressors=None, **layout)
    server.faults = {end: [fault, None] * 20 for end in (CHUNK, "x/zarr.json")}
    assert imported(server) == NOISE[0].tolist()


@pytest.mark.parametrize("served", [0, 2])
@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (503, ConnectionError)])
def test_a_chunk_that_the_server_withholds_is_not_unwritten(server, status, error, served):
    save(server.root / "a.zarr", NOISE[0], fill_value=-1)
    server.faults = {CHUNK: [None] * served + [status] * 99}
    with pytest.raises(error, match=f"{CHUNK}: the server answered {status}"):
        imported(server)


@pytest.mark.parametrize("value", [0, 7])
def test_a_chunk_that_goes_or_changes_during_the_import_is_noticed(server, value):
    array = save(server.root / "a.zarr", NOISE[0])
    server.faults = {CHUNK: [None, None, lambda: array.__setitem__(slice(5, 10), value)]}
    with pytest.raises(ts.CorruptDatasetError, match="changed during the import"):
        imported(server)


def test_a_server_that_ignores_ranges_serves_shards(server):
    save(server.root / "a.zarr", NOISE[0, :15], shards=(10,))
    server.ranges = False
    assert imported(server) == NOISE[0, :15].tolist()


def test_a_proxy_carries_every_request(server, monkeypatch):
    save(server.root / "a.zarr", NOISE[0])
    with proxying(server.url) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        assert imported(server) == NOISE[0].tolist()
    assert proxy.requests.total() == server.requests.total()


def test_a_token_goes_with_every_request(server):
    save(server.root / "a.zarr", NOISE[0])
    dataset = ts.import_dataset(f"{server.url}/a.zarr?token=a%2Fb", server.root / "out")
    assert column(dataset, "train/x") == NOISE[0].tolist()
    assert all(path.endswith("?token=a%2Fb") for path, _ in server.seen)


def test_a_deleted_array_does_not_return_from_consolidated_metadata(server):
    save(server.root / "a.zarr", NOISE[0])
    zarr.create_array(server.root / "a.zarr", name="y", data=NOISE[1], fill_value=-1)
    zarr.consolidate_metadata(server.root / "a.zarr")
    shutil.rmtree(server.root / "a.zarr/y")
    with pytest.raises(ts.UnstorableError, match="'y': only the consolidated metadata has it"):
        imported(server)


def test_a_group_whose_arrays_have_no_known_names_is_refused(server):
    zarr.create_array(server.root / "a.zarr", name="train/x", data=NOISE[0])
    with pytest.raises(ts.TraceStoreError, match="lists no arrays.*consolidate_metadata"):
        imported(server)


def test_names_are_escaped_for_a_web_server(tmp_path):
    names = ["x#2", "a b", "50%25", "θ"]
    for name, x in zip(names, NOISE):
        zarr.create_array(tmp_path / "a.zarr", name=name, data=x, chunks=(5,), shards=(10,))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/a.zarr"
            dataset = ts.import_dataset(url, tmp_path / "out")
        finally:
            server.shutdown()
    assert list(dataset) == list(ts.import_dataset(tmp_path / "a.zarr", tmp_path / "local"))


def test_a_store_that_is_not_there_is_not_called_damaged(server):
    with pytest.raises(ts.DatasetNotFoundError, match="no zarr store at .*a.zarr"):
        imported(server)
