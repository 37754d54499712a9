import multiprocessing
import pickle
import re
import runpy
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import CSIS
from pyro.poutine.runtime import _PYRO_STACK

import tracestore as ts
from tests.support import ROOT, branching
from tracestore.inference import posterior
from tracestore.interop.pyro import OfflineCSIS, to_pyro_trace
from tracestore.simulate import runner
from tracestore.simulate.model import pickling
from tracestore.trace import forms

DATA = torch.arange(6.0)


@pytest.fixture(autouse=True)
def own_params():
    with pyro.get_param_store().scope():
        yield


def everything(data, noise=0.5):
    width = pyro.param("width", torch.tensor(2.0), constraint=dist.constraints.positive)
    count = pyro.sample("count", dist.Categorical(torch.ones(3)), infer={"enumerate": "parallel"})
    centre = pyro.sample("centre", dist.Normal(torch.zeros(2), width).to_event(1)).sum()
    for i in pyro.plate("parts", count + 1):
        centre = centre + pyro.sample(f"part_{i}", dist.Uniform(-1.0, 1.0))
    pyro.deterministic("twice", 2 * centre)
    with poutine.scale(scale=0.25):
        pyro.factor("penalty", -centre.abs())
    with pyro.plate("data", len(data), subsample_size=3) as chosen:
        with poutine.mask(mask=chosen != 1):
            local = pyro.sample("local", dist.Normal(centre, 1.0).mask(chosen != 2))
        with poutine.scale(scale=torch.tensor([1.0, 2.0, 3.0])):
            pyro.sample("y", dist.Normal(local, noise), obs=data[chosen])
    with pyro.plate("whole", 2):
        pyro.factor("each", centre)
        pyro.sample("gappy", dist.Poisson(3.0), obs=torch.ones(2), obs_mask=torch.arange(2) > 0)
    return centre


def native(model, *args):
    return poutine.trace(poutine.uncondition(model)).get_trace(*args)


def samples(trace):
    return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}


def test_sites_get_their_kinds_and_observations_are_drawn_afresh(tmp_path):
    dataset = ts.save_dataset(everything, tmp_path, 20, args=(DATA,), kwargs={"noise": 2.0}, seed=0)
    kinds = {name: address.kind for name, address in dataset.addresses.items()}
    assert kinds == {
        **dict.fromkeys(["count", "centre", "local", "gappy_unobserved"], "controlled"),
        **dict.fromkeys(["part_0", "part_1", "part_2"], "controlled"),
        **dict.fromkeys(["y", "gappy_observed"], "observed"),
        **dict.fromkeys(["twice", "penalty", "each", "gappy"], "tag"),
        **dict.fromkeys(["parts", "data", "whole"], "uncontrolled"),
    }
    batch = ts.collate(list(dataset))
    assert batch["y"].unique().numel() == 60
    assert torch.equal(batch["penalty"], -batch["twice"].abs() / 2)
    assert batch["whole"].numel() == 0 and batch["data"].shape == (20, 3)
    assert len(batch.sub_batches) == 3
    for sub in batch.sub_batches:
        assert type(sub.distribution("local")) is torch.distributions.Normal
        assert torch.allclose(sub.distribution("centre").stddev, torch.tensor(2.0))
    assert not any(b'"pyro.' in text for text in dataset._store.site_table.texts)


@pytest.mark.parametrize("seed", range(3))
def test_a_stored_trace_is_the_one_that_pyro_records(tmp_path, seed):
    torch.manual_seed(seed)
    expected = native(everything, DATA)
    torch.manual_seed(seed)
    with ts.TraceWriter(tmp_path) as writer:
        writer.add(ts.record(everything, args=(DATA,), prune=False))
    found = to_pyro_trace(ts.OfflineDataset(tmp_path)[0])

    assert list(samples(found)) == list(samples(expected))
    assert torch.equal(found.log_prob_sum(), expected.log_prob_sum())
    assert torch.equal(found.nodes["_RETURN"]["value"], expected.nodes["_RETURN"]["value"])
    for name, site in samples(expected).items():
        own = found.nodes[name]
        site["infer"].pop("obs", None)
        assert torch.equal(own["value"], site["value"]), name
        assert (own["infer"], own["cond_indep_stack"]) == (site["infer"], site["cond_indep_stack"])


