"""Imports that would leave out, misread or mix up data are right or refused."""

import io
import re
import tarfile
import zipfile

import fsspec
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import torch
import zarr
import zstandard

import tracestore as ts
from tests.interop.test_importing_again import as_released
from tests.support import shelves
from tracestore.interop.arrays import importer, partitions

FRAME = pd.DataFrame({"z": np.arange(20.0), "y": np.arange(20.0)})
NOISE = np.random.default_rng(0).normal(size=(20, 20))


def column(dataset, name):
    return dataset.stack([name])[name].tolist()


def write(frame, path):
    frame.to_csv(path) if path.suffix == ".csv" else frame.to_parquet(path)
    return path


@pytest.mark.parametrize("suffixes", [("csv", "csv"), ("parquet", "parquet"), ("csv", "parquet")])
def test_files_are_paired_only_where_their_indexes_agree(tmp_path, suffixes):
    z, y = tmp_path / f"z.{suffixes[0]}", tmp_path / f"y.{suffixes[1]}"
    mixed = FRAME.sample(frac=1, random_state=0)
    for first, second in ((FRAME, mixed), (FRAME[1:], FRAME[:-1])):
        with pytest.raises(ts.NotStackableError, match="the index of .*z.* differ"):
            ts.import_dataset([write(first[["z"]], z), write(second[["y"]], y)], tmp_path / "out")
    files = [write(mixed[["z"]], z), write(mixed[["y"]], y)]
    dataset = ts.import_dataset(files, tmp_path / "out")
    assert column(dataset, "z") == column(dataset, "y") == mixed["z"].tolist()
    np.save(tmp_path / "z.npy", FRAME["z"])
    with pytest.raises(ts.NotStackableError, match="shuffled"):
        ts.import_dataset([tmp_path / "z.npy", y], tmp_path / "other")


@pytest.mark.parametrize("heat", [range(10, 40, 10), [10, 25, 30]])
def test_a_named_index_is_a_column_that_paired_files_share(tmp_path, heat):
    frame = FRAME[:3].set_axis(pd.Index(heat, name="heat"))
    files = [write(frame[[name]], tmp_path / f"{name}.parquet") for name in "zy"]
    dataset = ts.import_dataset(files, tmp_path / "out", latents="heat")
    assert column(dataset, "heat") == list(heat) and column(dataset, "y") == [0, 1, 2]


def test_the_index_of_a_shared_table_is_not_compared(tmp_path):
    files = [
        write(FRAME, tmp_path / "a.csv"),
        write(pd.DataFrame({"t": [1, 2]}), tmp_path / "t.csv"),
    ]
    assert ts.import_dataset(files, tmp_path / "out").metadata == {"t": [1, 2]}


def test_rows_of_empty_cells_do_not_shift_one_file_against_another(tmp_path):
    (tmp_path / "theta.csv").write_text("a,b\n1,1\n,\n3,3\n")
    (tmp_path / "x.csv").write_text("u,v\n,\n2,2\n3,3\n")
    with pytest.raises(ts.NotStackableError, match="rows of empty cells"):
        ts.import_dataset(tmp_path / "*.csv", tmp_path / "out")
    (tmp_path / "x.csv").write_text("u,v\n1,1\n,\n3,3\n,\n")
    assert column(ts.import_dataset(tmp_path / "*.csv", tmp_path / "out"), "u") == [1, 3]


def test_files_with_different_arrays_do_not_become_half_traces(tmp_path):
    np.savez(tmp_path / "params.npz", z=FRAME["z"]), np.savez(tmp_path / "curves.npz", y=FRAME["y"])
    dataset = ts.import_dataset(tmp_path / "*.npz", tmp_path / "out", latents="z")
    assert column(dataset, "z") == column(dataset, "y") == list(range(20))
    (tmp_path / "z.csv").write_text("run,z\n1,1\n2,2\n")
    (tmp_path / "y.csv").write_text("run,y\n2,2\n1,1\n")
    with pytest.raises(ts.NotStackableError, match="both have 'run'"):
        ts.import_dataset(tmp_path / "*.csv", tmp_path / "other")


