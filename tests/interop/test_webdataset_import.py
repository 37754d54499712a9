import functools
import gzip
import http.server
import io
import json
import pickle
import subprocess
import sys
import tarfile
import threading

import numpy as np
import png
import pytest
import torch
import webdataset
from PIL import Image

import tracestore as ts
from tests.support import shelves
from tracestore.interop import npy
from tracestore.interop.webdataset import foreign, tar
from tracestore.trace import limits


def encoded(save, *arguments, **options):
    buffer = io.BytesIO()
    save(buffer, *arguments, **options)
    return buffer.getvalue()


def pack(path, members, format=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w", format=format) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return path


def classes(numbers):
    return {f"{number:03d}.cls": b"%d" % number for number in numbers}


def values(dataset, key="cls"):
    return [trace[key] for trace in dataset]


@pytest.fixture
def folder(tmp_path):
    """Classes 0 to 4, in shards of three and two."""
    pack(tmp_path / "in/s-0.tar", classes(range(3)))
    pack(tmp_path / "in/s-1.tar", classes(range(3, 5)))
    return tmp_path / "in"


def timm(**fields):
    entry = {"num_samples": 5, "filenames": ["s-0.tar", "s-1.tar"], "shard_lengths": [3, 2]}
    return {"splits": {"train": {"name": "train", **entry, **fields}}}


def cosmos(**fields):
    names = ["s-0.tar", "s-1.tar"]
    return {"root": "/gone", "data_list": names, "chunk_size": 3, "total_key_count": 5, **fields}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_shards_of_the_stock_writer(tmp_path, name):
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    with webdataset.TarWriter(str(tmp_path / name)) as writer:
        for n in range(3):
            sample = {"x.npy": np.full(2, n, "f4"), "npz": {"theta": np.array([n, 1.0])}, "cls": n}
            sample |= {"json": {"n": [n]}, "txt": "é", "seg.png": pixels, "jpg": pixels[..., 0]}
            writer.write({"__key__": f"part/{n}", "z.npy.gz": np.asfortranarray(pixels), **sample})
    dataset = ts.import_dataset(tmp_path / name, tmp_path / "all")
    trace = dataset[2]
    assert {v.address: v.value for v in trace.variables if v.kind == "tag"} == {
        "__key__": "part/2",
        "cls": 2,
        "json": {"n": [2]},
        "txt": "é",
    }
    assert trace["x"].tolist() == [2, 2] and trace["theta"].tolist() == [2, 1]
    assert trace["seg"].tolist() == trace["z"].tolist() == pixels.tolist()
    assert (trace["jpg"].shape, trace["jpg"].dtype) == ((4, 4, 3), torch.uint8)
    assert len({trace.id for trace in dataset}) == 3

    chosen = ts.import_dataset(
        tmp_path / name,
        tmp_path / "some",
        select=["x.npy", "theta", "cls"],
        rename={"cls": "label", "x": "y#1"},
        latents=["label", "npz"],
    )
    assert {v.name: v.kind for v in chosen[1].variables} == {
        "__key__": "tag",
        "label": "controlled",
        "theta": "controlled",
        "y#1": "observed",
    }
    assert chosen.stack("label")["label"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_names_as_tar_programs_write_them(tmp_path, format):
    long = "v1.0/" + "é" * 120
    members = {"README": b"x", "./._a.cls": b"\0", "./a.CLS": b"1\r\n", f"{long}.cls": b"2"}
    members |= {"__meta__/a.json": b"", "../../up.cls": b"3"}
    dataset = ts.import_dataset(pack(tmp_path / "in/a.tar", members, format), tmp_path / "out")
    assert values(dataset, "__key__") == ["a", long, "../../up"]
    assert values(dataset) == [1, 2, 3]
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out"}


@pytest.mark.parametrize(
    ("members", "flags", "message"),
    [
        ({"a.x.pyd": pickle.dumps(1)}, [], "a.x.pyd: it is pickled"),
        ({"a.pth.gz": b""}, [], "a.pth.gz: it is pickled"),
        ({"a.npy": encoded(np.save, np.array([{}]))}, [], "a.npy: it holds pickled"),
        ({"a.npz": encoded(np.savez, o=np.array([{}]))}, [], "'o': it holds pickled"),
        ({"a.npy": npy.header_bytes(np.dtype("f4"), (10**12,))}, [], "holds 0 bytes"),
        ({"a.npy": npy.header_bytes(np.dtype("U1"), (10**12, 0))}, [], "past the limit"),
        ({"a.npy": b"\x93NUMPY\1\0\2\0{("}, [], "header of the array is malformed"),
        ({"a.npz": b"no"}, [], "a.npz: File is not a zip"),
        ({"a.mp4": b""}, [], "no decoder for .mp4"),
        ({"a.json": b"{"}, [], "a.json: it isn't JSON at line 1"),
        ({"a.json": b"[" * 99 + b"]" * 99}, [], "nesting"),
        ({"a.png": b"no"}, [], "a.png: it isn't a JPEG"),
        ({"a.txt": b"\xe9a"}, [], "isn't UTF-8"),
        ({"a.cls": b"cat"}, [], "whole number, not 'cat'"),
        ({"a.x.cls": b"1", "a.x.txt": b""}, [], "--rename x.txt=NAME"),
        ({"a.cls": b"1", "a.CLS": b"1"}, [], "'a.CLS' twice"),
        ({"a.cls": b"1", "b.cls": b"1", "a.txt": b""}, [], "aren't adjacent"),
        ({"README": b""}, [], "no samples"),
        ({"a.txt": b"1"}, ["--latent", "txt"], "a latent must be a number"),
        ({"a.cls": b"1"}, ["--select", "class"], "have only 'cls'"),
        ({"a.cls": b"1"}, ["--split", "train"], "(--split) doesn't apply"),
        ({"a.cls": b"1"}, ["--drop-tag", "cls"], "(--drop-tag) doesn't apply"),
    ],
)
def test_refusals_name_the_cause_and_leave_no_job(tmp_path, cli, members, flags, message):
    done = cli("import", pack(tmp_path / "a.tar", members), tmp_path / "out", *flags)
    assert done.status == 1 and message in done.err
    assert not list(tmp_path.glob("out/[!.]*"))


def test_members_that_are_left_out_need_no_decoder(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    shard = pack(tmp_path / "a.tar", {"a.png": b"", "a.pkl": b"", "a.json": b"[1, 2.5]"})
    with pytest.raises(ImportError, match="pip install pillow"):
        ts.import_dataset(shard, tmp_path / "out")
    [trace] = ts.import_dataset(shard, tmp_path / "out", select="json", latents="json")
    assert trace["json"].tolist() == [1, 2.5]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.npz", encoded(np.savez_compressed, a=np.zeros(9000), b=np.zeros(9000))),
        ("a.txt.gz", gzip.compress(b"a" * 200_000)),
        ("a.png", encoded(Image.new("RGB", (300, 300)).save, "PNG")),
    ],
    ids=["npz", "gz", "png"],
)
def test_a_small_member_cannot_expand_past_the_limit(tmp_path, monkeypatch, name, data):
    monkeypatch.setattr(limits, "TRACE_BYTES", 100_000)
    with pytest.raises(ts.UnstorableError, match="decoded size"):
        ts.import_dataset(pack(tmp_path / "a.tar", {name: data}), tmp_path / "out")


@pytest.mark.parametrize(
    ("kind", "size", "message"),
    [
        (tarfile.REGTYPE, 1 << 32, "past the limit"),
        (tarfile.XHDTYPE, 1 << 32, "past the limit"),
        (tarfile.SYMTYPE, 0, "is a link"),
    ],
)
def test_a_header_is_not_followed_blindly(tmp_path, kind, size, message):
    header = tarfile.TarInfo("a.txt")
    header.type, header.size = kind, size
    (tmp_path / "a.tar").write_bytes(header.tobuf() + bytes(1024))
    with pytest.raises(ts.TraceStoreError, match=message):
        ts.import_dataset(tmp_path / "a.tar", tmp_path / "out")


def test_no_cut_or_damaged_header_passes_for_the_end(folder, tmp_path):
    whole = (folder / "s-0.tar").read_bytes()
    zipped = gzip.compress(whole)
    broken = [whole[:size] for size in range(0, 3 * 1024 + 1, 256)]
    broken += [zipped[:size] for size in (2, 40, len(zipped) - 9, len(zipped) - 1)]
    broken += [gzip.compress(whole[:2048]), zipped[:-8] + bytes(8), whole + whole]
    broken += [whole[:1024] + b"x" + whole[1025:], whole[:1024] + bytes(1024) + whole[2048:]]
    for data in broken:
        (folder / "s-0.tar").write_bytes(data)
        with pytest.raises(ts.CorruptDatasetError, match="s-0.tar: .*(truncated|damaged)"):
            ts.import_dataset(folder / "s-0.tar", tmp_path / "out")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(timm()).encode(),
        json.dumps(timm(), indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(timm(num_samples="5", shard_lengths=[" 3", 2.0])).encode("utf-16"),
        json.dumps(timm(filenames="s-{0..1}.tar", shard_lengths=None)).encode(),
        json.dumps(timm(filenames=[".\\s-0.tar", "s-1.tar "])).encode(),
        json.dumps(cosmos(total_key_count="5", data_keys=["cls"])).encode("utf-8-sig"),
        json.dumps(cosmos(root="../in")).encode(),
        b'// "mine\n{"note": "a\\"//,]", "data_list": ["s-0.tar", /* , */ "s-1.tar",], // x\n}',
    ],
    ids=range(8),
)
def test_info_files_as_people_save_them(folder, tmp_path, text):
    (folder / "_info.json").write_bytes(text)
    (folder / "dataset_info.json").write_bytes('{"name":\r\n"é"}'.encode("utf-8-sig"))
    pack(folder / "unlisted.tar", classes([9]))
    dataset = ts.import_dataset(folder, tmp_path / "out")
    assert (values(dataset), dataset.metadata) == ([0, 1, 2, 3, 4], {"name": "é"})