@pytest.mark.parametrize("prune", [True, False])
def test_replay_repeats_the_run(tmp_path, prune):
    for trace in ts.save_dataset(everything, tmp_path, 4, args=(DATA,), seed=1, prune=prune):
        stored = to_pyro_trace(trace)
        replayed = poutine.replay(poutine.uncondition(everything), stored)
        again = poutine.trace(replayed).get_trace(DATA)
        assert torch.equal(2 * again.nodes["_RETURN"]["value"], trace["twice"])
        assert torch.equal(again.nodes["y"]["value"], trace["y"])
        conditioned = poutine.trace(poutine.replay(everything, stored)).get_trace(DATA)
        assert torch.equal(conditioned.nodes["y"]["value"], DATA[trace["data"]])
        if prune:
            with pytest.raises(ts.UnknownFamilyError, match="'y'; prune=False"):
                stored.log_prob_sum()
        else:
            assert torch.allclose(stored.log_prob_sum(), again.log_prob_sum())


ONES = torch.ones(2)
FAMILIES = [
    dist.AsymmetricLaplace(0.0, 1.0, 2.0),
    dist.Bernoulli(logits=ONES),
    dist.Beta(2.0, 3.0),
    dist.BetaBinomial(2.0, 3.0, 5),
    dist.Binomial(7, 0.3),
    dist.Delta(ONES, log_density=-1.5, event_dim=1),
    dist.Dirichlet(ONES),
    dist.DirichletMultinomial(ONES, 4),
    dist.FoldedDistribution(dist.Normal(1.0, 2.0)),
    dist.GammaPoisson(2.0, 1.0),
    dist.Geometric(0.3),
    dist.HalfCauchy(1.0),
    dist.InverseGamma(3.0, 2.0),
    dist.LKJCholesky(3, 1.5),
    dist.LogNormal(0.0, 1.0),
    dist.Logistic(0.0, 1.0),
    dist.MixtureSameFamily(dist.Categorical(ONES), dist.Normal(torch.arange(2.0), 1.0)),
    dist.Multinomial(4, ONES),
    dist.MultivariateNormal(ONES, torch.eye(2)),
    dist.MultivariateStudentT(4.0, ONES, torch.eye(2)),
    dist.Normal(ONES, 1.0).mask(torch.tensor([True, False])).to_event(1),
    dist.OneHotCategorical(ONES),
    dist.OrderedLogistic(torch.tensor(0.5), torch.arange(2.0)),
    dist.Poisson(2.0, is_sparse=True),
    dist.ProjectedNormal(ONES),
    dist.RelaxedOneHotCategorical(torch.tensor(0.7), ONES),
    dist.SkewLogistic(0.0, 1.0, 2.0),
    dist.SoftLaplace(0.0, 1.0),
    dist.Stable(1.7, 0.0),
    dist.TransformedDistribution(dist.Normal(0.0, 1.0), [dist.transforms.ExpTransform()]),
    dist.Uniform(0.0, 2.0),
    dist.Stable(1.5, 0.0, coords="S").mask(False).expand([2]).to_event(1),
    dist.ZeroInflatedDistribution(dist.Poisson(2.0), gate=torch.tensor(0.2)),
    dist.ZeroInflatedNegativeBinomial(3, probs=ONES / 3, gate=torch.tensor(0.2)),
    dist.ZeroInflatedPoisson(ONES, gate=torch.tensor(0.2)),
]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: type(family).__name__)
def test_families_score_alike_alone_and_in_batches(family):
    def model():
        pyro.sample("alone", family)
        with pyro.plate("many", 3, dim=-2):
            pyro.sample("plated", family)

    traces = [ts.record(model, prune=False) for _ in range(5)]
    [sub] = ts.collate(traces).sub_batches
    for name in ("alone", "plated"):
        recorded = torch.stack([trace.variable(name).log_prob for trace in traces])
        assert torch.allclose(sub.distribution(name).log_prob(sub[name]), recorded, atol=1e-5)
        site = to_pyro_trace(traces[0]).nodes[name]
        assert torch.allclose(site["fn"].log_prob(site["value"]), recorded[0], atol=1e-5)
        assert site["fn"]().shape == site["value"].shape
    if hasattr(torch.distributions, type(family).__name__) and "Independent" not in str(family):
        form = traces[0].variable("plated")._site.distribution
        assert not [part for _, part in forms.walk(form) if "pyro." in str(part[1:2])]