@pytest.mark.parametrize("name", ["x.csv", "x.txt", "x.mat", "more/theta.npy", "x.zarr/.zarray"])
def test_a_folder_with_other_data_is_refused(tmp_path, name):
    (tmp_path / "in" / name).parent.mkdir(parents=True)
    np.save(tmp_path / "in/theta.npy", np.arange(3.0))
    (tmp_path / "in/README.txt").write_text("Runs of March\n2024\n")
    (tmp_path / "in/run.py").touch()
    assert len(ts.import_dataset(tmp_path / "in", tmp_path / "in/out")) == 3
    (tmp_path / "in" / name).write_text("x\n1\n2\n3\n")
    with pytest.raises(ValueError, match=f"also holds '{name.removesuffix('/.zarray')}"):
        ts.import_dataset(tmp_path / "in", tmp_path / "out")


def partitioned(folder):
    frame = pd.DataFrame({"y": 0.5, "heat": [1, 1, 2.5, 2.5], "kind": ["a/b", "c"] * 2})
    frame.to_parquet(folder / "a", partition_cols=["heat", "kind"], index=False)
    return folder / "a/*/*/*.parquet"


def test_partition_columns_are_imported(tmp_path):
    dataset = ts.import_dataset(partitioned(tmp_path), tmp_path / "out", latents="heat")
    found = [(trace["heat"], trace["kind"]) for trace in dataset]
    assert found == [(1, "a/b"), (1, "c"), (2.5, "a/b"), (2.5, "c")]


