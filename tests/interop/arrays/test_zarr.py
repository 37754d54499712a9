"""A zarr store reads the same in a folder, a bucket and on a web server."""

import functools
import http.server
import shutil
import threading

import fsspec
import numpy as np
import pytest
import zarr

import tracestore as ts
from tests.flaky_server import serving
from tests.interop.arrays.test_nothing_lost import NOISE, column

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")


@pytest.fixture(params=["folder", "bucket", "web", "web with an index"])
def publish(request, tmp_path):
    """Returns a function that gives the location of a store in `tmp_path`, as it is now."""

    def upload(name):
        memory, target = fsspec.filesystem("memory"), f"/{tmp_path.name}/{name}"
        if memory.exists(target):
            memory.rm(target, recursive=True)
        memory.put(str(tmp_path / name), target, recursive=True)
        return f"memory:/{target}"

    if request.param == "web":
        with serving(tmp_path) as server:
            yield lambda name: f"{server.url}/{name}"
    elif request.param == "web with an index":
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield lambda name: f"http://127.0.0.1:{server.server_port}/{name}"
            server.shutdown()
    else:
        yield upload if request.param == "bucket" else lambda name: tmp_path / name


def save(path, x, version=3, **layout):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    array = group.create_group("train").create_array("x", data=x, **{"chunks": (5,), **layout})
    zarr.consolidate_metadata(path)
    return array


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_is_recognized_by_all_its_bytes(tmp_path, publish, version):
    out = tmp_path / "out"
    save(tmp_path / "a.zarr", NOISE[0], version)
    array = save(tmp_path / "b.zarr", NOISE[1], version)
    for name in ("a.zarr", "b.zarr", "a.zarr"):
        dataset = ts.import_dataset(publish(name), out)
    assert column(dataset, "train/x") == NOISE[:2].ravel().tolist()
    assert dataset[0].id == ts.import_dataset(tmp_path / "a.zarr", tmp_path / "local")[0].id
    array[17] = 7
    with pytest.raises(ts.JobConflictError, match="another version"):
        ts.import_dataset(publish("b.zarr"), out)


@pytest.mark.parametrize("version", [2, 3])
def test_stale_consolidated_metadata_hides_no_rows(tmp_path, publish, version):
    array = save(tmp_path / "a.zarr", NOISE[0], version)
    zarr.consolidate_metadata(tmp_path / "a.zarr", path="train")
    array.append(NOISE[1])
    dataset = ts.import_dataset(publish("a.zarr"), tmp_path / "out")
    assert column(dataset, "train/x") == NOISE[:2].ravel().tolist()


@pytest.mark.parametrize("publish", ["folder", "bucket", "web with an index"], indirect=True)
def test_stale_consolidated_metadata_hides_no_array(tmp_path, publish):
    save(tmp_path / "a.zarr", NOISE[0])
    zarr.consolidate_metadata(tmp_path / "a.zarr", path="train")
    zarr.create_array(tmp_path / "a.zarr", name="train/y", data=NOISE[1])
    dataset = ts.import_dataset(publish("a.zarr"), tmp_path / "out")
    assert column(dataset, "train/y") == NOISE[1].tolist()


@pytest.mark.parametrize("layout", [{}, {"shards": (10,)}])
def test_a_lost_or_unwritten_chunk_is_refused(tmp_path, publish, layout):
    array = save(tmp_path / "a.zarr", NOISE[0], **layout)
    assert len(ts.import_dataset(publish("a.zarr"), tmp_path / "whole")) == 20
    array[15:] = 0
    with pytest.raises(ts.UnstorableError, match="1 of its chunks aren't stored"):
        ts.import_dataset(publish("a.zarr"), tmp_path / "out")
    array[:] = NOISE[0]
    (tmp_path / "a.zarr/train/x/c/0").unlink()
    with pytest.raises(ts.UnstorableError, match="of its chunks aren't stored"):
        ts.import_dataset(publish("a.zarr"), tmp_path / "out")


@pytest.mark.parametrize(("x", "fill"), [(NOISE, 0), (NOISE, 1), (NOISE > -2, False)])
def test_scattered_chunks_that_a_dense_array_lacks_are_refused(tmp_path, x, fill):
    save(tmp_path / "a.zarr", x, chunks=(5, 5), fill_value=fill)
    for key in ("0/1", "2/3"):
        (tmp_path / "a.zarr/train/x/c" / key).unlink()
    with pytest.raises(ts.UnstorableError, match="2 of its chunks aren't stored"):
        ts.import_dataset(tmp_path / "a.zarr", tmp_path / "out")


def test_padding_and_rare_flags_need_no_chunks(tmp_path):
    lengths = np.repeat([3, 7, 12, 18], 5)
    x, failed = NOISE * (np.arange(20) < lengths[:, None]), np.arange(20) == 3
    save(tmp_path / "a.zarr", x, chunks=(5, 5))
    zarr.create_array(tmp_path / "a.zarr", name="failed", data=failed, chunks=(5,))
    dataset = ts.import_dataset(tmp_path / "a.zarr", tmp_path / "out")
    assert column(dataset, "train/x") == x.tolist() and column(dataset, "failed") == failed.tolist()


def test_an_array_that_lost_its_metadata_is_not_left_out(tmp_path):
    save(tmp_path / "a.zarr", NOISE[0])
    shutil.copytree(tmp_path / "a.zarr/train/x/c", tmp_path / "a.zarr/train/y/c")
    with pytest.raises(ts.UnstorableError, match="'train/y': it has chunks, but no"):
        ts.import_dataset(tmp_path / "a.zarr", tmp_path / "out")
    assert len(ts.import_dataset(tmp_path / "a.zarr", tmp_path / "out", select="train/x")) == 20


@pytest.mark.parametrize("status", [403, 503])
def test_a_web_server_may_refuse_to_list_but_not_fail_to(tmp_path, cli, status):
    save(tmp_path / "a.zarr", NOISE[0])
    with serving(tmp_path) as server:
        server.faults = {"a.zarr": [status] * 99, "a.zarr/": [status] * 99}
        done = cli("import", f"{server.url}/a.zarr", tmp_path / "out")
    assert "20 traces" in done.out if status == 403 else "503" in done.err
