"""A vectorized job is an ordinary job."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.support import by_id, shelves, walk
from tracestore.inference import InferenceNetwork, posterior, train
from tracestore.inference.sampling import proposals
from tracestore.inference.sampling.folded import FoldedLayers

OPTIONS = {"vectorize": 16, "seed": 3}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return list(ts.save_dataset(walk, tmp_path_factory.mktemp("walk"), 100, **OPTIONS))


def test_the_traces_and_ids_depend_on_the_seed_alone(reference, tmp_path, cli):
    assert len(by_id(reference)) == 100 and len({t.structure_hash for t in reference}) > 5
    assert len({trace["x"].item() for trace in reference}) == 100
    with ThreadPoolExecutor(2) as threads:
        ways = [{"workers": 2}, {"executor": threads}, {"num_traces_per_file": 7}, {"timeout": 60}]
        for number, way in enumerate(ways):
            way = {"num_traces_per_file": 24, **way, **OPTIONS}
            assert list(ts.save_dataset(walk, tmp_path / str(number), 100, **way)) == reference
    for task in (1, 0):
        array = ts.save_dataset(walk, tmp_path / "array", 100, task=task, num_tasks=2, **OPTIONS)
    assert list(array) == reference
    flags = "--num-traces", 100, "--vectorize", 16, "--seed", 3
    assert cli("generate", "tests.support:walk", tmp_path / "command", *flags).status == 0
    assert list(ts.OfflineDataset(tmp_path / "command")) == reference
    assert cli("verify", tmp_path / "command").status == 0
    assert by_id(ts.sort_dataset(tmp_path / "array", tmp_path / "sorted")) == by_id(reference)


def test_it_is_resumed_and_extended_and_reports_progress(reference, tmp_path):
    ts.save_dataset(walk, tmp_path, 37, 10, **OPTIONS)
    shelves(tmp_path)[1].unlink()
    seen = []
    dataset = ts.save_dataset(
        walk, tmp_path, 100, progress=lambda *now: seen.append(now), **OPTIONS
    )
    assert list(dataset) == reference and (seen[0], seen[-1]) == ((27, 100), (100, 100))
    for other in (8, None):
        with pytest.raises(ts.JobConflictError, match="vectorize is 16 there"):
            ts.save_dataset(walk, tmp_path, 200, vectorize=other, seed=3)


def test_an_online_dataset_has_the_same_traces_or_without_a_seed_fresh_ones(reference):
    online, indices = ts.OnlineDataset(walk, 100, **OPTIONS), [99, 3, 4, 40, 2, 3]
    assert online.__getitems__(indices).traces == [reference[index] for index in indices]
    batches = list(ts.make_loader(ts.OnlineDataset(walk, 100, vectorize=16), 25))
    assert len(torch.cat([batch["y"] for batch in batches]).unique()) == 100


def fragile(n, fault):
    if (ts.sample("x", Normal(torch.zeros(n), 1.0)) > 1.8).any():
        os._exit(3) if fault == "exit" else 1 / 0


@pytest.mark.parametrize(("fault", "workers"), [("raise", 1), ("exit", 2)])
def test_a_failing_call_names_its_seed_and_rows_and_counts_once(fault, workers, tmp_path):
    options = {"args": (fault,), "vectorize": 8, "seed": 0, "workers": workers}
    with pytest.raises(ts.SimulatorError, match=r"traces \d+ to \d+ of seed 0.*vectorize=8"):
        ts.save_dataset(fragile, tmp_path / "none", 80, 40, **options)
    whole, cut = (
        ts.save_dataset(fragile, tmp_path / str(size), 80, size, max_failures=20, **options)
        for size in (40, 5)
    )
    assert whole.failures == cut.failures != () and list(whole) == list(cut)
    assert whole.stack("x")["x"].max() <= 1.8


def test_max_length_counts_the_choices_of_a_row(tmp_path):
    with pytest.raises(ts.SimulatorError, match="more than max_length=3"):
        ts.save_dataset(walk, tmp_path / "short", 16, max_length=3, **OPTIONS)
    assert len(ts.save_dataset(walk, tmp_path / "long", 16, max_length=60, **OPTIONS)) == 16


def test_a_model_that_wants_its_count_is_pointed_to_vectorize(tmp_path):
    with pytest.raises(TypeError, match="with vectorize=, its first argument"):
        ts.save_dataset(lambda n: None, tmp_path, 10)


def repeats(n):
    """The rows of the second statement differ in address, and so do those of the last."""
    extra = ts.sample("extra", torch.distributions.Bernoulli(torch.full([n], 0.5))).bool()
    total = ts.sample("z", Normal(torch.zeros(n), 1.0), where=extra) * extra
    total = total + ts.sample("z", Normal(torch.zeros(n), 1.0))
    ts.observe("y", Normal(total, 0.5))
    return total


def test_a_vectorized_posterior_is_exact_and_calls_the_network_once_a_statement(
    tmp_path, monkeypatch
):
    dataset = ts.save_dataset(repeats, tmp_path, 10_000, vectorize=2000, seed=0)
    network, calls, apply = InferenceNetwork(dataset, width=16), [], FoldedLayers.__call__

    def counted(*inputs):
        calls.append(len(outputs := apply(*inputs)))
        return outputs

    train(network, dataset, num_traces=20_000, learning_rate=0.01)
    monkeypatch.setattr(proposals, "DEFENSIVE_SHARE", 0.0)
    monkeypatch.setattr(FoldedLayers, "__call__", counted)
    result = posterior(repeats, network, {"y": 2.5}, 5000, vectorize=5000, seed=0, refine=0)
    assert 3 <= len([count for count in calls if count > 1000]) <= 6

    variances = torch.tensor([1.25, 2.25])
    joint = Normal(0.0, variances.sqrt()).log_prob(torch.tensor(2.5)) - torch.tensor(2.0).log()
    shares = joint.softmax(0)
    assert result.ess > 1500 and abs(result.log_evidence - joint.logsumexp(0)) < 0.04
    assert abs(result.mean("extra") - shares[1]) < 0.03
    exact = shares @ (2.5 * (variances - 0.25) / variances)
    assert abs(result.expectation(lambda trace: trace.result) - exact) < 0.04
    batch = ts.collate(result.traces[:50])
    joints = [
        sum(v.distribution.log_prob(v.value) for v in t.variables_controlled)
        + Normal(t.result, 0.5).log_prob(t["y"])
        for t in batch.traces
    ]
    weights = torch.stack(joints) - network.log_prob(batch)
    torch.testing.assert_close(weights.double(), result.log_weights[:50], atol=1e-3, rtol=0)
    shared = posterior(repeats, network, {"y": 2.5}, 250, vectorize=100, seed=0, workers=2)
    assert (
        shared.traces == posterior(repeats, network, {"y": 2.5}, 250, vectorize=100, seed=0).traces
    )


def test_rows_that_skip_a_given_observation_have_no_weight():
    def model(n):
        x = ts.sample("x", Normal(torch.zeros(n), 1.0))
        ts.observe("y", Normal(x, 1.0), where=x > 0)

    result = posterior(model, None, {"y": 0.0}, 4000, vectorize=1000, seed=0)
    assert abs(result.mean("x") - torch.pi**-0.5) < 0.03 and result.resample(99)["x"].min() > 0