def test_an_import_of_the_last_release_goes_on_as_it_began(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "_PART_ROWS", 10)
    (tmp_path / "heat=1").mkdir()
    path = write(FRAME, tmp_path / "heat=1/a.parquet")

    def stop(done, total):
        if shelves(tmp_path / "out"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        as_released(patch)
        patch.setattr(partitions, "_named_by_folders", lambda file: {})
        ts.import_dataset(path, tmp_path / "out", progress=stop)
    dataset = ts.import_dataset(path, tmp_path / "out")
    assert sorted(dataset.addresses) == ["y", "z"] and column(dataset, "z") == list(range(20))


def test_links_within_an_hdf5_file_are_followed(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["raw/sim"] = np.ones((5, 3)), np.arange(5)
        file["a/alias"], file["z"] = file["x"], h5py.SoftLink("/raw/sim")
        file["raw/loop"], file["gone"] = h5py.SoftLink("/"), h5py.SoftLink("/nothing")
    dataset = ts.import_dataset(tmp_path / "a.h5", tmp_path / "one", select=["x", "z"])
    assert sorted(dataset.addresses) == ["x", "z"] and column(dataset, "z") == list(range(5))
    # Under its other name, the latent would be an observation too.
    dataset = ts.import_dataset(tmp_path / "a.h5", tmp_path / "two", latents="z")
    assert sorted(dataset.addresses) == ["a/alias", "x", "z"]


def test_an_array_a_few_rows_short_is_not_taken_for_an_axis(tmp_path):
    np.savez(tmp_path / "a.npz", x=NOISE[:, :19], y=NOISE[0, :19])
    with pytest.raises(ts.NotStackableError, match="'y' has 19 rows.*--shared 'y'"):
        ts.import_dataset(tmp_path / "a.npz", tmp_path / "out")
    np.savez(tmp_path / "a.npz", x=NOISE[:, :19], t=np.arange(19))
    assert ts.import_dataset(tmp_path / "a.npz", tmp_path / "out").metadata["t"] == [*range(19)]


def test_an_axis_as_long_as_the_dataset_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=NOISE, y=NOISE[0], t=np.arange(20))
    with pytest.raises(ts.NotStackableError, match="--shared 't'"):
        ts.import_dataset(tmp_path / "a.npz", tmp_path / "out")
    dataset = ts.import_dataset(tmp_path / "a.npz", tmp_path / "one", shared="t")
    assert dataset.metadata == {"t": [*range(20)]} and column(dataset, "y") == NOISE[0].tolist()
    dataset = ts.import_dataset(tmp_path / "a.npz", tmp_path / "two", select=["x", "t"])
    assert column(dataset, "t") == [*range(20)]


def test_batches_and_rows_are_not_read_side_by_side(tmp_path):
    for name in ("theta_1", "theta_2", "x_1"):
        np.save(tmp_path / f"{name}.npy", np.arange(3))
    with pytest.raises(ts.NotStackableError, match="'theta_1', 'theta_2' may be batches"):
        ts.import_dataset(tmp_path / "*.npy", tmp_path / "out")
    assert len(ts.import_dataset(tmp_path / "*.npy", tmp_path / "out", latents="theta_1")) == 3
    torch.save({"z": list(torch.ones(5, 30))}, tmp_path / "a.pt")
    with pytest.raises(ts.NotStackableError, match="'z/0', .* may be rows"):
        ts.import_dataset(tmp_path / "a.pt", tmp_path / "other")


@pytest.mark.parametrize("format", ["parquet", "hdf5", "webdataset"])
@pytest.mark.parametrize("select", [["y"], ["y", "n"]])
def test_a_selection_keeps_the_weights(tmp_path, format, select):
    weights = [0.5, -1.0, -np.inf]
    with ts.TraceWriter(tmp_path / "raw") as writer:
        for weight in weights:
            variables = [ts.Variable(n, torch.ones(()), kind="observed") for n in "xy"]
            writer.add(ts.Trace([*variables, ts.Variable("n", "a", kind="tag")], weight))
    files = ts.export_dataset(tmp_path / "raw", tmp_path / "seed=1", format=format)
    assert len(ts.import_dataset(files, tmp_path / "whole")) == 3
    dataset = ts.import_dataset(files, tmp_path / "out", select=select)
    assert [trace.log_importance_weight for trace in dataset] == weights
    assert {*dataset.addresses} - {"__key__"} == {*select}


def test_a_cut_zst_file_is_refused(tmp_path):
    rows = [b"%d,%r\n" % pair for pair in enumerate(NOISE.ravel().tolist())]
    first, second = zstandard.compress(b"z,y\n" + rows[0]), zstandard.compress(b"".join(rows[1:]))
    for size in (3, len(second) // 2, len(second) - 1):
        (tmp_path / "a.csv.zst").write_bytes(first + second[:size])
        with pytest.raises(ts.CorruptDatasetError, match="a.csv.zst: it is damaged.*Truncated"):
            ts.import_dataset(tmp_path / "a.csv.zst", tmp_path / "out")
    (tmp_path / "a.csv.zst").write_bytes(first + second)
    assert len(ts.import_dataset(tmp_path / "a.csv.zst", tmp_path / "out")) == 400


@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2}, {"shards": (4,)}, {"shards": (16,)}])
def test_missing_chunks_of_a_zarr_array_are_refused(tmp_path, layout):
    array = zarr.create_array(tmp_path / "x.zarr", shape=(9,), dtype="f4", chunks=(2,), **layout)
    array[:8] = 1
    with pytest.raises(ts.UnstorableError, match="1 of its chunks aren't stored"):
        ts.import_dataset(tmp_path / "x.zarr", tmp_path / "out")
    array.with_config({"write_empty_chunks": True})[:] = array[:]
    assert column(ts.import_dataset(tmp_path / "x.zarr", tmp_path / "out"), "x") == [1] * 8 + [0]


@pytest.mark.parametrize("text", ["a;b\n1;12.000\n2;3.500\n", "a\tb\n1\t12.000\n2\t950\n"])
def test_a_point_that_may_mark_thousands_is_refused(tmp_path, cli, text):
    (tmp_path / "a.csv").write_text(text)
    done = cli("import", tmp_path / "a.csv", tmp_path / "out")
    assert "line 2 has '12.000'" in done.err and "--decimal ." in done.err
    assert cli("import", tmp_path / "a.csv", tmp_path / "out", "--decimal", ".").status == 0
    assert ts.OfflineDataset(tmp_path / "out")[0]["b"] == 12


