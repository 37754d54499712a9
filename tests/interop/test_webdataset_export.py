import json
import math
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from torch.distributions import Distribution, Independent, Normal

import tracestore as ts
from tests.support import imaging
from tracestore.interop.webdataset import native
from tracestore.trace.forms import CARRIERS


class Homemade(Distribution):
    def __init__(self):
        super().__init__(validate_args=False)


def stock(shards):
    return list(
        webdataset.WebDataset([str(shard) for shard in shards], shardshuffle=False).decode()
    )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "source"
    return ts.save_dataset(
        imaging, path, 25, 10, seed=1, prune=False, prior_inflation=True, metadata={"energy": 13}
    )


@pytest.mark.parametrize("compress", [False, True])
def test_the_stock_package_decodes_shards_and_import_restores_them(tmp_path, dataset, compress):
    shards = ts.export_dataset(dataset, tmp_path / "s", num_traces_per_file=10, compress=compress)
    for sample, trace in zip(stock(shards), dataset, strict=True):
        assert sample["__key__"] == trace.id
        assert sample["label.json"] == trace["label"]
        assert sample["tracestore.json"]["log_importance_weight"] == trace.log_importance_weight
        np.testing.assert_array_equal(sample["image.npy"], trace["image"])
        np.testing.assert_array_equal(sample["latents.npz"]["spots"], trace["spots"])
        prior = trace.variable("k").distribution
        np.testing.assert_array_equal(sample["parameters.npz"]["k/probs"], prior.probs)
    assert json.loads((tmp_path / "s/_info.json").read_text())["splits"] == {
        "train": {
            "name": "train",
            "num_samples": 25,
            "filenames": [shard.name for shard in shards],
            "shard_lengths": [10, 10, 5],
        }
    }
    wdinfo = json.loads((tmp_path / "s/wdinfo.json").read_text())
    assert (wdinfo["chunk_size"], wdinfo["total_key_count"]) == (10, 25)
    assert set(wdinfo["data_keys"]) == {key for key in sample if not key.startswith("__")}
    moved = (tmp_path / "s").rename(tmp_path / "moved")
    for number, source in enumerate(["", "_info.json", "wdinfo.json", "*.tar*"]):
        back = ts.import_dataset(moved / source, tmp_path / str(number))
        assert list(back) == list(dataset)
        assert back.metadata == {"energy": 13}


def test_every_kind_of_value_comes_back_bit_for_bit(tmp_path):
    bits = torch.arange(250, 256, dtype=torch.uint8).repeat(8)
    variables = [
        ts.Variable(f"{kind} {name}", value, kind=kind)
        for name in CARRIERS
        for value in [bits > 252 if name == "bool" else bits.view(getattr(torch, name))]
        for kind in ("controlled", "observed", "tag")
    ]
    tags = [
        None,
        1,
        2**70,
        math.nan,
        1j,
        True,
        "é\n",
        b"\0",
        (1, 2),
        {1: 2},
        {"a": [1, {"b": 2.0}]},
    ]
    tags += [
        [torch.ones(2)],
        np.zeros((0, 3)),
        {"tuple": [1]},
        "\ud800",
        [math.inf],
        {1: 1, "1": 2},
    ]
    variables += [ts.Variable(f"tag#{n}", tag, kind="tag") for n, tag in enumerate(tags)]
    for name in ["X", "x", "x.y", "../up", "θ", "", "a\0b", "a", "a.npy", "tracestore", "n" * 9000]:
        variables.append(ts.Variable(name, f"text {name}", kind="tag"))
        variables.append(ts.Variable(f"{name} ", 1.0, Normal(0.0, 1.0), name=None))
    half = torch.ones(2, dtype=torch.bfloat16)
    variables += [
        ts.Variable("half", half[0], Independent(Normal(half, half), 1)),
        ts.Variable("own", 1.0, Homemade(), notes={"mask": half, "scale": 0.5, "how": {"a": 1}}),
        ts.Variable("free", 2, Normal(0.0, 1.0), kind="uncontrolled"),
    ]
    with pytest.warns(UserWarning, match="Homemade"), ts.TraceWriter(tmp_path / "a") as writer:
        writer.add(ts.Trace(variables, -math.inf))
        writer.add(ts.Trace([]))
    shards = ts.export_dataset(tmp_path / "a", tmp_path / "shards")
    back = ts.import_dataset(tmp_path / "shards", tmp_path / "b")
    assert list(back) == list(ts.OfflineDataset(tmp_path / "a"))
    sample = stock(shards)[0]
    assert (sample["x.json"], sample["θ.json"]) == ("text x", "text θ")
    assert sample["tag#10.json"] == tags[10]
    assert sample["latents.npz"]["half"] == 1
    assert len(sample["latents.npz"]) == sum("controlled" in v.kind for v in variables)