def test_a_family_without_a_codec_still_scores_its_stored_value():
    family = dist.GaussianScaleMixture(ONES, torch.zeros(3), torch.ones(3))
    with pytest.warns(UserWarning, match="GaussianScaleMixture at 'x' has no codec"):
        trace = ts.record(lambda: pyro.sample("x", family), prune=False)
    converted = to_pyro_trace(trace)
    assert torch.equal(converted.log_prob_sum(), family.log_prob(trace["x"]))
    assert converted.nodes["x"]["fn"].event_shape == (2,)
    with pytest.raises(ts.UnknownFamilyError, match="only the stored value"):
        converted.nodes["x"]["fn"].log_prob(ONES)


def test_inflation_widens_choices_and_not_observations():
    def model():
        with pyro.plate("many", 2000):
            pyro.sample("x", dist.Normal(0.0, 1.0).mask(True))
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=torch.zeros(2000))
        pyro.sample("other", dist.Gamma(1.0, 1.0))

    torch.manual_seed(0)
    trace = ts.record(model, prior_inflation=True)
    x = trace["x"]
    assert (x.std(), trace["y"].std()) == (pytest.approx(3, 0.1), pytest.approx(1, 0.1))
    assert trace.variable("x").distribution.scale.unique() == 1
    weight = (dist.Normal(0.0, 1.0).log_prob(x) - dist.Normal(0.0, 3.0).log_prob(x)).sum()
    assert trace.log_importance_weight == pytest.approx(float(weight))


def test_the_models_own_handlers_apply():
    def model():
        pyro.sample("hidden", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(0.0, 1.0))

    handled = poutine.block(poutine.condition(model, {"y": torch.tensor(9.0)}), hide=["hidden"])
    for wrapped in (handled, poutine.uncondition(handled)):
        [variable] = ts.record(wrapped).variables
        assert (variable.address, variable.kind) == ("y", "observed") and variable.value != 9


def test_both_kinds_of_statement_mix_and_repeats_are_kept():
    def model():
        for _ in range(2):
            pyro.sample("z", dist.Normal(0.0, 1.0))
        ts.record(lambda: pyro.sample("inner", dist.Normal(0.0, 1.0)))
        branching()

    trace = ts.record(model, prune=False)
    expected = [v.address for v in trace.variables if v.kind != "tag"]
    assert expected[:4] == ["z", "z#2", "k", "z#3"]
    converted = to_pyro_trace(trace)
    assert list(samples(converted)) == expected
    total = sum(trace.variable(address).log_prob for address in expected)
    assert torch.allclose(converted.log_prob_sum(), total)
    with pytest.raises(TypeError, match="batch.traces"):
        to_pyro_trace(ts.collate([trace]))


