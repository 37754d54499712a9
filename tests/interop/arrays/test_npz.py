import io
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tracestore as ts
from tracestore.interop import npy
from tracestore.interop.arrays import importer


@pytest.fixture
def arrays():
    random = np.random.default_rng(0)
    return {"theta": random.normal(size=(50, 2)), "x": random.normal(size=(50, 3, 4)).astype("f4")}


def assert_holds(dataset, arrays):
    for name, stacked in dataset.stack(arrays).items():
        assert stacked.numpy().dtype.name == arrays[name].dtype.name
        np.testing.assert_array_equal(stacked.numpy(), arrays[name])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda a: a.astype(">f8")])
def test_arrays_come_back_stacked(tmp_path, monkeypatch, arrays, save, layout):
    monkeypatch.setattr(importer, "_PIECE_ROWS", 7)
    arrays = {name: layout(array) for name, array in arrays.items()}
    save(tmp_path / "a.npz", **arrays)
    dataset = ts.import_dataset(tmp_path / "a.npz", tmp_path / "out", latents="theta")
    assert_holds(dataset, arrays)
    assert [v.kind for v in dataset[0].variables] == ["controlled", "observed"]
    assert len({trace.id for trace in dataset}) == 50


def test_many_files_in_parallel_then_again_then_more(tmp_path, cli, arrays):
    for number in range(3):
        np.savez(tmp_path / f"{number}.npz", t=arrays["theta"] + number, x=arrays["x"], seed=0)
    flags = "--select t --select x --rename t=theta --latent theta --workers 2".split()  # noqa: SIM905
    for _ in range(2):
        assert "100 traces" in cli("import", tmp_path / "{0..1}.npz", tmp_path / "out", *flags).out
    assert cli("import", tmp_path / "2.npz", tmp_path / "out", *flags).status == 0
    dataset = ts.OfflineDataset(tmp_path / "out")
    assert_holds(dataset, {"theta": np.concatenate([arrays["theta"] + n for n in range(3)])})
    assert len(ts.sort_dataset(tmp_path / "out", tmp_path / "sorted")) == 150
    with pytest.raises(ts.JobConflictError, match="latents"):
        ts.import_dataset(tmp_path / "2.npz", tmp_path / "out", select="x")


def test_the_order_of_saving_does_not_change_the_structure(tmp_path):
    (tmp_path / "in").mkdir()
    np.savez(tmp_path / "in/a.npz", a=[1], b=[True])
    np.savez(tmp_path / "in/b.npz", b=[False], a=[2])
    first, second = ts.import_dataset(tmp_path / "in", tmp_path / "out", latents=["a", "b"])
    assert first.structure_hash == second.structure_hash
    assert second["b"].dtype is torch.bool


@pytest.mark.parametrize(
    ("extra", "flags", "message"),
    [
        ({"short": np.zeros(49)}, [], "'short' has 49, 'theta' has 50"),
        ({"things": np.array([{}] * 50)}, [], "'things': it holds pickled objects"),
        ({"days": np.zeros(50, "M8[D]")}, [], "'days': values of datetime64[D]"),
        ({"seed": 3}, ["--latent", "seed"], "'seed' is one value"),
        ({"grid": np.zeros((1000, 1000), "u1")}, ["--latent", "theta"], "'grid' has 1,000"),
        ({}, ["--decimal", ","], "(--decimal) doesn't apply to .npz files"),
        ({}, ["--shared", "t"], "shared names 't', but"),
        ({}, ["--latent", "thetta"], "has only 'theta', 'x'"),
        ({}, ["--latent", "theta", "--select", "x"], "which select leaves out"),
        ({}, ["--rename", "x=theta"], "the same name"),
        ({}, ["--rename", "x"], "expected OLD=NEW"),
        ({}, ["--split", "train"], "(--split) doesn't apply to .npz files"),
        ({}, ["--drop-tag", "x"], "(--drop-tag) doesn't apply to .npz files"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(tmp_path, cli, arrays, extra, flags, message):
    np.savez(tmp_path / "a.npz", **arrays, **extra)
    done = cli("import", tmp_path / "a.npz", tmp_path / "out", *flags)
    assert done.status and message in done.err
    assert not (tmp_path / "out").exists()


def test_one_file_twice_is_refused(tmp_path, arrays):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(ValueError, match="the same arrays"):
        ts.import_dataset([tmp_path / "a.npz"] * 2, tmp_path / "out")


@pytest.mark.parametrize("order", "CF")
def test_damage_is_found_and_the_sound_file_then_imports(tmp_path, order):
    path, x = tmp_path / "a.npz", np.ones((4000, 2), order=order)
    np.savez(path, x=x)
    sound = path.read_bytes()
    path.write_bytes(sound[:-30])
    with pytest.raises(ts.CorruptDatasetError, match="truncated"):
        ts.import_dataset(path, tmp_path / "out")
    path.write_bytes(sound[:30000] + b"\1" + sound[30001:])
    with pytest.raises(ts.CorruptDatasetError, match="a.npz: Bad CRC"):
        ts.import_dataset(path, tmp_path / "out")
    path.write_bytes(sound)
    assert_holds(ts.import_dataset(path, tmp_path / "out", latents="x"), {"x": x})


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10**11, 8), "holds 0 bytes"), ((10**9, 0), "all empty"), ((0, 10**12), "past the limit")],
)
def test_a_declared_size_is_not_believed(tmp_path, shape, message):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", npy.header_bytes(np.dtype("f4"), shape))
    with pytest.raises(ts.TraceStoreError, match=message):
        ts.import_dataset(tmp_path / "a.npz", tmp_path / "out")


