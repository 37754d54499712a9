"""Jobs with a proposal, and with tags."""

import json
import math

import pytest
import torch
import torch.distributions as td
from torch.distributions import Normal, Uniform

import tracestore as ts
from tests.support import branching


def everything(dataset):
    return dataset.__getitems__(range(len(dataset)))


def test_the_prior_is_stored_with_the_weight_that_corrects_for_the_proposal(tmp_path):
    proposal = {"z": Normal(2.0, 0.5), "k": td.Categorical(torch.tensor([0.1, 0.1, 0.8]))}
    dataset = ts.save_dataset(branching, tmp_path, 200, seed=0, proposal=proposal)
    for trace in dataset[:10]:
        assert trace.variable("z").distribution.scale == 1
        ratios = (
            trace.variable(a).distribution.log_prob(trace[a]) - q.log_prob(trace[a])
            for a, q in proposal.items()
        )
        assert abs(trace.log_importance_weight - sum(ratios)) < 1e-4
    found = dataset.statistics(["z", "z#2"])
    assert abs(found["z"].mean - 2) < 0.15 and abs(found["z#2"].mean) < 0.25


BOX = td.Independent(Uniform(torch.zeros(2), 1.0), 1)


@pytest.mark.filterwarnings("ignore:.*effective sample size")
@pytest.mark.parametrize("vectorize", [None, 500])
@pytest.mark.parametrize(
    ("prior", "proposal"),
    [
        (Uniform(0.0, 1.0), Normal(0.9, 0.6)),
        (td.Exponential(2.0), td.Laplace(0.0, 1.0)),
        (BOX, Normal(0.8, 0.7)),
        (BOX, td.MultivariateNormal(torch.zeros(2), 0.5 + torch.eye(2))),
        (td.Binomial(2, 0.25), td.Poisson(2.0)),
        (Uniform(0.0, 1.0), Uniform(-30.0, 1.0)),
    ],
)
def test_values_outside_the_support_never_reach_the_model_or_bias_the_weights(
    prior, proposal, vectorize
):
    def model(*n):
        x = ts.sample("x", prior.expand(n))
        # An assert would lead the search for generators into all of pytest's objects.
        if not prior.support.check(x).all():
            raise ValueError("outside the support")

    count = 10_000 if vectorize else 400
    online = ts.OnlineDataset(model, count, seed=0, proposal={"x": proposal}, vectorize=vectorize)
    batch = everything(online)
    weights = batch.log_importance_weights.exp()
    error = 4 * (weights.std() + 0.5) / math.sqrt(count)
    assert abs(weights.mean() - 1) < error
    assert ((weights @ batch["x"].double() / count - 0.5).abs() < error).all()


@pytest.mark.parametrize(
    ("proposal", "error", "message"),
    [
        (
            {"z": Normal(torch.zeros(2), 1.0)},
            ts.SimulatorError,
            r"'z' draws the shape \[2\], and its prior \[\]",
        ),
        ({"k": Normal(0.0, 1.0)}, ts.SimulatorError, "'k' is discrete"),
        ({"z": 1.0}, TypeError, "not 'z' to a float"),
        (Normal(0.0, 1.0), TypeError, "must be a dict of distributions"),
    ],
)
def test_a_proposal_that_does_not_fit_is_named(proposal, error, message, tmp_path):
    with pytest.raises(error, match=message):
        ts.save_dataset(branching, tmp_path, 3, proposal=proposal)


def test_a_proposal_for_no_address_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="the proposal for 'Z' was never used"):
        ts.save_dataset(branching, tmp_path, 20, 10, proposal={"Z": Normal(0, 1)}, workers=2)


@pytest.mark.filterwarnings("ignore:.*effective sample size")
def test_the_proposal_and_the_tags_are_a_part_of_the_job(tmp_path):
    def job(count, centre=1.0, round=2):
        proposal = None if centre is None else {"z": Normal(centre, 1.0)}
        return ts.save_dataset(
            branching, tmp_path, count, seed=0, proposal=proposal, tags={"round": round}
        )

    assert list(job(5)) == list(job(9))[:5]
    for changed, name in (
        ({"centre": 2.0}, "proposal"),
        ({"centre": None}, "proposal"),
        ({"round": 3}, "tags"),
    ):
        with pytest.raises(ts.JobConflictError, match=f"{name} is"):
            job(20, **changed)


def plain(*n):
    ts.sample("x", Normal(torch.zeros(n), 1.0))


def test_tags_select_a_job_after_merging_and_cost_almost_nothing(tmp_path, cli):
    tags = {"round": 2, "site": "north", "field": torch.tensor([0.5, 1.5])}
    first = {"tags": {"round": 1}, "metadata": {"who": "a"}}
    ts.save_dataset(plain, tmp_path / "raw", 30, seed=0, **first)
    ts.save_dataset(
        plain, tmp_path / "raw", 40, seed=1, tags=tags, vectorize=16, metadata={"who": "b"}
    )
    merged = ts.sort_dataset(tmp_path / "raw", tmp_path / "sorted")
    second = merged.filter(where={"round": lambda number: number == 2})
    assert len(second) == 40 and second[0]["site"] == "north" and second[0]["round"] == 2
    assert second.stack("field")["field"].tolist() == [[0.5, 1.5]] * 40
    text = json.dumps(json.loads(cli("info", tmp_path / "sorted", "--json").out))
    assert all(
        each in text for each in ('"round": 1', '"site": "north"', '"who": "a"', '"who": "b"')
    )

    sizes = []
    for name, own in (("without", None), ("with", tags)):
        ts.save_dataset(plain, tmp_path / name, 20_000, 20_000, seed=0, vectorize=5000, tags=own)
        sizes.append(sum(file.stat().st_size for file in (tmp_path / name).iterdir()))
    assert sizes[1] - sizes[0] < 20_000
    with pytest.raises(ts.SimulatorError, match="'x' is one of the job's tags"):
        ts.save_dataset(plain, tmp_path / "clash", 1, tags={"x": 1})
