import pickle
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr

import tracestore as ts
from tests.support import shelves
from tracestore.interop.arrays import importer

RANDOM = np.random.default_rng(0)
ARRAYS = {"theta": RANDOM.normal(size=(50, 2)), "x": RANDOM.normal(size=(50, 3, 4)).astype("f4")}


def npy(folder):
    np.save(folder / "theta.npy", np.asfortranarray(ARRAYS["theta"]))
    np.save(folder / "x.npy", ARRAYS["x"])
    return folder


def records(folder):
    table = np.empty(50, [("theta", "f8", 2), ("x", ">f4", (3, 4))])
    table["theta"], table["x"] = ARRAYS.values()
    np.save(folder / "a.npy", table)
    return folder / "a.npy"


def hdf5(folder):
    with h5py.File(folder / "a.h5", "w") as file:
        for name, array in ARRAYS.items():
            file.create_dataset(name, data=array, compression="gzip", chunks=(4, *array.shape[1:]))
    return folder / "a.h5"


def zarr3(folder, version=3):
    group = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=version)
    for name, array in ARRAYS.items():
        group.create_array(name, data=array, chunks=(9, *array.shape[1:]))
    return folder / "*.zarr"


def zarr2(folder):
    zarr3(folder, 2)
    return (folder / "a.zarr").rename(folder / "store")


def pt(folder):
    torch.save(
        {name: torch.tensor(a, requires_grad=True) for name, a in ARRAYS.items()}, folder / "a.pt"
    )
    return folder / "a.pt"


def two_pt(folder):
    for name, array in ARRAYS.items():
        torch.save(torch.tensor(array), folder / f"{name}.pt")
    return folder


def parquet(folder):
    x = pa.FixedShapeTensorArray.from_numpy_ndarray(ARRAYS["x"])
    table = pa.table({"theta": ARRAYS["theta"].tolist(), "x": x})
    pq.write_table(table, folder / "a.parquet", row_group_size=13)
    return folder / "a.parquet"


def assert_holds(dataset):
    for name, stacked in dataset.stack(ARRAYS).items():
        torch.testing.assert_close(stacked, torch.tensor(ARRAYS[name]), rtol=0, atol=0)


@pytest.mark.parametrize("save", [npy, records, hdf5, zarr3, zarr2, pt, two_pt, parquet])
def test_every_format_gives_the_arrays_and_resumes(tmp_path, monkeypatch, save):
    monkeypatch.setattr(importer, "_PIECE_ROWS", 7)
    monkeypatch.setattr(importer, "_PART_ROWS", 20)
    (tmp_path / "in").mkdir()
    source, path = save(tmp_path / "in"), tmp_path / "out"

    def stop(done, total):
        if done > 25:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ts.import_dataset(source, path, latents="theta", progress=stop)
    [first] = shelves(path)
    written = first.stat().st_mtime_ns
    moved = (tmp_path / "in").rename(tmp_path / "moved") / source.relative_to(tmp_path / "in")
    dataset = ts.import_dataset(moved, path, latents="theta")
    assert_holds(dataset)
    assert [v.kind for v in dataset[0].variables] == ["controlled", "observed"]
    assert len(shelves(path)) == 3 and first.stat().st_mtime_ns == written


def test_workers_share_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "_PART_ROWS", 20)
    assert_holds(ts.import_dataset(hdf5(tmp_path), tmp_path / "out", workers=2))


@pytest.mark.parametrize(("save", "name"), [(hdf5, "a.h5"), (zarr3, "a.zarr"), (npy, "*.npy")])
def test_at_a_url(tmp_path, save, name):
    import fsspec

    save(tmp_path)
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    assert_holds(ts.import_dataset(f"memory://{tmp_path.name}/{name}", tmp_path / "out"))