def test_workers_and_the_command_write_the_same_traces(tmp_path, cli):
    options = {"args": (DATA,), "seed": 0}
    alone = ts.save_dataset(everything, tmp_path / "one", 8, 4, **options)
    assert list(ts.save_dataset(everything, tmp_path / "two", 8, 4, workers=2, **options)) == [
        *alone
    ]
    source = tmp_path / "pyro_coin.py"
    source.write_text(
        "import pyro\ndef coin():\n    pyro.sample('p', pyro.distributions.Beta(2.0, 2.0))\n"
    )
    assert cli("generate", f"{source}:coin", tmp_path / "coin", "--num-traces", 3).status == 0
    assert ts.OfflineDataset(tmp_path / "coin").addresses["p"].family == "Beta"


def test_workers_get_the_trained_params_and_import_pyro_only_for_its_models(tmp_path):
    def plain():
        import sys

        ts.tag("imported", "pyro" in sys.modules)

    def lazy():
        ts.tag("before", 1)
        import pyro

        scale = pyro.param("scale", torch.tensor(1.0), torch.distributions.constraints.positive)
        pyro.sample("x", pyro.distributions.Logistic(0.0, scale))

    def scales(name):
        dataset = ts.save_dataset(lazy, tmp_path / name, 2, 1, executor=pool)
        return [trace.variable("x").distribution.scale.item() for trace in dataset]

    pyro.param("scale", torch.tensor(7.0), dist.constraints.positive)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert ts.save_dataset(plain, tmp_path / "plain", 1, executor=pool)[0]["imported"] is False
        assert scales("trained") == pytest.approx([7, 7])
        pyro.get_param_store()["scale"] = torch.tensor(3.0)
        assert scales("trained more") == pytest.approx([3, 3])
        pyro.clear_param_store()
        assert scales("cleared") == pytest.approx([1, 1])


def shifted():
    pyro.deterministic("sum", pyro.param("a", torch.tensor(0.0)) + pyro.param("b", torch.zeros(())))


def test_the_params_of_the_users_own_process_are_never_replaced(tmp_path, monkeypatch):
    held = pyro.param("a", torch.tensor(1.0))
    pyro.param("b", torch.tensor(10.0))
    with ThreadPoolExecutor(1) as threads:
        assert ts.save_dataset(shifted, tmp_path, 1, executor=threads)[0]["sum"] == 11
    assert pyro.param("a") is held

    sent = pickling.dumps(runner.ModelRunner(shifted))
    monkeypatch.setattr(runner, "_PROGRAM", "another")
    pyro.clear_param_store()
    pyro.param("a", torch.tensor(2.0))
    assert pickle.loads(sent).run()["sum"] == 12

    arrived = pickle.loads(sent)
    arrived.check_parallel()  # As in a DataLoader's worker, whose own params are only initial.
    assert arrived.run()["sum"] == 11


def test_predictive_runs_of_a_pyro_model_ignore_its_data():
    def model():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2):
            pyro.sample("y", dist.Normal(z, 1.0), obs=torch.tensor([2.0, 1.0]))

    y = posterior(model, None, {"y": [2.0, 1.0]}, 800, seed=0, refine=0).predictive(800)["y"]
    assert y.mean() == pytest.approx(1, abs=0.15) and y.std() == pytest.approx(1.155, abs=0.1)


def test_a_failed_run_leaves_no_handler_behind():
    def model():
        steps = iter(pyro.plate("steps", 3))
        next(steps)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        ts.record(model)
    assert not _PYRO_STACK


def test_models_without_pyro_statements_may_overlap_in_threads():
    inside, left, traces = threading.Event(), threading.Event(), []

    def second():
        inside.set()
        left.wait(30)
        branching()

    def first():
        thread.start()
        inside.wait(30)
        branching()

    thread = threading.Thread(target=lambda: traces.append(ts.record(second)))
    traces.append(ts.record(first))
    left.set()
    thread.join()
    assert [trace.length_controlled for trace in traces] == [int(t["k"]) + 2 for t in traces]
    assert len(traces) == 2 and not _PYRO_STACK


