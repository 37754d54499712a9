"""What a job, `verify` and `info` say about traces that are stored soundly."""

import json
import logging
import math
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Bernoulli, Categorical, Normal, Poisson

import tracestore as ts
from tests.format import forge
from tests.format.make_sample import SAMPLE
from tests.jobs.rig import write
from tests.support import branching, imaging, shelves
from tracestore.jobs import lifecycle
from tracestore.jobs.draws import Ruler, draws_of, picked
from tracestore.storage.columnar.bulk import pack_statements
from tracestore.storage.columnar.nonfinite import count_nonfinite
from tracestore.storage.columnar.packing import Packer
from tracestore.storage.columnar.rows import Rows
from tracestore.trace.executed import Executed
from tracestore.trace.forms import CARRIERS
from tracestore.trace.site import make_site

#: Written by the release before these checks: a frozen scipy distribution, on two workers.
REPEATED = SAMPLE.with_name("repeated")
#: Running stored traces again would move a hidden generator on.
UNCHECKED = {"allow_changed_model": True}


def told(job, *args, **kwargs):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", UserWarning)
        job(*args, **kwargs)
    return "\n".join(str(each.message) for each in seen if each.category is UserWarning)


class Native:
    """State that no seeding reaches, which starts again in each copy."""

    def __init__(self, state=1):
        self.state = state

    def draw(self):
        self.state = (self.state * 6364136223846793005 + 1442695040888963407) % 2**64
        return (self.state >> 11) / 2**53

    def __call__(self):
        for _ in range(1 + random.randrange(3)):
            ts.sample("fresh", Normal(0.0, 1.0))
        ts.observe("x", None, torch.tensor([self.draw(), random.random()]))


class Sobol:
    def __init__(self):
        self.engine = torch.quasirandom.SobolEngine(3, scramble=True, seed=0)

    def __call__(self):
        ts.observe("x", None, self.engine.draw()[0])


def table(values, origin=1):
    """Generated traces with one float32 choice each."""
    site = make_site("x", "x", "controlled", ("tensor", "float32", ()), None, ())
    matrix = np.asarray(values, np.float32).reshape(-1, 1).view(np.uint8)
    return pack_statements([Executed([site], matrix)], np.zeros(len(matrix)), origin, 0, check=1)


def repeats_in(rows, seeds=1):
    ruler = Ruler.across(rows.count, seeds)
    return draws_of([picked(rows, ruler.places(rows))]).repeats()


@pytest.mark.parametrize("model", [Native, Sobol])
def test_copies_in_workers_are_noticed(model, tmp_path, cli):
    words = told(ts.save_dataset, model(), tmp_path / "raw", 200, 50, seed=0, workers=2)
    assert "repeat one another's values at 'x', so" in words
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted", num_files=3)
    for name in ("raw", "sorted"):
        done = cli("verify", tmp_path / name, "--json")
        assert done.status == 1 and list(json.loads(done.out)["repeated"]) == ["x"]


def test_the_last_task_of_a_job_array_notices(tmp_path):
    array = {"seed": 0, "num_tasks": 2, **UNCHECKED}
    first, last = (
        told(ts.save_dataset, Native(), tmp_path, 40, 20, task=task, **array) for task in range(2)
    )
    assert not first and "trace 20 has the 'x' of trace 0." in last


def test_two_copies_that_fall_out_of_step(tmp_path, cli):
    def model():
        for _ in range(1 + random.randrange(4)):
            ts.observe("x", None, native.draw())

    for task in range(2):
        native = Native()
        array = {"seed": 0, "task": task, "num_tasks": 2}
        words = told(ts.save_dataset, model, tmp_path / "raw", 1200, 300, **array)
    assert "repeat one another's values at 'x'" in words
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    assert "x" in json.loads(cli("verify", tmp_path / "sorted", "--json").out)["repeated"]