@pytest.mark.parametrize(
    "pattern", ["run{run}/{name}.npy", "all/{name}_{run}.npy", "{name}/{run}.npy"]
)
def test_the_files_of_each_folder_or_batch_go_together(tmp_path, pattern):
    for run in (1, 2):
        for name, value in (("theta", run), ("x", 10 * run)):
            path = tmp_path / pattern.format(run=run, name=name)
            path.parent.mkdir(exist_ok=True)
            np.save(path, [value] * run)
    dataset = ts.import_dataset(tmp_path / "*/*.npy", tmp_path / "out", latents="theta")
    assert [(t["theta"], t["x"]) for t in dataset] == [(1, 10), (2, 20), (2, 20)]


def test_hdf5_groups_text_and_attributes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train/x"], file["label"], file["seed"] = np.eye(3), ["a", "é", ""], 5
        file.attrs["code"], file["train/x"].attrs["units"] = np.bytes_(b"v2"), "m"
    dataset = ts.import_dataset(tmp_path / "a.h5", tmp_path / "out", rename={"train/x": "x"})
    assert [trace["label"] for trace in dataset] == ["a", "é", ""]
    assert dataset[1]["x"].tolist() == [0, 1, 0]
    assert dataset.metadata == {"code": "v2", "seed": 5, "train/x.units": "m"}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda f: f.create_dataset("y", (3,), "f4"), "never written"),
        (lambda f: f.create_dataset("y", (3,), "f4", external="gone"), "other files"),
        (lambda f: f.update(y=h5py.ExternalLink("other.h5", "/y")), "a link to other.h5"),
    ],
)
def test_hdf5_values_that_are_not_in_the_file(tmp_path, make, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.eye(3)
        make(file)
    with pytest.raises(ts.UnstorableError, match=message):
        ts.import_dataset(tmp_path / "a.h5", tmp_path / "out")
    assert len(ts.import_dataset(tmp_path / "a.h5", tmp_path / "out", select="x")) == 3


class Touch:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_pickle_is_run(tmp_path):
    from numcodecs import Pickle

    torch.save({"x": torch.ones(3), "code": Touch(tmp_path / "ran")}, tmp_path / "a.pt")
    zarr.create_array(tmp_path / "a.zarr", shape=3, dtype="f4", zarr_format=2, compressors=Pickle())
    (tmp_path / "a.zarr/0").write_bytes(pickle.dumps(Touch(tmp_path / "ran")))
    for name in ("a.pt", "a.zarr"):
        with pytest.raises(ts.TraceStoreError, match="pickled objects|'pickle'"):
            ts.import_dataset(tmp_path / name, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


def test_a_pair_of_tensors(tmp_path):
    torch.save((torch.ones(3).bfloat16(), torch.eye(3)), tmp_path / "a.pt")
    rename = {"0": "theta", "1": "x"}
    dataset = ts.import_dataset(tmp_path / "a.pt", tmp_path / "out", rename=rename, latents="theta")
    assert dataset[2]["theta"].dtype is torch.bfloat16 and dataset[2]["x"].tolist() == [0, 0, 1]


def test_a_parquet_file_from_pandas(tmp_path, cli):
    frame = pd.DataFrame({f"theta_{n}": [n, -n, 0] for n in (10, 2, 1)}, index=[7, 3, 4])
    frame["y"], frame["model"] = [1.5, np.nan, 2], pd.Categorical(["a", "b", None])
    frame["day"], frame["run"] = pd.Timestamp("2024-02-01").date(), [{"a": 1, "b": 2}] * 3
    frame.to_parquet(tmp_path / "a.parquet")
    flags = ["--group", "theta=theta_*", "--latent", "theta", "--tag", "run.a"]
    assert cli("import", tmp_path / "a.parquet", tmp_path / "out", *flags).status == 0
    dataset = ts.OfflineDataset(tmp_path / "out")
    assert set(dataset.addresses) == {"theta", "y", "model", "day", "run.a", "run.b"}
    trace = dataset[1]
    assert trace["theta"].tolist() == [-1, -2, -10] and trace["y"].isnan()
    assert (trace["model"], trace["day"], trace["run.b"]) == ("b", "2024-02-01", 2)
    assert trace.variable("run.a").kind == "tag" and dataset[2]["model"] is None


@pytest.mark.parametrize(
    ("column", "message"),
    [([1, 2, None], "row 2 of 'x' has no value"), ([[1, 2], [3], [4, 5, 6]], "row 1 of 'x' lacks")],
)
def test_parquet_rows_that_do_not_fit(tmp_path, column, message):
    pq.write_table(pa.table({"x": column}), tmp_path / "a.parquet")
    with pytest.raises(ts.UnstorableError, match=message):
        ts.import_dataset(tmp_path / "a.parquet", tmp_path / "out")


@pytest.mark.parametrize("save", [records, hdf5, pt, parquet])
def test_a_truncated_file_is_named(tmp_path, save):
    path = save(tmp_path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ts.TraceStoreError, match=path.name):
        ts.import_dataset(path, tmp_path / "out")


@pytest.mark.parametrize(("save", "module"), [(hdf5, "h5py"), (zarr3, "zarr")])
def test_a_missing_library_gives_the_command(tmp_path, monkeypatch, cli, save, module):
    source = save(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    assert f"`pip install {module}`" in cli("import", source, tmp_path / "out").err


def test_an_array_that_a_killed_job_left_half_written(tmp_path, caplog):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (8, 3), "f4", chunks=(2, 3))[:3] = 1
        file.create_dataset("sparse", (8,), "i4", chunks=(2,), fillvalue=-1)[0] = 1
    with pytest.raises(ts.UnstorableError, match="'x': 2 of its chunks were never written"):
        ts.import_dataset(tmp_path / "a.h5", tmp_path / "out")
    assert (
        ts.import_dataset(tmp_path / "a.h5", tmp_path / "out", select="sparse")[7]["sparse"] == -1
    )
    zarr.create_array(tmp_path / "whole.zarr", data=np.ones(10), chunks=(2,), shards=(4,))
    ts.import_dataset(tmp_path / "whole.zarr", tmp_path / "whole")
    assert "chunks" not in caplog.text
    array = zarr.create_array(tmp_path / "x.zarr", shape=8, dtype="i4", chunks=(2,), fill_value=-1)
    array[:3] = 1
    assert ts.import_dataset(tmp_path / "x.zarr", tmp_path / "zarr")[7]["x"] == -1
    assert "2 of its chunks aren't stored, and read as -1" in caplog.text


def test_a_group_for_each_simulation_is_not_read_across(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for n in range(3):
            file[f"sim{n}/theta"], file[f"sim{n}/x"] = np.ones(2), np.ones(25)
    torch.save({n: (torch.ones(2), torch.ones(25)) for n in range(3)}, tmp_path / "a.pt")
    for name in ("a.h5", "a.pt"):
        with pytest.raises(ts.NotStackableError, match="If each is a simulation"):
            ts.import_dataset(tmp_path / name, tmp_path / "out")


def test_a_transposed_array_is_not_taken_for_a_shared_one(tmp_path):
    np.savez(tmp_path / "a.npz", theta=np.ones((50, 2)), y=np.ones(50), x=np.ones((7, 50)))
    with pytest.raises(ts.NotStackableError, match="'x' has the shape .7, 50.*transpose"):
        ts.import_dataset(tmp_path / "a.npz", tmp_path / "out", latents="theta")


def test_strings_of_any_length_in_a_compound_array(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["run"] = np.array([(1, "é")], [("n", "i4"), ("note", h5py.string_dtype())])
    assert ts.import_dataset(tmp_path / "a.h5", tmp_path / "out")[0]["run.note"] == "é"


def test_partitioned_parquet(tmp_path):
    table = pd.DataFrame({"x": [1.0, 2.0], "round": [1, 2]})
    table.to_parquet(tmp_path / "a.parquet", partition_cols=["round"])
    for source in ("a.parquet", "a.parquet/*/*.parquet"):
        dataset = ts.import_dataset(tmp_path / source, tmp_path / "out")
    assert dataset.stack("round")["round"].tolist() == [1, 2]
