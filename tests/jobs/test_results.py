"""What a job, `verify` and `info` say about traces that are stored soundly."""

import json
import logging
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal

import tracestore as ts
from tests.format import forge
from tests.format.make_sample import SAMPLE
from tests.jobs.rig import table, told, write
from tests.support import branching, shelves
from tracestore.jobs import lifecycle
from tracestore.storage.columnar.nonfinite import count_nonfinite
from tracestore.storage.columnar.packing import Packer
from tracestore.trace.forms import CARRIERS


@st.composite
def odd_variables(draw):
    dtype = getattr(torch, draw(st.sampled_from(sorted(CARRIERS))))
    size = draw(st.sampled_from([0, 1, 3, 1025, 2048]))
    value = torch.full((size,), draw(st.sampled_from([0, -1]))).to(dtype)
    if size and (dtype.is_floating_point or dtype.is_complex):
        odd = draw(st.sampled_from([math.nan, math.inf, -math.inf, 1.5, 0.1]))
        value[draw(st.integers(0, size - 1))] = odd
    kind = draw(st.sampled_from(["controlled", "observed", "observed", "tag"]))
    return kind, value, (dtype.is_floating_point or dtype.is_complex) and not value.isfinite().all()


@settings(max_examples=150)
@given(st.lists(st.lists(odd_variables(), max_size=3), min_size=1, max_size=3))
def test_every_nonfinite_value_is_counted(traces):
    packer, expected = Packer(), {}
    for number, own in enumerate(traces):
        variables = [ts.Variable(f"v{at}", v, kind=kind) for at, (kind, v, _) in enumerate(own)]
        packer.add(ts.Trace(variables), 0, number)
        for address in (f"v{at}" for at, (_, _, odd) in enumerate(own) if odd):
            expected[address] = expected.get(address, 0) + 1
    assert count_nonfinite(packer.finish()) == expected


def test_a_float64_past_the_range_of_float32_is_finite():
    packer = Packer()
    huge = torch.tensor(1.7e308, dtype=torch.float64)
    packer.add(ts.Trace([ts.Variable("z", huge), ts.Variable("y", huge, kind="observed")]), 0, 0)
    assert count_nonfinite(packer.finish()) == {}


def info(cli, path):
    return json.loads(cli("info", path, "--json").out)


def test_counts_are_reported_and_survive_sort_and_repair(tmp_path, cli):
    def model():
        ts.observe("y", None, ts.sample("z", Normal(0.0, 1.0)).log())

    def append():
        with ts.TraceWriter(raw) as writer:
            writer.add_arrays({"z": np.array([1, np.inf, 2])}, {"y": np.array([np.nan, 1, 1])})

    raw = tmp_path / "raw"
    words = told(ts.save_dataset, model, raw, 100, 30, seed=0)
    negative = int((ts.OfflineDataset(raw).stack(["z"])["z"] < 0).sum())
    assert f"NaN or infinite: {negative} at 'y'" in words
    assert "1 at 'y', 1 at 'z'" in told(append)
    expected = {"y": negative + 1, "z": 1}
    ordered = ts.sort_dataset(raw, tmp_path / "sorted", num_files=2)
    assert {key: each.nonfinite for key, each in ordered.statistics().items()} == expected
    for path in (raw, tmp_path / "sorted"):
        assert info(cli, path)["nonfinite"] == expected
    for record in forge.summaries(tmp_path / "sorted"):
        record.unlink()
    assert cli("repair", tmp_path / "sorted").status == 0
    assert f"NaN or inf  {negative + 1} at 'y', 1 at 'z'" in cli("info", tmp_path / "sorted").out


def test_what_was_not_counted_is_unknown(raw_path, tmp_path, cli):
    assert info(cli, raw_path)["nonfinite"] == {}
    old = shutil.copytree(SAMPLE / "unsorted", tmp_path / "old")
    ts.save_dataset(branching, old, 3, seed=9, allow_changed_model=True)
    assert info(cli, old)["nonfinite"] is None and "NaN or inf  unknown" in cli("info", old).out
    ts.sort_dataset(old, tmp_path / "sorted")
    assert info(cli, tmp_path / "sorted")["nonfinite"] == {"array": 1}
    lacking = shutil.copytree(raw_path, tmp_path / "lacking")
    shelves(lacking)[0].unlink()
    assert json.loads(cli("info", lacking, "--json", "--allow-incomplete").out)["nonfinite"] is None


@pytest.mark.parametrize(("choices", "tiny"), [(1, False), (10, True)])
def test_the_effective_sample_size(choices, tiny, tmp_path, cli, caplog):
    def model():
        ts.sample("z", Normal(torch.zeros(choices), 1.0))

    caplog.set_level(logging.INFO, "tracestore")
    words = told(ts.save_dataset, model, tmp_path / "raw", 300, 70, seed=0, prior_inflation=True)
    weights = np.exp([t.log_importance_weight for t in ts.OfflineDataset(tmp_path / "raw")])
    size = weights.sum() ** 2 / (weights**2).sum()
    text = f"an effective sample size of {size:.1f} in 300 traces"
    assert text in caplog.text and (text in words) == tiny
    assert text in cli("sort", tmp_path / "raw", tmp_path / "sorted").out
    assert info(cli, tmp_path / "sorted")["effective_sample_size"] == pytest.approx(size)


@pytest.mark.parametrize(("weight", "size"), [(-math.inf, 1), (math.nan, 0), (5000.0, 1)])
def test_extreme_weights(weight, size, tmp_path, cli):
    told(write, tmp_path, [ts.Trace([], weight), ts.Trace([])], num_traces_per_file=1)
    assert info(cli, tmp_path)["effective_sample_size"] == pytest.approx(size)


def test_each_jobs_tags_and_metadata_outlast_sorting_and_merging(tmp_path, cli):
    for number in (1, 2, 3):
        path = tmp_path / ("late" if number == 3 else "raw")
        options = {"tags": {"round": number}, "proposal": f"proposal {number}"}
        plan = lifecycle.new_plan(
            lifecycle.prepare(path), "write", number, 1, options, {"n": number}
        )
        lifecycle.publish_shelf(path, lifecycle.begin(path, plan), 0, [table([0.5], number)])
        lifecycle.finish(path, plan)
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    merged = ts.sort_dataset([tmp_path / "sorted", tmp_path / "late"], tmp_path / "merged")
    assert merged.metadata == {"n": 3}
    expected = [({"round": n}, {"n": n}) for n in (1, 2, 3)]
    [sort] = info(cli, tmp_path / "merged")["jobs"]
    assert [(job["tags"], job["metadata"]) for job in sort["sources"]] == expected
    raw = info(cli, tmp_path / "raw")["jobs"]
    assert [(job["tags"], job["metadata"]) for job in raw] == expected[:2]
    text = cli("info", tmp_path / "merged").out
    for n in (1, 2, 3):
        assert f'proposal {n}\n  tags      {{"round": {n}}}\n  metadata  {{"n": {n}}}\n' in text