@pytest.mark.parametrize(("seed", "count", "whose"), [(0, 60, "."), (1, 30, " of another seed")])
def test_a_later_job_that_repeats_an_earlier_one(seed, count, whose, tmp_path):
    assert not told(ts.save_dataset, Native(), tmp_path, 30, seed=0)
    words = told(ts.save_dataset, Native(), tmp_path, count, seed=seed, **UNCHECKED)
    assert f"of trace 0{whose}" in words


def test_a_dataset_of_the_last_release_is_checked(tmp_path, cli):
    ts.sort_dataset(REPEATED, tmp_path)
    for path in (REPEATED, tmp_path):
        done = cli("verify", path)
        assert (
            done.status == 1 and "repeated: traces repeat one another's values at 'x'," in done.out
        )


def test_a_model_that_seeds_itself(tmp_path, cli):
    def model():
        theta = ts.sample("theta", Normal(0.0, 1.0))
        torch.manual_seed(3)
        ts.observe("y", None, theta + ts.sample("noise", Normal(0.0, 1.0)))

    words = told(ts.save_dataset, model, tmp_path, 50, seed=0)
    assert "the choices at 'noise' have" in words and "observation" not in words
    assert "warning: the choices at 'noise'" in cli("verify", tmp_path).out


@pytest.mark.parametrize("size", [2, 600])
def test_observations_that_never_vary(size, tmp_path, cli):
    def model():
        ts.observe("x", None, np.random.default_rng(42).normal(size=size))
        ts.sample("theta", Normal(0.0, 1.0))

    assert "no observation ever varies" in told(ts.save_dataset, model, tmp_path, 60, 25, seed=0)
    assert "the same 'x'" in cli("verify", tmp_path).out


def innocent():
    k = ts.sample("k", Categorical(torch.ones(40)))
    ts.sample("count", Poisson(3.0))
    ts.sample("off", Bernoulli(0.0))
    ts.observe("level", None, torch.tensor([0.1, 0.7, 1 / 3])[k % 3])
    ts.observe("catalogue", None, torch.sin(k.float()))
    ts.observe("axis", None, torch.linspace(0.1, 0.9, 700))
    ts.observe("clipped", None, torch.randn(()).clamp(-0.1, 0.1))
    image = torch.zeros(30, 30)
    image[3, k % 30] = 0.3 * (k < 4)
    ts.observe("image", None, image)
    ts.tag("setting", 0.25)


def rare():
    ts.observe("event", None, ts.sample("u", Normal(0.0, 1.0)) > 2.6)


@pytest.mark.parametrize("model", [innocent, rare, branching, imaging])
def test_no_alarm(model, tmp_path, cli):
    size = 400 if model is rare else 50
    assert not told(ts.save_dataset, model, tmp_path, 400, size, seed=0)
    assert cli("verify", tmp_path).out.startswith("ok:")


def test_a_design_that_a_writer_repeats_is_no_fault(tmp_path, cli):
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays({"theta": torch.rand(50).repeat(4)}, {"x": torch.rand(200)})
    assert cli("verify", tmp_path).out.startswith("ok:")


def test_chance_collisions_among_millions_of_float32():
    values = np.random.default_rng(0).random(2_000_000, np.float32)
    assert len(np.unique(values)) < len(values) - 100_000
    assert repeats_in(table(values)) == {}
    values[1_234_567:] = values[: len(values) - 1_234_567]
    [repeat] = repeats_in(table(values)).values()
    assert repeat.second - repeat.first == 1_234_567


@pytest.mark.parametrize("levels", [1, 2, 3, 30, 1000])
def test_seeds_with_discrete_values_of_their_own(levels):
    generator = np.random.default_rng(levels)
    tables = [table(generator.choice(generator.random(levels), 300), seed) for seed in range(20)]
    assert repeats_in(Rows.join(tables), 20) == {}


def test_a_generator_that_is_seeded_from_the_clock():
    assert list(repeats_in(table(np.repeat([0.1, 0.7, 0.4], 100)))) == ["x"]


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
    ts.save_dataset(branching, old, 3, seed=9)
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
