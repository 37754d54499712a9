"""Resuming, extending or appending with a model that may have changed."""

import functools
import itertools
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal

import tracestore as ts
from tests.format import make_work
from tests.jobs.rig import files
from tests.support import ROOT, branching
from tracestore.inference import InferenceNetwork
from tracestore.jobs import generate
from tracestore.jobs.model_checks import comparison, outcomes
from tracestore.simulate.model.code import code_digest
from tracestore.storage.manifest import records

WORK = ROOT / "tests/format/work"


class Model:
    def __init__(self, centre=0.0, noise=lambda: 0.0, bug=False):
        self.centre, self.noise, self.bug, self.cache = centre, noise, bug, {}

    def __call__(self):
        x = ts.sample("x", Normal(self.centre, 1.0))
        self.cache[len(self.cache)] = x
        if self.bug and x > 2:
            raise OverflowError
        ts.observe("y", None, x + self.noise())
        ts.tag("hour", time.time() // 3600 + self.bug)


@pytest.mark.parametrize(("count", "workers"), [(40, 1), (60, 1), (60, 2)])
def test_a_changed_model_is_refused_unless_that_is_allowed(tmp_path, count, workers):
    ts.save_dataset(Model(), tmp_path, 40, 10, seed=0)
    before, options = files(tmp_path), {"seed": 0, "workers": workers}
    with pytest.raises(ts.JobConflictError, match="differ, such as 'x' in.*allow_changed_model"):
        ts.save_dataset(Model(0.1), tmp_path, count, 10, **options)
    assert files(tmp_path) == before
    dataset = ts.save_dataset(Model(0.1), tmp_path, count, 10, allow_changed_model=True, **options)
    assert len(dataset) == count


@pytest.mark.parametrize("max_failures", [0, 2])
def test_a_job_resumes_once_a_rare_bug_is_fixed(tmp_path, max_failures):
    with pytest.raises(ts.SimulatorError):
        ts.save_dataset(Model(bug=True), tmp_path, 400, 5, seed=0, max_failures=max_failures)
    assert list(tmp_path.glob("*.sqlite"))
    assert len(ts.save_dataset(Model(), tmp_path, 400, 5, max_failures=9)) == 400


@pytest.mark.parametrize(
    "noise",
    [
        lambda: np.random.default_rng().random(),
        itertools.count().__next__,
        lambda: os.urandom(1)[0],
    ],
    ids=["unseeded", "counter", "discrete"],
)
def test_a_model_that_cannot_repeat_itself_is_judged_by_what_it_can(tmp_path, noise):
    ts.save_dataset(Model(noise=noise), tmp_path, 20, seed=0)
    assert len(ts.save_dataset(Model(noise=noise), tmp_path, 30, seed=0)) == 30
    with pytest.raises(ts.JobConflictError, match="'x'"):
        ts.save_dataset(Model(5.0, noise), tmp_path, 40, seed=0)


@pytest.mark.parametrize("where", ["raw", "sorted"])
@pytest.mark.parametrize("options", [{}, {"seed": 1, "workers": 2}, {"prior_inflation": True}])
def test_only_the_same_model_is_appended(tmp_path, where, options):
    ts.save_dataset(Model(), tmp_path / "raw", 40, seed=0)
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    with pytest.raises(ts.JobConflictError, match="gives other traces than seed 0"):
        ts.save_dataset(Model(0.1), tmp_path / where, 40, **options)
    assert len(ts.save_dataset(Model(), tmp_path / where, 40, **options)) == 80
    assert len(ts.save_dataset(lambda: Model()(), tmp_path / where, 40)) == 120  # A new name.
    with pytest.raises(ts.JobConflictError):
        ts.save_dataset(lambda: Model(0.1)(), tmp_path / where, 40)


@pytest.mark.parametrize("sort", [False, True])
def test_a_vectorized_model_is_compared_in_its_own_calls(tmp_path, sort):
    def model(n):
        ts.sample("x", Normal(centre, 1.0).expand([n]))

    centre, path = 0.0, tmp_path / ("sorted" if sort else "raw")
    ts.save_dataset(model, tmp_path / "raw", 300, 150, vectorize=100, seed=0)
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    centre = 0.1
    with pytest.raises(ts.JobConflictError):
        ts.save_dataset(model, path, 60, vectorize=30)
    centre = 0.0
    assert len(ts.save_dataset(model, path, 60, vectorize=30)) == 360


def test_other_arguments_or_a_proposal_ask_for_other_traces(tmp_path):
    def model(centre):
        ts.sample("x", Normal(centre + edit, 1.0))

    edit = 0
    ts.save_dataset(model, tmp_path, 10, args=(0.0,))
    ts.save_dataset(model, tmp_path, 10, args=(5.0,))
    edit = 1
    with pytest.raises(ts.JobConflictError):
        ts.save_dataset(model, tmp_path, 10, args=(0.0,))
    proposal = {"x": Normal(1.0, 1.0)}
    assert len(ts.save_dataset(model, tmp_path, 10, args=(0.0,), proposal=proposal)) == 30


@pytest.mark.parametrize("options", [{"kwargs": {"noise": 1.0}}, {"args": (1.0,)}])
def test_the_same_arguments_in_another_spelling_ask_for_nothing(tmp_path, options):
    def model(noise=1.0):
        ts.sample("x", Normal(centre, noise))

    centre = 0.0
    ts.save_dataset(model, tmp_path, 10)
    centre = 1.0
    with pytest.raises(ts.JobConflictError):
        ts.save_dataset(model, tmp_path, 10, **options)


def test_a_vectorized_twin_is_compared_by_its_distribution(tmp_path, monkeypatch):
    def twin(n):
        ts.sample("x", Normal(centre, 1.0).expand([n]))

    monkeypatch.setattr(comparison, "_DOUBTFUL_SECONDS", 60)
    ts.save_dataset(lambda: ts.sample("x", Normal(0.0, 1.0)), tmp_path, 200, seed=0)
    centre = 2.0
    with pytest.raises(ts.JobConflictError, match="the quartiles of 'x' were"):
        ts.save_dataset(twin, tmp_path, 100, vectorize=100, seed=1)
    centre = 0.0
    assert len(ts.save_dataset(twin, tmp_path, 100, vectorize=100, seed=1)) == 300


def test_an_older_sort_of_inflated_traces_takes_the_same_model(tmp_path, monkeypatch):
    ts.save_dataset(branching, tmp_path / "raw", 30, seed=0, prior_inflation=True)
    monkeypatch.setattr(records, "_KEPT_BY_A_SORT", ("model", "seed"))
    ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    assert len(ts.save_dataset(branching, tmp_path / "sorted", 30, seed=1)) == 60


def test_the_digest_of_the_code_follows_its_files_and_not_its_cache(tmp_path):
    def model():
        ts.tag("size", len(Path(table).read_text()))

    table = str(tmp_path / "table.csv")
    Path(table).write_text("1")
    before = code_digest((model,))
    Path(table).write_text("12")
    assert code_digest((model,)) != before
    roots = Model(), (), {}
    before = code_digest(roots)
    ts.save_dataset(roots[0], tmp_path / "runs", 3)
    assert len(roots[0].cache) == 3 and code_digest(roots) == before


def rare_branch(edited):
    z = ts.sample("z", Normal(0.0, 1.0))
    ts.observe("y", Normal(z + (edited and z > 1.9), 1.0))


def rare_failure(edited):
    if ts.sample("z", Normal(0.0, 1.0)) > 1.9 and edited:
        raise OverflowError


def prior_alone(edited):
    ts.sample("k", Categorical(torch.tensor([1000.0, 1.0 + edited])))


def narrow_prior(edited):
    ts.sample("mass", Normal(91.1876, 0.002 * (1 + edited)))


def small_beside_large(edited):
    z = ts.sample("z", Normal(0.0, 1.0)).double()
    ts.observe("y", None, torch.stack([2.46e6 + 100 * z, 0.01 * (1 + edited) * z]))


def system_noise(edited):
    ts.observe("y", None, np.random.default_rng().normal(3 * edited))


@pytest.mark.parametrize(
    "edit", [rare_branch, rare_failure, prior_alone, narrow_prior, small_beside_large, system_noise]
)
@pytest.mark.parametrize("seed", [0, 1])
def test_a_change_that_few_values_show_is_refused(tmp_path, edit, seed, monkeypatch):
    monkeypatch.setattr(comparison, "_DOUBTFUL_SECONDS", 60)  # However slow this machine is.
    ts.save_dataset(functools.partial(call, edit), tmp_path, 200, seed=0, max_failures=99)
    monkeypatch.setitem(globals(), "EDITED", True)
    with pytest.raises(ts.JobConflictError, match="gives other traces"):
        ts.save_dataset(functools.partial(call, edit), tmp_path, 300, seed=seed, max_failures=99)


EDITED = False


def call(model):
    model(EDITED)


def test_a_change_outside_the_code_is_refused(tmp_path, monkeypatch):
    def model():
        ts.sample("x", Normal(float(os.environ.get("CENTRE", 0)), 1.0))

    ts.save_dataset(model, tmp_path, 10)
    monkeypatch.setenv("CENTRE", "1")
    with pytest.raises(ts.JobConflictError):
        ts.save_dataset(model, tmp_path, 10)


def test_rounding_of_another_machine_is_no_change(tmp_path):
    def model():
        ts.observe("y", None, ts.sample("z", Normal(0.0, 1.0)) + error)

    error = 0.0
    ts.save_dataset(model, tmp_path, 300, seed=0)
    error = 1e-6
    assert len(ts.save_dataset(model, tmp_path, 310, seed=0)) == 310


def test_a_round_resumes_where_its_network_has_another_digest(tmp_path):
    """The digest covers an encoding of the observation, which differs between processors."""
    network, path = InferenceNetwork.load(WORK / "network.pt"), tmp_path / "round"
    shutil.copytree(WORK / "network_round", path)

    def resume(y):
        proposal = network.proposal({"y": y, "float": 0.5})
        return ts.save_dataset(make_work.model, path, 12, 6, seed=1, proposal=proposal)

    with pytest.raises(ts.JobConflictError):
        resume(-1.0)
    assert len(resume(1.500001)) == 12


def two_versions(tmp_path, first, second):
    ts.save_dataset(lambda: first(), tmp_path / "a", 200, seed=0)
    ts.save_dataset(lambda: second(), tmp_path / "b", 200, seed=0)
    return ts.sort_dataset([tmp_path / "a", tmp_path / "b"], tmp_path / "c", drop_duplicates=True)


@pytest.mark.parametrize(
    "model", [rare_branch, prior_alone, lambda edited: (rare_branch(0), ts.tag("t", edited))]
)
def test_drop_duplicates_refuses_two_versions_of_a_seed(tmp_path, model):
    with pytest.raises(ts.JobConflictError, match="two versions"):
        two_versions(tmp_path, lambda: model(0), lambda: model(1))
    assert not list((tmp_path / "c").iterdir())


def test_drop_duplicates_merges_copies_and_different_datasets(tmp_path):
    assert len(two_versions(tmp_path / "same", branching, branching)) == 200
    assert len(two_versions(tmp_path / "other", branching, lambda: branching(0.5))) == 400


def test_a_model_that_hangs_in_a_fork_is_compared_in_this_process(tmp_path, monkeypatch):
    def model():
        time.sleep(60 * (os.getpid() != parent))
        ts.sample("x", Normal(centre, 1.0))

    monkeypatch.setattr(outcomes, "_FORK_SECONDS", 0.1)
    centre, parent = 0.0, os.getpid()
    ts.save_dataset(model, tmp_path, 10)
    centre = 1.0
    with pytest.raises(ts.JobConflictError):
        ts.save_dataset(model, tmp_path, 10)


def test_tasks_that_ran_at_once_with_different_models_leave_the_job_unfinished(tmp_path, cli):
    """As when each task draws a random network's weights while it imports the model."""

    def task(number):
        path = tmp_path / "runs"
        ts.save_dataset(Model(number / 10), path, 200, 100, seed=0, task=number, num_tasks=2)

    def meanwhile(*_):
        monkeypatch.undo()
        task(0)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(generate, "refuse_hidden_state", meanwhile)
        with pytest.raises(ts.JobConflictError, match="processes .* had different models"):
            task(1)
    assert cli("repair", tmp_path / "runs").status == 1
    with pytest.raises(ts.IncompleteDatasetError, match="different models"):
        ts.OfflineDataset(tmp_path / "runs")