@pytest.mark.parametrize(
    ("info", "flags", "message"),
    [
        (timm(shard_lengths=[2, 3]), [], "s-0.tar holds 3 samples, but"),
        (timm(num_samples=6), [], "add up to 5"),
        (timm(shard_lengths=[5]), [], "2 filenames and 1 shard_lengths"),
        (timm(num_samples="5.000"), [], "plain digits, not '5.000'"),
        (timm(filenames=["s-0.tar", "s-2.tar"]), [], "s-2.tar doesn't exist"),
        (timm(filenames=["s-0.tar", "s-0.tar"]), [], "listed 2 times"),
        (timm(filenames=["pipe:cat s-0.tar"]), [], "run a shell"),
        (timm(filenames=None), [], "'filenames' is missing"),
        (timm(), ["--split", "val"], "no split 'val', only 'train'"),
        (cosmos(), ["--split", "val"], "has no splits"),
        (cosmos(data_list=["x.tar"]), [], "lists 'x.tar', which isn't in"),
        (cosmos(data_list=[]), [], "lists no shards"),
        ({"shards": []}, [], "needs 'splits' or 'data_list'"),
        ([], [], "expected a JSON object"),
    ],
)
def test_a_wrong_info_file(folder, tmp_path, cli, info, flags, message):
    (folder / "my.json").write_text(json.dumps(info))
    done = cli("import", folder / "my.json", tmp_path / "out", *flags)
    assert done.status == 1 and message in done.err