def test_commands_in_parallel(tmp_path, cli, sorted_path):
    flags = ["--num-traces-per-file", 150, "--workers", 2]
    assert "3 shards" in cli("export", sorted_path, tmp_path / "shards", *flags).out
    assert "400 traces" in cli("import", tmp_path / "shards", tmp_path / "b", "--workers", 2).out
    assert list(ts.OfflineDataset(tmp_path / "b")) == list(ts.OfflineDataset(sorted_path))
    for command, path in (("export", sorted_path), ("import", tmp_path / "shards")):
        assert "is the source" in cli(command, path, f"{path}/../{path.name}").err
    assert "dataset already" in cli("import", sorted_path, tmp_path / "c").err


def test_an_interrupted_export_is_noticed_and_finished(tmp_path, dataset, monkeypatch):
    folder, encode, last = tmp_path / "s", native.encode, dataset[15].id

    def failing(trace, stems):
        if trace.id == last:
            raise KeyboardInterrupt
        return encode(trace, stems)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "encode", failing)
        ts.export_dataset(dataset, folder, num_traces_per_file=10)
    assert {path.name for path in folder.iterdir()} == {"train-000000.tar", "train.export.json"}
    with pytest.raises(ts.IncompleteDatasetError, match="unfinished"):
        ts.import_dataset(folder, tmp_path / "back")
    first = (folder / "train-000000.tar").stat().st_ino
    shards = ts.export_dataset(dataset, folder, num_traces_per_file=10)
    whole = ts.export_dataset(dataset, tmp_path / "whole", num_traces_per_file=10)
    assert shards[0].stat().st_ino == first
    assert [shard.read_bytes() for shard in shards] == [shard.read_bytes() for shard in whole]


def test_splits_share_a_folder_and_nothing_is_overwritten(tmp_path, dataset, raw_path):
    folder, other = tmp_path / "s", ts.OfflineDataset(raw_path).split([0.05, 0.95])[0]
    [shard] = ts.export_dataset(dataset, folder)
    with pytest.raises(ts.JobConflictError, match="source is"):
        ts.export_dataset(other, folder)
    with pytest.raises(ts.JobConflictError, match="num_traces_per_file is 10000 there and 5"):
        ts.export_dataset(dataset, folder, num_traces_per_file=5)
    (folder / "test-000000.tar").write_bytes(shard.read_bytes())
    with pytest.raises(ts.JobConflictError, match="already has shards"):
        ts.export_dataset(other, folder, split="test")
    with pytest.raises(ValueError, match="plain name"):
        ts.export_dataset(other, folder, split="../up")
    (folder / "dataset_info.json").write_text('{"energy": 14}')
    ts.export_dataset(other, folder, split="val")
    with pytest.raises(ValueError, match="'train', 'val'; choose one"):
        ts.import_dataset(folder, tmp_path / "back")
    for number, source in enumerate([folder, folder / "val.wdinfo.json"]):
        back = ts.import_dataset(source, tmp_path / str(number), split="val")
        assert (list(back), back.metadata) == (list(other), {"energy": 13})


def test_a_changed_sample_is_refused_but_its_members_can_be_taken(tmp_path, dataset):
    [shard] = ts.export_dataset(dataset, tmp_path / "s")
    with pytest.raises(ValueError, match="exported by tracestore"):
        ts.import_dataset(shard, tmp_path / "back", latents="y")
    with tarfile.open(shard) as archive:
        member = archive.getmember(f"{dataset[3].id}.noise.npy")
    data = bytearray(shard.read_bytes())
    data[member.offset_data + 200] ^= 1
    shard.write_bytes(data)
    with pytest.raises(ts.CorruptDatasetError, match=f"{dataset[3].id}: it was damaged or changed"):
        ts.import_dataset(shard, tmp_path / "back")
    back = ts.import_dataset(shard, tmp_path / "back", select="y", latents="y")
    assert torch.equal(back.stack("y")["y"], dataset.stack("y")["y"])
