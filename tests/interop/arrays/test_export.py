import duckdb
import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch.distributions import Categorical, Normal

import tracestore as ts
from tests.support import imaging
from tracestore.interop.arrays import exporter, importer
from tracestore.trace import forms

FORMATS = [("hdf5", "a.h5"), ("parquet", "a.parquet")]


def one_shape():
    theta = ts.sample("theta", Normal(torch.zeros(2), 1.0))
    k = ts.sample("k", Categorical(torch.ones(3)))
    ts.observe("x", Normal(theta.sum(), torch.ones(30, 20)))
    ts.tag("label", f"class {k}")
    ts.tag("trace_id", [None, (1, b"2"), "\0"][k])
    ts.tag("a/b", int(k))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("one") / "raw"
    return ts.save_dataset(one_shape, path, 50, 20, seed=0, prior_inflation=True, metadata={"e": 1})


@pytest.mark.parametrize(("format", "name"), FORMATS)
def test_data_of_one_shape_comes_back_exactly(tmp_path, monkeypatch, dataset, format, name):
    monkeypatch.setattr("tracestore.loading.stored._SCAN_TRACES", 16)
    monkeypatch.setattr(exporter, "_PIECE_BYTES", 1)
    monkeypatch.setattr(importer, "_PART_ROWS", 30)
    for _ in range(2):
        [path] = ts.export_dataset(dataset, tmp_path / name, format=format, compress=True)
        copy = ts.import_dataset(path, tmp_path / "copy")
        assert list(copy) == list(dataset) and copy.metadata == {"e": 1}
    with pytest.raises(ts.JobConflictError, match="holds something else"):
        ts.export_dataset(dataset.split([0.5, 0.5])[0], path, format=format)
    plain = ts.import_dataset(path, tmp_path / "plain", select=["theta", "x"], latents="theta")
    assert plain[3]["x"].equal(dataset[3]["x"]) and len(plain.addresses) == 2


@pytest.mark.parametrize(("format", "name"), FORMATS)
def test_every_dtype_and_shape_comes_back_bit_for_bit(tmp_path, format, name):
    random, traces = np.random.default_rng(0), []
    for weight in (0.5, -np.inf, 0):
        variables = [ts.Variable("n", 1.0, Normal(0.0, 1.0), notes={"w": weight + 0.0, "s": "é"})]
        for dtype, carrier in forms.CARRIERS.items():
            for shape in [(), (2, 3), (0, 2), (2, 0)]:
                size = (6, carrier.itemsize)
                bits = random.integers(2 if dtype == "bool" else 256, size=size, dtype="u1")
                value = torch.tensor(bits).view(getattr(torch, dtype)).reshape(-1)
                value = value[: int(np.prod(shape))].reshape(shape)
                variables.append(ts.Variable(f"{dtype}{shape}", value))
        traces.append(ts.Trace(variables, weight))
    with ts.TraceWriter(tmp_path / "raw") as writer:
        for trace in traces:
            writer.add(trace)
    [path] = ts.export_dataset(tmp_path / "raw", tmp_path / name, format=format)
    assert list(ts.import_dataset(path, tmp_path / "copy")) == list(
        ts.OfflineDataset(tmp_path / "raw")
    )


def test_other_programs_read_data_of_one_shape(tmp_path, dataset):
    stacked = dataset.stack(["theta", "k", "x"])
    [path] = ts.export_dataset(dataset, tmp_path, format="hdf5")
    with h5py.File(tmp_path / "train.h5", "r+") as file:
        np.testing.assert_array_equal(file["x"], stacked["x"])
        assert file["theta.scale"].shape == (50, 2)
        assert file["label"].asstr()[4] == dataset[4]["label"]
        del file["k"]
    with pytest.raises(ts.CorruptDatasetError, match="gained or lost 'k'"):
        ts.import_dataset(path, tmp_path / "copy")
    [path] = ts.export_dataset(dataset, tmp_path, format="parquet")
    np.testing.assert_array_equal(np.stack(pd.read_parquet(path)["theta"]), stacked["theta"])
    found = duckdb.sql(f"select x[2][3] from '{path}' where label = 'class 1'").fetchall()
    assert [value for (value,) in found] == stacked["x"][stacked["k"] == 1, 1, 2].tolist() != []


def test_any_dataset_is_a_table_with_a_row_for_each_variable(tmp_path, cli):
    dataset = ts.save_dataset(imaging, tmp_path / "raw", 20, seed=0)
    path = tmp_path / "a.parquet"
    assert "wrote" in cli("export", tmp_path / "raw", path, "--format", "parquet").out
    rows = pd.read_parquet(path).itertuples()
    for trace in dataset:
        for position, (variable, row) in enumerate(zip(trace.variables, rows)):
            assert (row.trace_id, row.position, row.address) == (
                trace.id,
                position,
                variable.address,
            )
            if isinstance(variable.value, str):
                assert row.json == f'"{variable.value}"'
            else:
                value = row.elements.reshape(row.shape) if len(row.shape) else row.value
                np.testing.assert_array_equal(value, variable.value)
    query = f"select avg(value), min(parameters['probs'][1]) from '{path}' where address = 'k'"
    mean = dataset.stack("k")["k"].double().mean().item()
    assert duckdb.sql(query).fetchall()[0] == pytest.approx((mean, 0.25))
    assert "can't be imported" in cli("import", path, tmp_path / "copy").err
    refused = cli("export", tmp_path / "raw", tmp_path / "a.h5", "--format", "hdf5")
    assert "differ at 'ragged', 'spots'" in refused.err and not (tmp_path / "a.h5").exists()