def test_memory_does_not_follow_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "_PIECE_BYTES", 1 << 18)
    np.savez(tmp_path / "a.npz", x=np.ones((20_000, 100)))
    tracemalloc.start()
    try:
        assert len(ts.import_dataset(tmp_path / "a.npz", tmp_path / "out")) == 20_000
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_a_file_at_a_url(tmp_path, arrays):
    import fsspec

    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.npz", buffer.getvalue())
    assert_holds(ts.import_dataset(f"memory://{tmp_path.name}/*.npz", tmp_path / "out"), arrays)


def test_a_folder_that_gained_files_adds_only_those(tmp_path):
    (tmp_path / "in").mkdir()
    for name, start in (("b", 0), ("a", 3)):
        np.savez(tmp_path / "in" / name, x=np.arange(start, start + 3))
        dataset = ts.import_dataset(tmp_path / "in", tmp_path / "out")
    assert dataset.stack(["x"])["x"].tolist() == list(range(6))


def grow(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        np.savez(folder / f"{name}.npz", x=np.full(10, ord(name)))
    return folder


@pytest.mark.parametrize("finished", [True, False])
def test_a_grown_source_completes_its_earlier_import(tmp_path, finished):
    source, path = grow(tmp_path / "source", "a", "b"), tmp_path / "out"
    ts.import_dataset(source, path)
    [lost], [done] = path.glob("*1.sqlite"), path.glob("*.done.json")
    grow(source, "c")
    if finished:
        ts.import_dataset(source, path)
    for file in [lost] if finished else [lost, done, path / "manifest.json"]:
        file.unlink()
    values = ts.import_dataset(source, path).stack("x")["x"]
    assert lost.exists() and values.tolist() == [ord(name) for name in "abc" for _ in range(10)]


def test_two_imports_of_one_file_in_a_folder_are_noticed(tmp_path):
    ts.import_dataset(grow(tmp_path / "source", "a"), tmp_path / "one")
    ts.import_dataset(grow(tmp_path / "source", "b"), tmp_path / "two")
    shutil.copytree(tmp_path / "two", tmp_path / "one", dirs_exist_ok=True)
    with pytest.raises(ts.CorruptDatasetError, match="hold the same imported file"):
        ts.OfflineDataset(tmp_path / "one")


def test_an_import_that_the_first_release_began_continues_with_its_ids(tmp_path):
    path = shutil.copytree(Path(__file__).with_name("released_import"), tmp_path / "out")
    for n in range(2):
        theta, x = np.arange(6.0).reshape(3, 2) + n, np.arange(3, dtype="f4")
        np.savez(tmp_path / f"{n}.npz", theta=theta, x=x, seed=n)
    for _ in range(2):
        dataset = ts.import_dataset(
            tmp_path / "*.npz", path, select=["theta", "x"], latents="theta"
        )
        origins = ("348f7dd7bc553877", "72c39511c33789dd")
        assert [t.id for t in dataset] == [f"{o}-{row}-0" for o in origins for row in range(3)]
    assert len(list(path.glob("*.plan.json"))) == 1


@pytest.mark.parametrize("flags", [[], ["--latent", "theta"]])
def test_shared_arrays_are_kept_and_reported(tmp_path, cli, caplog, arrays, flags):
    shared = {"t": [0, 0.5, 1, 1.5], "seed": 7, "names": ["a", "b"], "bounds": [[0, 1], [2, 3]]}
    np.savez(tmp_path / "a.npz", **arrays, **shared)
    assert cli("import", tmp_path / "a.npz", tmp_path / "out", *flags).status == 0
    dataset = ts.OfflineDataset(tmp_path / "out")
    assert dataset.metadata == shared and set(dataset.addresses) == {"theta", "x"}
    assert "dataset.metadata: 'bounds', 'names', 'seed', 't'" in caplog.text
    assert_holds(dataset, arrays)


def test_an_axis_as_long_as_the_dataset_is_pointed_out(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x=np.eye(3), t=[1, 2, 3])
    assert ts.import_dataset(tmp_path / "a.npz", tmp_path / "one")[1]["t"] == 2
    assert "pass --shared 't'" in caplog.text
    dataset = ts.import_dataset(tmp_path / "a.npz", tmp_path / "two", shared="t")
    assert dataset.metadata == {"t": [1, 2, 3]} and "t" not in dataset[0]


def test_a_shared_value_that_differs_between_files_goes_with_their_traces(tmp_path):
    for n in range(3):
        np.savez(tmp_path / f"{n}.npz", x=np.full((5, 2), n), seed=n, t=[0, 1 + n // 2])
    ts.import_dataset(tmp_path / "{0,1}.npz", tmp_path / "out")
    dataset = ts.import_dataset(tmp_path / "2.npz", tmp_path / "out")
    assert dataset.metadata["t"] == [0, 1] and dataset[10]["t"] == [0, 2]
    assert [dataset[n]["seed"] for n in (0, 5)] == [0, 1] and dataset.metadata["seed"] == 2


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
@pytest.mark.parametrize("suffix", [".npy", ".npz"])
@pytest.mark.parametrize("count", [1, 900])
def test_version_3_has_names_in_any_script(tmp_path, suffix, count):
    names = ["é", "温度\\", "\U0001d70e", *(f"θ{n}" for n in range(count))]
    table = np.rec.fromarrays([np.arange(3.0) + n for n in range(len(names))], names=names)
    (np.save if suffix == ".npy" else np.savez)(tmp_path / f"a{suffix}", table)
    trace = ts.import_dataset(tmp_path / f"a{suffix}", tmp_path / "out")[2]
    found = {v.name.removeprefix("arr_0."): v.value.item() for v in trace.variables}
    assert found == {name: n + 2 for n, name in enumerate(names)}
