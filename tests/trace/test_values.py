import math
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal

import tracestore as ts
from tracestore.trace.forms import CARRIERS

DTYPES = [getattr(torch, name) for name in CARRIERS]


def bits(tensor):
    flat = tensor.contiguous().reshape(-1)
    return tensor.dtype, tensor.shape, flat.view(torch.uint8).tolist() if len(flat) else []


@st.composite
def tensors(draw):
    """Any bits at all, so every kind of NaN; and some large ones, dense or mostly zero."""
    dtype = draw(st.sampled_from(DTYPES))
    shape = draw(st.lists(st.integers(0, 3), max_size=3) | st.just([2100]))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    data = random.integers(
        2 if dtype is torch.bool else 256, size=math.prod(shape) * dtype.itemsize
    )
    data[random.random(len(data)) < draw(st.sampled_from([0, 0.98, 1]))] = 0
    if not len(data):
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(data.astype(np.uint8)).view(dtype).reshape(shape)


KINDS = st.sampled_from(["controlled", "uncontrolled", "observed", "tag"])


@settings(max_examples=60)
@given(st.lists(st.lists(st.tuples(KINDS, tensors()), max_size=4), min_size=1, max_size=5))
def test_any_tensors_come_back_bit_for_bit_through_every_view(runs):
    with tempfile.TemporaryDirectory() as folder:
        with ts.TraceWriter(f"{folder}/raw", num_traces_per_file=3) as writer:
            for run in runs * 2:
                writer.add(
                    ts.Trace(ts.Variable(f"{k}{n}", v, kind=k) for n, (k, v) in enumerate(run))
                )
        raw = ts.OfflineDataset(f"{folder}/raw")
        expected = {
            trace.id: {f"{kind}{n}": bits(value) for n, (kind, value) in enumerate(run)}
            for trace, run in zip(raw, runs * 2)
        }
        for dataset in (raw, ts.sort_dataset(f"{folder}/raw", f"{folder}/sorted")):
            batch = dataset.__getitems__(range(len(dataset)))
            rows = [expected[trace_id] for trace_id in batch.ids]
            assert [{v.address: bits(v.value) for v in t.variables} for t in batch.traces] == rows
            gathered = [{} for _ in rows]
            for kind in ("controlled", "uncontrolled", "observed", "tag"):
                for address, group in batch.by_address(kind).items():
                    for row, value in zip(group.rows.tolist(), group.values):
                        gathered[row][address] = bits(value)
            assert gathered == rows
            for sub in batch.sub_batches:
                own = [rows[row] for row in sub.rows.tolist()]
                for address in (a for a in own[0] if a.startswith(("controlled", "observed"))):
                    assert [bits(value) for value in sub[address]] == [r[address] for r in own]


@pytest.mark.parametrize("pattern", [0x7FC00000, 0x7FA00001, 0x7F800000, 0x80000000, 1])
def test_a_special_scalar_keeps_its_bits_as_a_value_and_as_a_parameter(pattern):
    value = torch.from_numpy(np.array(pattern, np.uint32).view(np.float32))
    variable = ts.Variable("x", value, Normal(value, torch.tensor(1.0), validate_args=False))
    assert bits(variable.value) == bits(variable.distribution.loc) == bits(value)


@pytest.mark.parametrize(
    "value",
    [
        torch.arange(12.0).reshape(3, 4).T,
        torch.arange(12)[::3],
        torch.ones(1).expand(2, 3),
        torch.ones(3, requires_grad=True) * 2,
        torch.nn.Parameter(torch.ones(2)),
        torch.tensor([1 + 2j]).conj(),
        torch.arange(6.0, dtype=torch.bfloat16).reshape(2, 3).T,
    ],
)
def test_views_and_tensors_with_gradients_are_stored_as_their_values(value):
    assert torch.equal(ts.Variable("x", value).value, value.detach())


def test_a_value_is_captured_when_it_is_recorded():
    def model():
        loc, state, notes = torch.zeros(2), np.zeros(2), {"seen": [1]}
        x = ts.sample("x", Normal(loc, 1e-9))
        y = ts.observe("y", None, torch.zeros(1000))
        ts.tag("state", state)
        ts.tag("notes", notes)
        for changed in (loc, x, y, state):
            changed += 7
        notes["seen"].append(2)

    trace = ts.record(model)
    for value in (trace["x"], trace["y"], trace["state"], trace.variable("x").distribution.loc):
        assert abs(value).max() < 1e-6
    assert trace["notes"] == {"seen": [1]}


@pytest.mark.parametrize(
    "value",
    [
        None,
        True,
        -3,
        2**80,
        0.1,
        -math.inf,
        1 + 2j,
        "",
        "two\nlines, é, \ud800",
        b"\x00\xff",
        [1, "a", [None]],
        (1, (2.5,)),
        {"a": {"tuple": [1]}, 3: [True], (1, 2): None},
    ],
    ids=ascii,
)
def test_a_tag_comes_back_as_the_type_that_it_was(tmp_path, value):
    [trace] = ts.save_dataset(lambda: ts.tag("t", value), tmp_path, 1, seed=0)
    assert repr(trace["t"]) == repr(value)


def test_notes_come_back(tmp_path):
    notes = {"text": np.str_("x"), "scale": 0.5, "frames": [["plate", -1]], "flag": np.True_}
    with ts.TraceWriter(tmp_path) as writer:
        writer.add(ts.Trace([ts.Variable("x", 1.0, notes=notes)]))
    assert ts.OfflineDataset(tmp_path)[0].variable("x").notes == notes


def test_arrays_in_tags_keep_their_kind():
    array = np.arange(4, dtype=">i2").reshape(2, 2)
    trace = ts.record(lambda: ts.tag("t", {"array": array, "tensor": [torch.ones(2)]}))
    assert isinstance(trace["t"]["array"], np.ndarray)
    assert trace["t"]["array"].tolist() == [[0, 1], [2, 3]]
    assert torch.equal(trace["t"]["tensor"][0], torch.ones(2))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "object"),
        ({"inner": {1, 2}}, "set"),
        (np.array([None]), "object"),
        (np.ma.masked_array([1.0], [True]), "masked"),
        (torch.eye(2).to_sparse(), "dense"),
    ],
)
def test_a_tag_that_cannot_be_stored_is_named(value, cause):
    with pytest.raises(ts.UnstorableError, match=f"tag 'bad'.*{cause}"):
        ts.record(lambda: ts.tag("bad", value))