@pytest.mark.parametrize(
    "wrong", [cosmos(total_key_count=6), timm(shard_lengths=[3, 3], num_samples=6)]
)
def test_a_wrong_count_stops_the_job_and_a_rerun_keeps_its_shelves(folder, tmp_path, wrong):
    (folder / "wdinfo.json").write_text(json.dumps(wrong))
    with pytest.raises(ts.CorruptDatasetError, match="wdinfo.json says"):
        ts.import_dataset(folder, tmp_path / "out")
    with pytest.raises(ts.IncompleteDatasetError):
        ts.OfflineDataset(tmp_path / "out")
    first = shelves(tmp_path / "out")[0].stat().st_ino
    (folder / "wdinfo.json").write_text(json.dumps(cosmos()))
    moved = folder.rename(tmp_path / "moved")
    assert values(ts.import_dataset(moved, tmp_path / "out")) == [0, 1, 2, 3, 4]
    assert shelves(tmp_path / "out")[0].stat().st_ino == first


def test_data_keys_in_folders_of_their_own_are_joined(tmp_path):
    root = tmp_path / "in/train"
    pack(root / "label/part/0.tar", classes([1, 2]))
    pack(root / "caption/part/0.tar", {"001.txt": b"one", "002.txt": b"two"})
    info = cosmos(data_list=["part/0.tar"], data_keys=["label", "caption"], total_key_count=2)
    (root / "wdinfo.json").write_text(json.dumps(info))
    dataset = ts.import_dataset(root.parent, tmp_path / "out", split="train")
    assert [(trace["label"], trace["caption"]) for trace in dataset] == [(1, "one"), (2, "two")]
    pack(root / "label/part/0.tar", classes([1]))
    with pytest.raises(ts.CorruptDatasetError, match="has ended, .* has '002'"):
        ts.import_dataset(root, tmp_path / "other")


