"""Which tensors of a batched distribution belong to its rows, and which all rows share."""

import pyro.distributions
import pytest
import torch
from torch.distributions import Categorical, Independent, Normal, constraints

import tracestore as ts
from tracestore.trace.distributions import codecs

GRID, SHIFTS = torch.tensor([1.0, 2.0, 7.0]), torch.tensor([10.0, 20.0, 30.0])


class Summed(Normal):
    def __init__(self, shift, grid):
        self.shift, self.grid = shift, grid
        super().__init__(shift + grid.sum(-1), 1.0)


class Spread(Normal):
    def __init__(self, shift, grid):
        self.shift, self.grid = shift, grid
        super().__init__(shift[..., None], grid)


class Nested(Normal):
    def __init__(self, shift, grid):
        self.shift, self.grid = shift, grid
        super().__init__(shift + grid.entropy(), 1.0)


class Labelled(Normal):
    def __init__(self, shift, grid):
        self.shift, self.grid = shift, grid
        super().__init__(shift, 1.0)


class Declared(Labelled):
    arg_constraints = {**Normal.arg_constraints, "grid": constraints.real}  # noqa: RUF012


class Scaled(Normal):
    def __init__(self, shift, grid):
        self.shift, self.grid = shift, grid
        super().__init__(shift, grid)


@pytest.fixture(autouse=True)
def own_codecs(monkeypatch):
    for family in (Summed, Spread, Nested, Labelled, Declared, Scaled):
        monkeypatch.setitem(codecs._by_type, family, None)  # Removes it after the test.
        monkeypatch.setitem(codecs._by_name, family.__name__, None)
        ts.register_codec(family, ["shift", "grid"])


@pytest.fixture(params=["vectorized", "add_arrays"])
def stored(request, tmp_path):
    """Returns the distribution of each trace, given a batch of them."""

    def store(batch):
        count = batch.batch_shape[0]
        if request.param == "vectorized":
            ts.save_dataset(lambda n: ts.sample("a", batch), tmp_path, count, vectorize=count)
        else:
            with ts.TraceWriter(tmp_path) as writer:
                writer.add_arrays({"a": batch.sample()}, distributions={"a": batch})
        return [trace.variable("a").distribution for trace in ts.OfflineDataset(tmp_path)]

    return store


@pytest.mark.parametrize("grid", [GRID, GRID[:2], GRID[None], GRID[:1].expand(3)])
def test_a_shared_tensor_is_stored_whole_whatever_its_length(stored, grid):
    rows = stored(Summed(SHIFTS, grid))
    assert [row.grid.tolist() for row in rows] == [grid.flatten().tolist()] * 3
    assert [row.mean.item() for row in rows] == (SHIFTS + grid.sum()).tolist()


def test_a_shared_tensor_may_broadcast_over_the_rows(stored):
    rows = stored(Independent(Spread(SHIFTS, GRID), 1))
    assert [row.stddev.tolist() for row in rows] == [GRID.tolist()] * 3


def test_a_shared_distribution_is_stored_whole(stored):
    rows = stored(Nested(SHIFTS, Categorical(GRID)))
    assert [row.grid.probs.tolist() for row in rows] == [(GRID / 10).tolist()] * 3


def test_a_shared_mask_of_pyros_is_stored_whole(stored):
    batch = pyro.distributions.Normal(torch.zeros(3, 3), 1.0).mask(GRID > 1).to_event(1)
    expected = batch.log_prob(SHIFTS).tolist()
    assert [row.log_prob(SHIFTS).item() for row in stored(batch)] == expected


@pytest.mark.parametrize(
    ("family", "grid"), [(Scaled, GRID), (Declared, GRID), (Summed, GRID.diag())]
)
def test_a_tensor_with_a_row_for_each_trace_is_cut_into_them(stored, family, grid):
    rows = stored(family(SHIFTS, grid))
    assert [row.grid.tolist() for row in rows] == grid.tolist()
    assert [row.shift.item() for row in rows] == SHIFTS.tolist()


def test_a_tensor_that_could_be_either_is_refused(stored):
    with pytest.raises(ts.UnstorableError, match=r"'grid'.*Labelled.*\[1, ...\].*arg_constraints"):
        stored(Labelled(SHIFTS, GRID))


def test_finding_out_leaves_the_random_state_alone():
    def model(n):
        ts.sample("a", Summed(torch.zeros(n), torch.ones(n, dtype=torch.float64)))
        ts.sample("b", Normal(torch.zeros(n), 1.0))

    first, second = (list(ts.OnlineDataset(model, 4, seed=0, vectorize=4)) for _ in range(2))
    assert first == second
