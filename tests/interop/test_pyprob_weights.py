"""What weighs the traces of pyprob's models and files."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pyprob
import pytest
import torch
from pyprob import distributions as pd

import tracestore as ts
from tests.interop.pyprob_models import Branching, read_files, sort_files, write_files
from tracestore.inference import posterior
from tracestore.interop.pyprob import importer

pytestmark = pytest.mark.filterwarnings("ignore:.*effective sample size")


class Pulled(pyprob.Model):
    def __init__(self, name=None):
        super().__init__()
        self.factor_name = name

    def forward(self):
        z = pyprob.sample(pd.Normal(0.0, 1.0), name="z")
        pyprob.factor(log_prob=-0.5 * (z - 2) ** 2, name=self.factor_name)
        pyprob.observe(pd.Normal(z, 1.0), name="y")


def pull(trace):
    return pytest.approx(-0.5 * (trace["z"].item() - 2) ** 2, abs=1e-4)


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("name", [None, "pull"])
def test_a_factor_is_in_the_weight(tmp_path, name, prune):
    model = Pulled(name)
    traces = [
        *ts.save_dataset(model, tmp_path / "live", 2, seed=0, prune=prune),
        *ts.OnlineDataset(model.condition(lambda trace: trace["z"] > 0), 2, prune=prune),
        ts.record(model, prune=prune),
    ]
    source = write_files(model, tmp_path / "raw", 3, 3, prune=prune)
    options = {"unnamed_weights": "keep"} if prune and name is None else {}
    for trace in [*traces, *ts.import_dataset(source, tmp_path / "new", **options)]:
        assert trace.log_importance_weight == pull(trace)


def test_the_posterior_counts_a_factor_once():
    result = posterior(Pulled(), None, {"y": 1.0}, 400, seed=0, refine=0)
    z = torch.stack([trace["z"] for trace in result.traces])
    expected = -0.5 * (z - 2) ** 2 + torch.distributions.Normal(z, 1.0).log_prob(torch.ones(()))
    torch.testing.assert_close(result.log_weights.float(), expected)


def test_the_runs_that_a_conditioned_model_rejects_add_no_weight():
    prior, proposal = torch.distributions.Normal(0.0, 1.0), torch.distributions.Normal(-1.0, 2.0)
    model = Pulled().condition(lambda trace: trace["z"] > 0)
    for trace in ts.OnlineDataset(model, 6, seed=0, proposal={"z": proposal}):
        ratio = float(prior.log_prob(trace["z"]) - proposal.log_prob(trace["z"]))
        assert trace.log_importance_weight - ratio == pull(trace)


def test_a_statement_in_a_thread_of_the_model_is_recorded():
    class Threaded(pyprob.Model):
        def forward(self):
            pyprob.sample(pd.Normal(0.0, 1.0), name="a")
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: pyprob.sample(pd.Normal(0.0, 1.0), name="b")).result()

    trace = ts.record(Threaded())
    assert [variable.name for variable in trace.variables_controlled] == ["a", "b"]


class Noisy(pyprob.Model):
    """Its uncontrolled choices are inflated, and its observations look much like them."""

    def __init__(self, named=True, first=None, scale=1.0):
        super().__init__()
        self.named, self.first, self.scale = named, first or pd.Normal(0.0, 1.0), scale

    def forward(self):
        z = pyprob.sample(self.first, name="z")
        choices = {
            "noise": pd.Normal(z, self.scale),
            "field": pd.Normal(torch.zeros(5), self.scale),
            "kind": pd.Categorical([0.7, 0.2, 0.1]),
            "even": pd.Categorical([1.0] * 7),
        }
        for name, distribution in choices.items():
            pyprob.sample(distribution, name=name if self.named else None, control=False)
        observations = {
            "y": pd.Normal(z, self.scale),
            "sharp": pd.Normal(z, 0.133),
            "image": pd.Normal(torch.zeros(5), 0.3),
            "label": pd.Categorical([0.7, 0.2, 0.1]),
            "certain": pd.Categorical([1.0, 0.0]),
            "count": pd.Poisson(3.0),
            "tail": pd.Weibull(1.0, 0.7),
        }
        for name, distribution in observations.items():
            pyprob.observe(distribution, name=name)


CHOICES = ["noise", "field", "kind", "even"]
OBSERVATIONS = ["y", "sharp", "image", "label", "certain", "count", "tail"]


def inflation(theirs):
    likelihood = sum(theirs.named_variables[name].log_importance_weight for name in OBSERVATIONS)
    return pytest.approx(theirs.log_importance_weight - likelihood, abs=1e-9)


@pytest.mark.parametrize(
    ("options", "prune"),
    [({}, True), ({"first": pd.Uniform(0.0, 1.0), "scale": 1e4}, True), ({}, False)],
)
def test_an_inflated_uncontrolled_choice_is_no_observation(tmp_path, options, prune):
    source = write_files(Noisy(**options), tmp_path / "raw", 24, 8, prune=prune, inflate=True)
    dataset = ts.import_dataset(source, tmp_path / "new")
    assert {dataset.addresses[v.address].kind for v in map(dataset[0].variable, CHOICES)} == {
        "uncontrolled"
    }
    for ours, theirs in zip(dataset, read_files(source), strict=True):
        assert [v.name for v in ours.variables if v.kind == "observed"] == OBSERVATIONS
        assert ours.log_importance_weight == inflation(theirs)


def test_three_traces_show_a_choice_with_a_fixed_prior(tmp_path):
    source = write_files(Noisy(scale=50.0), tmp_path / "raw", 3, 3, inflate=True)
    addresses = ts.import_dataset(source, tmp_path / "new").addresses
    assert [addresses[name].kind for name in ("field", "image")] == ["uncontrolled", "observed"]


def test_without_inflation_every_observation_stays_one(tmp_path):
    source = write_files(Noisy(first=pd.Uniform(0.0, 1.0)), tmp_path / "raw", 12, 12)
    for trace in ts.import_dataset(source, tmp_path / "new"):
        assert [v.name for v in trace.variables if v.kind == "observed"] == OBSERVATIONS
        assert trace.log_importance_weight == 0


def test_a_choice_on_a_rare_branch_is_recognized_too(tmp_path, monkeypatch):
    class Rare(pyprob.Model):
        def forward(self):
            if pyprob.sample(pd.Uniform(0.0, 1.0)) < 0.3:
                pyprob.sample(pd.Normal(0.0, 1.0), name="noise", control=False)

    monkeypatch.setattr(importer, "_SURVEYED_TRACES", 1)
    source = write_files(Rare(), tmp_path / "raw", 80, 80, inflate=True)
    assert ts.import_dataset(source, tmp_path / "new").addresses["noise"].kind == "uncontrolled"


def test_a_weight_that_pruning_left_without_an_owner_needs_the_users_word(tmp_path, cli):
    source = write_files(Noisy(named=False), tmp_path / "raw", 12, 12, inflate=True)
    with pytest.raises(ts.UnstorableError, match="variables that pruning removed.*keep.*drop"):
        ts.import_dataset(source, tmp_path / "new")
    assert cli("import", source, tmp_path / "new", "--unnamed-weights", "keep").status == 0
    for ours, theirs in zip(ts.OfflineDataset(tmp_path / "new"), read_files(source), strict=True):
        assert ours.log_importance_weight == inflation(theirs)
    with pytest.raises(ts.JobConflictError, match="weights"):
        ts.import_dataset(source, tmp_path / "new", unnamed_weights="drop")
    with pytest.raises(ValueError, match="'keep' or 'drop'"):
        ts.import_dataset(source, tmp_path / "other", unnamed_weights="yes")


def test_the_likelihood_of_an_unnamed_observation_can_be_dropped(tmp_path):
    class Unnamed(pyprob.Model):
        def forward(self):
            pyprob.observe(pd.Normal(pyprob.sample(pd.Normal(0.0, 1.0)), 1.0))

    source = write_files(Unnamed(), tmp_path / "raw", 2, 2)
    dataset = ts.import_dataset(source, tmp_path / "new", unnamed_weights="drop")
    assert [trace.log_importance_weight for trace in dataset] == [0, 0]


def test_an_import_that_left_factors_out_is_not_continued(tmp_path, monkeypatch):
    source = write_files(Pulled("pull"), tmp_path / "raw", 4, 2)
    with monkeypatch.context() as earlier:  # As in a release that recorded no such option.
        earlier.setattr(importer, "_OTHER_WEIGHTS", "unknown")
        ts.import_dataset(source, tmp_path / "new")
    for _ in range(2):
        with pytest.raises(ts.JobConflictError, match="earlier release.*factors"):
            ts.import_dataset(source, tmp_path / "new")
        write_files(Pulled("pull"), source, 2, 2)


def test_a_dataset_is_not_imported_beside_its_sorted_copy(tmp_path):
    raw = write_files(Branching(), tmp_path / "raw", 12, 6)
    in_order = sort_files(raw, tmp_path / "sorted", 5)
    both = shutil.copytree(in_order, shutil.copytree(raw, tmp_path / "both"), dirs_exist_ok=True)
    for number, (first, second) in enumerate([(raw, in_order), (in_order, raw), (raw, both)]):
        ts.import_dataset(first, tmp_path / str(number))
        with pytest.raises(ts.JobConflictError, match="already holds.*sorted copy"):
            ts.import_dataset(second, tmp_path / str(number))
        assert len(ts.import_dataset(first, tmp_path / str(number))) == 12
    other = write_files(Branching(), tmp_path / "other", 4, 4)
    assert len(ts.import_dataset(other, tmp_path / "1")) == 16


def test_the_traces_of_a_discrete_model_may_recur_in_another_import(tmp_path):
    class Coin(pyprob.Model):
        def forward(self):
            pyprob.observe(pd.Bernoulli(0.1 + 0.8 * pyprob.sample(pd.Bernoulli(0.5))), name="y")

    for count in (20, 4):
        source = write_files(Coin(), tmp_path / str(count), count, count)
        dataset = ts.import_dataset(source, tmp_path / "new")
    assert len(dataset) == 24


def test_an_import_stores_no_path(tmp_path):
    ts.import_dataset(write_files(Branching(), tmp_path / "private", 2, 2), tmp_path / "new")
    for file in (tmp_path / "new").iterdir():
        assert b"private" not in file.read_bytes() and tmp_path.name not in str(file.read_bytes())