@pytest.mark.parametrize("text", ["a,b\n1,12.000\n2,9\n", "a;b\n1;12.000\n0.125;9\n", "b\n12.000"])
def test_a_point_that_is_the_decimal_mark_needs_no_flag(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert ts.import_dataset(tmp_path / "a.csv", tmp_path / "out")[0]["b"] == 12


def test_an_address_never_becomes_a_path_in_an_export(tmp_path):
    prior, names = torch.distributions.Normal(0.0, 1.0), ["../../x", "/x", "..\\x", "C:x", ".."]
    with ts.TraceWriter(tmp_path / "raw") as writer:
        writer.add(ts.Trace([ts.Variable(name, torch.ones(()), prior) for name in [*names, "a/b"]]))
    [shard] = ts.export_dataset(tmp_path / "raw", tmp_path / "shards")
    with tarfile.open(shard) as archive:
        files = [archive.extractfile(m).read() for m in archive if m.name.endswith(".npz")]
    members = [name for data in files for name in zipfile.ZipFile(io.BytesIO(data)).namelist()]
    plain = {name for name in members if not name.startswith("#")}
    assert plain - {"...npy"} == {"a/b.npy", "a/b/loc.npy", "a/b/scale.npy"}
    assert list(ts.import_dataset(shard, tmp_path / "out")) == [
        *ts.OfflineDataset(tmp_path / "raw")
    ]


@pytest.mark.parametrize("name", ["seed.txt", "logs/loss.txt", "logs/0/metrics.csv", "nets/a.pt"])
def test_logs_and_checkpoints_in_a_folder_are_left_out(tmp_path, caplog, name):
    (tmp_path / "in" / name).parent.mkdir(parents=True)
    np.save(tmp_path / "in/theta.npy", np.arange(3.0))
    (tmp_path / "in" / name).write_text("42\n" if name == "seed.txt" else "1,0.5\n2,0.25\n")
    assert column(ts.import_dataset(tmp_path / "in", tmp_path / "out"), "theta") == [0, 1, 2]
    assert f"also holds {name!r}" in caplog.text


def test_more_tables_in_a_subfolder_are_refused(tmp_path):
    (tmp_path / "in/more").mkdir(parents=True)
    write(FRAME, tmp_path / "in/a.csv"), write(FRAME + 1, tmp_path / "in/more/b.csv")
    with pytest.raises(ValueError, match="also holds 'more/b.csv'"):
        ts.import_dataset(tmp_path / "in", tmp_path / "out")


def test_a_folder_named_after_several_settings_is_no_partition(tmp_path):
    (tmp_path / "lr=0.1,n=5").mkdir()
    dataset = ts.import_dataset(write(FRAME, tmp_path / "lr=0.1,n=5/a.parquet"), tmp_path / "out")
    assert sorted(dataset.addresses) == ["y", "z"]


def test_numbered_arrays_as_long_as_the_latent_lie_side_by_side(tmp_path):
    for number, name in enumerate(("theta", "x1", "x2", "chi2")):
        np.save(tmp_path / f"{name}.npy", NOISE[number])
    dataset = ts.import_dataset(tmp_path / "*.npy", tmp_path / "one", latents="theta")
    assert column(dataset, "x2") == NOISE[2].tolist()
    torch.save({"z": torch.ones(20), "x": list(torch.tensor(NOISE[:3]))}, tmp_path / "a.pt")
    dataset = ts.import_dataset(tmp_path / "a.pt", tmp_path / "two", latents="z")
    assert column(dataset, "x/2") == NOISE[2].tolist()
    torch.save({"z": torch.ones(5), "x": list(torch.ones(5, 5))}, tmp_path / "a.pt")
    with pytest.raises(ts.NotStackableError, match="may be rows"):
        ts.import_dataset(tmp_path / "a.pt", tmp_path / "three", latents="z")


@pytest.mark.parametrize("layout", [{}, {"shards": (4, 4)}])
def test_a_sparse_zarr_array_is_told_from_an_unfinished_one(tmp_path, layout):
    group, images = zarr.open_group(tmp_path / "a.zarr"), np.eye(6, dtype="f4")
    group.create_array("failed", data=np.zeros(6, bool))
    group.create_array("seed", shape=(), dtype="i8")[()] = 0
    array = group.create_array("x", shape=(6, 6), dtype="f4", chunks=(2, 2), **layout)
    for written in (images[:4], np.ones((6, 6)) - np.pad(np.ones((2, 2)), (4, 0))):
        array[: len(written)] = written
        with pytest.raises(ts.UnstorableError, match="'x': . of its chunks aren't stored"):
            ts.import_dataset(tmp_path / "a.zarr", tmp_path / "out")
    array[:] = images
    dataset = ts.import_dataset(tmp_path / "a.zarr", tmp_path / "out")
    assert column(dataset, "x") == images.tolist() and column(dataset, "failed") == [False] * 6
    assert dataset.metadata == {"seed": 0}


def test_a_bucket_with_data_in_a_subfolder_is_refused(tmp_path):
    (tmp_path / "in/more").mkdir(parents=True)
    np.save(tmp_path / "in/x.npy", NOISE), np.save(tmp_path / "in/more/x.npy", -NOISE)
    fsspec.filesystem("memory").put(str(tmp_path / "in"), f"/{tmp_path.name}", recursive=True)
    with pytest.raises(ValueError, match="also holds 'more/x.npy'"):
        ts.import_dataset(f"memory://{tmp_path.name}", tmp_path / "out")


@pytest.mark.parametrize(
    "name", ["x.npy.gz", "x.h5.zst", "b.tar.xz", "b.tzst", "x.jsonl", "x.safetensors"]
)
def test_a_folder_with_data_that_no_importer_reads_is_refused(tmp_path, name):
    np.save(tmp_path / "theta.npy", NOISE), (tmp_path / name).touch()
    with pytest.raises(ValueError, match=f"also holds '{name}'"):
        ts.import_dataset(tmp_path, tmp_path / "out")


def test_files_of_unknown_kinds_are_named_wherever_they_are(tmp_path, caplog):
    (tmp_path / "raw").mkdir()
    np.save(tmp_path / "theta.npy", NOISE), (tmp_path / "raw/x.bin").touch()
    for _ in range(2):  # The destination's own files are no news.
        caplog.clear()
        ts.import_dataset(tmp_path, tmp_path / "out")
        assert "also holds 'raw/x.bin', which" in caplog.text


def test_the_patterns_that_an_error_advises_cover_every_file(tmp_path):
    for number, name in enumerate(["a/1.npz", "b/late/2.npz", "c/3.npz"]):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        np.savez(tmp_path / "in" / name, x=NOISE[number])
    (tmp_path / "in/_SUCCESS").touch(), (tmp_path / "in/c/plot.png").touch()
    with pytest.raises(ts.DatasetNotFoundError) as error:
        ts.import_dataset(tmp_path / "in", tmp_path / "out")
    assert len(ts.import_dataset(re.findall("'(.*?)'", str(error.value)), tmp_path / "out")) == 60


def test_partition_columns_of_text_tables_are_imported(tmp_path):
    table = pa.table({"y": NOISE[0, :4], "heat": [1, 1, 2, 2], "day": [5] * 4})
    folders = {"partitioning": ["day", "heat"], "partitioning_flavor": "hive"}
    pyarrow.dataset.write_dataset(table, tmp_path / "in", format="csv", **folders)
    dataset = ts.import_dataset(tmp_path / "in/*/*/*.csv", tmp_path / "out", latents="heat")
    assert column(dataset, "heat") == [1, 1, 2, 2] and column(dataset, "y") == NOISE[0, :4].tolist()
    assert dataset[0]["day"] == 5 and dataset[0].variable("day").kind == "tag"


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_tables_in_one_partition_are_paired(tmp_path, suffix):
    for day in (1, 2):
        (folder := tmp_path / f"day={day}/z=9").mkdir(parents=True)
        write(FRAME[["z"]] + day, folder / f"a{suffix}"), write(FRAME[["y"]], folder / f"b{suffix}")
        write(pd.DataFrame({"t": [1, 2]}), folder / f"t{suffix}")
    dataset = ts.import_dataset(tmp_path / f"*/*/*{suffix}", tmp_path / "out", latents="z")
    assert column(dataset, "z") == [*range(1, 21), *range(2, 22)]
    assert column(dataset, "day") == [1] * 20 + [2] * 20 and dataset.metadata == {"t": [1, 2]}


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize("select", [[], ["y"]])
def test_weights_survive_a_program_that_drops_the_description(tmp_path, suffix, select):
    frame = FRAME.assign(log_importance_weight=NOISE[0].round(3))
    dataset = ts.import_dataset(
        write(frame, tmp_path / f"a{suffix}"), tmp_path / "o", select=select
    )
    assert [trace.log_importance_weight for trace in dataset] == NOISE[0].round(3).tolist()


@pytest.mark.parametrize("format", ["hdf5", "parquet", "webdataset"])
def test_no_name_becomes_a_path_in_any_export(tmp_path, format):
    names = ["../../x", "/x", "..\\x", "C:x", "..", ".", "./x", "a//b", ".. /x", "a/", "a/../../x"]
    prior, kinds = torch.distributions.Normal(0.0, 1.0), ["controlled", "observed", "tag"]
    for kind in kinds:
        with ts.TraceWriter(tmp_path / kind / "raw") as writer:
            own = None if kind == "tag" else prior
            writer.add(ts.Trace([ts.Variable(n, torch.ones(()), own, kind=kind) for n in names]))
        [file] = ts.export_dataset(tmp_path / kind / "raw", tmp_path / kind / "a", format=format)
        paths = []
        if format == "hdf5":
            with h5py.File(file) as root:
                assert all(isinstance(node, h5py.Dataset) for node in root.values())
        elif format == "webdataset":
            with tarfile.open(file) as archive:
                for member in archive:
                    data, paths = (
                        io.BytesIO(archive.extractfile(member).read()),
                        [*paths, member.name],
                    )
                    paths += zipfile.ZipFile(data).namelist() if ".npz" in member.name else []
        for path in paths:
            assert not re.search(r"\\|:|(^|/)[. ]*/", path)
        imported = ts.import_dataset(file, tmp_path / kind / "out")
        assert list(imported) == list(ts.OfflineDataset(tmp_path / kind / "raw"))
    assert {path.name for path in tmp_path.glob("*/*")} == {"raw", "a", "out"}


@pytest.mark.parametrize("width", [2, 3])
def test_unnamed_arrays_of_parameters_and_outputs_do_not_follow_one_another(tmp_path, width):
    np.savez(tmp_path / "theta.npz", NOISE[:, :2]), np.savez(tmp_path / "x.npz", -NOISE[:, :width])
    with pytest.raises(ts.NotStackableError, match="both hold only 'arr_0'"):
        ts.import_dataset(tmp_path / "*.npz", tmp_path / "out")
    for number in range(2):
        np.savez(tmp_path / f"run{number}.npz", NOISE + number)
    assert len(ts.import_dataset(tmp_path / "run*.npz", tmp_path / "out")) == 40


@pytest.mark.parametrize("common", [np.array(7), np.arange(20) * 3])
def test_files_that_repeat_a_seed_or_their_ids_are_paired(tmp_path, common):
    np.savez(tmp_path / "theta.npz", theta=NOISE[0], common=common)
    np.savez(tmp_path / "x.npz", x=NOISE[1], common=common + 1)
    with pytest.raises(ts.NotStackableError, match="both have 'common'"):
        ts.import_dataset(tmp_path / "*.npz", tmp_path / "out")
    np.savez(tmp_path / "x.npz", x=NOISE[1], common=common)
    dataset = ts.import_dataset(tmp_path / "*.npz", tmp_path / "out", latents="theta")
    assert [column(dataset, name) for name in ("theta", "x")] == NOISE[:2].tolist()


def test_tables_with_one_column_of_ids_are_paired(tmp_path):
    (tmp_path / "theta.csv").write_text("run,theta\na,1.5\nb,2.5\n")
    (tmp_path / "x.csv").write_text("run,x\na,3.5\nb,4.5\n")
    dataset = ts.import_dataset(tmp_path / "*.csv", tmp_path / "out")
    assert [(t["run"], t["theta"], t["x"]) for t in dataset] == [("a", 1.5, 3.5), ("b", 2.5, 4.5)]


def test_a_partitioned_table_is_imported_by_its_folder(tmp_path):
    table = pd.DataFrame({"x": NOISE[0], "heat": np.arange(20) // 5})
    table.to_parquet(tmp_path / "runs.parquet", partition_cols=["heat"])
    dataset = ts.import_dataset(tmp_path / "runs.parquet", tmp_path / "out")
    assert {name: column(dataset, name) for name in table} == table.to_dict("list")