def test_sources_that_are_not_recognized(folder, tmp_path, cli):
    (tmp_path / "empty").mkdir()
    (folder / "notes.md").touch()
    np.savez(folder / "a.npz", x=[1])
    for sources, message in [
        (["empty"], "holds nothing; import takes"),
        (["gone"], "doesn't exist"),
        (["in/*.tgz"], "no file matches"),
        (["in/s-{0..2}.tar"], "s-2.tar doesn't exist"),
        (["in/notes.md"], "no suffix that tells"),
        (["in"], "shards and .npz files"),
        (["in/s-0.tar", "in/a.npz"], "all shards or all arrays"),
    ]:
        assert message in cli("import", *(tmp_path / s for s in sources), tmp_path / "out").err


def test_shards_over_http(folder, tmp_path, cli):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            (folder / "_info.json").write_text(json.dumps(timm()))
            for number, path in enumerate(["", "/s-{0..1}.tar?token=hush"]):
                dataset = ts.import_dataset(url + path, tmp_path / str(number), workers=1 + number)
                assert values(dataset) == [0, 1, 2, 3, 4]
            assert not any(b"hush" in path.read_bytes() for path in (tmp_path / "1").iterdir())
            with pytest.raises(ts.DatasetNotFoundError, match="s-2.tar") as missing:
                ts.import_dataset(f"{url}/s-2.tar?token=hush", tmp_path / "out")
            assert "hush" not in str(missing.value)
            for name in (f"{folder}/s-0.tar", f"s-0.tar::file://{folder}/s-0.tar"):
                (folder / "_info.json").write_text(json.dumps(timm(filenames=[name])))
                assert "outside its own host" in cli("import", url, tmp_path / "out").err
        finally:
            server.shutdown()


def test_a_source_that_gained_shards_adds_only_those(folder, tmp_path):
    ts.import_dataset(folder / "s-1.tar", tmp_path / "out")
    (folder / "_info.json").write_text(json.dumps(timm()))
    for _ in range(2):
        assert values(ts.import_dataset(folder, tmp_path / "out")) == [3, 4, 0, 1, 2]


def test_exported_traces_do_not_join_their_originals(raw_path, tmp_path):
    shards = ts.export_dataset(ts.OfflineDataset(raw_path).filter(length=2), tmp_path / "shards")
    count = len(ts.import_dataset(shards, tmp_path / "out"))
    pack(tmp_path / "more.tar", classes(range(2)))
    assert len(ts.import_dataset(tmp_path / "more.tar", tmp_path / "out")) == count + 2
    assert len(ts.import_dataset(shards, tmp_path / "out")) == count + 2
    renamed = shards[0].rename(tmp_path / "renamed.tar")
    with pytest.raises(ts.JobConflictError, match="already holds.*renamed.tar"):
        ts.import_dataset(renamed, tmp_path / "out")


def test_a_shard_and_its_copy_are_refused(folder, tmp_path):
    copy = pack(tmp_path / "backup/s-0.tar", classes(range(3)))
    with pytest.raises(ValueError, match="backup/s-0.tar is a copy of .*in/s-0.tar"):
        ts.import_dataset([folder / "s-0.tar", copy], tmp_path / "out")


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_images_keep_their_low_byte(tmp_path, channels):
    pixels = np.arange(6 * channels).reshape(2, 3, channels) * 2001 + 7
    writer = png.Writer(3, 2, greyscale=channels < 3, alpha=channels % 2 == 0, bitdepth=16)
    image = encoded(writer.write, pixels.reshape(2, -1).tolist())
    [trace] = ts.import_dataset(pack(tmp_path / "a.tar", {"0.png": image}), tmp_path / "out")
    assert trace["png"].dtype is torch.uint16
    assert trace["png"].tolist() == pixels.squeeze().tolist()


def test_a_json_latent_has_one_dtype_however_it_is_spelt(tmp_path):
    texts = [b"[1, 2]", b"[1.0, 2]", b"[1e0, 2.0]"]
    shard = pack(tmp_path / "a.tar", {f"{n}.z.json": text for n, text in enumerate(texts)})
    z = ts.import_dataset(shard, tmp_path / "out", latents="z").stack("z")["z"]
    assert z.dtype is torch.float64 and z.tolist() == [[1, 2]] * 3
    shard = pack(tmp_path / "b.tar", {"0.z.json": b"%d" % (2**53 + 1)})
    with pytest.raises(ts.UnstorableError, match="more digits than a float holds"):
        ts.import_dataset(shard, tmp_path / "other", latents="z")


