import pytest
import torch
from torch.distributions import Categorical, Normal, Poisson

import tracestore as ts
from benchmarks import workloads
from examples.network import VIEWS, InferenceNetwork
from tests.support import branching

STATEMENTS = (ts.sample, ts.observe, torch.distributions)


def everything(dataset):
    [batch] = ts.make_loader(dataset, len(dataset))
    return batch


def loss_and_gradients(network, batch, view):
    network.zero_grad()
    loss = network(batch, view)
    loss.backward()
    return {"loss": loss.detach(), **{n: p.grad for n, p in network.named_parameters()}}


@pytest.mark.parametrize("name", ["gauss", "decay", "grammar"])
def test_both_views_give_one_loss_and_the_same_gradients(name, tmp_path):
    dataset = ts.save_dataset(getattr(workloads, name), tmp_path, 24, args=STATEMENTS, seed=0)
    torch.manual_seed(0)
    network = InferenceNetwork(dataset)
    for parameter in network.heads.parameters():  # At zero they would hide the core.
        torch.nn.init.normal_(parameter, std=0.3)
    batch = ts.collate(list(dataset)[:16])
    assert len(batch.sub_batches) > 1

    first, second = (loss_and_gradients(network, batch, view) for view in VIEWS)
    torch.testing.assert_close(first, second, rtol=1e-3, atol=1e-5)
    assert first["core.weight_hh_l0"].any() and first["encoders.0.first.weight"].any()


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("model", [workloads.decay, workloads.grammar])
def test_the_untrained_loss_is_the_weighted_surprise_of_the_prior(model, view, tmp_path):
    dataset = ts.save_dataset(model, tmp_path, 3, args=STATEMENTS, seed=0, prior_inflation=True)
    surprises = [
        -sum(v.distribution.log_prob(v.value) for v in trace.variables_controlled)
        * torch.tensor(trace.log_importance_weight).exp()
        for trace in dataset
    ]
    loss = InferenceNetwork(dataset)(everything(dataset), view)
    torch.testing.assert_close(loss, torch.stack(surprises).mean(), rtol=1e-4, atol=0)


def test_a_proposal_never_sees_its_own_value_or_a_later_one(sorted_path):
    network = InferenceNetwork(ts.OfflineDataset(sorted_path))
    values = torch.tensor([[1.0, 2.0, 3.0, 4.0], [1.0, 2.0, -3.0, -4.0]])
    first, second = network.run_core(torch.zeros(2, 32), torch.arange(4), values)
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


def test_training_lowers_the_loss_on_traces_that_were_held_out(sorted_path):
    training, held_out = ts.OfflineDataset(sorted_path).split([0.7, 0.3])
    torch.manual_seed(0)
    network, loader = InferenceNetwork(training), ts.make_loader(training, 32)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    before = network(everything(held_out))
    for _ in range(5):
        for batch in loader:
            optimizer.zero_grad()
            network(batch).backward()
            optimizer.step()
    assert network(everything(held_out)) < before - 0.5


def test_building_reads_no_trace(sorted_path, monkeypatch):
    dataset = ts.OfflineDataset(sorted_path)
    monkeypatch.delattr(ts.Batch, "__init__")
    assert list(InferenceNetwork(dataset).numbers) == ["k", "z", "z#2", "z#3"]


@pytest.mark.parametrize("view", VIEWS)
def test_traces_without_choices_add_nothing(view, tmp_path):
    def model():
        if ts.sample("coin", Categorical(torch.ones(2)), control=False):
            branching()
        else:
            ts.observe("y", Normal(0.0, 1.0))

    dataset = ts.save_dataset(model, tmp_path, 20, seed=0)
    network = InferenceNetwork(dataset)
    empty, rest = dataset.filter(length=0), dataset.filter(address="k")
    assert loss_and_gradients(network, everything(empty), view)["loss"] == 0
    torch.testing.assert_close(
        network(everything(dataset), view) * 20, network(everything(rest), view) * len(rest)
    )


@pytest.mark.parametrize("prior", [Poisson(3.0), Normal(torch.zeros(2), 1.0)])
def test_a_choice_without_a_head_is_named(prior, tmp_path):
    def model():
        ts.observe("y", Normal(ts.sample("odd", prior).sum(), 1.0))

    with pytest.raises(ValueError, match="no head for 'odd'"):
        InferenceNetwork(ts.save_dataset(model, tmp_path, 2, seed=0))
