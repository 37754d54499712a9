"""A vectorized run against its one-at-a-time twin."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributions as td
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal

import tracestore as ts
from tests.trace.distributions import test_families
from tracestore.inference import posterior

ROWS = 7

#: By name: a distribution from a parameter, which has a leading dimension or none.
FAMILIES = {
    "normal": lambda p: Normal(p, 1.0),
    "double": lambda p: td.Uniform(p.double(), p.double() + 1),
    "category": lambda p: td.Categorical(logits=p[..., None] * torch.arange(3.0)),
    "vector": lambda p: td.Independent(td.Gamma(p[..., None].abs() + torch.ones(2), 1.0), 1),
    "correlated": lambda p: td.MultivariateNormal(p[..., None] * torch.ones(2), torch.eye(2)),
    "transformed": lambda p: td.TransformedDistribution(
        Normal(p, 1.0), [td.AffineTransform(1.0, 2.0), td.ExpTransform()]
    ),
    "image": lambda p: td.Bernoulli(p[..., None].sigmoid() ** 3 * torch.ones(600)),
    "odd bytes": lambda p: td.Categorical(logits=p[..., None, None] * torch.ones(300, 2)),
}
STATEMENTS = st.tuples(
    st.sampled_from(["sample", "uncontrolled", "observe", "tag", "text"]),
    st.sampled_from(["a", "b", "c#"]),
    st.sampled_from(list(FAMILIES)),
    st.one_of(st.none(), st.lists(st.booleans(), min_size=ROWS, max_size=ROWS)),
)


def execute(program, parameters, draws=None, row=None):
    """Vectorized, and returning what it drew; or for one row, and given those draws."""
    made = []
    for number, (kind, name, family, mask) in enumerate(program):
        prior, where, value = FAMILIES[family](parameters), {}, None
        if row is not None:
            if mask is not None and not mask[row]:
                continue
            value = draws[number][row]
        elif mask is not None:
            where = {"where": torch.tensor(mask)}
        if kind == "observe":
            value = ts.observe(name, prior, value, **where)
        elif kind in ("tag", "text"):
            if row is None:
                value = (
                    prior.sample().numpy() if kind == "tag" else [f"t{n % 3}" for n in range(ROWS)]
                )
            ts.tag(name, value, **where)
        else:
            value = ts.sample(name, prior, control=kind == "sample", value=value, **where)
        made.append(value)
    return made


@settings(max_examples=60)
@given(st.lists(STATEMENTS, max_size=9), st.booleans())
def test_each_row_is_the_trace_that_its_twin_records(program, prune):
    parameters, draws = torch.linspace(-2, 2, ROWS), []

    def vectorized(n):
        ts.tag("always", torch.arange(n))
        draws[:] = execute(program, parameters)

    def twin(row):
        ts.tag("always", torch.tensor(row))
        execute(program, parameters[row], draws, row)

    online = ts.OnlineDataset(vectorized, ROWS, vectorize=ROWS, seed=0, prune=prune)
    batch = online.__getitems__(range(ROWS))
    twins = [ts.record(twin, args=(row,), prune=prune) for row in range(ROWS)]
    for trace, expected in zip(batch.traces, twins, strict=True):
        assert [v.address for v in trace.variables] == [v.address for v in expected.variables]
        for ours, theirs in zip(trace.variables, expected.variables):
            assert ours._site is theirs._site
            assert np.array_equal(ours.value, theirs.value)
            if ours.distribution is not None:  # torch's last bits depend on shapes.
                scores = (each.distribution.log_prob(ours.value) for each in (ours, theirs))
                torch.testing.assert_close(*scores)
                torch.testing.assert_close(ours.notes, theirs.notes)
    keys = [
        [(s.structure_hash, s.rows.tolist()) for s in b.sub_batches]
        for b in (batch, ts.collate(twins))
    ]
    assert keys[0] == keys[1]
    assert torch.equal(batch.packed().values, ts.collate(twins).packed().values)


def run(model, count=4, **options):
    return ts.OnlineDataset(model, count, vectorize=count, seed=0, **options).__getitems__(
        range(count)
    )


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            lambda n: ts.sample("x", Normal(0.0, 1.0)),
            r"sample\('x'\).* batch shape \[\].*\[4, ...\]",
        ),
        (lambda n: ts.observe("y", None, np.ones((3, n))), r"observe\('y'\).*\[3, 4\].*\[4, ...\]"),
        (lambda n: ts.tag("t", 1.0), r"tag\('t'\).* shape \[\].*\[4, ...\]"),
        (
            lambda n: ts.tag("t", [1] * n, where=torch.ones(n, 1) > 0),
            r"where has the shape \[4, 1\].*\[4\]",
        ),
        (lambda n: ts.tag("t", [1] * n, where=torch.ones(n)), "torch.float32.*boolean"),
    ],
)
def test_a_wrong_shape_names_the_statement_and_both_shapes(statement, message):
    with pytest.raises(ts.SimulatorError, match=message):
        run(statement)


def test_a_mask_of_many_rows_in_a_single_run_points_to_vectorize():
    def model(where):
        return ts.sample("x", Normal(0.0, 1.0), where=where)

    assert [len(ts.record(model, args=(w,)).variables) for w in (True, torch.tensor(False))] == [
        1,
        0,
    ]
    with pytest.raises(ValueError, match="pass vectorize="):
        ts.record(model, args=(torch.ones(3) > 0,))


def test_a_mask_and_a_value_that_change_in_place_afterwards_are_recorded_as_they_were():
    def model(n):
        going, x = np.ones(n, bool), np.zeros(n)
        for row in range(n):
            ts.observe("x", None, x, where=going)
            going[row], x[:] = False, x + 1

    assert [[v.value.item() for v in t.variables] for t in run(model, 3).traces] == [
        [0],
        [0, 1],
        [0, 1, 2],
    ]


def test_inflation_weighs_each_row_by_its_own_choices():
    def model(n):
        first = ts.sample("x", Normal(torch.arange(float(n)), 1.0), where=torch.arange(n) % 2 == 0)
        ts.sample("x", Normal(first, 2.0), where=torch.arange(n) % 3 > 0)

    batch = run(model, 400, prior_inflation=True)
    for trace in batch.traces[:12]:
        pairs = [(v.distribution, v.value) for v in trace.variables]
        weight = sum(d.log_prob(x) - Normal(d.loc, 3 * d.scale).log_prob(x) for d, x in pairs)
        assert abs(trace.log_importance_weight - weight) < 1e-4
    [group] = batch.by_family()
    assert abs(((group.values - group.distribution.loc) / group.distribution.scale).std() - 3) < 0.4


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("name", sorted(test_families.FAMILIES.keys() - {"LogisticNormal scalar"}))
def test_every_family_is_cut_into_rows_though_their_count_is_an_event_size(name):
    make = test_families.FAMILIES[name]
    [twin] = ts.record(lambda: ts.sample("a", make())).variables
    for count in (1, 3):
        prior, where = make(count), torch.arange(count) != 1
        value = prior.sample()
        batch = run(lambda n: ts.sample("a", prior, value=value, where=where), count)  # noqa: B023
        for trace, expected in zip(batch.traces[::2], prior.log_prob(value)[::2], strict=True):
            [own] = trace.variables
            assert own._site is twin._site
            torch.testing.assert_close(own.distribution.log_prob(own.value), expected)


@pytest.mark.filterwarnings("ignore:.*effective sample size")
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("count", [2, 3])
def test_a_row_scores_its_own_vector_of_observations(count, masked):
    given, centres = torch.tensor([0.0, 1.0]), torch.arange(float(count))

    def model(n):
        own = centres[:n]
        for where in (own < 1, own >= 1) if masked else (None,):
            ts.observe("y", Normal(own, 1.0), given.expand(n, 2), where=where)

    expected = Normal(centres[:, None], 1.0).log_prob(given)
    notes = [trace.variable("y").notes for trace in run(model, count, prune=False).traces]
    torch.testing.assert_close(torch.stack([each["log_prob"] for each in notes]), expected)
    result = posterior(model, None, {"y": given}, count, vectorize=count)
    torch.testing.assert_close(result.log_weights.float(), expected.sum(1))


def test_a_value_outside_the_support_costs_no_other_row_its_score():
    def model(n):
        likelihood = td.Exponential(torch.ones(n), validate_args=True)
        values = torch.tensor([1.0, torch.nan, -1.0, 2.0])
        ts.observe("y", likelihood, values, where=~values.isnan())

    notes = [[v.notes for v in trace.variables] for trace in run(model, prune=False).traces]
    assert notes == [[{"log_prob": -1}], [], [{}], [{"log_prob": -2}]]


@pytest.mark.parametrize(
    "tags",
    [
        ["a", 1, 2.5, None],
        [["a", "b"], ["c", "d"], ["e", "f"], ["a", "b"]],
        [[1], [], [2, 3], {"a": 4}],
        pd.Series(["a", "bb", "c", "a"]),
        np.array(["a", "bb", "c", "a"]),
    ],
)
def test_tags_that_are_not_numbers_come_back_as_they_were(tags):
    def model(n):
        ts.tag("t", tags, where=(np.arange(n) < 2)[::-1])
        ts.tag("t", tags)

    found = [[v.value for v in trace.variables] for trace in run(model).traces]
    assert found == [[tag] * (1 + row // 2) for row, tag in enumerate(tags)]


class OnGrid(Normal):
    def __init__(self, loc, grid):
        super().__init__(loc, 1.0)
        self.grid = grid


def test_a_parameter_without_the_dimension_of_the_rows_is_refused():
    ts.register_codec(OnGrid, ["loc", "grid"])
    grid = torch.arange(3.0)
    with pytest.raises(ts.UnstorableError, match=r"'a'.*OnGrid has the shape \[3\].*\[4, ...\]"):
        run(lambda n: ts.sample("a", OnGrid(torch.zeros(n), grid)))
    batch = run(lambda n: ts.sample("a", OnGrid(torch.zeros(n), grid[None])), 3)
    assert [t.variable("a").distribution.grid.tolist() for t in batch.traces] == [[0, 1, 2]] * 3


@pytest.mark.filterwarnings("ignore:.*has no codec")
def test_a_proposal_stays_within_a_masked_prior_that_has_no_codec():
    class Own(td.Uniform):
        pass

    def model(n):
        highs = 1.0 + torch.arange(n) % 3
        ts.sample("a", Own(torch.zeros(n), highs), where=highs > 1)

    traces = run(model, 900, proposal={"a": Normal(1.0, 2.0)}).traces
    for high in (2, 3):
        own = traces[high - 1 :: 3]
        assert all(0 <= trace["a"] <= high for trace in own)
        assert abs(np.exp([trace.log_importance_weight for trace in own]).mean() - 1) < 0.1
