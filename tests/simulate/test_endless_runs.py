"""A run without an end is stopped at a limit, long before it has used up the memory."""

import itertools
from contextlib import suppress

import pytest
import torch
from torch.distributions import Normal

import tracestore as ts
from tests.storage.harm import in_child
from tracestore.inference import posterior
from tracestore.trace import limits

PRIOR, ONE = Normal(0.0, 1.0), torch.tensor(1.0)
STATEMENTS = {
    "sample": lambda value: ts.sample("z", None, value=value),
    "observe": lambda value: ts.observe("z", None, value),
    "covariate": lambda value: ts.covariate("z", value),
    "tag": lambda value: ts.tag("z", value),
}
CALLERS = {
    "record": lambda model, path: ts.record(model),
    "unpruned": lambda model, path: ts.record(model, prune=False),
    "save_dataset": lambda model, path: ts.save_dataset(model, path, 2, seed=0),
    "workers": lambda model, path: ts.save_dataset(model, path, 2, seed=0, workers=2),
    "online": lambda model, path: ts.OnlineDataset(model, 2, seed=0)[0],
    "posterior": lambda model, path: posterior(model, None, {"y": 0.0}, 10, seed=0),
}


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(limits, "VARIABLES", 200)
    monkeypatch.setattr(limits, "PRUNED_CHOICES", 400)
    monkeypatch.setattr(limits, "TRACE_BYTES", 1 << 20)


def endless(statement, *arguments):
    def model(*count):
        ts.observe("y", PRIOR.expand(count))
        while True:
            statement(*arguments)

    return model


def refused(job, message, memory=1 << 30):
    with pytest.raises(ts.UnstorableError, match=f"{message}.*past the limit.*stopped at 'z"):
        in_child(job, memory, seconds=60)


def test_the_limit_on_choices_is_reached_in_little_memory(tmp_path):
    model = endless(STATEMENTS["sample"], ONE)
    refused(lambda: ts.save_dataset(model, tmp_path, 1, seed=0), "variables .* is 1,048,577")


def test_large_values_are_stopped_before_they_fill_the_memory():
    refused(lambda: ts.record(endless(STATEMENTS["observe"], torch.ones(1 << 22))), "in bytes")


@pytest.mark.parametrize("statement", STATEMENTS)
@pytest.mark.parametrize(("value", "message"), [(ONE, "variables"), (torch.ones(9999), "bytes")])
def test_every_statement_counts(low_limits, statement, value, message):
    refused(lambda: ts.record(endless(STATEMENTS[statement], value)), message)


@pytest.mark.parametrize("caller", CALLERS)
def test_every_caller_stops_a_run(low_limits, tmp_path, caller):
    refused(lambda: CALLERS[caller](endless(STATEMENTS["tag"], "text"), tmp_path), "variables")


def test_a_model_that_catches_errors_is_stopped_too(low_limits):
    def retry():
        with suppress(Exception):
            ts.sample("z", PRIOR)

    def gives_up():
        with suppress(BaseException):
            endless(ts.sample, "z", PRIOR)()

    refused(lambda: ts.record(endless(retry)), "variables")
    refused(lambda: ts.record(gives_up), "variables")


def test_pruned_choices_have_a_limit_of_their_own(low_limits, tmp_path):
    def model(length):
        ts.sample("x", PRIOR)
        for _ in range(length):
            ts.sample("z", PRIOR, control=False)

    assert len(ts.record(model, args=(400,)).variables) == 1
    refused(lambda: ts.record(model, args=(10**12,)), "uncontrolled choices")
    assert len(ts.save_dataset(model, tmp_path, 1, args=(500,), max_length=501)) == 1


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (lambda: ts.sample("z", PRIOR.expand([4])), "variables"),
        (lambda: ts.sample("z", PRIOR.expand([4]), control=False), "uncontrolled choices"),
        (lambda: ts.tag("z", ["text"] * 4), "variables"),
        (lambda: ts.observe("z", PRIOR.expand([4, 9999]), where=torch.arange(4) < 1), "bytes"),
    ],
)
def test_a_row_of_a_vectorized_run_has_the_limits_of_a_trace(low_limits, statement, message):
    refused(lambda: ts.OnlineDataset(endless(statement), 4, vectorize=4, seed=0)[0], message)


def test_rows_that_take_turns_are_counted_apart(low_limits, tmp_path):
    def model(count):
        for row, _ in itertools.product(range(count), range(200)):
            ts.sample("z", PRIOR.expand([count]), where=torch.arange(count) == row)

    dataset = ts.save_dataset(model, tmp_path, 3, vectorize=3, seed=0)
    assert [len(trace.variables) for trace in dataset] == [200] * 3


def test_the_rows_of_a_call_together_may_take_half_of_the_memory(tmp_path):
    model = endless(ts.tag, "z", torch.arange(100_000.0))
    refused(lambda: ts.save_dataset(model, tmp_path, 1, vectorize=100_000), "holds", 500 << 20)


@pytest.mark.filterwarnings("ignore:.*failed")
def test_a_run_that_was_stopped_is_drawn_again_like_any_that_failed(low_limits, tmp_path):
    def model():
        if ts.sample("x", PRIOR) > 0:
            endless(ts.tag, "z", 1)()

    dataset = ts.save_dataset(model, tmp_path, 10, seed=0, timeout=60, max_failures=100)
    assert [bool(trace["x"] <= 0) for trace in dataset] == [True] * 10