def regression(observations=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    if pyro.sample("shifted", dist.Bernoulli(0.5)):
        slope = slope + pyro.sample("shift", dist.Normal(ONES, 1.0).to_event(1)).sum()
    with pyro.plate("data", 6, subsample_size=3) as chosen:
        local = pyro.sample("local", dist.Normal(slope * DATA[chosen], 1.0))
        y = pyro.sample("y", dist.Normal(local, 1.0), obs=DATA[chosen])
    pyro.deterministic("summary", y.mean())


def guide(observations):
    weights, summary = pyro.param("weights", torch.zeros(4)), observations["summary"]
    pyro.sample("slope", dist.Normal(weights[0] * summary, 1.0))
    if pyro.sample("shifted", dist.Bernoulli(logits=weights[1] * summary)):
        pyro.sample("shift", dist.Normal(weights[2] * ONES, 1.0).to_event(1))
    with pyro.plate("data", 6, subsample_size=3) as chosen:
        pyro.sample("local", dist.Normal(weights[3] * observations["y"] + DATA[chosen], 1.0))


def train(csis, steps):
    pyro.clear_param_store()
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Pyro only warns where a trace and the guide disagree.
        losses = [csis.step() for _ in range(steps)]
    return losses, pyro.param("weights").tolist()


def adam():
    return pyro.optim.Adam({"lr": 0.05})


def test_csis_reaches_the_weights_that_traces_in_memory_give(tmp_path):
    held = []
    with ts.TraceWriter(tmp_path) as writer:
        for seed in range(12):
            torch.manual_seed(seed)
            held.append(native(regression))
            torch.manual_seed(seed)
            writer.add(ts.record(regression))
    dataset = ts.OfflineDataset(tmp_path)
    sampler = ts.TraceBatchSampler(dataset, 4, seed=5, mix=4)
    order = (index for _ in range(3) for batch in sampler for index in batch)
    in_memory = CSIS(regression, guide, adam(), training_batch_size=4)
    in_memory._sample_from_joint = lambda: held[next(order)]

    stored = OfflineCSIS(None, guide, adam(), dataset, training_batch_size=4, seed=5)
    losses, weights = train(stored, 7)
    assert (losses, weights) == train(in_memory, 7)
    assert all(weights) and stored.loader.epoch == 2


def test_csis_validates_resumes_and_streams(tmp_path):
    dataset = ts.save_dataset(regression, tmp_path, 10, seed=0)
    training, validation = dataset.split([0.6, 0.4])
    options = {"training_batch_size": 3, "validation_dataset": validation}
    first, second = (OfflineCSIS(None, guide, adam(), training, **options) for _ in range(2))
    train(first, 2)
    second.loader.load_state_dict(first.loader.state_dict())
    assert second.loss_and_grads(False, None) == first.loss_and_grads(False, None)
    expected = first.loss_and_grads(False, [to_pyro_trace(trace) for trace in validation])
    assert first.validation_loss() == pytest.approx(expected)

    streamed = OfflineCSIS(regression, guide, adam(), ts.TraceStream(tmp_path, batch_size=5))
    assert all(train(streamed, 3)[1]) and streamed.training_batch_size == 5
    streamed.validation_loss()
    assert len(streamed.validation_batch) == 20
    with pytest.raises(TypeError, match="expected an OfflineDataset"):
        OfflineCSIS(regression, guide, adam(), str(tmp_path))


def test_csis_refuses_to_validate_on_traces_that_it_trains_on(tmp_path):
    training, validation = (ts.save_dataset(regression, tmp_path / n, 6, seed=0) for n in "ab")
    for each in training, ts.TraceStream(training, 3):
        with pytest.raises(ValueError, match="validation set .* shares traces"):
            OfflineCSIS(regression, guide, adam(), each, validation_dataset=validation)


def test_the_example_finds_the_posterior(tmp_path, capsys):
    runpy.run_path(str(ROOT / "examples" / "from_pyro.py"))["main"](tmp_path)
    found, exact = map(float, re.findall(r"\d+\.\d+", capsys.readouterr().out))
    assert found == pytest.approx(exact, abs=0.2)
