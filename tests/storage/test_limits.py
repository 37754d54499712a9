"""Writers refuse what readers would, and real use stays far within the limits."""

import json

import numpy as np
import pytest
import torch
from torch.distributions import Independent, Normal

import tracestore as ts
from tests.storage.harm import in_child, read
from tracestore.jobs.executors.engine import Engine
from tracestore.jobs.verify import verify
from tracestore.storage.columnar import compression
from tracestore.trace import limits


def nested(depth):
    return json.loads("[" * depth + "0" + "]" * depth)


def wrapped(depth):
    return Independent(wrapped(depth - 1), 0) if depth else Normal(0.0, 1.0)


PAST_A_LIMIT = {
    "address": lambda: ts.Variable("a" * (limits.ADDRESS_LENGTH + 1), 0.0),
    "dimensions": lambda: ts.Variable("x", torch.zeros([1] * (limits.DIMENSIONS + 1))),
    "tensor": lambda: ts.Variable("x", torch.zeros(1).expand(1 << 40), kind="observed"),
    "array": lambda: ts.Variable("x", np.broadcast_to(0.0, 1 << 40), kind="tag"),
    "value": lambda: ts.Variable("x", nested(limits.NESTING + 1), kind="tag"),
    "items": lambda: ts.Variable("x", "," * (limits.JSON_ITEMS + 1), kind="tag"),
    "note": lambda: ts.Variable("x", 0.0, notes={"n": nested(limits.NESTING + 1)}),
    "distribution": lambda: ts.Variable("x", 0.0, wrapped(limits.NESTING + 1)),
    "empty": lambda: ts.Variable("x", torch.zeros(0, 1 << 40)),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_variable_past_a_limit_is_refused(name):
    with pytest.raises(ts.UnstorableError, match="past the limit"):
        in_child(PAST_A_LIMIT[name], 100 << 20)


def test_what_is_at_a_limit_reads_back(tmp_path):
    deep = nested(limits.NESTING)
    variables = [
        ts.Variable("a" * limits.ADDRESS_LENGTH, torch.zeros([1] * limits.DIMENSIONS)),
        ts.Variable("deep", deep, kind="tag", notes={"n": deep}),
        ts.Variable("wrapped", 0.0, wrapped(limits.NESTING - 1)),
    ]
    with ts.TraceWriter(tmp_path, metadata={"deep": deep[0]}) as writer:
        writer.add(ts.Trace(variables))
    [trace] = read(tmp_path)
    assert list(trace.variables) == variables and trace["deep"] == deep


def test_deep_metadata_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ts.UnstorableError, match="nesting of metadata"):
        ts.save_dataset(lambda: None, tmp_path, 1, metadata={"deep": nested(limits.NESTING)})
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize(("limit", "value"), [("TRACE_BYTES", 10_000), ("VARIABLES", 2)])
def test_a_trace_past_a_limit_leaves_the_writer_usable(limit, value, tmp_path, monkeypatch):
    variables = [ts.Variable(name, torch.zeros(1000), kind="observed") for name in "abc"]
    monkeypatch.setattr(limits, limit, value)
    with ts.TraceWriter(tmp_path) as writer:
        with pytest.raises(ts.UnstorableError, match="in a trace|of a trace"):
            writer.add(ts.Trace(variables))
        writer.add(ts.Trace(variables[:2]))
    assert [len(trace.variables) for trace in read(tmp_path)] == [2]


def test_a_dictionary_that_compresses_like_a_bomb_reads_back(tmp_path):
    addresses = [f"{'a' * 60_000}{number}" for number in range(100)]
    text = "".join(addresses).encode()
    assert len(text) > compression.text_limit(compression.compress(text))
    with ts.TraceWriter(tmp_path) as writer:
        writer.add(ts.Trace(ts.Variable(address, 0.0) for address in addresses))
    assert [variable.address for variable in read(tmp_path)[0].variables] == addresses


def test_the_densest_shelf_is_far_from_the_limit(tmp_path):
    with ts.TraceWriter(tmp_path) as writer:
        writer.add_arrays(tags={"nothing": np.zeros((100_000, 0))})
    [shelf] = tmp_path.glob("*.sqlite")
    assert len(ts.OfflineDataset(tmp_path)) < shelf.stat().st_size * limits.TRACES_PER_BYTE / 4


def test_a_trace_with_100_000_choices(tmp_path):
    def attempt():  # In a child, so that the caches of sites go with it.
        values = torch.arange(100_000.0)
        with ts.TraceWriter(tmp_path) as writer:
            writer.add(ts.Trace(ts.Variable(f"z{n}", v) for n, v in enumerate(values.unbind())))
        batch = ts.OfflineDataset(tmp_path).__getitems__([0])
        assert batch.sub_batches[0].latents()[0].numpy().tobytes() == values.numpy().tobytes()
        assert batch["z99999"].item() == 99_999 and verify(tmp_path, Engine()).ok
        return batch.packed().offsets.tolist()

    assert in_child(attempt) == [0, 100_000]


def test_an_observation_of_200_mb(tmp_path):
    def attempt():
        image = np.resize(np.arange(1, 1001, dtype=np.float32), (5000, 10_000))
        with ts.TraceWriter(tmp_path) as writer:
            writer.add(ts.Trace([ts.Variable("image", image, kind="observed")]))
        stored = ts.OfflineDataset(tmp_path).__getitems__([0])["image"]
        return np.array_equal(stored[0].numpy(), image) and verify(tmp_path, Engine()).ok

    assert in_child(attempt, 3 << 30)