def test_an_import_that_began_with_integer_latents_goes_on_with_them(tmp_path, monkeypatch):
    texts = [b"[0, 1]", b"[%d, 2]" % (2**53 + 1), b"[3.0, 4]"]
    shards = [pack(tmp_path / f"{n}.tar", {f"{n}.z.json": text}) for n, text in enumerate(texts)]

    def as_spelt(value, integers):  # What the first release did.
        return np.array(value)

    def stop(done, total):
        if shelves(tmp_path / "out"):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(foreign, "_numbers", as_spelt)
        ts.import_dataset(shards, tmp_path / "out", latents="z", progress=stop)
    assert len(shelves(tmp_path / "out")) == 1
    z = ts.import_dataset(shards, tmp_path / "out", latents="z").stack("z")["z"]
    assert z.dtype is torch.int64 and z.tolist() == [[0, 1], [2**53 + 1, 2], [3, 4]]
    half = pack(tmp_path / "half.tar", {"h.z.json": b"[0.5, 1]"})
    assert ts.import_dataset(half, tmp_path / "out", latents="z")[3]["z"].tolist() == [0.5, 1]


@pytest.mark.parametrize("version", [None, "0.0", "0.1", "1.0"])
def test_sparse_members_of_gnu_tar(tmp_path, monkeypatch, version):
    array, keys = np.zeros((40, 3 * 4096), np.uint8), ["a", "b" * 120]
    array[:-1, 0] = range(1, 40)
    for key in keys:
        np.save(tmp_path / "dense.npy", array)
        subprocess.run(["cp", "--sparse=always", "dense.npy", f"{key}.x.npy"], cwd=tmp_path)
        (tmp_path / f"{key}.cls").write_text("7")
    flags = ["--format=posix", f"--sparse-version={version}"] if version else ["--format=gnu"]
    members = [f"{key}.{suffix}" for key in keys for suffix in ("x.npy", "cls")]
    subprocess.run(["tar", "-S", *flags, "-cf", "a.tar", *members], cwd=tmp_path, check=True)
    with tarfile.open(shard := tmp_path / "a.tar") as archive:
        assert archive.next().issparse()
    dataset = ts.import_dataset(shard, tmp_path / "all")
    assert values(dataset, "__key__") == keys
    assert all(np.array_equal(trace["x"], array) for trace in dataset)
    assert values(ts.import_dataset(shard, tmp_path / "some", select="cls")) == [7, 7]
    monkeypatch.setattr(tar, "SAMPLE_BYTES", array.nbytes)
    with pytest.raises(ts.UnstorableError, match="past the limit"):
        ts.import_dataset(shard, tmp_path / "other")


def test_a_shard_that_the_info_file_lacks_is_not_left_out(folder, tmp_path, caplog):
    splits = timm()["splits"] | {"val": {"filenames": ["v-{0..0}.tar"]}}
    (folder / "_info.json").write_text(json.dumps({"splits": splits}))
    pack(folder / "v-0.tar", classes([8])), pack(folder / "test.tar", classes([7]))
    assert len(ts.import_dataset(folder, tmp_path / "out", split="train")) == 5
    assert "also holds 'test.tar', which" in caplog.text
    pack(folder / "s-2.tar", classes([9]))
    with pytest.raises(ValueError, match="also holds 's-2.tar', which _info.json doesn't list"):
        ts.import_dataset(folder, tmp_path / "out", split="train")
    assert len(ts.import_dataset(folder / "_info.json", tmp_path / "out", split="train")) == 5


def test_a_later_shard_of_a_data_key_is_not_left_out(tmp_path):
    folder = pack(tmp_path / "in/a/s-0.tar", classes(range(3))).parents[1]
    (folder / "wdinfo.json").write_text(json.dumps({"data_list": ["s-0.tar"], "data_keys": ["a"]}))
    pack(folder / "depth/s-0.tar", classes(range(3)))
    assert len(ts.import_dataset(folder, tmp_path / "out")) == 3
    pack(folder / "a/s-1.tar", classes([9]))
    with pytest.raises(ValueError, match="also holds 'a/s-1.tar', which wdinfo.json"):
        ts.import_dataset(folder, tmp_path / "out")
