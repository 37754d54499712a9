import math
from functools import partial

import pyprob
import pytest
import torch
from pyprob import distributions as pd

import tracestore as ts
from tests.interop.pyprob_models import Branching, Tagging, Zoo, assert_same_trace, families
from tracestore.trace.distributions.extra_families import Mixture, ScaledBeta, TruncatedNormal


def both(model, seed, inflate=False, prune=True):
    """One run as tracestore records it, and the same run as pyprob does."""
    pyprob.seed(seed)
    ours = ts.record(model, prior_inflation=inflate, prune=prune)
    pyprob.seed(seed)
    mode = pyprob.TraceMode.PRIOR_FOR_INFERENCE_NETWORK
    return ours, model.sample(mode, pyprob.PriorInflation(int(inflate)))


@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize("model", [Branching, Zoo])
def test_a_trace_is_the_one_that_pyprob_records(model, prune):
    for seed in range(3):
        ours, theirs = both(model(), seed, prune=prune)
        assert_same_trace(ours, theirs)
        assert ours.log_importance_weight == (-1.5 if model is Zoo else 0)


def test_pruning_keeps_what_training_can_use():
    pruned, _ = both(Branching(), 0)
    whole, theirs = both(Branching(), 0, prune=False)
    assert [v.address for v in whole.variables[:-1]] == [v.address for v in theirs.variables]
    kinds = [v.kind for v in whole.variables[-5:]]
    assert kinds == ["uncontrolled", "uncontrolled", "tag", "observed", "result"]
    assert whole.result == theirs.result
    assert whole.variable("y").log_prob == theirs.named_variables["y"].log_prob
    assert whole.variable("y").distribution.loc == whole["total"]
    assert [v.name for v in pruned.variables if v.kind != "controlled"] == ["rough", "total", "y"]
    assert pruned.variable("y").distribution is None
    assert pruned.structure_hash == whole.structure_hash
    assert both(Zoo(), 0, prune=False)[0].variable("penalty").log_prob == -1.5


def test_the_weight_corrects_for_inflation_and_has_no_likelihood():
    ours, theirs = both(Branching(), 1, inflate=True)
    assert_same_trace(ours, theirs)
    expected = theirs.log_importance_weight - float(theirs.log_prob_observed)
    assert ours.log_importance_weight == pytest.approx(expected)
    assert ours.log_importance_weight != 0


def test_every_family_scores_in_a_batch_as_in_pyprob(tmp_path):
    dataset = ts.save_dataset(Zoo(), tmp_path / "zoo", 4, seed=0)
    [sub] = dataset.__getitems__(range(4)).sub_batches
    for address, (name, theirs) in zip(sub.addresses, families().items(), strict=True):
        expected = torch.stack([theirs.log_prob(value) for value in sub[address]])
        if name == "scaled_beta":  # pyprob leaves out the Jacobian.
            expected -= math.log(10)
        found = sub.distribution(address).log_prob(sub[address])
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5, msg=name)
        assert sub.distribution(address).sample().shape == sub[address].shape


def test_a_family_is_stored_as_its_torch_counterpart_is():
    for variable in ts.record(Zoo()).variables_controlled:
        again = ts.Variable(
            variable.address, variable.value, variable.distribution, name=variable.name
        )
        assert again == variable


@pytest.mark.parametrize(
    "distribution",
    [
        TruncatedNormal(1.0, 2.0, -0.5, 2.5),
        TruncatedNormal(0.0, 1.0, 9.0, math.inf),
        ScaledBeta(2.0, 5.0, -3.0, 7.0),
        Mixture(
            torch.tensor([0.25, 0.75]),
            [torch.distributions.Gamma(3.0, 2.0, False), TruncatedNormal(0.0, 1.0, -2.0, 1.0)],
        ),
    ],
    ids=["truncated", "far tail", "beta", "mixture"],
)
def test_the_extra_families_agree_with_their_densities(distribution):
    grid = torch.linspace(-5, 15, 40_001)
    mass = distribution.log_prob(grid).exp() * 20 / 40_000
    assert mass.sum() == pytest.approx(1, abs=5e-3)
    mass /= mass.sum()
    mean = float((mass * grid).sum())
    assert distribution.mean == pytest.approx(mean, abs=2e-3)
    variance = float((mass * (grid - mean) ** 2).sum())
    assert float(distribution.variance) == pytest.approx(variance, rel=1e-2)
    torch.manual_seed(0)
    draws = distribution.expand([2]).sample([5000])
    assert draws.mean() == pytest.approx(mean, abs=0.05 * variance**0.5)
    assert draws.var() == pytest.approx(variance, rel=0.1)


def test_a_users_own_family():
    class Laplace(pd.Distribution):
        def __init__(self):
            super().__init__("Laplace", "Laplace", torch_dist=torch.distributions.Laplace(1.0, 2.0))

    class Constant(pd.Distribution):
        def sample(self):
            return torch.tensor(7.0)

        def log_prob(self, value, sum=False):
            return torch.tensor(0.0)

    class Model(pyprob.Model):
        def forward(self):
            pyprob.sample(Laplace(), name="wrapped")
            pyprob.sample(Constant("Constant"), name="own")

    with pytest.warns(UserWarning, match="Constant at .* has no codec"):
        trace = ts.record(Model())
    assert trace.variable("wrapped").distribution.scale == 2
    assert trace["own"] == 7


def test_workers_online_and_the_command_give_the_same_traces(tmp_path, cli):
    stored = list(ts.save_dataset(Branching(), tmp_path / "a", 12, 4, seed=3, workers=2))
    online = list(ts.OnlineDataset(Branching(), 12, seed=3))
    assert [t.variables for t in stored] == [t.variables for t in online]
    script = tmp_path / "old_model.py"
    script.write_text("from tests.interop.pyprob_models import Branching\nmodel = Branching()\n")
    done = cli("generate", f"{script}:model", tmp_path / "b", "--num-traces", 12, "--seed", 3)
    assert done.status == 0, done.err
    assert list(ts.OfflineDataset(tmp_path / "b")) == stored


def test_arguments_reach_forward():
    trace = ts.record(Branching(), args=(1000.0,), kwargs={"noise": 0.25}, prune=False)
    assert trace["total"] > 900
    assert trace.variable("y").distribution.scale == 0.25
    with pytest.raises(TypeError, match="keeps the keyword 'observe'"):
        ts.record(Branching(), kwargs={"observe": 1})


def test_other_ways_to_name_a_model():
    conditioned = Branching().condition(lambda trace: trace["k"] == 2)
    assert all(trace["k"] == 2 for trace in ts.OnlineDataset(conditioned, 4, seed=0))
    assert "k" in ts.record(Branching().forward)
    with pytest.raises(TypeError, match=r"instance, such as Branching\(\)"):
        ts.record(Branching)


def test_errors_name_their_cause_and_stop_the_recording(tmp_path):
    with pytest.raises(ts.UnstorableError, match="the tag 'extra': a set can't be stored"):
        ts.save_dataset(Tagging({1}), tmp_path / "a", 2)
    with pytest.raises(ts.SimulatorError, match="ValueError"):
        ts.save_dataset(Branching(), tmp_path / "b", 2, kwargs={"noise": -1.0})
    assert pyprob.observe(pd.Normal(0.0, 1.0), 1.0) is None


def test_an_address_dictionary_works_but_not_with_workers(tmp_path):
    model = Branching(address_dict_file_name=str(tmp_path / "addresses"))
    assert ts.record(model).variables[0].address == "__A1__1"
    with pytest.raises(ValueError, match="address dictionary"):
        ts.save_dataset(model, tmp_path / "data", 4, 2, workers=2)


def test_statements_outside_a_model_are_not_stored_as_empty_traces(tmp_path):
    model = Branching()

    def bare():
        return pyprob.sample(pyprob.distributions.Normal(0.0, 1.0))

    for number, call in enumerate([bare, lambda: model.forward(), partial(model.forward, 1.0)]):
        with pytest.raises(ts.SimulatorError, match="nothing was recorded.*pyprob.Model itself"):
            ts.save_dataset(call, tmp_path / str(number), 2)


def test_conditioned_models_are_told_apart(tmp_path):
    def low(trace):
        return trace["k"] == 0

    def high(trace):
        return trace["k"] == 2

    dataset = ts.save_dataset(Branching().condition(low), tmp_path, 3, seed=0)
    assert [trace["k"] for trace in dataset] == [0, 0, 0]
    for other in (Branching().condition(high), Zoo().condition(low)):
        with pytest.raises(ts.JobConflictError, match="model is"):
            ts.save_dataset(other, tmp_path, 3, seed=0)


def test_a_name_that_is_not_text_is_reported():
    class Numbered(pyprob.Model):
        def forward(self):
            pyprob.tag(1.0, name=5)

    with pytest.raises(ts.UnstorableError, match="named 5, and a name must be text"):
        ts.record(Numbered())
